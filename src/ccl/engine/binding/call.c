/* The path of every call: take the operands, build the run, and then wait for it, leave it to the
 * background, or add it to the open group. */
#include "build.h"

RARELY bool note_thread(void) {
    this_thread.id = PyThread_get_thread_ident();
    PyObject *id = PyLong_FromUnsignedLong(this_thread.id);
    bool is_noted = id && PySet_Add(calling_threads, id) == 0;
    Py_XDECREF(id);
    return is_noted;
}

static bool check_usable(EngineObject *owner, OperationObject *operation, ThreadState thread) {
    if (!thread.id && !note_thread())
        return false;
    return (owner->is_open && owner->fork_generation == fork_generation && !thread.is_waiting) ||
           succeeded(CALL_HANDLER(owner, "check_usable", "O", operation->name));
}

static bool ignores_x(RunObject *self, const Arguments *arguments) {
    return self->operation->build == build_scatter && read_root(self, arguments) && !is_root(self);
}

static DtypeObject *take(RunObject *self, Operand *operand, PyObject *value, const char *what) {
    if (!is_raw(self))
        return take_operand(engine_of(self), operand, value, what);
    PyObject *flat = in_memory_order(value, self->operation->intake);
    DtypeObject *dtype = flat ? take_operand(engine_of(self), operand, flat, what) : NULL;
    Py_XDECREF(flat);
    return dtype;
}

static bool take_operands(RunObject *self, const Arguments *arguments) {
    if (arguments->x != Py_None && !ignores_x(self, arguments) &&
        (PyErr_Occurred() || !(self->dtype = take(self, &self->x, arguments->x, "x"))))
        return false;
    if (arguments->out != Py_None) {
        DtypeObject *dtype = take(self, &self->out, arguments->out, "out");
        if (!dtype)
            return false;
        if (self->dtype)
            Py_DECREF(dtype);
        else
            self->dtype = dtype;
        if (self->out.kind == KIND_NUMBER)
            return REFUSE("number_as_target", "O", arguments->out);
    }
    Operand *tensor = self->x.kind == KIND_DEVICE ? &self->x : &self->out;
    if (tensor->kind == KIND_DEVICE)
        self->subject = Py_XNewRef(label_of(tensor->original));
    return true;
}

/* Python adds the rank and the call to the error, and keeps a collective's place in the order.
 * An interrupt aborts, as it would a moment later: the peers are waiting for this call. */
RARELY static void *refuse_call(EngineObject *owner, OperationObject *operation) {
    bool is_interrupt = !PyErr_ExceptionMatches(PyExc_Exception);
    PyObject *error = take_exception();
    if (is_interrupt)
        fail_on_exception(owner, error);
    if (is_interrupt || succeeded(CALL_HANDLER(owner, "on_refusal", "OO", operation, error)))
        restore_exception(error);
    else
        Py_DECREF(error);
    return NULL;
}

/* Check a call and bind its run. Nothing is sent. */
RunObject *prepare(EngineObject *owner, OperationObject *operation, const Arguments *arguments) {
    RunObject *self = new_run(owner, operation);
    if (!self)
        return NULL;
    note_caller(self);
    if (operation->is_collective) {
        self->run.kind = RUN_COLLECTIVE;
        self->run.kernel = &BYTES_KERNEL;
    }
    if (read_timeout(arguments->timeout, &self->timeout_s) &&
        (operation->takes_objects || take_operands(self, arguments)) &&
        operation->build(self, arguments))
        return self;
    Py_DECREF(self);
    if (PyErr_ExceptionMatches(error_class))
        amend_exception("explain_misplaced", "(OOO)", operation, arguments->op, arguments->peer);
    return NULL;
}

static PyObject *run_to_end(RunObject *self) {
    Run *runs[2];
    size_t n_runs = runs_of(self, runs);
    if (wait_for_runs(runs, n_runs, true, true, INFINITY) < 0)
        return NULL;
    for (size_t i = n_runs; i--;)
        if (run_state(runs[i]) != RUN_DONE)
            return CALL_HANDLER(engine_of(self), "raise_failure", "O", object_of(runs[i]));
    return finish(self);
}

/* It takes over the reference. */
OFF_PATH static PyObject *collect_or_start(WorkObject *work) {
    if (work && this_thread.group && !collect((PyObject *)work))
        Py_CLEAR(work);
    else if (work && !this_thread.group)
        start_in_background(work->runs, work->n_runs);
    return (PyObject *)work;
}

PyObject *issue_work(PyObject *Py_UNUSED(module), PyObject *args) {
    WorkObject *work;
    if (!PyArg_ParseTuple(args, "O!", &WorkType, &work) ||
        !(this_thread.group || use_progress(engine_of(work->call))))
        return NULL;
    return collect_or_start((WorkObject *)Py_NewRef(work));
}

/* A stream or a mode must see the call. Python prepares it here, and decides when it starts. */
OFF_PATH static PyObject *schedule(PyObject *communicator, EngineObject *owner,
                                   OperationObject *operation, const Arguments *arguments) {
    PyObject *values = PyTuple_New(N_ARGUMENTS);
    for (int i = 0; values && i < N_ARGUMENTS; i++)
        PyTuple_SET_ITEM(values, i, Py_NewRef(((PyObject *const *)arguments)[i]));
    return CALL_HANDLER(owner, "schedule_on_device", "OON", communicator, operation, values);
}

PyObject *make_call(PyObject *communicator, EngineObject *owner, OperationObject *operation,
                    const Arguments *arguments) {
    ThreadState thread = this_thread;
    if (!check_usable(owner, operation, thread))
        return NULL;
    bool is_grouped = thread.group;
    if (!operation->takes_objects &&
        (needs_scheduling(owner, arguments->x) || needs_scheduling(owner, arguments->out)))
        return schedule(communicator, owner, operation, arguments);
    int is_async = is_grouped ? false : read_flag(arguments->async_op);
    RunObject *self = is_async < 0 || (is_async && !use_progress(owner))
                          ? NULL
                          : prepare(owner, operation, arguments);
    if (!self)
        return refuse_call(owner, operation);
    self->counts_write = true;
    if (is_async || is_grouped)
        return collect_or_start((WorkObject *)new_work(communicator, self));
    PyObject *result = run_to_end(self);
    unclaim(self);
    Py_DECREF(self);
    return result;
}
