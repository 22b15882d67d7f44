/* Multiplies all the terms of a sum as one matrix product, so that C is written once.
 *
 * One axis gives the rows, one gives the columns, and the others are loops. Every address is
 * strided, so even a tiny block needs no table. A stays in place, and so does B where it can.
 */
#include "sparse/sums.h"

enum { PACKED_BYTES = 192 << 10, CACHED_BYTES = 8 << 10, STRIP_BYTES = MR * SCALAR_BYTES };

enum { LEAST_STRIP_K = 32, MANY_TILES = 4 };

/* A term, with B as the operand that has the columns. */
typedef struct {
    const char *a, *b, *panel; /* The panel is B's packed copy, or else B. */
    int64_t k, a_step, b_step, panel_step, a_pitch, b_pitch;
} segment;

typedef struct {
    block_sum *sum;
    int side; /* This operand of the terms has the columns. */
    char *c;
    int64_t rows, columns, c_row_pitch, c_pitch;
    axis_list loops; /* The first `row_loops` leave B where it is. */
    int row_loops;
    bool packs, packs_a;
    int64_t first, end, packed_pitch; /* B is ready from the first vector up to the end. */
    segment segments[MAX_TERMS], *segments_end;
} panels;

/* The last vector moves back until it is full. */
INLINE int64_t column_of(const panels *p, int64_t vector) {
    return p->columns < LANES ? 0 : smaller(vector * LANES, p->columns - LANES);
}

INLINE bool is_one(scalar x) { return x.part[0] == 1 && (PARTS == 1 || x.part[PARTS - 1] == 0); }

NOINLINE void write_sums(const panels *p, const vec *sums, char *c, int64_t vector, int mr,
                         int nv) {
    const int count = smaller(LANES, p->columns);
    int64_t lanes[LANES];
    const int64_t *offsets = p->c_pitch == SCALAR_BYTES ? NULL : lanes;
    if (offsets) list_lanes(lanes, p->columns, p->c_pitch);
    for (int v = 0; v < nv; v++) {
        const int64_t column = column_of(p, vector + v), repeated = (vector + v) * LANES - column;
        char *to = c + column * p->c_pitch;
        for (int i = 0; i < mr; i++, to += p->c_row_pitch) {
            if (p->sum->scales.is_scaled)
                write_apart(&p->sum->scales, to, offsets, sums[i * nv + v], count, repeated);
            else write_lanes(to, offsets, sums[i * nv + v], count);
        }
    }
}

INLINE void add_step(vec sums[][MAX_NV], const char *const a[], int64_t in_a, const char *const b[],
                     int64_t in_b, const int mr, const int nv) {
    vec of_b[MAX_NV];
    UNROLL for (int v = 0; v < nv; v++) of_b[v] = READ_AS(vec, b[v] + in_b);
    UNROLL for (int i = 0; i < mr * PARTS; i++) {
        const vec of_a = splat_real(READ_AS(real, a[i / PARTS] + in_a + i % PARTS * REAL_BYTES));
        UNROLL for (int v = 0; v < nv; v++) sums[i][v] = add_product(sums[i][v], of_a, of_b[v]);
    }
}

/* The loop over a packed B is unrolled, and each tile of a strip prefetches a part of A's next. */
INLINE void add_segment(vec sums[][MAX_NV], const segment *x, int64_t row, const int64_t in_panel[],
                        bool unrolls, int64_t tile, const int mr, const int nv) {
    enum { STEPS = 4 };
    const char *a[MR], *b[MAX_NV];
    UNROLL for (int i = 0; i < mr; i++) {
        a[i] = x->a + (row + i) * x->a_pitch;
        OPAQUE(a[i]);
    }
    UNROLL for (int v = 0; v < nv; v++) {
        b[v] = x->panel + in_panel[v];
        OPAQUE(b[v]);
    }
    int64_t in_a = 0, in_b = 0, left = x->k;
    if (unrolls && left >= 2 * STEPS) {
        const char *ahead = a[0] + (2 * MR + tile % MR) * x->a_pitch + tile % STEPS * x->a_step;
        const int64_t end = (left & -STEPS) * VECTOR_BYTES;
        do {
            __builtin_prefetch(ahead + in_a, 0, 2);
            UNROLL for (int i = 0; i < STEPS; i++, in_a += x->a_step) {
                OPAQUE(in_a);
                add_step(sums, a, in_a, b, in_b + i * VECTOR_BYTES, mr, nv);
            }
            in_b += STEPS * VECTOR_BYTES;
            OPAQUE(in_b);
        } while (in_b < end);
        left %= STEPS;
    }
    for (; left; left--, in_a += x->a_step, in_b += x->panel_step) {
        OPAQUE(in_a);
        OPAQUE(in_b);
        add_step(sums, a, in_a, b, in_b, mr, nv);
    }
}

