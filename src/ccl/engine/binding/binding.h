/* The engine's Python types, and what they share. Everything in this folder needs the GIL, and
 * _engine.pyi documents what Python sees.
 *
 * A function that gives false, NULL or -1 has set an exception. C accepts what is plainly right.
 * The rest goes to a *hook* in Python, which puts it in a plain form or raises in its own words. */
#ifndef CCL_BINDING_H
#define CCL_BINDING_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#define PY_ARRAY_UNIQUE_SYMBOL ccl_engine_numpy_api
#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#ifndef IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>
#include <numpy/arrayscalars.h>
#include <structmember.h>

#include "../core/engine.h"

typedef struct RunObject RunObject;
typedef struct EngineObject EngineObject;

/* ---- The module ---- */

typedef struct {
    unsigned long id; /* 0 until it has made a call. */
    bool is_waiting;  /* Python code that runs now is a signal handler, or serves an event. */
    PyObject *group;  /* The innermost that is open. */
} ThreadState;

extern _Thread_local ThreadState this_thread;
extern unsigned fork_generation;
extern PyObject *hooks, *any_peer, *nobody, *envelope_class, *premul_sum_class, *work_class;
extern PyObject *error_class;
extern PyObject *calling_threads; /* The ids of all that have made a call. */
extern PyObject *segment_spans;   /* ccl.segment.SPANS */
/* Errors never cite code in the first, and code in the second only if they find no other. */
extern PyObject *library_folders, *installed_folders;

extern PyTypeObject ChoiceType, DtypeType, EngineType, GroupType, KernelType, MethodType,
    OperationType, ProgramType, RunType, AutotunerType, WorkType;

#define CALL_HOOK(...) PyObject_CallMethod(hooks, __VA_ARGS__)
#define CALL_HANDLER(owner, ...) PyObject_CallMethod((owner)->handler, __VA_ARGS__)
/* Raise the ArgumentError that has this name in refusals.py. False. */
#define REFUSE(name, format, ...) succeeded(CALL_HOOK("refuse", "s" format, name, ##__VA_ARGS__))
#define AS_METHOD(function) ((PyCFunction)(void (*)(void))(function))

/* Drops the result of a call. */
static inline bool succeeded(PyObject *result) {
    Py_XDECREF(result);
    return result;
}

static inline void *allocate_zeros(size_t count, size_t each_bytes) {
    void *memory = PyMem_Calloc(count, each_bytes);
    return memory ? memory : PyErr_NoMemory();
}

/* Where an instance of a slot's class keeps it; else NULL. By name takes 100 times longer. */
static inline PyObject **slot_in(PyObject *object, PyObject *descriptor) {
    if (!object || !PyObject_TypeCheck(object, PyDescr_TYPE(descriptor)))
        return NULL;
    return (PyObject **)((char *)object + ((PyMemberDescrObject *)descriptor)->d_member->offset);
}

PyObject *take_exception(void); /* The one that is set, with its traceback. */
void restore_exception(PyObject *);
/* Pass the exception that is set, and then the values of a tuple, to a hook that may reword it. */
void amend_exception(const char *hook, const char *tuple_format, ...);
/* For an exception that is about to reach the caller: see ccl/tracebacks.py. NULL. */
void *tidy_exception(const EngineObject *owner_or_null);
PyObject *rank_or_none(const EngineObject *owner_or_null);
void pause_without_gil(void); /* For a moment, in a wait for another thread of ours. */

/* ---- What Python decides (decisions.c, decision_types.c) ---- */

typedef enum { ALL_RANKS, RANKS_UP_TO_THIS, RANKS_BEFORE_THIS, N_TERM_COUNTS } TermCount;

typedef struct {
    PyObject *by_key;
    PyObject *latest_key, *latest; /* A loop asks the same again, and need not hash it. */
} Answers;

typedef struct {
    PyObject_HEAD
    PyArray_Descr *native; /* In which the elements travel. */
    size_t swap_bytes;
    uint64_t digest;
    PyObject *description;          /* Of an array with one axis. */
    Answers kernels[N_TERM_COUNTS]; /* Each by op. */
} DtypeObject;

