/* Finds the fastest method of moving one kind of tile, by trying them all now and then.
 *
 * No fixed choice wins: it depends on whether two cores share a cache, which a virtual machine may
 * change within minutes, and on whether the data was just written. The choice is each rank's own
 * and cannot change a result. Ranks count the same tiles, so they try the same method together. */
#ifndef CCL_AUTOTUNER_H
#define CCL_AUTOTUNER_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* A method is a Way for what is sent, perhaps with these flags. */
enum {
    WAY_BITS = 15,
    BYPASS_CACHE = 1 << 4, /* For what is written here. */
    WRITE_PART = 1 << 5,   /* Write a part of each zero-copy message into its reader's target, */
    WRITE_ALL = 1 << 6,    /* or all of it. */
    USE_MEMCPY = 1 << 7,   /* In place of our own loop. */
};
enum { MAX_METHODS = 5, N_SAMPLES = 3 };

typedef struct {
    int methods[MAX_METHODS];
    unsigned n_methods;
    unsigned n_turns; /* In so many calls, a rank may have had every role. */
    /* A method wins with less than this much of the best time of those before it. */
    double margins[MAX_METHODS];
    /* A flag that suits all methods alike, or 0. It is all that the first two differ in, and the
     * others follow the winner of those. */
    int option;

    /* The sample that is being taken. */
    unsigned current;
    bool is_timed;
    unsigned n_tiles, n_calls;
    int64_t began_ns, spent_ns;
    size_t n_elems;

    unsigned n_samples, best;
    bool is_trying;
    double samples[N_SAMPLES], scores[MAX_METHODS];
    double watched; /* The latest score of the best method. */
} Autotuner;

/* The method for the next tile. */
int autotuner_begin_tile(Autotuner *);
void autotuner_end_tile(Autotuner *, size_t n_elems, bool ends_call);

int64_t now_ns(void);

#endif
