/* What the two ways to run a plan's steps have in common: steps.c and straight.c. */
#ifndef CCL_STEPS_H
#define CCL_STEPS_H

#include "engine.h"

static inline Header header_of(const Run *run, const Step *step, size_t nbytes) {
    return (Header){.signature = run->signature, .word = step->n_elems, .nbytes = nbytes};
}

static inline bool is_expected(const Header *header, const Run *run, const Step *step,
                               size_t nbytes) {
    Header expected = header_of(run, step, nbytes);
    return memcmp(header, &expected, sizeof expected) == 0;
}

/* It needs a flush. */
static inline void mark_dirty(Engine *engine, Port *port) {
    if (!port->dirty) {
        port->dirty = true;
        port->next_dirty = engine->dirty_ports;
        engine->dirty_ports = port;
    }
}

/* Reduce the `next_bytes` of the step's sources. */
void fold(const Step *, char *target, size_t nbytes);

#endif
