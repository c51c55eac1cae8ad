/* The waiting loop, with the GIL: take roles, let idle.c drive, have Python serve what it needs. */
#include "wait.h"

#include "binding.h"

enum { BRIEF_BYTES = 128 << 10 };

/* Every atomic in this file is relaxed: the GIL orders it, or it is a flag that stands alone. */
#define LOAD(field) atomic_load_explicit(&(field), memory_order_relaxed)
#define STORE(field, value) atomic_store_explicit(&(field), value, memory_order_relaxed)

static void wake_followers_of(Engine *engine) {
    if (LOAD(engine->n_followers))
        wake_followers();
}

void abort_engine(Engine *engine) {
    STORE(engine->aborted, true);
    ring_doorbell(engine);
    if (!LOAD(engine->driven)) {
        stop(engine);
        wake_followers_of(engine);
    }
}

static void take_roles(Waiter *waiter) {
    for (Role *role = waiter->roles; role < waiter->roles + waiter->n_roles; role++) {
        Engine *engine = role->engine;
        if (!role->driving && !LOAD(engine->driven) && is_busy(engine)) {
            STORE(engine->driven, true);
            role->driving = true;
            waiter->n_driving++;
        }
    }
}

static void count_as_follower(Waiter *waiter, int change) {
    for (Role *role = waiter->roles; role < waiter->roles + waiter->n_roles; role++)
        if (!role->driving)
            STORE(role->engine->n_followers, LOAD(role->engine->n_followers) + change);
}

static void release_engine(Engine *engine) {
    if (LOAD(engine->aborted))
        stop(engine);
    STORE(engine->driven, false);
    wake_followers_of(engine);
}

static void give_up_role(Waiter *waiter, Role *role) {
    release_engine(role->engine);
    role->driving = false;
    waiter->n_driving--;
}

static int finish_call(PyObject *result) {
    Py_XDECREF(result);
    return result ? 0 : -1;
}

static int serve_event(Engine *engine) {
    Event event = engine->event;
    PyObject *handler = engine->handler, *run = event.run ? (PyObject *)event.run : Py_None;
    unsigned long long detail = event.detail;
    engine->event.kind = EVENT_NONE;
    switch (event.kind) {
    case EVENT_NEEDS_LINK:
        return finish_call(PyObject_CallMethod(handler, "on_link_needed", "ii", event.port->peer,
                                               event.port->lane));
    case EVENT_NEEDS_MAPPING:
        return finish_call(PyObject_CallMethod(handler, "on_mapping_needed", "iiK",
                                               event.port->peer, event.port->lane, detail));
    case EVENT_NEEDS_PLAN:
        return finish_call(PyObject_CallMethod(handler, "on_plan_needed", "O", run));
    case EVENT_MISMATCH:
        return finish_call(
            PyObject_CallMethod(handler, "on_mismatch", "OiK", run, event.port->peer, detail));
    case EVENT_NO_MEMORY:
        return finish_call(PyObject_CallMethod(handler, "on_no_memory", "K", detail));
    default:
        return 0;
    }
}

static int serve(Waiter *waiter, bool tick) {
    if (PyErr_Occurred() || PyErr_CheckSignals() < 0) /* A user's ufunc may have raised. */
        return -1;
    for (Role *role = waiter->roles; role < waiter->roles + waiter->n_roles; role++) {
        if (!role->driving)
            continue;
        Engine *engine = role->engine;
        wake_followers_of(engine);
        if (serve_event(engine) < 0)
            return -1;
        if (tick && !LOAD(engine->aborted)) {
            reap(engine);
            if (finish_call(PyObject_CallMethod(engine->handler, "on_tick", NULL)) < 0)
                return -1;
        }
        if (LOAD(engine->aborted) || !is_busy(engine))
            give_up_role(waiter, role);
    }
    return 0;
}

static WaitOutcome drive_without_gil(Waiter *waiter) {
    WaitOutcome outcome;
    take_roles(waiter);
    count_as_follower(waiter, 1);
    Py_BEGIN_ALLOW_THREADS
    outcome = drive(waiter);
    Py_END_ALLOW_THREADS
    count_as_follower(waiter, -1);
    return outcome;
}

/* An exception cut the wait short. Peers may be half-way through these calls, so fail the
 * communicators, and return only when no buffer is in use any more. */