/* Computes the tiles of one strip of rows, from one vector of the columns up to another. */
INLINE void multiply_strip(const panels *p, const segment *first, const segment *last, int64_t row,
                           int64_t vector, int64_t end, const int mr, const int nv) {
    const box *scales = &p->sum->scales;
    const bool is_whole = p->c_pitch == SCALAR_BYTES && p->columns >= LANES;
    const bool is_plain = is_whole && !scales->is_scaled;
    const bool only_adds = is_whole && is_one(scales->alpha) && is_one(scales->beta);
    char *const c = p->c + row * p->c_row_pitch;
    for (; vector < end; vector += nv) {
        vec sums[REAL_ROWS][MAX_NV];
        int64_t columns[MAX_NV], in_panel[MAX_NV];
        UNROLL for (int v = 0; v < nv; v++) {
            columns[v] =
                (v < nv - 1 ? (vector + v) * LANES : column_of(p, vector + v)) * SCALAR_BYTES;
            in_panel[v] = p->packs ? (vector + v - p->first) * p->packed_pitch : columns[v];
            UNROLL for (int i = 0; i < mr * PARTS; i++) sums[i][v] = (vec){0};
        }
        for (int i = 0; i < mr && is_whole && p->sum->k > 16; i++) {
            __builtin_prefetch(c + i * p->c_row_pitch + columns[0], 1);
            __builtin_prefetch(c + i * p->c_row_pitch + columns[nv - 1] + VECTOR_BYTES - 1, 1);
        }
        for (const segment *x = first; x < last; x++)
            add_segment(sums, x, row, in_panel, mr == MR && nv > 1 && p->packs,
                        (vector - p->first) / nv, mr, nv);
        if (is_plain || (only_adds && (vector + nv) * LANES <= p->columns)) {
            const int64_t pitch = p->c_row_pitch;
            UNROLL for (int i = 0; i < mr; i++) {
                UNROLL for (int v = 0; v < nv; v++) {
                    char *to = c + i * pitch + columns[v];
                    const vec sum = joined(sums, i, v, (words){0});
                    store(to, is_plain ? sum : sum + load(C_TYPE, to));
                }
            }
            continue;
        }
        vec spilled[MR * MAX_NV];
        UNROLL for (int i = 0; i < mr; i++) {
            UNROLL for (int v = 0; v < nv; v++) spilled[i * nv + v] =
                joined(sums, i, v, (words){0});
        }
        write_sums(p, spilled, c, vector, mr, nv);
    }
}

/* Tiles are three vectors wide, but for the last one or two. */
INLINE void multiply_across(const panels *p, const segment *first, const segment *last, int64_t row,
                            const int mr) {
    const int64_t vectors = p->end - p->first, left = vectors % MAX_NV;
    if (vectors == 1) {
        multiply_strip(p, first, last, row, p->first, p->end, mr, 1);
        return;
    }
    const int64_t narrow = p->end - (left == 1 ? 4 : left);
    if (narrow > p->first) multiply_strip(p, first, last, row, p->first, narrow, mr, 3);
    if (left) multiply_strip(p, first, last, row, narrow, p->end, mr, 2);
}

/* Adjacent rows use only a part of each cache line, so a strip that meets many tiles is copied. */
INLINE segment packed_strip(const panels *p, int64_t row, char *strip) {
    char *to = strip;
    for (const segment *x = p->segments; x < p->segments_end; x++) {
        const char *from = x->a + row * SCALAR_BYTES;
        for (int64_t left = x->k, step = x->a_step; left; left--, from += step, to += STRIP_BYTES) {
            __builtin_prefetch(from + 2 * LINE_BYTES, 0, 2);
            __builtin_memcpy(to, from, STRIP_BYTES);
        }
    }
    return (segment){.a = (const char *)((uintptr_t)strip - row * SCALAR_BYTES),
                     .panel = p->segments->panel,
                     .k = p->sum->k,
                     .a_step = STRIP_BYTES,
                     .panel_step = VECTOR_BYTES,
                     .a_pitch = SCALAR_BYTES};
}

NOINLINE void multiply_all_rows(const panels *p) {
    segment whole;
    int64_t row = 0;
    for (; row + MR <= p->rows; row += MR) {
        if (p->packs_a) whole = packed_strip(p, row, p->sum->scratch);
        const segment *first = p->packs_a ? &whole : p->segments;
        multiply_across(p, first, p->packs_a ? first + 1 : p->segments_end, row, MR);
    }
    if (MR > 4 && row + 4 <= p->rows)
        multiply_across(p, p->segments, p->segments_end, row, 4), row += 4;
    if (MR > 3 && p->rows - row == 3) multiply_across(p, p->segments, p->segments_end, row, 3);
    else if (MR > 2 && p->rows - row == 2) multiply_across(p, p->segments, p->segments_end, row, 2);
    else if (p->rows - row == 1) multiply_across(p, p->segments, p->segments_end, row, 1);
}

/* Each vector of the columns becomes a run along K. */
static void pack_segment(const panels *p, const segment *x) {
    int64_t lanes[LANES];
    const int64_t *offsets = x->b_pitch == SCALAR_BYTES ? NULL : lanes;
    if (offsets) list_lanes(lanes, p->columns, x->b_pitch);
    const int64_t steps = offsets ? x->k : PACKED_STEPS;
    for (int64_t k = 0; k < x->k; k += steps) {
        for (int64_t v = p->first; v < p->end; v++) {
            pack_steps((vec *)(x->panel + (v - p->first) * p->packed_pitch) + k,
                       x->b + column_of(p, v) * x->b_pitch + k * x->b_step, x->b_step,
                       smaller(steps, x->k - k), offsets, smaller(LANES, p->columns));
        }
    }
}

