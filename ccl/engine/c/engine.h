/* The engine's data, and who may touch it.
 *
 * Any thread that holds the GIL may submit a run. One thread at a time is an engine's *driver*:
 * it alone uses the links and advances the runs, with the GIL released. Fields are marked as the
 * GIL's or the driver's; the few that are shared are atomic. The role changes hands under the GIL,
 * which orders one driver's writes before the next one's reads. */
#ifndef CCL_ENGINE_H
#define CCL_ENGINE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdalign.h>
#include <stdatomic.h>

#include "layout.h"
#include "link.h"
#include "loop.h"
#include "trial.h"

typedef struct Engine Engine;
typedef struct Run Run;
typedef struct Port Port;
typedef struct Arrival Arrival;

/* ---- Plans: what to do, without the addresses ---- */

typedef enum { REGION_SOURCE, REGION_TARGET, REGION_SCRATCH, REGION_LINK } Region;

/* Where a step's first tile lies. Later tiles follow it in a caller's buffer; scratch is reused. */
typedef struct {
    Region region;
    size_t offset_bytes;
    Port *port;
    const char *next_bytes; /* The driver's, while it reduces. */
} Place;

typedef enum {
    STEP_SEND,
    STEP_RECEIVE,
    STEP_REDUCE,
    STEP_COPY,
    STEP_PACK,   /* A copy out of a strided source, */
    STEP_UNPACK, /* or into a strided target. */
    STEP_APPLY,  /* A conversion or a scaling. */
    STEP_FILL,   /* With the scalar. */
} StepKind;

enum { MAX_SCALAR_BYTES = 32 };

typedef struct {
    StepKind kind;
    bool ends_round;
    bool to_whole_host; /* One of the sends of one payload to every other rank there. */
    size_t n_elems;
    size_t itemsize, source_itemsize;
    Place target, *sources;
    size_t n_sources;
    Loop loop;
    bool has_scalar;
    alignas(16) char scalar[MAX_SCALAR_BYTES];

    /* The driver's: how far this tile has come. Only one collective runs at a time. */
    bool done;
    size_t done_bytes;
    Message message;
} Step;

typedef enum {
    PLAN_COLLECTIVE,
    PLAN_DEFERRED, /* A collective that Python plans when the ones before it have finished. */
    PLAN_REFUSED,  /* Only takes a place in the order. */
    PLAN_SEND,
    PLAN_RECEIVE,
    PLAN_RECEIVE_BYTES, /* Of any length, into memory that the run owns. */
} PlanKind;

enum { ANY_PEER = -1, MESSAGE_LANE = -1 };

typedef struct {
    PyObject_HEAD
    Trial trial; /* The driver's. */
} TrialObject;

typedef struct {
    PyObject_HEAD
    Engine *engine;
    PlanKind kind;
    PyObject *call; /* For people: what was asked for. */
    uint64_t hash;  /* For peers: the same. */
    Layout layouts[2];
    bool writes_target;
    size_t nbytes[2];    /* Of the source and the target. */
    PyObject *trials[2]; /* For private memory and for segments; NULL if it is simply staged. */

    int peer; /* Of a send or a receive. */
    Port *port;

    PyObject *rounds; /* Keeps the loops of the steps alive. */
    Step *steps;
    size_t n_steps;
    size_t n_early_sends; /* If not 0: all sends are small, and are the first steps. */
    bool is_straight;     /* One tile of small messages, copies and reductions. */
    size_t tile_elems, longest_elems, itemsize, scratch_bytes;
} Plan;

static inline bool is_message(const Plan *plan) {
    return plan->kind >= PLAN_SEND;
}

/* ---- Runs: a plan, its buffers, and how far it has come ---- */

typedef enum { RUN_PENDING, RUN_DONE, RUN_CANCELLED, RUN_FAILED } RunState;
typedef enum { UNCLAIMED, CLAIMED_BY_MATCH, CLAIMED_BY_CANCEL } Claim;

typedef struct {
    char *data;
    uint64_t segment_id; /* 0 if it lies in none. */
    const char *segment_start;
} Buffer;

struct Run {
    PyObject_HEAD
    /* Fixed once submitted, but for a deferred plan and its buffers. */
    Engine *engine;
    Plan *plan;
    Buffer buffers[2];
    Trial *trial;
    uint64_t number;    /* Among the communicator's collectives, from 1. */
    uint64_t signature; /* Of this collective and all before it. */
    uint64_t order;     /* Among all its runs. */
    uint64_t tag;
    double timeout_s; /* 0 for the communicator's own. */

    /* The GIL's. */
    bool submitted;
    uint64_t hash;                /* Of the plan that it was submitted with. */
    unsigned long waiting_thread; /* Set once a wait for it has gone slow. */
    PyObject *call, *subject, *arrays[2], *result, *code;
    int instruction;
    Run *next_unreaped;

    atomic_int state;
    atomic_int claim; /* Decides between a match and a cancel of a receive. */
    atomic_bool held; /* A stream has not reached this collective yet. */

    /* The driver's. Python reads some on the driver's thread, or once the run is over. */
    Run *next;
    int method;
    size_t n_done_early; /* Its first steps, before it was begun. */
    int peer;
    uint64_t ticket;
    size_t nbytes, done_bytes;
    char *owned_bytes;
};

