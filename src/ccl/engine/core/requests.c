/* The protocol of a window, between ranks that cannot map each other's memory.
 *
 * A rank serves each peer's requests in order, straight from and into its part. After a request
 * that has a reply, its sender makes no other until that has come. So a rank owes each peer one
 * reply at most, and never has to stop reading. */
#include "window.h"

/* In a request, the header's word is the offset in bytes, and its signature the operand. */
typedef enum {
    PUT = ACCESS_PUT,       /* Operand: 1 if a signal follows these bytes. */
    GET = ACCESS_GET,       /* Operand: the length. A flush gets no bytes. */
    ADD_32 = ACCESS_ADD_32, /* Operand: the value. */
    ADD_64 = ACCESS_ADD_64,
    REPLY,
} MessageKind;

/* ---- Writing ---- */

static bool compose(Engine *engine, Port *port, Part *part) {
    Message *outgoing = &port->exchange.outgoing;
    if (part->owes_reply) {
        Header header = {.kind = REPLY, .nbytes = min_size(part->reply_bytes, DATA_BYTES)};
        *outgoing = (Message){.header = header, .payload = part->reply};
        return true;
    }
    Run *run;
    while ((run = part->accesses.head) && run->access == ACCESS_GET && !run->nbytes &&
           !part->awaits_reply && !part->has_unconfirmed_puts)
        finish_access(engine, queue_pop(&part->accesses));
    if (!run || part->awaits_reply)
        return false;
    Header header = {.word = run->offset_bytes + run->done_bytes, .kind = run->access};
    part->has_unconfirmed_puts = run->access == ACCESS_PUT;
    if ((part->awaits_reply = run->access != ACCESS_PUT)) {
        header.signature = run->access == ACCESS_GET ? run->nbytes : run->value;
        *outgoing = (Message){.header = header};
        return true;
    }
    size_t rest_bytes = run->nbytes - run->done_bytes;
    header.nbytes = min_size(rest_bytes, DATA_BYTES);
    if (!compose_payload(engine, port, run, header))
        return false;
    outgoing->header.signature = run->signals && outgoing->header.nbytes == rest_bytes;
    return true;
}

static void finish_writing(Engine *engine, Exchange *exchange, Part *part) {
    const Header *header = &exchange->outgoing.header;
    Run *run = part->accesses.head;
    if (header->kind == REPLY) {
        part->reply += header->nbytes;
        part->owes_reply = (part->reply_bytes -= header->nbytes);
    } else if (header->kind == PUT && (run->done_bytes += header->nbytes) == run->nbytes) {
        engine->n_streaming -= is_long(run);
        queue_push(&exchange->unflushed, queue_pop(&part->accesses));
    }
}

/* After such a message the other peers get a turn, and a caller lets go of the GIL. */
static bool ends_turn(Engine *engine, Port *port, const Header *header) {
    if (header->nbytes <= EAGER_BYTES)
        return false;
    count_progress(engine, port);
    engine->n_spins_left = 0;
    return true;
}

void write_requests(Engine *engine, Port *port) {
    Exchange *exchange = &port->exchange;
    Part *part = part_of(engine, port);
    for (int n_written = 0; n_written < MOST_MESSAGES_PER_PASS; n_written++) {
        if (!(exchange->writing || (exchange->writing = compose(engine, port, part))) ||
            !send_outgoing(engine, port))
            break;
        finish_writing(engine, exchange, part);
        if (ends_turn(engine, port, &exchange->outgoing.header))
            break;
    }
    flush_exchange(engine, port);
}

/* ---- Reading ---- */

/* The origin has checked all this, but only we can keep it out of our other memory. */
static bool is_sound(const Part *own, const Part *part, const Link *link) {
    const Header *header = &link->header;
    const Run *run = part->accesses.head;
    size_t width_bytes = header->kind == ADD_32 ? 4 : 8;
    switch (header->kind) {
    case PUT:
        return lies_within(own, header->word, header->nbytes);
    case GET:
        return !header->nbytes && lies_within(own, header->word, header->signature);
    case ADD_32:
    case ADD_64:
        return !header->nbytes && lies_within(own, header->word, width_bytes) &&
               ((uintptr_t)own->data + header->word) % width_bytes == 0;
    case REPLY:
        return part->awaits_reply && link->unread_bytes <= run->nbytes - run->done_bytes;
    default:
        return false;
    }
}

static LinkStatus read_some(Link *link, const Part *own, Part *part) {
    const Header *header = &link->header;
    if (!link->unread_bytes)
        return link->ops->consume(link, 0);
    if (header->kind == REPLY)
        return read_into_target(link, part->accesses.head);
    char *target = own->data + header->word + header->nbytes - link->unread_bytes;
    return link->ops->read(link, &(Target){.start = target}, &(size_t){0});
}

static void finish_reading(Engine *engine, Port *port, Part *part, const Header *header) {
    Window *window = engine->window;
    if (header->kind == REPLY) {
        if (!(part->awaits_reply = part->accesses.head->done_bytes < part->accesses.head->nbytes))
            finish_access(engine, queue_pop(&part->accesses));
        return;
    }
    char *at = window->own->data + header->word;
    part->is_asking = true;
    part->owes_reply = header->kind != PUT;
    atomic_thread_fence(memory_order_seq_cst); /* Each access takes effect before the next. */
    if (header->kind == GET) {
        part->reply = at;
        part->reply_bytes = header->signature;
    } else if (header->kind != PUT) {
        part->old_value = fetch_add(at, (Access)header->kind, header->signature);
        part->reply = (const char *)&part->old_value;
        part->reply_bytes = sizeof part->old_value;
    } else if (header->signature) {
        give_signal(&window->counters[port->peer]);
    }
}

/* True if a whole message was read. */
static bool read_message(Engine *engine, Port *port, Part *part) {
    const Part *own = engine->window->own;
    Link *link = port_link(engine, port, WANT_READ);
    if (!link || !port_did(engine, port, WANT_READ, link->ops->peek(link)))
        return false;
    if (part->owes_reply && link->header.kind != REPLY)
        return false; /* The last reply has left, and the link is about to say so. */
    if (!is_sound(own, part, link)) {
        raise_event(engine, EVENT_BAD_REQUEST, port, NULL, link->header.word);
        return false;
    }
    do {
        if (!port_did(engine, port, WANT_READ, read_some(link, own, part)))
            return false;
        engine->n_moves++;
        port->dirty = true;
        if (link->receiving)
            count_progress(engine, port);
    } while (link->receiving);
    finish_reading(engine, port, part, &link->header);
    return true;
}

void read_requests(Engine *engine, Port *port) {
    Part *part = part_of(engine, port);
    for (int n_read = 0; n_read < MOST_MESSAGES_PER_PASS && read_message(engine, port, part);) {
        const Header *header = &link_of(port)->header;
        bool is_awaited = header->kind != PUT || header->signature; /* So look no further now. */
        n_read =
            ends_turn(engine, port, header) || is_awaited ? MOST_MESSAGES_PER_PASS : n_read + 1;
    }
    if (port->dirty && !part->data)
        write_requests(engine, port);
}
