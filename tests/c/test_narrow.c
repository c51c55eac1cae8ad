/* Tests the loops for narrow floats without Python, so that it can run on an emulated CPU. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "arithmetic.h"

enum { N_MANY = 1 << 16 };

static const struct {
    const char *dtype, *operation;
    uint16_t first, second, expected;
} KNOWN[] = {
    {"float16", "sum", 0x3c00, 0x4000, 0x4200},  /* 1 + 2 */
    {"float16", "sum", 0x6800, 0x3c00, 0x6800},  /* 2048 + 1 ties down */
    {"float16", "sum", 0x6801, 0x3c00, 0x6802},  /* 2050 + 1 ties up */
    {"float16", "sum", 0x7bff, 0x4c00, 0x7c00},  /* 65504 + 16 overflows */
    {"float16", "prod", 0x0003, 0x3800, 0x0002}, /* half of a subnormal */
    {"bfloat16", "sum", 0x4380, 0x3f80, 0x4380}, /* 256 + 1 ties down */
    {"bfloat16", "sum", 0x4381, 0x3f80, 0x4382}, /* 258 + 1 ties up */
    {"bfloat16", "min", 0x3f80, 0xc000, 0xc000}, /* of 1 and -2 */
    {"float8_e4m3fn", "sum", 0x7e, 0x58, 0x7e},  /* 448 + 16 ties down */
    {"float8_e4m3fn", "sum", 0x7e, 0x59, 0x7f},  /* 448 + 18 overflows to NaN */
    {"float8_e4m3fn", "prod", 0x01, 0xc0, 0x82}, /* a subnormal times -2 */
    {"float8_e5m2", "sum", 0x7b, 0x7b, 0x7c},    /* 57344 + 57344 overflows */
    {"float8_e5m2", "max", 0xbc, 0x01, 0x01},    /* of -1 and a subnormal */
};

static int n_failures;

static void fail(const char *dtype, const char *operation, const char *what, long index) {
    printf("%s %s: %s %ld\n", dtype, operation, what, index);
    n_failures++;
}

static intptr_t itemsize_of(const char *dtype) {
    return strstr(dtype, "float8") ? 1 : 2;
}

/* Our loops ignore their strides. For a unary one, `second` is the result. */
static void run(const Loop *loop, void *first, void *second, void *result, intptr_t n_elems) {
    loop->function((char *[]){first, second, result}, &n_elems, NULL, loop->data);
}

static void check_known_values(const NamedLoop *table) {
    enum { N_ELEMS = 35 }; /* A vector body and a tail. */
    for (size_t k = 0; k < sizeof KNOWN / sizeof *KNOWN; k++) {
        intptr_t itemsize = itemsize_of(KNOWN[k].dtype);
        char first[2 * N_ELEMS], second[2 * N_ELEMS];
        for (int i = 0; i < N_ELEMS; i++) { /* Both targets are little-endian. */
            memcpy(first + i * itemsize, &KNOWN[k].first, itemsize);
            memcpy(second + i * itemsize, &KNOWN[k].second, itemsize);
        }
        run(find_loop(table, KNOWN[k].dtype, KNOWN[k].operation), first, second, first, N_ELEMS);
        for (int i = 0; i < N_ELEMS; i++)
            if (memcmp(first + i * itemsize, &KNOWN[k].expected, itemsize))
                fail(KNOWN[k].dtype, KNOWN[k].operation, "wrong in known case", k);
    }
}

static float value_of(const char *dtype, intptr_t itemsize, char *element) {
    float value;
    if (itemsize == sizeof value)
        memcpy(&value, element, sizeof value);
    else
        run(find_loop(PORTABLE_LOOPS, dtype, "widen"), element, &value, NULL, 1);
    return value;
}

/* Exactly as long as asked for, so that a sanitizer sees any access beyond. */
static char *random_bytes(intptr_t nbytes) {
    char *bytes = malloc(nbytes);
    for (intptr_t i = 0; i < nbytes; i++)
        bytes[i] = (char)rand();
    return bytes;
}

/* One call on a whole array must agree with the portable loop run on each element alone. */
static void check_against_single_elements(const NamedLoop *tested, intptr_t n_elems) {
    const char *dtype = tested->dtype, *operation = tested->operation;
    int widens = !strcmp(operation, "widen"), narrows = !strcmp(operation, "narrow");
    int divides = !strcmp(operation, "divide"), is_unary = widens || narrows;
    intptr_t in_size = narrows ? 4 : itemsize_of(dtype), out_size = widens ? 4 : itemsize_of(dtype);
    char *first = random_bytes(n_elems * in_size), *second = random_bytes(n_elems * in_size);
    char *result = random_bytes(n_elems * out_size), *divisor = (char *)&(float){257};
    run(&tested->loop, first, is_unary ? result : divides ? divisor : second, result, n_elems);

    const Loop *portable = find_loop(PORTABLE_LOOPS, dtype, operation);
    for (intptr_t i = 0; i < n_elems; i++) {
        char expected[4], *got = result + i * out_size;
        char *operand = divides ? divisor : second + i * in_size;
        run(portable, first + i * in_size, is_unary ? expected : operand, expected, 1);
        if (memcmp(got, expected, out_size) && !(isnan(value_of(dtype, out_size, got)) &&
                                                 isnan(value_of(dtype, out_size, expected)))) {
            fail(dtype, operation, "differs from the portable loop at element", i);
            break;
        }
    }
    free(first), free(second), free(result);
}

static void check(const char *name, const NamedLoop *table) {
    check_known_values(table);
    int n_loops = 0;
    for (; table->dtype; table++, n_loops++) {
        for (intptr_t n_elems = 0; n_elems < 70; n_elems++)
            check_against_single_elements(table, n_elems);
        check_against_single_elements(table, N_MANY + 7);
    }
    printf("%s: %d loops\n", name, n_loops);
}

int main(void) {
    check("portable", PORTABLE_LOOPS);
    if (avx2_loops())
        check("avx2", avx2_loops());
    return n_failures != 0;
}
