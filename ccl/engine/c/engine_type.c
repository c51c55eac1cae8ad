/* Engine: one communicator's ports, queues and history, as Python sees them. */
#include "binding.h"
#include "wait.h"

static PyObject *engine_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    static char *names[] = {"doorbell", NULL};
    Engine *self = (Engine *)type->tp_alloc(type, 0);
    if (!self)
        return NULL;
    self->arrivals_end = &self->arrivals;
    self->fork_generation = fork_generation;
    self->handler = Py_NewRef(Py_None);
    self->issue = Py_NewRef(Py_None);
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "i", names, &self->doorbell) ||
        !(self->port_table = PyDict_New()))
        Py_CLEAR(self);
    return (PyObject *)self;
}

/* Plans and runs refer back to the engine, but only until `close`. */
static int engine_traverse(Engine *self, visitproc visit, void *arg) {
    Py_VISIT(self->handler);
    Py_VISIT(self->issue);
    return 0;
}

static int engine_clear(Engine *self) {
    Py_CLEAR(self->handler);
    Py_CLEAR(self->issue);
    Py_CLEAR(self->device);
    return 0;
}

static void engine_dealloc(Engine *self) {
    PyObject_GC_UnTrack(self);
    engine_clear(self);
    Py_XDECREF(self->port_table);
    for (int list = COLLECTIVE_PORTS; list <= MESSAGE_PORTS; list++)
        for (Port *port = first_port(self, list), *next; port; port = next) {
            next = port->next;
            PyMem_Free(port);
        }
    Py_TYPE(self)->tp_free(self);
}

/* The port for a peer and lane, made on first use. NULL with an exception. */
Port *find_port(Engine *self, int peer, int lane) {
    PyObject *key = PyLong_FromLongLong((long long)peer << 8 | (uint8_t)lane);
    if (!key)
        return NULL;
    PyObject *known = PyDict_GetItem(self->port_table, key);
    Port *port = known ? PyLong_AsVoidPtr(known) : PyMem_Calloc(1, sizeof *port);
    if (!port) {
        PyErr_NoMemory();
    } else if (!known) {
        int list = lane == MESSAGE_LANE ? MESSAGE_PORTS : COLLECTIVE_PORTS;
        port->peer = peer;
        port->lane = lane;
        port->next = first_port(self, list);
        /* Release: pairs with `first_port`. */
        atomic_store_explicit(&self->ports[list], port, memory_order_release);
        PyObject *address = PyLong_FromVoidPtr(port);
        if (!address || PyDict_SetItem(self->port_table, key, address) < 0)
            port = NULL;
        Py_XDECREF(address);
    }
    Py_DECREF(key);
    return port;
}

static PyObject *engine_attach(Engine *self, PyObject *args) {
    int peer, lane;
    PyObject *capsule;
    Link *link;
    Port *port;
    if (!PyArg_ParseTuple(args, "iiO", &peer, &lane, &capsule) ||
        !(link = PyCapsule_GetPointer(capsule, LINK_CAPSULE)) ||
        !(port = find_port(self, peer, lane)))
        return NULL;
    self->calls_python |= link->calls_python;
    atomic_store_explicit(&port->link, link, memory_order_release); /* Pairs with `port_link`. */
    ring_doorbell(self);
    Py_RETURN_NONE;
}

static PyObject *engine_bind(Engine *Py_UNUSED(self), PyObject *args) {
    PyObject *plan, *source, *target, *result;
    unsigned long long tag;
    double timeout_s;
    if (!PyArg_ParseTuple(args, "O!OOOKd", &PlanType, &plan, &source, &target, &result, &tag,
                          &timeout_s))
        return NULL;
    Run *run = run_new((Plan *)plan, source, target, result, tag, timeout_s);
    if (run)
        note_caller(run);
    return (PyObject *)run;
}

static PyObject *engine_nudge(Engine *self, PyObject *Py_UNUSED(ignored)) {
    ring_doorbell(self);
    wake_followers();
    Py_RETURN_NONE;
}

static PyObject *engine_abort(Engine *self, PyObject *Py_UNUSED(ignored)) {
    abort_engine(self);
    Py_RETURN_NONE;
}

static PyObject *engine_seal(Engine *self, PyObject *Py_UNUSED(ignored)) {
    self->sealed = true;
    forget_calls(self);
    Py_RETURN_NONE;
}

