/* One task's part of a product, its tables of offsets, and the write-back. */

typedef struct {
    const tables *t;
    const char *at[TENSORS];
    char *scratch; /* Tables are taken from its front. */
    int64_t share; /* This is the task's extent of the divided axis, or 0 if it has all of it. */
    scalar alpha, beta;
    bool is_scaled, adds, lacks_sum;
} box;

/* Some axes, the fastest first. */
typedef struct {
    int rank;
    int64_t count;
    axis axes[MAX_AXES];
} nest;

INLINE void add_axis(nest *n, const box *x, int at) {
    axis *added = &n->axes[n->rank++];
    *added = x->t->axes[at];
    if (x->t->swapped)
        added->stride[A] = added->stride[B], added->stride[B] = x->t->axes[at].stride[A];
    if (x->share && at == x->t->divided) added->extent = x->share;
    n->count *= added->extent;
}

/* Takes the axes of the groups from `first` to `last`. The leading axis goes to the front.
 * A stream takes the others in the order of its largest tensor. */
static void nest_groups(nest *n, const box *x, int first, int last) {
    const int start = x->t->starts[first], end = x->t->starts[last + 1], lead = x->t->lead;
    n->rank = 0, n->count = 1;
    if (start <= lead && lead < end) add_axis(n, x, lead);
    const int fixed = n->rank;
    for (int at = start; at < end; at++) {
        if (at != lead) add_axis(n, x, at);
    }
    if (x->t->method == TILES) return;
    const int tensor = first == K ? A : x->t->largest;
    for (int i = fixed + 1; i < n->rank; i++) {
        const axis moved = n->axes[i];
        int at = i;
        for (; at > fixed
             && magnitude(n->axes[at - 1].stride[tensor]) > magnitude(moved.stride[tensor]);
             at--)
            n->axes[at] = n->axes[at - 1];
        n->axes[at] = moved;
    }
}

/* Returns the offset of each point in a tensor. The last one repeats to the end of any vector. */
NOINLINE const int64_t *offsets_of(box *x, const axis *axes, int rank, int tensor) {
    int64_t *restrict offsets = (int64_t *)x->scratch, count = rank ? axes[0].extent : 1;
    const int64_t step = rank ? axes[0].stride[tensor] : 0;
    for (int64_t i = 0, offset = 0; i < count; i++, offset += step) offsets[i] = offset;
    for (int d = 1; d < rank; d++) {
        const int64_t stride = axes[d].stride[tensor], extent = axes[d].extent;
        for (int64_t i = 1; i < extent; i++) {
            for (int64_t j = 0; j < count; j++) offsets[i * count + j] = offsets[j] + i * stride;
        }
        count *= extent;
    }
    UNROLL for (int lane = 0; lane < LANES - 1; lane++) offsets[count + lane] = offsets[count - 1];
    x->scratch += (count + LANES - 1) * sizeof *offsets;
    return offsets;
}

INLINE words lanes_before(int lane) {
    words numbers;
    UNROLL for (int word = 0; word < VECTOR_BYTES / 4; word++) numbers[word] = word;
    return numbers < lane * (SCALAR_BYTES / 4);
}

INLINE void write_lanes(char *at, const int64_t *offsets, vec value, int count) {
    if (offsets) scatter(at, offsets, value);
    else if (count == LANES) store(at, value);
    else store_first(at, value, count);
}

/* Writes `count` lanes, which are adjacent from `at` on unless there are `offsets`. An earlier
 * vector has finished the first `repeated` of them, so those are not added to again. */
NOINLINE void write_apart(const box *x, char *at, const int64_t *offsets, vec sum, int count,
                          int64_t repeated) {
    if (x->is_scaled) sum = x->lacks_sum ? (vec){0} : scale(sum, x->alpha);
    if (x->adds) {
        const vec old = offsets ? gather(C_TYPE, at, offsets) : load_first(C_TYPE, at, count);
        const words is_done = lanes_before(repeated);
        sum = (vec)(((words)old & is_done) | ((words)(sum + scale(old, x->beta)) & ~is_done));
    }
    write_lanes(at, offsets, sum, count);
}
