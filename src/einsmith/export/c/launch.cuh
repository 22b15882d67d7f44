/* Launching. After a call's first error, nothing more of it is queued. */

ES_INLINE cudaStream_t es_stream(const es_state *state) { return (cudaStream_t)state->stream; }

/* Waits for the stream, and tests a copy of an index array. Returns 0 if it passes. */
template <class Test>
static int es_test_on_host(const int64_t *array, size_t bytes, cudaStream_t stream, Test passes) {
    if (!bytes) return 0;
    int64_t *copy = new int64_t[bytes / sizeof(int64_t)];
    int error = cudaMemcpyAsync(copy, array, bytes, cudaMemcpyDeviceToHost, stream);
    if (!error) error = cudaStreamSynchronize(stream);
    if (!error && !passes(copy)) error = cudaErrorInvalidValue;
    delete[] copy;
    return error;
}

/* Returns a kernel's `Divisor`. An empty axis has no position to divide, so any divisor will do. */
template <class Kernel> static typename Kernel::Divisor es_divisor(int64_t value) {
    using Index = typename Kernel::Index;
    if (value < 2) return {1, 1, 0};
    const int shift = 64 - __builtin_clzll(value - 1);
    const uint64_t multiplier = (((1ull << shift) - value) << 32) / value + 1;
    return {Index(value), Index(int32_t(multiplier)), shift};
}

/* Holds a product's tensors, with zeros for those that are absent. If one factor is, both are zeros,
 * since the other may hold NaN. */
template <int COUNT> struct es_present {
    const void *at[COUNT];
    unsigned char absent = 0; /* as in `Call` */
    void *zeros = nullptr;
    const cudaStream_t stream;

    es_present(const void *const (&tensors)[COUNT], size_t bytes, es_state *state)
        : stream(es_stream(state)) {
        for (int t = 0; t < COUNT; t++) {
            const bool is_absent = t < 2 ? !tensors[0] || !tensors[1] : !tensors[t];
            if (is_absent && !zeros && !state->error) {
                state->error = cudaMallocAsync(&zeros, bytes, stream);
                if (!state->error) state->error = cudaMemsetAsync(zeros, 0, bytes, stream);
            }
            at[t] = is_absent ? zeros : tensors[t];
            absent |= is_absent ? 1 << (t < 2 ? 0 : t - 2) : 0;
        }
    }

    ~es_present() {
        if (zeros) (void)cudaFreeAsync(zeros, stream);
    }
};
