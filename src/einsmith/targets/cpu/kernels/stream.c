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
#include "sums.h"

typedef struct {
    int64_t along_depth;
    int64_t access[2];
    int64_t shares_b;            /* every run of outputs meets the same vectors of B */
    int64_t packs_one_period[2]; /* of A and of B, where their vectors repeat along a run */
    int64_t conjugates[2];
    int64_t prefetches[TENSORS];
    int64_t part_bytes; /* if the depth is split among tasks, the distance between their results */
    group outputs, depth;
    axis axes[AXES];
} plan;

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
    group lanes = p->along_depth ? p->depth : p->outputs,
          others = p->along_depth ? p->outputs : p->depth;
    int64_t bytes = whole_lines(sizeof(tables)) + grid_bytes(lanes) + grid_bytes(others);
    for (int tensor = 0; tensor < TENSORS; tensor++) bytes += footprint_room(p->prefetches[tensor]);
    int64_t slot_offsets =
        count_shapes(lanes, p->axes) * whole_lines(slots_in(lanes, p->axes, lanes.rank) * 8);
    return bytes + (3 + EXTRAS) * slots_room(lanes, p->axes) + 2 * slot_offsets
        + (5 + EXTRAS) * steps_room(others, p->axes);
}

/* Where `count` slots or steps lie. A packed copy is dense, and holds a repeated element once.
 * Slots have a `period`, after which those of a run repeat; steps have none, and give 0. */
SETUP int64_t *list_offsets(const grid *g, int shape, int operand, int64_t period,
                            int64_t packed_stride, int64_t count, arena *memory) {
    int64_t sizes[MAX_RANK], *offsets = take(memory, count * 8), listed = 1;
    const int run_rank = period ? (int)g->layout.run_rank : 0;
    sizes_of_shape(g, shape, sizes);
    offsets[0] = 0;
    if (period) {
        int64_t run = 1;
        for (int i = 0; i < run_rank; i++) run *= sizes[i];
        listed = divide_up(run, LANES);
        for (int64_t s = 0; s < listed; s++) offsets[s] = s % period * packed_stride;
        offsets[listed - 1] = (period - 1) * packed_stride; /* it ends where a period does */
        packed_stride *= period;
    }
    for (int i = run_rank; i < g->layout.rank; i++) {
        bool has_axis = g->axes[i].stride[operand] != 0;
        listed = repeat_offsets(offsets, listed, sizes[i], has_axis ? packed_stride : 0);
        if (has_axis) packed_stride *= sizes[i];
    }
    return offsets;
}

SETUP void make_step_tables(tables *t, const grid *g, int shape, arena *memory) {
    step_tables *table = &t->step_shapes[shape];
    table->c_steps = make_steps(g, shape, C, 0, memory);
    for (int e = 0; e < EXTRAS; e++)
        table->extras[e] = make_steps(g, shape, TENSORS + e, 0, memory);
    for (int operand = A; operand <= B; operand++) {
        bool packed = t->plan->access[operand] == PACKED;
        table->to_pack[operand] = make_steps(g, shape, operand, packed ? DISTINCT : 0, memory);
        table->offsets[operand] = packed
            ? list_offsets(g, shape, operand, 0, t->pitch[operand] * VECTOR_BYTES,
                           table->c_steps.count, memory)
            : table->to_pack[operand].offsets;
    }
}

SETUP void make_lane_tables(tables *t, const grid *g, int shape, arena *memory) {
    lane_tables *table = &t->lane_shapes[shape];
    const int overlap = t->plan->along_depth ? 0 : OVERLAP;
    table->c_slots = make_slots(g, shape, C, overlap, memory);
    for (int e = 0; e < EXTRAS; e++)
        table->extras[e] = make_slots(g, shape, TENSORS + e, overlap, memory);
    const int64_t count = table->c_slots.count;
    table->runs_repeat = false;
    for (int operand = A; operand <= B; operand++) {
        const bool packed = t->plan->access[operand] == PACKED;
        const int packing_options =
            t->plan->packs_one_period[operand] ? DISTINCT | ONE_PERIOD : DISTINCT;
        table->to_pack[operand] =
            make_slots(g, shape, operand, overlap | (packed ? packing_options : 0), memory);
        if (packed) {
            const int64_t period = table->to_pack[operand].per_run;
            table->offsets[operand] =
                list_offsets(g, shape, operand, period, VECTOR_BYTES, count, memory);
            table->runs_repeat |= period < table->c_slots.per_run;
        } else {
            table->offsets[operand] = take(memory, count * 8);
            for (int64_t s = 0; s < count; s++)
                table->offsets[operand][s] = table->to_pack[operand].at[s].start;
        }
    }
    const int64_t runs = count / table->c_slots.per_run;
    const bool are_full = table->c_slots.at->width == LANES;
    table->runs_share_b = t->plan->shares_b && are_full && runs >= 3 && runs != 5;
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

    for (int shape = 0; shape < lanes->shapes; shape++) make_lane_tables(t, lanes, shape, &memory);
    for (int operand = A; operand <= B; operand++) {
        int64_t most = 0; /* a smaller block may have a longer period */
        for (int shape = 0; shape < lanes->shapes; shape++) {
            const int64_t count = t->lane_shapes[shape].to_pack[operand].count;
            if (count > most) most = count;
        }
        t->pitch[operand] = pitch_for(most);
    }
    for (int shape = 0; shape < others->shapes; shape++)
        make_step_tables(t, others, shape, &memory);
    for (int tensor = 0; tensor < TENSORS; tensor++) {
        t->footprints[tensor] = p->prefetches[tensor]
            ? make_footprint(&t->outputs, &t->depth, tensor, &memory)
            : (footprint){0};
    }

    int64_t vectors = 0;
    for (int operand = A; operand <= B; operand++) {
        t->buffer_start[operand] = vectors;
        if (p->access[operand] == PACKED)
            vectors += t->step_shapes[0].to_pack[operand].count * t->pitch[operand];
    }
    t->partials_start = vectors;
    vectors += p->along_depth ? t->step_shapes[0].c_steps.count : t->lane_shapes[0].c_slots.count;
    t->queue_start = vectors;
    t->needs.scratch_bytes = vectors * VECTOR_BYTES + QUEUE_BYTES;
}

