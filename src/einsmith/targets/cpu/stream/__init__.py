"""The streaming kernel, for contractions with too little reuse to repay a GEMM."""
