/* The probes of the machine, in the shape of the cells: what a collective costs when it does
 * nothing but move and add float32. No check, no header, no failure, no sleep. bare.py has the
 * knobs.
 *
 * Each rank posts pieces in order, and every other rank fetches each of them, or skips it. In
 * the last two ways, ranks meet, and then both read and write each other's arrays. */
#include <Python.h>
#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#include <numpy/ndarraytypes.h>
#include <sched.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <sys/uio.h>

#include "copy.h"

enum { MAX_RANKS = 16, N_PIECES = 16, MAX_PIECE_BYTES = 1 << 20, INLINE_BYTES = 32 };
enum { STAGED, STREAMED, PULLED, MAPPED, PUSHED, PUSHED_MAPPED };

typedef struct {
    struct {
        alignas(128) atomic_ulong count;
    } n_finished[MAX_RANKS]; /* Of each peer's pieces. */
    struct {
        alignas(128) atomic_ulong number;
        uintptr_t address;
        alignas(INLINE_BYTES) char bytes[INLINE_BYTES];
    } notices[N_PIECES];
    alignas(128) atomic_ulong n_meetings;
    uintptr_t array;
    alignas(4096) char stage[N_PIECES * MAX_PIECE_BYTES];
    pid_t pid;
} Queue;

static Queue *queues;
static int me, size, crowded;
static int way, piece_bytes, bypasses_cache, scatters, uses_memcpy;
static unsigned long n_meetings, n_posted, n_known_finished, n_fetched[MAX_RANKS];
static alignas(4096) char inbox[MAX_PIECE_BYTES], sum[MAX_PIECE_BYTES];

#define FOR_EACH_PEER(peer) for (int peer = (me + 1) % size; peer != me; peer = (peer + 1) % size)

static size_t least(size_t a, size_t b) {
    return a < b ? a : b;
}

/* Acquire: what was written or read before the count rose comes before what we do next. */
static unsigned long await(atomic_ulong *count, unsigned long wanted) {
    unsigned long seen;
    while ((seen = atomic_load_explicit(count, memory_order_acquire)) < wanted)
        if (crowded)
            sched_yield();
    return seen;
}

static void await_readers(unsigned long n_pieces) {
    if (n_known_finished >= n_pieces)
        return;
    n_known_finished = n_posted;
    FOR_EACH_PEER (peer)
        n_known_finished =
            least(n_known_finished, await(&queues[peer].n_finished[me].count, n_pieces));
}

static char *copy(bool streaming, char *target, const char *source, size_t nbytes) {
    CopyKind kind = streaming ? COPY_STREAMING : uses_memcpy ? COPY_BY_LIBC : COPY_CACHED;
    copy_by(kind, target, source, nbytes);
    return target;
}

static void post(const char *piece, size_t nbytes) {
    await_readers(n_posted < N_PIECES ? 0 : n_posted - N_PIECES + 1);
    size_t turn = n_posted % N_PIECES;
    char *stage = queues[me].stage + turn * piece_bytes;
    if (nbytes <= INLINE_BYTES)
        memcpy(queues[me].notices[turn].bytes, piece, nbytes);
    else if (way <= STREAMED)
        piece = copy(way == STREAMED, stage, piece, nbytes);
    queues[me].notices[turn].address = (uintptr_t)piece - (way == PULLED ? 0 : (uintptr_t)queues);
    /* Release: pairs with `await`. */
    atomic_store_explicit(&queues[me].notices[turn].number, ++n_posted, memory_order_release);
}

/* Where the peer's next piece can be read: where it lies, or else at `target`. */
static const char *fetch(int peer, char *target, size_t nbytes) {
    __auto_type notice = &queues[peer].notices[n_fetched[peer] % N_PIECES];
    await(&notice->number, n_fetched[peer] + 1);
    if (nbytes <= INLINE_BYTES)
        return notice->bytes;
    if (way != PULLED)
        return (char *)queues + notice->address;
    process_vm_readv(queues[peer].pid, &(struct iovec){target, nbytes}, 1,
                     &(struct iovec){(void *)notice->address, nbytes}, 1, 0);
    return target;
}

