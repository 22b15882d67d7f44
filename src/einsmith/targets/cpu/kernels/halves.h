/* Widens the 16-bit floats to float32, and narrows them again, many at a time. */
#include "kernels/vector_types.h"

typedef uint16_t halves __attribute__((vector_size(VECTOR_BYTES / 2)));
typedef uint16_t eight_halves __attribute__((vector_size(16)));
typedef uint32_t bit_words __attribute__((vector_size(VECTOR_BYTES)));

#if HAS_AVX && defined(__F16C__)
#define HAS_F16C 1
#else
#define HAS_F16C 0
#endif

#if HAS_AVX512 && defined(__AVX512BW__)
#define HAS_MASKED_HALVES 1
typedef short maskable_halves __attribute__((vector_size(32)));
#else
#define HAS_MASKED_HALVES 0
#endif

/* Converts each lane. GCC has the built-in function only from version 9. */
#if defined(__clang__) || __GNUC__ >= 9
#define CONVERT_LANES(x, type) __builtin_convertvector(x, type)
#else
#define CONVERT_LANES(x, type)                                                                     \
    __extension__({                                                                                \
        const __typeof__(x) from = (x);                                                            \
        type to = {0};                                                                             \
        UNROLL for (int lane = 0; lane < VECTOR_BYTES / 4; lane++) to[lane] = from[lane];          \
        to;                                                                                        \
    })
#endif

/* Says whether a type converts a vector at a time. Without F16C, float16 does not. */
INLINE bool is_vector_half(element_type type) {
    return SUM_TYPE == FLOAT32 && (type == BFLOAT16 || (type == FLOAT16 && HAS_F16C));
}

/* For bfloat16 too the assembly is quicker: GCC 12 splits the plain form in two. */
INLINE vec widen(element_type type, halves narrowed) {
    floats wide = (floats)(CONVERT_LANES(narrowed, bit_words) << 16);
#if HAS_F16C
    if (type == FLOAT16) __asm__("vcvtph2ps %1, %0" : "=v"(wide) : "v"(narrowed));
    else __asm__("vpmovzxwd %1, %0; vpslld $16, %0, %0" : "=v"(wide) : "v"(narrowed));
#endif
    (void)type;
    return (vec)wide;
}

/* Widens the first four elements. */
INLINE lane128 widen_lane128(element_type type, eight_halves narrowed) {
    lane128 wide =
        (lane128)(eight_halves){0, narrowed[0], 0, narrowed[1], 0, narrowed[2], 0, narrowed[3]};
#if HAS_F16C
    if (type == FLOAT16) __asm__("vcvtph2ps %1, %0" : "=x"(wide) : "x"(narrowed));
    else __asm__("vpunpcklwd %2, %1, %0" : "=x"(wide) : "x"((eight_halves){0}), "x"(narrowed));
#endif
    return (void)type, wide;
}

/* Narrows to the result's type, rounding as `write_result` does. */
INLINE halves narrow(vec value) {
    const bit_words bits = (bit_words)value;
    const bit_words is_nan = (bit_words)((words)(bits & 0x7fffffff) > 0x7f800000);
    const bit_words rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    halves narrowed = CONVERT_LANES((rounded & ~is_nan) | (0x7fc0 & is_nan), halves);
#if HAS_F16C
    if (C_TYPE == FLOAT16) __asm__("vcvtps2ph $0, %1, %0" : "=v"(narrowed) : "v"(value));
#endif
    return narrowed;
}

/* Elements from `count` on are zero, and their memory is not touched. */
INLINE halves load_first_halves(const char *at, int count) {
#if HAS_MASKED_HALVES
    return (halves)__builtin_ia32_loaddquhi256_mask((const void *)at, (maskable_halves){0},
                                                    (uint16_t)((1u << count) - 1));
#else
    halves narrowed = {0};
    for (int lane = 0; lane < count; lane++) narrowed[lane] = READ_AS(uint16_t, at + 2 * lane);
    return narrowed;
#endif
}

INLINE void store_first_halves(char *at, halves narrowed, int count) {
#if HAS_MASKED_HALVES
    __builtin_ia32_storedquhi256_mask((void *)at, (maskable_halves)narrowed,
                                      (uint16_t)((1u << count) - 1));
#else
    for (int lane = 0; lane < count; lane++) WRITE_AS(uint16_t, at + 2 * lane, narrowed[lane]);
#endif
}
