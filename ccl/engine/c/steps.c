/* Runs the rounds of one collective, tile by tile, and never blocks on a link.
 *
 * Each message is one tile of one step. Its header holds the run's signature and the step's whole
 * length, so a peer that is in another call, or counts differently, is caught before any of its
 * payload is used. */
#include "steps.h"

#include "copy.h"

/* An n-way reduction folds this much at a time, so that the partial result stays in the L1 cache.
 */
enum { FOLD_BYTES = 8 << 10 };

static void count_move(Engine *engine) {
    engine->n_moves++;
    engine->n_collective_moves++;
}

/* True if all that was sent has left, or will with no more help from us. */
bool flush_collective_ports(Engine *engine) {
    Port **slot = &engine->dirty_ports;
    for (Port *port; (port = *slot);) {
        /* Relaxed: a port is dirty only after `port_link` has acquired its link. */
        Link *link = atomic_load_explicit(&port->link, memory_order_relaxed);
        LinkStatus status = port->broken & WANT_WRITE ? LINK_BROKEN : link->ops->flush(link);
        /* A send that is still blocked keeps its claim on the port, and so its wish to write. */
        if (status != LINK_DONE || port->busy_sweep[WANT_WRITE] != engine->sweep)
            port_did(engine, port, WANT_WRITE, status);
        if (status == LINK_DONE) {
            port->dirty = false;
            *slot = port->next_dirty;
        } else {
            slot = &port->next_dirty;
        }
    }
    return !engine->dirty_ports;
}

static size_t tile_offset_bytes(const Engine *engine, const Plan *plan, const Place *place) {
    return place->offset_bytes + engine->tile * plan->tile_elems * plan->itemsize;
}

static char *address_of(const Engine *engine, const Run *run, const Place *place) {
    if (place->region == REGION_SCRATCH)
        return engine->scratch + place->offset_bytes;
    return run->buffers[place->region].data + tile_offset_bytes(engine, run->plan, place);
}

static bool bypasses_cache(const Run *run, const Step *step) {
    return run->method & BYPASS_CACHE && step->target.region == REGION_TARGET;
}

/* ---- Steps that use links ---- */

static bool send_message(Engine *engine, Port *port, Message *message) {
    Link *link = port_link(engine, port, WANT_WRITE);
    if (!link)
        return false;
    Message before = *message;
    bool done = port_did(engine, port, WANT_WRITE, link->ops->send(link, message));
    if (done || message->begun != before.begun || message->sent_bytes != before.sent_bytes) {
        count_move(engine);
        mark_dirty(engine, port);
    }
    return done;
}

static bool send_tile(Engine *engine, Run *run, Step *step, size_t nbytes) {
    if (!step->message.begun)
        step->message =
            message_from(run, step->sources->region, address_of(engine, run, step->sources),
                         header_of(run, step, nbytes));
    if (step->to_whole_host)
        step->message.board_cell = &engine->board_cell;
    return send_message(engine, step->target.port, &step->message);
}

/* Send a run's small messages before its turn. False if a link took only some of them. */
bool send_early(Engine *engine, Run *run) {
    for (; run->n_done_early < run->plan->n_early_sends; run->n_done_early++) {
        const Step *step = &run->plan->steps[run->n_done_early];
        Message message = {
            .header = header_of(run, step, step->n_elems * step->itemsize),
            .payload = run->buffers[REGION_SOURCE].data + step->sources->offset_bytes,
        };
        if (!send_message(engine, step->target.port, &message))
            return false;
    }
    return true;
}

/* The port's link, once this step's message has begun to arrive on it. */
static Link *incoming(Engine *engine, Run *run, const Step *step, Port *port, size_t nbytes) {
    Link *link = port_link(engine, port, WANT_READ);
    if (!link || !port_did(engine, port, WANT_READ, link->ops->peek(link)))
        return NULL;
    if (is_expected(&link->header, run, step, nbytes))
        return link;
    raise_event(engine, EVENT_MISMATCH, port, run, link->header.signature);
    return NULL;
}

static bool took(Engine *engine, Port *port, LinkStatus status) {
    if (!port_did(engine, port, WANT_READ, status))
        return false;
    count_move(engine);
    mark_dirty(engine, port); /* The writer may be asleep, waiting for room or for its loan. */
    return true;
}

static bool receive_tile(Engine *engine, Run *run, Step *step, size_t nbytes) {
    Port *port = step->sources->port;
    Link *link = incoming(engine, run, step, port, nbytes);
    if (!link)
        return false;
    if (!nbytes)
        return took(engine, port, link->ops->consume(link, 0));
    char *target = address_of(engine, run, &step->target);
    link->bypasses_cache = bypasses_cache(run, step);
    for (size_t got; step->done_bytes < nbytes; step->done_bytes += got)
        if (!took(engine, port, link->ops->read(link, target + step->done_bytes, &got)))
            return false;
    return true;
}

