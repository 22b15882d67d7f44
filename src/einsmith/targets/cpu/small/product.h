/* A product of one type that schedules itself, in less than a microsecond.
 *
 * `choose_method` picks the cheapest of three from the extents and strides alone. Each task then
 * builds the tables of offsets for its own part of the result.
 */
#include "kernels/call.h"
#include "kernels/vectors.h"
#include "small/small_plan.h"

typedef enum { TILES, ACROSS_OUTPUTS, ALONG_K } method;

typedef struct {
    needs needs;
    method method;
    bool swapped; /* If so, the kernel's A is the caller's B. */
    bool has_few_outputs, packs_b;
    int largest;       /* This tensor has the most elements. */
    int lead, divided; /* Vectors lie along the first of these axes, and tasks share the second. */
    int starts[GROUPS + 1];
    axis axes[MAX_AXES];
} tables;

_Static_assert(sizeof(tables) <= SMALL_TABLE_BYTES,
               "the interpreter keeps the tables on its stack");

#include "small/offsets.h"
#include "small/streams.h"
#include "small/tiles.h"

/* ---- Choosing. Costs are in cycles. ---- */

INLINE float vectors_in(int64_t extent) { return divide_up(extent, LANES); }

/* Returns the cost of moving one vector whose lanes lie along that axis, in a group of points. */
static float access_cycles(const axis *x, int tensor, int64_t points) {
    const bool is_whole = x->extent >= LANES || x->extent == points;
    const bool is_plain = x->stride[tensor] == SCALAR_BYTES || !x->stride[tensor];
    return LANES == 1 || (is_whole && is_plain) ? 0.6f : 0.8f * LANES;
}

/* Returns the vectors that cover so many points, if that axis leads. */
static float vectors_along(const axis *x, int64_t points) {
    return x->extent < LANES ? vectors_in(points) : vectors_in(x->extent) * points / x->extent;
}

/* The axis belongs to the group that serves as the `columns`. */
static float tile_cycles(const axis *x, const int64_t counts[GROUPS], int columns) {
    const float rows = counts[ROWS + COLUMNS - columns], k = counts[K];
    const float vectors = vectors_in(counts[columns]), tile = rows * vectors;
    const float reading = access_cycles(x, columns == ROWS ? A : B, counts[columns]);
    const float packing = vectors * (k * (PARTS + 1.5f * reading) + 15);
    const float write_back = tile * (1 + 2.5f * access_cycles(x, C, counts[columns]));
    const float arithmetic = (tile < 8 ? 4 : tile * (vectors > 1 ? 0.5f : 0.6f)) * k * PARTS;
    return counts[BATCH] * (arithmetic + packing + write_back + 20) + rows + counts[columns];
}

static float across_cycles(const axis *x, int64_t outputs, int64_t k) {
    const float reading = access_cycles(x, A, outputs) + access_cycles(x, B, outputs);
    const float vectors = vectors_along(x, outputs),
                step = reading * (reading > 2 ? 1.5f : 1) + 0.5f * PARTS * PARTS;
    const float cursor = x->extent > 3 * CHAINS * LANES ? 2 : 8;
    return (vectors < CHAINS ? CHAINS : vectors)
        * (k * step + 1.5f * access_cycles(x, C, outputs) + cursor);
}

/* Packing the smaller operand pays where it is used a few times. */
static bool packs_along_k(const int64_t counts[GROUPS]) {
    return counts[ROWS] + counts[COLUMNS] > 4;
}

static float along_k_cycles(const axis *x, const int64_t counts[GROUPS], int64_t outputs) {
    const int larger = counts[ROWS] < counts[COLUMNS] ? B : A;
    const int64_t k = counts[K], fewer = counts[BATCH] * smaller(counts[ROWS], counts[COLUMNS]);
    const bool packs = packs_along_k(counts), is_dense = packs && x->stride[larger] == SCALAR_BYTES;
    const float reading = is_dense && k >= LANES
        ? 1.2f
        : access_cycles(x, larger, k) + (packs ? 0.6f : access_cycles(x, A + B - larger, k));
    const float step = reading * (reading > 2 ? 1.5f : 1) + 0.5f * PARTS * PARTS;
    return outputs * (vectors_along(x, k) * step + 1.5f * k / x->extent + 8)
        + 1.5f * packs * fewer * k;
}

/* Threads share an axis that divides evenly, is not the fastest, and repeats no packing. */
static int axis_to_divide(const tables *t, int64_t threads, const int64_t counts[GROUPS]) {
    int best = 0;
    float least = __builtin_inff();
    for (int g = BATCH; g < K; g++) {
        for (int at = t->starts[g]; at < t->starts[g + 1]; at++) {
            const axis *x = &t->axes[at];
            const float longest = divide_up(x->extent, threads);
            const bool repeats = g != BATCH && counts[g] < counts[ROWS + COLUMNS - g];
            const float shared_lines = 64 / (longest * (magnitude(x->stride[C]) + 1));
            const float cost = longest / x->extent * (1 + 0.2f * repeats + shared_lines);
            if (cost < least) least = cost, best = at;
        }
    }
    return best;
}

