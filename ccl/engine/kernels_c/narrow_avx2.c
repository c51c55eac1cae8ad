/* The loops for narrow floats on x86-64 with AVX2 and F16C. narrow.h explains the arithmetic. */
#include "narrow.h"

#ifdef __x86_64__

#include <cpuid.h>
#include <immintrin.h>

/* Only functions marked so may use these instructions: the rest must run on any x86-64. */
#define AVX2 __attribute__((target("avx2,f16c")))
#define VECTOR AVX2 GENERIC

VECTOR __m256i splat(int32_t value) {
    return _mm256_set1_epi32(value);
}

VECTOR __m256i as_bits(__m256 values) {
    return _mm256_castps_si256(values);
}

VECTOR __m256 as_floats(__m256i bits) {
    return _mm256_castsi256_ps(bits);
}

VECTOR __m256 load_eight(Format format, const char *from) {
    if (LAYOUTS[format].nbytes == 2) {
        __m128i elements = _mm_loadu_si128((const __m128i *)from);
        return format == FLOAT16
                   ? _mm256_cvtph_ps(elements)
                   : as_floats(_mm256_slli_epi32(_mm256_cvtepu16_epi32(elements), 16));
    }
    /* An e5m2 is the upper byte of a float16. */
    __m128i halves = _mm_unpacklo_epi8(_mm_setzero_si128(), _mm_loadl_epi64((const __m128i *)from));
    if (format == FLOAT8_E5M2)
        return _mm256_cvtph_ps(halves);
    /* An e4m3 with a zero put in after its sign is a float16, 256 times too small. */
    halves = _mm_and_si128(_mm_srai_epi16(halves, 1), _mm_set1_epi16(~0x4000));
    __m128i is_nan = _mm_cmpeq_epi16(_mm_slli_epi16(halves, 1), _mm_set1_epi16(0x7f00));
    return _mm256_mul_ps(_mm256_cvtph_ps(_mm_or_si128(halves, is_nan)), _mm256_set1_ps(256));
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
        _mm_storeu_si128((__m128i *)to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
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
    /* The average is (lower + 0x7fff + upper % 2) / 2, so its top bit is that sum's carry. */
    __m256i nudge =
        _mm256_or_si256(_mm256_and_si256(upper, _mm256_set1_epi16(1)), _mm256_set1_epi16(0x7ffe));
    return _mm256_add_epi16(upper, _mm256_srli_epi16(_mm256_avg_epu16(lower, nudge), 15));
}

VECTOR void combine_sixteen(Format format, Operation operation, const char *first,
                            const char *second, char *result) {
    if (format == BFLOAT16) {
        __m256i a = _mm256_loadu_si256((const __m256i *)first);
        __m256 even, odd;
        if (operation == DIVIDE) {
            even = odd = _mm256_set1_ps(load_float(second));
        } else {
            __m256i b = _mm256_loadu_si256((const __m256i *)second);
            even = even_bfloats(b), odd = odd_bfloats(b);
        }
        even = operate_eight(format, operation, even_bfloats(a), even);
        odd = operate_eight(format, operation, odd_bfloats(a), odd);
        _mm256_storeu_si256((__m256i *)result, round_bfloats(even, odd));
        return;
    }
    int half = 8 * LAYOUTS[format].nbytes;
    __m256 front =
        operate_eight(format, operation, load_eight(format, first), load_eight(format, second));
    __m256 back = operate_eight(format, operation, load_eight(format, first + half),
                                load_eight(format, second + half));
    store_eight(format, result, front);
    store_eight(format, result + half, back);
}

VECTOR void combine(Format format, Operation operation, char **args, intptr_t n_elems) {
    const char *first = args[0], *second = args[1];
    char *result = args[2];
    intptr_t body = n_elems & ~15, nbytes = LAYOUTS[format].nbytes;
#pragma GCC unroll 2
    for (intptr_t at = 0; at < body * nbytes; at += 16 * nbytes)
        combine_sixteen(format, operation, first + at, operation == DIVIDE ? second : second + at,
                        result + at);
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
