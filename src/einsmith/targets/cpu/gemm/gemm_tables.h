/* The GEMM kernel's plan, and the tables that it makes of it.
 *
 * A block has several batch entries where their elements share cache lines, or where they are tiny.
 * They are packed together, one after another, so that transposes can move across them.
 */
#include "kernels/call.h"
#include "kernels/pack.h"
#include "kernels/prefetch.h"
#include "gemm/staging.h"
#include "panels.h"

typedef struct {
    int64_t mr, nv;
    int64_t chunk_tiles; /* The macrokernel takes at most this many tiles of columns at a time. */
    int64_t packs_a, stages_c;
    int64_t prefetches_scratch;      /* The scratch memory has outgrown L2. */
    int64_t non_temporal;            /* C is written in whole lines, if it starts on one. */
    int64_t shared_bytes;            /* It asks its runner for this much shared memory. */
    int64_t kept_bytes;              /* For a constant B, memory follows the epilogue's tensors. */
    int64_t interleaves_prefetch[2]; /* Packing an operand fetches half of its next block. */
    int64_t next_tile[TENSORS];      /* In a loop, the next launch starts so many bytes on. */
    int64_t conjugates[2];
    int64_t prefetches[TENSORS];
    int64_t part_bytes; /* With split-K, the partial results are this far apart. */
    group batch, rows, columns, k;
    axis axes[AXES];
} plan;

typedef struct {
    steps entries[TENSORS + EXTRAS];
} batch_tables;

typedef struct {
    vector_table a_vectors[MAX_SHAPES]; /* Each shape of the batch has its own. */
    int64_t a_entry_pitch;              /* Packed batch entries are this many vectors apart. */
    int64_t *a_rows;                    /* These are in the packed copy, or in A itself. */
    int64_t *first_rows;                /* These are for tiles of whole vectors of A. */
    steps c_rows, extras[EXTRAS + 1];
    tiling tiles;
} row_tables;

typedef struct {
    vector_table b_vectors[MAX_SHAPES], c_vectors, extras[EXTRAS + 1];
    tiling tiles;
} column_tables;

typedef struct {
    steps a_steps, b_steps;
    steps a_words, b_words; /* These list the steps that move together, if any do. */
} k_tables;

typedef struct {
    needs needs;
    const plan *plan;
    grid batch, rows, columns, k;
    batch_tables batch_shapes[MAX_SHAPES];
    row_tables row_shapes[MAX_SHAPES];
    column_tables column_shapes[MAX_SHAPES];
    k_tables k_shapes[MAX_SHAPES];
    staging *stagings; /* They are indexed by staging_number. */
    int64_t *packed_a_steps;
    footprint footprints[TENSORS], packed_b_footprint;

    /* Scratch memory holds a block of B, a task's blocks of A, its sums and a block of C. These
     * count its vectors. */
    int64_t a_pitch, b_pitch, a_block, partial_block;
    int64_t a_start, partials_start, staged_start, queue_start;
    bool keeps_a; /* A packed block of A serves several blocks of columns. */
} tables;

INLINE int staging_number(const tables *t, int batch_shape, int row_shape, int column_shape) {
    return (batch_shape * t->rows.shapes + row_shape) * t->columns.shapes + column_shape;
}

INLINE int count_stagings(const plan *p) {
    if (!p->stages_c) return 0;
    return count_shapes(p->batch, p->axes) * count_shapes(p->rows, p->axes)
        * count_shapes(p->columns, p->axes);
}

/* Returns how many vectors apart a staged block's rows are. */
INLINE int64_t staged_row_pitch(const plan *p) {
    return pitch_for(vectors_in(p->columns, p->axes, p->columns.rank));
}

INLINE int64_t staged_entry_pitch(const plan *p) {
    return pitch_for(staged_row_pitch(p)
                     * positions_in(p->axes + p->rows.first_axis, p->rows.rank));
}

SETUP box *staged_box(box *room, const plan *p, int number) {
    const group groups[] = {p->columns, p->rows, p->batch};
    const int64_t pitches[] = {SCALAR_BYTES, staged_row_pitch(p) * VECTOR_BYTES,
                               staged_entry_pitch(p) * VECTOR_BYTES};
    room->rank = 0;
    for (int i = 0; i < 3; i++) {
        const grid g = {.layout = groups[i], .axes = p->axes + groups[i].first_axis};
        const int shapes = count_shapes(groups[i], p->axes);
        stage_block(room, &g, number % shapes, pitches[i]);
        number /= shapes;
    }
    return room;
}

