/* The fused kernel's plan, and the tables that it makes of it.
 *
 * Each term splits a tile's indices into the rows of its A and the columns of its B. Terms that
 * split them alike are packed end to end and multiplied as one, in a pass.
 *
 * The packed rows of a pass, or its columns, are a panel. Tiles that differ only along the other
 * side have the same panel, so a thread keeps as many as it has room for.
 */
#include "kernels/call.h"
#include "kernels/pack.h"
#include "kernels/prefetch.h"
#include "fused/results.h"

typedef enum { UNSPLIT, ROW, COLUMN } side; /* An index of both operands is unsplit. */

typedef struct {
    int64_t sum;
    int64_t is_like_last; /* It has the sum and the sides of the term before. */
    int64_t mr, nv;
    int64_t sides[RANK];
    int64_t tensors[2]; /* These number A and B in the call; -1 stands for the constant 1. */
    strided operands[2];
    group k;
    double scale[2];
} term;

typedef struct {
    /* A task has one range of kept tiles, and one of reduced tiles. */
    int64_t kept_parts, k_splits;
    int64_t kc, prefetches;
    int64_t panel_bytes; /* The panels that are kept may take this much. */
    int64_t first_read;  /* The reads follow the terms' operands in the call. */
    space space;
    term terms[TERMS ? TERMS : 1];
    axis axes[AXES];
} plan;

/* One side of a term, in a tile of one shape. */
typedef struct {
    vector_table operand;
    int64_t *packed_rows;
    steps sum_rows;
    vector_table sum_columns;
    tiling tiles;
} side_tables;

typedef struct {
    grid sides[2], k;
    side_tables *shapes[2];
    steps k_shapes[MAX_SHAPES][2];
    footprint footprints[2];
    int64_t pitches[2]; /* The panels' pitches count vectors. */
    int64_t copies[2];  /* With no copies kept, a panel is packed in the common place. */
    strided copy_of[2], label_of[2]; /* A tile's numbers along the indices select these. */
} term_tables;

/* One block of one term's K. */
typedef struct {
    int64_t term;
    block at;
} k_block;

typedef struct {
    const k_block *first, *end;
    int64_t panels[2], labels[2]; /* These locate the first copy. */
} pass;

typedef struct {
    needs needs;
    const plan *plan;
    term_tables terms[TERMS + 1];
    pass *passes, *end;
    int64_t *packed_a_steps;
    int64_t tiles[2]; /* They lie along the kept indices, and along the reduced ones. */
    int64_t labels;   /* Each label says which panel a copy holds. */
    int64_t sums_start, totals_start, queue_start, labels_start; /* These count vectors. */
} tables;

/* Lists the axes of an operand's side, with its own strides, and the tile's in C's place. */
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
    int64_t bytes = whole_lines(sizeof(tables)) + whole_lines(p->kc * 8);
    for (const term *x = p->terms; x < p->terms + TERMS; x++) {
        bytes += grid_bytes(x->k) + 2 * steps_bytes(x->k, p->axes)
            + whole_lines(blocks_in(x->k, p->axes) * sizeof(k_block))
            + whole_lines(blocks_in(x->k, p->axes) * sizeof(pass));
        for (int operand = A; operand <= B; operand++) {
            axis axes[RANK];
            const group layout = side_of(p, x, operand, axes);
            bytes += whole_lines(sizeof axes) + grid_bytes(layout) + footprint_bytes(p->prefetches)
                + whole_lines(count_shapes(layout, axes) * sizeof(side_tables))
                + 2 * vector_table_bytes(layout, axes)
                + (operand == A) * 2 * steps_bytes(layout, axes);
        }
    }
    return bytes;
}

SETUP side_tables make_side_tables(const term *x, const term_tables *own, int operand, int shape,
                                   arena *memory) {
    const grid *g = &own->sides[operand];
    side_tables side = {.operand =
                            make_vectors(g, shape, operand, operand == A ? OVERLAP : 0, memory)};
    if (operand == A) {
        side.sum_rows = make_steps(g, shape, C, 0, memory);
        side.packed_rows =
            list_packed_rows(&side.operand, side.sum_rows.count, own->pitches[A], memory);
        side.tiles = make_tiling(side.sum_rows.count, x->mr);
    } else {
        side.sum_columns = make_vectors(g, shape, C, 0, memory);
        side.tiles = make_tiling(side.operand.count, x->nv);
    }
    return side;
}

/* Returns KC for the passes of the terms that are like this one. */
SETUP int64_t kc_of_passes(const plan *p, const term *x) {
    while (x->is_like_last) x--;
    int64_t k = 0;
    do {
        int64_t points = 1;
        for (int i = 0; i < x->k.rank; i++) points *= p->axes[x->k.first_axis + i].extent;
        k += points;
    } while (++x < p->terms + TERMS && x->is_like_last);
    return smaller(k, p->kc);
}

