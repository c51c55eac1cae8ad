/* The C half of ccl.Work: a caller's handle on a call that has not been waited for. */
#include "build.h"

static bool may_hold_objects(const Operand *operand) {
    return operand->original && !PyArray_CheckExact(operand->original);
}

/* It takes over the reference to the run. */
OFF_PATH PyObject *new_work(PyObject *communicator, RunObject *call) {
    WorkObject *self = (WorkObject *)PyType_GenericAlloc((PyTypeObject *)work_class, 0);
    if (!self) {
        Py_DECREF(call);
        return NULL;
    }
    self->call = call;
    self->n_runs = runs_of(call, self->runs);
    for (size_t i = 0; i < self->n_runs; i++)
        Py_INCREF(object_of(self->runs[i]));
    self->communicator = Py_NewRef(communicator);
    self->may_form_cycle =
        call->partner || may_hold_objects(&call->x) || may_hold_objects(&call->out);
    return (PyObject *)self;
}

/* An array shows the collector nothing, so this speaks for a view that only the operand holds. */
static int traverse_operand(const Operand *operand, visitproc visit, void *arg) {
    Py_VISIT(operand->original);
    if (operand->array && Py_REFCNT(operand->array) == 1 &&
        (PyObject *)operand->array != operand->original)
        Py_VISIT(PyArray_BASE(operand->array));
    return 0;
}

static int work_traverse(WorkObject *self, visitproc visit, void *arg) {
    for (RunObject *run = self->call; self->may_form_cycle && run; run = run->partner) {
        if (!run->order || run->is_enrolled) /* A group, or the engine, needs its operands. */
            break;
        int status = traverse_operand(&run->x, visit, arg);
        if (status || (status = traverse_operand(&run->out, visit, arg)))
            return status;
    }
    Py_VISIT(self->communicator);
    Py_VISIT(self->result);
    Py_VISIT(self->before_result);
    return 0;
}

static int work_clear(WorkObject *self) {
    unclaim(self->call);
    Py_CLEAR(self->result);
    Py_CLEAR(self->before_result);
    Py_CLEAR(self->communicator);
    return 0;
}

static void work_dealloc(WorkObject *self) {
    PyObject_GC_UnTrack(self);
    PyObject *communicator = Py_XNewRef(self->communicator); /* It goes last. */
    work_clear(self);
    for (size_t i = 0; i < self->n_runs; i++)
        Py_DECREF(object_of(self->runs[i]));
    Py_DECREF(self->call);
    Py_XDECREF(communicator);
    Py_TYPE(self)->tp_free(self);
}

static Run *first_pending(WorkObject *self) {
    for (size_t i = 0; i < self->n_runs; i++)
        if (run_state(self->runs[i]) == RUN_PENDING)
            return self->runs[i];
    return NULL;
}

static bool may_call_here(WorkObject *self) {
    return engine_of(self->call)->fork_generation == fork_generation && !this_thread.is_waiting;
}

static bool check_waitable(WorkObject *self, const char *call) {
    return (may_call_here(self) && !this_thread.group && !self->is_discarded) ||
           succeeded(PyObject_CallMethod((PyObject *)self, "_check_waitable", "s", call));
}

/* It may run Python code, so a second thread waits here until the first has the result. */
static bool take_result(WorkObject *self) {
    unsigned long thread = PyThread_get_thread_ident();
    while (self->finishing_thread) {
        if (self->finishing_thread == thread)
            return succeeded(CALL_HOOK("refuse_reentry", NULL));
        pause_without_gil();
        if (PyErr_CheckSignals() < 0)
            return false;
    }
    if (self->result)
        return true;
    self->finishing_thread = thread;
    if (self->before_result && succeeded(PyObject_CallNoArgs(self->before_result)))
        Py_CLEAR(self->before_result);
    if (!self->before_result && (self->result = finish(self->call)))
        unclaim(self->call);
    self->finishing_thread = 0;
    return self->result;
}

/* Once its runs are over. */
PyObject *outcome_of(WorkObject *self) {
    if (self->is_discarded && !check_waitable(self, "Work.wait"))
        return NULL;
    for (size_t i = self->n_runs; i--;) {
        RunState state = run_state(self->runs[i]);
        if (state == RUN_CANCELLED && self->n_runs == 1)
            Py_RETURN_NONE;
        if (state != RUN_DONE)
            return CALL_HANDLER(engine_of(self->call), "raise_failure", "O",
                                object_of(self->runs[i]));
    }
    return self->result || take_result(self) ? Py_NewRef(self->result) : NULL;
}

static PyObject *wait_for_outcome(WorkObject *self, PyObject *timeout) {
    double limit_s;
    if (!check_waitable(self, "Work.wait") || !read_limit(timeout, &limit_s))
        return NULL;
    int status = wait_for_runs(self->runs, self->n_runs, false, true, limit_s);
    if (!status)
        return PyObject_CallMethod((PyObject *)self, "_raise_not_done", "sd", "Work.wait", limit_s);
    return status < 0 ? NULL : outcome_of(self);
}

