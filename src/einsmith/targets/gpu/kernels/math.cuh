/* The few functions that an epilogue needs, from CUDA's library. */

template <class T> DEVICE T magnitude(T x) { return fabs(x); }
template <class T> DEVICE T exponential(T x) { return exp(x); }
template <class T> DEVICE T hyperbolic_tangent(T x) { return tanh(x); }
template <class T> DEVICE T error_complement(T x) { return erfc(x); }
