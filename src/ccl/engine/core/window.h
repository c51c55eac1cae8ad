/* A window: memory on each rank that the others reach. It has an engine of its own, whose sends are
 * *accesses* to that memory, and whose receives are waits for signals. */
#ifndef CCL_WINDOW_H
#define CCL_WINDOW_H

#include <stdalign.h>

#include "exchange.h"

/* How many signals one rank has ever given another. It lies in the latter's shared memory. */
typedef struct {
    alignas(64) _Atomic uint64_t n_signals;
    atomic_bool is_closed; /* The latter has left. It orders nothing. */
} Counter;

/* One rank's part of the window, and this rank's dealings with it. */
typedef struct {
    /* Fixed. The two pointers are NULL unless that rank's memory is mapped here. */
    char *data;
    size_t nbytes;
    Counter *counter; /* Of our signals to it. */

    /* The driver's. */
    RunQueue accesses, waits;
    uint64_t n_used_signals;
    bool has_unconfirmed_puts, awaits_reply;
    bool is_asking;  /* It has sent a request lately, so another may follow. */
    bool owes_reply; /* Of the bytes below. */
    const char *reply;
    size_t reply_bytes;
    uint64_t old_value;
} Part;

struct Window {
    bool outlives_rank; /* Those that map its memory may go on when this rank has left. */
    Part *own;
    Counter *counters; /* Of the signals to this rank, by sender. */
    Part parts[];      /* By rank. */
};

static inline Part *part_of(Engine *engine, const Port *port) {
    return &engine->window->parts[port->peer];
}

static inline bool lies_within(const Part *part, uint64_t offset_bytes, uint64_t nbytes) {
    return offset_bytes <= part->nbytes && nbytes <= part->nbytes - offset_bytes;
}

static inline void give_signal(Counter *counter) {
    /* Release: the puts before it are visible to whoever has seen the count. */
    atomic_fetch_add_explicit(&counter->n_signals, 1, memory_order_release);
}

/* Sequentially consistent, so that programs can build locks from it. */
static inline uint64_t fetch_add(char *at, Access access, uint64_t value) {
    return access == ACCESS_ADD_32 ? atomic_fetch_add((_Atomic uint32_t *)at, value)
                                   : atomic_fetch_add((_Atomic uint64_t *)at, value);
}

static inline void finish_access(Engine *engine, Run *run) {
    engine->n_streaming -= is_long(run);
    finish_message(engine, run, RUN_DONE);
}

/* window.c */
void post_in_window(Engine *, Run *);
void close_window(Engine *);
void withdraw_wait(Engine *, Run *);
void advance_window(Engine *, bool thorough);

/* requests.c */
void write_requests(Engine *, Port *);
void read_requests(Engine *, Port *);

#endif
