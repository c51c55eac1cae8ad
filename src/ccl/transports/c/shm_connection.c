/* Carves the queues of links out of the file that two processes share.
 *
 * A writer takes a queue from its own side, and announces it with the link's id. The queue is free
 * again once both ends have closed it, and whichever is later clears it. The processes share no
 * lock, so one that is stopped or killed holds up nothing here. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "shm.h"

/* These keep their one page while they are free, so that a brief link costs no system call. */
enum { N_RESIDENT_QUEUES = 16 };
enum { WRITER_CLOSED = 1, READER_CLOSED = 2, BOTH_CLOSED = 3, ON_ONE_PAGE = 4 };

typedef struct {
    IndexKey key; /* As its reader sees the link. */
    unsigned next;
    atomic_uint state;
} Entry;

/* The stacks hold a queue's number plus one, and end with 0. */
struct Directory {
    struct {
        alignas(APART_BYTES) atomic_uint announced;
        alignas(APART_BYTES) atomic_uint freed;
    } stacks[2];
    alignas(APART_BYTES) Entry entries[MOST_QUEUES][2];
};

enum { DIRECTORY_BYTES = (sizeof(Directory) / LARGEST_PAGE_BYTES + 1) * LARGEST_PAGE_BYTES };

typedef struct {
    Node node;
    unsigned number;
} Announcement;

size_t shm_file_bytes(size_t n_queues) {
    return DIRECTORY_BYTES + 2 * n_queues * sizeof(Queue);
}

static Entry *entry_of(ShmConnection *self, unsigned side, unsigned number) {
    return &self->directory->entries[number][side];
}

static size_t block_bytes(unsigned block) {
    return 2 * sizeof(Queue) << block;
}

static void *map(int file, size_t offset, size_t nbytes) {
    void *start = mmap(NULL, nbytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, offset);
    return start == MAP_FAILED ? NULL : start;
}

/* Blocks are mapped as they are needed, so that few links take few addresses. */
static Queue *queue_of(ShmConnection *self, unsigned side, unsigned number) {
    unsigned block = 31 - __builtin_clz(number + 1), first = (1u << block) - 1;
    if (!self->blocks[block])
        self->blocks[block] = map(self->file, shm_file_bytes(first), block_bytes(block));
    return self->blocks[block] ? &self->blocks[block][2 * (number - first) + side] : NULL;
}

static void push(atomic_uint *stack, Entry *entry, unsigned number) {
    unsigned top = atomic_load_explicit(stack, memory_order_relaxed);
    do /* Release: the entry, and the cleared queue, are whole before they are taken. */
        entry->next = top;
    while (!atomic_compare_exchange_weak_explicit(stack, &top, number + 1, memory_order_release,
                                                  memory_order_relaxed));
}

/* ---- The end of a queue ---- */

static void release_cells(Queue *queue, Multicast *multicast) {
    /* Relaxed, both: the queue's state has ordered all that its two ends did. */
    unsigned first = atomic_load_explicit(&queue->n_released, memory_order_relaxed);
    for (unsigned n_earlier = first; n_earlier != first + N_SLOTS; n_earlier++) {
        const Slot *slot = slot_at(queue, n_earlier);
        if (atomic_load_explicit(&slot->stamp, memory_order_relaxed) != n_earlier + 1)
            return;
        if (slot->kind == FRAGMENT_MULTICAST && slot->offset < N_CELLS)
            remove_reader(multicast, slot->offset);
    }
}

static void clear(Queue *queue, bool is_on_one_page, bool stays_resident) {
    if ((is_on_one_page && stays_resident) || madvise(queue, sizeof *queue, MADV_REMOVE) < 0) {
        char *start = (char *)(is_on_one_page ? slot_at(queue, 0) : queue->slots);
        memset(start, 0, queue->arena - start);
    }
}

