/* A link through shared memory: it writes one queue, and reads the peer's once that is there. */
#include "shm.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/uio.h>

#include "copy.h"

enum {
    /* A staged message is cut into up to eight fragments, so that the reader starts early. */
    MIN_FRAGMENT_BYTES = 32 << 10,
    MAX_FRAGMENT_BYTES = 64 << 10,
    MIN_LAP_BYTES = 64 << 10,
    /* Lines that have left the reader's cache are quicker to write, so long laps pay; but not
     * where the arenas for several peers compete for the cache. */
    MESSAGES_PER_LONG_LAP = 16,
    MESSAGES_PER_SHORT_LAP = 2,
    MIN_BOARD_BYTES = 2 << 10,
    BOUNCE_BYTES = 128 << 10,
    N_SEGMENTS = 64,
    MIN_COOPERATIVE_BYTES = 32 << 10,
    N_SHARES = 32, /* A lender that cooperates is given some of so many shares of a message. */
    FEWEST_SHARES = 4,
};

typedef struct {
    uint64_t id;
    const char *start;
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
    bool lending;
    bool declined[N_WAYS];
    bool cannot_cooperate;

    /* Reading. */
    unsigned n_read;
    const char *fragment;  /* The bytes that `view` shows next, */
    size_t fragment_bytes; /* and how many; 0 between fragments. */
    bool is_on_board;      /* Whether they lie in a cell of the peer's, */
    unsigned cell;         /* and in which. */
    bool borrowing;        /* The slot being read is a loan of the whole message. */
    size_t invited_bytes;  /* At the end of that loan, left to the lender. */
    int n_lender_shares;   /* 0 until the first invitation; -1 if there can be none. */
    bool was_first;        /* We have had to wait for the lender's part. */
    char *bounce;
    Segment *segments; /* N_SEGMENTS, once a peer has lent from one. */
    Segment answer;
    atomic_bool answered;
} ShmLink;

OFF_PATH static bool find_incoming(ShmLink *self) {
    QueueLease lease = claim_incoming(self->connection, self->id);
    self->in_number = lease.number;
    self->link.error_number = lease.queue ? 0 : errno;
    self->in = lease.queue;
    return self->in;
}

/* Whether the peer has opened its end. */
static bool has_incoming(ShmLink *self) {
    return self->in || find_incoming(self);
}

static bool peer_has_shut(ShmLink *self) {
    /* Acquire, both: whatever the peer wrote or released before that is visible after this. */
    return atomic_load_explicit(&self->connection->peer_has_ended, memory_order_acquire) ||
           (has_incoming(self) ? atomic_load_explicit(&self->in->shut, memory_order_acquire)
                               : self->link.error_number);
}

/* ---- Writing ---- */

static void look_for_releases(ShmLink *self) {
    /* Acquire: the reader has finished with these slots, and their bytes, before we reuse them. */
    unsigned n_released = atomic_load_explicit(&self->out->n_released, memory_order_acquire);
    if (n_released != self->n_seen_released)
        self->arena_tail +=
            (uint32_t)(self->arena_head_after[(n_released - 1) % N_SLOTS] - self->arena_tail);
    self->n_seen_released = n_released;
}

static bool seems_to_have_room(const ShmLink *self, uint64_t arena_end) {
    return self->n_written - self->n_seen_released < N_SLOTS &&
           arena_end - self->arena_tail <= ARENA_BYTES;
}

/* The next slot, if it is free and so is the arena up to `arena_end`. */
static Slot *claim_slot(ShmLink *self, uint64_t arena_end) {
    if (!seems_to_have_room(self, arena_end)) {
        look_for_releases(self);
        if (!seems_to_have_room(self, arena_end))
            return NULL;
    }
    self->arena_head_after[self->n_written % N_SLOTS] = self->arena_head = arena_end;
    return slot_at(self->out, self->n_written);
}

static void publish(ShmLink *self, Slot *slot, FragmentKind kind, Message *message) {
    slot->kind = kind;
    slot->header = message->header;
    message->begun = true;
    /* Release: the reader trusts the slot and its payload once it sees the stamp. */
    atomic_store_explicit(&slot->stamp, ++self->n_written, memory_order_release);
    prepare_to_write(slot_at(self->out, self->n_written));
}

