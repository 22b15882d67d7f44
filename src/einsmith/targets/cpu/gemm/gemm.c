/* The GEMM kernel: any contraction as a batch of blocked matrix products.
 *
 *     C[batch, rows, columns] = alpha * A[batch, rows, K] B[batch, K, columns] + beta * C
 *
 * Each tensor is read or written in its own layout, through tables. A task owns a range of blocks
 * in each group. For each block of K it packs each block of columns of B into L2, and runs
 * the macrokernel on its blocks of rows of A. Sums wait in scratch memory between blocks of K, so
 * that C is written once, and a narrow C is rounded once.
 */
#include "gemm/gemm_tables.h"
#include "gemm/shared_blocks.h"
#include "gemm/write_back.h"
#include "kernels/microkernel.h"
#if SHORT_SUMS && !ARRANGES_PANELS && !TAKES_WHOLE_VECTORS
#include "gemm/short_sums.h"
#endif

/* One block of B, and where the rows that meet it begin. */
typedef struct {
    const char *a, *b;
    char *c;
    int batch_shape, column_shape;
    const k_tables *k;
    int64_t column_position, number;
    bool resumes, is_last_k;
    const char *extras[EXTRAS + 1];
} stage;

typedef struct {
    walk batch, k, columns, rows;
    arrays data;
} task_walks;

INLINE bool next_stage(task_walks *w) {
    return advance(&w->columns) || advance(&w->k) || advance(&w->batch);
}

/* Numbers B's blocks so that those of one task, and then of its neighbours, follow each other. */
INLINE int64_t block_number(const tables *t, const task_walks *w) {
    const walk *batch = &w->batch, *k = &w->k, *columns = &w->columns;
    const int64_t earlier_tasks = batch->first * t->columns.blocks * t->k.blocks
        + batch->count * (columns->first * t->k.blocks + columns->count * k->first);
    return earlier_tasks + (batch->position * k->count + k->position) * columns->count
        + columns->position;
}

INLINE stage stage_at(const tables *t, const task_walks *w) {
    const block *batch = &w->batch.at, *k = &w->k.at, *columns = &w->columns.at;
    stage now = {
        .a = w->data.a + batch->origin[A] + k->origin[A],
        .b = w->data.b + batch->origin[B] + k->origin[B] + columns->origin[B],
        .c = w->data.c + batch->origin[C] + columns->origin[C],
        .batch_shape = batch->shape,
        .column_shape = columns->shape,
        .k = &t->k_shapes[k->shape],
        .column_position = w->columns.position,
        .number = block_number(t, w),
        .resumes = w->k.position > 0,
        .is_last_k = w->k.position + 1 == w->k.count,
    };
    for (int e = 0; e < EXTRAS; e++)
        now.extras[e] =
            w->data.extras[e] + batch->origin[TENSORS + e] + columns->origin[TENSORS + e];
    return now;
}

/* After a task's last stage comes its first again, in the next tile. There may be no such tile,
 * so the addresses are worked out as numbers and only ever prefetched. */
INLINE bool move_to_next_tile(const plan *p, stage *first) {
    if (!p->next_tile[A] && !p->next_tile[B] && !p->next_tile[C]) return false;
    first->a = (const char *)((uintptr_t)first->a + p->next_tile[A]);
    first->b = (const char *)((uintptr_t)first->b + p->next_tile[B]);
    first->c = (char *)((uintptr_t)first->c + p->next_tile[C]);
    return true;
}

/* One block of rows in a stage. The pointers are to its first batch entry. */
typedef struct {
    const steps *entries;
    const row_tables *rows;
    const column_tables *columns;
    const char *a, *extras[EXTRAS + 1];
    const vec *b;
    char *c;
} row_block;

/* The blocks to prefetch. A pointer is NULL where there is nothing new. */
typedef struct {
    const char *origins[TENSORS];
    const vec *packed_b; /* Another task has packed the next block of B. */
    int64_t row_position, row_blocks;
    const vec *packed_a, *partials;
    bool is_half_fetched; /* Packing has fetched half of A's block. */
} next_blocks;

INLINE int64_t partials_at(const tables *t, const stage *now, int64_t row_blocks,
                           int64_t position) {
    return t->partials_start + (now->column_position * row_blocks + position) * t->partial_block;
}

