/* A microkernel's arithmetic in the log semiring, where a result is log(sum(exp(a + b))).
 *
 * A panel has each lane's exponentials, after its greatest value is taken away, so the tile is an
 * ordinary product. Then come those shifts, and the values themselves, for a sum that underflows.
 */
#include "kernels/functions.h"

#define EMPTY_SUM ((vec){0})
#define EMPTY_TOTAL splat_real(-__builtin_inf())
#define HAS_PLAIN_TILE 0
#define PANEL_COPIES 2

/* Smaller exponentials are left out, so that no product is subnormal, which would be slow. Even
 * 2^11 such terms are below the last place of a sum that is trusted. */
#define LEAST_EXPONENT ((real)(REAL_BYTES == 4 ? -43 : -350))
#define LEAST_TRUSTED_SUM ((real)(REAL_BYTES == 4 ? 0x1p-27 : 0x1p-440))

/* An infinite shift would make NaNs of terms that are not. */
INLINE vec shift_for(vec greatest) {
    return choose(absolute(greatest) < (real)__builtin_inf(), greatest, (vec){0});
}

NOINLINE vec add_sums(vec x, vec y) {
    const vec greatest = maximum(x, y), lesser = minimum(x, y) - shift_for(greatest);
    return greatest + logarithm(1 + exponential(lesser));
}

INLINE vec plain_accumulate(vec sum, vec a, vec b) { return add_sums(sum, a + b); }
INLINE vec accumulate(vec sum, vec a, vec b) { return add_product(sum, a, b); }

INLINE void arrange(element_type type, bool is_a, vec *panel, int64_t steps) {
    vec greatest = EMPTY_TOTAL;
    for (int64_t k = 0; k < steps; k++) greatest = maximum(greatest, panel[k]);
    const vec shift = panel[steps] = shift_for(greatest);
    for (int64_t k = 0; k < steps; k++) {
        const vec shifted = (panel[steps + 1 + k] = panel[k]) - shift;
        panel[k] = choose(shifted < LEAST_EXPONENT, (vec){0},
                          exponential(maximum(shifted, splat_real(LEAST_EXPONENT))));
    }
    (void)type, (void)is_a;
}

/* Shifts each sum by its own greatest term. */
NOINLINE vec sum_in_two_passes(const char *a, const vec *b, int64_t steps) {
    vec greatest = EMPTY_TOTAL, sum = {0};
    for (int64_t k = 0; k < steps; k++)
        greatest = maximum(greatest, READ_AS(real, a + k * VECTOR_BYTES) + b[k]);
    const vec shift = shift_for(greatest), least = splat_real(LEAST_EXPONENT);
    for (int64_t k = 0; k < steps; k++)
        sum += exponential(maximum(READ_AS(real, a + k * VECTOR_BYTES) + b[k] - shift, least));
    return greatest + logarithm(sum);
}

NOINLINE vec finish(vec sum, const char *a, const vec *b, int64_t steps) {
    a += steps * VECTOR_BYTES, b += steps;
    if (is_any(~(sum >= LEAST_TRUSTED_SUM) | (sum == (real)__builtin_inf())))
        return sum_in_two_passes(a + VECTOR_BYTES, b + 1, steps);
    return logarithm(sum) + (READ_AS(real, a) + *b);
}
