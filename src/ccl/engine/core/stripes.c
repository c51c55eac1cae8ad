/* The data of a long send to a network peer, once it has been granted (messages.c).
 *
 * It is cut into a stripe for each channel, and each has a link of its own, since a network often
 * limits a single flow. Both ends cut it alike, from its length. */
#include "exchange.h"

#include <errno.h>

typedef struct {
    size_t next_byte, end_byte;
} Rest;

static Rest rest_of(const Port *port, const Port *stripe, const Run *run, int direction) {
    size_t stripe_bytes = even_chunk_elems(run->nbytes, port->n_stripes, 1);
    size_t first_byte = min_size((P2P_CHANNEL - 1 - stripe->channel) * stripe_bytes, run->nbytes);
    return (Rest){first_byte + stripe->exchange.stripe_done_bytes[direction],
                  min_size(first_byte + stripe_bytes, run->nbytes)};
}

bool open_stripes(Engine *engine, Port *port) {
    bool are_open = true;
    FOR_EACH_STRIPE (stripe, port)
        are_open &= link_of(stripe) || port_link(engine, stripe, WANT_READ);
    return are_open;
}

/* These two move at most one message, and are true once the stripe is done. Each stripe has its own
 * place in the run, and sets `done_bytes` to that for the functions of exchange.c. */

static bool write_stripe(Engine *engine, Port *port, Port *stripe, Run *run) {
    Exchange *exchange = &stripe->exchange;
    Rest rest = rest_of(port, stripe, run, WANT_WRITE);
    if (!exchange->writing && rest.next_byte < rest.end_byte) {
        run->done_bytes = rest.next_byte;
        Header header = {.nbytes = min_size(rest.end_byte - rest.next_byte, DATA_BYTES)};
        if (!(exchange->writing = compose_payload(engine, stripe, run, header)))
            return false;
    }
    uint64_t n_moves = engine->n_moves;
    if (exchange->writing && send_outgoing(engine, stripe)) {
        exchange->stripe_done_bytes[WANT_WRITE] += exchange->outgoing.header.nbytes;
        rest.next_byte += exchange->outgoing.header.nbytes;
    }
    if (engine->n_moves != n_moves)
        count_progress(engine, port);
    flush_exchange(engine, stripe);
    return rest.next_byte == rest.end_byte && !stripe->dirty;
}

static bool read_stripe(Engine *engine, Port *port, Port *stripe, Run *run) {
    Rest rest = rest_of(port, stripe, run, WANT_READ);
    if (rest.next_byte == rest.end_byte)
        return true;
    Link *link = port_link(engine, stripe, WANT_READ);
    if (!link || !port_did(engine, stripe, WANT_READ, link->ops->peek(link)))
        return false;
    if (!link->unread_bytes || link->unread_bytes > rest.end_byte - rest.next_byte)
        return port_did(engine, stripe, WANT_READ, link_break(link, EPROTO));
    run->done_bytes = rest.next_byte;
    if (!port_did(engine, stripe, WANT_READ, read_into_target(link, run)))
        return false;
    stripe->exchange.stripe_done_bytes[WANT_READ] += run->done_bytes - rest.next_byte;
    stripe->dirty = true; /* Without a flush, the peer may not notice that it has room. */
    flush_exchange(engine, stripe);
    engine->n_moves++;
    count_progress(engine, port);
    return run->done_bytes == rest.end_byte;
}

static void advance_first(Engine *engine, Port *port, int direction) {
    RunQueue *queue = &port->exchange.striped[direction];
    if (!queue->head)
        return;
    bool is_done = true;
    FOR_EACH_STRIPE (stripe, port)
        is_done &= (direction == WANT_WRITE ? write_stripe : read_stripe)(engine, port, stripe,
                                                                          queue->head);
    if (!is_done)
        return;
    FOR_EACH_STRIPE (stripe, port)
        stripe->exchange.stripe_done_bytes[direction] = 0;
    queue->head->done_bytes = queue->head->nbytes;
    engine->n_streaming--;
    finish_message(engine, queue_pop(queue), RUN_DONE);
}

void advance_stripes(Engine *engine, Port *port) {
    advance_first(engine, port, WANT_WRITE);
    advance_first(engine, port, WANT_READ);
    /* A peer may leave while its stripes are on their way. That must not fail the receive. */
    if (port->exchange.striped[WANT_READ].head)
        port->wants &= ~(port->broken & WANT_READ);
}
