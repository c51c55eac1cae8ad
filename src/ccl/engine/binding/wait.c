/* A caller's waiting loop, with the GIL: drive briefly, then let core/wait.c do so without it, and
 * come back for events, ticks and signals. */
#include "binding.h"

#include "../core/progress.h"
#include "../core/sleep.h"
#include "../core/wait.h"

enum { N_BRIEF_SPINS = 256, N_INLINE_ROLES = 4 };

void submit(Run *run, bool is_driver) {
    if (object_of(run)->order || !enrol(object_of(run)))
        return;
    if (is_driver) {
        empty_inbox(run->engine);
        take_in(run);
    } else {
        hand_over(run);
        ring_doorbell(run->engine);
    }
}

/* A small call is often over sooner than the GIL could be released and taken again. */
static bool drive_briefly(Waiter *waiter, Engine *engine) {
    bool is_sound = true;
    engine->n_spins_left = !engine->is_crowded && waiter->n_roles == 1 ? N_BRIEF_SPINS : 0;
    empty_inbox(engine);
    while (is_sound && !has_long_work(engine)) {
        advance(engine, false);
        if (engine->event.kind == EVENT_NEEDS_RESULT)
            is_sound = serve_event(owner_of(engine));
        else if (engine->event.kind || wait_is_over(waiter) || !spin(engine))
            break;
    }
    engine->n_spins_left = 0;
    return is_sound;
}

/* ---- Waits that have gone slow, for the search for deadlocks ---- */

typedef struct SlowWait {
    struct SlowWait *next;
    unsigned long thread;
    Run *const *runs, *const *end;
    bool needs_all;
} SlowWait;

static SlowWait *slow_waits;

static void remove_slow_wait(SlowWait *wait) {
    for (SlowWait **slot = &slow_waits; *slot; slot = &(*slot)->next)
        if (*slot == wait) {
            *slot = wait->next;
            return;
        }
}

void forget_waits(void) {
    slow_waits = NULL;
}

PyObject *blocked_threads(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored)) {
    PyObject *blocked = PyDict_New();
    for (SlowWait *wait = slow_waits; blocked && wait; wait = wait->next) {
        if (!wait->needs_all)
            continue;
        while (wait->runs < wait->end && run_state(*wait->runs) != RUN_PENDING)
            wait->runs++;
        PyObject *thread = PyLong_FromUnsignedLong(wait->thread);
        if (!thread || (wait->runs < wait->end &&
                        PyDict_SetItem(blocked, thread, (PyObject *)object_of(*wait->runs)) < 0))
            Py_CLEAR(blocked);
        Py_XDECREF(thread);
    }
    return blocked;
}

PyObject *threads_awaiting_any(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored)) {
    PyObject *waits = PyDict_New();
    for (SlowWait *wait = slow_waits; waits && wait; wait = wait->next) {
        if (wait->needs_all)
            continue;
        PyObject *thread = PyLong_FromUnsignedLong(wait->thread);
        PyObject *runs = thread ? PyTuple_New(wait->end - wait->runs) : NULL;
        for (Py_ssize_t i = 0; runs && i < PyTuple_GET_SIZE(runs); i++)
            PyTuple_SET_ITEM(runs, i, Py_NewRef(object_of(wait->runs[i])));
        if (!runs || PyDict_SetItem(waits, thread, runs) < 0)
            Py_CLEAR(waits);
        Py_XDECREF(thread);
        Py_XDECREF(runs);
    }
    return waits;
}

/* ---- The loop ---- */

static WaitOutcome drive_without_gil(Waiter *waiter) {
    WaitOutcome outcome;
    for (size_t i = 0; i < waiter->n_roles; i++)
        owner_of(waiter->roles[i].engine)->n_waiters++;
    Py_BEGIN_ALLOW_THREADS
    outcome = drive(waiter);
    Py_END_ALLOW_THREADS
    for (size_t i = 0; i < waiter->n_roles; i++)
        owner_of(waiter->roles[i].engine)->n_waiters--;
    return outcome;
}

static bool attend_all(Waiter *waiter, WaitOutcome outcome) {
    if (PyErr_Occurred()) /* A signal's handler has raised inside a plugin. */
        return false;
    if (outcome != WAIT_OVER && PyErr_CheckSignals() < 0)
        return false;
    for (size_t i = 0; i < waiter->n_roles; i++) {
        EngineObject *owner = owner_of(waiter->roles[i].engine);
        if (outcome == WAIT_TICK)
            reap(owner);
        if ((outcome != WAIT_OVER || owner->owes_tick) &&
            !attend(owner, outcome == WAIT_TICK, PROGRESS_SOON))
            return false;
    }
    return true;
}

