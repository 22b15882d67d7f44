/* Launches a kernel. HIP counts a grid's threads in 32 bits. */
template <class Kernel>
static void es_launch(Kernel kernel, int64_t blocks, int threads, int shared_bytes,
                      void **parameters, es_state *state) {
    if (state->error || blocks < 1) return;
    state->error = blocks * threads > UINT32_MAX
        ? hipErrorInvalidValue
        : hipLaunchKernel((const void *)kernel, dim3((unsigned)blocks), dim3(threads), parameters,
                          shared_bytes, es_stream(state));
}
