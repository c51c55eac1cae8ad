/* ccl.transports._links: Python's handle on a link. _links.pyi documents it. */
#include "plugin.h"

#include "shm.h"
#include "stream.h"

typedef struct {
    PyObject_HEAD
    Link *link;
    Py_buffer memory, board, peer_board; /* Of a shared-memory link. */
    PluginStream plugin;                 /* Of a plugin's. */
} NativeLink;

static void native_dealloc(NativeLink *self) {
    if (self->link)
        self->link->ops->destroy(self->link);
    PyBuffer_Release(&self->memory);
    PyBuffer_Release(&self->board);
    PyBuffer_Release(&self->peer_board);
    Py_XDECREF(self->plugin.object);
    Py_XDECREF(self->plugin.error);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *native_provide_segment(NativeLink *self, PyObject *args) {
    unsigned long long address;
    Py_ssize_t nbytes;
    if (!PyArg_ParseTuple(args, "Kn", &address, &nbytes))
        return NULL;
    if (!self->memory.buf)
        return PyErr_Format(PyExc_TypeError, "only a shared-memory link borrows segments");
    shm_provide_segment(self->link, (const char *)(uintptr_t)address, nbytes);
    Py_RETURN_NONE;
}

static PyObject *native_capsule(NativeLink *self, void *Py_UNUSED(closure)) {
    return PyCapsule_New(self->link, LINK_CAPSULE, NULL);
}

static PyObject *native_error(NativeLink *self, void *Py_UNUSED(closure)) {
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
    .tp_dealloc = (destructor)native_dealloc,
    .tp_methods =
        (PyMethodDef[]){
            {"provide_segment", (PyCFunction)native_provide_segment, METH_VARARGS, NULL}, {0}},
    .tp_getset = (PyGetSetDef[]){{.name = "capsule", .get = (getter)native_capsule},
                                 {.name = "error", .get = (getter)native_error},
                                 {0}},
};

static NativeLink *native_new(void) {
    return (NativeLink *)PyType_GenericAlloc(&NativeLinkType, 0);
}

static PyObject *with_link(NativeLink *self, Link *link) {
    if ((self->link = link))
        return (PyObject *)self;
    Py_DECREF(self);
    return PyErr_Occurred() ? NULL : PyErr_NoMemory();
}

static bool has_length(const Py_buffer *buffer, size_t nbytes) {
    if ((size_t)buffer->len != nbytes)
        PyErr_Format(PyExc_OSError, "a link needs %zu bytes, not %zd", nbytes, buffer->len);
    return (size_t)buffer->len == nbytes;
}

static PyObject *over_memory(PyObject *Py_UNUSED(module), PyObject *args) {
    NativeLink *self = native_new();
    int side, doorbell, peer_pid;
    if (!self)
        return NULL;
    if (!PyArg_ParseTuple(args, "w*w*w*iii", &self->memory, &self->board, &self->peer_board, &side,
                          &doorbell, &peer_pid) ||
        !has_length(&self->memory, shm_file_bytes()) ||
        !has_length(&self->board, shm_board_bytes()) ||
        !has_length(&self->peer_board, shm_board_bytes()))
        return with_link(self, NULL);
    return with_link(self, shm_link_new(self->memory.buf, self->board.buf, self->peer_board.buf,
                                        side, doorbell, peer_pid));
}

static PyObject *over_socket(PyObject *Py_UNUSED(module), PyObject *socket) {
    int fd = PyObject_AsFileDescriptor(socket);
    NativeLink *self = fd < 0 ? NULL : native_new();
    return self ? with_link(self, stream_link_new(&socket_ops, (void *)(intptr_t)fd)) : NULL;
}

static PyObject *over_plugin(PyObject *Py_UNUSED(module), PyObject *object) {
    NativeLink *self = native_new();
    if (!self)
        return NULL;
    self->plugin.object = Py_NewRef(object);
    Link *link = stream_link_new(&plugin_ops, &self->plugin);
    if (link)
        link->calls_python = true;
    return with_link(self, link);
}

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "ccl.transports._links",
    .m_size = -1,
    .m_methods = (PyMethodDef[]){{"over_memory", over_memory, METH_VARARGS, NULL},
                                 {"over_socket", over_socket, METH_O, NULL},
                                 {"over_plugin", over_plugin, METH_O, NULL},
                                 {0}},
};

PyMODINIT_FUNC PyInit__links(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddType(module, &NativeLinkType) < 0 ||
                   PyModule_AddIntConstant(module, "SHM_FILE_BYTES", shm_file_bytes()) < 0 ||
                   PyModule_AddIntConstant(module, "BOARD_BYTES", shm_board_bytes()) < 0 ||
                   PyModule_AddIntMacro(module, SMALL_MESSAGE_BYTES) < 0 ||
                   PyModule_AddIntMacro(module, SIDE_FIRST) < 0 ||
                   PyModule_AddIntMacro(module, SIDE_SECOND) < 0 ||
                   PyModule_AddIntMacro(module, SIDE_LOOPBACK) < 0))
        Py_CLEAR(module);
    return module;
}
