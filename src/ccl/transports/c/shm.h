/* Links through a sparse memory file that two processes map. Each link has one queue each way. */
#ifndef CCL_SHM_H
#define CCL_SHM_H

#include <pthread.h>
#include <sys/types.h>

#include "connection.h"
#include "shm_multicast.h"

enum { MOST_QUEUES = 1 << 16, N_BLOCKS = 17 }; /* Of each side. Block n has 1 << n of them. */

/* A process's connection to itself is LOOPBACK: it reads the queues that it writes. */
typedef enum { SIDE_FIRST, SIDE_SECOND, SIDE_LOOPBACK } Side;

typedef struct Directory Directory;

typedef struct {
    Connection connection;
    /* Fixed. */
    unsigned side, peer_side;
    Multicast *multicast, *peer_multicast;
    pid_t peer_pid; /* 0 if we cannot name the peer's process. */
    Directory *directory;
    unsigned capacity;

    atomic_int peer_doorbell;
    atomic_bool peer_has_ended;

    pthread_mutex_t lock; /* Guards the rest. */
    int file;
    Queue *blocks[N_BLOCKS];
    unsigned n_made;
    Index unclaimed;
} ShmConnection;

/* ---- shm_connection.c ---- */

size_t shm_file_bytes(size_t n_queues); /* For each side. */

/* The file and the multicast buffers start as zeros. They and the peer's doorbell are only
 * borrowed. NULL and an errno if the system refuses. */
Connection *shm_connection_new(int file, Side, Multicast *, Multicast *peer_multicast,
                               int peer_doorbell, pid_t peer_pid);

typedef struct {
    Queue *queue; /* NULL if there is none. */
    unsigned number;
} QueueLease;

/* An empty queue to write, which the peer is told of. On failure, errno says why. */
QueueLease open_outgoing(ShmConnection *, LinkId);
/* The queue that the peer writes. errno is 0 if it has yet to open the link. */
QueueLease claim_incoming(ShmConnection *, LinkId);
/* `is_on_one_page`: it has been little used. */
void close_outgoing(ShmConnection *, QueueLease, bool is_on_one_page);
void close_incoming(ShmConnection *, QueueLease);

/* ---- shm_link.c ---- */

Link *shm_link_new(Connection *, LinkId);

/* Answer LINK_NEEDS_MAPPING, from any thread. With NULL, messages cross in another way. */
void shm_provide_segment(Link *, char *start, size_t nbytes);

#endif
