#include "trial.h"

#include <stdlib.h>
#include <time.h>

/* Tiles make samples, samples make slots, and slots make a cycle. Its first slot is not timed, so
 * that a short job tries nothing. The second times the best method. If that has changed its speed,
 * each method then has a slot. */
enum {
    TILES_PER_SAMPLE = 4,
    SAMPLES_PER_SLOT = 1 + N_SAMPLES, /* In the first, queues and caches settle. */
    WATCH_SLOT = 1,
    FIRST_TRIED_SLOT,
    SLOTS_PER_CYCLE = 32,
    CYCLES_PER_TRIAL = 8, /* At most, since another method may have changed its speed. */
};
static const double CHANGED = 1.25, HOPELESS = 1.5; /* Ratios of scores. */

int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * (int64_t)1000000000 + now.tv_nsec;
}

int trial_begin_tile(Trial *trial) {
    trial->began_ns = trial->is_timed ? now_ns() : 0;
    return trial->methods[trial->current];
}

static int compare(const void *left, const void *right) {
    return (*(const double *)left > *(const double *)right) -
           (*(const double *)left < *(const double *)right);
}

static unsigned slot_of(const Trial *trial) {
    return trial->n_samples / SAMPLES_PER_SLOT % SLOTS_PER_CYCLE;
}

static void watch(Trial *trial, double score) {
    double earlier = trial->scores[trial->best];
    bool is_due = trial->n_samples / SAMPLES_PER_SLOT / SLOTS_PER_CYCLE % CYCLES_PER_TRIAL == 0;
    trial->is_trying = is_due || score > CHANGED * earlier || earlier > CHANGED * score;
    trial->watched = score;
}

static void switch_option(Trial *trial) {
    for (unsigned method = 0; method < trial->n_methods; method++)
        trial->methods[method] ^= trial->option;
    double won = trial->scores[1];
    trial->scores[1] = trial->scores[0];
    trial->scores[0] = won;
}

static void rate(Trial *trial, double score) {
    trial->scores[trial->current] = score;
    if (trial->option && trial->current == 1 && score < trial->margin * trial->scores[0])
        switch_option(trial);
    if (trial->current + 1 < trial->n_methods)
        return;
    trial->best = 0;
    for (unsigned method = 1; method < trial->n_methods; method++)
        if (trial->scores[method] < trial->margin * trial->scores[trial->best])
            trial->best = method;
    trial->is_trying = false;
}

/* False once the rest of the slot is of no interest. */
static bool record(Trial *trial, double ns_per_elem) {
    unsigned index = trial->n_samples % SAMPLES_PER_SLOT - 1;
    bool is_watch = slot_of(trial) == WATCH_SLOT;
    trial->samples[index] = ns_per_elem;
    if (index + 1 == N_SAMPLES) {
        /* The median, so that a late peer or a lost time slice does not decide. */
        qsort(trial->samples, N_SAMPLES, sizeof *trial->samples, compare);
        (is_watch ? watch : rate)(trial, trial->samples[N_SAMPLES / 2]);
        return false;
    }
    if (is_watch || trial->current == trial->best || index ||
        ns_per_elem < HOPELESS * trial->watched)
        return true;
    rate(trial, ns_per_elem);
    return false;
}

static void begin_sample(Trial *trial, bool goes_on) {
    unsigned slot = slot_of(trial), index = trial->n_samples % SAMPLES_PER_SLOT;
    trial->is_timed = index == 1 ? slot == WATCH_SLOT || trial->is_trying : goes_on;
    bool is_tried = trial->is_trying && (trial->is_timed || !index);
    trial->current = is_tried ? slot - FIRST_TRIED_SLOT : trial->best;
    trial->n_tiles = trial->n_calls = trial->n_elems = trial->spent_ns = 0;
}

void trial_end_tile(Trial *trial, size_t n_elems, bool ends_call) {
    if (trial->began_ns) /* Sends to several peers overlap, and may have begun in another sample. */
        trial->spent_ns += now_ns() - trial->began_ns;
    trial->n_elems += n_elems;
    /* A sample is of whole turns; but within a long call, tiles follow each other at one pace. */
    bool ends_turns = ends_call && ++trial->n_calls % trial->n_turns == 0;
    if (++trial->n_tiles < TILES_PER_SAMPLE * (ends_turns ? 1 : trial->n_turns))
        return;
    bool goes_on = trial->is_timed && record(trial, trial->spent_ns / (trial->n_elems + 1.0));
    trial->n_samples++;
    begin_sample(trial, goes_on);
}
