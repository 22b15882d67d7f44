/* Applies the epilogue and the scales to finished sums, and writes them in C's own layout. */
#include "kernels/call.h"
#include "kernels/tables.h"

/* The block at hand of a tensor that the epilogue reads. */
typedef struct {
    const char *origin;
    const vector_table *lanes;
    const int64_t *steps;
    bool varies; /* It differs from step to step. */
} extra;

INLINE extra make_extra(const char *origin, const vector_table *lanes, const steps *others) {
    return (extra){origin, lanes, others->offsets, others->varies};
}

typedef struct {
    scalar alpha, beta;
    bool reads_result; /* With beta = 0, C is never read, so a NaN in it cannot spread. */
    bool is_identity, is_unscaled;
    int64_t absent;
    extra extras[EXTRAS + 1];
} epilogue_args;

INLINE bool equals(scalar x, real value) {
    return x.part[0] == value && (PARTS == 1 || x.part[PARTS - 1] == 0);
}

INLINE epilogue_args make_epilogue(const arrays *data) {
    const scalar alpha = READ_AS(scalar, data->alpha_beta),
                 beta = READ_AS(scalar, data->alpha_beta + SCALAR_BYTES);
    const bool is_unscaled = equals(alpha, 1) && equals(beta, 0);
    return (epilogue_args){.alpha = alpha,
                           .beta = beta,
                           .reads_result = !equals(beta, 0),
                           .is_identity = is_unscaled && !HAS_EPILOGUE,
                           .is_unscaled = is_unscaled,
                           .absent = data->absent};
}

INLINE vec apply_epilogue(vec total, const vec extras[], int64_t absent) {
    (void)extras, (void)total, (void)absent;
    return EPILOGUE;
}

/* One vector of a tensor that the epilogue reads. No store can seem to change this copy. */
typedef struct {
    const char *start;
    const int64_t *steps, *pattern;
    vector_ref at;
    bool is_uniform;
} extra_vector;

INLINE extra_vector extra_vector_at(const extra *x, int64_t s, int64_t first) {
    const vector_ref at = x->lanes->at[s];
    return (extra_vector){x->origin + at.start, x->steps + first, x->lanes->patterns[at.pattern],
                          at, x->lanes->is_uniform};
}

INLINE vec load_extra(element_type type, const extra_vector *x, int step) {
    const char *start = x->start + x->steps[step];
    if (x->is_uniform) return splat(read_element(type, start));
    return load_vector(type, start, x->at, x->pattern);
}

/* Applies the epilogue to vector `s`, at `count` steps from `first` on. */
INLINE void apply_epilogue_to_steps(const epilogue_args *epilogue, int64_t s, int64_t first,
                                    int count, vec *sums) {
    extra_vector read[EXTRAS + 1];
    vec extras[EXTRAS + 1];
    const int64_t absent = epilogue->absent;
    bool vary = false;
    UNROLL for (int e = 0; e < EXTRAS; e++) {
        read[e] = extra_vector_at(&epilogue->extras[e], s, first);
        extras[e] = load_extra(type_of(TENSORS + e), &read[e], 0);
        vary |= epilogue->extras[e].varies;
    }
    for (int i = 0; i < count; i++) {
        UNROLL for (int e = 0; e < EXTRAS; e++) {
            if (vary) extras[e] = load_extra(type_of(TENSORS + e), &read[e], i);
        }
        sums[i] = apply_epilogue(sums[i], extras, absent);
    }
}

INLINE void store_split(char *start, vec value, int split, const int64_t offsets[LANES]) {
    store_first(start, value, split);
    store_after_split(start, value, split, gap_at_split(offsets, split));
}

/* Rows that are adjacent in memory go together, by a transpose. */
INLINE void scatter_rows(char *result, const int64_t lanes[LANES], const int64_t *row_offsets,
                         int count, const vec *sums) {
    for (int i = 0, adjacent; i < count; i += adjacent) {
        const int most =
            is_native(C_TYPE) || is_vector_half(C_TYPE) ? (int)smaller(count - i, PER_LANE128) : 1;
        for (adjacent = 1; adjacent < most; adjacent++) {
            if (row_offsets[i + adjacent] != row_offsets[i] + adjacent * bytes_of(C_TYPE)) break;
        }
        if (!(PARTIAL_IS_PLAIN && is_native(C_TYPE)) && adjacent < PER_LANE128) adjacent = 1;
        vec rows[PER_LANE128];
        UNROLL for (int row = 0; row < PER_LANE128; row++) rows[row] =
            sums[i + (row < adjacent) * row];
        char *start = result + row_offsets[i];
        if (adjacent == 1) scatter(start, lanes, sums[i]);
        else if (adjacent == PER_LANE128) scatter_transposed(start, lanes, PER_LANE128, rows);
        else if (PARTIAL_IS_PLAIN) scatter_transposed(start, lanes, adjacent, rows);
    }
}

