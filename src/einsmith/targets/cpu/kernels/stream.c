/* The streaming kernel: contractions with too little reuse to repay a matrix product.
 *
 *     C[outputs] = alpha * sum over depth of A[outputs, depth] * B[outputs, depth] + beta * C
 *
 * Either operand may lack any index, and B may be absent. Vectors lie across the outputs
 * (element-wise and outer products, permutations, many tiny matrices) or along the depth (dots,
 * reductions). An operand whose lanes are adjacent in memory is read in place; any other is packed,
 * a block at a time, into the inner caches.
 */
#include "call.h"
#include "pack.h"
#include "prefetch.h"
#include "store.h"

typedef enum { IN_PLACE, PACKED, BROADCAST, ABSENT } access; /* only B takes the last two */

enum { TOGETHER = 4 }; /* independent sums in flight, to hide the latency of an addition */

typedef struct {
    int64_t along_depth;
    int64_t access[2];
    int64_t conjugates[2];
    int64_t prefetches[TENSORS];
    int64_t part_bytes; /* if the depth is split among tasks, the distance between their results */
    group outputs, depth;
    axis axes[];
} plan;

typedef struct {
    slots to_pack[2];
    int64_t *offsets[2]; /* of each slot, in the operand or in its packed copy */
    slots c_slots;       /* their widths are the operands' too */
} lane_tables;

typedef struct {
    steps to_pack[2];
    int64_t *offsets[2];
    steps c_steps;
} step_tables;

typedef struct {
    needs needs;
    const plan *plan;
    grid outputs, depth;
    lane_tables lane_shapes[MAX_SHAPES];
    step_tables step_shapes[MAX_SHAPES];
    footprint footprints[TENSORS];
    int64_t pitch[2], buffer_start[2], partials_start, queue_start; /* scratch memory, in vectors */
} tables;

EXPORT int64_t table_bytes(const plan *p) {
    group lanes = p->along_depth ? p->depth : p->outputs, others = p->along_depth ? p->outputs : p->depth;
    int64_t bytes = whole_lines(sizeof(tables)) + grid_bytes(lanes) + grid_bytes(others);
    for (int tensor = 0; tensor < TENSORS; tensor++) bytes += footprint_room(p->prefetches[tensor]);
    return bytes + 5 * table_room(lanes, p->axes, true) + 5 * table_room(others, p->axes, false);
}

/* Where `count` slots or steps lie. A packed copy is dense, and holds a repeated element once. */
NOINLINE int64_t *list_offsets(const grid *g, int shape, int operand, bool in_slots, int64_t packed_stride,
                               int64_t count, arena *memory) {
    int64_t sizes[MAX_RANK], *offsets = take(memory, count * 8), listed = 1;
    const int run_rank = in_slots ? (int)g->layout.run_rank : 0;
    sizes_of_shape(g, shape, sizes);
    offsets[0] = 0;
    if (in_slots) {
        int64_t run = 1;
        for (int i = 0; i < run_rank; i++) run *= sizes[i];
        listed = repeat_offsets(offsets, 1, divide_up(run, LANES), packed_stride);
        packed_stride *= listed;
    }
    for (int i = run_rank; i < g->layout.rank; i++) {
        bool has_axis = g->axes[i].stride[operand] != 0;
        listed = repeat_offsets(offsets, listed, sizes[i], has_axis ? packed_stride : 0);
        if (has_axis) packed_stride *= sizes[i];
    }
    return offsets;
}

static void make_step_tables(tables *t, const grid *g, int shape, arena *memory) {
    step_tables *table = &t->step_shapes[shape];
    table->c_steps = make_steps(g, shape, C, false, memory);
    for (int operand = A; operand <= B; operand++) {
        bool packed = t->plan->access[operand] == PACKED;
        table->to_pack[operand] = make_steps(g, shape, operand, packed, memory);
        table->offsets[operand] = packed
            ? list_offsets(g, shape, operand, false, VECTOR_BYTES, table->c_steps.count, memory)
            : table->to_pack[operand].offsets;
    }
}

