/* The protocol of sends and receives, on links of their own.
 *
 * A small message goes at once (EAGER) while the sender has credit, and waits at the receiver if
 * it is early. Any other is first an OFFER; the matching receive answers with a GRANT, and only
 * then does its DATA follow. So the receiver can always empty the link, which is why one tag never
 * blocks another, and what it holds for a peer is bounded by that peer's credit.
 *
 * The data of a long send to a network peer takes other links (stripes.c).
 *
 * Before an array of another dtype or shape than the last comes its DESCRIPTION. */
#include "exchange.h"
#include "match.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

typedef enum {
    EAGER = 1, /* word: the tag. */
    OFFER,     /* word: the tag; payload: the length and a ticket. */
    GRANT,     /* word: the ticket. */
    DATA,      /* The next part of the oldest send that was granted. */
    CREDIT,    /* word: how many bytes of credit come back. */
    DESCRIPTION,
} MessageKind;

enum {
    PROMISED_BYTES = 512 << 10, /* While the receiver holds less, the sender has credit. */
    RETURNED_BYTES = 256 << 10, /* Credit comes back once this much is owed. */
    CREDIT_PER_MESSAGE_BYTES = 128,
    CREDIT_BYTES = PROMISED_BYTES + RETURNED_BYTES + EAGER_BYTES + CREDIT_PER_MESSAGE_BYTES,
    MOST_DESCRIPTION_BYTES = 64 << 20,
};

/* ---- Receives and probes ---- */

/* Tell a receive or a probe of its message. */
static bool note_message(Engine *engine, Run *run, Port *port, const Header *header,
                         const Arrival *description) {
    port->exchange.n_runs += !run->port;
    run->port = port;
    run->found_tag = header->word;
    /* Relaxed: before the run is retired, it is only shown to people. */
    atomic_store_explicit(&run->sender, port->peer, memory_order_relaxed);
    if (!run->wants_description || !description || header->signature == PICKLE_SIGNATURE)
        return true;
    run->description_bytes = description->header.nbytes;
    if ((run->owned[REGION_SOURCE] = allocate_bytes(run->description_bytes)))
        run->description =
            memcpy(run->owned[REGION_SOURCE], description->payload, run->description_bytes);
    else
        raise_event(engine, EVENT_NO_MEMORY, port, run, run->description_bytes);
    return run->description;
}

/* Give a receive room for its message. If they do not fit, Python fails the communicator. */
static bool accept(Engine *engine, Run *receive, uint64_t signature, size_t nbytes) {
    bool has_room = receive->fit != FIT_ANY_LENGTH && nbytes <= receive->nbytes;
    bool fits = receive->fit == FIT_EXACTLY  ? nbytes == receive->nbytes
                : receive->fit == FIT_PARTLY ? has_room
                                             : true;
    if (!fits || (receive->takes_any_dtype ? signature == PICKLE_SIGNATURE
                                           : signature != receive->signature)) {
        raise_event(engine, EVENT_MISMATCH, receive->port, receive, mix(signature, nbytes));
        return false;
    }
    receive->nbytes = nbytes;
    if (has_room)
        return true;
    receive->buffers[REGION_TARGET] = (Buffer){.data = allocate_bytes(nbytes)};
    if ((receive->owned[REGION_TARGET] = receive->buffers[REGION_TARGET].data))
        return true;
    raise_event(engine, EVENT_NO_MEMORY, receive->port, receive, nbytes);
    return false;
}

static void finish_eager(Engine *engine, Run *receive) {
    receive->port->exchange.owed_bytes += receive->nbytes + CREDIT_PER_MESSAGE_BYTES;
    finish_message(engine, receive, RUN_DONE);
}

/* The length of the message, and of an offer its ticket. */
static size_t read_offer(const Arrival *arrival, uint64_t *ticket) {
    uint64_t offer[2] = {arrival->header.nbytes};
    if (arrival->header.kind == OFFER)
        memcpy(offer, arrival->payload, sizeof offer);
    *ticket = offer[1];
    return offer[0];
}

static void deliver(Engine *engine, Arrival *arrival, Run *receive) {
    const Header *header = &arrival->header;
    if (note_message(engine, receive, arrival->port, header, arrival->description) &&
        accept(engine, receive, header->signature, read_offer(arrival, &receive->ticket))) {
        if (header->kind == OFFER) {
            queue_push(&receive->port->exchange.to_grant, receive);
            engine->n_streaming += is_long(receive);
            count_progress(engine, arrival->port);
        } else {
            store_in_target(receive, arrival->payload, header->nbytes);
            finish_eager(engine, receive);
        }
    }
    free_arrival(arrival);
}

