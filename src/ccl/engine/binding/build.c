/* The steps that the builders of collectives have in common. */
#include "build.h"

static npy_intp length_at(Shape shape, int axis) {
    return axis ? shape.row_shape[axis - 1] : shape.n_rows;
}

RARELY PyObject *tuple_of_shape(Shape shape) {
    npy_intp lengths[NPY_MAXDIMS];
    for (int axis = 0; axis < shape.ndim; axis++)
        lengths[axis] = length_at(shape, axis);
    return PyArray_IntTupleFromIntp(shape.ndim, lengths);
}

bool needs_x(RunObject *self) {
    return self->x.array || REFUSE("no_x", "");
}

bool read_root(RunObject *self, const Arguments *arguments) {
    int64_t root;
    if (!read_int(arguments->peer, "root", engine_of(self)->size - 1, &root))
        return false;
    self->peer = root;
    return true;
}

static bool is_python_int(const Operand *x) {
    return x->kind == KIND_NUMBER && PyLong_Check(x->original) && !PyBool_Check(x->original);
}

/* The average of ints is a float, unless `out` says otherwise. */
RARELY static bool retake_as_float(RunObject *self) {
    PyObject *number = PyNumber_Float(self->x.original);
    drop_operand(&self->x);
    Py_SETREF(self->dtype, number ? take_operand(engine_of(self), &self->x, number, "x") : NULL);
    Py_CLEAR(self->kernel);
    Py_XDECREF(number);
    return self->dtype;
}

bool read_op(RunObject *self, const Arguments *arguments, TermCount n_terms) {
    EngineObject *owner = engine_of(self);
    if (!(self->kernel = kernel_of(owner, self->dtype, arguments->op, n_terms)))
        return false;
    self->run.kernel = &self->kernel->kernel;
    unsigned needs = self->run.kernel->needs;
    if (needs & NEEDS_DIVIDING && is_python_int(&self->x) &&
        (!self->out.array || PyArray_DESCR(self->out.array)->kind == 'f'))
        return retake_as_float(self) && read_op(self, arguments, n_terms);
    if (needs & NEEDS_MULTIPLYING) {
        if (!(self->extra = CALL_HOOK("factor_bytes", "OO", self->dtype->native, arguments->op)))
            return false;
        self->run.factor = PyBytes_AS_STRING(self->extra);
    }
    return true;
}

/* Arrays in either byte order have the same elements. */
static bool has_dtype(PyArrayObject *array, PyArray_Descr *native) {
    PyArray_Descr *dtype = PyArray_DESCR(array);
    return dtype == native || PyArray_CanCastTypeTo(dtype, native, NPY_EQUIV_CASTING);
}

bool check_out(RunObject *self, const Shape *shape) {
    PyArrayObject *out = self->out.array;
    PyArray_Descr *native = self->dtype->native;
    if (!check_writable(&self->out, "out"))
        return false;
    if (PyDataType_HASFIELDS(native) ? !PyArray_EquivTypes(PyArray_DESCR(out), native)
                                     : !has_dtype(out, native))
        return REFUSE("out_dtype", "OO", out, native);
    size_t n_elems = 1;
    if (shape &&
        ((shape->ndim && __builtin_mul_overflow(shape->n_rows, row_elems_of(*shape), &n_elems)) ||
         n_elems != size_of(out)))
        return REFUSE("out_size", "ON", out, tuple_of_shape(*shape));
    self->written = &self->out;
    self->result = RESULT_OUT;
    return true;
}

bool provide_result(RunObject *self, Shape shape) {
    if (self->out.array)
        return check_out(self, &shape);
    return allocate_result(self, PyArray_DESCR(self->x.array), shape.ndim, shape.n_rows,
                           shape.row_shape);
}

static bool has_own_counts(const RunObject *self) {
    return self->form == FORM_BOTH_COUNTS || self->form == FORM_NO_RECV_COUNTS;
}

/* Keep what a report would show, and hash what ranks must agree on. The counts of an all_to_all
 * differ between ranks, and the headers check them. */