typedef struct {
    PyObject_HEAD
    Kernel kernel;
    PyObject *name, *loops;
    uint64_t digest;
} KernelObject;

typedef struct {
    PyObject_HEAD
    Program program;
    PyObject *links; /* A peer and a channel for each. */
} ProgramObject;

typedef struct {
    PyObject_HEAD
    Autotuner autotuner;
} AutotunerObject;

typedef struct {
    PyObject_HEAD
    Choice choice;
    PyObject *method; /* For people. */
    PyObject *program, *autotuners;
    size_t min_bytes, max_bytes;
} ChoiceObject;

/* These three give new references. */
DtypeObject *dtype_of(EngineObject *, PyArray_Descr *, const char *what);
KernelObject *kernel_of(EngineObject *, DtypeObject *, PyObject *op, TermCount);
ChoiceObject *choice_of(EngineObject *, ChoiceKey, size_t nbytes);
void trim_choices(EngineObject *);
void forget_answers(Answers *);
void forget_decisions(EngineObject *);

/* ---- Arguments ---- */

/* All that any call takes. Each uses some, and the rest are None. */
typedef struct {
    PyObject *x, *out, *op, *peer, *src, *tag, *recv_tag, *counts, *recv_counts;
    PyObject *flag, *option, *timeout, *async_op;
} Arguments;

enum { N_ARGUMENTS = sizeof(Arguments) / sizeof(PyObject *) };

typedef enum { KIND_NUMPY, KIND_NUMBER, KIND_DEVICE, KIND_OTHER } OperandKind;

typedef struct {
    PyObject *original;   /* NULL for a result that is still to be given its kind. */
    PyArrayObject *array; /* On the same memory; for a number, a private copy. */
    Layout *layout;
    PyObject *allocation; /* Of a device tensor, which could be given another meanwhile. */
    OperandKind kind;
} Operand;

/* How an operation takes arrays. Any but the first makes it *raw*: one of a layer that has MPI's
 * rules, where a receive may be too short, and numbers below 0 stand for ccl.ANY and ccl.NOBODY. */
typedef enum { BY_INDEX, AS_ELEMENTS, AS_BYTES } Intake;

/* intake.c */
PyObject *in_memory_order(PyObject *value, Intake);
bool view_operand(Operand *, PyObject *value, const char *what);
DtypeObject *take_operand(EngineObject *, Operand *, PyObject *value, const char *what);
void drop_operand(Operand *);
Buffer buffer_of(const Operand *, Cut);
void find_segment(Buffer *, const Operand *);

static inline size_t count_elems(int ndim, const npy_intp *shape) {
    size_t n_elems = 1;
    for (int axis = 0; axis < ndim; axis++)
        n_elems *= shape[axis];
    return n_elems;
}

static inline size_t size_of(PyArrayObject *array) {
    return count_elems(PyArray_NDIM(array), PyArray_DIMS(array));
}

static inline size_t nbytes_of(PyArrayObject *array) {
    return size_of(array) * PyArray_ITEMSIZE(array);
}

/* torch.c */
PyObject *describe_torch(PyObject *module, PyObject *args);
int is_torch_tensor(PyObject *);
PyObject *view_torch_tensor(PyObject *, const char *what);

/* device.c */
PyObject *describe_device_tensors(PyObject *module, PyObject *args);
bool view_device_tensor(Operand *, PyObject *value); /* False if it is none. */
bool needs_scheduling(const EngineObject *, PyObject *value);
PyObject *label_of(PyObject *tensor);
bool count_write(PyObject *tensor);

/* overlap.c */
typedef enum { APART, ALIGNED, SHUFFLED } Sharing; /* As in checks.py. */
enum { WHOLE_OUT = -1 };
bool check_writable(const Operand *, const char *what);
bool may_overlap(const Operand *, const Operand *);
bool may_overlap_bytes(const Operand *, const char *start, size_t nbytes);
int sharing_of(const Operand *x, const Operand *out, Py_ssize_t first_elem);

/* numbers.c */
bool read_int(PyObject *, const char *what, int64_t highest, int64_t *value);
bool read_peer(PyObject *, const char *what, int size, int *peer);
bool read_timeout(PyObject *, double *timeout_s); /* Of a call; None leaves it as it is. */
bool read_limit(PyObject *, double *limit_s);     /* Of a wait. */
bool read_counts(PyObject *, const char *what, int size, size_t *counts, size_t *total);
PyObject *list_of(const size_t *counts, size_t n_counts);