static PyObject *engine_close(Engine *self, PyObject *Py_UNUSED(ignored)) {
    abort_engine(self);
    /* Relaxed: the role changes hands under the GIL. A driver gives it up on seeing the abort. */
    while (atomic_load_explicit(&self->driven, memory_order_relaxed)) {
        Py_BEGIN_ALLOW_THREADS
        nanosleep(&(struct timespec){.tv_nsec = 100 * 1000}, NULL);
        Py_END_ALLOW_THREADS
    }
    free_messages(self);
    free(self->scratch);
    self->scratch = NULL;
    reap(self);
    for (size_t i = 0; i < HISTORY_LENGTH; i++) {
        Py_CLEAR(self->history[0][i]);
        Py_CLEAR(self->history[1][i]);
    }
    return engine_seal(self, NULL);
}

static PyObject *engine_await_retirement(Engine *self, PyObject *argument) {
    uint64_t n_seen = PyLong_AsUnsignedLongLongMask(argument);
    /* Relaxed: `read_epoch` has the fence. */
    atomic_fetch_add_explicit(&self->n_followers, 1, memory_order_relaxed);
    Py_BEGIN_ALLOW_THREADS
    await_retirement(self, n_seen);
    Py_END_ALLOW_THREADS
    atomic_fetch_sub_explicit(&self->n_followers, 1, memory_order_relaxed);
    /* Acquire: see `retire`. */
    return PyLong_FromUnsignedLongLong(
        atomic_load_explicit(&self->n_retired, memory_order_acquire));
}

static PyObject *engine_runs(Engine *self, PyObject *with_history) {
    PyObject *runs = PyList_New(0);
    for (size_t i = 0; runs && with_history == Py_True && i < 2 * HISTORY_LENGTH; i++) {
        Run *run = self->history[i / HISTORY_LENGTH][i % HISTORY_LENGTH];
        if (run && PyList_Append(runs, (PyObject *)run) < 0)
            Py_CLEAR(runs);
    }
    for (Run *run = self->oldest_unreaped; runs && run; run = run->next_unreaped)
        if (PyList_Append(runs, (PyObject *)run) < 0)
            Py_CLEAR(runs);
    return runs;
}

static PyObject *engine_blocked_ports(Engine *self, PyObject *Py_UNUSED(ignored)) {
    PyObject *ports = PyList_New(0);
    for (int list = COLLECTIVE_PORTS; list <= MESSAGE_PORTS; list++)
        for (Port *port = first_port(self, list); ports && port; port = port->next) {
            if (!port->wants)
                continue;
            PyObject *row = Py_BuildValue("iiNN", port->peer, port->lane,
                                          PyBool_FromLong(port->wants & port->broken & WANT_READ),
                                          PyBool_FromLong(port->wants & port->broken & WANT_WRITE));
            if (!row || PyList_Append(ports, row) < 0)
                Py_CLEAR(ports);
            Py_XDECREF(row);
        }
    return ports;
}

static PyObject *engine_get_busy(Engine *self, void *Py_UNUSED(closure)) {
    return PyBool_FromLong(is_busy(self));
}

#define METHOD(name, flags) {#name, (PyCFunction)(void (*)(void))engine_##name, flags, NULL}
#define MEMBER(name, type, flags) {#name, type, offsetof(Engine, name), flags, NULL}

static PyMethodDef methods[] = {
    METHOD(call, METH_FASTCALL),
    METHOD(prepare, METH_FASTCALL),
    METHOD(remember, METH_FASTCALL),
    METHOD(bind, METH_VARARGS),
    METHOD(attach, METH_VARARGS),
    METHOD(nudge, METH_NOARGS),
    METHOD(abort, METH_NOARGS),
    METHOD(seal, METH_NOARGS),
    METHOD(close, METH_NOARGS),
    METHOD(await_retirement, METH_O),
    METHOD(runs, METH_O),
    METHOD(blocked_ports, METH_NOARGS),
    {0},
};

static PyMemberDef members[] = {
    MEMBER(handler, T_OBJECT_EX, 0),
    MEMBER(issue, T_OBJECT_EX, 0),
    MEMBER(device, T_OBJECT_EX, 0),
    MEMBER(crowded, T_BOOL, 0),
    MEMBER(n_collectives, T_ULONG, READONLY),
    MEMBER(last_thread, T_ULONG, READONLY),
    MEMBER(n_collective_moves, T_ULONG, READONLY),
    {0},
};

PyTypeObject EngineType = {
    .ob_base = PyVarObject_HEAD_INIT(NULL, 0).tp_name = "ccl.engine._engine.Engine",
    .tp_basicsize = sizeof(Engine),
    .tp_flags = Py_TPFLAGS_HAVE_GC,
    .tp_new = engine_new,
    .tp_traverse = (traverseproc)engine_traverse,
    .tp_clear = (inquiry)engine_clear,
    .tp_dealloc = (destructor)engine_dealloc,
    .tp_methods = methods,
    .tp_members = members,
    .tp_getset = (PyGetSetDef[]){{.name = "busy", .get = (getter)engine_get_busy}, {0}},
};
