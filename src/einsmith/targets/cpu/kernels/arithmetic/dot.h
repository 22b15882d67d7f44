/* A microkernel's arithmetic: each 32-bit lane holds PER_LANE narrow values of K, and one
 * instruction adds all their products to the lane's sum. Integers wrap, and never saturate. */
#include "kernels/vectors.h"

typedef uint16_t half_words __attribute__((vector_size(VECTOR_BYTES)));
typedef int16_t signed_half_words __attribute__((vector_size(VECTOR_BYTES)));

#define EMPTY_SUM ((vec){0})
#define HAS_PLAIN_TILE FLUSHES_SUBNORMALS
#define PANEL_COPIES 1

/* If the instruction wants A with the other sign, each byte's top bit is flipped. That adds 128 or
 * -128 to it, so `finish` takes away what that much times B comes to. */
#define FLIPS_A (PER_LANE == 4 && A_TYPE != A_LANE_TYPE)
#define TOP_BITS ((bit_words){0} + 0x80808080)

INLINE vec add_sums(vec x, vec y) { return x + y; }

/* Returns each lane's `i`-th value, in the type of the sums. */
INLINE vec value_in_lane(element_type type, vec x, const int i) {
    const int unused_bits = 32 - 32 / PER_LANE;
    const bit_words top = (bit_words)x << (unused_bits - i * 32 / PER_LANE);
    if (type == BFLOAT16) return (vec)(top & 0xffff0000);
    return type == UINT8 ? (vec)(top >> unused_bits) : (vec)((words)top >> unused_bits);
}

/* This is what the instruction means. */
INLINE vec plain_accumulate(vec sum, vec a, vec b) {
    UNROLL for (int i = 0; i < PER_LANE; i++) {
        sum += value_in_lane(A_LANE_TYPE, a, i) * value_in_lane(B_LANE_TYPE, b, i);
    }
    return sum;
}

#if VECTOR_BYTES == 64
#define REGISTER "v"
#elif defined(__aarch64__)
#define REGISTER "w"
#else
#define REGISTER "x"
#endif

#define RUN_INSTRUCTION(mode, result, at)                                                          \
    __asm__ volatile(INSTRUCTION                                                                   \
                     : [sum] mode REGISTER(result)                                                 \
                     : [a] REGISTER(a), [b] REGISTER(b), [lane] "i"(at))

INLINE vec accumulate(vec sum, vec a, vec b) {
#if !HAS_INSTRUCTION
    sum = plain_accumulate(sum, a, b);
#elif ACCUMULATES
    RUN_INSTRUCTION("+", sum, 0);
#else
    vec products;
    RUN_INSTRUCTION("=", products, 0);
    sum += products;
    /* Left free, GCC would regroup the additions, and run out of registers. */
    __asm__ volatile("" : "+" REGISTER(sum));
#endif
    return sum;
}

/* Takes one lane of A for all of B's. */
INLINE vec accumulate_lane(vec sum, vec a, const int lane, vec b) {
#if HAS_INSTRUCTION
    if (lane == 0) RUN_INSTRUCTION("+", sum, 0);
    else if (lane == 1) RUN_INSTRUCTION("+", sum, 1);
    else if (lane == 2) RUN_INSTRUCTION("+", sum, 2);
    else RUN_INSTRUCTION("+", sum, 3);
#else
    sum = plain_accumulate(sum, (vec)((words){0} + ((words)a)[lane]), b);
#endif
    return sum;
}

/* Makes two vectors of 16-bit values from each of bytes: the even ones, and then the odd ones. */
INLINE void widen_bytes(element_type type, vec *panel, int64_t count) {
    for (int64_t k = count - 1; k >= 0; k--) {
        const half_words odd = (half_words)panel[k], even = odd << 8;
        panel[2 * k] = type == UINT8 ? (vec)(even >> 8) : (vec)((signed_half_words)even >> 8);
        panel[2 * k + 1] = type == UINT8 ? (vec)(odd >> 8) : (vec)((signed_half_words)odd >> 8);
    }
}

/* The bfloat16 instructions flush subnormal operands, products and sums. None can arise from values
 * of 2^-56 or more, since every product of two is a multiple of 2^-126. */
INLINE words special_lanes(const vec *panel, int64_t steps) {
    signed_half_words found = {0};
    for (int64_t k = 0; k < steps; k++) {
        /* A zero wraps round to the largest size. */
        const signed_half_words sizes = (signed_half_words)(((half_words)panel[k] - 1) & 0x7fff);
        found |= sizes < ((127 - 56) << 7) - 1;
    }
    return (words)found;
}

/* Readies a panel for the instruction. */
INLINE void arrange(element_type type, bool is_a, vec *panel, int64_t steps) {
    if (PER_LANE < PER_WORD) widen_bytes(type, panel, steps / 2);
    if (FLIPS_A && is_a) {
        for (int64_t k = 0; k < steps; k++) panel[k] = (vec)((bit_words)panel[k] ^ TOP_BITS);
    } else if (FLIPS_A) {
        vec excess = {0};
        for (int64_t k = 0; k < steps; k++) {
#if TAKES_WHOLE_VECTORS
            excess = plain_accumulate(excess, (vec)TOP_BITS, panel[k]);
#else
            excess += accumulate((vec){0}, (vec)TOP_BITS, panel[k]);
#endif
        }
        panel[steps] = excess;
    }
}

/* Returns the true sums, given a row's and the columns' panels. */
INLINE vec finish(vec sum, const char *a, const vec *b, int64_t steps) {
    return (void)a, FLIPS_A ? sum - b[steps] : sum;
}
