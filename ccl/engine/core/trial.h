/* Finds the fastest method of moving one kind of tile, by trying them all now and then.
 *
 * No fixed choice wins: it depends on whether two cores share a cache, which a virtual machine may
 * change within minutes, and on whether the data was just written. The choice is each rank's own
 * and cannot change a result. Ranks count the same tiles, so they try the same method together. */
#ifndef CCL_TRIAL_H
#define CCL_TRIAL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* A method is a Way for what is sent, perhaps with this flag for what is written here. */
enum { BYPASS_CACHE = 1 << 4 };
enum { MAX_METHODS = 4, N_SAMPLES = 3 };

typedef struct {
    int methods[MAX_METHODS];
    unsigned n_methods, best;
    double margin; /* A later method wins with less than this much of the best time so far. */
    unsigned tiles_per_sample, pause;
    unsigned n_tiles; /* Since the latest trial began. */
    int64_t began_ns;
    double samples[N_SAMPLES], scores[MAX_METHODS];
} Trial;

/* The method for the next tile. */
int trial_begin_tile(Trial *);
void trial_end_tile(Trial *, size_t n_elems);

int64_t now_ns(void);

#endif
