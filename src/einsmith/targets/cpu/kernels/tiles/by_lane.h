/* The tile that loads a whole vector of A, and multiplies B by each of its lanes, as Arm's can. */

INLINE void multiply_tile(const int mr, const int nv, product *job, const vec *a,
                          int64_t first_vector, vec tile[][MAX_NV][LANES]) {
    const int64_t a_pitch = job->a_pitch, b_pitch = job->b_pitch, kc = job->kc;
    const vec *b = panel_of_b(job, first_vector);
    vec sums[TALLEST_TILE * MAX_NV * LANES];
    UNROLL for (int at = 0; at < mr * nv * LANES; at++) sums[at] = EMPTY_SUM;
    for (int64_t k = 0; k < kc;) {
        prefetch_some(&job->ahead);
        for (const int64_t end = smaller(k + STEPS_PER_BURST, kc); k < end; k++) {
            UNROLL for (int part = 0; part < PARTS; part++) {
                vec columns[MAX_NV];
                UNROLL for (int v = 0; v < nv; v++) columns[v] = b[v * b_pitch + k * PARTS + part];
                UNROLL for (int i = 0; i < mr; i++) {
                    const vec rows = a[i * a_pitch + k];
                    UNROLL for (int at = 0; at < nv * LANES; at++) {
                        vec *sum = &sums[i * nv * LANES + at];
                        *sum = accumulate_lane(*sum, rows, at % LANES * PARTS + part,
                                               columns[at / LANES]);
                    }
                }
            }
        }
    }
    UNROLL for (int at = 0; at < mr * nv * LANES; at++) {
        tile[at / LANES / nv][at / LANES % nv][at % LANES] = sums[at];
    }
}

#include "kernels/tiles/whole_vectors.h"
