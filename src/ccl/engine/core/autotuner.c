#include "autotuner.h"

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
    CYCLES_PER_SEARCH = 8, /* At most, since another method may have changed its speed. */
};
static const double CHANGED = 1.25, HOPELESS = 1.5; /* Ratios of scores. */

int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * (int64_t)1000000000 + now.tv_nsec;
}

int autotuner_begin_tile(Autotuner *self) {
    self->began_ns = self->is_timed ? now_ns() : 0;
    return self->methods[self->current];
}

static int compare(const void *left, const void *right) {
    return (*(const double *)left > *(const double *)right) -
           (*(const double *)left < *(const double *)right);
}

static unsigned slot_of(const Autotuner *self) {
    return self->n_samples / SAMPLES_PER_SLOT % SLOTS_PER_CYCLE;
}

static void watch(Autotuner *self, double score) {
    double earlier = self->scores[self->best];
    bool is_due = self->n_samples / SAMPLES_PER_SLOT / SLOTS_PER_CYCLE % CYCLES_PER_SEARCH == 0;
    self->is_trying = is_due || score > CHANGED * earlier || earlier > CHANGED * score;
    self->watched = score;
}

static void switch_option(Autotuner *self) {
    for (unsigned method = 0; method < self->n_methods; method++)
        self->methods[method] ^= self->option;
    double won = self->scores[1];
    self->scores[1] = self->scores[0];
    self->scores[0] = won;
}

static void rate(Autotuner *self, double score) {
    self->scores[self->current] = score;
    if (self->option && self->current == 1 && score < self->margins[1] * self->scores[0])
        switch_option(self);
    if (self->current + 1 < self->n_methods)
        return;
    self->best = 0;
    for (unsigned method = 1; method < self->n_methods; method++)
        if (self->scores[method] < self->margins[method] * self->scores[self->best])
            self->best = method;
    self->is_trying = false;
}

/* False once the rest of the slot is of no interest. */
static bool record(Autotuner *self, double ns_per_elem) {
    unsigned index = self->n_samples % SAMPLES_PER_SLOT - 1;
    bool is_watch = slot_of(self) == WATCH_SLOT;
    self->samples[index] = ns_per_elem;
    if (index + 1 == N_SAMPLES) {
        /* The median, so that a late peer or a lost time slice does not decide. */
        qsort(self->samples, N_SAMPLES, sizeof *self->samples, compare);
        (is_watch ? watch : rate)(self, self->samples[N_SAMPLES / 2]);
        return false;
    }
    if (is_watch || self->current == self->best || index || ns_per_elem < HOPELESS * self->watched)
        return true;
    rate(self, ns_per_elem);
    return false;
}

static void begin_sample(Autotuner *self, bool goes_on) {
    unsigned slot = slot_of(self), index = self->n_samples % SAMPLES_PER_SLOT;
    self->is_timed = index == 1 ? slot == WATCH_SLOT || self->is_trying : goes_on;
    bool is_tried = self->is_trying && (self->is_timed || !index);
    self->current = is_tried ? slot - FIRST_TRIED_SLOT : self->best;
    self->n_tiles = self->n_calls = self->n_elems = self->spent_ns = 0;
}

void autotuner_end_tile(Autotuner *self, size_t n_elems, bool ends_call) {
    if (self->began_ns) /* Sends to several peers overlap, and may have begun in another sample. */
        self->spent_ns += now_ns() - self->began_ns;
    self->n_elems += n_elems;
    /* A sample is of whole turns; but within a long call, tiles follow each other at one pace. */
    bool ends_turns = ends_call && ++self->n_calls % self->n_turns == 0;
    if (++self->n_tiles < TILES_PER_SAMPLE * (ends_turns ? 1 : self->n_turns))
        return;
    bool goes_on = self->is_timed && record(self, self->spent_ns / (self->n_elems + 1.0));
    self->n_samples++;
    begin_sample(self, goes_on);
}
