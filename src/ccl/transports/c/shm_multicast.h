/* The multicast buffer: where a process stages a payload once, for all the other ranks of its host.
 *
 * Any of its communicators may fill a cell that has no readers. Each holds a few at most, and waits
 * only for its own. */
#ifndef CCL_SHM_MULTICAST_H
#define CCL_SHM_MULTICAST_H

#include "shm_queue.h"

enum { N_CELLS = 16, MOST_CELLS_PER_OWNER = 4, CELL_BYTES = 256 << 10 };

/* A cell's state is its owner, how often it has been filled, and how many slots point to it. A
 * *ticket* names one filling: it is that state, with the cell's index in place of the count. */
enum { COUNT_MASK = 0xFFFF, ONE_FILLING = 1 << 16, OWNER_SHIFT = 40 };

typedef struct {
    alignas(APART_BYTES) atomic_uint n_filled; /* These two are hints, and so always relaxed. */
    atomic_int only_peer; /* The pid that all connections lead to; 0 at first, -1 for several. */
    struct {
        alignas(APART_BYTES) _Atomic uint64_t bits;
    } states[N_CELLS];
    alignas(4096) char cells[N_CELLS][CELL_BYTES];
} Multicast;

static inline unsigned cell_of(int64_t ticket) {
    return ticket & COUNT_MASK;
}

/* Take a cell to fill, with one reader. If that gives NO_CELL, `holds_some` says whether one of the
 * owner's own will come free. Only the high bits of `owner` count. */
static inline int64_t claim_cell(Multicast *multicast, uint64_t owner, bool *holds_some) {
    const uint64_t owner_mask = ~0ull << OWNER_SHIFT;
    unsigned turn = atomic_load_explicit(&multicast->n_filled, memory_order_relaxed), n_held = 0;
    for (unsigned i = 0; i < N_CELLS && n_held < MOST_CELLS_PER_OWNER; i++) {
        /* The first few take turns: lines that have left their readers' caches are quicker. */
        unsigned cell = i < MOST_CELLS_PER_OWNER ? (turn + i) % MOST_CELLS_PER_OWNER : i;
        _Atomic uint64_t *state = &multicast->states[cell].bits;
        uint64_t old = atomic_load_explicit(state, memory_order_relaxed);
        uint64_t filled = (owner & owner_mask) | ((old + ONE_FILLING) & ~owner_mask);
        /* Acquire: its last readers have finished before we write. */
        if (!(old & COUNT_MASK) &&
            atomic_compare_exchange_strong_explicit(state, &old, filled + 1, memory_order_acquire,
                                                    memory_order_relaxed)) {
            atomic_store_explicit(&multicast->n_filled, turn + 1, memory_order_relaxed);
            return filled | cell;
        }
        n_held += !((old ^ owner) & owner_mask);
    }
    *holds_some = n_held;
    return NO_CELL;
}

/* A filling comes before the next by way of its readers, in other processes, where ThreadSanitizer
 * cannot follow. */
static inline void note_filled(Multicast *multicast, int64_t ticket) {
#ifdef __SANITIZE_THREAD__
    atomic_fetch_add_explicit(&multicast->states[cell_of(ticket)].bits, 0, memory_order_release);
#else
    (void)multicast, (void)ticket;
#endif
}

/* Count one more reader. False if the cell has been filled anew since. */
static inline bool add_reader(Multicast *multicast, int64_t ticket) {
    _Atomic uint64_t *state = &multicast->states[cell_of(ticket)].bits;
    /* Relaxed: we filled it ourselves, and publishing the slot puts this before the subtraction. */
    uint64_t old = atomic_load_explicit(state, memory_order_relaxed);
    while (!((old ^ ticket) & ~(uint64_t)COUNT_MASK))
        if (atomic_compare_exchange_weak_explicit(state, &old, old + 1, memory_order_relaxed,
                                                  memory_order_relaxed))
            return true;
    return false;
}

static inline void remove_reader(Multicast *multicast, unsigned cell) {
    /* Release: pairs with `claim_cell`. */
    atomic_fetch_sub_explicit(&multicast->states[cell].bits, 1, memory_order_release);
}

#endif
