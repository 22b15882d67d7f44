/* Staging keeps a block of sums in scratch memory until it can be written in C's own order.
 *
 * Where C's innermost axis is neither along the vectors nor down a tile's rows, a tile could only
 * be written an element at a time. The tiles fill a dense block instead, a row after a row and a
 * matrix after a matrix, and that is read back by transposes into whole vectors of C.
 */
#include "gemm/boxes.h"
#include "kernels/epilogue.h"

enum { STAGED = A }; /* In a box, the dense block's strides take A's place. */
enum { LONGEST_STAGED_RUN = 16 * LANES };

typedef struct {
    vector_table from, to, extra_vectors[EXTRAS + 1];
    steps from_steps, to_steps, extra_steps[EXTRAS + 1];
} staging;

/* Lays a table's vectors end to end, as the columns of one staged row. */
SETUP void stage_vectors(vector_table *table) {
    for (int64_t s = 0, start = 0; s < table->count; s++, start += VECTOR_BYTES) {
        start -= table->at[s].repeated * SCALAR_BYTES;
        table->at[s] = (vector_ref){
            .start = start, .kind = WHOLE, .width = LANES, .plain = MAX_NV, .direct = MAX_NV};
    }
}

SETUP void stage_steps(steps *table, int64_t pitch) {
    for (int64_t at = 0; at < table->count; at++) table->offsets[at] = at * pitch;
}

/* Adds a group's block to a box, laid out as stage_vectors or stage_steps has it. */
SETUP void stage_block(box *to, const grid *g, int shape, int64_t pitch) {
    axis *x = to->axes + to->rank;
    add_block(to, g, shape);
    for (int i = 0; i < g->layout.rank; i++, x++) {
        if (i == g->layout.run_rank && pitch < VECTOR_BYTES) pitch = VECTOR_BYTES;
        x->stride[STAGED] = pitch;
        pitch *= x->block;
    }
}

/* Moves the axes that lie end to end in C out of `others`. */
SETUP void take_run(box *run, box *others) {
    run->rank = 0;
    for (int64_t length = 1; length < LONGEST_STAGED_RUN;) {
        axis *x = others->axes, *end = x + others->rank;
        while (x < end && (x->block == 1 || x->stride[C] != length * SCALAR_BYTES)) x++;
        /* Transposes need the axis of the staged vectors to stay among the others. */
        if (x == end || (x->stride[STAGED] == SCALAR_BYTES && 2 * length >= LANES)) break;
        run->axes[run->rank++] = *x;
        length *= x->block;
        x->extent = x->block = 1;
    }
    if (!run->rank) run->axes[run->rank++] = (axis){1, 1, {0}};
}

/* Bounds a staging's tables. Like make_staging, it overwrites its box. */
SETUP int64_t staging_bytes(box *whole) {
    box run;
    take_run(&run, whole);
    return (2 + EXTRAS)
        * (vector_table_bytes(grid_of(&run, run.rank).layout, run.axes)
           + steps_bytes(grid_of(whole, 0).layout, whole->axes));
}

SETUP staging make_staging(box *whole, arena *memory) {
    box run;
    take_run(&run, whole);
    const grid lanes = grid_of(&run, run.rank), others = grid_of(whole, 0);
    staging made = {.to = make_vectors(&lanes, 0, C, OVERLAP, memory),
                    .to_steps = make_steps(&others, 0, C, 0, memory)};
    for (int e = 0; e < EXTRAS; e++) {
        made.extra_vectors[e] = make_vectors(&lanes, 0, TENSORS + e, OVERLAP, memory);
        made.extra_steps[e] = make_steps(&others, 0, TENSORS + e, 0, memory);
    }
    /* The sums have C's type, whatever A's is. */
    for (axis *x = run.axes; x < run.axes + run.rank; x++) x->stride[C] = x->stride[STAGED];
    for (axis *x = whole->axes; x < whole->axes + whole->rank; x++)
        x->stride[C] = x->stride[STAGED];
    made.from = make_vectors(&lanes, 0, C, OVERLAP, memory);
    made.from_steps = make_steps(&others, 0, C, 0, memory);
    return made;
}

/* Writes all vectors at `count` steps from `first` on. Several steps go by a transpose. */
INLINE void unstage_steps(const int count, const staging *given, const epilogue_args *epilogue,
                          const char *staged, char *c, int64_t first) {
    const vector_table from = given->from, to = given->to;
    const bool is_direct = epilogue->is_identity && to.all_plain;
    int64_t rows[PER_LANE128];
    UNROLL for (int i = 0; i < count; i++) rows[i] = given->to_steps.offsets[first + i];
    staged += given->from_steps.offsets[first];
    for (int64_t s = 0; s < to.count; s++) {
        const char *source = staged + from.at[s].start;
        const int64_t *offsets = from.patterns[from.at[s].pattern];
        vec sums[PER_LANE128];
        if (count > 1) gather_transposed(SUM_TYPE, source, offsets, PER_LANE128, sums);
        else sums[0] = gather(SUM_TYPE, source, offsets);
        if (is_direct) {
            const vector_ref at = to.at[s];
            UNROLL for (int i = 0; i < count; i++) {
                store_plain(c + at.start + rows[i], sums[i], at.width);
            }
        } else {
            store_rows(count, epilogue, c, &given->to, s, &given->to_steps, first, sums);
        }
    }
}

NOINLINE void unstage(const staging *given, const epilogue_args *epilogue, const char *staged,
                      char *c) {
    for (int64_t k = 0; k < given->from_steps.count;) {
        if (fills_lane128(given->from_steps.adjacent[k])) {
            unstage_steps(PER_LANE128, given, epilogue, staged, c, k);
            k += PER_LANE128;
        } else {
            unstage_steps(1, given, epilogue, staged, c, k++);
        }
    }
}
