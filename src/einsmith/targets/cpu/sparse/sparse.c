/* The block-sparse kernel: each block of C is the sum of a list of products of blocks.
 *
 * The blocks of C lie end to end on a line of predicted cycles, and each task takes an equal
 * stretch of that line. So a task may have many small blocks, or a part of a large one. How to
 * multiply a block is chosen here, as it runs, so no shape needs planning or compiling.
 */
#include "sparse/panels.h"
#include "sparse/pieces.h"
#include "sparse/unary.h"

typedef struct {
    const int64_t *rows; /* A block has its offset, its extents and its strides, in elements. */
    int64_t rank;
} block_table;

typedef struct {
    int64_t group, axes[2]; /* Its axis is -1 in an operand that lacks it. */
} index_role;

typedef struct {
    int64_t tasks, part_cycles; /* A block is cut between tasks only into parts of about so much. */
    int64_t blocks, has_b, summed;
    const int64_t *milestones, *starts, *numbers[2];
    block_table tensors[TENSORS];
    index_role indices[]; /* C's axes come first, in their order, and then the summed indices. */
} sparse_plan;

typedef struct {
    needs needs;
    const sparse_plan *plan;
} sparse_tables;

enum { AMPLE_SIDE = 16, SUM_BYTES = (sizeof(block_sum) + LINE_BYTES - 1) & -LINE_BYTES };

INLINE const int64_t *row_of(const block_table *table, int64_t block) {
    return table->rows + block * (1 + 2 * table->rank);
}

INLINE int64_t stride_of(const block_table *table, const int64_t *row, int64_t axis) {
    return axis < 0 ? 0 : row[1 + table->rank + axis] * SCALAR_BYTES;
}

/* ---- Choosing. Costs are in cycles, for each element of C. ---- */

static float panel_cycles(const block_sum *s, int id, int64_t extent, int64_t uses) {
    const bool is_adjacent = s->terms->strides[s->groups[id] == ROWS ? A : B][id] == SCALAR_BYTES;
    const float reading = (is_adjacent ? 1.0f : 0.7f * LANES) / uses + (uses < 3 ? 1 : 0.5f);
    const float writing = s->c_strides[id] == SCALAR_BYTES ? 2 : 4 + LANES;
    const float vectors = divide_up(extent, LANES);
    return (vectors * (s->k * PARTS * reading + writing) + 30.0f / uses) / extent;
}

static void multiply_terms(block_sum *s, const axis_list *axes) {
    int64_t counts[K] = {1, 1, 1};
    for (int d = 0; d < axes->rank; d++) counts[s->groups[axes->ids[d]]] *= axes->extents[d];
    int across = -1;
    float least = 8 * s->k + 40; /* This is for a single lane. */
    for (int d = 0; d < axes->rank; d++) {
        const int id = axes->ids[d], group = s->groups[id];
        if (group == BATCH) continue;
        const float cycles = panel_cycles(s, id, axes->extents[d], counts[ROWS + COLUMNS - group]);
        if (cycles < least || across < 0) least = cycles, across = d;
    }
    /* The small kernel is slow to start, but its vectors may lie along any axes. */
    const float outputs = counts[BATCH] * counts[ROWS] * counts[COLUMNS];
    const float apart = s->k * (1.5f * PARTS / LANES) + s->count * (1.5f + 500 / outputs);
    if (apart < least) multiply_each_term(s, axes);
    else multiply_panels(s, axes, across);
}

static void finish_terms(block_sum *s, bool has_b) {
    axis_list axes;
    join_axes(&axes, s);
    if (has_b) multiply_terms(s, &axes);
    else sum_each_term(s, &axes);
    resume(&s->scales);
    s->count = s->k = 0;
}

/* ---- Gathering the terms ---- */

/* Adds a term for each run of K's first axis. */
static void add_terms(block_sum *s, const sparse_plan *p, const axis *k, int rank, const char *a,
                      const char *b, int64_t most_k) {
    if (rank > 1) {
        const axis *x = k + rank - 1;
        for (int64_t i = 0; i < x->extent && !s->is_stopped; i++)
            add_terms(s, p, k, rank - 1, a + i * x->stride[A], b + i * x->stride[B], most_k);
        return;
    }
    const int64_t each =
        k->extent <= most_k ? k->extent : divide_up(k->extent, divide_up(k->extent, most_k));
    for (int64_t done = 0; done < k->extent && !s->is_stopped; done += each) {
        if (s->count == MAX_TERMS || s->k + each > most_k) finish_terms(s, p->has_b);
        term *t = &s->terms[s->count++];
        t->at[A] = a + done * k->stride[A], t->at[B] = b + done * k->stride[B];
        t->steps[A] = k->stride[A], t->steps[B] = k->stride[B];
        s->k += t->k = smaller(each, k->extent - done);
        for (int id = 0; id < s->rank; id++)
            t->strides[A][id] = s->strides[A][id], t->strides[B][id] = s->strides[B][id];
    }
}