/* Asks for what the walk's next block of rows will read and write in stage `then`. */
INLINE void want_rows(const tables *t, next_blocks *wanted, const stage *then, const walk *rows,
                      const vec *scratch) {
    const plan *p = t->plan;
    const bool is_packed = p->packs_a && then->column_position > 0;
    if (p->prefetches[A] && !is_packed) wanted->origins[A] = then->a + rows->at.origin[A];
    if (p->prefetches[C] && then->is_last_k) wanted->origins[C] = then->c + rows->at.origin[C];
    if (!p->prefetches_scratch) return;
    if (is_packed) wanted->packed_a = scratch + t->a_start + rows->position * t->a_block;
    if (t->partial_block)
        wanted->partials = scratch + partials_at(t, then, rows->count, rows->position);
}

/* Queues the first half of an operand's next block, to be fetched while `copy` is packed. */
INLINE interleaved_prefetch prefetch_half_block(const tables *t, product *job, int operand,
                                                const char *origin, const packing *copy) {
    if (!t->plan->interleaves_prefetch[operand] || !origin) return NO_PREFETCH;
    empty_queue(&job->ahead);
    enqueue(&job->ahead, &t->footprints[operand], origin, 0, 2);
    return interleave_prefetch(&job->ahead, job->ahead.end - job->ahead.next,
                               copy->lanes->count * copy->steps->count);
}

INLINE void pack_block(const int operand, const packing *copy, const k_tables *k,
                       interleaved_prefetch ahead) {
#if ARRANGES_PANELS
    pack_panels(operand, copy, operand == A ? &k->a_words : &k->b_words, ahead);
#else
    (void)k;
    if (operand == A) pack_a(copy, ahead);
    else pack_b(copy, ahead);
#endif
}

INLINE void select_batch_entry(const tables *t, product *job, const row_block *at, int64_t entry) {
    if (t->plan->packs_a) job->a = at->a + entry * at->rows->a_entry_pitch * VECTOR_BYTES;
    else job->a = at->a + at->entries[A].offsets[entry];
    job->b = at->b + entry * at->columns->c_vectors.count * t->b_pitch;
    job->to.c = at->c + at->entries[C].offsets[entry];
    for (int e = 0; e < EXTRAS; e++) {
        job->to.epilogue.extras[e] =
            make_extra(at->extras[e] + at->entries[TENSORS + e].offsets[entry],
                       &at->columns->extras[e], &at->rows->extras[e]);
    }
    job->to.finishes_in_registers =
        HAS_SHORT_EPILOGUE && !t->plan->stages_c && can_finish_in_registers(&job->to.epilogue);
}

/* Queues what to fetch while one chunk of the columns is multiplied. */
INLINE void enqueue_next_blocks(const tables *t, prefetcher *queue, const next_blocks *next,
                                int64_t chunk, int64_t chunks) {
    empty_queue(queue);
    if (t->plan->prefetches[A] && next->origins[A]) {
        const int64_t done = next->is_half_fetched * chunks;
        enqueue(queue, &t->footprints[A], next->origins[A], done + chunk, done + chunks);
    }
    if (t->plan->prefetches[C] && next->origins[C])
        enqueue(queue, &t->footprints[C], next->origins[C], chunk, chunks);
    const int64_t share = next->row_position * chunks + chunk, shares = next->row_blocks * chunks;
    if (SHARES_B && next->packed_b) {
        enqueue(queue, &t->packed_b_footprint, (const char *)next->packed_b, share, shares);
    } else if (t->plan->prefetches[B] && next->origins[B]) {
        const int64_t done = t->plan->interleaves_prefetch[B] * shares;
        enqueue(queue, &t->footprints[B], next->origins[B], done + share, done + shares);
    }
    if (!t->plan->prefetches_scratch || chunk) return;
    if (next->packed_a) enqueue_run(queue, next->packed_a, t->a_block * VECTOR_BYTES);
    if (next->partials) enqueue_run(queue, next->partials, t->partial_block * VECTOR_BYTES);
}