static void finish(int peer) {
    /* Release: pairs with `await`. */
    atomic_store_explicit(&queues[me].n_finished[peer].count, ++n_fetched[peer],
                          memory_order_release);
}

static void await_zero_copy_readers(void) {
    if (way == PULLED || way == MAPPED)
        await_readers(n_posted);
}

static void store(char *target, const char *piece, size_t nbytes) {
    if (piece != target)
        copy(bypasses_cache, target, piece, nbytes);
}

static void receive(int peer, char *target, size_t nbytes) {
    store(target, fetch(peer, target, nbytes), nbytes);
    finish(peer);
}

static void add(void *total, const void *left, const void *right, size_t nbytes) {
#pragma GCC ivdep
    for (size_t i = 0; i < nbytes / sizeof(float); i++)
        ((float *)total)[i] = ((const float *)left)[i] + ((const float *)right)[i];
}

static void broadcast(char *x, size_t nbytes, int root) {
    for (size_t at = 0; at < nbytes; at += piece_bytes)
        if (me == root)
            post(x + at, least(nbytes - at, piece_bytes));
        else
            receive(root, x + at, least(nbytes - at, piece_bytes));
}

static void all_gather(const char *x, size_t nbytes, char *out) {
    for (size_t at = 0; at < nbytes; at += piece_bytes) {
        size_t length = least(nbytes - at, piece_bytes);
        post(x + at, length);
        store(out + me * nbytes + at, x + at, length);
        FOR_EACH_PEER (peer)
            receive(peer, out + peer * nbytes + at, length);
    }
}

/* Everybody adds everything. */
static void all_reduce_whole(char *x, size_t nbytes) {
    for (size_t at = 0; at < nbytes; at += piece_bytes) {
        size_t length = least(nbytes - at, piece_bytes);
        char *total = way == PULLED || way == MAPPED ? sum : x + at;
        const char *partial = x + at;
        post(x + at, length);
        FOR_EACH_PEER (peer) {
            add(total, partial, fetch(peer, inbox, length), length);
            finish(peer);
            partial = total;
        }
        await_zero_copy_readers();
        store(x + at, total, length);
    }
}

/* Each adds its share. A rank posts the others' shares in the order of FOR_EACH_PEER. */
static void all_reduce_in_shares(char *x, size_t share_bytes) {
    for (size_t at = 0; at < share_bytes; at += piece_bytes) {
        size_t length = least(share_bytes - at, piece_bytes);
        char *mine = x + me * share_bytes + at;
        FOR_EACH_PEER (peer)
            post(x + peer * share_bytes + at, length);
        FOR_EACH_PEER (peer)
            for (int reader = (peer + 1) % size; reader != peer; reader = (reader + 1) % size) {
                if (reader == me)
                    add(mine, mine, fetch(peer, inbox, length), length);
                finish(peer);
            }
        post(mine, length);
        FOR_EACH_PEER (peer)
            receive(peer, x + peer * share_bytes + at, length);
    }
}

static void meet(void) {
    /* Release: pairs with `await`. */
    atomic_store_explicit(&queues[me].n_meetings, ++n_meetings, memory_order_release);
    FOR_EACH_PEER (peer)
        await(&queues[peer].n_meetings, n_meetings);
}

static void expose(char *array) {
    queues[me].array = (uintptr_t)array - (way == PUSHED ? 0 : (uintptr_t)queues);
    meet();
}

/* Where a part of the peer's array can be read: where it lies, or else at `target`. */
static const char *get(int peer, size_t at, char *target, size_t nbytes) {
    if (way == PUSHED_MAPPED)
        return (char *)queues + queues[peer].array + at;
    process_vm_readv(queues[peer].pid, &(struct iovec){target, nbytes}, 1,
                     &(struct iovec){(char *)queues[peer].array + at, nbytes}, 1, 0);
    return target;
}

