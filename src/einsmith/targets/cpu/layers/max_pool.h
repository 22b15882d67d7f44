/* Max pooling in three dimensions. It also gives the place of the first maximum or the last NaN.
 *
 * In general each lane has a plane of its own, so all lanes meet the same borders, however short a
 * row is. The usual windows, which tile an image 2 x 2, have their vectors along the rows instead.
 */
#include "kernels/functions.h"

/* Planes often lie a power of two apart, so more of them would not fit in a set of L1. */
#define PLANES (LANES < 8 ? LANES : 8)

typedef real plane_values __attribute__((vector_size(PLANES * REAL_BYTES)));
typedef __typeof__((truths){0}[0]) plane_integers __attribute__((vector_size(PLANES * REAL_BYTES)));

typedef struct {
    int64_t inputs, outputs, window, stride, padding, dilation;
} pool_axis;

typedef struct {
    int64_t planes;
    pool_axis depth, height, width;
} pool_plan;

typedef struct {
    const real *x;
    real *y;
    int64_t *places;
} pool_arrays;

typedef struct {
    int64_t first, end;
} span;

INLINE span window_in_image(const pool_axis *axis, int64_t output) {
    int64_t first = output * axis->stride - axis->padding;
    const int64_t end = smaller(first + (axis->window - 1) * axis->dilation + 1, axis->inputs);
    while (first < 0) first += axis->dilation;
    return (span){first, end};
}

INLINE int64_t pool_rows(const pool_plan *p) {
    return divide_up(p->planes, PLANES) * p->depth.outputs * p->height.outputs;
}

/* It holds where each of a window's rows starts. */
INLINE int64_t pool_scratch_bytes(const pool_plan *p) {
    return smaller(p->depth.window, p->depth.inputs) * smaller(p->height.window, p->height.inputs)
        * (int64_t)sizeof(int64_t);
}

INLINE plane_integers blend(plane_integers mask, plane_integers taken, plane_integers left) {
    return (taken & mask) | (left & ~mask);
}

/* Fills one row of outputs in several planes, and returns about how many elements it read. */
NOINLINE int64_t pool_row(const pool_plan *p, const pool_arrays *data, int64_t number,
                          int64_t *starts) {
    const pool_axis width = p->width;
    const int64_t rows = p->depth.outputs * p->height.outputs, row = number % rows;
    const int64_t first_plane = number / rows * PLANES;
    const int64_t planes = smaller(PLANES, p->planes - first_plane);
    const int64_t inputs = p->depth.inputs * p->height.inputs * width.inputs;
    const int64_t outputs = rows * width.outputs;

    const span ds = window_in_image(&p->depth, row / p->height.outputs);
    const span hs = window_in_image(&p->height, row % p->height.outputs);
    const int64_t corner = (ds.first * p->height.inputs + hs.first) * width.inputs;
    int64_t *end = starts;
    for (int64_t d = ds.first; d < ds.end; d += p->depth.dilation) {
        for (int64_t h = hs.first; h < hs.end; h += p->height.dilation)
            *end++ = (d * p->height.inputs + h) * width.inputs;
    }

    const real *x[PLANES]; /* Spare lanes repeat the last plane. */
    UNROLL for (int lane = 0; lane < PLANES; lane++) {
        x[lane] = data->x + (first_plane + smaller(lane, planes - 1)) * inputs;
    }
    real *y = data->y + first_plane * outputs + row * width.outputs;
    int64_t *places = data->places + (y - data->y);
    for (int64_t q = 0; q < width.outputs; q++) {
        const span ws = window_in_image(&width, q);
        plane_values largest = (plane_values){0} - (real)__builtin_inf();
        plane_integers place = (plane_integers){0} + (int32_t)(corner + ws.first);
        for (const int64_t *start = starts; start < end; start++) {
            for (int64_t at = *start + ws.first; at < *start + ws.end; at += width.dilation) {
                plane_values value = {0};
                UNROLL for (int lane = 0; lane < PLANES; lane++) value[lane] = x[lane][at];
                const plane_integers wins = (value > largest) | (value != value);
                largest = (plane_values)blend(wins, (plane_integers)value, (plane_integers)largest);
                place = blend(wins, (plane_integers){0} + (int32_t)at, place);
            }
        }
        for (int lane = 0; lane < planes; lane++) {
            y[lane * outputs + q] = largest[lane];
            places[lane * outputs + q] = place[lane];
        }
    }
    return PLANES * width.outputs * (end - starts) * width.window;
}

/* ---- Windows of 2 x 2 ---- */

typedef int64_t lane_places __attribute__((vector_size(LANES * sizeof(int64_t))));

INLINE bool takes_pairs(const pool_axis *axis) {
    return axis->window == 2 && axis->stride == 2 && axis->dilation == 1 && !axis->padding
        && 2 * axis->outputs <= axis->inputs;
}

/* Rows must fill over half of a vector, and each task needs a plane. */
INLINE bool pools_by_planes(const pool_plan *p, int64_t tasks) {
    return p->depth.inputs == 1 && p->depth.window == 1 && takes_pairs(&p->height)
        && takes_pairs(&p->width) && 2 * p->width.outputs > LANES && p->planes >= tasks;
}

/* Fills one plane of outputs, and returns how many elements that plane of the input has. */
NOINLINE int64_t pool_plane(const pool_plan *p, const pool_arrays *data, int64_t plane) {
    const pool_axis height = p->height, width = p->width;
    const int64_t inputs = height.inputs * width.inputs, outputs = height.outputs * width.outputs;
    const int64_t readable = (p->planes - plane) * inputs;
    const real *x = data->x + plane * inputs;
    real *y = data->y + plane * outputs;
    int64_t *places = data->places + plane * outputs;
    truths evens = {0};
    UNROLL for (int lane = 0; lane < LANES; lane++) evens[lane] = 2 * lane;

    for (int64_t row = 0; row < height.outputs; row++) {
        for (int64_t q = 0; q < width.outputs; q += LANES) {
            const int64_t corner = 2 * (row * width.inputs + q), at = row * width.outputs + q;
            const int count = (int)smaller(LANES, width.outputs - q);
            const bool has_room = corner + width.inputs + 2 * LANES <= readable;
            vec largest = {0};
            truths place = {0};
            UNROLL for (int tap = 0; tap < 4; tap++) {
                const int64_t start = corner + tap / 2 * width.inputs + tap % 2;
                const char *from = (const char *)(x + start);
                const vec value =
                    has_room ? load_alternate(from) : load_first_alternate(from, count);
                const truths wins = tap ? (value > largest) | (value != value) : ~(truths){0};
                largest = choose(wins, value, largest);
                place = (truths)choose(wins, (vec)(evens + (int32_t)start), (vec)place);
            }
            /* Spare lanes may spill onto the plane's next row, which is written later. */
            if (at + LANES <= outputs) {
                WRITE_AS(vec, y + at, largest);
                WRITE_AS(lane_places, places + at, __builtin_convertvector(place, lane_places));
            } else {
                for (int lane = 0; lane < count; lane++)
                    y[at + lane] = largest[lane], places[at + lane] = place[lane];
            }
        }
    }
    return inputs;
}