/* Points the pass at an operand's block. Returns how many vectors of it must be packed: none if
 * the buffer already holds them. */
INLINE int64_t aim(const tables *t, pass *job, int operand, const char *source, packing *packed) {
    const bool is_packed = t->plan->access[operand] == PACKED;
    job->operands[operand] = is_packed ? (const char *)packed->buffer : source;
    const slots *lanes = &job->lanes->to_pack[operand];
    const steps *others = &job->steps->to_pack[operand];
    if (!is_packed
        || (packed->source == source && packed->lanes == lanes && packed->steps == others))
        return 0;
    packed->source = source, packed->lanes = lanes, packed->steps = others;
    return lanes->count * others->count;
}

enum { PACKING_COST = 2 }; /* of a vector, in terms of a sum */

EXPORT void work(const tables *t, const arrays *data, worker *self) {
    const plan *p = t->plan;
    vec *scratch = (vec *)self->scratch;
    pass job;
    job.ahead.segments = (segment *)(scratch + t->queue_start);
    job.partials = scratch + t->partials_start;
    job.conjugates[A] = p->conjugates[A], job.conjugates[B] = p->conjugates[B];
    job.finish = make_epilogue(data);
    packing packed[2] = {
        {.buffer = scratch + t->buffer_start[A], .slot_pitch = 1, .step_pitch = t->pitch[A]},
        {.buffer = scratch + t->buffer_start[B], .slot_pitch = 1, .step_pitch = t->pitch[B]},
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
            for (int e = 0; e < EXTRAS; e++) {
                job.finish.extras[e] = make_extra(data->extras[e] + outputs.at.origin[TENSORS + e],
                                                  &job.lanes->extras[e], &job.steps->extras[e]);
            }
            int64_t to_pack[2];
            UNROLL for (int operand = A; operand <= B; operand++) {
                const char *source =
                    bases[operand] + outputs.at.origin[operand] + depth.at.origin[operand];
                to_pack[operand] = aim(t, &job, operand, source, &packed[operand]);
            }

            more = advance(&depth) || advance(&outputs);
            const int64_t slot_count = job.lanes->c_slots.count,
                          step_count = job.steps->c_steps.count;
            empty_queue(&job.ahead);
            for (int tensor = 0; tensor < TENSORS && more; tensor++) {
                const char *next =
                    bases[tensor] + outputs.at.origin[tensor] + depth.at.origin[tensor];
                if (p->prefetches[tensor]) enqueue(&job.ahead, &t->footprints[tensor], next, 0, 1);
            }
            /* Memory must be kept busy while packing too, so each stage has its share to fetch. */
            const int64_t queued = job.ahead.end - job.ahead.next;
            const int64_t cost = PACKING_COST * (to_pack[A] + to_pack[B]) + slot_count * step_count;
            UNROLL for (int operand = A; operand <= B; operand++) {
                if (!to_pack[operand]) continue;
                const int64_t share = queued ? queued * PACKING_COST * to_pack[operand] / cost : 0;
                const escort ahead = make_escort(&job.ahead, share, to_pack[operand]);
                (operand == A ? pack_a : pack_b)(&packed[operand], ahead);
            }
            spread_queue(&job.ahead,
                         p->along_depth ? divide_up(step_count, TOGETHER)
                                 * (slot_count / job.lanes->c_slots.per_run)
                                        : divide_up(slot_count, TOGETHER));
            inner_loops[p->along_depth][p->access[B]](&job);
            if (should_stop(self, slot_count * step_count * LANES)) return;
        }
    }
}
