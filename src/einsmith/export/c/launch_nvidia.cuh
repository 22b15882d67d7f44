/* Launches a kernel. */
template <class Kernel>
static void es_launch(Kernel kernel, int64_t blocks, int threads, int shared_bytes,
                      void **parameters, es_state *state) {
    if (state->error || blocks < 1) return;
    state->error = blocks > INT32_MAX
        ? cudaErrorInvalidValue
        : cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes);
    if (state->error) return;
    state->error =
        cudaLaunchKernel(kernel, (int)blocks, threads, parameters, shared_bytes, es_stream(state));
}
