/* The tile that broadcasts one lane of A for each row, and so may have any number of rows.
 *
 * A is read at `row offset + K offset`, which serves a packed copy and the tensor itself alike. A
 * complex product is two real ones: B's vectors come in pairs, b and i * b, for the real and the
 * imaginary part of A.
 */

/* Adds one step of K: the elements of A at `a_offset`, times B's vectors at `b_offset`. */
INLINE void multiply_step(const int mr, const int nv, const char *const a[], int64_t a_offset,
                          const char *const b[], int64_t b_offset, vec sums[],
                          const bool is_short) {
    /* An element that is used once is best broadcast by the multiply-add itself. In the loop of a
     * short sum, the compiler's own choice of registers needs fewer moves. */
    const bool is_plain = (nv == 1 || (is_short && PARTS == 1)) && !ARRANGES_PANELS;
    UNROLL for (int part = 0; part < PARTS; part++) {
        vec columns[MAX_NV];
        UNROLL for (int v = 0; v < nv; v++) {
            const vec *column = (const vec *)(b[v] + b_offset) + part;
            columns[v] = *column;
            prefetch_vector(column + 5);
        }
        UNROLL for (int r = 0; r < mr; r++) {
            vec element = splat_lane(a[r] + a_offset + part * REAL_BYTES);
            UNROLL for (int v = 0; v < nv; v++) {
                vec *sum = &sums[v * mr + r];
                if (is_plain) *sum = plain_accumulate(*sum, element, columns[v]);
                else *sum = accumulate(*sum, element, columns[v]);
            }
        }
    }
}

/* A shared core runs out of issue slots first, so the largest tiles also have this loop, which
 * is unrolled and needs no table of K. It leaves `b` at the next step. */
INLINE void multiply_packed_steps(const int mr, const int nv, product *job, const char *const a[],
                                  const char *b[], vec sums[]) {
    enum { STEPS = 4 / PARTS };
    for (int64_t offset = 0; offset < job->unrolled_kc * VECTOR_BYTES;) {
        prefetch_some(&job->ahead);
        const int64_t end =
            smaller(offset + STEPS_PER_BURST * VECTOR_BYTES, job->unrolled_kc * VECTOR_BYTES);
        do {
            UNROLL for (int i = 0; i < STEPS; i++) {
                multiply_step(mr, nv, a, offset + i * VECTOR_BYTES, b, i * PARTS * VECTOR_BYTES,
                              sums, false);
            }
            UNROLL for (int v = 0; v < nv; v++) {
                b[v] += STEPS * PARTS * VECTOR_BYTES;
                OPAQUE(b[v]);
            }
            offset += STEPS * VECTOR_BYTES;
            OPAQUE(offset);
        } while (offset < end);
    }
}

/* `at` counts bytes of the table of K, so that one register indexes both that and B. */
INLINE void multiply_listed_steps(const int mr, const int nv, product *job, const char *const a[],
                                  const char *const b[], int64_t first, vec sums[]) {
    const char *k_offsets = (const char *)(job->a_steps + first);
    for (int64_t at = 0; at < (job->kc - first) * 8;) {
        prefetch_some(&job->ahead);
        const int64_t end = smaller(at + STEPS_PER_BURST * 8, (job->kc - first) * 8);
        do {
            multiply_step(mr, nv, a, READ_AS(int64_t, k_offsets + at), b,
                          at * (PARTS * VECTOR_BYTES / 8), sums, false);
            at += 8;
            OPAQUE(at);
        } while (at < end);
    }
}

INLINE void microkernel(const int mr, const int nv, product *job, const char *const a[],
                        int64_t row, int64_t first_vector) {
    vec sums[MAX_MR * MAX_NV];
    UNROLL for (int at = 0; at < mr * nv; at++) sums[at] = EMPTY_SUM;
    const char *b[MAX_NV];
    UNROLL for (int v = 0; v < nv; v++) {
        b[v] = (const char *)panel_of_b(job, first_vector + v);
        OPAQUE(b[v]);
    }
    const bool is_largest = nv > 1 && (mr == MAX_MR || (mr + 1) * nv > ACCUMULATORS);
    if (HAS_PLAIN_TILE && job->is_plain) {
        vec plain[MAX_MR * MAX_NV];
        multiply_plainly(job, job->a_rows + row, mr, first_vector, nv, plain);
        UNROLL for (int at = 0; at < mr * nv; at++) sums[at] = plain[at];
    } else {
        if (is_largest) multiply_packed_steps(mr, nv, job, a, b, sums);
        multiply_listed_steps(mr, nv, job, a, b, is_largest ? job->unrolled_kc : 0, sums);
    }
#if ARRANGES_PANELS
    UNROLL for (int at = 0; at < mr * nv; at++) {
        sums[at] = finish(sums[at], a[at % mr], panel_of_b(job, first_vector + at / mr), job->kc);
    }
#endif
    write_back(mr, nv, &job->to, row, first_vector, sums);
}

/* A tile's rows of A stay in L1 while the columns of B stream past them from L2. */
INLINE void microkernel_loops(const int mr, const int nv, product *job, const strip *rows,
                              const strip *columns) {
    for (int64_t row = rows->first; row < rows->first + rows->count * mr; row += mr) {
        const char *a[MAX_MR];
        UNROLL for (int r = 0; r < mr; r++) {
            a[r] = job->a + job->a_rows[row + r];
            OPAQUE(a[r]);
        }
        for (int64_t s = columns->first; s < columns->first + columns->count * nv; s += nv)
            microkernel(mr, nv, job, a, row, s);
    }
}
