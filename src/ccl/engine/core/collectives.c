/* The queue of collectives: one runs at a time, in the order issued. */
#include "steps.h"

#include <stdlib.h>

enum { MOST_RUNS_PER_PASS = 256, MOST_STRAIGHT_WAITS = 64, LINE_BYTES = 64, PAGE_BYTES = 4096 };

static bool is_held(Run *run) {
    /* Acquire: the stream's earlier work on the buffers comes before ours. */
    return atomic_load_explicit(&run->is_held, memory_order_acquire);
}

/* ---- Sending ahead ---- */

typedef struct {
    uintptr_t start, end;
} Span;

static Span span_of(const Run *run, Region region) {
    uintptr_t start = (uintptr_t)run->buffers[region].data;
    return (Span){start, start + run->buffers[region].cut.n_elems * run->kernel->itemsize};
}

static bool overlap(Span one, Span other) {
    return one.start < other.end && other.start < one.end;
}

static bool reads_an_earlier_result(const Run *run, const Run *head) {
    for (const Run *earlier = head; earlier != run; earlier = earlier->next)
        if (overlap(span_of(run, REGION_SOURCE), span_of(earlier, REGION_TARGET)))
            return true;
    return false;
}

static bool can_send_ahead(Run *run) {
    return run->is_small && !run->payload && !run->copies_source && !is_held(run) &&
           run->choice->program->n_leading_sends;
}

/* Send the messages of the small calls that are queued, so that they share writes. Each such call
 * sends all it ever will, so every link carries what it would have, in the same order. */
OFF_PATH static void send_ahead(Engine *engine) {
    Run *head = engine->collectives.head, *run = head;
    for (int n_runs = 0; run && n_runs < MOST_RUNS_PER_PASS; run = run->next, n_runs++)
        if (!can_send_ahead(run) || reads_an_earlier_result(run, head) ||
            run_straight(engine, run, run->choice->program->n_leading_sends) != STRAIGHT_DONE)
            return;
}

/* ---- One phase of the first run ---- */

/* The block, or a larger one in its place, which is NULL if there is no memory. */
static void *reserved(void *block, size_t *block_bytes, size_t nbytes) {
    if (block && nbytes <= *block_bytes)
        return block;
    free(block);
    size_t unit_bytes = nbytes < PAGE_BYTES ? LINE_BYTES : PAGE_BYTES;
    *block_bytes = (nbytes / unit_bytes + 1) * unit_bytes;
    return aligned_alloc(unit_bytes, *block_bytes);
}

static bool reserve_memory(Engine *engine, Run *run) {
    const Program *program = run->choice->program;
    Cursor *cursor = &engine->cursor;
    size_t source_bytes = run->buffers[REGION_SOURCE].cut.n_elems * run->kernel->itemsize;
    size_t scratch_bytes = program->n_slots * run->slot_bytes;
    cursor->scratch = reserved(cursor->scratch, &cursor->scratch_bytes, scratch_bytes);
    cursor->steps =
        reserved(cursor->steps, &cursor->steps_bytes, program->n_steps * sizeof(StepCursor));
    cursor->operands =
        reserved(cursor->operands, &cursor->operands_bytes, program->most_sources * sizeof(char *));
    if (!cursor->scratch || !cursor->steps || !cursor->operands)
        raise_event(engine, EVENT_NO_MEMORY, NULL, run, scratch_bytes);
    else if (run->copies_source && !copy_source(run, source_bytes))
        raise_event(engine, EVENT_NO_MEMORY, NULL, run, source_bytes);
    return !engine->event.kind;
}

/* True once the phase is over. */
static bool advance_phase(Engine *engine, Run *run, bool thorough) {
    Cursor *cursor = &engine->cursor;
    if (cursor->stage == NOT_BEGUN) {
        if (!reserve_memory(engine, run))
            return false;
        if (run->next && !run->n_done_steps)
            send_ahead(engine);
        cursor->stage = GOING_STRAIGHT;
        cursor->n_straight_waits = 0;
    }
    if (cursor->stage == GOING_STRAIGHT) {
        StraightStatus status = STRAIGHT_BLOCKED;
        if (run->is_small)
            status = run_straight(engine, run, run->choice->program->n_steps);
        if (status == STRAIGHT_DONE)
            return true;
        /* Not for long: the rank that is awaited may in turn wait for us to empty another link. */
        if (status == STRAIGHT_WAITING && !thorough &&
            cursor->n_straight_waits++ < MOST_STRAIGHT_WAITS)
            return false;
        cursor->stage = SWEEPING;
        begin_sweeps(engine, run);
    }
    return sweep_tile(engine, run);
}

/* True once the run is over, but for its flush. */
static bool advance_run(Engine *engine, Run *run, bool thorough) {
    Payload *payload = run->payload;
    if (is_held(run))
        return false;
    if (payload && payload->is_due && !payload->has_begun) {
        PayloadStatus status = bind_payload(engine, run);
        if (status != PAYLOAD_BOUND)
            return status == PAYLOAD_ARRIVED;
    }
    if (!advance_phase(engine, run, thorough))
        return false;
    engine->cursor.stage = NOT_BEGUN;
    if (!payload || payload->has_begun)
        return true;
    payload->is_due = true;
    return advance_run(engine, run, thorough);
}

void advance_collectives(Engine *engine, bool thorough) {
    Run *run;
    for (int n_runs = 0; n_runs < MOST_RUNS_PER_PASS && (run = engine->collectives.head);
         n_runs++) {
        if (!advance_run(engine, run, thorough))
            break;
        queue_push(&engine->unflushed, queue_pop(&engine->collectives));
        if (!run->is_small)
            break; /* Report it before another long one begins. */
    }
    /* A call is over only when its last bytes have left: after that, nobody may be driving. */
    if (flush_collective_ports(engine))
        while (engine->unflushed.head)
            retire(queue_pop(&engine->unflushed), RUN_DONE);
}
