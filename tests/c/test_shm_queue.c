/* Tests the shared-memory link without Python: two threads, each sending and receiving at once.
 *
 * Usage: test_shm_queue N_MESSAGES. Both ends use one mapping, so ThreadSanitizer sees both. */
#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <unistd.h>

#include "shm.h"

enum {
    MOST_BYTES = 3 * ARENA_BYTES / 2,
    N_OFFSETS = 4093,
    SEGMENT_ID = 7,
    LOST_WAKE_MS = 60 * 1000
};

#define CHECK(condition)                                                                           \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            fprintf(stderr, "line %d: %s\n", __LINE__, #condition);                                \
            exit(1);                                                                               \
        }                                                                                          \
    } while (0)

typedef struct End {
    Link *link;
    struct End *peer;
    int doorbell;
    bool takes_zero_copy;
    unsigned side, n_messages, n_sent, n_received;
    bool composed;
    Message message;
    int64_t multicast_cell;
    char *source, *target; /* The source is also this end's segment. */
} End;

static uint64_t scramble(uint64_t value) {
    value = (value + 1) * 0x9E3779B97F4A7C15u;
    return value ^ value >> 29;
}

/* Bursts of tiny messages, to fill the slots, and then lengths around every edge. */
static uint32_t length_of(unsigned side, unsigned number) {
    static const uint32_t edges[] = {1, INLINE_BYTES, APART_BYTES, SMALL_MESSAGE_BYTES, 64 << 10};
    uint64_t luck = scramble(2 * number + side);
    if (number % (4 * N_SLOTS) < 3 * N_SLOTS)
        return luck % (INLINE_BYTES + 1);
    if (number % 64 == 0)
        return MOST_BYTES - luck % 4096;
    return edges[luck % 5] + (luck >> 8) % 3 - 1;
}

static char noise[MOST_BYTES + N_OFFSETS];

static const char *content_of(unsigned side, unsigned number) {
    return noise + (2 * number + side) % N_OFFSETS;
}

static void compose(End *end) {
    unsigned number = end->n_sent;
    uint32_t nbytes = length_of(end->side, number);
    memcpy(end->source, content_of(end->side, number), nbytes); /* Over the last one sent. */
    end->message = (Message){
        .header = {.signature = scramble(number), .word = number, .nbytes = nbytes},
        .payload = end->source,
        .way = (number + number / 64) % N_WAYS,
        .segment_id = SEGMENT_ID,
        .segment_start = end->source,
        .multicast_cell = number % 3 ? &end->multicast_cell : NULL,
    };
    end->multicast_cell = NO_CELL;
}

/* These two return whether anything moved. */

static bool try_to_send(End *end) {
    if (end->n_sent == end->n_messages)
        return false;
    if (!end->composed)
        compose(end);
    Message before = end->message;
    LinkStatus status = end->link->ops->send(end->link, &end->message);
    CHECK(status == LINK_DONE || status == LINK_AGAIN);
    end->composed = status != LINK_DONE;
    end->n_sent += status == LINK_DONE;
    return status == LINK_DONE || before.begun != end->message.begun ||
           before.sent_bytes != end->message.sent_bytes;
}

/* Some messages are read into a target, and the others are viewed where they lie, in parts. */
static LinkStatus take_some(End *end, char *target) {
    Link *link = end->link;
    const char *bytes;
    size_t nbytes = 0;
    if (!link->unread_bytes)
        return link->ops->consume(link, 0);
    if (scramble(end->n_received) % 2)
        return link->ops->read(link, &(Target){.start = target}, &nbytes);
    LinkStatus status = link->ops->view(link, &bytes, &nbytes);
    if (status != LINK_DONE)
        return status;
    nbytes = min_size(nbytes, 625 * GRAIN_BYTES);
    memcpy(target, bytes, nbytes);
    return link->ops->consume(link, nbytes);
}

