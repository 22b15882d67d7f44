/* Turns a block of products back into results, and writes them. */
#include "winograd/strips.h"

/* Runs its body at each position of a tensor's tile. */
#define EACH_POSITION(i, windows, tensor)                                                          \
    for (int64_t i[WINDOWS] = {0}; i[0] < windows[0].in[tensor].size; i[0]++)                      \
        for (i[1] = 0; i[1] < windows[1].in[tensor].size; i[1]++)                                  \
            for (i[2] = 0; i[2] < windows[2].in[tensor].size; i[2]++)

INLINE bool is_inside(const window *x, int tensor, int64_t at) {
    return x->in[tensor].low <= at && at < x->in[tensor].high;
}

/* Adds one tap's products to the sums of a strip, as the formula has them. */
INLINE void add_tap(const plan *p, const tile_strip *s, const char *a, const place *k,
                    const int64_t tap[WINDOWS], vec weights, vec *sums) {
    EACH_POSITION(i, p->windows, C) {
        int64_t offset = 0, position = 0, along[WINDOWS];
        bool is_negated = false, exists = true;
        UNROLL for (int w = 0; w < WINDOWS; w++) {
            const window *x = &p->windows[w];
            const int64_t at = x->is_complex ? i[w] ^ tap[w] : i[w] + tap[w];
            if (x->is_complex)
                is_negated =
                    (at && tap[w]) ^ (at && p->conjugates[A]) ^ (tap[w] && p->conjugates[B]);
            offset += at * x->in[A].stride, position += i[w] * s->pitch[w];
            along[w] = s->first.along[w] + k->along[w] + at * x->gap;
            exists &= w == LAST || is_inside(x, A, along[w]);
        }
        const vec factor = is_negated ? -weights : weights;
        for (int64_t entry = 0; entry < s->entries; entry++) {
            const int64_t at = along[LAST] + entry * s->axis->move[LAST];
            const real element = exists && is_inside(&p->windows[LAST], A, at)
                ? read_real_part(A_TYPE, a + offset + entry * s->axis->stride[A])
                : 0;
            sums[position + entry * s->entry_pitch] += element * factor;
        }
    }
}

/* A transform spreads an infinity or a NaN over its tile, so such a strip is summed again. */
NOINLINE void sum_directly(const tables *t, const tile_strip *s, const char *const origins[],
                           int64_t column, vec *sums, worker *self) {
    const plan *p = t->plan;
    __builtin_memset(sums, 0, s->vectors * VECTOR_BYTES);
    for (int64_t step = 0; step < p->groups[K].extent; step++) {
        if (should_stop(self, s->vectors * LANES * 16)) return;
        const place k = place_of(p, K, step);
        EACH_POSITION(tap, p->windows, B) {
            const char *b = origins[B] + k.offset[B];
            bool exists = true;
            UNROLL for (int w = 0; w < WINDOWS; w++) {
                b += tap[w] * p->windows[w].in[B].stride;
                exists &= is_inside(&p->windows[w], B, k.along[w] + tap[w] * p->windows[w].gap);
            }
            if (!exists) continue;
            add_tap(p, s, origins[A] + s->first.offset[A] + k.offset[A], &k, tap,
                    gather(B_TYPE, b, t->lanes[B] + column), sums);
        }
    }
}

INLINE bool are_finite(const vec *values, int64_t count) {
    words nans = {0};
    for (int64_t i = 0; i < count; i++) nans |= (words)(values[i] - values[i]);
    int32_t any = 0;
    UNROLL for (int i = 0; i < VECTOR_BYTES / 4; i++) any |= nans[i];
    return !any;
}

