/* Floats narrower than float32: their formats, and their arithmetic one element at a time.
 *
 * As in numpy and ml_dtypes, an operation is done in float32 and rounded to nearest, ties to even.
 * Nothing here branches on data, so that a compiler can vectorise it for any CPU. */
#ifndef CCL_NARROW_H
#define CCL_NARROW_H

#include <stdbool.h>

#include "arithmetic.h"

typedef enum { FLOAT16, BFLOAT16, FLOAT8_E4M3FN, FLOAT8_E5M2 } Format;
typedef enum { SUM, PROD, MIN, MAX, DIVIDE } Operation;

/* A code is an element's bits without the sign. */
static const struct {
    int nbytes, mantissa_bits, bias;
    int32_t overflow_code; /* The first code that is not finite: infinity, if there is one. */
    int32_t nan_code;
} LAYOUTS[] = {
    [FLOAT16] = {2, 10, 15, 0x7c00, 0x7e00},
    [BFLOAT16] = {2, 7, 127, 0x7f80, 0x7fc0},
    [FLOAT8_E4M3FN] = {1, 3, 7, 0x7f, 0x7f},
    [FLOAT8_E5M2] = {1, 2, 15, 0x7c, 0x7e},
};

enum { MAGNITUDE_MASK = 0x7fffffff, INFINITY_BITS = 0x7f800000, NAN_BITS = 0x7fc00000 };

GENERIC uint32_t to_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

GENERIC float from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

GENERIC float load_float(const char *from) {
    float value;
    memcpy(&value, from, sizeof value);
    return value;
}

GENERIC uint32_t choose(bool condition, uint32_t if_true, uint32_t if_false) {
    uint32_t mask = -(uint32_t)condition;
    return (if_true & mask) | (if_false & ~mask);
}

/* How many more bits float32 has in its mantissa, and in all. */
GENERIC int extra_mantissa_bits(Format format) {
    return 23 - LAYOUTS[format].mantissa_bits;
}

GENERIC int extra_bits(Format format) {
    return 32 - 8 * LAYOUTS[format].nbytes;
}

/* The difference between float32's exponent field and the format's, for the same number. */
GENERIC uint32_t rebias(Format format) {
    return (uint32_t)(127 - LAYOUTS[format].bias) << 23;
}

GENERIC int32_t smallest_normal_bits(Format format) {
    return rebias(format) + (1 << 23);
}

/* The power of two above which float32s lie as far apart as the format's subnormals. Added to a
 * small magnitude, it makes the hardware round it, and leaves its code in the low bits. */
GENERIC uint32_t subnormal_anchor_bits(Format format) {
    return smallest_normal_bits(format) + (extra_mantissa_bits(format) << 23);
}

GENERIC float decode(Format format, uint32_t element) {
    uint32_t shifted = element << extra_bits(format);
    if (format == BFLOAT16)
        return from_bits(shifted);
    int32_t code = (shifted & MAGNITUDE_MASK) >> extra_bits(format);
    uint32_t anchor = subnormal_anchor_bits(format);
    uint32_t bits = choose(code < 1 << LAYOUTS[format].mantissa_bits,
                           to_bits(from_bits(anchor + code) - from_bits(anchor)),
                           (code << extra_mantissa_bits(format)) + rebias(format));
    bool is_infinite = format != FLOAT8_E4M3FN && code == LAYOUTS[format].overflow_code;
    bits = choose(code >= LAYOUTS[format].overflow_code,
                  choose(is_infinite, INFINITY_BITS, NAN_BITS), bits);
    return from_bits(bits | (shifted & ~MAGNITUDE_MASK));
}

GENERIC uint32_t encode(Format format, float value) {
    int32_t magnitude = to_bits(value) & MAGNITUDE_MASK;
    int dropped = extra_mantissa_bits(format);
    /* Just under half a step, and one more if the code is odd, carries when rounding goes up. */
    uint32_t nudge = (1u << (dropped - 1)) - 1 + (magnitude >> dropped & 1);
    int32_t code = (magnitude - rebias(format) + nudge) >> dropped;
    if (format != BFLOAT16) { /* whose range is float32's */
        uint32_t anchor = subnormal_anchor_bits(format);
        code = choose(magnitude < smallest_normal_bits(format),
                      to_bits(from_bits(magnitude) + from_bits(anchor)) - anchor, code);
        code = choose(code > LAYOUTS[format].overflow_code, LAYOUTS[format].overflow_code, code);
    }
    code = choose(magnitude > INFINITY_BITS, LAYOUTS[format].nan_code, code);
    return code | (to_bits(value) & ~MAGNITUDE_MASK) >> extra_bits(format);
}

