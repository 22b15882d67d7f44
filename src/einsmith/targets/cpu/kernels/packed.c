/* The packed kernel: any contraction as a batch of blocked matrix products.
 *
 *     C[batch, rows, columns] = alpha * A[batch, rows, depth] B[batch, depth, columns] + beta * C
 *
 * Each tensor is read or written in its own layout, through tables. A task owns a range of blocks
 * in each group. For each block of depth it packs each block of columns of B into L2, and sweeps
 * its rows of A past that. Sums wait in scratch memory between blocks of depth, so that C is
 * written once, and a narrow C is rounded once.
 */
#include "call.h"
#include "pack.h"
#include "put_away.h"
#include "tile.h"

typedef struct {
    int64_t mr, nv;
    int64_t chunk_tiles; /* a block of B too large for L2 is multiplied this many tiles at a time */
    int64_t packs_a;
    int64_t bypasses_cache; /* every vector of C is part of a whole line, if C starts on one */
    int64_t conjugates[2];
    int64_t prefetches[TENSORS];
    int64_t part_bytes; /* if the depth is split among tasks, the distance between their results */
    group batch, rows, columns, depth;
    axis axes[AXES];
} plan;

typedef struct {
    slots a_slots;   /* for packing A */
    int64_t *a_rows; /* in the packed copy, or in A itself */
    steps c_rows, extras[EXTRAS + 1];
    tiling tiles;
} row_tables;

typedef struct {
    slots b_slots, c_slots, extras[EXTRAS + 1];
    tiling tiles;
} column_tables;

typedef struct {
    steps a_steps, b_steps;
} depth_tables;

typedef struct {
    needs needs;
    const plan *plan;
    grid batch, rows, columns, depth;
    row_tables row_shapes[MAX_SHAPES];
    column_tables column_shapes[MAX_SHAPES];
    depth_tables depth_shapes[MAX_SHAPES];
    int64_t *packed_a_depth;
    footprint footprints[TENSORS];

    /* Scratch memory, in vectors: one block of B, then a task's blocks of A, then its sums. */
    int64_t a_pitch, b_pitch, a_block, partial_block, a_start, partials_start, queue_start;
    bool keeps_a; /* a packed block of A serves several blocks of columns */
} tables;

EXPORT int64_t table_bytes(const plan *p) {
    int64_t bytes = whole_lines(sizeof(tables));
    bytes +=
        grid_bytes(p->batch) + grid_bytes(p->rows) + grid_bytes(p->columns) + grid_bytes(p->depth);
    bytes += slots_room(p->rows, p->axes) + (2 + EXTRAS) * steps_room(p->rows, p->axes);
    bytes += (2 + EXTRAS) * slots_room(p->columns, p->axes) + 3 * steps_room(p->depth, p->axes);
    for (int tensor = 0; tensor < TENSORS; tensor++) bytes += footprint_room(p->prefetches[tensor]);
    return bytes;
}

SETUP row_tables make_row_tables(const tables *t, int shape, arena *memory) {
    row_tables rows = {.c_rows = make_steps(&t->rows, shape, C, 0, memory)};
    for (int e = 0; e < EXTRAS; e++)
        rows.extras[e] = make_steps(&t->rows, shape, TENSORS + e, 0, memory);
    rows.tiles = make_tiling(rows.c_rows.count, t->plan->mr);
    if (!t->plan->packs_a) {
        rows.a_rows = make_steps(&t->rows, shape, A, 0, memory).offsets;
        return rows;
    }
    rows.a_slots = make_slots(&t->rows, shape, A, OVERLAP, memory);
    rows.a_rows = list_packed_rows(&rows.a_slots, rows.c_rows.count, t->a_pitch, memory);
    return rows;
}

SETUP void lay_out_scratch(tables *t) {
    const row_tables *rows = &t->row_shapes[0];
    const int64_t column_slots = t->column_shapes[0].b_slots.count;
    const int64_t row_blocks = blocks_per_task(&t->rows),
                  column_blocks = blocks_per_task(&t->columns);
    t->keeps_a = column_blocks > 1;
    t->a_block = rows->a_slots.count * t->a_pitch;
    t->partial_block = blocks_per_task(&t->depth) > 1 ? rows->c_rows.count * column_slots : 0;
    t->a_start = column_slots * t->b_pitch;
    t->partials_start = t->a_start + t->a_block * (t->keeps_a ? row_blocks : 1);
    t->queue_start = t->partials_start + t->partial_block * row_blocks * column_blocks;
    t->needs.scratch_bytes = t->queue_start * VECTOR_BYTES + QUEUE_BYTES;
}

