/* What an expression can do to a vector. NaNs and infinities come out as they do in NumPy.
 *
 * A function of real numbers takes a complex vector's real parts, and gives no imaginary ones. */
#include "kernels/vectors.h"

#if REAL_BYTES == 4
typedef words truths;
#else
typedef long_words truths;
#endif

enum { FRACTION_BITS = REAL_BYTES == 4 ? 23 : 52, EXPONENT_BIAS = REAL_BYTES == 4 ? 127 : 1023 };
enum { REAL_LANES = VECTOR_BYTES / REAL_BYTES };

INLINE vec choose(truths condition, vec if_true, vec if_false) {
    return (vec)((condition & (truths)if_true) | (~condition & (truths)if_false));
}

INLINE bool is_any(truths condition) {
    int64_t bits = 0;
    UNROLL for (int word = 0; word < VECTOR_BYTES / 8; word++) bits |=
        ((long_words)condition)[word];
    return bits != 0;
}

INLINE vec without_sign(vec x) { return (vec)((truths)x & ~(truths)splat_real(-0.0)); }
INLINE vec zero_if(bool is_absent, vec x) { return is_absent ? (vec){0} : x; }
INLINE vec add(vec x, vec y) { return x + y; }
INLINE vec subtract(vec x, vec y) { return x - y; }
INLINE vec times_real(vec x, real factor) { return x * factor; }
INLINE vec conjugate(vec x) { return flip_signs(x, signs_of(false, true)); }

#if PARTS == 2
INLINE truths real_lanes(void) { return splat((scalar){{1, 0}}) != 0; }
INLINE vec real_part(vec x) { return (vec)((truths)x & real_lanes()); }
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

INLINE vec where(vec condition, vec x, vec y) {
    return choose((condition != 0) | (SHUFFLE(condition, condition, SWAP_PARTS) != 0), x, y);
}
#else
INLINE vec real_part(vec x) { return x; }
INLINE vec constant(real re, real im) { return (void)im, splat_real(re); }
INLINE vec multiply(vec x, vec y) { return x * y; }
INLINE vec quotient(vec x, vec y) { return x / y; }
INLINE vec where(vec condition, vec x, vec y) { return choose(condition != 0, x, y); }
#endif

INLINE vec one_if(truths condition) { return choose(condition, constant(1, 0), (vec){0}); }
INLINE vec less_than(vec x, vec y) { return one_if(x < y); }
INLINE vec at_most(vec x, vec y) { return one_if(x <= y); }
INLINE vec greater_than(vec x, vec y) { return one_if(x > y); }
INLINE vec at_least(vec x, vec y) { return one_if(x >= y); }
INLINE vec equal_to(vec x, vec y) { return one_if(x == y); }
INLINE vec unequal_to(vec x, vec y) { return one_if(x != y); }
INLINE vec logical_and(vec x, vec y) { return one_if((x != 0) & (y != 0)); }
INLINE vec logical_or(vec x, vec y) { return one_if((x != 0) | (y != 0)); }

/* These two give their second argument if either is a NaN, as x86's instructions do. */
INLINE vec smaller_or_second(vec x, vec y) {
#if HAS_AVX
    if (REAL_BYTES == 8) __asm__("vminpd %2, %1, %0" : "=v"(x) : "v"(x), "v"(y));
    else __asm__("vminps %2, %1, %0" : "=v"(x) : "v"(x), "v"(y));
    return x;
#else
    return choose(x < y, x, y);
#endif
}

INLINE vec larger_or_second(vec x, vec y) {
#if HAS_AVX
    if (REAL_BYTES == 8) __asm__("vmaxpd %2, %1, %0" : "=v"(x) : "v"(x), "v"(y));
    else __asm__("vmaxps %2, %1, %0" : "=v"(x) : "v"(x), "v"(y));
    return x;
#else
    return choose(x > y, x, y);
#endif
}

/* A NaN in either argument spreads, since a lane with all its bits set is one. */
INLINE vec minimum(vec x, vec y) {
    return real_part((vec)((truths)smaller_or_second(y, x) | (y != y)));
}

