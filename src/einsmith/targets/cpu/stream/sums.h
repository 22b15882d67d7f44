/* The inner loops of the streaming kernel, over one block. */
#include "kernels/prefetch.h"
#include "kernels/epilogue.h"

/* Only B is broadcast or absent. Only A is widened, as it is read in place. */
typedef enum { IN_PLACE, PACKED, BROADCAST, ABSENT, WIDENED } access;

enum { IN_FLIGHT = 4 }; /* This many independent sums hide the latency of an addition. */

typedef struct {
    vector_table to_pack[2];
    int64_t *offsets[2];    /* They locate each vector in the operand or in its packed copy. */
    vector_table c_vectors; /* The operands' vectors have the same widths. */
    vector_table extras[EXTRAS + 1];
    bool runs_share_b; /* The runs are also full, and can be taken in threes and fours. */
    bool runs_repeat;  /* Only one period of each run is packed. */
} lane_tables;

typedef struct {
    steps to_pack[2];
    int64_t *offsets[2];
    steps c_steps, extras[EXTRAS + 1];
} step_tables;

/* One block of outputs over one block of K. */
typedef struct {
    const char *operands[2];
    char *c;
    const lane_tables *lanes;
    const step_tables *steps;
    vec *partials;
    bool resumes, is_last_k, conjugates[2];
    epilogue_args epilogue;
    prefetcher ahead;
} pass;

/* A pass's tables and addresses, copied to where no store to the result can seem to change them. */
typedef struct {
    const char *a, *b;
    bool widens_a;
    const int64_t *a_vectors, *b_vectors, *a_steps, *b_steps;
    const vector_ref *refs;
    int64_t vector_count, vectors_per_run, step_count;
    words a_signs, crossing_signs; /* These serve B's real and imaginary parts. */
    /* A sum with no B starts here. A copy starts from -0, since 0 + -0 would lose its sign. */
    vec start;
    bool resumes;
    vec *partials;
    char *c;
} locals;

INLINE locals locals_of(const pass *job, const bool widens_a) {
    const lane_tables *lanes = job->lanes;
    const step_tables *steps = job->steps;
    locals l;
    l.widens_a = widens_a;
    l.a = job->operands[A], l.b = job->operands[B], l.c = job->c;
    l.a_vectors = lanes->offsets[A], l.b_vectors = lanes->offsets[B];
    l.a_steps = steps->offsets[A], l.b_steps = steps->offsets[B];
    l.refs = lanes->c_vectors.at, l.vectors_per_run = lanes->c_vectors.per_run;
    l.vector_count = lanes->c_vectors.count, l.step_count = steps->c_steps.count;
    l.a_signs = signs_of(false, job->conjugates[A]);
    /* Times i is a conjugation and then a swap; B's own conjugation negates that. */
    l.crossing_signs = signs_of(job->conjugates[B], job->conjugates[A] == job->conjugates[B]);
    l.start = IS_SEMIRING ? EMPTY_TOTAL : splat_real(l.step_count == 1 ? -(real)0 : 0);
    l.resumes = job->resumes, l.partials = job->partials;
    return l;
}

/* The products of A with each part of B. A complex sum joins them only at its end. */
typedef struct {
    vec by_part[PARTS];
} open_sum;

INLINE open_sum empty_sum(void) { return (open_sum){{EMPTY_TOTAL}}; }

INLINE void add_sum(open_sum *sum, const open_sum *other) {
    UNROLL for (int part = 0; part < PARTS; part++) {
        sum->by_part[part] = add_sums(sum->by_part[part], other->by_part[part]);
    }
}

INLINE vec close_sum(const access b_access, const locals *l, const open_sum *sum) {
    const vec by_real = flip_signs(sum->by_part[0], l->a_signs);
#if PARTS == 2
    const vec by_imaginary = flip_signs(sum->by_part[1], l->crossing_signs);
    if (b_access != ABSENT) return by_real + SHUFFLE(by_imaginary, by_imaginary, SWAP_PARTS);
#endif
    return (void)b_access, by_real;
}

INLINE element_type type_of_a(const locals *l) { return l->widens_a ? A_TYPE : SUM_TYPE; }

