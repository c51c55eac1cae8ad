/* The order of an engine's runs: their numbers, the queues of those that are pending, and the
 * history of those that are over. Only a list of all pending runs costs more when there are many.
 */
#include "build.h"

/* A sample has so many of the oldest and of the newest of each queue. */
enum { N_OLDEST = 320, N_NEWEST = 64 };

static Pending *queue_of(RunObject *self) {
    EngineObject *owner = engine_of(self);
    if (!is_message(&self->run))
        return &owner->collectives;
    if (self->peer == ANY_PEER)
        return &owner->receives_from_any;
    PortObject *port = owner->message_ports[self->peer];
    return self->run.kind == RUN_SEND ? &port->sends : &port->receives;
}

/* Each queue in turn, from and to NULL, with its port if it has one. */
static Pending *next_queue(EngineObject *owner, Pending *queue, PortObject **port) {
    if (!queue || queue == &owner->collectives)
        return queue ? &owner->receives_from_any : &owner->collectives;
    if (*port && queue == &(*port)->sends)
        return &(*port)->receives;
    *port = (PortObject *)(*port ? (*port)->port.next : first_port(&owner->engine, MESSAGE_PORTS));
    return *port ? &(*port)->sends : NULL;
}

/* Give a run its place. Unless it has stopped, the engine keeps the run until `reap`, and the
 * driver must get it next. */
bool enrol(RunObject *self) {
    EngineObject *owner = engine_of(self);
    if (is_message(&self->run)) {
        self->number = ++owner->n_messages;
    } else {
        self->number = ++owner->n_collectives;
        self->run.signature = owner->signature = mix(owner->signature, self->hash);
    }
    self->order = owner->n_collectives + owner->n_messages;
    owner->last_thread = this_thread.id;
    if (is_stopped(&owner->engine))
        return false;
    Pending *queue = queue_of(self);
    self->is_enrolled = true;
    self->previous = queue->last;
    *(queue->last ? &queue->last->next : &queue->first) = (RunObject *)Py_NewRef(self);
    queue->last = self;
    if (self->run.kind == RUN_SEND && (!self->run.access || self->run.signals))
        owner->message_ports[self->peer]->n_sends++;
    /* Relaxed: only holders of the GIL write the count. */
    uint64_t n_submitted = atomic_load_explicit(&owner->engine.n_submitted, memory_order_relaxed);
    atomic_store_explicit(&owner->engine.n_submitted, n_submitted + 1, memory_order_relaxed);
    return true;
}

static void move_to_history(EngineObject *owner, RunObject *self) {
    Pending *queue = queue_of(self);
    *(self->previous ? &self->previous->next : &queue->first) = self->next;
    *(self->next ? &self->next->previous : &queue->last) = self->previous;
    if (self->next)
        self->next->moved_up_ns = owner->next_tick_ns;
    self->is_enrolled = false;
    if (self->is_watched && PyList_Append(owner->over, (PyObject *)self) < 0)
        PyErr_WriteUnraisable((PyObject *)self);
    RunObject **slot = &owner->history[is_message(&self->run)][self->number % HISTORY_LENGTH];
    RunObject *forgotten = NULL;
    if (!*slot || (*slot)->number < self->number) {
        forgotten = *slot;
        *slot = (RunObject *)Py_NewRef(self);
    }
    if (!self->is_claimed)
        let_go(self);
    Py_DECREF(self);
    Py_XDECREF(forgotten);
}

/* Let go of the runs that are over. That may run any code, and so this function again. */
void reap(EngineObject *owner) {
    bool has_stopped = is_stopped(&owner->engine); /* First: nothing is retired after that. */
    while (owner->unreaped || (owner->unreaped = take_all(&owner->engine.retired))) {
        Run *run = owner->unreaped;
        owner->unreaped = run->next;
        move_to_history(owner, object_of(run));
    }
    PortObject *port = NULL;
    for (Pending *queue = NULL; has_stopped && (queue = next_queue(owner, queue, &port));)
        while (queue->first)
            move_to_history(owner, queue->first);
}

static bool append(PyObject *list, RunObject *run) {
    return !run || PyList_Append(list, (PyObject *)run) == 0;
}

