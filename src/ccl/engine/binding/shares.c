/* The builders of the collectives that have a share of axis 0 for each rank. Where some rank cannot
 * know its lengths, the run has two phases. */
#include "build.h"

/* How many rows each rank has. */
typedef struct {
    size_t *counts; /* NULL if they all have `each`. */
    size_t each, total;
} Shares;

static Shares even_shares(const RunObject *self, size_t each) {
    return (Shares){NULL, each, each * engine_of(self)->size};
}

static size_t rows_at(Shares shares, int rank) {
    return shares.counts ? shares.counts[rank] : shares.each;
}

/* The run's room for the counts of one buffer, which become the starts of its chunks. */
static size_t *room_for_counts(RunObject *self, Region region) {
    size_t n_starts = engine_of(self)->size + 1;
    if (!self->lengths && !(self->lengths = allocate_zeros(2 * n_starts, sizeof(size_t))))
        return NULL;
    return self->lengths + region * n_starts;
}

OFF_PATH static bool read_shares(RunObject *self, PyObject *counts, const char *what, Region region,
                                 Shares *shares) {
    return (shares->counts = room_for_counts(self, region)) &&
           read_counts(counts, what, engine_of(self)->size, shares->counts, &shares->total);
}

/* Even counts match a call without any. */
static void drop_even_counts(const RunObject *self, Shares *shares) {
    for (int rank = 1; shares->counts && rank < engine_of(self)->size; rank++)
        if (shares->counts[rank] != shares->counts[0])
            return;
    *shares = even_shares(self, rows_at(*shares, 0));
}

OFF_PATH static PyObject *list_of_shares(const RunObject *self, Shares shares) {
    int size = engine_of(self)->size;
    if (shares.counts)
        return list_of(shares.counts, size);
    PyObject *one = list_of(&shares.each, 1), *all = one ? PySequence_Repeat(one, size) : NULL;
    Py_XDECREF(one);
    return all;
}

/* How x is cut: by the counts, or evenly. */
static bool read_shares_of_x(RunObject *self, PyObject *counts, const char *what, Shares *shares) {
    if (!needs_x(self))
        return false;
    Shape shape = shape_of(self->x.array);
    int size = engine_of(self)->size;
    if (!shape.ndim)
        return REFUSE("no_axis", "");
    *shares = even_shares(self, shape.n_rows / size);
    if (counts != Py_None && !read_shares(self, counts, what, REGION_SOURCE, shares))
        return false;
    if (shares->total == (size_t)shape.n_rows)
        return true;
    return counts == Py_None
               ? REFUSE("indivisible", "nis", shape.n_rows, size, what)
               : REFUSE("counts_sum", "sNn", what, list_of_shares(self, *shares), shape.n_rows);
}

/* This uses the counts up. A row's length counts the kernel's elements. */
static bool cut_by(RunObject *self, Shares shares, size_t row_length, Cut *cut) {
    int size = engine_of(self)->size;
    size_t length;
    if (__builtin_mul_overflow(shares.total, row_length, &length) || length > PY_SSIZE_T_MAX)
        return REFUSE("too_many_rows", "K", (unsigned long long)shares.total);
    for (int rank = 0; shares.counts && rank < size; rank++)
        shares.counts[rank] *= row_length;
    *cut =
        shares.counts ? ragged_cut(shares.counts, size) : even_cut(shares.each * row_length, size);
    return true;
}

/* The rows of x are not in the hash, since ranks may differ in them, but a report shows them. */
OFF_PATH static bool describe_ragged(RunObject *self, Shape shape, const size_t *counts,
                                     const size_t *recv_counts) {
    if (!describe(self, with_rows(shape, RAGGED_AXIS), counts, recv_counts))
        return false;
    self->numbers[0] = shape.n_rows;
    return true;
}

static bool describe_shares(RunObject *self, Shape shape, Shares shares) {
    return shares.counts ? describe_ragged(self, shape, shares.counts, NULL)
                         : describe(self, shape, NULL, NULL);
}

static size_t row_bytes_of(const RunObject *self, Shape shape) {
    return row_elems_of(shape) * PyDataType_ELSIZE(self->dtype->native);
}

static bool read_return_counts(RunObject *self, const Arguments *arguments) {
    int is_wanted = read_flag(arguments->flag);
    self->detail = is_wanted > 0 ? RESULT_COUNTS : RESULT_NONE;
    return is_wanted >= 0;
}

static bool keep_counts_to_return(RunObject *self, Shares shares) {
    return !self->detail || (self->extra = list_of_shares(self, shares));
}

