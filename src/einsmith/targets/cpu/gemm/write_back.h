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
    bool finishes_in_registers; /* A large tile applies the epilogue itself. */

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
        if (HAS_EPILOGUE && IS_LIGHT && mr <= MAX_MR) {
            store_rows(mr, &to->epilogue, to->c, to->c_columns, first_vector + v, to->c_rows, row,
                       to->totals + v * mr);
            continue;
        }
        store_vector(&to->epilogue, to->c, to->c_columns, first_vector + v, row_offsets, row, mr,
                     to->totals + v * mr);
    }
}

/* Such an epilogue is short enough for each large microkernel to have a copy, as a bias is. */
#define HAS_SHORT_EPILOGUE (HAS_EPILOGUE && IS_LIGHT && EXTRAS <= 1)

INLINE bool is_large_tile(const int mr, const int nv) {
    return mr == MAX_MR || (mr < MAX_MR && 3 * mr * nv >= 2 * ACCUMULATORS);
}

INLINE bool can_finish_in_registers(const epilogue_args *epilogue) {
    const vector_table *lanes = epilogue->extras[0].lanes;
    return epilogue->is_unscaled && !epilogue->absent
        && (!EXTRAS || lanes->is_uniform || lanes->all_plain);
}

INLINE void finish_tile(const int mr, const int nv, const bool is_uniform, const extra *x,
                        int64_t row, int64_t first_vector, vec sums[]) {
    UNROLL for (int v = 0; v < nv; v++) {
        UNROLL for (int r = 0; r < mr; r++) {
            vec read[1] = {{0}};
            if (EXTRAS) {
                const vector_ref *at = x->lanes->at + first_vector + v;
                const char *start = x->origin + at->start + x->steps[row + r];
                read[0] = is_uniform ? splat(read_element(type_of(TENSORS), start))
                                     : load_plain(type_of(TENSORS), start, at->width);
            }
            sums[v * mr + r] = apply_epilogue(sums[v * mr + r], read, 0);
        }
    }
}

INLINE void finish_in_registers(const int mr, const int nv, const destination *to, int64_t row,
                                int64_t first_vector, vec sums[]) {
    const extra *x = to->epilogue.extras;
    if (EXTRAS && x->lanes->is_uniform) finish_tile(mr, nv, true, x, row, first_vector, sums);
    else finish_tile(mr, nv, false, x, row, first_vector, sums);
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
    const bool finishes = HAS_SHORT_EPILOGUE && is_large_tile(mr, nv) && to->finishes_in_registers;
    const bool is_direct =
        is_native(C_TYPE) && (to->stores_directly || finishes) && (STORES_WHOLE || direct >= nv);
    if (is_direct && to->is_last_k) {
        if (finishes) finish_in_registers(mr, nv, to, row, first_vector, sums);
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
