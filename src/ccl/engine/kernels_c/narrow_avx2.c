/* The loops for narrow floats on x86-64 with AVX2 and F16C. narrow.h explains the arithmetic. */
#include "narrow.h"

#ifdef __x86_64__

#include <cpuid.h>
#include <immintrin.h>

/* Only functions marked so may use these instructions: the rest must run on any x86-64. */
#define AVX2 __attribute__((target("avx2,f16c")))
#define VECTOR AVX2 GENERIC

enum { PREFETCH_BYTES = 1024 };

VECTOR __m256i splat(int32_t value) {
    return _mm256_set1_epi32(value);
}

VECTOR __m256i as_bits(__m256 values) {
    return _mm256_castps_si256(values);
}

VECTOR __m256 as_floats(__m256i bits) {
    return _mm256_castsi256_ps(bits);
}

VECTOR __m256i splat_words(int16_t value) {
    return _mm256_set1_epi16(value);
}

/* An e5m2 is the upper byte of a float16. So is an e4m3, with a zero put in after its sign, but
 * that float16 is too small by this factor. */
GENERIC float float8_scale(Format format) {
    return format == FLOAT8_E4M3FN ? 256 : 1;
}

VECTOR __m256i float8s_as_float16s(Format format, __m128i elements) {
    __m256i words = _mm256_cvtepi8_epi16(elements);
    if (format == FLOAT8_E5M2)
        return _mm256_slli_epi16(words, 8);
    __m256i is_nan =
        _mm256_cmpeq_epi16(_mm256_and_si256(words, splat_words(0x7f)), splat_words(0x7f));
    words = _mm256_and_si256(_mm256_slli_epi16(words, 7), splat_words(~0x4000));
    return _mm256_or_si256(words, is_nan);
}

VECTOR __m256 widen_front(__m256i float16s) {
    return _mm256_cvtph_ps(_mm256_castsi256_si128(float16s));
}

VECTOR __m256 widen_back(__m256i float16s) {
    return _mm256_cvtph_ps(_mm256_extracti128_si256(float16s, 1));
}

VECTOR __m128i to_float16s(__m256 values) {
    return _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT);
}

VECTOR __m256 load_eight(Format format, const char *from) {
    if (LAYOUTS[format].nbytes == 1) {
        __m256i scaled = float8s_as_float16s(format, _mm_loadl_epi64((const __m128i *)from));
        return _mm256_mul_ps(widen_front(scaled), _mm256_set1_ps(float8_scale(format)));
    }
    __m128i elements = _mm_loadu_si128((const __m128i *)from);
    if (format == FLOAT16)
        return _mm256_cvtph_ps(elements);
    return as_floats(_mm256_slli_epi32(_mm256_cvtepu16_epi32(elements), 16));
}

/* `encode`, with each element in the low bits of its 32-bit lane. */
VECTOR __m256i encode_eight(Format format, __m256 values) {
    __m256i magnitude = _mm256_and_si256(as_bits(values), splat(MAGNITUDE_MASK));
    int dropped = extra_mantissa_bits(format);
    __m256i odd = _mm256_and_si256(_mm256_srli_epi32(magnitude, dropped), splat(1));
    __m256i nudge = _mm256_add_epi32(odd, splat((1u << (dropped - 1)) - 1 - rebias(format)));
    __m256i code = _mm256_srli_epi32(_mm256_add_epi32(magnitude, nudge), dropped);
    if (format != BFLOAT16) {
        __m256i anchor = splat(subnormal_anchor_bits(format));
        __m256i anchored = as_bits(_mm256_add_ps(as_floats(magnitude), as_floats(anchor)));
        __m256i is_small = _mm256_cmpgt_epi32(splat(smallest_normal_bits(format)), magnitude);
        code = _mm256_blendv_epi8(code, _mm256_sub_epi32(anchored, anchor), is_small);
        code = _mm256_min_epi32(code, splat(LAYOUTS[format].overflow_code));
    }
    if (LAYOUTS[format].nan_code != LAYOUTS[format].overflow_code) {
        __m256i is_nan = _mm256_cmpgt_epi32(magnitude, splat(INFINITY_BITS));
        code = _mm256_blendv_epi8(code, splat(LAYOUTS[format].nan_code), is_nan);
    }
    __m256i sign = _mm256_xor_si256(as_bits(values), magnitude);
    return _mm256_or_si256(code, _mm256_srli_epi32(sign, extra_bits(format)));
}

