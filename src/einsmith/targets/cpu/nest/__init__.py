"""Loop nests that are generated for a program, where the library kernels fit it badly."""
