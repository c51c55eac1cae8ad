/* The half of a shared-memory link that reads: a message's fragments, or all of it in place. */
#include "shm_link.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/uio.h>

#include "copy.h"

enum {
    BOUNCE_BYTES = 128 << 10,
    N_SHARES = 32, /* A sender that writes a part is given some of so many shares of a message. */
    FEWEST_SHARES = 4,
};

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
    if (self->is_zero_copy) /* Relaxed: the release below orders it. */
        atomic_store_explicit(&self->in->declined_bytes, self->link.unread_bytes,
                              memory_order_relaxed);
    self->is_zero_copy = false;
    /* Release: our reads of the fragment come before the writer's reuse of it. */
    atomic_store_explicit(&self->in->n_released, ++self->n_read, memory_order_release);
    if (self->is_multicast) /* Second: the cells of unreleased slots are released for the dead. */
        remove_reader(self->connection->peer_multicast, self->cell);
    self->is_multicast = false;
}

/* ---- Zero-copy messages ---- */

static void invite_sender(ShmLink *self, Share share, const Target *target) {
    if (!self->n_sender_shares)
        self->n_sender_shares = may_invite(self->connection->peer_pid) ? N_SHARES / 2 : -1;
    if (self->n_sender_shares < 0)
        return;
    size_t nbytes = self->link.unread_bytes, own_bytes = 0;
    if (share == SHARE_PART)
        own_bytes = nbytes / N_SHARES * (N_SHARES - self->n_sender_shares) & -GRAIN_BYTES;
    char *start = target->start + own_bytes;
    Whereabouts where = {target->segment_id, (uintptr_t)start - (uintptr_t)target->segment_start,
                         target->copy};
    self->invited_bytes = nbytes - own_bytes;
    self->was_first = false;
    invite(&self->in->invitation, start, self->invited_bytes, where);
    if (!own_bytes) /* Nothing else will wake the sender. */
        shm_flush(&self->link);
}

/* Done once the sender will write no more. `*nbytes` is how much it did write. */
static LinkStatus end_invitation(ShmLink *self, size_t *nbytes) {
    Invitation *invitation = &self->in->invitation;
    bool is_for_all = self->invited_bytes == self->link.header.nbytes;
    bool shut = peer_has_shut(self); /* First: a peer may write its share and then shut. */
    InvitationState outcome = look_at_invitation(invitation);
    if (outcome == INVITATION_OPEN && !is_for_all) /* The sender is late, so we do its part. */
        outcome = settle_invitation(invitation);
    if (outcome == INVITATION_OPEN || outcome == INVITATION_ACCEPTED) {
        self->was_first = true;
        return shut ? link_break(&self->link, 0) : LINK_AGAIN;
    }
    *nbytes = outcome == INVITATION_WRITTEN ? self->invited_bytes : 0;
    self->invited_bytes = 0;
    if (*nbytes && is_for_all) {
        self->is_zero_copy = false; /* We have read nothing of the sender's, and it has gone on. */
    } else if (*nbytes) {           /* Next time, whoever was first gets more. */
        int n_shares = self->n_sender_shares + (self->was_first ? -1 : 1);
        if (FEWEST_SHARES <= n_shares && n_shares <= N_SHARES - FEWEST_SHARES)
            self->n_sender_shares = n_shares;
    }
    return LINK_DONE;
}

/* For a message that we cannot read in place. The writer stages what is left of it. */
static LinkStatus decline_zero_copy(ShmLink *self) {
    LinkStatus status = self->invited_bytes ? end_invitation(self, &(size_t){0}) : LINK_DONE;
    if (status != LINK_DONE)
        return status;
    release_slot(self);
    shm_flush(&self->link);
    return LINK_AGAIN;
}

static LinkStatus open_mapped(ShmLink *self, const Slot *slot, size_t nbytes) {
    Segment segment;
    LinkStatus status = find_segment(self, slot->segment_id, &segment);
    if (status != LINK_DONE)
        return status;
    if (!segment.start)
        return decline_zero_copy(self);
    uint64_t offset = slot->offset, total = self->link.header.nbytes;
    if (!holds(&segment, offset, total))
        return link_break(&self->link, EPROTO);
    self->fragment = segment.start + offset + total - self->link.unread_bytes;
    self->fragment_bytes = nbytes;
    return LINK_DONE;
}