INLINE vec load_operand(element_type type, const bool masked, const char *at, int width) {
    return masked ? load_first(type, at, width) : load(type, at);
}

/* Loads one part of each element of B, into all the parts of its lane. */
INLINE vec load_b(const access b_access, const bool masked, const int part, const char *at,
                  int width) {
    if (b_access == BROADCAST) return splat_part(B_TYPE, at, part);
    return repeat_part(load_operand(SUM_TYPE, masked, at, width), part);
}

/* Adds one term to each of `count` sums. With `shares_b`, b[0] serves them all. */
INLINE void add_terms(const access b_access, const bool masked, const bool shares_b,
                      const int count, const locals *l, const char *const a[], int64_t a_offset,
                      const char *const b[], int64_t b_offset, int width, open_sum sums[]) {
    UNROLL for (int i = 0; i < count; i++) {
        const vec x = load_operand(type_of_a(l), masked, a[i] + a_offset, width);
        if (b_access == ABSENT) {
            sums[i].by_part[0] = add_sums(sums[i].by_part[0], x);
            continue;
        }
        UNROLL for (int part = 0; part < PARTS; part++) {
            const vec y = load_b(b_access, masked, part, b[shares_b ? 0 : i] + b_offset, width);
            sums[i].by_part[part] = plain_accumulate(sums[i].by_part[part], x, y);
        }
    }
}

/* Sums `count` vectors of outputs from `first` on, over one block of K. */
INLINE void sum_across(const access b_access, const bool masked, const bool shares_b,
                       const int count, const locals *l, const char *const a[],
                       const char *const b[], int64_t first, vec totals[IN_FLIGHT]) {
    const int width = l->refs->width; /* With OVERLAP, all vectors have one width. */
    open_sum sums[IN_FLIGHT];
    UNROLL for (int i = 0; i < IN_FLIGHT; i++) sums[i] = empty_sum();
    UNROLL for (int i = 0; b_access == ABSENT && i < count; i++) sums[i].by_part[0] = l->start;
    add_terms(b_access, masked, shares_b, count, l, a, 0, b, 0, width, sums);
    int64_t k = 1;
    if (count == 1
        && l->step_count > 4 * IN_FLIGHT) { /* A lone vector spreads its steps over the sums. */
        for (; k + IN_FLIGHT <= l->step_count; k += IN_FLIGHT) {
            UNROLL for (int i = 0; i < IN_FLIGHT; i++) {
                add_terms(b_access, masked, false, 1, l, a, l->a_steps[k + i], b, l->b_steps[k + i],
                          width, sums + i);
            }
        }
        UNROLL for (int i = 1; i < IN_FLIGHT; i++) add_sum(sums, &sums[i]);
    }
    for (; k < l->step_count; k++)
        add_terms(b_access, masked, shares_b, count, l, a, l->a_steps[k], b, l->b_steps[k], width,
                  sums);
    UNROLL for (int i = 0; i < count; i++) totals[i] = close_sum(b_access, l, &sums[i]);
    if (l->resumes) {
        UNROLL for (int i = 0; i < count; i++) totals[i] =
            add_sums(totals[i], l->partials[first + i]);
    }
}

/* Sums vectors that may lie anywhere, by looking each one up in the tables. */
INLINE void sum_listed_vectors(const access b_access, const bool masked, const int count,
                               const locals *l, int64_t first, bool stores) {
    const char *a[IN_FLIGHT], *b[IN_FLIGHT];
    UNROLL for (int i = 0; i < count; i++) {
        a[i] = l->a + l->a_vectors[first + i];
        b[i] = l->b + l->b_vectors[first + i];
    }
    vec sums[IN_FLIGHT];
    sum_across(b_access, masked, false, count, l, a, b, first, sums);
    if (stores) {
        UNROLL for (int i = 0; i < count; i++) {
            store_plain(l->c + l->refs[first + i].start, sums[i], l->refs->width);
        }
    } else {
        UNROLL for (int i = 0; i < count; i++) l->partials[first + i] = sums[i];
    }
}

