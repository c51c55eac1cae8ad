/* As bare.c, for two ranks and one socket: nothing but writes, reads and sums of float32. */
#include <Python.h>
#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#include <numpy/ndarraytypes.h>
#include <stdalign.h>
#include <sys/socket.h>

#include "copy.h"
#include "link.h"

enum { MAX_PIECE_BYTES = 4 << 20 };

static int connection, me, scatters, bypasses_cache, piece_bytes;
static alignas(4096) float inbox[MAX_PIECE_BYTES / sizeof(float)];

/* A long piece follows a gap, or the kernel's copy would meet the slow case that copy.h avoids. */
static size_t gap_for(size_t nbytes) {
    return nbytes > SMALL_MESSAGE_BYTES ? GRAIN_BYTES : 0;
}

/* Send or receive more of a piece and its gap, and return the count so far. */
static size_t move(bool sending, char *piece, size_t nbytes, size_t done) {
    static char gap[GRAIN_BYTES];
    size_t gap_bytes = gap_for(nbytes), at = done < gap_bytes ? 0 : done - gap_bytes;
    struct iovec parts[] = {{gap, gap_bytes + at - done}, {piece + at, nbytes - at}};
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = 2};
    ssize_t result;
    if (done < gap_bytes)
        result = sending ? sendmsg(connection, &message, MSG_DONTWAIT)
                         : recvmsg(connection, &message, MSG_DONTWAIT);
    else
        result = sending ? send(connection, piece + at, nbytes - at, MSG_DONTWAIT)
                         : recv(connection, piece + at, nbytes - at, MSG_DONTWAIT);
    if (result == 0 || (result < 0 && errno != EAGAIN))
        Py_FatalError("the peer is gone");
    return result < 0 ? done : done + result;
}

static void exchange(char *out, size_t out_bytes, char *in, size_t in_bytes) {
    size_t to_send = gap_for(out_bytes) + out_bytes, to_get = gap_for(in_bytes) + in_bytes;
    for (size_t sent = 0, got = 0; sent < to_send || got < to_get;) {
        if (sent < to_send)
            sent = move(true, out, out_bytes, sent);
        if (got < to_get)
            got = move(false, in, in_bytes, got);
    }
}

/* Each adds everything, or adds its half and then they swap the sums. */
static void all_reduce(char *x, size_t nbytes) {
    size_t half = scatters && nbytes % (2 * sizeof(float)) == 0 ? nbytes / 2 : 0;
    for (size_t at = 0; at < nbytes - half; at += piece_bytes) {
        size_t length = min_size(nbytes - half - at, piece_bytes);
        char *mine = x + me * half + at, *other = x + !me * half + at;
        exchange(other, length, (char *)inbox, length);
        for (size_t i = 0; i < length / sizeof(float); i++)
            ((float *)mine)[i] += inbox[i];
        if (half)
            exchange(mine, length, other, length);
    }
}

static void all_gather(char *x, size_t nbytes, char *out) {
    for (size_t at = 0; at < nbytes; at += piece_bytes) {
        size_t length = min_size(nbytes - at, piece_bytes);
        exchange(x + at, length, out + !me * nbytes + at, length);
        (bypasses_cache ? streaming_copy : cached_copy)(out + me * nbytes + at, x + at, length);
    }
}

static void broadcast(char *x, size_t nbytes, bool is_root) {
    for (size_t at = 0; at < nbytes; at += piece_bytes) {
        size_t length = min_size(nbytes - at, piece_bytes);
        exchange(x + at, is_root ? length : 0, x + at, is_root ? 0 : length);
    }
}

/* Takes the arguments of its namesake in bare.c. */
static PyObject *call(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t n_args) {
    PyArrayObject *x = (PyArrayObject *)args[0];
    size_t nbytes = PyArray_DIM(x, 0) * sizeof(float);
    if (n_args == 1)
        all_reduce(PyArray_DATA(x), nbytes);
    else if (PyLong_Check(args[1]))
        broadcast(PyArray_DATA(x), nbytes, PyLong_AsLong(args[1]) == me);
    else
        all_gather(PyArray_DATA(x), nbytes, PyArray_DATA((PyArrayObject *)args[1]));
    Py_RETURN_NONE;
}

static PyObject *join(PyObject *Py_UNUSED(module), PyObject *args) {
    return PyArg_ParseTuple(args, "ii", &connection, &me) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *tune(PyObject *Py_UNUSED(module), PyObject *args) {
    bool parsed = PyArg_ParseTuple(args, "ppi", &scatters, &bypasses_cache, &piece_bytes);
    return parsed ? Py_NewRef(Py_None) : NULL;
}

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "_bare_tcp",
    .m_methods = (PyMethodDef[]){{"call", (PyCFunction)(void (*)(void))call, METH_FASTCALL, NULL},
                                 {"join", join, METH_VARARGS, NULL},
                                 {"tune", tune, METH_VARARGS, NULL},
                                 {0}},
};

PyMODINIT_FUNC PyInit__bare_tcp(void) {
    return PyModule_Create(&definition);
}
