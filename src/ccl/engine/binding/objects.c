/* The builders of the collectives that carry pickles. A small one travels in its record. */
#include "build.h"

enum { MIN_RECORD_BYTES = 64, MAX_RECORD_BYTES = 1024, ALL_RECORDS_BYTES = 4096 };

static Payload *add_bytes_payload(RunObject *self, Collective collective, size_t n_records) {
    size_t record_bytes = min_size(ALL_RECORDS_BYTES / n_records, MAX_RECORD_BYTES);
    record_bytes = record_bytes < MIN_RECORD_BYTES ? MIN_RECORD_BYTES : record_bytes & -64;
    Payload *payload = add_payload(self, collective, n_records, record_bytes);
    return payload && describe(self, (Shape){0}, NULL, NULL) ? payload : NULL;
}

/* True if the record holds it all. A pickle in pieces is longer than any. */
static bool write_record(Payload *payload, size_t record, PyObject *pickle) {
    size_t nbytes = *count_in(payload, record) = bytes_in(pickle);
    if (nbytes <= inline_bytes(payload))
        memcpy(count_in(payload, record) + 1, PyBytes_AS_STRING(pickle), nbytes);
    return nbytes <= inline_bytes(payload);
}

static bool send_bytes(RunObject *self, Payload *payload) {
    write_record(payload, payload->own_record, self->extra);
    return send_extra(self, &payload->buffers[REGION_SOURCE]);
}

/* It takes over the reference to the pickle. */
bool broadcast_bytes(RunObject *self, PyObject *pickle_at_root) {
    self->extra = pickle_at_root;
    Payload *payload = add_bytes_payload(self, BROADCAST, 1);
    if (!payload || (is_root(self) && !send_bytes(self, payload)))
        return false;
    payload->destination = is_root(self) ? INTO_NOTHING : INTO_NEW_BYTES;
    return exchange_records(self, BROADCAST);
}

bool build_broadcast_object(RunObject *self, const Arguments *arguments) {
    PyObject *pickle = NULL;
    if (!read_root(self, arguments) || (is_root(self) && !(pickle = dumps(arguments->x))))
        return false;
    self->x.original = Py_NewRef(arguments->x);
    self->result = is_root(self) && !is_raw(self) ? RESULT_X : RESULT_OBJECT;
    return broadcast_bytes(self, pickle);
}

static bool gather_objects(RunObject *self, const Arguments *arguments, Collective collective) {
    Payload *payload = (self->extra = dumps(arguments->x))
                           ? add_bytes_payload(self, collective, engine_of(self)->size)
                           : NULL;
    if (!payload || !send_bytes(self, payload))
        return false;
    if (collective == ALL_GATHER || is_root(self)) {
        payload->destination = INTO_NEW_BYTES;
        self->result = RESULT_OBJECTS;
    }
    return exchange_records(self, ALL_GATHER);
}

bool build_all_gather_object(RunObject *self, const Arguments *arguments) {
    return gather_objects(self, arguments, ALL_GATHER);
}

bool build_gather_object(RunObject *self, const Arguments *arguments) {
    return read_root(self, arguments) && gather_objects(self, arguments, GATHER);
}

/* Pickle an object for each rank, into the records from `first` on. Those that do not fit become
 * the source of the second phase. */
static bool write_records(RunObject *self, Payload *payload, size_t first, PyObject *given) {
    PyObject *objects = CALL_HOOK("list_objects", "On", given, payload->n_records);
    bool is_sound = objects && (self->extra = PyList_New(0));
    for (size_t rank = 0; is_sound && rank < payload->n_records; rank++) {
        PyObject *pickle = dumps(PyList_GET_ITEM(objects, rank));
        is_sound =
            pickle && (write_record(payload, first + rank, pickle) ||
                       (PyBytes_Check(pickle) ? PyList_Append(self->extra, pickle)
                                              : PyList_SetSlice(self->extra, PY_SSIZE_T_MAX,
                                                                PY_SSIZE_T_MAX, pickle)) == 0);
        Py_XDECREF(pickle);
    }
    Py_XDECREF(objects);
    return is_sound && send_extra(self, &payload->buffers[REGION_SOURCE]);
}

bool build_scatter_object(RunObject *self, const Arguments *arguments) {
    int size = engine_of(self)->size;
    Payload *payload = read_root(self, arguments) ? add_bytes_payload(self, SCATTER, size) : NULL;
    if (!payload || (is_root(self) && !write_records(self, payload, 0, arguments->x)))
        return false;
    payload->destination = INTO_NEW_BYTES;
    self->result = RESULT_OBJECT;
    return exchange_records(self, BROADCAST);
}

bool build_all_to_all_object(RunObject *self, const Arguments *arguments) {
    size_t size = engine_of(self)->size;
    Payload *payload = add_bytes_payload(self, ALL_TO_ALL, size);
    if (!payload || !write_records(self, payload, size, arguments->x))
        return false;
    size_t *lengths = payload->starts + size + 1;
    for (size_t rank = 0; rank < size; rank++) {
        size_t nbytes = *count_in(payload, size + rank);
        lengths[rank] = nbytes > inline_bytes(payload) ? nbytes : 0;
    }
    payload->buffers[REGION_SOURCE].cut = ragged_cut(lengths, size);
    payload->destination = INTO_NEW_BYTES;
    self->result = RESULT_OBJECTS;
    return exchange_records(self, ALL_TO_ALL);
}
