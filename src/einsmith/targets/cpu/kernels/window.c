/* The window kernel: convolutions with too few channels for a matrix product, such as depthwise.
 *
 *     C[outputs] = alpha * sum over taps of A[outputs, taps] * B[outputs, taps] + beta * C
 *
 * A block of outputs spans three axes: the lanes, the rows and the planes. What its windows cover
 * is copied into the inner caches, with its padding. The sums are real. A tile is one vector in
 * each of several rows, which share their weights; or, where the rows are channels, a few vectors
 * of the copy that they share.
 */
#include "call.h"
#include "halo.h"
#include "pack.h"
#include "prefetch.h"
#include "store.h"

enum { LANE_AXIS, ROW_AXIS, PLANE_AXIS };

typedef struct {
    int64_t mr, nv;       /* with several vectors in a tile, the rows are channels */
    int64_t packs_b;      /* B varies along the lanes; else its elements are broadcast */
    int64_t sliding_taps; /* the extent of the first axis of taps, if it moves as the rows do */
    int64_t shifts[2];    /* to where A and B start, now that every tap moves forwards */
    int64_t prefetches[TENSORS];
    halo copy;
    group outputs, depth;
    axis axes[AXES];
} plan;

typedef struct {
    int64_t a, b; /* offsets in the copy of A, and in B or its packed copy */
} tap;

typedef struct {
    slots b_slots, c_slots, extras[EXTRAS + 1];
} lane_tables;

typedef struct {
    needs needs;
    const plan *plan;
    grid outputs;
    lane_tables lane_shapes[2];
    steps b_steps, c_rows, extras[EXTRAS + 1];
    tap *triples, *singles, *end; /* three sliding taps load each of their rows just once */
    int64_t row_pitch, plane_pitch, b_pitch;
    footprint footprints[TENSORS];
    int64_t b_start, queue_start; /* in scratch memory, in vectors */
} tables;

INLINE group one_axis(int64_t at) { return (group){at, 1, 1, 1, 1}; }

EXPORT int64_t table_bytes(const plan *p) {
    const group lanes = one_axis(LANE_AXIS), rows = one_axis(ROW_AXIS);
    return whole_lines(sizeof(tables)) + grid_bytes(p->outputs) + grid_bytes(p->depth)
        + 2 * grid_bytes(lanes) + (2 + EXTRAS) * slots_room(lanes, p->axes)
        + (1 + EXTRAS) * steps_room(rows, p->axes) + 3 * steps_room(p->depth, p->axes)
        + footprint_room(p->prefetches[A]) + footprint_room(p->prefetches[C]);
}

/* Where in the copy these positions lie. */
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
               taps = make_grid(p->depth, p->axes, &memory);

    for (int shape = 0; shape < lanes.shapes; shape++) {
        lane_tables *table = &t->lane_shapes[shape];
        table->b_slots = make_slots(&lanes, shape, B, OVERLAP, &memory);
        table->c_slots = make_slots(&lanes, shape, C, OVERLAP, &memory);
        for (int e = 0; e < EXTRAS; e++)
            table->extras[e] = make_slots(&lanes, shape, TENSORS + e, OVERLAP, &memory);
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
    t->queue_start = t->b_start + t->b_pitch * t->lane_shapes[0].b_slots.count;
    t->needs.scratch_bytes = t->queue_start * VECTOR_BYTES + QUEUE_BYTES;
}

/* One block of outputs. */
typedef struct {
    const tables *tables;
    const lane_tables *lanes;
    const char *copy, *b, *extras[EXTRAS + 1];
    char *c;
    int64_t planes;
    epilogue finish;
    prefetcher ahead;
} pass;

INLINE vec weight(const bool packs_b, const char *at) {
    return packs_b ? *(const vec *)at : splat(read_element(B_TYPE, at));
}

INLINE void sum_taps(const int mr, const bool packs_b, const tables *t, const char *a,
                     const char *b, vec sums[MAX_MR]) {
    const int64_t pitch = t->row_pitch;
    UNROLL for (int r = 0; r < mr; r++) sums[r] = (vec){0};
    const tap *at = t->triples;
    for (; at < t->singles; at++) {
        const int64_t apart = packs_b ? VECTOR_BYTES : t->b_steps.offsets[1];
        vec weights[3];
        UNROLL for (int i = 0; i < 3; i++) weights[i] = weight(packs_b, b + at->b + i * apart);
        UNROLL for (int r = 0; r < mr + 2; r++) {
            const vec row = load(SUM_TYPE, a + at->a + r * pitch);
            UNROLL for (int i = 0; i < 3; i++) {
                if (r >= i && r - i < mr) sums[r - i] = add_product(sums[r - i], row, weights[i]);
            }
        }
    }
    for (; at < t->end; at++) {
        const vec shared = weight(packs_b, b + at->b);
        UNROLL for (int r = 0; r < mr; r++) sums[r] +=
            load(SUM_TYPE, a + at->a + r * pitch) * shared;
    }
}

