/* Serves what the driver needs the GIL for, and lets Python look into runs that are slow. */
#include "build.h"

#include "../core/progress.h"
#include "../core/sleep.h"

/* With the GIL held. A worker that drives a plugin's link may be waiting for just that. */
static bool claim_role(Engine *engine) {
    return calls_python(engine) ? try_role(engine, CALLER_DRIVES) : take_over_role(engine);
}

void leave_engine(Engine *engine, int urgency) {
    release_role(engine);
    request_progress(engine, urgency);
}

/* Unless somebody is driving, or it would keep the GIL for long. */
void make_one_pass(Engine *engine, bool thorough) {
    if (calls_python(engine) || !try_role(engine, CALLER_DRIVES))
        return;
    if (!has_long_work(engine))
        advance(engine, thorough);
    leave_engine(engine, engine->event.kind ? PROGRESS_NOW : PROGRESS_SOON);
}

static bool serve_payload(EngineObject *owner, Event event) {
    RunObject *run = object_of(event.run);
    trim_choices(owner); /* The only run that could be in its second phase has yet to begin it. */
    bool is_served =
        event.kind == EVENT_NEEDS_RESULT ? allocate_late_result(run)
        : event.kind == EVENT_MISFIT
            ? refuse_late_result(run, event.detail)
            : succeeded((PyObject *)choice_of(owner, event.run->payload->key, event.detail));
    if (is_served || !PyErr_ExceptionMatches(PyExc_Exception))
        return is_served;
    PyObject *error = take_exception();
    return succeeded(CALL_HANDLER(owner, "on_late_refusal", "ON", run, error));
}

static bool dispatch(EngineObject *owner, Event event) {
    Port *port = event.port;
    unsigned long long detail = event.detail;
    switch (event.kind) {
    case EVENT_NONE:
        return true;
    case EVENT_NEEDS_LINK:
        return succeeded(CALL_HANDLER(owner, "on_link_needed", "ii", port->peer, port->channel));
    case EVENT_NEEDS_MAPPING:
        return succeeded(
            CALL_HANDLER(owner, "on_mapping_needed", "iiK", port->peer, port->channel, detail));
    case EVENT_MISMATCH:
        return succeeded(
            CALL_HANDLER(owner, "on_mismatch", "OiK", object_of(event.run), port->peer, detail));
    case EVENT_NO_MEMORY:
        return succeeded(CALL_HANDLER(owner, "on_no_memory", "K", detail));
    case EVENT_BAD_REQUEST:
        return succeeded(CALL_HANDLER(owner, "on_bad_request", "iK", port->peer, detail));
    case EVENT_LOOP_RAISED:
        restore_exception(Py_NewRef(owner->loop_error));
        return false;
    default:
        return serve_payload(owner, event);
    }
}

/* The run stays pending meanwhile: nothing retires it, or stops the engine, but its driver.
 * A failure stands until the engine stops, so that no other driver goes on from it. */
OFF_PATH bool serve_event(EngineObject *owner) {
    Event event = owner->engine.event;
    bool was_waiting = this_thread.is_waiting;
    this_thread.is_waiting = true;
    bool is_served = dispatch(owner, event);
    this_thread.is_waiting = was_waiting;
    if (is_served && event.kind < FIRST_FAILURE)
        owner->engine.event.kind = EVENT_NONE;
    return is_served;
}

static PyObject *list_blocked_ports(Engine *engine) {
    PyObject *rows = PyList_New(0);
    FOR_EACH_PORT (port, engine) {
        if (!rows || !port->wants)
            continue;
        PyObject *row = Py_BuildValue("iiNNN", port->peer, port->channel,
                                      PyBool_FromLong(port->wants & port->broken & WANT_READ),
                                      PyBool_FromLong(port->wants & port->broken & WANT_WRITE),
                                      PyBool_FromLong(port->wants & WANT_WRITE));
        if (!row || PyList_Append(rows, row) < 0)
            Py_CLEAR(rows);
        Py_XDECREF(row);
    }
    return rows;
}

static bool is_tick_due(EngineObject *owner) {
    return !owner->is_ticking && is_busy(&owner->engine) && now_ns() >= owner->next_tick_ns &&
           !atomic_load_explicit(&owner->engine.is_aborted, memory_order_relaxed); /* By the GIL. */
}

/* For the driver. The collector is kept from running code that would reap under our hands. */
static PyObject *take_snapshot(EngineObject *owner) {
    bool collects = PyGC_Disable();
    PyObject *queues = list_queues(owner);
    PyObject *snapshot =
        queues ? Py_BuildValue("NN", queues, list_blocked_ports(&owner->engine)) : NULL;
    if (collects)
        PyGC_Enable();
    return snapshot;
}

/* Serve the engine's event and perhaps a tick, unless another caller drives it. Python gets the
 * tick after the role has been released, so that runs go on however long it takes. */
bool attend(EngineObject *owner, bool ticks, int urgency) {
    Engine *engine = &owner->engine;
    if (!claim_role(engine)) {
        owner->owes_tick |= ticks;
        request_progress(engine, urgency);
        return true;
    }
    if (!serve_event(owner)) {
        release_role(engine);
        return false;
    }
    ticks = (ticks || owner->owes_tick) && is_tick_due(owner);
    owner->owes_tick = false;
    PyObject *snapshot = ticks ? take_snapshot(owner) : NULL;
    leave_engine(engine, urgency);
    if (!snapshot)
        return !ticks;
    owner->is_ticking = true;
    owner->next_tick_ns = now_ns() + TICK_NS / 2;
    bool has_ticked = succeeded(CALL_HANDLER(owner, "on_tick", "N", snapshot));
    owner->is_ticking = false;
    return has_ticked;
}

/* Called without the GIL. Whoever serves the event raises what a foreign loop has. */
bool take_loop_error(Engine *engine) {
    EngineObject *owner = owner_of(engine);
    PyGILState_STATE gil = PyGILState_Ensure();
    if (PyErr_Occurred())
        Py_XSETREF(owner->loop_error, take_exception());
    bool has_raised = owner->loop_error;
    PyGILState_Release(gil);
    return has_raised;
}

/* Peers may be half-way through the calls that an exception has cut short. */
void fail_on_exception(EngineObject *owner, PyObject *error) {
    if (!succeeded(CALL_HANDLER(owner, "on_interrupt", "O", error)))
        PyErr_Clear(); /* A second Ctrl-C: the first one is enough. */
    abort_engine(&owner->engine);
}
