/* The engine: one rank's links and queues in one communicator. No file of this folder uses Python.
 *
 * One thread at a time is an engine's *driver*: it alone uses the links and advances the runs.
 * Claiming and releasing that role order one driver's writes before the next one's reads. */
#ifndef CCL_ENGINE_H
#define CCL_ENGINE_H

#include "run.h"

typedef struct Arrival Arrival;
typedef struct Window Window;

/* ---- Ports: the engine's end of a link, which may not be open yet ---- */

/* Collectives have channels 0 and up. Sends have this one, and their stripes those below it. */
enum { P2P_CHANNEL = -1 };

/* Sends and receives with one peer. messages.c has the protocol. */
typedef struct {
    RunQueue to_offer, to_stream, unflushed;  /* Sends, in the order of their life. */
    RunQueue to_grant, granted;               /* Receives, likewise. */
    RunQueue striped[WANT_WRITE + 1];         /* Either, if their data takes the channels. */
    size_t stripe_done_bytes[WANT_WRITE + 1]; /* Only in a stripe's own port. */
    size_t n_runs;                            /* That are known to be with this peer. */
    uint64_t n_offers, n_arrived;
    uint64_t n_moves;              /* Rises whenever a long transfer gets on. */
    size_t used_bytes, owed_bytes; /* Of the peer's credit, and of ours. */
    bool writing;
    Message outgoing;
    uint64_t offer[2];
    char *packed;
    Run *receiver; /* Where the incoming message goes: one of these two. */
    Arrival *arrival;
    uint64_t description_key; /* Of the latest that we sent. */
    Arrival *description;     /* The latest that came. */
} Exchange;

struct Port {
    Port *next; /* Fixed, like the next two. */
    int peer, channel;
    _Atomic(Link *) link;
    /* For stripes.c, and set before the link: the first of a chain of ports, and their count. */
    Port *next_stripe;
    unsigned n_stripes;

    /* The driver's. */
    bool requested, dirty;
    int wants, broken; /* Directions, as WANT_ bits. */
    Port *next_dirty;
    uint64_t busy_sweep[WANT_WRITE + 1];
    Exchange exchange;
};

/* ---- The engine ---- */

enum { LONG_BYTES = 128 << 10 }; /* From here a transfer is worth waking a thread for. */

/* What the driver needs the GIL for. Nothing moves until it has been served. */
typedef enum {
    EVENT_NONE,
    EVENT_NEEDS_RESULT,
    EVENT_NEEDS_CHOICE,
    EVENT_NEEDS_LINK,
    EVENT_NEEDS_MAPPING,
    EVENT_MISFIT,
    EVENT_MISMATCH,
    EVENT_NO_MEMORY,
    EVENT_LOOP_RAISED,
    EVENT_BAD_REQUEST,
    FIRST_FAILURE = EVENT_MISFIT,
} EventKind;

typedef struct {
    EventKind kind;
    Port *port;
    Run *run;
    uint64_t detail;
} Event;

typedef struct {
    bool done;
    size_t done_bytes;
    Message message;
} StepCursor;

/* How far the first collective of the queue has come. Only one runs at a time. */
typedef struct {
    enum { NOT_BEGUN, GOING_STRAIGHT, SWEEPING } stage;
    unsigned n_straight_waits;
    size_t tile, round_start;
    int64_t multicast_cell; /* Of this round; see Message. */
    StepCursor *steps;
    const char **operands; /* The next bytes of each source of a reduction. */
    char *scratch;
    size_t steps_bytes, operands_bytes, scratch_bytes;
} Cursor;

/* Receives that wait for a message, and messages that wait for a receive. */
typedef struct {
    Index posted, probing, arrived;
    uint64_t n_posted, n_reserved;
    size_t n_from_any, n_of_any_tag;
} Matcher;

typedef enum { NO_DRIVER, CALLER_DRIVES, BACKGROUND_DRIVES } Driver;
enum { COLLECTIVE_PORTS, MESSAGE_PORTS, STRIPE_PORTS, N_PORT_LISTS };

struct Engine {
    /* Fixed before its first run. */
    int doorbell;       /* The process's. */
    bool is_crowded;    /* Ranks outnumber cores. */
    size_t eager_bytes; /* The longest send that need not wait for its receive; with 0, none. */

    ChoiceTable choices;
    _Atomic(Port *) ports[N_PORT_LISTS];
    _Atomic(Run *) inbox, cancelled, retired; /* Stacks, with the newest on top. */
    _Atomic uint64_t n_submitted, n_retired;
    atomic_int driver;
    atomic_int n_followers; /* Callers that wait, and do not have the role. */
    atomic_int n_watchers;  /* Threads that sleep until a run is retired. */
    atomic_bool is_aborted, is_stopped;
    atomic_bool is_polled;    /* Somebody may be asleep on the doorbell. */
    atomic_bool calls_python; /* A link is a plugin's, or a loop may raise. */
    atomic_bool serves;       /* Peers send requests to its window, so it always needs a driver. */

