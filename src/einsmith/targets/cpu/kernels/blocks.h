/* Groups of indices, and the blocks that they are cut into.
 *
 * A group (the rows, the columns or K of a matrix product) is a list of axes, fastest
 * first. A block is a box that takes `block` values from each axis. An element's address is the sum
 * of its blocks' origins and of offsets that depend only on the blocks' shapes, so one table of
 * offsets serves every block of a shape. An axis that its block does not divide leaves a shorter
 * last block; a shape is numbered by which of those ragged axes are short in it.
 */
#include "kernels/elements.h"

enum { A, B, C, TENSORS };       /* The epilogue's tensors are numbered from TENSORS on. */
enum { MAX_MR = 8, MAX_NV = 3 }; /* These bound a microkernel's rows and vectors. */
enum { MAX_RANK = 64, MAX_RAGGED_AXES = 3, MAX_SHAPES = 1 << MAX_RAGGED_AXES };

typedef struct {
    int64_t extent, block;
    int64_t stride[STRIDES]; /* Strides are in bytes, and 0 where a tensor lacks the index. */
} axis;

typedef struct {
    int64_t first_axis, rank;
    int64_t run_rank;    /* This many first axes form a run, which vectors never straddle. */
    int64_t parts;       /* The blocks are divided among tasks in this many ranges. */
    int64_t task_stride; /* Task t takes range t / task_stride % parts. */
} group;

/* Hands out the memory that holds a plan's tables. */
typedef struct {
    char *next;
} arena;

INLINE int64_t whole_lines(int64_t bytes) { return (bytes + 63) & ~(int64_t)63; }

SETUP void *take(arena *memory, int64_t bytes) {
    void *taken = memory->next;
    memory->next += whole_lines(bytes);
    return taken;
}

/* An axis that has several blocks. */
typedef struct {
    int64_t count;
    int64_t jump[STRIDES];
    int ragged_bit;
} digit;

typedef struct {
    group layout;
    const axis *axes;
    digit *digits;
    int digit_count, shapes;
    int64_t blocks;
} grid;

INLINE bool is_ragged(const axis *x) { return HAS_RAGGED_AXES && x->extent % x->block != 0; }

SETUP int count_shapes(group layout, const axis *all_axes) {
    int shapes = 1;
    for (int i = 0; i < layout.rank; i++) shapes <<= is_ragged(&all_axes[layout.first_axis + i]);
    return shapes;
}

INLINE int64_t grid_bytes(group layout) { return whole_lines(layout.rank * sizeof(digit)); }

SETUP grid make_grid(group layout, const axis *all_axes, arena *memory) {
    grid g = {layout, all_axes + layout.first_axis, take(memory, grid_bytes(layout)), 0, 1, 1};
    for (const axis *x = g.axes; x < g.axes + layout.rank; x++) {
        if (x->block == x->extent) continue;
        digit *d = &g.digits[g.digit_count++];
        d->count = divide_up(x->extent, x->block);
        d->ragged_bit = is_ragged(x) ? g.shapes : 0;
        for (int tensor = 0; tensor < STRIDES; tensor++)
            d->jump[tensor] = x->block * x->stride[tensor];
        g.shapes <<= is_ragged(x);
        g.blocks *= d->count;
    }
    return g;
}

/* Finds how many values each axis has in a block of this shape. */
SETUP void sizes_of_shape(const grid *g, int shape, int64_t sizes[MAX_RANK]) {
    for (int i = 0; i < g->layout.rank; i++) {
        const axis *x = &g->axes[i];
        sizes[i] = x->block;
        if (is_ragged(x)) {
            if (shape & 1) sizes[i] = x->extent % x->block;
            shape >>= 1;
        }
    }
}

/* Extends the first `count` offsets by one more axis, and returns how many there now are. */
NOINLINE int64_t repeat_offsets(int64_t *offsets, int64_t count, int64_t size, int64_t stride) {
    for (int64_t at = count; at < count * size; at++) offsets[at] = offsets[at - count] + stride;
    return count * size;
}

typedef struct {
    int64_t origin[STRIDES];
    int shape;
} block;

/* A cursor that cycles through one task's range of blocks. */
typedef struct {
    const grid *grid;
    block at;
    int64_t first, count, position; /* The position counts from the first block. */
    int64_t digits[MAX_RANK];
} walk;

NOINLINE void rewind_walk(walk *w) {
    w->at = (block){{0}, 0};
    w->position = 0;
    int64_t rest = w->first;
    for (int i = 0; i < w->grid->digit_count; i++) {
        const digit *d = &w->grid->digits[i];
        int64_t value = w->digits[i] = rest ? rest % d->count : 0;
        rest = rest ? rest / d->count : 0;
        for (int tensor = 0; tensor < STRIDES; tensor++)
            w->at.origin[tensor] += value * d->jump[tensor];
        if (value == d->count - 1) w->at.shape |= d->ragged_bit;
    }
}

INLINE int64_t part_of_task(const grid *g, int64_t task) {
    return task / g->layout.task_stride % g->layout.parts;
}

INLINE int64_t blocks_per_task(const grid *g) { return divide_up(g->blocks, g->layout.parts); }

NOINLINE void start_walk(walk *w, const grid *g, int64_t task) {
    int64_t part = part_of_task(g, task);
    int64_t each = g->blocks / g->layout.parts, left_over = g->blocks % g->layout.parts;
    /* The longer ranges are spread evenly, so that threads given equal numbers of tasks tie. */
    int64_t extra_before = part * left_over / g->layout.parts;
    w->grid = g;
    w->first = part * each + extra_before;
    w->count = each + (part + 1) * left_over / g->layout.parts - extra_before;
    rewind_walk(w);
}

NOINLINE void step_walk(walk *w) {
    w->position++;
    for (int i = 0;; i++) {
        const digit *d = &w->grid->digits[i];
        bool carries = ++w->digits[i] == d->count;
        int64_t moved = carries ? 1 - d->count : 1;
        UNROLL for (int tensor = 0; tensor < STRIDES; tensor++) {
            w->at.origin[tensor] += moved * d->jump[tensor];
        }
        if (!carries) {
            if (w->digits[i] == d->count - 1) w->at.shape |= d->ragged_bit;
            return;
        }
        w->digits[i] = 0;
        w->at.shape &= ~d->ragged_bit;
    }
}

/* Moves to the next block; after the last, returns false and is back at the first. */
INLINE bool advance(walk *w) {
    if (w->position + 1 < w->count) {
        step_walk(w);
        return true;
    }
    if (w->count > 1) rewind_walk(w);
    return false;
}

/* A strip is `count` tiles of one size, from row or vector `first` on. */
typedef struct {
    int64_t first, count, size;
} strip;

/* Covers a count exactly with tiles of two neighbouring sizes, so that no tile is a sliver. */
typedef struct {
    strip strips[2];
    int64_t tiles;
} tiling;

SETUP tiling make_tiling(int64_t count, int64_t largest) {
    int64_t tiles = divide_up(count, largest), size = divide_up(count, tiles);
    int64_t short_tiles = tiles * size - count, long_tiles = tiles - short_tiles;
    return (tiling){{{0, long_tiles, size}, {long_tiles * size, short_tiles, size - 1}}, tiles};
}