static bool append_queue(PyObject *list, const Pending *queue, bool is_sample) {
    RunObject *run = queue->first, *newest = queue->last;
    for (int n_runs = 0; run && !(is_sample && n_runs == N_OLDEST); run = run->next, n_runs++)
        if (!append(list, run))
            return false;
    for (int n_runs = 1; run && newest != run && n_runs < N_NEWEST; n_runs++)
        newest = newest->previous;
    for (; run && newest; newest = newest->next)
        if (!append(list, newest))
            return false;
    return true;
}

static PyObject *list_runs(EngineObject *owner, bool is_sample) {
    PyObject *runs = PyList_New(0);
    for (size_t i = 0; runs && is_sample && i < 2 * HISTORY_LENGTH; i++)
        if (!append(runs, owner->history[i / HISTORY_LENGTH][i % HISTORY_LENGTH]))
            Py_CLEAR(runs);
    PortObject *port = NULL;
    for (Pending *queue = NULL; runs && (queue = next_queue(owner, queue, &port));)
        if (!append_queue(runs, queue, is_sample))
            Py_CLEAR(runs);
    return runs;
}

PyObject *list_pending_runs(EngineObject *owner, PyObject *Py_UNUSED(ignored)) {
    return list_runs(owner, false);
}

PyObject *list_recent_runs(EngineObject *owner, PyObject *Py_UNUSED(ignored)) {
    return list_runs(owner, true);
}

/* ---- For ticks ---- */

static void note_new_runs(Pending *queue, int64_t now) {
    if (!queue->first->seen_ns)
        queue->shortest_timeout_s = INFINITY;
    for (RunObject *run = queue->last; run && !run->seen_ns; run = run->previous) {
        run->seen_ns = now;
        queue->shortest_timeout_s = fmin(queue->shortest_timeout_s, run->timeout_s);
    }
}

static RunObject *first_pending(const Pending *queue) {
    RunObject *run = queue->first;
    while (run && run_state(&run->run) != RUN_PENDING)
        run = run->next;
    return run;
}

/* For the driver, with the collector off. */
PyObject *list_queues(EngineObject *owner) {
    PyObject *rows = PyList_New(0);
    const Engine *engine = &owner->engine;
    PortObject *port = NULL;
    for (Pending *queue = NULL; rows && (queue = next_queue(owner, queue, &port));) {
        RunObject *first = first_pending(queue);
        if (!first)
            continue;
        note_new_runs(queue, now_ns());
        uint64_t n_moves = port                           ? port->port.exchange.n_moves
                           : queue == &owner->collectives ? engine->n_collective_moves
                                                          : engine->n_message_moves;
        PyObject *row = Py_BuildValue("OKdNK", first, n_moves, queue->shortest_timeout_s,
                                      PyBool_FromLong(port && first->run.done_bytes),
                                      port ? port->port.exchange.n_arrived : 0);
        if (!row || PyList_Append(rows, row) < 0)
            Py_CLEAR(rows);
        Py_XDECREF(row);
    }
    return rows;
}

PyObject *start_timeout(RunObject *run, PyObject *seconds) {
    if (run->timeout_s != INFINITY)
        Py_RETURN_NONE;
    if (!read_timeout(seconds, &run->timeout_s))
        return NULL;
    if (run->is_enrolled && run->seen_ns) {
        Pending *queue = queue_of(run);
        run->seen_ns = now_ns();
        queue->shortest_timeout_s = fmin(queue->shortest_timeout_s, run->timeout_s);
    }
    Py_RETURN_NONE;
}

PyObject *find_overdue(EngineObject *Py_UNUSED(owner), PyObject *args) {
    RunObject *first;
    double stalled_s;
    if (!PyArg_ParseTuple(args, "O!d", &RunType, &first, &stalled_s))
        return NULL;
    Pending *queue = queue_of(first);
    double shortest_s = INFINITY;
    int64_t now = now_ns();
    for (RunObject *run = queue->first; run && run->seen_ns; run = run->next) {
        bool has_ended = run_state(&run->run) != RUN_PENDING;
        /* Each run that ends is progress for those behind it. */
        stalled_s = fmin(stalled_s, has_ended ? 0 : (now - run->moved_up_ns) * 1e-9);
        if (has_ended)
            continue;
        if (fmin(stalled_s, (now - run->seen_ns) * 1e-9) >= run->timeout_s)
            return Py_NewRef(run);
        shortest_s = fmin(shortest_s, run->timeout_s);
    }
    queue->shortest_timeout_s = shortest_s;
    Py_RETURN_NONE;
}