EXPORT void prepare(const plan *p, char *memory_for_tables) {
    arena memory = {memory_for_tables};
    tables *t = take(&memory, sizeof *t);
    t->plan = p;
    t->needs.tasks = p->batch.parts * p->rows.parts * p->columns.parts * p->depth.parts;
    t->batch = make_grid(p->batch, p->axes, &memory);
    t->rows = make_grid(p->rows, p->axes, &memory);
    t->columns = make_grid(p->columns, p->axes, &memory);
    t->depth = make_grid(p->depth, p->axes, &memory);

    for (int shape = 0; shape < t->depth.shapes; shape++) {
        t->depth_shapes[shape].a_steps = make_steps(&t->depth, shape, A, 0, &memory);
        t->depth_shapes[shape].b_steps = make_steps(&t->depth, shape, B, 0, &memory);
    }
    const int64_t kc = t->depth_shapes[0].a_steps.count;
    t->a_pitch = pitch_for(kc);
    t->b_pitch = pitch_for(kc * PARTS);
    t->packed_a_depth = list_packed_depth(kc, &memory);

    for (int shape = 0; shape < t->rows.shapes; shape++)
        t->row_shapes[shape] = make_row_tables(t, shape, &memory);
    for (int shape = 0; shape < t->columns.shapes; shape++) {
        column_tables *columns = &t->column_shapes[shape];
        columns->b_slots = make_slots(&t->columns, shape, B, OVERLAP, &memory);
        columns->c_slots = make_slots(&t->columns, shape, C, OVERLAP, &memory);
        for (int e = 0; e < EXTRAS; e++)
            columns->extras[e] = make_slots(&t->columns, shape, TENSORS + e, OVERLAP, &memory);
        columns->tiles = make_tiling(columns->b_slots.count, p->nv);
    }

    const grid *spans[TENSORS][2] = {
        {&t->rows, &t->depth}, {&t->columns, &t->depth}, {&t->rows, &t->columns}};
    for (int tensor = 0; tensor < TENSORS; tensor++) {
        t->footprints[tensor] = p->prefetches[tensor]
            ? make_footprint(spans[tensor][0], spans[tensor][1], tensor, &memory)
            : (footprint){0};
    }
    lay_out_scratch(t);
}

/* One block of B, and where the rows that meet it begin. */
typedef struct {
    const char *a, *b;
    char *c;
    const column_tables *columns;
    const depth_tables *depth;
    int64_t column_position;
    bool resumes, finishes;
    const char *extras[EXTRAS + 1];
} stage;

typedef struct {
    walk batch, depth, columns, rows;
    arrays data;
} task_walks;

INLINE stage stage_at(const tables *t, const task_walks *w) {
    const block *batch = &w->batch.at, *depth = &w->depth.at, *columns = &w->columns.at;
    stage now = {
        w->data.a + batch->origin[A] + depth->origin[A],
        w->data.b + batch->origin[B] + depth->origin[B] + columns->origin[B],
        w->data.c + batch->origin[C] + columns->origin[C],
        &t->column_shapes[columns->shape],
        &t->depth_shapes[depth->shape],
        w->columns.position,
        w->depth.position > 0,
        w->depth.position + 1 == w->depth.count,
        {0},
    };
    for (int e = 0; e < EXTRAS; e++)
        now.extras[e] =
            w->data.extras[e] + batch->origin[TENSORS + e] + columns->origin[TENSORS + e];
    return now;
}

/* What is wanted after the block of rows at hand. */
typedef struct {
    const char *origins[TENSORS]; /* NULL where nothing new is */
    int64_t row_position, row_blocks;
} upcoming;

/* Multiplies one block of rows by the packed B, and meanwhile fetches what comes next. */
INLINE void multiply_rows(const tables *t, product *job, const tiling *rows, const tiling *columns,
                          const upcoming *next) {
    const int64_t chunks =
        columns->tiles > t->plan->chunk_tiles ? divide_up(columns->tiles, t->plan->chunk_tiles) : 1;
    for (int64_t chunk = 0, first = 0, end; chunk < chunks; chunk++, first = end) {
        end = chunks > 1 ? columns->tiles * (chunk + 1) / chunks : columns->tiles;
        empty_queue(&job->ahead);
        if (next->origins[A])
            enqueue(&job->ahead, &t->footprints[A], next->origins[A], chunk, chunks);
        if (next->origins[C])
            enqueue(&job->ahead, &t->footprints[C], next->origins[C], chunk, chunks);
        if (next->origins[B]) {
            enqueue(&job->ahead, &t->footprints[B], next->origins[B],
                    next->row_position * chunks + chunk, next->row_blocks * chunks);
        }
        spread_queue(&job->ahead,
                     rows->tiles * (end - first) * divide_up(job->depth, STEPS_PER_BURST));
        multiply_block(job, rows, columns, first, end);
    }
}

