/* A strip is a few consecutive entries of a group, which are transformed together in L1.
 *
 * Where the entries are tiles along the last window, they share one long row of the buffer, so
 * that what neighbours have in common is loaded and transformed once.
 */
#include "winograd/boxes.h"
#include "winograd/winograd_tables.h"

typedef struct {
    const tile_axis *axis; /* The entries lie along it. */
    place first;
    int64_t entries, entry_pitch, pitch[WINDOWS];
    int64_t row;     /* It counts the vectors of a shared row, and is 0 if there is none. */
    int64_t vectors; /* The buffer holds so many before the transform, or after its inverse. */
} tile_strip;

/* Returns the strip that starts at one of a tensor's entries, and ends by `end`. */
NOINLINE tile_strip strip_at(const tables *t, int tensor, int64_t first, int64_t end) {
    const plan *p = t->plan;
    const window *w = p->windows;
    const int group = t->packed[tensor].entries;
    tile_strip s = {p->axes + p->groups[group].first_axis, place_of(p, group, first)};
    const int64_t left = smaller(end - first, s.axis->extent - first % s.axis->extent);
    s.entries = divide_up(left, divide_up(left, p->strip_entries[tensor]));
    s.entry_pitch = s.axis->move[LAST] / w[LAST].gap;
    s.row = s.entry_pitch ? (s.entries - 1) * s.entry_pitch + w[LAST].in[tensor].size : 0;
    s.pitch[2] = 1, s.pitch[1] = s.row ? s.row : w[LAST].in[tensor].size;
    s.pitch[0] = s.pitch[1] * w[1].points;
    if (!s.row) s.entry_pitch = s.pitch[0] * w[0].points;
    s.vectors = !s.row    ? s.entries * s.entry_pitch
        : w[0].points > 1 ? w[0].in[tensor].size * s.pitch[0]
                          : w[1].in[tensor].size * s.pitch[1];
    return s;
}

/* Returns the part of a strip that lies inside a tensor. */
NOINLINE box box_of(const plan *p, const tile_strip *s, int tensor) {
    box b = {.offset = s->first.offset[tensor]};
    b.axes[WINDOWS] = (box_axis){s->row ? 1 : s->entries, s->axis->stride[tensor], s->entry_pitch};
    for (int w = 0; w < WINDOWS; w++) {
        const window *x = &p->windows[w];
        const int64_t size = w == LAST && s->row ? s->row : x->in[tensor].size;
        int64_t low = x->in[tensor].low - s->first.along[w],
                high = x->in[tensor].high - s->first.along[w];
        if (x->gap > 1) low = divide_up(low, x->gap), high = divide_up(high, x->gap);
        low = low < 0 ? 0 : low, high = smaller(high, size);
        b.is_clipped |= high - low < size;
        b.axes[w] = (box_axis){high > low ? high - low : 0, x->in[tensor].stride, s->pitch[w]};
        b.offset += low * x->in[tensor].stride, b.position += low * s->pitch[w];
    }
    order_axes(&b);
    return b;
}

/* Transforms the buffer in place along one of the first two windows. */
INLINE void transform_across(const tables *t, int tensor, const tile_strip *s, const int w,
                             vec *buffer) {
    const window *x = t->plan->windows;
    if (x[w].points == 1) return;
    const int64_t others = w ? x[0].points : x[1].in[tensor].size;
    const int64_t columns = s->row ? 1 : x[LAST].in[tensor].size;
    for (int64_t i = 0; i < others; i++) {
        for (int64_t j = 0; j < columns; j++) {
            const lines own = {buffer + i * s->pitch[!w] + j, s->pitch[w],
                               s->row ? 1 : s->entry_pitch};
            t->packed[tensor].transforms[w](own, own, s->row ? s->row : s->entries);
        }
    }
}

/* The transform along the last window goes between the buffer and a block. */
INLINE void transform_along(const tables *t, int tensor, const tile_strip *s, vec *buffer,
                            vec *block) {
    const window *x = t->plan->windows;
    const packed *own = &t->packed[tensor];
    for (int64_t i = 0; i < x[0].points * x[1].points; i++) {
        const lines near = {buffer + i * s->pitch[1], 1, s->entry_pitch},
                    far = {block + i * x[LAST].points * own->point_pitch, own->point_pitch, 1};
        if (tensor == C) own->transforms[LAST](far, near, s->entries);
        else own->transforms[LAST](near, far, s->entries);
    }
}

typedef struct {
    int64_t first, count;
} span;

/* Transforms a block of A or B. `spans` has the block's part of each group. */
NOINLINE void transform_block(const tables *t, int tensor, const char *origin, const span spans[],
                              vec *buffer, vec *block) {
    const packed *own = &t->packed[tensor];
    const span entries = spans[own->entries], lanes = spans[own->lanes];
    for (int64_t entry = 0; entry < entries.count;) {
        const tile_strip s =
            strip_at(t, tensor, entries.first + entry, entries.first + entries.count);
        const box inside = box_of(t->plan, &s, tensor);
        for (int64_t v = 0; v * LANES < lanes.count; v++) {
            if (inside.is_clipped) __builtin_memset(buffer, 0, s.vectors * VECTOR_BYTES);
            load_box(type_of(tensor), buffer, origin, &inside,
                     t->lanes[tensor] + lanes.first + v * LANES);
            transform_across(t, tensor, &s, 0, buffer);
            transform_across(t, tensor, &s, 1, buffer);
            transform_along(t, tensor, &s, buffer, block + v * own->vector_pitch + entry);
        }
        entry += s.entries;
    }
}
