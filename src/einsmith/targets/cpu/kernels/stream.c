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
    int64_t slot_offsets = count_shapes(lanes, p->axes) * whole_lines(slots_in(lanes, p->axes, lanes.rank) * 8);
    return bytes + 3 * slots_room(lanes, p->axes) + 2 * slot_offsets + 5 * steps_room(others, p->axes);
}

/* Where `count` slots or steps lie. A packed copy is dense, and holds a repeated element once. */
SETUP int64_t *list_offsets(const grid *g, int shape, int operand, bool in_slots, int64_t packed_stride,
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

SETUP void make_step_tables(tables *t, const grid *g, int shape, arena *memory) {
    step_tables *table = &t->step_shapes[shape];
    table->c_steps = make_steps(g, shape, C, 0, memory);
    for (int operand = A; operand <= B; operand++) {
        bool packed = t->plan->access[operand] == PACKED;
        table->to_pack[operand] = make_steps(g, shape, operand, packed ? DISTINCT : 0, memory);
        table->offsets[operand] = packed
            ? list_offsets(g, shape, operand, false, t->pitch[operand] * VECTOR_BYTES, table->c_steps.count, memory)
            : table->to_pack[operand].offsets;
    }
}

SETUP void make_lane_tables(tables *t, const grid *g, int shape, arena *memory) {
    lane_tables *table = &t->lane_shapes[shape];
    const int overlap = t->plan->along_depth ? 0 : OVERLAP;
    table->c_slots = make_slots(g, shape, C, overlap, memory);
    const int64_t count = table->c_slots.count;
    for (int operand = A; operand <= B; operand++) {
        bool packed = t->plan->access[operand] == PACKED;
        table->to_pack[operand] = make_slots(g, shape, operand, overlap | (packed ? DISTINCT : 0), memory);
        if (packed) {
            table->offsets[operand] = list_offsets(g, shape, operand, true, VECTOR_BYTES, count, memory);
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

    for (int shape = 0; shape < lanes->shapes; shape++) make_lane_tables(t, lanes, shape, &memory);
    for (int operand = A; operand <= B; operand++)
        t->pitch[operand] = pitch_for(t->lane_shapes[0].to_pack[operand].count);
    for (int shape = 0; shape < others->shapes; shape++) make_step_tables(t, others, shape, &memory);
    for (int tensor = 0; tensor < TENSORS; tensor++) {
        t->footprints[tensor] = p->prefetches[tensor]
            ? make_footprint(&t->outputs, &t->depth, tensor, &memory) : (footprint){0};
    }

    int64_t vectors = 0;
    for (int operand = A; operand <= B; operand++) {
        t->buffer_start[operand] = vectors;
        if (p->access[operand] == PACKED) vectors += t->step_shapes[0].to_pack[operand].count * t->pitch[operand];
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

/* A pass's tables and addresses, copied to where no store to the result can seem to change them. */
typedef struct {
    const char *a, *b;
    const int64_t *a_slots, *b_slots, *a_steps, *b_steps;
    const slot *slots;
    int64_t slot_count, slots_per_run, step_count;
    bool conjugates_a, conjugates_b, resumes;
    vec *partials;
    char *c;
} locals;

INLINE locals locals_of(const pass *job) {
    return (locals){
        job->operands[A], job->operands[B],
        job->lanes->offsets[A], job->lanes->offsets[B], job->steps->offsets[A], job->steps->offsets[B],
        job->lanes->c_slots.at, job->lanes->c_slots.count, job->lanes->c_slots.per_run, job->steps->c_steps.count,
        job->conjugates[A], job->conjugates[B], job->resumes, job->partials, job->c,
    };
}

INLINE vec load_operand(const bool masked, bool conjugates, const char *at, int width) {
    vec value = masked ? load_first(SUM_TYPE, at, width) : load(SUM_TYPE, at);
    return PARTS == 2 && conjugates ? conjugate(value) : value;
}

INLINE vec load_b(const access b_access, const bool masked, const locals *l, const char *at, int width) {
    if (b_access == ABSENT) return (vec){0};
    if (b_access == IN_PLACE) return load_operand(masked, l->conjugates_b, at, width);
    vec value = splat(read_element(B_TYPE, at));
    return PARTS == 2 && l->conjugates_b ? conjugate(value) : value;
}

/* Adds one term to each of `count` sums. With `shares_b`, b[0] serves them all. */
INLINE void add_terms(const access b_access, const bool masked, const bool shares_b, const int count,
                      const locals *l, const char *const a[], int64_t a_offset, const char *const b[],
                      int64_t b_offset, int width, vec sums[]) {
    const vec shared = shares_b ? load_b(b_access, masked, l, b[0] + b_offset, width) : (vec){0};
    UNROLL for (int i = 0; i < count; i++) {
        vec x = load_operand(masked, l->conjugates_a, a[i] + a_offset, width);
        vec y = shares_b ? shared : load_b(b_access, masked, l, b[i] + b_offset, width);
        sums[i] = b_access == ABSENT ? sums[i] + x : multiply_add(x, y, sums[i]);
    }
}

/* `count` slots of outputs from `first` on, summed over the block's depth. */
INLINE void sum_across(const access b_access, const bool masked, const bool shares_b, const int count,
                       const locals *l, const char *const a[], const char *const b[], int64_t first,
                       vec sums[TOGETHER]) {
    const int width = l->slots->width; /* with OVERLAP, all slots have one width */
    UNROLL for (int i = 0; i < count; i++) sums[i] = (vec){0};
    add_terms(b_access, masked, shares_b, count, l, a, 0, b, 0, width, sums);
    for (int64_t k = 1; k < l->step_count; k++)
        add_terms(b_access, masked, shares_b, count, l, a, l->a_steps[k], b, l->b_steps[k], width, sums);
    if (l->resumes) {
        UNROLL for (int i = 0; i < count; i++) sums[i] += l->partials[first + i];
    }
}

/* Slots anywhere: each is looked up in the tables. */
INLINE void sum_listed_slots(const access b_access, const bool masked, const int count, const locals *l,
                             int64_t first, bool stores) {
    const char *a[TOGETHER], *b[TOGETHER];
    UNROLL for (int i = 0; i < count; i++) a[i] = l->a + l->a_slots[first + i], b[i] = l->b + l->b_slots[first + i];
    vec sums[TOGETHER];
    sum_across(b_access, masked, false, count, l, a, b, first, sums);
    if (stores) {
        UNROLL for (int i = 0; i < count; i++) store_plain(l->c + l->slots[first + i].start, sums[i], l->slots->width);
    } else {
        UNROLL for (int i = 0; i < count; i++) l->partials[first + i] = sums[i];
    }
}

/* Slots that follow one another in a run need no tables. Returns the first that it left. */
INLINE int64_t sum_adjacent_slots(const access b_access, pass *job, const locals *l, int64_t s, int64_t end,
                                  bool stores) {
    const int64_t b_pitch = b_access == IN_PLACE ? VECTOR_BYTES : 0, c_pitch = LANES * bytes_of(C_TYPE);
    const char *a_run = l->a + l->a_slots[s], *b_run = l->b + l->b_slots[s];
    char *c = l->c + l->slots[s].start;
    for (; s + TOGETHER <= end; s += TOGETHER) {
        prefetch_some(&job->ahead);
        const char *a[TOGETHER], *b[TOGETHER];
        UNROLL for (int i = 0; i < TOGETHER; i++) a[i] = a_run + i * VECTOR_BYTES, b[i] = b_run + i * b_pitch;
        vec sums[TOGETHER];
        sum_across(b_access, false, b_access == BROADCAST, TOGETHER, l, a, b, s, sums);
        if (stores) {
            UNROLL for (int i = 0; i < TOGETHER; i++) store(c + i * c_pitch, sums[i]);
        } else {
            UNROLL for (int i = 0; i < TOGETHER; i++) l->partials[s + i] = sums[i];
        }
        a_run += TOGETHER * VECTOR_BYTES, b_run += TOGETHER * b_pitch, c += TOGETHER * c_pitch;
    }
    return s;
}

/* Stores a block of finished sums that must be scaled, or that do not lie as plain vectors. */
NOINLINE void store_block(const pass *job) {
    const slots table = job->lanes->c_slots;
    vec *sums = job->partials;
    char *c = job->c;
    if (!job->finish.is_identity) {
        for (int64_t s = 0; s < table.count; s++)
            store_slot(&job->finish, c, &job->lanes->c_slots, s, &(int64_t){0}, &(bool){false}, 1, sums + s);
        return;
    }
    const bool transposes = is_native(C_TYPE) && table.at->width == LANES;
    for (const chain *each = table.chains; transposes && each < table.chains + table.chain_count; each++) {
        int64_t offsets[LANES];
        __builtin_memcpy(offsets, table.patterns[table.at[each->head].pattern], sizeof offsets);
        const int64_t last = each->length - PIECE_LANES;
        for (int64_t i = 0;; i = smaller(i + PIECE_LANES, last)) {
            vec rows[PIECE_LANES];
            UNROLL for (int row = 0; row < PIECE_LANES; row++) rows[row] = sums[each->head + (i + row) * table.chain_gap];
            scatter_transposed(c + table.at[each->head].start + i * SCALAR_BYTES, offsets, rows);
            if (i == last) break;
        }
    }
    if (transposes && table.chained_slots == table.count) return;
    for (int64_t s = 0; s < table.count; s++) {
        const slot at = table.at[s];
        if (at.kind == WHOLE) store(c + at.start, sums[s]);
        else if (at.kind == PARTIAL) store_first(c + at.start, sums[s], at.width);
        else if (at.kind == SCATTERED || !transposes) scatter(c + at.start, table.patterns[at.pattern], sums[s]);
    }
}

INLINE void stream_across(const access b_access, pass *job) {
    const locals l = locals_of(job);
    const bool full = l.slots->width == LANES;
    const bool stores = job->finishes && job->finish.is_identity && job->lanes->c_slots.all_plain
        && (full || is_native(C_TYPE));
    const bool has_long_runs = l.slots_per_run >= 2 * TOGETHER && (!stores || job->lanes->c_slots.runs_are_adjacent);
    const int64_t stretch = has_long_runs ? l.slots_per_run : l.slot_count;
    const int moved_back = l.slots[l.slots_per_run - 1].repeated != 0;

    for (int64_t s = 0, end = stretch; s < l.slot_count; end += stretch) {
        if (has_long_runs) s = sum_adjacent_slots(b_access, job, &l, s, end - moved_back, stores);
        for (; s + TOGETHER <= end; s += TOGETHER) {
            prefetch_some(&job->ahead);
            if (full) sum_listed_slots(b_access, false, TOGETHER, &l, s, stores);
            else sum_listed_slots(b_access, true, TOGETHER, &l, s, stores);
        }
        for (; s < end; s++) {
            if (full) sum_listed_slots(b_access, false, 1, &l, s, stores);
            else sum_listed_slots(b_access, true, 1, &l, s, stores);
        }
    }
    if (job->finishes && !stores) store_block(job);
}

/* Adds up a block's depth for `count` outputs. One alone spreads its slots over all the sums. */
INLINE void add_runs(const access b_access, const bool shares_b, const int count, pass *job, const locals *l,
                     const char *const a[], const char *const b[], vec sums[TOGETHER]) {
    const int last_width = l->slots[l->slots_per_run - 1].width;
    const int64_t whole_bytes = (l->slots_per_run - (last_width < LANES)) * VECTOR_BYTES;
    for (int64_t s = 0; s < l->slot_count; s += l->slots_per_run) {
        const int64_t a_run = l->a_slots[s], b_run = l->b_slots[s];
        int64_t at = 0;
        for (; count == 1 && at + TOGETHER * VECTOR_BYTES <= whole_bytes; at += TOGETHER * VECTOR_BYTES) {
            UNROLL for (int i = 0; i < TOGETHER; i++) {
                const int64_t next = at + i * VECTOR_BYTES;
                add_terms(b_access, false, false, 1, l, a, a_run + next, b, b_run + next, LANES, sums + i);
            }
        }
        prefetch_some(&job->ahead);
        for (; at < whole_bytes; at += VECTOR_BYTES)
            add_terms(b_access, false, shares_b, count, l, a, a_run + at, b, b_run + at, LANES, sums);
        if (last_width < LANES)
            add_terms(b_access, true, shares_b, count, l, a, a_run + at, b, b_run + at, last_width, sums);
    }
    UNROLL for (int i = count; i < TOGETHER; i++) sums[0] += sums[i];
}

/* `count` outputs from `first` on. */
INLINE void sum_along(const access b_access, const int count, pass *job, const locals *l, int64_t first) {
    const char *a[TOGETHER], *b[TOGETHER];
    bool shares_b = b_access == IN_PLACE && count > 1;
    UNROLL for (int i = 0; i < count; i++) {
        a[i] = l->a + l->a_steps[first + i];
        b[i] = l->b + l->b_steps[first + i];
        shares_b &= b[i] == b[0];
    }
    vec sums[TOGETHER] = {{0}};
    if (shares_b) add_runs(b_access, true, count, job, l, a, b, sums);
    else add_runs(b_access, false, count, job, l, a, b, sums);

    vec *partials = l->partials + first;
    if (l->resumes) {
        UNROLL for (int i = 0; i < count; i++) sums[i] += partials[i];
    }
    if (!job->finishes) {
        UNROLL for (int i = 0; i < count; i++) partials[i] = sums[i];
        return;
    }
    scalar totals[TOGETHER];
    UNROLL for (int i = 0; i < count; i += PIECE_LANES) sum_lanes(sums + i, totals + i);
    const int64_t *offsets = job->steps->c_steps.offsets + first;
    if (job->finish.is_identity) {
        UNROLL for (int i = 0; i < count; i++) write_result(l->c + offsets[i], totals[i]);
    } else {
        UNROLL for (int i = 0; i < count; i++) store_element(&job->finish, l->c + offsets[i], totals[i]);
    }
}

INLINE void stream_along(const access b_access, pass *job) {
    const locals l = locals_of(job);
    int64_t output = 0;
    for (; output + TOGETHER <= l.step_count; output += TOGETHER) sum_along(b_access, TOGETHER, job, &l, output);
    for (; output < l.step_count; output++) sum_along(b_access, 1, job, &l, output);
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
    job.ahead.segments = (segment *)(scratch + t->queue_start);
    job.partials = scratch + t->partials_start;
    job.conjugates[A] = p->conjugates[A], job.conjugates[B] = p->conjugates[B];
    job.finish = make_epilogue(data->alpha_beta);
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
            spread_queue(&job.ahead, p->along_depth
                ? divide_up(step_count, TOGETHER) * (slot_count / job.lanes->c_slots.per_run)
                : divide_up(slot_count, TOGETHER));
            inner_loops[p->along_depth][p->access[B]](&job);
            if (should_stop(self, slot_count * step_count * LANES)) return;
        }
    }
}