/* Lists a product's summed axes, with the longest first, and returns their number. */
INLINE int list_summed(axis *k, const sparse_plan *p, const int64_t *const rows[2]) {
    int rank = 0;
    k[0] = (axis){1, {0}};
    for (const index_role *x = p->indices + p->tensors[C].rank, *end = x + p->summed; x < end;
         x++) {
        const int64_t extent = x->axes[A] < 0 ? rows[B][1 + x->axes[B]] : rows[A][1 + x->axes[A]];
        if (extent == 1) continue;
        k[rank++] = (axis){extent,
                           {stride_of(&p->tensors[A], rows[A], x->axes[A]),
                            stride_of(&p->tensors[B], rows[B], x->axes[B]), 0}};
    }
    if (rank > 1) rank = merge_axes(k, rank);
    for (int d = 1; d < rank; d++) {
        const axis x = k[d];
        if (k->extent < AMPLE_SIDE && x.extent > k->extent) k[d] = k[0], k[0] = x;
    }
    return rank;
}

/* Returns how many values of an axis are done after `spent` of its block's cycles. */
static int64_t values_done(int64_t spent, int64_t cycles, int64_t part_cycles, int64_t extent) {
    if (spent <= 0 || spent >= cycles) return spent <= 0 ? 0 : extent;
    const int64_t parts = smaller(extent, divide_up(cycles, part_cycles)), each = cycles / parts;
    const int64_t done = (spent + each / 2) / each, values = extent * done / parts;
    return done >= parts ? extent : extent < parts * AMPLE_SIDE ? values : values / MR * MR;
}

/* Computes the part of a block that lies between two points of the line. */
static void sum_block(block_sum *s, const sparse_plan *p, const arrays *data, int64_t block,
                      int64_t from, int64_t to) {
    const int64_t *row = row_of(&p->tensors[C], block);
    const index_role *roles[MAX_AXES];
    int64_t outputs = 1;
    int cut = 0; /* Tasks share the slowest axis that is long, or else the longest. */
    s->rank = 0, s->extents[0] = 1;
    for (int64_t at = p->tensors[C].rank - 1; at >= 0; at--) {
        if (row[1 + at] == 1) continue;
        const int id = s->rank++;
        outputs *= s->extents[id] = row[1 + at];
        s->c_strides[id] = stride_of(&p->tensors[C], row, at);
        s->groups[id] = (roles[id] = &p->indices[at])->group;
        if (s->extents[id] >= smaller(AMPLE_SIDE, s->extents[cut])) cut = id;
    }
    const int64_t start = p->milestones[block], cycles = p->milestones[block + 1] - start;
    const int64_t first = values_done(from - start, cycles, p->part_cycles, s->extents[cut]);
    s->extents[cut] = values_done(to - start, cycles, p->part_cycles, s->extents[cut]) - first;
    if (!s->extents[cut]) return;
    s->c = data->c + row[0] * SCALAR_BYTES + (first ? first * s->c_strides[cut] : 0);

    const int64_t most_k = outputs < AMPLE_SIDE ? LONGEST_K : KC;
    for (int64_t product = p->starts[block]; product < p->starts[block + 1]; product++) {
        const int64_t *rows[2];
        const char *at[] = {data->a, p->has_b ? data->b : (const char *)&ONE};
        UNROLL for (int x = A; x <= B; x++) {
            rows[x] = row_of(&p->tensors[x], p->numbers[x][product]);
            for (int id = 0; id < s->rank; id++)
                s->strides[x][id] = stride_of(&p->tensors[x], rows[x], roles[id]->axes[x]);
            at[x] += rows[x][0] * SCALAR_BYTES + (first ? first * s->strides[x][cut] : 0);
        }
        axis k[MAX_AXES];
        const int rank = list_summed(k, p, rows);
        add_terms(s, p, k, rank, at[A], at[B], most_k);
    }
    if (!s->is_stopped) finish_terms(s, p->has_b);
}

EXPORT int64_t table_bytes(const sparse_plan *p) { return (void)p, sizeof(sparse_tables); }

EXPORT void prepare(const sparse_plan *p, sparse_tables *t) {
    const int64_t packed = KC * STRIP_BYTES + PACKED_BYTES + packed_bytes(LONGEST_K);
    *t = (sparse_tables){{p->tasks, SUM_BYTES + packed + scratch_for(4 * PIECE_ELEMENTS)}, p};
}

EXPORT void work(const sparse_tables *t, const arrays *data, worker *self) {
    const sparse_plan *p = t->plan;
    const int64_t stretch = divide_up(p->milestones[p->blocks], p->tasks);
    box scales = {0};
    set_scales(&scales, data);
    block_sum *s = (block_sum *)self->scratch;
    s->self = self, s->scratch = self->scratch + SUM_BYTES;
    s->count = s->k = 0, s->is_stopped = false;
    for (int64_t task; self->claim(self, &task);) {
        const int64_t from = stretch * task, to = from + stretch;
        int64_t block = 0;
        for (int64_t end = p->blocks; block < end;) {
            const int64_t middle = (block + end) / 2;
            if (p->milestones[middle + 1] <= from) block = middle + 1;
            else end = middle;
        }
        for (; block < p->blocks && p->milestones[block] < to; block++) {
            s->scales = scales;
            sum_block(s, p, data, block, from, to);
            if (s->is_stopped) return;
        }
    }
}
