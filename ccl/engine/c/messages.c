/* Sends and receives, matched by peer and tag, on links of their own.
 *
 * A small message goes at once (EAGER) while the sender has credit, and waits at the receiver if
 * it is early. Any other is first an OFFER; the matching receive answers with a GRANT, and only
 * then does its DATA follow. So the receiver can always empty the link, which is why one tag never
 * blocks another, and what it holds for a peer is bounded by that peer's credit. */
#include "engine.h"

typedef enum {
    EAGER = 1, /* word: the tag. */
    OFFER,     /* word: the tag; payload: the length and a ticket. */
    GRANT,     /* word: the ticket. */
    DATA,      /* The next part of the oldest send that was granted. */
    CREDIT,    /* word: how many bytes of credit come back. */
} MessageKind;

enum {
    EAGER_BYTES = 64 << 10,
    CREDIT_BYTES = 512 << 10,
    CREDIT_PER_MESSAGE_BYTES = 128,
    DATA_BYTES = 1 << 20,
    PACKED_BYTES = 128 << 10,
};

/* An EAGER or an OFFER that came before its receive. */
struct Arrival {
    Arrival *next;
    Port *port;
    Header header;
    alignas(8) char payload[];
};

static void finish(Engine *engine, Run *run, RunState state) {
    engine->n_live_messages--;
    retire(engine, run, state);
}

/* ---- Matching ---- */

static bool matches(const Run *receive, const Port *port, const Header *header) {
    int peer = receive->plan->peer;
    return receive->tag == header->word && (peer == ANY_PEER || peer == port->peer);
}

static bool claim(Run *receive) {
    int expected = UNCLAIMED; /* Relaxed: it orders nothing, and only picks one winner. */
    return atomic_compare_exchange_strong_explicit(&receive->claim, &expected, CLAIMED_BY_MATCH,
                                                   memory_order_relaxed, memory_order_relaxed);
}

static Run *take_posted(Engine *engine, const Port *port, const Header *header) {
    for (Run *previous = NULL, *run = engine->posted.head; run; previous = run, run = run->next)
        if (matches(run, port, header) && claim(run))
            return queue_take(&engine->posted, previous);
    return NULL;
}

/* Tie a receive to a message. If they do not fit, Python fails the communicator. */
static bool accept(Engine *engine, Run *receive, Port *port, uint64_t signature, size_t nbytes) {
    const Plan *plan = receive->plan;
    bool any_length = plan->kind == PLAN_RECEIVE_BYTES;
    receive->peer = port->peer;
    if (signature != plan->hash || (!any_length && nbytes != receive->nbytes)) {
        raise_event(engine, EVENT_MISMATCH, port, receive, signature);
        return false;
    }
    if (any_length) {
        receive->nbytes = nbytes;
        receive->buffers[REGION_TARGET].data = receive->owned_bytes = malloc(nbytes ? nbytes : 1);
        if (!receive->owned_bytes) {
            raise_event(engine, EVENT_NO_MEMORY, port, receive, nbytes);
            return false;
        }
    }
    return true;
}

static void store(Run *receive, const char *bytes, size_t nbytes) {
    layout_unpack(&receive->plan->layouts[REGION_TARGET], receive->buffers[REGION_TARGET].data,
                  receive->done_bytes, bytes, nbytes);
    receive->done_bytes += nbytes;
}

static void finish_eager(Engine *engine, Port *port, Run *receive) {
    port->exchange.owed_bytes += receive->nbytes + CREDIT_PER_MESSAGE_BYTES;
    finish(engine, receive, RUN_DONE);
}

static void deliver(Engine *engine, Arrival *arrival, Run *receive) {
    Port *port = arrival->port;
    const Header *header = &arrival->header;
    uint64_t offer[2] = {header->nbytes};
    if (header->kind == OFFER)
        memcpy(offer, arrival->payload, sizeof offer);
    if (accept(engine, receive, port, header->signature, offer[0])) {
        if (header->kind == OFFER) {
            receive->ticket = offer[1];
            queue_push(&port->exchange.to_grant, receive);
        } else {
            store(receive, arrival->payload, header->nbytes);
            finish_eager(engine, port, receive);
        }
    }
    free(arrival);
}

