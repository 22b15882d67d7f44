/* Single elements, and the type that sums run in. A complex one has two PARTS.
 * Addresses are bytes and every access is a memcpy, so nothing need be aligned. */
#include "kernels/features.h"
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define INLINE static inline __attribute__((always_inline, unused))
#define NOINLINE static __attribute__((noinline, unused))
#define SETUP static __attribute__((cold, noinline, unused)) /* It runs once for a plan. */
#ifdef __clang__
#pragma clang diagnostic ignored "-Wpass-failed" /* Unrolling is only a hint. */
#define UNROLL _Pragma("clang loop unroll(full)")
#define KEEP_LOOP
#else
#define UNROLL _Pragma("GCC unroll 32")
/* GCC vectorises a loop better than its unrolled body. */
#define KEEP_LOOP _Pragma("GCC unroll 1")
#endif

/* Hides a value from the optimiser, which would spend additions on rearranging addresses. */
#define OPAQUE(variable) __asm__("" : "+r"(variable))

typedef enum {
    BOOL,
    INT8,
    INT16,
    INT32,
    INT64,
    UINT8,
    UINT16,
    UINT32,
    UINT64,
    FLOAT16,
    BFLOAT16,
    FLOAT32,
    FLOAT64,
    COMPLEX64,
    COMPLEX128,
} element_type;

typedef struct {
    real part[PARTS];
} scalar;

#define SCALAR_BYTES (REAL_BYTES * PARTS)

INLINE int64_t smaller(int64_t x, int64_t y) { return x < y ? x : y; }
INLINE int64_t magnitude(int64_t x) { return x < 0 ? -x : x; }
INLINE int64_t divide_up(int64_t x, int64_t y) { return (x + y - 1) / y; }

/* Integers are summed unsigned, so that they wrap; a signed one of that width has the same bits. */
INLINE bool is_native(element_type type) {
    return type == SUM_TYPE || (type == INT32 && SUM_TYPE == UINT32)
        || (type == INT64 && SUM_TYPE == UINT64);
}

INLINE int64_t bytes_of(element_type type) {
    if (is_native(type)) return SCALAR_BYTES;
    if (type == BOOL || type == INT8 || type == UINT8) return 1;
    if (type == INT16 || type == UINT16 || type == FLOAT16 || type == BFLOAT16) return 2;
    if (type == INT32 || type == UINT32 || type == FLOAT32) return 4;
    return type == COMPLEX128 ? 16 : 8;
}

INLINE float float_from_bits(uint32_t bits) {
    float value;
    __builtin_memcpy(&value, &bits, sizeof value);
    return value;
}

INLINE uint32_t bits_of_float(float value) {
    uint32_t bits;
    __builtin_memcpy(&bits, &value, sizeof bits);
    return bits;
}

/* The 16-bit conversions select with masks, not branches, so that loops over them vectorise. */
INLINE uint32_t select_bits(bool condition, uint32_t if_true, uint32_t if_false) {
    uint32_t mask = -(uint32_t)condition;
    return (if_true & mask) | (if_false & ~mask);
}

INLINE float widen_float16(uint32_t half) {
    int32_t size = half & 0x7fff;
    uint32_t normal = ((uint32_t)size << 13) + ((127 - 15) << 23);
    uint32_t subnormal = bits_of_float((float)size * 0x1p-24f);
    uint32_t bits = select_bits(size < 0x400, subnormal, normal);
    bits |= select_bits(size >= 0x7c00, 0x7f800000, 0);
    return float_from_bits(bits | (half & 0x8000) << 16);
}

/* Drops the low `shift` bits, rounding to nearest and ties to even. */
INLINE uint32_t round_off(uint32_t bits, int shift) {
    return (bits + (1u << (shift - 1)) - 1 + (bits >> shift & 1)) >> shift;
}

INLINE uint16_t narrow_float16(float value) {
    int32_t size = bits_of_float(value) & 0x7fffffff;
    uint32_t normal = round_off(size - ((127 - 15) << 23), 13);
    /* The last place of 0.5f is float16's smallest step, so this addition does the rounding. */
    uint32_t subnormal = bits_of_float(float_from_bits(size) + 0.5f) - bits_of_float(0.5f);
    uint32_t half = select_bits(size < (127 - 14) << 23, subnormal, normal);
    half = select_bits(size >= (127 + 16) << 23, 0x7c00, half);
    half = select_bits(size > 0x7f800000, 0x7e00, half);
    return (uint16_t)(half | (bits_of_float(value) >> 16 & 0x8000));
}

INLINE uint16_t narrow_bfloat16(float value) {
    uint32_t bits = bits_of_float(value);
    bool is_nan = (int32_t)(bits & 0x7fffffff) > 0x7f800000;
    return (uint16_t)select_bits(is_nan, 0x7fc0, round_off(bits, 16));
}

#define READ_AS(type, at)                                                                          \
    __extension__({                                                                                \
        type stored;                                                                               \
        __builtin_memcpy(&stored, at, sizeof stored);                                              \
        stored;                                                                                    \
    })
#define WRITE_AS(type, at, value)                                                                  \
    __extension__({                                                                                \
        type stored = (type)(value);                                                               \
        __builtin_memcpy(at, &stored, sizeof stored);                                              \
    })

INLINE real read_real_part(element_type type, const char *at) {
    /* Unlike `!= 0`, this vectorises. */
    if (type == BOOL) return (real)((READ_AS(uint8_t, at) + 255) >> 8);
    if (type == INT8) return (real)READ_AS(int8_t, at);
    if (type == INT16) return (real)READ_AS(int16_t, at);
    if (type == INT32) return (real)READ_AS(int32_t, at);
    if (type == INT64) return (real)READ_AS(int64_t, at);
    if (type == UINT8) return (real)READ_AS(uint8_t, at);
    if (type == UINT16) return (real)READ_AS(uint16_t, at);
    if (type == UINT32) return (real)READ_AS(uint32_t, at);
    if (type == UINT64) return (real)READ_AS(uint64_t, at);
    if (type == FLOAT16) return (real)widen_float16(READ_AS(uint16_t, at));
    if (type == BFLOAT16) return (real)float_from_bits((uint32_t)READ_AS(uint16_t, at) << 16);
    if (type == FLOAT32 || type == COMPLEX64) return (real)READ_AS(float, at);
    return (real)READ_AS(double, at);
}

INLINE scalar read_element(element_type type, const char *at) {
    scalar value = {{read_real_part(type, at)}};
#if PARTS == 2
    if (type == COMPLEX64 || type == COMPLEX128)
        value.part[1] = read_real_part(type, at + bytes_of(type) / 2);
#endif
    return value;
}

/* The result has the type of the sums, or is a narrow type that was widened for them. */
INLINE void write_result(char *at, scalar value) {
    if (C_TYPE == BOOL) WRITE_AS(uint8_t, at, value.part[0] != 0);
    else if (C_TYPE == INT8 || C_TYPE == UINT8) WRITE_AS(uint8_t, at, value.part[0]);
    else if (C_TYPE == INT16 || C_TYPE == UINT16) WRITE_AS(uint16_t, at, value.part[0]);
    else if (C_TYPE == FLOAT16) WRITE_AS(uint16_t, at, narrow_float16((float)value.part[0]));
    else if (C_TYPE == BFLOAT16) WRITE_AS(uint16_t, at, narrow_bfloat16((float)value.part[0]));
    else __builtin_memcpy(at, &value, sizeof value);
}
