/* Carries many streams of bytes, one for each link, in frames on one socket.
 *
 * No stream waits for another. Whoever reads the socket *parks* the frames of other streams, and a
 * stream's credit bounds what can be parked for it. Whoever writes first finishes the frame that is
 * under way, from its owner's buffer. A stream that shuts leaves a copy of that frame's rest. */
#include "tcp.h"

#include <errno.h>
#include <linux/sockios.h>
#include <pthread.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include "fifo.h"
#include "stream.h"

enum {
    MOST_UNREAD_BYTES = 8 << 20,
    CREDIT_BYTES = MOST_UNREAD_BYTES / 4,
    MOST_FRAME_BYTES = 2 << 20,
    /* So much is copied behind the frame's header, since a write in one part is quicker. */
    MOST_COPIED_BYTES = 2 << 10,
    END_OF_FILE = -1,
};

typedef enum {
    FRAME_DATA = 1,
    FRAME_CREDIT, /* So many bytes have been read, and so many more may come. */
    FRAME_END,    /* Each end sends one, as its last. */
} FrameKind;

/* A whole grain, so that it does not shift the payloads that the kernel copies: see copy.h. */
typedef struct {
    IndexKey key; /* As the receiver sees the link. */
    uint32_t kind, nbytes;
    char padding[GRAIN_BYTES - sizeof(IndexKey) - 2 * sizeof(uint32_t)];
} Frame;

typedef struct TcpConnection TcpConnection;

/* It lasts until it has no link, and both ends have sent FRAME_END. */
typedef struct {
    Node node;
    TcpConnection *connection;
    LinkId id;
    bool has_link, has_shut, peer_has_shut, is_asleep;
    size_t credit_bytes;  /* That we may still send. */
    size_t written_bytes; /* That have left, and that the link has yet to hear of. */
    size_t allowed_bytes; /* That the peer may still send. */
    size_t owed_bytes;    /* That the link has read, and the peer has yet to hear of. */
    uint64_t sent_until;  /* Where its last data ends, among all that the socket has taken. */
    Fifo parked;
    uint64_t n_frames, n_frames_at_sleep, n_all_frames_at_sleep;
} Stream;

struct TcpConnection {
    Connection connection;
    pthread_mutex_t lock; /* Guards all of this and of the streams. No call under it blocks. */
    int socket, doorbell;
    Index streams;
    size_t n_unclaimed;

    /* Writing: first the frame that is under way, then the backlog. */
    int write_error;
    uint64_t sent_bytes;
    uint64_t owed_until; /* The same as `sent_until`, over the links that have closed in order. */
    Stream *writer;
    struct iovec parts[MOST_STREAM_PARTS + 1];
    int n_parts;
    size_t unsent_header_bytes;
    char head[sizeof(Frame) + MOST_COPIED_BYTES];
    Fifo backlog;

    /* Reading. */
    int read_error;
    bool has_dropped; /* Data for a stream that has shut, of which more may follow. */
    uint64_t n_frames;
    Stream *reader;
    size_t unread_bytes; /* Of the reader's frame. */
    size_t ahead_start, ahead_end;
    char ahead[sizeof(Frame) + READ_AHEAD_BYTES];
};

/* For news that is no longer on the socket, where this stream's sleeper looks. */
static void wake(Stream *stream) {
    if (stream->is_asleep) {
        stream->is_asleep = false;
        eventfd_write(stream->connection->doorbell, 1);
    }
}

/* Both processes learn of it, on all streams. */
RARELY static void break_off(TcpConnection *self, int error_number) {
    self->read_error = self->write_error = error_number;
    shutdown(self->socket, SHUT_RDWR);
}

static Stream *stream_for(TcpConnection *self, IndexKey key) {
    Node *node = index_first(&self->streams, key);
    if (node)
        return CONTAINER_OF(node, Stream, node);
    Stream *stream = malloc(sizeof *stream);
    if (stream)
        *stream = (Stream){.connection = self,
                           .id = link_of_key(key),
                           .credit_bytes = MOST_UNREAD_BYTES,
                           .allowed_bytes = MOST_UNREAD_BYTES};
    if (!stream || !index_push(&self->streams, key, &stream->node)) {
        free(stream);
        return NULL;
    }
    self->n_unclaimed++;
    return stream;
}

