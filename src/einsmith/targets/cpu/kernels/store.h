/* Store: scales finished sums and writes them in the result's own layout. */
#include "call.h"
#include "tables.h"

/* `EPILOGUE` is the preamble's expression in `total` and `extras`, and in the bits of `absent`. If
 * it IS_LIGHT, it is short enough to be repeated for each of a tile's rows. */
#ifdef EPILOGUE
#include "functions.h"
#define HAS_EPILOGUE true
#else
#define EPILOGUE total
#define HAS_EPILOGUE false
#define IS_LIGHT true
#endif

/* The block at hand of a tensor that the epilogue reads. */
typedef struct {
    const char *origin;
    const slots *lanes;
    const int64_t *steps;
    bool varies; /* from step to step */
} extra;

INLINE extra make_extra(const char *origin, const slots *lanes, const steps *others) {
    return (extra){origin, lanes, others->offsets, others->varies};
}

typedef struct {
    scalar alpha, beta;
    bool reads_result; /* with beta = 0 the result is never read, so what it held cannot spread */
    bool is_identity, is_unscaled;
    int64_t absent;
    extra extras[EXTRAS + 1];
} epilogue;

INLINE bool equals(scalar x, real value) {
    return x.part[0] == value && (PARTS == 1 || x.part[PARTS - 1] == 0);
}

INLINE epilogue make_epilogue(const arrays *data) {
    const scalar alpha = READ_AS(scalar, data->alpha_beta),
                 beta = READ_AS(scalar, data->alpha_beta + SCALAR_BYTES);
    const bool is_unscaled = equals(alpha, 1) && equals(beta, 0);
    return (epilogue){alpha,       beta,         !equals(beta, 0), is_unscaled && !HAS_EPILOGUE,
                      is_unscaled, data->absent, {{0}}};
}

INLINE vec finish_sum(vec total, const vec extras[], int64_t absent) {
    return (void)extras, (void)total, (void)absent, EPILOGUE;
}

/* One slot of a tensor that the epilogue reads, copied to where no store can seem to change it. */
typedef struct {
    const char *start;
    const int64_t *steps, *pattern;
    slot at;
    bool is_uniform;
} extra_slot;

INLINE vec load_extra(element_type type, const extra_slot *x, int step) {
    const char *start = x->start + x->steps[step];
    if (x->is_uniform) return splat(read_element(type, start));
    return load_slot(type, start, x->at, x->pattern);
}

/* The epilogue of slot `s`, at `count` steps from `first` on. */
INLINE void finish_slot(const epilogue *finish, int64_t s, int64_t first, int count, vec *sums) {
    extra_slot read[EXTRAS + 1];
    vec extras[EXTRAS + 1];
    const int64_t absent = finish->absent;
    bool vary = false;
    UNROLL for (int e = 0; e < EXTRAS; e++) {
        const extra *x = &finish->extras[e];
        const slot at = x->lanes->at[s];
        read[e] = (extra_slot){x->origin + at.start, x->steps + first,
                               x->lanes->patterns[at.pattern], at, x->lanes->is_uniform};
        extras[e] = load_extra(type_of(TENSORS + e), &read[e], 0);
        vary |= x->varies;
    }
    for (int i = 0; i < count; i++) {
        UNROLL for (int e = 0; e < EXTRAS; e++) {
            if (vary) extras[e] = load_extra(type_of(TENSORS + e), &read[e], i);
        }
        sums[i] = finish_sum(sums[i], extras, absent);
    }
}

INLINE void store_seamed(char *start, vec value, int seam, const int64_t offsets[LANES]) {
    store_first(start, value, seam);
    store_past_seam(start, value, seam, gap_at_seam(offsets, seam));
}

/* Rows that are adjacent in memory go together, by a transpose. */
INLINE void scatter_rows(char *result, const int64_t lanes[LANES], const int64_t *row_offsets,
                         int count, const vec *sums) {
    for (int i = 0, adjacent; i < count; i += adjacent) {
        const int most =
            is_native(C_TYPE) || is_vector_half(C_TYPE) ? (int)smaller(count - i, PIECE_LANES) : 1;
        for (adjacent = 1; adjacent < most; adjacent++) {
            if (row_offsets[i + adjacent] != row_offsets[i] + adjacent * bytes_of(C_TYPE)) break;
        }
        if (!(PARTIAL_IS_PLAIN && is_native(C_TYPE)) && adjacent < PIECE_LANES) adjacent = 1;
        vec rows[PIECE_LANES];
        UNROLL for (int row = 0; row < PIECE_LANES; row++) rows[row] =
            sums[i + (row < adjacent) * row];
        char *start = result + row_offsets[i];
        if (adjacent == 1) scatter(start, lanes, sums[i]);
        else if (adjacent == PIECE_LANES) scatter_transposed(start, lanes, PIECE_LANES, rows);
        else if (PARTIAL_IS_PLAIN) scatter_transposed(start, lanes, adjacent, rows);
    }
}