SETUP void make_term_tables(const tables *t, const term *x, term_tables *own, arena *memory) {
    own->pitches[A] = pitch_for(kc_of_passes(t->plan, x));
    own->pitches[B] = pitch_for(kc_of_passes(t->plan, x) * PARTS);
    own->k = make_grid(x->k, t->plan->axes, memory);
    for (int operand = A; operand <= B; operand++) {
        axis *axes = take(memory, RANK * sizeof(axis));
        const grid *g = &own->sides[operand];
        own->sides[operand] = make_grid(side_of(t->plan, x, operand, axes), axes, memory);
        own->shapes[operand] = take(memory, g->shapes * sizeof(side_tables));
        for (int shape = 0; shape < g->shapes; shape++)
            own->shapes[operand][shape] = make_side_tables(x, own, operand, shape, memory);
        for (int shape = 0; shape < own->k.shapes; shape++)
            own->k_shapes[shape][operand] = make_steps(&own->k, shape, operand, 0, memory);
        if (t->plan->prefetches)
            own->footprints[operand] = make_footprint(g, &own->k, operand, memory);
    }
}

SETUP void list_passes(tables *t, arena *memory) {
    int64_t count = 0, filled = 0;
    for (int n = 0; n < TERMS; n++) count += t->terms[n].k.blocks;
    k_block *each = take(memory, count * sizeof *each);
    t->passes = t->end = take(memory, count * sizeof(pass));
    for (int n = 0; n < TERMS; n++) {
        walk k;
        start_walk(&k, &t->terms[n].k, 0);
        do {
            const int64_t more = t->terms[n].k_shapes[k.at.shape][A].count;
            const bool joins =
                (k.position || t->plan->terms[n].is_like_last) && filled + more <= t->plan->kc;
            filled = joins ? filled + more : more;
            if (!joins) t->end++->first = each;
            *each++ = (k_block){n, k.at};
            t->end[-1].end = each;
        } while (advance(&k));
    }
}

/* Tiles come in order of the reduced indices and then of the others, as in tile_at. A panel returns
 * when an index of the other side steps, so those of its own that step before that need copies. */
SETUP void plan_copies(const space *s, const term *x, int operand, int64_t most, term_tables *own) {
    strided places = own->copy_of[operand] = own->label_of[operand] = (strided){{0}};
    int64_t panels = 1;
    own->copies[operand] = 0;
    for (int turn = 0; turn < 2 * RANK; turn++) {
        const int d = turn % RANK;
        const int64_t count = divide_up(s->extent[d], s->block[d]);
        if (s->is_reduced[d] != (turn < RANK) || count == 1) continue;
        if (x->sides[d] != (operand == A ? COLUMN : ROW)) {
            own->label_of[operand].stride[d] = places.stride[d] = panels;
            panels *= count;
        } else if (panels <= most) {
            own->copies[operand] = panels, own->copy_of[operand] = places;
        }
    }
}

INLINE int64_t panel_vectors(const term_tables *own, int operand) {
    return own->shapes[operand]->operand.count * own->pitches[operand];
}

/* Places up to `most` copies of each panel, and returns how many vectors they take. */
SETUP int64_t place_panels(tables *t, int64_t most) {
    int64_t common[2] = {0, 0}, kept = 0;
    for (int n = 0; n < TERMS; n++) {
        for (int operand = A; operand <= B; operand++) {
            plan_copies(&t->plan->space, &t->plan->terms[n], operand, most, &t->terms[n]);
            const int64_t vectors = panel_vectors(&t->terms[n], operand);
            if (vectors > common[operand]) common[operand] = vectors;
        }
    }
    t->labels = 0;
    for (pass *x = t->passes; x < t->end; x++) {
        const term_tables *own = &t->terms[x->first->term];
        for (int operand = A; operand <= B; operand++) {
            const int64_t copies = own->copies[operand];
            x->panels[operand] = copies ? common[A] + common[B] + kept
                : operand == A          ? common[B]
                                        : 0;
            x->labels[operand] = t->labels;
            kept += copies * panel_vectors(own, operand), t->labels += copies;
        }
    }
    t->sums_start = common[A] + common[B] + kept;
    return kept;
}

EXPORT void prepare(const plan *p, char *memory_for_tables) {
    arena memory = {memory_for_tables};
    tables *t = take(&memory, sizeof *t);
    t->plan = p;
    t->needs.tasks = p->kept_parts * p->k_splits;
    t->tiles[0] = t->tiles[1] = 1;
    for (int d = 0; d < RANK; d++)
        t->tiles[p->space.is_reduced[d]] *= divide_up(p->space.extent[d], p->space.block[d]);
    t->packed_a_steps = list_packed_steps(p->kc, &memory);
    for (int n = 0; n < TERMS; n++) make_term_tables(t, &p->terms[n], &t->terms[n], &memory);
    list_passes(t, &memory);
    int64_t most = t->tiles[0] * t->tiles[1];
    while (place_panels(t, most) * VECTOR_BYTES > p->panel_bytes) most = most * 3 / 4;
    t->totals_start = t->sums_start + SUMS * p->space.tile_bytes / VECTOR_BYTES;
    t->queue_start = t->totals_start + RESULTS * p->space.totals_bytes / VECTOR_BYTES;
    t->labels_start = t->queue_start + queue_bytes() / VECTOR_BYTES;
    t->needs.scratch_bytes = t->labels_start * VECTOR_BYTES + t->labels * 8;
}