INLINE vec maximum(vec x, vec y) {
    return real_part((vec)((truths)larger_or_second(y, x) | (y != y)));
}

INLINE vec relu(vec x) { return real_part(choose(x < 0, (vec){0}, x)); }

INLINE vec whole_power(vec x, const int exponent) {
    const int count = exponent < 0 ? -exponent : exponent;
    vec result = constant(1, 0), factor = exponent < 0 ? quotient(result, x) : x;
    UNROLL for (int bit = 1; bit <= 16; bit *= 2) {
        if (count & bit) result = count % bit ? multiply(result, factor) : factor;
        factor = multiply(factor, factor);
    }
    return result;
}

/* A compiler will not vectorise the C library's square root, which may set errno. */
INLINE vec square_root(vec x) {
#if HAS_AVX
    if (REAL_BYTES == 8) __asm__("vsqrtpd %0, %0" : "+v"(x));
    else __asm__("vsqrtps %0, %0" : "+v"(x));
#elif defined(__aarch64__) && VECTOR_BYTES == 16
    if (REAL_BYTES == 8) __asm__("fsqrt %0.2d, %0.2d" : "+w"(x));
    else __asm__("fsqrt %0.4s, %0.4s" : "+w"(x));
#else
    KEEP_LOOP for (int lane = 0; lane < REAL_LANES; lane++) x[lane] = (real)__builtin_sqrt(x[lane]);
#endif
    return real_part(x);
}

/* Adding this to a number rounds it to a whole one, which then fills the lowest bits. */
INLINE vec rounder(void) { return splat_real(3 * (real)(1ull << (FRACTION_BITS - 1))); }
INLINE vec power_of_two(truths n) { return (vec)((n + EXPONENT_BIAS) << FRACTION_BITS); }

/* Returns x - whole * ln 2. The first part of ln 2 is so short that its multiples are exact. */
INLINE vec reduced_argument(vec x, vec whole) {
    return x - whole * (real)(355.0 / 512) + whole * (real)2.1219444005469058e-4;
}

/* Returns (exp(x) - 1) / x, for x within ln 2 / 2 of zero. The polynomial is a Chebyshev fit. The
 * long one sums its even and odd terms side by side, so that fewer steps wait for each other. */
INLINE vec relative_exponential(vec x) {
#if REAL_BYTES == 4
    const vec tail = 0.041666555f + x * (0.008363179f + x * 0.0013926184f);
    return 1 + x * (0.5f + x * (0.16666577f + x * tail));
#else
    const vec s = x * x;
    vec even = 2.4801521295954376e-05 + s * 2.7620088445409746e-07;
    vec odd = 2.7557268459997064e-06 + s * 2.510038549551032e-08;
    even = 0.0013888888917213717 + s * even, odd = 0.00019841269863053618 + s * odd;
    even = 0.04166666666662413 + s * even, odd = 0.008333333333330062 + s * odd;
    even = 0.5000000000000001 + s * even, odd = 0.16666666666666669 + s * odd;
    return 1 + x * (even + x * odd);
#endif
}

/* The power of two comes in two factors, so that the result can be subnormal or infinite. */
INLINE vec real_exponential(vec x) {
    const vec limit = splat_real(REAL_BYTES == 4 ? 110 : 750);
    const vec bias = rounder() + (real)(2 * EXPONENT_BIAS);
    x = smaller_or_second(limit, larger_or_second(-limit, x));
    const vec shifted = x * (real)1.4426950408889634 + bias;
    const vec rest = reduced_argument(x, shifted - bias);
    const truths half = (truths)((words)shifted >> 1); /* Only its lowest bits are used. */
    const vec first = (vec)(half << FRACTION_BITS);
    const vec second = (vec)(((truths)shifted - half) << FRACTION_BITS);
    return (1 + rest * relative_exponential(rest)) * first * second;
}

INLINE vec sigmoid(vec x) { return real_part(1 / (1 + real_exponential(-x))); }
INLINE vec silu(vec x) { return real_part(x / (1 + real_exponential(-x))); }

