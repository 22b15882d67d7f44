/* The small kernel: a product of one type that schedules itself, in less than a microsecond.
 *
 * `prepare` picks the cheapest of three methods from the extents and strides alone. Each task then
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
    bool has_few_outputs;
    int lead, divided; /* Vectors lie along the first of these axes, and tasks share the second. */
    int starts[GROUPS + 1];
    axis axes[MAX_AXES];
} tables;

_Static_assert(sizeof(tables) <= SMALL_TABLE_BYTES, "the interpreter keeps the tables on its stack");

#include "small/offsets.h"
#include "small/streams.h"
#include "small/tiles.h"

/* ---- Choosing. Costs are in cycles. ---- */

INLINE float vectors_in(int64_t extent) { return divide_up(extent, LANES); }

/* Returns the cost of moving one vector whose lanes lie along that axis. */
static float access_cycles(const axis *x, int tensor, int64_t others) {
    const bool is_whole = x->extent >= LANES || others == 1;
    const bool is_plain = x->stride[tensor] == SCALAR_BYTES || !x->stride[tensor];
    return LANES == 1 || (is_whole && is_plain) ? 0.6f : 0.8f * LANES;
}

/* Returns the vectors that cover so many points, if that axis leads. */
static float vectors_along(const axis *x, int64_t points) {
    return x->extent < LANES ? vectors_in(points) : vectors_in(x->extent) * points / x->extent;
}

static float tile_cycles(const axis *x, int b, const float sizes[GROUPS], int columns) {
    const float rows = sizes[ROWS + COLUMNS - columns], k = sizes[K];
    const int64_t others = (int64_t)sizes[columns] != x->extent ? 2 : 1;
    const float vectors = vectors_in(sizes[columns]), tile = rows * vectors;
    const float packing = vectors * k * (PARTS + access_cycles(x, b, others));
    const float write_back = tile * (1 + 2 * access_cycles(x, C, others));
    const float arithmetic = (tile < 8 ? 4 : tile * (vectors > 1 ? 0.5f : 0.6f)) * k * PARTS;
    return sizes[BATCH] * (arithmetic + packing + write_back + 30) + rows + sizes[columns];
}

static float stream_cycles(const axis *x, bool is_k, int64_t outputs, int64_t k) {
    const int64_t others = (is_k ? k : outputs) != x->extent ? 2 : 1;
    const float step = access_cycles(x, A, others) + access_cycles(x, B, others) + PARTS * PARTS * 0.5f;
    if (is_k) return outputs * (vectors_along(x, k) * step + (float)k / x->extent + 5);
    const float is_short = x->extent < 4 * LANES;
    return vectors_along(x, outputs) * (k * (step + is_short) + access_cycles(x, C, others) + 8 * is_short);
}

/* Threads share an axis that divides evenly, is not the fastest, and repeats no packing. */
static int axis_to_divide(const tables *t, int64_t threads, const float sizes[GROUPS]) {
    int best = 0;
    float least = __builtin_inff();
    for (int g = BATCH; g < K; g++) {
        for (int at = t->starts[g]; at < t->starts[g + 1]; at++) {
            const axis *x = &t->axes[at];
            const float longest = divide_up(x->extent, threads);
            const bool repeats = g != BATCH && sizes[g] < sizes[ROWS + COLUMNS - g];
            const float shared_lines = 64 / (longest * (magnitude(x->stride[C]) + 1));
            const float cost = longest / x->extent * (1 + 0.2f * repeats + shared_lines);
            if (cost < least) least = cost, best = at;
        }
    }
    return best;
}

EXPORT int64_t table_bytes(const plan *p) { return (void)p, SMALL_TABLE_BYTES; }

EXPORT void prepare(const plan *p, void *memory) {
    tables *t = memory;
    int64_t counts[GROUPS];
    float sizes[GROUPS];
    t->starts[0] = 0;
    for (int g = 0, at = 0; g < GROUPS; g++) {
        counts[g] = 1;
        for (t->starts[g + 1] = at + p->ranks[g]; at < t->starts[g + 1]; at++)
            t->axes[at] = p->axes[at], counts[g] *= p->axes[at].extent;
        sizes[g] = counts[g];
    }
    const int64_t outputs = counts[BATCH] * counts[ROWS] * counts[COLUMNS];
    t->method = ALONG_K, t->lead = -1, t->swapped = false, t->has_few_outputs = outputs < 3;
    float least = __builtin_inff();
    for (int g = 0; g < GROUPS; g++) {
        for (int at = t->starts[g]; at < t->starts[g + 1]; at++) {
            const float streaming = stream_cycles(&t->axes[at], g == K, outputs, counts[K]);
            const float tiling = g == ROWS || g == COLUMNS
                ? tile_cycles(&t->axes[at], g == ROWS ? A : B, sizes, g)
                : streaming;
            if ((tiling < streaming ? tiling : streaming) >= least) continue;
            least = tiling < streaming ? tiling : streaming;
            t->method = tiling < streaming ? TILES : g == K ? ALONG_K : ACROSS_OUTPUTS;
            t->lead = at, t->swapped = t->method == TILES && g == ROWS;
        }
    }
    t->divided = p->threads > 1 ? axis_to_divide(t, p->threads, sizes) : 0;
    t->needs.tasks = outputs > 1 ? smaller(p->threads, t->axes[t->divided].extent) : 1;

    /* Each point of a table takes an offset for each tensor, and for tiles a `column_vector`. */
    const int64_t sides = counts[BATCH] + counts[ROWS] + counts[COLUMNS];
    const int64_t points = counts[K] + (t->method == TILES ? sides : outputs) + 8 * LANES;
    const int64_t panel = t->method == TILES ? counts[K] * PARTS * MAX_NV * VECTOR_BYTES : 0;
    t->needs.scratch_bytes = panel + points * (TENSORS * sizeof(int64_t) + sizeof(column_vector));
}

EXPORT void work(const tables *t, const arrays *data, worker *self) {
    for (int64_t task; self->claim(self, &task);) {
        const scalar *scales = (const scalar *)data->alpha_beta;
        box x = {.t = t, .at = {data->a, data->b, data->c}, .scratch = self->scratch};
        x.alpha = scales[0], x.beta = scales[1];
        x.adds = x.beta.part[0] != 0 || x.beta.part[PARTS - 1] != 0;
        x.is_scaled = x.adds || x.alpha.part[0] != 1 || (PARTS == 2 && x.alpha.part[PARTS - 1] != 0);
        x.lacks_sum = data->absent & 1;
        if (t->needs.tasks > 1) {
            const axis *shared = &t->axes[t->divided];
            const int64_t start = shared->extent * task / t->needs.tasks;
            x.share = shared->extent * (task + 1) / t->needs.tasks - start;
            for (int tensor = 0; tensor < TENSORS; tensor++)
                x.at[tensor] += start * shared->stride[tensor];
        }
        if (t->method == TILES) multiply_tiles(&x);
        else if (t->method == ACROSS_OUTPUTS) stream_across_outputs(&x);
        else stream_along_k(&x);
    }
}