/* Multiplies one block of rows by the packed B, and meanwhile fetches what comes next. */
INLINE void multiply_rows(const tables *t, product *job, const row_block *at,
                          const next_blocks *next) {
    const tiling *rows = &at->rows->tiles, *columns = &at->columns->tiles;
    const int64_t entries = BLOCKS_BATCH ? at->entries[C].count : 1;
    const int64_t chunks =
        columns->tiles > t->plan->chunk_tiles ? divide_up(columns->tiles, t->plan->chunk_tiles) : 1;
    for (int64_t chunk = 0, first = 0, end; chunk < chunks; chunk++, first = end) {
        end = chunks > 1 ? columns->tiles * (chunk + 1) / chunks : columns->tiles;
        enqueue_next_blocks(t, &job->ahead, next, chunk, chunks);
        const int64_t tiles = entries * rows->tiles * (end - first);
        spread_queue(&job->ahead, tiles * divide_up(job->kc, STEPS_PER_BURST));
        for (int64_t entry = 0; entry < entries; entry++) {
            select_batch_entry(t, job, at, entry);
            const microkernel_set *table = &microkernels;
#if SHORT_SUMS && !ARRANGES_PANELS && !TAKES_WHOLE_VECTORS
            if (has_short_sums(job)) table = &short_microkernels;
#endif
            macrokernel(table, job, rows, columns, first, end);
        }
    }
}

INLINE void loop_over_row_blocks(const tables *t, product *job, walk *row_walk, const stage *now,
                                 const stage *next, vec *scratch, const shared_blocks *shared,
                                 const vec *b) {
    const plan *p = t->plan;
    row_block own = {.entries = t->batch_shapes[now->batch_shape].entries,
                     .columns = &t->column_shapes[now->column_shape],
                     .b = b};
    job->kc = now->k->a_steps.count;
#if ARRANGES_PANELS
    job->kc = packed_steps(job->kc);
#endif
    job->unrolled_kc = p->packs_a ? job->kc & ~3 : 0;
    job->a_steps = p->packs_a ? t->packed_a_steps : now->k->a_steps.offsets;
    job->to.c_columns = &own.columns->c_vectors;
    job->to.resumes = now->resumes;
    job->to.is_last_k = now->is_last_k;
    job->to.stores_directly =
        p->stages_c || (job->to.epilogue.is_identity && !job->to.non_temporal);
    for (bool more = true; more;) {
        const block at = row_walk->at;
        const int64_t position = row_walk->position;
        char *c = now->c + at.origin[C];
        more = advance(row_walk);

        next_blocks wanted = {.row_position = position, .row_blocks = row_walk->count};
        if (p->prefetches[B] && next) wanted.origins[B] = next->b;
        if (SHARES_B && next) wanted.packed_b = find_block(shared, next->number);
        if (more || next) want_rows(t, &wanted, more ? now : next, row_walk, scratch);
        if (job->to.non_temporal) wanted.origins[C] = NULL;

        own.rows = &t->row_shapes[at.shape];
        own.a = now->a + at.origin[A];
        if (p->packs_a) {
            vec *packed = scratch + t->a_start + (t->keeps_a ? position * t->a_block : 0);
            if (now->column_position == 0) {
                const packing copy = {own.a,
                                      &own.rows->a_vectors[now->batch_shape],
                                      &now->k->a_steps,
                                      packed,
                                      t->a_pitch,
                                      1};
                wanted.is_half_fetched = p->interleaves_prefetch[A];
                pack_block(A, &copy, now->k,
                           prefetch_half_block(t, job, A, wanted.origins[A], &copy));
            }
#if ARRANGES_PANELS
            job->is_plain = needs_plain_loop(packed, job->kc) || needs_plain_loop(own.b, job->kc);
#endif
            own.a = (const char *)packed;
        }
        own.c = p->stages_c ? (char *)(scratch + t->staged_start) : c;
        for (int e = 0; e < EXTRAS; e++) own.extras[e] = now->extras[e] + at.origin[TENSORS + e];
        job->a_rows = own.rows->a_rows;
        if (TAKES_WHOLE_VECTORS) job->first_rows = own.rows->first_rows;
        job->to.c_rows = &own.rows->c_rows;
        job->to.partials = scratch + partials_at(t, now, row_walk->count, position);

        multiply_rows(t, job, &own, &wanted);

        if (!p->stages_c || !now->is_last_k) continue;
        const staging *staged =
            &t->stagings[staging_number(t, now->batch_shape, at.shape, now->column_shape)];
        for (int e = 0; e < EXTRAS; e++) {
            job->to.epilogue.extras[e] =
                make_extra(own.extras[e], &staged->extra_vectors[e], &staged->extra_steps[e]);
        }
        unstage(staged, &job->to.epilogue, own.c, c);
    }
}