OFF_PATH static int wait_slowly(Waiter *waiter) {
    SlowWait wait = {slow_waits, PyThread_get_thread_ident(), waiter->runs,
                     waiter->runs + waiter->n_runs, waiter->needs_all};
    if (waiter->timeout_s == INFINITY) /* Any other may yet end by itself. */
        slow_waits = &wait;
    bool was_waiting = this_thread.is_waiting;
    this_thread.is_waiting = true;
    int status = 1;
    for (WaitOutcome outcome = WAIT_NEEDS_GIL; outcome != WAIT_OVER;) {
        if (!attend_all(waiter, outcome = drive_without_gil(waiter))) {
            status = -1;
            break;
        }
        if (outcome == WAIT_TICK && waiter->tick_ns >= waiter->deadline_ns) {
            status = wait_is_over(waiter);
            break;
        }
        if (outcome == WAIT_TICK)
            waiter->tick_ns = 0;
    }
    this_thread.is_waiting = was_waiting;
    remove_slow_wait(&wait);
    return status;
}

/* An exception cut the wait short. Return only when no buffer is in use any more. */
RARELY static void abandon(Waiter *waiter) {
    PyObject *error = take_exception();
    bool was_waiting = this_thread.is_waiting;
    this_thread.is_waiting = true;
    for (size_t i = 0; i < waiter->n_roles; i++)
        fail_on_exception(owner_of(waiter->roles[i].engine), error);
    for (size_t i = 0; i < waiter->n_roles; i++) {
        while (!is_stopped(waiter->roles[i].engine))
            pause_without_gil();
        reap(owner_of(waiter->roles[i].engine));
    }
    this_thread.is_waiting = was_waiting;
    restore_exception(error);
}

/* One for each engine that has a pending run. False if out of memory. */
static bool find_roles(Waiter *waiter, Role inline_roles[N_INLINE_ROLES]) {
    waiter->roles = inline_roles;
    for (size_t i = waiter->n_known_over; i < waiter->n_runs; i++) {
        Engine *engine = waiter->runs[i]->engine;
        size_t known = waiter->n_roles;
        while (known && waiter->roles[known - 1].engine != engine)
            known--;
        if (known || run_state(waiter->runs[i]) == RUN_DONE)
            continue;
        if (waiter->n_roles == N_INLINE_ROLES) {
            if (!(waiter->roles = allocate_zeros(waiter->n_runs, sizeof(Role))))
                return false;
            memcpy(waiter->roles, inline_roles, N_INLINE_ROLES * sizeof(Role));
        }
        waiter->roles[waiter->n_roles++] = (Role){.engine = engine};
    }
    return true;
}

static int wait_with_roles(Waiter *waiter, bool submits) {
    Engine *first = waiter->roles->engine;
    bool is_driver = !calls_python(first) && take_over_role(first), is_sound = true;
    for (size_t i = 0; submits && i < waiter->n_runs; i++)
        submit(waiter->runs[i], is_driver && waiter->runs[i]->engine == first);
    if (is_driver) {
        is_sound = is_stopped(first) || drive_briefly(waiter, first);
        release_role(first);
    }
    request_progress(first, PROGRESS_SOON);
    int status = !is_sound ? -1 : wait_is_over(waiter) ? 1 : wait_slowly(waiter);
    if (status < 0)
        abandon(waiter);
    for (size_t i = 0; status >= 0 && i < waiter->n_roles; i++)
        reap(owner_of(waiter->roles[i].engine));
    return status;
}

HOT_PATH int wait_for_runs(Run *const *runs, size_t n_runs, bool submits, bool needs_all,
                           double timeout_s) {
    Waiter waiter = {
        .runs = runs, .n_runs = n_runs, .needs_all = needs_all, .timeout_s = timeout_s};
    Role inline_roles[N_INLINE_ROLES];
    if (!submits && wait_is_over(&waiter))
        return 1;
    if (!find_roles(&waiter, inline_roles))
        return -1;
    int status = waiter.n_roles ? wait_with_roles(&waiter, submits) : 1;
    if (waiter.roles != inline_roles)
        PyMem_Free(waiter.roles);
    return status;
}
