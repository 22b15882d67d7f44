"""The GEMM kernel, which runs a contraction as blocked matrix products."""
