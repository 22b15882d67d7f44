/* The tile for Arm's matrix instructions, which multiply two rows by two columns over eight bytes.
 *
 * The panels' steps are zipped in pairs. A vector of sums is a 2 x 2 block, a row after a row.
 */

#define FIRST_ROWS 0, 1, 4, 5
#define SECOND_ROWS 2, 3, 6, 7
#define ROWS_FIRST_HALVES 0, 0, 2, 2
#define ROWS_SECOND_HALVES 1, 1, 3, 3
#define COLUMNS_FIRST_HALVES 0, 2, 0, 2
#define COLUMNS_SECOND_HALVES 1, 3, 1, 3

INLINE vec accumulate_block(vec sum, vec a, vec b) {
    if (HAS_INSTRUCTION) return accumulate(sum, a, b);
    sum = plain_accumulate(sum, SHUFFLE(a, a, ROWS_FIRST_HALVES),
                           SHUFFLE(b, b, COLUMNS_FIRST_HALVES));
    return plain_accumulate(sum, SHUFFLE(a, a, ROWS_SECOND_HALVES),
                            SHUFFLE(b, b, COLUMNS_SECOND_HALVES));
}

INLINE void multiply_tile(const int mr, const int nv, product *job, const vec *a,
                          int64_t first_vector, vec tile[][MAX_NV][LANES]) {
    const int64_t a_pitch = job->a_pitch, b_pitch = job->b_pitch, kc = job->kc;
    const vec *b = panel_of_b(job, first_vector);
    const int height = 2 * mr, width = 2 * nv; /* These count blocks. */
    vec sums[4 * TALLEST_TILE * MAX_NV];
    UNROLL for (int at = 0; at < height * width; at++) sums[at] = EMPTY_SUM;
    for (int64_t k = 0; k < kc;) {
        prefetch_some(&job->ahead);
        for (const int64_t end = smaller(k + STEPS_PER_BURST, kc); k < end; k += 2) {
            vec columns[2 * MAX_NV];
            UNROLL for (int j = 0; j < width; j++) columns[j] = b[j / 2 * b_pitch + k + j % 2];
            UNROLL for (int i = 0; i < height; i++) {
                const vec rows = a[i / 2 * a_pitch + k + i % 2];
                UNROLL for (int j = 0; j < width; j++) {
                    sums[i * width + j] = accumulate_block(sums[i * width + j], rows, columns[j]);
                }
            }
        }
    }
    UNROLL for (int at = 0; at < height * nv; at++) {
        vec *rows = &tile[at / nv / 2][at % nv][at / nv % 2 * 2];
        rows[0] = SHUFFLE(sums[2 * at], sums[2 * at + 1], FIRST_ROWS);
        rows[1] = SHUFFLE(sums[2 * at], sums[2 * at + 1], SECOND_ROWS);
    }
}

#include "kernels/tiles/whole_vectors.h"
