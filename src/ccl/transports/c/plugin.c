/* Called without the GIL, like every link operation. */
#include "plugin.h"

#include "stream.h"

/* Keep the pending exception, unless it is not the plugin's: the handler of a signal can raise
 * inside any Python code, and the engine's caller must get that exception as it is. */
static void keep_error(PluginStream *self) {
    if (!PyErr_ExceptionMatches(PyExc_Exception))
        return;
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    Py_XSETREF(self->error, error);
    Py_XDECREF(type);
    Py_XDECREF(traceback);
}

/* The memory is valid for one call, so a view that was kept, in a traceback too, must fail. */
static void take_back(PyObject *view) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    Py_XDECREF(PyObject_CallMethod(view, "release", NULL));
    Py_DECREF(view);
    if (type)
        PyErr_Restore(type, error, traceback);
}

static ssize_t transfer(PluginStream *self, const char *method, char *bytes, size_t nbytes,
                        int access) {
    PyGILState_STATE gil = PyGILState_Ensure();
    Py_ssize_t moved = 0;
    if (!PyErr_Occurred() && !self->error) {
        PyObject *view = PyMemoryView_FromMemory(bytes, nbytes, access);
        PyObject *result = view ? PyObject_CallMethod(self->object, method, "O", view) : NULL;
        moved = result ? PyNumber_AsSsize_t(result, NULL) : -1;
        if (!PyErr_Occurred() && (moved < 0 || (size_t)moved > nbytes))
            PyErr_Format(PyExc_ValueError, "%s() returned %zd for %zu bytes", method, moved,
                         nbytes);
        Py_XDECREF(result);
        if (view)
            take_back(view);
        if (PyErr_Occurred()) {
            keep_error(self);
            moved = 0;
        }
    }
    if (self->error)
        moved = -1;
    PyGILState_Release(gil);
    errno = EIO;
    return moved;
}

static ssize_t plugin_write(void *stream, const struct iovec *parts, int Py_UNUSED(n_parts)) {
    return transfer(stream, "write", parts->iov_base, parts->iov_len, PyBUF_READ);
}

static ssize_t plugin_read(void *stream, char *target, size_t nbytes) {
    return transfer(stream, "read_into", target, nbytes, PyBUF_WRITE);
}

static void plugin_describe_wait(void *stream, int wants, struct pollfd *wait) {
    PluginStream *self = stream;
    PyGILState_STATE gil = PyGILState_Ensure();
    wait->fd = -1;
    if (!PyErr_Occurred()) {
        PyObject *pair =
            PyObject_CallMethod(self->object, "wait_for", "NN", PyBool_FromLong(wants & WANT_READ),
                                PyBool_FromLong(wants & WANT_WRITE));
        if (!pair || !PyArg_Parse(pair, "(ih):wait_for", &wait->fd, &wait->events))
            keep_error(self);
        Py_XDECREF(pair);
    }
    PyGILState_Release(gil);
}

const StreamOps plugin_ops = {
    .write = plugin_write, .read = plugin_read, .describe_wait = plugin_describe_wait};
