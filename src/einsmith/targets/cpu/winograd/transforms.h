/* The transforms of Winograd's minimal filtering along one axis, for vectors of channels.
 *
 * F(m, r) makes m outputs of r taps from n = m + r - 1 products (Lavin and Gray, 2016). It is Toom
 * and Cook's method, transposed: a polynomial is evaluated at n points. These are infinity, 0 if n
 * is even, and pairs p and -p, which share the sums of their even and of their odd powers.
 * Every loop but the last unrolls, and the compiler works out the coefficients.
 */
#include "kernels/tables.h"

enum { MAX_POINTS = 8, MAX_PAIRS = 3 };

/* There is a row for each number of pairs. They are exact in binary, and keep the error small. */
static const double POINTS[MAX_PAIRS + 1][MAX_PAIRS] = {{0}, {1}, {0.625, 1.5}, {1, 2, 0.5}};

INLINE int pairs_of(const int n) { return (n - 1) / 2; }
INLINE int zeros_of(const int n) { return (n - 1) % 2; }

INLINE double raised(double x, const int exponent) {
    double result = 1;
    UNROLL for (int i = 0; i < exponent; i++) result *= x;
    return result;
}

/* Returns the coefficient of y^k in the product of y - p * p over all pairs but one. */
INLINE double coefficient(const int n, const int left_out, const int k) {
    double c[MAX_PAIRS + 2] = {0, 1};
    UNROLL for (int pair = 0; pair < pairs_of(n); pair++) {
        if (pair == left_out) continue;
        UNROLL for (int i = MAX_PAIRS + 1; i > 0; i--) c[i] =
            c[i - 1] - raised(POINTS[pairs_of(n)][pair], 2) * c[i];
    }
    return c[k + 1];
}

/* Weighs every other vector with those coefficients, of which the last is 1. */
INLINE vec weighed(const int n, const int left_out, const vec *in) {
    const int last = pairs_of(n) - (left_out >= 0);
    vec sum = in[2 * last];
    UNROLL for (int k = 0; k < last; k++) sum += (real)coefficient(n, left_out, k) * in[2 * k];
    return sum;
}

/* The products are ordered p, -p for each pair, then 0, and then infinity. */
INLINE void of_data(const int n, const int size, const vec in[], vec out[]) {
    (void)size;
    const vec *shifted = in + zeros_of(n);
    UNROLL for (int pair = 0; pair < pairs_of(n); pair++) {
        const real p = POINTS[pairs_of(n)][pair];
        const vec even = weighed(n, pair, shifted), odd = weighed(n, pair, shifted + 1);
        out[2 * pair] = odd + p * even, out[2 * pair + 1] = odd - p * even;
    }
    if (zeros_of(n)) out[n - 2] = weighed(n, -1, in);
    out[n - 1] = weighed(n, -1, shifted);
}

/* The filter takes the denominators of Lagrange's interpolation. */
INLINE void of_filter(const int n, const int size, const vec in[], vec out[]) {
    UNROLL for (int pair = 0; pair < pairs_of(n); pair++) {
        const double p = POINTS[pairs_of(n)][pair];
        double others = 0;
        UNROLL for (int k = 0; k < pairs_of(n); k++) others +=
            coefficient(n, pair, k) * raised(p, 2 * k);
        const double scale = 1 / (2 * raised(p, 1 + zeros_of(n)) * others);
        vec sums[2] = {(real)scale * in[0], (real)(scale * p) * in[1]};
        UNROLL for (int i = 2; i < size; i++) sums[i % 2] += (real)(scale * raised(p, i)) * in[i];
        out[2 * pair] = sums[0] + sums[1];
        out[2 * pair + 1] = zeros_of(n) ? sums[0] - sums[1] : sums[1] - sums[0];
    }
    if (zeros_of(n)) out[n - 2] = (real)(1 / coefficient(n, -1, 0)) * in[0];
    out[n - 1] = in[size - 1];
}

