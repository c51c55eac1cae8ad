/* A caller that waits for runs, and meanwhile drives those of their engines that it can. */
#ifndef CCL_WAIT_H
#define CCL_WAIT_H

#include "engine.h"

typedef struct {
    Engine *engine;
    bool is_held; /* If not, the waiter is one of its followers. */
} Role;

typedef struct {
    Run *const *runs;
    size_t n_runs, n_known_over;
    bool needs_all;
    Role *roles; /* One for each of their engines. */
    size_t n_roles, n_held;
    double timeout_s;
    int64_t deadline_ns, tick_ns, idle_since_ns; /* Each is 0 until it is needed. */
} Waiter;

typedef enum { WAIT_OVER, WAIT_TICK, WAIT_NEEDS_GIL } WaitOutcome;

bool wait_is_over(Waiter *);
WaitOutcome drive(Waiter *); /* It holds no role afterwards. */
void await_retirement(Engine *, uint64_t n_seen);

#endif
