/* Shortcut: stands in for a Python method that only hands its arguments to `self._engine.call`.
 *
 * That method's frame would double the time of a small call. Any use that is not plain, a wrong one
 * included, still goes to the method. */
#include "binding.h"

typedef struct {
    PyObject_HEAD
    vectorcallfunc vectorcall;
    PyObject *method;
    PyObject *names;    /* Of its parameters after `self`, interned. */
    PyObject *slots;    /* A byte for each: which argument of `call` it is, or 0 for none. */
    PyObject *defaults; /* The arguments of `call`, with Ellipsis where one must be given. */
    Py_ssize_t n_positional;
    PyObject *engine_slot; /* The descriptor of `_engine`, in the class that has the shortcut. */
} Shortcut;

static bool arrange(Shortcut *self, PyObject *const *given, Py_ssize_t n_given, PyObject *keywords,
                    PyObject **arguments) {
    const char *slots = PyBytes_AS_STRING(self->slots);
    if (n_given < 0 || n_given > self->n_positional)
        return false;
    memcpy(arguments, PySequence_Fast_ITEMS(self->defaults), ARG_SUBJECT * sizeof *arguments);
    for (Py_ssize_t i = 0; i < n_given + (keywords ? PyTuple_GET_SIZE(keywords) : 0); i++) {
        Py_ssize_t parameter = i;
        if (i >= n_given)
            for (parameter = n_given; parameter < PyTuple_GET_SIZE(self->names); parameter++)
                if (PyTuple_GET_ITEM(self->names, parameter) ==
                    PyTuple_GET_ITEM(keywords, i - n_given))
                    break;
        if (!slots[parameter]) /* Past the last name lies the string's own final 0. */
            return false;
        arguments[(int)slots[parameter]] = given[i];
    }
    return arguments[ARG_X] != Py_Ellipsis && arguments[ARG_PEER] != Py_Ellipsis;
}

static PyObject *shortcut_call(Shortcut *self, PyObject *const *args, size_t n_args,
                               PyObject *keywords) {
    PyObject *arguments[ARG_SUBJECT];
    if (!arrange(self, args + 1, PyVectorcall_NARGS(n_args) - 1, keywords, arguments))
        return PyObject_Vectorcall(self->method, args, n_args, keywords);
    PyObject **slot = self->engine_slot ? slot_in(args[0], self->engine_slot) : NULL;
    if (!slot || !*slot || !Py_IS_TYPE(*slot, &EngineType))
        return PyObject_Vectorcall(self->method, args, n_args, keywords);
    PyObject *engine = Py_NewRef(*slot);
    Py_SETREF(engine, engine_call((Engine *)engine, arguments, ARG_SUBJECT));
    return engine;
}

static PyObject *shortcut_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *method, *names, *slots, *defaults;
    Py_ssize_t n_positional;
    if (!PyArg_ParseTuple(args, "OO!SO!n", &method, &PyTuple_Type, &names, &slots, &PyTuple_Type,
                          &defaults, &n_positional))
        return NULL;
    Shortcut *self = (Shortcut *)type->tp_alloc(type, 0);
    if (self)
        *self = (Shortcut){
            self->ob_base,    (vectorcallfunc)shortcut_call, Py_NewRef(method), Py_NewRef(names),
            Py_NewRef(slots), Py_NewRef(defaults),           n_positional,      NULL};
    return (PyObject *)self;
}

static void shortcut_dealloc(Shortcut *self) {
    Py_DECREF(self->method);
    Py_DECREF(self->names);
    Py_DECREF(self->slots);
    Py_DECREF(self->defaults);
    Py_XDECREF(self->engine_slot);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *shortcut_bind(Shortcut *self, PyObject *instance, PyObject *Py_UNUSED(owner)) {
    return instance ? PyMethod_New((PyObject *)self, instance) : Py_NewRef(self->method);
}

static PyObject *shortcut_set_name(Shortcut *self, PyObject *args) {
    PyObject *owner, *name, *slot;
    if (!PyArg_ParseTuple(args, "OO", &owner, &name) ||
        !(slot = PyObject_GetAttrString(owner, "_engine")))
        return NULL;
    Py_XSETREF(self->engine_slot, slot);
    if (Py_IS_TYPE(slot, &PyMemberDescr_Type))
        Py_RETURN_NONE;
    Py_CLEAR(self->engine_slot);
    return PyErr_Format(PyExc_TypeError, "%R must have `_engine` among its __slots__", owner);
}

/* To `help` and `inspect`, it is the method. */
static PyObject *shortcut_get_attribute(Shortcut *self, PyObject *name) {
    return PyObject_GetAttr(self->method, name);
}

PyTypeObject ShortcutType = {
    .ob_base = PyVarObject_HEAD_INIT(NULL, 0).tp_name = "ccl.engine._engine.Shortcut",
    .tp_basicsize = sizeof(Shortcut),
    .tp_flags = Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_METHOD_DESCRIPTOR,
    .tp_vectorcall_offset = offsetof(Shortcut, vectorcall),
    .tp_call = PyVectorcall_Call,
    .tp_new = shortcut_new,
    .tp_dealloc = (destructor)shortcut_dealloc,
    .tp_descr_get = (descrgetfunc)shortcut_bind,
    .tp_methods =
        (PyMethodDef[]){{"__set_name__", (PyCFunction)shortcut_set_name, METH_VARARGS, NULL}, {0}},
    .tp_getattro = (getattrofunc)shortcut_get_attribute,
};
