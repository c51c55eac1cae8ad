/* Who drives an engine, and how the others hear from it.
 *
 * The atomics here are sequentially consistent. Each is one half of "set mine, then read yours",
 * of which at least one side must see the other. */
#include "engine.h"

#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { MOST_TAKE_OVER_YIELDS = 64 };

/* Followers and watchers of all engines sleep until this changes. */
static atomic_uint epoch;

OFF_PATH void wake_sleepers(void) {
    atomic_fetch_add(&epoch, 1);
    syscall(SYS_futex, &epoch, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
}

/* Its fence comes between being counted, or setting a link's flag, and the last look for news. */
unsigned read_epoch(void) {
    atomic_thread_fence(memory_order_seq_cst);
    return atomic_load(&epoch);
}

/* For less than a second. False if a signal ended the sleep. */
bool sleep_through(unsigned seen, int64_t span_ns) {
    struct timespec span = {.tv_nsec = span_ns};
    return syscall(SYS_futex, &epoch, FUTEX_WAIT_PRIVATE, seen, &span, NULL, 0) == 0 ||
           errno != EINTR;
}

static bool has_news(Engine *engine) {
    uint64_t n_announced = engine->n_announced;
    engine->n_announced = count_retired(engine);
    return engine->n_announced != n_announced || is_stopped(engine);
}

/* For a driver that keeps the role. */
void announce_retirements(Engine *engine) {
    if (!has_news(engine))
        return;
    atomic_thread_fence(memory_order_seq_cst); /* See `read_epoch`. */
    if (atomic_load(&engine->n_followers) || atomic_load(&engine->n_watchers))
        wake_sleepers();
}

bool try_role(Engine *engine, Driver driver) {
    int expected = NO_DRIVER;
    return atomic_compare_exchange_strong(&engine->driver, &expected, driver);
}

/* For a caller. The background has the role for one pass at a time, and leaves it to a follower. */
bool take_over_role(Engine *engine) {
    if (try_role(engine, CALLER_DRIVES))
        return true;
    atomic_fetch_add(&engine->n_followers, 1);
    for (int n_yields = 0; n_yields < MOST_TAKE_OVER_YIELDS; n_yields++) {
        if (atomic_load(&engine->driver) != BACKGROUND_DRIVES)
            break;
        sched_yield();
    }
    bool has_role = try_role(engine, CALLER_DRIVES);
    atomic_fetch_sub(&engine->n_followers, 1);
    return has_role;
}

void release_role(Engine *engine) {
    bool is_watched_for = has_news(engine);
    atomic_store(&engine->driver, NO_DRIVER);
    /* An abort that finds the role taken relies on this. */
    if (atomic_load(&engine->is_aborted) && !is_stopped(engine) &&
        try_role(engine, CALLER_DRIVES)) {
        stop(engine);
        release_role(engine);
    } else if (atomic_load(&engine->n_followers) ||
               (is_watched_for && atomic_load(&engine->n_watchers))) {
        wake_sleepers();
    }
}

/* Wake whoever sleeps on the engine's links, to see what this thread has just changed. */
OFF_PATH void ring_doorbell(Engine *engine) {
    atomic_thread_fence(memory_order_seq_cst); /* See `read_epoch`. */
    if (atomic_load(&engine->is_polled) && atomic_exchange(&engine->is_polled, false))
        eventfd_write(engine->doorbell, 1);
}

/* The engine stops now, or as soon as its driver next looks up. */
void abort_engine(Engine *engine) {
    if (atomic_exchange(&engine->is_aborted, true))
        return;
    ring_doorbell(engine);
    if (try_role(engine, CALLER_DRIVES))
        release_role(engine);
}