/* End a probe. False if the message is no longer there for others. */
static bool show(Engine *engine, Arrival *arrival, Run *probe) {
    bool reserves = probe->fit == FIT_RESERVING;
    if (!note_message(engine, probe, arrival->port, &arrival->header, arrival->description))
        return false;
    probe->nbytes = read_offer(arrival, &probe->ticket);
    if (reserves && !reserve_arrival(&engine->matcher, arrival)) {
        raise_event(engine, EVENT_NO_MEMORY, NULL, probe, sizeof(Bucket));
        free_arrival(arrival);
        return false;
    }
    probe->ticket = arrival->tag;
    finish_message(engine, probe, RUN_DONE);
    return !reserves;
}

static void take_queued(Engine *engine, Arrival *arrival, Run *receive) {
    Port *port = arrival->port;
    forget_arrival(&engine->matcher, arrival);
    deliver(engine, arrival, receive);
    if (port->exchange.owed_bytes >= RETURNED_BYTES) /* This may be the last call for long. */
        write_messages(engine, port);
}

static void post_receive(Engine *engine, Run *run) {
    Arrival *arrival = find_arrival(&engine->matcher, run);
    if (!arrival && run->is_poll) {
        advance_messages(engine, true);
        arrival = find_arrival(&engine->matcher, run);
    }
    if (run->autotuner) /* All methods agree on whether to bypass the cache. */
        run->method = run->autotuner->methods[0];
    if (was_cancelled_early(run))
        finish_message(engine, run, RUN_CANCELLED);
    else if (arrival && is_probe(run))
        show(engine, arrival, run);
    else if (arrival)
        take_queued(engine, arrival, run);
    else if (run->is_poll)
        finish_message(engine, run, RUN_DONE);
    else if (!keep_receive(&engine->matcher, run))
        raise_event(engine, EVENT_NO_MEMORY, NULL, run, sizeof(Bucket));
}

OFF_PATH void post_message(Engine *engine, Run *run) {
    engine->n_messages++;
    if (run->port)
        run->port->exchange.n_runs++;
    if (run->kind == RUN_RECEIVE)
        post_receive(engine, run);
    else if (run->copies_source && !copy_source(run, run->nbytes))
        raise_event(engine, EVENT_NO_MEMORY, NULL, run, run->nbytes);
    else
        queue_push(&run->port->exchange.to_offer, run);
}

OFF_PATH void withdraw_receive(Engine *engine, Run *run) {
    forget_receive(&engine->matcher, run);
    finish_message(engine, run, RUN_CANCELLED);
}

/* ---- Reading ---- */

static bool take_grant(Engine *engine, Port *port, uint64_t ticket) {
    IndexKey key = {port->peer, ticket};
    Node *node = index_first(&engine->offered, key);
    if (!node)
        return false;
    index_remove(&engine->offered, key, node);
    Run *send = CONTAINER_OF(node, Run, node);
    Exchange *exchange = &port->exchange;
    queue_push(is_striped(port, send) ? &exchange->striped[WANT_WRITE] : &exchange->to_stream,
               send);
    engine->n_streaming += is_long(send);
    count_progress(engine, port);
    return true;
}

/* Act on a header, or decide where its payload goes. False if it breaks the protocol. */
static bool route(Engine *engine, Port *port, const Header *header) {
    Exchange *exchange = &port->exchange;
    Run *run;
    switch (header->kind) {
    case CREDIT:
        exchange->used_bytes -= min_size(header->word, exchange->used_bytes);
        return !header->nbytes;
    case GRANT:
        return !header->nbytes && take_grant(engine, port, header->word);
    case DATA:
        run = exchange->receiver = exchange->granted.head;
        return run && header->nbytes <= run->nbytes - run->done_bytes;
    case EAGER:
        if (header->nbytes > EAGER_BYTES || header->word > INT64_MAX)
            return false;
        if ((run = exchange->receiver = take_receive(&engine->matcher, port->peer, header->word))) {
            if (note_message(engine, run, port, header, exchange->description))
                accept(engine, run, header->signature, header->nbytes);
            return true;
        }
        break;
    case OFFER:
        if (header->nbytes != sizeof exchange->offer || header->word > INT64_MAX)
            return false;
        break;
    case DESCRIPTION:
        if (!header->nbytes || header->nbytes > MOST_DESCRIPTION_BYTES)
            return false;
        break;
    default:
        return false;
    }
    if ((exchange->arrival = malloc(sizeof(Arrival) + header->nbytes)))
        *exchange->arrival =
            (Arrival){.port = port, .header = *header, .tag = header->word, .n_users = 1};
    else
        raise_event(engine, EVENT_NO_MEMORY, port, NULL, header->nbytes);
    return true;
}

