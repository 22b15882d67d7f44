"""Lists and ranks tunables for MISA, AMD's generator of implicit-GEMM convolutions."""