EXPORT int64_t table_bytes(const plan *p) {
    const int64_t entries = count_shapes(p->batch, p->axes)
        * positions_in(p->axes + p->batch.first_axis, p->batch.rank);
    int64_t bytes = whole_lines(sizeof(tables));
    bytes += grid_bytes(p->batch) + grid_bytes(p->rows) + grid_bytes(p->columns) + grid_bytes(p->k);
    bytes += (TENSORS + EXTRAS) * steps_bytes(p->batch, p->axes) + 3 * steps_bytes(p->k, p->axes);
    bytes += entries * vector_table_bytes(p->rows, p->axes)
        + (2 + EXTRAS) * steps_bytes(p->rows, p->axes);
    bytes += (entries + 1 + EXTRAS) * vector_table_bytes(p->columns, p->axes);
    if (ARRANGES_PANELS) bytes += 2 * steps_bytes(p->k, p->axes) + whole_lines(DEPTH * 8);
    if (TAKES_WHOLE_VECTORS) bytes += 2 * steps_bytes(p->rows, p->axes);
    for (int tensor = 0; tensor < TENSORS; tensor++)
        bytes += footprint_bytes(p->prefetches[tensor]);
    box room;
    for (int n = 0; n < count_stagings(p); n++) bytes += staging_bytes(staged_box(&room, p, n));
    if (p->stages_c) bytes += whole_lines(count_stagings(p) * sizeof(staging));
    return bytes;
}

/* Lists an operand's vectors in one block of a group, for each shape of the batch. */
SETUP void make_packing_vectors(const tables *t, const grid *g, int shape, int operand,
                                vector_table by_batch_shape[], arena *memory) {
    if (!BLOCKS_BATCH) {
        by_batch_shape[0] = make_vectors(g, shape, operand, OVERLAP, memory);
        return;
    }
    box room;
    for (int batch_shape = 0; batch_shape < t->batch.shapes; batch_shape++) {
        const grid all = join_blocks(&room, g, shape, &t->batch, batch_shape);
        by_batch_shape[batch_shape] = make_vectors(&all, 0, operand, OVERLAP, memory);
    }
}

SETUP void make_row_tables(tables *t, int shape, arena *memory) {
    row_tables *rows = &t->row_shapes[shape];
    rows->c_rows = make_steps(&t->rows, shape, C, 0, memory);
    if (t->plan->stages_c) stage_steps(&rows->c_rows, staged_row_pitch(t->plan) * VECTOR_BYTES);
    for (int e = 0; e < EXTRAS; e++)
        rows->extras[e] = make_steps(&t->rows, shape, TENSORS + e, 0, memory);
    rows->tiles = make_tiling(rows->c_rows.count, t->plan->mr);
    if (!t->plan->packs_a) {
        rows->a_entry_pitch = 0;
        rows->a_rows = make_steps(&t->rows, shape, A, 0, memory).offsets;
        return;
    }
    make_packing_vectors(t, &t->rows, shape, A, rows->a_vectors, memory);
    vector_table entry = rows->a_vectors[0];
    entry.count /= t->batch_shapes[0].entries[A].count;
    rows->a_entry_pitch = entry.count * t->a_pitch;
    rows->a_rows = list_packed_rows(&entry, rows->c_rows.count, t->a_pitch, memory);
    if (!TAKES_WHOLE_VECTORS) return;
    rows->first_rows = list_first_rows(&entry, memory);
    rows->tiles = make_tiling(entry.count, t->plan->mr / LANES);
}

SETUP void make_column_tables(tables *t, int shape, arena *memory) {
    column_tables *columns = &t->column_shapes[shape];
    make_packing_vectors(t, &t->columns, shape, B, columns->b_vectors, memory);
    columns->c_vectors = make_vectors(&t->columns, shape, C, OVERLAP, memory);
    if (t->plan->stages_c) stage_vectors(&columns->c_vectors);
    for (int e = 0; e < EXTRAS; e++)
        columns->extras[e] = make_vectors(&t->columns, shape, TENSORS + e, OVERLAP, memory);
    columns->tiles = make_tiling(columns->c_vectors.count, t->plan->nv);
}

