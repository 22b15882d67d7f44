/* The direct kernel's two microkernels, and their loops over one block. */
#include "kernels/epilogue.h"
#include "direct/direct_tables.h"

/* One block of outputs. */
typedef struct {
    const tables *tables;
    const lane_tables *lanes;
    const char *copy, *b, *extras[EXTRAS + 1];
    char *c;
    int64_t planes;
    epilogue_args epilogue;
    prefetcher ahead;
} pass;

INLINE vec weight(const bool packs_b, const char *at) {
    return packs_b ? *(const vec *)at : splat_part(B_TYPE, at, 0);
}

INLINE void add_tap(const int mr, const bool packs_b, int64_t pitch, const char *a, const char *b,
                    const tap *at, vec sums[]) {
    const vec shared = weight(packs_b, b + at->b);
    UNROLL for (int r = 0; r < mr; r++) sums[r] += load(SUM_TYPE, a + at->a + r * pitch) * shared;
}

enum { FEW_ROWS = 4 };

INLINE void sum_taps(const int mr, const bool packs_b, const tables *t, const char *a,
                     const char *b, vec sums[MAX_MR]) {
    const int64_t pitch = t->row_pitch;
    /* So few rows would wait for their own last products, so each of three taps has its sums. */
    const int sets = mr <= FEW_ROWS ? 3 : 1;
    vec own[3][MAX_MR];
    UNROLL for (int r = 0; r < mr; r++) own[0][r] = own[1][r] = own[2][r] = (vec){0};
    const tap *at = t->triples;
    for (; at < t->singles; at++) {
        const int64_t apart = packs_b ? VECTOR_BYTES : t->b_steps.offsets[1];
        vec weights[3];
        UNROLL for (int i = 0; i < 3; i++) weights[i] = weight(packs_b, b + at->b + i * apart);
        UNROLL for (int r = 0; r < mr + 2; r++) {
            const vec row = load(SUM_TYPE, a + at->a + r * pitch);
            UNROLL for (int i = 0; i < 3; i++) {
                if (r >= i && r - i < mr)
                    own[i % sets][r - i] = add_product(own[i % sets][r - i], row, weights[i]);
            }
        }
    }
    for (; sets > 1 && t->end - at >= sets; at += sets) {
        UNROLL for (int i = 0; i < sets; i++) add_tap(mr, packs_b, pitch, a, b, at + i, own[i]);
    }
    for (; at < t->end; at++) add_tap(mr, packs_b, pitch, a, b, at, own[0]);
    UNROLL for (int r = 0; r < mr; r++) {
        sums[r] = sets > 1 ? own[0][r] + own[1][r] + own[2][r] : own[0][r];
    }
}

/* Points the epilogue at a plane, and returns the result's. */
INLINE char *enter_plane(pass *job, const axis *planes, int64_t plane) {
    for (int e = 0; e < EXTRAS; e++)
        job->epilogue.extras[e].origin = job->extras[e] + plane * planes->stride[TENSORS + e];
    return job->c + plane * planes->stride[C];
}

/* Computes every vector of `mr` rows, in one plane. */
INLINE void sum_rows(const int mr, const bool packs_b, pass *job, int64_t plane, int64_t row) {
    const tables *t = job->tables;
    const axis *planes = &t->plan->axes[PLANE_AXIS];
    const vector_table *lanes = &job->lanes->c_vectors;
    const char *a = job->copy + plane * t->plane_pitch + row * t->row_pitch;
    const char *b = job->b + plane * planes->stride[B];
    char *c = enter_plane(job, planes, plane);

    for (int64_t s = 0; s < lanes->count; s++) {
        prefetch_some(&job->ahead);
        const vector_ref at = lanes->at[s];
        vec sums[MAX_MR];
        sum_taps(mr, packs_b, t, a + (s * LANES - at.repeated) * REAL_BYTES,
                 b + s * t->b_pitch * VECTOR_BYTES, sums);
        store_rows(mr, &job->epilogue, c, lanes, s, &t->c_rows, row, sums);
    }
}

INLINE void sum_strip(const int mr, pass *job, const strip *rows) {
    for (int64_t plane = 0; plane < job->planes; plane++) {
        for (int64_t row = rows->first; row < rows->first + rows->count * mr; row += mr) {
            if (job->tables->plan->packs_b) sum_rows(mr, true, job, plane, row);
            else sum_rows(mr, false, job, plane, row);
        }
    }
}

