/* Writes the frames of all streams to their one socket. */
#include <errno.h>
#include <sys/socket.h>

#include "tcp_stream.h"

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
        tcp_wake(self->writer);
        self->writer = NULL;
    }
}

bool tcp_flush(TcpConnection *self) {
    Fifo *backlog = &self->backlog;
    if (self->writer)
        continue_frame(self);
    if (!self->writer && fifo_size(backlog)) {
        struct iovec rest = {backlog->bytes + backlog->start, fifo_size(backlog)};
        fifo_drop(backlog, send_parts(self, &rest, 1));
    }
    return !self->writer && !fifo_size(backlog);
}

void tcp_send_control(Stream *stream, FrameKind kind, size_t nbytes) {
    TcpConnection *self = stream->connection;
    Frame frame = {key_of_link(other_end(stream->id)), kind, nbytes, {0}};
    if (!self->write_error && !fifo_append(&self->backlog, &frame, sizeof frame))
        tcp_break_off(self, ENOMEM);
    tcp_flush(self);
}

void tcp_begin_frame(Stream *stream, const struct iovec *parts, int n_parts) {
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
        tcp_break_off(self, ENOMEM);
}

void tcp_shut(Stream *stream) {
    if (stream->has_shut)
        return;
    if (stream->connection->writer == stream)
        copy_rest_of_frame(stream->connection);
    stream->has_shut = true;
    stream->is_asleep = false;
    fifo_drop(&stream->parked, fifo_size(&stream->parked));
    tcp_send_control(stream, FRAME_END, 0);
}
