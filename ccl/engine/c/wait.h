/* A thread that waits for runs, and meanwhile drives those of their engines that nobody else does.
 */
#ifndef CCL_WAIT_H
#define CCL_WAIT_H

#include "engine.h"

typedef enum {
    UNTIL_ALL,  /* Of the runs are over. */
    UNTIL_ANY,  /* Of them is. */
    UNTIL_IDLE, /* The engines have no runs left. */
} Goal;

typedef struct {
    Engine *engine;
    bool driving;
} Role;

typedef struct {
    Goal goal;
    Run **runs;
    size_t n_runs, n_known_over;
    Role *roles;
    size_t n_roles, n_driving;
    double timeout_s;
    int64_t deadline_ns, tick_ns, idle_since_ns; /* Each is 0 until it is needed. */
} Waiter;

typedef enum { WAIT_OVER, WAIT_TICK, WAIT_NEEDS_GIL } WaitOutcome;

/* idle.c, without the GIL */
bool is_busy(Engine *);
bool wait_is_over(Waiter *);
bool linger(const Engine *, unsigned n_waits);
WaitOutcome drive(Waiter *);
void wake_followers(void);
void await_retirement(Engine *, uint64_t n_seen);

/* wait.c, with it. 1 when the goal is reached, 0 at the timeout, -1 with an exception. */
int wait_until(Waiter *);
int complete(Run *); /* Submit a new run, note its caller, and wait for it. */
void abort_engine(Engine *);

#endif
