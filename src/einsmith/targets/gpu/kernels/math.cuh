/* The few functions that an expression needs, from CUDA's library. */

template <class T> DEVICE T magnitude(T x) { return fabs(x); }
template <class T> DEVICE T real_exponential(T x) { return exp(x); }
template <class T> DEVICE T real_tanh(T x) { return tanh(x); }
template <class T> DEVICE T error_complement(T x) { return erfc(x); }
template <class T> DEVICE T real_root(T x) { return sqrt(x); }
template <class T> DEVICE T real_logarithm(T x) { return log(x); }
template <class T> DEVICE T real_power(T x, T y) { return pow(x, y); }
template <class T> DEVICE T shifted_sine(T x, int quarters) { return quarters ? cos(x) : sin(x); }
