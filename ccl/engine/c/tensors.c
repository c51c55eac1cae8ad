/* Lets a device tensor stand for its array in a repeated call, while nothing hinders that. */
#include "binding.h"

enum { ARRAY, DEVICE, LABEL, STORAGE, USAGE, VERSION, N_SLOTS };

static PyObject *slots[N_SLOTS], *hindrances;

PyObject *describe_tensors(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *set, *descriptors;
    if (!PyArg_ParseTuple(args, "O!O!", &PySet_Type, &set, &PyTuple_Type, &descriptors))
        return NULL;
    for (int i = 0; i < N_SLOTS; i++) {
        PyObject *descriptor = PyTuple_GetItem(descriptors, i);
        if (!descriptor || !Py_IS_TYPE(descriptor, &PyMemberDescr_Type))
            return PyErr_Format(PyExc_TypeError, "expected the descriptors of %d slots", N_SLOTS);
        Py_XSETREF(slots[i], Py_NewRef(descriptor));
    }
    Py_XSETREF(hindrances, Py_NewRef(set));
    Py_RETURN_NONE;
}

/* Borrowed. NULL if the object is of another type, or the slot is empty. */
static PyObject *get(PyObject *object, int slot) {
    PyObject **place = slot_in(object, slots[slot]);
    return place ? *place : NULL;
}

static PyObject *usage_of(PyObject *tensor) {
    return get(get(tensor, STORAGE), USAGE);
}

bool is_tensor(PyObject *object) {
    return hindrances && get(object, ARRAY);
}

/* Borrowed. NULL if Python must look at the tensor. Equal small numbers are one object. */
PyObject *inline_array(const Engine *engine, PyObject *tensor) {
    bool is_clear = !PySet_GET_SIZE(hindrances) && get(tensor, DEVICE) == engine->device;
    return is_clear && get(usage_of(tensor), VERSION) ? get(tensor, ARRAY) : NULL;
}

/* Borrowed. What errors call it. */
PyObject *label_of(PyObject *tensor) {
    return get(tensor, LABEL);
}

/* On a tensor that `inline_array` has just taken. False with an exception. */
bool count_write(PyObject *tensor) {
    PyObject **version = slot_in(usage_of(tensor), slots[VERSION]);
    PyObject *next = PyLong_FromSize_t(PyLong_AsSize_t(*version) + 1);
    if (next)
        Py_SETREF(*version, next);
    return next;
}
