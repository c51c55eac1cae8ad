/* What every use of a link has in common: it may be missing, full, empty or broken. */
#include "engine.h"

/* The first event stands until Python has served it; the others come up again by themselves. */
void raise_event(Engine *engine, EventKind kind, Port *port, Run *run, uint64_t detail) {
    if (!engine->event.kind)
        engine->event = (Event){kind, port, run, detail};
}

Port *first_port(Engine *engine, int list) {
    /* Acquire: a port is whole before it is listed. */
    return atomic_load_explicit(&engine->ports[list], memory_order_acquire);
}

/* The port's link, if it can be used in that direction now. Asks for one that is not open. */
Link *port_link(Engine *engine, Port *port, int direction) {
    /* Acquire: a link is whole before it is attached. */
    Link *link = atomic_load_explicit(&port->link, memory_order_acquire);
    if (link && !(port->broken & direction) && !engine->event.kind)
        return link;
    port->wants |= direction;
    if (!link && !port->requested && !engine->event.kind) {
        port->requested = true;
        raise_event(engine, EVENT_NEEDS_LINK, port, NULL, 0);
    }
    return NULL;
}

/* Note the outcome of an operation on the port's link; true if it was done.
 * A break is no event: the run just stalls, until the control plane says why the peer is gone. */
bool port_did(Engine *engine, Port *port, int direction, LinkStatus status) {
    if (status == LINK_DONE || status == LINK_HELD_UP) {
        port->wants &= ~direction;
        return status == LINK_DONE;
    }
    port->wants |= direction;
    if (status == LINK_BROKEN)
        port->broken |= direction;
    if (status == LINK_NEEDS_MAPPING) /* Relaxed: `port_link` has acquired it. */
        raise_event(engine, EVENT_NEEDS_MAPPING, port, NULL,
                    atomic_load_explicit(&port->link, memory_order_relaxed)->wanted_segment);
    return false;
}

Message message_from(const Run *run, Region region, const char *payload, Header header) {
    Message message = {.header = header, .payload = payload, .way = run->method & ~BYPASS_CACHE};
    if (message.way == WAY_MAPPED) {
        if (region <= REGION_TARGET) {
            message.segment_id = run->buffers[region].segment_id;
            message.segment_start = run->buffers[region].segment_start;
        }
        if (!message.segment_id)
            message.way = WAY_STAGED;
    }
    return message;
}