    /* progress.c's. */
    _Atomic(struct Progress *) progress; /* NULL unless it is on that list. */
    atomic_int urgency;
    atomic_bool is_unwatched; /* It serves, and its worker may be asleep without its links. */
    _Atomic int64_t left_to_callers_until_ns;
    Engine *next_in_progress;

    /* The driver's. */
    Event event;
    uint64_t n_moves; /* Rises whenever anything is sent, received or finished. */
    uint64_t n_collective_moves, n_message_moves, n_announced;
    RunQueue collectives, unflushed;
    Cursor cursor;
    uint64_t sweep;
    Port *dirty_ports;
    Window *window; /* Or NULL. It is set once, under the GIL. */
    Matcher matcher;
    Index offered; /* Sends that wait for a grant, by peer and ticket. */
    size_t n_messages, n_streaming;
    unsigned n_message_passes;
    unsigned n_spins_left; /* Only a caller that drives briefly has any. */
};

static inline bool is_stopped(Engine *engine) {
    return atomic_load_explicit(&engine->is_stopped, memory_order_acquire); /* See `stop`. */
}

static inline uint64_t count_retired(Engine *engine) {
    return atomic_load_explicit(&engine->n_retired, memory_order_acquire); /* See `retire`. */
}

static inline bool is_busy(Engine *engine) {
    /* Relaxed: whoever submits then drives, rings the doorbell or asks for progress. */
    uint64_t n_submitted = atomic_load_explicit(&engine->n_submitted, memory_order_relaxed);
    return count_retired(engine) != n_submitted && !is_stopped(engine);
}

static inline bool serves(Engine *engine) {
    /* Relaxed: it is set before the engine is left to the background. */
    return atomic_load_explicit(&engine->serves, memory_order_relaxed) && !is_stopped(engine);
}

static inline bool needs_driver(Engine *engine) {
    return is_busy(engine) || serves(engine);
}

static inline bool calls_python(Engine *engine) {
    /* Relaxed: it is set before the link is attached, or the run submitted, that makes it true. */
    return atomic_load_explicit(&engine->calls_python, memory_order_relaxed);
}

static inline RunState run_state(Run *run) {
    bool stopped = is_stopped(run->engine);
    /* Acquire: the driver's last writes to the buffers come before the caller's reads. */
    RunState state = atomic_load_explicit(&run->state, memory_order_acquire);
    return state == RUN_PENDING && stopped ? RUN_FAILED : state;
}

static inline Port *first_port(Engine *engine, int list) {
    /* Acquire: a port is whole before it is listed. */
    return atomic_load_explicit(&engine->ports[list], memory_order_acquire);
}

static inline Link *link_of(Port *port) {
    /* Acquire: a link is whole before it is attached. */
    return atomic_load_explicit(&port->link, memory_order_acquire);
}

static inline Run *take_all(_Atomic(Run *) *stack) {
    /* Acquire: pairs with the release in advance.c's `push`. */
    bool is_empty = !atomic_load_explicit(stack, memory_order_relaxed);
    return is_empty ? NULL : atomic_exchange_explicit(stack, NULL, memory_order_acquire);
}

#define FOR_EACH_PORT(port, engine)                                                                \
    for (int list_ = COLLECTIVE_PORTS; list_ < N_PORT_LISTS; list_++)                              \
        for (Port *port = first_port(engine, list_); port; port = port->next)

/* ---- For any thread ---- */

/* role.c */
bool try_role(Engine *, Driver);
bool take_over_role(Engine *);
void release_role(Engine *);
void ring_doorbell(Engine *);
void abort_engine(Engine *);
unsigned read_epoch(void);
bool sleep_through(unsigned epoch, int64_t span_ns);
void wake_sleepers(void);

/* advance.c */
void hand_over(Run *);
bool cancel_receive(Run *, bool is_submitted);

/* ---- For the driver ---- */

/* role.c */
void announce_retirements(Engine *);

/* advance.c. A thorough pass, the last before sleep, looks at every link that could end it. */
void take_in(Run *);
void empty_inbox(Engine *);
void start_without_waiting(Run *);
void advance(Engine *, bool thorough);
bool has_long_work(Engine *);
void retire(Run *, RunState);
void stop(Engine *);
void free_engine(Engine *);

/* port.c */
void raise_event(Engine *, EventKind, Port *, Run *, uint64_t detail);
Link *port_link(Engine *, Port *, int direction);
bool port_did(Engine *, Port *, int direction, LinkStatus);
Message message_from(const Run *, Region, const char *payload, Header);
Target target_at(const Run *, Region, char *start);

/* collectives.c */
void advance_collectives(Engine *, bool thorough);

/* payload.c */
typedef enum { PAYLOAD_STALLED, PAYLOAD_BOUND, PAYLOAD_ARRIVED } PayloadStatus;
PayloadStatus bind_payload(Engine *, Run *);

/* messages.c */
void post_message(Engine *, Run *);
void withdraw_receive(Engine *, Run *);
void write_messages(Engine *, Port *);
void advance_messages(Engine *, bool thorough);
void free_messages(Engine *);

#endif
