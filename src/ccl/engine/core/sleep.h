/* Sleeping until something happens on the links of some engines.
 *
 * The driver arms an engine, makes one more thorough pass, and only then sleeps. A peer fences and
 * reads the link's flag after it writes, so either that pass sees its message or it rings. */
#ifndef CCL_SLEEP_H
#define CCL_SLEEP_H

#include "engine.h"

enum {
    SPIN_NS = 20 * 1000,
    NAP_NS = 1000 * 1000,       /* For when nothing would end the sleep. */
    TICK_NS = 50 * 1000 * 1000, /* How often Python gets to see signals, deadlines and stalls. */
};

/* All zeros is an empty one. Any other must be slept on, or given up. */
typedef struct {
    struct pollfd *fds;
    size_t n_fds, capacity;
    bool is_incomplete;
    enum { DOORBELL_UNWANTED, DOORBELL_WATCHED, DOORBELL_RINGING } doorbell_state;
    int doorbell;
} PollSet;

/* For the driver. */
void arm(PollSet *, Engine *);
void disarm(Engine *);
void poll_engine(PollSet *, Engine *);

void poll_descriptor(PollSet *, struct pollfd);
/* These two empty the set. A negative span has no end. False if a signal ended the sleep. */
bool sleep_on(PollSet *, int64_t span_ns);
void give_up(PollSet *);
void forget_sleepers(void); /* In a forked child. */

static inline void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* False, at once, if the driver may not wait here any longer. */
static inline bool spin(Engine *engine) {
    if (!engine->n_spins_left)
        return false;
    engine->n_spins_left--;
    relax();
    return true;
}

#endif
