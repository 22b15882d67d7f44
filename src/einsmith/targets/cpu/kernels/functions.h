/* What an epilogue can do to a vector. Only the four operators take complex numbers. */
#include "kernels/vectors.h"

INLINE vec zero_if(bool is_absent, vec x) { return is_absent ? (vec){0} : x; }
INLINE vec add(vec x, vec y) { return x + y; }
INLINE vec subtract(vec x, vec y) { return x - y; }
INLINE vec times_real(vec x, real factor) { return x * factor; }

#if PARTS == 2
INLINE vec constant(real re, real im) { return splat((scalar){{re, im}}); }
INLINE vec multiply(vec x, vec y) { return multiply_add(x, y, -(vec){0}); }

/* Both numbers are first divided by the size of y, so that its square cannot overflow. */
INLINE vec quotient(vec x, vec y) {
    const vec parts = (vec)((words)y & ~(words)splat_real(-0.0));
    const vec size = parts + SHUFFLE(parts, parts, SWAP_PARTS), unit = y / size;
    const vec squares = unit * unit;
    return multiply(x / size, flip_signs(unit, signs_of(false, true)))
        / (squares + SHUFFLE(squares, squares, SWAP_PARTS));
}
#else
typedef __typeof__((vec){0} < (vec){0}) truths;

enum { FRACTION_BITS = REAL_BYTES == 4 ? 23 : 52, EXPONENT_BIAS = REAL_BYTES == 4 ? 127 : 1023 };

INLINE vec constant(real re, real im) { return (void)im, splat_real(re); }
INLINE vec multiply(vec x, vec y) { return x * y; }
INLINE vec quotient(vec x, vec y) { return x / y; }

INLINE vec choose(truths condition, vec if_true, vec if_false) {
    return (vec)((condition & (truths)if_true) | (~condition & (truths)if_false));
}

/* A NaN in either argument spreads, as in NumPy. */
INLINE vec minimum(vec x, vec y) { return choose((x < y) | (x != x), x, y); }
INLINE vec maximum(vec x, vec y) { return choose((x > y) | (x != x), x, y); }
INLINE vec relu(vec x) { return choose(x < 0, (vec){0}, x); }

INLINE vec absolute(vec x) { return (vec)((truths)x & ~(truths)splat_real(-0.0)); }
INLINE vec power_of_two(truths n) { return (vec)((n + EXPONENT_BIAS) << FRACTION_BITS); }

/* exp(x) is 2^n * (1 + the result), by Taylor's series about the nearest multiple of ln 2. */
INLINE vec reduced_exponential(vec x, truths *n) {
    const real limit = REAL_BYTES == 4 ? 110 : 750,
               rounder = 3 * (real)(1ull << (FRACTION_BITS - 1));
    x = minimum(maximum(x, splat_real(-limit)), splat_real(limit));
    const vec shifted = x * (real)1.4426950408889634 + rounder, whole = shifted - rounder;
    *n = ((truths)shifted - (truths)splat_real(rounder)) & (x == x);
    const vec rest = x - whole * (real)(355.0 / 512) + whole * (real)2.1219444005469058e-4;
    vec series = splat_real(1);
    UNROLL for (int term = REAL_BYTES == 4 ? 7 : 13; term > 1; term--) {
        series = 1 + series * rest * ((real)1 / term);
    }
    return series * rest;
}

/* Two factors let the result be subnormal or infinite. */
INLINE vec exponential(vec x) {
    truths n;
    const vec fraction = 1 + reduced_exponential(x, &n);
    return fraction * power_of_two(n >> 1) * power_of_two(n - (n >> 1));
}

INLINE vec sigmoid(vec x) { return 1 / (1 + exponential(-x)); }

INLINE vec hyperbolic_tangent(vec x) {
    truths n;
    const vec rest = reduced_exponential(minimum(2 * absolute(x), splat_real(60)), &n);
    const vec less_one = rest * power_of_two(n) + (power_of_two(n) - 1),
              size = less_one / (less_one + 2);
    return (vec)((truths)size | ((truths)x & (truths)splat_real(-0.0)));
}

#if REAL_BYTES == 4
/* This is formula 7.1.26 of Abramowitz and Stegun, whose error is below 1.5e-7. */
INLINE vec normal_tail(vec x) {
    const vec z = absolute(x) * 0.70710678f, t = 1 / (1 + 0.3275911f * z);
    const vec series = t
        * (0.254829592f
           + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
    return 0.5f * series * exponential(-z * z);
}
#else
INLINE vec normal_tail(vec x) {
    KEEP_LOOP for (int lane = 0; lane < LANES; lane++) {
        x[lane] = 0.5 * __builtin_erfc(__builtin_fabs(x[lane]) * 0.7071067811865476);
    }
    return x;
}
#endif

INLINE vec gelu(vec x) {
    const vec tail = normal_tail(x);
    return x * choose(x < 0, tail, 1 - tail);
}
#endif