/* Vectors that follow one another in a run need no tables. Returns the first that it left. */
INLINE int64_t sum_adjacent_vectors(const access b_access, pass *job, const locals *l, int64_t s,
                                    int64_t end, bool stores) {
    const int64_t a_pitch = LANES * bytes_of(type_of_a(l)),
                  b_pitch = b_access == IN_PLACE ? VECTOR_BYTES : 0,
                  c_pitch = LANES * bytes_of(C_TYPE);
    const char *a_run = l->a + l->a_vectors[s], *b_run = l->b + l->b_vectors[s];
    char *c = l->c + l->refs[s].start;
    for (; s + IN_FLIGHT <= end; s += IN_FLIGHT) {
        prefetch_some(&job->ahead);
        const char *a[IN_FLIGHT], *b[IN_FLIGHT];
        UNROLL for (int i = 0; i < IN_FLIGHT; i++) {
            a[i] = a_run + i * a_pitch;
            b[i] = b_run + i * b_pitch;
        }
        vec sums[IN_FLIGHT];
        sum_across(b_access, false, b_access == BROADCAST, IN_FLIGHT, l, a, b, s, sums);
        if (stores) {
            UNROLL for (int i = 0; i < IN_FLIGHT; i++) store(c + i * c_pitch, sums[i]);
        } else {
            UNROLL for (int i = 0; i < IN_FLIGHT; i++) l->partials[s + i] = sums[i];
        }
        a_run += IN_FLIGHT * a_pitch, b_run += IN_FLIGHT * b_pitch, c += IN_FLIGHT * c_pitch;
    }
    return s;
}

enum { MOST_SHARING = 9 }; /* Each run takes a register for its address. */

/* Where every run meets the same B, as the taps of a filter's gradient do, runs go together. */
INLINE void sum_runs_sharing_b(const int count, pass *job, const locals *l, int64_t first) {
    for (int64_t s = first; s < first + l->vectors_per_run; s++) {
        prefetch_some(&job->ahead);
        const char *a[MOST_SHARING], *b = l->b + l->b_vectors[s];
        open_sum sums[MOST_SHARING];
        UNROLL for (int i = 0; i < count; i++) {
            a[i] = l->a + l->a_vectors[s + i * l->vectors_per_run];
            sums[i] = empty_sum();
        }
        for (int64_t k = 0; k < l->step_count; k++)
            add_terms(IN_PLACE, false, true, count, l, a, l->a_steps[k], &b, l->b_steps[k], LANES,
                      sums);
        UNROLL for (int i = 0; i < count; i++) {
            vec *partial = &l->partials[s + i * l->vectors_per_run];
            *partial =
                add_sums(close_sum(IN_PLACE, l, &sums[i]), l->resumes ? *partial : EMPTY_TOTAL);
        }
    }
}

/* Stores `count` vectors of a chain, whose sums are `gap` apart. */
INLINE void store_chain_transposed(const int count, char *start, const int64_t offsets[LANES],
                                   const vec *sums, int64_t gap) {
    vec rows[PER_LANE128];
    UNROLL for (int row = 0; row < PER_LANE128; row++) rows[row] = sums[(row < count) * row * gap];
    scatter_transposed(start, offsets, count, rows);
}