/* Writes vector `s` at `count` steps from `first` on. */
NOINLINE void store_vector(const epilogue_args *epilogue, char *result, const vector_table *lanes,
                           int64_t s, const int64_t *step_offsets, int64_t first, int count,
                           vec *sums) {
    const vector_ref at = lanes->at[s];
    const int64_t *offsets = lanes->patterns[at.pattern];
    result += at.start;
    if (HAS_EPILOGUE) apply_epilogue_to_steps(epilogue, s, first, count, sums);
    if (epilogue->reads_result && is_native(C_TYPE) && (STORES_WHOLE || at.plain) && !at.repeated) {
        const scalar alpha = epilogue->alpha, beta = epilogue->beta;
        for (int i = 0; i < count; i++) {
            char *row = result + step_offsets[i];
            const vec old = load_plain(C_TYPE, row, at.width);
            store_plain(row, scale(sums[i], alpha) + scale(old, beta), at.width);
        }
        return;
    }
    if (!epilogue->is_unscaled) {
        for (int i = 0; i < count; i++) {
            sums[i] = scale(sums[i], epilogue->alpha);
            if (!epilogue->reads_result) continue;
            const vec old = load_vector(C_TYPE, result + step_offsets[i], at, offsets);
            sums[i] += scale(old, epilogue->beta);
            /* Lanes that the vector before has too must be added to only once. */
            for (int part = 0; part < at.repeated * PARTS; part++) sums[i][part] = old[part];
        }
    }
    if (stores_whole(at)) {
        for (int i = 0; i < count; i++) store(result + step_offsets[i], sums[i]);
    } else if (stores_partial(at)) {
        for (int i = 0; i < count; i++) store_first(result + step_offsets[i], sums[i], at.width);
    } else if (PARTIAL_IS_PLAIN && at.split) {
        for (int i = 0; i < count; i++)
            store_split(result + step_offsets[i], sums[i], at.split, offsets);
    } else if (PARTIAL_IS_PLAIN && lanes->alternates) {
        for (int i = 0; i < count; i++)
            store_alternate(result + step_offsets[i], sums[i], at.width);
    } else if (moves_by_lane128(C_TYPE, at)) {
        for (int i = 0; i < count; i++)
            scatter_by_lane128(result + step_offsets[i], offsets, sums[i]);
    } else {
        scatter_rows(result, offsets, step_offsets, count, sums);
    }
}

/* Does what store_vector does for up to MAX_MR steps, and in one pass where the vector is plain. */
INLINE void store_rows(const int count, const epilogue_args *epilogue, char *result,
                       const vector_table *lanes, int64_t s, const steps *rows, int64_t first,
                       vec sums[]) {
    const vector_ref at = lanes->at[s];
    const int64_t *offsets = rows->offsets + first;
    /* An epilogue that IS_LIGHT is short enough to be repeated for each row. */
    bool is_direct =
        is_native(C_TYPE) && IS_LIGHT && epilogue->is_unscaled && (STORES_WHOLE || at.plain);
    extra_vector read[EXTRAS + 1];
    vec extras[EXTRAS + 1];
    bool vary = false;
    UNROLL for (int e = 0; e < EXTRAS; e++) {
        read[e] = extra_vector_at(&epilogue->extras[e], s, first);
        if (!read[e].is_uniform && !read[e].at.plain) is_direct = false;
        vary |= epilogue->extras[e].varies;
    }
    if (is_direct && !(HAS_EPILOGUE && epilogue->absent)) {
        UNROLL for (int i = 0; i < MAX_MR; i++) {
            if (i == count) break;
            UNROLL for (int e = 0; e < EXTRAS; e++) {
                if (i && !vary) break;
                const element_type type = type_of(TENSORS + e);
                const char *start = read[e].start + read[e].steps[i];
                extras[e] = read[e].is_uniform ? splat(read_element(type, start))
                                               : load_plain(type, start, read[e].at.width);
            }
            store_plain(result + at.start + offsets[i], apply_epilogue(sums[i], extras, 0),
                        at.width);
        }
    } else {
        vec kept[MAX_MR];
        UNROLL for (int i = 0; i < MAX_MR; i++) {
            if (i < count) kept[i] = sums[i];
        }
        store_vector(epilogue, result, lanes, s, offsets, first, count, kept);
    }
}

NOINLINE void store_element(const epilogue_args *epilogue, char *at, int64_t step, scalar sum) {
    vec extras[EXTRAS + 1];
    UNROLL for (int e = 0; e < EXTRAS; e++) {
        const extra *x = &epilogue->extras[e];
        extras[e] = splat(read_element(type_of(TENSORS + e), x->origin + x->steps[step]));
    }
    vec_parts value = {
        scale(apply_epilogue(splat(sum), extras, epilogue->absent), epilogue->alpha)};
    if (epilogue->reads_result)
        value.whole += scale(splat(read_element(C_TYPE, at)), epilogue->beta);
    write_result(at, value.lanes[0]);
}
