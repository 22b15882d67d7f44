/* The symmetric kernel: C[batch, m, n] = alpha * A[batch, m, K] A[batch, n, K] + beta * C.
 *
 * C is cut into squares. Each square on or below the diagonal is summed in scratch memory, and then
 * written to its own place and to its mirror image. The rows and the columns are packed alike, so
 * a square on the diagonal packs only once. A task is one square, or two on the diagonal.
 */
#include "small/strided.h"

enum { SIDE = 1, SUMMED, SYMMETRIC_GROUPS }; /* The batch comes first. */
enum { AS_ROW = 1, AS_COLUMN };              /* An axis has these strides, after the one in A. */
enum { STEPS = 4, ROWS_AHEAD = 4 };

typedef struct {
    int64_t square, kc, chunk_vectors, k_splits, part_bytes, conjugates[2];
    int64_t counts[SYMMETRIC_GROUPS], ranks[SYMMETRIC_GROUPS];
    axis axes[];
} symmetric_plan;

typedef struct {
    needs needs;
    const symmetric_plan *plan;
    int64_t squares, tasks_in_matrix;
    int64_t panel_pitch, row_pitch; /* These count vectors, and are odd so as to use every set. */
} symmetric_tables;

/* The rows or the columns of a square. Each packed vector of them is a run along K. */
typedef struct {
    int64_t count, vectors;
    int64_t *offsets[TENSORS];
    column_vector *lanes;
    vec *packed;
} edge;

typedef struct {
    const symmetric_tables *t;
    box scales;
    edge edges[2];
    vec *sums;
} workspace;

INLINE const axis *axes_of(const symmetric_plan *p, int group) {
    return p->axes + (group > BATCH) * p->ranks[BATCH] + (group > SIDE) * p->ranks[SIDE];
}

/* Lists the offsets of some points of a group. */
static void list_offsets(const symmetric_plan *p, int group, int tensor, int64_t first,
                         int64_t count, int64_t *offsets) {
    const axis *axes = axes_of(p, group);
    const axis inner = p->ranks[group] ? axes[0] : (axis){1, {0}};
    for (int64_t done = 0; done < count;) {
        int64_t offset = 0, rest = first + done;
        const int64_t end = smaller(count, done + inner.extent - rest % inner.extent);
        for (int d = 0; d < p->ranks[group]; rest /= axes[d++].extent)
            offset += rest % axes[d].extent * axes[d].stride[tensor];
        for (; done < end; offset += inner.stride[tensor]) offsets[done++] = offset;
    }
}

/* The last point repeats to the end of a tile. */
static void start_edge(edge *e, const symmetric_plan *p, int64_t number) {
    enum { UNIT = MR > LANES ? MR : LANES };
    e->count = smaller(p->square, p->counts[SIDE] - number * p->square);
    e->vectors = divide_up(e->count, UNIT) * UNIT / LANES;
    for (int tensor = 0; tensor < TENSORS; tensor++) {
        int64_t *offsets = e->offsets[tensor];
        list_offsets(p, SIDE, tensor, number * p->square, e->count, offsets);
        for (int64_t at = e->count; at < e->vectors * LANES; at++) offsets[at] = offsets[at - 1];
    }
    for (int64_t v = 0, start = 0; v < e->vectors; v++, start += LANES) {
        const int count = start < e->count ? smaller(LANES, e->count - start) : 1;
        e->lanes[v] = (column_vector){start, count, 0, are_adjacent(e->offsets[A] + start, count),
                                      are_adjacent(e->offsets[AS_COLUMN] + start, count)};
    }
}

/* Where the side is adjacent in A, a few steps of K at a time follow memory. */
static void pack_edge(const workspace *w, const edge *e, const char *a, int64_t first, int64_t kc) {
    const symmetric_plan *p = w->t->plan;
    const axis inner = *axes_of(p, SUMMED);
    const int64_t most = e->lanes->is_adjacent_in_b ? PACKED_STEPS : kc;
    for (int64_t done = 0, run, offset; done < kc; done += run) {
        run = smaller(kc - done, inner.extent - (first + done) % inner.extent);
        list_offsets(p, SUMMED, A, first + done, 1, &offset);
        for (int64_t k = 0; k < run; k += most) {
            for (int64_t v = 0; v < e->vectors; v++) {
                const int64_t *offsets = e->offsets[A] + v * LANES;
                const bool is_adjacent = e->lanes[v].is_adjacent_in_b;
                pack_steps(e->packed + v * w->t->panel_pitch + done + k,
                           a + offset + k * inner.stride[A] + is_adjacent * offsets[0],
                           inner.stride[A], smaller(most, run - k), is_adjacent ? NULL : offsets,
                           e->lanes[v].count);
            }
        }
    }
}

