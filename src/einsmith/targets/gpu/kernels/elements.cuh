/* Elements and short vectors of them: conversions, arithmetic, loads and stores. */

enum { A, B, C }; /* the tensors of C = alpha * A B + beta * C */

enum class Instruction { FMA, MMA_FLOAT64, MMA_TF32, MMA_16_BIT, MMA_8_BIT, WGMMA, MFMA };

/* How a tile reaches shared memory. */
enum class Copy {
    ASYNC,     /* aligned vectors, with no stop on the way */
    REGISTERS, /* aligned vectors that are converted or scattered on the way, or single elements */
    SHIFTED,   /* 16 bytes of narrow elements at any address, cut out of two aligned vectors */
    TMA,       /* boxes of a tensor, by Hopper's Tensor Memory Accelerator */
};

/* How the elements of a thread's vector lie in a tensor. */
enum class Spacing { ADJACENT, SAME, STRIDED };

template <class Real> struct alignas(2 * sizeof(Real)) Complex {
    Real re, im;
};

template <class T, int COUNT> struct Vector {
    T at[COUNT];
};

template <class T, class U> constexpr bool is_same = false;
template <class T> constexpr bool is_same<T, T> = true;
template <class T> constexpr bool is_complex = false;
template <class Real> constexpr bool is_complex<Complex<Real>> = true;
template <class T> constexpr bool is_16_bit_float = is_same<T, Half> || is_same<T, BFloat16>;

template <bool, class First, class> struct Conditional {
    using Type = First;
};
template <class First, class Second> struct Conditional<false, First, Second> {
    using Type = Second;
};
template <bool IS_FIRST, class First, class Second>
using Either = typename Conditional<IS_FIRST, First, Second>::Type;

template <class T> DEVICE T smaller(T x, T y) { return x < y ? x : y; }
template <class T> DEVICE T larger(T x, T y) { return x < y ? y : x; }

/* Chooses between values. `?:` on two elements would choose an address, and force them to memory.
 */
template <class T> DEVICE T either(bool is_first, T first, T second) {
    return is_first ? first : second;
}

template <class To, class From> DEVICE To reinterpret(const From &from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

template <class To, class From> DEVICE To convert(From x) {
    if constexpr (is_same<To, From>) return x;
    else if constexpr (is_16_bit_float<From>) return convert<To>(widen(x));
    else if constexpr (is_16_bit_float<To>) return {(unsigned short)round_pair(To{}, x, 0)};
    else if constexpr (is_complex<From>) return {decltype(To::re)(x.re), decltype(To::re)(x.im)};
    else if constexpr (is_complex<To>) return {decltype(To::re)(x), 0};
    else return To(x);
}

template <class To, class From, int COUNT>
DEVICE Vector<To, COUNT> convert_each(const Vector<From, COUNT> &from) {
    if constexpr (is_16_bit_float<To> && is_same<From, float> && COUNT % 2 == 0) {
        Vector<unsigned, COUNT / 2> pairs;
        UNROLL for (int i = 0; i < COUNT / 2; i++) {
            pairs.at[i] = round_pair(To{}, from.at[2 * i], from.at[2 * i + 1]);
        }
        return reinterpret<Vector<To, COUNT>>(pairs);
    } else {
        Vector<To, COUNT> to;
        UNROLL for (int i = 0; i < COUNT; i++) to.at[i] = convert<To>(from.at[i]);
        return to;
    }
}

template <int COUNT, class T> DEVICE Vector<T, COUNT> load(const T *from) {
    if constexpr (COUNT == 1) return {{*from}};
    else
        return reinterpret<Vector<T, COUNT>>(
            Bits<COUNT * sizeof(T)>(*(const Bits<COUNT * sizeof(T)> *)from));
}

template <class T, int COUNT> DEVICE void store(T *to, const Vector<T, COUNT> &values) {
    if constexpr (COUNT == 1) *to = values.at[0];
    else *(Bits<sizeof values> *)to = reinterpret<Bits<sizeof values>>(values);
}

template <Spacing SPACING, int COUNT, class T, class Stride>
DEVICE Vector<T, COUNT> gather(const T *from, Stride stride) {
    if constexpr (SPACING == Spacing::ADJACENT) {
        return load<COUNT>(from);
    } else {
        Vector<T, COUNT> values;
        UNROLL for (int v = 0; v < COUNT; v++) values.at[v] =
            from[SPACING == Spacing::SAME ? 0 : v * stride];
        return values;
    }
}

template <class T> DEVICE T add(T x, T y) {
    if constexpr (is_complex<T>) return {x.re + y.re, x.im + y.im};
    else return T(x + y); /* Booleans sum by `or`. */
}

template <class T> DEVICE T multiply_add(T x, T y, T sum) {
    if constexpr (is_complex<T>)
        return {sum.re + x.re * y.re - x.im * y.im, sum.im + x.re * y.im + x.im * y.re};
    else return T(sum + x * y);
}

/* A real factor skips the cross terms, where 0 * inf would make a NaN. */
template <class T> DEVICE T scale(T x, T factor) {
    if constexpr (is_same<T, bool>) return x && factor;
    else if constexpr (!is_complex<T>) return x * factor;
    else if (factor.im == 0) return {x.re * factor.re, x.im * factor.re};
    else return multiply_add(x, factor, T{});
}

template <class T> DEVICE T conjugate_if(bool conjugates, T x) {
    if constexpr (is_complex<T>) return {x.re, conjugates ? -x.im : x.im};
    else return x;
}
