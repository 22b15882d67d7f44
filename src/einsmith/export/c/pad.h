/* Threads share a box, which the pad kernel fills. A NULL array reads as zeros. */
static void es_pad(const es_state *state, void *box, const void *array, int64_t bytes,
                   const es_axis *axes, int rank) {
    double cycles = bytes / 4.0;
    for (int d = 0; d < rank; d++) cycles *= es_larger(axes[d].length, 0);
    if (state->is_measuring || !cycles) return;
    const int threads = (int)es_smaller(es_threads_for(cycles, state), es_threads_now());
    ES_PRAGMA(omp parallel for num_threads(threads) if (threads > 1))
    for (int t = 0; t < threads; t++) {
        es_axis own[rank];
        es_fill_part(box, array, bytes, memcpy(own, axes, sizeof own), rank, t, threads);
    }
}
