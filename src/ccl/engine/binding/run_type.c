/* Run: owns what one call uses, and afterwards stands for it in the history. */
#include "build.h"

enum { MOST_SPARES = 256 };

/* Each call makes a run and drops an old one from the history, so spares save the allocator. */
static RunObject *spares;
static int n_spares;

RunObject *new_run(EngineObject *owner, OperationObject *operation) {
    RunObject *self = spares;
    if (self) {
        spares = self->next;
        n_spares--;
    } else if (!(self = PyObject_Malloc(sizeof *self))) {
        return (RunObject *)PyErr_NoMemory();
    }
    memset(self, 0, RunType.tp_basicsize); /* A constant would compile to a slow `rep stos`. */
    PyObject_Init((PyObject *)self, &RunType);
    self->run.engine = &((EngineObject *)Py_NewRef(owner))->engine;
    self->operation = (OperationObject *)Py_NewRef(operation);
    self->numbers = self->inline_numbers;
    self->peer = NO_ROOT;
    self->timeout_s = owner->timeout_s;
    self->is_claimed = true;
    return self;
}

/* Another run of the same call. */
RunObject *add_partner(RunObject *self) {
    RunObject *partner = self->partner = new_run(engine_of(self), self->operation);
    if (!partner)
        return NULL;
    partner->run.kind = self->run.kind;
    partner->run.kernel = self->run.kernel;
    partner->subject = Py_XNewRef(self->subject);
    partner->code = Py_XNewRef(self->code);
    partner->instruction = self->instruction;
    partner->peer = self->peer;
    partner->form = self->form;
    partner->timeout_s = self->timeout_s;
    return partner;
}

size_t runs_of(RunObject *self, Run *runs[2]) {
    size_t n_runs = 0;
    if (self->partner && self->partner->peer != NO_PEER)
        runs[n_runs++] = &self->partner->run;
    if (self->peer != NO_PEER)
        runs[n_runs++] = &self->run;
    return n_runs;
}

/* Free all but what the history shows. The engine has finished with the run, or never had it. */
void let_go(RunObject *self) {
    Run *run = &self->run;
    RunObject *partner = self->partner;
    if (self->is_emptied)
        return;
    self->is_emptied = true;
    self->partner = NULL;
    self->written = NULL;
    self->result = self->detail = RESULT_NONE;
    for (char **owned = run->owned; owned < run->owned + 2; owned++)
        if (*owned) {
            free(*owned);
            *owned = NULL;
        }
    if (run->kind == RUN_COLLECTIVE && run->payload) {
        PyMem_Free(run->payload);
        run->payload = NULL;
    }
    if (self->lengths) {
        PyMem_Free(self->lengths);
        self->lengths = NULL;
    }
    drop_operand(&self->x);
    drop_operand(&self->out);
    Py_CLEAR(self->extra);
    if (partner) {
        unclaim(partner);
        Py_DECREF(partner);
    }
}

/* Nobody will ask for the result any more. */
void unclaim(RunObject *self) {
    self->is_claimed = false;
    if (self->order && run_state(&self->run) != RUN_PENDING)
        let_go(self);
}

static void run_dealloc(RunObject *self) {
    let_go(self);
    if (self->numbers != self->inline_numbers)
        PyMem_Free(self->numbers);
    Py_DECREF(self->operation);
    Py_XDECREF(self->dtype);
    Py_XDECREF(self->kernel);
    Py_XDECREF(self->choice);
    Py_XDECREF(self->subject);
    Py_XDECREF(self->code);
    Py_DECREF(engine_of(self));
    if (n_spares == MOST_SPARES) {
        PyObject_Free(self);
        return;
    }
    self->next = spares;
    spares = self;
    n_spares++;
}

static PyObject *run_hold(RunObject *self, PyObject *is_held) {
    /* Release: pairs with `is_held`. */
    atomic_store_explicit(&self->run.is_held, is_held == Py_True, memory_order_release);
    ring_doorbell(self->run.engine);
    Py_RETURN_NONE;
}

static PyObject *run_cancel(RunObject *self, PyObject *Py_UNUSED(ignored)) {
    return PyBool_FromLong(self->run.kind == RUN_RECEIVE && run_state(&self->run) == RUN_PENDING &&
                           cancel_receive(&self->run, self->is_enrolled));
}

static PyObject *run_discard(RunObject *self, PyObject *Py_UNUSED(ignored)) {
    if (!self->order) /* Relaxed: no driver has it, and it has no result to order. */
        atomic_store_explicit(&self->run.state, RUN_CANCELLED, memory_order_relaxed);
    Py_RETURN_NONE;
}

static PyObject *run_present(RunObject *self, PyObject *Py_UNUSED(ignored)) {
    const Run *run = &self->run;
    bool is_late = is_message(run) ? self->peer == ANY_PEER || self->result == RESULT_ENVELOPE
                                   : run->kind == RUN_COLLECTIVE && run->payload &&
                                         (run->payload->key.collective != SCATTER || self->partner);
    return is_late ? Py_NewRef(Py_NotImplemented) : present(self);
}