INLINE const vector_table *b_vectors_of(const tables *t, const stage *at) {
    return &t->column_shapes[at->column_shape].b_vectors[at->batch_shape];
}

INLINE bool has_same_b(const stage *x, const stage *y) {
    return x->b == y->b && x->k == y->k && x->column_shape == y->column_shape
        && x->batch_shape == y->batch_shape;
}

/* `next_b` is the block to prefetch meanwhile, or NULL. */
NOINLINE void pack_stage(const tables *t, product *job, const stage *at, vec *buffer,
                         const char *next_b) {
    const packing copy = {at->b, b_vectors_of(t, at), &at->k->b_steps, buffer, t->b_pitch, 1};
    pack_block(B, &copy, at->k, prefetch_half_block(t, job, B, next_b, &copy));
    pair_up(&copy, t->plan->conjugates[A], t->plan->conjugates[B]);
}

INLINE void pack_if_unclaimed(const tables *t, product *job, const shared_blocks *shared,
                              const stage *at, const char *next_b) {
    if (!claim_block(shared, at->number)) return;
    pack_stage(t, job, at, slot_of(shared, at->number), next_b);
    publish_block(shared, at->number);
}

/* Threads that keep step want one block at once. While one packs it, the others pack later ones,
 * from `next` on. */
NOINLINE void pack_ahead(const tables *t, product *job, const shared_blocks *shared, int64_t wanted,
                         const task_walks *next) {
    task_walks w = *next;
    for (bool more = true; more && is_being_packed(shared, wanted); more = next_stage(&w)) {
        const stage later = stage_at(t, &w);
        pack_if_unclaimed(t, job, shared, &later, NULL);
    }
}

EXPORT void work(const tables *t, const arrays *data, worker *self) {
    const plan *p = t->plan;
    vec *scratch = (vec *)self->scratch;
    product job;
    job.ahead.segments = (segment *)(scratch + t->queue_start);
    job.a_pitch = t->a_pitch, job.b_pitch = t->b_pitch;
    job.to.epilogue = make_epilogue(data);
    job.to.non_temporal =
        p->non_temporal && job.to.epilogue.is_identity && (uintptr_t)data->c % LINE_BYTES == 0;
    const shared_blocks shared = make_shared_blocks(data, p->kept_bytes, t->a_start);
    stage packed = {.k = NULL}; /* The thread's own memory holds this stage's B. */
    task_walks w;

    for (int64_t task; self->claim(self, &task);) {
        start_walk(&w.batch, &t->batch, task);
        start_walk(&w.k, &t->k, task);
        start_walk(&w.columns, &t->columns, task);
        start_walk(&w.rows, &t->rows, task);
        w.data = *data;
        w.data.c += part_of_task(&t->k, task) * p->part_bytes;

        stage next = stage_at(t, &w);
        for (bool more = true; more;) {
            const stage now = next;
            more = next_stage(&w);
            next = stage_at(t, &w);
            const bool looks_ahead = more || move_to_next_tile(p, &next);

            const char *next_b = looks_ahead ? next.b : NULL;
            const vec *b = NULL;
            if (SHARES_B && shared.slots) {
                pack_if_unclaimed(t, &job, &shared, &now, next_b);
                if (more && is_being_packed(&shared, now.number))
                    pack_ahead(t, &job, &shared, now.number, &w);
                b = find_block(&shared, now.number);
            }
            if (!b && !has_same_b(&now, &packed)) {
                packed = now;
                pack_stage(t, &job, &now, scratch, next_b);
            }
            loop_over_row_blocks(t, &job, &w.rows, &now, looks_ahead ? &next : NULL, scratch,
                                 &shared, b ? b : scratch);

            int64_t outputs =
                w.rows.count * job.to.c_rows->count * b_vectors_of(t, &now)->count * LANES;
            if (should_stop(self, outputs * now.k->a_steps.count)) break;
        }
        if (job.to.non_temporal) store_fence();
    }
}
