/* A caller's waiting loop, without the GIL: advance, then spin, then yield, then sleep. */
#include "wait.h"

#include <sched.h>

#include "progress.h"
#include "sleep.h"

enum { YIELD_NS = 1000 * 1000, SPINS_PER_CLOCK_READ = 16, N_DOUBTED_YIELDS = 8 };

#define FOR_EACH_ROLE(role, waiter)                                                                \
    for (Role *role = (waiter)->roles; role < (waiter)->roles + (waiter)->n_roles; role++)

/* Sleep for a tick at most, until more than `n_seen` runs have been retired. */
void await_retirement(Engine *engine, uint64_t n_seen) {
    atomic_fetch_add(&engine->n_watchers, 1); /* Before the look; see role.c. */
    unsigned epoch = read_epoch();
    if (count_retired(engine) == n_seen && !is_stopped(engine))
        sleep_through(epoch, TICK_NS);
    atomic_fetch_sub(&engine->n_watchers, 1);
}

bool wait_is_over(Waiter *waiter) {
    if (!waiter->needs_all) {
        for (size_t i = 0; i < waiter->n_runs; i++)
            if (run_state(waiter->runs[i]) != RUN_PENDING)
                return true;
        return false;
    }
    while (waiter->n_known_over < waiter->n_runs &&
           run_state(waiter->runs[waiter->n_known_over]) != RUN_PENDING)
        waiter->n_known_over++;
    return waiter->n_known_over == waiter->n_runs;
}

/* ---- Roles. The counts of followers are sequentially consistent, as role.c says. ---- */

static void join_engines(Waiter *waiter) {
    waiter->n_held = 0;
    FOR_EACH_ROLE (role, waiter) {
        if ((role->is_held = take_over_role(role->engine)))
            waiter->n_held++;
        else
            atomic_fetch_add(&role->engine->n_followers, 1);
    }
}

static void take_free_role(Waiter *waiter, Role *role) {
    if ((role->is_held = try_role(role->engine, CALLER_DRIVES))) {
        waiter->n_held++;
        atomic_fetch_sub(&role->engine->n_followers, 1);
    }
}

static void leave_engines(Waiter *waiter) {
    FOR_EACH_ROLE (role, waiter) {
        if (role->is_held)
            release_role(role->engine);
        else
            atomic_fetch_sub(&role->engine->n_followers, 1);
        request_progress(role->engine, PROGRESS_SOON);
    }
}

/* ---- Passes ---- */

typedef enum { PASS_IDLE, PASS_MOVED, PASS_OVER, PASS_NEEDS_GIL } Pass;

static Pass make_pass(Waiter *waiter, bool thorough) {
    Pass pass = PASS_IDLE;
    FOR_EACH_ROLE (role, waiter) {
        Engine *engine = role->engine;
        if (!role->is_held) {
            take_free_role(waiter, role);
            if (!role->is_held)
                continue;
            pass = PASS_MOVED; /* It is not armed, so this must not be the last look. */
        }
        uint64_t n_moves = engine->n_moves;
        advance(engine, thorough);
        if (engine->event.kind)
            return PASS_NEEDS_GIL;
        if (engine->n_moves != n_moves)
            pass = PASS_MOVED;
    }
    if (wait_is_over(waiter))
        return PASS_OVER; /* Giving up the roles tells the others. */
    FOR_EACH_ROLE (role, waiter) {
        if (role->is_held)
            announce_retirements(role->engine);
    }
    return pass;
}

static bool sleep_on_links(Waiter *waiter, PollSet *set, int64_t span_ns) {
    /* Nothing there would wake us for another driver's work. */
    set->is_incomplete = waiter->n_held < waiter->n_roles;
    FOR_EACH_ROLE (role, waiter) {
        if (role->is_held && !is_stopped(role->engine))
            poll_engine(set, role->engine);
    }
    return sleep_on(set, span_ns);
}

static Pass doze(Waiter *waiter, int64_t span_ns) {
    PollSet set = {0};
    FOR_EACH_ROLE (role, waiter) {
        if (role->is_held)
            arm(&set, role->engine);
    }
    unsigned epoch = read_epoch();
    Pass pass = make_pass(waiter, true);
    if (pass == PASS_IDLE &&
        !(waiter->n_held ? sleep_on_links(waiter, &set, span_ns) : sleep_through(epoch, span_ns)))
        pass = PASS_NEEDS_GIL;
    give_up(&set);
    FOR_EACH_ROLE (role, waiter) {
        if (role->is_held)
            disarm(role->engine);
    }
    return pass;
}

/* Beside a process that computes, a yield costs a whole time slice, whereas a sleeper is woken at
 * once. So if that keeps happening this thread sleeps instead, for longer each time. Not for long
 * at first: the process may have been a peer, which is now ready for many small calls. */
static _Thread_local int64_t shuns_yields_until_ns;

static void yield(int64_t now) {
    static _Thread_local unsigned doubt; /* Each cheap yield takes one away. */
    static _Thread_local int64_t shunned_ns;
    sched_yield();
    int64_t lost_ns = now_ns() - now;
    if (lost_ns <= YIELD_NS) {
        doubt -= doubt > 0;
        return;
    }
    shunned_ns = doubt ? min_size(2 * shunned_ns + YIELD_NS, TICK_NS) : 0;
    shuns_yields_until_ns = now + lost_ns + shunned_ns;
    doubt = N_DOUBTED_YIELDS;
}

static void start_clocks(Waiter *waiter, int64_t now) {
    waiter->tick_ns = now + TICK_NS;
    if (!waiter->deadline_ns)
        waiter->deadline_ns = waiter->timeout_s < 1e9 ? now + waiter->timeout_s * 1e9 : INT64_MAX;
    if (waiter->deadline_ns < waiter->tick_ns)
        waiter->tick_ns = waiter->deadline_ns;
}

static WaitOutcome make_passes(Waiter *waiter) {
    bool is_crowded = false;
    FOR_EACH_ROLE (role, waiter) {
        is_crowded |= role->engine->is_crowded;
    }
    Pass pass = make_pass(waiter, false);
    for (unsigned n_spins = 0; pass < PASS_OVER; pass = make_pass(waiter, false)) {
        if (pass == PASS_IDLE && n_spins++ % SPINS_PER_CLOCK_READ) {
            relax();
            continue;
        }
        int64_t now = now_ns();
        if (!waiter->tick_ns)
            start_clocks(waiter, now);
        if (pass == PASS_MOVED || !waiter->idle_since_ns)
            waiter->idle_since_ns = now;
        if (now >= waiter->tick_ns)
            return WAIT_TICK;
        int64_t idle_ns = now - waiter->idle_since_ns;
        if (pass == PASS_MOVED || (waiter->n_held && !is_crowded && idle_ns < SPIN_NS))
            continue;
        n_spins = 0;
        if (waiter->n_held && idle_ns < YIELD_NS && now >= shuns_yields_until_ns)
            yield(now);
        else if ((pass = doze(waiter, waiter->tick_ns - now)) >= PASS_OVER)
            break;
        else if (pass == PASS_MOVED)
            waiter->idle_since_ns = 0;
    }
    return pass == PASS_OVER ? WAIT_OVER : WAIT_NEEDS_GIL;
}

WaitOutcome drive(Waiter *waiter) {
    join_engines(waiter);
    WaitOutcome outcome = make_passes(waiter);
    leave_engines(waiter);
    return outcome;
}
