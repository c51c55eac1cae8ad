/* Runs a window's accesses to each rank in order: in place where that rank's memory is mapped, and
 * otherwise as requests on its link. */
#include "window.h"

#include "copy.h"

enum {
    PASS_BYTES = 4 << 20, /* Between these, the driver hears of an abort. */
    MIN_UNCACHED_BYTES = 8 << 20,
};

/* ---- Signals ---- */

static void take_signals(Engine *engine, Port *port) {
    Part *part = part_of(engine, port);
    /* Acquire: pairs with `give_signal`. */
    uint64_t n_signals = port->exchange.n_arrived =
        atomic_load_explicit(&engine->window->counters[port->peer].n_signals, memory_order_acquire);
    for (Run *wait; (wait = part->waits.head) && n_signals - part->n_used_signals >= wait->value;) {
        if (!claim_receive(wait))
            return; /* It is about to be withdrawn. */
        part->n_used_signals += wait->value;
        finish_message(engine, queue_pop(&part->waits), RUN_DONE);
    }
}

void withdraw_wait(Engine *engine, Run *wait) {
    RunQueue *waits = &part_of(engine, wait->port)->waits, others = {0};
    while (waits->head) {
        Run *run = queue_pop(waits);
        if (run != wait)
            queue_push(&others, run);
    }
    *waits = others;
    finish_message(engine, wait, RUN_CANCELLED);
}

/* ---- Mapped memory ---- */

/* True once it has copied all. The window's side is always plain. */
static bool copy_some(Run *run) {
    const Buffer *source = &run->buffers[REGION_SOURCE], *target = &run->buffers[REGION_TARGET];
    size_t done_bytes = run->done_bytes, nbytes = min_size(run->nbytes - done_bytes, PASS_BYTES);
    if (target->layout)
        layout_unpack(target->layout, target->data, done_bytes, source->data + done_bytes, nbytes);
    else if (source->layout)
        layout_pack(source->layout, source->data, done_bytes, target->data + done_bytes, nbytes);
    else if (nbytes)
        (run->nbytes < MIN_UNCACHED_BYTES ? memcpy : streaming_copy)(
            target->data + done_bytes, source->data + done_bytes, nbytes);
    return (run->done_bytes += nbytes) == run->nbytes;
}

static void access_in_place(Engine *engine, Port *port) {
    Part *part = part_of(engine, port);
    if (!part->accesses.head ||
        atomic_load_explicit(&part->counter->is_closed, memory_order_relaxed))
        return; /* They stall as they would on a link, until Python finds out why. */
    for (Run *run; (run = part->accesses.head); finish_access(engine, queue_pop(&part->accesses))) {
        if (run->access >= ACCESS_ADD_32) {
            run->value = fetch_add(part->data + run->offset_bytes, run->access, run->value);
            continue;
        }
        if (run->copies_source && !copy_source(run, run->nbytes))
            return raise_event(engine, EVENT_NO_MEMORY, NULL, run, run->nbytes);
        if (!copy_some(run)) {
            engine->n_moves++;
            return count_progress(engine, port);
        }
        if (run->signals)
            give_signal(part->counter);
        Link *link = run->signals ? link_of(port) : NULL;
        if (link) /* It fences, and wakes the peer if that sleeps. */
            link->ops->flush(link);
        else /* This access takes effect before the next. */
            atomic_thread_fence(run->access == ACCESS_PUT ? memory_order_seq_cst
                                                          : memory_order_acquire);
    }
}

void close_window(Engine *engine) {
    for (Port *port = first_port(engine, MESSAGE_PORTS); port; port = port->next)
        atomic_store_explicit(&engine->window->counters[port->peer].is_closed,
                              !engine->window->outlives_rank, memory_order_relaxed);
}

/* ---- Passes ---- */

OFF_PATH void post_in_window(Engine *engine, Run *run) {
    Port *port = run->port;
    Part *part = part_of(engine, port);
    engine->n_messages++;
    port->exchange.n_runs++;
    if (run->kind == RUN_SEND) {
        engine->n_streaming += is_long(run);
        queue_push(&part->accesses, run);
        if (part->data && !engine->n_streaming)
            access_in_place(engine, port);
    } else if (was_cancelled_early(run)) {
        finish_message(engine, run, RUN_CANCELLED);
    } else {
        queue_push(&part->waits, run);
        take_signals(engine, port);
    }
}

OFF_PATH void advance_window(Engine *engine, bool thorough) {
    /* Relaxed: this thread has set it. */
    bool is_caller = atomic_load_explicit(&engine->driver, memory_order_relaxed) == CALLER_DRIVES;
    if (is_caller && !thorough && !engine->n_messages && !engine->collectives.head)
        return; /* It was done in place, and the background is still watching the links. */
    if (is_caller && serves(engine)) /* Relaxed: this thread is the next to ask for progress. */
        atomic_store_explicit(&engine->is_unwatched, true, memory_order_relaxed);
    bool is_full = begin_pass(engine, thorough);
    for (Port *port = first_port(engine, MESSAGE_PORTS); port; port = port->next) {
        Part *part = part_of(engine, port);
        if (part->data) {
            access_in_place(engine, port);
            if (is_full && port->exchange.n_runs && link_of(port))
                read_requests(engine, port); /* None come, but this shows if the peer has left. */
        } else {
            part->is_asking &= !thorough;
            write_requests(engine, port);
            if (is_full || part->is_asking || port->exchange.n_runs)
                read_requests(engine, port);
        }
        if (part->waits.head)
            take_signals(engine, port);
    }
}