static bool free_if_over(Stream *stream) {
    if (stream->has_link || !stream->has_shut || !stream->peer_has_shut)
        return false;
    index_remove(&stream->connection->streams, key_of_link(stream->id), &stream->node);
    free(stream);
    return true;
}

/* ---- Writing ---- */

static size_t send_parts(TcpConnection *self, struct iovec *parts, int n_parts) {
    const int flags = MSG_DONTWAIT | MSG_NOSIGNAL;
    if (self->write_error)
        return 0;
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = n_parts};
    ssize_t sent = n_parts == 1 ? send(self->socket, parts->iov_base, parts->iov_len, flags)
                                : sendmsg(self->socket, &message, flags);
    if (sent < 0 && errno != EAGAIN && errno != EINTR)
        self->write_error = errno;
    self->sent_bytes += sent = sent < 0 ? 0 : sent;
    return sent;
}

static void continue_frame(TcpConnection *self) {
    size_t sent = send_parts(self, self->parts, self->n_parts), rest_bytes = 0;
    size_t header_bytes = min_size(sent, self->unsent_header_bytes);
    self->unsent_header_bytes -= header_bytes;
    self->writer->written_bytes += sent - header_bytes;
    for (struct iovec *part = self->parts; part < self->parts + self->n_parts; part++) {
        size_t nbytes = min_size(sent, part->iov_len);
        *part = (struct iovec){(char *)part->iov_base + nbytes, part->iov_len - nbytes};
        sent -= nbytes;
        rest_bytes += part->iov_len;
    }
    if (!rest_bytes) {
        self->writer->sent_until = self->sent_bytes;
        wake(self->writer);
        self->writer = NULL;
    }
}

/* True if nothing is left to write. */
static bool flush(TcpConnection *self) {
    Fifo *backlog = &self->backlog;
    if (self->writer)
        continue_frame(self);
    if (!self->writer && fifo_size(backlog)) {
        struct iovec rest = {backlog->bytes + backlog->start, fifo_size(backlog)};
        fifo_drop(backlog, send_parts(self, &rest, 1));
    }
    return !self->writer && !fifo_size(backlog);
}

static void send_word(Stream *stream, FrameKind kind, size_t nbytes) {
    TcpConnection *self = stream->connection;
    Frame frame = {key_of_link(other_end(stream->id)), kind, nbytes, {0}};
    if (!self->write_error && !fifo_append(&self->backlog, &frame, sizeof frame))
        break_off(self, ENOMEM);
    flush(self);
}

static void begin_frame(Stream *stream, const struct iovec *parts, int n_parts) {
    TcpConnection *self = stream->connection;
    size_t most = min_size(stream->credit_bytes, MOST_FRAME_BYTES), nbytes = 0;
    self->parts[0] = (struct iovec){self->head, self->unsent_header_bytes = sizeof(Frame)};
    self->n_parts = 1;
    for (const struct iovec *part = parts; part < parts + n_parts; part++) {
        size_t part_bytes = min_size(part->iov_len, most - nbytes);
        if ((nbytes += part_bytes) <= MOST_COPIED_BYTES) {
            memcpy(self->head + self->parts->iov_len, part->iov_base, part_bytes);
            self->parts->iov_len += part_bytes;
        } else {
            self->parts[self->n_parts++] = (struct iovec){part->iov_base, part_bytes};
        }
    }
    Frame frame = {key_of_link(other_end(stream->id)), FRAME_DATA, nbytes, {0}};
    memcpy(self->head, &frame, sizeof frame);
    self->writer = stream;
    stream->credit_bytes -= nbytes;
}

/* Its buffer is about to go back to the caller. */
static void copy_rest_of_frame(TcpConnection *self) {
    Fifo rest = {0}, *backlog = &self->backlog;
    bool is_whole = true;
    for (struct iovec *part = self->parts; part < self->parts + self->n_parts; part++)
        is_whole &= fifo_append(&rest, part->iov_base, part->iov_len);
    if (fifo_size(backlog))
        is_whole &= fifo_append(&rest, backlog->bytes + backlog->start, fifo_size(backlog));
    free(backlog->bytes);
    *backlog = rest;
    self->writer = NULL;
    if (!is_whole)
        break_off(self, ENOMEM);
}