static bool try_to_receive(End *end) {
    Link *link = end->link;
    if (end->n_received == end->n_messages || link->ops->peek(link) == LINK_AGAIN)
        return false;
    unsigned number = end->n_received, side = end->peer->side;
    Header header = link->header;
    CHECK(header.word == number && header.signature == scramble(number));
    CHECK(header.nbytes == length_of(side, number));
    LinkStatus status = take_some(end, end->target + header.nbytes - link->unread_bytes);
    CHECK(status != LINK_BROKEN);
    if (status == LINK_NEEDS_MAPPING) {
        CHECK(link->wanted_segment == SEGMENT_ID);
        shm_provide_segment(link, end->takes_zero_copy ? end->peer->source : NULL, MOST_BYTES);
    }
    if (!link->receiving) {
        CHECK(memcmp(end->target, content_of(side, number), header.nbytes) == 0);
        end->n_received++;
    }
    return status != LINK_AGAIN;
}

static bool make_pass(End *end) {
    bool moved = false;
    while (try_to_send(end))
        moved = true;
    moved |= try_to_receive(end);
    end->link->ops->flush(end->link);
    return moved;
}

/* Sleeps at once when idle, and only the peer's doorbell wakes it. */
static void *run_end(void *argument) {
    End *end = argument;
    while (end->n_sent < end->n_messages || end->n_received < end->n_messages) {
        if (make_pass(end))
            continue;
        end->link->ops->set_asleep(end->link, true);
        atomic_thread_fence(memory_order_seq_cst);
        if (!make_pass(end)) {
            CHECK(poll(&(struct pollfd){end->doorbell, POLLIN, 0}, 1, LOST_WAKE_MS) == 1);
            CHECK(eventfd_read(end->doorbell, &(eventfd_t){0}) == 0);
        }
        end->link->ops->set_asleep(end->link, false);
    }
    return NULL;
}

static Multicast *new_multicast(void) {
    return memset(aligned_alloc(4096, sizeof(Multicast)), 0, sizeof(Multicast));
}

static Link *open_link(Connection *connection, uint64_t communicator, unsigned rank) {
    Link *link = connection->ops->open_link(connection, (LinkId){communicator, rank, !rank, 0});
    CHECK(link);
    return link;
}

/* Both ends of a connection, on the same addresses. */
typedef struct {
    Connection *ends[2];
    Multicast *multicasts[2];
    int file;
} Pair;

static Pair connect_pair(Multicast *multicast, const int doorbells[2], pid_t pid) {
    enum { N_SHARED_BLOCKS = 4 };
    Pair pair = {.multicasts = {multicast, new_multicast()}, .file = memfd_create("test", 0)};
    CHECK(ftruncate(pair.file, shm_file_bytes((1 << N_SHARED_BLOCKS) - 1)) == 0);
    char *memory = mmap(NULL, shm_file_bytes(1 << N_SHARED_BLOCKS), PROT_READ | PROT_WRITE,
                        MAP_SHARED, pair.file, 0);
    for (unsigned side = 0; side < 2; side++) {
        pair.ends[side] = shm_connection_new(pair.file, side, pair.multicasts[side],
                                             pair.multicasts[!side], doorbells[!side], pid);
        ShmConnection *end = (ShmConnection *)pair.ends[side];
        munmap(end->directory, shm_file_bytes(0));
        end->directory = (Directory *)memory;
        for (unsigned block = 0; block < N_SHARED_BLOCKS; block++)
            end->blocks[block] = (Queue *)(memory + shm_file_bytes((1 << block) - 1));
    }
    return pair;
}

static void free_pair(Pair pair) {
    for (unsigned side = 0; side < 2; side++)
        pair.ends[side]->ops->destroy(pair.ends[side]);
    free(pair.multicasts[1]);
    close(pair.file);
}

static Pair connect_ends(End ends[2], bool takes_zero_copy, unsigned n_messages) {
    int doorbells[] = {eventfd(0, 0), eventfd(0, 0)};
    Pair pair = connect_pair(new_multicast(), doorbells, takes_zero_copy ? getpid() : 0);
    for (unsigned side = 0; side < 2; side++)
        ends[side] = (End){.link = open_link(pair.ends[side], 0, side),
                           .peer = &ends[!side],
                           .doorbell = doorbells[side],
                           .takes_zero_copy = takes_zero_copy,
                           .side = side,
                           .n_messages = n_messages,
                           .source = calloc(1, MOST_BYTES),
                           .target = malloc(MOST_BYTES)};
    return pair;
}