INLINE void to_result(const int n, const int size, const vec in[], vec out[]) {
    UNROLL for (int pair = 0; pair < pairs_of(n); pair++) {
        const vec plus = in[2 * pair], minus = in[2 * pair + 1];
        const vec parts[2] = {plus + minus, plus - minus};
        UNROLL for (int i = 0; i < size; i++) {
            const vec term = (real)raised(POINTS[pairs_of(n)][pair], i) * parts[i % 2];
            out[i] = pair ? out[i] + term : term;
        }
    }
    if (zeros_of(n)) out[0] += in[n - 2];
    out[size - 1] += in[n - 1];
}

/* A complex number's parts are an axis too. Gauss's product has three points where it had four. */
INLINE void of_parts(const int n, const int size, const vec in[], vec out[]) {
    (void)n, (void)size;
    out[0] = in[0], out[1] = in[1], out[2] = in[0] + in[1];
}

INLINE void of_conjugate(const int n, const int size, const vec in[], vec out[]) {
    of_parts(n, size, (vec[]){in[0], -in[1]}, out);
}

INLINE void to_parts(const int n, const int size, const vec in[], vec out[]) {
    (void)n, (void)size;
    out[0] = in[0] - in[1], out[1] = in[2] - in[0] - in[1];
}

INLINE void copy(const int n, const int size, const vec in[], vec out[]) {
    (void)n, (void)size;
    out[0] = in[0];
}

/* Lines of vectors. `step` leads along a line, and `pitch` to the next one. */
typedef struct {
    vec *at;
    int64_t step, pitch;
} lines;

/* A transform may write over what it reads. */
typedef void transform(lines from, lines to, int64_t count);

#define DEFINE_TRANSFORM(name, n, size, inputs, outputs)                                           \
    static void name##_##n##_##size(lines from, lines to, int64_t count) {                         \
        for (; count > 0; count--, from.at += from.pitch, to.at += to.pitch) {                     \
            vec in[MAX_POINTS], out[MAX_POINTS];                                                   \
            UNROLL for (int i = 0; i < inputs; i++) in[i] = from.at[i * from.step];                \
            name(n, size, in, out);                                                                \
            UNROLL for (int i = 0; i < outputs; i++) to.at[i * to.step] = out[i];                  \
        }                                                                                          \
    }

/* clang-format off */
#define EACH_COUNT(X) X(3) X(4) X(5) X(6) X(7) X(8)
#define EACH_SIZE(X)                                                                               \
    X(3, 2) X(4, 2) X(4, 3) X(5, 2) X(5, 3) X(5, 4) X(6, 2) X(6, 3) X(6, 4) X(6, 5)                \
    X(7, 2) X(7, 3) X(7, 4) X(7, 5) X(7, 6) X(8, 2) X(8, 3) X(8, 4) X(8, 5) X(8, 6) X(8, 7)
/* clang-format on */

#define DEFINE_FOR_DATA(n) DEFINE_TRANSFORM(of_data, n, n, n, n)
#define DEFINE_FOR_OTHERS(n, size)                                                                 \
    DEFINE_TRANSFORM(of_filter, n, size, size, n) DEFINE_TRANSFORM(to_result, n, size, n, size)
#define LIST_FOR_DATA(n) [n][n][A] = of_data_##n##_##n,
#define LIST_FOR_OTHERS(n, size) [n][size] = {NULL, of_filter_##n##_##size, to_result_##n##_##size},

EACH_COUNT(DEFINE_FOR_DATA)
EACH_SIZE(DEFINE_FOR_OTHERS)
DEFINE_TRANSFORM(of_parts, 3, 2, 2, 3)
DEFINE_TRANSFORM(of_conjugate, 3, 2, 2, 3)
DEFINE_TRANSFORM(to_parts, 3, 2, 3, 2)
DEFINE_TRANSFORM(copy, 1, 1, 1, 1)

/* It is indexed by the points, the tensor's values along the axis, and the tensor. */
static transform *const transforms[MAX_POINTS + 1][MAX_POINTS + 1][TENSORS] = {
    [1][1] = {copy_1_1, copy_1_1, copy_1_1}, EACH_COUNT(LIST_FOR_DATA) EACH_SIZE(LIST_FOR_OTHERS)};
