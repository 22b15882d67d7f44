/* What an epilogue can do to a sum. Only the four operators take complex numbers. */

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

/* A NaN in either spreads, as in NumPy. */
template <class T> DEVICE T minimum(T x, T y) { return x < y || x != x ? x : y; }
template <class T> DEVICE T maximum(T x, T y) { return x > y || x != x ? x : y; }

template <class T> DEVICE T relu(T x) { return x < 0 ? 0 : x; }

template <class T> DEVICE T sigmoid(T x) { return 1 / (1 + exponential(-x)); }

template <class T> DEVICE T gelu(T x) {
    return x * T(0.5) * error_complement(x * T(-0.7071067811865476));
}
