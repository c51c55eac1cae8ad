/* The builders of a window's calls, and the giving of a window to an engine. */
#include "../core/window.h"
#include "build.h"

static Part *part_for(RunObject *self) {
    return &engine_of(self)->engine.window->parts[self->peer];
}

static bool address_rank(RunObject *self, RunKind kind, PyObject *peer, const char *what) {
    self->form = FORM_IN_WINDOW;
    return address_message(self, kind, peer, what) &&
           (self->peer != ANY_PEER || REFUSE("any_rank", ""));
}

/* The offset counts the window's elements. */
static bool place(RunObject *self, PyObject *offset, size_t nbytes) {
    size_t itemsize = PyDataType_ELSIZE(engine_of(self)->window_dtype->native);
    size_t room_bytes = part_for(self)->nbytes;
    int64_t offset_elems;
    if (!read_int(offset, "offset", INT64_MAX, &offset_elems))
        return false;
    if (__builtin_mul_overflow(offset_elems, itemsize, &self->run.offset_bytes) ||
        !lies_within(part_for(self), self->run.offset_bytes, nbytes))
        return REFUSE("outside_window", "nLin", nbytes / itemsize, (long long)offset_elems,
                      self->peer, room_bytes / itemsize);
    self->numbers[self->n_axes + self->n_counts++] = offset_elems;
    return true;
}

/* Between the operand, which is in `region`, and the window. */
static bool bind_copy(RunObject *self, const Operand *operand, Region region, PyObject *offset) {
    DtypeObject *expected = engine_of(self)->window_dtype;
    Run *run = &self->run;
    if (self->dtype->digest != expected->digest)
        return REFUSE("window_dtype", "sOO", region == REGION_SOURCE ? "x" : "out", operand->array,
                      expected->native);
    self->numbers[self->n_axes++] = size_of(operand->array);
    if (!place(self, offset, run->nbytes = nbytes_of(operand->array)))
        return false;
    run->buffers[region] = buffer_of(operand, (Cut){0});
    if (part_for(self)->data) {
        char *start = part_for(self)->data + run->offset_bytes;
        run->buffers[region == REGION_SOURCE ? REGION_TARGET : REGION_SOURCE].data = start;
        run->copies_source = may_overlap_bytes(operand, start, run->nbytes);
    }
    return true;
}

HOT_PATH bool build_put(RunObject *self, const Arguments *arguments) {
    int signals = read_flag(arguments->flag);
    self->run.access = ACCESS_PUT;
    self->run.signals = signals;
    return signals >= 0 && address_rank(self, RUN_SEND, arguments->peer, "dst") && needs_x(self) &&
           (is_void(self) || bind_copy(self, &self->x, REGION_SOURCE, arguments->counts));
}

HOT_PATH bool build_get(RunObject *self, const Arguments *arguments) {
    self->run.access = ACCESS_GET;
    self->result = RESULT_OUT;
    self->written = &self->out;
    return address_rank(self, RUN_SEND, arguments->src, "src") &&
           (self->out.array || REFUSE("no_target", "s", "out")) &&
           check_writable(&self->out, "out") &&
           (is_void(self) || bind_copy(self, &self->out, REGION_TARGET, arguments->counts));
}

bool build_signal(RunObject *self, const Arguments *arguments) {
    self->run.access = ACCESS_PUT;
    self->run.signals = true;
    return address_rank(self, RUN_SEND, arguments->peer, "dst");
}

bool build_flush(RunObject *self, const Arguments *arguments) {
    self->run.access = ACCESS_GET;
    return address_rank(self, RUN_SEND, arguments->peer, "dst");
}

HOT_PATH bool build_wait_signal(RunObject *self, const Arguments *arguments) {
    int64_t count;
    if (!address_rank(self, RUN_RECEIVE, arguments->src, "src") ||
        !read_int(arguments->counts, "count", INT64_MAX, &count))
        return false;
    self->numbers[self->n_counts++] = self->run.value = count;
    return true;
}

static bool is_counter(const PyArray_Descr *dtype) {
    return PyDataType_ISINTEGER(dtype) && PyDataType_ELSIZE(dtype) >= 4;
}

