"""Tunables for MISA, AMD's generator of implicit-GEMM convolutions in assembly."""