/* Stores a block of finished sums that must be scaled, or that do not lie as plain vectors. */
NOINLINE void store_block(const pass *job) {
    const vector_table table = job->lanes->c_vectors;
    vec *sums = job->partials;
    char *c = job->c;
    if (!job->epilogue.is_identity) {
        for (int64_t s = 0; s < table.count; s++)
            store_vector(&job->epilogue, c, &job->lanes->c_vectors, s, &(int64_t){0}, 0, 1,
                         sums + s);
        return;
    }
    const bool transposes = table.chain_count && (is_native(C_TYPE) || is_vector_half(C_TYPE))
        && table.at->width == LANES;
    for (int64_t n = 0; transposes && n < table.chain_count; n++) {
        const chain each = table.chains[n];
        const int64_t *offsets = table.patterns[table.at[each.head].pattern];
        char *start = c + table.at[each.head].start;
        if (nearly_fills_lane128(C_TYPE, each.length)) {
            store_chain_transposed(PER_LANE128 - 1, start, offsets, sums + each.head,
                                   table.chain_gap);
            continue;
        }
        for (int64_t i = 0, last = each.length - PER_LANE128;; i = smaller(i + PER_LANE128, last)) {
            store_chain_transposed(PER_LANE128, start + i * bytes_of(C_TYPE), offsets,
                                   sums + each.head + i * table.chain_gap, table.chain_gap);
            if (i == last) break;
        }
    }
    if (transposes && table.chained_vectors == table.count) return;
    for (int64_t s = 0; s < table.count; s++) {
        const vector_ref at = table.at[s];
        if (stores_whole(at)) store(c + at.start, sums[s]);
        else if (stores_partial(at)) store_first(c + at.start, sums[s], at.width);
        else if (PARTIAL_IS_PLAIN && at.split)
            store_split(c + at.start, sums[s], at.split, table.patterns[at.pattern]);
        else if (PARTIAL_IS_PLAIN && table.alternates)
            store_alternate(c + at.start, sums[s], at.width);
        else if (moves_by_lane128(C_TYPE, at))
            scatter_by_lane128(c + at.start, table.patterns[at.pattern], sums[s]);
        else if (at.kind == SCATTERED || !transposes)
            scatter(c + at.start, table.patterns[at.pattern], sums[s]);
    }
}

INLINE void stream_across(const access b_access, const bool widens_a, pass *job) {
    const locals l = locals_of(job, widens_a);
    const bool full = l.refs->width == LANES;
    const bool stores = job->is_last_k && job->epilogue.is_identity
        && job->lanes->c_vectors.all_plain && (full || is_native(C_TYPE));
    const bool has_long_runs = l.vectors_per_run >= 2 * IN_FLIGHT && !job->lanes->runs_repeat
        && (!stores || job->lanes->c_vectors.runs_are_adjacent);
    const int64_t stretch = has_long_runs ? l.vectors_per_run : l.vector_count;
    const int moved_back = l.refs[l.vectors_per_run - 1].repeated != 0;

    for (int64_t s = 0, end = stretch; s < l.vector_count; end += stretch) {
        if (has_long_runs) s = sum_adjacent_vectors(b_access, job, &l, s, end - moved_back, stores);
        for (; s + IN_FLIGHT <= end; s += IN_FLIGHT) {
            prefetch_some(&job->ahead);
            if (full) sum_listed_vectors(b_access, false, IN_FLIGHT, &l, s, stores);
            else sum_listed_vectors(b_access, true, IN_FLIGHT, &l, s, stores);
        }
        for (; s < end; s++) {
            if (full) sum_listed_vectors(b_access, false, 1, &l, s, stores);
            else sum_listed_vectors(b_access, true, 1, &l, s, stores);
        }
    }
    if (job->is_last_k && !stores) store_block(job);
}

/* Sums one block of K for `count` outputs. A lone output spreads its vectors over all sums. */
INLINE void add_runs(const access b_access, const bool shares_b, const int count, pass *job,
                     const locals *l, const char *const a[], const char *const b[],
                     vec totals[IN_FLIGHT]) {
    open_sum sums[IN_FLIGHT] = {0};
    const int last_width = l->refs[l->vectors_per_run - 1].width;
    const int64_t a_pitch = LANES * bytes_of(type_of_a(l)), growth = VECTOR_BYTES / a_pitch;
    const int64_t whole_bytes = (l->vectors_per_run - (last_width < LANES)) * a_pitch;
    for (int64_t s = 0; s < l->vector_count; s += l->vectors_per_run) {
        const int64_t a_run = l->a_vectors[s], b_run = l->b_vectors[s];
        int64_t at = 0;
        for (; count == 1 && at + IN_FLIGHT * a_pitch <= whole_bytes; at += IN_FLIGHT * a_pitch) {
            UNROLL for (int i = 0; i < IN_FLIGHT; i++) {
                const int64_t next = at + i * a_pitch;
                add_terms(b_access, false, false, 1, l, a, a_run + next, b, b_run + next * growth,
                          LANES, sums + i);
            }
        }
        prefetch_some(&job->ahead);
        for (; at < whole_bytes; at += a_pitch)
            add_terms(b_access, false, shares_b, count, l, a, a_run + at, b, b_run + at * growth,
                      LANES, sums);
        if (last_width < LANES)
            add_terms(b_access, true, shares_b, count, l, a, a_run + at, b, b_run + at * growth,
                      last_width, sums);
    }
    UNROLL for (int i = count; i < IN_FLIGHT; i++) add_sum(sums, &sums[i]);
    UNROLL for (int i = 0; i < count; i++) totals[i] = close_sum(b_access, l, &sums[i]);
}