static void shut(Stream *stream) {
    if (stream->has_shut)
        return;
    if (stream->connection->writer == stream)
        copy_rest_of_frame(stream->connection);
    stream->has_shut = true;
    stream->is_asleep = false;
    fifo_drop(&stream->parked, fifo_size(&stream->parked));
    send_word(stream, FRAME_END, 0);
}

/* ---- Reading ---- */

static size_t receive(TcpConnection *self, char *target, size_t nbytes) {
    if (self->read_error)
        return 0;
    ssize_t got = recv(self->socket, target, nbytes, MSG_DONTWAIT);
    if (got == 0 || (got < 0 && errno != EAGAIN && errno != EINTR))
        self->read_error = got ? errno : END_OF_FILE;
    return got < 0 ? 0 : got;
}

static size_t n_ahead(const TcpConnection *self) {
    return self->ahead_end - self->ahead_start;
}

static bool read_ahead(TcpConnection *self) {
    size_t kept = n_ahead(self);
    memmove(self->ahead, self->ahead + self->ahead_start, kept);
    self->ahead_start = 0;
    self->ahead_end = kept + receive(self, self->ahead + kept, sizeof self->ahead - kept);
    return self->ahead_end > kept;
}

/* Some of the current frame. With no target, it is dropped. */
static size_t read_payload(TcpConnection *self, char *target, size_t nbytes) {
    nbytes = min_size(nbytes, self->unread_bytes);
    if (!n_ahead(self) && target) {
        nbytes = receive(self, target, nbytes);
    } else {
        nbytes = n_ahead(self) || read_ahead(self) ? min_size(nbytes, n_ahead(self)) : 0;
        if (target)
            memcpy(target, self->ahead + self->ahead_start, nbytes);
        self->ahead_start += nbytes;
    }
    self->unread_bytes -= nbytes;
    return nbytes;
}

static bool park_payload(TcpConnection *self) {
    Stream *stream = self->reader;
    char *target = stream->has_shut ? NULL : fifo_reserve(&stream->parked, self->unread_bytes);
    if (!target && !stream->has_shut) {
        break_off(self, ENOMEM);
        return false;
    }
    size_t nbytes = read_payload(self, target, SIZE_MAX);
    self->has_dropped |= !target && nbytes;
    if (target && nbytes) {
        stream->parked.end += nbytes;
        wake(stream);
    }
    return nbytes;
}

/* False if it breaks the protocol. */
static bool take_frame(TcpConnection *self, Stream *stream, const Frame *frame) {
    switch (stream->peer_has_shut ? 0 : frame->kind) {
    case FRAME_DATA:
        if (frame->nbytes > stream->allowed_bytes)
            return false;
        stream->allowed_bytes -= self->unread_bytes = frame->nbytes;
        self->reader = stream;
        return true;
    case FRAME_CREDIT:
        stream->credit_bytes += frame->nbytes;
        return true;
    case FRAME_END:
        return stream->peer_has_shut = true;
    default:
        return false;
    }
}

static bool read_frame(TcpConnection *self) {
    Frame frame;
    if (n_ahead(self) < sizeof frame && (!read_ahead(self) || n_ahead(self) < sizeof frame))
        return false;
    memcpy(&frame, self->ahead + self->ahead_start, sizeof frame);
    Stream *stream = stream_for(self, frame.key);
    if (!stream || !take_frame(self, stream, &frame)) {
        break_off(self, stream ? EPROTO : ENOMEM);
        return false;
    }
    self->ahead_start += sizeof frame;
    self->n_frames++;
    stream->n_frames++;
    wake(stream);
    free_if_over(stream);
    return true;
}

/* False if the socket has no more. */
static bool read_on(TcpConnection *self) {
    return self->unread_bytes ? park_payload(self) : read_frame(self);
}

/* What has been read ahead shows in no poll, so it must not be left for another stream to find. */
static void hand_out_read_ahead(TcpConnection *self) {
    while (n_ahead(self) >= (self->unread_bytes ? 1 : sizeof(Frame)) && read_on(self)) {
    }
}

