/* The builders of the collectives that carry pickles. A small one travels in its record. */
#include "build.h"

enum { MIN_RECORD_BYTES = 64, MAX_RECORD_BYTES = 1024, ALL_RECORDS_BYTES = 4096 };
enum { PICKLE_PROTOCOL = 5, PLAINLY_SHORT_BYTES = 1 << 20 };

static bool is_plainly_short(PyObject *pieces) {
    return PyList_GET_SIZE(pieces) == 1 &&
           PyBytes_GET_SIZE(PyList_GET_ITEM(pieces, 0)) < PLAINLY_SHORT_BYTES;
}

/* The hook gets what pickle refuses, and what may be too long. */
PyObject *dumps(PyObject *object) {
    static PyObject *dump, *pieces_type;
    if ((!dump && !(dump = PyObject_GetAttrString(hooks, "dump"))) ||
        (!pieces_type && !(pieces_type = PyObject_GetAttrString(hooks, "PicklePieces"))))
        return NULL;
    PyObject *pieces = PyObject_CallNoArgs(pieces_type), *pickle = NULL;
    if (!pieces)
        return NULL;
    PyObject *protocol = PyLong_FromLong(PICKLE_PROTOCOL); /* A small int, so it cannot fail. */
    if (succeeded(PyObject_Vectorcall(dump, (PyObject *[]){object, pieces, protocol}, 3, NULL)))
        pickle = is_plainly_short(pieces) ? Py_NewRef(PyList_GET_ITEM(pieces, 0))
                                          : CALL_HOOK("checked_pickle", "OO", object, pieces);
    else if (PyErr_ExceptionMatches(PyExc_Exception))
        pickle = CALL_HOOK("checked_pickle", "ON", object, take_exception());
    Py_DECREF(protocol);
    Py_DECREF(pieces);
    return pickle;
}

static Payload *add_bytes_payload(RunObject *self, Collective collective, size_t n_records) {
    size_t record_bytes = min_size(ALL_RECORDS_BYTES / n_records, MAX_RECORD_BYTES);
    record_bytes = record_bytes < MIN_RECORD_BYTES ? MIN_RECORD_BYTES : record_bytes & -64;
    Payload *payload = add_payload(self, collective, n_records, record_bytes);
    return payload && describe(self, (Shape){0}, NULL, NULL) ? payload : NULL;
}

/* True if the record holds it all. */
static bool write_record(Payload *payload, size_t record, PyObject *bytes) {
    size_t nbytes = *count_in(payload, record) = PyBytes_GET_SIZE(bytes);
    if (nbytes <= inline_bytes(payload))
        memcpy(count_in(payload, record) + 1, PyBytes_AS_STRING(bytes), nbytes);
    return nbytes <= inline_bytes(payload);
}

static void send_bytes(RunObject *self, Payload *payload) {
    write_record(payload, payload->own_record, self->extra);
    payload->buffers[REGION_SOURCE].data = PyBytes_AS_STRING(self->extra);
}

/* It takes over the reference to the bytes. */
bool broadcast_bytes(RunObject *self, PyObject *bytes_at_root) {
    self->extra = bytes_at_root;
    Payload *payload = add_bytes_payload(self, BROADCAST, 1);
    if (!payload)
        return false;
    if (is_root(self)) {
        send_bytes(self, payload);
        payload->buffers[REGION_TARGET].data = PyBytes_AS_STRING(self->extra); /* Never written. */
    } else {
        payload->destination = INTO_NEW_BYTES;
    }
    return exchange_records(self, BROADCAST);
}

bool build_broadcast_object(RunObject *self, const Arguments *arguments) {
    PyObject *pickle = NULL;
    if (!read_root(self, arguments) || (is_root(self) && !(pickle = dumps(arguments->x))))
        return false;
    self->x.original = Py_NewRef(arguments->x);
    self->result = is_root(self) ? RESULT_X : RESULT_OBJECT;
    return broadcast_bytes(self, pickle);
}

static bool gather_objects(RunObject *self, const Arguments *arguments, Collective collective) {
    Payload *payload = (self->extra = dumps(arguments->x))
                           ? add_bytes_payload(self, collective, engine_of(self)->size)
                           : NULL;
    if (!payload)
        return false;
    send_bytes(self, payload);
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

/* Each pickle takes its object's place in the list. Those that do not fit their records are joined,
 * to be the source of the second phase. */
static bool write_records(RunObject *self, Payload *payload, PyObject *objects) {
    size_t joined_bytes = 0;
    for (size_t rank = 0; rank < payload->n_records; rank++) {
        PyObject *pickle = dumps(PyList_GET_ITEM(objects, rank));
        if (!pickle || PyList_SetItem(objects, rank, pickle) < 0)
            return false;
        if (!write_record(payload, rank, pickle))
            joined_bytes += *count_in(payload, rank);
    }
    if (!(self->extra = PyBytes_FromStringAndSize(NULL, joined_bytes)))
        return false;
    char *end = payload->buffers[REGION_SOURCE].data = PyBytes_AS_STRING(self->extra);
    for (size_t rank = 0; rank < payload->n_records; rank++)
        if (*count_in(payload, rank) > inline_bytes(payload))
            end = mempcpy(end, PyBytes_AS_STRING(PyList_GET_ITEM(objects, rank)),
                          *count_in(payload, rank));
    return true;
}

bool build_scatter_object(RunObject *self, const Arguments *arguments) {
    int size = engine_of(self)->size;
    Payload *payload = read_root(self, arguments) ? add_bytes_payload(self, SCATTER, size) : NULL;
    if (!payload)
        return false;
    if (is_root(self)) {
        PyObject *objects = CALL_HOOK("list_objects", "Oi", arguments->x, size);
        bool are_written = objects && write_records(self, payload, objects);
        Py_XDECREF(objects);
        if (!are_written)
            return false;
    }
    payload->destination = INTO_NEW_BYTES;
    self->result = RESULT_OBJECT;
    return exchange_records(self, BROADCAST);
}
