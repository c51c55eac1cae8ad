/* The copies for payloads, and a hint for the cache. */
#ifndef CCL_COPY_H
#define CCL_COPY_H

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

/* Which is fastest depends on the processor, and on where the lines are. */
typedef enum { COPY_CACHED, COPY_STREAMING, COPY_BY_LIBC } CopyKind;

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
    /* Intel's prefetcher stops at each page, and another core's lines are far away. So there a copy
     * takes turns between its two halves, and asks for the lines of each a turn ahead. AMD's does
     * better alone, with one stream. */
    TURN_BYTES = 512,
};

__attribute__((target("avx2"))) static inline void copy_line(char *to, const char *from,
                                                             bool streaming) {
    __m256i low = _mm256_loadu_si256((const __m256i *)from);
    __m256i high = _mm256_loadu_si256((const __m256i *)from + 1);
    if (streaming) {
        _mm256_stream_si256((__m256i *)to, low);
        _mm256_stream_si256((__m256i *)to + 1, high);
    } else {
        _mm256_store_si256((__m256i *)to, low);
        _mm256_store_si256((__m256i *)to + 1, high);
    }
}

__attribute__((target("avx2"))) static inline void copy_turn(char *to, const char *from,
                                                             size_t left_bytes, bool streaming) {
    for (size_t at = 0; at < TURN_BYTES && at < left_bytes; at += 64) {
        if (at + TURN_BYTES < left_bytes) {
            __builtin_prefetch(from + at + TURN_BYTES);
            if (!streaming)
                prepare_to_write(to + at + TURN_BYTES);
        }
        copy_line(to + at, from + at, streaming);
    }
}

__attribute__((target("avx2"))) static inline void *copy_lines(char *to, const char *from,
                                                               size_t nbytes, bool streaming) {
    size_t start = -(uintptr_t)to % 64, half = (nbytes - start) / 2 & -(size_t)64;
    size_t middle = start + half, end = middle + half;
    memcpy(to, from, start);
    if (__builtin_cpu_is("intel")) {
        for (size_t at = start; at < middle; at += TURN_BYTES) {
            copy_turn(to + at, from + at, middle - at, streaming);
            copy_turn(to + at + half, from + at + half, middle - at, streaming);
        }
    } else {
        for (size_t at = start; at < end; at += 64)
            copy_line(to + at, from + at, streaming);
    }
    if (streaming)
        _mm_sfence(); /* A release store does not order streaming stores; this does. */
    memcpy(to + end, from + end, nbytes - end);
    return to;
}
#endif

/* The `rep movsb` in glibc's memcpy is the faster on some processors. On Intel's it is slower on
 * lines that another core holds. On some of AMD's it is several times slower when the target lies a
 * few bytes past the source within a page, as a numpy array does beside a slot. */
static inline void *cached_copy(void *target, const void *source, size_t nbytes) {
#ifdef __x86_64__
    if (nbytes >= MIN_LOOPED_BYTES && __builtin_cpu_supports("avx2"))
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

static inline void copy_by(CopyKind kind, void *target, const void *source, size_t nbytes) {
    if (kind == COPY_BY_LIBC)
        memcpy(target, source, nbytes);
    else
        (kind == COPY_STREAMING ? streaming_copy : cached_copy)(target, source, nbytes);
}

#endif
