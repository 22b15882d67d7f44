/* The packed kernel: any contraction as a batch of blocked matrix products.
 *
 *     C[batch, rows, columns] = alpha * A[batch, rows, depth] B[batch, depth, columns] + beta * C
 *
 * Each tensor is read or written in its own layout, through tables. A task owns a range of blocks
 * in each group. For each block of depth it packs each block of columns of B into L2, and sweeps
 * its rows of A past that. Sums wait in scratch memory between blocks of depth, so that C is
 * written once, and a narrow C is rounded once.
 */
#include "packed_tables.h"
#include "put_away.h"
#include "tile.h"

/* One block of B, and where the rows that meet it begin. */
typedef struct {
    const char *a, *b;
    char *c;
    int batch_shape, column_shape;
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
        batch->shape,
        columns->shape,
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

/* One block of rows in a stage, with where its first member is, packed or staged or in place. */
typedef struct {
    const steps *members;
    const row_tables *rows;
    const column_tables *columns;
    const char *a, *extras[EXTRAS + 1];
    const vec *b;
    char *c;
} row_block;

/* What is wanted after the block of rows at hand. */
typedef struct {
    const char *origins[TENSORS]; /* NULL where nothing new is */
    int64_t row_position, row_blocks;
    const vec *packed_a, *partials; /* likewise */
    bool is_half_fetched;           /* A's block */
} upcoming;

INLINE int64_t partials_at(const tables *t, const stage *now, int64_t row_blocks,
                           int64_t position) {
    return t->partials_start + (now->column_position * row_blocks + position) * t->partial_block;
}

/* Asks for what the walk's next block of rows will read and write in stage `then`. */
INLINE void want_rows(const tables *t, upcoming *wanted, const stage *then, const walk *rows,
                      const vec *scratch) {
    const plan *p = t->plan;
    const bool is_packed = p->packs_a && then->column_position > 0;
    if (p->prefetches[A] && !is_packed) wanted->origins[A] = then->a + rows->at.origin[A];
    if (p->prefetches[C] && then->finishes) wanted->origins[C] = then->c + rows->at.origin[C];
    if (!p->prefetches_scratch) return;
    if (is_packed) wanted->packed_a = scratch + t->a_start + rows->position * t->a_block;
    if (t->partial_block)
        wanted->partials = scratch + partials_at(t, then, rows->count, rows->position);
}

/* Takes the first half of an operand's next block, if that has an origin. */
INLINE escort escort_of(const tables *t, product *job, int operand, const char *origin,
                        const packing *copy) {
    if (!origin) return NO_ESCORT;
    empty_queue(&job->ahead);
    enqueue(&job->ahead, &t->footprints[operand], origin, 0, 2);
    return make_escort(&job->ahead, job->ahead.end - job->ahead.next,
                       copy->lanes->count * copy->steps->count);
}

INLINE void aim_at_member(const tables *t, product *job, const row_block *at, int64_t member) {
    job->a = at->a
        + (t->plan->packs_a ? member * at->rows->a_member * VECTOR_BYTES
                            : at->members[A].offsets[member]);
    job->b = at->b + member * at->columns->c_slots.count * t->b_pitch;
    job->to.c = at->c + at->members[C].offsets[member];
    for (int e = 0; e < EXTRAS; e++) {
        job->to.finish.extras[e] =
            make_extra(at->extras[e] + at->members[TENSORS + e].offsets[member],
                       &at->columns->extras[e], &at->rows->extras[e]);
    }
}

/* Multiplies one block of rows by the packed B, and meanwhile fetches what comes next. */
INLINE void multiply_rows(const tables *t, product *job, const row_block *at,
                          const upcoming *next) {
    const tiling *rows = &at->rows->tiles, *columns = &at->columns->tiles;
    const int64_t members = at->members[C].count;
    const int64_t chunks =
        columns->tiles > t->plan->chunk_tiles ? divide_up(columns->tiles, t->plan->chunk_tiles) : 1;
    for (int64_t chunk = 0, first = 0, end; chunk < chunks; chunk++, first = end) {
        end = chunks > 1 ? columns->tiles * (chunk + 1) / chunks : columns->tiles;
        empty_queue(&job->ahead);
        if (next->origins[A]) {
            const int64_t done = next->is_half_fetched * chunks;
            enqueue(&job->ahead, &t->footprints[A], next->origins[A], done + chunk, done + chunks);
        }
        if (next->origins[C])
            enqueue(&job->ahead, &t->footprints[C], next->origins[C], chunk, chunks);
        if (next->origins[B]) {
            const int64_t shares = next->row_blocks * chunks, done = t->plan->escorts[B] * shares;
            enqueue(&job->ahead, &t->footprints[B], next->origins[B],
                    done + next->row_position * chunks + chunk, done + shares);
        }
        if (next->packed_a && !chunk)
            enqueue_run(&job->ahead, next->packed_a, t->a_block * VECTOR_BYTES);
        if (next->partials && !chunk)
            enqueue_run(&job->ahead, next->partials, t->partial_block * VECTOR_BYTES);
        const int64_t tiles = members * rows->tiles * (end - first);
        spread_queue(&job->ahead, tiles * divide_up(job->depth, STEPS_PER_BURST));
        for (int64_t member = 0; member < members; member++) {
            aim_at_member(t, job, at, member);
            multiply_block(job, rows, columns, first, end);
        }
    }
}

INLINE void sweep_rows(const tables *t, product *job, walk *row_walk, const stage *now,
                       const stage *next, vec *scratch) {
    const plan *p = t->plan;
    row_block own = {.members = t->batch_shapes[now->batch_shape].members,
                     .columns = &t->column_shapes[now->column_shape],
                     .b = scratch};
    job->depth = now->depth->a_steps.count;
    job->unrolled_depth = p->packs_a ? job->depth & ~3 : 0;
    job->a_depth = p->packs_a ? t->packed_a_depth : now->depth->a_steps.offsets;
    job->to.c_columns = &own.columns->c_slots;
    job->to.resumes = now->resumes;
    job->to.finishes = now->finishes;
    job->to.stores_directly =
        now->finishes && (p->stages_c || (job->to.finish.is_identity && !job->to.bypasses_cache));
    for (bool more = true; more;) {
        const block at = row_walk->at;
        const int64_t position = row_walk->position;
        char *c = now->c + at.origin[C];
        more = advance(row_walk);

        upcoming wanted = {.row_position = position, .row_blocks = row_walk->count};
        if (p->prefetches[B] && next) wanted.origins[B] = next->b;
        if (more || next) want_rows(t, &wanted, more ? now : next, row_walk, scratch);
        if (job->to.bypasses_cache) wanted.origins[C] = NULL;

        own.rows = &t->row_shapes[at.shape];
        own.a = now->a + at.origin[A];
        if (p->packs_a) {
            vec *packed = scratch + t->a_start + (t->keeps_a ? position * t->a_block : 0);
            if (now->column_position == 0) {
                const packing copy = {own.a,
                                      &own.rows->a_slots[now->batch_shape],
                                      &now->depth->a_steps,
                                      packed,
                                      t->a_pitch,
                                      1};
                wanted.is_half_fetched = p->escorts[A];
                pack_a(&copy,
                       escort_of(t, job, A, p->escorts[A] ? wanted.origins[A] : NULL, &copy));
            }
            own.a = (const char *)packed;
        }
        own.c = p->stages_c ? (char *)(scratch + t->staged_start) : c;
        for (int e = 0; e < EXTRAS; e++) own.extras[e] = now->extras[e] + at.origin[TENSORS + e];
        job->a_rows = own.rows->a_rows;
        job->to.c_rows = &own.rows->c_rows;
        job->to.partials = scratch + partials_at(t, now, row_walk->count, position);

        multiply_rows(t, job, &own, &wanted);

        if (!p->stages_c || !now->finishes) continue;
        const staging *staged =
            &t->stagings[staging_number(t, now->batch_shape, at.shape, now->column_shape)];
        for (int e = 0; e < EXTRAS; e++) {
            job->to.finish.extras[e] =
                make_extra(own.extras[e], &staged->extra_slots[e], &staged->extra_steps[e]);
        }
        unstage(staged, &job->to.finish, own.c, c);
    }
}

EXPORT void work(const tables *t, const arrays *data, worker *self) {
    const plan *p = t->plan;
    vec *scratch = (vec *)self->scratch;
    product job;
    job.ahead.segments = (segment *)(scratch + t->queue_start);
    job.b_pitch = t->b_pitch;
    job.to.finish = make_epilogue(data);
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

            const slots *b_slots = &t->column_shapes[now.column_shape].b_slots[now.batch_shape];
            if (packed_b.source != now.b || packed_b.lanes != b_slots
                || packed_b.steps != &now.depth->b_steps) {
                packed_b.source = now.b;
                packed_b.lanes = b_slots;
                packed_b.steps = &now.depth->b_steps;
                const bool escorts = p->escorts[B] && more;
                pack_b(&packed_b, escort_of(t, &job, B, escorts ? next.b : NULL, &packed_b));
                pair_up(&packed_b, p->conjugates[A], p->conjugates[B]);
            }
            sweep_rows(t, &job, &w.rows, &now, more ? &next : NULL, scratch);

            int64_t outputs = w.rows.count * job.to.c_rows->count * b_slots->count * LANES;
            if (should_stop(self, outputs * job.depth)) break;
        }
        if (job.to.bypasses_cache) publish_stores();
    }
}
