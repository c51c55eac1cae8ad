/* Frames messages on a stream of bytes: padding, header, payload.
 *
 * The padding starts each payload at a multiple of GRAIN_BYTES in the stream, and the inbox keeps
 * each byte at its stream position modulo that, so payloads can be reduced where they arrive. */
#include "stream.h"

#include <errno.h>
#include <stdalign.h>
#include <stdlib.h>
#include <string.h>

#include "copy.h"

enum { OUTBOX_BYTES = 64 << 10, INBOX_BYTES = 256 << 10 };

typedef struct {
    Link link;
    const StreamOps *io;
    void *stream;
    uint64_t out_position, in_position; /* Bytes accepted and consumed so far. */
    size_t out_start, out_end, in_start, in_end;
    char outbox[OUTBOX_BYTES]; /* Small messages wait here, to share a write. */
    alignas(GRAIN_BYTES) char inbox[INBOX_BYTES + GRAIN_BYTES];
} StreamLink;

static size_t padding_at(uint64_t position) {
    return -(position + sizeof(Header)) % GRAIN_BYTES;
}

static LinkStatus status_of(StreamLink *self, ssize_t result) {
    return result > 0 ? LINK_DONE : result == 0 ? LINK_AGAIN : link_break(&self->link, errno);
}

/* ---- Writing ---- */

/* Write the outbox, then what is left of `message`, if there is one. */
static LinkStatus write_out(StreamLink *self, Message *message) {
    for (;;) {
        struct iovec parts[MOST_STREAM_PARTS];
        int n_parts = 0;
        size_t waiting = self->out_end - self->out_start;
        if (waiting)
            parts[n_parts++] = (struct iovec){self->outbox + self->out_start, waiting};
        else
            self->out_start = self->out_end = 0;
        if (message && message->sent_bytes < message->header.nbytes)
            parts[n_parts++] = (struct iovec){(char *)message->payload + message->sent_bytes,
                                              message->header.nbytes - message->sent_bytes};
        if (!n_parts)
            return LINK_DONE;
        ssize_t written = self->io->write(self->stream, parts, n_parts);
        if (written <= 0)
            return status_of(self, written);
        self->out_start += min_size(written, waiting);
        if ((size_t)written > waiting)
            message->sent_bytes += written - waiting;
    }
}

static LinkStatus stream_flush(Link *link) {
    return write_out((StreamLink *)link, NULL);
}

static LinkStatus stream_send(Link *link, Message *message) {
    StreamLink *self = (StreamLink *)link;
    if (message->begun)
        return write_out(self, message);
    size_t nbytes = message->header.nbytes, padding = padding_at(self->out_position);
    bool small = nbytes <= SMALL_MESSAGE_BYTES;
    size_t boxed = padding + sizeof(Header) + (small ? nbytes : 0);
    if (self->out_end + boxed > OUTBOX_BYTES) {
        LinkStatus status = stream_flush(link);
        if (status != LINK_DONE)
            return status;
    }
    char *frame = self->outbox + self->out_end;
    memset(frame, 0, padding);
    memcpy(frame + padding, &message->header, sizeof(Header));
    if (small && nbytes)
        memcpy(frame + padding + sizeof(Header), message->payload, nbytes);
    self->out_end += boxed;
    self->out_position += padding + sizeof(Header) + nbytes;
    message->begun = true;
    return small ? LINK_DONE : write_out(self, message);
}

/* ---- Reading ---- */

static size_t buffered(const StreamLink *self) {
    return self->in_end - self->in_start;
}

/* Have at least `least` bytes in the inbox, reading up to `most` if that takes a read. */
static LinkStatus fill(StreamLink *self, size_t least, size_t most) {
    while (buffered(self) < least) {
        size_t kept = buffered(self), start = self->in_position % GRAIN_BYTES;
        memmove(self->inbox + start, self->inbox + self->in_start, kept);
        self->in_start = start;
        self->in_end = start + kept;
        ssize_t got = self->io->read(self->stream, self->inbox + self->in_end, most - kept);
        if (got <= 0)
            return status_of(self, got);
        self->in_end += got;
    }
    return LINK_DONE;
}

static void discard(StreamLink *self, size_t nbytes) {
    self->in_start += nbytes;
    self->in_position += nbytes;
}

static LinkStatus stream_peek(Link *link) {
    StreamLink *self = (StreamLink *)link;
    if (link->receiving)
        return LINK_DONE;
    size_t padding = padding_at(self->in_position);
    LinkStatus status = fill(self, padding + sizeof(Header), READ_AHEAD_BYTES);
    if (status == LINK_DONE) {
        Header header;
        memcpy(&header, self->inbox + self->in_start + padding, sizeof header);
        discard(self, padding + sizeof header);
        link_begin_message(link, &header);
    }
    return status;
}

static LinkStatus stream_view(Link *link, const char **bytes, size_t *nbytes) {
    StreamLink *self = (StreamLink *)link;
    size_t unread = link->unread_bytes;
    LinkStatus status =
        fill(self, min_size(unread, GRAIN_BYTES), min_size(unread + READ_AHEAD_BYTES, INBOX_BYTES));
    *bytes = self->inbox + self->in_start;
    *nbytes = buffered(self) >= unread ? unread : buffered(self) & -(size_t)GRAIN_BYTES;
    return status;
}

static LinkStatus stream_consume(Link *link, size_t nbytes) {
    discard((StreamLink *)link, nbytes);
    link_count_read(link, nbytes);
    return LINK_DONE;
}

static LinkStatus stream_read(Link *link, const Target *target, size_t *nbytes) {
    StreamLink *self = (StreamLink *)link;
    if (buffered(self)) {
        *nbytes = min_size(buffered(self), link->unread_bytes);
        cached_copy(target->start, self->inbox + self->in_start, *nbytes);
        return stream_consume(link, *nbytes);
    }
    ssize_t got = self->io->read(self->stream, target->start, link->unread_bytes);
    if (got > 0) {
        *nbytes = got;
        self->in_position += got;
        link_count_read(link, got);
    }
    return status_of(self, got);
}

/* ---- Life cycle ---- */

static void stream_describe_wait(Link *link, int wants, struct pollfd *wait) {
    StreamLink *self = (StreamLink *)link;
    self->io->describe_wait(self->stream, wants, wait);
}

static void stream_set_asleep(Link *link, bool asleep) {
    StreamLink *self = (StreamLink *)link;
    if (self->io->set_asleep)
        self->io->set_asleep(self->stream, asleep);
}

static void stream_shut(Link *link) {
    StreamLink *self = (StreamLink *)link;
    if (self->io->shut)
        self->io->shut(self->stream);
}

static void stream_destroy(Link *link) {
    StreamLink *self = (StreamLink *)link;
    if (self->io->destroy)
        self->io->destroy(self->stream, link->lingers);
    free(self);
}

static const LinkOps stream_ops = {
    .send = stream_send,
    .flush = stream_flush,
    .peek = stream_peek,
    .view = stream_view,
    .consume = stream_consume,
    .read = stream_read,
    .set_asleep = stream_set_asleep,
    .describe_wait = stream_describe_wait,
    .shut = stream_shut,
    .destroy = stream_destroy,
};

Link *stream_link_new(const StreamOps *io, void *stream) {
    StreamLink *self = aligned_alloc(alignof(StreamLink), sizeof *self);
    if (!self)
        return NULL;
    memset(self, 0, offsetof(StreamLink, outbox)); /* The boxes are committed as they are used. */
    self->link.ops = &stream_ops;
    self->io = io;
    self->stream = stream;
    return &self->link;
}
