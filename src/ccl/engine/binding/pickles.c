/* Objects as bytes. objects.py has the format of one whose arrays lie outside its pickle. */
#include "build.h"

#include <endian.h>

enum { PICKLE_PROTOCOL = 5, PICKLE_STOP = '.' };
enum { MIN_VIEWED_BYTES = 448 }; /* A shorter pickle is sooner copied than given a memoryview. */

/* ---- Numbers ----
 * Most objects in collectives are one, and making a Pickler takes longer than the whole call. */

enum { PICKLE_FLOAT = 'G', PICKLE_INT32 = 'J', FLOAT_PICKLE_BYTES = 10, INT32_PICKLE_BYTES = 6 };

/* 0 if it is no such number. */
static size_t dump_number(PyObject *object, char pickle[FLOAT_PICKLE_BYTES]) {
    if (PyFloat_CheckExact(object)) {
        *pickle = PICKLE_FLOAT;
        PyFloat_Pack8(PyFloat_AS_DOUBLE(object), pickle + 1, false);
        pickle[FLOAT_PICKLE_BYTES - 1] = PICKLE_STOP;
        return FLOAT_PICKLE_BYTES;
    }
    int overflow = !PyLong_CheckExact(object);
    int64_t value = overflow ? 0 : PyLong_AsLongLongAndOverflow(object, &overflow);
    if (overflow || value != (int32_t)value)
        return 0;
    *pickle = PICKLE_INT32;
    memcpy(pickle + 1, &(uint32_t){htole32(value)}, sizeof(uint32_t));
    pickle[INT32_PICKLE_BYTES - 1] = PICKLE_STOP;
    return INT32_PICKLE_BYTES;
}

static PyObject *load_number(const char *pickle) {
    if (*pickle == PICKLE_FLOAT)
        return PyFloat_FromDouble(PyFloat_Unpack8(pickle + 1, false));
    uint32_t value;
    memcpy(&value, pickle + 1, sizeof value);
    return PyLong_FromLong((int32_t)le32toh(value));
}

/* ---- Sending ---- */

static bool dump_into(PyObject *object, PyObject *pieces) {
    static PyObject *dump, *keywords, *take_buffer;
    if (!dump &&
        !((keywords = Py_BuildValue("(N)", PyUnicode_InternFromString("buffer_callback"))) &&
          (take_buffer = PyUnicode_InternFromString("take_buffer")) &&
          (dump = PyObject_GetAttrString(hooks, "dump"))))
        return false;
    PyObject *protocol = PyLong_FromLong(PICKLE_PROTOCOL); /* A small int, so it cannot fail. */
    PyObject *callback = PyObject_GetAttr(pieces, take_buffer);
    PyObject *arguments[] = {object, pieces, protocol, callback};
    bool is_dumped = callback && succeeded(PyObject_Vectorcall(dump, arguments, 3, keywords));
    Py_XDECREF(callback);
    Py_DECREF(protocol);
    return is_dumped;
}

/* Bytes, or a list of memoryviews. The hook gets what pickle refuses, or writes in pieces. */
PyObject *dumps(PyObject *object) {
    static PyObject *pieces_type;
    char number[FLOAT_PICKLE_BYTES];
    size_t number_bytes = dump_number(object, number);
    if (number_bytes)
        return PyBytes_FromStringAndSize(number, number_bytes);
    if (!pieces_type && !(pieces_type = PyObject_GetAttrString(hooks, "PicklePieces")))
        return NULL;
    PyObject *pieces = PyObject_CallNoArgs(pieces_type), *pickle = NULL;
    if (!pieces)
        return NULL;
    if (dump_into(object, pieces))
        pickle = PyList_GET_SIZE(pieces) == 1 ? Py_NewRef(PyList_GET_ITEM(pieces, 0))
                                              : CALL_HOOK("checked_pickle", "OO", object, pieces);
    else if (PyErr_ExceptionMatches(PyExc_Exception))
        pickle = CALL_HOOK("checked_pickle", "ON", object, take_exception());
    Py_DECREF(pieces);
    return pickle;
}

