/* The fused kernel: sums of contractions, and what is made of them, a tile at a time.
 *
 * A tile is a box of the space that all the sums share. A term is skipped if one of its operands is
 * NULL.
 */
#include "fused/passes.h"
#include "fused/regroup.h"
#include "kernels/microkernel.h"

INLINE box tile_at(const space *s, int64_t kept, int64_t reduced) {
    box tile;
    int64_t rest[2] = {kept, reduced};
    for (int d = 0; d < RANK; d++) {
        const int64_t count = divide_up(s->extent[d], s->block[d]);
        tile.number[d] = rest[s->is_reduced[d]] % count;
        tile.start[d] = tile.number[d] * s->block[d];
        tile.size[d] = smaller(s->block[d], s->extent[d] - tile.start[d]);
        rest[s->is_reduced[d]] /= count;
    }
    return tile;
}

/* The state of one thread. */
typedef struct {
    const tables *tables;
    char *const *tensors;
    vec *scratch;
    box tile, next_tile;
    product job;
    bool is_started[SUMS + 1];
} fused_thread;

INLINE const side_tables *side_in(const fused_thread *own, int64_t n, int operand) {
    const plan *p = own->tables->plan;
    int shape = 0, bit = 1;
    for (int d = 0; d < RANK; d++) {
        if (p->terms[n].sides[d] != (operand == A ? ROW : COLUMN)) continue;
        if (own->tile.size[d] < p->space.block[d]) shape |= bit;
        if (p->space.extent[d] % p->space.block[d]) bit *= 2;
    }
    return &own->tables->terms[n].shapes[operand][shape];
}

/* Finds where a K block's operands start in a tile. Returns false if one is absent. */
INLINE bool locate(const fused_thread *own, const k_block *x, const box *tile, const char *at[2]) {
    static const char one[] = ONE; /* This is 1 in the operands' type. */
    const term *whole = &own->tables->plan->terms[x->term];
    for (int operand = A; operand <= B; operand++) {
        at[operand] = whole->tensors[operand] < 0 ? one : own->tensors[whole->tensors[operand]];
        if (!at[operand]) return false;
        at[operand] += offset_of(&whole->operands[operand], tile) + x->at.origin[operand];
    }
    return true;
}

INLINE void scale_packed(const packing *packed, const double factor[2]) {
    scalar by;
    for (int part = 0; part < PARTS; part++) by.part[part] = (real)factor[part];
    const int64_t count = packed->steps->count;
    for (int64_t s = 0; s < packed->lanes->count; s++) {
        vec *column = packed->buffer + s * packed->vector_pitch;
        for (int64_t k = 0; k < count; k++) column[k] = scale(column[k], by);
    }
}

/* Where a pass has a panel of a tile, and whether it is there now. */
typedef struct {
    vec *vectors;
    int64_t *label, number;
    bool is_packed;
} panel;

INLINE panel find_panel(const fused_thread *own, const pass *x, const box *tile, int operand) {
    const tables *t = own->tables;
    const term_tables *term = &t->terms[x->first->term];
    panel found = {own->scratch + x->panels[operand], NULL, 0, false};
    if (!term->copies[operand]) return found;
    int64_t copy = 0;
    UNROLL for (int d = 0; d < RANK; d++) {
        copy += tile->number[d] * term->copy_of[operand].stride[d];
        found.number += tile->number[d] * term->label_of[operand].stride[d];
    }
    found.vectors += copy * panel_vectors(term, operand);
    found.label = (int64_t *)(own->scratch + t->labels_start) + x->labels[operand] + copy;
    found.is_packed = *found.label == found.number;
    return found;
}

/* Packs a K block behind the `k` steps that are there, and returns how many it has. */
NOINLINE int64_t pack_k_block(const fused_thread *own, const k_block *x, const panel panels[2],
                              int64_t k) {
    const term_tables *t = &own->tables->terms[x->term];
    const char *at[2];
    if (!locate(own, x, &own->tile, at)) return 0;
    const steps *table = t->k_shapes[x->at.shape];
    const double *factor = own->tables->plan->terms[x->term].scale;
    const int scaled = t->shapes[A]->operand.count < t->shapes[B]->operand.count ? A : B;
    for (int operand = A; operand <= B; operand++) {
        if (panels[operand].is_packed) continue;
        vec *to = panels[operand].vectors + k * (operand == A ? 1 : PARTS);
        const packing job = {at[operand],         &side_in(own, x->term, operand)->operand,
                             &table[operand],     to,
                             t->pitches[operand], 1};
        if (operand == A) pack_a(&job, NO_PREFETCH);
        else pack_b(&job, NO_PREFETCH);
        if (SCALES_TERMS && operand == scaled && (factor[0] != 1 || factor[1] != 0))
            scale_packed(&job, factor);
        if (operand == B) pair_up(&job, false, false);
    }
    return table->count;
}