GENERIC float load_one(Format format, const char *from) {
    if (LAYOUTS[format].nbytes == 1)
        return decode(format, (uint8_t)*from);
    uint16_t element;
    memcpy(&element, from, sizeof element);
    return decode(format, element);
}

GENERIC void store_one(Format format, char *to, float value) {
    uint16_t element = encode(format, value);
    if (LAYOUTS[format].nbytes == 1)
        *to = (char)element;
    else
        memcpy(to, &element, sizeof element);
}

/* Between zeros of unlike sign, numpy's float16 takes the first and ml_dtypes the second. */
GENERIC bool first_wins_ties(Format format) {
    return format == FLOAT16;
}

GENERIC float operate_one(Format format, Operation operation, float a, float b) {
    if (operation == SUM)
        return a + b;
    if (operation == PROD)
        return a * b;
    if (operation == DIVIDE)
        return a / b;
    float low = operation == MIN ? a : b, high = operation == MIN ? b : a;
    bool a_wins = first_wins_ties(format) ? low <= high : low < high;
    return from_bits(choose(a_wins | (a != a), to_bits(a), to_bits(b)));
}

/* These three do the elements from `start` to `end`: a whole portable loop, or a vector tail. */

GENERIC void combine_range(Format format, Operation operation, char **args, intptr_t start,
                           intptr_t end) {
    const char *first = args[0], *second = args[1];
    char *result = args[2];
    float divisor = operation == DIVIDE ? load_float(second) : 0;
#pragma GCC ivdep /* The result may be an operand, but never overlaps one in part. */
    for (intptr_t i = start; i < end; i++) {
        intptr_t at = i * LAYOUTS[format].nbytes;
        float a = load_one(format, first + at);
        float b = operation == DIVIDE ? divisor : load_one(format, second + at);
        store_one(format, result + at, operate_one(format, operation, a, b));
    }
}

GENERIC void widen_range(Format format, char **args, intptr_t start, intptr_t end) {
    const char *from = args[0];
    char *to = args[1];
    for (intptr_t i = start; i < end; i++) {
        float value = load_one(format, from + i * LAYOUTS[format].nbytes);
        memcpy(to + i * sizeof value, &value, sizeof value);
    }
}

GENERIC void narrow_range(Format format, char **args, intptr_t start, intptr_t end) {
    const char *from = args[0];
    char *to = args[1];
    for (intptr_t i = start; i < end; i++)
        store_one(format, to + i * LAYOUTS[format].nbytes, load_float(from + i * sizeof(float)));
}

/* Calls X(dtype, operation, call) for every loop. The file that expands this list supplies the
 * generic functions `combine`, `widen` and `narrow`. */
#define FOR_EACH_NARROW_LOOP(X)                                                                    \
    FOR_EACH_LOOP_OF(X, float16, FLOAT16)                                                          \
    FOR_EACH_LOOP_OF(X, bfloat16, BFLOAT16)                                                        \
    FOR_EACH_LOOP_OF(X, float8_e4m3fn, FLOAT8_E4M3FN)                                              \
    FOR_EACH_LOOP_OF(X, float8_e5m2, FLOAT8_E5M2)                                                  \
    X(bfloat16, divide, combine(BFLOAT16, DIVIDE, args, *n_elems))

#define FOR_EACH_LOOP_OF(X, dtype, format)                                                         \
    X(dtype, sum, combine(format, SUM, args, *n_elems))                                            \
    X(dtype, prod, combine(format, PROD, args, *n_elems))                                          \
    X(dtype, min, combine(format, MIN, args, *n_elems))                                            \
    X(dtype, max, combine(format, MAX, args, *n_elems))                                            \
    X(dtype, widen, widen(format, args, *n_elems))                                                 \
    X(dtype, narrow, narrow(format, args, *n_elems))

#define TABLE_ENTRY(dtype, operation, call) {#dtype, #operation, {dtype##_##operation, NULL}},

#endif
