/* One stream of a TCP connection, as its link uses it. */
#include <errno.h>

#include "tcp_stream.h"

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

static ssize_t tcp_stream_write(void *argument, const struct iovec *parts, int n_parts) {
    Stream *stream = argument;
    TcpConnection *self = lock(stream);
    if (tcp_flush(self) && !stream->written_bytes) {
        while (!stream->credit_bytes && tcp_read_on(self)) {
        }
        tcp_hand_out_read_ahead(self);
        if (stream->credit_bytes) {
            tcp_begin_frame(stream, parts, n_parts);
            tcp_flush(self);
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

static ssize_t tcp_stream_read(void *argument, char *target, size_t nbytes) {
    Stream *stream = argument;
    TcpConnection *self = lock(stream);
    nbytes = tcp_take_bytes(stream, target, nbytes);
    tcp_hand_out_read_ahead(self);
    if ((stream->owed_bytes += nbytes) >= CREDIT_BYTES) {
        tcp_send_control(stream, FRAME_CREDIT, stream->owed_bytes);
        stream->allowed_bytes += stream->owed_bytes;
        stream->owed_bytes = 0;
    } else if (fifo_size(&self->backlog)) {
        tcp_flush(self); /* The peer may be waiting for credit that is in there. */
    }
    return unlock(self, nbytes, stream->peer_has_shut ? END_OF_FILE : self->read_error);
}

static void tcp_stream_describe_wait(void *argument, int wants, struct pollfd *wait) {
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

static void tcp_stream_set_asleep(void *argument, bool asleep) {
    Stream *stream = argument;
    TcpConnection *self = lock(stream);
    stream->is_asleep = asleep;
    unlock(self, 0, 0);
}

static void tcp_stream_shut(void *stream) {
    TcpConnection *self = lock(stream);
    tcp_shut(stream);
    unlock(self, 0, 0);
}

static void tcp_stream_destroy(void *argument, bool lingers) {
    Stream *stream = argument;
    TcpConnection *self = lock(stream);
    tcp_shut(stream);
    if (lingers && stream->sent_until > self->owed_until)
        self->owed_until = stream->sent_until;
    stream->has_link = false;
    tcp_free_if_over(stream);
    unlock(self, 0, 0);
}

const StreamOps tcp_stream_ops = {
    .write = tcp_stream_write,
    .read = tcp_stream_read,
    .describe_wait = tcp_stream_describe_wait,
    .set_asleep = tcp_stream_set_asleep,
    .shut = tcp_stream_shut,
    .destroy = tcp_stream_destroy,
};
