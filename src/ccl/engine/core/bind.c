/* Fits a program to the lengths of one run. */
#include "run.h"

#include <stdlib.h>
#include <sys/mman.h>

enum { LINE_BYTES = 64, PAGE_BYTES = 4096, MIN_HUGE_BYTES = 4 << 20 };

const Kernel BYTES_KERNEL = {.itemsize = 1, .wire_itemsize = 1};

static size_t max_size(size_t a, size_t b) {
    return a > b ? a : b;
}

/* Near-equal chunks, each of which starts on a cache line. The last may be short or empty.
 * These boundaries decide in which order floats are summed, so they must never change. */
size_t even_chunk_elems(size_t n_elems, size_t n_chunks, size_t itemsize) {
    if (n_chunks == 1)
        return n_elems;
    size_t line_elems = max_size(1, LINE_BYTES / itemsize);
    return (n_elems + n_chunks * line_elems - 1) / (n_chunks * line_elems) * line_elems;
}

Cut ragged_cut(size_t *lengths, size_t n_chunks) {
    Cut cut = {.starts = lengths};
    for (size_t chunk = 0; chunk < n_chunks; chunk++) {
        size_t length = lengths[chunk];
        lengths[chunk] = cut.n_elems;
        cut.n_elems += length;
        cut.chunk_elems = max_size(cut.chunk_elems, length);
    }
    lengths[n_chunks] = cut.n_elems;
    return cut;
}

ChoiceKey key_with_layouts(ChoiceKey key, const Buffer buffers[2], bool copies_source) {
    if (buffers[REGION_SOURCE].layout && !copies_source)
        key.needs |= NEEDS_PACKING;
    if (buffers[REGION_TARGET].layout)
        key.needs |= NEEDS_UNPACKING;
    return key;
}

/* The size by which a collective's algorithm is chosen. */
size_t wire_bytes(const Run *run) {
    const Buffer *buffers = run->buffers;
    return max_size(buffers[0].cut.n_elems, buffers[1].cut.n_elems) * run->kernel->wire_itemsize;
}

Autotuner *autotuner_for(const Run *run, const Choice *choice) {
    return choice->autotuners[run->buffers[0].segment_id || run->buffers[1].segment_id];
}

void bind_choice(Run *run, const Choice *choice) {
    const Program *program = choice->program;
    const Kernel *kernel = run->kernel;
    Cut *source = &run->buffers[REGION_SOURCE].cut, *target = &run->buffers[REGION_TARGET].cut;
    if (program->n_chunks) {
        size_t each = even_chunk_elems(source->n_elems, program->n_chunks, kernel->itemsize);
        *source = *target = (Cut){source->n_elems, each, NULL};
    }
    size_t chunk_elems = max_size(source->chunk_elems, target->chunk_elems);
    run->choice = choice;
    run->longest_elems = even_chunk_elems(chunk_elems, program->n_channels, kernel->itemsize);
    run->tile_elems = choice->tile_bytes / kernel->wire_itemsize;
    size_t longest_bytes = run->longest_elems * kernel->wire_itemsize;
    run->slot_bytes = (min_size(longest_bytes, choice->tile_bytes) + LINE_BYTES - 1) & -LINE_BYTES;
    run->is_small = program->n_channels == 1 &&
                    longest_bytes <= min_size(choice->tile_bytes, SMALL_MESSAGE_BYTES);
    /* A small run counts no tile, so it would put the ranks' autotuners out of step. */
    run->autotuner = run->is_small ? NULL : autotuner_for(run, choice);
    run->method = WAY_STAGED;
    run->n_done_steps = 0;
}

/* Faults on small pages would take longer than filling a large block does. */
char *allocate_bytes(size_t nbytes) {
    char *bytes = malloc(nbytes ? nbytes : 1);
    size_t skipped = -(uintptr_t)bytes % PAGE_BYTES;
    if (bytes && nbytes >= MIN_HUGE_BYTES)
        madvise(bytes + skipped, nbytes - skipped, MADV_HUGEPAGE);
    return bytes;
}

/* Not before the run's turn: those ahead of it may still write the source. */
OFF_PATH bool copy_source(Run *run, size_t nbytes) {
    Buffer *source = &run->buffers[REGION_SOURCE];
    char *copy = run->owned[REGION_SOURCE] = allocate_bytes(nbytes);
    if (!copy)
        return false;
    layout_pack(source->layout, source->data, 0, copy, nbytes);
    *source = (Buffer){.data = copy, .cut = source->cut};
    run->copies_source = false;
    return true;
}
