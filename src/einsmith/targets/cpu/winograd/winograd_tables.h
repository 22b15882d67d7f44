/* The Winograd kernel's plan, and the tables that are built from it. */
#include "kernels/call.h"
#include "kernels/prefetch.h"
#include "winograd/transforms.h"

enum { WINDOWS = 3, LAST = WINDOWS - 1, ALL_TENSORS = TENSORS + EXTRAS };
enum { BATCH, ROWS, COLUMNS, K, GROUPS };

/* An axis that is transformed. A tile takes every `gap`-th place from its own first one. */
typedef struct {
    int64_t points, gap;
    int64_t is_complex; /* Its two values are a number's parts. */
    struct {
        int64_t size, stride; /* A tile has so many values, so many bytes apart. */
        int64_t low, high;    /* The tensor has these places, and leaves out the last. */
    } in[ALL_TENSORS];
} window;

typedef struct {
    int64_t extent, stride[ALL_TENSORS], move[WINDOWS];
} tile_axis;

typedef struct {
    int64_t first_axis, rank, extent, block;
} tile_group;

typedef enum { EACH_TIME, KEPT, CONSTANT, SETS_UP } reuse;

typedef struct {
    int64_t mr, nv;
    int64_t a_lanes; /* A's vectors lie along this group, which is the rows or K. */
    int64_t reuses[2], prefetches[2], conjugates[2];
    int64_t buffer_vectors, strip_entries[TENSORS], shifts[ALL_TENSORS];
    window windows[WINDOWS]; /* The slowest comes first, and unused ones have one point. */
    tile_group groups[GROUPS];
    tile_axis axes[];
} plan;

/* A transformed block is indexed by the point, a vector of one group, and an entry of another. */
typedef struct {
    int lanes, entries;
    int64_t vector_pitch, point_pitch, size;
    int64_t start; /* The blocks begin at this vector of the scratch memory. */
    transform *transforms[WINDOWS];
} packed;

typedef struct {
    needs needs;
    const plan *plan;
    int64_t points, blocks[GROUPS];
    packed packed[TENSORS];
    int64_t *lanes[ALL_TENSORS]; /* Each has the offsets of its tensor's whole group of lanes. */
    int64_t *a_rows, *a_steps;
    footprint of_b;
    int64_t queue_start, tags_start;
} tables;

/* Where one value of a group leads, in each tensor and along each window. */
typedef struct {
    int64_t offset[ALL_TENSORS], along[WINDOWS];
} place;

NOINLINE place place_of(const plan *p, int group, int64_t value) {
    place at = {{0}, {0}};
    for (const tile_axis *x = p->axes + p->groups[group].first_axis; value; x++) {
        const int64_t digit = value % x->extent;
        value /= x->extent;
        UNROLL for (int i = 0; i < ALL_TENSORS; i++) at.offset[i] += digit * x->stride[i];
        UNROLL for (int w = 0; w < WINDOWS; w++) at.along[w] += digit * x->move[w];
    }
    return at;
}

INLINE int lanes_of(const plan *p, int tensor) { return tensor == A ? (int)p->a_lanes : COLUMNS; }

INLINE int64_t lane_count(const plan *p, int tensor) {
    return divide_up(p->groups[lanes_of(p, tensor)].extent, LANES) * LANES;
}

EXPORT int64_t table_bytes(const plan *p) {
    int64_t bytes = whole_lines(sizeof(tables)) + footprint_bytes(true);
    for (int tensor = 0; tensor < ALL_TENSORS; tensor++)
        bytes += whole_lines(8 * lane_count(p, tensor));
    return bytes + whole_lines(8 * p->groups[ROWS].block) + whole_lines(8 * p->groups[K].block);
}

