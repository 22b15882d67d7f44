/* The streaming kernel: contractions with too little reuse to repay a matrix product.
 *
 *     C[outputs] = alpha * sum over K of A[outputs, K] * B[outputs, K] + beta * C
 *
 * Either operand may lack any index, and B may be absent. Vectors lie across the outputs
 * (element-wise and outer products, permutations, many tiny matrices) or along K (dots,
 * reductions). An operand whose lanes are adjacent in memory is read in place; any other is packed,
 * a block at a time, into the inner caches.
 */
#include "kernels/call.h"
#include "kernels/pack.h"
#include "stream/sums.h"

typedef struct {
    int64_t along_k;
    int64_t access[2];
    int64_t shares_b;            /* Every run of outputs meets the same vectors of B. */
    int64_t packs_one_period[2]; /* An operand's vectors repeat along a run. */
    int64_t conjugates[2];
    int64_t prefetches[TENSORS];
    int64_t part_bytes; /* With split-K, the partial results are this far apart. */
    group outputs, k;
    axis axes[AXES];
} plan;

typedef struct {
    needs needs;
    const plan *plan;
    grid outputs, k;
    lane_tables lane_shapes[MAX_SHAPES];
    step_tables step_shapes[MAX_SHAPES];
    footprint footprints[TENSORS];
    /* These count vectors of scratch memory. */
    int64_t pitch[2], buffer_start[2], partials_start, queue_start;
} tables;

EXPORT int64_t table_bytes(const plan *p) {
    group lanes = p->along_k ? p->k : p->outputs, others = p->along_k ? p->outputs : p->k;
    int64_t bytes = whole_lines(sizeof(tables)) + grid_bytes(lanes) + grid_bytes(others);
    for (int tensor = 0; tensor < TENSORS; tensor++)
        bytes += footprint_bytes(p->prefetches[tensor]);
    int64_t vector_offsets =
        count_shapes(lanes, p->axes) * whole_lines(vectors_in(lanes, p->axes, lanes.rank) * 8);
    return bytes + (3 + EXTRAS) * vector_table_bytes(lanes, p->axes) + 2 * vector_offsets
        + (5 + EXTRAS) * steps_bytes(others, p->axes);
}

/* Lists where `count` vectors or steps lie in a packed copy, which holds a repeated element
 * once. Vectors have a `period`, after which those of a run repeat. For steps it is 0. */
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
        offsets[listed - 1] = (period - 1) * packed_stride; /* A run ends where a period does. */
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
        const bool packed = t->plan->access[operand] == PACKED;
        table->to_pack[operand] = make_steps(g, shape, operand, packed ? DISTINCT : 0, memory);
        table->offsets[operand] = packed
            ? list_offsets(g, shape, operand, 0, t->pitch[operand] * VECTOR_BYTES,
                           table->c_steps.count, memory)
            : table->to_pack[operand].offsets;
    }
}

SETUP void make_lane_tables(tables *t, const grid *g, int shape, arena *memory) {
    lane_tables *table = &t->lane_shapes[shape];
    const int overlap = t->plan->along_k ? 0 : OVERLAP;
    table->c_vectors = make_vectors(g, shape, C, overlap, memory);
    for (int e = 0; e < EXTRAS; e++)
        table->extras[e] = make_vectors(g, shape, TENSORS + e, overlap, memory);
    const int64_t count = table->c_vectors.count;
    table->runs_repeat = false;
    for (int operand = A; operand <= B; operand++) {
        const bool packed = t->plan->access[operand] == PACKED;
        const int packing_options =
            t->plan->packs_one_period[operand] ? DISTINCT | ONE_PERIOD : DISTINCT;
        table->to_pack[operand] =
            make_vectors(g, shape, operand, overlap | (packed ? packing_options : 0), memory);
        if (packed) {
            const int64_t period = table->to_pack[operand].per_run;
            table->offsets[operand] =
                list_offsets(g, shape, operand, period, VECTOR_BYTES, count, memory);
            table->runs_repeat |= period < table->c_vectors.per_run;
        } else {
            table->offsets[operand] = take(memory, count * 8);
            for (int64_t s = 0; s < count; s++)
                table->offsets[operand][s] = table->to_pack[operand].at[s].start;
        }
    }
    const int64_t runs = count / table->c_vectors.per_run;
    const bool are_full = table->c_vectors.at->width == LANES;
    table->runs_share_b = t->plan->shares_b && are_full && runs >= 3 && runs != 5;
}

EXPORT void prepare(const plan *p, char *memory_for_tables) {
    arena memory = {memory_for_tables};
    tables *t = take(&memory, sizeof *t);
    t->plan = p;
    t->needs.tasks = p->outputs.parts * p->k.parts;
    t->outputs = make_grid(p->outputs, p->axes, &memory);
    t->k = make_grid(p->k, p->axes, &memory);
    const grid *lanes = p->along_k ? &t->k : &t->outputs;
    const grid *others = p->along_k ? &t->outputs : &t->k;

    for (int shape = 0; shape < lanes->shapes; shape++) make_lane_tables(t, lanes, shape, &memory);
    for (int operand = A; operand <= B; operand++) {
        int64_t most = 0; /* A smaller block may have a longer period. */
        for (int shape = 0; shape < lanes->shapes; shape++) {
            const int64_t count = t->lane_shapes[shape].to_pack[operand].count;
            if (count > most) most = count;
        }
        t->pitch[operand] = pitch_for(most);
    }
    for (int shape = 0; shape < others->shapes; shape++)
        make_step_tables(t, others, shape, &memory);
    for (int tensor = 0; tensor < TENSORS; tensor++) {
        if (p->prefetches[tensor])
            t->footprints[tensor] = make_footprint(&t->outputs, &t->k, tensor, &memory);
    }

    int64_t vectors = 0;
    for (int operand = A; operand <= B; operand++) {
        t->buffer_start[operand] = vectors;
        if (p->access[operand] == PACKED)
            vectors += t->step_shapes[0].to_pack[operand].count * t->pitch[operand];
    }
    t->partials_start = vectors;
    vectors += p->along_k ? t->step_shapes[0].c_steps.count : t->lane_shapes[0].c_vectors.count;
    t->queue_start = vectors;
    t->needs.scratch_bytes = vectors * VECTOR_BYTES + queue_bytes();
}

