/* Carries many streams of bytes, one for each link, in frames on one socket.
 *
 * No stream waits for another. Whoever reads the socket *parks* the frames of other streams, and a
 * stream's credit bounds what can be parked for it. Whoever writes first finishes the frame that is
 * under way, from its owner's buffer. A stream that shuts leaves a copy of that frame's rest. */
#ifndef CCL_TCP_STREAM_H
#define CCL_TCP_STREAM_H

#include <pthread.h>
#include <sys/eventfd.h>

#include "connection.h"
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

/* The caller of any function below holds the connection's lock. */

/* For news that is no longer on the socket, where this stream's sleeper looks. */
static inline void tcp_wake(Stream *stream) {
    if (stream->is_asleep) {
        stream->is_asleep = false;
        eventfd_write(stream->connection->doorbell, 1);
    }
}

/* ---- tcp_connection.c ---- */

/* Both processes learn of it, on all streams. */
RARELY void tcp_break_off(TcpConnection *, int error_number);
/* Makes the stream if it is new. NULL if out of memory. */
Stream *tcp_stream_for(TcpConnection *, IndexKey);
bool tcp_free_if_over(Stream *);

/* ---- tcp_writer.c ---- */

/* True if nothing is left to write. */
bool tcp_flush(TcpConnection *);
/* A frame without a payload. */
void tcp_send_control(Stream *, FrameKind, size_t nbytes);
/* Only after `tcp_flush` has given true, and while the stream has credit. */
void tcp_begin_frame(Stream *, const struct iovec *parts, int n_parts);
void tcp_shut(Stream *);

/* ---- tcp_reader.c ---- */

/* Takes the next frame's header, or parks some payload. False if the socket has no more. */
bool tcp_read_on(TcpConnection *);
/* What has been read ahead shows in no poll, so it must not be left for another stream to find. */
void tcp_hand_out_read_ahead(TcpConnection *);
/* Gives how many of the stream's bytes it has put in `target`. */
size_t tcp_take_bytes(Stream *, char *target, size_t nbytes);

/* ---- tcp_link.c ---- */

/* These take the lock themselves. Their `stream` is a Stream. */
extern const StreamOps tcp_stream_ops;

#endif
