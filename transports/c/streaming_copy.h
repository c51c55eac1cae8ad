/* A copy that goes to memory instead of this core's cache. Where two cores share no cache, the
 * reader gets a line from memory sooner than from the core that wrote it. */
#ifndef CCL_STREAMING_COPY_H
#define CCL_STREAMING_COPY_H

#include <string.h>

#ifdef __x86_64__
#include <emmintrin.h>
#endif

/* `target` is aligned to a cache line. */
static inline void streaming_copy(char *target, const char *source, size_t nbytes) {
    size_t done = 0;
#ifdef __x86_64__
    for (; done + 64 <= nbytes; done += 64)
        for (size_t at = done; at < done + 64; at += 16)
            _mm_stream_si128((__m128i *)(target + at),
                             _mm_loadu_si128((const __m128i *)(source + at)));
    _mm_sfence(); /* A release store does not order streaming stores; this does. */
#endif
    memcpy(target + done, source + done, nbytes - done);
}

#endif
