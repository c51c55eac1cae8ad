/* A TCP connection: its streams, from their first frame or link to their end. */
#include <errno.h>
#include <linux/sockios.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include "tcp.h"
#include "tcp_stream.h"

RARELY void tcp_break_off(TcpConnection *self, int error_number) {
    self->read_error = self->write_error = error_number;
    shutdown(self->socket, SHUT_RDWR);
}

Stream *tcp_stream_for(TcpConnection *self, IndexKey key) {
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

bool tcp_free_if_over(Stream *stream) {
    if (stream->has_link || !stream->has_shut || !stream->peer_has_shut)
        return false;
    index_remove(&stream->connection->streams, key_of_link(stream->id), &stream->node);
    free(stream);
    return true;
}

static bool is_unclaimed(const Stream *stream) {
    return !stream->has_link && !stream->has_shut;
}

static Link *tcp_open_link(Connection *connection, LinkId id) {
    TcpConnection *self = (TcpConnection *)connection;
    pthread_mutex_lock(&self->lock);
    Stream *stream = tcp_stream_for(self, key_of_link(id));
    Link *link = stream && is_unclaimed(stream) ? stream_link_new(&tcp_stream_ops, stream) : NULL;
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
    while (tcp_read_on(self)) {
    }
    IndexKey key;
    for (size_t at = 0; self->n_unclaimed && index_next(&self->streams, &at, &key);) {
        Stream *stream = tcp_stream_for(self, key);
        if (is_unclaimed(stream) && is_closed(stream->id, context)) {
            self->n_unclaimed--;
            tcp_shut(stream);
        }
        at += !tcp_free_if_over(stream);
    }
    tcp_flush(self);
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
        Stream *stream = tcp_stream_for(self, key);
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