INLINE void sweep_rows(const tables *t, product *job, walk *row_walk, const stage *now,
                       const stage *next, vec *scratch) {
    const plan *p = t->plan;
    job->depth = now->depth->a_steps.count;
    job->unrolled_depth = p->packs_a ? job->depth & ~3 : 0;
    job->a_depth = p->packs_a ? t->packed_a_depth : now->depth->a_steps.offsets;
    job->to.c_columns = &now->columns->c_slots;
    job->to.resumes = now->resumes;
    job->to.finishes = now->finishes;
    job->to.stores_directly =
        now->finishes && job->to.finish.is_identity && !job->to.bypasses_cache;
    for (bool more = true; more;) {
        const block at = row_walk->at;
        const int64_t position = row_walk->position;
        const row_tables *rows = &t->row_shapes[at.shape];
        more = advance(row_walk);

        job->a = now->a + at.origin[A];
        if (p->packs_a) {
            vec *packed = scratch + t->a_start + (t->keeps_a ? position * t->a_block : 0);
            if (now->column_position == 0)
                pack_a(&(packing){job->a, &rows->a_slots, &now->depth->a_steps, packed, t->a_pitch,
                                  1});
            job->a = (const char *)packed;
        }
        job->a_rows = rows->a_rows;
        job->to.c = now->c + at.origin[C];
        job->to.c_rows = &rows->c_rows;
        for (int e = 0; e < EXTRAS; e++) {
            job->to.finish.extras[e] = make_extra(now->extras[e] + at.origin[TENSORS + e],
                                                  &now->columns->extras[e], &rows->extras[e]);
        }
        job->to.partials = scratch + t->partials_start
            + (now->column_position * row_walk->count + position) * t->partial_block;

        upcoming wanted = {{NULL}, position, row_walk->count};
        const stage *then = more ? now : next;
        if (p->prefetches[A] && then && (!p->packs_a || then->column_position == 0))
            wanted.origins[A] = then->a + row_walk->at.origin[A];
        if (p->prefetches[B] && next) wanted.origins[B] = next->b;
        if (p->prefetches[C] && then && then->finishes && !job->to.bypasses_cache)
            wanted.origins[C] = then->c + row_walk->at.origin[C];
        multiply_rows(t, job, &rows->tiles, &now->columns->tiles, &wanted);
    }
}

EXPORT void work(const tables *t, const arrays *data, worker *self) {
    const plan *p = t->plan;
    vec *scratch = (vec *)self->scratch;
    product job;
    job.ahead.segments = (segment *)(scratch + t->queue_start);
    job.b = scratch;
    job.b_pitch = t->b_pitch;
    job.to.finish = make_epilogue(data->alpha_beta);
    job.to.bypasses_cache =
        p->bypasses_cache && job.to.finish.is_identity && (uintptr_t)data->c % LINE_BYTES == 0;
    packing packed_b = {.buffer = scratch, .slot_pitch = t->b_pitch, .step_pitch = 1};
    task_walks w;

    for (int64_t task; self->claim(self, &task);) {
        start_walk(&w.batch, &t->batch, task);
        start_walk(&w.depth, &t->depth, task);
        start_walk(&w.columns, &t->columns, task);
        start_walk(&w.rows, &t->rows, task);
        w.data = *data;
        w.data.c += part_of_task(&t->depth, task) * p->part_bytes;

        stage next = stage_at(t, &w);
        for (bool more = true; more;) {
            const stage now = next;
            more = advance(&w.columns) || advance(&w.depth) || advance(&w.batch);
            next = stage_at(t, &w);

            if (packed_b.source != now.b || packed_b.lanes != &now.columns->b_slots
                || packed_b.steps != &now.depth->b_steps) {
                packed_b.source = now.b;
                packed_b.lanes = &now.columns->b_slots;
                packed_b.steps = &now.depth->b_steps;
                pack_b(&packed_b);
                pair_up(&packed_b, p->conjugates[A], p->conjugates[B]);
            }
            sweep_rows(t, &job, &w.rows, &now, more ? &next : NULL, scratch);

            int64_t outputs = w.rows.count * job.to.c_rows->count * job.to.c_columns->count * LANES;
            if (should_stop(self, outputs * job.depth)) break;
        }
        if (job.to.bypasses_cache) publish_stores();
    }
}
