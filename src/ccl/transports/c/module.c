/* ccl.transports._links: Python's handles on connections and links. _links.pyi documents it.
 *
 * Each is closed when it is dropped, so an interrupt cannot leave one open. In a forked child it is
 * only forgotten: closing would tell the peer that the parent has. */
#include "plugin.h"

#include <unistd.h>

#include "shm.h"
#include "stream.h"
#include "tcp.h"

typedef struct {
    PyObject_HEAD
    pid_t pid;
    Connection *connection;
    Py_buffer multicast, peer_multicast; /* Of one through shared memory. */
} NativeConnection;

typedef struct {
    PyObject_HEAD
    pid_t pid;
    Link *link;
    NativeConnection *connection; /* NULL for a plugin's. */
    PluginStream plugin;
} NativeLink;

/* ---- Links ---- */

static void link_dealloc(NativeLink *self) {
    if (self->link && self->pid == getpid())
        self->link->ops->destroy(self->link);
    Py_XDECREF(self->connection);
    Py_XDECREF(self->plugin.object);
    Py_XDECREF(self->plugin.error);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *link_provide_segment(NativeLink *self, PyObject *args) {
    unsigned long long address;
    Py_ssize_t nbytes;
    if (!PyArg_ParseTuple(args, "Kn", &address, &nbytes))
        return NULL;
    if (!self->connection || !self->connection->multicast.buf)
        return PyErr_Format(PyExc_TypeError, "only a shared-memory link maps segments");
    shm_provide_segment(self->link, (char *)(uintptr_t)address, nbytes);
    Py_RETURN_NONE;
}

static PyObject *link_linger(NativeLink *self, PyObject *Py_UNUSED(ignored)) {
    self->link->lingers = true;
    Py_RETURN_NONE;
}

static PyObject *link_capsule(NativeLink *self, void *Py_UNUSED(closure)) {
    return PyCapsule_New(self->link, LINK_CAPSULE, NULL);
}

static PyObject *link_error(NativeLink *self, void *Py_UNUSED(closure)) {
    int number = self->link->error_number;
    if (self->plugin.error)
        return Py_NewRef(self->plugin.error);
    if (number)
        return PyObject_CallFunction(PyExc_OSError, "is", number, strerror(number));
    Py_RETURN_NONE;
}

static PyTypeObject NativeLinkType = {
    .ob_base = PyVarObject_HEAD_INIT(NULL, 0).tp_name = "ccl.transports._links.NativeLink",
    .tp_basicsize = sizeof(NativeLink),
    .tp_dealloc = (destructor)link_dealloc,
    .tp_methods =
        (PyMethodDef[]){{"provide_segment", (PyCFunction)link_provide_segment, METH_VARARGS, NULL},
                        {"linger", (PyCFunction)link_linger, METH_NOARGS, NULL},
                        {0}},
    .tp_getset = (PyGetSetDef[]){{.name = "capsule", .get = (getter)link_capsule},
                                 {.name = "error", .get = (getter)link_error},
                                 {0}},
};

static NativeLink *new_link(void) {
    NativeLink *self = (NativeLink *)PyType_GenericAlloc(&NativeLinkType, 0);
    if (self)
        self->pid = getpid();
    return self;
}

/* `part` is what `self` was to hold. Without it, errno says why. */
static PyObject *made(void *self, const void *part) {
    if (part)
        return self;
    if (!PyErr_Occurred())
        PyErr_SetFromErrno(PyExc_OSError);
    Py_DECREF(self);
    return NULL;
}

static PyObject *over_plugin(PyObject *Py_UNUSED(module), PyObject *object) {
    NativeLink *self = new_link();
    if (!self)
        return NULL;
    self->plugin.object = Py_NewRef(object);
    if ((self->link = stream_link_new(&plugin_ops, &self->plugin)))
        self->link->calls_python = true;
    return made(self, self->link);
}

/* ---- Connections ---- */

static void connection_dealloc(NativeConnection *self) {
    if (self->connection && self->pid == getpid())
        self->connection->ops->destroy(self->connection);
    PyBuffer_Release(&self->multicast);
    PyBuffer_Release(&self->peer_multicast);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *connection_open_link(NativeConnection *self, PyObject *args) {
    unsigned long long communicator;
    unsigned rank, peer;
    int channel;
    NativeLink *link =
        PyArg_ParseTuple(args, "KIIi", &communicator, &rank, &peer, &channel) ? new_link() : NULL;
    if (!link)
        return NULL;
    link->connection = (NativeConnection *)Py_NewRef(self);
    LinkId id = {communicator, rank, peer, channel};
    return made(link, link->link = self->connection->ops->open_link(self->connection, id));
}

/* It runs under the connection's lock, so it must run no Python code: not even the collector. */
static bool is_among(LinkId id, void *closed) {
    PyObject *name = PyLong_FromUnsignedLongLong(id.communicator + id.rank); /* A lease's name. */
    bool is_found = name && PyDict_GetItem(closed, name);
    Py_XDECREF(name);
    PyErr_Clear();
    return is_found;
}

static PyObject *connection_clean_up(NativeConnection *self, PyObject *closed) {
    if (!PyDict_Check(closed))
        return PyErr_Format(PyExc_TypeError, "expected a dict");
    return PyBool_FromLong(self->connection->ops->clean_up(self->connection, is_among, closed));
}

static PyObject *connection_note_peer_end(NativeConnection *self, PyObject *Py_UNUSED(ignored)) {
    self->connection->ops->note_peer_end(self->connection);
    Py_RETURN_NONE;
}

static PyObject *connection_close(NativeConnection *self, PyObject *Py_UNUSED(ignored)) {
    self->connection->ops->close(self->connection);
    Py_RETURN_NONE;
}

static PyObject *connection_has_bit(NativeConnection *self, void *bit) {
    return PyBool_FromLong(self->connection->ops->state(self->connection) & (uintptr_t)bit);
}

#define STATE(name, bit) {#name, (getter)connection_has_bit, NULL, NULL, (void *)bit}
#define METHOD(name, flags) {#name, (PyCFunction)connection_##name, flags, NULL}

static PyTypeObject NativeConnectionType = {
    .ob_base = PyVarObject_HEAD_INIT(NULL, 0).tp_name = "ccl.transports._links.NativeConnection",
    .tp_basicsize = sizeof(NativeConnection),
    .tp_dealloc = (destructor)connection_dealloc,
    .tp_methods = (PyMethodDef[]){METHOD(open_link, METH_VARARGS),
                                  METHOD(clean_up, METH_O),
                                  METHOD(note_peer_end, METH_NOARGS),
                                  METHOD(close, METH_NOARGS),
                                  {0}},
    .tp_getset = (PyGetSetDef[]){STATE(is_broken, IS_BROKEN),
                                 STATE(is_full, IS_FULL),
                                 STATE(owes_delivery, OWES_DELIVERY),
                                 {0}},
};

static NativeConnection *new_connection(void) {
    NativeConnection *self = (NativeConnection *)PyType_GenericAlloc(&NativeConnectionType, 0);
    if (self)
        self->pid = getpid();
    return self;
}

static bool has_multicast_size(const Py_buffer *buffer) {
    if (buffer->len != sizeof(Multicast))
        PyErr_Format(PyExc_OSError, "a multicast buffer has %zu bytes, not %zd", sizeof(Multicast),
                     buffer->len);
    return buffer->len == sizeof(Multicast);
}

static PyObject *over_memory(PyObject *Py_UNUSED(module), PyObject *args) {
    NativeConnection *self = new_connection();
    int file, side, doorbell, peer_pid;
    if (!self)
        return NULL;
    if (PyArg_ParseTuple(args, "iiw*w*ii", &file, &side, &self->multicast, &self->peer_multicast,
                         &doorbell, &peer_pid) &&
        has_multicast_size(&self->multicast) && has_multicast_size(&self->peer_multicast))
        self->connection = shm_connection_new(file, side, self->multicast.buf,
                                              self->peer_multicast.buf, doorbell, peer_pid);
    return made(self, self->connection);
}

static PyObject *over_socket(PyObject *Py_UNUSED(module), PyObject *args) {
    int socket, doorbell;
    NativeConnection *self =
        PyArg_ParseTuple(args, "ii", &socket, &doorbell) ? new_connection() : 0;
    return self ? made(self, self->connection = tcp_connection_new(socket, doorbell)) : NULL;
}

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "ccl.transports._links",
    .m_size = -1,
    .m_methods = (PyMethodDef[]){{"over_memory", over_memory, METH_VARARGS, NULL},
                                 {"over_socket", over_socket, METH_VARARGS, NULL},
                                 {"over_plugin", over_plugin, METH_O, NULL},
                                 {0}},
};

PyMODINIT_FUNC PyInit__links(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module &&
        (PyModule_AddType(module, &NativeLinkType) < 0 ||
         PyModule_AddType(module, &NativeConnectionType) < 0 ||
         PyModule_AddIntConstant(module, "SHM_FILE_BYTES", shm_file_bytes(MOST_QUEUES)) < 0 ||
         PyModule_AddIntConstant(module, "MULTICAST_BYTES", sizeof(Multicast)) < 0 ||
         PyModule_AddIntMacro(module, SMALL_MESSAGE_BYTES) < 0 ||
         PyModule_AddIntMacro(module, SIDE_FIRST) < 0 ||
         PyModule_AddIntMacro(module, SIDE_SECOND) < 0 ||
         PyModule_AddIntMacro(module, SIDE_LOOPBACK) < 0))
        Py_CLEAR(module);
    return module;
}
