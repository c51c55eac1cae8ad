/* A small call's time goes with its count of instructions, and a fifth of those would only enter
 * and leave functions. So a HOT_PATH inlines all that it calls, except what has one of the other
 * marks. A function that it reaches but a small call does not use needs one, or the code balloons.
 */
#ifndef CCL_INLINING_H
#define CCL_INLINING_H

#define HOT_PATH __attribute__((flatten, hot))
#define OFF_PATH __attribute__((noinline))
#define RARELY __attribute__((noinline, cold))

#endif