static LinkStatus wait_for_reader(ShmLink *self) {
    return peer_has_shut(self) ? LINK_BROKEN : LINK_AGAIN;
}

static LinkStatus send_inline(ShmLink *self, Message *message) {
    Slot *slot = claim_slot(self, self->arena_head);
    if (!slot)
        return wait_for_reader(self);
    if (message->header.nbytes)
        memcpy(slot->bytes, message->payload, message->header.nbytes);
    publish(self, slot, FRAGMENT_INLINE, message);
    return LINK_DONE;
}

/* Where the next fragment starts. It never wraps round the arena's end; and while the reader keeps
 * up, only as much of the arena is touched as a few such messages need. */
static uint64_t find_room(ShmLink *self, size_t room, size_t message_bytes) {
    size_t end = self->arena_head % ARENA_BYTES + room;
    uint64_t next_lap = self->arena_head + -self->arena_head % ARENA_BYTES;
    if (end > ARENA_BYTES)
        return next_lap;
    const Board *board = self->connection->board;
    bool is_alone = atomic_load_explicit(&board->only_peer, memory_order_relaxed) >= 0;
    size_t n_messages = is_alone ? MESSAGES_PER_LONG_LAP : MESSAGES_PER_SHORT_LAP;
    if (end <= MIN_LAP_BYTES || end <= n_messages * message_bytes)
        return self->arena_head;
    look_for_releases(self);
    return seems_to_have_room(self, next_lap + 2 * message_bytes) ? next_lap : self->arena_head;
}

static void stage(char *to, const Message *message, size_t nbytes) {
    const char *from = message->payload + message->sent_bytes;
    (message->way == WAY_STREAMED ? streaming_copy : cached_copy)(to, from, nbytes);
}

OFF_PATH static LinkStatus send_staged(ShmLink *self, Message *message) {
    size_t total = message->header.nbytes;
    size_t most = min_size(total / 8 & -(size_t)4096, MAX_FRAGMENT_BYTES);
    if (most < MIN_FRAGMENT_BYTES)
        most = MIN_FRAGMENT_BYTES;
    while (message->sent_bytes < total) {
        size_t nbytes = min_size(total - message->sent_bytes, most);
        size_t room = (nbytes + APART_BYTES - 1) & -(size_t)APART_BYTES;
        uint64_t start = find_room(self, room, total);
        Slot *slot = claim_slot(self, start + room);
        if (!slot)
            return wait_for_reader(self);
        stage(self->out->arena + start % ARENA_BYTES, message, nbytes);
        slot->nbytes = nbytes;
        slot->offset = start % ARENA_BYTES;
        publish(self, slot, FRAGMENT_STAGED, message);
        message->sent_bytes += nbytes;
    }
    return LINK_DONE;
}

/* LINK_DONE with NO_CELL if other communicators hold them all. */
static LinkStatus fill_cell(ShmLink *self, Message *message) {
    Board *board = self->connection->board;
    uint64_t owner = mix(self->id.communicator, self->id.rank);
    bool holds_some = false;
    if ((*message->board_cell = claim_cell(board, owner, &holds_some)) == NO_CELL && holds_some) {
        look_for_releases(self);
        if (self->n_seen_released != self->n_written)
            return wait_for_reader(self);
        /* Our own reader may have been the last, just now. */
        if ((*message->board_cell = claim_cell(board, owner, &holds_some)) == NO_CELL && holds_some)
            return LINK_HELD_UP;
    }
    if (*message->board_cell != NO_CELL) {
        stage(board->cells[cell_of(*message->board_cell)], message, message->header.nbytes);
        note_filled(board, *message->board_cell);
    }
    return LINK_DONE;
}