static size_t take_bytes(Stream *stream, char *target, size_t nbytes) {
    TcpConnection *self = stream->connection;
    if (fifo_size(&stream->parked)) {
        nbytes = min_size(nbytes, fifo_size(&stream->parked));
        memcpy(target, stream->parked.bytes + stream->parked.start, nbytes);
        fifo_drop(&stream->parked, nbytes);
        return nbytes;
    }
    while (!self->unread_bytes || self->reader != stream)
        if (stream->peer_has_shut || !read_on(self))
            return 0;
    return read_payload(self, target, nbytes);
}

/* ---- A stream, as its link uses it ---- */

static TcpConnection *lock(Stream *stream) {
    pthread_mutex_lock(&stream->connection->lock);
    return stream->connection;
}

/* Gives what a StreamOps function should, for so many bytes or else this error. */
static ssize_t unlock(TcpConnection *self, size_t nbytes, int error) {
    pthread_mutex_unlock(&self->lock);
    if (nbytes || !error)
        return nbytes;
    errno = error == END_OF_FILE ? 0 : error;
    return -1;
}

static ssize_t shared_write(void *argument, const struct iovec *parts, int n_parts) {
    Stream *stream = argument;
    TcpConnection *self = lock(stream);
    if (flush(self) && !stream->written_bytes) {
        while (!stream->credit_bytes && read_on(self)) {
        }
        hand_out_read_ahead(self);
        if (stream->credit_bytes) {
            begin_frame(stream, parts, n_parts);
            flush(self);
        }
    }
    size_t offered_bytes = 0;
    for (int i = 0; i < n_parts; i++)
        offered_bytes += parts[i].iov_len;
    size_t nbytes = min_size(stream->written_bytes, offered_bytes);
    stream->written_bytes -= nbytes;
    int error = self->write_error;
    if (!error && !stream->credit_bytes && self->writer != stream)
        error = stream->peer_has_shut ? END_OF_FILE : self->read_error;
    return unlock(self, nbytes, error);
}

static ssize_t shared_read(void *argument, char *target, size_t nbytes) {
    Stream *stream = argument;
    TcpConnection *self = lock(stream);
    nbytes = take_bytes(stream, target, nbytes);
    hand_out_read_ahead(self);
    if ((stream->owed_bytes += nbytes) >= CREDIT_BYTES) {
        send_word(stream, FRAME_CREDIT, stream->owed_bytes);
        stream->allowed_bytes += stream->owed_bytes;
        stream->owed_bytes = 0;
    } else if (fifo_size(&self->backlog)) {
        flush(self); /* The peer may be waiting for credit that is in there. */
    }
    return unlock(self, nbytes, stream->peer_has_shut ? END_OF_FILE : self->read_error);
}

static void shared_describe_wait(void *argument, int wants, struct pollfd *wait) {
    Stream *stream = argument;
    TcpConnection *self = lock(stream);
    bool lacks_credit = !stream->credit_bytes && self->writer != stream;
    bool reads = wants & WANT_READ || (wants & WANT_WRITE && lacks_credit);
    bool writes = (wants & WANT_WRITE && !lacks_credit) || fifo_size(&self->backlog);
    *wait = (struct pollfd){self->socket, (reads ? POLLIN : 0) | (writes ? POLLOUT : 0), 0};
    /* While only other streams are busy, each of their frames would wake this one's sleeper. */
    if (!writes && stream->n_frames == stream->n_frames_at_sleep &&
        self->n_frames != stream->n_all_frames_at_sleep)
        wait->fd = LOOK_AGAIN_SOON;
    stream->n_frames_at_sleep = stream->n_frames;
    stream->n_all_frames_at_sleep = self->n_frames;
    unlock(self, 0, 0);
}

static void shared_set_asleep(void *argument, bool asleep) {
    Stream *stream = argument;
    TcpConnection *self = lock(stream);
    stream->is_asleep = asleep;
    unlock(self, 0, 0);
}

static void shared_shut(void *stream) {
    TcpConnection *self = lock(stream);
    shut(stream);
    unlock(self, 0, 0);
}

static void shared_destroy(void *argument, bool lingers) {
    Stream *stream = argument;
    TcpConnection *self = lock(stream);
    shut(stream);
    if (lingers && stream->sent_until > self->owed_until)
        self->owed_until = stream->sent_until;
    stream->has_link = false;
    free_if_over(stream);
    unlock(self, 0, 0);
}