static LinkStatus read_some(Link *link, Exchange *exchange) {
    if (!link->unread_bytes)
        return link->ops->consume(link, 0);
    if (exchange->receiver)
        return read_into_target(link, exchange->receiver);
    size_t done_bytes = link->header.nbytes - link->unread_bytes;
    return link->ops->read(link, &(Target){.start = exchange->arrival->payload + done_bytes},
                           &(size_t){0});
}

static void match_arrival(Engine *engine, Arrival *arrival) {
    Matcher *matcher = &engine->matcher;
    Port *port = arrival->port;
    if ((arrival->description = port->exchange.description))
        arrival->description->n_users++;
    Run *run = take_receive(matcher, port->peer, arrival->tag);
    if (run) {
        deliver(engine, arrival, run);
    } else if (keep_arrival(matcher, arrival)) {
        while ((run = take_probe(matcher, port->peer, arrival->tag)) &&
               show(engine, arrival, run)) {
        }
    } else {
        raise_event(engine, EVENT_NO_MEMORY, port, NULL, sizeof(Bucket));
        free_arrival(arrival);
    }
}

static void finish_reading(Engine *engine, Port *port, MessageKind kind) {
    Exchange *exchange = &port->exchange;
    Run *run = exchange->receiver;
    Arrival *arrival = exchange->arrival;
    exchange->receiver = NULL;
    exchange->arrival = NULL;
    exchange->n_arrived += kind == EAGER || kind == OFFER;
    if (kind == DESCRIPTION) {
        free_arrival(exchange->description);
        exchange->description = arrival;
    } else if (arrival) {
        match_arrival(engine, arrival);
    } else if (run && kind == EAGER) {
        finish_eager(engine, run);
    } else if (run && run->done_bytes == run->nbytes) {
        engine->n_streaming -= is_long(run);
        finish_message(engine, queue_pop(&exchange->granted), RUN_DONE);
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
        if (port->exchange.receiver && (link->receiving || link->header.kind == DATA))
            count_progress(engine, port);
    } while (link->receiving);
    finish_reading(engine, port, link->header.kind);
    return true;
}

static bool is_listened_to(const Engine *engine, const Port *port) {
    return port->exchange.n_runs || engine->matcher.n_from_any;
}

/* With `unasked`, also take in what nobody waits for, so that the peer has room to write. */
static void read_messages(Engine *engine, Port *port, bool unasked) {
    Link *link = link_of(port); /* Only a sender asks for a link. */
    for (int n_read = 0; link && n_read < MOST_MESSAGES_PER_PASS; n_read++)
        if (!(unasked || is_listened_to(engine, port)) || !read_message(engine, port) ||
            link->header.kind == DATA) /* After this, the others and the driver get a turn. */
            return;
}

/* ---- Writing ---- */

static bool may_be_eager(const Engine *engine, const Run *send) {
    return !send->is_synchronous && engine->eager_bytes && send->nbytes <= engine->eager_bytes;
}

static bool has_credit(const Exchange *exchange, const Run *send) {
    return exchange->used_bytes + send->nbytes + CREDIT_PER_MESSAGE_BYTES <= CREDIT_BYTES;
}

static bool compose_eager(Engine *engine, Port *port, Run *run) {
    Exchange *exchange = &port->exchange;
    exchange->used_bytes += run->nbytes + CREDIT_PER_MESSAGE_BYTES;
    if (!compose_payload(engine, port, run, (Header){run->signature, run->tag, run->nbytes, EAGER}))
        return false;
    if (exchange->outgoing.way >= WAY_PULLED)
        exchange->outgoing.way = WAY_STAGED; /* Zero-copy would wait for the receiver. */
    return true;
}

