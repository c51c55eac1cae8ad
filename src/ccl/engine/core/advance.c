/* The life of a run in the engine: it is handed over, taken in, advanced and retired. */
#include "window.h"

#include <stdlib.h>

static void push(_Atomic(Run *) *stack, Run *run, Run **next) {
    /* Release: all that was written to the run comes before `take_all` gives it to its taker. */
    *next = atomic_load_explicit(stack, memory_order_relaxed);
    while (!atomic_compare_exchange_weak_explicit(stack, next, run, memory_order_release,
                                                  memory_order_relaxed)) {
    }
}

void hand_over(Run *run) {
    push(&run->engine->inbox, run, &run->next);
}

/* False if a message has it already. A later pass retires it. */
bool cancel_receive(Run *run, bool is_submitted) {
    int expected = UNCLAIMED, claim = is_submitted ? CANCELLED : CANCELLED_BEFORE_SUBMISSION;
    /* Relaxed: it orders nothing, and only picks one winner. */
    if (!atomic_compare_exchange_strong_explicit(&run->claim, &expected, claim,
                                                 memory_order_relaxed, memory_order_relaxed))
        return false;
    if (is_submitted) {
        push(&run->engine->cancelled, run, &run->next_cancelled);
        ring_doorbell(run->engine);
    }
    return true;
}

void take_in(Run *run) {
    Engine *engine = run->engine;
    engine->n_moves++;
    if (is_message(run))
        (engine->window ? post_in_window : post_message)(engine, run);
    else if (run->kind == RUN_COLLECTIVE)
        queue_push(&engine->collectives, run);
    else
        retire(run, RUN_DONE);
}

void empty_inbox(Engine *engine) {
    Run *newest = take_all(&engine->inbox), *oldest = NULL;
    for (Run *run; (run = newest); oldest = run) {
        newest = run->next;
        run->next = oldest;
    }
    for (Run *run; (run = oldest);) {
        oldest = run->next;
        take_in(run);
    }
}

static bool can_advance(Engine *engine) {
    /* Relaxed: Python keeps the cause, under the GIL. */
    if (atomic_load_explicit(&engine->is_aborted, memory_order_relaxed))
        stop(engine);
    return !is_stopped(engine) && !engine->event.kind;
}

bool has_long_work(Engine *engine) {
    const Run *first = is_stopped(engine) ? NULL : engine->collectives.head;
    return engine->n_streaming || (first && wire_bytes(first) >= LONG_BYTES);
}

/* Do what a run that was just taken in can do at once, if that is little. Peers need not wait for
 * the background then, and a small send is over. */
void start_without_waiting(Run *run) {
    Engine *engine = run->engine;
    if (!can_advance(engine))
        return;
    if (is_message(run) && !engine->window && run->port)
        write_messages(engine, run->port);
    else if (is_message(run) && engine->window && !has_long_work(engine))
        advance_window(engine, false);
    else if (run->kind == RUN_COLLECTIVE && !has_long_work(engine))
        advance_collectives(engine, false);
}

void advance(Engine *engine, bool thorough) {
    if (!can_advance(engine))
        return;
    Run *cancelled = take_all(&engine->cancelled); /* First, so that they have been taken in. */
    empty_inbox(engine);
    for (Run *run; (run = cancelled);) {
        cancelled = run->next_cancelled;
        (engine->window ? withdraw_wait : withdraw_receive)(engine, run);
    }
    if (engine->collectives.head || engine->unflushed.head)
        advance_collectives(engine, thorough);
    if (engine->window)
        advance_window(engine, thorough);
    else if (engine->n_messages || thorough)
        advance_messages(engine, thorough);
}

/* The driver's last touch of a run, which another thread may free at once. */
void retire(Run *run, RunState state) {
    Engine *engine = run->engine;
    engine->n_moves++;
    /* Release, both: results come before the state, and the state before the count. */
    atomic_store_explicit(&run->state, state, memory_order_release);
    push(&engine->retired, run, &run->next);
    atomic_store_explicit(&engine->n_retired, count_retired(engine) + 1, memory_order_release);
}

/* Give up every run for good, which makes them all failed. */
RARELY void stop(Engine *engine) {
    if (is_stopped(engine))
        return;
    FOR_EACH_PORT (port, engine) {
        Link *link = link_of(port);
        if (link)
            link->ops->shut(link);
    }
    if (engine->window)
        close_window(engine);
    engine->event.kind = EVENT_NONE;
    /* Relaxed: the doorbell is closed only after the role has been taken, which orders this. */
    atomic_store_explicit(&engine->is_polled, false, memory_order_relaxed);
    /* Release: zero-copy messages are revoked, and our writes over, before any caller has its
     * buffers back. */
    atomic_store_explicit(&engine->is_stopped, true, memory_order_release);
}

/* Once it has stopped. Its ports and choices are for their maker to free. */
void free_engine(Engine *engine) {
    free_messages(engine);
    free(engine->cursor.steps);
    free(engine->cursor.operands);
    free(engine->cursor.scratch);
    engine->cursor = (Cursor){0};
}
