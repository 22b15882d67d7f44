/* Products with little reuse. Vectors lie across the outputs or along K. */

enum { CHAINS = 4 }; /* So many sums are kept apart, to hide the latency of an addition. */

/* Where the points of a run lie in one tensor: in a table, or else `step` bytes apart. */
typedef struct {
    const int64_t *offsets;
    int64_t step; /* It is the size of an element, or 0 for a broadcast. */
} lanes;

/* A nest as runs that fill a vector if they can, and the offsets of those runs. */
typedef struct {
    int64_t length, count;
    lanes lanes[TENSORS];
    const int64_t *starts[TENSORS];
} runs;

/* Says whether a tensor's points along these axes are all `step` bytes apart. */
INLINE bool is_even(const axis *axes, int rank, int tensor, int64_t step) {
    bool holds = true;
    for (int d = 0; d < rank; step *= axes[d++].extent) holds &= axes[d].stride[tensor] == step;
    return holds;
}

NOINLINE void find_runs(runs *r, box *x, const nest *n, int tensors) {
    int rank = 0;
    for (int tensor = 0; tensor < TENSORS; tensor++)
        r->lanes[tensor] =
            (lanes){NULL, n->rank && !n->axes[0].stride[tensor] && tensor != C ? 0 : SCALAR_BYTES};
    for (r->length = 1; rank < n->rank; r->length *= n->axes[rank++].extent) {
        bool continues = true;
        for (int tensor = 0; tensor < tensors; tensor++)
            continues &= is_even(n->axes, rank + 1, tensor, r->lanes[tensor].step);
        if (!continues && r->length >= LANES) break;
    }
    r->count = n->count / r->length;
    for (int tensor = 0; tensor < tensors; tensor++) {
        if (!is_even(n->axes, rank, tensor, r->lanes[tensor].step))
            r->lanes[tensor].offsets = offsets_of(x, n->axes, rank, tensor);
        r->starts[tensor] = offsets_of(x, n->axes + rank, n->rank - rank, tensor);
    }
}

/* How a vector is read. The commonest pairs get loops of their own, with no branch in them. */
typedef enum { ADJACENT, BROADCAST, ANY } access;

INLINE access access_of(lanes in) { return in.offsets ? ANY : in.step ? ADJACENT : BROADCAST; }

/* Returns the place from which `read_vector` finds a point of the run at `start`. */
INLINE const char *place_of(const access how, const char *start, lanes in, int64_t point) {
    if (how == ADJACENT) return start + point * SCALAR_BYTES;
    return how == BROADCAST || in.offsets ? start : start + point * in.step;
}

INLINE vec read_vector(const access how, const char *at, lanes in, int64_t point, int count) {
    if (how == ANY && in.offsets) return gather(SUM_TYPE, at, in.offsets + point);
    if (how == BROADCAST || (how == ANY && !in.step)) return splat(read_element(SUM_TYPE, at));
    return how == ADJACENT || count == LANES ? load(SUM_TYPE, at) : load_first(SUM_TYPE, at, count);
}

INLINE vec read_point(const access how, const char *start, lanes in, int64_t point, int count) {
    return read_vector(how, place_of(how, start, in, point), in, point, count);
}

INLINE vec add_elements(vec sum, vec x, vec y) {
    sum = add_product(sum, x, repeat_part(y, 0));
#if PARTS == 2
    sum = add_product(sum, times_i(x), repeat_part(y, 1));
#endif
    return sum;
}

typedef struct {
    int64_t count;
    const int64_t *in_a, *in_b;
} k_offsets;

/* A pass takes CHAINS vectors, from one run if runs are long. The last of a run moves back until
 * it is full. */