static void put(size_t at, const char *piece, size_t nbytes) {
    FOR_EACH_PEER (peer)
        if (way == PUSHED_MAPPED)
            store((char *)queues + queues[peer].array + at, piece, nbytes);
        else
            process_vm_writev(queues[peer].pid, &(struct iovec){(char *)piece, nbytes}, 1,
                              &(struct iovec){(char *)queues[peer].array + at, nbytes}, 1, 0);
}

static void push_broadcast(char *x, size_t nbytes, int root) {
    size_t head_bytes = nbytes - nbytes / size;
    expose(x);
    if (me == root)
        put(head_bytes, x + head_bytes, nbytes - head_bytes);
    else
        store(x, get(root, 0, x, head_bytes), head_bytes);
}

static void push_all_gather(const char *x, size_t nbytes, char *out) {
    expose(out);
    for (size_t at = 0; at < nbytes; at += piece_bytes) {
        store(out + me * nbytes + at, x + at, least(nbytes - at, piece_bytes));
        put(me * nbytes + at, x + at, least(nbytes - at, piece_bytes));
    }
}

static void push_all_reduce(char *x, size_t nbytes) {
    size_t n_elems = nbytes / sizeof(float), end = n_elems * (me + 1) / size * sizeof(float);
    expose(x);
    for (size_t at = n_elems * me / size * sizeof(float); at < end; at += piece_bytes) {
        size_t length = least(end - at, piece_bytes);
        FOR_EACH_PEER (peer)
            add(x + at, x + at, get(peer, at, inbox, length), length);
        put(at, x + at, length);
    }
}

/* Takes (x, out) for an all_gather, (x, root) for a broadcast, and (x) for an all_reduce. */
static PyObject *call(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t n_args) {
    char *x = PyArray_DATA((PyArrayObject *)args[0]);
    size_t nbytes = PyArray_DIM((PyArrayObject *)args[0], 0) * sizeof(float);
    if (n_args == 2 && PyLong_Check(args[1]))
        (way >= PUSHED ? push_broadcast : broadcast)(x, nbytes, PyLong_AsLong(args[1]));
    else if (n_args == 2)
        (way >= PUSHED ? push_all_gather : all_gather)(x, nbytes,
                                                       PyArray_DATA((PyArrayObject *)args[1]));
    else if (way >= PUSHED)
        push_all_reduce(x, nbytes);
    else if (scatters && nbytes % (size * sizeof(float)) == 0)
        all_reduce_in_shares(x, nbytes / size);
    else
        all_reduce_whole(x, nbytes);
    (way >= PUSHED ? meet : await_zero_copy_readers)();
    Py_RETURN_NONE;
}

static PyObject *join(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer shared; /* Never released, as it is used until the process ends. */
    if (!PyArg_ParseTuple(args, "w*iip", &shared, &me, &size, &crowded))
        return NULL;
    queues = shared.buf;
    queues[me].pid = getpid();
    Py_RETURN_NONE;
}

static PyObject *tune(PyObject *Py_UNUSED(module), PyObject *args) {
    bool parsed = PyArg_ParseTuple(args, "pppii", &scatters, &bypasses_cache, &uses_memcpy, &way,
                                   &piece_bytes);
    return parsed ? Py_NewRef(Py_None) : NULL;
}

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "_bare",
    .m_methods = (PyMethodDef[]){{"call", (PyCFunction)(void (*)(void))call, METH_FASTCALL, NULL},
                                 {"join", join, METH_VARARGS, NULL},
                                 {"tune", tune, METH_VARARGS, NULL},
                                 {0}},
};

PyMODINIT_FUNC PyInit__bare(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddIntConstant(module, "QUEUE_BYTES", sizeof(Queue)) < 0)
        Py_CLEAR(module);
    return module;
}
