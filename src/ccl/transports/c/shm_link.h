/* A link through shared memory: it writes one queue, and reads the peer's once that is there. */
#ifndef CCL_SHM_LINK_H
#define CCL_SHM_LINK_H

#include "shm.h"

/* One of the peer's, as we have mapped it. `start` is NULL if we could not. */
typedef struct {
    uint64_t id;
    char *start;
    size_t nbytes;
} Segment;

typedef struct {
    Link link;
    Queue *out, *in;
    ShmConnection *connection;
    LinkId id;
    unsigned out_number, in_number;

    /* Writing. Positions in the arena count bytes from the beginning of time. */
    unsigned n_written, n_seen_released;
    uint64_t arena_head, arena_tail;
    uint32_t arena_head_after[N_SLOTS]; /* The low bits of each. */
    bool awaits_reader;
    bool declined[N_WAYS];
    bool kernel_refuses_writes;

    /* Reading. */
    unsigned n_read;
    const char *fragment;  /* The bytes that `view` shows next, */
    size_t fragment_bytes; /* and how many; 0 between fragments. */
    bool is_multicast;     /* Whether they lie in a cell of the peer's, */
    unsigned cell;         /* and in which. */
    bool is_zero_copy;     /* The slot being read stands for the whole message. */
    size_t invited_bytes;  /* At the end of that message, left to the sender. */
    int n_sender_shares;   /* 0 until the first invitation; -1 if there can be none. */
    bool was_first;        /* We have had to wait for the sender's part. */
    char *bounce;

    /* Both. */
    Segment *segments; /* A table, from when the first is needed. */
    Segment answer;
    atomic_bool answered;
} ShmLink;

/* ---- shm_link.c ---- */

bool find_incoming(ShmLink *);
/* Done once Python has mapped the peer's segment, or failed to. */
LinkStatus find_segment(ShmLink *, uint64_t id, Segment *);
LinkStatus shm_flush(Link *);

/* Whether the peer has opened its end. */
static inline bool has_incoming(ShmLink *self) {
    return self->in || find_incoming(self);
}

static inline bool peer_has_shut(ShmLink *self) {
    /* Acquire, both: whatever the peer wrote or released before that is visible after this. */
    return atomic_load_explicit(&self->connection->peer_has_ended, memory_order_acquire) ||
           (has_incoming(self) ? atomic_load_explicit(&self->in->shut, memory_order_acquire)
                               : self->link.error_number);
}

static inline bool holds(const Segment *segment, uint64_t offset_bytes, uint64_t nbytes) {
    return offset_bytes <= segment->nbytes && nbytes <= segment->nbytes - offset_bytes;
}

/* ---- shm_writer.c ---- */

LinkStatus shm_send(Link *, Message *);

/* ---- shm_reader.c ---- */

LinkStatus shm_peek(Link *);
LinkStatus shm_view(Link *, const char **bytes, size_t *nbytes);
LinkStatus shm_consume(Link *, size_t nbytes);
LinkStatus shm_read(Link *, const Target *, size_t *nbytes);

#endif
