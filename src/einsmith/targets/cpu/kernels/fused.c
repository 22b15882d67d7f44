/* The fused kernel: sums of contractions, and what is made of them, a tile at a time.
 *
 * A tile is a box of the space that all the sums share. Each term splits the box's indices into the
 * rows of its A and the columns of its B. Terms that split them alike are packed end to end and
 * multiplied as one, in a pass. A term is skipped if one of its operands is NULL.
 */
#include "call.h"
#include "pack.h"
#include "regroup.h"
#include "results.h"
#include "tile.h"

typedef enum { UNSPLIT, ROW, COLUMN } side; /* an index of both operands has a block of 1 */

typedef struct {
    int64_t sum;
    int64_t is_like_last; /* it has the sum and the sides of the term before */
    int64_t mr, nv;
    int64_t sides[RANK];
    int64_t tensors[2]; /* A and B, by their number in the call; -1 stands for the number 1 */
    strided operands[2];
    group depth;
    double scale[2];
} term;

typedef struct {
    int64_t kept_parts, reduced_parts; /* a task has one range of tiles along each kind of index */
    int64_t pass_depth, prefetches;
    int64_t first_read; /* in the call, after the terms' operands */
    space space;
    term terms[TERMS ? TERMS : 1];
    axis axes[AXES];
} plan;

/* One side of a term, in a tile of one shape. */
typedef struct {
    slots operand;
    int64_t *packed_rows;
    steps sum_rows;
    slots sum_columns;
    tiling tiles;
} side_tables;

typedef struct {
    grid sides[2], depth;
    side_tables *shapes[2];
    steps depth_shapes[MAX_SHAPES][2];
    footprint footprints[2];
} term_tables;

/* One block of one term's depth. */
typedef struct {
    int64_t term;
    block at;
    bool starts_pass;
} piece_of_depth;

typedef struct {
    needs needs;
    const plan *plan;
    term_tables terms[TERMS + 1];
    piece_of_depth *pieces, *end;
    int64_t *packed_a_depth;
    int64_t tiles[2]; /* along the kept indices, and along the reduced ones */
    int64_t a_pitch, b_pitch, a_start, sums_start, totals_start, queue_start; /* in vectors */
} tables;

/* The axes of an operand's side. Its strides are in its own place, and the tile's in C's. */
SETUP group side_of(const plan *p, const term *x, int operand, axis axes[RANK]) {
    int64_t rank = 0;
    for (int d = 0; d < RANK; d++) {
        if (x->sides[d] != (operand == A ? ROW : COLUMN)) continue;
        axes[rank] = (axis){p->space.extent[d], p->space.block[d], {0}};
        axes[rank].stride[operand] = x->operands[operand].stride[d];
        axes[rank++].stride[C] = p->space.tile.stride[d];
    }
    return (group){0, rank, operand == A ? rank : 1, 1, 1};
}

SETUP int64_t blocks_in(group layout, const axis *axes) {
    int64_t count = 1;
    for (const axis *x = axes + layout.first_axis; layout.rank--; x++)
        count *= divide_up(x->extent, x->block);
    return count;
}

EXPORT int64_t table_bytes(const plan *p) {
    int64_t bytes = whole_lines(sizeof(tables)) + whole_lines(p->pass_depth * 8);
    for (const term *x = p->terms; x < p->terms + TERMS; x++) {
        bytes += grid_bytes(x->depth) + 2 * steps_room(x->depth, p->axes)
            + whole_lines(blocks_in(x->depth, p->axes) * sizeof(piece_of_depth));
        for (int operand = A; operand <= B; operand++) {
            axis axes[RANK];
            const group layout = side_of(p, x, operand, axes);
            bytes += whole_lines(sizeof axes) + grid_bytes(layout) + footprint_room(p->prefetches)
                + whole_lines(count_shapes(layout, axes) * sizeof(side_tables))
                + 2 * slots_room(layout, axes) + (operand == A) * 2 * steps_room(layout, axes);
        }
    }
    return bytes;
}

SETUP side_tables make_side_tables(const tables *t, const term *x, const grid *g, int shape,
                                   int operand, arena *memory) {
    side_tables side = {.operand =
                            make_slots(g, shape, operand, operand == A ? OVERLAP : 0, memory)};
    if (operand == A) {
        side.sum_rows = make_steps(g, shape, C, 0, memory);
        side.packed_rows = list_packed_rows(&side.operand, side.sum_rows.count, t->a_pitch, memory);
        side.tiles = make_tiling(side.sum_rows.count, x->mr);
    } else {
        side.sum_columns = make_slots(g, shape, C, 0, memory);
        side.tiles = make_tiling(side.operand.count, x->nv);
    }
    return side;
}

