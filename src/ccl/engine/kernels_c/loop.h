/* How the engine sees arithmetic: an inner loop with numpy's calling convention. */
#ifndef CCL_LOOP_H
#define CCL_LOOP_H

#include <stdint.h>

/* Binary loops compute args[2] = args[0] op args[1], unary ones args[1] = f(args[0]).
 * Operands are contiguous, but for a scalar args[1], whose stride is 0. A binary loop's result
 * either is one of its operands or overlaps neither. */
typedef struct {
    void (*function)(char **args, const intptr_t *n_elems, const intptr_t *strides, void *data);
    void *data;
} Loop;

#define LOOP_CAPSULE "ccl.engine.Loop"

#endif
