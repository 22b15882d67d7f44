/* What the sparse and the symmetric kernel share, beside the small kernel's write-back.
 *
 * Their tiles are real. Each part of a complex row has a row of sums, and the two are joined at the
 * end, so a complex B is packed as it is, or not at all.
 */
#include "small/product.h"

enum { REAL_ROWS = TILE_ROWS(MAX_NV), MR = REAL_ROWS / PARTS, PACKED_STEPS = 8 };

/* Returns one vector of a row. `signs` conjugates the row. */
INLINE vec joined(vec sums[][MAX_NV], int row, int v, words signs) {
#if PARTS == 2
    return sums[2 * row][v] + flip_signs(times_i(sums[2 * row + 1][v]), signs);
#else
    return (void)signs, sums[row][v];
#endif
}

/* Packs `count` steps of K of a vector. Its first `lanes` are adjacent, unless it has `offsets`. */
INLINE void pack_steps(vec *to, const char *from, int64_t step, int64_t count,
                       const int64_t *offsets, int lanes) {
    if (!offsets && lanes == LANES) {
        for (int64_t k = 0; k < count; k++) to[k] = load(SUM_TYPE, from + k * step);
    } else if (!offsets) {
        for (int64_t k = 0; k < count; k++) to[k] = load_first(SUM_TYPE, from + k * step, lanes);
    } else if (step == SCALAR_BYTES && count >= PER_LANE128) {
        int64_t own[LANES]; /* A copy can stay in registers. */
        UNROLL for (int lane = 0; lane < LANES; lane++) own[lane] = offsets[lane];
        for (int64_t done = 0; done < count; done += PER_LANE128) {
            const int64_t k = smaller(done, count - PER_LANE128);
            vec rows[PER_LANE128];
            gather_transposed(SUM_TYPE, from + k * SCALAR_BYTES, own, PER_LANE128, rows);
            UNROLL for (int i = 0; i < PER_LANE128; i++) to[k + i] = rows[i];
        }
    } else {
        for (int64_t k = 0; k < count; k++) to[k] = gather(SUM_TYPE, from + k * step, offsets);
    }
}
