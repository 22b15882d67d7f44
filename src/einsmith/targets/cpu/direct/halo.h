/* Copies the part of A that a block's windows cover, with zeros wherever they reach outside it.
 *
 * Vectors lie along dimension 0. If they take every n-th position there, the copy sorts the
 * positions into n phases, so that a vector's lanes are adjacent whatever the stride.
 */
#include "kernels/prefetch.h"

typedef struct {
    int64_t start, extent; /* The position is `start` when every index is 0. */
    int64_t length;        /* The copy has this many positions, in each phase. */
    /* These are bytes in A and in the copy. Dimension 0's pitch is between phases. */
    int64_t stride, pitch;
} dimension;

/* How the elements of a row lie in A. */
typedef enum {
    ADJACENT_ROW,
    ALTERNATE_ROW,   /* It takes every other element. */
    INTERLEAVED_ROW, /* Its elements are apart, but the next row's follow them. */
    SCATTERED_ROW,
} row_layout;

typedef struct {
    int64_t phases, bytes, layout;
    dimension dimensions[DIMENSIONS];
} halo;

/* The part of a copy that A fills. */
typedef struct {
    int64_t first[DIMENSIONS], end[DIMENSIONS];
} box;

/* Returns what A fills of the block at `positions`. Dimension 0 still counts all phases. */
INLINE box inside_of(const halo *h, const int64_t positions[DIMENSIONS]) {
    box inside;
    for (int d = 0; d < DIMENSIONS; d++) {
        const dimension *x = &h->dimensions[d];
        const int64_t start = x->start + positions[d];
        inside.first[d] = start < 0 ? -start : 0;
        inside.end[d] = smaller(x->length * (d ? 1 : h->phases), x->extent - start);
    }
    return inside;
}

/* A row's last vector may spill zeros onto what follows, so rows must be copied in order. */
INLINE void copy_row(const row_layout layout, const char *from, int64_t stride, char *to,
                     int64_t count, interleaved_prefetch *ahead) {
    const int spacing = layout == ALTERNATE_ROW ? 2 : 1;
    advance_prefetch(ahead, (uint64_t)count / LANES + 1);
    if (layout == SCATTERED_ROW) {
        for (int64_t i = 0; i < count; i++)
            WRITE_AS(real, to + i * REAL_BYTES, read_real_part(A_TYPE, from + i * stride));
    } else if (count < LANES) {
        WRITE_AS(vec, to,
                 layout != ALTERNATE_ROW ? load_first(A_TYPE, from, (int)count)
                                         : load_first_alternate(from, (int)count));
    } else {
        for (int64_t i = 0;; i = smaller(i + LANES, count - LANES)) {
            const char *at = from + i * spacing * bytes_of(A_TYPE);
            if (layout != ALTERNATE_ROW) load_into(to + i * REAL_BYTES, A_TYPE, at);
            else WRITE_AS(vec, to + i * REAL_BYTES, load_alternate(at));
            if (i == count - LANES) break;
        }
    }
}

/* Copies rows that are adjacent in A while their elements are not, as with channels last. */
NOINLINE void copy_transposed(const char *from, int64_t stride, char *to, int64_t pitch,
                              int64_t rows, int64_t count, interleaved_prefetch *ahead) {
    int64_t offsets[LANES];
    for (int lane = 0; lane < LANES; lane++) offsets[lane] = smaller(lane, count - 1) * stride;
    words used;
    for (int at = 0; at < VECTOR_BYTES / 4; at++) used[at] = -(at * 4 < count * SCALAR_BYTES);
    for (int64_t i = 0;; i = smaller(i + LANES, count - LANES)) {
        for (int64_t row = 0; row < rows; row += PER_LANE128) {
            const char *source = from + i * stride + row * bytes_of(A_TYPE);
            const int height = (int)smaller(rows - row, PER_LANE128);
            advance_prefetch(ahead, height);
            vec columns[PER_LANE128];
            if (height < PER_LANE128) gather_transposed(A_TYPE, source, offsets, height, columns);
            else gather_transposed(A_TYPE, source, offsets, PER_LANE128, columns);
            UNROLL for (int j = 0; j < PER_LANE128; j++) {
                char *target = to + (row + j) * pitch + i * REAL_BYTES;
                if (j < height) WRITE_AS(words, target, (words)columns[j] & used);
            }
        }
        if (i >= count - LANES) break;
    }
}

/* Copies three interleaved rows that leave no gaps: a stride of 3, or red, green and blue. */
INLINE void copy_thirds(const char *from, char *to, int64_t pitch, int64_t count,
                        interleaved_prefetch *ahead) {
    for (int64_t i = 0;; i = smaller(i + LANES, count - LANES)) {
        advance_prefetch(ahead, 3);
        vec rows[3];
        load_thirds(from + 3 * i * REAL_BYTES, rows);
        UNROLL for (int row = 0; row < 3; row++) {
            WRITE_AS(vec, to + row * pitch + i * REAL_BYTES, rows[row]);
        }
        if (i == count - LANES) break;
    }
}

INLINE void copy_interleaved(const char *from, int64_t stride, char *to, int64_t pitch,
                             int64_t rows, int64_t count, interleaved_prefetch *ahead) {
    const bool are_thirds = is_native(A_TYPE) && rows == 3 && stride == 3 * REAL_BYTES;
    if (HAS_AVX512 && are_thirds && count >= LANES) copy_thirds(from, to, pitch, count, ahead);
    else copy_transposed(from, stride, to, pitch, rows, count, ahead);
}

