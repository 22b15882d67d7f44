/* Store: scales finished sums and writes them in the result's own layout. */
#include "tables.h"

/* `EPILOGUE` is the preamble's expression in `total` and `extras`. */
#ifdef EPILOGUE
#include "functions.h"
#define HAS_EPILOGUE true
#else
#define EPILOGUE total
#define HAS_EPILOGUE false
#endif

/* The block at hand of a tensor that the epilogue reads. */
typedef struct {
    const char *origin;
    const slots *lanes;
    const int64_t *steps;
} extra;

typedef struct {
    scalar alpha, beta;
    bool reads_result; /* with beta = 0 the result is never read, so what it held cannot spread */
    bool is_identity, is_unscaled;
    extra extras[EXTRAS + 1];
} epilogue;

INLINE bool equals(scalar x, real value) {
    return x.part[0] == value && (PARTS == 1 || x.part[PARTS - 1] == 0);
}

INLINE epilogue make_epilogue(const char *alpha_beta) {
    scalar alpha = READ_AS(scalar, alpha_beta), beta = READ_AS(scalar, alpha_beta + SCALAR_BYTES);
    const bool is_unscaled = equals(alpha, 1) && equals(beta, 0);
    return (epilogue){alpha, beta, !equals(beta, 0), is_unscaled && !HAS_EPILOGUE, is_unscaled, {{0}}};
}

INLINE vec finish_sum(vec total, const vec extras[]) { return (void)extras, (void)total, EPILOGUE; }

INLINE vec load_slot(element_type type, const char *origin, const slots *lanes, int64_t s) {
    const slot at = lanes->at[s];
    if (lanes->is_uniform) return splat(read_element(type, origin + at.start));
    if (at.kind == WHOLE) return load(type, origin + at.start);
    if (at.kind == PARTIAL) return load_first(type, origin + at.start, at.width);
    return gather(type, origin + at.start, lanes->patterns[at.pattern]);
}

/* The epilogue of slot `s` at one step. */
INLINE vec finish_slot(const epilogue *finish, int64_t s, int64_t step, vec total) {
    vec extras[EXTRAS + 1];
    UNROLL for (int e = 0; e < EXTRAS; e++) {
        const extra *x = &finish->extras[e];
        extras[e] = load_slot(type_of(TENSORS + e), x->origin + x->steps[step], x->lanes, s);
    }
    return finish_sum(total, extras);
}

/* Writes slot `s` at `count` steps from `first` on. `starts_piece` says which are adjacent. */
NOINLINE void store_slot(const epilogue *finish, char *result, const slots *lanes, int64_t s,
                         const int64_t *step_offsets, const bool *starts_piece, int64_t first, int count,
                         vec *sums) {
    const slot at = lanes->at[s];
    const int64_t *offsets = lanes->patterns[at.pattern];
    result += at.start;
    for (int i = 0; HAS_EPILOGUE && i < count; i++) sums[i] = finish_slot(finish, s, first + i, sums[i]);
    if (!finish->is_unscaled) {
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

NOINLINE void store_element(const epilogue *finish, char *at, int64_t step, scalar sum) {
    vec extras[EXTRAS + 1];
    UNROLL for (int e = 0; e < EXTRAS; e++) {
        const extra *x = &finish->extras[e];
        extras[e] = splat(read_element(type_of(TENSORS + e), x->origin + x->steps[step]));
    }
    vec_parts value = {scale(finish_sum(splat(sum), extras), finish->alpha)};
    if (finish->reads_result) value.whole += scale(splat(read_element(C_TYPE, at)), finish->beta);
    write_result(at, value.lanes[0]);
}
