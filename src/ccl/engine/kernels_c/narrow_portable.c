/* The loops for narrow floats on any CPU. */
#include "narrow.h"

GENERIC void combine(Format format, Operation operation, char **args, intptr_t n_elems) {
    combine_range(format, operation, args, 0, n_elems);
}

GENERIC void widen(Format format, char **args, intptr_t n_elems) {
    widen_range(format, args, 0, n_elems);
}

GENERIC void narrow(Format format, char **args, intptr_t n_elems) {
    narrow_range(format, args, 0, n_elems);
}

#define DEFINE(dtype, operation, call) DEFINE_LOOP(dtype##_##operation, call)
FOR_EACH_NARROW_LOOP(DEFINE)

const NamedLoop PORTABLE_LOOPS[] = {FOR_EACH_NARROW_LOOP(TABLE_ENTRY){0}};
