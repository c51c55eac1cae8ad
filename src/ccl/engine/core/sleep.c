#include "sleep.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/eventfd.h>

/* ---- The doorbell ----
 *
 * All the sleepers of a process poll one eventfd, and emptying it would hide a ring from those that
 * have yet to wake. So once one has heard it ring, no other begins to watch, and the last to stop
 * empties it. The atomics are sequentially consistent, like the fences that follow them. */

enum { IS_RINGING = 1, ONE_WATCHER = 2 };
static atomic_uint doorbell_watchers;

static void watch_doorbell(PollSet *set, int doorbell) {
    unsigned old = atomic_load(&doorbell_watchers);
    while (!(old & IS_RINGING) &&
           !atomic_compare_exchange_weak(&doorbell_watchers, &old, old + ONE_WATCHER)) {
    }
    set->doorbell_state = old & IS_RINGING ? DOORBELL_RINGING : DOORBELL_WATCHED;
    set->doorbell = doorbell;
}

static void stop_watching(int doorbell, bool has_rung) {
    if (has_rung)
        atomic_fetch_or(&doorbell_watchers, IS_RINGING);
    if (atomic_fetch_sub(&doorbell_watchers, ONE_WATCHER) == ONE_WATCHER + IS_RINGING) {
        eventfd_read(doorbell, &(eventfd_t){0});
        atomic_store(&doorbell_watchers, 0);
    }
}

void forget_sleepers(void) {
    atomic_store(&doorbell_watchers, 0);
}

/* ---- Engines ---- */

static void set_asleep(Engine *engine, bool asleep) {
    if (is_stopped(engine))
        return;
    FOR_EACH_PORT (port, engine) {
        Link *link = link_of(port); /* One that is attached later rings the doorbell. */
        if (link)
            link->ops->set_asleep(link, asleep);
    }
    /* Relaxed: the fence in `arm` pairs with the one in `ring_doorbell`. */
    atomic_store_explicit(&engine->is_polled, asleep, memory_order_relaxed);
}

void arm(PollSet *set, Engine *engine) {
    if (!set->doorbell_state && !is_stopped(engine))
        watch_doorbell(set, engine->doorbell);
    set_asleep(engine, true);
    atomic_thread_fence(memory_order_seq_cst);
}

void disarm(Engine *engine) {
    set_asleep(engine, false);
}

void poll_descriptor(PollSet *set, struct pollfd wait) {
    if (set->n_fds == set->capacity) {
        size_t capacity = 2 * set->capacity + 8;
        struct pollfd *fds = realloc(set->fds, capacity * sizeof wait);
        if (!fds) {
            set->is_incomplete = true;
            return;
        }
        set->fds = fds;
        set->capacity = capacity;
    }
    set->fds[set->n_fds++] = wait;
}

/* Many links may share a socket, and poll refuses more entries than there can be descriptors. */
static void poll_shared_descriptor(PollSet *set, struct pollfd wait) {
    for (size_t i = 0; i < set->n_fds; i++)
        if (set->fds[i].fd == wait.fd) {
            set->fds[i].events |= wait.events;
            return;
        }
    poll_descriptor(set, wait);
}

void poll_engine(PollSet *set, Engine *engine) {
    FOR_EACH_PORT (port, engine) {
        Link *link = link_of(port);
        struct pollfd wait = {.fd = -1};
        if (link && port->wants & ~port->broken)
            link->ops->describe_wait(link, port->wants & ~port->broken, &wait);
        set->is_incomplete |= wait.fd == LOOK_AGAIN_SOON;
        if (wait.fd >= 0)
            poll_shared_descriptor(set, wait);
    }
}

static void empty(PollSet *set, bool has_rung) {
    if (set->doorbell_state == DOORBELL_WATCHED)
        stop_watching(set->doorbell, has_rung);
    free(set->fds);
    *set = (PollSet){0};
}

void give_up(PollSet *set) {
    empty(set, false);
}

bool sleep_on(PollSet *set, int64_t span_ns) {
    size_t doorbell_index = set->n_fds;
    if (set->doorbell_state == DOORBELL_WATCHED)
        poll_descriptor(set, (struct pollfd){set->doorbell, POLLIN, 0});
    if (set->is_incomplete && (span_ns < 0 || span_ns > NAP_NS))
        span_ns = NAP_NS;
    if (set->doorbell_state == DOORBELL_RINGING && (span_ns < 0 || span_ns > SPIN_NS))
        span_ns = SPIN_NS; /* For the others to wake. */
    struct timespec span = {.tv_nsec = span_ns};
    bool signalled =
        ppoll(set->fds, set->n_fds, span_ns < 0 ? NULL : &span, NULL) < 0 && errno == EINTR;
    empty(set, doorbell_index < set->n_fds && set->fds[doorbell_index].revents);
    return !signalled;
}
