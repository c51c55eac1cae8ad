/* A link over any non-blocking stream of bytes: a share of a TCP socket, or a plugin's object. */
#ifndef CCL_STREAM_H
#define CCL_STREAM_H

#include <sys/types.h>
#include <sys/uio.h>

#include "link.h"

enum {
    MOST_STREAM_PARTS = 2,
    /* What is read along with a header, before it is known where the payload should go. */
    READ_AHEAD_BYTES = 16 << 10,
};

/* `write` and `read` give the number of bytes moved, 0 for "not now", or -1 and an errno,
 * which is 0 at the end of the stream. Bytes that were offered stay as they are until they have
 * been moved, or the stream is shut. The last three are as a link's, and may be NULL. */
typedef struct {
    ssize_t (*write)(void *stream, const struct iovec *parts, int n_parts);
    ssize_t (*read)(void *stream, char *target, size_t nbytes);
    void (*describe_wait)(void *stream, int wants, struct pollfd *);
    void (*set_asleep)(void *stream, bool asleep);
    void (*shut)(void *stream);
    void (*destroy)(void *stream, bool lingers);
} StreamOps;

/* `stream` outlives the link. NULL if out of memory. */
Link *stream_link_new(const StreamOps *, void *stream);

/* For these, `stream` is a PluginStream. */
extern const StreamOps plugin_ops;

#endif
