/* Reads the arguments that are numbers: ranks, tags, counts and timeouts. */
#include "binding.h"

static const int64_t MAX_ROWS = (int64_t)1 << 62;

/* Its value if it is plainly a whole number from 0; else -1. */
static int64_t plain_count(PyObject *object) {
    int overflow;
    if (!PyLong_CheckExact(object) &&
        (!PyArray_IsScalar(object, Integer) || PyArray_IsScalar(object, Timedelta)))
        return -1;
    int64_t value = PyLong_AsLongLongAndOverflow(object, &overflow);
    return value < 0 ? -1 : value;
}

static bool take_int(PyObject *checked, int64_t *value) {
    if (checked)
        *value = PyLong_AsLongLong(checked);
    return succeeded(checked);
}

bool read_int(PyObject *object, const char *what, int64_t highest, int64_t *value) {
    *value = plain_count(object);
    return (0 <= *value && *value <= highest) ||
           take_int(CALL_HOOK("checked_int", "OsiL", object, what, 0, (long long)highest), value);
}

bool read_peer(PyObject *object, const char *what, int size, int *peer) {
    int64_t value = plain_count(object);
    if (object == nobody)
        value = NO_PEER;
    else if (object == any_peer && strcmp(what, "src") == 0)
        value = ANY_PEER;
    else if ((value < 0 || value >= size) &&
             !take_int(CALL_HOOK("checked_peer", "Osi", object, what, size), &value))
        return false;
    *peer = value;
    return true;
}

/* The hook gets what is not plainly above 0. */
static bool read_seconds(PyObject *object, const char *hook, double *seconds) {
    *seconds = PyFloat_CheckExact(object) ? PyFloat_AS_DOUBLE(object) : plain_count(object);
    if (*seconds > 0)
        return true;
    PyObject *checked = CALL_HOOK(hook, "(O)", object);
    if (checked)
        *seconds = PyFloat_AsDouble(checked);
    return succeeded(checked);
}

bool read_timeout(PyObject *object, double *timeout_s) {
    return object == Py_None || read_seconds(object, "checked_timeout", timeout_s);
}

bool read_limit(PyObject *object, double *limit_s) {
    *limit_s = INFINITY;
    return object == Py_None || read_seconds(object, "checked_limit", limit_s);
}

static int64_t count_at(PyObject *object, int index) {
    if (!PyArray_CheckExact(object))
        return plain_count(PySequence_Fast_GET_ITEM(object, index));
    PyArrayObject *array = (PyArrayObject *)object;
    void *item = PyArray_GETPTR1(array, index);
    return PyArray_ITEMSIZE(array) == 8 ? *(int64_t *)item : *(int32_t *)item;
}

static bool read_plain_counts(PyObject *object, int size, size_t *counts, size_t *total) {
    PyArrayObject *array = (PyArrayObject *)object;
    if (PyArray_CheckExact(object) ? PyArray_NDIM(array) != 1 || PyArray_DIM(array, 0) != size ||
                                         !PyArray_ISSIGNED(array) || PyArray_ITEMSIZE(array) < 4 ||
                                         !PyArray_ISBEHAVED_RO(array)
                                   : (!PyList_CheckExact(object) && !PyTuple_CheckExact(object)) ||
                                         Py_SIZE(object) != size)
        return false;
    *total = 0;
    for (int rank = 0; rank < size; rank++) {
        int64_t count = count_at(object, rank);
        if (count < 0 || count > MAX_ROWS - (int64_t)*total)
            return false;
        *total += counts[rank] = count;
    }
    return true;
}

bool read_counts(PyObject *object, const char *what, int size, size_t *counts, size_t *total) {
    if (read_plain_counts(object, size, counts, total))
        return true;
    PyObject *checked =
        CALL_HOOK("checked_counts", "OsiL", object, what, size, (long long)MAX_ROWS);
    bool are_read = checked && read_plain_counts(checked, size, counts, total);
    Py_XDECREF(checked);
    return are_read;
}

PyObject *list_of(const size_t *counts, size_t n_counts) {
    PyObject *list = PyList_New(n_counts);
    for (size_t i = 0; list && i < n_counts; i++) {
        PyObject *count = PyLong_FromSize_t(counts[i]);
        PyList_SET_ITEM(list, i, count);
        if (!count)
            Py_CLEAR(list);
    }
    return list;
}
