/* Products with little reuse. Vectors lie across the outputs or along K, and nothing is packed. */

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

static runs runs_of(box *x, const nest *n, int tensors) {
    runs r = {.length = 1};
    int rank = 0;
    while (rank < n->rank && r.length < LANES) r.length *= n->axes[rank++].extent;
    r.count = n->count / r.length;
    for (int tensor = 0; tensor < tensors; tensor++) {
        const int64_t step = rank && !n->axes[0].stride[tensor] && tensor != C ? 0 : SCALAR_BYTES;
        bool is_even = true;
        for (int64_t d = 0, stride = step; d < rank; stride *= n->axes[d++].extent)
            is_even &= n->axes[d].stride[tensor] == stride;
        r.lanes[tensor] = (lanes){is_even ? NULL : offsets_of(x, n->axes, rank, tensor), step};
        r.starts[tensor] = offsets_of(x, n->axes + rank, n->rank - rank, tensor);
    }
    return r;
}

/* Reads a vector from each of `n` runs, at a point that moves on by `advance` with each. */
INLINE void read_vectors(vec out[], const int n, const char *const at[], int64_t offset, lanes in,
                         int64_t point, const int advance, int count) {
    if (in.offsets) {
        UNROLL for (int i = 0; i < n; i++)
            out[i] = gather(SUM_TYPE, at[i] + offset, in.offsets + point + i * advance);
    } else if (!in.step) {
        UNROLL for (int i = 0; i < n; i++) out[i] = splat(read_element(SUM_TYPE, at[i] + offset));
    } else {
        UNROLL for (int i = 0; i < n; i++) {
            const char *from = at[i] + offset + (point + i * advance) * SCALAR_BYTES;
            out[i] = count == LANES ? load(SUM_TYPE, from) : load_first(SUM_TYPE, from, count);
        }
    }
}

INLINE vec add_elements(vec sum, vec x, vec y) {
    sum = add_product(sum, x, repeat_part(y, 0));
#if PARTS == 2
    sum = add_product(sum, times_i(x), repeat_part(y, 1));
#endif
    return sum;
}

/* Adds to `n` sums. With `clears`, lanes from `count` on add nothing, whatever was read for them. */
INLINE void add_step(vec sums[], const int n, const char *const a[], const char *const b[],
                     int64_t offset_a, int64_t offset_b, const runs *r, int64_t point,
                     const int advance, int count, const bool clears) {
    vec x[CHAINS], y[CHAINS];
    words kept;
    read_vectors(x, n, a, offset_a, r->lanes[A], point, advance, count);
    read_vectors(y, n, b, offset_b, r->lanes[B], point, advance, count);
    UNROLL for (int word = 0; word < VECTOR_BYTES / 4; word++) kept[word] = word;
    kept = kept < count * (SCALAR_BYTES / 4);
    UNROLL for (int i = 0; i < n; i++) {
        if (clears) x[i] = (vec)((words)x[i] & kept), y[i] = (vec)((words)y[i] & kept);
        sums[i] = add_elements(sums[i], x[i], y[i]);
    }
}

typedef struct {
    int64_t count;
    const int64_t *in_a, *in_b;
} k_offsets;

INLINE void sum_vectors(const box *x, const runs *r, k_offsets k, int64_t run, int64_t point,
                        const int n, int count) {
    const char *a = x->at[A] + r->starts[A][run], *b = x->at[B] + r->starts[B][run];
    char *c = (char *)x->at[C] + r->starts[C][run];
    const char *const each_a[CHAINS] = {a, a, a, a}, *const each_b[CHAINS] = {b, b, b, b};
    vec sums[CHAINS] = {{0}};
    for (int64_t i = 0; i < k.count; i++)
        add_step(sums, n, each_a, each_b, k.in_a[i], k.in_b[i], r, point, LANES, count, false);
    const int64_t *offsets = r->lanes[C].offsets;
    UNROLL for (int i = 0; i < n; i++, point += LANES) {
        if (offsets) write_back(x, c, offsets + point, sums[i], count);
        else write_back(x, c + point * SCALAR_BYTES, NULL, sums[i], count);
    }
}

NOINLINE void stream_across_outputs(box *x) {
    nest outputs, depth;
    nest_groups(&outputs, x, BATCH, COLUMNS), nest_groups(&depth, x, K, K);
    const runs r = runs_of(x, &outputs, TENSORS);
    k_offsets k = {x->lacks_sum ? 0 : depth.count, offsets_of(x, depth.axes, depth.rank, A), NULL};
    k.in_b = offsets_of(x, depth.axes, depth.rank, B);
    for (int64_t run = 0; run < r.count; run++) {
        int64_t point = 0;
        for (; point + CHAINS * LANES <= r.length; point += CHAINS * LANES)
            sum_vectors(x, &r, k, run, point, CHAINS, LANES);
        for (; point < r.length; point += LANES)
            sum_vectors(x, &r, k, run, point, 1, smaller(LANES, r.length - point));
    }
}

/* Sums CHAINS outputs side by side, or one output in CHAINS parts. */
INLINE void sum_runs(vec sums[CHAINS], const char *const a[], const char *const b[], const runs *r,
                     const bool is_one_output) {
    const int advance = is_one_output ? LANES : 0, stride = is_one_output ? CHAINS * LANES : LANES;
    const int n = is_one_output ? 1 : CHAINS;
    for (int64_t run = 0; run < r->count; run++) {
        const int64_t in_a = r->starts[A][run], in_b = r->starts[B][run];
        int64_t point = 0;
        for (; point + stride <= r->length; point += stride)
            add_step(sums, CHAINS, a, b, in_a, in_b, r, point, advance, LANES, false);
        for (; point < r->length; point += LANES)
            add_step(sums, n, a, b, in_a, in_b, r, point, 0, smaller(LANES, r->length - point), true);
    }
}

NOINLINE void stream_along_k(box *x) {
    nest outputs, depth;
    nest_groups(&outputs, x, BATCH, COLUMNS), nest_groups(&depth, x, K, K);
    runs r = runs_of(x, &depth, 2);
    if (x->lacks_sum) r.count = 0;
    const int64_t *places[TENSORS];
    for (int tensor = 0; tensor < TENSORS; tensor++)
        places[tensor] = offsets_of(x, outputs.axes, outputs.rank, tensor);
    const int together = x->t->has_few_outputs ? 1 : CHAINS;
    for (int64_t first = 0; first < outputs.count; first += together) {
        const int count = smaller(together, outputs.count - first);
        const char *a[CHAINS], *b[CHAINS];
        UNROLL for (int i = 0; i < CHAINS; i++) {
            const int64_t output = first + smaller(i, count - 1);
            a[i] = x->at[A] + places[A][output], b[i] = x->at[B] + places[B][output];
        }
        vec sums[CHAINS] = {{0}};
        if (together == 1) {
            sum_runs(sums, a, b, &r, true);
            sums[0] = (sums[0] + sums[1]) + (sums[2] + sums[3]);
        } else {
            sum_runs(sums, a, b, &r, false);
        }
        scalar totals[CHAINS];
        UNROLL for (int i = 0; i < CHAINS; i += PER_LANE128) sum_lanes(sums + i, totals + i);
        for (int i = 0; i < count; i++) {
            char *c = (char *)x->at[C] + places[C][first + i];
            if (x->is_scaled) write_scaled(x, c, NULL, splat(totals[i]), 1);
            else write_result(c, totals[i]);
        }
    }
}
