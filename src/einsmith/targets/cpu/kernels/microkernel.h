/* The GEMM microkernel, whose tile is MR rows by NV vectors of columns, and its macrokernel.
 *
 * Files before this one have its arithmetic, and say where finished sums go, with `destination` and
 * `write_back`. B comes packed. The tile's own file defines `microkernel_loops`.
 */
#include "kernels/prefetch.h"

enum { STEPS_PER_BURST = 32 };

/* One block of rows times one block of columns, over one block of K. */
typedef struct {
    const char *a;
    const int64_t *a_rows, *a_steps;
    const int64_t *first_rows; /* Each packed vector of A starts at this row. */
    const vec *b;
    int64_t a_pitch, b_pitch, kc;
    int64_t unrolled_kc; /* This is a multiple of 4, and 0 unless A is packed. */
    bool is_plain;       /* The blocks hold values that the instruction would get wrong. */

    destination to;
    prefetcher ahead;
} product;

INLINE const vec *panel_of_b(const product *job, int64_t s) { return job->b + s * job->b_pitch; }

/* A lane of several values is moved as an integer, since it may look like a signalling NaN. */
INLINE vec splat_lane(const char *at) {
    return PER_LANE > 1 ? (vec)((words){0} + READ_AS(int32_t, at)) : splat_real(READ_AS(real, at));
}

/* Works out a tile of up to MAX_MR rows by the plain loop. */
NOINLINE void multiply_plainly(const product *job, const int64_t rows[], int mr,
                               int64_t first_vector, int nv, vec tile[]) {
    const char *a[MAX_MR];
    UNROLL for (int r = 0; r < MAX_MR; r++) a[r] = job->a + rows[smaller(r, mr - 1)];
    for (int v = 0; v < nv; v++) {
        const vec *b = panel_of_b(job, first_vector + v);
        vec sums[MAX_MR];
        UNROLL for (int r = 0; r < MAX_MR; r++) sums[r] = EMPTY_SUM;
        for (int64_t k = 0; k < job->kc; k++) {
            UNROLL for (int r = 0; r < MAX_MR; r++) {
                sums[r] = plain_accumulate(sums[r], splat_lane(a[r] + job->a_steps[k]), b[k]);
            }
        }
        UNROLL for (int r = 0; r < MAX_MR; r++) {
            if (r < mr) tile[v * mr + r] = sums[r];
        }
    }
}

#include "tile.h"

/* EACH_MICROKERNEL lists the tiles that are wanted. */
#define DEFINE_MICROKERNEL(name, mr, nv)                                                           \
    static void name##_##mr##x##nv(product *job, const strip *rows, const strip *columns) {        \
        microkernel_loops(mr, nv, job, rows, columns);                                             \
    }
#define LIST_MICROKERNEL(name, mr, nv) [mr][nv] = name##_##mr##x##nv,

typedef void microkernel_function(product *job, const strip *rows, const strip *columns);
typedef microkernel_function *microkernel_set[MAX_MR + 1][MAX_NV + 1];

EACH_MICROKERNEL(DEFINE_MICROKERNEL, microkernels)
static const microkernel_set microkernels = {EACH_MICROKERNEL(LIST_MICROKERNEL, microkernels)};

/* Multiplies all rows by the tiles of columns numbered from `first` up to `end`. */
INLINE void macrokernel(const microkernel_set *table, product *job, const tiling *rows,
                        const tiling *columns, int64_t first, int64_t end) {
    for (const strip *r = rows->strips; r < rows->strips + 2 && r->count; r++) {
        int64_t before = 0;
        for (const strip *c = columns->strips; c < columns->strips + 2; before += c->count, c++) {
            int64_t from = first > before ? first - before : 0,
                    to = smaller(end - before, c->count);
            if (from < to)
                (*table)[r->size][c->size](job, r,
                                           &(strip){c->first + from * c->size, to - from, c->size});
        }
    }
}