static void free_ends(End ends[2], Pair pair) {
    for (End *end = ends; end < ends + 2; end++)
        end->link->ops->destroy(end->link);
    for (End *end = ends; end < ends + 2; end++) {
        close(end->doorbell);
        free(end->source);
        free(end->target);
    }
    free_pair(pair);
    free(pair.multicasts[0]);
}

static void test_traffic(bool takes_zero_copy, unsigned n_messages) {
    End ends[2];
    pthread_t other;
    Pair pair = connect_ends(ends, takes_zero_copy, n_messages);
    CHECK(pthread_create(&other, NULL, run_end, &ends[1]) == 0);
    run_end(&ends[0]);
    pthread_join(other, NULL);
    free_ends(ends, pair);
}

/* What was sent before a shut arrives; a zero-copy message does not, even once looked at. */
static void test_shut(void) {
    End ends[2];
    Pair pair = connect_ends(ends, true, 0);
    Link *writer = ends[0].link, *reader = ends[1].link;
    Message small = {.header.nbytes = 3, .payload = "abc"};
    Message mapped = {.header.nbytes = MOST_BYTES, .way = WAY_MAPPED, .segment_id = SEGMENT_ID};
    mapped.payload = mapped.segment_start = ends[0].source;
    CHECK(writer->ops->send(writer, &small) == LINK_DONE);
    CHECK(writer->ops->send(writer, &mapped) == LINK_AGAIN);
    writer->ops->shut(writer);

    const char *bytes;
    size_t nbytes;
    CHECK(reader->ops->peek(reader) == LINK_DONE);
    CHECK(reader->ops->read(reader, &(Target){.start = ends[1].target}, &nbytes) == LINK_DONE);
    CHECK(nbytes == 3 && memcmp(ends[1].target, "abc", 3) == 0);
    CHECK(reader->ops->peek(reader) == LINK_DONE);
    CHECK(reader->ops->view(reader, &bytes, &nbytes) == LINK_NEEDS_MAPPING);
    shm_provide_segment(reader, ends[0].source, MOST_BYTES);
    CHECK(reader->ops->view(reader, &bytes, &nbytes) == LINK_DONE);
    CHECK(reader->ops->consume(reader, nbytes) == LINK_BROKEN);
    free_ends(ends, pair);
}

/* A slot that points outside the arena breaks the link, and is not followed. */
static void test_bad_slot(void) {
    End ends[2];
    Pair pair = connect_ends(ends, true, 0);
    Link *writer = ends[0].link, *reader = ends[1].link;
    Message message = {.header.nbytes = 100, .payload = ends[0].source};
    size_t nbytes;
    CHECK(writer->ops->send(writer, &message) == LINK_DONE);
    slot_at(((ShmConnection *)pair.ends[0])->blocks[0], 0)->offset = ARENA_BYTES - 99;
    CHECK(reader->ops->peek(reader) == LINK_DONE);
    CHECK(reader->ops->read(reader, &(Target){.start = ends[1].target}, &nbytes) == LINK_BROKEN);
    CHECK(reader->error_number == EPROTO);
    free_ends(ends, pair);
}

enum { NBYTES = 5000 };
static const int NO_DOORBELLS[] = {-1, -1};

static void check_arrival(Link *reader, const char *expected) {
    char target[NBYTES];
    size_t nbytes;
    CHECK(reader->ops->peek(reader) == LINK_DONE);
    CHECK(reader->ops->read(reader, &(Target){.start = target}, &nbytes) == LINK_DONE);
    CHECK(nbytes == NBYTES && memcmp(target, expected, NBYTES) == 0);
}