static const StreamOps shared_ops = {
    .write = shared_write,
    .read = shared_read,
    .describe_wait = shared_describe_wait,
    .set_asleep = shared_set_asleep,
    .shut = shared_shut,
    .destroy = shared_destroy,
};

/* ---- The connection ---- */

static bool is_unclaimed(const Stream *stream) {
    return !stream->has_link && !stream->has_shut;
}

static Link *tcp_open_link(Connection *connection, LinkId id) {
    TcpConnection *self = (TcpConnection *)connection;
    pthread_mutex_lock(&self->lock);
    Stream *stream = stream_for(self, key_of_link(id));
    Link *link = stream && is_unclaimed(stream) ? stream_link_new(&shared_ops, stream) : NULL;
    errno = stream && !is_unclaimed(stream) ? EEXIST : ENOMEM;
    if (link) {
        stream->has_link = true;
        stream->n_all_frames_at_sleep = self->n_frames;
        self->n_unclaimed--;
    }
    pthread_mutex_unlock(&self->lock);
    return link;
}

static bool tcp_clean_up(Connection *connection, bool (*is_closed)(LinkId, void *), void *context) {
    TcpConnection *self = (TcpConnection *)connection;
    pthread_mutex_lock(&self->lock);
    while (read_on(self)) {
    }
    IndexKey key;
    for (size_t at = 0; self->n_unclaimed && index_next(&self->streams, &at, &key);) {
        Stream *stream = stream_for(self, key);
        if (is_unclaimed(stream) && is_closed(stream->id, context)) {
            self->n_unclaimed--;
            shut(stream);
        }
        at += !free_if_over(stream);
    }
    flush(self);
    bool is_clean = (!fifo_size(&self->backlog) && !self->has_dropped) || self->write_error;
    self->has_dropped = false;
    pthread_mutex_unlock(&self->lock);
    return is_clean;
}

static unsigned tcp_state(Connection *connection) {
    TcpConnection *self = (TcpConnection *)connection;
    int unacknowledged_bytes = 0;
    pthread_mutex_lock(&self->lock);
    ioctl(self->socket, SIOCOUTQ, &unacknowledged_bytes);
    bool is_broken = self->read_error || self->write_error ||
                     poll(&(struct pollfd){self->socket, POLLRDHUP, 0}, 1, 0) > 0;
    unsigned state = (is_broken ? IS_BROKEN : 0) |
                     (self->writer || fifo_size(&self->backlog) ? IS_FULL : 0) |
                     (self->owed_until + unacknowledged_bytes > self->sent_bytes && self->owed_until
                          ? OWES_DELIVERY
                          : 0);
    pthread_mutex_unlock(&self->lock);
    return state;
}

static void tcp_note_peer_end(Connection *connection) {
    (void)connection; /* The socket says so itself, after the last of its bytes. */
}

static void tcp_close(Connection *connection) {
    TcpConnection *self = (TcpConnection *)connection;
    pthread_mutex_lock(&self->lock);
    self->socket = self->doorbell = -1;
    self->read_error = self->write_error = EBADF;
    pthread_mutex_unlock(&self->lock);
}

static void tcp_destroy(Connection *connection) {
    TcpConnection *self = (TcpConnection *)connection;
    IndexKey key;
    for (size_t at = 0; index_next(&self->streams, &at, &key); at++) {
        Stream *stream = stream_for(self, key);
        free(stream->parked.bytes);
        free(stream);
    }
    index_clear(&self->streams);
    free(self->backlog.bytes);
    free(self);
}

static const ConnectionOps tcp_ops = {
    .open_link = tcp_open_link,
    .clean_up = tcp_clean_up,
    .state = tcp_state,
    .note_peer_end = tcp_note_peer_end,
    .close = tcp_close,
    .destroy = tcp_destroy,
};

Connection *tcp_connection_new(int socket, int doorbell) {
    TcpConnection *self = calloc(1, sizeof *self);
    if (!self)
        return NULL;
    self->connection.ops = &tcp_ops;
    pthread_mutex_init(&self->lock, NULL);
    self->socket = socket;
    self->doorbell = doorbell;
    return &self->connection;
}
