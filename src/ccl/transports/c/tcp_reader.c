/* Reads frames from the socket, and parks those that are for other streams. */
#include <errno.h>
#include <sys/socket.h>

#include "tcp_stream.h"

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
        tcp_break_off(self, ENOMEM);
        return false;
    }
    size_t nbytes = read_payload(self, target, SIZE_MAX);
    self->has_dropped |= !target && nbytes;
    if (target && nbytes) {
        stream->parked.end += nbytes;
        tcp_wake(stream);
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
    Stream *stream = tcp_stream_for(self, frame.key);
    if (!stream || !take_frame(self, stream, &frame)) {
        tcp_break_off(self, stream ? EPROTO : ENOMEM);
        return false;
    }
    self->ahead_start += sizeof frame;
    self->n_frames++;
    stream->n_frames++;
    tcp_wake(stream);
    tcp_free_if_over(stream);
    return true;
}

bool tcp_read_on(TcpConnection *self) {
    return self->unread_bytes ? park_payload(self) : read_frame(self);
}

void tcp_hand_out_read_ahead(TcpConnection *self) {
    while (n_ahead(self) >= (self->unread_bytes ? 1 : sizeof(Frame)) && tcp_read_on(self)) {
    }
}

size_t tcp_take_bytes(Stream *stream, char *target, size_t nbytes) {
    TcpConnection *self = stream->connection;
    if (fifo_size(&stream->parked)) {
        nbytes = min_size(nbytes, fifo_size(&stream->parked));
        memcpy(target, stream->parked.bytes + stream->parked.start, nbytes);
        fifo_drop(&stream->parked, nbytes);
        return nbytes;
    }
    while (!self->unread_bytes || self->reader != stream)
        if (stream->peer_has_shut || !tcp_read_on(self))
            return 0;
    return read_payload(self, target, nbytes);
}