static inline int read_flag(PyObject *flag) {
    return flag == Py_False ? false : PyObject_IsTrue(flag);
}

enum { NO_PEER = -2 };

/* ---- Runs ---- */

typedef bool Builder(RunObject *, const Arguments *);

typedef struct {
    PyObject_HEAD
    PyObject *name, *builder_name;
    uint64_t digest;
    Builder *build;
    Intake intake;
    bool is_collective, takes_objects;
} OperationObject;

/* The argument that picks a variant of a call. call.py has the words. */
typedef enum {
    FORM_PLAIN,
    FORM_EXCLUSIVE,
    FORM_AUTO_COUNTS,
    FORM_BOTH_COUNTS,
    FORM_NO_RECV_COUNTS,
    FORM_NO_OUT,
    FORM_PARTIAL,
    FORM_SYNCHRONOUS,
    FORM_IN_WINDOW,
} Form;

typedef enum {
    RESULT_NONE,
    RESULT_X,
    RESULT_OUT,
    RESULT_START_OF_OUT,
    RESULT_SENDER,
    RESULT_ENVELOPE,
    RESULT_RESERVED_TAG,
    RESULT_COUNTS,
    RESULT_NEW_ARRAY,
    RESULT_OBJECT,
    RESULT_OBJECTS,
    RESULT_OLD_VALUE,
} ResultKind;

enum { NO_ROOT = -1, RAGGED_AXIS = -1, N_INLINE_NUMBERS = 4, MOST_KEPT_COUNTS = 17 };

struct RunObject {
    PyObject_HEAD
    Run run;

    /* What was asked for. The history keeps this, to be put in words if somebody asks. */
    OperationObject *operation;
    DtypeObject *dtype;
    KernelObject *kernel;
    ChoiceObject *choice;
    PyObject *subject; /* The id and name of a device tensor, or why the call was refused. */
    PyObject *code;    /* Of the user's line. */
    int instruction;
    int peer; /* The root, or the other end of a message. */
    uint8_t form, n_axes, n_counts;
    bool has_two_phases;
    npy_intp *numbers, inline_numbers[N_INLINE_NUMBERS]; /* The shape, then the first counts. */
    uint64_t hash;                                       /* Of all that ranks must agree on. */
    uint64_t number; /* From 1, among the collectives or among the sends and receives. */
    uint64_t order;  /* Among both. 0 until it is submitted. */

    /* What it holds until it is over, and its result has been taken. */
    uint8_t result, detail; /* With the second, the caller gets a pair. */
    bool is_emptied;
    bool is_claimed;   /* Somebody may still ask for the result. */
    bool counts_write; /* On a device tensor, which no stream does for it. */
    Operand x, out, *written;
    PyObject *extra;    /* A factor, a pickle, a list of counts, or the name of a kind. */
    size_t *lengths;    /* Room for two ragged cuts, or for the layout of a pickle. */
    RunObject *partner; /* Submitted just before it: the send of a sendrecv, for one. */

    /* While it is in the engine. */
    bool is_enrolled, is_watched;
    double timeout_s;
    int64_t seen_ns;     /* When a tick first found it pending. */
    int64_t moved_up_ns; /* About when the run just ahead of it in its queue ended. */
    RunObject *previous, *next;
};

/* The pending runs that wait for the same thing, in order. */
typedef struct {
    RunObject *first, *last;
    double shortest_timeout_s; /* No run that a tick has seen here has a shorter one. */
} Pending;

typedef struct {
    Port port;
    Pending sends, receives;
    uint64_t n_sends; /* Ever submitted. In a window, only signals count. */
} PortObject;

enum { HISTORY_LENGTH = 256 };

struct EngineObject {
    PyObject_HEAD
    Engine engine;
    PyObject *handler, *planner;
    unsigned fork_generation;
    bool is_open; /* From the end of init until it fails or closes. */
    int rank, size;
    PyObject *device;
    double timeout_s;

