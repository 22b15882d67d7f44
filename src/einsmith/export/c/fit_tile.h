/* The code may be built for fewer registers than were planned for. */
INLINE void fit_tile(int64_t *mr, int64_t *nv) {
    while (!tile_kernels[1][*nv]) --*nv;
    while (!tile_kernels[*mr][*nv]) --*mr;
}
