/* A microkernel's arithmetic for booleans: a lane holds 32 values of K, one in each bit. */
#include "kernels/vectors.h"

typedef uint8_t bytes __attribute__((vector_size(VECTOR_BYTES)));

#define EMPTY_SUM ((vec){0})
#define HAS_PLAIN_TILE 0
#define PANEL_COPIES 1

INLINE vec add_sums(vec x, vec y) { return x + y; }
INLINE vec plain_accumulate(vec sum, vec a, vec b) {
    return (vec)((words)sum | ((words)a & (words)b));
}

INLINE vec accumulate(vec sum, vec a, vec b) {
    sum = plain_accumulate(sum, a, b);
#if HAS_AVX /* Left free, GCC would regroup the operations, and run out of registers. */
    __asm__ volatile("" : "+v"(sum));
#endif
    return sum;
}

/* Folds each eight vectors of bytes into one of bits. A and B shuffle K alike. */
INLINE void arrange(element_type type, bool is_a, vec *panel, int64_t steps) {
    for (int64_t k = 0; k < steps; k++) {
        bytes bits = {0};
        UNROLL for (int bit = 0; bit < 8; bit++) {
            bits |= (bytes)((bytes)panel[8 * k + bit] != 0) & (uint8_t)(1 << bit);
        }
        panel[k] = (vec)bits;
    }
    (void)type, (void)is_a;
}

/* Elsewhere true is 1.0, and sums of those stay above zero. */
INLINE vec finish(vec sum, const char *a, const vec *b, int64_t steps) {
    return (void)a, (void)b, (void)steps, (vec)(((words)sum != 0) & (words)splat_real(1));
}
