/* Bytes that wait, first in and first out. All zeros is an empty one, which holds no memory. */
#ifndef CCL_FIFO_H
#define CCL_FIFO_H

#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    char *bytes;
    size_t start, end, capacity;
} Fifo;

static inline size_t fifo_size(const Fifo *fifo) {
    return fifo->end - fifo->start;
}

static inline void fifo_drop(Fifo *fifo, size_t nbytes) {
    if ((fifo->start += nbytes) == fifo->end) {
        free(fifo->bytes);
        *fifo = (Fifo){0};
    }
}

/* Where the next `nbytes` go; the caller then moves `end`. NULL if out of memory. */
static inline char *fifo_reserve(Fifo *fifo, size_t nbytes) {
    if (fifo->end + nbytes > fifo->capacity) {
        size_t kept = fifo_size(fifo), capacity = 2 * kept + nbytes;
        char *bytes = malloc(capacity);
        if (!bytes)
            return NULL;
        if (kept)
            memcpy(bytes, fifo->bytes + fifo->start, kept);
        free(fifo->bytes);
        *fifo = (Fifo){bytes, 0, kept, capacity};
    }
    return fifo->bytes + fifo->end;
}

static inline bool fifo_append(Fifo *fifo, const void *bytes, size_t nbytes) {
    char *end = nbytes ? fifo_reserve(fifo, nbytes) : NULL;
    if (end) {
        memcpy(end, bytes, nbytes);
        fifo->end += nbytes;
    }
    return end || !nbytes;
}

#endif
