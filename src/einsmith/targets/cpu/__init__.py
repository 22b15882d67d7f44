"""SIMD kernels in C."""
