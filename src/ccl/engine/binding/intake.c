/* Sees whatever a caller passes as a numpy array on the same memory, and how that is laid out. */
#include "binding.h"

static PyObject *view_number(PyObject *number) {
    bool is_int = PyLong_Check(number) && !PyBool_Check(number);
    if (!is_int && !PyFloat_CheckExact(number))
        return PyArray_FROM_O(number);
    int64_t whole = is_int ? PyLong_AsLongLong(number) : 0;
    if (whole == -1 && PyErr_Occurred())
        return NULL;
    PyObject *array = PyArray_SimpleNew(0, NULL, is_int ? NPY_INT64 : NPY_FLOAT64);
    if (array && is_int)
        *(int64_t *)PyArray_DATA((PyArrayObject *)array) = whole;
    else if (array)
        *(double *)PyArray_DATA((PyArrayObject *)array) = PyFloat_AS_DOUBLE(number);
    return array;
}

static PyObject *view_dlpack(PyObject *value) {
    static PyObject *from_dlpack;
    if (!from_dlpack && !(from_dlpack = PyObject_GetAttrString(hooks, "from_dlpack")))
        return NULL;
    return PyObject_CallOneArg(from_dlpack, value);
}

static PyObject *view_buffer(PyObject *value) {
    PyObject *memory = PyMemoryView_FromObject(value);
    PyObject *array = memory ? PyArray_FROM_O(memory) : NULL;
    Py_XDECREF(memory);
    return array;
}

static int has_attribute(PyObject *value, const char *name, PyObject **interned) {
    if (!*interned && !(*interned = PyUnicode_InternFromString(name)))
        return -1;
    return PyObject_HasAttr(value, *interned);
}

/* NULL, perhaps with no exception, if it cannot be an array. */
OFF_PATH static PyObject *view_foreign(PyObject *value, OperandKind *kind) {
    static PyObject *mask, *dlpack;
    if (PyArray_Check(value))
        return has_attribute(value, "_mask", &mask)
                   ? NULL
                   : PyArray_View((PyArrayObject *)value, NULL, &PyArray_Type);
    if (PyFloat_Check(value) || PyLong_Check(value) || PyComplex_Check(value) ||
        PyArray_IsScalar(value, Generic)) {
        *kind = KIND_NUMBER;
        return view_number(value);
    }
    *kind = KIND_OTHER;
    return has_attribute(value, "__dlpack__", &dlpack) ? view_dlpack(value) : view_buffer(value);
}

RARELY static bool refuse_operand(PyObject *value, const char *what) {
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception))
        return false;
    PyObject *cause = PyErr_Occurred() ? take_exception() : Py_NewRef(Py_None);
    return succeeded(CALL_HOOK("refuse_operand", "OsN", value, what, cause));
}

bool view_operand(Operand *operand, PyObject *value, const char *what) {
    operand->original = Py_NewRef(value);
    if (PyArray_CheckExact(value))
        return (operand->array = (PyArrayObject *)Py_NewRef(value));
    if (view_device_tensor(operand, value))
        return true;
    int is_torch = is_torch_tensor(value);
    if (is_torch) {
        operand->kind = KIND_OTHER;
        return is_torch > 0 && (operand->array = (PyArrayObject *)view_torch_tensor(value, what));
    }
    return (operand->array = (PyArrayObject *)view_foreign(value, &operand->kind)) ||
           refuse_operand(value, what);
}

/* For a raw call: one axis over the same memory. Strided bytes are left as they are. */
OFF_PATH PyObject *in_memory_order(PyObject *value, Intake intake) {
    PyArrayObject *array = (PyArrayObject *)value;
    bool is_bytes = PyBytes_CheckExact(value);
    if (!is_bytes && !PyArray_CheckExact(value))
        return Py_NewRef(value);
    if (!is_bytes) {
        bool is_whole = PyArray_ISONESEGMENT(array), has_bytes = PyArray_TYPE(array) == NPY_UINT8;
        if (!PyArray_ISNOTSWAPPED(array) || PyDataType_REFCHK(PyArray_DESCR(array)) ||
            !(is_whole || has_bytes))
            return CALL_HOOK("refuse_memory_order", "(O)", value);
        if (!is_whole || (PyArray_NDIM(array) == 1 && (has_bytes || intake == AS_ELEMENTS)))
            return Py_NewRef(value);
    }
    bool keeps_dtype = !is_bytes && intake == AS_ELEMENTS;
    npy_intp length = is_bytes      ? (size_t)PyBytes_GET_SIZE(value)
                      : keeps_dtype ? size_of(array)
                                    : nbytes_of(array);
    PyArray_Descr *dtype = keeps_dtype ? (PyArray_Descr *)Py_NewRef(PyArray_DESCR(array))
                                       : PyArray_DescrFromType(NPY_UINT8);
    PyObject *flat =
        PyArray_NewFromDescr(&PyArray_Type, dtype, 1, &length, NULL,
                             is_bytes ? PyBytes_AS_STRING(value) : PyArray_DATA(array),
                             is_bytes ? 0 : PyArray_FLAGS(array) & NPY_ARRAY_WRITEABLE, NULL);
    if (flat && PyArray_SetBaseObject((PyArrayObject *)flat, Py_NewRef(value)) < 0)
        Py_CLEAR(flat);
    return flat;
}

