/* Operation, a kind of call, and Method, which makes one from a communicator's arguments.
 *
 * A Method takes its signature from a Python function, whose body never runs: that frame alone
 * would double the time of a small call. To `inspect` and `mock` it passes for a plain function
 * that calls it, which is also what its class shows. */
#include "build.h"

#define ARRAYS(name, is_collective) {#name, build_##name, is_collective, false}
#define OBJECTS(name, is_collective) {#name "_object", build_##name##_object, is_collective, true}
#define NUMBERS(name) {#name, build_##name, false, true}

static const struct {
    const char *name;
    Builder *build;
    bool is_collective, takes_objects;
} builders[] = {
    ARRAYS(all_reduce, true),  ARRAYS(reduce, true),         ARRAYS(scan, true),
    ARRAYS(broadcast, true),   ARRAYS(barrier, true),        ARRAYS(all_gather, true),
    ARRAYS(gather, true),      ARRAYS(reduce_scatter, true), ARRAYS(scatter, true),
    ARRAYS(all_to_all, true),  ARRAYS(send, false),          ARRAYS(recv, false),
    ARRAYS(sendrecv, false),   OBJECTS(broadcast, true),     OBJECTS(all_gather, true),
    OBJECTS(gather, true),     OBJECTS(scatter, true),       OBJECTS(send, false),
    OBJECTS(recv, false),      OBJECTS(sendrecv, false),     OBJECTS(all_to_all, true),
    ARRAYS(recv_array, false), ARRAYS(probe, false),         ARRAYS(put, false),
    ARRAYS(get, false),        ARRAYS(signal, false),        ARRAYS(wait_signal, false),
    ARRAYS(flush, false),      NUMBERS(fetch_add),
};

static PyObject *operation_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *name, *builder;
    unsigned long long digest;
    int intake;
    if (!PyArg_ParseTuple(args, "UUKi", &name, &builder, &digest, &intake))
        return NULL;
    for (size_t i = 0; i < Py_ARRAY_LENGTH(builders); i++) {
        if (PyUnicode_CompareWithASCIIString(builder, builders[i].name))
            continue;
        OperationObject *self = (OperationObject *)type->tp_alloc(type, 0);
        if (self)
            *self = (OperationObject){self->ob_base,
                                      Py_NewRef(name),
                                      Py_NewRef(builder),
                                      digest,
                                      builders[i].build,
                                      intake,
                                      builders[i].is_collective,
                                      builders[i].takes_objects};
        return (PyObject *)self;
    }
    return PyErr_Format(PyExc_ValueError, "there is no builder for %U", builder);
}

static void operation_dealloc(OperationObject *self) {
    Py_DECREF(self->name);
    Py_DECREF(self->builder_name);
    Py_TYPE(self)->tp_free(self);
}

PyTypeObject OperationType = {
    .ob_base = PyVarObject_HEAD_INIT(NULL, 0).tp_name = "ccl.engine._engine.Operation",
    .tp_basicsize = sizeof(OperationObject),
    .tp_new = operation_new,
    .tp_dealloc = (destructor)operation_dealloc,
    .tp_members =
        (PyMemberDef[]){
            {"name", T_OBJECT, offsetof(OperationObject, name), READONLY, NULL},
            {"builder", T_OBJECT, offsetof(OperationObject, builder_name), READONLY, NULL},
            {"intake", T_INT, offsetof(OperationObject, intake), READONLY, NULL},
            {"is_collective", T_BOOL, offsetof(OperationObject, is_collective), READONLY, NULL},
            {0}},
};

typedef struct {
    PyObject_HEAD
    vectorcallfunc vectorcall;
    PyObject *weak_references;
    PyObject *function, *in_class;
    OperationObject *operation;
    PyObject *names;    /* Of the function's parameters after `self`, interned. */
    PyObject *fields;   /* A byte for each: which of the Arguments it is. */
    PyObject *defaults; /* Arguments. */
    Py_ssize_t n_required, n_positional;
    PyObject *engine_slot; /* The descriptor of `_engine`, in the class that has the method. */
} Method;

/* The index of a parameter; past the last if there is none of that name. */
static Py_ssize_t find_parameter(const Method *self, PyObject *name) {
    Py_ssize_t n_names = PyTuple_GET_SIZE(self->names), index = 0;
    while (index < n_names && PyTuple_GET_ITEM(self->names, index) != name)
        index++;
    if (index < n_names)
        return index;
    for (index = 0; index < n_names; index++)
        if (PyUnicode_Compare(PyTuple_GET_ITEM(self->names, index), name) == 0)
            break;
    return index;
}

/* False, with no exception, if they do not suit the signature. */
static bool arrange(const Method *self, PyObject *const *given, Py_ssize_t n_given,
                    PyObject *keywords, PyObject **arguments) {
    const char *fields = PyBytes_AS_STRING(self->fields);
    if (n_given > self->n_positional)
        return false;
    memcpy(arguments, &PyTuple_GET_ITEM(self->defaults, 0), sizeof(Arguments));
    for (Py_ssize_t i = 0; i < n_given; i++)
        arguments[(int)fields[i]] = given[i];
    Py_ssize_t n_required = n_given;
    for (Py_ssize_t i = 0; keywords && i < PyTuple_GET_SIZE(keywords); i++) {
        Py_ssize_t index = find_parameter(self, PyTuple_GET_ITEM(keywords, i));
        if (index < n_given || index == PyTuple_GET_SIZE(self->names))
            return false;
        arguments[(int)fields[index]] = given[n_given + i];
        n_required += index < self->n_required;
    }
    return n_required >= self->n_required;
}

