#include "exchange.h"

#include <stdlib.h>

enum { PACKED_BYTES = 128 << 10 };

void finish_message(Engine *engine, Run *run, RunState state) {
    engine->n_messages--;
    if (run->port)
        run->port->exchange.n_runs--;
    retire(run, state);
}

void store_in_target(Run *run, const char *bytes, size_t nbytes) {
    const Buffer *target = &run->buffers[REGION_TARGET];
    layout_unpack(target->layout, target->data, run->done_bytes, bytes, nbytes);
    run->done_bytes += nbytes;
}

LinkStatus read_into_target(Link *link, Run *run) {
    size_t nbytes = 0;
    if (!run->buffers[REGION_TARGET].layout) {
        char *start = run->buffers[REGION_TARGET].data + run->done_bytes;
        Target target = target_at(run, REGION_TARGET, start);
        LinkStatus status = link->ops->read(link, &target, &nbytes);
        run->done_bytes += nbytes;
        return status;
    }
    const char *bytes;
    LinkStatus status = link->ops->view(link, &bytes, &nbytes);
    if (status != LINK_DONE)
        return status;
    store_in_target(run, bytes, nbytes);
    return link->ops->consume(link, nbytes);
}

bool compose_payload(Engine *engine, Port *port, Run *run, Header header) {
    Exchange *exchange = &port->exchange;
    const Buffer *source = &run->buffers[REGION_SOURCE];
    if (run->autotuner)
        run->method = autotuner_begin_tile(run->autotuner);
    if (!source->layout) {
        exchange->outgoing =
            message_from(run, REGION_SOURCE, source->data + run->done_bytes, header);
    } else if (source->layout->pieces && is_long(run)) { /* A short one may have to go whole. */
        size_t nbytes = header.nbytes;
        const char *piece = layout_locate(source->layout, run->done_bytes, &nbytes);
        header.nbytes = nbytes;
        exchange->outgoing = message_from(run, REGION_SCRATCH, piece, header);
    } else if (exchange->packed || (exchange->packed = malloc(PACKED_BYTES))) {
        header.nbytes = min_size(header.nbytes, PACKED_BYTES);
        layout_pack(source->layout, source->data, run->done_bytes, exchange->packed, header.nbytes);
        exchange->outgoing = message_from(run, REGION_SCRATCH, exchange->packed, header);
    } else {
        raise_event(engine, EVENT_NO_MEMORY, port, run, PACKED_BYTES);
        return false;
    }
    return true;
}

bool send_outgoing(Engine *engine, Port *port) {
    Link *link = port_link(engine, port, WANT_WRITE);
    if (!link)
        return false;
    Message *message = &port->exchange.outgoing, before = *message;
    bool done = port_did(engine, port, WANT_WRITE, link->ops->send(link, message));
    if (done || message->begun != before.begun || message->sent_bytes != before.sent_bytes) {
        engine->n_moves++;
        port->dirty = true;
        if (!done)
            count_progress(engine, port);
    }
    port->exchange.writing = !done;
    return done;
}

void flush_exchange(Engine *engine, Port *port) {
    Exchange *exchange = &port->exchange;
    Link *link = port->dirty ? port_link(engine, port, WANT_WRITE) : NULL;
    if (!link)
        return;
    LinkStatus status = link->ops->flush(link);
    if (status != LINK_DONE || !exchange->writing)
        port_did(engine, port, WANT_WRITE, status);
    port->dirty = status != LINK_DONE;
    while (!port->dirty && exchange->unflushed.head)
        finish_message(engine, queue_pop(&exchange->unflushed), RUN_DONE);
}