static PyObject *work_wait(WorkObject *self, PyObject *timeout) {
    PyObject *result = wait_for_outcome(self, timeout);
    return result ? result : tidy_exception(engine_of(self->call));
}

static PyObject *work_outcome(WorkObject *self, PyObject *Py_UNUSED(ignored)) {
    PyObject *result = outcome_of(self);
    return result ? result : tidy_exception(engine_of(self->call));
}

static PyObject *work_done(WorkObject *self, PyObject *Py_UNUSED(ignored)) {
    if (self->is_discarded)
        Py_RETURN_TRUE;
    /* A caller that polls is here anyway, so it need not wait for the background's next look. */
    if (first_pending(self) && may_call_here(self))
        make_one_pass(self->call->run.engine, false);
    if (first_pending(self))
        Py_RETURN_FALSE;
    for (size_t i = 0; i < self->n_runs; i++)
        if (run_state(self->runs[i]) != RUN_DONE)
            Py_RETURN_TRUE;
    /* The caller may now use the outputs. What goes wrong here, `wait` raises again. */
    if (!take_result(self) && !PyErr_ExceptionMatches(PyExc_Exception))
        return NULL;
    PyErr_Clear();
    Py_RETURN_TRUE;
}

/* A pending run of each work; else the index of a work that has none. */
static Py_ssize_t find_done(PyObject *works, Run **runs) {
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(works); i++)
        if (!(runs[i] = first_pending((WorkObject *)PyTuple_GET_ITEM(works, i))))
            return i;
    return -1;
}

static PyObject *wait_among(PyObject *works, Run **runs, double limit_s) {
    int64_t began_ns = now_ns();
    Py_ssize_t index;
    while ((index = find_done(works, runs)) < 0) {
        double rest_s = fmax(0, limit_s - (now_ns() - began_ns) * 1e-9);
        int status = wait_for_runs(runs, PyTuple_GET_SIZE(works), false, false, rest_s);
        if (status < 0)
            return NULL;
        if (!status)
            return PyObject_CallMethod(PyTuple_GET_ITEM(works, 0), "_raise_not_done", "sd",
                                       "wait_any", limit_s);
    }
    return succeeded(work_done((WorkObject *)PyTuple_GET_ITEM(works, index), NULL))
               ? PyLong_FromSsize_t(index)
               : NULL;
}

/* There must be one work or more. */
PyObject *wait_any(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *works, *timeout;
    double limit_s;
    if (!PyArg_ParseTuple(args, "O!O", &PyTuple_Type, &works, &timeout))
        return NULL;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(works); i++) {
        if (!PyObject_TypeCheck(PyTuple_GET_ITEM(works, i), &WorkType))
            Py_RETURN_NONE;
        WorkObject *work = (WorkObject *)PyTuple_GET_ITEM(works, i);
        if (!check_waitable(work, "wait_any"))
            return tidy_exception(engine_of(work->call));
    }
    Run **runs = read_limit(timeout, &limit_s)
                     ? allocate_zeros(PyTuple_GET_SIZE(works), sizeof *runs)
                     : NULL;
    PyObject *index = runs ? wait_among(works, runs, limit_s) : NULL;
    PyMem_Free(runs);
    return index ? index
                 : tidy_exception(engine_of(((WorkObject *)PyTuple_GET_ITEM(works, 0))->call));
}

static PyObject *work_get_runs(WorkObject *self, void *Py_UNUSED(closure)) {
    PyObject *runs = PyTuple_New(self->n_runs);
    for (size_t i = 0; runs && i < self->n_runs; i++)
        PyTuple_SET_ITEM(runs, i, Py_NewRef(object_of(self->runs[i])));
    return runs;
}

#define MEMBER(name, type, flags) {"_" #name, type, offsetof(WorkObject, name), flags, NULL}

PyTypeObject WorkType = {
    .ob_base = PyVarObject_HEAD_INIT(NULL, 0).tp_name = "ccl.engine._engine.Work",
    .tp_basicsize = sizeof(WorkObject),
    .tp_flags = Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .tp_traverse = (traverseproc)work_traverse,
    .tp_clear = (inquiry)work_clear,
    .tp_dealloc = (destructor)work_dealloc,
    .tp_methods = (PyMethodDef[]){{"_wait", AS_METHOD(work_wait), METH_O, NULL},
                                  {"_done", AS_METHOD(work_done), METH_NOARGS, NULL},
                                  {"_outcome", AS_METHOD(work_outcome), METH_NOARGS, NULL},
                                  {0}},
    .tp_members = (PyMemberDef[]){MEMBER(call, T_OBJECT, READONLY),
                                  MEMBER(result, T_OBJECT_EX, 0),
                                  MEMBER(before_result, T_OBJECT_EX, 0),
                                  MEMBER(is_discarded, T_BOOL, 0),
                                  {0}},
    .tp_getset = (PyGetSetDef[]){{.name = "_runs", .get = (getter)work_get_runs}, {0}},
};
