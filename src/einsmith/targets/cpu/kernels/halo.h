/* Load: copies what a block's windows cover of A, with zeros wherever that lies outside it.
 *
 * Vectors lie along dimension 0. If they take every n-th position there, the copy sorts the
 * positions into n phases, so that a vector's lanes are adjacent whatever the stride.
 */
#include "tables.h"

typedef struct {
    int64_t start, extent; /* the position when every index is 0, and how many positions A has */
    int64_t length;        /* of the copy; in dimension 0, of one phase */
    int64_t stride, pitch; /* in bytes, in A and in the copy; in dimension 0, between phases */
} dimension;

typedef struct {
    int64_t phases, bytes;
    dimension dimensions[DIMENSIONS];
} halo;

/* The part of a copy that A fills. */
typedef struct {
    int64_t first[DIMENSIONS], end[DIMENSIONS];
} box;

/* `positions` are those of the block's origin. Dimension 0 still counts all phases. */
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
INLINE void copy_row(const int spacing, const char *from, int64_t stride, char *to, int64_t count) {
    if (spacing == 0) {
        for (int64_t i = 0; i < count; i++)
            WRITE_AS(real, to + i * REAL_BYTES, read_real_part(A_TYPE, from + i * stride));
    } else if (count < LANES) {
        WRITE_AS(vec, to,
                 spacing == 1 ? load_first(A_TYPE, from, (int)count)
                              : load_first_alternate(from, (int)count));
    } else {
        for (int64_t i = 0;; i = smaller(i + LANES, count - LANES)) {
            const char *at = from + i * spacing * bytes_of(A_TYPE);
            WRITE_AS(vec, to + i * REAL_BYTES,
                     spacing == 1 ? load(A_TYPE, at) : load_alternate(at));
            if (i == count - LANES) break;
        }
    }
}

/* Where rows are adjacent in A and their elements are not, as when the channels come last. */
NOINLINE void copy_transposed(const char *from, int64_t stride, char *to, int64_t pitch,
                              int64_t rows, int64_t count) {
    int64_t offsets[LANES];
    for (int lane = 0; lane < LANES; lane++) offsets[lane] = smaller(lane, count - 1) * stride;
    words used;
    for (int at = 0; at < VECTOR_BYTES / 4; at++) used[at] = -(at * 4 < count * SCALAR_BYTES);
    for (int64_t i = 0;; i = smaller(i + LANES, count - LANES)) {
        for (int64_t row = 0; row < rows; row += PIECE_LANES) {
            const char *source = from + i * stride + row * bytes_of(A_TYPE);
            const int height = (int)smaller(rows - row, PIECE_LANES);
            vec columns[PIECE_LANES];
            if (height < PIECE_LANES) gather_transposed(A_TYPE, source, offsets, height, columns);
            else gather_transposed(A_TYPE, source, offsets, PIECE_LANES, columns);
            UNROLL for (int j = 0; j < PIECE_LANES; j++) {
                char *target = to + (row + j) * pitch + i * REAL_BYTES;
                if (j < height) WRITE_AS(words, target, (words)columns[j] & used);
            }
        }
        if (i >= count - LANES) break;
    }
}

/* Dimension `d` and those inside it. Both addresses are of the box's first element. */
static void copy_box(const halo *h, const box *inside, int d, const char *from, char *to,
                     int64_t count) {
    const int64_t stride = h->dimensions[d].stride, pitch = h->dimensions[d].pitch;
    const int64_t along = h->dimensions[0].stride * h->phases;
    int64_t left = inside->end[d] - inside->first[d];
    if (d > 1) {
        for (; left > 0; left--, from += stride, to += pitch)
            copy_box(h, inside, d - 1, from, to, count);
    } else if (along == bytes_of(A_TYPE)) {
        for (; left > 0; left--, from += stride, to += pitch) copy_row(1, from, along, to, count);
    } else if (along == 2 * REAL_BYTES && is_native(A_TYPE)) {
        for (; left > 0; left--, from += stride, to += pitch) copy_row(2, from, along, to, count);
    } else if (stride == bytes_of(A_TYPE) && left > 1) {
        copy_transposed(from, along, to, pitch, left, count);
    } else {
        for (; left > 0; left--, from += stride, to += pitch) copy_row(0, from, along, to, count);
    }
}

/* `last` is the box of the copy before; where that has not moved, its zeros still stand. */
NOINLINE void copy_halo(const halo *h, const char *origin, const int64_t positions[DIMENSIONS],
                        box *last, char *copy) {
    const box inside = inside_of(h, positions);
    if (__builtin_memcmp(&inside, last, sizeof inside)) __builtin_memset(copy, 0, h->bytes);
    *last = inside;
    int64_t from = 0, to = 0;
    for (int d = 1; d < DIMENSIONS; d++) {
        if (inside.first[d] >= inside.end[d]) return;
        from += inside.first[d] * h->dimensions[d].stride;
        to += inside.first[d] * h->dimensions[d].pitch;
    }
    for (int64_t phase = 0; phase < h->phases && phase < inside.end[0]; phase++) {
        const int64_t first = divide_up(inside.first[0] - phase, h->phases),
                      count = divide_up(inside.end[0] - phase, h->phases) - first;
        if (count <= 0) continue;
        copy_box(h, &inside, DIMENSIONS - 1,
                 origin + (from + (first * h->phases + phase) * h->dimensions[0].stride),
                 copy + to + phase * h->dimensions[0].pitch + first * REAL_BYTES, count);
    }
}
