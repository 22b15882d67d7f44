/* Padding: a kernel reads a slab of its operand, copied with zeros around it. */

/* Fills axis `d` of a slab from `first` to `end`, and all that is inside. `from` is the array's
 * element at which those axes are 0, or NULL where an outer axis has left the array. */
static void es_fill(char *to, const char *from, const es_axis *axes, int d, int64_t first,
                    int64_t end) {
    const es_axis x = axes[d];
    if (d > 0) {
        for (int64_t i = first; i < end; i++) {
            const bool exists = from && es_inside(x.start + i, x.extent);
            es_fill(to + i * x.pitch, exists ? from + (x.start + i) * x.stride : NULL, axes, d - 1,
                    0, axes[d - 1].length);
        }
        return;
    }
    const int64_t low = from ? es_smaller(end, es_larger(first, -x.start)) : end,
                  high = es_larger(low, es_smaller(end, x.extent - x.start));
    if (low > first) memset(to + first * x.pitch, 0, (low - first) * x.pitch);
    if (high > low)
        memcpy(to + low * x.pitch, from + (x.start + low) * x.pitch, (high - low) * x.pitch);
    if (end > high) memset(to + high * x.pitch, 0, (end - high) * x.pitch);
}

/* `axes` has the fastest first, along which both are dense. Returns NULL if `array` is. */
static const void *es_pad(es_state *state, void *slab, const void *array, int64_t bytes,
                          es_axis *axes, int rank) {
    for (int d = 0; d < rank; d++) bytes *= es_larger(axes[d].length, 0);
    if (state->is_measuring || !array || !bytes) return array ? slab : NULL;
    while (rank > 1 && !axes->start && axes->length == axes->extent
           && axes[1].pitch == axes[1].stride)
        axes++, rank--; /* whole rows are one element of the next axis */

    int shared = rank - 1; /* threads share out the outermost axis that is long enough */
    const int threads = (int)es_smaller(es_threads_for(bytes / 4.0, state), es_threads_now());
    while (shared > 0 && axes[shared].length == 1) shared--;
    const char *from = array;
    for (int d = shared + 1; d < rank && from; d++)
        from =
            es_inside(axes[d].start, axes[d].extent) ? from + axes[d].start * axes[d].stride : NULL;
    const int64_t length = axes[shared].length;
    ES_PRAGMA(omp parallel for num_threads(threads) if (threads > 1))
    for (int t = 0; t < threads; t++)
        es_fill(slab, from, axes, shared, length * t / threads, length * (t + 1) / threads);
    return slab;
}