/* Queues what a pass will read. After the last comes the next tile's first. */
NOINLINE void fetch_ahead(fused_thread *own, const pass *x) {
    const tables *t = own->tables;
    const box *tile = x == t->end ? &own->next_tile : &own->tile;
    if (x == t->end) x = t->passes;
    for (int operand = A; operand <= B; operand++) {
        const panel kept = find_panel(own, x, tile, operand);
        if (kept.is_packed) {
            const int64_t bytes = panel_vectors(&t->terms[x->first->term], operand) * VECTOR_BYTES;
            enqueue_run(&own->job.ahead, kept.vectors, bytes);
            continue;
        }
        for (const k_block *each = x->first; each < x->end; each++) {
            const char *at[2];
            if (locate(own, each, tile, at))
                enqueue(&own->job.ahead, &t->terms[each->term].footprints[operand], at[operand], 0,
                        1);
        }
    }
}

/* Multiplies all the terms of one tile. Returns false if it was told to stop. */
INLINE bool sum_tile(fused_thread *own, worker *self) {
    const tables *t = own->tables;
    const plan *p = t->plan;
    product *job = &own->job;
    char *sums = (char *)(own->scratch + t->sums_start);
    bool *is_started = own->is_started;
    for (int sum = 0; sum < SUMS; sum++) is_started[sum] = false;
    for (const pass *x = t->passes; x < t->end; x++) {
        const int64_t n = x->first->term, sum = p->terms[n].sum;
        const panel panels[2] = {find_panel(own, x, &own->tile, A),
                                 find_panel(own, x, &own->tile, B)};
        job->kc = 0;
        for (const k_block *each = x->first; each < x->end; each++)
            job->kc += pack_k_block(own, each, panels, job->kc);
        for (int operand = A; operand <= B; operand++) {
            if (panels[operand].label) *panels[operand].label = panels[operand].number;
        }
        if (!job->kc) continue;

        const side_tables *rows = side_in(own, n, A), *columns = side_in(own, n, B);
        job->unrolled_kc = job->kc & ~3;
        job->a = (const char *)panels[A].vectors, job->a_rows = rows->packed_rows;
        job->b = panels[B].vectors, job->b_pitch = t->terms[n].pitches[B];
        job->to = (destination){sums + sum * p->space.tile_bytes, rows->sum_rows.offsets,
                                columns->sum_columns.at, is_started[sum]};
        is_started[sum] = true;
        empty_queue(&job->ahead);
        if (p->prefetches) fetch_ahead(own, x + 1);
        spread_queue(&job->ahead,
                     rows->tiles.tiles * columns->tiles.tiles
                         * divide_up(job->kc, STEPS_PER_BURST));
        macrokernel(&microkernels, job, &rows->tiles, &columns->tiles, 0, columns->tiles.tiles);
        if (should_stop(self, p->space.tile_bytes / SCALAR_BYTES * job->kc)) return false;
    }
    for (int sum = 0; sum < SUMS; sum++) {
        if (!is_started[sum])
            __builtin_memset(sums + sum * p->space.tile_bytes, 0, p->space.tile_bytes);
    }
    return !should_stop(self, p->space.tile_bytes);
}

/* `data->a` points to the addresses of all the tensors. */
EXPORT void work(const tables *t, const arrays *data, worker *self) {
    const plan *p = t->plan;
    const space *s = &p->space;
    fused_thread own = {
        .tables = t, .tensors = (char *const *)data->a, .scratch = (vec *)self->scratch};
    own.job.a_steps = t->packed_a_steps;
    __builtin_memset(own.scratch + t->labels_start, -1, t->labels * 8);
    own.job.ahead.segments = (segment *)(own.scratch + t->queue_start);
    char *const *results = own.tensors + p->first_read + READS;
    char *totals = (char *)(own.scratch + t->totals_start);
    if (REDUCED_RESULTS) __builtin_memset(totals, 0, RESULTS * s->totals_bytes);

    for (int64_t task; self->claim(self, &task);) {
        const int64_t range = task / p->k_splits, part = task % p->k_splits;
        const int64_t first = t->tiles[1] * part / p->k_splits,
                      end = t->tiles[1] * (part + 1) / p->k_splits;
        for (int64_t kept = t->tiles[0] * range / p->kept_parts;
             kept < t->tiles[0] * (range + 1) / p->kept_parts; kept++) {
            for (int64_t reduced = first; reduced < end; reduced++) {
                own.tile = tile_at(s, kept, reduced);
                own.next_tile =
                    reduced + 1 < end ? tile_at(s, kept, reduced + 1) : tile_at(s, kept + 1, first);
                if (!sum_tile(&own, self)) return;
                write_back_tile(s, &own.tile, own.tensors + p->first_read,
                                (const char *)(own.scratch + t->sums_start), own.is_started,
                                totals);
                for (int r = 0; r < RESULTS; r++) {
                    if (is_reduced(r))
                        flush_totals(s, &own.tile, &s->results[r],
                                     results[r] + part * s->part_bytes,
                                     totals + r * s->totals_bytes, reduced > first);
                }
            }
        }
    }
}