static void close_queue(ShmConnection *self, unsigned side, QueueLease lease, unsigned how) {
    Entry *entry = entry_of(self, side, lease.number);
    /* Acquire and release: all that the earlier end did comes before the later one clears it. */
    unsigned old = atomic_fetch_or_explicit(&entry->state, how, memory_order_acq_rel);
    if ((old & BOTH_CLOSED) != (~how & BOTH_CLOSED))
        return;
    release_cells(lease.queue, side == self->side ? self->multicast : self->peer_multicast);
    clear(lease.queue, (old | how) & ON_ONE_PAGE, lease.number < N_RESIDENT_QUEUES);
    push(&self->directory->stacks[side].freed, entry, lease.number);
}

void close_outgoing(ShmConnection *self, QueueLease lease, bool is_on_one_page) {
    close_queue(self, self->side, lease, WRITER_CLOSED | (is_on_one_page ? ON_ONE_PAGE : 0));
}

void close_incoming(ShmConnection *self, QueueLease lease) {
    close_queue(self, self->peer_side, lease, READER_CLOSED);
}

/* ---- Its beginning ---- */

static QueueLease take_free_queue(ShmConnection *self) {
    atomic_uint *freed = &self->directory->stacks[self->side].freed;
    /* Acquire: pairs with `push`. Only the lock's holder pops, so a top cannot come back. */
    unsigned top = atomic_load_explicit(freed, memory_order_acquire);
    while (top && top <= self->n_made &&
           !atomic_compare_exchange_weak_explicit(freed, &top,
                                                  entry_of(self, self->side, top - 1)->next,
                                                  memory_order_acquire, memory_order_acquire)) {
    }
    if (top && top <= self->n_made)
        return (QueueLease){queue_of(self, self->side, top - 1), top - 1};
    errno = ENOSPC;
    Queue *queue = self->n_made < self->capacity ? queue_of(self, self->side, self->n_made) : NULL;
    return (QueueLease){queue, queue ? self->n_made++ : 0};
}

QueueLease open_outgoing(ShmConnection *self, LinkId id) {
    pthread_mutex_lock(&self->lock);
    QueueLease lease = take_free_queue(self);
    pthread_mutex_unlock(&self->lock);
    if (lease.queue) {
        Entry *entry = entry_of(self, self->side, lease.number);
        entry->key = key_of_link(other_end(id));
        atomic_store_explicit(&entry->state, 0, memory_order_relaxed); /* `push` orders it. */
        push(&self->directory->stacks[self->side].announced, entry, lease.number);
    }
    return lease;
}

/* False if out of memory; those that were not taken are then announced again. */
static bool take_announcements(ShmConnection *self) {
    atomic_uint *announced = &self->directory->stacks[self->peer_side].announced;
    bool has_all = true;
    if (!atomic_load_explicit(announced, memory_order_relaxed))
        return true;
    /* Acquire: pairs with `push`. */
    for (unsigned top = atomic_exchange_explicit(announced, 0, memory_order_acquire);
         top && top <= self->capacity;) {
        unsigned number = top - 1;
        Entry *entry = entry_of(self, self->peer_side, number);
        Announcement *kept = malloc(sizeof *kept);
        top = entry->next;
        if (kept && index_push(&self->unclaimed, entry->key, &kept->node)) {
            kept->number = number;
        } else {
            free(kept);
            push(announced, entry, number);
            has_all = false;
        }
    }
    return has_all;
}

static QueueLease claim(ShmConnection *self, IndexKey key) {
    Node *node = index_first(&self->unclaimed, key);
    if (!node)
        return (QueueLease){0};
    Announcement *kept = CONTAINER_OF(node, Announcement, node);
    QueueLease lease = {queue_of(self, self->peer_side, kept->number), kept->number};
    if (lease.queue) {
        index_remove(&self->unclaimed, key, node);
        free(kept);
    }
    return lease;
}

QueueLease claim_incoming(ShmConnection *self, LinkId id) {
    pthread_mutex_lock(&self->lock);
    errno = take_announcements(self) ? 0 : ENOMEM;
    QueueLease lease = claim(self, key_of_link(id));
    pthread_mutex_unlock(&self->lock);
    return lease;
}