/* Computes `count` outputs from `first` on, with vectors along K. */
INLINE void sum_along(const access b_access, const int count, pass *job, const locals *l,
                      int64_t first) {
    const char *a[IN_FLIGHT], *b[IN_FLIGHT];
    bool shares_b = b_access == IN_PLACE && count > 1;
    UNROLL for (int i = 0; i < count; i++) {
        a[i] = l->a + l->a_steps[first + i];
        b[i] = l->b + l->b_steps[first + i];
        shares_b &= b[i] == b[0];
    }
    vec sums[IN_FLIGHT] = {{0}};
    if (shares_b) add_runs(b_access, true, count, job, l, a, b, sums);
    else add_runs(b_access, false, count, job, l, a, b, sums);

    vec *partials = l->partials + first;
    if (l->resumes) {
        UNROLL for (int i = 0; i < count; i++) sums[i] += partials[i];
    }
    if (!job->is_last_k) {
        UNROLL for (int i = 0; i < count; i++) partials[i] = sums[i];
        return;
    }
    scalar totals[IN_FLIGHT];
    UNROLL for (int i = 0; i < count; i += PER_LANE128) sum_lanes(sums + i, totals + i);
    const int64_t *offsets = job->steps->c_steps.offsets + first;
    if (job->epilogue.is_identity) {
        UNROLL for (int i = 0; i < count; i++) write_result(l->c + offsets[i], totals[i]);
    } else {
        UNROLL for (int i = 0; i < count; i++) {
            store_element(&job->epilogue, l->c + offsets[i], first + i, totals[i]);
        }
    }
}

INLINE void stream_along(const access b_access, const bool widens_a, pass *job) {
    const locals l = locals_of(job, widens_a);
    int64_t output = 0;
    for (; output + IN_FLIGHT <= l.step_count; output += IN_FLIGHT)
        sum_along(b_access, IN_FLIGHT, job, &l, output);
    for (; output < l.step_count; output++) sum_along(b_access, 1, job, &l, output);
}

NOINLINE void across_sharing_b(pass *job) {
    const locals l = locals_of(job, false);
    for (int64_t s = 0, runs = l.vector_count / l.vectors_per_run; runs > 0;) {
        const int count = runs % 3 ? 4 : runs >= MOST_SHARING ? MOST_SHARING : 3;
        if (count == MOST_SHARING) sum_runs_sharing_b(MOST_SHARING, job, &l, s);
        else if (count == 4) sum_runs_sharing_b(4, job, &l, s);
        else sum_runs_sharing_b(3, job, &l, s);
        s += count * l.vectors_per_run, runs -= count;
    }
    if (job->is_last_k) store_block(job);
}

NOINLINE void across_with_vectors(pass *job) {
    if (job->lanes->runs_share_b && job->steps->c_steps.count >= 4) across_sharing_b(job);
    else stream_across(IN_PLACE, false, job);
}

NOINLINE void across_with_broadcast(pass *job) { stream_across(BROADCAST, false, job); }
NOINLINE void across_alone(pass *job) { stream_across(ABSENT, false, job); }
NOINLINE void along_with_vectors(pass *job) { stream_along(IN_PLACE, false, job); }
NOINLINE void across_widened(pass *job) { stream_across(BROADCAST, true, job); }
NOINLINE void along_widened(pass *job) { stream_along(IN_PLACE, true, job); }
NOINLINE void along_alone(pass *job) { stream_along(ABSENT, false, job); }
