/* The C half of a group: the works that a thread has collected. Its Python half has the rest:
 * inits, calls on streams, and what an exception does. */
#include "binding.h"

typedef struct {
    PyObject_HEAD
    PyObject *outer, *entries;
    bool is_plain; /* It holds nothing but works. */
} Group;

bool collect(PyObject *work) {
    return PyList_Append(((Group *)this_thread.group)->entries, work) == 0;
}

static PyObject *group_enter(Group *self, PyObject *Py_UNUSED(ignored)) {
    if (self->entries)
        return PyErr_Format(PyExc_RuntimeError, "a group is entered once; call ccl.group() again");
    if (!(self->entries = PyList_New(0)))
        return NULL;
    self->is_plain = true;
    self->outer = this_thread.group;
    this_thread.group = Py_NewRef(self);
    Py_RETURN_NONE;
}

static WorkObject *work_at(PyObject *works, Py_ssize_t index) {
    return (WorkObject *)PyList_GET_ITEM(works, index);
}

static bool run_together(PyObject *works) {
    Py_ssize_t n_works = PyList_GET_SIZE(works);
    Run **runs = allocate_zeros(2 * n_works, sizeof *runs);
    size_t n_runs = 0;
    for (Py_ssize_t i = 0; runs && i < n_works; i++)
        for (size_t j = 0; j < work_at(works, i)->n_runs; j++)
            runs[n_runs++] = work_at(works, i)->runs[j];
    bool is_sound = runs && wait_for_runs(runs, n_runs, true, true, INFINITY) >= 0;
    PyMem_Free(runs);
    for (Py_ssize_t i = 0; is_sound && i < n_works; i++)
        is_sound = succeeded(outcome_of(work_at(works, i)));
    return is_sound;
}

/* The handler is here, so that it covers an interrupt on the very entry to Python. */
OFF_PATH static PyObject *end_in_python(Group *self, PyObject *cause) {
    PyObject *result = PyObject_CallMethod((PyObject *)self, "end", "O", cause);
    if (!result && !PyErr_ExceptionMatches(PyExc_Exception)) {
        PyObject *error = take_exception();
        if (!succeeded(PyObject_CallMethod((PyObject *)self, "abandon", "O", error)))
            PyErr_Clear(); /* A second Ctrl-C: the first one is enough. */
        restore_exception(error);
    }
    PyList_SetSlice(self->entries, 0, PY_SSIZE_T_MAX, NULL);
    return result ? result : tidy_exception(NULL);
}

static PyObject *group_exit(Group *self, PyObject *const *args, Py_ssize_t n_args) {
    if (n_args != 3 || !self->entries)
        return PyErr_Format(PyExc_TypeError, "use a group in a `with` statement");
    Py_XSETREF(this_thread.group, Py_XNewRef(self->outer));
    if (args[1] != Py_None || self->outer || !self->is_plain)
        return end_in_python(self, args[1]);
    bool has_run = run_together(self->entries);
    PyList_SetSlice(self->entries, 0, PY_SSIZE_T_MAX, NULL);
    return has_run ? Py_NewRef(Py_None) : tidy_exception(NULL);
}

static int group_traverse(Group *self, visitproc visit, void *arg) {
    Py_VISIT(self->outer);
    Py_VISIT(self->entries);
    return 0;
}

static int group_clear(Group *self) {
    Py_CLEAR(self->outer);
    Py_CLEAR(self->entries);
    return 0;
}

static void group_dealloc(Group *self) {
    PyObject_GC_UnTrack(self);
    group_clear(self);
    Py_TYPE(self)->tp_free(self);
}

#define MEMBER(name, type, flags) {#name, type, offsetof(Group, name), flags, NULL}

PyTypeObject GroupType = {
    .ob_base = PyVarObject_HEAD_INIT(NULL, 0).tp_name = "ccl.engine._engine.Group",
    .tp_basicsize = sizeof(Group),
    .tp_flags = Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
    .tp_new = PyType_GenericNew,
    .tp_traverse = (traverseproc)group_traverse,
    .tp_clear = (inquiry)group_clear,
    .tp_dealloc = (destructor)group_dealloc,
    .tp_methods = (PyMethodDef[]){{"__enter__", AS_METHOD(group_enter), METH_NOARGS, NULL},
                                  {"__exit__", AS_METHOD(group_exit), METH_FASTCALL, NULL},
                                  {0}},
    .tp_members = (PyMemberDef[]){MEMBER(outer, T_OBJECT, READONLY),
                                  MEMBER(entries, T_OBJECT, READONLY),
                                  MEMBER(is_plain, T_BOOL, 0),
                                  {0}},
};
