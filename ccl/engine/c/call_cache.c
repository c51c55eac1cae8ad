/* A repeated call, wholly in C. Python checks and plans a call once, and leaves the plan here under
 * a key that holds everything its checks looked at. Whatever is not found goes back to Python. */
#include "binding.h"
#include "wait.h"

enum { MAX_KEY_AXES = 6, N_PROBES = 4 };

typedef struct {
    PyObject *operation, *op, *dtypes[2]; /* By identity: an entry keeps them alive. */
    intptr_t peer;
    intptr_t flags; /* The number of axes, and which arrays can be written. */
    intptr_t n_out_elems;
    intptr_t out_offset_bytes; /* From x, if they overlap. */
    intptr_t shape[MAX_KEY_AXES];
} Key;

typedef enum { RESULT_NONE, RESULT_X, RESULT_OUT, RESULT_NEW } ResultKind;

struct CachedCall {
    Key key;
    Plan *plan;
    ResultKind result;
    PyArray_Descr *new_dtype;
    int n_new_axes;
    npy_intp new_shape[MAX_KEY_AXES];
};

static bool is_plain_array(PyObject *object) {
    return PyArray_CheckExact(object) && PyArray_NDIM((PyArrayObject *)object) <= MAX_KEY_AXES &&
           PyArray_CHKFLAGS((PyArrayObject *)object, NPY_ARRAY_CARRAY_RO);
}

static size_t count_elems(PyArrayObject *array) {
    size_t n_elems = 1;
    for (int axis = 0; axis < PyArray_NDIM(array); axis++)
        n_elems *= PyArray_DIM(array, axis);
    return n_elems;
}

/* A whole number from 0, if the object is plainly one; else -1. */
static long plain_count(PyObject *object) {
    int overflow;
    long value = PyLong_CheckExact(object) ? PyLong_AsLongAndOverflow(object, &overflow) : -1;
    return value < 0 ? -1 : value;
}

/* False for a call that is never cached. */
static bool make_key(PyObject *const *args, Key *key) {
    PyArrayObject *x = (PyArrayObject *)args[ARG_X], *out = (PyArrayObject *)args[ARG_OUT];
    bool has_x = args[ARG_X] != Py_None, has_out = args[ARG_OUT] != Py_None;
    if ((has_x && !is_plain_array(args[ARG_X])) || (has_out && !is_plain_array(args[ARG_OUT])))
        return false;
    memset(key->shape, 0, sizeof key->shape);
    key->operation = args[ARG_OPERATION];
    key->op = args[ARG_OP];
    key->dtypes[0] = key->dtypes[1] = NULL;
    key->flags = key->n_out_elems = 0;
    key->out_offset_bytes = INTPTR_MAX;
    if (args[ARG_PEER] == Py_None)
        key->peer = -1;
    else if ((key->peer = plain_count(args[ARG_PEER])) < 0)
        return false;
    if (has_x) {
        key->dtypes[0] = (PyObject *)PyArray_DESCR(x);
        key->flags = PyArray_NDIM(x) << 2 | PyArray_ISWRITEABLE(x);
        for (int axis = 0; axis < PyArray_NDIM(x); axis++)
            key->shape[axis] = PyArray_DIM(x, axis);
    }
    if (has_out) {
        key->dtypes[1] = (PyObject *)PyArray_DESCR(out);
        key->flags |= PyArray_ISWRITEABLE(out) << 1;
        key->n_out_elems = count_elems(out);
    }
    if (has_x && has_out) {
        intptr_t offset = (intptr_t)PyArray_DATA(out) - (intptr_t)PyArray_DATA(x);
        if (offset < (intptr_t)count_elems(x) * PyArray_ITEMSIZE(x) &&
            -offset < key->n_out_elems * PyArray_ITEMSIZE(out))
            key->out_offset_bytes = offset;
    }
    return true;
}