/* One copy serves two readers, and a full multicast buffer blames only the reader who is behind. */
static void test_multicast(void) {
    enum { PROMPT, LATE };
    Multicast *multicast = new_multicast();
    Pair pairs[2];
    Link *writers[2], *readers[2];
    for (int i = PROMPT; i <= LATE; i++) {
        pairs[i] = connect_pair(multicast, NO_DOORBELLS, 0);
        writers[i] = open_link(pairs[i].ends[0], 1, 0);
        readers[i] = open_link(pairs[i].ends[1], 1, 1);
    }
    for (unsigned number = 0; number <= MOST_CELLS_PER_OWNER; number++) {
        int64_t cell = NO_CELL;
        Message first = {
            .header.nbytes = NBYTES, .payload = noise + number, .multicast_cell = &cell};
        Message second = first;
        second.payload = NULL; /* It would crash if it were copied again. */
        if (number == MOST_CELLS_PER_OWNER) {
            CHECK(writers[PROMPT]->ops->send(writers[PROMPT], &first) == LINK_HELD_UP);
            CHECK(writers[LATE]->ops->send(writers[LATE], &second) == LINK_AGAIN);
            check_arrival(readers[LATE], noise);
        }
        CHECK(writers[PROMPT]->ops->send(writers[PROMPT], &first) == LINK_DONE);
        check_arrival(readers[PROMPT], noise + number);
        CHECK(writers[LATE]->ops->send(writers[LATE], &second) == LINK_DONE);
    }
    for (int i = PROMPT; i <= LATE; i++) {
        writers[i]->ops->destroy(writers[i]);
        readers[i]->ops->destroy(readers[i]);
        free_pair(pairs[i]);
    }
    free(multicast);
}

static bool is_any(LinkId id, void *context) {
    (void)id, (void)context;
    return true;
}

static unsigned count_held_cells(Multicast *multicast) {
    unsigned n_held = 0;
    for (unsigned cell = 0; cell < N_CELLS; cell++)
        n_held += (multicast->states[cell].bits & COUNT_MASK) != 0;
    return n_held;
}

/* Communicators that fill the multicast buffer hold up no other. Their cells and queues come back,
 * whether the reader closes its link, never opens it, or dies. */
static void test_unread_cells(void) {
    enum { N_LINKS = N_CELLS / MOST_CELLS_PER_OWNER + 1, DIES = 9 };
    Multicast *multicast = new_multicast();
    Pair pair = connect_pair(multicast, NO_DOORBELLS, 0);
    for (unsigned round = 0; round <= DIES; round++) { /* More links than the file has room for. */
        Link *writers[N_LINKS];
        for (unsigned i = 0; i < N_LINKS; i++) {
            writers[i] = open_link(pair.ends[0], scramble(round * N_LINKS + i), 0);
            for (unsigned number = 0; number < MOST_CELLS_PER_OWNER; number++) {
                int64_t cell = NO_CELL;
                Message message = {
                    .header.nbytes = NBYTES, .payload = noise + i, .multicast_cell = &cell};
                CHECK(writers[i]->ops->send(writers[i], &message) == LINK_DONE);
            }
        }
        CHECK(count_held_cells(multicast) == N_CELLS);
        for (unsigned i = 0; i < N_LINKS; i++) {
            if (round != DIES && round % 2) {
                Link *reader = open_link(pair.ends[1], scramble(round * N_LINKS + i), 1);
                check_arrival(reader, noise + i);
                reader->ops->destroy(reader);
            }
            writers[i]->ops->destroy(writers[i]);
        }
        if (round != DIES)
            pair.ends[1]->ops->clean_up(pair.ends[1], is_any, NULL);
        CHECK(count_held_cells(multicast) == (round == DIES ? N_CELLS : 0));
    }
    pair.ends[0]->ops->note_peer_end(pair.ends[0]);
    free_pair(pair);
    CHECK(count_held_cells(multicast) == 0);
    free(multicast);
}

int main(int n_args, char **args) {
    CHECK(n_args == 2);
    unsigned n_messages = atoi(args[1]);
    for (size_t i = 0; i < sizeof noise; i++)
        noise[i] = scramble(i) >> 32;
    test_traffic(true, n_messages);
    test_traffic(false, n_messages);
    test_shut();
    test_bad_slot();
    test_multicast();
    test_unread_cells();
    printf("%u messages each way, zero-copy and declined\n", n_messages);
}
