/* ccl.engine._engine: the functions that span engines, and the module itself. */
#define IMPORTS_NUMPY
#include "binding.h"

#include "../core/window.h"

_Thread_local ThreadState this_thread;
unsigned fork_generation;
PyObject *hooks, *any_peer, *nobody, *envelope_class, *premul_sum_class, *work_class;
PyObject *error_class;
PyObject *calling_threads, *segment_spans, *library_folders, *installed_folders;

PyObject *take_exception(void) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    if (traceback)
        PyException_SetTraceback(error, traceback);
    Py_XDECREF(traceback);
    Py_XDECREF(type);
    return error;
}

/* It takes over the reference. */
void restore_exception(PyObject *error) {
    PyErr_Restore(Py_NewRef(Py_TYPE(error)), error, PyException_GetTraceback(error));
}

/* If the hook fails, the exception stands as it is. Only an interrupt takes its place. */
RARELY void amend_exception(const char *hook, const char *tuple_format, ...) {
    PyObject *error = take_exception();
    va_list values;
    va_start(values, tuple_format);
    PyObject *rest = Py_VaBuildValue(tuple_format, values);
    va_end(values);
    PyObject *first = rest ? PyTuple_Pack(1, error) : NULL;
    PyObject *all = first ? PySequence_Concat(first, rest) : NULL;
    Py_XDECREF(first);
    Py_XDECREF(rest);
    if ((all && succeeded(CALL_HOOK(hook, "N", all))) || PyErr_ExceptionMatches(PyExc_Exception))
        restore_exception(error);
    else
        Py_DECREF(error);
}

PyObject *rank_or_none(const EngineObject *owner) {
    return owner && owner->size ? PyLong_FromLong(owner->rank) : Py_NewRef(Py_None);
}

RARELY void *tidy_exception(const EngineObject *owner) {
    if (PyErr_ExceptionMatches(error_class))
        amend_exception("tidy_error", "(N)", rank_or_none(owner));
    return NULL;
}

void pause_without_gil(void) {
    Py_BEGIN_ALLOW_THREADS
    nanosleep(&(struct timespec){.tv_nsec = 50 * 1000}, NULL);
    Py_END_ALLOW_THREADS
}

/* The items are kept in a tuple, which no other thread can change while we wait. */
static PyObject *wait_for_items(PyObject *items, bool submits, double timeout_s) {
    PyObject *tuple = PySequence_Tuple(items);
    Py_ssize_t n_runs = tuple ? PyTuple_GET_SIZE(tuple) : 0;
    Run **runs = tuple ? allocate_zeros(n_runs, sizeof *runs) : NULL;
    int status = runs ? 0 : -1;
    for (Py_ssize_t i = 0; !status && i < n_runs; i++) {
        RunObject *run;
        if (PyArg_Parse(PyTuple_GET_ITEM(tuple, i), "O!", &RunType, &run))
            runs[i] = &run->run;
        else
            status = -1;
    }
    if (!status)
        status = wait_for_runs(runs, n_runs, submits, true, timeout_s);
    PyMem_Free(runs);
    Py_XDECREF(tuple);
    return status < 0 ? NULL : PyBool_FromLong(status);
}

static PyObject *module_complete(PyObject *Py_UNUSED(module), PyObject *items) {
    return wait_for_items(items, true, INFINITY);
}

static PyObject *module_wait(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *items;
    double timeout_s;
    return PyArg_ParseTuple(args, "Od", &items, &timeout_s)
               ? wait_for_items(items, false, timeout_s)
               : NULL;
}

static PyObject *module_submit(PyObject *Py_UNUSED(module), PyObject *args) {
    WorkObject *work;
    if (!PyArg_ParseTuple(args, "O!", &WorkType, &work))
        return NULL;
    for (size_t i = 0; i < work->n_runs; i++)
        submit(work->runs[i], false);
    Py_RETURN_NONE;
}

static PyObject *module_view_of(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *value;
    const char *what;
    Operand operand = {0};
    bool is_seen =
        PyArg_ParseTuple(args, "Os", &value, &what) && view_operand(&operand, value, what);
    PyObject *array = is_seen ? Py_NewRef(operand.array) : NULL;
    drop_operand(&operand);
    return array;
}

static PyObject *module_set_hooks(PyObject *Py_UNUSED(module), PyObject *namespace) {
    Py_XSETREF(hooks, Py_NewRef(namespace));
    if (!(any_peer = PyObject_GetAttrString(hooks, "ANY")) ||
        !(nobody = PyObject_GetAttrString(hooks, "NOBODY")) ||
        !(envelope_class = PyObject_GetAttrString(hooks, "Envelope")) ||
        !(premul_sum_class = PyObject_GetAttrString(hooks, "PremulSum")) ||
        !(error_class = PyObject_GetAttrString(hooks, "Error")) ||
        !(work_class = PyObject_GetAttrString(hooks, "Work")))
        return NULL;
    Py_RETURN_NONE;
}

static PyObject *module_open_group(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored)) {
    return Py_NewRef(this_thread.group ? this_thread.group : Py_None);
}

static PyObject *module_is_waiting(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored)) {
    return PyBool_FromLong(this_thread.is_waiting);
}

static void note_fork(void) {
    fork_generation++;
    this_thread.group = NULL;
    forget_progress();
    forget_waits();
}