/* Give the run its buffers, once the result has been provided. */
static int place_buffers(RunObject *self, Cut source, Cut target, Py_ssize_t first_elem) {
    self->run.buffers[REGION_SOURCE] = buffer_of(&self->x, source);
    self->run.buffers[REGION_TARGET] = buffer_of(self->written, target);
    bool has_both = self->x.array && self->written && self->out.original;
    int sharing = has_both ? sharing_of(&self->x, &self->out, first_elem) : APART;
    self->run.copies_source = sharing == SHUFFLED;
    return sharing;
}

/* ---- Results whose rows are counted in a first phase ---- */

static void give_target(RunObject *self, Destination destination) {
    Payload *payload = self->run.payload;
    PyArrayObject *out = self->out.array;
    payload->destination = destination;
    payload->buffers[REGION_TARGET] = buffer_of(&self->out, (Cut){0});
    find_segment(&payload->buffers[REGION_TARGET], &self->out);
    payload->room_bytes = nbytes_of(out);
    payload->target_row_bytes = row_elems_of(rows_of(out)) * PyArray_ITEMSIZE(out);
}

static Payload *add_array_payload(RunObject *self, Collective collective, Cut source) {
    Payload *payload = add_payload(self, collective, engine_of(self)->size, sizeof(uint64_t));
    if (!payload)
        return NULL;
    payload->buffers[REGION_SOURCE] = buffer_of(&self->x, source);
    find_segment(&payload->buffers[REGION_SOURCE], &self->x);
    return payload;
}

static bool expect_rows(RunObject *self, Shape shape) {
    Payload *payload = self->run.payload;
    payload->row_bytes = row_bytes_of(self, shape);
    if (self->peer != NO_ROOT && !is_root(self))
        return true;
    if (!self->out.array) {
        payload->destination = INTO_NEW_ARRAY;
        return true;
    }
    if (!check_out(self, NULL))
        return false;
    self->result = RESULT_START_OF_OUT;
    payload->copies_source = may_overlap(&self->x, &self->out);
    give_target(self, INTO_START_OF_TARGET);
    return true;
}

PyObject *list_of_records(const Payload *payload) {
    return list_of((const size_t *)payload->records, payload->n_records);
}

/* The partner has brought the root's account of the shares. */
static bool allocate_described_share(RunObject *self) {
    Payload *payload = self->run.payload;
    PyObject *description = present(self->partner), *lengths, *kind;
    PyObject *given_counts = self->extra ? self->extra : Py_None;
    PyObject *share = description ? CALL_HOOK("read_shares", "NiO", description,
                                              engine_of(self)->rank, given_counts)
                                  : NULL;
    PyArray_Descr *dtype;
    PyArray_Dims shape = {0};
    size_t total_bytes;
    bool is_made = share &&
                   PyArg_ParseTuple(share, "OO!O&O", &kind, &PyArrayDescr_Type, &dtype,
                                    PyArray_IntpConverter, &shape, &lengths) &&
                   read_counts(lengths, "counts", payload->n_records, (size_t *)payload->records,
                               &total_bytes) &&
                   (self->dtype || (self->dtype = dtype_of(engine_of(self), dtype, "x"))) &&
                   allocate_result(self, dtype, shape.len, shape.ptr[0], shape.ptr + 1);
    if (is_made)
        Py_XSETREF(self->extra, Py_NewRef(kind));
    PyDimMem_FREE(shape.ptr);
    Py_XDECREF(share);
    return is_made;
}

bool allocate_late_result(RunObject *self) {
    Payload *payload = self->run.payload;
    if (self->form == FORM_NO_OUT) {
        if (!allocate_described_share(self))
            return false;
    } else {
        size_t n_rows = 0;
        for (size_t i = 0; i < payload->n_records; i++)
            n_rows += *count_in(payload, i);
        if (!allocate_result(self, PyArray_DESCR(self->x.array), self->n_axes, n_rows,
                             self->numbers + 1))
            return false;
    }
    give_target(self, INTO_WHOLE_TARGET);
    return true;
}

bool refuse_late_result(RunObject *self, size_t nbytes) {
    PyArrayObject *out = self->out.array;
    if (self->run.payload->destination == INTO_WHOLE_TARGET)
        return REFUSE("share_size", "On", out, (Py_ssize_t)(nbytes / PyArray_ITEMSIZE(out)));
    return REFUSE("too_few_rows", "ONN", out, list_of_records(self->run.payload),
                  PyArray_IntTupleFromIntp(self->n_axes - 1, self->numbers + 1));
}

/* ---- Gathers ---- */

static int is_auto(PyObject *counts) {
    if (!PyUnicode_Check(counts))
        return false;
    if (PyUnicode_CompareWithASCIIString(counts, "auto") == 0)
        return true;
    PyObject *answer = CALL_HOOK("is_auto", "O", counts);
    return succeeded(answer) ? answer == Py_True : -1;
}

