/* The few functions that an epilogue needs, since ROCm's device library may be absent. */

template <class T> DEVICE T magnitude(T x) { return x < 0 ? -x : x; }

/* exp(x) is 2^n * (1 + the result), by Taylor's series about the nearest multiple of ln 2. */
template <class T> DEVICE T reduced_exponential(T x, int &n) {
    const T limit = sizeof(T) == 4 ? 110 : 750;
    x = x < -limit ? -limit : x > limit ? limit : x;
    n = x == x ? (int)(x * T(1.4426950408889634) + (x < 0 ? T(-0.5) : T(0.5))) : 0;
    const T rest = x - n * T(355.0 / 512) + n * T(2.1219444005469058e-4);
    T series = 1;
    UNROLL for (int term = sizeof(T) == 4 ? 7 : 13; term > 1; term--) {
        series = 1 + series * rest * (T(1) / term);
    }
    return series * rest;
}

/* Two factors let the result be subnormal or infinite. */
template <class T> DEVICE T times_power_of_two(T x, int n) {
    const auto power = [](int n) {
        if constexpr (sizeof(T) == 4) return reinterpret<T>((n + 127u) << 23);
        else return reinterpret<T>((n + 1023ull) << 52);
    };
    return x * power(n / 2) * power(n - n / 2);
}

template <class T> DEVICE T exponential(T x) {
    int n;
    const T fraction = 1 + reduced_exponential(x, n);
    return times_power_of_two(fraction, n);
}

template <class T> DEVICE T hyperbolic_tangent(T x) {
    int n;
    const T rest = reduced_exponential(-2 * magnitude(x), n), power = times_power_of_two(T(1), n);
    const T less_one = rest * power + (power - 1), size = magnitude(less_one / (less_one + 2));
    return x < 0 ? -size : size;
}

/* Returns erfc(z) for z >= 0. The formulas are Abramowitz and Stegun's; that for floats errs
 * by 1.5e-7. */
template <class T> DEVICE T upper_tail(T z) {
    const T bell = exponential(-z * z), root_of_pi = 1.7724538509055160;
    T sum = 0;
    if constexpr (sizeof(T) == 4) { /* 7.1.26 */
        const T t = 1 / (1 + 0.3275911f * z);
        const T factors[] = {1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f,
                             0.254829592f};
        UNROLL for (const T factor : factors) sum = (sum + factor) * t;
        return sum * bell;
    } else if (z < 2) { /* the series 7.1.6 */
        KEEP_LOOP for (int n = 32; n >= 0; n--) sum = 1 + sum * (2 * z * z) / (2 * n + 3);
        return 1 - 2 / root_of_pi * bell * z * sum;
    } else { /* the continued fraction 7.1.14 */
        KEEP_LOOP for (int n = 60; n > 0; n--) sum = n / (2 * (z + sum));
        return bell / root_of_pi / (z + sum);
    }
}

template <class T> DEVICE T error_complement(T x) {
    const T tail = upper_tail(magnitude(x));
    return x < 0 ? 2 - tail : tail;
}
