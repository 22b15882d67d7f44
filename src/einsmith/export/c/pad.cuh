/* Padding: a kernel reads a copy of its operand that has zeros around it. */
struct Slab {
    char *to;
    const char *from;
    int64_t count;
    int rank;
    es_axis axes[SLAB_RANK]; /* the fastest first */
};

constexpr int PADDING_THREADS = 256;

template <int BYTES> ENTRY void fill_slab(const __grid_constant__ Slab slab) {
    struct alignas(BYTES) Element {
        char bytes[BYTES];
    };
    int64_t rest = (int64_t)block_index() * PADDING_THREADS + thread_index(), to = 0, from = 0;
    bool exists = slab.from;
    if (rest >= slab.count) return;
    for (int d = 0; d < slab.rank; d++) {
        const es_axis &x = slab.axes[d];
        const int64_t at = rest % x.length;
        exists = exists && 0 <= x.start + at && x.start + at < x.extent;
        to += at * x.pitch, from += (x.start + at) * x.stride, rest /= x.length;
    }
    *(Element *)(slab.to + to) = exists ? *(const Element *)(slab.from + from) : Element{};
}

/* A NULL array reads as zeros. */
void es_pad(es_state *state, void *memory, const void *array, int64_t bytes, const es_axis *axes,
            int rank) {
    if (state->is_measuring) return;
    Slab slab = {(char *)memory, (const char *)array, 1, rank, {}};
    for (int d = 0; d < rank; d++) {
        slab.axes[d] = axes[d];
        slab.count *= es_larger(axes[d].length, 0);
    }
    void *parameters[] = {&slab};
    void (*kernel)(Slab) = fill_slab<16>;
    if (bytes == 1) kernel = fill_slab<1>;
    if (bytes == 2) kernel = fill_slab<2>;
    if (bytes == 4) kernel = fill_slab<4>;
    if (bytes == 8) kernel = fill_slab<8>;
    es_launch(kernel, es_divide_up(slab.count, PADDING_THREADS), PADDING_THREADS, 0, parameters,
              state);
}