void post_message(Engine *engine, Run *run) {
    engine->n_live_messages++;
    if (run->trial) /* For a receive: all methods agree on whether to bypass the cache. */
        run->method = run->trial->methods[0];
    if (run->plan->kind == PLAN_SEND) {
        queue_push(&run->plan->port->exchange.to_offer, run);
        return;
    }
    for (Arrival **slot = &engine->arrivals, *arrival; (arrival = *slot); slot = &arrival->next) {
        if (!matches(run, arrival->port, &arrival->header))
            continue;
        if (!claim(run))
            break;
        if (!(*slot = arrival->next))
            engine->arrivals_end = slot;
        deliver(engine, arrival, run);
        return;
    }
    /* Relaxed: a cancel that this misses sets `cancelling` afterwards. */
    if (atomic_load_explicit(&run->claim, memory_order_relaxed) == CLAIMED_BY_CANCEL)
        finish(engine, run, RUN_CANCELLED);
    else
        queue_push(&engine->posted, run);
}

static void drop_cancelled(Engine *engine) {
    for (Run *previous = NULL, *run = engine->posted.head, *next; run; run = next) {
        next = run->next;
        /* Relaxed: our caller has acquired `cancelling`. */
        if (atomic_load_explicit(&run->claim, memory_order_relaxed) == CLAIMED_BY_CANCEL)
            finish(engine, queue_take(&engine->posted, previous), RUN_CANCELLED);
        else
            previous = run;
    }
}

/* ---- Reading ---- */

static bool take_grant(Exchange *exchange, uint64_t ticket) {
    for (Run *previous = NULL, *run = exchange->offered.head; run; previous = run, run = run->next)
        if (run->ticket == ticket) {
            queue_push(&exchange->to_stream, queue_take(&exchange->offered, previous));
            return true;
        }
    return false;
}

/* Act on a header, or decide where its payload goes. False if it breaks the protocol. */
static bool route(Engine *engine, Port *port, const Header *header) {
    Exchange *exchange = &port->exchange;
    Run *run;
    switch (header->kind) {
    case CREDIT:
        exchange->borrowed_bytes -= min_size(header->word, exchange->borrowed_bytes);
        return !header->nbytes;
    case GRANT:
        return !header->nbytes && take_grant(exchange, header->word);
    case DATA:
        run = exchange->receiver = exchange->granted.head;
        return run && header->nbytes <= run->nbytes - run->done_bytes;
    case EAGER:
        if (header->nbytes > EAGER_BYTES)
            return false;
        if ((run = exchange->receiver = take_posted(engine, port, header))) {
            accept(engine, run, port, header->signature, header->nbytes);
            return true;
        }
        break;
    case OFFER:
        if (header->nbytes != sizeof exchange->offer)
            return false;
        break;
    default:
        return false;
    }
    if ((exchange->arrival = malloc(sizeof(Arrival) + header->nbytes)))
        *exchange->arrival = (Arrival){.port = port, .header = *header};
    else
        raise_event(engine, EVENT_NO_MEMORY, port, NULL, header->nbytes);
    return true;
}

static LinkStatus read_some(Link *link, Exchange *exchange) {
    Run *run = exchange->receiver;
    size_t nbytes = 0;
    if (!link->unread_bytes)
        return link->ops->consume(link, 0);
    if (!run) {
        size_t done_bytes = link->header.nbytes - link->unread_bytes;
        return link->ops->read(link, exchange->arrival->payload + done_bytes, &nbytes);
    }
    if (layout_is_plain(&run->plan->layouts[REGION_TARGET])) {
        char *target = run->buffers[REGION_TARGET].data + run->done_bytes;
        link->bypasses_cache = run->method & BYPASS_CACHE;
        LinkStatus status = link->ops->read(link, target, &nbytes);
        run->done_bytes += nbytes;
        return status;
    }
    const char *bytes;
    LinkStatus status = link->ops->view(link, &bytes, &nbytes);
    if (status != LINK_DONE)
        return status;
    store(run, bytes, nbytes);
    return link->ops->consume(link, nbytes);
}

