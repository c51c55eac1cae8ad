/* Reads the slots of a simulated device's tensors. */
#include "binding.h"

enum { ARRAY, DEVICE, LABEL, STORAGE, ALLOCATION, USAGE, VERSION, N_SLOTS };

static PyObject *slots[N_SLOTS], *blockers;

PyObject *describe_device_tensors(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *set, *descriptors;
    if (!PyArg_ParseTuple(args, "O!O!", &PySet_Type, &set, &PyTuple_Type, &descriptors))
        return NULL;
    for (int i = 0; i < N_SLOTS; i++) {
        PyObject *descriptor = PyTuple_GetItem(descriptors, i);
        if (!descriptor || !Py_IS_TYPE(descriptor, &PyMemberDescr_Type))
            return PyErr_Format(PyExc_TypeError, "expected the descriptors of %d slots", N_SLOTS);
        Py_XSETREF(slots[i], Py_NewRef(descriptor));
    }
    Py_XSETREF(blockers, Py_NewRef(set));
    Py_RETURN_NONE;
}

/* Borrowed. NULL if the object is of another type, or the slot is empty. */
static PyObject *get(PyObject *object, int slot) {
    PyObject **place = slot_in(object, slots[slot]);
    return place ? *place : NULL;
}

bool view_device_tensor(Operand *operand, PyObject *value) {
    if (!(operand->array = (PyArrayObject *)Py_XNewRef(get(value, ARRAY))))
        return false;
    operand->kind = KIND_DEVICE;
    operand->allocation = Py_XNewRef(get(get(value, STORAGE), ALLOCATION));
    return true;
}

/* Whether a stream or a mode must see the call, or the tensor is on another device. */
bool needs_scheduling(const EngineObject *owner, PyObject *value) {
    PyObject *device = value == Py_None || PyArray_CheckExact(value) ? NULL : get(value, DEVICE);
    /* Equal small numbers are one object. */
    return device && (device != owner->device || PySet_GET_SIZE(blockers));
}

/* Borrowed. What errors call it. */
PyObject *label_of(PyObject *tensor) {
    return get(tensor, LABEL);
}

bool count_write(PyObject *tensor) {
    PyObject **version = slot_in(get(get(tensor, STORAGE), USAGE), slots[VERSION]);
    PyObject *next = PyLong_FromSize_t(PyLong_AsSize_t(*version) + 1);
    if (next)
        Py_SETREF(*version, next);
    return next;
}