static size_t first_slot(const Key *key) {
    uint64_t hash = (uintptr_t)key->operation + 3 * (uintptr_t)key->op +
                    5 * (uintptr_t)key->dtypes[0] + 9 * (uintptr_t)key->dtypes[1];
    hash = (hash + key->peer) * 33 + key->n_out_elems;
    for (intptr_t axis = 0; axis < key->flags >> 2; axis++)
        hash = hash * 33 + key->shape[axis];
    return (hash * 0x9E3779B97F4A7C15u >> 32) % N_CACHED_CALLS;
}

static CachedCall *look_up(Engine *engine, PyObject *const *args) {
    Key key;
    if (!make_key(args, &key))
        return NULL;
    for (size_t slot = first_slot(&key), probe = 0; probe < N_PROBES; probe++) {
        CachedCall *entry = engine->cached_calls[(slot + probe) % N_CACHED_CALLS];
        if (entry && memcmp(&entry->key, &key, sizeof key) == 0)
            return entry;
    }
    return NULL;
}

static void free_entry(CachedCall *entry) {
    if (!entry)
        return;
    Py_DECREF(entry->key.operation);
    Py_DECREF(entry->key.op);
    Py_XDECREF(entry->key.dtypes[0]);
    Py_XDECREF(entry->key.dtypes[1]);
    Py_XDECREF(entry->new_dtype);
    Py_DECREF(entry->plan);
    PyMem_Free(entry);
}

static void replace_entry(Engine *engine, size_t slot, CachedCall *entry) {
    CachedCall *old = engine->cached_calls[slot];
    engine->cached_calls[slot] = entry;
    free_entry(old);
}

void forget_calls(Engine *engine) {
    for (size_t slot = 0; slot < N_CACHED_CALLS; slot++)
        replace_entry(engine, slot, NULL);
}

static bool takes(Py_ssize_t n_args, Py_ssize_t expected) {
    if (n_args != expected)
        PyErr_Format(PyExc_TypeError, "expected %zd arguments, got %zd", expected, n_args);
    return n_args == expected;
}

PyObject *engine_remember(Engine *engine, PyObject *const *args, Py_ssize_t n_args) {
    if (!takes(n_args, ARG_PEER + 3))
        return NULL;
    PyObject *plan = args[ARG_PEER + 1], *result = args[ARG_PEER + 2];
    CachedCall made = {.plan = (Plan *)plan};
    if (engine->sealed || !Py_IS_TYPE(plan, &PlanType) || !make_key(args, &made.key) ||
        look_up(engine, args))
        Py_RETURN_NONE;
    made.result = result == Py_None         ? RESULT_NONE
                  : result == args[ARG_OUT] ? RESULT_OUT
                  : result == args[ARG_X]   ? RESULT_X
                                            : RESULT_NEW;
    if (made.result == RESULT_NEW) {
        if (!is_plain_array(result))
            Py_RETURN_NONE;
        PyArrayObject *array = (PyArrayObject *)result;
        made.new_dtype = PyArray_DESCR(array);
        for (; made.n_new_axes < PyArray_NDIM(array); made.n_new_axes++)
            made.new_shape[made.n_new_axes] = PyArray_DIM(array, made.n_new_axes);
    }
    CachedCall *entry = PyMem_Malloc(sizeof *entry);
    if (!entry)
        return PyErr_NoMemory();
    *entry = made;
    Py_INCREF(made.key.operation);
    Py_INCREF(made.key.op);
    Py_XINCREF(made.key.dtypes[0]);
    Py_XINCREF(made.key.dtypes[1]);
    Py_XINCREF(made.new_dtype);
    Py_INCREF(plan);
    size_t first = first_slot(&made.key), probe = 0;
    while (probe < N_PROBES && engine->cached_calls[(first + probe) % N_CACHED_CALLS])
        probe++;
    if (probe == N_PROBES) /* Any victim will do, so long as it is not always the same. */
        probe = (engine->n_collectives + engine->n_messages) % N_PROBES;
    replace_entry(engine, (first + probe) % N_CACHED_CALLS, entry);
    Py_RETURN_NONE;
}