static void make_lane_tables(tables *t, const grid *g, int shape, arena *memory) {
    lane_tables *table = &t->lane_shapes[shape];
    table->c_slots = make_slots(g, shape, C, false, memory);
    const int64_t count = table->c_slots.count;
    for (int operand = A; operand <= B; operand++) {
        bool packed = t->plan->access[operand] == PACKED;
        table->to_pack[operand] = make_slots(g, shape, operand, packed, memory);
        if (packed) {
            int64_t slot_bytes = t->pitch[operand] * VECTOR_BYTES;
            table->offsets[operand] = list_offsets(g, shape, operand, true, slot_bytes, count, memory);
        } else {
            table->offsets[operand] = take(memory, count * 8);
            for (int64_t s = 0; s < count; s++) table->offsets[operand][s] = table->to_pack[operand].at[s].start;
        }
    }
}

EXPORT void prepare(const plan *p, char *memory_for_tables) {
    arena memory = {memory_for_tables};
    tables *t = take(&memory, sizeof *t);
    t->plan = p;
    t->needs.tasks = p->outputs.parts * p->depth.parts;
    t->outputs = make_grid(p->outputs, p->axes, &memory);
    t->depth = make_grid(p->depth, p->axes, &memory);
    const grid *lanes = p->along_depth ? &t->depth : &t->outputs;
    const grid *others = p->along_depth ? &t->outputs : &t->depth;

    for (int shape = 0; shape < others->shapes; shape++) make_step_tables(t, others, shape, &memory);
    for (int operand = A; operand <= B; operand++)
        t->pitch[operand] = pitch_for(t->step_shapes[0].to_pack[operand].count);
    for (int shape = 0; shape < lanes->shapes; shape++) make_lane_tables(t, lanes, shape, &memory);
    for (int tensor = 0; tensor < TENSORS; tensor++) {
        t->footprints[tensor] = p->prefetches[tensor]
            ? make_footprint(&t->outputs, &t->depth, tensor, &memory) : (footprint){0};
    }

    int64_t vectors = 0;
    for (int operand = A; operand <= B; operand++) {
        t->buffer_start[operand] = vectors;
        if (p->access[operand] == PACKED) vectors += t->lane_shapes[0].to_pack[operand].count * t->pitch[operand];
    }
    t->partials_start = vectors;
    vectors += p->along_depth ? t->step_shapes[0].c_steps.count : t->lane_shapes[0].c_slots.count;
    t->queue_start = vectors;
    t->needs.scratch_bytes = vectors * VECTOR_BYTES + QUEUE_BYTES;
}

/* One block of outputs over one block of depth. */
typedef struct {
    const char *operands[2];
    char *c;
    const lane_tables *lanes;
    const step_tables *steps;
    vec *partials;
    bool resumes, finishes, conjugates[2];
    epilogue finish;
    prefetcher ahead;
} pass;

INLINE vec add_term(const access b_access, const bool masked, const pass *job, const char *a, const char *b,
                    int width, vec sum) {
    vec x = masked ? load_first(SUM_TYPE, a, width) : load(SUM_TYPE, a);
    if (PARTS == 2 && job->conjugates[A]) x = conjugate(x);
    if (b_access == ABSENT) return sum + x;
    vec y = b_access == BROADCAST ? splat(read_element(B_TYPE, b))
            : masked              ? load_first(SUM_TYPE, b, width)
                                  : load(SUM_TYPE, b);
    if (PARTS == 2 && job->conjugates[B]) y = conjugate(y);
    return multiply_add(x, y, sum);
}

/* `count` slots of outputs from `first` on, summed over the block's depth. */
INLINE void sum_across(const access b_access, const bool masked, const int count, pass *job, int64_t first) {
    const slot *c_slots = job->lanes->c_slots.at + first;
    const int64_t *a_steps = job->steps->offsets[A], *b_steps = job->steps->offsets[B];
    const char *a[TOGETHER], *b[TOGETHER];
    vec sums[TOGETHER];
    UNROLL for (int i = 0; i < count; i++) {
        a[i] = job->operands[A] + job->lanes->offsets[A][first + i];
        b[i] = job->operands[B] + job->lanes->offsets[B][first + i];
        sums[i] = (vec){0};
    }
    int64_t k = 0;
    do {
        UNROLL for (int i = 0; i < count; i++)
            sums[i] = add_term(b_access, masked, job, a[i] + a_steps[k], b[i] + b_steps[k], c_slots[i].width, sums[i]);
    } while (++k < job->steps->c_steps.count);

    vec *partials = job->partials + first;
    if (job->resumes) {
        UNROLL for (int i = 0; i < count; i++) sums[i] += partials[i];
    }
    if (!job->finishes || !job->finish.is_identity) {
        UNROLL for (int i = 0; i < count; i++) partials[i] = sums[i];
        return;
    }
    char *c = job->c;
    UNROLL for (int i = 0; i < count; i++) {
        if (c_slots[i].kind == WHOLE) store(c + c_slots[i].start, sums[i]);
        else if (masked && c_slots[i].kind == PARTIAL) store_first(c + c_slots[i].start, sums[i], c_slots[i].width);
        else partials[i] = sums[i];
    }
}