OFF_PATH static bool gather_counts_first(RunObject *self, Collective collective, Shape shape) {
    Payload *payload = add_array_payload(self, collective, (Cut){0});
    if (!payload || !expect_rows(self, shape))
        return false;
    *count_in(payload, payload->own_record) = shape.n_rows;
    self->form = FORM_AUTO_COUNTS;
    return describe_ragged(self, shape, NULL, NULL) && exchange_records(self, ALL_GATHER);
}

static bool build_any_gather(RunObject *self, const Arguments *arguments, Collective collective) {
    int rank = engine_of(self)->rank, counts_first = is_auto(arguments->counts);
    if (counts_first < 0 || !needs_x(self) || !read_return_counts(self, arguments))
        return false;
    Shape shape = rows_of(self->x.array);
    if (counts_first)
        return gather_counts_first(self, collective, shape);
    Shares shares = even_shares(self, shape.n_rows);
    if (arguments->counts != Py_None) {
        if (!read_shares(self, arguments->counts, "counts", REGION_TARGET, &shares))
            return false;
        if (shares.counts[rank] != (size_t)shape.n_rows)
            return REFUSE("own_count", "Nin", list_of_shares(self, shares), rank, shape.n_rows);
        drop_even_counts(self, &shares);
    }
    Cut cut;
    bool gets_result = collective == ALL_GATHER || is_root(self);
    if ((gets_result && !provide_result(self, with_rows(shape, shares.total))) ||
        !keep_counts_to_return(self, shares) || !describe_shares(self, shape, shares) ||
        !cut_by(self, shares, row_bytes_of(self, shape), &cut))
        return false;
    size_t first_byte = cut.starts ? cut.starts[rank] : rank * cut.chunk_elems;
    return place_buffers(self, even_cut(nbytes_of(self->x.array), 1), cut,
                         first_byte / PyArray_ITEMSIZE(self->x.array)) >= 0 &&
           bind_program(self, collective, 0);
}

HOT_PATH bool build_all_gather(RunObject *self, const Arguments *arguments) {
    return build_any_gather(self, arguments, ALL_GATHER);
}

bool build_gather(RunObject *self, const Arguments *arguments) {
    return read_root(self, arguments) && build_any_gather(self, arguments, GATHER);
}

/* ---- Scatters ---- */

bool build_reduce_scatter(RunObject *self, const Arguments *arguments) {
    Shares shares;
    Cut cut;
    if (!needs_x(self) || !read_op(self, arguments, ALL_RANKS) ||
        !read_shares_of_x(self, arguments->counts, "counts", &shares))
        return false;
    drop_even_counts(self, &shares);
    Shape shape = shape_of(self->x.array);
    return provide_result(self, with_rows(shape, rows_at(shares, engine_of(self)->rank))) &&
           describe_shares(self, shape, shares) &&
           cut_by(self, shares, row_elems_of(shape), &cut) &&
           place_buffers(self, cut, even_cut(size_of(self->out.array), 1), WHOLE_OUT) >= 0 &&
           bind_program(self, REDUCE_SCATTER, 0);
}

/* With no `out`, a partner first broadcasts the kind, dtype and shape of the shares. */
static bool scatter_described(RunObject *self, Shares shares, bool knows_shares) {
    self->form = FORM_NO_OUT;
    RunObject *partner = add_partner(self);
    if (!partner || (knows_shares && !(self->extra = list_of_shares(self, shares))))
        return false;
    PyObject *description = NULL;
    if (is_root(self) && !(description = CALL_HOOK("describe_shares", "OOO", self->x.original,
                                                   self->x.array, self->extra)))
        return false;
    partner->result = RESULT_OBJECT;
    Payload *payload =
        broadcast_bytes(partner, description) ? add_array_payload(self, SCATTER, (Cut){0}) : NULL;
    if (!payload)
        return false;
    payload->is_due = true;
    payload->destination = INTO_NEW_ARRAY;
    self->hash = partner->hash;
    return true;
}

/* A rank with no rows cannot tell how long one is, and may have to pass others' on. */
static bool scatter_lengths_first(RunObject *self, Shares shares, int sharing) {
    Payload *payload = add_array_payload(self, SCATTER, (Cut){0});
    if (!payload)
        return false;
    for (size_t rank = 0; is_root(self) && rank < payload->n_records; rank++)
        *count_in(payload, rank) =
            shares.counts[rank] * row_bytes_of(self, shape_of(self->x.array));
    payload->copies_source = sharing != APART;
    give_target(self, INTO_WHOLE_TARGET);
    return describe(self, (Shape){1, RAGGED_AXIS, NULL}, shares.counts, NULL) &&
           exchange_records(self, BROADCAST);
}