/* Where each of a tile's vectors is. They count through a plane, and then through the planes. */
typedef struct {
    int64_t planes[MAX_NV], numbers[MAX_NV];
    const char *a[MAX_NV];
} tile_vectors;

INLINE void sum_channels(const int mr, const int nv, const tables *t, const tile_vectors *at,
                         const char *b, vec totals[]) {
    const int64_t apart = t->plan->axes[ROW_AXIS].stride[B];
    vec sums[MAX_MR * MAX_NV];
    UNROLL for (int i = 0; i < mr * nv; i++) sums[i] = (vec){0};
    for (const tap *each = t->singles; each < t->end; each++) {
        vec shared[MAX_NV];
        UNROLL for (int v = 0; v < nv; v++) shared[v] = load(SUM_TYPE, at->a[v] + each->a);
        UNROLL for (int r = 0; r < mr; r++) {
            const vec own = weight(false, b + each->b + r * apart);
            UNROLL for (int v = 0; v < nv; v++) {
                sums[v * mr + r] = add_product(sums[v * mr + r], own, shared[v]);
            }
        }
    }
    UNROLL for (int i = 0; i < mr * nv; i++) totals[i] = sums[i];
}

#define DEFINE_WIDE(name, mr, nv)                                                                  \
    static void name##_##mr##x##nv(const tables *t, const tile_vectors *at, const char *b,         \
                                   vec sums[]) {                                                   \
        sum_channels(mr, nv, t, at, b, sums);                                                      \
    }
#define LIST_WIDE(name, mr, nv) [mr][nv] = name##_##mr##x##nv,

typedef void wide_function(const tables *t, const tile_vectors *at, const char *b, vec sums[]);

EACH_MICROKERNEL(DEFINE_WIDE, wide_microkernels)
static wide_function *const wide_microkernels[MAX_MR + 1][MAX_NV + 1] = {
    EACH_MICROKERNEL(LIST_WIDE, wide_microkernels)};

/* Computes every row, at `nv` vectors. */
INLINE void sum_all_channels(pass *job, const tiling *rows, const tile_vectors *at, int nv) {
    const tables *t = job->tables;
    const axis *planes = &t->plan->axes[PLANE_AXIS];
    for (const strip *r = rows->strips; r < rows->strips + 2; r++) {
        for (int64_t row = r->first; row < r->first + r->count * r->size; row += r->size) {
            prefetch_some(&job->ahead);
            vec sums[MAX_MR * MAX_NV];
            wide_microkernels[r->size][nv](t, at, job->b + row * t->plan->axes[ROW_AXIS].stride[B],
                                           sums);
            for (int v = 0; v < nv; v++) {
                store_rows((int)r->size, &job->epilogue, enter_plane(job, planes, at->planes[v]),
                           &job->lanes->c_vectors, at->numbers[v], &t->c_rows, row,
                           sums + v * r->size);
            }
        }
    }
}

NOINLINE void sum_block_of_channels(pass *job, const tiling *rows, const tiling *columns) {
    const vector_table *lanes = &job->lanes->c_vectors;
    int64_t plane = 0, s = 0;
    for (const strip *c = columns->strips; c < columns->strips + 2; c++) {
        for (int64_t tile = 0; tile < c->count; tile++) {
            tile_vectors at;
            for (int v = 0; v < c->size; v++) {
                at.planes[v] = plane, at.numbers[v] = s;
                at.a[v] = job->copy + plane * job->tables->plane_pitch
                    + (s * LANES - lanes->at[s].repeated) * REAL_BYTES;
                if (++s == lanes->count) s = 0, plane++;
            }
            sum_all_channels(job, rows, &at, (int)c->size);
        }
    }
}

#define DEFINE_ROWS(name, mr)                                                                      \
    static void name##_##mr(pass *job, const strip *rows) { sum_strip(mr, job, rows); }
#define LIST_ROWS(name, mr) [mr] = name##_##mr,

typedef void row_function(pass *job, const strip *rows);

EACH_HEIGHT(DEFINE_ROWS, row_microkernels)
static row_function *const row_microkernels[] = {EACH_HEIGHT(LIST_ROWS, row_microkernels)};
