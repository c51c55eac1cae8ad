/* The layout of one direction of a shared-memory link: one writer, one reader, no lock.
 *
 * A message crosses as one or more fragments, each announced by a slot. */
#ifndef CCL_SHM_QUEUE_H
#define CCL_SHM_QUEUE_H

#include <stdalign.h>
#include <stdatomic.h>

#include "link.h"
#include "shm_invitation.h"

enum {
    CACHE_LINE_BYTES = 64,
    /* Fields with different writers lie this far apart, since lines are prefetched in pairs. */
    APART_BYTES = 128,
    N_SLOTS = 256,
    INLINE_BYTES = 32,
    ARENA_BYTES = 1 << 20,
    /* A link that is little used touches one page: it has these slots, the fields that follow them,
     * and the start of the arena. */
    N_FIRST_SLOTS = 8,
    FIRST_ARENA_BYTES = 3 << 10,
    LARGEST_PAGE_BYTES = 64 << 10,
};

typedef enum {
    FRAGMENT_INLINE,
    FRAGMENT_STAGED,
    FRAGMENT_MULTICAST,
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
            uint64_t share; /* For which the sender would accept an invitation. */
        };
    };
} Slot;

_Static_assert(sizeof(Slot) == CACHE_LINE_BYTES, "a slot is one cache line");

typedef struct {
    Slot padding_before[N_FIRST_SLOTS];
    Slot slots[N_SLOTS];

    /* Written by the reader. */
    alignas(APART_BYTES) atomic_uint n_released;
    atomic_uint declined_bytes; /* How much of the latest zero-copy message it could not read. */

    /* Written by the writer, and seldom. */
    alignas(APART_BYTES) atomic_bool shut;
    atomic_bool writer_asleep; /* Cleared by whoever rings its doorbell. */

    alignas(APART_BYTES) Invitation invitation;

    alignas(1024) char arena[ARENA_BYTES];
    char padding_after[47 << 10];
} Queue;

/* By padding, not by alignment: a mapping is aligned only to this machine's pages. */
_Static_assert(sizeof(Queue) % LARGEST_PAGE_BYTES == 0, "a queue is whole pages on any machine");
_Static_assert(offsetof(Queue, slots[N_SLOTS - N_FIRST_SLOTS]) % 4096 == 0 &&
                   offsetof(Queue, arena[FIRST_ARENA_BYTES]) % 4096 == 0,
               "the first slots and bytes share a page");

/* The slot that is written after `n_earlier` others. */
static inline Slot *slot_at(Queue *queue, unsigned n_earlier) {
    return &queue->slots[(n_earlier - N_FIRST_SLOTS) % N_SLOTS];
}

#endif