bool build_scatter(RunObject *self, const Arguments *arguments) {
    Shares shares = {0};
    bool has_counts = arguments->counts != Py_None;
    if (!read_root(self, arguments) ||
        (is_root(self) ? !read_shares_of_x(self, arguments->counts, "counts", &shares)
                       : has_counts && !read_shares(self, arguments->counts, "counts",
                                                    REGION_SOURCE, &shares)))
        return false;
    if (!self->out.array)
        return scatter_described(self, shares, is_root(self) || has_counts);
    Shape share = is_root(self) ? with_rows(shape_of(self->x.array), rows_at(shares, self->peer))
                                : shape_of(self->out.array);
    if (!check_out(self, &share))
        return false;
    drop_even_counts(self, &shares);
    int size = engine_of(self)->size;
    size_t share_bytes = nbytes_of(self->out.array);
    int sharing =
        place_buffers(self, even_cut(share_bytes, size), even_cut(share_bytes, 1), WHOLE_OUT);
    if (sharing < 0)
        return false;
    if (shares.counts) {
        self->run.copies_source = false;
        return scatter_lengths_first(self, shares, sharing);
    }
    return describe(self, (Shape){1, size_of(self->out.array) * size, NULL}, NULL, NULL) &&
           bind_program(self, SCATTER, 0);
}

/* ---- Exchanges ---- */

static bool exchange_counts_first(RunObject *self, Shape shape, Shares sent) {
    Payload *payload = add_array_payload(self, ALL_TO_ALL, (Cut){0});
    if (!payload || !expect_rows(self, shape) ||
        (self->out.array && sharing_of(&self->x, &self->out, WHOLE_OUT) < 0))
        return false;
    memcpy(count_in(payload, payload->n_records), sent.counts, payload->n_records * sizeof(size_t));
    self->form = FORM_NO_RECV_COUNTS;
    return describe_ragged(self, shape, sent.counts, NULL) &&
           cut_by(self, sent, payload->row_bytes, &payload->buffers[REGION_SOURCE].cut) &&
           exchange_records(self, ALL_TO_ALL);
}

static bool read_both_counts(RunObject *self, PyObject *counts, Shares *sent, Shares *received) {
    int rank = engine_of(self)->rank;
    if (!read_shares(self, counts, "recv_counts", REGION_TARGET, received))
        return false;
    if (!sent->counts) {
        sent->counts = room_for_counts(self, REGION_SOURCE);
        for (int peer = 0; peer < engine_of(self)->size; peer++)
            sent->counts[peer] = sent->each;
    }
    self->form = FORM_BOTH_COUNTS;
    return sent->counts[rank] == received->counts[rank] ||
           REFUSE("own_share", "inn", rank, sent->counts[rank], received->counts[rank]);
}

bool build_all_to_all(RunObject *self, const Arguments *arguments) {
    Shares sent;
    if (!read_shares_of_x(self, arguments->counts, "send_counts", &sent) ||
        !read_return_counts(self, arguments))
        return false;
    Shape shape = shape_of(self->x.array);
    Shares received = sent;
    bool is_ragged = arguments->recv_counts != Py_None;
    if (sent.counts && !is_ragged)
        return exchange_counts_first(self, shape, sent);
    if (is_ragged && !read_both_counts(self, arguments->recv_counts, &sent, &received))
        return false;
    size_t counts_bytes = engine_of(self)->size * sizeof(size_t);
    bool are_alike = !is_ragged || !memcmp(sent.counts, received.counts, counts_bytes);
    Cut source, target;
    if (!provide_result(self, with_rows(shape, received.total)) ||
        !keep_counts_to_return(self, received) ||
        !(is_ragged ? describe_ragged(self, shape, sent.counts, received.counts)
                    : describe(self, shape, NULL, NULL)) ||
        !cut_by(self, sent, row_bytes_of(self, shape), &source) ||
        !cut_by(self, received, row_bytes_of(self, shape), &target))
        return false;
    int sharing = place_buffers(self, source, target, WHOLE_OUT);
    /* In place, chunk i is sent from where chunk i arrives. If lengths differ, it is not. */
    self->run.copies_source |= sharing == ALIGNED && !are_alike;
    unsigned needs = sharing == ALIGNED && are_alike ? NEEDS_SOURCE_KEPT : 0;
    return sharing >= 0 && bind_program(self, ALL_TO_ALL, needs | (is_ragged ? NEEDS_RAGGED : 0));
}
