/* One pass of the driver over an engine: take in new runs, move what can be moved. */
#include "engine.h"

#include <sys/eventfd.h>

/* Wake the driver, if there is one, to see what another thread has just changed. Needs the GIL. */
void ring_doorbell(Engine *engine) {
    /* Relaxed: the flag changes only under the GIL. */
    if (atomic_load_explicit(&engine->driven, memory_order_relaxed))
        eventfd_write(engine->doorbell, 1);
}

/* The driver's last touch of a run, which another thread may free at once. */
void retire(Engine *engine, Run *run, RunState state) {
    engine->n_moves++;
    /* Release, both: results come before the state, and the state before the count. */
    atomic_store_explicit(&run->state, state, memory_order_release);
    uint64_t n_retired = atomic_load_explicit(&engine->n_retired, memory_order_relaxed);
    atomic_store_explicit(&engine->n_retired, n_retired + 1, memory_order_release);
}

/* Give up every run for good, which makes them all failed. For the driver, or for lack of one. */
void stop(Engine *engine) {
    if (atomic_load_explicit(&engine->stopped, memory_order_relaxed)) /* Only we set it. */
        return;
    for (int list = COLLECTIVE_PORTS; list <= MESSAGE_PORTS; list++)
        for (Port *port = first_port(engine, list); port; port = port->next) {
            Link *link = atomic_load_explicit(&port->link, memory_order_acquire);
            if (link)
                link->ops->shut(link);
        }
    engine->event.kind = EVENT_NONE;
    /* Release: loans are revoked, and our writes over, before any caller has its buffers back. */
    atomic_store_explicit(&engine->stopped, true, memory_order_release);
}

void take_in(Engine *engine, Run *run) {
    engine->n_moves++;
    if (is_message(run->plan))
        post_message(engine, run);
    else if (run->plan->kind == PLAN_REFUSED)
        retire(engine, run, RUN_DONE);
    else
        queue_push(&engine->collectives, run);
}

static void empty_inbox(Engine *engine) {
    /* Acquire: a run is whole before it is submitted. */
    Run *newest = atomic_exchange_explicit(&engine->inbox, NULL, memory_order_acquire);
    Run *oldest = NULL;
    for (Run *run; (run = newest); oldest = run) {
        newest = run->next;
        run->next = oldest;
    }
    for (Run *run; (run = oldest);) {
        oldest = run->next;
        take_in(engine, run);
    }
}

void advance(Engine *engine, bool thorough) {
    /* Relaxed: Python keeps the cause, under the GIL. */
    if (atomic_load_explicit(&engine->aborted, memory_order_relaxed)) {
        stop(engine);
        return;
    }
    if (atomic_load_explicit(&engine->inbox, memory_order_relaxed)) /* Acquired next. */
        empty_inbox(engine);
    advance_messages(engine, thorough);
    advance_collectives(engine);
}