static bool read_counter_dtype(RunObject *self, PyObject *given) {
    EngineObject *owner = engine_of(self);
    PyArray_Descr *own = owner->window_dtype->native;
    if (given == Py_None && is_counter(own))
        return (self->dtype = (DtypeObject *)Py_NewRef(owner->window_dtype));
    bool is_plain = PyDataType_ELSIZE(own) == 1 && PyArray_DescrCheck(given) &&
                    is_counter((PyArray_Descr *)given) &&
                    PyDataType_ISNOTSWAPPED((PyArray_Descr *)given);
    PyObject *checked =
        is_plain ? Py_NewRef(given) : CALL_HOOK("checked_counter_dtype", "OO", given, own);
    self->dtype = checked ? dtype_of(owner, (PyArray_Descr *)checked, "dtype") : NULL;
    Py_XDECREF(checked);
    return self->dtype;
}

static bool read_addend(RunObject *self, PyObject *value) {
    int overflow = 1;
    int64_t addend = PyLong_CheckExact(value) ? PyLong_AsLongLongAndOverflow(value, &overflow) : 0;
    self->run.value = addend;
    if (!overflow && addend == (int32_t)addend)
        return true;
    PyObject *checked = CALL_HOOK("checked_addend", "OO", value, self->dtype->native);
    if (checked)
        self->run.value = PyLong_AsUnsignedLongLongMask(checked);
    return succeeded(checked);
}

HOT_PATH bool build_fetch_add(RunObject *self, const Arguments *arguments) {
    Run *run = &self->run;
    if (!address_rank(self, RUN_SEND, arguments->peer, "dst") ||
        !read_counter_dtype(self, arguments->op) || !read_addend(self, arguments->x))
        return false;
    if (is_void(self))
        return true;
    size_t width_bytes = PyDataType_ELSIZE(self->dtype->native);
    self->numbers[self->n_axes++] = 1;
    if (!place(self, arguments->counts, width_bytes))
        return false;
    if (((uintptr_t)part_for(self)->data + run->offset_bytes) & (width_bytes - 1))
        return REFUSE("unaligned", "nO", run->offset_bytes, self->dtype->native);
    run->access = width_bytes == 4 ? ACCESS_ADD_32 : ACCESS_ADD_64;
    run->buffers[REGION_TARGET].data = (char *)&run->value;
    run->nbytes = sizeof run->value;
    self->result = RESULT_OLD_VALUE;
    return true;
}

PyObject *present_old_value(RunObject *self) {
    const Run *run = &self->run;
    if (PyDataType_ISUNSIGNED(self->dtype->native))
        return PyLong_FromUnsignedLongLong(run->value);
    return PyLong_FromLongLong(run->access == ACCESS_ADD_32 ? (int32_t)run->value
                                                            : (int64_t)run->value);
}

static bool read_part(PyObject *row, Part *part) {
    unsigned long long data, counter;
    if (!PyArg_ParseTuple(row, "KnK", &data, &part->nbytes, &counter))
        return false;
    part->data = (char *)(uintptr_t)data;
    part->counter = (Counter *)(uintptr_t)counter;
    return true;
}

PyObject *expose_window(EngineObject *owner, PyObject *args) {
    PyObject *memory, *rows;
    PyArray_Descr *dtype;
    unsigned long long counters;
    int outlives_rank;
    if (!PyArg_ParseTuple(args, "OO!KO!p", &memory, &PyArrayDescr_Type, &dtype, &counters,
                          &PyList_Type, &rows, &outlives_rank) ||
        !(owner->window_dtype = dtype_of(owner, dtype, "dtype")))
        return NULL;
    Window *window = allocate_zeros(1, sizeof *window + owner->size * sizeof(Part));
    bool serves = false;
    for (int rank = 0; window && rank < owner->size; rank++) {
        PyObject *row = PyList_GetItem(rows, rank);
        if (!row || !read_part(row, &window->parts[rank])) {
            PyMem_Free(window);
            return NULL;
        }
        serves |= !window->parts[rank].data;
    }
    if (!window || (serves && !use_progress(owner))) {
        PyMem_Free(window);
        return NULL;
    }
    window->outlives_rank = outlives_rank;
    window->own = &window->parts[owner->rank];
    window->counters = (Counter *)(uintptr_t)counters;
    owner->window_memory = Py_NewRef(memory);
    while (!try_role(&owner->engine, CALLER_DRIVES))
        pause_without_gil();
    owner->engine.window = window;
    atomic_store(&owner->engine.serves, serves); /* Before the background is asked, below. */
    atomic_store(&owner->engine.is_unwatched, serves);
    release_role(&owner->engine);
    leave_to_background(owner, true);
    Py_RETURN_NONE;
}
