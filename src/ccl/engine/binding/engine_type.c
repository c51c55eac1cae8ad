/* Engine: one rank's ports, queues and history, as Python sees them. */
#include "binding.h"

#include "../core/progress.h"
#include "../core/wait.h"

static PyObject *engine_new(PyTypeObject *type, PyObject *Py_UNUSED(args),
                            PyObject *Py_UNUSED(keywords)) {
    EngineObject *self = (EngineObject *)type->tp_alloc(type, 0);
    if (!self)
        return NULL;
    pthread_mutex_init(&self->engine.choices.lock, NULL);
    self->fork_generation = fork_generation;
    self->handler = Py_NewRef(Py_None);
    self->planner = Py_NewRef(Py_None);
    if (!(self->ports = PyDict_New()) || !(self->over = PyList_New(0)))
        Py_CLEAR(self);
    return (PyObject *)self;
}

/* Runs refer back to the engine, but it keeps them only until `close`. */
static int engine_traverse(EngineObject *self, visitproc visit, void *arg) {
    Py_VISIT(self->handler);
    Py_VISIT(self->planner);
    return 0;
}

static int engine_clear(EngineObject *self) {
    Py_CLEAR(self->handler);
    Py_CLEAR(self->planner);
    return 0;
}

static void engine_dealloc(EngineObject *self) {
    PyObject_GC_UnTrack(self);
    engine_clear(self);
    if (self->fork_generation == fork_generation) /* Or its lock may be held for good. */
        forget_decisions(self);
    Py_XDECREF(self->device);
    Py_XDECREF(self->ports);
    Py_XDECREF(self->over);
    Py_XDECREF(self->loop_error);
    Py_XDECREF(self->window_memory);
    Py_XDECREF(self->window_dtype);
    PyMem_Free(self->engine.window);
    PyMem_Free(self->message_ports);
    for (int list = COLLECTIVE_PORTS; list < N_PORT_LISTS; list++)
        for (Port *port = first_port(&self->engine, list), *next; port; port = next) {
            next = port->next;
            PyMem_Free(port);
        }
    Py_TYPE(self)->tp_free(self);
}

static PortObject *add_port(EngineObject *self, int peer, int channel) {
    int list = channel > P2P_CHANNEL    ? COLLECTIVE_PORTS
               : channel == P2P_CHANNEL ? MESSAGE_PORTS
                                        : STRIPE_PORTS;
    PortObject *made = allocate_zeros(1, sizeof *made);
    if (!made)
        return NULL;
    made->port.peer = peer;
    made->port.channel = channel;
    made->port.next = first_port(&self->engine, list);
    /* Release: pairs with `first_port`. */
    atomic_store_explicit(&self->engine.ports[list], &made->port, memory_order_release);
    return made;
}

/* The port for a peer and channel, made on first use. */
PortObject *find_port(EngineObject *self, int peer, int channel) {
    if (peer < 0 || peer >= self->size)
        return (PortObject *)PyErr_Format(PyExc_ValueError, "there is no rank %d", peer);
    if (channel == P2P_CHANNEL) {
        PortObject **port = &self->message_ports[peer];
        return *port ? *port : (*port = add_port(self, peer, channel));
    }
    PyObject *key = PyLong_FromLongLong((long long)peer << 8 | (uint8_t)channel);
    if (!key)
        return NULL;
    PyObject *known = PyDict_GetItem(self->ports, key);
    PortObject *port = known ? PyLong_AsVoidPtr(known) : add_port(self, peer, channel);
    if (port && !known) {
        PyObject *address = PyLong_FromVoidPtr(port);
        if (!address || PyDict_SetItem(self->ports, key, address) < 0)
            port = NULL;
        Py_XDECREF(address);
    }
    Py_DECREF(key);
    return port;
}

static PyObject *engine_join(EngineObject *self, PyObject *args) {
    int is_crowded;
    PyObject *device;
    if (self->message_ports) /* An init job that was interrupted runs again. */
        Py_RETURN_NONE;
    if (!PyArg_ParseTuple(args, "iiiOpdKn", &self->engine.doorbell, &self->rank, &self->size,
                          &device, &is_crowded, &self->timeout_s, &self->signature,
                          &self->engine.eager_bytes) ||
        !(self->message_ports = allocate_zeros(self->size, sizeof(PortObject *))))
        return NULL;
    self->device = Py_NewRef(device);
    self->engine.is_crowded = is_crowded;
    count_as_open(self);
    Py_RETURN_NONE;
}