static void abandon(Waiter *waiter) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    for (Role *role = waiter->roles; role < waiter->roles + waiter->n_roles; role++) {
        if (finish_call(PyObject_CallMethod(role->engine->handler, "on_interrupt", "O", error)) < 0)
            PyErr_Clear(); /* A second Ctrl-C: the first one is enough. */
        abort_engine(role->engine);
    }
    waiter->goal = UNTIL_IDLE;
    waiter->deadline_ns = INT64_MAX;
    while (!wait_is_over(waiter)) {
        waiter->tick_ns = 0;
        drive_without_gil(waiter);
        for (Role *role = waiter->roles; role < waiter->roles + waiter->n_roles; role++)
            if (role->driving)
                give_up_role(waiter, role);
    }
    PyErr_Restore(type, error, traceback);
}

/* Record who cannot go on without these runs, for the search for deadlocks. */
static void mark_awaited(Waiter *waiter, unsigned long thread) {
    if (waiter->goal == UNTIL_ALL)
        for (size_t i = 0; i < waiter->n_runs; i++)
            waiter->runs[i]->waiting_thread = thread;
}

int wait_until(Waiter *waiter) {
    bool was_waiting = this_thread.waiting;
    this_thread.waiting = true;
    int status = 1;
    while (!wait_is_over(waiter)) {
        WaitOutcome outcome = drive_without_gil(waiter);
        if (outcome == WAIT_OVER && !PyErr_Occurred())
            break;
        mark_awaited(waiter, PyThread_get_thread_ident());
        if (serve(waiter, outcome == WAIT_TICK) < 0) {
            abandon(waiter);
            status = -1;
            break;
        }
        if (outcome == WAIT_TICK) {
            if (waiter->tick_ns >= waiter->deadline_ns) {
                status = wait_is_over(waiter);
                break;
            }
            waiter->tick_ns = 0;
        }
    }
    for (Role *role = waiter->roles; role < waiter->roles + waiter->n_roles; role++)
        if (role->driving)
            give_up_role(waiter, role);
    mark_awaited(waiter, 0);
    this_thread.waiting = was_waiting;
    for (Role *role = waiter->roles; role < waiter->roles + waiter->n_roles; role++)
        reap(role->engine);
    return status;
}

static bool try_straight(Engine *engine, Run *run) {
    bool is_done = run_straight(engine, run, !engine->crowded);
    if (is_done || !engine->crowded)
        return is_done;
    PyThreadState *thread = PyEval_SaveThread(); /* Its waits give the core away. */
    is_done = run_straight(engine, run, true);
    PyEval_RestoreThread(thread);
    return is_done;
}

/* A small call is often over sooner than the GIL could be released and taken again. */
static void drive_briefly(Engine *engine, Run *run) {
    if (run->plan->is_straight && try_straight(engine, run)) {
        retire(engine, run, RUN_DONE);
        return;
    }
    take_in(engine, run);
    unsigned n_waits = 0;
    do
        advance(engine, false);
    while (run_state(run) == RUN_PENDING && !engine->event.kind && !engine->crowded &&
           linger(engine, n_waits++));
}

int complete(Run *run) {
    note_caller(run); /* First, as it may run the collector, and so any code at all. */
    Engine *engine = run->engine;
    const size_t *nbytes = run->plan->nbytes;
    /* No other run is ahead of it, and no link runs Python code. */
    bool is_brief = nbytes[REGION_SOURCE] < BRIEF_BYTES && nbytes[REGION_TARGET] < BRIEF_BYTES &&
                    !engine->oldest_unreaped && !LOAD(engine->driven) && !engine->calls_python;
    bool is_enrolled = enrol(run);
    if (is_enrolled && is_brief) {
        STORE(engine->driven, true);
        drive_briefly(engine, run);
        release_engine(engine);
    } else {
        if (is_enrolled)
            hand_over(run);
        ring_doorbell(engine);
    }
    if (run_state(run) == RUN_DONE && !PyErr_Occurred()) {
        reap(engine);
        return 1;
    }
    Waiter waiter = {.runs = &run,
                     .n_runs = 1,
                     .roles = &(Role){.engine = engine},
                     .n_roles = 1,
                     .timeout_s = INFINITY};
    return wait_until(&waiter) < 0 || PyErr_Occurred() ? -1 : 1;
}
