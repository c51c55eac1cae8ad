/* Whether arrays share memory, with each other or within themselves. The cases that programs make
 * all the time are settled here, and checks.py decides the rest. */
#include "binding.h"

static size_t magnitude(ptrdiff_t stride_bytes) {
    return stride_bytes < 0 ? -stride_bytes : stride_bytes;
}

/* Whether each axis steps over all that the axes with shorter steps reach. */
OFF_PATH static bool has_nested_axes(const Layout *layout) {
    for (const Axis *axis = layout->axes; axis < layout->axes + layout->n_axes; axis++) {
        size_t step_bytes = magnitude(axis->stride_bytes), reach_bytes = layout->stretch_bytes;
        for (const Axis *other = layout->axes; other < layout->axes + layout->n_axes; other++)
            if (other != axis && magnitude(other->stride_bytes) <= step_bytes)
                reach_bytes += (other->length - 1) * magnitude(other->stride_bytes);
        if (axis->length > 1 && step_bytes < reach_bytes)
            return false;
    }
    return true;
}

bool check_writable(const Operand *operand, const char *what) {
    PyArrayObject *array = operand->array;
    return (PyArray_ISWRITEABLE(array) && !PyDataType_HASFIELDS(PyArray_DESCR(array)) &&
            (!operand->layout || has_nested_axes(operand->layout))) ||
           succeeded(CALL_HOOK("check_writable", "Os", array, what));
}

typedef struct {
    intptr_t start, end;
} Bounds;

static Bounds bounds_of(const Operand *operand) {
    const Layout *layout = operand->layout;
    intptr_t data = (intptr_t)PyArray_DATA(operand->array);
    Bounds bounds = {data, data + (layout ? layout->stretch_bytes : nbytes_of(operand->array))};
    for (int axis = 0; layout && axis < layout->n_axes; axis++) {
        intptr_t reach =
            (intptr_t)(layout->axes[axis].length - 1) * layout->axes[axis].stride_bytes;
        *(reach < 0 ? &bounds.start : &bounds.end) += reach;
    }
    return bounds;
}

static size_t common_period(size_t period_bytes, const Layout *layout) {
    for (int axis = 0; axis < layout->n_axes; axis++)
        for (size_t other = magnitude(layout->axes[axis].stride_bytes), rest; other; other = rest) {
            rest = period_bytes % other;
            period_bytes = other;
        }
    return period_bytes;
}

/* As two columns of one grid are: in a period that divides all strides, each has its own part. */
OFF_PATH static bool are_interleaved(const Operand *one, const Operand *other) {
    if (!one->layout || !other->layout)
        return false;
    intptr_t period = common_period(common_period(0, one->layout), other->layout);
    if (!period)
        return false;
    intptr_t gap = ((intptr_t)PyArray_DATA(other->array) - (intptr_t)PyArray_DATA(one->array));
    size_t phase = (gap % period + period) % period;
    return phase >= one->layout->stretch_bytes &&
           phase + other->layout->stretch_bytes <= (size_t)period;
}

bool may_overlap(const Operand *one, const Operand *other) {
    Bounds a = bounds_of(one), b = bounds_of(other);
    return a.start < b.end && b.start < a.end && a.start < a.end && b.start < b.end &&
           !are_interleaved(one, other);
}

bool may_overlap_bytes(const Operand *operand, const char *start, size_t nbytes) {
    Bounds bounds = bounds_of(operand);
    return bounds.start < (intptr_t)(start + nbytes) && (intptr_t)start < bounds.end;
}

/* Unless `first_elem` is WHOLE_OUT, x may be the part of `out` that starts there. */
int sharing_of(const Operand *x, const Operand *out, Py_ssize_t first_elem) {
    if (!may_overlap(x, out))
        return APART;
    bool is_whole = first_elem == WHOLE_OUT;
    char *part = PyArray_BYTES(out->array) + !is_whole * first_elem * PyArray_ITEMSIZE(out->array);
    if ((x->array == out->array && first_elem <= 0) ||
        (!x->layout && !out->layout && PyArray_BYTES(x->array) == part &&
         (!is_whole || nbytes_of(x->array) == nbytes_of(out->array))))
        return ALIGNED;
    PyObject *answer = is_whole ? CALL_HOOK("sharing_of", "OO", x->array, out->array)
                                : CALL_HOOK("sharing_of", "OOn", x->array, out->array, first_elem);
    int sharing = answer ? PyLong_AsLong(answer) : -1;
    Py_XDECREF(answer);
    return sharing;
}
