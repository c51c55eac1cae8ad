/* The queue of collectives: one runs at a time, in the order issued. */
#include "engine.h"

enum { MAX_EARLY_RUNS = 256 };

static bool is_held(Run *run) {
    /* Acquire: the stream's earlier work on the buffers comes before ours. */
    return atomic_load_explicit(&run->held, memory_order_acquire);
}

static bool reads_result_of(const Run *run, const Run *earlier) {
    uintptr_t source = (uintptr_t)run->buffers[REGION_SOURCE].data;
    uintptr_t target = (uintptr_t)earlier->buffers[REGION_TARGET].data;
    return source < target + earlier->plan->nbytes[REGION_TARGET] &&
           target < source + run->plan->nbytes[REGION_SOURCE];
}

/* Send the messages of the small calls that are queued, so that they share writes. Each such call
 * sends all it ever will, so every link carries what it would have, in the same order. */
static void send_queued_early(Engine *engine) {
    Run *head = engine->collectives.head, *run = head;
    for (int n_runs = 0; run && n_runs < MAX_EARLY_RUNS; run = run->next, n_runs++) {
        if (!run->plan->n_early_sends || is_held(run))
            return;
        for (Run *earlier = head; earlier != run; earlier = earlier->next)
            if (reads_result_of(run, earlier))
                return;
        if (!send_early(engine, run))
            return;
    }
}

static bool reserve_scratch(Engine *engine, size_t nbytes) {
    if (nbytes <= engine->scratch_bytes)
        return true;
    nbytes = (nbytes + 4095) & -(size_t)4096;
    free(engine->scratch);
    engine->scratch = aligned_alloc(4096, nbytes);
    engine->scratch_bytes = engine->scratch ? nbytes : 0;
    return engine->scratch;
}

static bool begin(Engine *engine, Run *run) {
    if (is_held(run))
        return false;
    if (run->plan->kind == PLAN_DEFERRED) {
        raise_event(engine, EVENT_NEEDS_PLAN, NULL, run, 0);
        return false;
    }
    if (!reserve_scratch(engine, run->plan->scratch_bytes)) {
        raise_event(engine, EVENT_NO_MEMORY, NULL, run, run->plan->scratch_bytes);
        return false;
    }
    if (run->next && run->n_done_early < run->plan->n_early_sends)
        send_queued_early(engine);
    begin_steps(engine, run);
    return true;
}

void advance_collectives(Engine *engine) {
    for (Run *run; (run = engine->collectives.head);) {
        if (!engine->head_begun && !(engine->head_begun = begin(engine, run)))
            break;
        if (advance_steps(engine, run) != ALL_DONE)
            break;
        engine->head_begun = false;
        queue_push(&engine->unflushed, queue_take(&engine->collectives, NULL));
        if (run->plan->nbytes[REGION_TARGET] > SMALL_MESSAGE_BYTES)
            break; /* Report it before another long one begins. */
    }
    /* A call is over only when its last bytes have left: after that, nobody may be driving. */
    if (flush_collective_ports(engine))
        while (engine->unflushed.head)
            retire(engine, queue_take(&engine->unflushed, NULL), RUN_DONE);
}
