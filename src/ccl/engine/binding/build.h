/* A builder checks one kind of call, and fills in its run. It sends nothing. The run's operands
 * have been taken, unless the call carries objects. */
#ifndef CCL_BUILD_H
#define CCL_BUILD_H

#include "binding.h"

/* collectives.c */
Builder build_all_reduce, build_reduce, build_scan, build_broadcast, build_barrier;

/* shares.c */
Builder build_all_gather, build_gather, build_reduce_scatter, build_scatter, build_all_to_all;

/* messages.c */
Builder build_send, build_recv, build_sendrecv, build_recv_array, build_probe;
Builder build_send_object, build_recv_object, build_sendrecv_object;
bool address_message(RunObject *, RunKind, PyObject *peer, const char *what);

/* accesses.c */
Builder build_put, build_get, build_signal, build_wait_signal, build_fetch_add, build_flush;

/* objects.c */
Builder build_broadcast_object, build_all_gather_object, build_gather_object, build_scatter_object;
Builder build_all_to_all_object;
bool broadcast_bytes(RunObject *, PyObject *pickle_at_root);

/* pickles.c */
PyObject *dumps(PyObject *);
size_t bytes_in(PyObject *pickle);
bool send_extra(RunObject *, Buffer *source);
PyObject *block_of(RunObject *, npy_intp nbytes);
PyObject *loads(RunObject *, const char *bytes, size_t nbytes, size_t block_bytes, int sender);

/* ---- Their common steps (build.c) ---- */

/* A shape whose first axis need not be that of an array. */
typedef struct {
    int ndim;
    npy_intp n_rows;
    const npy_intp *row_shape;
} Shape;

static inline Shape shape_of(PyArrayObject *array) {
    int ndim = PyArray_NDIM(array);
    return ndim ? (Shape){ndim, PyArray_DIM(array, 0), PyArray_DIMS(array) + 1} : (Shape){0};
}

/* To a gather, an array with no axis is one row. */
static inline Shape rows_of(PyArrayObject *array) {
    return PyArray_NDIM(array) ? shape_of(array) : (Shape){1, 1, NULL};
}

static inline Shape with_rows(Shape shape, npy_intp n_rows) {
    return (Shape){shape.ndim, n_rows, shape.row_shape};
}

static inline size_t row_elems_of(Shape shape) {
    return count_elems(shape.ndim - 1, shape.row_shape);
}

static inline EngineObject *engine_of(const RunObject *self) {
    return owner_of(self->run.engine);
}

static inline bool is_root(const RunObject *self) {
    return self->peer == engine_of(self)->rank;
}

static inline bool is_void(const RunObject *self) {
    return self->run.kind == RUN_VOID;
}

static inline bool is_raw(const RunObject *self) {
    return self->operation->intake != BY_INDEX;
}

PyObject *tuple_of_shape(Shape);
bool needs_x(RunObject *);
bool read_root(RunObject *, const Arguments *);
bool read_op(RunObject *, const Arguments *, TermCount);
bool check_out(RunObject *, const Shape *); /* With no shape, of any size. */
bool provide_result(RunObject *, Shape);    /* The caller's `out`, or a new array. */
bool describe(RunObject *, Shape, const size_t *counts, const size_t *recv_counts);
bool bind_program(RunObject *, Collective, unsigned needs);
Payload *add_payload(RunObject *, Collective, size_t n_records, size_t record_bytes);
bool exchange_records(RunObject *, Collective);

/* Gives a late result its memory, at the engine's request. */
bool allocate_late_result(RunObject *);
bool refuse_late_result(RunObject *, size_t nbytes);
PyObject *list_of_records(const Payload *);

#endif