INLINE void sum_vectors(const box *x, const runs *r, k_offsets k, const access of_a,
                        const access of_b, const bool is_long) {
    const lanes in_a = r->lanes[A], in_b = r->lanes[B], in_c = r->lanes[C];
    const int count = of_a == ANY ? smaller(LANES, r->length) : LANES;
    const int width = is_long ? CHAINS * LANES : count;
    const int64_t last = r->length - width, runs = r->count;
    const bool is_plain = of_a != ANY && !in_c.offsets && !x->is_scaled;
    for (int64_t run = 0, next = 0; run < runs;) {
        const char *a[CHAINS], *b[CHAINS], *c[CHAINS];
        int64_t points[CHAINS], repeated[CHAINS];
        vec sums[CHAINS];
        UNROLL for (int i = 0; i < CHAINS; i++) {
            const int64_t own = smaller(run, runs - 1), ahead = is_long ? i * LANES : 0;
            const int64_t point = points[i] = smaller(next, last) + ahead;
            a[i] = place_of(of_a, x->at[A] + r->starts[A][own], in_a, point);
            b[i] = place_of(of_b, x->at[B] + r->starts[B][own], in_b, point);
            c[i] = x->at[C] + r->starts[C][own];
            sums[i] = (vec){0}, repeated[i] = run > own ? LANES : next - point;
            if (is_long && i < CHAINS - 1) continue;
            if (next >= last) run++, next = 0;
            else next += width;
        }
        for (int64_t step = 0; step < k.count; step++) {
            const int64_t to_a = k.in_a[step], to_b = k.in_b[step];
            UNROLL for (int i = 0; i < CHAINS; i++) {
                sums[i] =
                    add_elements(sums[i], read_vector(of_a, a[i] + to_a, in_a, points[i], count),
                                 read_vector(of_b, b[i] + to_b, in_b, points[i], count));
            }
        }
        UNROLL for (int i = 0; i < CHAINS; i++) {
            char *to = (char *)place_of(is_plain ? ADJACENT : ANY, c[i], in_c, points[i]);
            if (is_plain) store(to, sums[i]);
            else
                write_apart(x, to, in_c.offsets ? in_c.offsets + points[i] : NULL, sums[i], count,
                            repeated[i]);
        }
    }
}

/* A is the operand that moves along the vectors, if only one does. */
NOINLINE void stream_across_outputs(box *x) {
    nest outputs, summed;
    runs r;
    nest_groups(&outputs, x, BATCH, COLUMNS), nest_groups(&summed, x, K, K);
    find_runs(&r, x, &outputs, TENSORS);
    k_offsets k = {x->lacks_sum ? 0 : summed.count, offsets_of(x, summed.axes, summed.rank, A), NULL};
    k.in_b = offsets_of(x, summed.axes, summed.rank, B);
    const access b = access_of(r.lanes[B]);
    const bool is_long = r.length >= CHAINS * LANES
        && (r.length % (CHAINS * LANES) == 0 || r.length > 3 * CHAINS * LANES);
    if (r.length < LANES || access_of(r.lanes[A]) != ADJACENT || b == ANY)
        sum_vectors(x, &r, k, ANY, ANY, false);
    else if (b == ADJACENT && is_long) sum_vectors(x, &r, k, ADJACENT, ADJACENT, true);
    else if (b == ADJACENT) sum_vectors(x, &r, k, ADJACENT, ADJACENT, false);
    else if (is_long) sum_vectors(x, &r, k, ADJACENT, BROADCAST, true);
    else sum_vectors(x, &r, k, ADJACENT, BROADCAST, false);
}

/* Copies B so that it is dense along K, in A's order. Runs may then span several axes. */
static void pack_along_k(box *x, nest *summed, nest *outputs) {
    nest own;
    own.rank = 0, own.count = 1;
    for (int d = 0; d < summed->rank + outputs->rank; d++) {
        axis *each = d < summed->rank ? &summed->axes[d] : &outputs->axes[d - summed->rank];
        if (d >= summed->rank && !each->stride[B]) continue;
        own.axes[own.rank++] = *each;
        each->stride[B] = own.count * SCALAR_BYTES, own.count *= each->extent;
    }
    const int64_t *offsets = offsets_of(x, own.axes, own.rank, B);
    char *copy = x->scratch;
    for (int64_t i = 0; i < own.count; i += LANES)
        store(copy + i * SCALAR_BYTES, gather(SUM_TYPE, x->at[B], offsets + i));
    x->at[B] = copy, x->scratch += divide_up(own.count, LANES) * VECTOR_BYTES;
}

