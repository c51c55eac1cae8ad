/* Run: binds a plan to buffers, enters it in the communicator's order, and lets go afterwards. */
#include "binding.h"
#include "wait.h"

static uintptr_t span_field(PyObject *span, int index) {
    return PyLong_AsUnsignedLongLongMask(PyTuple_GET_ITEM(span, index));
}

static void find_segment(Buffer *buffer, size_t nbytes) {
    uintptr_t start = (uintptr_t)buffer->data;
    Py_ssize_t low = 0, high = PyList_GET_SIZE(segment_spans);
    while (low < high) {
        Py_ssize_t middle = (low + high) / 2;
        PyObject *span = PyList_GET_ITEM(segment_spans, middle);
        if (start < span_field(span, 0)) {
            high = middle;
        } else if (start + nbytes > span_field(span, 1)) {
            low = middle + 1;
        } else {
            buffer->segment_start = (const char *)span_field(span, 0);
            buffer->segment_id = span_field(span, 2);
            return;
        }
    }
}

static void bind_region(Run *self, Region region, PyObject *object) {
    static char nothing[1];
    bool is_array = object != Py_None && PyArray_Check(object);
    self->arrays[region] = is_array ? Py_NewRef(object) : NULL;
    self->buffers[region].data = is_array ? PyArray_DATA((PyArrayObject *)object) : nothing;
    self->buffers[region].segment_id = 0;
}

/* The run holds no plan and no array yet. */
static void bind(Run *self, Plan *plan, PyObject *source, PyObject *target) {
    self->plan = (Plan *)Py_NewRef(plan);
    bind_region(self, REGION_SOURCE, source);
    bind_region(self, REGION_TARGET, target);
    self->trial = NULL;
    if (!plan->trials[0])
        return;
    for (int region = REGION_SOURCE; region <= REGION_TARGET; region++)
        if (self->arrays[region] && layout_is_plain(&plan->layouts[region]))
            find_segment(&self->buffers[region], plan->nbytes[region]);
    bool in_segment = self->buffers[0].segment_id || self->buffers[1].segment_id;
    self->trial = &((TrialObject *)plan->trials[in_segment])->trial;
}

/* Each call makes a run and drops an old one from the history, so one spare saves the allocator. */
static Run *spare;

static Run *allocate(void) {
    Run *run = spare;
    if (!run)
        return (Run *)PyType_GenericAlloc(&RunType, 0);
    spare = NULL;
    memset(run, 0, RunType.tp_basicsize); /* A constant would compile to a slow `rep stos`. */
    return (Run *)PyObject_Init((PyObject *)run, &RunType);
}

Run *run_new(Plan *plan, PyObject *source, PyObject *target, PyObject *result, uint64_t tag,
             double timeout_s) {
    Run *self = allocate();
    if (!self)
        return NULL;
    self->engine = (Engine *)Py_NewRef(plan->engine);
    self->call = Py_NewRef(plan->call);
    self->hash = plan->hash;
    self->result = Py_NewRef(result);
    self->tag = tag;
    self->timeout_s = timeout_s;
    self->peer = plan->peer;
    self->nbytes = plan->nbytes[plan->kind == PLAN_SEND ? REGION_SOURCE : REGION_TARGET];
    bind(self, plan, source, target);
    return self;
}

static void let_go(Run *self) {
    Py_CLEAR(self->arrays[REGION_SOURCE]);
    Py_CLEAR(self->arrays[REGION_TARGET]);
    Py_CLEAR(self->result);
    Py_CLEAR(self->plan);
}

static void run_dealloc(Run *self) {
    let_go(self);
    if (self->owned_bytes)
        free(self->owned_bytes);
    Py_XDECREF(self->code);
    Py_XDECREF(self->subject);
    Py_DECREF(self->call);
    Py_DECREF(self->engine);
    if (spare)
        Py_TYPE(self)->tp_free(self);
    else
        spare = self;
}

static uint64_t mix(uint64_t signature, uint64_t hash) {
    uint64_t mixed = (signature ^ hash) * 0x9E3779B97F4A7C15u + 1;
    return mixed ^ mixed >> 29;
}

/* Give a run its place in the order. Unless it has stopped, the engine keeps the run until `reap`,
 * and the driver must get it next. */
bool enrol(Run *run) {
    Engine *engine = run->engine;
    bool message = is_message(run->plan);
    if (message) {
        run->number = ++engine->n_messages;
    } else {
        run->number = ++engine->n_collectives;
        run->signature = engine->signature = mix(engine->signature, run->hash);
    }
    run->order = engine->n_collectives + engine->n_messages;
    run->submitted = true;
    engine->last_thread = PyThread_get_thread_ident();
    if (atomic_load_explicit(&engine->stopped, memory_order_acquire)) /* See `stop`. */
        return false;
    *(engine->oldest_unreaped ? &engine->newest_unreaped->next_unreaped
                              : &engine->oldest_unreaped) = (Run *)Py_NewRef(run);
    engine->newest_unreaped = run;

    /* Relaxed: only holders of the GIL write the count. */
    uint64_t n_submitted = atomic_load_explicit(&engine->n_submitted, memory_order_relaxed);
    atomic_store_explicit(&engine->n_submitted, n_submitted + 1, memory_order_relaxed);
    return true;
}

void hand_over(Run *run) {
    Engine *engine = run->engine;
    /* Release: pairs with `empty_inbox`. */
    run->next = atomic_load_explicit(&engine->inbox, memory_order_relaxed);
    while (!atomic_compare_exchange_weak_explicit(&engine->inbox, &run->next, run,
                                                  memory_order_release, memory_order_relaxed)) {
    }
}

