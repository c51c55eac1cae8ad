/* A memcpy that writes to memory instead of this core's cache. That saves reading the lines that it
 * overwrites; and a core that shares no cache with this one gets them sooner from there. */
#ifndef CCL_STREAMING_COPY_H
#define CCL_STREAMING_COPY_H

#include <stdint.h>
#include <string.h>

#ifdef __x86_64__
#include <emmintrin.h>
#endif

static inline void *streaming_copy(void *target, const void *source, size_t nbytes) {
    char *to = target;
    const char *from = source;
    size_t done = 0;
#ifdef __x86_64__
    if (nbytes >= 256) {
        memcpy(to, from, done = -(uintptr_t)to % 64);
        for (; done + 64 <= nbytes; done += 64)
            for (size_t at = done; at < done + 64; at += 16)
                _mm_stream_si128((__m128i *)(to + at),
                                 _mm_loadu_si128((const __m128i *)(from + at)));
        _mm_sfence(); /* A release store does not order streaming stores; this does. */
    }
#endif
    memcpy(to + done, from + done, nbytes - done);
    return target;
}

#endif