/* Some positions of dimension 0, at the box's first position in the others. */
typedef struct {
    const char *from;
    char *to;
    int64_t count; /* Each phase has this many positions. */
    bool has_every_phase;
    interleaved_prefetch *ahead;
} stretch;

/* Copies dimension `d` and those inside it. */
static void copy_box(const halo *h, const box *inside, int d, stretch x) {
    const int64_t stride = h->dimensions[d].stride, pitch = h->dimensions[d].pitch;
    const int64_t along = h->dimensions[0].stride * h->phases;
    int64_t left = inside->end[d] - inside->first[d];
    if (d > 1) {
        for (; left > 0; left--, x.from += stride, x.to += pitch) copy_box(h, inside, d - 1, x);
    } else if (h->phases > 2 && x.has_every_phase) {
        for (; left > 0; left--, x.from += stride, x.to += pitch)
            copy_interleaved(x.from, along, x.to, h->dimensions[0].pitch, h->phases, x.count,
                             x.ahead);
    } else if (x.count == 1) {
        for (; left > 0; left--, x.from += stride, x.to += pitch)
            WRITE_AS(real, x.to, read_real_part(A_TYPE, x.from));
    } else if (h->layout == ADJACENT_ROW) {
        for (; left > 0; left--, x.from += stride, x.to += pitch)
            copy_row(ADJACENT_ROW, x.from, along, x.to, x.count, x.ahead);
    } else if (h->layout == ALTERNATE_ROW) {
        for (; left > 0; left--, x.from += stride, x.to += pitch)
            copy_row(ALTERNATE_ROW, x.from, along, x.to, x.count, x.ahead);
    } else if (h->layout == INTERLEAVED_ROW && left > 1) {
        copy_interleaved(x.from, along, x.to, pitch, left, x.count, x.ahead);
    } else {
        for (; left > 0; left--, x.from += stride, x.to += pitch)
            copy_row(SCATTERED_ROW, x.from, along, x.to, x.count, x.ahead);
    }
}

/* Copies positions `first` up to `end` of one phase, or of all. `x` is at position 0. */
NOINLINE void copy_phase(const halo *h, const box *inside, stretch x, int64_t phase, int64_t first,
                         int64_t end) {
    if (first >= end) return;
    x.from += (first * h->phases + phase) * h->dimensions[0].stride;
    x.to += phase * h->dimensions[0].pitch + first * REAL_BYTES;
    x.count = end - first;
    copy_box(h, inside, DIMENSIONS - 1, x);
}

/* Clears positions `first` up to `end` of a dimension other than 0. */
NOINLINE void clear_positions(const halo *h, const dimension *x, int64_t first, int64_t end,
                              char *copy) {
    if (first < 0) first = 0;
    if ((end = smaller(end, x->length)) <= first) return;
    const int64_t bytes = (end - first) * x->pitch, period = x->length * x->pitch;
    const char *last = copy + h->phases * h->dimensions[0].pitch;
    for (copy += first * x->pitch; copy < last; copy += period) {
        for (int64_t at = 0; at < bytes; at += VECTOR_BYTES) {
            WRITE_AS(vec, copy + at, (vec){0});
            OPAQUE(at); /* A call of memset would take longer than most of these rows. */
        }
    }
}

/* Clears only what the last box filled and this one will not. */
INLINE void clear_outside(const halo *h, const box *inside, const box *last, char *copy) {
    if (inside->first[0] > last->first[0] || inside->end[0] < last->end[0]) {
        __builtin_memset(copy, 0, h->bytes);
        return;
    }
    for (int d = 1; d < DIMENSIONS; d++) {
        if (inside->first[d] > last->first[d])
            clear_positions(h, &h->dimensions[d], last->first[d], inside->first[d], copy);
        if (inside->end[d] < last->end[d])
            clear_positions(h, &h->dimensions[d], inside->end[d], last->end[d], copy);
    }
}

/* Copies one block's halo. Outside `last`, the box of the copy before, all is zero. */
NOINLINE void copy_halo(const halo *h, const char *origin, const int64_t positions[DIMENSIONS],
                        box *last, char *copy, interleaved_prefetch *ahead) {
    const box inside = inside_of(h, positions);
    clear_outside(h, &inside, last, copy);
    *last = inside;
    stretch x = {.from = origin, .to = copy, .ahead = ahead};
    for (int d = 1; d < DIMENSIONS; d++) {
        if (inside.first[d] >= inside.end[d]) return;
        x.from += inside.first[d] * h->dimensions[d].stride;
        x.to += inside.first[d] * h->dimensions[d].pitch;
    }
    /* Many phases of adjacent elements are a transpose too, but for a position at either end. */
    const int64_t common_first = divide_up(inside.first[0], h->phases),
                  common_end = inside.end[0] / h->phases;
    const bool go_together = h->phases > 2 && h->dimensions[0].stride == bytes_of(A_TYPE)
        && common_end - common_first >= LANES;
    for (int64_t phase = 0; phase < h->phases && phase < inside.end[0]; phase++) {
        const int64_t first = divide_up(inside.first[0] - phase, h->phases),
                      end = divide_up(inside.end[0] - phase, h->phases);
        copy_phase(h, &inside, x, phase, first, go_together ? common_first : end);
        if (go_together) copy_phase(h, &inside, x, phase, common_end, end);
    }
    x.has_every_phase = true;
    if (go_together) copy_phase(h, &inside, x, 0, common_first, common_end);
}