static void run_loop(const Step *step, const char *left, const char *right, char *result,
                     size_t nbytes) {
    char *args[] = {(char *)left, (char *)right, result};
    intptr_t n_elems = nbytes / step->itemsize;
    intptr_t strides[] = {step->itemsize, step->itemsize, step->itemsize};
    step->loop.function(args, &n_elems, strides, step->loop.data);
}

/* Some loops give other bits in their vector body and their tail, and where a link cuts a message
 * depends on timing. So whole grains are one call, and what is left of the tile is always another.
 */
static void combine(const Step *step, const char *left, const char *right, char *result,
                    size_t nbytes) {
    size_t body_bytes = nbytes & -(size_t)GRAIN_BYTES;
    if (body_bytes)
        run_loop(step, left, right, result, body_bytes);
    if (nbytes > body_bytes)
        run_loop(step, left + body_bytes, right + body_bytes, result + body_bytes,
                 nbytes - body_bytes);
}

void fold(const Step *step, char *target, size_t nbytes) {
    const Place *operands = step->sources;
    size_t last = step->n_sources - 1;
    if (last == 1) {
        combine(step, operands[0].next_bytes, operands[1].next_bytes, target, nbytes);
        return;
    }
    alignas(64) char partial[FOLD_BYTES]; /* Not the target, which may be a later operand. */
    for (size_t at = 0; at < nbytes; at += FOLD_BYTES)
        for (size_t i = 1; i <= last; i++)
            combine(step, i == 1 ? operands[0].next_bytes + at : partial,
                    operands[i].next_bytes + at, i == last ? target + at : partial,
                    min_size(nbytes - at, FOLD_BYTES));
}

/* Point each operand at its next bytes, and cut `*ready_bytes` to what they all have. */
static bool gather_operands(Engine *engine, Run *run, Step *step, size_t nbytes,
                            size_t *ready_bytes) {
    bool ready = true; /* Look at every link all the same, to ask for it or to catch a mismatch. */
    for (Place *operand = step->sources; operand < step->sources + step->n_sources; operand++) {
        if (operand->region != REGION_LINK) {
            operand->next_bytes = address_of(engine, run, operand) + step->done_bytes;
            continue;
        }
        Link *link = incoming(engine, run, step, operand->port, nbytes);
        size_t shown_bytes = 0;
        if (!link ||
            (nbytes && !port_did(engine, operand->port, WANT_READ,
                                 link->ops->view(link, &operand->next_bytes, &shown_bytes))))
            ready = false;
        *ready_bytes = min_size(*ready_bytes, shown_bytes);
    }
    return ready;
}

static bool reduce_tile(Engine *engine, Run *run, Step *step, size_t nbytes) {
    do {
        size_t ready_bytes = nbytes - step->done_bytes;
        if (!gather_operands(engine, run, step, nbytes, &ready_bytes))
            return false;
        if (ready_bytes)
            fold(step, address_of(engine, run, &step->target) + step->done_bytes, ready_bytes);
        for (Place *operand = step->sources; operand < step->sources + step->n_sources; operand++) {
            if (operand->region != REGION_LINK)
                continue;
            /* Relaxed: `port_link` has acquired it. */
            Link *link = atomic_load_explicit(&operand->port->link, memory_order_relaxed);
            if (!took(engine, operand->port, link->ops->consume(link, ready_bytes)))
                return false; /* The loan was taken back, so this step can never finish. */
        }
        step->done_bytes += ready_bytes;
    } while (step->done_bytes < nbytes);
    return true;
}

/* ---- Local steps ---- */

static void apply(Step *step, char *source, char *target, intptr_t n_elems) {
    char *unary[] = {source, target}, *binary[] = {source, step->scalar, target};
    intptr_t strides[] = {step->source_itemsize, step->has_scalar ? 0 : step->itemsize,
                          step->itemsize};
    step->loop.function(step->has_scalar ? binary : unary, &n_elems, strides, step->loop.data);
}

