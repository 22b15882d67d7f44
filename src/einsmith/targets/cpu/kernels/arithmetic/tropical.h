/* A microkernel's arithmetic in a tropical semiring: the greatest or least sum or product. */
#include "kernels/functions.h"

#define EMPTY_SUM splat_real(TAKES_LEAST ? __builtin_inf() : -__builtin_inf())
#define EMPTY_TOTAL EMPTY_SUM
#define HAS_PLAIN_TILE 1
#define PANEL_COPIES 1

INLINE vec add_sums(vec x, vec y) { return TAKES_LEAST ? minimum(x, y) : maximum(x, y); }
INLINE vec times(vec a, vec b) { return MULTIPLIES ? a * b : a + b; }
INLINE vec plain_accumulate(vec sum, vec a, vec b) { return add_sums(sum, times(a, b)); }

/* This is right only where no term is a NaN, which x86's instructions would lose. */
INLINE vec accumulate(vec sum, vec a, vec b) {
    const vec term = times(a, b);
#if HAS_AVX
    if (TAKES_LEAST && REAL_BYTES == 4)
        __asm__ volatile("vminps %1, %0, %0" : "+v"(sum) : "v"(term));
    else if (TAKES_LEAST) __asm__ volatile("vminpd %1, %0, %0" : "+v"(sum) : "v"(term));
    else if (REAL_BYTES == 4) __asm__ volatile("vmaxps %1, %0, %0" : "+v"(sum) : "v"(term));
    else __asm__ volatile("vmaxpd %1, %0, %0" : "+v"(sum) : "v"(term));
#elif defined(__aarch64__)
    if (TAKES_LEAST && REAL_BYTES == 4) __asm__("fmin %0.4s, %0.4s, %1.4s" : "+w"(sum) : "w"(term));
    else if (TAKES_LEAST) __asm__("fmin %0.2d, %0.2d, %1.2d" : "+w"(sum) : "w"(term));
    else if (REAL_BYTES == 4) __asm__("fmax %0.4s, %0.4s, %1.4s" : "+w"(sum) : "w"(term));
    else __asm__("fmax %0.2d, %0.2d, %1.2d" : "+w"(sum) : "w"(term));
#else
    sum = choose(TAKES_LEAST ? term < sum : term > sum, term, sum);
#endif
    return sum;
}

/* A term can be a NaN only if a value is one, or is an infinity other than the semiring's zero. */
INLINE words special_lanes(const vec *panel, int64_t steps) {
    truths is_special = {0};
    for (int64_t k = 0; k < steps; k++) {
        const vec x = MULTIPLIES ? absolute(panel[k]) : TAKES_LEAST ? -panel[k] : panel[k];
        is_special |= ~(x < (real)__builtin_inf());
    }
    return (words)is_special;
}

INLINE void arrange(element_type type, bool is_a, vec *panel, int64_t steps) {
    (void)type, (void)is_a, (void)panel, (void)steps;
}

INLINE vec finish(vec sum, const char *a, const vec *b, int64_t steps) {
    return (void)a, (void)b, (void)steps, sum;
}
