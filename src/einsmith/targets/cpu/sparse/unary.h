/* Copies or sums the terms of a step that has no B. Multiplying them by 1 would be slower, and
 * would turn a complex infinity into a NaN. */
#include "sparse/sums.h"

/* Returns the sum of `count` vectors that lie `step` bytes apart. */
INLINE vec sum_vectors_apart(const char *a, const int64_t *offsets, int64_t step, int64_t count) {
#define READ(i) (offsets ? gather(SUM_TYPE, a + (i)*step, offsets) : load(SUM_TYPE, a + (i)*step))
    vec sum = READ(0);
    int64_t i = 1;
    for (; i + 4 <= count; i += 4) sum += (READ(i) + READ(i + 1)) + (READ(i + 2) + READ(i + 3));
    for (; i < count; i++) sum += READ(i);
    return sum;
#undef READ
}

/* Vectors lie along K, which is adjacent in A. */
static void sum_along_k(const box *scales, const term *t, axis x, const char *a, char *c) {
    const int64_t vectors = t->k / LANES;
    for (int64_t i = 0; i < x.extent; i++, a += x.stride[A], c += x.stride[C]) {
        vec sums[PER_LANE128] = {sum_vectors_apart(a, NULL, VECTOR_BYTES, vectors)};
        if (t->k % LANES) sums[0] += load_first(SUM_TYPE, a + vectors * VECTOR_BYTES, t->k % LANES);
        scalar totals[PER_LANE128];
        sum_lanes(sums, totals);
        write_apart(scales, c, NULL, splat(totals[0]), 1, 0);
    }
}

/* Vectors lie along an axis of C. The last one moves back until it is full. */
static void sum_across(const box *scales, const term *t, axis x, const char *a, char *c) {
    const int count = smaller(LANES, x.extent);
    const int64_t k = t->k, step = t->steps[A];
    int64_t in_a[LANES], in_c[LANES];
    list_lanes(in_a, count, x.stride[A]), list_lanes(in_c, count, x.stride[C]);
    const bool gathers = x.stride[A] != SCALAR_BYTES || count < LANES;
    const int64_t *offsets = x.stride[C] == SCALAR_BYTES ? NULL : in_c;
    const bool is_scaled = scales->is_scaled;
    for (int64_t done = 0; done < x.extent; done += LANES) {
        const int64_t at = smaller(done, x.extent - count);
        const char *from = a + at * x.stride[A];
        const vec sum = gathers ? sum_vectors_apart(from, in_a, step, k)
                                : sum_vectors_apart(from, NULL, step, k);
        if (is_scaled) write_apart(scales, c + at * x.stride[C], offsets, sum, count, done - at);
        else write_lanes(c + at * x.stride[C], offsets, sum, count);
    }
}

/* C is adjacent along the axis. */
INLINE void copy_run(axis x, const char *a, char *c) {
    const int64_t step = x.stride[A];
    if (step == SCALAR_BYTES) {
        __builtin_memcpy(c, a, x.extent * SCALAR_BYTES);
        return;
    }
    _Pragma("GCC unroll 4") for (int64_t i = 0; i < x.extent; i++)
        __builtin_memcpy(c + i * SCALAR_BYTES, a + i * step, SCALAR_BYTES);
}

static void sum_axes(const box *scales, const term *t, const axis *axes, int rank, const char *a,
                     char *c) {
    if (rank > 1) {
        const axis x = axes[rank - 1];
        for (int64_t i = 0; i < x.extent; i++)
            sum_axes(scales, t, axes, rank - 1, a + i * x.stride[A], c + i * x.stride[C]);
    } else if (t->k == 1 && !scales->is_scaled && axes[0].stride[C] == SCALAR_BYTES) {
        copy_run(axes[0], a, c);
    } else if (t->steps[A] == SCALAR_BYTES && t->k >= 2 * LANES) {
        sum_along_k(scales, t, axes[0], a, c);
    } else {
        sum_across(scales, t, axes[0], a, c);
    }
}

/* The inner loop takes C's fastest axis that is long, and the others nest as they do in A. */
static void sum_each_term(block_sum *s, const axis_list *list) {
    int inner = 0;
    int64_t outputs = 1;
    for (int d = 0; d < list->rank; outputs *= list->extents[d++]) {
        if (list->extents[inner] < smaller(2 * LANES, list->extents[d])) inner = d;
    }
    for (const term *t = s->terms; t < s->terms + s->count; t++, resume(&s->scales)) {
        axis axes[MAX_AXES];
        axes[0] = (axis){1, {0}};
        for (int d = 0, listed = 1; d < list->rank; d++) {
            const int id = list->ids[d];
            const axis x = {list->extents[d], {t->strides[A][id], 0, s->c_strides[id]}};
            int at = d == inner ? 0 : listed++;
            for (; at > 1 && axes[at - 1].stride[A] > x.stride[A]; at--) axes[at] = axes[at - 1];
            axes[at] = x;
        }
        sum_axes(&s->scales, t, axes, list->rank, t->at[A], s->c);
    }
    s->is_stopped = should_stop(s->self, outputs * s->k);
}
