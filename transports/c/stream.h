/* A link over any non-blocking stream of bytes: a TCP socket, or a plugin's object. */
#ifndef CCL_STREAM_H
#define CCL_STREAM_H

#include <sys/types.h>
#include <sys/uio.h>

#include "link.h"

/* `write` and `read` give the number of bytes moved, 0 for "not now", or -1 and an errno,
 * which is 0 at the end of the stream. */
typedef struct {
    ssize_t (*write)(void *stream, const struct iovec *parts, int n_parts);
    ssize_t (*read)(void *stream, char *target, size_t nbytes);
    void (*describe_wait)(void *stream, int wants, struct pollfd *);
} StreamOps;

/* `stream` outlives the link. NULL if out of memory. */
Link *stream_link_new(const StreamOps *, void *stream);

/* For these, `stream` is the descriptor of a socket. */
extern const StreamOps socket_ops;

/* For these, it is a PluginStream. */
extern const StreamOps plugin_ops;

#endif