static bool compose_offer(Engine *engine, Port *port, Run *run) {
    Exchange *exchange = &port->exchange;
    exchange->offer[0] = run->nbytes;
    exchange->offer[1] = ++exchange->n_offers;
    if (!index_push(&engine->offered, (IndexKey){port->peer, exchange->n_offers}, &run->node)) {
        raise_event(engine, EVENT_NO_MEMORY, port, run, sizeof(Bucket));
        return false;
    }
    Header header = {run->signature, run->tag, sizeof exchange->offer, OFFER};
    exchange->outgoing = (Message){.header = header, .payload = (char *)exchange->offer};
    queue_pop(&exchange->to_offer);
    return true;
}

static bool compose(Engine *engine, Port *port) {
    Exchange *exchange = &port->exchange;
    Run *run;
    /* Our ends of the stripes must be open before the sender can finish, and leave. */
    if ((run = exchange->to_grant.head) && (!is_striped(port, run) || open_stripes(engine, port))) {
        exchange->outgoing = (Message){.header = {.kind = GRANT, .word = run->ticket}};
        queue_push(is_striped(port, run) ? &exchange->striped[WANT_READ] : &exchange->granted,
                   queue_pop(&exchange->to_grant));
    } else if (exchange->owed_bytes >= RETURNED_BYTES) {
        exchange->outgoing = (Message){.header = {.kind = CREDIT, .word = exchange->owed_bytes}};
        exchange->owed_bytes = 0;
    } else if ((run = exchange->to_offer.head) && run->description &&
               run->description_key != exchange->description_key) {
        Header header = {.kind = DESCRIPTION, .nbytes = run->description_bytes};
        exchange->outgoing = (Message){.header = header, .payload = run->description};
        exchange->description_key = run->description_key;
    } else if (run) {
        if (may_be_eager(engine, run) && !has_credit(exchange, run))
            read_messages(engine, port, false); /* Some may have come back. */
        bool is_eager = may_be_eager(engine, run) && has_credit(exchange, run);
        return (is_eager ? compose_eager : compose_offer)(engine, port, run);
    } else if ((run = exchange->to_stream.head)) {
        size_t nbytes = min_size(run->nbytes - run->done_bytes, DATA_BYTES);
        return compose_payload(engine, port, run, (Header){.kind = DATA, .nbytes = nbytes});
    } else {
        return false;
    }
    return true;
}

static void finish_writing(Engine *engine, Port *port) {
    Exchange *exchange = &port->exchange;
    const Header *header = &exchange->outgoing.header;
    if (header->kind == DATA)
        count_progress(engine, port);
    else if (header->kind != EAGER)
        return;
    RunQueue *queue = header->kind == EAGER ? &exchange->to_offer : &exchange->to_stream;
    bool is_whole = (queue->head->done_bytes += header->nbytes) >= queue->head->nbytes;
    if (queue->head->autotuner)
        autotuner_end_tile(queue->head->autotuner, header->nbytes, is_whole);
    if (!is_whole)
        return;
    engine->n_streaming -= is_long(queue->head);
    queue_push(&exchange->unflushed, queue_pop(queue));
}

void write_messages(Engine *engine, Port *port) {
    Exchange *exchange = &port->exchange;
    for (int n_written = 0; n_written < MOST_MESSAGES_PER_PASS; n_written++) {
        if (!(exchange->writing || (exchange->writing = compose(engine, port))) ||
            !send_outgoing(engine, port))
            break;
        finish_writing(engine, port);
        if (exchange->outgoing.header.kind == DATA)
            break;
    }
    flush_exchange(engine, port);
}

HOT_PATH OFF_PATH void advance_messages(Engine *engine, bool thorough) {
    bool is_full = begin_pass(engine, thorough);
    Port *first = first_port(engine, MESSAGE_PORTS);
    for (Port *port = first; port; port = port->next) /* All peers get ours before we wait. */
        if (is_full || port->exchange.n_runs)
            write_messages(engine, port);
    for (Port *port = first; port; port = port->next) {
        read_messages(engine, port, thorough || (is_full && engine->n_messages));
        if (port->dirty)
            write_messages(engine, port);
        if (link_of(port) && port->n_stripes)
            advance_stripes(engine, port);
    }
}

void free_messages(Engine *engine) {
    free_matcher(&engine->matcher);
    index_clear(&engine->offered);
    FOR_EACH_PORT (port, engine) {
        free_arrival(port->exchange.arrival);
        free_arrival(port->exchange.description);
        free(port->exchange.packed);
        port->exchange = (Exchange){0};
    }
}
