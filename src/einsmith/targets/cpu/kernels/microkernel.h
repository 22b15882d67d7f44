/* The GEMM microkernel, whose tile is MR rows by NV vectors of columns, and its macrokernel.
 *
 * B comes packed. A is read one element at a time at `row offset + K offset`, which serves a
 * packed copy and the tensor itself alike. A complex product is two real ones: B's vectors come in
 * pairs, b and i * b, for the real and the imaginary part of A.
 *
 * A file before this one says where finished sums go, with `destination` and `write_back`.
 */
#include "kernels/prefetch.h"

enum { STEPS_PER_BURST = 32 };

/* One block of rows times one block of columns, over one block of K. */
typedef struct {
    const char *a;
    const int64_t *a_rows, *a_steps;
    const vec *b;
    int64_t b_pitch, kc;
    int64_t unrolled_kc; /* This is a multiple of 4, and 0 unless A is packed. */

    destination to;
    prefetcher ahead;
} product;

/* Adds one step of K: the elements of A at `a_offset`, times B's vectors at `b_offset`. */
INLINE void multiply_step(const int mr, const int nv, const char *const a[], int64_t a_offset,
                          const char *const b[], int64_t b_offset, vec sums[]) {
    UNROLL for (int part = 0; part < PARTS; part++) {
        vec columns[MAX_NV];
        UNROLL for (int v = 0; v < nv; v++) {
            const vec *column = (const vec *)(b[v] + b_offset) + part;
            columns[v] = *column;
            prefetch_vector(column + 5);
        }
        UNROLL for (int r = 0; r < mr; r++) {
            vec element = splat_real(READ_AS(real, a[r] + a_offset + part * REAL_BYTES));
            UNROLL for (int v = 0; v < nv; v++) {
                vec *sum = &sums[v * mr + r];
                /* An element that is used once is best broadcast by the multiply-add itself. */
                *sum =
                    nv == 1 ? *sum + element * columns[v] : add_product(*sum, element, columns[v]);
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
                              sums);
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
                          at * (PARTS * VECTOR_BYTES / 8), sums);
            at += 8;
            OPAQUE(at);
        } while (at < end);
    }
}

INLINE void microkernel(const int mr, const int nv, product *job, const char *const a[],
                        int64_t row, int64_t first_vector) {
    vec sums[MAX_MR * MAX_NV];
    UNROLL for (int at = 0; at < mr * nv; at++) sums[at] = (vec){0};
    const char *b[MAX_NV];
    UNROLL for (int v = 0; v < nv; v++) {
        b[v] = (const char *)(job->b + (first_vector + v) * job->b_pitch);
        OPAQUE(b[v]);
    }
    const bool is_largest = nv > 1 && (mr == MAX_MR || (mr + 1) * nv > ACCUMULATORS);
    if (is_largest) multiply_packed_steps(mr, nv, job, a, b, sums);
    multiply_listed_steps(mr, nv, job, a, b, is_largest ? job->unrolled_kc : 0, sums);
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

/* EACH_MICROKERNEL lists the tiles that are wanted. */
#define DEFINE_MICROKERNEL(name, mr, nv)                                                           \
    static void name##_##mr##x##nv(product *job, const strip *rows, const strip *columns) {        \
        microkernel_loops(mr, nv, job, rows, columns);                                             \
    }
#define LIST_MICROKERNEL(name, mr, nv) [mr][nv] = name##_##mr##x##nv,

typedef void microkernel_function(product *job, const strip *rows, const strip *columns);

EACH_MICROKERNEL(DEFINE_MICROKERNEL, microkernels)
static microkernel_function *const microkernels[MAX_MR + 1][MAX_NV + 1] = {
    EACH_MICROKERNEL(LIST_MICROKERNEL, microkernels)};

/* Multiplies all rows by the tiles of columns numbered from `first` up to `end`. */
INLINE void macrokernel(product *job, const tiling *rows, const tiling *columns, int64_t first,
                        int64_t end) {
    for (const strip *r = rows->strips; r < rows->strips + 2 && r->count; r++) {
        int64_t before = 0;
        for (const strip *c = columns->strips; c < columns->strips + 2; before += c->count, c++) {
            int64_t from = first > before ? first - before : 0,
                    to = smaller(end - before, c->count);
            if (from < to)
                microkernels[r->size][c->size](
                    job, r, &(strip){c->first + from * c->size, to - from, c->size});
        }
    }
}
