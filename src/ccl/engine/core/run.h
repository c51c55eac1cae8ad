/* A run: one call with its buffers and lengths. The caller fills it in; from when it is submitted
 * until it is retired, all but its atomics are the driver's. */
#ifndef CCL_RUN_H
#define CCL_RUN_H

#include <stdatomic.h>

#include "index.h"
#include "layout.h"
#include "link.h"
#include "program.h"

typedef struct Run Run;

/* How a buffer falls into chunks, in the kernel's elements. */
typedef struct {
    size_t n_elems;
    size_t chunk_elems;   /* Of the longest. */
    const size_t *starts; /* Of each, and the end. NULL if all but the last are the longest. */
} Cut;

/* A rank that lacks a buffer still has its cut, since it may pass such chunks on. */
typedef struct {
    char *data;
    const Layout *layout; /* NULL if it can be used where it lies. */
    Cut cut;
    uint64_t segment_id; /* 0 if it lies in none. */
    const char *segment_start;
} Buffer;

typedef enum {
    INTO_NOTHING,
    INTO_WHOLE_TARGET,
    INTO_START_OF_TARGET, /* Whole rows of it. */
    INTO_NEW_BYTES,
    INTO_NEW_ARRAY, /* Which takes the GIL. */
} Destination;

/* The second phase of a collective whose lengths must travel first.
 *
 * The first phase brings *records*: each is a count of rows, and for objects the first bytes too.
 * A payload that fits in its record needs no more, and if all do, there is no second phase. */
typedef struct {
    bool is_due; /* The first phase is over. */
    bool has_begun;
    ChoiceKey key;
    Buffer buffers[2];
    bool copies_source;
    Destination destination;
    size_t room_bytes, target_row_bytes; /* Of a target that was given. */
    size_t n_records, record_bytes, row_bytes, own_record;
    size_t *starts;
    char *records;
} Payload;

static inline uint64_t *count_in(const Payload *payload, size_t record) {
    return (uint64_t *)(payload->records + record * payload->record_bytes);
}

static inline size_t inline_bytes(const Payload *payload) {
    return payload->record_bytes - sizeof(uint64_t);
}

typedef enum { RUN_VOID, RUN_COLLECTIVE, RUN_SEND, RUN_RECEIVE } RunKind;
typedef enum { RUN_PENDING, RUN_DONE, RUN_CANCELLED, RUN_FAILED } RunState;
typedef enum { UNCLAIMED, MATCHED, CANCELLED_BEFORE_SUBMISSION, CANCELLED } Claim;

/* How a receive takes a message. */
typedef enum {
    FIT_EXACTLY,
    FIT_PARTLY,
    FIT_PARTLY_OR_ASIDE, /* One that is too long is no mismatch, and goes to a target of its own. */
    FIT_ANY_LENGTH,
    FIT_LOOKING,   /* A probe leaves it where it is. */
    FIT_RESERVING, /* And this one hides it from all but the receive that the caller will make. */
} Fit;

/* What a send does in a window. A signal is a put of no bytes, and a flush a get of none. */
typedef enum { ACCESS_NONE, ACCESS_PUT, ACCESS_GET, ACCESS_ADD_32, ACCESS_ADD_64 } Access;

enum { ANY_PEER = -1, EAGER_BYTES = 64 << 10 };
static const uint64_t ANY_TAG = -1, FIRST_RESERVED_TAG = -((uint64_t)1 << 32); /* Then downward. */
static const uint64_t PICKLE_SIGNATURE = 1;

struct Run {
    Engine *engine;
    Run *next;
    RunKind kind;
    atomic_int state;
    atomic_bool is_held; /* A stream has not reached this collective yet. */
    bool copies_source;  /* It would be overwritten before it has been read. */
    bool is_small;       /* One tile on one channel, in messages that links take whole. */
    int method;
    uint64_t signature; /* Of a collective and all before it; of a message, its dtype. */
    Buffer buffers[2];
    Autotuner *autotuner;
    char *owned[2]; /* A copy of the source or of a description; a target that nobody gave. */
    union {
        struct { /* Of a collective. */
            const Choice *choice;
            const Kernel *kernel;
            const char *factor;
            size_t tile_elems, longest_elems, slot_bytes;
            size_t n_done_steps; /* Of the first tile, before the sweeps began. */
            Payload *payload;
        };
        struct {                 /* Of a send or a receive. */
            Port *port;          /* NULL for a receive from any rank, until it is matched. */
            atomic_int sender;   /* Or ANY_PEER, likewise. */
            atomic_int claim;    /* Decides between a match and a cancel. */
            uint8_t fit, access; /* A Fit and an Access. */
            bool signals;
            bool is_synchronous, is_poll, takes_any_dtype, wants_description;
            uint64_t tag, ticket;
            uint64_t found_tag; /* Of a receive's message; ANY_TAG while it has none. */
            union {
                struct {
                    const char *description; /* Of an array's dtype and shape; or NULL. */
                    size_t description_bytes;
                    uint64_t description_key; /* A send's hash of that. */
                };
                struct { /* In a window. */
                    size_t offset_bytes;
                    uint64_t
                        value; /* What to add, and then the old value; or a count of signals. */
                };
            };
            size_t nbytes, done_bytes;
            Node node;
            Run *next_cancelled;
        };
    };
};

static inline bool is_message(const Run *run) {
    return run->kind >= RUN_SEND;
}

static inline CopyKind copy_into(const Run *run, Region region) {
    if (run->method & BYPASS_CACHE && region == REGION_TARGET)
        return COPY_STREAMING;
    return run->method & USE_MEMCPY ? COPY_BY_LIBC : COPY_CACHED;
}

static inline bool is_probe(const Run *receive) {
    return receive->fit >= FIT_LOOKING;
}

/* False if it has been cancelled. */
static inline bool claim_receive(Run *receive) {
    int expected = UNCLAIMED; /* Relaxed: it orders nothing, and only picks one winner. */
    return atomic_compare_exchange_strong_explicit(&receive->claim, &expected, MATCHED,
                                                   memory_order_relaxed, memory_order_relaxed);
}

static inline bool was_cancelled_early(Run *receive) {
    /* Relaxed: such a cancel came before the run was handed over. */
    return atomic_load_explicit(&receive->claim, memory_order_relaxed) ==
           CANCELLED_BEFORE_SUBMISSION;
}

typedef struct {
    Run *head, *tail;
} RunQueue;

static inline void queue_push(RunQueue *queue, Run *run) {
    run->next = NULL;
    *(queue->head ? &queue->tail->next : &queue->head) = run;
    queue->tail = run;
}

static inline Run *queue_pop(RunQueue *queue) {
    Run *run = queue->head;
    queue->head = run->next;
    return run;
}

/* bind.c */
size_t even_chunk_elems(size_t n_elems, size_t n_chunks, size_t itemsize);
Cut ragged_cut(size_t *lengths, size_t n_chunks); /* Turns `lengths` into the starts. */
ChoiceKey key_with_layouts(ChoiceKey, const Buffer[2], bool copies_source);
size_t wire_bytes(const Run *);
void bind_choice(Run *, const Choice *);
Autotuner *autotuner_for(const Run *, const Choice *);
char *allocate_bytes(size_t nbytes);
bool copy_source(Run *, size_t nbytes);

static inline Cut even_cut(size_t chunk_elems, size_t n_chunks) {
    return (Cut){chunk_elems * n_chunks, chunk_elems, NULL};
}

#endif