static void run_local_step(Engine *engine, Run *run, Step *step, size_t n_elems) {
    const Plan *plan = run->plan;
    size_t nbytes = n_elems * step->itemsize;
    if (step->kind == STEP_PACK) {
        layout_pack(&plan->layouts[REGION_SOURCE], run->buffers[REGION_SOURCE].data,
                    tile_offset_bytes(engine, plan, step->sources),
                    address_of(engine, run, &step->target), nbytes);
        return;
    }
    if (step->kind == STEP_FILL) {
        char *target = address_of(engine, run, &step->target);
        for (size_t at = 0; at < nbytes; at += step->itemsize)
            memcpy(target + at, step->scalar, step->itemsize);
        return;
    }
    char *source = address_of(engine, run, step->sources);
    if (step->kind == STEP_UNPACK) {
        layout_unpack(&plan->layouts[REGION_TARGET], run->buffers[REGION_TARGET].data,
                      tile_offset_bytes(engine, plan, &step->target), source, nbytes);
        return;
    }
    char *target = address_of(engine, run, &step->target);
    if (step->kind == STEP_APPLY)
        apply(step, source, target, n_elems);
    else if (target != source)
        (bypasses_cache(run, step) ? streaming_copy : cached_copy)(target, source, nbytes);
}

/* ---- Rounds ---- */

/* Steps that share a link go in order: one that is not done claims its links for the sweep. */
static bool links_are_free(const Engine *engine, const Step *step) {
    if (step->kind == STEP_SEND)
        return step->target.port->busy_sweep[WANT_WRITE] != engine->sweep;
    for (size_t i = 0; i < step->n_sources; i++)
        if (step->sources[i].port && step->sources[i].port->busy_sweep[WANT_READ] == engine->sweep)
            return false;
    return true;
}

static void claim_links(const Engine *engine, const Step *step) {
    if (step->kind == STEP_SEND)
        step->target.port->busy_sweep[WANT_WRITE] = engine->sweep;
    for (size_t i = 0; i < step->n_sources; i++)
        if (step->sources[i].port)
            step->sources[i].port->busy_sweep[WANT_READ] = engine->sweep;
}

static bool advance_step(Engine *engine, Run *run, Step *step) {
    size_t first_elem = engine->tile * run->plan->tile_elems;
    if (first_elem && first_elem >= step->n_elems)
        return true; /* A short chunk has run out. In the first tile, even an empty one is sent. */
    size_t n_elems = min_size(step->n_elems - first_elem, run->plan->tile_elems);
    if (!links_are_free(engine, step))
        return false;
    switch (step->kind) {
    case STEP_SEND:
        return send_tile(engine, run, step, n_elems * step->itemsize);
    case STEP_RECEIVE:
        return receive_tile(engine, run, step, n_elems * step->itemsize);
    case STEP_REDUCE:
        return reduce_tile(engine, run, step, n_elems * step->itemsize);
    default:
        if (n_elems)
            run_local_step(engine, run, step, n_elems);
        return true;
    }
}

static void begin_round(Engine *engine, size_t first_step) {
    engine->round_start = first_step;
    engine->board_cell = NO_CELL;
}

/* Try each unfinished step of the current round once. True if the round is over. */
static bool sweep_round(Engine *engine, Run *run) {
    Step *steps = run->plan->steps, *step = &steps[engine->round_start];
    bool all_done = true;
    engine->sweep++;
    do {
        if (!step->done && !(step->done = advance_step(engine, run, step))) {
            claim_links(engine, step);
            all_done = false;
        }
        if (step->kind == STEP_SEND && (step->ends_round || step[1].kind != STEP_SEND))
            flush_collective_ports(engine); /* Let the peers start before we do anything slow. */
    } while (!step++->ends_round);
    if (all_done)
        begin_round(engine, step - steps);
    return all_done;
}

static void begin_tile(Engine *engine, Run *run, size_t tile) {
    Plan *plan = run->plan;
    if (run->trial)
        run->method = trial_begin_tile(run->trial);
    engine->tile = tile;
    begin_round(engine, 0);
    for (Step *step = plan->steps; step < plan->steps + plan->n_steps; step++) {
        step->done = step->message.begun = false;
        step->done_bytes = 0;
    }
}

void begin_steps(Engine *engine, Run *run) {
    begin_tile(engine, run, 0);
    for (size_t i = 0; i < run->n_done_early; i++)
        run->plan->steps[i].done = true;
}

/* Go on until blocked, or for one tile at most, so that the driver can look up in between. */
Progress advance_steps(Engine *engine, Run *run) {
    while (engine->round_start < run->plan->n_steps)
        if (!sweep_round(engine, run))
            return BLOCKED;
    count_move(engine);
    size_t rest_elems = run->plan->longest_elems - engine->tile * run->plan->tile_elems;
    if (run->trial)
        trial_end_tile(run->trial, min_size(rest_elems, run->plan->tile_elems));
    if (rest_elems <= run->plan->tile_elems)
        return ALL_DONE;
    begin_tile(engine, run, engine->tile + 1);
    return TILE_DONE;
}
