/* Two copies for payloads, each with the signature of memcpy, and a hint for the cache. */
#ifndef CCL_COPY_H
#define CCL_COPY_H

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

/* Start to take a line from the cores that have read it, so that a later write need not wait. */
static inline void prepare_to_write(const void *line) {
#ifdef __x86_64__
    __asm__("prefetchw %0" : : "m"(*(const char *)line));
#else
    __builtin_prefetch(line, 1);
#endif
}

#ifdef __x86_64__
#include <immintrin.h>

enum {
    MIN_LOOPED_BYTES = 2 << 10,
    /* The processor's own prefetcher stops at each page, and another core's lines are far away. */
    PREFETCH_BYTES = 1 << 10,
};

__attribute__((target("avx2"))) static inline void *copy_lines(char *to, const char *from,
                                                               size_t nbytes, bool streaming) {
    size_t done = -(uintptr_t)to % 64;
    memcpy(to, from, done);
    for (; done + 64 <= nbytes; done += 64) {
        if (done + PREFETCH_BYTES < nbytes) {
            __builtin_prefetch(from + done + PREFETCH_BYTES);
            if (!streaming)
                prepare_to_write(to + done + PREFETCH_BYTES);
        }
        __m256i low = _mm256_loadu_si256((const __m256i *)(from + done));
        __m256i high = _mm256_loadu_si256((const __m256i *)(from + done + 32));
        if (streaming) {
            _mm256_stream_si256((__m256i *)(to + done), low);
            _mm256_stream_si256((__m256i *)(to + done + 32), high);
        } else {
            _mm256_store_si256((__m256i *)(to + done), low);
            _mm256_store_si256((__m256i *)(to + done + 32), high);
        }
    }
    if (streaming)
        _mm_sfence(); /* A release store does not order streaming stores; this does. */
    memcpy(to + done, from + done, nbytes - done);
    return to;
}
#endif

/* On AMD's processors, the `rep movsb` in glibc's memcpy is several times slower when the target
 * lies a few bytes past the source within a page, as a numpy array does beside a slot. */
static inline void *cached_copy(void *target, const void *source, size_t nbytes) {
#ifdef __x86_64__
    if (nbytes >= MIN_LOOPED_BYTES && __builtin_cpu_is("amd") && __builtin_cpu_supports("avx2"))
        return copy_lines(target, source, nbytes, false);
#endif
    return memcpy(target, source, nbytes);
}

/* Writes to memory instead of this core's cache. That saves reading the lines that it overwrites,
 * and a core that shares no cache with this one gets them sooner from there. */
static inline void *streaming_copy(void *target, const void *source, size_t nbytes) {
#ifdef __x86_64__
    if (nbytes >= MIN_LOOPED_BYTES && __builtin_cpu_supports("avx2"))
        return copy_lines(target, source, nbytes, true);
#endif
    return memcpy(target, source, nbytes);
}

#endif
