/* Runs the rounds of one collective, tile by tile, and never blocks on a link.
 *
 * Each message is one tile of one step. Its header holds the run's signature and the step's whole
 * length, so a peer that is in another call, or counts differently, is caught before any of its
 * payload is used. */
#include "steps.h"

/* True if all that was sent has left, or will with no more help from us. */
bool flush_collective_ports(Engine *engine) {
    Port **slot = &engine->dirty_ports;
    for (Port *port; (port = *slot);) {
        Link *link = link_of(port);
        LinkStatus status = port->broken & WANT_WRITE ? LINK_BROKEN : link->ops->flush(link);
        /* A send that is still blocked keeps its claim on the port, and so still wants to write. */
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

/* ---- Steps that use links ---- */

static bool send_tile(Engine *engine, Run *run, const Step *step, const Tile *tile,
                      Message *message) {
    Port *port = port_at(run, step->target);
    Link *link = port_link(engine, port, WANT_WRITE);
    if (!link)
        return false;
    if (!message->begun)
        *message = message_from(run, step->sources->region, address_of(run, *step->sources, tile),
                                header_of(run, tile));
    if (step->to_whole_host)
        message->multicast_cell = &engine->cursor.multicast_cell;
    Message before = *message;
    bool done = port_did(engine, port, WANT_WRITE, link->ops->send(link, message));
    if (done || message->begun != before.begun || message->sent_bytes != before.sent_bytes) {
        count_move(engine);
        mark_dirty(engine, port);
    }
    return done;
}

/* The port's link, once this tile's message has begun to arrive on it. */
static Link *incoming(Engine *engine, Run *run, Port *port, const Tile *tile) {
    Link *link = port_link(engine, port, WANT_READ);
    if (!link || !port_did(engine, port, WANT_READ, link->ops->peek(link)))
        return NULL;
    if (is_expected(&link->header, run, tile))
        return link;
    raise_event(engine, EVENT_MISMATCH, port, run, link->header.signature);
    return NULL;
}

static bool took(Engine *engine, Port *port, LinkStatus status) {
    if (!port_did(engine, port, WANT_READ, status))
        return false;
    count_move(engine);
    mark_dirty(engine, port); /* The writer may be asleep, waiting for room or for its buffer. */
    return true;
}

static bool receive_tile(Engine *engine, Run *run, const Step *step, const Tile *tile,
                         size_t *done_bytes) {
    Port *port = port_at(run, *step->sources);
    Link *link = incoming(engine, run, port, tile);
    if (!link)
        return false;
    if (!tile->nbytes)
        return took(engine, port, link->ops->consume(link, 0));
    char *start = address_of(run, step->target, tile);
    for (size_t got; *done_bytes < tile->nbytes; *done_bytes += got) {
        Target target = target_at(run, step->target.region, start + *done_bytes);
        if (!took(engine, port, link->ops->read(link, &target, &got)))
            return false;
    }
    return true;
}

/* Point each operand at its next bytes, and cut `*ready_bytes` to what they all have. */
static bool gather_operands(Engine *engine, Run *run, const Step *step, const Tile *tile,
                            size_t done_bytes, size_t *ready_bytes) {
    bool ready = true; /* Look at every link all the same, to ask for it or to catch a mismatch. */
    for (size_t i = 0; i < step->n_sources; i++) {
        const char **operand = &engine->cursor.operands[i];
        if (step->sources[i].region != REGION_LINK) {
            *operand = address_of(run, step->sources[i], tile) + done_bytes;
            continue;
        }
        Port *port = port_at(run, step->sources[i]);
        Link *link = incoming(engine, run, port, tile);
        size_t shown_bytes = 0;
        if (!link || (tile->nbytes && !port_did(engine, port, WANT_READ,
                                                link->ops->view(link, operand, &shown_bytes))))
            ready = false;
        *ready_bytes = min_size(*ready_bytes, shown_bytes);
    }
    return ready;
}

static bool reduce_tile(Engine *engine, Run *run, const Step *step, const Tile *tile,
                        size_t *done_bytes) {
    do {
        size_t ready_bytes = tile->nbytes - *done_bytes;
        if (!gather_operands(engine, run, step, tile, *done_bytes, &ready_bytes))
            return false;
        if (ready_bytes &&
            !fold(run, step, address_of(run, step->target, tile) + *done_bytes, ready_bytes))
            return false;
        for (size_t i = 0; i < step->n_sources; i++) {
            if (step->sources[i].region != REGION_LINK)
                continue;
            Port *port = port_at(run, step->sources[i]);
            Link *link = link_of(port);
            if (!took(engine, port, link->ops->consume(link, ready_bytes)))
                return false; /* The sender has failed, so this step can never finish. */
        }
        *done_bytes += ready_bytes;
    } while (*done_bytes < tile->nbytes);
    return true;
}

/* ---- Rounds ---- */

/* Steps that share a link go in order: one that is not done claims its links for the sweep. */
static bool links_are_free(const Engine *engine, const Run *run, const Step *step) {
    if (step->kind == STEP_SEND)
        return port_at(run, step->target)->busy_sweep[WANT_WRITE] != engine->sweep;
    for (const Place *source = step->sources; source < step->sources + step->n_sources; source++)
        if (source->region == REGION_LINK &&
            port_at(run, *source)->busy_sweep[WANT_READ] == engine->sweep)
            return false;
    return true;
}

static void claim_links(const Engine *engine, const Run *run, const Step *step) {
    if (step->kind == STEP_SEND)
        port_at(run, step->target)->busy_sweep[WANT_WRITE] = engine->sweep;
    for (const Place *source = step->sources; source < step->sources + step->n_sources; source++)
        if (source->region == REGION_LINK)
            port_at(run, *source)->busy_sweep[WANT_READ] = engine->sweep;
}

static bool advance_step(Engine *engine, Run *run, const Step *step, StepCursor *cursor) {
    Tile tile = tile_of(run, step, engine->cursor.tile);
    if (engine->cursor.tile && !tile.n_elems)
        return true; /* In the first tile, even an empty chunk is sent. */
    if (!links_are_free(engine, run, step))
        return false;
    switch (step->kind) {
    case STEP_SEND:
        return send_tile(engine, run, step, &tile, &cursor->message);
    case STEP_RECEIVE:
        return receive_tile(engine, run, step, &tile, &cursor->done_bytes);
    case STEP_REDUCE:
        return reduce_tile(engine, run, step, &tile, &cursor->done_bytes);
    default:
        run_local_step(run, step, &tile);
        return true;
    }
}

static void begin_round(Engine *engine, size_t first_step) {
    engine->cursor.round_start = first_step;
    engine->cursor.multicast_cell = NO_CELL;
}

/* Try each unfinished step of the current round once. True if the round is over. */
static bool sweep_round(Engine *engine, Run *run) {
    const Step *steps = run->choice->program->steps, *step = &steps[engine->cursor.round_start];
    bool all_done = true;
    engine->sweep++;
    do {
        StepCursor *cursor = &engine->cursor.steps[step - steps];
        if (!cursor->done && !(cursor->done = advance_step(engine, run, step, cursor))) {
            claim_links(engine, run, step);
            all_done = false;
        }
        if (step->kind == STEP_SEND && (step->ends_round || step[1].kind != STEP_SEND))
            flush_collective_ports(engine); /* Let the peers start before we do anything slow. */
    } while (!step++->ends_round);
    if (all_done)
        begin_round(engine, step - steps);
    return all_done;
}

static void begin_tile(Engine *engine, Run *run, size_t tile, size_t n_done_steps) {
    if (run->autotuner)
        run->method = autotuner_begin_tile(run->autotuner);
    engine->cursor.tile = tile;
    begin_round(engine, 0);
    for (size_t i = 0; i < run->choice->program->n_steps; i++) {
        StepCursor *cursor = &engine->cursor.steps[i];
        cursor->done = i < n_done_steps;
        cursor->done_bytes = 0;
        cursor->message.begun = false;
    }
}

OFF_PATH void begin_sweeps(Engine *engine, Run *run) {
    begin_tile(engine, run, 0, run->n_done_steps);
}

/* Go on until blocked, or for one tile at most, so that the driver can look up in between. */
HOT_PATH OFF_PATH bool sweep_tile(Engine *engine, Run *run) {
    Cursor *cursor = &engine->cursor;
    while (cursor->round_start < run->choice->program->n_steps)
        if (!sweep_round(engine, run))
            return false;
    count_move(engine);
    size_t rest_elems = run->longest_elems - cursor->tile * run->tile_elems;
    if (run->autotuner)
        autotuner_end_tile(run->autotuner, min_size(rest_elems, run->tile_elems),
                           rest_elems <= run->tile_elems);
    if (rest_elems <= run->tile_elems)
        return true;
    begin_tile(engine, run, cursor->tile + 1, 0);
    return false;
}
