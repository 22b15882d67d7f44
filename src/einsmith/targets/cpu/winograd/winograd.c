/* The Winograd kernel: convolutions with short windows, and complex products, in fewer multiplies.
 *
 * Tiles of A, the data, and of B, the filter, are transformed. Each point of the transform then
 * has a real matrix product of its own, and the inverse transform of those gives tiles of C:
 *
 *     C'[point, rows, columns] = sum over K of A'[point, rows, K] * B'[point, K, columns]
 *
 * The tiles are a part of the rows, or in a filter's gradient a part of K. A task is one block of
 * rows by one of columns. It transforms the blocks that it needs, unless its thread has kept them.
 */
#include "winograd/results.h"

typedef struct {
    vec *c;
    int64_t vector_pitch;
    bool resumes;
} destination;

INLINE void write_back(const int mr, const int nv, destination *to, int64_t row,
                       int64_t first_vector, vec sums[]) {
    const bool resumes = to->resumes;
    const int64_t pitch = to->vector_pitch;
    vec *c = to->c + first_vector * pitch + row;
    UNROLL for (int v = 0; v < nv; v++, c += pitch) {
        if (resumes) {
            UNROLL for (int r = 0; r < mr; r++) sums[v * mr + r] += c[r];
        }
        UNROLL for (int r = 0; r < mr; r++) c[r] = sums[v * mr + r];
    }
}

#include "kernels/microkernel.h"

/* Multiplies one block at each point, and meanwhile fetches the next point's operands, and a
 * share of what B's next block is made from. */
NOINLINE void multiply_points(const tables *t, const span spans[], vec *const blocks[TENSORS],
                              const char *next_b, segment *queue) {
    const plan *p = t->plan;
    const tiling rows = make_tiling(spans[ROWS].count, p->mr),
                 columns = make_tiling(divide_up(spans[COLUMNS].count, LANES), p->nv);
    product job = {.a_rows = t->a_rows,
                   .a_steps = t->a_steps,
                   .b_pitch = t->packed[B].vector_pitch,
                   .kc = spans[K].count,
                   .unrolled_kc = p->a_lanes == ROWS ? spans[K].count & ~3 : 0,
                   .to = {NULL, t->packed[C].vector_pitch, spans[K].first > 0},
                   .ahead = {.segments = queue}};
    const int64_t bursts = rows.tiles * columns.tiles * divide_up(job.kc, STEPS_PER_BURST);
    for (int64_t point = 0; point < t->points; point++) {
        empty_queue(&job.ahead);
        for (int tensor = A; tensor <= B; tensor++) {
            const int64_t pitch = t->packed[tensor].point_pitch;
            if (p->prefetches[tensor])
                enqueue_run(&job.ahead, blocks[tensor] + (point + 1) * pitch, pitch * VECTOR_BYTES);
        }
        if (next_b) enqueue(&job.ahead, &t->of_b, next_b, point, t->points);
        spread_queue(&job.ahead, bursts);
        job.a = (const char *)(blocks[A] + point * t->packed[A].point_pitch);
        job.b = blocks[B] + point * t->packed[B].point_pitch;
        job.to.c = blocks[C] + point * t->packed[C].point_pitch;
        macrokernel(&microkernels, &job, &rows, &columns, 0, columns.tiles);
    }
}

INLINE span span_of(const plan *p, int group, int64_t block) {
    const int64_t first = block * p->groups[group].block;
    return (span){first, smaller(p->groups[group].block, p->groups[group].extent - first)};
}

/* Returns where B's next block starts, along K or else in the next task, or NULL. */
INLINE const char *next_block_of_b(const tables *t, const char *origin, const span spans[]) {
    const plan *p = t->plan;
    int64_t k = spans[K].first + spans[K].count, column = spans[COLUMNS].first;
    if (k == p->groups[K].extent) k = 0, column += spans[COLUMNS].count;
    if (p->a_lanes != K || column == p->groups[COLUMNS].extent) return NULL;
    return origin + t->lanes[B][column] + place_of(p, K, k).offset[B];
}

/* A constant B comes transformed, after the extras. The launch that sets it up writes it to C. */
EXPORT void work(const tables *t, const arrays *data, worker *self) {
    const plan *p = t->plan;
    const reuse of_b = p->reuses[B];
    vec *scratch = (vec *)self->scratch;
    /* The thread keeps one row of blocks of A, and each column of blocks of B for a batch entry. */
    int64_t kept_a = -1, *kept_b = (int64_t *)(scratch + t->tags_start);
    for (int64_t i = 0; i < t->blocks[COLUMNS]; i++) kept_b[i] = -1;

    for (int64_t task; self->claim(self, &task);) {
        const int64_t column = task % t->blocks[COLUMNS], row = task / t->blocks[COLUMNS];
        const int64_t entry = row / t->blocks[ROWS];
        span spans[GROUPS] = {[ROWS] = span_of(p, ROWS, row % t->blocks[ROWS]),
                              [COLUMNS] = span_of(p, COLUMNS, column)};
        const place batch = place_of(p, BATCH, entry);
        const char *origins[ALL_TENSORS] = {data->a, data->b, data->c};
        for (int e = 0; e < EXTRAS; e++) origins[TENSORS + e] = data->extras[e];
        for (int i = 0; i < ALL_TENSORS; i++) origins[i] += p->shifts[i] + batch.offset[i];
        vec *blocks[TENSORS];
        for (int i = 0; i < TENSORS; i++) blocks[i] = scratch + t->packed[i].start;
        if (of_b == CONSTANT) blocks[B] = (vec *)data->extras[EXTRAS];
        if (of_b == SETS_UP) blocks[B] = (vec *)data->c;
        const int64_t b_column = of_b == KEPT ? column : entry * t->blocks[COLUMNS] + column;
        if (of_b != EACH_TIME) blocks[B] += b_column * t->blocks[K] * t->packed[B].size;
        const bool has_a = of_b == SETS_UP || (p->reuses[A] == KEPT && kept_a == row),
                   has_b = of_b == CONSTANT || (of_b == KEPT && kept_b[column] == entry);

        for (int64_t k = 0; k < t->blocks[K]; k++) {
            spans[K] = span_of(p, K, k);
            if (!has_a) transform_block(t, A, origins[A], spans, scratch, blocks[A]);
            if (!has_b) transform_block(t, B, origins[B], spans, scratch, blocks[B]);
            const char *next_b = has_b ? NULL : next_block_of_b(t, origins[B], spans);
            if (of_b != SETS_UP)
                multiply_points(t, spans, blocks, next_b, (segment *)(scratch + t->queue_start));
            if (p->reuses[A] == KEPT) blocks[A] += t->packed[A].size;
            if (of_b != EACH_TIME) blocks[B] += t->packed[B].size;
            if (should_stop(self, t->packed[C].size * LANES * spans[K].count)) return;
        }
        kept_a = row, kept_b[column] = entry;
        if (of_b != SETS_UP) write_block(t, data, origins, spans, scratch, blocks[C], self);
    }
}
