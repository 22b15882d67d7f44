/* Microkernels for a K so short that the usual ones would spend half their time between tiles.
 *
 * All of K is one burst, and the sums go straight to C. They are added in the same order.
 */

INLINE bool has_short_sums(const product *job) {
    const destination *to = &job->to;
    return job->kc <= STEPS_PER_BURST && !to->resumes && to->is_last_k
        && (to->stores_directly || (HAS_SHORT_EPILOGUE && to->finishes_in_registers))
        && is_native(C_TYPE) && to->c_columns->all_plain;
}

INLINE void short_sums(const int mr, const int nv, product *job, const strip *rows,
                       const strip *columns) {
    const char *const first_a = job->a, *const k_offsets = (const char *)(job->a_steps + job->kc);
    const int64_t pitch = job->b_pitch * VECTOR_BYTES, steps = job->kc, count = columns->count;
    const char *const first_b = (const char *)(panel_of_b(job, columns->first) + steps * PARTS);
    const vector_ref *const first_column = job->to.c_columns->at + columns->first;
    const int64_t *a_rows = job->a_rows + rows->first, *const end = a_rows + rows->count * mr;
    const int64_t *c_rows = job->to.c_rows->offsets + rows->first;
    char *const c = job->to.c;
    for (; a_rows < end; a_rows += mr, c_rows += mr) {
        const char *a[MAX_MR], *b[MAX_NV];
        UNROLL for (int r = 0; r < mr; r++) {
            a[r] = first_a + a_rows[r];
            OPAQUE(a[r]);
        }
        UNROLL for (int v = 0; v < nv; v++) b[v] = first_b + v * pitch;
        const vector_ref *column = first_column, *const last = column + count * nv;
        do {
            prefetch_some(&job->ahead);
            vec sums[MAX_MR * MAX_NV];
            UNROLL for (int at = 0; at < mr * nv; at++) sums[at] = EMPTY_SUM;
            /* Counting up to zero needs no comparison. */
            for (int64_t at = -8 * steps; at; at += 8) {
                multiply_step(mr, nv, a, READ_AS(int64_t, k_offsets + at), b,
                              at * (PARTS * VECTOR_BYTES / 8), sums, true);
#ifdef __clang__
                OPAQUE(at); /* Clang would otherwise spill some of the sums. */
#endif
            }
            if (HAS_SHORT_EPILOGUE && job->to.finishes_in_registers) {
                finish_in_registers(mr, nv, &job->to, a_rows - job->a_rows,
                                    column - job->to.c_columns->at, sums);
            }
            char *to[MAX_NV];
            int widths[MAX_NV];
            UNROLL for (int v = 0; v < nv; v++) {
                to[v] = c + column[v].start, widths[v] = column[v].width;
                b[v] += nv * pitch;
            }
            UNROLL for (int r = 0; r < mr; r++) {
                const int64_t offset = c_rows[r];
                UNROLL for (int v = 0; v < nv; v++) {
                    store_plain(to[v] + offset, sums[v * mr + r], widths[v]);
                }
            }
        } while ((column += nv) < last);
    }
}

/* Small tiles are rare, and would only make the compile longer. */
#define DEFINE_SHORT_MICROKERNEL(name, mr, nv)                                                     \
    static void name##_##mr##x##nv(product *job, const strip *rows, const strip *columns) {        \
        if (is_large_tile(mr, nv)) short_sums(mr, nv, job, rows, columns);                         \
        else microkernels[mr][nv](job, rows, columns);                                             \
    }

EACH_MICROKERNEL(DEFINE_SHORT_MICROKERNEL, short_microkernels)
static const microkernel_set short_microkernels = {
    EACH_MICROKERNEL(LIST_MICROKERNEL, short_microkernels)};