/* Stores what sum_across left among the partial sums: all that is scaled or scattered. */
NOINLINE void store_remaining(const pass *job) {
    const slots *c_slots = &job->lanes->c_slots;
    const bool plain = job->finish.is_identity;
    for (int64_t s = 0; s < c_slots->count; s++) {
        const slot at = c_slots->at[s];
        const int64_t *offsets = c_slots->lane_offsets + s * LANES;
        if (plain && is_native(C_TYPE) && at.width == LANES && at.kind >= LEADER) {
            if (at.kind == FOLLOWER) continue;
            vec rows[PIECE_LANES];
            UNROLL for (int i = 0; i < PIECE_LANES; i++) rows[i] = job->partials[s + i * c_slots->follower_gap];
            scatter_transposed(job->c, offsets, rows);
        } else if (!plain) {
            store_slot(&job->finish, job->c, c_slots, s, &(int64_t){0}, &(bool){false}, 1, job->partials + s);
        } else if (at.kind >= SCATTERED) {
            scatter(job->c, offsets, job->partials[s]);
        }
    }
}

INLINE void stream_across(const access b_access, pass *job) {
    const slots *c_slots = &job->lanes->c_slots;
    const int64_t count = c_slots->count;
    int32_t kinds = WHOLE;
    int64_t s = 0;
    for (; s + TOGETHER <= count; s += TOGETHER) {
        int width = LANES; /* stays nonzero only if every slot is full, LANES being a power of two */
        if (c_slots->at[s].whole_in_a_row < TOGETHER) {
            UNROLL for (int i = 0; i < TOGETHER; i++) kinds |= c_slots->at[s + i].kind, width &= c_slots->at[s + i].width;
        }
        prefetch_some(&job->ahead);
        if (width) sum_across(b_access, false, TOGETHER, job, s);
        else sum_across(b_access, true, TOGETHER, job, s);
    }
    for (; s < count; s++) {
        kinds |= c_slots->at[s].kind;
        sum_across(b_access, true, 1, job, s);
    }
    if (job->finishes && (kinds > PARTIAL || !job->finish.is_identity)) store_remaining(job);
}

/* `count` outputs from `first` on. One alone spreads its slots over the independent sums. */
INLINE void sum_along(const access b_access, const int count, pass *job, int64_t first) {
    const slot *slot_at = job->lanes->c_slots.at;
    const int64_t slot_count = job->lanes->c_slots.count;
    const int64_t *a_slots = job->lanes->offsets[A], *b_slots = job->lanes->offsets[B];
    const char *a[TOGETHER], *b[TOGETHER];
    vec sums[TOGETHER] = {{0}};
    UNROLL for (int i = 0; i < count; i++) {
        a[i] = job->operands[A] + job->steps->offsets[A][first + i];
        b[i] = job->operands[B] + job->steps->offsets[B][first + i];
    }
    int64_t s = 0;
    if (count == 1) {
        for (; s + TOGETHER <= slot_count; s += TOGETHER) {
            UNROLL for (int i = 0; i < TOGETHER; i++) {
                const char *x = a[0] + a_slots[s + i], *y = b[0] + b_slots[s + i];
                const int width = slot_at[s + i].width;
                sums[i] = width == LANES ? add_term(b_access, false, job, x, y, LANES, sums[i])
                                         : add_term(b_access, true, job, x, y, width, sums[i]);
            }
        }
        UNROLL for (int i = 1; i < TOGETHER; i++) sums[0] += sums[i];
    }
    for (; s < slot_count; s++) {
        const int width = slot_at[s].width;
        if (width == LANES) {
            UNROLL for (int i = 0; i < count; i++)
                sums[i] = add_term(b_access, false, job, a[i] + a_slots[s], b[i] + b_slots[s], LANES, sums[i]);
        } else {
            UNROLL for (int i = 0; i < count; i++)
                sums[i] = add_term(b_access, true, job, a[i] + a_slots[s], b[i] + b_slots[s], width, sums[i]);
        }
    }

    vec *partials = job->partials + first;
    UNROLL for (int i = 0; i < count; i++) {
        if (job->resumes) sums[i] += partials[i];
        if (job->finishes) store_element(&job->finish, job->c + job->steps->c_steps.offsets[first + i], sum_lanes(sums[i]));
        else partials[i] = sums[i];
    }
}

