/* System calls that some builds of Python lack, a mapping that holds no descriptor, and buffers. */
#include <Python.h>

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#ifndef SYS_pidfd_open
#define SYS_pidfd_open 434
#endif

typedef struct {
    PyObject_HEAD
    char *start;
    Py_ssize_t nbytes;
    int writable;
} Mapping;

static PyObject *mapping_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    static char *names[] = {"fd", "writable", NULL};
    int fd, writable;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "ip", names, &fd, &writable))
        return NULL;
    struct stat status;
    if (fstat(fd, &status) < 0)
        return PyErr_SetFromErrno(PyExc_OSError);
    /* Without the seal, whoever else holds the file could turn our next read into SIGBUS. */
    int seals = fcntl(fd, F_GET_SEALS);
    if (seals < 0 || !(seals & F_SEAL_SHRINK))
        return PyErr_Format(PyExc_OSError, "descriptor %d is not a sealed memory file", fd);
    char *start = mmap(NULL, status.st_size, PROT_READ | (writable ? PROT_WRITE : 0),
                       MAP_SHARED | MAP_NORESERVE, fd, 0);
    if (start == MAP_FAILED)
        return PyErr_SetFromErrno(PyExc_OSError);
    Mapping *self = (Mapping *)type->tp_alloc(type, 0);
    if (!self) {
        munmap(start, status.st_size);
        return NULL;
    }
    self->start = start;
    self->nbytes = status.st_size;
    self->writable = writable;
    return (PyObject *)self;
}

static void mapping_dealloc(Mapping *self) {
    munmap(self->start, self->nbytes);
    Py_TYPE(self)->tp_free(self);
}

static int mapping_get_buffer(Mapping *self, Py_buffer *view, int flags) {
    return PyBuffer_FillInfo(view, (PyObject *)self, self->start, self->nbytes, !self->writable,
                             flags);
}

static PyObject *mapping_blank(Mapping *self, PyObject *Py_UNUSED(ignored)) {
    if (mmap(self->start, self->nbytes, PROT_READ | (self->writable ? PROT_WRITE : 0),
             MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED, -1, 0) == MAP_FAILED)
        return PyErr_SetFromErrno(PyExc_OSError);
    Py_RETURN_NONE;
}

static PyObject *mapping_drop_pages(Mapping *self, PyObject *args) {
    Py_ssize_t offset_bytes, nbytes;
    if (!PyArg_ParseTuple(args, "nn", &offset_bytes, &nbytes))
        return NULL;
    if (madvise(self->start + offset_bytes, nbytes, MADV_REMOVE) < 0)
        return PyErr_SetFromErrno(PyExc_OSError);
    Py_RETURN_NONE;
}

static PyObject *mapping_address(Mapping *self, void *Py_UNUSED(closure)) {
    return PyLong_FromVoidPtr(self->start);
}

static PyObject *mapping_nbytes(Mapping *self, void *Py_UNUSED(closure)) {
    return PyLong_FromSsize_t(self->nbytes);
}

static PyTypeObject MappingType = {
    .ob_base = PyVarObject_HEAD_INIT(NULL, 0).tp_name = "ccl._os.Mapping",
    .tp_basicsize = sizeof(Mapping),
    .tp_new = mapping_new,
    .tp_dealloc = (destructor)mapping_dealloc,
    .tp_as_buffer = &(PyBufferProcs){.bf_getbuffer = (getbufferproc)mapping_get_buffer},
    .tp_methods =
        (PyMethodDef[]){{"blank", (PyCFunction)mapping_blank, METH_NOARGS, NULL},
                        {"drop_pages", (PyCFunction)mapping_drop_pages, METH_VARARGS, NULL},
                        {0}},
    .tp_getset = (PyGetSetDef[]){{.name = "address", .get = (getter)mapping_address},
                                 {.name = "nbytes", .get = (getter)mapping_nbytes},
                                 {0}},
};

/* Before Python 3.12, only C can have the buffer protocol. */
static int exporter_get_buffer(PyObject *self, Py_buffer *view, int flags) {
    PyObject *memory = PyObject_CallMethod(self, "tomemory", NULL);
    int status = memory ? PyObject_GetBuffer(memory, view, flags) : -1;
    Py_XDECREF(memory);
    return status;
}

static PyTypeObject ExporterType = {
    .ob_base = PyVarObject_HEAD_INIT(NULL, 0).tp_name = "ccl._os.Exporter",
    .tp_flags = Py_TPFLAGS_BASETYPE,
    .tp_as_buffer = &(PyBufferProcs){.bf_getbuffer = exporter_get_buffer},
};

static PyObject *memory_file(PyObject *Py_UNUSED(module), PyObject *args) {
    const char *name;
    Py_ssize_t nbytes;
    if (!PyArg_ParseTuple(args, "sn", &name, &nbytes))
        return NULL;
    int fd = memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (fd >= 0 && ftruncate(fd, nbytes) == 0 &&
        fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) == 0)
        return PyLong_FromLong(fd);
    PyErr_SetFromErrno(PyExc_OSError);
    if (fd >= 0)
        close(fd);
    return NULL;
}

static PyObject *pidfd_open(PyObject *Py_UNUSED(module), PyObject *args) {
    int pid;
    if (!PyArg_ParseTuple(args, "i", &pid))
        return NULL;
    long fd = syscall(SYS_pidfd_open, pid, 0);
    return fd < 0 ? PyErr_SetFromErrno(PyExc_OSError) : PyLong_FromLong(fd);
}

static PyObject *variables_with_prefix(PyObject *Py_UNUSED(module), PyObject *argument) {
    const char *prefix = PyUnicode_AsUTF8(argument);
    PyObject *found = prefix ? PyList_New(0) : NULL;
    for (char **entry = environ; found && entry && *entry; entry++) {
        if (**entry != *prefix || strncmp(*entry, prefix, strlen(prefix)))
            continue;
        PyObject *text = PyBytes_FromString(*entry);
        if (!text || PyList_Append(found, text) < 0)
            Py_CLEAR(found);
        Py_XDECREF(text);
    }
    return found;
}

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "ccl._os",
    .m_size = -1,
    .m_methods = (PyMethodDef[]){{"memory_file", memory_file, METH_VARARGS, NULL},
                                 {"variables_with_prefix", variables_with_prefix, METH_O, NULL},
                                 {"pidfd_open", pidfd_open, METH_VARARGS, NULL},
                                 {0}},
};

PyMODINIT_FUNC PyInit__os(void) {
    PyObject *module = PyModule_Create(&definition);
    ExporterType.tp_new = PyBaseObject_Type.tp_new;
    if (module &&
        (PyModule_AddType(module, &MappingType) < 0 || PyModule_AddType(module, &ExporterType) < 0))
        Py_CLEAR(module);
    return module;
}
