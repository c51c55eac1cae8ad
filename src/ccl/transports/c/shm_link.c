/* What the two halves of a shared-memory link have in common, and its life cycle. */
#include "shm_link.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/eventfd.h>

enum { N_SEGMENTS = 64 };

OFF_PATH bool find_incoming(ShmLink *self) {
    QueueLease lease = claim_incoming(self->connection, self->id);
    self->in_number = lease.number;
    self->link.error_number = lease.queue ? 0 : errno;
    self->in = lease.queue;
    return self->in;
}

LinkStatus shm_flush(Link *link) {
    ShmLink *self = (ShmLink *)link;
    /* Pairs with the sleeper's fence: either it sees our queue, slots and releases, or we see its
     * queue and flag. The fences do all the ordering, so the flag itself is relaxed. */
    atomic_thread_fence(memory_order_seq_cst);
    if (has_incoming(self) &&
        atomic_load_explicit(&self->in->writer_asleep, memory_order_relaxed) &&
        atomic_exchange_explicit(&self->in->writer_asleep, false, memory_order_relaxed))
        eventfd_write(atomic_load_explicit(&self->connection->peer_doorbell, memory_order_relaxed),
                      1);
    return LINK_DONE;
}

/* ---- The peer's segments. Python is asked for one at a time. ---- */

LinkStatus find_segment(ShmLink *self, uint64_t id, Segment *found) {
    *found = (Segment){0};
    if (!self->segments && !(self->segments = calloc(N_SEGMENTS, sizeof(Segment))))
        return LINK_DONE;
    while (self->segments[id % N_SEGMENTS].id != id) {
        uint64_t asked = self->link.wanted_segment;
        if (!asked) {
            self->link.wanted_segment = id;
            return LINK_NEEDS_MAPPING;
        }
        /* Acquire: pairs with `shm_provide_segment`. */
        if (!atomic_exchange_explicit(&self->answered, false, memory_order_acquire))
            return LINK_AGAIN;
        self->segments[asked % N_SEGMENTS] =
            (Segment){asked, self->answer.start, self->answer.nbytes};
        self->link.wanted_segment = 0;
    }
    *found = self->segments[id % N_SEGMENTS];
    return LINK_DONE;
}

void shm_provide_segment(Link *link, char *start, size_t nbytes) {
    ShmLink *self = (ShmLink *)link;
    self->answer = (Segment){.start = start, .nbytes = nbytes};
    /* Release: the answer is whole before the reader takes it. */
    atomic_store_explicit(&self->answered, true, memory_order_release);
}

/* ---- Life cycle ---- */

static void shm_set_asleep(Link *link, bool asleep) {
    /* Relaxed: the caller's fence pairs with the one in `shm_flush`. */
    atomic_store_explicit(&((ShmLink *)link)->out->writer_asleep, asleep, memory_order_relaxed);
}

static void shm_describe_wait(Link *link, int wants, struct pollfd *wait) {
    (void)link, (void)wants;
    wait->fd = -1;
}

static void shm_shut(Link *link) {
    ShmLink *self = (ShmLink *)link;
    if (self->invited_bytes)
        revoke_invitation(&self->in->invitation, self->connection->peer_pid);
    self->invited_bytes = 0;
    /* Release: the peer still gets all that we sent. The fence in the flush then puts the flag
     * before any later write to memory that the peer may be reading. */
    atomic_store_explicit(&self->out->shut, true, memory_order_release);
    shm_flush(link);
}

static void shm_destroy(Link *link) {
    ShmLink *self = (ShmLink *)link;
    shm_shut(link);
    if (self->in)
        close_incoming(self->connection, (QueueLease){self->in, self->in_number});
    bool is_on_one_page = self->n_written < N_FIRST_SLOTS && self->arena_head <= FIRST_ARENA_BYTES;
    close_outgoing(self->connection, (QueueLease){self->out, self->out_number}, is_on_one_page);
    free(self->bounce);
    free(self->segments);
    free(self);
}

static const LinkOps shm_ops = {
    .send = shm_send,
    .flush = shm_flush,
    .peek = shm_peek,
    .view = shm_view,
    .consume = shm_consume,
    .read = shm_read,
    .set_asleep = shm_set_asleep,
    .describe_wait = shm_describe_wait,
    .shut = shm_shut,
    .destroy = shm_destroy,
};

Link *shm_link_new(Connection *connection, LinkId id) {
    ShmLink *self = calloc(1, sizeof *self);
    QueueLease lease = self ? open_outgoing((ShmConnection *)connection, id) : (QueueLease){0};
    if (!lease.queue) {
        free(self);
        return NULL;
    }
    self->link.ops = &shm_ops;
    self->connection = (ShmConnection *)connection;
    self->id = id;
    self->out = lease.queue;
    self->out_number = lease.number;
    return &self->link;
}
