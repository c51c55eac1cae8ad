/* Tests the shared-memory link without Python: two threads, each sending and receiving at once.
 *
 * Usage: test_shm_queue N_MESSAGES. Both ends use one mapping, so ThreadSanitizer sees both. */
#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "shm.h"
#include "shm_queue.h"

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
    bool takes_loans;
    unsigned side, n_messages, n_sent, n_received;
    bool composed;
    Message message;
    int board_cell;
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
        .board_cell = number % 3 ? &end->board_cell : NULL,
    };
    end->board_cell = NO_CELL;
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
        return link->ops->read(link, target, &nbytes);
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
        shm_provide_segment(link, end->takes_loans ? end->peer->source : NULL, MOST_BYTES);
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

static char *zeros(size_t nbytes) {
    return memset(aligned_alloc(4096, nbytes), 0, nbytes);
}

static char *connect_ends(End ends[2], bool takes_loans, unsigned n_messages) {
    char *memory = zeros(shm_file_bytes() + 2 * shm_board_bytes());
    char *boards[] = {memory + shm_file_bytes(), memory + shm_file_bytes() + shm_board_bytes()};
    for (unsigned side = 0; side < 2; side++)
        ends[side] = (End){.peer = &ends[!side],
                           .doorbell = eventfd(0, 0),
                           .takes_loans = takes_loans,
                           .side = side,
                           .n_messages = n_messages,
                           .source = calloc(1, MOST_BYTES),
                           .target = malloc(MOST_BYTES)};
    for (unsigned side = 0; side < 2; side++)
        ends[side].link =
            shm_link_new(memory, boards[side], boards[!side], side ? SIDE_SECOND : SIDE_FIRST,
                         ends[!side].doorbell, takes_loans ? getpid() : 0);
    return memory;
}

static void free_ends(End ends[2], char *memory) {
    for (End *end = ends; end < ends + 2; end++) {
        end->link->ops->destroy(end->link);
        close(end->doorbell);
        free(end->source);
        free(end->target);
    }
    free(memory);
}

static void test_traffic(bool takes_loans, unsigned n_messages) {
    End ends[2];
    pthread_t other;
    char *memory = connect_ends(ends, takes_loans, n_messages);
    CHECK(pthread_create(&other, NULL, run_end, &ends[1]) == 0);
    run_end(&ends[0]);
    pthread_join(other, NULL);
    free_ends(ends, memory);
}

/* What was sent before a shut arrives; a loan does not, even if it has been looked at. */
static void test_shut(void) {
    End ends[2];
    char *memory = connect_ends(ends, true, 0);
    Link *writer = ends[0].link, *reader = ends[1].link;
    Message small = {.header.nbytes = 3, .payload = "abc"};
    Message loan = {.header.nbytes = MOST_BYTES, .way = WAY_MAPPED, .segment_id = SEGMENT_ID};
    loan.payload = loan.segment_start = ends[0].source;
    CHECK(writer->ops->send(writer, &small) == LINK_DONE);
    CHECK(writer->ops->send(writer, &loan) == LINK_AGAIN);
    writer->ops->shut(writer);

    const char *bytes;
    size_t nbytes;
    CHECK(reader->ops->peek(reader) == LINK_DONE);
    CHECK(reader->ops->read(reader, ends[1].target, &nbytes) == LINK_DONE);
    CHECK(nbytes == 3 && memcmp(ends[1].target, "abc", 3) == 0);
    CHECK(reader->ops->peek(reader) == LINK_DONE);
    CHECK(reader->ops->view(reader, &bytes, &nbytes) == LINK_NEEDS_MAPPING);
    shm_provide_segment(reader, ends[0].source, MOST_BYTES);
    CHECK(reader->ops->view(reader, &bytes, &nbytes) == LINK_DONE);
    CHECK(reader->ops->consume(reader, nbytes) == LINK_BROKEN);
    free_ends(ends, memory);
}

/* A slot that points outside the arena breaks the link, and is not followed. */
static void test_bad_slot(void) {
    End ends[2];
    char *memory = connect_ends(ends, true, 0);
    Link *writer = ends[0].link, *reader = ends[1].link;
    Message message = {.header.nbytes = 100, .payload = ends[0].source};
    size_t nbytes;
    CHECK(writer->ops->send(writer, &message) == LINK_DONE);
    ((Queue *)memory)->slots[0].offset = ARENA_BYTES - 99;
    CHECK(reader->ops->peek(reader) == LINK_DONE);
    CHECK(reader->ops->read(reader, ends[1].target, &nbytes) == LINK_BROKEN);
    CHECK(reader->error_number == EPROTO);
    free_ends(ends, memory);
}

/* One copy serves two readers, and a full board blames only the reader who is behind. */
static void test_board(void) {
    enum { PROMPT, LATE, NBYTES = 5000 };
    char *board = zeros(shm_board_bytes()), *other = zeros(shm_board_bytes()), *memory[2];
    char target[NBYTES];
    Link *writers[2], *readers[2];
    for (int i = PROMPT; i <= LATE; i++) {
        memory[i] = zeros(shm_file_bytes());
        writers[i] = shm_link_new(memory[i], board, other, SIDE_FIRST, -1, 0);
        readers[i] = shm_link_new(memory[i], other, board, SIDE_SECOND, -1, 0);
    }
    for (unsigned number = 0; number <= N_CELLS; number++) {
        int cell = NO_CELL;
        size_t nbytes;
        Message first = {.header.nbytes = NBYTES, .payload = noise + number, .board_cell = &cell};
        Message second = first;
        second.payload = NULL; /* It would crash if it were copied again. */
        if (number == N_CELLS) {
            CHECK(writers[PROMPT]->ops->send(writers[PROMPT], &first) == LINK_HELD_UP);
            CHECK(writers[LATE]->ops->send(writers[LATE], &second) == LINK_AGAIN);
            CHECK(readers[LATE]->ops->peek(readers[LATE]) == LINK_DONE);
            CHECK(readers[LATE]->ops->read(readers[LATE], target, &nbytes) == LINK_DONE);
            CHECK(nbytes == NBYTES && memcmp(target, noise, NBYTES) == 0);
        }
        CHECK(writers[PROMPT]->ops->send(writers[PROMPT], &first) == LINK_DONE);
        CHECK(writers[LATE]->ops->send(writers[LATE], &second) == LINK_DONE);
        CHECK(readers[PROMPT]->ops->peek(readers[PROMPT]) == LINK_DONE);
        CHECK(readers[PROMPT]->ops->read(readers[PROMPT], target, &nbytes) == LINK_DONE);
        CHECK(nbytes == NBYTES && memcmp(target, noise + number, NBYTES) == 0);
    }
    for (int i = PROMPT; i <= LATE; i++) {
        writers[i]->ops->destroy(writers[i]);
        readers[i]->ops->destroy(readers[i]);
        free(memory[i]);
    }
    free(board);
    free(other);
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
    test_board();
    printf("%u messages each way, lent and declined\n", n_messages);
}
