/* The direct kernel's plan, and the tables that are built from it once. */
#include "kernels/call.h"
#include "direct/halo.h"
#include "kernels/prefetch.h"

enum { LANE_AXIS, ROW_AXIS, PLANE_AXIS };
enum { POSITIONS = TENSORS + EXTRAS }; /* From here on, an axis's strides move in the halo. */

typedef struct {
    int64_t mr, nv;
    int64_t is_wide;      /* A tile's rows are channels, and it may have several vectors. */
    int64_t packs_b;      /* If B does not vary along the lanes, it is broadcast instead. */
    int64_t sliding_taps; /* This many taps move as the rows do. */
    int64_t shifts[2];    /* A and B start this much later, so that taps move forwards. */
    int64_t prefetches[TENSORS];
    halo copy;
    group outputs, k;
    axis axes[AXES];
} plan;

typedef struct {
    int64_t a, b; /* These are offsets in the copy of A, and in B or its packed copy. */
} tap;

typedef struct {
    vector_table b_vectors, c_vectors, extras[EXTRAS + 1];
} lane_tables;

typedef struct {
    needs needs;
    const plan *plan;
    grid outputs;
    lane_tables lane_shapes[2];
    steps b_steps, c_rows, extras[EXTRAS + 1];
    tap *triples, *singles, *end; /* A triple of sliding taps loads each row just once. */
    int64_t row_pitch, plane_pitch, b_pitch;
    footprint footprints[TENSORS];
    int64_t b_start, queue_start; /* These count vectors of scratch memory. */
} tables;

INLINE group one_axis(int64_t at) { return (group){at, 1, 1, 1, 1}; }

EXPORT int64_t table_bytes(const plan *p) {
    const group lanes = one_axis(LANE_AXIS), rows = one_axis(ROW_AXIS);
    return whole_lines(sizeof(tables)) + grid_bytes(p->outputs) + grid_bytes(p->k)
        + 2 * grid_bytes(lanes) + (2 + EXTRAS) * vector_table_bytes(lanes, p->axes)
        + (1 + EXTRAS) * steps_bytes(rows, p->axes) + 3 * steps_bytes(p->k, p->axes)
        + footprint_bytes(p->prefetches[A]) + footprint_bytes(p->prefetches[C]);
}

/* Returns where these positions lie in the copy. */
SETUP int64_t offset_in_copy(const halo *h, const int64_t positions[DIMENSIONS]) {
    int64_t offset =
        positions[0] % h->phases * h->dimensions[0].pitch + positions[0] / h->phases * REAL_BYTES;
    for (int d = 1; d < DIMENSIONS; d++) offset += positions[d] * h->dimensions[d].pitch;
    return offset;
}

SETUP void list_taps(tables *t, const grid *g, arena *memory) {
    const plan *p = t->plan;
    const int64_t count = t->b_steps.count, sliding = p->sliding_taps;
    tap *triple = t->triples = take(memory, count * sizeof(tap));
    t->singles = t->end = t->triples + count / sliding * (sliding / 3);
    for (int64_t k = 0; k < count; k++) {
        int64_t positions[DIMENSIONS] = {0}, rest = k;
        for (const axis *x = g->axes; x < g->axes + g->layout.rank; rest /= x++->extent) {
            for (int d = 0; d < DIMENSIONS; d++)
                positions[d] += rest % x->extent * x->stride[POSITIONS + d];
        }
        const tap entry = {offset_in_copy(&p->copy, positions),
                           p->packs_b ? k * VECTOR_BYTES : t->b_steps.offsets[k]};
        if (k % sliding >= sliding - sliding % 3) *t->end++ = entry;
        else if (k % sliding % 3 == 0) *triple++ = entry;
    }
}

SETUP footprint footprint_of_halo(const halo *h, arena *memory) {
    axis axes[DIMENSIONS];
    for (int d = 0; d < DIMENSIONS; d++) {
        axes[d].block = h->dimensions[d].length * (d ? 1 : h->phases);
        axes[d].stride[A] = h->dimensions[d].stride;
    }
    return make_footprint(&(grid){.layout.rank = DIMENSIONS, .axes = axes}, &(grid){.blocks = 1}, A,
                          memory);
}

EXPORT void prepare(const plan *p, char *memory_for_tables) {
    arena memory = {memory_for_tables};
    tables *t = take(&memory, sizeof *t);
    t->plan = p;
    t->needs.tasks = p->outputs.parts;
    t->outputs = make_grid(p->outputs, p->axes, &memory);
    const grid lanes = make_grid(one_axis(LANE_AXIS), p->axes, &memory),
               rows = make_grid(one_axis(ROW_AXIS), p->axes, &memory),
               taps = make_grid(p->k, p->axes, &memory);

    for (int shape = 0; shape < lanes.shapes; shape++) {
        lane_tables *table = &t->lane_shapes[shape];
        table->b_vectors = make_vectors(&lanes, shape, B, OVERLAP, &memory);
        table->c_vectors = make_vectors(&lanes, shape, C, OVERLAP, &memory);
        for (int e = 0; e < EXTRAS; e++)
            table->extras[e] = make_vectors(&lanes, shape, TENSORS + e, OVERLAP, &memory);
    }
    t->c_rows = make_steps(&rows, 0, C, 0, &memory);
    for (int e = 0; e < EXTRAS; e++) t->extras[e] = make_steps(&rows, 0, TENSORS + e, 0, &memory);
    t->b_steps = make_steps(&taps, 0, B, 0, &memory);
    list_taps(t, &taps, &memory);
    t->row_pitch = offset_in_copy(&p->copy, p->axes[ROW_AXIS].stride + POSITIONS);
    t->plane_pitch = offset_in_copy(&p->copy, p->axes[PLANE_AXIS].stride + POSITIONS);
    if (p->prefetches[A]) t->footprints[A] = footprint_of_halo(&p->copy, &memory);
    if (p->prefetches[C])
        t->footprints[C] = make_footprint(&t->outputs, &(grid){.blocks = 1}, C, &memory);

    t->b_pitch = p->packs_b ? t->b_steps.count : 0;
    t->b_start = divide_up(p->copy.bytes, VECTOR_BYTES);
    t->queue_start = t->b_start + t->b_pitch * t->lane_shapes[0].b_vectors.count;
    t->needs.scratch_bytes = t->queue_start * VECTOR_BYTES + queue_bytes();
}