/* Points the epilogue at a plane, and returns the result's. */
INLINE char *enter_plane(pass *job, const axis *planes, int64_t plane) {
    for (int e = 0; e < EXTRAS; e++)
        job->finish.extras[e].origin = job->extras[e] + plane * planes->stride[TENSORS + e];
    return job->c + plane * planes->stride[C];
}

/* Every vector of `mr` rows, in one plane. */
INLINE void sum_rows(const int mr, const bool packs_b, pass *job, int64_t plane, int64_t row) {
    const tables *t = job->tables;
    const axis *planes = &t->plan->axes[PLANE_AXIS];
    const slots *lanes = &job->lanes->c_slots;
    const char *a = job->copy + plane * t->plane_pitch + row * t->row_pitch;
    const char *b = job->b + plane * planes->stride[B];
    char *c = enter_plane(job, planes, plane);

    for (int64_t s = 0; s < lanes->count; s++) {
        prefetch_some(&job->ahead);
        const slot at = lanes->at[s];
        vec sums[MAX_MR];
        sum_taps(mr, packs_b, t, a + (s * LANES - at.repeated) * REAL_BYTES,
                 b + s * t->b_pitch * VECTOR_BYTES, sums);
        store_rows(mr, &job->finish, c, lanes, s, &t->c_rows, row, sums);
    }
}

INLINE void sum_strip(const int mr, pass *job, const strip *rows) {
    for (int64_t plane = 0; plane < job->planes; plane++) {
        for (int64_t row = rows->first; row < rows->first + rows->count * mr; row += mr) {
            if (job->tables->plan->packs_b) sum_rows(mr, true, job, plane, row);
            else sum_rows(mr, false, job, plane, row);
        }
    }
}

/* Where each of a tile's vectors is. They count through the slots of a plane, and then the planes.
 */
typedef struct {
    int64_t planes[MAX_NV], slots[MAX_NV];
    const char *a[MAX_NV];
} vectors;

INLINE void sum_channels(const int mr, const int nv, const tables *t, const vectors *at,
                         const char *b, vec finished[]) {
    const int64_t apart = t->plan->axes[ROW_AXIS].stride[B];
    vec sums[MAX_MR * MAX_NV];
    UNROLL for (int i = 0; i < mr * nv; i++) sums[i] = (vec){0};
    for (const tap *each = t->singles; each < t->end; each++) {
        vec shared[MAX_NV];
        UNROLL for (int v = 0; v < nv; v++) shared[v] = load(SUM_TYPE, at->a[v] + each->a);
        UNROLL for (int r = 0; r < mr; r++) {
            const vec own = weight(false, b + each->b + r * apart);
            UNROLL for (int v = 0; v < nv; v++) {
                sums[v * mr + r] = add_product(sums[v * mr + r], own, shared[v]);
            }
        }
    }
    UNROLL for (int i = 0; i < mr * nv; i++) finished[i] = sums[i];
}

#define DEFINE_TILE(mr, nv)                                                                        \
    static void sum_##mr##x##nv(const tables *t, const vectors *at, const char *b, vec sums[]) {   \
        sum_channels(mr, nv, t, at, b, sums);                                                      \
    }
#define LIST_TILE(mr, nv) [mr][nv] = sum_##mr##x##nv,

EACH_TILE(DEFINE_TILE)

static void (*const tile_kernels[MAX_MR + 1][MAX_NV + 1])(const tables *, const vectors *,
                                                          const char *,
                                                          vec[]) = {EACH_TILE(LIST_TILE)};

/* Every row, at `nv` vectors. */
INLINE void sum_all_channels(pass *job, const tiling *rows, const vectors *at, int nv) {
    const tables *t = job->tables;
    const axis *planes = &t->plan->axes[PLANE_AXIS];
    for (const strip *r = rows->strips; r < rows->strips + 2; r++) {
        for (int64_t row = r->first; row < r->first + r->count * r->size; row += r->size) {
            prefetch_some(&job->ahead);
            vec sums[MAX_MR * MAX_NV];
            tile_kernels[r->size][nv](t, at, job->b + row * t->plan->axes[ROW_AXIS].stride[B],
                                      sums);
            for (int v = 0; v < nv; v++) {
                store_slot(&job->finish, enter_plane(job, planes, at->planes[v]),
                           &job->lanes->c_slots, at->slots[v], t->c_rows.offsets + row, row,
                           (int)r->size, sums + v * r->size);
            }
        }
    }
}

