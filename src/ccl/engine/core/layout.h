/* Copies between a strided array and the plain bytes of its elements, in index order. */
#ifndef CCL_LAYOUT_H
#define CCL_LAYOUT_H

#include <stdbool.h>
#include <stddef.h>

enum { MAX_AXES = 64 }; /* As in numpy. */

typedef struct {
    size_t length;
    ptrdiff_t stride_bytes;
} Axis;

typedef struct {
    const char *data;
    size_t end_bytes; /* With all the pieces before it. */
} Piece;

/* Stretches of contiguous bytes, laid out along axes, the outermost first. Or, for a source only,
 * pieces that lie anywhere. */
typedef struct {
    const Piece *pieces;
    size_t n_pieces;
    size_t stretch_bytes;
    size_t swap_bytes; /* If not 0, each unit of this size is stored in reverse. */
    int n_axes;
    Axis axes[];
} Layout;

/* With no layout, the array is plain.
 * `offset_bytes` and `nbytes` count plain bytes, and are multiples of `swap_bytes`. */
void layout_pack(const Layout *, const char *array, size_t offset_bytes, char *plain,
                 size_t nbytes);
void layout_unpack(const Layout *, char *array, size_t offset_bytes, const char *plain,
                   size_t nbytes);

/* Where that plain byte of the pieces is. `nbytes` is lowered to what lies together there. */
const char *layout_locate(const Layout *, size_t offset_bytes, size_t *nbytes);

#endif
