"""The CPU target: SIMD kernels in C, with a folder for each kernel family."""