static PyObject *or_none(void *object) {
    return Py_NewRef(object ? object : Py_None);
}

static PyObject *run_get_description(RunObject *self, void *Py_UNUSED(closure)) {
    return Py_BuildValue("ONNNiNN", self->operation->name,
                         or_none(self->dtype ? self->dtype->native : NULL),
                         PyArray_IntTupleFromIntp(self->n_axes, self->numbers),
                         or_none(self->kernel ? self->kernel->name : NULL), self->form,
                         PyArray_IntTupleFromIntp(self->n_counts, self->numbers + self->n_axes),
                         or_none(self->choice ? self->choice->method : NULL));
}

static PyObject *run_get_site(RunObject *self, void *Py_UNUSED(closure)) {
    PyCodeObject *code = (PyCodeObject *)self->code;
    if (!code)
        Py_RETURN_NONE;
    return Py_BuildValue("Oi", code->co_filename, PyCode_Addr2Line(code, self->instruction));
}

/* The atomics that these read are relaxed: each is shown to people, or was set under the GIL. */
#define GETTER(name, value)                                                                        \
    static PyObject *run_get_##name(RunObject *self, void *Py_UNUSED(closure)) {                   \
        Run *run = &self->run;                                                                     \
        (void)run;                                                                                 \
        return value;                                                                              \
    }
#define PEEK(field) atomic_load_explicit(&(field), memory_order_relaxed)

GETTER(engine, Py_NewRef(engine_of(self)))
GETTER(state, PyLong_FromLong(run_state(run)))
GETTER(is_held, PyBool_FromLong(PEEK(run->is_held)))
GETTER(is_message, PyBool_FromLong(is_message(run)))
GETTER(is_send, PyBool_FromLong(run->kind == RUN_SEND))
GETTER(is_in_window, PyBool_FromLong(self->form == FORM_IN_WINDOW))
GETTER(is_receive, PyBool_FromLong(run->kind == RUN_RECEIVE))
GETTER(is_refused, PyBool_FromLong(run->kind == RUN_VOID))
GETTER(is_matched, PyBool_FromLong(run->kind == RUN_RECEIVE && PEEK(run->claim) == MATCHED))
GETTER(has_two_phases, PyBool_FromLong(self->has_two_phases))
GETTER(sender, PyLong_FromLong(run->kind == RUN_RECEIVE ? PEEK(run->sender) : ANY_PEER))
GETTER(tag, PyLong_FromLongLong(is_message(run) ? run->tag : 0))
GETTER(nbytes, PyLong_FromSize_t(run->nbytes))
GETTER(found_tag, PyLong_FromLongLong(run->kind == RUN_RECEIVE ? run->found_tag : ANY_TAG))
GETTER(operation, Py_NewRef(self->operation))
GETTER(written, or_none(self->written ? self->written->original : NULL))

#define GETSET(field) {.name = #field, .get = (getter)run_get_##field}
#define MEMBER(name, type, flags) {#name, type, offsetof(RunObject, name), flags, NULL}

PyTypeObject RunType = {
    .ob_base = PyVarObject_HEAD_INIT(NULL, 0).tp_name = "ccl.engine._engine.Run",
    .tp_basicsize = sizeof(RunObject),
    .tp_dealloc = (destructor)run_dealloc,
    .tp_members = (PyMemberDef[]){MEMBER(hash, T_ULONG, READONLY),
                                  MEMBER(number, T_ULONG, READONLY),
                                  MEMBER(order, T_ULONG, READONLY),
                                  MEMBER(peer, T_INT, READONLY),
                                  MEMBER(timeout_s, T_DOUBLE, READONLY),
                                  MEMBER(subject, T_OBJECT, 0),
                                  {0}},
    .tp_methods = (PyMethodDef[]){{"hold", AS_METHOD(run_hold), METH_O, NULL},
                                  {"cancel", AS_METHOD(run_cancel), METH_NOARGS, NULL},
                                  {"discard", AS_METHOD(run_discard), METH_NOARGS, NULL},
                                  {"start_timeout", AS_METHOD(start_timeout), METH_O, NULL},
                                  {"present", AS_METHOD(run_present), METH_NOARGS, NULL},
                                  {0}},
    .tp_getset = (PyGetSetDef[]){GETSET(description),
                                 GETSET(site),
                                 GETSET(engine),
                                 GETSET(state),
                                 GETSET(is_held),
                                 GETSET(is_message),
                                 GETSET(is_send),
                                 GETSET(is_in_window),
                                 GETSET(is_receive),
                                 GETSET(is_refused),
                                 GETSET(is_matched),
                                 GETSET(has_two_phases),
                                 GETSET(sender),
                                 GETSET(tag),
                                 GETSET(found_tag),
                                 GETSET(nbytes),
                                 GETSET(operation),
                                 GETSET(written),
                                 {0}},
};