/* ---- The connection ---- */

static bool shm_clean_up(Connection *connection, bool (*is_closed)(LinkId, void *), void *context) {
    ShmConnection *self = (ShmConnection *)connection;
    pthread_mutex_lock(&self->lock);
    take_announcements(self);
    IndexKey key;
    for (size_t at = 0; index_next(&self->unclaimed, &at, &key);) {
        QueueLease lease =
            is_closed(link_of_key(key), context) ? claim(self, key) : (QueueLease){0};
        if (lease.queue)
            close_incoming(self, lease);
        else
            at++;
    }
    pthread_mutex_unlock(&self->lock);
    return true;
}

static unsigned shm_state(Connection *connection) {
    (void)connection;
    return 0;
}

static void shm_note_peer_end(Connection *connection) {
    /* Release: a reader that sees this also sees all that the peer wrote, as we did. */
    atomic_store_explicit(&((ShmConnection *)connection)->peer_has_ended, true,
                          memory_order_release);
}

static void shm_close(Connection *connection) {
    ShmConnection *self = (ShmConnection *)connection;
    pthread_mutex_lock(&self->lock);
    self->file = -1;
    atomic_store_explicit(&self->peer_doorbell, -1, memory_order_relaxed); /* No link is driven. */
    pthread_mutex_unlock(&self->lock);
}

/* What a dead peer has not read would hold cells of our multicast buffer for good. */
static void close_for_peer(ShmConnection *self) {
    for (unsigned number = 0; number < self->n_made; number++)
        close_queue(self, self->side, (QueueLease){queue_of(self, self->side, number), number},
                    READER_CLOSED);
}

static void shm_destroy(Connection *connection) {
    ShmConnection *self = (ShmConnection *)connection;
    if (atomic_load_explicit(&self->peer_has_ended, memory_order_relaxed)) /* We are alone now. */
        close_for_peer(self);
    IndexKey key;
    for (size_t at = 0; index_next(&self->unclaimed, &at, &key); at++)
        free(CONTAINER_OF(index_first(&self->unclaimed, key), Announcement, node));
    index_clear(&self->unclaimed);
    for (unsigned block = 0; block < N_BLOCKS; block++)
        if (self->blocks[block])
            munmap(self->blocks[block], block_bytes(block));
    munmap(self->directory, DIRECTORY_BYTES);
    free(self);
}

static const ConnectionOps shm_ops = {
    .open_link = shm_link_new,
    .clean_up = shm_clean_up,
    .state = shm_state,
    .note_peer_end = shm_note_peer_end,
    .close = shm_close,
    .destroy = shm_destroy,
};

Connection *shm_connection_new(int file, Side side, Multicast *multicast, Multicast *peer_multicast,
                               int peer_doorbell, pid_t peer_pid) {
    struct stat status;
    errno = EPROTO;
    if (fstat(file, &status) < 0 || (size_t)status.st_size < shm_file_bytes(1))
        return NULL;
    ShmConnection *self = malloc(sizeof *self);
    if (!self)
        return NULL;
    *self = (ShmConnection){
        .connection.ops = &shm_ops,
        .side = side == SIDE_SECOND,
        .peer_side = side == SIDE_FIRST,
        .multicast = multicast,
        .peer_multicast = peer_multicast,
        .peer_pid = peer_pid,
        .directory = map(file, 0, DIRECTORY_BYTES),
        .capacity = min_size((status.st_size - DIRECTORY_BYTES) / block_bytes(0), MOST_QUEUES),
        .peer_doorbell = peer_doorbell,
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .file = file,
    };
    if (!self->directory) {
        free(self);
        return NULL;
    }
    pid_t known = atomic_load_explicit(&multicast->only_peer, memory_order_relaxed);
    if (side != SIDE_LOOPBACK)
        atomic_store_explicit(&multicast->only_peer, known && known != peer_pid ? -1 : peer_pid,
                              memory_order_relaxed);
    return &self->connection;
}
