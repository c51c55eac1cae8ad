/* The waiting loop, without the GIL: advance, then spin, then yield, then sleep. */
#include "wait.h"

#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>

enum {
    SPIN_NS = 20 * 1000,
    YIELD_NS = 1000 * 1000,
    TICK_NS = 50 * 1000 * 1000, /* How often Python gets to see signals, deadlines and stalls. */
    SPINS_PER_CLOCK_READ = 16,
    N_DOUBTED_YIELDS = 8,
    N_BRIEF_WAITS = 64,
};

/* Followers, who wait for runs that another thread drives, sleep until this changes. */
static atomic_uint follower_epoch;

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

void wake_followers(void) {
    /* Release: a follower that reads the new epoch also sees what we woke it for. */
    atomic_fetch_add_explicit(&follower_epoch, 1, memory_order_release);
    syscall(SYS_futex, &follower_epoch, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
}

static unsigned read_epoch(void) {
    /* Pairs with the fence in `tell_followers`: the driver sees us counted, or we see its news. */
    atomic_thread_fence(memory_order_seq_cst);
    return atomic_load_explicit(&follower_epoch, memory_order_acquire);
}

static bool sleep_through(unsigned epoch, int64_t span_ns) {
    struct timespec span = {.tv_nsec = span_ns};
    return syscall(SYS_futex, &follower_epoch, FUTEX_WAIT_PRIVATE, epoch, &span, NULL, 0) == 0 ||
           errno != EINTR;
}

static void tell_followers(Engine *engine) {
    atomic_thread_fence(memory_order_seq_cst); /* See `read_epoch`. */
    if (atomic_load_explicit(&engine->n_followers, memory_order_relaxed))
        wake_followers();
}

static uint64_t count_retired(Engine *engine) {
    return atomic_load_explicit(&engine->n_retired, memory_order_acquire); /* See `retire`. */
}

static bool is_stopped(Engine *engine) {
    return atomic_load_explicit(&engine->stopped, memory_order_acquire); /* See `stop`. */
}

/* Sleep for a tick at most, until more than `n_seen` runs have been retired. */
void await_retirement(Engine *engine, uint64_t n_seen) {
    unsigned epoch = read_epoch();
    if (count_retired(engine) == n_seen && !is_stopped(engine))
        sleep_through(epoch, TICK_NS);
}

bool is_busy(Engine *engine) {
    /* Relaxed: a count that is a moment old is put right by the doorbell, or under the GIL. */
    uint64_t n_submitted = atomic_load_explicit(&engine->n_submitted, memory_order_relaxed);
    return count_retired(engine) != n_submitted && !is_stopped(engine);
}

bool wait_is_over(Waiter *waiter) {
    switch (waiter->goal) {
    case UNTIL_ALL:
        while (waiter->n_known_over < waiter->n_runs &&
               run_state(waiter->runs[waiter->n_known_over]) != RUN_PENDING)
            waiter->n_known_over++;
        return waiter->n_known_over == waiter->n_runs;
    case UNTIL_ANY:
        for (size_t i = 0; i < waiter->n_runs; i++)
            if (run_state(waiter->runs[i]) != RUN_PENDING)
                return true;
        return false;
    default:
        for (size_t i = 0; i < waiter->n_roles; i++)
            if (is_busy(waiter->roles[i].engine))
                return false;
        return true;
    }
}

/* How many busy engines that we do not drive have a driver, or lack one. */
static size_t count_others(const Waiter *waiter, bool driven) {
    size_t count = 0;
    for (const Role *role = waiter->roles; role < waiter->roles + waiter->n_roles; role++)
        /* Relaxed: only a hint, since the role is taken under the GIL. */
        count += !role->driving && is_busy(role->engine) &&
                 atomic_load_explicit(&role->engine->driven, memory_order_relaxed) == driven;
    return count;
}

typedef enum { PASS_IDLE, PASS_MOVED, PASS_OVER, PASS_NEEDS_GIL } Pass;

static Pass make_pass(Waiter *waiter, bool thorough) {
    Pass pass = PASS_IDLE;
    for (Role *role = waiter->roles; role < waiter->roles + waiter->n_roles; role++) {
        if (!role->driving)
            continue;
        Engine *engine = role->engine;
        uint64_t n_moves = engine->n_moves, n_retired = count_retired(engine);
        if (!engine->event.kind)
            advance(engine, thorough);
        if (engine->event.kind || is_stopped(engine))
            return PASS_NEEDS_GIL;
        if (engine->n_moves != n_moves)
            pass = PASS_MOVED;
        /* If we are about to leave, giving up the role tells them anyway. */
        if (count_retired(engine) != n_retired && !wait_is_over(waiter))
            tell_followers(engine);
    }
    if (wait_is_over(waiter))
        return PASS_OVER;
    return waiter->n_driving < waiter->n_roles && count_others(waiter, false) ? PASS_NEEDS_GIL
                                                                              : pass;
}

/* Set or clear the flag of each link that we drive, and return how many there are.
 * With `waits`, describe up to `capacity` of them for poll, too. */
static size_t visit_links(Waiter *waiter, bool asleep, struct pollfd *waits, size_t capacity) {
    size_t n_links = 0;
    for (Role *role = waiter->roles; role < waiter->roles + waiter->n_roles; role++) {
        if (!role->driving || is_stopped(role->engine))
            continue;
        for (int list = COLLECTIVE_PORTS; list <= MESSAGE_PORTS; list++)
            for (Port *port = first_port(role->engine, list); port; port = port->next) {
                /* Acquire: as in `port_link`. One that is attached later rings the doorbell. */
                Link *link = atomic_load_explicit(&port->link, memory_order_acquire);
                if (!link)
                    continue;
                link->ops->set_asleep(link, asleep);
                int wants = port->wants & ~port->broken;
                if (n_links < capacity) {
                    waits[n_links].fd = -1;
                    if (wants)
                        link->ops->describe_wait(link, wants, &waits[n_links]);
                }
                n_links++;
            }
    }
    return n_links;
}

/* Sleep until a link or a doorbell stirs. False if a signal came instead. */
static bool poll_links(Waiter *waiter, size_t n_links, int64_t span_ns) {
    struct pollfd *waits = calloc(waiter->n_roles + n_links, sizeof *waits);
    size_t n_waits = 0, n_doorbells = 0;
    if (waits) {
        for (Role *role = waiter->roles; role < waiter->roles + waiter->n_roles; role++)
            if (role->driving)
                waits[n_doorbells++] = (struct pollfd){role->engine->doorbell, POLLIN, 0};
        visit_links(waiter, true, waits + n_doorbells, n_links);
        for (size_t i = 0; i < n_doorbells + n_links; i++) /* poll counts even unused entries. */
            if (waits[i].fd >= 0)
                waits[n_waits++] = waits[i];
    }
    /* Nothing wakes us for another driver's work, or if we cannot poll, so look again soon. */
    if (!waits || count_others(waiter, true))
        span_ns = span_ns < YIELD_NS ? span_ns : YIELD_NS;
    bool signalled =
        ppoll(waits, n_waits, &(struct timespec){.tv_nsec = span_ns}, NULL) < 0 && errno == EINTR;
    eventfd_t n_rings;
    for (size_t i = 0; i < n_doorbells; i++)
        if (waits[i].revents)
            eventfd_read(waits[i].fd, &n_rings);
    free(waits);
    return !signalled;
}

static Pass doze(Waiter *waiter, int64_t span_ns) {
    size_t n_links = visit_links(waiter, true, NULL, 0);
    unsigned epoch = read_epoch(); /* Its fence also puts our flags before this last look. */
    Pass pass = make_pass(waiter, true);
    if (pass == PASS_IDLE &&
        !(waiter->n_driving ? poll_links(waiter, n_links, span_ns) : sleep_through(epoch, span_ns)))
        pass = PASS_NEEDS_GIL;
    visit_links(waiter, false, NULL, 0);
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

/* One short wait for a peer. False if they are used up, and it is time to `drive`. */
bool linger(const Engine *engine, unsigned n_waits) {
    if (!engine->crowded) {
        relax();
        return n_waits < N_BRIEF_WAITS;
    }
    int64_t now = now_ns();
    if (n_waits >= N_BRIEF_WAITS || now < shuns_yields_until_ns)
        return false;
    yield(now);
    return true;
}

static void start_clocks(Waiter *waiter, int64_t now) {
    waiter->tick_ns = now + TICK_NS;
    if (!waiter->deadline_ns)
        waiter->deadline_ns = waiter->timeout_s < 1e9 ? now + waiter->timeout_s * 1e9 : INT64_MAX;
    if (waiter->deadline_ns < waiter->tick_ns)
        waiter->tick_ns = waiter->deadline_ns;
}

WaitOutcome drive(Waiter *waiter) {
    bool crowded = false;
    for (size_t i = 0; i < waiter->n_roles; i++)
        crowded |= waiter->roles[i].engine->crowded;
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
        if (pass == PASS_MOVED || (waiter->n_driving && !crowded && idle_ns < SPIN_NS))
            continue;
        n_spins = 0;
        if (waiter->n_driving && idle_ns < YIELD_NS && now >= shuns_yields_until_ns)
            yield(now);
        else if ((pass = doze(waiter, waiter->tick_ns - now)) >= PASS_OVER)
            break;
        else if (pass == PASS_MOVED)
            waiter->idle_since_ns = 0;
    }
    return pass == PASS_OVER ? WAIT_OVER : WAIT_NEEDS_GIL;
}