static PyObject *result_for(const CachedCall *entry, PyObject *const *args) {
    if (entry->result != RESULT_NEW)
        return Py_NewRef(entry->result == RESULT_X     ? args[ARG_X]
                         : entry->result == RESULT_OUT ? args[ARG_OUT]
                                                       : Py_None);
    Py_INCREF(entry->new_dtype);
    return PyArray_NewFromDescr(&PyArray_Type, entry->new_dtype, entry->n_new_axes,
                                entry->new_shape, NULL, NULL, 0, NULL);
}

/* NULL with no exception if Python must deal with the call. */
static Run *prepare(Engine *engine, PyObject *const *args, bool may_allocate) {
    if (engine->fork_generation != fork_generation || this_thread.waiting)
        return NULL;
    CachedCall *entry = look_up(engine, args);
    if (!entry || (entry->result == RESULT_NEW && !may_allocate))
        return NULL;
    /* The detail is a message's tag, or something that makes a collective ragged. */
    long tag =
        is_message(entry->plan) ? plain_count(args[ARG_DETAIL]) : -(args[ARG_DETAIL] != Py_None);
    PyObject *timeout = args[ARG_TIMEOUT];
    double timeout_s = timeout == Py_None            ? 0
                       : PyFloat_CheckExact(timeout) ? PyFloat_AS_DOUBLE(timeout)
                                                     : plain_count(timeout);
    if (tag < 0 || (timeout != Py_None && !(timeout_s > 0)))
        return NULL;
    Plan *plan = (Plan *)Py_NewRef(entry->plan); /* Allocating may let another thread evict it. */
    PyObject *result = result_for(entry, args);
    Run *run = result ? run_new(plan, args[ARG_X], result, result, tag, timeout_s) : NULL;
    Py_XDECREF(result);
    Py_DECREF(plan);
    return run;
}

static Run *prepare_on_tensors(Engine *engine, PyObject *const *args) {
    PyObject *x = args[ARG_X], *out = args[ARG_OUT], *views[ARG_TIMEOUT + 1];
    memcpy(views, args, sizeof views);
    views[ARG_X] = inline_array(engine, x);
    views[ARG_OUT] = out == Py_None ? out : inline_array(engine, out);
    Run *run = views[ARG_X] && views[ARG_OUT] ? prepare(engine, views, false) : NULL;
    if (!run)
        return NULL;
    if (run->result != Py_None)
        Py_SETREF(run->result, Py_NewRef(run->result == views[ARG_OUT] ? out : x));
    run->subject = Py_XNewRef(label_of(x));
    if (run->plan->writes_target && run->result != Py_None && !count_write(run->result))
        Py_CLEAR(run);
    return run;
}

PyObject *engine_prepare(Engine *engine, PyObject *const *args, Py_ssize_t n_args) {
    Run *run = takes(n_args, ARG_TIMEOUT + 1) ? prepare(engine, args, true) : NULL;
    if (run)
        note_caller(run);
    return run || PyErr_Occurred() ? (PyObject *)run : Py_NewRef(Py_None);
}

PyObject *engine_call(Engine *engine, PyObject *const *args, Py_ssize_t n_args) {
    if (n_args != ARG_SUBJECT + 1 && !takes(n_args, ARG_ASYNC + 1))
        return NULL;
    Run *run = NULL;
    if (args[ARG_ASYNC] == Py_False && !this_thread.grouping)
        run =
            is_tensor(args[ARG_X]) ? prepare_on_tensors(engine, args) : prepare(engine, args, true);
    if (!run)
        return PyErr_Occurred() ? NULL : PyObject_Vectorcall(engine->issue, args, n_args, NULL);
    bool receives = run->plan->kind == PLAN_RECEIVE;
    PyObject *result = Py_NewRef(run->result);
    if (n_args > ARG_SUBJECT)
        Py_XSETREF(run->subject, Py_NewRef(args[ARG_SUBJECT]));
    if (complete(run) < 0)
        Py_CLEAR(result);
    else if (run_state(run) != RUN_DONE)
        Py_SETREF(result, PyObject_CallMethod(engine->handler, "raise_failure", "O", run));
    else if (receives)
        Py_SETREF(result, PyLong_FromLong(run->peer));
    Py_DECREF(run);
    return result;
}