    Answers dtypes;
    PyObject *ports;
    PortObject **message_ports; /* By peer. */
    PyObject *window_memory;
    DtypeObject *window_dtype;

    uint64_t n_collectives, n_messages, signature;
    unsigned long last_thread;
    Pending collectives, receives_from_any;
    Run *unreaped; /* Taken from the engine's stack of retired runs. */
    RunObject *history[2][HISTORY_LENGTH];
    PyObject *over; /* Watched runs that have been reaped. */
    PyObject *loop_error;

    int n_waiters; /* Threads that are in `drive`. */
    bool is_counted, is_ticking, owes_tick;
    int64_t next_tick_ns;
    uint64_t order_at_tick;
};

static inline RunObject *object_of(Run *run) {
    return CONTAINER_OF(run, RunObject, run);
}

static inline EngineObject *owner_of(Engine *engine) {
    return CONTAINER_OF(engine, EngineObject, engine);
}

/* engine_type.c */
PortObject *find_port(EngineObject *, int peer, int channel);

/* accesses.c */
PyObject *expose_window(EngineObject *, PyObject *args);
PyObject *present_old_value(RunObject *);

/* run_type.c */
RunObject *new_run(EngineObject *, OperationObject *);
RunObject *add_partner(RunObject *);
void let_go(RunObject *);
void unclaim(RunObject *);
size_t runs_of(RunObject *, Run *runs[2]); /* Those that the engine is to get, in order. */

/* caller.c */
void note_caller(RunObject *);
PyObject *users_frame(PyObject *module, PyObject *frame);

/* call.c */
bool note_thread(void); /* As one that makes calls. */
RunObject *prepare(EngineObject *, OperationObject *, const Arguments *);
PyObject *make_call(PyObject *communicator, EngineObject *, OperationObject *, const Arguments *);
PyObject *issue_work(PyObject *module, PyObject *args);

/* results.c */
bool allocate_result(RunObject *, PyArray_Descr *, int ndim, npy_intp n_rows,
                     const npy_intp *row_shape);
PyObject *present(RunObject *);
PyObject *finish(RunObject *); /* Present it, and count its write. */

/* order.c */
bool enrol(RunObject *);
void reap(EngineObject *);
PyObject *list_pending_runs(EngineObject *, PyObject *ignored);
PyObject *list_recent_runs(EngineObject *, PyObject *ignored);
PyObject *list_queues(EngineObject *);
PyObject *start_timeout(RunObject *, PyObject *seconds);
PyObject *find_overdue(EngineObject *, PyObject *args);

/* wait.c. 1 once they are over, 0 at the timeout. With `submits`, they go to the engine first. */
int wait_for_runs(Run *const *runs, size_t n_runs, bool submits, bool needs_all, double timeout_s);
void submit(Run *, bool is_driver);
PyObject *blocked_threads(PyObject *module, PyObject *ignored);
PyObject *threads_awaiting_any(PyObject *module, PyObject *ignored);
void forget_waits(void);

/* events.c */
void leave_engine(Engine *, int urgency);
void make_one_pass(Engine *, bool thorough);
bool serve_event(EngineObject *); /* For the driver. */
bool attend(EngineObject *, bool ticks, int urgency);
bool take_loop_error(Engine *);
void fail_on_exception(EngineObject *, PyObject *error);

/* background.c */
bool use_progress(EngineObject *);
void leave_to_background(EngineObject *, bool is_urgent);
void start_in_background(Run *const *runs, size_t n_runs);
void count_as_open(EngineObject *);
void stop_using_progress(EngineObject *);
void forget_progress(void);

/* work_type.c */
typedef struct {
    PyObject_HEAD
    RunObject *call;
    Run *runs[2];
    size_t n_runs;
    PyObject *communicator; /* Dropping that would close it. */
    PyObject *result, *before_result;
    unsigned long finishing_thread;
    bool is_discarded;
    bool may_form_cycle; /* Through an operand. If not, the collector need not read the run. */
} WorkObject;

PyObject *new_work(PyObject *communicator, RunObject *);
PyObject *outcome_of(WorkObject *);
PyObject *wait_any(PyObject *module, PyObject *args);

/* group_type.c */
bool collect(PyObject *work);

#endif
