/* A call's result: the caller's own object, or a new one of the kind that it passed. */
#include "build.h"

static bool allocate_on_device(RunObject *self, Shape shape) {
    PyObject *tensor = CALL_HOOK("empty_on", "ONO", engine_of(self)->device, tuple_of_shape(shape),
                                 self->dtype->native);
    bool is_made = tensor && view_operand(&self->out, tensor, "out");
    Py_XDECREF(tensor);
    return is_made;
}

/* Not in the run's dtype, which is merely equal to this one, and may lack its metadata. */
OFF_PATH bool allocate_result(RunObject *self, PyArray_Descr *like, int ndim, npy_intp n_rows,
                              const npy_intp *row_shape) {
    self->written = &self->out;
    self->result = RESULT_OUT;
    if (self->x.kind == KIND_DEVICE)
        return allocate_on_device(self, (Shape){ndim, n_rows, row_shape});
    npy_intp shape[NPY_MAXDIMS];
    for (int axis = 0; axis < ndim; axis++)
        shape[axis] = axis ? row_shape[axis - 1] : n_rows;
    PyArray_Descr *dtype = PyArray_ISNBO(like->byteorder) || PyDataType_HASFIELDS(like)
                               ? (PyArray_Descr *)Py_NewRef(like)
                               : PyArray_DescrNewByteorder(like, NPY_NATIVE);
    if (dtype && (self->out.array = (PyArrayObject *)PyArray_NewFromDescr(
                      &PyArray_Type, dtype, ndim, shape, NULL, NULL, 0, NULL)))
        return true;
    PyErr_Clear();
    return succeeded(CALL_HOOK("refuse_result", "NO", PyArray_IntTupleFromIntp(ndim, shape),
                               self->dtype->native));
}

static PyObject *present_x(const Operand *x) {
    if (x->kind != KIND_NUMBER)
        return Py_NewRef(x->original);
    if (PyArray_IsScalar(x->original, Generic))
        return PyArray_ToScalar(PyArray_DATA(x->array), x->array);
    return PyArray_GETITEM(x->array, PyArray_DATA(x->array));
}

static PyObject *present_out(RunObject *self) {
    if (self->out.original)
        return Py_NewRef(self->out.original);
    if (self->x.kind == KIND_OTHER)
        return CALL_HOOK("as_kind_of", "OO", self->out.array, self->x.original);
    if (!self->x.original) /* The root of a scatter has named the kind. */
        return CALL_HOOK("as_kind", "OOO", self->out.array, self->extra, engine_of(self)->device);
    return Py_NewRef(self->out.array);
}

OFF_PATH static PyObject *present_start_of_out(RunObject *self) {
    const Payload *payload = self->run.payload;
    PyArrayObject *out = self->out.array;
    size_t nbytes = payload->buffers[REGION_TARGET].cut.n_elems, n_rows = 0;
    if (payload->target_row_bytes)
        n_rows = nbytes / payload->target_row_bytes;
    for (size_t i = 0; !payload->target_row_bytes && i < payload->n_records; i++)
        n_rows += *count_in(payload, i);
    if (!PyArray_NDIM(out) || n_rows == (size_t)PyArray_DIM(out, 0))
        return Py_NewRef(self->out.original);
    bool has_shape =
        self->out.kind != KIND_OTHER || PyObject_HasAttrString(self->out.original, "shape");
    PyObject *slice = PyObject_CallFunction((PyObject *)&PySlice_Type, "n", (Py_ssize_t)n_rows);
    PyObject *start =
        slice ? PyObject_GetItem(has_shape ? self->out.original : (PyObject *)out, slice) : NULL;
    Py_XDECREF(slice);
    return start;
}

/* ---- Objects ---- */

/* The root of a broadcast has no target, unless it is to get a copy of its own object. */
static bool receive_from_itself(RunObject *self, Payload *payload) {
    const Buffer *source = &payload->buffers[REGION_SOURCE];
    Buffer *target = &payload->buffers[REGION_TARGET];
    if (!(target->data = self->run.owned[REGION_TARGET] = allocate_bytes(target->cut.n_elems)))
        return PyErr_NoMemory();
    layout_pack(source->layout, source->data, 0, target->data, target->cut.n_elems);
    return true;
}

static PyObject *load_record(RunObject *self, size_t record, int sender) {
    Payload *payload = self->run.payload;
    const uint64_t *count = count_in(payload, record);
    if (*count <= inline_bytes(payload))
        return loads(self, (const char *)(count + 1), *count, 0, sender);
    const Buffer *target = &payload->buffers[REGION_TARGET];
    if (!target->data && !receive_from_itself(self, payload))
        return NULL;
    return loads(self, target->data + (target->cut.starts ? target->cut.starts[record] : 0), *count,
                 target->cut.n_elems, sender);
}

