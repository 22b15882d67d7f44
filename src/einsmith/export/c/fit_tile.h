/* The code may be built for fewer registers than were planned for. */
INLINE void fit_tile(int64_t *mr, int64_t *nv) {
    *nv = smaller(*nv, WIDEST_TILE);
    *mr = smaller(*mr, ACCUMULATORS / *nv);
}
