/* What an expression can do to a number. NaNs and infinities come out as they do in NumPy.
 *
 * A function of real numbers takes a complex one's real part, and gives no imaginary one. */

DEVICE double infinite() { return reinterpret<double>(0x7ffull << 52); }

template <class T> DEVICE T constant(double re, double im) {
    if constexpr (is_complex<T>) return convert<T>(Complex<double>{re, im});
    else return T(re);
}

template <class T> DEVICE T zero_if(bool is_absent, T x) { return either(is_absent, T{}, x); }
template <class T> DEVICE T times_real(T x, double factor) {
    return scale(x, constant<T>(factor, 0));
}
template <class T> DEVICE T subtract(T x, T y) { return add(x, times_real(y, -1)); }

template <class T> DEVICE T multiply(T x, T y) {
    if constexpr (is_complex<T>) return {x.re * y.re - x.im * y.im, x.re * y.im + x.im * y.re};
    else return x * y;
}

/* Complex numbers are first divided by the size of y, so that its square cannot overflow. */
template <class T> DEVICE T quotient(T x, T y) {
    if constexpr (is_complex<T>) {
        const auto size = magnitude(y.re) + magnitude(y.im);
        const T unit = {y.re / size, -y.im / size},
                product = multiply(T{x.re / size, x.im / size}, unit);
        const auto square = unit.re * unit.re + unit.im * unit.im;
        return {product.re / square, product.im / square};
    } else {
        return x / y;
    }
}

template <class T> DEVICE T whole_power(T x, int exponent) {
    const int count = exponent < 0 ? -exponent : exponent;
    T result = convert<T>(1), factor = exponent < 0 ? quotient(result, x) : x;
    UNROLL for (int bit = 1; bit <= 16; bit *= 2) {
        if (count & bit) result = count % bit ? multiply(result, factor) : factor;
        factor = multiply(factor, factor);
    }
    return result;
}

template <class T> DEVICE auto real_part(T x) {
    if constexpr (is_complex<T>) return x.re;
    else return x;
}

template <class T> DEVICE T conjugate(T x) { return conjugate_if(true, x); }

template <class T> DEVICE T where(T condition, T x, T y) {
    if constexpr (is_complex<T>) return either(condition.re != 0 || condition.im != 0, x, y);
    else return either(condition != 0, x, y);
}

template <class T> DEVICE T less_than(T x, T y) { return convert<T>(real_part(x) < real_part(y)); }
template <class T> DEVICE T at_most(T x, T y) { return convert<T>(real_part(x) <= real_part(y)); }
template <class T> DEVICE T equal_to(T x, T y) { return convert<T>(real_part(x) == real_part(y)); }
template <class T> DEVICE T unequal_to(T x, T y) {
    return convert<T>(real_part(x) != real_part(y));
}
template <class T> DEVICE T logical_and(T x, T y) {
    return convert<T>(real_part(x) && real_part(y));
}
template <class T> DEVICE T logical_or(T x, T y) {
    return convert<T>(real_part(x) || real_part(y));
}
template <class T> DEVICE T greater_than(T x, T y) { return less_than(y, x); }
template <class T> DEVICE T at_least(T x, T y) { return at_most(y, x); }

/* A NaN in either spreads. */
template <class T> DEVICE T minimum(T x, T y) {
    const auto first = real_part(x), second = real_part(y);
    return convert<T>(first < second || first != first ? first : second);
}

template <class T> DEVICE T maximum(T x, T y) {
    const auto first = real_part(x), second = real_part(y);
    return convert<T>(first > second || first != first ? first : second);
}

template <class T> DEVICE T relu(T x) { return convert<T>(real_part(x) < 0 ? 0 : real_part(x)); }
template <class T> DEVICE T square_root(T x) { return convert<T>(real_root(real_part(x))); }
template <class T> DEVICE T logarithm(T x) { return convert<T>(real_logarithm(real_part(x))); }
template <class T> DEVICE T sine(T x) { return convert<T>(shifted_sine(real_part(x), 0)); }
template <class T> DEVICE T cosine(T x) { return convert<T>(shifted_sine(real_part(x), 1)); }
template <class T> DEVICE T hyperbolic_tangent(T x) { return convert<T>(real_tanh(real_part(x))); }

template <class T> DEVICE T power(T x, T y) {
    return convert<T>(real_power(real_part(x), real_part(y)));
}

template <class T> DEVICE T sigmoid(T x) {
    return convert<T>(1 / (1 + real_exponential(-real_part(x))));
}

template <class T> DEVICE T silu(T x) {
    return convert<T>(real_part(x) / (1 + real_exponential(-real_part(x))));
}

template <class T> DEVICE T gelu(T x) {
    using Real = decltype(real_part(x));
    const Real value = real_part(x);
    return convert<T>(value * Real(0.5) * error_complement(value * Real(-0.7071067811865476)));
}

/* The smaller part is divided by the larger, so that no square can overflow. */
template <class T> DEVICE T absolute(T x) {
    if constexpr (is_complex<T>) {
        const auto re = magnitude(x.re), im = magnitude(x.im), large = maximum(re, im);
        if (1 / re == 0 || 1 / im == 0) return {1 / re == 0 ? re : im, 0};
        const auto ratio = minimum(re, im) / large;
        return {large == 0 ? large : large * real_root(1 + ratio * ratio), 0};
    } else {
        return magnitude(x);
    }
}

/* A part whose factor is exactly zero stays zero, whatever the other factor is. */
template <class T> DEVICE T exponential(T x) {
    if constexpr (is_complex<T>) {
        const auto size = real_exponential(x.re);
        if (x.im == 0 || (x.re < 0 && 1 / x.re == 0)) return {size, x.im == 0 ? x.im : size};
        return {size * shifted_sine(x.im, 1), size * shifted_sine(x.im, 0)};
    } else {
        return real_exponential(x);
    }
}