/* Multiplies a strip by a real or a complex scale. A real one has no cross terms. */
NOINLINE void scale_strip(const plan *p, const tile_strip *s, vec *values, real re, real im) {
    if (im == 0) {
        for (int64_t i = 0; i < s->vectors; i++) values[i] *= re;
        return;
    }
    int parts = 0;
    while (!p->windows[parts].is_complex) parts++;
    EACH_POSITION(i, p->windows, C)
    for (int64_t entry = 0; entry < s->entries && !i[parts]; entry++) {
        vec *x = values + i[0] * s->pitch[0] + i[1] * s->pitch[1] + i[2] + entry * s->entry_pitch;
        const vec a = x[0], b = x[s->pitch[parts]];
        x[0] = re * a - im * b;
        x[s->pitch[parts]] = re * b + im * a;
    }
}

/* An extra that is the same all over the strip has one vector, and any other a whole buffer. */
INLINE void apply_epilogue(const tables *t, const tile_strip *s, const char *const origins[],
                           const box boxes[], int64_t column, int64_t absent, vec *sums) {
    const int64_t buffer_vectors = t->plan->buffer_vectors;
    int64_t steps[EXTRAS + 1];
    UNROLL for (int e = 0; e < EXTRAS; e++) {
        const box *own = &boxes[TENSORS + e];
        steps[e] = own->axes[0].stride || own->axes[1].stride || own->axes[2].stride
            || own->axes[3].stride;
        const box single = {own->offset, 0, false, {{1}, {1}, {1}, {1}}};
        load_box(type_of(TENSORS + e), sums + (1 + e) * buffer_vectors, origins[TENSORS + e],
                 steps[e] ? own : &single, t->lanes[TENSORS + e] + column);
    }
    for (int64_t i = 0; i < s->vectors; i++) {
        vec total = sums[i], extras[EXTRAS + 1];
        UNROLL for (int e = 0; e < EXTRAS; e++) extras[e] =
            sums[(1 + e) * buffer_vectors + i * steps[e]];
        (void)total, (void)extras, (void)absent;
        sums[i] = EPILOGUE;
    }
}

NOINLINE void write_block(const tables *t, const arrays *data, const char *const origins[],
                          const span spans[], vec *buffer, vec *block, worker *self) {
    const plan *p = t->plan;
    const bool is_complex =
        p->windows[0].is_complex || p->windows[1].is_complex || p->windows[2].is_complex;
    const real *scales = (const real *)data->alpha_beta;
    const real alpha[2] = {scales[0], is_complex ? scales[1] : 0},
               beta[2] = {scales[1 + is_complex], is_complex ? scales[3] : 0};
    vec *old = buffer + (1 + EXTRAS) * p->buffer_vectors;
    const span rows = spans[ROWS], columns = spans[COLUMNS];
    for (int64_t entry = 0; entry < rows.count;) {
        const tile_strip s = strip_at(t, C, rows.first + entry, rows.first + rows.count);
        box boxes[ALL_TENSORS];
        for (int tensor = C; tensor < ALL_TENSORS; tensor++) boxes[tensor] = box_of(p, &s, tensor);
        for (int64_t v = 0; v * LANES < columns.count; v++) {
            const int64_t column = columns.first + v * LANES, *lanes = t->lanes[C] + column;
            transform_along(t, C, &s, buffer, block + v * t->packed[C].vector_pitch + entry);
            transform_across(t, C, &s, 1, buffer);
            transform_across(t, C, &s, 0, buffer);
            if (!are_finite(buffer, s.vectors)) sum_directly(t, &s, origins, column, buffer, self);
            if (HAS_EPILOGUE) apply_epilogue(t, &s, origins, boxes, column, data->absent, buffer);
            if (alpha[0] != 1 || alpha[1] != 0) scale_strip(p, &s, buffer, alpha[0], alpha[1]);
            if (beta[0] != 0 || beta[1] != 0) {
                load_box(C_TYPE, old, origins[C], &boxes[C], lanes);
                scale_strip(p, &s, old, beta[0], beta[1]);
                for (int64_t i = 0; i < s.vectors; i++) buffer[i] += old[i];
            }
            store_box(buffer, (char *)origins[C], &boxes[C], lanes);
        }
        entry += s.entries;
    }
}
