/* The division that ends an average of integers. numpy's own rounds down rather than toward zero,
 * and needs a divisor that fits the dtype. */
#include "arithmetic.h"

/* Up to 32 bits the quotient is taken in double, which vectorises, and whose rounding error is
 * too small to reach the next integer. */
#define FOR_EACH_INTEGER(X)                                                                        \
    X(int8, double)                                                                                \
    X(uint8, double)                                                                               \
    X(int16, double)                                                                               \
    X(uint16, double)                                                                              \
    X(int32, double)                                                                               \
    X(uint32, double)                                                                              \
    X(int64, int64_t)                                                                              \
    X(uint64, uint64_t)

#define DEFINE(dtype, Quotient)                                                                    \
    GENERIC void divide_##dtype##s(const char *from, const char *scalar, char *to, intptr_t n) {   \
        int64_t divisor;                                                                           \
        memcpy(&divisor, scalar, sizeof divisor);                                                  \
        for (intptr_t i = 0; i < n; i++) {                                                         \
            dtype##_t value;                                                                       \
            memcpy(&value, from + i * sizeof value, sizeof value);                                 \
            value = (dtype##_t)(value / (Quotient)divisor);                                        \
            memcpy(to + i * sizeof value, &value, sizeof value);                                   \
        }                                                                                          \
    }                                                                                              \
    DEFINE_LOOP(dtype##_divide, divide_##dtype##s(args[0], args[1], args[2], *n_elems))
FOR_EACH_INTEGER(DEFINE)

#define TABLE_ENTRY(dtype, Quotient) {#dtype, "divide", {dtype##_divide, NULL}},
const NamedLoop INTEGER_LOOPS[] = {FOR_EACH_INTEGER(TABLE_ENTRY){0}};
