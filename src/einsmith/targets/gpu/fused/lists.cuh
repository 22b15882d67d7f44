/* These templates describe a fused statement's parts to the compiler. */

/* Sends each bit of a number to a place of its own. Where places overlap, they swizzle. */
template <unsigned... PLACES> struct Spread {
    static constexpr int BITS = sizeof...(PLACES);
    static DEVICE unsigned of([[maybe_unused]] unsigned number) {
        unsigned spread = 0;
        ((spread ^= (number & 1) * PLACES, number >>= 1), ...);
        return spread;
    }
};

/* This names one of the call's tensors by number, with the set of indices that it has. */
template <class T, int NUMBER, unsigned INDICES> struct Tensor {
    using Type = T;
    static constexpr int AT = NUMBER;
    static constexpr unsigned SPANS = INDICES;
};

template <class Of, bool REDUCED, bool ADDS> struct Result : Of {
    static constexpr bool IS_REDUCED = REDUCED, ACCUMULATES = ADDS;
};

template <int N> struct Number {
    static constexpr int VALUE = N;
};

template <int END, int FIRST = 0, class Action> DEVICE void for_each(const Action &action) {
    if constexpr (FIRST < END) action(Number<FIRST>{}), for_each<END, FIRST + 1>(action);
}

template <class... Members> struct List {};
template <int N, class Members> struct Nth;
template <int N, class First, class... Rest>
struct Nth<N, List<First, Rest...>> : Nth<N - 1, List<Rest...>> {};
template <class First, class... Rest> struct Nth<0, List<First, Rest...>> {
    using Type = First;
};

/* An absent tensor is read from here. */
__device__ const Complex<double> ZEROS = {};