/* One block of K of a square. */
typedef struct {
    int64_t kc, panel_pitch, row_pitch, step;
    bool resumes;
    words signs;
} k_block;

INLINE void add_step(vec sums[][MAX_NV], const char *const a[], const char *const b[], int64_t at,
                     const int nv) {
    enum { REALS = LANES * PARTS };
    vec of_b[MAX_NV];
    UNROLL for (int v = 0; v < nv; v++) of_b[v] = *(const vec *)(b[v] + at);
    UNROLL for (int i = 0; i < REAL_ROWS; i++) {
        const vec of_a = splat_real(READ_AS(real, a[i / REALS] + i % REALS * REAL_BYTES + at));
        UNROLL for (int v = 0; v < nv; v++) sums[i][v] = add_product(sums[i][v], of_a, of_b[v]);
    }
}

/* Meanwhile it prefetches one element of A for every few steps of K, from `ahead` on. */
INLINE void add_tile(const k_block *x, const char *rows, const vec *columns, vec *to,
                     uintptr_t ahead, const int nv) {
    enum { ROW_VECTORS = (MR + LANES - 1) / LANES };
    const int64_t kc = x->kc, pitch = x->panel_pitch, row_pitch = x->row_pitch;
    const int64_t step = ahead ? STEPS * x->step : 0;
    vec sums[REAL_ROWS][MAX_NV] = {{{0}}};
    const char *a[ROW_VECTORS], *b[MAX_NV];
    UNROLL for (int i = 0; i < MR; i++) __builtin_prefetch(to + i * row_pitch),
        __builtin_prefetch(to + i * row_pitch + nv - 1);
    UNROLL for (int v = 0; v < ROW_VECTORS; v++) a[v] = rows + v * pitch * VECTOR_BYTES;
    UNROLL for (int v = 0; v < nv; v++) b[v] = (const char *)(columns + v * pitch);
    if (!ahead) ahead = (uintptr_t)rows;
    int64_t at = 0;
    for (; at < (kc & -STEPS) * VECTOR_BYTES; ahead += step) {
        __builtin_prefetch((const char *)ahead, 0, 2);
        UNROLL for (int i = 0; i < STEPS; i++) add_step(sums, a, b, at + i * VECTOR_BYTES, nv);
        at += STEPS * VECTOR_BYTES;
        OPAQUE(at);
    }
    KEEP_LOOP for (; at < kc * VECTOR_BYTES; at += VECTOR_BYTES) add_step(sums, a, b, at, nv);
    const bool resumes = x->resumes;
    UNROLL for (int i = 0; i < MR; i++, to += row_pitch) {
        UNROLL for (int v = 0; v < nv; v++) {
            const vec sum = joined(sums, i, v, x->signs);
            to[v] = resumes ? to[v] + sum : sum;
        }
    }
}

/* Returns where a tile starts to prefetch the next block of K, or 0. The last tiles do it, each for
 * one row of an edge, or where rows share cache lines, for one step in STEPS of a line's rows. */
INLINE uintptr_t to_prefetch(const edge *rows, const edge *columns, const char *next, int64_t step,
                             int64_t tiles_left) {
    const bool shares_lines = rows->lanes->is_adjacent_in_b;
    int64_t row = shares_lines ? tiles_left / STEPS * (LINE_BYTES / SCALAR_BYTES) : tiles_left;
    if (row >= rows->count && rows != columns) row -= rows->count, rows = columns;
    if (!next || row < 0 || row >= rows->count) return 0;
    return (uintptr_t)next + rows->offsets[A][row] + shares_lines * (tiles_left % STEPS) * step;
}

/* A chunk of the columns stays in L2. On the diagonal, a strip of rows stops where it gets there.
 */