/* Each point of a table takes an offset for each tensor, and for tiles a `column_vector`. */
INLINE int64_t scratch_for(int64_t points) {
    return (points + 16 * LANES) * (TENSORS * sizeof(int64_t) + sizeof(column_vector));
}

NOINLINE void choose_method(const plan *p, tables *t) {
    int64_t counts[GROUPS];
    t->starts[0] = 0;
    for (int g = 0, at = 0; g < GROUPS; g++) {
        counts[g] = 1;
        for (t->starts[g + 1] = at + p->ranks[g]; at < t->starts[g + 1]; at++)
            t->axes[at] = p->axes[at], counts[g] *= p->axes[at].extent;
    }
    const int64_t outputs = counts[BATCH] * counts[ROWS] * counts[COLUMNS];
    float least = __builtin_inff();
    t->method = ALONG_K, t->lead = -1;
    for (int g = 0; g < GROUPS; g++) {
        for (int at = t->starts[g]; at < t->starts[g + 1]; at++) {
            const axis *x = &t->axes[at];
            float cycles =
                g == K ? along_k_cycles(x, counts, outputs) : across_cycles(x, outputs, counts[K]);
            if (cycles < least)
                least = cycles, t->lead = at, t->method = g == K ? ALONG_K : ACROSS_OUTPUTS;
            if ((g == ROWS || g == COLUMNS) && (cycles = tile_cycles(x, counts, g)) < least)
                least = cycles, t->lead = at, t->method = TILES;
        }
    }
    const bool b_is_larger = counts[ROWS] < counts[COLUMNS];
    const bool leads_rows = t->lead < t->starts[COLUMNS];
    t->swapped = t->method == TILES ? leads_rows : t->method == ALONG_K ? b_is_larger : !leads_rows;
    t->largest = counts[K] <= smaller(counts[ROWS], counts[COLUMNS]) ? C
        : b_is_larger != t->swapped                                  ? B
                                                                     : A;
    t->has_few_outputs = outputs < 3;
    const bool is_in_order =
        p->ranks[K] == 1 && t->axes[t->starts[K]].stride[t->swapped ? A : B] == SCALAR_BYTES;
    t->packs_b = t->method == ALONG_K && packs_along_k(counts) && !is_in_order;
    t->divided = p->threads > 1 ? axis_to_divide(t, p->threads, counts) : 0;
    t->needs.tasks = outputs > 1 ? smaller(p->threads, t->axes[t->divided].extent) : 1;

    const int64_t sides = counts[BATCH] + counts[ROWS] + counts[COLUMNS];
    const int64_t copied =
        t->packs_b * counts[BATCH] * smaller(counts[ROWS], counts[COLUMNS]) * counts[K];
    const int64_t points = counts[K] + (t->method == TILES ? sides : outputs) + copied;
    const int64_t panel = t->method == TILES ? packed_bytes(counts[K]) : 0;
    t->needs.scratch_bytes = panel + scratch_for(points);
}

INLINE void set_scales(box *x, const arrays *data) {
    const scalar *scales = (const scalar *)data->alpha_beta;
    x->alpha = scales[0], x->beta = scales[1];
    x->adds = x->beta.part[0] != 0 || x->beta.part[PARTS - 1] != 0;
    x->lacks_sum = data->absent & 1;
    x->is_scaled =
        x->adds || x->alpha.part[0] != 1 || (PARTS == 2 && x->alpha.part[PARTS - 1] != 0);
}

NOINLINE void multiply_share(const tables *t, const arrays *data, char *scratch, int64_t task) {
    box x = {.t = t, .at = {data->a, data->b, data->c}, .scratch = scratch};
    set_scales(&x, data);
    if (t->needs.tasks > 1) {
        const axis *shared = &t->axes[t->divided];
        const int64_t start = shared->extent * task / t->needs.tasks;
        x.share = shared->extent * (task + 1) / t->needs.tasks - start;
        for (int tensor = 0; tensor < TENSORS; tensor++)
            x.at[tensor] += start * shared->stride[tensor];
    }
    if (t->swapped) {
        const char *a = x.at[A];
        x.at[A] = x.at[B], x.at[B] = a;
    }
    if (t->method == TILES) multiply_tiles(&x);
    else if (t->method == ACROSS_OUTPUTS) stream_across_outputs(&x);
    else stream_along_k(&x);
}
