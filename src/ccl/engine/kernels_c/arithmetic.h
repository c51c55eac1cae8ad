/* The loops that numpy lacks or runs slowly. None needs Python, or aligned operands. */
#ifndef CCL_ARITHMETIC_H
#define CCL_ARITHMETIC_H

#include <stddef.h>
#include <string.h>

#include "loop.h"

/* A table of these ends with a null `dtype`. */
typedef struct {
    const char *dtype;
    const char *operation;
    Loop loop;
} NamedLoop;

/* "divide" by an int64 scalar, toward zero, for every integer type. */
extern const NamedLoop INTEGER_LOOPS[];

/* "sum", "prod", "min", "max", "widen" to float32 and "narrow" from it, for every float narrower
 * than float32; for bfloat16 also "divide" by a float32 scalar. */
extern const NamedLoop PORTABLE_LOOPS[];

/* The same loops, giving the same bits but for NaN payloads; NULL if this CPU cannot run them. */
const NamedLoop *avx2_loops(void);

static inline const Loop *find_loop(const NamedLoop *table, const char *dtype,
                                    const char *operation) {
    for (; table->dtype; table++)
        if (!strcmp(table->dtype, dtype) && !strcmp(table->operation, operation))
            return &table->loop;
    return NULL;
}

/* Defines a loop as one call, which sees `args` and `n_elems`. */
#define DEFINE_LOOP(name, call)                                                                    \
    static void name(char **args, const intptr_t *n_elems, const intptr_t *strides, void *data) {  \
        (void)strides, (void)data;                                                                 \
        call;                                                                                      \
    }

/* Generic code takes its types and operations as constants, and is specialised by inlining. */
#define GENERIC static inline __attribute__((always_inline))

#endif