/* The function's own signature makes Python word the error, and a hook adds a hint. */
RARELY static PyObject *refuse_arguments(Method *self, PyObject *engine, PyObject *const *args,
                                         Py_ssize_t n_args, PyObject *keywords) {
    PyObject *positional = PyTuple_New(n_args);
    if (!positional)
        return NULL;
    for (Py_ssize_t i = 0; i < n_args; i++)
        PyTuple_SET_ITEM(positional, i, Py_NewRef(args[i]));
    PyObject *result = PyObject_Vectorcall(self->function, args, n_args, keywords);
    EngineObject *owner = engine && Py_IS_TYPE(engine, &EngineType) ? (EngineObject *)engine : NULL;
    if (!result && PyErr_ExceptionMatches(PyExc_TypeError))
        amend_exception("explain_signature", "(NOO)", rank_or_none(owner), self->function,
                        positional);
    Py_DECREF(positional);
    return result;
}

HOT_PATH static PyObject *method_call(Method *self, PyObject *const *args, size_t flagged_count,
                                      PyObject *keywords) {
    Py_ssize_t n_args = PyVectorcall_NARGS(flagged_count);
    PyObject **slot = n_args && self->engine_slot ? slot_in(args[0], self->engine_slot) : NULL;
    union {
        Arguments named;
        PyObject *listed[N_ARGUMENTS];
    } arguments;
    if (!n_args || !arrange(self, args + 1, n_args - 1, keywords, arguments.listed))
        return refuse_arguments(self, slot ? *slot : NULL, args, n_args, keywords);
    PyObject *engine =
        slot && *slot ? Py_NewRef(*slot) : CALL_HOOK("engine_behind", "(O)", args[0]);
    PyObject *result = NULL;
    if (engine && Py_IS_TYPE(engine, &EngineType)) {
        result = make_call(args[0], (EngineObject *)engine, self->operation, &arguments.named);
        if (!result)
            tidy_exception((EngineObject *)engine);
    } else if (engine) {
        PyErr_Format(PyExc_TypeError, "%U() must be called on a communicator",
                     self->operation->name);
    }
    Py_XDECREF(engine);
    return result;
}

static PyObject *method_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *function, *in_class, *operation, *names, *fields, *defaults;
    Py_ssize_t n_required, n_positional;
    if (!PyArg_ParseTuple(args, "OOO!O!SO!nn", &function, &in_class, &OperationType, &operation,
                          &PyTuple_Type, &names, &fields, &PyTuple_Type, &defaults, &n_required,
                          &n_positional))
        return NULL;
    Method *self = (Method *)type->tp_alloc(type, 0);
    if (!self)
        return NULL;
    self->vectorcall = (vectorcallfunc)method_call;
    self->function = Py_NewRef(function);
    self->in_class = Py_NewRef(in_class);
    self->operation = (OperationObject *)Py_NewRef(operation);
    self->names = Py_NewRef(names);
    self->fields = Py_NewRef(fields);
    self->defaults = Py_NewRef(defaults);
    self->n_required = n_required;
    self->n_positional = n_positional;
    return (PyObject *)self;
}

static void method_dealloc(Method *self) {
    PyObject_ClearWeakRefs((PyObject *)self);
    Py_DECREF(self->in_class);
    Py_DECREF(self->function);
    Py_DECREF(self->operation);
    Py_DECREF(self->names);
    Py_DECREF(self->fields);
    Py_DECREF(self->defaults);
    Py_XDECREF(self->engine_slot);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *method_bind(Method *self, PyObject *instance, PyObject *Py_UNUSED(owner)) {
    return instance ? PyMethod_New((PyObject *)self, instance) : Py_NewRef(self->in_class);
}

static PyObject *method_set_name(Method *self, PyObject *args) {
    PyObject *owner, *name, *slot;
    if (self->engine_slot) /* Another class borrows the method. */
        Py_RETURN_NONE;
    if (!PyArg_ParseTuple(args, "OO", &owner, &name) ||
        !(slot = PyObject_GetAttrString(owner, "_engine")))
        return NULL;
    self->engine_slot = slot;
    if (Py_IS_TYPE(slot, &PyMemberDescr_Type))
        Py_RETURN_NONE;
    Py_CLEAR(self->engine_slot);
    return PyErr_Format(PyExc_TypeError, "%R must have `_engine` among its __slots__", owner);
}

static PyObject *method_get_attribute(Method *self, PyObject *name) {
    return PyObject_GetAttr(self->in_class, name);
}

PyTypeObject MethodType = {
    .ob_base = PyVarObject_HEAD_INIT(NULL, 0).tp_name = "ccl.engine._engine.Method",
    .tp_basicsize = sizeof(Method),
    .tp_flags = Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_METHOD_DESCRIPTOR,
    .tp_vectorcall_offset = offsetof(Method, vectorcall),
    .tp_getattro = (getattrofunc)method_get_attribute,
    .tp_call = PyVectorcall_Call,
    .tp_new = method_new,
    .tp_dealloc = (destructor)method_dealloc,
    .tp_descr_get = (descrgetfunc)method_bind,
    .tp_weaklistoffset = offsetof(Method, weak_references),
    .tp_methods =
        (PyMethodDef[]){{"__set_name__", AS_METHOD(method_set_name), METH_VARARGS, NULL}, {0}},
};