static PyObject *engine_use_planner(EngineObject *self, PyObject *args) {
    PyObject *planner, *dtypes;
    if (!PyArg_ParseTuple(args, "OO!", &planner, &PyDict_Type, &dtypes))
        return NULL;
    Py_XSETREF(self->planner, Py_NewRef(planner));
    Py_XSETREF(self->dtypes.by_key, Py_NewRef(dtypes));
    Py_RETURN_NONE;
}

static bool add_stripes(EngineObject *self, Port *port, int n_stripes) {
    Port *last = port;
    for (int i = 1; i <= n_stripes; i++) {
        PortObject *stripe = find_port(self, port->peer, P2P_CHANNEL - i);
        if (!stripe)
            return false;
        last = last->next_stripe = &stripe->port;
    }
    port->n_stripes = n_stripes;
    return true;
}

static PyObject *engine_attach(EngineObject *self, PyObject *args) {
    int peer, channel, n_stripes = 1;
    PyObject *capsule;
    Link *link;
    PortObject *port;
    if (!PyArg_ParseTuple(args, "iiO|i", &peer, &channel, &capsule, &n_stripes) ||
        !(link = PyCapsule_GetPointer(capsule, LINK_CAPSULE)) ||
        !(port = find_port(self, peer, channel)) ||
        (n_stripes > 1 && !add_stripes(self, &port->port, n_stripes)))
        return NULL;
    if (link->calls_python) /* Relaxed: the release below orders it. */
        atomic_store_explicit(&self->engine.calls_python, true, memory_order_relaxed);
    atomic_store_explicit(&port->port.link, link, memory_order_release); /* Pairs with `link_of`. */
    ring_doorbell(&self->engine);
    request_progress(&self->engine, PROGRESS_NOW);
    Py_RETURN_NONE;
}

static PyObject *engine_prepare(EngineObject *self, PyObject *args) {
    PyObject *communicator, *operation, *values;
    Arguments arguments;
    if (!PyArg_ParseTuple(args, "OO!O!", &communicator, &OperationType, &operation, &PyTuple_Type,
                          &values))
        return NULL;
    if (PyTuple_GET_SIZE(values) != N_ARGUMENTS)
        return PyErr_Format(PyExc_TypeError, "expected %d arguments", N_ARGUMENTS);
    memcpy(&arguments, &PyTuple_GET_ITEM(values, 0), sizeof arguments);
    if (!this_thread.id && !note_thread())
        return NULL;
    RunObject *run = prepare(self, (OperationObject *)operation, &arguments);
    return run ? new_work(communicator, run) : NULL;
}

static PyObject *engine_prepare_refusal(EngineObject *self, PyObject *args) {
    PyObject *operation, *reason;
    if (!PyArg_ParseTuple(args, "O!U", &OperationType, &operation, &reason))
        return NULL;
    RunObject *run = new_run(self, (OperationObject *)operation);
    if (!run)
        return NULL;
    note_caller(run); /* Its hash stays 0: ranks may refuse one call for different reasons. */
    run->subject = Py_NewRef(reason);
    return new_work(Py_None, run);
}

static PyObject *engine_nudge(EngineObject *self, PyObject *Py_UNUSED(ignored)) {
    ring_doorbell(&self->engine);
    request_progress(&self->engine, PROGRESS_NOW);
    Py_RETURN_NONE;
}

static PyObject *engine_empty_links(EngineObject *self, PyObject *Py_UNUSED(ignored)) {
    make_one_pass(&self->engine, true);
    Py_RETURN_NONE;
}

static PyObject *engine_abort(EngineObject *self, PyObject *Py_UNUSED(ignored)) {
    self->is_open = false;
    abort_engine(&self->engine);
    Py_RETURN_NONE;
}

