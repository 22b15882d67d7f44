/* The GEMM kernel's sums go to scratch memory between blocks of K, and then to C. */
#include "kernels/epilogue.h"

typedef struct {
    vec *partials; /* These are the sums so far, in the order in which tiles are visited. */
    bool resumes, is_last_k;

    char *c;
    const steps *c_rows;
    const vector_table *c_columns;
    epilogue_args epilogue;
    bool stores_directly, non_temporal;

    vec totals[MAX_NV * MAX_MR];
} destination;

/* Writes `totals`, for any tile that cannot go straight from its registers. */
NOINLINE void store_tile(destination *to, int mr, int nv, int64_t row, int64_t first_vector) {
    const int64_t *row_offsets = to->c_rows->offsets + row;
    const vector_ref *columns = to->c_columns->at + first_vector;
    if (to->non_temporal) {
        for (int r = 0; r < mr; r++) {
            char *c = to->c + row_offsets[r];
            for (int v = 0; v < nv; v++)
                store_non_temporal(c + columns[v].start, to->totals[v * mr + r]);
        }
        return;
    }
    if (!is_native(C_TYPE) && to->stores_directly
        && (STORES_WHOLE || are_all(WHOLE, columns, nv))) {
        for (int r = 0; r < mr; r++) {
            char *c = to->c + row_offsets[r];
            for (int v = 0; v < nv; v++) store(c + columns[v].start, to->totals[v * mr + r]);
        }
        return;
    }
    for (int v = 0; v < nv; v++) {
        if (HAS_EPILOGUE && mr == MAX_MR) {
            store_rows(MAX_MR, &to->epilogue, to->c, to->c_columns, first_vector + v, to->c_rows,
                       row, to->totals + v * mr);
            continue;
        }
        store_vector(&to->epilogue, to->c, to->c_columns, first_vector + v, row_offsets, row, mr,
                     to->totals + v * mr);
    }
}

/* Keeps a tile's sums for the next block of K, or writes them to C after the last. */
INLINE void write_back(const int mr, const int nv, destination *to, int64_t row,
                       int64_t first_vector, vec sums[]) {
    vec *partials = to->partials;
    to->partials += mr * nv;
    if (to->resumes) {
        UNROLL for (int at = 0; at < mr * nv; at++) sums[at] = add_sums(sums[at], partials[at]);
    }
    const vector_ref *columns = to->c_columns->at + first_vector;
    /* Short tiles leave split vectors to store_tile, which keeps the first compile quick. */
    const bool takes_splits = PARTIAL_IS_PLAIN && SCATTERS && mr > MAX_MR - 2;
    const int direct = takes_splits ? columns->direct : columns->plain;
    const bool is_direct =
        is_native(C_TYPE) && to->stores_directly && (STORES_WHOLE || direct >= nv);
    if (is_direct && to->is_last_k) {
        const int64_t *row_offsets = to->c_rows->offsets + row;
        char *c[MAX_NV];
        int widths[MAX_NV];
        UNROLL for (int v = 0; v < nv; v++) {
            c[v] = to->c + columns[v].start;
            widths[v] = takes_splits && columns[v].split ? columns[v].split : columns[v].width;
        }
        UNROLL for (int r = 0; r < mr; r++) {
            const int64_t offset = row_offsets[r];
            UNROLL for (int v = 0; v < nv; v++) {
                store_plain(c[v] + offset, sums[v * mr + r], widths[v]);
            }
        }
        if (!takes_splits || columns->plain >= nv) return;
        UNROLL for (int v = 0; v < nv; v++) {
            const int split = columns[v].split;
            if (!split) continue;
            const int64_t gap = gap_at_split(to->c_columns->patterns[columns[v].pattern], split);
            UNROLL for (int r = 0; r < mr; r++) {
                store_after_split(c[v] + row_offsets[r], sums[v * mr + r], split, gap);
            }
        }
        return;
    }
    const bool stores_later = !is_direct && to->is_last_k;
    vec *kept = stores_later ? to->totals : partials;
    UNROLL for (int at = 0; at < mr * nv; at++) kept[at] = sums[at];
    if (stores_later) store_tile(to, mr, nv, row, first_vector);
}
