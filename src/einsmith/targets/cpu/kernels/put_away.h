/* The packed kernel's sums go to scratch memory between blocks of depth, and then to C. */
#include "store.h"

typedef struct {
    vec *partials; /* sums so far, in the order in which tiles are visited */
    bool resumes, finishes;

    char *c;
    const steps *c_rows;
    const slots *c_columns;
    epilogue finish;
    bool stores_directly, bypasses_cache;

    vec finished[MAX_NV * MAX_MR];
} destination;

/* Writes `finished`, for any tile that cannot go straight from its registers. */
NOINLINE void store_tile(destination *to, int mr, int nv, int64_t row, int64_t first_slot) {
    const int64_t *row_offsets = to->c_rows->offsets + row;
    const slot *columns = to->c_columns->at + first_slot;
    if (to->bypasses_cache) {
        for (int r = 0; r < mr; r++) {
            char *c = to->c + row_offsets[r];
            for (int v = 0; v < nv; v++)
                store_past_cache(c + columns[v].start, to->finished[v * mr + r]);
        }
        return;
    }
    for (int v = 0; v < nv; v++) {
        if (HAS_EPILOGUE && mr == MAX_MR) {
            store_rows(MAX_MR, &to->finish, to->c, to->c_columns, first_slot + v, to->c_rows, row,
                       to->finished + v * mr);
            continue;
        }
        store_slot(&to->finish, to->c, to->c_columns, first_slot + v, row_offsets, row, mr,
                   to->finished + v * mr);
    }
}

/* Keeps a tile's sums for the next block of depth, or writes them to C after the last. */
INLINE void put_away(const int mr, const int nv, destination *to, int64_t row, int64_t first_slot,
                     vec sums[]) {
    vec *partials = to->partials;
    to->partials += mr * nv;
    if (to->resumes) {
        UNROLL for (int at = 0; at < mr * nv; at++) sums[at] += partials[at];
    }
    const slot *columns = to->c_columns->at + first_slot;
    /* Short tiles leave seams to store_tile, which keeps the first compile quick. */
    const bool takes_seams = PARTIAL_IS_PLAIN && mr > MAX_MR - 2;
    const int direct = takes_seams ? columns->direct : columns->plain;
    if (is_native(C_TYPE) && to->stores_directly && direct >= nv) {
        const int64_t *row_offsets = to->c_rows->offsets + row;
        char *c[MAX_NV];
        int widths[MAX_NV];
        UNROLL for (int v = 0; v < nv; v++) {
            c[v] = to->c + columns[v].start;
            widths[v] = takes_seams && columns[v].seam ? columns[v].seam : columns[v].width;
        }
        UNROLL for (int r = 0; r < mr; r++) {
            const int64_t offset = row_offsets[r];
            UNROLL for (int v = 0; v < nv; v++) {
                store_plain(c[v] + offset, sums[v * mr + r], widths[v]);
            }
        }
        if (!takes_seams || columns->plain >= nv) return;
        UNROLL for (int v = 0; v < nv; v++) {
            const int seam = columns[v].seam;
            if (!seam) continue;
            const int64_t gap = gap_at_seam(to->c_columns->patterns[columns[v].pattern], seam);
            UNROLL for (int r = 0; r < mr; r++) {
                store_past_seam(c[v] + row_offsets[r], sums[v * mr + r], seam, gap);
            }
        }
        return;
    }
    vec *kept = to->finishes ? to->finished : partials;
    UNROLL for (int at = 0; at < mr * nv; at++) kept[at] = sums[at];
    if (to->finishes) store_tile(to, mr, nv, row, first_slot);
}
