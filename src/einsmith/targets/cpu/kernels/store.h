/* Store: scales finished sums and writes them in the result's own layout. */
#include "tables.h"

typedef struct {
    scalar alpha, beta;
    bool reads_result; /* with beta = 0 the result is never read, so what it held cannot spread */
    bool is_identity;
} epilogue;

INLINE bool equals(scalar x, real value) {
    return x.part[0] == value && (PARTS == 1 || x.part[PARTS - 1] == 0);
}

INLINE epilogue make_epilogue(const char *alpha_beta) {
    scalar alpha = READ_AS(scalar, alpha_beta), beta = READ_AS(scalar, alpha_beta + SCALAR_BYTES);
    return (epilogue){alpha, beta, !equals(beta, 0), equals(alpha, 1) && equals(beta, 0)};
}

/* Writes slot `s` at `count` steps. `starts_piece` says which of the steps are adjacent. */
NOINLINE void store_slot(const epilogue *finish, char *result, const slots *lanes, int64_t s,
                         const int64_t *step_offsets, const bool *starts_piece, int count,
                         vec *sums) {
    const slot at = lanes->at[s];
    const int64_t *offsets = lanes->patterns[at.pattern];
    result += at.start;
    if (!finish->is_identity) {
        for (int i = 0; i < count; i++) {
            sums[i] = scale(sums[i], finish->alpha);
            if (!finish->reads_result) continue;
            const char *row = result + step_offsets[i];
            vec old = at.kind == WHOLE ? load(C_TYPE, row)
                : at.kind == PARTIAL   ? load_first(C_TYPE, row, at.width)
                                       : gather(C_TYPE, row, offsets);
            sums[i] += scale(old, finish->beta);
            /* Lanes that the slot before has too must be added to only once. */
            for (int part = 0; part < at.repeated * PARTS; part++) sums[i][part] = old[part];
        }
    }
    if (at.kind == WHOLE) {
        for (int i = 0; i < count; i++) store(result + step_offsets[i], sums[i]);
    } else if (at.kind == PARTIAL) {
        for (int i = 0; i < count; i++) store_first(result + step_offsets[i], sums[i], at.width);
    } else {
        const bool transposes = is_native(C_TYPE) && at.width == LANES;
        for (int i = 0; i < count;) {
            if (transposes && i + PIECE_LANES <= count && starts_piece[i]) {
                vec rows[PIECE_LANES];
                UNROLL for (int row = 0; row < PIECE_LANES; row++) rows[row] = sums[i + row];
                scatter_transposed(result + step_offsets[i], offsets, rows);
                i += PIECE_LANES;
            } else {
                scatter(result + step_offsets[i], offsets, sums[i]);
                i++;
            }
        }
    }
}

NOINLINE void store_element(const epilogue *finish, char *at, scalar sum) {
    vec_parts value = {scale(splat(sum), finish->alpha)};
    if (finish->reads_result) value.whole += scale(splat(read_element(C_TYPE, at)), finish->beta);
    write_result(at, value.lanes[0]);
}