/* Writes slot `s` at `count` steps from `first` on. */
NOINLINE void store_slot(const epilogue *finish, char *result, const slots *lanes, int64_t s,
                         const int64_t *step_offsets, int64_t first, int count, vec *sums) {
    const slot at = lanes->at[s];
    const int64_t *offsets = lanes->patterns[at.pattern];
    result += at.start;
    if (HAS_EPILOGUE) finish_slot(finish, s, first, count, sums);
    if (finish->reads_result && is_native(C_TYPE) && at.plain && !at.repeated) {
        const scalar alpha = finish->alpha, beta = finish->beta;
        for (int i = 0; i < count; i++) {
            char *row = result + step_offsets[i];
            const vec old = load_plain(C_TYPE, row, at.width);
            store_plain(row, scale(sums[i], alpha) + scale(old, beta), at.width);
        }
        return;
    }
    if (!finish->is_unscaled) {
        for (int i = 0; i < count; i++) {
            sums[i] = scale(sums[i], finish->alpha);
            if (!finish->reads_result) continue;
            const vec old = load_slot(C_TYPE, result + step_offsets[i], at, offsets);
            sums[i] += scale(old, finish->beta);
            /* Lanes that the slot before has too must be added to only once. */
            for (int part = 0; part < at.repeated * PARTS; part++) sums[i][part] = old[part];
        }
    }
    if (at.kind == WHOLE) {
        for (int i = 0; i < count; i++) store(result + step_offsets[i], sums[i]);
    } else if (at.kind == PARTIAL) {
        for (int i = 0; i < count; i++) store_first(result + step_offsets[i], sums[i], at.width);
    } else if (PARTIAL_IS_PLAIN && at.seam) {
        for (int i = 0; i < count; i++)
            store_seamed(result + step_offsets[i], sums[i], at.seam, offsets);
    } else if (PARTIAL_IS_PLAIN && lanes->alternates) {
        for (int i = 0; i < count; i++)
            store_alternate(result + step_offsets[i], sums[i], at.width);
    } else if (moves_in_pieces(C_TYPE, at)) {
        for (int i = 0; i < count; i++) scatter_pieces(result + step_offsets[i], offsets, sums[i]);
    } else {
        scatter_rows(result, offsets, step_offsets, count, sums);
    }
}

/* The same for sums in registers, from which they go straight to a plain slot. */
INLINE void store_rows(const int count, const epilogue *finish, char *result, const slots *lanes,
                       int64_t s, const steps *rows, int64_t first, vec sums[]) {
    const slot at = lanes->at[s];
    const int64_t *offsets = rows->offsets + first;
    bool is_direct = is_native(C_TYPE) && IS_LIGHT && finish->is_unscaled && at.plain;
    vec extras[EXTRAS + 1];
    UNROLL for (int e = 0; e < EXTRAS; e++) {
        const extra *x = &finish->extras[e];
        const slot own = x->lanes->at[s];
        if (x->varies || !(own.plain || x->lanes->is_uniform)) is_direct = false;
        else if (x->lanes->is_uniform)
            extras[e] = splat(read_element(type_of(TENSORS + e), x->origin + own.start));
        else extras[e] = load_plain(type_of(TENSORS + e), x->origin + own.start, own.width);
    }
    if (is_direct && !(HAS_EPILOGUE && finish->absent)) {
        UNROLL for (int i = 0; i < count; i++) {
            store_plain(result + at.start + offsets[i], finish_sum(sums[i], extras, 0), at.width);
        }
    } else {
        vec kept[MAX_MR];
        UNROLL for (int i = 0; i < count; i++) kept[i] = sums[i];
        store_slot(finish, result, lanes, s, offsets, first, count, kept);
    }
}

NOINLINE void store_element(const epilogue *finish, char *at, int64_t step, scalar sum) {
    vec extras[EXTRAS + 1];
    UNROLL for (int e = 0; e < EXTRAS; e++) {
        const extra *x = &finish->extras[e];
        extras[e] = splat(read_element(type_of(TENSORS + e), x->origin + x->steps[step]));
    }
    vec_parts value = {scale(finish_sum(splat(sum), extras, finish->absent), finish->alpha)};
    if (finish->reads_result) value.whole += scale(splat(read_element(C_TYPE, at)), finish->beta);
    write_result(at, value.lanes[0]);
}
