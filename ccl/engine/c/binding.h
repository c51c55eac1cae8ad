/* The engine's Python types, and what they share. Everything here needs the GIL.
 * _engine.pyi documents what Python sees. */
#ifndef CCL_BINDING_H
#define CCL_BINDING_H

#include "engine.h"

#define PY_ARRAY_UNIQUE_SYMBOL ccl_engine_numpy_api
#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#ifndef IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>
#include <structmember.h>

extern PyTypeObject EngineType, PlanType, RunType, ShortcutType, TrialType;

/* The arguments that all calls share, in order. */
enum {
    ARG_OPERATION,
    ARG_X,
    ARG_OUT,
    ARG_OP,
    ARG_PEER,
    ARG_DETAIL,
    ARG_TIMEOUT,
    ARG_ASYNC,
    ARG_SUBJECT
};

typedef struct {
    bool waiting;  /* Python code that runs now is a signal handler, or serves an event. */
    bool grouping; /* Calls are being collected. */
} ThreadState;

extern _Thread_local ThreadState this_thread;
extern unsigned fork_generation;
extern PyObject *segment_spans;   /* ccl.segment.SPANS */
extern PyObject *library_folders; /* Code in these is not the caller that errors should cite. */

/* Where an object of exactly the slot's class keeps it; else NULL. By name takes 100 times longer.
 */
static inline PyObject **slot_in(PyObject *object, PyObject *descriptor) {
    if (!object || !Py_IS_TYPE(object, PyDescr_TYPE(descriptor)))
        return NULL;
    return (PyObject **)((char *)object + ((PyMemberDescrObject *)descriptor)->d_member->offset);
}

/* engine_type.c */
Port *find_port(Engine *, int peer, int lane);

/* run_type.c */
Run *run_new(Plan *, PyObject *source, PyObject *target, PyObject *result, uint64_t tag,
             double timeout_s);
bool enrol(Run *);
void hand_over(Run *);
void reap(Engine *);

/* caller.c */
void note_caller(Run *);

/* tensors.c */
PyObject *describe_tensors(PyObject *module, PyObject *args);
bool is_tensor(PyObject *);
PyObject *inline_array(const Engine *, PyObject *tensor);
PyObject *label_of(PyObject *tensor);
bool count_write(PyObject *tensor);

/* call_cache.c */
PyObject *engine_call(Engine *, PyObject *const *args, Py_ssize_t n_args);
PyObject *engine_prepare(Engine *, PyObject *const *args, Py_ssize_t n_args);
PyObject *engine_remember(Engine *, PyObject *const *args, Py_ssize_t n_args);
void forget_calls(Engine *);

#endif