static Run *take_finished(Engine *engine) {
    for (Run **slot = &engine->oldest_unreaped, *previous = NULL, *run; (run = *slot);
         previous = run, slot = &run->next_unreaped)
        if (run_state(run) != RUN_PENDING) {
            if (!(*slot = run->next_unreaped))
                engine->newest_unreaped = previous;
            return run;
        }
    return NULL;
}

/* Release the buffers of runs that are over, and move the runs into the history. */
void reap(Engine *engine) {
    /* Acquire, both: as in `run_state`. Each round starts afresh, since freeing runs any code. */
    while (engine->n_reaped < atomic_load_explicit(&engine->n_retired, memory_order_acquire) ||
           atomic_load_explicit(&engine->stopped, memory_order_acquire)) {
        Run *run = take_finished(engine);
        if (!run)
            return;
        engine->n_reaped++;
        Run **slot = &engine->history[is_message(run->plan)][run->number % HISTORY_LENGTH];
        Run *forgotten = *slot;
        *slot = (Run *)Py_NewRef(run);
        let_go(run);
        Py_DECREF(run);
        Py_XDECREF(forgotten);
    }
}

static PyObject *run_rebind(Run *self, PyObject *args) {
    PyObject *plan, *source, *target;
    if (!PyArg_ParseTuple(args, "O!OO", &PlanType, &plan, &source, &target))
        return NULL;
    PyObject *replaced[] = {(PyObject *)self->plan, self->arrays[0], self->arrays[1]};
    bind(self, (Plan *)plan, source, target);
    for (size_t i = 0; i < Py_ARRAY_LENGTH(replaced); i++)
        Py_XDECREF(replaced[i]);
    Py_RETURN_NONE;
}

static PyObject *run_hold(Run *self, PyObject *held) {
    /* Release: pairs with `is_held`. */
    atomic_store_explicit(&self->held, held == Py_True, memory_order_release);
    ring_doorbell(self->engine);
    Py_RETURN_NONE;
}

static PyObject *run_cancel(Run *self, PyObject *Py_UNUSED(ignored)) {
    int expected = UNCLAIMED; /* Relaxed: the flag below orders it. */
    if (!self->plan || self->plan->kind < PLAN_RECEIVE ||
        !atomic_compare_exchange_strong_explicit(&self->claim, &expected, CLAIMED_BY_CANCEL,
                                                 memory_order_relaxed, memory_order_relaxed))
        Py_RETURN_FALSE;
    /* Release: pairs with `advance_messages`. */
    atomic_store_explicit(&self->engine->cancelling, true, memory_order_release);
    ring_doorbell(self->engine);
    Py_RETURN_TRUE;
}

static PyObject *run_take_bytes(Run *self, PyObject *Py_UNUSED(ignored)) {
    if (run_state(self) != RUN_DONE || !self->owned_bytes)
        return PyErr_Format(PyExc_RuntimeError, "this run holds no bytes");
    PyObject *bytes = PyBytes_FromStringAndSize(self->owned_bytes, self->nbytes);
    free(self->owned_bytes);
    self->owned_bytes = NULL;
    return bytes;
}

static PyObject *run_get_state(Run *self, void *Py_UNUSED(closure)) {
    return PyLong_FromLong(run_state(self));
}

static PyObject *run_get_held(Run *self, void *Py_UNUSED(closure)) {
    /* Relaxed: only holders of the GIL write it. */
    return PyBool_FromLong(atomic_load_explicit(&self->held, memory_order_relaxed));
}

static PyObject *run_get_site(Run *self, void *Py_UNUSED(closure)) {
    PyCodeObject *code = (PyCodeObject *)self->code;
    if (!code)
        Py_RETURN_NONE;
    return Py_BuildValue("Oi", code->co_filename, PyCode_Addr2Line(code, self->instruction));
}

#define MEMBER(name, type) {#name, type, offsetof(Run, name), READONLY, NULL}

PyTypeObject RunType = {
    .ob_base = PyVarObject_HEAD_INIT(NULL, 0).tp_name = "ccl.engine._engine.Run",
    .tp_basicsize = sizeof(Run),
    .tp_dealloc = (destructor)run_dealloc,
    .tp_members = (PyMemberDef[]){MEMBER(call, T_OBJECT),
                                  MEMBER(hash, T_ULONG),
                                  MEMBER(result, T_OBJECT),
                                  MEMBER(number, T_ULONG),

                                  MEMBER(order, T_ULONG),
                                  MEMBER(tag, T_ULONG),
                                  MEMBER(timeout_s, T_DOUBLE),
                                  MEMBER(peer, T_INT),
                                  MEMBER(done_bytes, T_ULONG),
                                  MEMBER(submitted, T_BOOL),
                                  MEMBER(waiting_thread, T_ULONG),
                                  {"subject", T_OBJECT, offsetof(Run, subject), 0, NULL},
                                  {0}},
    .tp_methods = (PyMethodDef[]){{"rebind", (PyCFunction)run_rebind, METH_VARARGS, NULL},
                                  {"hold", (PyCFunction)run_hold, METH_O, NULL},
                                  {"cancel", (PyCFunction)run_cancel, METH_NOARGS, NULL},
                                  {"take_bytes", (PyCFunction)run_take_bytes, METH_NOARGS, NULL},
                                  {0}},
    .tp_getset = (PyGetSetDef[]){{.name = "state", .get = (getter)run_get_state},
                                 {.name = "held", .get = (getter)run_get_held},
                                 {.name = "site", .get = (getter)run_get_site},
                                 {0}},
};
