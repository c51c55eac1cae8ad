/* What Python decides, in the form that the driver reads. None of it holds a length or an address,
 * and only an autotuner changes once it is made. */
#ifndef CCL_PROGRAM_H
#define CCL_PROGRAM_H

#include <pthread.h>
#include <stdalign.h>

#include "autotuner.h"
#include "index.h"
#include "loop.h"

typedef struct Engine Engine;
typedef struct Port Port;

/* ---- Programs: steps on chunks ---- */

typedef enum { REGION_SOURCE, REGION_TARGET, REGION_SCRATCH, REGION_LINK } Region;

/* A chunk of one of the caller's buffers, a slot of scratch, or one of the program's links. */
typedef struct {
    Region region;
    unsigned index;
} Place;

typedef enum {
    STEP_SEND,
    STEP_RECEIVE,
    STEP_REDUCE,
    STEP_COPY,
    STEP_PACK,   /* A copy out of a strided source, */
    STEP_UNPACK, /* or into a strided target. */
    STEP_WIDEN,  /* This and the rest use the part of the kernel that has their name. */
    STEP_NARROW,
    STEP_MULTIPLY,
    STEP_DIVIDE,
    STEP_FILL_IDENTITY,
} StepKind;

typedef struct {
    StepKind kind;
    bool ends_round;
    bool to_whole_host; /* One of the sends of one payload to every other rank there. */
    bool is_read_again; /* Its target, by a later step. */
    Place extent;       /* The chunk whose length it has; any other place for a bare header. */
    unsigned channel;   /* Which stripe of its chunks. */
    Place target, *sources;
    size_t n_sources;
} Step;

typedef struct {
    Step *steps;
    size_t n_steps;
    size_t n_leading_sends; /* If not 0: it sends only its source, and in these first steps. */
    size_t n_chunks;        /* Of each buffer; 0 if the call cuts them, by rank. */
    size_t n_channels, n_slots, most_sources;
} Program;

/* ---- Kernels: the arithmetic of one dtype and op ---- */

enum { MAX_SCALAR_BYTES = 32 };

typedef struct {
    size_t itemsize, wire_itemsize;
    unsigned needs;
    Loop combine, widen, narrow, multiply, divide;
    bool (*has_raised)(Engine *); /* NULL unless `combine` is another library's. */
    alignas(16) char divisor[MAX_SCALAR_BYTES], identity[MAX_SCALAR_BYTES];
} Kernel;

extern const Kernel BYTES_KERNEL; /* For calls that only move data: their elements are bytes. */

/* ---- Choices: how to run the calls of one kind and a range of sizes ---- */

typedef enum {
    ALL_REDUCE,
    REDUCE,
    BROADCAST,
    ALL_GATHER,
    REDUCE_SCATTER,
    GATHER,
    SCATTER,
    ALL_TO_ALL,
    SCAN,
    EXCLUSIVE_SCAN,
    BARRIER,
    SEND_OR_RECEIVE,
} Collective;

/* What a call asks of its program. lowering.py explains each. */
enum {
    NEEDS_PACKING = 1 << 0,
    NEEDS_UNPACKING = 1 << 1,
    NEEDS_SOURCE_KEPT = 1 << 2,
    NEEDS_RAGGED = 1 << 3,
    NEEDS_WIDENING = 1 << 4,
    NEEDS_MULTIPLYING = 1 << 5,
    NEEDS_DIVIDING = 1 << 6,
    NEEDS_COMPUTE_ONCE = 1 << 7,
};

typedef union {
    struct {
        uint16_t collective, needs;
        uint32_t root;
    };
    uint64_t bits;
} ChoiceKey;

typedef struct {
    const Program *program;   /* NULL for sends and receives. */
    Port **ports;             /* For each of its links. */
    size_t tile_bytes;        /* Of one channel. */
    uint64_t digest;          /* Equal on the ranks that chose alike. */
    Autotuner *autotuners[2]; /* For private memory and for segments; NULL if staged. */
} Choice;

typedef struct {
    ChoiceKey key;
    size_t min_bytes, max_bytes;
    Choice *choice;
} ChoiceEntry;

/* Sorted by key, then by size. A change needs the GIL and the lock; a look-up needs either. */
typedef struct {
    pthread_mutex_t lock;
    ChoiceEntry *entries;
    size_t n_entries;
} ChoiceTable;

Choice *find_choice(const ChoiceTable *, ChoiceKey, size_t nbytes);
bool add_choice(ChoiceTable *, ChoiceEntry); /* False if out of memory. */

#endif
