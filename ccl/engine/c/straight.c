/* Runs a small collective straight through: each step whole, in order, waiting briefly for each.
 *
 * That spares it the queue and the sweeps, which would cost more than its steps do. At the first
 * obstacle of any kind it stops between two steps, and steps.c takes over and deals with it. */
#include "steps.h"
#include "wait.h"

typedef struct {
    Engine *engine;
    Run *run;
    char *starts[REGION_LINK]; /* Of each region. */
    bool may_wait;
    unsigned n_waits;
} Course;

static char *address_of(const Course *course, const Place *place) {
    return course->starts[place->region] + place->offset_bytes;
}

static Link *sound_link(const Port *port) {
    /* Acquire: as in `port_link`. */
    return port->broken ? NULL : atomic_load_explicit(&port->link, memory_order_acquire);
}

static bool send_whole(Course *course, const Step *step, size_t nbytes) {
    Port *port = step->target.port;
    Link *link = sound_link(port);
    Message message = {
        .header = header_of(course->run, step, nbytes),
        .payload = address_of(course, step->sources),
        .board_cell = step->to_whole_host ? &course->engine->board_cell : NULL,
    };
    if (!link || !port_did(course->engine, port, WANT_WRITE, link->ops->send(link, &message)))
        return false;
    mark_dirty(course->engine, port);
    return true;
}

/* Point the operand at its bytes, once they are all there. */
static bool find_operand(Course *course, const Step *step, Place *operand, size_t nbytes) {
    if (operand->region != REGION_LINK) {
        operand->next_bytes = address_of(course, operand);
        return true;
    }
    Link *link = sound_link(operand->port);
    if (!link)
        return false;
    LinkStatus status;
    while ((status = link->ops->peek(link)) == LINK_AGAIN)
        if (!flush_collective_ports(course->engine) || !course->may_wait ||
            !linger(course->engine, course->n_waits++))
            return false;
    size_t shown_bytes = 0;
    return port_did(course->engine, operand->port, WANT_READ, status) &&
           is_expected(&link->header, course->run, step, nbytes) &&
           (!nbytes || port_did(course->engine, operand->port, WANT_READ,
                                link->ops->view(link, &operand->next_bytes, &shown_bytes))) &&
           shown_bytes == nbytes;
}

static bool take_whole(Course *course, Step *step, size_t nbytes) {
    Place *operands = step->sources, *end = operands + step->n_sources;
    for (Place *operand = operands; operand < end; operand++)
        if (!find_operand(course, step, operand, nbytes))
            return false;
    char *target = address_of(course, &step->target);
    if (nbytes && step->kind == STEP_REDUCE)
        fold(step, target, nbytes);
    else if (nbytes && target != operands->next_bytes)
        memcpy(target, operands->next_bytes, nbytes);
    for (Place *operand = operands; operand < end; operand++)
        if (operand->region == REGION_LINK) {
            Link *link = sound_link(operand->port);
            link->ops->consume(link, nbytes); /* It cannot fail, as nothing small is lent. */
            mark_dirty(course->engine, operand->port);
        }
    return true;
}

bool run_straight(Engine *engine, Run *run, bool may_wait) {
    const Plan *plan = run->plan;
    /* Relaxed: as in `advance`. */
    if (plan->scratch_bytes > engine->scratch_bytes || engine->event.kind ||
        atomic_load_explicit(&engine->aborted, memory_order_relaxed))
        return false;
    Course course = {
        engine, run, {run->buffers[0].data, run->buffers[1].data, engine->scratch}, may_wait, 0};
    engine->board_cell = NO_CELL;
    engine->sweep++; /* Ends the claims on ports. */
    for (; run->n_done_early < plan->n_steps; run->n_done_early++) {
        Step *step = &plan->steps[run->n_done_early];
        size_t nbytes = step->n_elems * step->itemsize;
        if (step->kind == STEP_SEND ? !send_whole(&course, step, nbytes)
                                    : !take_whole(&course, step, nbytes))
            return false;
        if (step->ends_round)
            engine->board_cell = NO_CELL;
    }
    return flush_collective_ports(engine);
}
