/* Accumulate: the register tile of the packed kernel, MR rows by NV vectors of columns.
 *
 * B comes packed. A is read one element at a time at `row offset + depth offset`, which serves a
 * packed copy and the tensor itself alike. A complex product is two real ones: B's vectors come in
 * pairs, b and i * b, for the real and the imaginary part of A.
 */
#include "prefetch.h"
#include "store.h"

enum { MAX_MR = 8, MAX_NV = 4, STEPS_PER_BURST = 32 };

/* One block of rows times one block of columns, over one block of depth. */
typedef struct {
    const char *a;
    const int64_t *a_rows, *a_depth;
    const vec *b;
    int64_t b_pitch, depth;

    vec *partials; /* sums so far, in the order in which tiles are visited */
    bool resumes, finishes;

    char *c;
    const steps *c_rows;
    const slots *c_columns;
    epilogue finish;

    bool prefetches;
    prefetcher ahead[TENSORS];
} product;

/* Tiles of one size: `count` of them from row or slot `first` on. */
typedef struct {
    int64_t first, count, size;
} strip;

INLINE void accumulate(const int mr, const int nv, product *job, int64_t row, int64_t first_slot,
                       vec sums[MAX_NV][MAX_MR]) {
    const char *a[MAX_MR];
    UNROLL for (int r = 0; r < mr; r++) a[r] = job->a + job->a_rows[row + r];
    const int64_t pitch = job->b_pitch;
    const vec *b = job->b + first_slot * pitch;
    const int64_t *step = job->a_depth, *last = step + job->depth;
    do {
        const int64_t *end = last;
        if (job->prefetches) {
            UNROLL for (int tensor = 0; tensor < TENSORS; tensor++) prefetch_some(&job->ahead[tensor]);
            end = step + smaller(STEPS_PER_BURST, last - step);
        }
        do {
            const int64_t offset = *step;
            UNROLL for (int part = 0; part < PARTS; part++, b++) {
                vec columns[MAX_NV];
                UNROLL for (int v = 0; v < nv; v++) {
                    columns[v] = b[v * pitch];
                    /* A line of B a step: Intel's cores do not fetch that from L2 unasked. */
                    if (VECTOR_BYTES == LINE_BYTES) __builtin_prefetch(b + v * pitch + 4);
                }
                UNROLL for (int r = 0; r < mr; r++) {
                    vec element = splat_real(READ_AS(real, a[r] + offset + part * REAL_BYTES));
                    UNROLL for (int v = 0; v < nv; v++) sums[v][r] += element * columns[v];
                }
            }
        } while (++step < end);
    } while (step < last);
}

INLINE void store_tile(const int mr, const int nv, const product *job, int64_t row, int64_t first_slot,
                       vec sums[MAX_NV][MAX_MR]) {
    const int64_t *row_offsets = job->c_rows->offsets + row;
    const slot *columns = job->c_columns->at + first_slot;
    const bool direct = is_native(C_TYPE) && job->finish.is_identity;
    char *c = job->c;
    vec spilled[MAX_NV][MAX_MR];
    unsigned left = 0;
    UNROLL for (int v = 0; v < nv; v++) {
        const slot at = columns[v];
        if (direct && at.kind == WHOLE) {
            UNROLL for (int r = 0; r < mr; r++) store(c + at.start + row_offsets[r], sums[v][r]);
        } else {
            UNROLL for (int r = 0; r < mr; r++) spilled[v][r] = sums[v][r];
            left |= 1u << v;
        }
    }
    for (; left; left &= left - 1) {
        int v = __builtin_ctz(left);
        store_slot(&job->finish, c, job->c_columns, first_slot + v, row_offsets,
                   job->c_rows->starts_piece + row, mr, spilled[v]);
    }
}

INLINE void multiply_tile(const int mr, const int nv, product *job, int64_t row, int64_t first_slot) {
    vec sums[MAX_NV][MAX_MR];
    UNROLL for (int v = 0; v < nv; v++) {
        UNROLL for (int r = 0; r < mr; r++) sums[v][r] = (vec){0};
    }
    if (job->resumes || !job->finishes) {
        for (int at = 0; at < mr * nv; at += LINE_BYTES / VECTOR_BYTES) __builtin_prefetch(job->partials + at);
    }
    accumulate(mr, nv, job, row, first_slot, sums);

    vec *partials = job->partials;
    if (job->resumes) {
        UNROLL for (int v = 0; v < nv; v++) {
            UNROLL for (int r = 0; r < mr; r++) sums[v][r] += partials[v * mr + r];
        }
        job->partials = partials + mr * nv;
    }
    if (job->finishes) {
        store_tile(mr, nv, job, row, first_slot, sums);
        return;
    }
    UNROLL for (int v = 0; v < nv; v++) {
        UNROLL for (int r = 0; r < mr; r++) partials[v * mr + r] = sums[v][r];
    }
    job->partials = partials + mr * nv;
}

/* A tile's rows of A stay in L1 while the columns of B stream past them from L2. */
INLINE void multiply_tiles(const int mr, const int nv, product *job, const strip *rows, const strip *columns) {
    for (int64_t row = rows->first; row < rows->first + rows->count * mr; row += mr) {
        for (int64_t s = columns->first; s < columns->first + columns->count * nv; s += nv)
            multiply_tile(mr, nv, job, row, s);
    }
}

/* EACH_TILE, from the preamble, lists every tile that fits the registers. */
#define DEFINE_TILE(mr, nv)                                                                       \
    static void multiply_##mr##x##nv(product *job, const strip *rows, const strip *columns) {     \
        multiply_tiles(mr, nv, job, rows, columns);                                               \
    }
#define LIST_TILE(mr, nv) [mr][nv] = multiply_##mr##x##nv,

EACH_TILE(DEFINE_TILE)

static void (*const tile_kernels[MAX_MR + 1][MAX_NV + 1])(product *, const strip *, const strip *) = {
    EACH_TILE(LIST_TILE)
};

/* Covers a count exactly with tiles of two neighbouring sizes, so that no tile is a sliver. */
typedef struct {
    strip strips[2];
    int64_t tiles;
} tiling;

static tiling make_tiling(int64_t count, int64_t largest) {
    int64_t tiles = divide_up(count, largest), size = divide_up(count, tiles);
    int64_t short_tiles = tiles * size - count, long_tiles = tiles - short_tiles;
    return (tiling){{{0, long_tiles, size}, {long_tiles * size, short_tiles, size - 1}}, tiles};
}

INLINE void multiply_block(product *job, const tiling *rows, const tiling *columns) {
    for (const strip *r = rows->strips; r < rows->strips + 2 && r->count; r++) {
        for (const strip *c = columns->strips; c < columns->strips + 2 && c->count; c++)
            tile_kernels[r->size][c->size](job, r, c);
    }
}
