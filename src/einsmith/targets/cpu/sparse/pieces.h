/* Runs a sum's terms one by one on the small kernel, which suits dots and element-wise products. */
#include "sparse/sums.h"

enum { PIECE_ELEMENTS = 1 << 15 }; /* Each tensor of a piece has at most so many. */

/* Halves the product until it is small. K is short enough already. */
static void multiply_pieces(block_sum *s, plan *p, arrays data) {
    int64_t counts[GROUPS];
    axis *slowest[GROUPS] = {0}, *x = p->axes;
    for (int g = 0; g < GROUPS; g++) {
        counts[g] = 1;
        for (const axis *end = x + p->ranks[g]; x < end; x++) {
            counts[g] *= x->extent;
            if (x->extent > 1) slowest[g] = x;
        }
    }
    const int side = counts[ROWS] < counts[COLUMNS] ? COLUMNS : ROWS;
    const int64_t other = counts[ROWS + COLUMNS - side], k = counts[K];
    if (counts[BATCH] * counts[side] * (other < k ? k : other) <= PIECE_ELEMENTS) {
        tables t;
        choose_method(p, &t);
        multiply_share(&t, &data, s->scratch, 0);
        s->is_stopped = should_stop(s->self, counts[BATCH] * counts[side] * other * k);
        return;
    }
    x = slowest[counts[BATCH] > 1 ? BATCH : side];
    const int64_t extent = x->extent, half = x->extent = extent / 2;
    multiply_pieces(s, p, data);
    data.a += half * x->stride[A], data.b += half * x->stride[B], data.c += half * x->stride[C];
    x->extent = extent - half;
    if (!s->is_stopped) multiply_pieces(s, p, data);
    x->extent = extent;
}

static void multiply_each_term(block_sum *s, const axis_list *axes) {
    for (const term *t = s->terms; t < s->terms + s->count; t++, resume(&s->scales)) {
        plan p;
        axis *x = p.axes;
        p.threads = 1;
        for (int g = BATCH; g < K; g++) {
            const axis *first = x;
            for (int d = 0; d < axes->rank; d++) {
                const int id = axes->ids[d];
                if (s->groups[id] != g) continue;
                *x++ = (axis){axes->extents[d],
                              {t->strides[A][id], t->strides[B][id], s->c_strides[id]}};
            }
            p.ranks[g] = x - first;
        }
        if ((p.ranks[K] = t->k > 1)) *x++ = (axis){t->k, {t->steps[A], t->steps[B], 0}};
        const scalar scales[] = {s->scales.alpha, s->scales.beta};
        const arrays data = {
            .a = t->at[A], .b = t->at[B], .c = s->c, .alpha_beta = (const char *)scales};
        multiply_pieces(s, &p, data);
    }
}
