/* Leaves runs to the process's two workers, which last from their first use until no engine is
 * open. */
#include "build.h"

#include "../core/progress.h"
#include "../core/sleep.h"

static Progress *progress;
static int n_open_engines;

static bool is_listed(EngineObject *owner) {
    /* Relaxed: it changes only under the GIL. */
    return atomic_load_explicit(&owner->engine.progress, memory_order_relaxed);
}

static void take_off_list(EngineObject *owner) {
    if (!is_listed(owner))
        return;
    delist(progress, &owner->engine);
    while (progress && is_visited(progress, &owner->engine))
        pause_without_gil();
    Py_DECREF(owner);
}

/* An engine stays listed until a whole tick has passed with no call. */
static void look_after(EngineObject *owner, bool ticks, PyObject *error) {
    Engine *engine = &owner->engine;
    if (error && calls_python(engine))
        fail_on_exception(owner, error);
    if (needs_driver(engine) && !attend(owner, ticks, PROGRESS_NOW)) {
        PyObject *own_error = take_exception();
        fail_on_exception(owner, own_error);
        Py_DECREF(own_error);
    }
    bool is_idle = !needs_driver(engine); /* First, so that all its runs are reaped. */
    uint64_t order = owner->n_collectives + owner->n_messages;
    reap(owner);
    if (ticks && is_idle && owner->order_at_tick == owner->n_collectives + owner->n_messages)
        take_off_list(owner);
    else if (ticks)
        owner->order_at_tick = order;
}

static void look_after_all(Progress *own, bool ticks) {
    PyObject *error = PyErr_Occurred() ? take_exception() : NULL; /* From a plugin's link. */
    PyObject *owners = PyList_New(0);
    for (Engine *engine = own->engines; owners && engine; engine = engine->next_in_progress)
        if (PyList_Append(owners, (PyObject *)owner_of(engine)) < 0)
            Py_CLEAR(owners);
    PyErr_Clear(); /* With no memory even for that, the next tick tries again. */
    for (Py_ssize_t i = 0; owners && i < PyList_GET_SIZE(owners); i++)
        look_after((EngineObject *)PyList_GET_ITEM(owners, i), ticks, error);
    Py_XDECREF(owners);
    Py_XDECREF(error);
}

static void *serve(void *argument) {
    Worker *worker = argument;
    PyGILState_STATE gil = PyGILState_Ensure();
    this_thread.is_waiting = true;
    for (int64_t tick_ns = now_ns() + TICK_NS;;) {
        bool goes_on;
        Py_BEGIN_ALLOW_THREADS
        goes_on = work_until(worker, tick_ns);
        Py_END_ALLOW_THREADS
        if (!goes_on)
            break;
        bool ticks = now_ns() >= tick_ns;
        look_after_all(worker->progress, ticks);
        if (ticks)
            tick_ns = now_ns() + TICK_NS;
    }
    PyGILState_Release(gil);
    return NULL;
}

bool use_progress(EngineObject *owner) {
    return progress || is_stopped(&owner->engine) || (progress = start_progress(serve)) ||
           succeeded(CALL_HOOK("refuse_thread", "i", errno));
}

void count_as_open(EngineObject *owner) {
    n_open_engines += !owner->is_counted;
    owner->is_counted = true;
}

/* After `use_progress`, if it needs a driver. */
void leave_to_background(EngineObject *owner, bool is_urgent) {
    if (needs_driver(&owner->engine) && !is_listed(owner))
        enlist(progress, &((EngineObject *)Py_NewRef(owner))->engine);
    request_progress(&owner->engine, is_urgent ? PROGRESS_NOW : PROGRESS_SOON);
}

/* For the runs of one call, after `use_progress`. */
void start_in_background(Run *const *runs, size_t n_runs) {
    if (!n_runs)
        return;
    Engine *engine = runs[0]->engine;
    EngineObject *owner = owner_of(engine);
    bool is_driver = !calls_python(engine) && try_role(engine, CALLER_DRIVES);
    bool is_urgent = calls_python(engine);
    for (size_t i = 0; i < n_runs; i++) {
        is_urgent |= !object_of(runs[i])->order &&
                     (is_message(runs[i]) ? runs[i]->nbytes : wire_bytes(runs[i])) >= LONG_BYTES;
        submit(runs[i], is_driver);
    }
    if (is_driver) {
        for (size_t i = 0; i < n_runs; i++)
            start_without_waiting(runs[i]);
        is_urgent |= engine->event.kind > EVENT_NEEDS_RESULT;
        release_role(engine);
    }
    leave_to_background(owner, is_urgent);
    reap(owner);
}

/* Once it has stopped. */
void stop_using_progress(EngineObject *owner) {
    take_off_list(owner);
    n_open_engines -= owner->is_counted;
    owner->is_counted = false;
    if (n_open_engines || !progress)
        return;
    Progress *ending = progress;
    progress = NULL;
    Py_BEGIN_ALLOW_THREADS
    end_progress(ending);
    Py_END_ALLOW_THREADS
}

void forget_progress(void) {
    if (progress)
        forsake_progress(progress);
    progress = NULL;
    n_open_engines = 0;
    forget_sleepers();
}