SETUP void make_term_tables(const tables *t, const term *x, term_tables *own, arena *memory) {
    own->depth = make_grid(x->depth, t->plan->axes, memory);
    for (int operand = A; operand <= B; operand++) {
        axis *axes = take(memory, RANK * sizeof(axis));
        const grid *g = &own->sides[operand];
        own->sides[operand] = make_grid(side_of(t->plan, x, operand, axes), axes, memory);
        own->shapes[operand] = take(memory, g->shapes * sizeof(side_tables));
        for (int shape = 0; shape < g->shapes; shape++)
            own->shapes[operand][shape] = make_side_tables(t, x, g, shape, operand, memory);
        for (int shape = 0; shape < own->depth.shapes; shape++)
            own->depth_shapes[shape][operand] = make_steps(&own->depth, shape, operand, 0, memory);
        if (t->plan->prefetches)
            own->footprints[operand] = make_footprint(g, &own->depth, operand, memory);
    }
}

SETUP void list_pieces(tables *t, arena *memory) {
    int64_t count = 0, filled = 0;
    for (int n = 0; n < TERMS; n++) count += t->terms[n].depth.blocks;
    t->pieces = t->end = take(memory, count * sizeof(piece_of_depth));
    for (int n = 0; n < TERMS; n++) {
        walk depth;
        start_walk(&depth, &t->terms[n].depth, 0);
        do {
            const int64_t more = t->terms[n].depth_shapes[depth.at.shape][A].count;
            const bool joins = (depth.position || t->plan->terms[n].is_like_last)
                && filled + more <= t->plan->pass_depth;
            filled = joins ? filled + more : more;
            *t->end++ = (piece_of_depth){n, depth.at, !joins};
        } while (advance(&depth));
    }
}

EXPORT void prepare(const plan *p, char *memory_for_tables) {
    arena memory = {memory_for_tables};
    tables *t = take(&memory, sizeof *t);
    t->plan = p;
    t->needs.tasks = p->kept_parts * p->reduced_parts;
    t->tiles[0] = t->tiles[1] = 1;
    for (int d = 0; d < RANK; d++)
        t->tiles[p->space.is_reduced[d]] *= divide_up(p->space.extent[d], p->space.block[d]);
    t->a_pitch = pitch_for(p->pass_depth);
    t->b_pitch = pitch_for(p->pass_depth * PARTS);
    t->packed_a_depth = list_packed_depth(p->pass_depth, &memory);

    int64_t most_slots[2] = {0, 0};
    for (int n = 0; n < TERMS; n++) {
        make_term_tables(t, &p->terms[n], &t->terms[n], &memory);
        for (int operand = A; operand <= B; operand++) {
            const int64_t count = t->terms[n].shapes[operand]->operand.count;
            if (count > most_slots[operand]) most_slots[operand] = count;
        }
    }
    list_pieces(t, &memory);
    t->a_start = most_slots[B] * t->b_pitch;
    t->sums_start = t->a_start + most_slots[A] * t->a_pitch;
    t->totals_start = t->sums_start + SUMS * p->space.tile_bytes / VECTOR_BYTES;
    t->queue_start = t->totals_start + RESULTS * p->space.totals_bytes / VECTOR_BYTES;
    t->needs.scratch_bytes = t->queue_start * VECTOR_BYTES + QUEUE_BYTES;
}

INLINE box tile_at(const space *s, int64_t kept, int64_t reduced) {
    box tile;
    int64_t rest[2] = {kept, reduced};
    for (int d = 0; d < RANK; d++) {
        const int64_t count = divide_up(s->extent[d], s->block[d]);
        tile.start[d] = rest[s->is_reduced[d]] % count * s->block[d];
        tile.size[d] = smaller(s->block[d], s->extent[d] - tile.start[d]);
        rest[s->is_reduced[d]] /= count;
    }
    return tile;
}

/* What one thread has at hand. */
typedef struct {
    const tables *tables;
    char *const *tensors;
    vec *scratch;
    box tile, next_tile;
    product job;
} bench;

INLINE const side_tables *side_in(const bench *own, int64_t n, int operand) {
    const plan *p = own->tables->plan;
    int shape = 0, bit = 1;
    for (int d = 0; d < RANK; d++) {
        if (p->terms[n].sides[d] != (operand == A ? ROW : COLUMN)) continue;
        if (own->tile.size[d] < p->space.block[d]) shape |= bit;
        if (p->space.extent[d] % p->space.block[d]) bit *= 2;
    }
    return &own->tables->terms[n].shapes[operand][shape];
}

/* Where a piece's operands start in a tile. Returns false if one is absent. */
INLINE bool locate(const bench *own, const piece_of_depth *x, const box *tile, const char *at[2]) {
    static const char one[] = ONE;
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
        vec *column = packed->buffer + s * packed->slot_pitch;
        for (int64_t k = 0; k < count; k++) column[k] = scale(column[k], by);
    }
}

