/* The steps that use no link, and the arithmetic of those that do. */
#include "steps.h"

#include "copy.h"

/* An n-way reduction folds this much at a time, so that its partial result stays in the cache. */
enum { FOLD_BYTES = 8 << 10 };

static void run_binary(const Loop *loop, const char *left, const char *right, size_t right_stride,
                       char *result, size_t itemsize, intptr_t n_elems) {
    char *args[] = {(char *)left, (char *)right, result};
    intptr_t strides[] = {itemsize, right_stride, itemsize};
    loop->function(args, &n_elems, strides, loop->data);
}

static void convert(const Loop *loop, char *source, size_t source_itemsize, char *target,
                    size_t target_itemsize, intptr_t n_elems) {
    intptr_t strides[] = {source_itemsize, target_itemsize};
    loop->function((char *[]){source, target}, &n_elems, strides, loop->data);
}

/* Some loops give other bits in their vector body and their tail, and where a link cuts a message
 * depends on timing. So whole grains are one call, and the rest of the tile is always another. */
static void combine(const Kernel *kernel, const char *left, const char *right, char *result,
                    size_t nbytes) {
    size_t body_bytes = nbytes & -(size_t)GRAIN_BYTES, itemsize = kernel->wire_itemsize;
    if (body_bytes)
        run_binary(&kernel->combine, left, right, itemsize, result, itemsize,
                   body_bytes / itemsize);
    if (nbytes > body_bytes)
        run_binary(&kernel->combine, left + body_bytes, right + body_bytes, itemsize,
                   result + body_bytes, itemsize, (nbytes - body_bytes) / itemsize);
}

OFF_PATH static void fold_many(const Kernel *kernel, const char **operands, size_t last,
                               char *target, size_t nbytes, bool bypasses_cache) {
    alignas(64) char partial[FOLD_BYTES]; /* Not the target, which may be a later operand. */
    for (size_t at = 0; at < nbytes; at += FOLD_BYTES) {
        size_t part_bytes = min_size(nbytes - at, FOLD_BYTES);
        for (size_t i = 1; i <= last; i++)
            combine(kernel, i == 1 ? operands[0] + at : partial, operands[i] + at,
                    i == last && !bypasses_cache ? target + at : partial, part_bytes);
        if (bypasses_cache)
            streaming_copy(target + at, partial, part_bytes);
    }
}

/* Only for lines that are not in the cache already, and that this call will not need there. */
static bool should_bypass_cache(const Run *run, const Step *step, const char *target) {
    if (copy_into(run, step->target.region) != COPY_STREAMING || step->is_read_again)
        return false;
    for (size_t i = 0; i < step->n_sources; i++)
        if (run->engine->cursor.operands[i] == target)
            return false;
    return true;
}

/* False if the loop has raised. */
bool fold(Run *run, const Step *step, char *target, size_t nbytes) {
    const char **operands = run->engine->cursor.operands;
    bool bypasses_cache = should_bypass_cache(run, step, target);
    if (step->n_sources == 2 && !bypasses_cache)
        combine(run->kernel, operands[0], operands[1], target, nbytes);
    else
        fold_many(run->kernel, operands, step->n_sources - 1, target, nbytes, bypasses_cache);
    if (!run->kernel->has_raised || !run->kernel->has_raised(run->engine))
        return true;
    raise_event(run->engine, EVENT_LOOP_RAISED, NULL, run, 0);
    return false;
}

OFF_PATH void run_local_step(const Run *run, const Step *step, const Tile *tile) {
    const Kernel *kernel = run->kernel;
    size_t n_elems = tile->n_elems, plain = kernel->itemsize, wire = kernel->wire_itemsize;
    if (!n_elems)
        return;
    char *target = address_of(run, step->target, tile);
    char *source = step->n_sources ? address_of(run, *step->sources, tile) : NULL;
    const Buffer *input = &run->buffers[REGION_SOURCE], *output = &run->buffers[REGION_TARGET];
    switch (step->kind) {
    case STEP_PACK:
        layout_pack(input->layout, input->data, source - input->data, target, n_elems * plain);
        break;
    case STEP_UNPACK:
        layout_unpack(output->layout, output->data, target - output->data, source, n_elems * plain);
        break;
    case STEP_WIDEN:
        convert(&kernel->widen, source, plain, target, wire, n_elems);
        break;
    case STEP_NARROW:
        convert(&kernel->narrow, source, wire, target, plain, n_elems);
        break;
    case STEP_MULTIPLY:
        run_binary(&kernel->multiply, source, run->factor, 0, target, wire, n_elems);
        break;
    case STEP_DIVIDE:
        run_binary(&kernel->divide, source, kernel->divisor, 0, target, wire, n_elems);
        break;
    case STEP_FILL_IDENTITY:
        for (size_t i = 0; i < n_elems; i++)
            memcpy(target + i * plain, kernel->identity, plain);
        break;
    default:
        if (target != source)
            copy_by(copy_into(run, step->target.region), target, source, tile->nbytes);
    }
}
