/* A connection: what two processes share, and all their communicators' links run over.
 *
 * Each end opens a link by itself, with no word to the other: both know its id. What the peer sends
 * before that waits *unclaimed*. Any thread may use a connection, and it outlives its links. */
#ifndef CCL_CONNECTION_H
#define CCL_CONNECTION_H

#include "index.h"
#include "link.h"

/* A link, as one of its ends sees it. */
typedef struct {
    uint64_t communicator;
    unsigned rank, peer; /* Below 1 << 24. */
    uint8_t channel;
} LinkId;

/* The bits of a connection's state. */
enum {
    IS_BROKEN = 1,
    IS_FULL = 2,       /* No link can write until the peer reads. */
    OWES_DELIVERY = 4, /* The peer's host lacks some of what a link that `lingers` has sent. */
};

typedef struct Connection Connection;

typedef struct {
    /* NULL and an errno if the system refuses. */
    Link *(*open_link)(Connection *, LinkId);
    /* Make room for the peer, and free what has come for each unclaimed link that `is_closed` says
     * will stay so. Then move on what closed links have left to write. False if there is more to
     * do. */
    bool (*clean_up)(Connection *, bool (*is_closed)(LinkId, void *context), void *context);
    unsigned (*state)(Connection *);
    /* The peer's process has let go of it, or died. What it has sent can still be read. */
    void (*note_peer_end)(Connection *);
    /* Its descriptors are not used after this, and neither are its links, except to destroy them.
     */
    void (*close)(Connection *);
    void (*destroy)(Connection *);
} ConnectionOps;

struct Connection {
    const ConnectionOps *ops;
};

static inline IndexKey key_of_link(LinkId id) {
    return (IndexKey){id.communicator,
                      (uint64_t)id.rank << 32 | (uint64_t)id.peer << 8 | id.channel};
}

static inline LinkId link_of_key(IndexKey key) {
    return (LinkId){key.scope, key.tag >> 32, (uint32_t)key.tag >> 8, key.tag};
}

static inline LinkId other_end(LinkId id) {
    return (LinkId){id.communicator, id.peer, id.rank, id.channel};
}

#endif