bool describe(RunObject *self, Shape shape, const size_t *counts, const size_t *recv_counts) {
    size_t size = engine_of(self)->size, n_kept = min_size(size, MOST_KEPT_COUNTS);
    size_t n_counts = n_kept * (!!counts + !!recv_counts);
    if (shape.ndim + n_counts > N_INLINE_NUMBERS &&
        !(self->numbers = allocate_zeros(shape.ndim + n_counts, sizeof(npy_intp))))
        return false;
    self->n_axes = shape.ndim;
    self->n_counts = n_counts;
    uint64_t hash = self->operation->digest + (self->dtype ? self->dtype->digest : 0);
    hash = mix(hash, self->kernel ? self->kernel->digest : 0);
    hash = mix(hash, (uint64_t)self->peer << 16 | self->form << 8 | shape.ndim);
    for (int axis = 0; axis < shape.ndim; axis++)
        hash = mix(hash, self->numbers[axis] = length_at(shape, axis));
    for (size_t i = 0; i < n_counts; i++)
        self->numbers[shape.ndim + i] = i < n_kept ? counts[i] : recv_counts[i - n_kept];
    for (size_t rank = 0; counts && !has_own_counts(self) && rank < size; rank++)
        hash = mix(hash, counts[rank]);
    self->hash = hash;
    return true;
}

static ChoiceKey key_of(const RunObject *self, Collective collective, unsigned needs) {
    bool is_rooted = collective == REDUCE || collective == BROADCAST || collective == GATHER ||
                     collective == SCATTER;
    return (ChoiceKey){{collective, needs, is_rooted ? self->peer : 0}};
}

/* The last step, once the run has its buffers and its description. */
bool bind_program(RunObject *self, Collective collective, unsigned needs) {
    Run *run = &self->run;
    ChoiceKey key = key_of(self, collective, needs | run->kernel->needs);
    key = key_with_layouts(key, run->buffers, run->copies_source);
    if (!(self->choice = choice_of(engine_of(self), key, wire_bytes(run))))
        return false;
    const Choice *choice = &self->choice->choice;
    if (choice->autotuners[0] && !run->payload) {
        find_segment(&run->buffers[REGION_SOURCE], &self->x);
        find_segment(&run->buffers[REGION_TARGET], self->written);
    }
    bind_choice(run, choice);
    self->hash = mix(self->hash, choice->digest);
    return true;
}

/* Its records are zeros. An exchange has room for as many records and starts again, to send. */
Payload *add_payload(RunObject *self, Collective collective, size_t n_records,
                     size_t record_bytes) {
    size_t starts_bytes = (n_records + 1) * sizeof(size_t) * (1 + (collective == ALL_TO_ALL));
    size_t records_bytes = n_records * record_bytes * (1 + (collective == ALL_TO_ALL));
    Payload *payload = allocate_zeros(1, sizeof *payload + starts_bytes + records_bytes);
    if (!payload)
        return NULL;
    payload->key = key_of(self, collective, collective == ALL_TO_ALL ? NEEDS_RAGGED : 0);
    payload->n_records = n_records;
    payload->record_bytes = record_bytes;
    payload->row_bytes = 1;
    payload->own_record = collective == BROADCAST ? 0 : engine_of(self)->rank;
    payload->starts = (size_t *)(payload + 1);
    payload->records = (char *)payload->starts + starts_bytes;
    self->has_two_phases = true;
    return self->run.payload = payload;
}

/* Bind the first phase: an all_gather, a broadcast or an all_to_all of the records. */
bool exchange_records(RunObject *self, Collective collective) {
    Payload *payload = self->run.payload;
    Buffer *source = &self->run.buffers[REGION_SOURCE], *target = &self->run.buffers[REGION_TARGET];
    *source = *target = (Buffer){
        .data = payload->records,
        .cut = even_cut(payload->record_bytes, payload->n_records),
    };
    if (collective == ALL_TO_ALL)
        source->data += source->cut.n_elems;
    if (collective == ALL_GATHER) {
        source->data = (char *)count_in(payload, payload->own_record);
        source->cut = even_cut(payload->record_bytes, 1);
    }
    return bind_program(self, collective, 0);
}