/* Axes that continue one another become one, and the innermost of them are the stretch. */
OFF_PATH static Layout *layout_of(PyArrayObject *array, size_t swap_bytes) {
    Axis merged[NPY_MAXDIMS + 1] = {{PyArray_ITEMSIZE(array), 1}};
    int last = 0;
    for (int axis = PyArray_NDIM(array) - 1; axis >= 0; axis--) {
        Axis next = {PyArray_DIM(array, axis), PyArray_STRIDE(array, axis)};
        if (next.stride_bytes == (ptrdiff_t)merged[last].length * merged[last].stride_bytes)
            merged[last].length *= next.length;
        else if (next.length > 1)
            merged[++last] = next;
    }
    if (!last)
        merged[++last] = (Axis){1, 0};
    Layout *layout = allocate_zeros(1, sizeof *layout + last * sizeof(Axis));
    if (!layout)
        return NULL;
    *layout = (Layout){.stretch_bytes = merged[0].length, .swap_bytes = swap_bytes, .n_axes = last};
    for (int axis = 0; axis < last; axis++)
        layout->axes[axis] = merged[last - axis];
    return layout;
}

DtypeObject *take_operand(EngineObject *owner, Operand *operand, PyObject *value,
                          const char *what) {
    if (!view_operand(operand, value, what))
        return NULL;
    PyArrayObject *array = operand->array;
    DtypeObject *dtype = dtype_of(owner, PyArray_DESCR(array), what);
    if (dtype && (dtype->swap_bytes || !PyArray_CHKFLAGS(array, NPY_ARRAY_CARRAY_RO)) &&
        size_of(array) && !(operand->layout = layout_of(array, dtype->swap_bytes)))
        Py_CLEAR(dtype);
    return dtype;
}

void drop_operand(Operand *operand) {
    if (!operand->array && !operand->original)
        return;
    Operand dropped = *operand; /* Freeing may run any code. */
    *operand = (Operand){0};
    if (dropped.layout)
        PyMem_Free(dropped.layout);
    Py_XDECREF(dropped.array);
    Py_XDECREF(dropped.original);
    Py_XDECREF(dropped.allocation);
}

/* The operand may be NULL or empty, for a buffer that this rank lacks. */
Buffer buffer_of(const Operand *operand, Cut cut) {
    if (!operand || !operand->array)
        return (Buffer){.cut = cut};
    return (Buffer){.data = PyArray_DATA(operand->array), .layout = operand->layout, .cut = cut};
}

static uintptr_t span_field(PyObject *span, int index) {
    return PyLong_AsUnsignedLongLongMask(PyTuple_GET_ITEM(span, index));
}

/* Note the segment that a buffer lies in, if any, so that peers can read it in place. */
OFF_PATH void find_segment(Buffer *buffer, const Operand *operand) {
    uintptr_t start = (uintptr_t)buffer->data;
    Py_ssize_t low = 0, high = buffer->data && !buffer->layout ? PyList_GET_SIZE(segment_spans) : 0;
    while (low < high) {
        Py_ssize_t middle = (low + high) / 2;
        PyObject *span = PyList_GET_ITEM(segment_spans, middle);
        if (start < span_field(span, 0)) {
            high = middle;
        } else if (start + nbytes_of(operand->array) > span_field(span, 1)) {
            low = middle + 1;
        } else {
            buffer->segment_start = (const char *)span_field(span, 0);
            buffer->segment_id = span_field(span, 2);
            return;
        }
    }
}
