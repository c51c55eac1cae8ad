/* Runs a small collective straight through: each step whole, and in order.
 *
 * That spares it the sweeps, which would cost more than its steps do. At any obstacle it stops
 * between two steps, and if that is more than a message that is not here yet, steps.c takes over.
 */
#include "steps.h"

#include <string.h>

#include "sleep.h"

static Link *sound_link(Port *port) {
    return port->broken ? NULL : link_of(port);
}

static StraightStatus send_whole(Engine *engine, Run *run, const Step *step, const Tile *tile) {
    Port *port = port_at(run, step->target);
    Link *link = sound_link(port);
    Message message = {
        .header = header_of(run, tile),
        .payload = address_of(run, *step->sources, tile),
        .multicast_cell = step->to_whole_host ? &engine->cursor.multicast_cell : NULL,
    };
    if (!link || link->ops->send(link, &message) != LINK_DONE)
        return STRAIGHT_BLOCKED;
    mark_dirty(engine, port);
    return STRAIGHT_DONE;
}

/* Point the operand at the port's next message, if that is all there. */
static StraightStatus find_operand(Engine *engine, Run *run, Port *port, const Tile *tile,
                                   const char **operand) {
    Link *link = sound_link(port);
    if (!link)
        return STRAIGHT_BLOCKED;
    if (engine->dirty_ports && !flush_collective_ports(engine)) /* It may be waiting for ours. */
        return STRAIGHT_BLOCKED;
    LinkStatus status;
    while ((status = link->ops->peek(link)) == LINK_AGAIN && spin(engine)) {
    }
    if (!port_did(engine, port, WANT_READ, status))
        return status == LINK_AGAIN ? STRAIGHT_WAITING : STRAIGHT_BLOCKED;
    size_t shown_bytes = 0;
    bool is_whole = is_expected(&link->header, run, tile) &&
                    (!tile->nbytes || port_did(engine, port, WANT_READ,
                                               link->ops->view(link, operand, &shown_bytes))) &&
                    shown_bytes == tile->nbytes;
    return is_whole ? STRAIGHT_DONE : STRAIGHT_BLOCKED;
}

static StraightStatus take_whole(Engine *engine, Run *run, const Step *step, const Tile *tile) {
    const char **operands = engine->cursor.operands;
    for (size_t i = 0; i < step->n_sources; i++) {
        StraightStatus status = STRAIGHT_DONE;
        if (step->sources[i].region == REGION_LINK)
            status = find_operand(engine, run, port_at(run, step->sources[i]), tile, &operands[i]);
        else
            operands[i] = address_of(run, step->sources[i], tile);
        if (status != STRAIGHT_DONE)
            return status;
    }
    char *target = address_of(run, step->target, tile);
    if (tile->nbytes && step->kind == STEP_RECEIVE)
        memcpy(target, operands[0], tile->nbytes);
    else if (tile->nbytes && !fold(run, step, target, tile->nbytes))
        return STRAIGHT_BLOCKED;
    for (size_t i = 0; i < step->n_sources; i++)
        if (step->sources[i].region == REGION_LINK) {
            Port *port = port_at(run, step->sources[i]);
            Link *link = link_of(port);
            link->ops->consume(link, tile->nbytes); /* Only zero-copy ones can fail. */
            mark_dirty(engine, port);
        }
    return STRAIGHT_DONE;
}

static void copy_whole(Run *run, const Step *step, const Tile *tile) {
    if (tile->nbytes)
        memmove(address_of(run, step->target, tile), address_of(run, *step->sources, tile),
                tile->nbytes);
}

/* Go on until the first `n_steps` are done. */
StraightStatus run_straight(Engine *engine, Run *run, size_t n_steps) {
    engine->cursor.multicast_cell = NO_CELL;
    engine->sweep++; /* Ends the claims on ports. */
    const Step *steps = run->choice->program->steps;
    for (const Step *step = steps + run->n_done_steps; step < steps + n_steps; step++) {
        Tile tile = whole_tile(run, step);
        StraightStatus status = STRAIGHT_DONE;
        if (step->kind == STEP_SEND)
            status = send_whole(engine, run, step, &tile);
        else if (step->kind == STEP_RECEIVE || step->kind == STEP_REDUCE)
            status = take_whole(engine, run, step, &tile);
        else if (step->kind == STEP_COPY)
            copy_whole(run, step, &tile);
        else
            run_local_step(run, step, &tile);
        if (status != STRAIGHT_DONE)
            return status;
        run->n_done_steps++;
        count_move(engine);
        if (step->ends_round)
            engine->cursor.multicast_cell = NO_CELL;
    }
    return STRAIGHT_DONE;
}