/* Sums CHAINS outputs side by side, or one output in CHAINS parts. The last vector of a run moves
 * back until it is full, and the lanes that are not its own are cleared. */
INLINE void sum_runs(vec sums[CHAINS], const char *const a[], const char *const b[], const runs *r,
                     const access how, const bool is_one_output) {
    const lanes in_a = r->lanes[A], in_b = r->lanes[B];
    const int advance = is_one_output ? LANES : 0, stride = is_one_output ? CHAINS * LANES : LANES;
    const int chains = is_one_output ? 1 : CHAINS;
    const int count = how == ANY ? smaller(LANES, r->length) : LANES;
    for (int64_t run = 0; run < r->count; run++) {
        const int64_t to_a = r->starts[A][run], to_b = r->starts[B][run];
        int64_t point = 0;
        for (; point + stride <= r->length; point += stride) {
            UNROLL for (int i = 0; i < CHAINS; i++) {
                const int64_t own = point + i * advance;
                sums[i] = add_elements(sums[i], read_point(how, a[i] + to_a, in_a, own, count),
                                       read_point(how, b[i] + to_b, in_b, own, count));
            }
        }
        for (; point < r->length; point += LANES) {
            const int64_t own = smaller(point, r->length - count);
            const words kept = lanes_before(count) & ~lanes_before(point - own);
            UNROLL for (int i = 0; i < chains; i++) {
                const words x = (words)read_point(how, a[i] + to_a, in_a, own, count),
                            y = (words)read_point(how, b[i] + to_b, in_b, own, count);
                sums[i] = add_elements(sums[i], (vec)(x & kept), (vec)(y & kept));
            }
        }
    }
}

/* A is the larger operand. */
NOINLINE void stream_along_k(box *x) {
    nest outputs, summed;
    nest_groups(&outputs, x, BATCH, COLUMNS), nest_groups(&summed, x, K, K);
    if (x->t->packs_b && !x->lacks_sum) pack_along_k(x, &summed, &outputs);
    runs r;
    find_runs(&r, x, &summed, C);
    if (x->lacks_sum) r.count = 0;
    const int64_t *places[TENSORS];
    for (int tensor = 0; tensor < TENSORS; tensor++)
        places[tensor] = offsets_of(x, outputs.axes, outputs.rank, tensor);
    const bool is_adjacent =
        r.length >= LANES && access_of(r.lanes[A]) == ADJACENT && access_of(r.lanes[B]) == ADJACENT;
    const int together = is_adjacent && x->t->has_few_outputs ? 1 : CHAINS;
    for (int64_t first = 0; first < outputs.count; first += together) {
        const int count = smaller(together, outputs.count - first);
        const char *a[CHAINS], *b[CHAINS];
        UNROLL for (int i = 0; i < CHAINS; i++) {
            const int64_t output = first + smaller(i, count - 1);
            a[i] = x->at[A] + places[A][output], b[i] = x->at[B] + places[B][output];
        }
        vec sums[CHAINS] = {{0}};
        if (!is_adjacent) sum_runs(sums, a, b, &r, ANY, false);
        else if (together > 1) sum_runs(sums, a, b, &r, ADJACENT, false);
        else sum_runs(sums, a, b, &r, ADJACENT, true);
        if (together == 1) sums[0] = (sums[0] + sums[1]) + (sums[2] + sums[3]);
        scalar totals[CHAINS];
        UNROLL for (int i = 0; i < CHAINS; i += PER_LANE128) sum_lanes(sums + i, totals + i);
        for (int i = 0; i < count; i++) {
            char *c = (char *)x->at[C] + places[C][first + i];
            if (x->is_scaled) write_apart(x, c, NULL, splat(totals[i]), 1, 0);
            else write_result(c, totals[i]);
        }
    }
}
