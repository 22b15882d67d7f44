/* A vector has LANES elements, complex ones interleaved, and is made of 128-bit lanes. */
#include "kernels/elements.h"

#define LANES (VECTOR_BYTES / SCALAR_BYTES)
#define LANE128S (VECTOR_BYTES / 16)
#define PER_LANE128 (16 / SCALAR_BYTES)
#define LINE_BYTES 64
#define PARTIAL_IS_PLAIN (VECTOR_BYTES == 64) /* Masked stores cost no more than whole ones. */

typedef real vec __attribute__((vector_size(VECTOR_BYTES)));
typedef real lane128 __attribute__((vector_size(16)));
typedef float floats __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t words __attribute__((vector_size(VECTOR_BYTES)));
typedef int64_t long_words __attribute__((vector_size(VECTOR_BYTES)));
typedef double two_doubles __attribute__((vector_size(16)));
typedef float four __attribute__((vector_size(16)));
typedef int32_t four_words __attribute__((vector_size(16)));

typedef union {
    vec whole;
    lane128 lane128s[LANE128S];
    scalar lanes[LANES];
} vec_parts;

/* Picks 32-bit words from two vectors laid end to end. */
#ifdef __clang__
#define SHUFFLE(x, y, list) ((vec)__builtin_shufflevector((floats)(x), (floats)(y), list))
#else
#define SHUFFLE(x, y, list) ((vec)__builtin_shuffle((floats)(x), (floats)(y), (words){list}))
#endif

#if VECTOR_BYTES == 64 && defined(__AVX512DQ__)
#define HAS_AVX512 1
#else
#define HAS_AVX512 0
#endif

#if HAS_AVX512 || (VECTOR_BYTES == 32 && defined(__AVX2__))
#define HAS_AVX 1
#else
#define HAS_AVX 0
#endif
