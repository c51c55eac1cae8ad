/* A copy into another process's memory that this other process can call off.
 *
 * It is a restartable sequence (rseq): if the kernel takes the thread off its core, to stop or
 * freeze it or for any other reason, the thread resumes at the test of whether it may go on. */
#ifndef CCL_RESTARTABLE_H
#define CCL_RESTARTABLE_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>

#include "copy.h"

enum { MIN_RESTARTABLE_BYTES = 128 };

/* For this thread. It takes x86-64 with AVX2, Linux 4.18 and glibc 2.35. */
bool can_copy_restartably(void);

/* False if it found `*permission` to be 0 before it was done. */
bool copy_restartably(CopyKind, char *to, const char *from, size_t nbytes,
                      const atomic_size_t *permission);

#endif
