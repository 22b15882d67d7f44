/* Moves a box of a tensor to or from a buffer that has one vector for each position. */
#include "kernels/tables.h"

enum { BOX_RANK = 4 };

typedef struct {
    int64_t count, stride, pitch; /* The stride is in bytes, and the pitch in vectors. */
} box_axis;

typedef struct {
    int64_t offset, position; /* It starts here, in the tensor and in the buffer. */
    bool is_clipped;          /* Some of the buffer lies outside the tensor. */
    box_axis axes[BOX_RANK];
} box;

/* Puts the axes in the tensor's own order, and joins those that continue one another. */
NOINLINE void order_axes(box *b) {
    box_axis sorted[BOX_RANK];
    int rank = 0, merged = 0;
    for (int i = 0; i < BOX_RANK; i++) {
        box_axis x = b->axes[i];
        b->axes[i] = (box_axis){1, 0, 0};
        if (x.count == 1) continue;
        if (x.stride < 0) {
            b->offset += (x.count - 1) * x.stride, b->position += (x.count - 1) * x.pitch;
            x.stride = -x.stride, x.pitch = -x.pitch;
        }
        int at = rank++;
        for (; at > 0 && sorted[at - 1].stride > x.stride; at--) sorted[at] = sorted[at - 1];
        sorted[at] = x;
    }
    for (int i = 0; i < rank; i++) {
        box_axis *last = &b->axes[merged - (i > 0)];
        const bool continues = i > 0 && sorted[i].stride == last->count * last->stride
            && sorted[i].pitch == last->count * last->pitch;
        if (continues) last->count *= sorted[i].count;
        else b->axes[merged++] = sorted[i];
    }
}

INLINE bool are_spaced(const int64_t offsets[LANES], int64_t bytes) {
    int64_t differences = 0;
    UNROLL for (int lane = 1; lane < LANES; lane++) differences |=
        offsets[lane] - offsets[0] - lane * bytes;
    return !differences;
}

INLINE void move_transposed(const bool stores, const element_type type, vec *row, int64_t pitch,
                            char *at, const int64_t lanes[LANES]) {
    vec square[PER_LANE128];
    if (stores) {
        UNROLL for (int i = 0; i < PER_LANE128; i++) square[i] = row[i * pitch];
        scatter_transposed(at, lanes, PER_LANE128, square);
    } else {
        gather_transposed(type, at, lanes, PER_LANE128, square);
        UNROLL for (int i = 0; i < PER_LANE128; i++) row[i * pitch] = square[i];
    }
}

/* The lanes lie at those offsets from each position. A row that is adjacent in memory moves by
 * transposes, the last of which steps back until it is full. */
INLINE void move_box(const bool stores, const element_type type, vec *buffer, char *tensor,
                     const box *b, const int64_t lane_offsets[LANES]) {
    const box_axis x = b->axes[0], y = b->axes[1], *outer = b->axes + 2;
    int64_t lanes[LANES];
    UNROLL for (int lane = 0; lane < LANES; lane++) lanes[lane] = lane_offsets[lane];
    const bool is_whole = are_spaced(lanes, bytes_of(type)),
               alternates = !stores && is_native(type) && are_spaced(lanes, 2 * SCALAR_BYTES),
               transposes = x.stride == bytes_of(type) && x.count >= PER_LANE128;
    for (int64_t j = 0; j < outer[1].count; j++) {
        for (int64_t i = 0; i < outer[0].count; i++) {
            char *start = tensor + b->offset + i * outer[0].stride + j * outer[1].stride;
            vec *row = buffer + b->position + i * outer[0].pitch + j * outer[1].pitch;
            for (int64_t left = y.count; left > 0; left--, start += y.stride, row += y.pitch) {
                if (is_whole) {
                    for (int64_t at = 0; at < x.count; at++) {
                        if (stores) store(start + lanes[0] + at * x.stride, row[at * x.pitch]);
                        else row[at * x.pitch] = load(type, start + lanes[0] + at * x.stride);
                    }
                } else if (transposes) {
                    for (int64_t next = 0; next < x.count; next += PER_LANE128) {
                        const int64_t at = smaller(next, x.count - PER_LANE128);
                        move_transposed(stores, type, row + at * x.pitch, x.pitch,
                                        start + at * bytes_of(type), lanes);
                    }
                } else if (alternates) {
                    for (int64_t at = 0; at < x.count; at++)
                        row[at * x.pitch] = load_alternate(start + lanes[0] + at * x.stride);
                } else {
                    for (int64_t at = 0; at < x.count; at++) {
                        if (stores) scatter(start + at * x.stride, lanes, row[at * x.pitch]);
                        else row[at * x.pitch] = gather(type, start + at * x.stride, lanes);
                    }
                }
            }
        }
    }
}

/* A tensor has the type of the sums, or else A's. */
NOINLINE void load_box(element_type type, vec *buffer, const char *tensor, const box *b,
                       const int64_t lanes[LANES]) {
    if (is_native(type)) move_box(false, SUM_TYPE, buffer, (char *)tensor, b, lanes);
    else move_box(false, A_TYPE, buffer, (char *)tensor, b, lanes);
}

NOINLINE void store_box(vec *buffer, char *tensor, const box *b, const int64_t lanes[LANES]) {
    move_box(true, C_TYPE, buffer, tensor, b, lanes);
}
