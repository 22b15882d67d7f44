/* What the tiles share whose rows are whole packed vectors of A. Their MR counts those vectors.
 *
 * The tile's own file defines `multiply_tile`. It leaves the sums of A's `i`-th vector and B's
 * `v`-th in `tile[i][v]`, with a vector for each lane of A.
 */
enum { WRITTEN_ROWS = LANES < MAX_MR ? LANES : MAX_MR };

/* Writes the rows of one vector of A, which leaves out the lanes that repeat another's. */
NOINLINE void write_rows(product *job, int64_t s, int64_t first_vector, int nv,
                         vec tile[MAX_NV][LANES]) {
    const int64_t first = job->first_rows[s], end = job->first_rows[s + 1];
    const int64_t first_lane = (job->a_rows[first] - s * job->a_pitch * VECTOR_BYTES) / LANE_PITCH;
    for (int64_t row = first; row < end;) {
        const int rows = end - row >= WRITTEN_ROWS ? WRITTEN_ROWS : 1;
        for (int v = 0; v < nv; v++) {
            vec *sums = tile[v] + first_lane + (row - first);
            if (HAS_PLAIN_TILE && job->is_plain)
                multiply_plainly(job, job->a_rows + row, rows, first_vector + v, 1, sums);
#if ARRANGES_PANELS
            for (int r = 0; r < rows; r++) {
                sums[r] = finish(sums[r], job->a + job->a_rows[row + r],
                                 panel_of_b(job, first_vector + v), job->kc);
            }
#endif
            if (rows == 1) write_back(1, 1, &job->to, row, first_vector + v, sums);
            else write_back(WRITTEN_ROWS, 1, &job->to, row, first_vector + v, sums);
        }
        row += rows;
    }
}

INLINE void microkernel_loops(const int mr, const int nv, product *job, const strip *rows,
                              const strip *columns) {
    vec tile[TALLEST_TILE][MAX_NV][LANES];
#if TRANSPOSES_A
    claim_registers();
#endif
    for (int64_t i = rows->first; i < rows->first + rows->count * mr; i += mr) {
        const vec *a = (const vec *)job->a + i * job->a_pitch;
        for (int64_t s = columns->first; s < columns->first + columns->count * nv; s += nv) {
            if (!(HAS_PLAIN_TILE && job->is_plain)) multiply_tile(mr, nv, job, a, s, tile);
            for (int at = 0; at < mr; at++) write_rows(job, i + at, s, nv, tile[at]);
        }
    }
#if TRANSPOSES_A
    release_registers();
#endif
}