NOINLINE void add_block(const workspace *w, const edge *rows, const edge *columns, int64_t kc,
                        bool resumes, const char *next) {
    const symmetric_plan *p = w->t->plan;
    const bool is_hermitian = p->conjugates[0] != p->conjugates[1];
    const k_block x = {kc,
                       w->t->panel_pitch,
                       w->t->row_pitch,
                       axes_of(p, SUMMED)->stride[A],
                       resumes,
                       signs_of(is_hermitian, is_hermitian)};
    const int64_t vectors = divide_up(columns->count, LANES);
    const int64_t chunk =
        divide_up(vectors, divide_up(vectors, p->chunk_vectors) * MAX_NV) * MAX_NV;
    int64_t tiles_left =
        divide_up(rows->count, MR) * (vectors + 2 * (rows == columns)) / (rows == columns ? 6 : 3);
    for (int64_t first = 0; first < vectors; first += chunk) {
        for (int64_t row = 0; row < rows->count; row += MR) {
            const char *a = (const char *)(rows->packed + row / LANES * x.panel_pitch)
                + row % LANES * SCALAR_BYTES;
            int64_t end = smaller(first + chunk, vectors);
            if (rows == columns) end = smaller(end, divide_up(row + MR, LANES));
            for (int64_t v = first, nv; v < end; v += nv) {
                const vec *b = columns->packed + v * x.panel_pitch;
                vec *to = w->sums + row * x.row_pitch + v;
                const uintptr_t ahead = to_prefetch(rows, columns, next, x.step, --tiles_left);
                nv = vectors_in_panel(end - v);
                if (nv == 3) add_tile(&x, a, b, to, ahead, 3);
                else if (nv == 2) add_tile(&x, a, b, to, ahead, 2);
                else add_tile(&x, a, b, to, ahead, 1);
            }
        }
    }
}

/* Writes the sums, or their transpose, to those rows and columns of C. Of a square on the diagonal,
 * the sums go up to the vector that holds the diagonal, and the transpose beyond it. */
INLINE void write_square(const workspace *w, char *c, const edge *rows, const edge *columns,
                         bool conjugates, const bool transposes) {
    const int height = transposes ? PER_LANE128 : 1;
    const int64_t row_bytes = w->t->row_pitch * VECTOR_BYTES, count = rows->count;
    const int64_t *in_rows = rows->offsets[AS_ROW], *in_c = columns->offsets[AS_COLUMN];
    const int64_t vectors = divide_up(columns->count, LANES);
    const words signs = signs_of(false, conjugates);
    int64_t down[LANES];
    UNROLL for (int lane = 0; lane < LANES; lane++) down[lane] = lane * row_bytes;
    for (int64_t row = 0; row < count; row += height) {
        const int64_t beyond = row / LANES + 1,
                      end = rows == columns && !transposes ? beyond : vectors;
        const bool is_plain = !w->scales.is_scaled && row + height <= count;
        const char *from = (const char *)w->sums + row * (transposes ? SCALAR_BYTES : row_bytes);
        const column_vector *lanes = columns->lanes;
        char *to[PER_LANE128];
        UNROLL for (int i = 0; i < height; i++) to[i] = c + in_rows[row + i];
        const int64_t ahead = in_rows[smaller(row + ROWS_AHEAD, count - 1)] - in_rows[row];
        for (int64_t v = rows == columns && transposes ? beyond : 0; v < end; v++) {
            vec sums[PER_LANE128];
            if (transposes)
                gather_transposed(SUM_TYPE, from + v * LANES * row_bytes, down, height, sums);
            else sums[0] = ((const vec *)from)[v];
            const int64_t offset = in_c[v * LANES];
            if (is_plain && lanes[v].is_adjacent_in_c && lanes[v].count == LANES) {
                UNROLL for (int i = 0; i < height; i++) {
                    __builtin_prefetch(to[i] + offset + ahead, 1);
                    store(to[i] + offset, flip_signs(sums[i], signs));
                }
                continue;
            }
            const int64_t *offsets = lanes[v].is_adjacent_in_c ? NULL : in_c + v * LANES;
            UNROLL for (int i = 0; i < height; i++) {
                if (row + i < count)
                    write_apart(&w->scales, to[i] + (offsets ? 0 : offset), offsets,
                                flip_signs(sums[i], signs), lanes[v].count, 0);
            }
        }
    }
}

/* Fills in the vectors that hold the diagonal. A Hermitian diagonal becomes real, if it is finite.
 */