static PyObject *engine_close(EngineObject *self, PyObject *Py_UNUSED(ignored)) {
    Engine *engine = &self->engine;
    self->is_open = false;
    abort_engine(engine);
    while (self->n_waiters || !try_role(engine, CALLER_DRIVES))
        pause_without_gil();
    stop(engine);
    free_engine(engine);
    release_role(engine);
    stop_using_progress(self);
    reap(self);
    for (size_t i = 0; i < HISTORY_LENGTH; i++) {
        Py_CLEAR(self->history[0][i]);
        Py_CLEAR(self->history[1][i]);
    }
    forget_decisions(self);
    Py_CLEAR(self->loop_error);
    Py_CLEAR(self->window_memory);
    Py_RETURN_NONE;
}

static PyObject *engine_watch(EngineObject *self, PyObject *argument) {
    if (!Py_IS_TYPE(argument, &RunType))
        return PyErr_Format(PyExc_TypeError, "expected a Run");
    RunObject *run = (RunObject *)argument;
    run->is_watched = run_state(&run->run) == RUN_PENDING;
    request_progress(&self->engine, PROGRESS_NOW);
    return PyBool_FromLong(run->is_watched);
}

static PyObject *engine_take_watched(EngineObject *self, PyObject *Py_UNUSED(ignored)) {
    uint64_t n_retired = count_retired(&self->engine);
    reap(self);
    if (!PyList_GET_SIZE(self->over)) {
        Py_BEGIN_ALLOW_THREADS
        await_retirement(&self->engine, n_retired);
        Py_END_ALLOW_THREADS
        reap(self);
    }
    PyObject *fresh = PyList_New(0), *over = self->over;
    if (fresh)
        self->over = fresh;
    return fresh ? over : NULL;
}

static PyObject *engine_count_sends(EngineObject *self, PyObject *argument) {
    int peer;
    PortObject *port =
        PyArg_Parse(argument, "i", &peer) ? find_port(self, peer, P2P_CHANNEL) : NULL;
    return port ? PyLong_FromUnsignedLongLong(port->n_sends) : NULL;
}

static PyObject *engine_get_is_busy(EngineObject *self, void *Py_UNUSED(closure)) {
    return PyBool_FromLong(is_busy(&self->engine));
}

#define METHOD(name, flags) {#name, AS_METHOD(engine_##name), flags, NULL}
#define MEMBER(name, type, flags) {#name, type, offsetof(EngineObject, name), flags, NULL}

static PyMethodDef methods[] = {
    METHOD(join, METH_VARARGS),
    METHOD(use_planner, METH_VARARGS),
    METHOD(attach, METH_VARARGS),
    METHOD(prepare, METH_VARARGS),
    METHOD(prepare_refusal, METH_VARARGS),
    METHOD(nudge, METH_NOARGS),
    METHOD(empty_links, METH_NOARGS),
    METHOD(abort, METH_NOARGS),
    METHOD(close, METH_NOARGS),
    METHOD(watch, METH_O),
    METHOD(take_watched, METH_NOARGS),
    METHOD(count_sends, METH_O),
    {"expose", AS_METHOD(expose_window), METH_VARARGS, NULL},
    {"pending_runs", AS_METHOD(list_pending_runs), METH_NOARGS, NULL},
    {"recent_runs", AS_METHOD(list_recent_runs), METH_NOARGS, NULL},
    {"find_overdue", AS_METHOD(find_overdue), METH_VARARGS, NULL},
    {0},
};

static PyMemberDef members[] = {
    MEMBER(handler, T_OBJECT_EX, 0),
    MEMBER(is_open, T_BOOL, 0),
    MEMBER(n_collectives, T_ULONG, READONLY),
    MEMBER(last_thread, T_ULONG, READONLY),
    {0},
};

PyTypeObject EngineType = {
    .ob_base = PyVarObject_HEAD_INIT(NULL, 0).tp_name = "ccl.engine._engine.Engine",
    .tp_basicsize = sizeof(EngineObject),
    .tp_flags = Py_TPFLAGS_HAVE_GC,
    .tp_new = engine_new,
    .tp_traverse = (traverseproc)engine_traverse,
    .tp_clear = (inquiry)engine_clear,
    .tp_dealloc = (destructor)engine_dealloc,
    .tp_methods = methods,
    .tp_members = members,
    .tp_getset = (PyGetSetDef[]){{.name = "is_busy", .get = (getter)engine_get_is_busy}, {0}},
};
