/* The half of a shared-memory link that writes: it stages a message, or shows where it lies. */
#include "shm_link.h"

#include "copy.h"
#include "restartable.h"

enum {
    /* A staged message is cut into up to eight fragments, so that the reader starts early. */
    MIN_FRAGMENT_BYTES = 32 << 10,
    MAX_FRAGMENT_BYTES = 64 << 10,
    MIN_USED_ARENA_BYTES = 64 << 10,
    /* Lines that have left the reader's cache are quicker to write, so wrapping late pays; but not
     * where the arenas for several peers compete for the cache. */
    MESSAGES_PER_WRAP_ALONE = 16,
    MESSAGES_PER_WRAP_SHARED = 2,
    MIN_MULTICAST_BYTES = 2 << 10,
};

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
    uint64_t wrapped = self->arena_head + -self->arena_head % ARENA_BYTES;
    if (end > ARENA_BYTES)
        return wrapped;
    const Multicast *multicast = self->connection->multicast;
    bool is_alone = atomic_load_explicit(&multicast->only_peer, memory_order_relaxed) >= 0;
    size_t n_messages = is_alone ? MESSAGES_PER_WRAP_ALONE : MESSAGES_PER_WRAP_SHARED;
    if (end <= MIN_USED_ARENA_BYTES || end <= n_messages * message_bytes)
        return self->arena_head;
    look_for_releases(self);
    return seems_to_have_room(self, wrapped + 2 * message_bytes) ? wrapped : self->arena_head;
}

static void stage(char *to, const Message *message, size_t nbytes) {
    const char *from = message->payload + message->sent_bytes;
    copy_by(message->way == WAY_STREAMED ? COPY_STREAMING : message->copy, to, from, nbytes);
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
    Multicast *multicast = self->connection->multicast;
    uint64_t owner = mix(self->id.communicator, self->id.rank);
    bool holds_some = false;
    if ((*message->multicast_cell = claim_cell(multicast, owner, &holds_some)) == NO_CELL &&
        holds_some) {
        look_for_releases(self);
        if (self->n_seen_released != self->n_written)
            return wait_for_reader(self);
        /* Our own reader may have been the last, just now. */
        if ((*message->multicast_cell = claim_cell(multicast, owner, &holds_some)) == NO_CELL &&
            holds_some)
            return LINK_HELD_UP;
    }
    if (*message->multicast_cell != NO_CELL) {
        stage(multicast->cells[cell_of(*message->multicast_cell)], message, message->header.nbytes);
        note_filled(multicast, *message->multicast_cell);
    }
    return LINK_DONE;
}

OFF_PATH static LinkStatus send_multicast(ShmLink *self, Message *message) {
    Slot *slot = claim_slot(self, self->arena_head);
    if (!slot)
        return wait_for_reader(self);
    if (*message->multicast_cell == NO_CELL ||
        !add_reader(self->connection->multicast, *message->multicast_cell)) {
        LinkStatus status = fill_cell(self, message);
        if (status != LINK_DONE)
            return status;
        if (*message->multicast_cell == NO_CELL)
            return send_staged(self, message);
    }
    slot->nbytes = message->sent_bytes = message->header.nbytes;
    slot->offset = cell_of(*message->multicast_cell);
    publish(self, slot, FRAGMENT_MULTICAST, message);
    return LINK_DONE;
}

OFF_PATH static LinkStatus send_zero_copy(ShmLink *self, Message *message) {
    Slot *slot = claim_slot(self, self->arena_head);
    if (!slot)
        return wait_for_reader(self);
    bool mapped = message->way == WAY_MAPPED;
    slot->nbytes = message->header.nbytes;
    slot->offset = (uintptr_t)message->payload - (mapped ? (uintptr_t)message->segment_start : 0);
    slot->segment_id = message->segment_id;
    slot->share = message->share;
    publish(self, slot, mapped ? FRAGMENT_MAPPED : FRAGMENT_PULLED, message);
    self->awaits_reader = true;
    return LINK_AGAIN;
}

/* Write the end of the message, if we are invited to. Done if that was all of it. */
static LinkStatus write_our_share(ShmLink *self, const Message *message) {
    Invitation *invitation = &self->out->invitation;
    size_t total = message->header.nbytes, nbytes = invited_bytes(invitation);
    if (nbytes < MIN_RESTARTABLE_BYTES || nbytes > total)
        return LINK_AGAIN;
    Whereabouts where = invitation->where;
    Segment segment = {0};
    if (where.segment_id && can_copy_restartably()) {
        LinkStatus status = find_segment(self, where.segment_id, &segment);
        if (status != LINK_DONE)
            return status;
    }
    if (!accept_invitation(invitation))
        return LINK_AGAIN;
    const char *source = message->payload + total - nbytes;
    bool is_written;
    if (holds(&segment, where.offset_bytes, nbytes)) {
        is_written = write_mapped(invitation, segment.start + where.offset_bytes, source, nbytes);
    } else {
        pid_t reader = self->kernel_refuses_writes ? 0 : self->connection->peer_pid;
        is_written = write_by_kernel(invitation, reader, source, nbytes);
        self->kernel_refuses_writes = !is_written;
    }
    shm_flush(&self->link);
    return is_written && nbytes == total ? LINK_DONE : LINK_AGAIN;
}

OFF_PATH static LinkStatus await_reader(ShmLink *self, Message *message) {
    bool shut = peer_has_shut(self); /* First: a peer may release the slot and then shut. */
    LinkStatus status = message->share && !shut ? write_our_share(self, message) : LINK_AGAIN;
    if (status != LINK_AGAIN) {
        self->awaits_reader = status != LINK_DONE;
        return status;
    }
    look_for_releases(self);
    if (self->n_seen_released != self->n_written)
        return shut ? LINK_BROKEN : LINK_AGAIN;
    self->awaits_reader = false;
    /* Relaxed: it was written before the release that we have just seen. */
    size_t declined = atomic_load_explicit(&self->out->declined_bytes, memory_order_relaxed);
    message->sent_bytes = message->header.nbytes - min_size(declined, message->header.nbytes);
    if (declined)
        self->declined[message->way] = true;
    return send_staged(self, message);
}

LinkStatus shm_send(Link *link, Message *message) {
    ShmLink *self = (ShmLink *)link;
    if (message->header.nbytes <= INLINE_BYTES)
        return send_inline(self, message);
    if (self->awaits_reader)
        return await_reader(self, message);
    if (message->begun)
        return send_staged(self, message);
    size_t nbytes = message->header.nbytes;
    if (nbytes > SMALL_MESSAGE_BYTES && message->way >= WAY_PULLED && !self->declined[message->way])
        return send_zero_copy(self, message);
    bool suits_multicast =
        message->multicast_cell && MIN_MULTICAST_BYTES <= nbytes && nbytes <= CELL_BYTES;
    return suits_multicast ? send_multicast(self, message) : send_staged(self, message);
}