typedef struct {
    Run *head, *tail;
} RunQueue;

static inline void queue_push(RunQueue *queue, Run *run) {
    run->next = NULL;
    *(queue->head ? &queue->tail->next : &queue->head) = run;
    queue->tail = run;
}

/* Unlink the run after `previous`, or the first if that is NULL. */
static inline Run *queue_take(RunQueue *queue, Run *previous) {
    Run **slot = previous ? &previous->next : &queue->head, *run = *slot;
    if (!(*slot = run->next))
        queue->tail = previous;
    return run;
}

/* ---- Ports: the engine's end of a link, which may not be open yet ---- */

/* Sends and receives with one peer. messages.c has the protocol. */
typedef struct {
    RunQueue to_offer, offered, to_stream, unflushed; /* Sends, in the order of their life. */
    RunQueue to_grant, granted;                       /* Receives, likewise. */
    uint64_t n_offers;
    size_t borrowed_bytes, owed_bytes; /* Of the peer's credit, and of ours. */
    bool writing;
    Message outgoing;
    uint64_t offer[2];
    char *packed;
    Run *receiver; /* Where the incoming message goes: one of these two. */
    Arrival *arrival;
} Exchange;

struct Port {
    Port *next; /* Fixed, like the next two. */
    int peer, lane;
    _Atomic(Link *) link;

    /* The driver's. */
    bool requested, dirty;
    int wants, broken; /* Directions, as WANT_ bits. */
    Port *next_dirty;
    uint64_t busy_sweep[WANT_WRITE + 1];
    Exchange exchange;
};

/* ---- The engine ---- */

/* What the driver needs Python for. */
typedef enum {
    EVENT_NONE,
    EVENT_NEEDS_LINK,
    EVENT_NEEDS_MAPPING,
    EVENT_NEEDS_PLAN,
    EVENT_MISMATCH,
    EVENT_NO_MEMORY,
} EventKind;

typedef struct {
    EventKind kind;
    Port *port;
    Run *run;
    uint64_t detail;
} Event;

enum { HISTORY_LENGTH = 256, N_CACHED_CALLS = 512 };
enum { COLLECTIVE_PORTS, MESSAGE_PORTS };

typedef struct CachedCall CachedCall;

struct Engine {
    PyObject_HEAD
    /* Fixed until it is closed. */
    PyObject *handler; /* Serves events. */
    PyObject *issue;   /* Takes the calls that are not in the cache. */
    PyObject *device;  /* The index of the one whose tensors it takes. */
    int doorbell;
    bool crowded; /* Ranks outnumber cores. */
    unsigned fork_generation;

    /* The GIL's. */
    bool sealed;
    bool calls_python; /* A link is a plugin's. */
    PyObject *port_table;
    uint64_t n_collectives, n_messages, signature, n_reaped;
    unsigned long last_thread;
    Run *oldest_unreaped, *newest_unreaped;
    Run *history[2][HISTORY_LENGTH]; /* Collectives, and sends and receives. */
    CachedCall *cached_calls[N_CACHED_CALLS];

    _Atomic(Run *) inbox; /* Submitted runs, newest first. */
    _Atomic(Port *) ports[2];
    _Atomic uint64_t n_submitted, n_retired;
    atomic_bool driven, aborted, stopped, cancelling;
    atomic_int n_followers;

    /* The driver's. */
    Event event;
    uint64_t n_moves; /* Rises whenever anything is sent, received or finished. */
    uint64_t n_collective_moves;
    RunQueue collectives, unflushed;
    bool head_begun;
    size_t tile, round_start;
    int board_cell; /* Of this round; see Message. */
    uint64_t sweep;
    Port *dirty_ports;
    char *scratch;
    size_t scratch_bytes;
    size_t n_live_messages;
    RunQueue posted;
    Arrival *arrivals, **arrivals_end;
};

static inline RunState run_state(Run *run) {
    /* Acquire, both: the driver's last writes to the buffers come before the caller's reads. */
    bool stopped = atomic_load_explicit(&run->engine->stopped, memory_order_acquire);
    RunState state = atomic_load_explicit(&run->state, memory_order_acquire);
    return state == RUN_PENDING && stopped ? RUN_FAILED : state;
}

/* port.c */
void raise_event(Engine *, EventKind, Port *, Run *, uint64_t detail);
Link *port_link(Engine *, Port *, int direction);
bool port_did(Engine *, Port *, int direction, LinkStatus);
Port *first_port(Engine *, int list);
Message message_from(const Run *, Region, const char *payload, Header);

/* steps.c */
typedef enum { BLOCKED, TILE_DONE, ALL_DONE } Progress;
void begin_steps(Engine *, Run *);
Progress advance_steps(Engine *, Run *);
bool send_early(Engine *, Run *);
bool flush_collective_ports(Engine *);

/* straight.c, for the driver of an idle engine. If false, try again or take the run in. */
bool run_straight(Engine *, Run *, bool may_wait);

/* collectives.c */
void advance_collectives(Engine *);

/* messages.c */
void post_message(Engine *, Run *);
void advance_messages(Engine *, bool thorough);
void free_messages(Engine *);

/* advance.c */
void take_in(Engine *, Run *);
void advance(Engine *, bool thorough);
void retire(Engine *, Run *, RunState);
void stop(Engine *);
void ring_doorbell(Engine *);

#endif
