/* The layout of one direction of a shared-memory link: one writer, one reader, no lock.
 *
 * A message crosses as one or more fragments, each announced by a slot. */
#ifndef CCL_SHM_QUEUE_H
#define CCL_SHM_QUEUE_H

#include <stdalign.h>
#include <stdatomic.h>

#include "link.h"

enum {
    CACHE_LINE_BYTES = 64,
    /* Fields with different writers lie this far apart, since lines are prefetched in pairs. */
    APART_BYTES = 128,
    N_SLOTS = 256,
    INLINE_BYTES = 32,
    ARENA_BYTES = 1 << 20,
    N_CELLS = 4,
    CELL_BYTES = 256 << 10,
};

typedef enum {
    FRAGMENT_INLINE,
    FRAGMENT_STAGED,
    FRAGMENT_ON_BOARD,
    FRAGMENT_PULLED,
    FRAGMENT_MAPPED
} FragmentKind;

/* One cache line, so that a small message costs one transfer between cores. */
typedef struct {
    alignas(CACHE_LINE_BYTES) atomic_uint stamp; /* How many slots were written, with this one. */
    uint32_t kind;
    Header header;
    union {
        char bytes[INLINE_BYTES];
        struct {
            uint64_t nbytes;
            uint64_t offset; /* In the arena, the sender's memory, or the segment; or a cell. */
            uint64_t segment_id;
        };
    };
} Slot;

_Static_assert(sizeof(Slot) == CACHE_LINE_BYTES, "a slot is one cache line");

typedef struct {
    /* Written by the reader. */
    alignas(APART_BYTES) atomic_uint n_released;
    atomic_uint declined_bytes; /* How much of the latest loan it could not read. */

    /* Written by the writer, and seldom. */
    alignas(APART_BYTES) atomic_bool shut;
    atomic_bool writer_asleep; /* Cleared by whoever rings its doorbell. */

    alignas(APART_BYTES) Slot slots[N_SLOTS];
    alignas(4096) char arena[ARENA_BYTES];
} Queue;

/* Each rank has one, which all its links share: a payload for the whole host is staged here once.
 */
typedef struct {
    alignas(APART_BYTES) unsigned n_filled; /* These two are the owner's. */
    atomic_int only_peer; /* The pid that all its links lead to; 0 at first, -1 for several. */
    struct {
        alignas(APART_BYTES) atomic_uint count; /* Slots that point here and are not released. */
    } readers[N_CELLS];
    alignas(4096) char cells[N_CELLS][CELL_BYTES];
} Board;

#endif
