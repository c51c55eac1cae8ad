/* Lets a device tensor stand for its array in a repeated call, while nothing hinders that.
 * It reads the tensor's slots where they lie: by name, that would double a small call's time. */
#include "binding.h"

enum { ARRAY, DEVICE, ID, NAME, STORAGE, USAGE, VERSION, N_SLOTS };

static PyMemberDescrObject *slots[N_SLOTS];
static PyObject *hindrances;

PyObject *describe_tensors(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *set, *descriptors;
    if (!PyArg_ParseTuple(args, "O!O!", &PySet_Type, &set, &PyTuple_Type, &descriptors))
        return NULL;
    for (int i = 0; i < N_SLOTS; i++) {
        PyObject *descriptor = PyTuple_GetItem(descriptors, i);
        if (!descriptor || !Py_IS_TYPE(descriptor, &PyMemberDescr_Type))
            return PyErr_Format(PyExc_TypeError, "expected the descriptors of %d slots", N_SLOTS);
        Py_XSETREF(slots[i], (PyMemberDescrObject *)Py_NewRef(descriptor));
    }
    Py_XSETREF(hindrances, Py_NewRef(set));
    Py_RETURN_NONE;
}

static bool has(PyObject *object, int slot) {
    return object && Py_IS_TYPE(object, PyDescr_TYPE(slots[slot]));
}

static PyObject **place_of(PyObject *object, int slot) {
    return (PyObject **)((char *)object + slots[slot]->d_member->offset);
}

/* Borrowed. NULL if the object is of another type, or the slot is empty. */
static PyObject *get(PyObject *object, int slot) {
    return has(object, slot) ? *place_of(object, slot) : NULL;
}

bool is_tensor(PyObject *object) {
    return hindrances && has(object, ARRAY);
}

/* Borrowed. NULL if Python must look at the tensor. Equal small numbers are one object. */
PyObject *inline_array(const Engine *engine, PyObject *tensor) {
    bool is_clear = !PySet_GET_SIZE(hindrances) && get(tensor, DEVICE) == engine->device;
    return is_clear && get(tensor, NAME) && get(tensor, ID) ? get(tensor, ARRAY) : NULL;
}

/* What errors call a tensor that `inline_array` took. */
PyObject *subject_of(PyObject *tensor) {
    return PyTuple_Pack(2, get(tensor, ID), get(tensor, NAME));
}

/* False with an exception. */
bool count_write(PyObject *tensor) {
    PyObject *usage = get(get(tensor, STORAGE), USAGE), *version = get(usage, VERSION);
    if (version && (version = PyLong_FromSize_t(PyLong_AsSize_t(version) + 1)))
        Py_SETREF(*place_of(usage, VERSION), version);
    return !PyErr_Occurred();
}
