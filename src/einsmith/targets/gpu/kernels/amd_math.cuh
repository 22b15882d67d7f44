/* The few functions that an expression needs, since ROCm's device library may be absent. */

template <class T> DEVICE T magnitude(T x) { return x <= 0 ? 0 - x : x; }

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

template <class T> DEVICE T real_exponential(T x) {
    int n;
    const T fraction = 1 + reduced_exponential(x, n);
    return times_power_of_two(fraction, n);
}

template <class T> DEVICE T real_tanh(T x) {
    int n;
    const T rest = reduced_exponential(-2 * magnitude(x), n), power = times_power_of_two(T(1), n);
    const T less_one = rest * power + (power - 1), size = magnitude(less_one / (less_one + 2));
    return x < 0 ? -size : size;
}

/* Returns erfc(z) for z >= 0. The formulas are Abramowitz and Stegun's; that for floats errs
 * by 1.5e-7. */
template <class T> DEVICE T upper_tail(T z) {
    const T bell = real_exponential(-z * z), root_of_pi = 1.7724538509055160;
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

template <class T> DEVICE T real_root(T x) {
    if constexpr (sizeof(T) == 4) return __builtin_sqrtf(x);
    else return __builtin_sqrt(x);
}

/* The logarithm of a positive, finite x is `twos` * ln 2 + the result + `error`. It is the series
 * of 2 atanh(s), where s = (m - 1) / (m + 1) for the mantissa m. */
DEVICE double reduced_logarithm(double x, int &twos, double &error) {
    const bool is_subnormal = x < 0x1p-1022;
    const long long bits = reinterpret<long long>(is_subnormal ? x * 0x1p52 : x);
    const long long n = (bits - reinterpret<long long>(0.7071067811865476)) >> 52;
    const double less_one = reinterpret<double>(bits - n * (1ll << 52)) - 1;
    const double s = less_one / (less_one + 2);
    double series = 0;
    UNROLL for (int term = 23; term > 1; term -= 2) series = (series + 2.0 / term) * (s * s);
    const double result = 2 * s + s * series;
    twos = (int)n - 52 * is_subnormal;
    error = (2 * s - result) + s * series + (1 - s) * __builtin_fma(-s, less_one, less_one - 2 * s);
    return result;
}

template <class T> DEVICE T real_logarithm(T x) {
    if (!(x > 0 && x < __builtin_inf()))
        return x < 0 ? __builtin_nan("") : x == 0 ? -1 / (x * x) : x;
    int twos;
    double error;
    const double rest = reduced_logarithm(x, twos, error);
    return T(twos * (355.0 / 512) + (rest + (error - twos * 2.1219444005469058e-4)));
}

/* The exponent y ln x is kept as a sum of two doubles. The special cases are those of C's pow. */
template <class T> DEVICE T real_power(T x, T y) {
    const double size = magnitude(x), rough = y * real_logarithm(size);
    const bool is_whole = y == __builtin_rint(y);
    const bool is_odd = is_whole && y / 2 != __builtin_rint(y / 2);
    if (y == 0 || x == 1 || (x == -1 && is_whole)) return is_odd ? x : 1;
    if (x < 0 && size < __builtin_inf() && !is_whole) return __builtin_nan("");
    double result = real_exponential(rough);
    if (-746 < rough && rough < 709.78) { /* The result is finite. */
        int twos;
        double error;
        const double rest = reduced_logarithm(size, twos, error);
        const double coarse = twos * 0x1.62e42fefp-1, high = coarse + rest;
        const double low = (coarse - high) + rest + error + twos * 0x1.473de6af278edp-34;
        const double exponent = __builtin_fma(y, high, y * low);
        result = real_exponential(exponent);
        result += result * (__builtin_fma(y, high, -exponent) + y * low);
    }
    return T(is_odd && __builtin_signbit(x) ? -result : result);
}

/* Returns what is left of a finite x >= 0.75 after the nearest whole number of right angles. As in
 * Payne and Hanek's method, only the bits of 1 / (2 pi) that reach the fraction are multiplied. */
DEVICE double reduced_angle(double x, int &quadrant) {
    static constexpr unsigned long long TURNS[] = {0,
                                                   0x28be60db9391054a,
                                                   0x7f09d5f47d4d3770,
                                                   0x36d8a5664f10e410,
                                                   0x7f9458eaf7aef158,
                                                   0x6dc91b8e909374b8,
                                                   0x01924bba82746487,
                                                   0x3f877ac72c4a69cf,
                                                   0xba208d7d4baed121,
                                                   0x3a671c09ad17df90,
                                                   0x4e64758e60d4ce7d,
                                                   0x272117e2ef7e4a0e,
                                                   0xc7fe25fff7816603,
                                                   0xfbcbc462d6829b47,
                                                   0xdb4d9fb3c9f2c26d,
                                                   0xd3d18fd9a797fa8b,
                                                   0x5d49eeb1faf97c5e,
                                                   0xcf41ce7de294a4ba,
                                                   0x9afed7ec47e35742,
                                                   0x1580cc11bf1edaea};
    const unsigned long long bits = reinterpret<unsigned long long>(x);
    const unsigned __int128 mantissa = (bits & ((1ull << 52) - 1)) | 1ull << 52;
    const int first = (int)(bits >> 52) - 1075 + 64, word = first / 64, shift = first % 64;
    unsigned __int128 parts[3];
    UNROLL for (int at = 0; at < 3; at++) {
        parts[at] =
            mantissa * (TURNS[word + at] << shift | TURNS[word + at + 1] >> 1 >> (63 - shift));
    }
    const unsigned __int128 turn = (parts[0] << 64) + parts[1] + (parts[2] >> 64);
    const long long high = (long long)(turn >> 62);
    quadrant = (int)(turn >> 126) + (high < 0);
    return ((double)high + (double)(unsigned long long)(turn << 2) * 0x1p-64)
        * 0x1.921fb54442d18p-64;
}

/* Returns sin(x + quarters * pi / 2), by Taylor's series about the nearest multiple of pi / 2. */
template <class T> DEVICE T shifted_sine(T x, int quarters) {
    if (!(magnitude(x) < __builtin_inf())) return x - x;
    int quadrant = 0;
    const T rest =
        magnitude(x) < T(0.75) ? x : T(reduced_angle(magnitude(x), quadrant) * (x < 0 ? -1 : 1));
    quadrant = quarters + (x < 0 ? -quadrant : quadrant);
    T series = 1;
    UNROLL for (int term = sizeof(T) == 4 ? 10 : 16; term > 0; term -= 2) {
        series = 1
            - series * rest * rest
                * (quadrant & 1 ? T(1) / (term * (term - 1)) : T(1) / (term * (term + 1)));
    }
    return (quadrant & 1 ? series : series * rest) * (quadrant & 2 ? -1 : 1);
}
