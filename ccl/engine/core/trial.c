#include "trial.h"

#include <stdlib.h>
#include <time.h>

enum {
    /* Queues and caches take this many tiles to settle after a change of method. */
    N_UNTIMED_TILES = 4,
    /* The pause after a trial, in trials. It starts at none, as the first meets cold pages. */
    SECOND_PAUSE = 8,
    LONGEST_PAUSE = 64,
};

int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * (int64_t)1000000000 + now.tv_nsec;
}

static unsigned tiles_per_method(const Trial *trial) {
    return N_UNTIMED_TILES + N_SAMPLES * trial->tiles_per_sample;
}

static bool is_under_way(const Trial *trial) {
    return trial->n_methods > 1 && trial->n_tiles < trial->n_methods * tiles_per_method(trial);
}

int trial_begin_tile(Trial *trial) {
    if (!is_under_way(trial))
        return trial->methods[trial->best];
    trial->began_ns = now_ns();
    return trial->methods[trial->n_tiles / tiles_per_method(trial)];
}

static int compare(const void *left, const void *right) {
    return (*(const double *)left > *(const double *)right) -
           (*(const double *)left < *(const double *)right);
}

static void record(Trial *trial, double ns_per_elem) {
    unsigned method = trial->n_tiles / tiles_per_method(trial),
             tile = trial->n_tiles % tiles_per_method(trial);
    if (tile < N_UNTIMED_TILES)
        return;
    double *sample = &trial->samples[(tile - N_UNTIMED_TILES) / trial->tiles_per_sample];
    if ((tile - N_UNTIMED_TILES) % trial->tiles_per_sample == 0)
        *sample = 0;
    *sample += ns_per_elem;
    if (tile + 1 < tiles_per_method(trial))
        return;
    /* The median, so that a late peer or a lost time slice does not decide. */
    qsort(trial->samples, N_SAMPLES, sizeof *trial->samples, compare);
    trial->scores[method] = trial->samples[N_SAMPLES / 2];
    if (method == 0 || trial->scores[method] < trial->margin * trial->scores[trial->best])
        trial->best = method;
}

void trial_end_tile(Trial *trial, size_t n_elems) {
    if (is_under_way(trial))
        record(trial, (double)(now_ns() - trial->began_ns) / (n_elems ? n_elems : 1));
    if (++trial->n_tiles < trial->n_methods * tiles_per_method(trial) * (1 + trial->pause))
        return;
    trial->n_tiles = 0;
    trial->pause = trial->pause ? LONGEST_PAUSE : SECOND_PAUSE;
}
