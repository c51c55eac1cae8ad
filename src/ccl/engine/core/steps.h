/* What the two ways to run a program's steps have in common: steps.c and straight.c. */
#ifndef CCL_STEPS_H
#define CCL_STEPS_H

#include "engine.h"

/* The part of a step's chunks that one pass through the rounds handles. */
typedef struct {
    size_t first_elem; /* Within each chunk. */
    size_t n_elems;
    size_t stripe_elems; /* Of all its tiles together. */
    size_t nbytes;       /* On the wire. */
} Tile;

static inline size_t chunk_start(const Cut *cut, size_t chunk) {
    return cut->starts ? cut->starts[chunk] : min_size(chunk * cut->chunk_elems, cut->n_elems);
}

static inline size_t extent_elems(const Run *run, const Step *step) {
    if (step->extent.region > REGION_TARGET)
        return 0;
    const Cut *cut = &run->buffers[step->extent.region].cut;
    return chunk_start(cut, step->extent.index + 1) - chunk_start(cut, step->extent.index);
}

/* The only one of a small run. */
static inline Tile whole_tile(const Run *run, const Step *step) {
    size_t n_elems = extent_elems(run, step);
    return (Tile){0, n_elems, n_elems, n_elems * run->kernel->wire_itemsize};
}

/* It is empty once a short chunk has run out. */
static inline Tile tile_of(const Run *run, const Step *step, size_t number) {
    size_t start = 0, end = extent_elems(run, step), n_channels = run->choice->program->n_channels;
    if (n_channels > 1) {
        size_t stripe_elems = even_chunk_elems(end, n_channels, run->kernel->itemsize);
        start = min_size(step->channel * stripe_elems, end);
        end = min_size(start + stripe_elems, end);
    }
    size_t first_elem = min_size(start + number * run->tile_elems, end);
    size_t n_elems = min_size(end - first_elem, run->tile_elems);
    return (Tile){first_elem, n_elems, end - start, n_elems * run->kernel->wire_itemsize};
}

static inline size_t offset_bytes_of(const Run *run, Place chunk, const Tile *tile) {
    size_t first_elem = chunk_start(&run->buffers[chunk.region].cut, chunk.index);
    return (first_elem + tile->first_elem) * run->kernel->itemsize;
}

static inline char *address_of(const Run *run, Place place, const Tile *tile) {
    if (place.region == REGION_SCRATCH)
        return run->engine->cursor.scratch + place.index * run->slot_bytes;
    return run->buffers[place.region].data + offset_bytes_of(run, place, tile);
}

static inline Port *port_at(const Run *run, Place link) {
    return run->choice->ports[link.index];
}

static inline Header header_of(const Run *run, const Tile *tile) {
    return (Header){
        .signature = run->signature, .word = tile->stripe_elems, .nbytes = tile->nbytes};
}

static inline bool is_expected(const Header *header, const Run *run, const Tile *tile) {
    return header->signature == run->signature && header->word == tile->stripe_elems &&
           header->nbytes == tile->nbytes && !header->kind;
}

static inline void count_move(Engine *engine) {
    engine->n_moves++;
    engine->n_collective_moves++;
}

/* It needs a flush. */
static inline void mark_dirty(Engine *engine, Port *port) {
    if (!port->dirty) {
        port->dirty = true;
        port->next_dirty = engine->dirty_ports;
        engine->dirty_ports = port;
    }
}

/* local_steps.c */
bool fold(Run *, const Step *, char *target, size_t nbytes); /* The cursor's operands. */
void run_local_step(const Run *, const Step *, const Tile *);

/* steps.c */
void begin_sweeps(Engine *, Run *);
bool sweep_tile(Engine *, Run *); /* True once the last tile is done. */
bool flush_collective_ports(Engine *);

/* straight.c */
typedef enum { STRAIGHT_DONE, STRAIGHT_WAITING, STRAIGHT_BLOCKED } StraightStatus;
StraightStatus run_straight(Engine *, Run *, size_t n_steps);

#endif