INLINE void move_along(panels *p, int id, int64_t distance) {
    const term *t = p->sum->terms;
    p->c += distance * p->sum->c_strides[id];
    for (segment *x = p->segments; x < p->segments_end; x++, t++) {
        x->a += distance * t->strides[A + B - p->side][id];
        x->b += distance * t->strides[p->side][id];
    }
}

/* Runs the loops below `level`. B is made ready outside those that leave it where it is. */
static void run_loops(panels *p, int level, bool is_ready) {
    if (level == p->row_loops && !is_ready) {
        const int64_t vectors = divide_up(p->columns, LANES), bytes = vectors * p->packed_pitch;
        const int64_t each = !p->packs || bytes <= PACKED_BYTES || vectors <= MAX_NV
            ? vectors
            : divide_up(vectors, divide_up(bytes, PACKED_BYTES) * MAX_NV) * MAX_NV;
        for (p->first = 0; p->first < vectors && !p->sum->is_stopped; p->first = p->end) {
            p->end = smaller(p->first + each, vectors);
            for (segment *x = p->segments; x < p->segments_end; x++) {
                if (p->packs) pack_segment(p, x);
                else x->panel = x->b;
            }
            if (level) run_loops(p, level, true);
            else multiply_all_rows(p);
            p->sum->is_stopped = should_stop(p->sum->self, p->rows * each * LANES * p->sum->k);
        }
    } else if (level) {
        const int id = p->loops.ids[level - 1];
        const int64_t extent = p->loops.extents[level - 1];
        for (int64_t i = 0; i < extent; i++, move_along(p, id, 1))
            run_loops(p, level - 1, is_ready);
        move_along(p, id, -extent);
    } else {
        multiply_all_rows(p);
    }
}

/* The columns lie along that one of the axes, or along none if it is -1. */
static void multiply_panels(block_sum *s, const axis_list *axes, int across) {
    const int column_id = across < 0 ? -1 : axes->ids[across];
    const int row_group = across >= 0 && s->groups[column_id] == ROWS ? COLUMNS : ROWS;
    int down = -1;
    for (int d = 0; d < axes->rank; d++) {
        if (s->groups[axes->ids[d]] != row_group) continue;
        if (down < 0 || axes->extents[d] > axes->extents[down]) down = d;
    }
    panels p;
    p.sum = s, p.c = s->c, p.side = row_group == ROWS ? B : A, p.loops.rank = 0;
    p.rows = down < 0 ? 1 : axes->extents[down];
    p.c_row_pitch = down < 0 ? 0 : s->c_strides[axes->ids[down]];
    p.columns = across < 0 ? 1 : axes->extents[across];
    p.c_pitch = across < 0 ? SCALAR_BYTES : s->c_strides[column_id];
    int64_t uses = p.rows;
    for (int d = 0; d < axes->rank; d++) {
        if (d == down || s->groups[axes->ids[d]] != row_group) continue;
        append(&p.loops, axes->ids[d], axes->extents[d]), uses *= axes->extents[d];
    }
    p.row_loops = p.loops.rank;
    for (int d = 0; d < axes->rank; d++) {
        if (d != across && s->groups[axes->ids[d]] != row_group)
            append(&p.loops, axes->ids[d], axes->extents[d]);
    }

    const int a = A + B - p.side, b = p.side;
    const bool is_reused =
        uses * PARTS > 2 * REAL_ROWS && s->k * p.columns * SCALAR_BYTES > CACHED_BYTES;
    p.packs = p.columns < LANES || is_reused;
    p.packed_pitch = (s->k | 1) * VECTOR_BYTES; /* An odd pitch spreads over the sets. */
    p.segments_end = p.segments + s->count;
    const char *packed = s->scratch + KC * STRIP_BYTES; /* A strip of A comes first. */
    for (int64_t i = 0; i < s->count; packed += s->terms[i++].k * VECTOR_BYTES) {
        const term *t = &s->terms[i];
        p.segments[i] = (segment){t->at[a],
                                  t->at[b],
                                  packed,
                                  t->k,
                                  t->steps[a],
                                  t->steps[b],
                                  0,
                                  down < 0 ? 0 : t->strides[a][axes->ids[down]],
                                  across < 0 ? SCALAR_BYTES : t->strides[b][column_id]};
        p.packs |= p.segments[i].b_pitch != SCALAR_BYTES;
    }
    p.packs_a =
        p.packs && s->k <= KC && s->k >= LEAST_STRIP_K && p.columns >= MANY_TILES * MAX_NV * LANES;
    for (segment *x = p.segments; x < p.segments_end; x++) {
        x->panel_step = p.packs ? VECTOR_BYTES : x->b_step;
        p.packs_a &= x->a_pitch == SCALAR_BYTES;
    }
    run_loops(&p, p.loops.rank, false);
}