static void mirror_near_diagonal(const workspace *w, int64_t count, bool is_hermitian) {
    const int64_t pitch = w->t->row_pitch * VECTOR_BYTES;
    char *sums = (char *)w->sums;
    for (int64_t i = 0; i < count; i++) {
        for (int64_t j = i / LANES * LANES; j <= i; j++) {
            scalar x = READ_AS(scalar, sums + i * pitch + j * SCALAR_BYTES);
            real *imaginary = &x.part[PARTS - 1];
            if (PARTS > 1 && is_hermitian) *imaginary = (i == j ? *imaginary : 0) - *imaginary;
            WRITE_AS(scalar, sums + j * pitch + i * SCALAR_BYTES, x);
        }
    }
}

/* Returns false if it was interrupted. */
static bool do_square(workspace *w, worker *self, const char *a, char *c, int64_t part, int64_t i,
                      int64_t j) {
    const symmetric_plan *p = w->t->plan;
    edge *rows = &w->edges[0], *columns = &w->edges[i != j];
    start_edge(rows, p, i);
    if (i != j) start_edge(columns, p, j);
    const int64_t first = p->counts[SUMMED] * part / p->k_splits;
    const int64_t end = p->counts[SUMMED] * (part + 1) / p->k_splits;
    for (int64_t k = first; k < end; k += p->kc) {
        const int64_t kc = w->scales.lacks_sum ? 0 : smaller(p->kc, end - k);
        int64_t next;
        list_offsets(p, SUMMED, A, k + kc, 1, &next);
        pack_edge(w, rows, a, k, kc);
        if (i != j) pack_edge(w, columns, a, k, kc);
        add_block(w, rows, columns, kc, k > first, k + kc < end ? a + next : NULL);
        if (should_stop(self, rows->count * columns->count * kc)) return false;
    }
    if (i == j) mirror_near_diagonal(w, rows->count, p->conjugates[0] != p->conjugates[1]);
    write_square(w, c, columns, rows, p->conjugates[0], true);
    write_square(w, c, rows, columns, p->conjugates[1], false);
    return true;
}

/* Shares out a thread's scratch memory, and returns how many bytes that takes. */
static int64_t lay_out(workspace *w, const symmetric_tables *t, uintptr_t scratch) {
    const int64_t side = t->plan->square;
    uintptr_t at = scratch;
    w->sums = (vec *)at, at += side * t->row_pitch * VECTOR_BYTES;
    for (edge *e = w->edges; e < w->edges + 2; e++)
        e->packed = (vec *)at, at += side / LANES * t->panel_pitch * VECTOR_BYTES;
    for (edge *e = w->edges; e < w->edges + 2; e++) {
        for (int x = 0; x < TENSORS; x++)
            e->offsets[x] = (int64_t *)at, at += side * sizeof(int64_t);
        e->lanes = (column_vector *)at, at += side * sizeof(column_vector);
    }
    return at - scratch;
}

EXPORT int64_t table_bytes(const symmetric_plan *p) { return (void)p, sizeof(symmetric_tables); }

EXPORT void prepare(const symmetric_plan *p, symmetric_tables *t) {
    t->plan = p, t->squares = divide_up(p->counts[SIDE], p->square);
    t->tasks_in_matrix = divide_up(t->squares * t->squares, 2);
    t->panel_pitch = (p->kc + 2) | 1, t->row_pitch = (p->square / LANES + 2) | 1;
    workspace w;
    t->needs = (needs){t->tasks_in_matrix * p->counts[BATCH] * p->k_splits, lay_out(&w, t, 0)};
}

EXPORT void work(const symmetric_tables *t, const arrays *data, worker *self) {
    const symmetric_plan *p = t->plan;
    workspace w = {.t = t};
    set_scales(&w.scales, data);
    lay_out(&w, t, (uintptr_t)self->scratch);
    for (int64_t task; self->claim(self, &task);) {
        const int64_t matrix = task / t->tasks_in_matrix, part = matrix % p->k_splits;
        int64_t in_a, in_c, i = 0, j = task % t->tasks_in_matrix;
        list_offsets(p, BATCH, A, matrix / p->k_splits, 1, &in_a);
        list_offsets(p, BATCH, AS_ROW, matrix / p->k_splits, 1, &in_c);
        const char *a = data->a + in_a;
        char *c = data->c + in_c + part * p->part_bytes;
        /* An even row has its diagonal square as a task, which takes the next row's too. */
        for (; j >= i + (i % 2 == 0); i++) j -= i + (i % 2 == 0);
        if (!do_square(&w, self, a, c, part, i, j)) return;
        if (i == j && i + 1 < t->squares && !do_square(&w, self, a, c, part, i + 1, j + 1)) return;
    }
}