NOINLINE void sum_block_of_channels(pass *job, const tiling *rows, const tiling *columns) {
    const slots *lanes = &job->lanes->c_slots;
    int64_t plane = 0, s = 0;
    for (const strip *c = columns->strips; c < columns->strips + 2; c++) {
        for (int64_t tile = 0; tile < c->count; tile++) {
            vectors at;
            for (int v = 0; v < c->size; v++) {
                at.planes[v] = plane, at.slots[v] = s;
                at.a[v] = job->copy + plane * job->tables->plane_pitch
                    + (s * LANES - lanes->at[s].repeated) * REAL_BYTES;
                if (++s == lanes->count) s = 0, plane++;
            }
            sum_all_channels(job, rows, &at, (int)c->size);
        }
    }
}

#define EACH_HEIGHT(X) X(1) X(2) X(3) X(4) X(5) X(6) X(7) X(8)
#define DEFINE_STRIP(mr)                                                                           \
    static void sum_strip_##mr(pass *job, const strip *rows) { sum_strip(mr, job, rows); }
#define LIST_STRIP(mr) [mr] = sum_strip_##mr,

EACH_HEIGHT(DEFINE_STRIP)

static void (*const strip_kernels[])(pass *, const strip *) = {EACH_HEIGHT(LIST_STRIP)};

EXPORT void work(const tables *t, const arrays *data, worker *self) {
    const plan *p = t->plan;
    vec *scratch = (vec *)self->scratch;
    const char *bases[TENSORS] = {data->a + p->shifts[A], data->b + p->shifts[B], data->c};
    pass job = {.tables = t, .copy = self->scratch, .finish = make_epilogue(data->alpha_beta)};
    job.ahead.segments = (segment *)(scratch + t->queue_start);
    packing packed_b = {NULL, NULL, &t->b_steps, scratch + t->b_start, t->b_pitch, 1};
    box last_copied = {{-1}, {0}}; /* starts before any other, so that all is cleared at first */
    walk outputs;

    for (int64_t task; self->claim(self, &task);) {
        start_walk(&outputs, &t->outputs, task);
        for (bool more = true; more;) {
            const block at = outputs.at;
            more = advance(&outputs);
            int64_t sizes[MAX_RANK];
            sizes_of_shape(&t->outputs, at.shape, sizes);
            job.lanes = &t->lane_shapes[sizes[LANE_AXIS] < p->axes[LANE_AXIS].block];
            job.planes = sizes[PLANE_AXIS];
            job.b = bases[B] + at.origin[B];
            job.c = data->c + at.origin[C];
            for (int e = 0; e < EXTRAS; e++) {
                job.extras[e] = data->extras[e] + at.origin[TENSORS + e];
                job.finish.extras[e] = make_extra(NULL, &job.lanes->extras[e], &t->extras[e]);
            }
            copy_halo(&p->copy, bases[A] + at.origin[A], at.origin + POSITIONS, &last_copied,
                      self->scratch);
            if (p->packs_b && (packed_b.source != job.b || packed_b.lanes != &job.lanes->b_slots)) {
                packed_b.source = job.b, packed_b.lanes = &job.lanes->b_slots;
                pack_b(&packed_b);
            }
            if (p->packs_b) job.b = (const char *)packed_b.buffer;

            const tiling rows = make_tiling(sizes[ROW_AXIS], p->mr);
            const tiling columns = make_tiling(job.planes * job.lanes->c_slots.count, p->nv);
            const int64_t tiles = rows.tiles * columns.tiles;
            empty_queue(&job.ahead);
            for (int tensor = 0; tensor < TENSORS && more; tensor++) {
                const char *next = bases[tensor] + outputs.at.origin[tensor];
                if (p->prefetches[tensor]) enqueue(&job.ahead, &t->footprints[tensor], next, 0, 1);
            }
            spread_queue(&job.ahead, tiles);
            if (p->nv > 1) {
                sum_block_of_channels(&job, &rows, &columns);
            } else {
                for (const strip *r = rows.strips; r < rows.strips + 2 && r->count; r++)
                    strip_kernels[r->size](&job, r);
            }
            if (should_stop(self, tiles * p->mr * p->nv * LANES * t->b_steps.count)) return;
        }
    }
}