VECTOR void store_eight(Format format, char *to, __m256 values) {
    if (format == FLOAT16) {
        _mm_storeu_si128((__m128i *)to, to_float16s(values));
        return;
    }
    __m256i lanes = encode_eight(format, values);
    __m128i words =
        _mm_packus_epi32(_mm256_castsi256_si128(lanes), _mm256_extracti128_si256(lanes, 1));
    if (format == BFLOAT16)
        _mm_storeu_si128((__m128i *)to, words);
    else
        _mm_storel_epi64((__m128i *)to, _mm_packus_epi16(words, words));
}

VECTOR __m256 operate_eight(Format format, Operation operation, __m256 a, __m256 b) {
    if (operation == SUM)
        return _mm256_add_ps(a, b);
    if (operation == PROD)
        return _mm256_mul_ps(a, b);
    if (operation == DIVIDE)
        return _mm256_div_ps(a, b);
    __m256 low = operation == MIN ? a : b, high = operation == MIN ? b : a;
    __m256 a_wins = first_wins_ties(format) ? _mm256_cmp_ps(low, high, _CMP_LE_OQ)
                                            : _mm256_cmp_ps(low, high, _CMP_LT_OQ);
    return _mm256_blendv_ps(b, a, _mm256_or_ps(a_wins, _mm256_cmp_ps(a, a, _CMP_UNORD_Q)));
}

/* A bfloat16 is the upper half of a float32, so sixteen of them widen where they lie, as the even
 * and the odd ones, and nothing crosses lanes. */
VECTOR __m256 even_bfloats(__m256i elements) {
    return as_floats(_mm256_slli_epi32(elements, 16));
}

VECTOR __m256 odd_bfloats(__m256i elements) {
    return as_floats(_mm256_and_si256(elements, splat(~0xffff)));
}

/* Rounds all sixteen at once, in 16-bit lanes. A NaN needs no care: it is the default one or has
 * an operand's payload, so its lower half is zero and cannot carry. */
VECTOR __m256i round_bfloats(__m256 even, __m256 odd) {
    __m256i upper = _mm256_blend_epi16(_mm256_srli_epi32(as_bits(even), 16), as_bits(odd), 0xaa);
    __m256i lower = _mm256_blend_epi16(as_bits(even), _mm256_slli_epi32(as_bits(odd), 16), 0xaa);
    /* The top bit of `lower` says to round up, once a tie has been broken toward even. */
    lower = _mm256_subs_epu16(lower, _mm256_andnot_si256(upper, splat_words(1)));
    return _mm256_add_epi16(upper, _mm256_srli_epi16(lower, 15));
}

VECTOR void combine_sixteen_bfloats(Operation operation, const char *first, const char *second,
                                    char *result) {
    __m256i a = _mm256_loadu_si256((const __m256i *)first);
    __m256 even, odd;
    if (operation == DIVIDE) {
        even = odd = _mm256_set1_ps(load_float(second));
    } else {
        __m256i b = _mm256_loadu_si256((const __m256i *)second);
        even = even_bfloats(b), odd = odd_bfloats(b);
    }
    even = operate_eight(BFLOAT16, operation, even_bfloats(a), even);
    odd = operate_eight(BFLOAT16, operation, odd_bfloats(a), odd);
    _mm256_storeu_si256((__m256i *)result, round_bfloats(even, odd));
}

/* The inverse of `float8s_as_float16s`, which rounds. */
VECTOR __m128i round_float8s(Format format, __m256i float16s) {
    int dropped = LAYOUTS[FLOAT16].mantissa_bits - LAYOUTS[format].mantissa_bits;
    __m256i odd = _mm256_and_si256(_mm256_srli_epi16(float16s, dropped), splat_words(1));
    __m256i nudge = _mm256_add_epi16(odd, splat_words((1 << (dropped - 1)) - 1));
    __m256i words;
    if (format == FLOAT8_E5M2) { /* As for bfloat16, a NaN cannot carry. */
        words = _mm256_srli_epi16(_mm256_add_epi16(float16s, nudge), dropped);
    } else {
        __m256i magnitude = _mm256_and_si256(float16s, splat_words(0x7fff));
        __m256i code = _mm256_srli_epi16(_mm256_add_epi16(magnitude, nudge), dropped);
        words = _mm256_or_si256(_mm256_min_epi16(code, splat_words(LAYOUTS[format].nan_code)),
                                _mm256_srli_epi16(_mm256_xor_si256(float16s, magnitude), 8));
    }
    return _mm_packus_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
}