static Piece piece_at(PyObject *pieces, Py_ssize_t index, size_t start_bytes) {
    PyObject *piece = PyList_GET_ITEM(pieces, index);
    if (PyBytes_Check(piece))
        return (Piece){PyBytes_AS_STRING(piece), start_bytes + PyBytes_GET_SIZE(piece)};
    const Py_buffer *view = PyMemoryView_GET_BUFFER(piece);
    return (Piece){view->buf, start_bytes + view->len};
}

size_t bytes_in(PyObject *pickle) {
    if (PyBytes_Check(pickle))
        return PyBytes_GET_SIZE(pickle);
    size_t nbytes = 0;
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(pickle); i++)
        nbytes = piece_at(pickle, i, nbytes).end_bytes;
    return nbytes;
}

/* Make the run's `extra` a source: bytes, or a list of bytes and memoryviews. */
bool send_extra(RunObject *self, Buffer *source) {
    if (PyBytes_Check(self->extra)) {
        source->data = PyBytes_AS_STRING(self->extra);
        return true;
    }
    Py_ssize_t n_pieces = PyList_GET_SIZE(self->extra);
    Layout *layout = allocate_zeros(1, sizeof *layout + n_pieces * sizeof(Piece));
    if (!(self->lengths = (size_t *)layout))
        return false;
    Piece *pieces = (Piece *)(layout + 1);
    for (Py_ssize_t i = 0; i < n_pieces; i++)
        pieces[i] = piece_at(self->extra, i, i ? pieces[i - 1].end_bytes : 0);
    layout->pieces = pieces;
    layout->n_pieces = n_pieces;
    source->data = (char *)layout; /* Only offsets from it count. */
    source->layout = layout;
    return true;
}

/* ---- Receiving ---- */

static void free_block(PyObject *capsule) {
    free(PyCapsule_GetPointer(capsule, NULL));
}

/* The target that the engine allocated, as an array that now owns it. Borrowed. */
PyObject *block_of(RunObject *self, npy_intp nbytes) {
    char **owned = &self->run.owned[REGION_TARGET];
    if (self->out.array)
        return (PyObject *)self->out.array;
    PyObject *block = PyArray_SimpleNewFromData(1, &nbytes, NPY_UINT8, *owned);
    PyObject *capsule = block ? PyCapsule_New(*owned, NULL, free_block) : NULL;
    if (!capsule) {
        Py_XDECREF(block);
        return NULL;
    }
    *owned = NULL;
    self->out.array = (PyArrayObject *)block;
    PyArray_SetBaseObject(self->out.array, capsule); /* It cannot fail on a new array. */
    return block;
}

static PyObject *load_plain(const char *bytes, size_t nbytes) {
    static PyObject *function;
    if ((nbytes == FLOAT_PICKLE_BYTES && *bytes == PICKLE_FLOAT) ||
        (nbytes == INT32_PICKLE_BYTES && *bytes == PICKLE_INT32))
        return load_number(bytes);
    if (!function && !(function = PyObject_GetAttrString(hooks, "loads")))
        return NULL;
    PyObject *view = nbytes < MIN_VIEWED_BYTES
                         ? PyBytes_FromStringAndSize(bytes, nbytes)
                         : PyMemoryView_FromMemory((char *)bytes, nbytes, PyBUF_READ);
    PyObject *object = view ? PyObject_CallOneArg(function, view) : NULL;
    Py_XDECREF(view);
    return object;
}

/* With `block_bytes`, they lie in the run's own target, which has that size. */
PyObject *loads(RunObject *self, const char *bytes, size_t nbytes, size_t block_bytes, int sender) {
    PyObject *object = NULL, *block;
    if (!block_bytes || bytes[nbytes - 1] == PICKLE_STOP)
        object = load_plain(bytes, nbytes);
    else if ((block = block_of(self, block_bytes)))
        object = CALL_HOOK("load_with_arrays", "Onn", block,
                           bytes - PyArray_BYTES((PyArrayObject *)block), nbytes);
    if (object || !PyErr_ExceptionMatches(PyExc_Exception))
        return object;
    PyObject *cause = take_exception();
    return CALL_HANDLER(engine_of(self), "refuse_pickle", "OiN", self->operation->name, sender,
                        cause);
}