/* Copy the next bytes of a pulled message to `target`, where they become the current fragment. */
static LinkStatus pull(ShmLink *self, const Slot *slot, char *target, size_t nbytes) {
    uintptr_t address = slot->offset + self->link.header.nbytes - self->link.unread_bytes;
    struct iovec here = {target, nbytes}, there = {(void *)address, nbytes};
    pid_t pid = self->connection->peer_pid;
    if (!target || !pid || process_vm_readv(pid, &here, 1, &there, 1, 0) != (ssize_t)nbytes)
        return decline_zero_copy(self);
    self->fragment = target;
    self->fragment_bytes = nbytes;
    return LINK_DONE;
}

OFF_PATH static LinkStatus open_zero_copy(ShmLink *self, const Slot *slot, const Target *target) {
    size_t unread = self->link.unread_bytes;
    if (!self->is_zero_copy && slot->share && target)
        invite_sender(self, slot->share, target);
    self->is_zero_copy = true;
    if (self->invited_bytes == unread) {
        LinkStatus status = end_invitation(self, &self->fragment_bytes);
        self->fragment = target->start;
        if (status != LINK_DONE || self->fragment_bytes)
            return status;
    }
    if (slot->kind == FRAGMENT_MAPPED)
        return open_mapped(self, slot, unread - self->invited_bytes);
    if (target)
        return pull(self, slot, target->start, unread - self->invited_bytes);
    if (!self->bounce)
        self->bounce = aligned_alloc(CACHE_LINE_BYTES, BOUNCE_BYTES);
    return pull(self, slot, self->bounce, min_size(unread, BOUNCE_BYTES));
}

/* ---- Fragments ---- */

/* Make `fragment` show unread bytes. Zero-copy ones may go straight into any `target`. */
static LinkStatus open_fragment(ShmLink *self, const Target *target) {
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
    case FRAGMENT_MULTICAST:
        if (nbytes != unread || nbytes > CELL_BYTES || offset >= N_CELLS)
            break;
        self->is_multicast = true;
        self->cell = offset;
        self->fragment = self->connection->peer_multicast->cells[offset];
        self->fragment_bytes = nbytes;
        return LINK_DONE;
    case FRAGMENT_MAPPED:
    case FRAGMENT_PULLED:
        if (unread <= SMALL_MESSAGE_BYTES && !self->is_zero_copy)
            break;
        return open_zero_copy(self, slot, target);
    }
    return link_break(&self->link, EPROTO);
}

LinkStatus shm_peek(Link *link) {
    ShmLink *self = (ShmLink *)link;
    if (link->receiving)
        return LINK_DONE;
    LinkStatus status = await_slot(self);
    if (status == LINK_DONE)
        link_begin_message(link, &current_slot(self)->header);
    return status;
}

LinkStatus shm_view(Link *link, const char **bytes, size_t *nbytes) {
    ShmLink *self = (ShmLink *)link;
    LinkStatus status = open_fragment(self, NULL);
    *bytes = self->fragment;
    *nbytes = self->fragment_bytes;
    return status;
}

LinkStatus shm_consume(Link *link, size_t nbytes) {
    ShmLink *self = (ShmLink *)link;
    if (self->is_zero_copy) {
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
    if (self->is_zero_copy ? !link->receiving : !self->fragment_bytes)
        release_slot(self);
    return LINK_DONE;
}

LinkStatus shm_read(Link *link, const Target *target, size_t *nbytes) {
    ShmLink *self = (ShmLink *)link;
    LinkStatus status = open_fragment(self, target);
    if (status != LINK_DONE)
        return status;
    *nbytes = self->fragment_bytes;
    if (self->fragment != target->start)
        copy_by(target->copy, target->start, self->fragment, *nbytes);
    return shm_consume(link, *nbytes);
}
