#include "layout.h"

#include <string.h>

#include "copy.h"
#include "link.h"

static inline void copy_each(char *to, ptrdiff_t to_stride, const char *from, ptrdiff_t from_stride,
                             size_t count, size_t nbytes) {
    for (size_t i = 0; i < count; i++)
        memcpy(to + (ptrdiff_t)i * to_stride, from + (ptrdiff_t)i * from_stride, nbytes);
}

static void copy_stretches(char *to, ptrdiff_t to_stride, const char *from, ptrdiff_t from_stride,
                           size_t count, size_t nbytes) {
    /* With a constant size, each memcpy becomes one move. */
    if (nbytes == 1)
        copy_each(to, to_stride, from, from_stride, count, 1);
    else if (nbytes == 2)
        copy_each(to, to_stride, from, from_stride, count, 2);
    else if (nbytes == 4)
        copy_each(to, to_stride, from, from_stride, count, 4);
    else if (nbytes == 8)
        copy_each(to, to_stride, from, from_stride, count, 8);
    else
        copy_each(to, to_stride, from, from_stride, count, nbytes);
}

static void walk(const Layout *layout, char *array, size_t offset_bytes, char *plain, size_t nbytes,
                 bool packing) {
    size_t stretch = layout->stretch_bytes, skipped = offset_bytes % stretch, index[MAX_AXES];
    int last = layout->n_axes - 1;
    ptrdiff_t at = 0;
    size_t rest = offset_bytes / stretch;
    for (int axis = last; axis >= 0; axis--) {
        index[axis] = rest % layout->axes[axis].length;
        rest /= layout->axes[axis].length;
        at += (ptrdiff_t)index[axis] * layout->axes[axis].stride_bytes;
    }
    Axis row = layout->axes[last];
    while (nbytes) {
        /* Part of one stretch, or whole ones up to the end of the row. */
        size_t each = min_size(stretch - skipped, nbytes);
        size_t count = each < stretch ? 1 : min_size(nbytes / stretch, row.length - index[last]);
        if (packing)
            copy_stretches(plain, each, array + at + skipped, row.stride_bytes, count, each);
        else
            copy_stretches(array + at + skipped, row.stride_bytes, plain, each, count, each);
        plain += count * each;
        nbytes -= count * each;
        skipped = 0;
        index[last] += count;
        at += (ptrdiff_t)count * row.stride_bytes;
        for (int axis = last; axis > 0 && index[axis] == layout->axes[axis].length; axis--) {
            at += layout->axes[axis - 1].stride_bytes -
                  (ptrdiff_t)index[axis] * layout->axes[axis].stride_bytes;
            index[axis] = 0;
            index[axis - 1]++;
        }
    }
}

static void swap_units(char *bytes, size_t nbytes, size_t unit_bytes) {
    for (char *unit = bytes; unit < bytes + nbytes; unit += unit_bytes)
        for (char *low = unit, *high = unit + unit_bytes - 1; low < high; low++, high--) {
            char kept = *low;
            *low = *high;
            *high = kept;
        }
}

const char *layout_locate(const Layout *layout, size_t offset_bytes, size_t *nbytes) {
    const Piece *piece = layout->pieces;
    for (size_t n_left = layout->n_pieces; n_left > 1; n_left -= n_left / 2)
        if (piece[n_left / 2 - 1].end_bytes <= offset_bytes)
            piece += n_left / 2;
    if (*nbytes > piece->end_bytes - offset_bytes)
        *nbytes = piece->end_bytes - offset_bytes;
    return piece->data + (offset_bytes - (piece == layout->pieces ? 0 : piece[-1].end_bytes));
}

static void join_pieces(const Layout *layout, size_t offset_bytes, char *plain, size_t nbytes) {
    for (size_t done = 0, part_bytes; (part_bytes = nbytes - done); done += part_bytes) {
        const char *part = layout_locate(layout, offset_bytes + done, &part_bytes);
        cached_copy(plain + done, part, part_bytes);
    }
}

void layout_pack(const Layout *layout, const char *array, size_t offset_bytes, char *plain,
                 size_t nbytes) {
    if (!nbytes)
        return;
    if (!layout) {
        cached_copy(plain, array + offset_bytes, nbytes);
        return;
    }
    if (layout->pieces)
        join_pieces(layout, offset_bytes, plain, nbytes);
    else
        walk(layout, (char *)array, offset_bytes, plain, nbytes, true);
    if (layout->swap_bytes)
        swap_units(plain, nbytes, layout->swap_bytes);
}

void layout_unpack(const Layout *layout, char *array, size_t offset_bytes, const char *plain,
                   size_t nbytes) {
    if (!nbytes)
        return;
    if (!layout) {
        cached_copy(array + offset_bytes, plain, nbytes);
    } else if (!layout->swap_bytes) {
        walk(layout, array, offset_bytes, (char *)plain, nbytes, false);
    } else {
        char block[4096];
        for (size_t done = 0; done < nbytes; done += sizeof block) {
            size_t block_bytes = min_size(nbytes - done, sizeof block);
            memcpy(block, plain + done, block_bytes);
            swap_units(block, block_bytes, layout->swap_bytes);
            walk(layout, array, offset_bytes + done, block, block_bytes, false);
        }
    }
}