/* Rounds by way of float16, which has enough spare bits that for a sum or product of two float8s,
 * rounding twice is the same as rounding once. For just any float32 it is not. */
VECTOR void combine_sixteen_float8s(Format format, Operation operation, const char *first,
                                    const char *second, char *result) {
    __m256i a = float8s_as_float16s(format, _mm_loadu_si128((const __m128i *)first));
    __m256i b = float8s_as_float16s(format, _mm_loadu_si128((const __m128i *)second));
    __m256 front = operate_eight(format, operation, widen_front(a), widen_front(b));
    __m256 back = operate_eight(format, operation, widen_back(a), widen_back(b));
    if (operation == PROD) { /* It is too small by the scale twice over. */
        front = _mm256_mul_ps(front, _mm256_set1_ps(float8_scale(format)));
        back = _mm256_mul_ps(back, _mm256_set1_ps(float8_scale(format)));
    }
    __m256i float16s = _mm256_set_m128i(to_float16s(back), to_float16s(front));
    _mm_storeu_si128((__m128i *)result, round_float8s(format, float16s));
}

VECTOR void combine_sixteen(Format format, Operation operation, const char *first,
                            const char *second, char *result) {
    if (format == BFLOAT16)
        combine_sixteen_bfloats(operation, first, second, result);
    else if (LAYOUTS[format].nbytes == 1)
        combine_sixteen_float8s(format, operation, first, second, result);
    else
        for (int at = 0; at < 32; at += 16)
            store_eight(format, result + at,
                        operate_eight(format, operation, load_eight(format, first + at),
                                      load_eight(format, second + at)));
}

VECTOR void combine(Format format, Operation operation, char **args, intptr_t n_elems) {
    const char *first = args[0], *second = args[1];
    char *result = args[2];
    intptr_t body = n_elems & ~31, nbytes = LAYOUTS[format].nbytes;
    for (intptr_t line = 0; line < body * nbytes; line += 32 * nbytes) {
        /* With this many instructions to a cache line, the CPU does not look far enough ahead. */
        __builtin_prefetch(first + line + PREFETCH_BYTES);
        if (operation != DIVIDE)
            __builtin_prefetch(second + line + PREFETCH_BYTES);
        for (int half = 0; half < 2; half++) {
            intptr_t at = line + half * 16 * nbytes;
            combine_sixteen(format, operation, first + at,
                            operation == DIVIDE ? second : second + at, result + at);
        }
    }
    combine_range(format, operation, args, body, n_elems);
}

VECTOR void widen(Format format, char **args, intptr_t n_elems) {
    const char *from = args[0];
    char *to = args[1];
    intptr_t body = n_elems & ~7;
    for (intptr_t i = 0; i < body; i += 8)
        _mm256_storeu_ps((float *)(to + i * sizeof(float)),
                         load_eight(format, from + i * LAYOUTS[format].nbytes));
    widen_range(format, args, body, n_elems);
}

VECTOR void narrow(Format format, char **args, intptr_t n_elems) {
    const char *from = args[0];
    char *to = args[1];
    intptr_t body = n_elems & ~7;
    for (intptr_t i = 0; i < body; i += 8)
        store_eight(format, to + i * LAYOUTS[format].nbytes,
                    _mm256_loadu_ps((const float *)(from + i * sizeof(float))));
    narrow_range(format, args, body, n_elems);
}

#define DEFINE(dtype, operation, call) AVX2 DEFINE_LOOP(dtype##_##operation, call)
FOR_EACH_NARROW_LOOP(DEFINE)

static const NamedLoop AVX2_LOOPS[] = {FOR_EACH_NARROW_LOOP(TABLE_ENTRY){0}};

const NamedLoop *avx2_loops(void) {
    /* The builtin also asks whether the kernel saves the registers; older ones don't know F16C. */
    unsigned eax, ebx, ecx, edx;
    bool has_f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
    return has_f16c && __builtin_cpu_supports("avx2") ? AVX2_LOOPS : NULL;
}

#else

const NamedLoop *avx2_loops(void) {
    return NULL;
}

#endif