static PyMethodDef functions[] = {
    {"set_hooks", module_set_hooks, METH_O, NULL},
    {"describe_torch", describe_torch, METH_VARARGS, NULL},
    {"describe_device_tensors", describe_device_tensors, METH_VARARGS, NULL},
    {"view_of", module_view_of, METH_VARARGS, NULL},
    {"issue", issue_work, METH_VARARGS, NULL},
    {"submit", module_submit, METH_VARARGS, NULL},
    {"complete", module_complete, METH_O, NULL},
    {"wait", module_wait, METH_VARARGS, NULL},
    {"wait_any", wait_any, METH_VARARGS, NULL},
    {"open_group", module_open_group, METH_NOARGS, NULL},
    {"is_waiting", module_is_waiting, METH_NOARGS, NULL},
    {"threads_awaiting_any", threads_awaiting_any, METH_NOARGS, NULL},
    {"blocked_threads", blocked_threads, METH_NOARGS, NULL},
    {"users_frame", users_frame, METH_O, NULL},
    {0},
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "ccl.engine._engine",
    .m_size = -1,
    .m_methods = functions,
};

#define CONSTANT(name) {#name, name}

static const struct {
    const char *name;
    long value;
} constants[] = {
    CONSTANT(REGION_SOURCE),
    CONSTANT(REGION_TARGET),
    CONSTANT(REGION_SCRATCH),
    CONSTANT(REGION_LINK),
    CONSTANT(STEP_SEND),
    CONSTANT(STEP_RECEIVE),
    CONSTANT(STEP_REDUCE),
    CONSTANT(STEP_COPY),
    CONSTANT(STEP_PACK),
    CONSTANT(STEP_UNPACK),
    CONSTANT(STEP_WIDEN),
    CONSTANT(STEP_NARROW),
    CONSTANT(STEP_MULTIPLY),
    CONSTANT(STEP_DIVIDE),
    CONSTANT(STEP_FILL_IDENTITY),
    CONSTANT(NEEDS_PACKING),
    CONSTANT(NEEDS_UNPACKING),
    CONSTANT(NEEDS_SOURCE_KEPT),
    CONSTANT(NEEDS_RAGGED),
    CONSTANT(NEEDS_WIDENING),
    CONSTANT(NEEDS_MULTIPLYING),
    CONSTANT(NEEDS_DIVIDING),
    CONSTANT(NEEDS_COMPUTE_ONCE),
    CONSTANT(SEND_OR_RECEIVE),
    CONSTANT(FORM_EXCLUSIVE),
    CONSTANT(FORM_AUTO_COUNTS),
    CONSTANT(FORM_BOTH_COUNTS),
    CONSTANT(FORM_NO_RECV_COUNTS),
    CONSTANT(FORM_NO_OUT),
    CONSTANT(FORM_PARTIAL),
    CONSTANT(FORM_SYNCHRONOUS),
    {"COUNTER_BYTES", sizeof(Counter)},
    CONSTANT(BY_INDEX),
    CONSTANT(AS_ELEMENTS),
    CONSTANT(AS_BYTES),
    CONSTANT(EAGER_BYTES),
    CONSTANT(RUN_PENDING),
    CONSTANT(RUN_DONE),
    CONSTANT(RUN_CANCELLED),
    CONSTANT(RUN_FAILED),
    CONSTANT(WAY_STAGED),
    CONSTANT(WAY_STREAMED),
    CONSTANT(WAY_PULLED),
    CONSTANT(WAY_MAPPED),
    CONSTANT(BYPASS_CACHE),
    CONSTANT(WRITE_PART),
    CONSTANT(WRITE_ALL),
    CONSTANT(USE_MEMCPY),
    CONSTANT(ANY_PEER),
    CONSTANT(NO_PEER),
    {"ANY_TAG", -1},
    CONSTANT(NO_ROOT),
    CONSTANT(RAGGED_AXIS),
    CONSTANT(P2P_CHANNEL),
};

static PyTypeObject *const types[] = {
    &ChoiceType,    &DtypeType,   &EngineType, &GroupType,     &KernelType, &MethodType,
    &OperationType, &ProgramType, &RunType,    &AutotunerType, &WorkType,
};

static int fill_module(PyObject *module) {
    PyObject *segment = PyImport_ImportModule("ccl.segment");
    segment_spans = segment ? PyObject_GetAttrString(segment, "SPANS") : NULL;
    Py_XDECREF(segment);
    if (!segment_spans || PyArray_ImportNumPyAPI() < 0 || !(library_folders = PyList_New(0)) ||
        PyModule_AddObjectRef(module, "LIBRARY_FOLDERS", library_folders) < 0 ||
        !(installed_folders = PyList_New(0)) ||
        PyModule_AddObjectRef(module, "INSTALLED_FOLDERS", installed_folders) < 0 ||
        !(calling_threads = PySet_New(NULL)) ||
        PyModule_AddObjectRef(module, "CALLING_THREADS", calling_threads) < 0)
        return -1;
    for (size_t i = 0; i < Py_ARRAY_LENGTH(types); i++)
        if (PyModule_AddType(module, types[i]) < 0)
            return -1;
    for (size_t i = 0; i < Py_ARRAY_LENGTH(constants); i++)
        if (PyModule_AddIntConstant(module, constants[i].name, constants[i].value) < 0)
            return -1;
    pthread_atfork(NULL, NULL, note_fork);
    return 0;
}

PyMODINIT_FUNC PyInit__engine(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && fill_module(module) < 0)
        Py_CLEAR(module);
    return module;
}