/* One line between points keeps them from sharing the caches' sets. */
SETUP packed make_packed(const plan *p, int tensor, int64_t points) {
    const int lanes = lanes_of(p, tensor);
    packed own = {lanes, tensor == C || lanes == K ? ROWS : K};
    own.vector_pitch = p->groups[own.entries].block;
    own.point_pitch =
        divide_up(p->groups[lanes].block, LANES) * own.vector_pitch + LINE_BYTES / VECTOR_BYTES;
    own.size = points * own.point_pitch;
    for (int w = 0; w < WINDOWS; w++) {
        const window *x = &p->windows[w];
        own.transforms[w] = !x->is_complex ? transforms[x->points][x->in[tensor].size][tensor]
            : tensor == C                  ? to_parts_3_2
            : p->conjugates[tensor]        ? of_conjugate_3_2
                                           : of_parts_3_2;
    }
    return own;
}

/* Lists the offsets of a group's values in a transformed block of A. */
SETUP int64_t *offsets_in_a(const tables *t, int group, arena *memory) {
    const packed *a = &t->packed[A];
    const int64_t count = t->plan->groups[group].block;
    int64_t *offsets = take(memory, 8 * count);
    for (int64_t i = 0; i < count; i++) {
        offsets[i] = group == a->entries
            ? i * VECTOR_BYTES
            : i / LANES * a->vector_pitch * VECTOR_BYTES + i % LANES * REAL_BYTES;
    }
    return offsets;
}

/* Returns what a block covers of B itself, if the block starts where its groups do. */
SETUP footprint footprint_of_b(const plan *p, arena *memory) {
    axis axes[2 * MAX_RANK];
    grid box = {.axes = axes};
    for (const window *x = p->windows; x <= p->windows + LAST; x++)
        axes[box.layout.rank++] = (axis){0, x->in[B].size, {[B] = x->in[B].stride}};
    for (int g = COLUMNS; g <= K; g++) {
        const tile_axis *x = p->axes + p->groups[g].first_axis, *end = x + p->groups[g].rank;
        for (int64_t left = p->groups[g].block; x < end; left = divide_up(left, x++->extent))
            axes[box.layout.rank++] = (axis){0, smaller(left, x->extent), {[B] = x->stride[B]}};
    }
    return make_footprint(&box, &(grid){0}, B, memory);
}

EXPORT void prepare(const plan *p, char *start) {
    arena memory = {start};
    tables *t = take(&memory, sizeof(tables));
    *t = (tables){.plan = p, .points = 1};
    for (int w = 0; w < WINDOWS; w++) t->points *= p->windows[w].points;
    for (int g = 0; g < GROUPS; g++)
        t->blocks[g] = divide_up(p->groups[g].extent, p->groups[g].block);
    for (int tensor = 0; tensor < ALL_TENSORS; tensor++) {
        const int group = lanes_of(p, tensor);
        t->lanes[tensor] = take(&memory, 8 * lane_count(p, tensor));
        /* Lanes past the end repeat the last. */
        for (int64_t i = 0; i < lane_count(p, tensor); i++) {
            const int64_t value = smaller(i, p->groups[group].extent - 1);
            t->lanes[tensor][i] = place_of(p, group, value).offset[tensor];
        }
    }
    const int64_t kept[TENSORS] = {
        p->reuses[A] == KEPT ? t->blocks[K] : 1,
        p->reuses[B] == KEPT ? t->blocks[K] * t->blocks[COLUMNS] : p->reuses[B] == EACH_TIME, 1};
    int64_t next = (1 + EXTRAS + 1) * p->buffer_vectors;
    for (int tensor = 0; tensor < TENSORS; tensor++) {
        t->packed[tensor] = make_packed(p, tensor, t->points);
        t->packed[tensor].start = next;
        next += kept[tensor] * t->packed[tensor].size;
    }
    t->a_rows = offsets_in_a(t, ROWS, &memory), t->a_steps = offsets_in_a(t, K, &memory);
    t->of_b = footprint_of_b(p, &memory);
    t->queue_start = next, t->tags_start = next + divide_up(queue_bytes(), VECTOR_BYTES);
    if (p->reuses[B] == SETS_UP) t->blocks[ROWS] = 1;
    t->needs = (needs){t->blocks[BATCH] * t->blocks[ROWS] * t->blocks[COLUMNS],
                       t->tags_start * VECTOR_BYTES + 8 * t->blocks[COLUMNS]};
}
