/* What every use of a link has in common: it may be missing, full, empty or broken. */
#include "engine.h"

/* The first event stands until it has been served, unless a failure follows. A need that is not
 * heard now comes up again by itself. */
RARELY void raise_event(Engine *engine, EventKind kind, Port *port, Run *run, uint64_t detail) {
    if (!engine->event.kind || (kind >= FIRST_FAILURE && engine->event.kind < FIRST_FAILURE))
        engine->event = (Event){kind, port, run, detail};
}

/* The port's link, if it can be used in that direction now. Asks for one that is not open. */
Link *port_link(Engine *engine, Port *port, int direction) {
    Link *link = link_of(port);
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
    if (status == LINK_NEEDS_MAPPING)
        raise_event(engine, EVENT_NEEDS_MAPPING, port, NULL, link_of(port)->wanted_segment);
    return false;
}

Message message_from(const Run *run, Region region, const char *payload, Header header) {
    Message message = {.header = header, .payload = payload, .way = run->method & WAY_BITS};
    message.share = run->method & WRITE_ALL    ? SHARE_ALL
                    : run->method & WRITE_PART ? SHARE_PART
                                               : SHARE_NONE;
    message.copy = copy_into(run, REGION_SCRATCH);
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

Target target_at(const Run *run, Region region, char *start) {
    if (region != REGION_TARGET)
        return (Target){.start = start};
    const Buffer *buffer = &run->buffers[region];
    return (Target){start, buffer->segment_id, buffer->segment_start, copy_into(run, region)};
}