/* Points a packing at an operand's block. Returns how many vectors must be packed: none if the
 * buffer already holds them. */
INLINE int64_t aim(const pass *job, int operand, const char *source, packing *packed) {
    const vector_table *lanes = &job->lanes->to_pack[operand];
    const steps *others = &job->steps->to_pack[operand];
    if (packed->source == source && packed->lanes == lanes && packed->steps == others) return 0;
    packed->source = source, packed->lanes = lanes, packed->steps = others;
    return lanes->count * others->count;
}

/* Unused lanes must add zero, so nothing is broadcast along K. */
INLINE void sum_block(const plan *p, pass *job) {
    const bool widens = p->access[A] == WIDENED && bytes_of(A_TYPE) < SCALAR_BYTES;
    if (widens && p->along_k) along_widened(job);
    else if (widens) across_widened(job);
    else if (p->along_k && p->access[B] == ABSENT) along_alone(job);
    else if (p->along_k) along_with_vectors(job);
    else if (p->access[B] == ABSENT) across_alone(job);
    else if (p->access[B] == BROADCAST) across_with_broadcast(job);
    else across_with_vectors(job);
}

enum { PACKING_COST = 2 }; /* Packing a vector takes as long as this many sums. */

EXPORT void work(const tables *t, const arrays *data, worker *self) {
    const plan *p = t->plan;
    vec *scratch = (vec *)self->scratch;
    pass job;
    job.ahead.segments = (segment *)(scratch + t->queue_start);
    job.partials = scratch + t->partials_start;
    job.conjugates[A] = p->conjugates[A], job.conjugates[B] = p->conjugates[B];
    job.epilogue = make_epilogue(data);
    packing packed[2] = {
        {.buffer = scratch + t->buffer_start[A], .vector_pitch = 1, .step_pitch = t->pitch[A]},
        {.buffer = scratch + t->buffer_start[B], .vector_pitch = 1, .step_pitch = t->pitch[B]},
    };
    walk outputs, k;

    for (int64_t task; self->claim(self, &task);) {
        start_walk(&outputs, &t->outputs, task);
        start_walk(&k, &t->k, task);
        char *c = data->c + part_of_task(&t->k, task) * p->part_bytes;
        const char *bases[TENSORS] = {data->a, data->b, c};

        for (bool more = true; more;) {
            job.lanes = &t->lane_shapes[p->along_k ? k.at.shape : outputs.at.shape];
            job.steps = &t->step_shapes[p->along_k ? outputs.at.shape : k.at.shape];
            job.resumes = k.position > 0;
            job.is_last_k = k.position + 1 == k.count;
            job.c = c + outputs.at.origin[C];
            for (int e = 0; e < EXTRAS; e++) {
                job.epilogue.extras[e] =
                    make_extra(data->extras[e] + outputs.at.origin[TENSORS + e],
                               &job.lanes->extras[e], &job.steps->extras[e]);
            }
            int64_t to_pack[2];
            UNROLL for (int operand = A; operand <= B; operand++) {
                const char *source =
                    bases[operand] + outputs.at.origin[operand] + k.at.origin[operand];
                const bool is_packed = p->access[operand] == PACKED;
                job.operands[operand] = is_packed ? (const char *)packed[operand].buffer : source;
                to_pack[operand] = is_packed ? aim(&job, operand, source, &packed[operand]) : 0;
            }

            more = advance(&k) || advance(&outputs);
            const int64_t vector_count = job.lanes->c_vectors.count,
                          step_count = job.steps->c_steps.count;
            empty_queue(&job.ahead);
            for (int tensor = 0; tensor < TENSORS && more; tensor++) {
                const char *next = bases[tensor] + outputs.at.origin[tensor] + k.at.origin[tensor];
                if (p->prefetches[tensor]) enqueue(&job.ahead, &t->footprints[tensor], next, 0, 1);
            }
            /* Memory must be kept busy while packing too, so each stage has its share to fetch. */
            const int64_t queued = job.ahead.end - job.ahead.next;
            const int64_t cost =
                PACKING_COST * (to_pack[A] + to_pack[B]) + vector_count * step_count;
            UNROLL for (int operand = A; operand <= B; operand++) {
                if (p->access[operand] != PACKED || !to_pack[operand]) continue;
                const int64_t share = queued ? queued * PACKING_COST * to_pack[operand] / cost : 0;
                const interleaved_prefetch ahead =
                    interleave_prefetch(&job.ahead, share, to_pack[operand]);
                if (operand == A) pack_a(&packed[A], ahead);
                else pack_b(&packed[B], ahead);
            }
            spread_queue(&job.ahead,
                         p->along_k ? divide_up(step_count, IN_FLIGHT)
                                 * (vector_count / job.lanes->c_vectors.per_run)
                                    : divide_up(vector_count, IN_FLIGHT));
            sum_block(p, &job);
            if (should_stop(self, vector_count * step_count * LANES)) return;
        }
    }
}
