/* The code may be built for fewer registers than were planned for. */
INLINE void fit_tile(int64_t *mr, int64_t *nv) {
    while (!microkernels[1][*nv]) --*nv;
    while (!microkernels[*mr][*nv]) --*mr;
}
