/* ccl.engine._engine: the functions that span engines, and the module itself. */
#define IMPORTS_NUMPY
#include "binding.h"

#include <pthread.h>

#include "wait.h"

_Thread_local ThreadState this_thread;
unsigned fork_generation;
PyObject *segment_spans, *library_folders;

/* The items as a tuple, which no other thread can change while we wait. */
static PyObject *tuple_of(PyObject *items, PyTypeObject *type) {
    PyObject *tuple = PySequence_Tuple(items);
    for (Py_ssize_t i = 0; tuple && i < PyTuple_GET_SIZE(tuple); i++)
        if (!Py_IS_TYPE(PyTuple_GET_ITEM(tuple, i), type)) {
            PyErr_Format(PyExc_TypeError, "expected only %s objects", type->tp_name);
            Py_CLEAR(tuple);
        }
    return tuple;
}

static void add_role(Waiter *waiter, Engine *engine) {
    for (size_t i = 0; i < waiter->n_roles; i++)
        if (waiter->roles[i].engine == engine)
            return;
    waiter->roles[waiter->n_roles++] = (Role){.engine = engine};
}

/* Takes over the reference to `items`, which are engines if the goal is UNTIL_IDLE, else runs. */
static PyObject *wait_for_items(PyObject *items, Goal goal, double timeout_s) {
    if (!items)
        return NULL;
    size_t n_items = PyTuple_GET_SIZE(items);
    Waiter waiter = {.goal = goal, .timeout_s = timeout_s, .roles = PyMem_New(Role, n_items)};
    int status = -1;
    waiter.idle_since_ns = goal == UNTIL_IDLE; /* In the background, spin only after progress. */
    if (waiter.roles) {
        if (goal != UNTIL_IDLE) {
            waiter.runs = (Run **)PySequence_Fast_ITEMS(items);
            waiter.n_runs = n_items;
        }
        for (size_t i = 0; i < n_items; i++)
            if (!waiter.runs)
                add_role(&waiter, (Engine *)PyTuple_GET_ITEM(items, i));
            else if (run_state(waiter.runs[i]) == RUN_PENDING)
                add_role(&waiter, waiter.runs[i]->engine);
        status = wait_until(&waiter);
    } else {
        PyErr_NoMemory();
    }
    PyMem_Free(waiter.roles);
    Py_DECREF(items);
    return status < 0 ? NULL : PyBool_FromLong(status);
}

static PyObject *submit_all(PyObject *items) {
    PyObject *runs = tuple_of(items, &RunType);
    Py_ssize_t n_runs = runs ? PyTuple_GET_SIZE(runs) : 0;
    for (Py_ssize_t i = 0; i < n_runs; i++) {
        Run *run = (Run *)PyTuple_GET_ITEM(runs, i);
        if (!run->submitted && enrol(run))
            hand_over(run);
        if (i + 1 == n_runs || ((Run *)PyTuple_GET_ITEM(runs, i + 1))->engine != run->engine)
            ring_doorbell(run->engine);
    }
    return runs;
}

static PyObject *module_submit(PyObject *Py_UNUSED(module), PyObject *items) {
    PyObject *runs = submit_all(items);
    if (!runs)
        return NULL;
    Py_DECREF(runs);
    Py_RETURN_NONE;
}

static PyObject *module_complete(PyObject *Py_UNUSED(module), PyObject *items) {
    return wait_for_items(submit_all(items), UNTIL_ALL, INFINITY);
}

static PyObject *module_wait(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *runs;
    int need_all;
    double timeout_s;
    if (!PyArg_ParseTuple(args, "Opd", &runs, &need_all, &timeout_s))
        return NULL;
    return wait_for_items(tuple_of(runs, &RunType), need_all ? UNTIL_ALL : UNTIL_ANY, timeout_s);
}

static PyObject *module_serve(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *engines;
    double timeout_s;
    if (!PyArg_ParseTuple(args, "Od", &engines, &timeout_s))
        return NULL;
    return wait_for_items(tuple_of(engines, &EngineType), UNTIL_IDLE, timeout_s);
}

static PyObject *module_set_grouping(PyObject *Py_UNUSED(module), PyObject *grouping) {
    this_thread.grouping = grouping == Py_True;
    Py_RETURN_NONE;
}

static PyObject *module_is_waiting(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored)) {
    return PyBool_FromLong(this_thread.waiting);
}

static void note_fork(void) {
    fork_generation++;
}

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "ccl.engine._engine",
    .m_size = -1,
    .m_methods = (PyMethodDef[]){{"submit", module_submit, METH_O, NULL},
                                 {"complete", module_complete, METH_O, NULL},
                                 {"wait", module_wait, METH_VARARGS, NULL},
                                 {"serve", module_serve, METH_VARARGS, NULL},
                                 {"describe_tensors", describe_tensors, METH_VARARGS, NULL},
                                 {"set_grouping", module_set_grouping, METH_O, NULL},
                                 {"is_waiting", module_is_waiting, METH_NOARGS, NULL},
                                 {0}},
};

#define CONSTANT(name) {#name, name}

static const struct {
    const char *name;
    long value;
} constants[] = {
    CONSTANT(REGION_SOURCE),   CONSTANT(REGION_TARGET), CONSTANT(REGION_SCRATCH),
    CONSTANT(REGION_LINK),     CONSTANT(STEP_SEND),     CONSTANT(STEP_RECEIVE),
    CONSTANT(STEP_REDUCE),     CONSTANT(STEP_COPY),     CONSTANT(STEP_PACK),
    CONSTANT(STEP_UNPACK),     CONSTANT(STEP_APPLY),    CONSTANT(STEP_FILL),
    CONSTANT(PLAN_COLLECTIVE), CONSTANT(PLAN_DEFERRED), CONSTANT(PLAN_REFUSED),
    CONSTANT(PLAN_SEND),       CONSTANT(PLAN_RECEIVE),  CONSTANT(PLAN_RECEIVE_BYTES),
    CONSTANT(RUN_PENDING),     CONSTANT(RUN_DONE),      CONSTANT(RUN_CANCELLED),
    CONSTANT(RUN_FAILED),      CONSTANT(WAY_STAGED),    CONSTANT(WAY_STREAMED),
    CONSTANT(WAY_PULLED),      CONSTANT(WAY_MAPPED),    CONSTANT(BYPASS_CACHE),
    CONSTANT(ANY_PEER),        CONSTANT(MESSAGE_LANE),
};

static int fill_module(PyObject *module) {
    PyObject *segment = PyImport_ImportModule("ccl.segment");
    segment_spans = segment ? PyObject_GetAttrString(segment, "SPANS") : NULL;
    Py_XDECREF(segment);
    if (!segment_spans || PyArray_ImportNumPyAPI() < 0 || !(library_folders = PyList_New(0)) ||
        PyModule_AddObjectRef(module, "LIBRARY_FOLDERS", library_folders) < 0 ||
        PyModule_AddType(module, &EngineType) < 0 || PyModule_AddType(module, &PlanType) < 0 ||
        PyModule_AddType(module, &RunType) < 0 || PyModule_AddType(module, &ShortcutType) < 0 ||
        PyModule_AddType(module, &TrialType) < 0)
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