INLINE vec hyperbolic_tangent(vec x) {
    const vec doubled = smaller_or_second(splat_real(60), 2 * without_sign(x));
    const vec bias = rounder() + (real)EXPONENT_BIAS;
    const vec shifted = doubled * (real)1.4426950408889634 + bias;
    const vec scale = (vec)((truths)shifted << FRACTION_BITS);
    const vec rest = reduced_argument(doubled, shifted - bias);
    const vec less_one = rest * relative_exponential(rest) * scale + (scale - 1);
    const vec size = less_one / (less_one + 2);
    return real_part((vec)((truths)size | ((truths)x & (truths)splat_real(-0.0))));
}

#if REAL_BYTES == 4
/* This is formula 7.1.26 of Abramowitz and Stegun, whose error is below 1.5e-7. */
INLINE vec normal_tail(vec x) {
    const vec z = without_sign(x) * 0.70710678f, t = 1 / (1 + 0.3275911f * z);
    const vec series = t
        * (0.254829592f
           + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
    return 0.5f * series * real_exponential(-z * z);
}
#else
INLINE vec normal_tail(vec x) {
    KEEP_LOOP for (int lane = 0; lane < REAL_LANES; lane++) {
        x[lane] = 0.5 * __builtin_erfc(__builtin_fabs(x[lane]) * 0.7071067811865476);
    }
    return x;
}
#endif

INLINE vec gelu(vec x) {
    const vec tail = normal_tail(x);
    return real_part(x * choose(x < 0, tail, 1 - tail));
}

/* The logarithm of a positive, finite x is `twos` * ln 2 plus the result, which is within ln 2 / 2
 * of zero. It is the series of 2 atanh(s), where s = (m - 1) / (m + 1) for the mantissa m. */
INLINE vec reduced_logarithm(vec x, vec *twos) {
    const truths is_subnormal = x < power_of_two((truths){0} + (1 - EXPONENT_BIAS));
    const truths bits = (truths)choose(is_subnormal, x * (real)(1ull << FRACTION_BITS), x);
    const truths n = (bits - (truths)splat_real((real)0.7071067811865476)) >> FRACTION_BITS;
    *twos = (vec)(n - (is_subnormal & FRACTION_BITS) + (truths)rounder()) - rounder();
    const vec less_one = (vec)(bits - (n << FRACTION_BITS)) - 1, s = less_one / (less_one + 2);
    vec series = {0};
    UNROLL for (int term = REAL_BYTES == 4 ? 9 : 21; term > 1; term -= 2) {
        series = (series + (real)2 / term) * (s * s);
    }
    return less_one - s * (less_one - series);
}

INLINE vec logarithm(vec x) {
    const vec infinity = splat_real((real)__builtin_inf());
    vec twos;
    const vec rest = reduced_logarithm(x, &twos);
    const vec usual = twos * (real)(355.0 / 512) + (rest - twos * (real)2.1219444005469058e-4);
    const vec unusual = choose(x == 0, -infinity, choose(x < 0, infinity - infinity, x));
    return real_part(choose((x > 0) & (x < infinity), usual, unusual));
}

/* The C library works out the few lanes whose arguments the vector code cannot take. */
NOINLINE vec with_library_powers(vec result, truths lanes, vec x, vec y) {
    for (int lane = 0; lane < REAL_LANES; lane += PARTS) {
        if (lanes[lane]) result[lane] = (real)__builtin_pow(x[lane], y[lane]);
    }
    return result;
}

/* Returns x to the power of `twice` / 2, where that number is odd. */
INLINE vec root_power(vec x, const int twice) {
    const int whole = (twice < 0 ? -twice : twice) / 2;
    const vec size = without_sign(x),
              root = square_root(choose(x == -(real)__builtin_inf(), size, x + 0));
    const vec result = whole ? whole_power(real_part(size), whole) * root : root;
    return real_part(twice < 0 ? 1 / result : result);
}

/* The power of two in x is raised apart, and exactly, so the error does not grow with x. */
INLINE vec power(vec x, vec y) {
    const bool is_short = __builtin_constant_p(y[0]) && -8 < y[0] && y[0] < 8;
    const int twice = is_short ? (int)(2 * y[0]) : 0;
    if (twice % 2 && twice == 2 * y[0]) return root_power(x, twice);
    vec twos;
    const vec small = y * reduced_logarithm(x, &twos);
    const vec y_high = (vec)((truths)y & -(1 << (FRACTION_BITS + 1) / 2));
    const vec shifted = y_high * twos + rounder(), whole = shifted - rounder();
    const vec fraction = (y_high * twos - whole) + (y - y_high) * twos;
    const truths is_usual = (x > 0) & (x < (real)__builtin_inf()) & (without_sign(small) < 4)
        & (without_sign(whole) < EXPONENT_BIAS - 8);
    const vec result = real_exponential(small + fraction * (real)0.6931471805599453)
        * power_of_two(((truths)shifted - (truths)rounder()) & is_usual);
    return real_part(is_any(~is_usual) ? with_library_powers(result, ~is_usual, x, y) : result);
}

NOINLINE vec with_library_sines(vec result, truths lanes, vec x, int quarters) {
    for (int lane = 0; lane < REAL_LANES; lane++) {
        if (!lanes[lane]) continue;
        result[lane] = (real)(quarters ? __builtin_cos(x[lane]) : __builtin_sin(x[lane]));
    }
    return result;
}

/* Returns sin(x + quarters * pi / 2), by Taylor's series about the nearest multiple of pi / 2.
 * That is taken off in parts whose multiples are exact, after Cody and Waite. */
INLINE vec shifted_sine(vec x, const int quarters) {
    const vec shifted = x * (real)0.6366197723675814 + rounder(), whole = shifted - rounder();
    vec rest = x - whole * (real)(REAL_BYTES == 4 ? 0x1.92p0 : 0x1.921fb544p0);
    rest -= whole * (real)(REAL_BYTES == 4 ? 0x1.fb4p-12 : 0x1.0b4611a6p-34);
    rest -= whole * (real)(REAL_BYTES == 4 ? 0x1.444p-24 : 0x1.3198a2e037073p-69);
    if (REAL_BYTES == 4) rest -= whole * (real)0x1.68c234p-39;
    vec odd = splat_real(1), even = odd;
    UNROLL for (int term = REAL_BYTES == 4 ? 10 : 16; term > 0; term -= 2) {
        odd = 1 - odd * (rest * rest * ((real)1 / (term * (term + 1))));
        even = 1 - even * (rest * rest * ((real)1 / (term * (term - 1))));
    }
    const truths quadrant = (truths)shifted + quarters;
    const vec size = choose((quadrant & 1) != 0, even, odd * rest);
    const vec result = choose((quadrant & 2) != 0, -size, size);
    const truths is_far = without_sign(x) > (real)(REAL_BYTES == 4 ? 12000 : 3e6);
    return is_any(is_far) ? with_library_sines(result, is_far, x, quarters) : result;
}

INLINE vec sine(vec x) { return real_part(shifted_sine(x, 0)); }
INLINE vec cosine(vec x) { return real_part(shifted_sine(x, 1)); }

#if PARTS == 2
/* The smaller part is divided by the larger, so that no square can overflow. */
INLINE vec absolute(vec x) {
    const vec re = without_sign(x), im = SHUFFLE(re, re, SWAP_PARTS);
    const vec infinity = splat_real((real)__builtin_inf());
    const vec large = maximum(re, im), ratio = minimum(re, im) / large;
    const vec size = choose(large == 0, large, large * square_root(1 + ratio * ratio));
    return real_part(choose((re == infinity) | (im == infinity), infinity, size));
}

/* A part whose factor is exactly zero stays zero, whatever the other factor is. */
INLINE vec exponential(vec x) {
    const vec size = repeat_part(real_exponential(x), 0), angle = repeat_part(x, 1);
    const vec turn = choose(real_lanes(), shifted_sine(angle, 1), shifted_sine(angle, 0));
    const truths vanishes = repeat_part(x, 0) == (real)-__builtin_inf();
    return choose(turn == 0, turn, choose(vanishes, size, size * turn));
}
#else
INLINE vec absolute(vec x) { return without_sign(x); }
INLINE vec exponential(vec x) { return real_exponential(x); }
#endif
