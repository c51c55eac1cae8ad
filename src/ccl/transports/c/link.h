/* A link: an ordered stream of messages to one peer and back. No operation blocks.
 * One thread uses a link at a time. */
#ifndef CCL_LINK_H
#define CCL_LINK_H

#include <poll.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "copy.h"
#include "inlining.h"

#define LINK_CAPSULE "ccl.transports.Link"

enum {
    /* A message up to this size is sent whole or not at all. */
    SMALL_MESSAGE_BYTES = 8 << 10,
    /* Links cut messages only at multiples of this, so that no element or vector is split. */
    GRAIN_BYTES = 64,
};

typedef enum {
    LINK_DONE,
    LINK_AGAIN,
    LINK_HELD_UP,       /* Like AGAIN, but by the peer of another link, which says AGAIN. */
    LINK_NEEDS_MAPPING, /* Like AGAIN, said once: Python must map `wanted_segment`. */
    LINK_BROKEN,        /* For good. */
} LinkStatus;

/* Links look at `nbytes` alone. */
typedef struct {
    uint64_t signature;
    uint64_t word;
    uint32_t nbytes;
    uint32_t kind;
} Header;

/* How a payload should cross shared memory. A link that cannot comply stages it instead. */
typedef enum {
    WAY_STAGED,   /* Copied into the queue. */
    WAY_STREAMED, /* The same, with stores that bypass the cache. */
    WAY_PULLED,   /* Zero-copy: the peer has the kernel copy it out of our address space. */
    WAY_MAPPED,   /* Zero-copy: the peer maps our segment and reads it in place. */
    N_WAYS,
} Way;

/* How much of a zero-copy message its sender offers to write into the reader's target. */
typedef enum { SHARE_NONE, SHARE_PART, SHARE_ALL } Share;

/* An outgoing message. Pass the same one until `send` is done; the payload is then free. */
typedef struct {
    Header header;
    const char *payload;
    Way way;
    uint64_t segment_id; /* These two are for WAY_MAPPED. */
    const char *segment_start;
    Share share;
    CopyKind copy; /* For WAY_STAGED. */
    /* Set if every other rank of the host is sent this payload now, so that one copy will do.
     * Those messages all point to the same word, which starts at NO_CELL and is the links'. */
    int64_t *multicast_cell;
    bool begun; /* These two are the link's, and start at zero. */
    size_t sent_bytes;
} Message;

/* Where the unread bytes of an incoming message go. It has room for all of them. */
typedef struct {
    char *start;
    uint64_t segment_id; /* 0 if it lies in none. */
    const char *segment_start;
    CopyKind copy; /* A hint. */
} Target;

enum { NO_CELL = -1, LOOK_AGAIN_SOON = -2 };
enum { WANT_READ = 1, WANT_WRITE = 2 };

typedef struct Link Link;

typedef struct {
    LinkStatus (*send)(Link *, Message *);
    /* Until this is done, the peer may not notice what was sent or consumed. */
    LinkStatus (*flush)(Link *);
    /* Begin the next incoming message, unless one is under way. Done: `header` is its header. */
    LinkStatus (*peek)(Link *);
    /* Show some of its unread bytes where they lie. They are aligned as the sender's were. */
    LinkStatus (*view)(Link *, const char **bytes, size_t *nbytes);
    /* Finish with viewed bytes. Only if this is done may what was read be trusted.
     * The message ends with its last byte; an empty one ends with a call for zero bytes. */
    LinkStatus (*consume)(Link *, size_t nbytes);
    /* Copy and consume some unread bytes. */
    LinkStatus (*read)(Link *, const Target *, size_t *nbytes);
    /* Ask to be woken, or stop asking. The caller fences and tries again before it sleeps. */
    void (*set_asleep)(Link *, bool asleep);
    /* What to poll for; a link that rings the doorbell instead leaves `fd` negative. With
     * LOOK_AGAIN_SOON there, sleep only briefly, since nothing might wake you. */
    void (*describe_wait)(Link *, int wants, struct pollfd *);
    /* Take back any zero-copy message and any target, and tell the peer. Afterwards the link is
     * only destroyed. */
    void (*shut)(Link *);
    void (*destroy)(Link *);
} LinkOps;

struct Link {
    const LinkOps *ops;
    bool calls_python;
    bool lingers;   /* What it has sent is wanted, even after it has been destroyed. */
    bool receiving; /* A message is under way; the next two describe it. */
    Header header;
    size_t unread_bytes;
    uint64_t wanted_segment;
    int error_number; /* Why it broke; 0 if the peer closed it. */
};

static inline size_t min_size(size_t a, size_t b) {
    return a < b ? a : b;
}

static inline void link_begin_message(Link *link, const Header *header) {
    link->header = *header;
    link->unread_bytes = link->header.nbytes;
    link->receiving = true;
}

static inline void link_count_read(Link *link, size_t nbytes) {
    link->unread_bytes -= nbytes;
    link->receiving = link->unread_bytes > 0;
}

static inline LinkStatus link_break(Link *link, int error_number) {
    link->error_number = error_number;
    return LINK_BROKEN;
}

#endif