static void finish_reading(Engine *engine, Port *port, MessageKind kind) {
    Exchange *exchange = &port->exchange;
    Run *run = exchange->receiver;
    Arrival *arrival = exchange->arrival;
    exchange->receiver = NULL;
    exchange->arrival = NULL;
    if (arrival && (run = take_posted(engine, port, &arrival->header))) {
        deliver(engine, arrival, run);
    } else if (arrival) {
        *engine->arrivals_end = arrival;
        engine->arrivals_end = &arrival->next;
    } else if (kind == EAGER) {
        finish_eager(engine, port, run);
    } else if (kind == DATA && run->done_bytes == run->nbytes) {
        finish(engine, queue_take(&exchange->granted, NULL), RUN_DONE);
    }
}

/* True if a whole message was read. */
static bool read_message(Engine *engine, Port *port) {
    Link *link = port_link(engine, port, WANT_READ);
    if (!link)
        return false;
    if (!link->receiving) {
        if (!port_did(engine, port, WANT_READ, link->ops->peek(link)))
            return false;
        if (!route(engine, port, &link->header))
            return port_did(engine, port, WANT_READ, link_break(link, EPROTO));
        if (engine->event.kind)
            return false;
    }
    do {
        if (!port_did(engine, port, WANT_READ, read_some(link, &port->exchange)))
            return false;
        engine->n_moves++;
        port->dirty = true;
    } while (link->receiving);
    finish_reading(engine, port, link->header.kind);
    return true;
}

/* ---- Writing ---- */

/* The next `header.nbytes` of a send, as a message. */
static bool compose_payload(Engine *engine, Port *port, Run *run, Header header) {
    Exchange *exchange = &port->exchange;
    const Layout *layout = &run->plan->layouts[REGION_SOURCE];
    const char *source = run->buffers[REGION_SOURCE].data;
    if (run->trial)
        run->method = trial_begin_tile(run->trial);
    if (layout_is_plain(layout)) {
        exchange->outgoing = message_from(run, REGION_SOURCE, source + run->done_bytes, header);
    } else if (exchange->packed || (exchange->packed = malloc(PACKED_BYTES))) {
        header.nbytes = min_size(header.nbytes, PACKED_BYTES);
        layout_pack(layout, source, run->done_bytes, exchange->packed, header.nbytes);
        exchange->outgoing = message_from(run, REGION_SCRATCH, exchange->packed, header);
    } else {
        raise_event(engine, EVENT_NO_MEMORY, port, run, PACKED_BYTES);
        return false;
    }
    if (header.kind == EAGER && exchange->outgoing.way >= WAY_PULLED)
        exchange->outgoing.way = WAY_STAGED; /* A loan would wait for the receiver. */
    return true;
}

static bool compose(Engine *engine, Port *port) {
    Exchange *exchange = &port->exchange;
    Run *run;
    if ((run = exchange->to_grant.head)) {
        exchange->outgoing = (Message){.header = {.kind = GRANT, .word = run->ticket}};
        queue_push(&exchange->granted, queue_take(&exchange->to_grant, NULL));
    } else if (exchange->owed_bytes >= CREDIT_BYTES / 2) {
        exchange->outgoing = (Message){.header = {.kind = CREDIT, .word = exchange->owed_bytes}};
        exchange->owed_bytes = 0;
    } else if ((run = exchange->to_offer.head)) {
        Header header = {run->plan->hash, run->tag, run->nbytes, EAGER};
        size_t cost_bytes = run->nbytes + CREDIT_PER_MESSAGE_BYTES;
        if (run->nbytes <= EAGER_BYTES && exchange->borrowed_bytes + cost_bytes <= CREDIT_BYTES) {
            exchange->borrowed_bytes += cost_bytes;
            return compose_payload(engine, port, run, header);
        }
        header.kind = OFFER;
        header.nbytes = sizeof exchange->offer;
        exchange->offer[0] = run->nbytes;
        exchange->offer[1] = run->ticket = ++exchange->n_offers;
        exchange->outgoing = (Message){.header = header, .payload = (char *)exchange->offer};
        queue_push(&exchange->offered, queue_take(&exchange->to_offer, NULL));
    } else if ((run = exchange->to_stream.head)) {
        size_t nbytes = min_size(run->nbytes - run->done_bytes, DATA_BYTES);
        return compose_payload(engine, port, run, (Header){.kind = DATA, .nbytes = nbytes});
    } else {
        return false;
    }
    return true;
}

