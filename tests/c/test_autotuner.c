/* Runs an autotuner against a clock of its own, and prints the method of each tile.
 *
 * The arguments are the option, and phases: a number of tiles, and then what a tile takes with each
 * of four methods. Every other call is ten times as slow, as a root's may be, and has a short last
 * tile. */
#include "../../src/ccl/engine/core/autotuner.h"

#include <stdio.h>
#include <stdlib.h>
#include <time.h>

static long clock_ns;

int clock_gettime(clockid_t clock, struct timespec *now) {
    (void)clock;
    *now = (struct timespec){.tv_nsec = clock_ns};
    return 0;
}

int main(int n_args, char **args) {
    Autotuner autotuner = {.methods = {0, 1, 2},
                           .n_methods = 3,
                           .n_turns = 2,
                           .margins = {0.95, 0.95, 0.95},
                           .option = atoi(args[1])};
    for (char **phase = args + 2; phase + 4 < args + n_args; phase += 5) {
        for (int tile = 0; tile < atoi(phase[0]); tile++) {
            int method = autotuner_begin_tile(&autotuner);
            clock_ns += atoi(phase[1 + method]) * (tile % 4 < 2 ? 1 : 10);
            autotuner_end_tile(&autotuner, tile % 2 ? 1 : 1000, tile % 2);
            printf("%d", method);
        }
        printf("\n");
    }
}