/* Packs a piece behind the `depth` steps that are there, and returns how many it has. */
NOINLINE int64_t pack_piece(const bench *own, const piece_of_depth *x, int64_t depth) {
    const tables *t = own->tables;
    const char *at[2];
    if (!locate(own, x, &own->tile, at)) return 0;
    const steps *table = t->terms[x->term].depth_shapes[x->at.shape];
    const packing a = {at[A],      &side_in(own, x->term, A)->operand,
                       &table[A],  own->scratch + t->a_start + depth,
                       t->a_pitch, 1};
    const packing b = {at[B],      &side_in(own, x->term, B)->operand,
                       &table[B],  own->scratch + depth * PARTS,
                       t->b_pitch, 1};
    pack_a(&a);
    pack_b(&b);
    const double *factor = t->plan->terms[x->term].scale;
    if (factor[0] != 1 || factor[1] != 0)
        scale_packed(a.lanes->count < b.lanes->count ? &a : &b, factor);
    pair_up(&b, false, false);
    return table->count;
}

/* Queues the operands of the pass that starts at `first`, which may be the next tile's. */
NOINLINE void fetch_ahead(bench *own, const piece_of_depth *first) {
    const tables *t = own->tables;
    const box *tile = first == t->end ? &own->next_tile : &own->tile;
    const piece_of_depth *x = first == t->end ? t->pieces : first;
    do {
        const char *at[2];
        if (!locate(own, x, tile, at)) continue;
        for (int operand = A; operand <= B; operand++)
            enqueue(&own->job.ahead, &t->terms[x->term].footprints[operand], at[operand], 0, 1);
    } while (++x < t->end && !x->starts_pass);
}

/* Returns false if it was told to stop. */
INLINE bool sum_tile(bench *own, worker *self) {
    const tables *t = own->tables;
    const plan *p = t->plan;
    product *job = &own->job;
    char *sums = (char *)(own->scratch + t->sums_start);
    bool is_started[SUMS + 1] = {false};
    for (const piece_of_depth *x = t->pieces; x < t->end;) {
        const int64_t n = x->term, sum = p->terms[n].sum;
        job->depth = 0;
        do job->depth += pack_piece(own, x, job->depth);
        while (++x < t->end && !x->starts_pass);
        if (!job->depth) continue;

        const side_tables *rows = side_in(own, n, A), *columns = side_in(own, n, B);
        job->unrolled_depth = job->depth & ~3;
        job->a_rows = rows->packed_rows;
        job->to = (destination){sums + sum * p->space.tile_bytes, rows->sum_rows.offsets,
                                columns->sum_columns.at, is_started[sum]};
        is_started[sum] = true;
        empty_queue(&job->ahead);
        if (p->prefetches) fetch_ahead(own, x);
        spread_queue(&job->ahead,
                     rows->tiles.tiles * columns->tiles.tiles
                         * divide_up(job->depth, STEPS_PER_BURST));
        multiply_block(job, &rows->tiles, &columns->tiles, 0, columns->tiles.tiles);
        if (should_stop(self, p->space.tile_bytes / SCALAR_BYTES * job->depth)) return false;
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
    bench own = {.tables = t, .tensors = (char *const *)data->a, .scratch = (vec *)self->scratch};
    own.job.a = (const char *)(own.scratch + t->a_start);
    own.job.a_depth = t->packed_a_depth;
    own.job.b = own.scratch;
    own.job.b_pitch = t->b_pitch;
    own.job.ahead.segments = (segment *)(own.scratch + t->queue_start);
    char *const *results = own.tensors + p->first_read + READS;
    char *totals = (char *)(own.scratch + t->totals_start);
    __builtin_memset(totals, 0, RESULTS * s->totals_bytes);

    for (int64_t task; self->claim(self, &task);) {
        const int64_t range = task / p->reduced_parts, part = task % p->reduced_parts;
        const int64_t first = t->tiles[1] * part / p->reduced_parts,
                      end = t->tiles[1] * (part + 1) / p->reduced_parts;
        for (int64_t kept = t->tiles[0] * range / p->kept_parts;
             kept < t->tiles[0] * (range + 1) / p->kept_parts; kept++) {
            for (int64_t reduced = first; reduced < end; reduced++) {
                own.tile = tile_at(s, kept, reduced);
                own.next_tile =
                    reduced + 1 < end ? tile_at(s, kept, reduced + 1) : tile_at(s, kept + 1, first);
                if (!sum_tile(&own, self)) return;
                finish_tile(s, &own.tile, own.tensors + p->first_read,
                            (const char *)(own.scratch + t->sums_start), totals);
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