SETUP void make_footprints(tables *t, arena *memory) {
    const grid *spans[TENSORS][2] = {
        {&t->rows, &t->k}, {&t->columns, &t->k}, {&t->rows, &t->columns}};
    for (int tensor = 0; tensor < TENSORS; tensor++) {
        if (!t->plan->prefetches[tensor]) continue;
        box room;
        const grid first = join_blocks(&room, spans[tensor][0], 0, &t->batch, 0);
        t->footprints[tensor] = make_footprint(&first, spans[tensor][1], tensor, memory);
    }
}

SETUP void lay_out_scratch(tables *t) {
    const row_tables *rows = &t->row_shapes[0];
    const int64_t entries = t->batch_shapes[0].entries[C].count;
    const int64_t column_vectors = t->column_shapes[0].b_vectors[0].count;
    const int64_t row_blocks = blocks_per_task(&t->rows),
                  column_blocks = blocks_per_task(&t->columns);
    t->keeps_a = column_blocks > 1;
    t->a_block = entries * rows->a_entry_pitch;
    t->partial_block = blocks_per_task(&t->k) > 1 ? rows->c_rows.count * column_vectors : 0;
    t->a_start = column_vectors * t->b_pitch;
    t->partials_start = t->a_start + t->a_block * (t->keeps_a ? row_blocks : 1);
    t->staged_start = t->partials_start + t->partial_block * row_blocks * column_blocks;
    t->queue_start = t->staged_start + t->plan->stages_c * entries * staged_entry_pitch(t->plan);
    if (SHARES_B) t->packed_b_footprint = footprint_of_run(t->a_start * VECTOR_BYTES);
    t->needs.scratch_bytes = t->queue_start * VECTOR_BYTES + queue_bytes();
}

EXPORT void prepare(const plan *p, char *memory_for_tables) {
    arena memory = {memory_for_tables};
    tables *t = take(&memory, sizeof *t);
    t->plan = p;
    t->needs.tasks = p->batch.parts * p->rows.parts * p->columns.parts * p->k.parts;
    t->batch = make_grid(p->batch, p->axes, &memory);
    t->rows = make_grid(p->rows, p->axes, &memory);
    t->columns = make_grid(p->columns, p->axes, &memory);
    t->k = make_grid(p->k, p->axes, &memory);

    for (int shape = 0; shape < t->batch.shapes; shape++) {
        steps *entries = t->batch_shapes[shape].entries;
        for (int tensor = 0; tensor < TENSORS + EXTRAS; tensor++)
            entries[tensor] = make_steps(&t->batch, shape, tensor, 0, &memory);
        if (p->stages_c) stage_steps(&entries[C], staged_entry_pitch(p) * VECTOR_BYTES);
    }
    for (int shape = 0; shape < t->k.shapes; shape++) {
        k_tables *k = &t->k_shapes[shape];
        k->a_steps = make_steps(&t->k, shape, A, 0, &memory);
        k->b_steps = make_steps(&t->k, shape, B, 0, &memory);
#if ARRANGES_PANELS
        k->a_words = make_word_steps(&k->a_steps, &memory);
        k->b_words = make_word_steps(&k->b_steps, &memory);
#endif
    }
    const int64_t kc = t->k_shapes[0].a_steps.count;
#if ARRANGES_PANELS
    t->a_pitch = t->b_pitch = pitch_for(panel_room(kc));
    t->packed_a_steps = list_packed_steps(packed_steps(kc), &memory);
#else
    t->a_pitch = pitch_for(kc);
    t->b_pitch = pitch_for(kc * PARTS);
    t->packed_a_steps = list_packed_steps(kc, &memory);
#endif
    for (int shape = 0; shape < t->rows.shapes; shape++) make_row_tables(t, shape, &memory);
    for (int shape = 0; shape < t->columns.shapes; shape++) make_column_tables(t, shape, &memory);

    t->stagings = take(&memory, count_stagings(p) * sizeof(staging));
    box room;
    for (int n = 0; n < count_stagings(p); n++)
        t->stagings[n] = make_staging(staged_box(&room, p, n), &memory);
    make_footprints(t, &memory);
    lay_out_scratch(t);
}