OFF_PATH static LinkStatus send_on_board(ShmLink *self, Message *message) {
    Slot *slot = claim_slot(self, self->arena_head);
    if (!slot)
        return wait_for_reader(self);
    if (*message->board_cell == NO_CELL ||
        !add_reader(self->connection->board, *message->board_cell)) {
        LinkStatus status = fill_cell(self, message);
        if (status != LINK_DONE)
            return status;
        if (*message->board_cell == NO_CELL)
            return send_staged(self, message);
    }
    slot->nbytes = message->sent_bytes = message->header.nbytes;
    slot->offset = cell_of(*message->board_cell);
    publish(self, slot, FRAGMENT_ON_BOARD, message);
    return LINK_DONE;
}

OFF_PATH static LinkStatus lend(ShmLink *self, Message *message) {
    Slot *slot = claim_slot(self, self->arena_head);
    if (!slot)
        return wait_for_reader(self);
    bool mapped = message->way == WAY_MAPPED;
    slot->nbytes = message->header.nbytes;
    slot->offset = (uintptr_t)message->payload - (mapped ? (uintptr_t)message->segment_start : 0);
    slot->segment_id = message->segment_id;
    slot->cooperates = message->cooperates && !self->cannot_cooperate;
    publish(self, slot, mapped ? FRAGMENT_MAPPED : FRAGMENT_PULLED, message);
    self->lending = true;
    return LINK_AGAIN;
}

static LinkStatus shm_flush(Link *);

static void cooperate(ShmLink *self, const Message *message) {
    InvitationState outcome = accept_invitation(&self->out->invitation, self->connection->peer_pid,
                                                message->payload, message->header.nbytes);
    self->cannot_cooperate |= outcome == INVITATION_REFUSED;
    if (outcome != INVITATION_NONE)
        shm_flush(&self->link);
}

OFF_PATH static LinkStatus await_loan(ShmLink *self, Message *message) {
    bool shut = peer_has_shut(self); /* First: a peer may release the loan and then shut. */
    if (message->cooperates && !shut)
        cooperate(self, message);
    look_for_releases(self);
    if (self->n_seen_released != self->n_written)
        return shut ? LINK_BROKEN : LINK_AGAIN;
    self->lending = false;
    /* Relaxed: it was written before the release that we have just seen. */
    size_t declined = atomic_load_explicit(&self->out->declined_bytes, memory_order_relaxed);
    message->sent_bytes = message->header.nbytes - min_size(declined, message->header.nbytes);
    if (declined)
        self->declined[message->way] = true;
    return send_staged(self, message);
}

static LinkStatus shm_send(Link *link, Message *message) {
    ShmLink *self = (ShmLink *)link;
    if (message->header.nbytes <= INLINE_BYTES)
        return send_inline(self, message);
    if (self->lending)
        return await_loan(self, message);
    if (message->begun)
        return send_staged(self, message);
    size_t nbytes = message->header.nbytes;
    if (nbytes > SMALL_MESSAGE_BYTES && message->way >= WAY_PULLED && !self->declined[message->way])
        return lend(self, message);
    bool suits_board = message->board_cell && MIN_BOARD_BYTES <= nbytes && nbytes <= CELL_BYTES;
    return suits_board ? send_on_board(self, message) : send_staged(self, message);
}