static void finish_writing(Exchange *exchange) {
    const Header *header = &exchange->outgoing.header;
    if (header->kind != EAGER && header->kind != DATA)
        return;
    RunQueue *queue = header->kind == EAGER ? &exchange->to_offer : &exchange->to_stream;
    if (queue->head->trial)
        trial_end_tile(queue->head->trial, header->nbytes);
    if ((queue->head->done_bytes += header->nbytes) == queue->head->nbytes)
        queue_push(&exchange->unflushed, queue_take(queue, NULL));
}

/* True if a whole message was written. */
static bool write_message(Engine *engine, Port *port) {
    Exchange *exchange = &port->exchange;
    if (!exchange->writing && !(exchange->writing = compose(engine, port)))
        return false;
    Link *link = port_link(engine, port, WANT_WRITE);
    if (!link)
        return false;
    Message *message = &exchange->outgoing, before = *message;
    bool done = port_did(engine, port, WANT_WRITE, link->ops->send(link, message));
    if (done || message->begun != before.begun || message->sent_bytes != before.sent_bytes) {
        engine->n_moves++;
        port->dirty = true;
    }
    if (done) {
        exchange->writing = false;
        finish_writing(exchange);
    }
    return done;
}

static bool is_bulk(const Header *header) {
    return header->kind == DATA; /* After one of these, the others and the driver get a turn. */
}

static void write_messages(Engine *engine, Port *port) {
    Exchange *exchange = &port->exchange;
    while (write_message(engine, port) && !is_bulk(&exchange->outgoing.header)) {
    }
    Link *link = port->dirty ? port_link(engine, port, WANT_WRITE) : NULL;
    if (!link)
        return;
    LinkStatus status = link->ops->flush(link);
    if (status != LINK_DONE || !exchange->writing)
        port_did(engine, port, WANT_WRITE, status);
    port->dirty = status != LINK_DONE;
    while (!port->dirty && exchange->unflushed.head)
        finish(engine, queue_take(&exchange->unflushed, NULL), RUN_DONE);
}

/* A thorough pass, the last before sleep, also takes in what nobody has asked for yet. */
void advance_messages(Engine *engine, bool thorough) {
    /* Acquire: the claims of the cancels come before the flag. */
    if (atomic_load_explicit(&engine->cancelling, memory_order_relaxed) &&
        atomic_exchange_explicit(&engine->cancelling, false, memory_order_acquire))
        drop_cancelled(engine);
    if (!engine->n_live_messages && !thorough)
        return;
    for (Port *port = first_port(engine, MESSAGE_PORTS); port; port = port->next) {
        write_messages(engine, port);
        /* Acquire: as in `port_link`, which would ask for a link that only a sender needs. */
        Link *link = atomic_load_explicit(&port->link, memory_order_acquire);
        while (link && (engine->n_live_messages || thorough) && read_message(engine, port) &&
               !is_bulk(&link->header)) {
        }
        if (port->dirty)
            write_messages(engine, port);
    }
}

void free_messages(Engine *engine) {
    for (Arrival *arrival; (arrival = engine->arrivals); free(arrival))
        engine->arrivals = arrival->next;
    for (Port *port = first_port(engine, MESSAGE_PORTS); port; port = port->next) {
        free(port->exchange.arrival);
        free(port->exchange.packed);
        port->exchange = (Exchange){0};
    }
}