static int sender_of(RunObject *self) {
    return atomic_load_explicit(&self->run.sender, memory_order_relaxed); /* See `note_message`. */
}

OFF_PATH static PyObject *present_object(RunObject *self) {
    Run *run = &self->run;
    if (is_message(run))
        return loads(self, run->buffers[REGION_TARGET].data, run->nbytes, run->nbytes,
                     sender_of(self));
    return load_record(self, run->payload->own_record, self->peer);
}

OFF_PATH static PyObject *present_objects(RunObject *self) {
    int size = engine_of(self)->size;
    PyObject *objects = PyList_New(0);
    for (int rank = 0; objects && rank < size; rank++) {
        PyObject *object = load_record(self, rank, rank);
        if (!object || PyList_Append(objects, object) < 0)
            Py_CLEAR(objects);
        Py_XDECREF(object);
    }
    return objects;
}

/* ---- Messages ---- */

static PyObject *present_sender(RunObject *self) {
    const Run *run = &self->run;
    if (run->fit == FIT_PARTLY_OR_ASIDE && run->owned[REGION_TARGET])
        return CALL_HANDLER(engine_of(self), "refuse_truncated", "On", self, run->nbytes);
    return self->peer == NO_PEER && !is_raw(self) ? Py_NewRef(nobody)
                                                  : PyLong_FromLong(sender_of(self));
}

OFF_PATH static PyObject *present_envelope(RunObject *self) {
    const Run *run = &self->run;
    bool has_message = run->found_tag != ANY_TAG;
    if (!has_message && self->peer != NO_PEER)
        Py_RETURN_NONE; /* A poll. */
    PyObject *form = run->description ? CALL_HOOK("read_description", "y#n", run->description,
                                                  run->description_bytes, run->nbytes)
                                      : PyTuple_Pack(2, Py_None, Py_None);
    PyTypeObject *type = (PyTypeObject *)envelope_class;
    PyObject *envelope = form ? type->tp_alloc(type, 5) : NULL;
    for (int i = 0; envelope && i < 5; i++) {
        PyObject *field = i == 0   ? present_sender(self)
                          : i == 1 ? has_message || is_raw(self)
                                         ? PyLong_FromLongLong(run->found_tag)
                                         : Py_NewRef(any_peer)
                          : i == 2 ? PyLong_FromSize_t(run->nbytes)
                                   : Py_NewRef(PyTuple_GET_ITEM(form, i - 3));
        PyTuple_SET_ITEM(envelope, i, field);
        if (!field)
            Py_CLEAR(envelope);
    }
    Py_XDECREF(form);
    return envelope;
}

/* A raw message has no description, and a short one is sooner copied than given an array. */
OFF_PATH static PyObject *present_new_array(RunObject *self) {
    const Run *run = &self->run;
    if (!run->description && run->nbytes <= EAGER_BYTES)
        return PyBytes_FromStringAndSize(run->buffers[REGION_TARGET].data, run->nbytes);
    PyObject *block = block_of(self, run->nbytes);
    return block && run->description
               ? CALL_HOOK("shaped", "Oy#", block, run->description, run->description_bytes)
               : Py_XNewRef(block);
}

static PyObject *present_as(RunObject *self, ResultKind kind) {
    switch (kind) {
    case RESULT_X:
        return present_x(&self->x);
    case RESULT_OUT:
        return present_out(self);
    case RESULT_START_OF_OUT:
        return present_start_of_out(self);
    case RESULT_SENDER:
        return present_sender(self);
    case RESULT_ENVELOPE:
        return present_envelope(self);
    case RESULT_RESERVED_TAG:
        return PyLong_FromLongLong(self->run.ticket);
    case RESULT_COUNTS:
        return self->run.payload ? list_of_records(self->run.payload) : Py_NewRef(self->extra);
    case RESULT_NEW_ARRAY:
        return present_new_array(self);
    case RESULT_OBJECT:
        return present_object(self);
    case RESULT_OBJECTS:
        return present_objects(self);
    case RESULT_OLD_VALUE:
        return present_old_value(self);
    default:
        Py_RETURN_NONE;
    }
}

PyObject *present(RunObject *self) {
    PyObject *result = present_as(self, self->result);
    return result && self->detail ? Py_BuildValue("NN", result, present_as(self, self->detail))
                                  : result;
}

PyObject *finish(RunObject *self) {
    PyObject *result = present(self);
    const Operand *written = self->written;
    if (result && self->counts_write && written && written->kind == KIND_DEVICE &&
        !count_write(written->original))
        Py_CLEAR(result);
    return result;
}