static LinkStatus shm_flush(Link *link) {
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

/* ---- Reading ---- */

static const Slot *current_slot(const ShmLink *self) {
    return slot_at(self->in, self->n_read);
}

static bool slot_has_arrived(ShmLink *self) {
    /* Acquire: pairs with `publish`. */
    return has_incoming(self) && atomic_load_explicit(&current_slot(self)->stamp,
                                                      memory_order_acquire) == self->n_read + 1;
}

static LinkStatus await_slot(ShmLink *self) {
    if (slot_has_arrived(self))
        return LINK_DONE;
    if (!peer_has_shut(self))
        return LINK_AGAIN;
    return slot_has_arrived(self) ? LINK_DONE : LINK_BROKEN;
}

static void release_slot(ShmLink *self) {
    if (self->borrowing) /* Relaxed: the release below orders it. */
        atomic_store_explicit(&self->in->declined_bytes, self->link.unread_bytes,
                              memory_order_relaxed);
    self->borrowing = false;
    /* Release: our reads of the fragment come before the writer's reuse of it. */
    atomic_store_explicit(&self->in->n_released, ++self->n_read, memory_order_release);
    if (self->is_on_board) /* Second: the cells of unreleased slots are released for the dead. */
        remove_reader(self->connection->peer_board, self->cell);
    self->is_on_board = false;
}

/* How much of the loan we are to read now. The first time, the lender is invited to the rest. */
static size_t divide_loan(ShmLink *self, const Slot *slot, char *target) {
    size_t nbytes = self->link.unread_bytes;
    if (target && slot->cooperates && !self->invited_bytes && nbytes == self->link.header.nbytes &&
        nbytes >= MIN_COOPERATIVE_BYTES) {
        if (!self->n_lender_shares)
            self->n_lender_shares = may_invite(self->connection->peer_pid) ? N_SHARES / 2 : -1;
        if (self->n_lender_shares < 0)
            return nbytes;
        size_t own_bytes = nbytes / N_SHARES * (N_SHARES - self->n_lender_shares) & -GRAIN_BYTES;
        self->invited_bytes = nbytes - own_bytes;
        self->was_first = false;
        invite(&self->in->invitation, target + own_bytes, self->invited_bytes);
    }
    return nbytes - self->invited_bytes;
}

/* Done once the lender will write no more. `*nbytes` is how much it did write. */
OFF_PATH static LinkStatus end_invitation(ShmLink *self, size_t *nbytes) {
    InvitationState outcome = settle_invitation(&self->in->invitation);
    if (outcome == INVITATION_ACCEPTED) {
        self->was_first = true;
        return peer_has_shut(self) ? link_break(&self->link, 0) : LINK_AGAIN;
    }
    *nbytes = outcome == INVITATION_WRITTEN ? self->invited_bytes : 0;
    self->invited_bytes = 0;
    /* Next time, whoever was first gets more. */
    int n_shares = self->n_lender_shares + (self->was_first ? -1 : 1);
    if (*nbytes && FEWEST_SHARES <= n_shares && n_shares <= N_SHARES - FEWEST_SHARES)
        self->n_lender_shares = n_shares;
    return LINK_DONE;
}

/* Give back a loan that we cannot read. The writer stages what is left of the message. */
static LinkStatus decline_loan(ShmLink *self) {
    LinkStatus status = self->invited_bytes ? end_invitation(self, &(size_t){0}) : LINK_DONE;
    if (status != LINK_DONE)
        return status;
    release_slot(self);
    shm_flush(&self->link);
    return LINK_AGAIN;
}

OFF_PATH static LinkStatus open_mapped(ShmLink *self, const Slot *slot, char *target) {
    if (!self->segments && !(self->segments = calloc(N_SEGMENTS, sizeof(Segment))))
        return decline_loan(self);
    Segment *segment = &self->segments[slot->segment_id % N_SEGMENTS];
    if (segment->id != slot->segment_id) {
        if (!self->link.wanted_segment) {
            self->link.wanted_segment = slot->segment_id;
            return LINK_NEEDS_MAPPING;
        }
        /* Acquire: pairs with `shm_provide_segment`. */
        if (!atomic_exchange_explicit(&self->answered, false, memory_order_acquire))
            return LINK_AGAIN;
        *segment = (Segment){self->link.wanted_segment, self->answer.start, self->answer.nbytes};
        self->link.wanted_segment = 0;
    }
    if (!segment->start)
        return decline_loan(self);
    uint64_t offset = slot->offset, nbytes = self->link.header.nbytes;
    if (offset > segment->nbytes || nbytes > segment->nbytes - offset)
        return link_break(&self->link, EPROTO);
    self->fragment = segment->start + offset + nbytes - self->link.unread_bytes;
    self->fragment_bytes = divide_loan(self, slot, target);
    return LINK_DONE;
}

/* Copy the next bytes of a pulled loan to `target`, where they become the current fragment. */
OFF_PATH static LinkStatus pull(ShmLink *self, const Slot *slot, char *target, size_t nbytes) {
    uintptr_t address = slot->offset + self->link.header.nbytes - self->link.unread_bytes;
    struct iovec here = {target, nbytes}, there = {(void *)address, nbytes};
    pid_t pid = self->connection->peer_pid;
    if (!target || !pid || process_vm_readv(pid, &here, 1, &there, 1, 0) != (ssize_t)nbytes)
        return decline_loan(self);
    self->fragment = target;
    self->fragment_bytes = nbytes;
    return LINK_DONE;
}

/* Make `fragment` show unread bytes. Pulled ones go to `target`, if there is one. */
static LinkStatus open_fragment(ShmLink *self, char *target) {
    if (self->fragment_bytes)
        return LINK_DONE;
    LinkStatus status = await_slot(self);
    if (status != LINK_DONE)
        return status;
    const Slot *slot = current_slot(self);
    size_t unread = self->link.unread_bytes;
    uint64_t nbytes = slot->nbytes, offset = slot->offset;
    switch (slot->kind) {
    case FRAGMENT_INLINE:
        if (unread > INLINE_BYTES)
            break;
        self->fragment = slot->bytes;
        self->fragment_bytes = unread;
        return LINK_DONE;
    case FRAGMENT_STAGED:
        if (!nbytes || nbytes > unread || offset > ARENA_BYTES || nbytes > ARENA_BYTES - offset)
            break;
        self->fragment = self->in->arena + offset;
        self->fragment_bytes = nbytes;
        return LINK_DONE;
    case FRAGMENT_ON_BOARD:
        if (nbytes != unread || nbytes > CELL_BYTES || offset >= N_CELLS)
            break;
        self->is_on_board = true;
        self->cell = offset;
        self->fragment = self->connection->peer_board->cells[offset];
        self->fragment_bytes = nbytes;
        return LINK_DONE;
    case FRAGMENT_MAPPED:
        self->borrowing = true;
        return open_mapped(self, slot, target);
    case FRAGMENT_PULLED:
        self->borrowing = true;
        if (target)
            return pull(self, slot, target, divide_loan(self, slot, target));
        if (!self->bounce)
            self->bounce = aligned_alloc(CACHE_LINE_BYTES, BOUNCE_BYTES);
        return pull(self, slot, self->bounce, min_size(unread, BOUNCE_BYTES));
    }
    return link_break(&self->link, EPROTO);
}

static LinkStatus shm_peek(Link *link) {
    ShmLink *self = (ShmLink *)link;
    if (link->receiving)
        return LINK_DONE;
    LinkStatus status = await_slot(self);
    if (status == LINK_DONE)
        link_begin_message(link, &current_slot(self)->header);
    return status;
}

static LinkStatus shm_view(Link *link, const char **bytes, size_t *nbytes) {
    ShmLink *self = (ShmLink *)link;
    LinkStatus status = open_fragment(self, NULL);
    *bytes = self->fragment;
    *nbytes = self->fragment_bytes;
    return status;
}

static LinkStatus shm_consume(Link *link, size_t nbytes) {
    ShmLink *self = (ShmLink *)link;
    if (self->borrowing) {
        /* Our reads come before this look at the flag; the owner shuts before it writes again. */
        atomic_thread_fence(memory_order_acquire);
        if (peer_has_shut(self))
            return link_break(link, 0);
    }
    link_count_read(link, nbytes);
    if (nbytes) {
        self->fragment += nbytes;
        self->fragment_bytes -= nbytes;
    }
    if (self->borrowing ? !link->receiving : !self->fragment_bytes)
        release_slot(self);
    return LINK_DONE;
}

static LinkStatus shm_read(Link *link, char *target, size_t *nbytes) {
    ShmLink *self = (ShmLink *)link;
    LinkStatus status = LINK_DONE;
    if (self->invited_bytes == link->unread_bytes && self->invited_bytes) {
        status = end_invitation(self, &self->fragment_bytes);
        self->fragment = target;
    }
    if (status != LINK_DONE || (status = open_fragment(self, target)) != LINK_DONE)
        return status;
    *nbytes = self->fragment_bytes;
    if (self->fragment != target)
        (link->bypasses_cache ? streaming_copy : cached_copy)(target, self->fragment, *nbytes);
    return shm_consume(link, *nbytes);
}

void shm_provide_segment(Link *link, const char *start, size_t nbytes) {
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
     * before any later write to memory that was lent. */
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
