/* What the two protocols on a port's link for messages have in common: that of sends and receives
 * (messages.c and stripes.c), and that of a window (requests.c). An engine speaks only one. */
#ifndef CCL_EXCHANGE_H
#define CCL_EXCHANGE_H

#include "engine.h"

enum {
    DATA_BYTES = 1 << 20, /* The most that one message carries. */
    MOST_MESSAGES_PER_PASS = 256,
    MIN_STRIPED_BYTES = 2 << 20,
};

/* Whether a caller that holds the GIL should leave it to a thread that does not. */
static inline bool is_long(const Run *run) {
    return run->nbytes > EAGER_BYTES;
}

/* Only a long transfer counts, for all calls with that peer: they may be waiting for the link.
 * Short messages hold up nothing, and a heartbeat must not keep a stalled call from timing out. */
static inline void count_progress(Engine *engine, Port *port) {
    engine->n_message_moves++;
    port->exchange.n_moves++;
}

/* Over TCP each look at a link is a system call, so most passes spare the idle ones. */
static inline bool begin_pass(Engine *engine, bool thorough) {
    enum { PASSES_PER_FULL_PASS = 16 };
    return thorough || ++engine->n_message_passes % PASSES_PER_FULL_PASS == 0;
}

void finish_message(Engine *, Run *, RunState);
void store_in_target(Run *, const char *bytes, size_t nbytes);
LinkStatus read_into_target(Link *, Run *);

/* Make the run's next `header.nbytes`, or fewer, the port's outgoing message. */
bool compose_payload(Engine *, Port *, Run *, Header);
bool send_outgoing(Engine *, Port *);  /* True once it is written whole. */
void flush_exchange(Engine *, Port *); /* That ends the runs in `unflushed`. */

/* ---- stripes.c ---- */

#define FOR_EACH_STRIPE(stripe, port)                                                              \
    for (Port *stripe = (port)->next_stripe; stripe; stripe = stripe->next_stripe)

static inline bool is_striped(const Port *port, const Run *run) {
    return port->n_stripes && run->nbytes >= MIN_STRIPED_BYTES;
}

bool open_stripes(Engine *, Port *); /* True once they all are. */
void advance_stripes(Engine *, Port *);

#endif