INLINE void stream_along(const access b_access, pass *job) {
    const int64_t count = job->steps->c_steps.count;
    int64_t output = 0;
    for (; output + TOGETHER <= count; output += TOGETHER) {
        prefetch_some(&job->ahead);
        sum_along(b_access, TOGETHER, job, output);
    }
    for (; output < count; output++) sum_along(b_access, 1, job, output);
}

static void across_with_vectors(pass *job) { stream_across(IN_PLACE, job); }
static void across_with_broadcast(pass *job) { stream_across(BROADCAST, job); }
static void across_alone(pass *job) { stream_across(ABSENT, job); }
static void along_with_vectors(pass *job) { stream_along(IN_PLACE, job); }
static void along_alone(pass *job) { stream_along(ABSENT, job); }

/* By `along_depth` and B's access. Unused lanes must add zero, so nothing is broadcast along the depth. */
static void (*const inner_loops[2][4])(pass *) = {
    {across_with_vectors, across_with_vectors, across_with_broadcast, across_alone},
    {along_with_vectors, along_with_vectors, NULL, along_alone},
};

/* Points the pass at an operand's block, packing it unless the buffer already holds it. */
INLINE void fetch(const tables *t, pass *job, int operand, const char *source, packing *packed) {
    job->operands[operand] = source;
    if (t->plan->access[operand] != PACKED) return;
    const slots *lanes = &job->lanes->to_pack[operand];
    const steps *others = &job->steps->to_pack[operand];
    if (packed->source != source || packed->lanes != lanes || packed->steps != others) {
        packed->source = source, packed->lanes = lanes, packed->steps = others;
        (operand == A ? pack_a : pack_b)(packed);
    }
    job->operands[operand] = (const char *)packed->buffer;
}

EXPORT void work(const tables *t, const arrays *data, worker *self) {
    const plan *p = t->plan;
    vec *scratch = (vec *)self->scratch;
    pass job;
    job.ahead.lines = (uintptr_t *)(scratch + t->queue_start);
    job.partials = scratch + t->partials_start;
    job.conjugates[A] = p->conjugates[A], job.conjugates[B] = p->conjugates[B];
    job.finish = make_epilogue(data->alpha_beta);
    packing packed[2] = {
        {.buffer = scratch + t->buffer_start[A], .slot_pitch = t->pitch[A]},
        {.buffer = scratch + t->buffer_start[B], .slot_pitch = t->pitch[B]},
    };
    walk outputs, depth;

    for (int64_t task; self->claim(self, &task);) {
        start_walk(&outputs, &t->outputs, task);
        start_walk(&depth, &t->depth, task);
        char *c = data->c + part_of_task(&t->depth, task) * p->part_bytes;
        const char *bases[TENSORS] = {data->a, data->b, c};

        for (bool more = true; more;) {
            job.lanes = &t->lane_shapes[p->along_depth ? depth.at.shape : outputs.at.shape];
            job.steps = &t->step_shapes[p->along_depth ? outputs.at.shape : depth.at.shape];
            job.resumes = depth.position > 0;
            job.finishes = depth.position + 1 == depth.count;
            job.c = c + outputs.at.origin[C];
            UNROLL for (int operand = A; operand <= B; operand++) {
                const char *source = bases[operand] + outputs.at.origin[operand] + depth.at.origin[operand];
                fetch(t, &job, operand, source, &packed[operand]);
            }

            more = advance(&depth) || advance(&outputs);
            const int64_t slot_count = job.lanes->c_slots.count, step_count = job.steps->c_steps.count;
            empty_queue(&job.ahead);
            for (int tensor = 0; tensor < TENSORS && more; tensor++) {
                const char *next = bases[tensor] + outputs.at.origin[tensor] + depth.at.origin[tensor];
                if (p->prefetches[tensor]) enqueue(&job.ahead, &t->footprints[tensor], next, 0, 1);
            }
            spread_queue(&job.ahead, divide_up(p->along_depth ? step_count : slot_count, TOGETHER));
            inner_loops[p->along_depth][p->access[B]](&job);
            if (should_stop(self, slot_count * step_count * LANES)) return;
        }
    }
}
