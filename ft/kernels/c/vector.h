/* Vectors as wide as the chip's. */

#pragma once

#include "common.h"

#ifdef __AVX512F__
#define OWN_LANES 16
#else
#define OWN_LANES 8
#endif
#ifndef LANES /* the tests set it, to try another chip's layout */
#define LANES OWN_LANES
#endif
#if defined(__AVX512BF16__) && LANES == 16
#define HAS_PAIRS 1 /* one instruction multiplies two bfloat16 in each lane */
#else
#define HAS_PAIRS 0
#endif

#ifdef __clang__
#define UNROLLED(index, count) _Pragma("clang loop unroll(full)") for (int index = 0; index < (count); index++)
#else
#define UNROLLED(index, count) _Pragma("GCC unroll 16") for (int index = 0; index < (count); index++)
#endif

typedef float Vector __attribute__((vector_size(4 * LANES), aligned(2), may_alias));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES), aligned(2), may_alias));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
typedef float Quarter __attribute__((vector_size(16), aligned(4), may_alias));

INLINE Bits load_halves(const char *at) {
#if LANES == OWN_LANES
    Bits bits; /* GCC would do it in two parts */
    __asm__("vpmovzxwd %1, %0" : "=v"(bits) : "m"(*(const Halves *)at));
    return bits;
#else
    return __builtin_convertvector(*(const Halves *)at, Bits);
#endif
}

/* From float32, or with `is_narrow` from bfloat16. */
INLINE Vector load_vector(const char *at, int is_narrow) {
    if (is_narrow) return (Vector)(load_halves(at) << 16);
    return *(const Vector *)at;
}

INLINE void store_vector(char *at, Vector values, int is_narrow) {
    if (!is_narrow) {
        *(Vector *)at = values;
        return;
    }
#if HAS_PAIRS
    __asm__("vcvtneps2bf16 %1, %0" : "=v"(*(Halves *)at) : "v"(values));
#else
    Bits bits = (Bits)values, is_nan = (Bits)(values != values);
    *(Halves *)at = __builtin_convertvector(((bits + 0x7FFF + (bits >> 16 & 1)) | is_nan) >> 16, Halves);
#endif
}

/* Rounds to bfloat16, and puts two in each word. */
INLINE Vector as_pairs(Vector low, Vector high) {
    return (Vector)(((Bits)low + 0x8000) >> 16 | (((Bits)high + 0x8000) & 0xFFFF0000));
}

#ifdef __clang__
#define SHUFFLED(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLED(a, b, ...) __builtin_shuffle(a, b, (Bits){__VA_ARGS__})
#endif
#define ZIP_FOUR(at) at, LANES + at, at + 1, LANES + at + 1, at + 2, LANES + at + 2, at + 3, LANES + at + 3
#if LANES == 16
#define ZIP_HALF(at) ZIP_FOUR(at), ZIP_FOUR(at + 4)
#else
#define ZIP_HALF(at) ZIP_FOUR(at)
#endif

/* Each round interleaves the upper half of the rows with the lower half. */
INLINE void transpose(Vector rows[LANES]) {
    UNROLLED(round, LANES == 16 ? 4 : 3) {
        Vector zipped[LANES];
        UNROLLED(at, LANES / 2) {
            zipped[2 * at] = SHUFFLED(rows[at], rows[at + LANES / 2], ZIP_HALF(0));
            zipped[2 * at + 1] = SHUFFLED(rows[at], rows[at + LANES / 2], ZIP_HALF(LANES / 2));
        }
        UNROLLED(at, LANES) rows[at] = zipped[at];
    }
}

#define IN_FOUR(at, a, b) at + a, at + b, LANES + at + a, LANES + at + b
#if LANES == 16
#define IN_EACH_FOUR(a, b) IN_FOUR(0, a, b), IN_FOUR(4, a, b), IN_FOUR(8, a, b), IN_FOUR(12, a, b)
#else
#define IN_EACH_FOUR(a, b) IN_FOUR(0, a, b), IN_FOUR(4, a, b)
#endif

INLINE Vector add_neighbours(Vector a, Vector b) {
    return SHUFFLED(a, b, IN_EACH_FOUR(0, 2)) + SHUFFLED(a, b, IN_EACH_FOUR(1, 3));
}

/* The sums across the lanes of four vectors. */
INLINE Quarter add_across(Vector a, Vector b, Vector c, Vector d) {
    union {
        Vector whole;
        Quarter quarters[LANES / 4];
    } sums = {add_neighbours(add_neighbours(a, b), add_neighbours(c, d))};
    UNROLLED(at, LANES / 4 - 1) sums.quarters[0] += sums.quarters[at + 1];
    return sums.quarters[0];
}
