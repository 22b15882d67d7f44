/* A matrix product: each panel of B is packed, and meets all the rows of A, which stay in place. */

enum { MAX_NV = 3, MAX_MR = 8 };
#define TILE_ROWS(nv) (ACCUMULATORS / (nv) < MAX_MR ? ACCUMULATORS / (nv) : MAX_MR)

enum { BLOCK_BYTES = 16 << 10 }; /* So much of B is packed at once, or else one panel. */
enum { BLOCK_ROWS = 24 };

INLINE int64_t packed_bytes(int64_t k) {
    return BLOCK_BYTES + 2 * MAX_NV * k * PARTS * VECTOR_BYTES;
}

typedef struct {
    int32_t start;
    int8_t count, repeated;
    bool is_adjacent_in_b, is_adjacent_in_c;
} column_vector;

typedef struct {
    const char *a;
    char *c;
    const int64_t *rows_a, *rows_c, *columns_c, *k_a;
    int64_t k;
    const vec *packed;
    const column_vector *vectors;
    bool is_plain; /* Each sum goes to C as it is, by one store. */
    const box *box;
} panel;

NOINLINE void write_tile(const panel *p, const vec *sums, int64_t row, int mr, int nv) {
    for (int v = 0; v < nv; v++) {
        const column_vector x = p->vectors[v];
        const int64_t *offsets = x.is_adjacent_in_c ? NULL : p->columns_c + x.start;
        char *c = p->c + (offsets ? 0 : p->columns_c[x.start]);
        for (int i = 0; i < mr; i++) {
            char *to = c + p->rows_c[row + i];
            if (p->box->is_scaled)
                write_apart(p->box, to, offsets, sums[i * nv + v], x.count, x.repeated);
            else write_lanes(to, offsets, sums[i * nv + v], x.count);
        }
    }
}

/* A complex B is packed as the pair `b` and `i * b`, which the two parts of A multiply. */
INLINE void multiply_tile(const panel *p, int64_t row, const int mr, const int nv) {
    vec sums[MAX_MR][MAX_NV];
    const char *a[MAX_MR];
    UNROLL for (int i = 0; i < mr; i++) {
        a[i] = p->a + p->rows_a[row + i];
        OPAQUE(a[i]);
        UNROLL for (int v = 0; v < nv; v++) sums[i][v] = (vec){0};
    }
    const vec *b = p->packed;
    for (const int64_t *k = p->k_a, *end = k + p->k; k < end; k++) {
        const int64_t offset = *k;
        UNROLL for (int part = 0; part < PARTS; part++, b += nv) {
            vec columns[MAX_NV];
            UNROLL for (int v = 0; v < nv; v++) columns[v] = b[v];
            UNROLL for (int i = 0; i < mr; i++) {
                const vec element = splat_real(READ_AS(real, a[i] + offset + part * REAL_BYTES));
                UNROLL for (int v = 0; v < nv; v++) sums[i][v] =
                    add_product(sums[i][v], element, columns[v]);
            }
        }
    }
    if (p->is_plain) {
        char *c[MAX_NV];
        UNROLL for (int v = 0; v < nv; v++) c[v] = p->c + p->columns_c[p->vectors[v].start];
        const int64_t *rows_c = p->rows_c + row;
        UNROLL for (int i = 0; i < mr; i++) {
            const int64_t offset = rows_c[i];
            UNROLL for (int v = 0; v < nv; v++) store(c[v] + offset, sums[i][v]);
        }
        return;
    }
    vec spilled[MAX_MR * MAX_NV];
    UNROLL for (int i = 0; i < mr; i++) {
        UNROLL for (int v = 0; v < nv; v++) spilled[i * nv + v] = sums[i][v];
    }
    write_tile(p, spilled, row, mr, nv);
}

/* Remainders take tiles of 4, 2 and 1 rows, since each further size would slow the compiler. */
INLINE void multiply_rows(const panel *p, int64_t row, int64_t rows, const int nv) {
    for (; row + TILE_ROWS(nv) <= rows; row += TILE_ROWS(nv))
        multiply_tile(p, row, TILE_ROWS(nv), nv);
    if (TILE_ROWS(nv) > 4 && row + 4 <= rows) multiply_tile(p, row, 4, nv), row += 4;
    if (row + 2 <= rows) multiply_tile(p, row, 2, nv), row += 2;
    if (row < rows) multiply_tile(p, row, 1, nv);
}

NOINLINE void multiply_panel(const panel *p, int64_t row, int64_t rows, int nv) {
    if (nv == 1) multiply_rows(p, row, rows, 1);
    else if (nv == 2) multiply_rows(p, row, rows, 2);
    else multiply_rows(p, row, rows, 3);
}

INLINE void put_packed(vec *packed, int64_t k, int nv, vec value) {
    packed[k * PARTS * nv] = value;
#if PARTS == 2
    packed[(k * PARTS + 1) * nv] = times_i(value);
#endif
}

/* Along K, B has runs of `k_run` adjacent elements, which are transposed in registers. */
static void pack_vector(vec *packed, int nv, const char *b, const int64_t *columns, column_vector x,
                        const int64_t *k_b, int64_t kc, int64_t k_run) {
    columns += x.start;
    if (x.is_adjacent_in_b && x.count == LANES) {
        b += columns[0];
        for (int64_t k = 0; k < kc; k++) put_packed(packed, k, nv, load(SUM_TYPE, b + k_b[k]));
    } else if (x.is_adjacent_in_b) {
        b += columns[0];
        for (int64_t k = 0; k < kc; k++)
            put_packed(packed, k, nv, load_first(SUM_TYPE, b + k_b[k], x.count));
    } else if (PER_LANE128 > 1 && k_run >= PER_LANE128) {
        for (int64_t run = 0; run < kc; run += k_run) {
            for (int64_t done = 0; done < k_run; done += PER_LANE128) {
                const int64_t k = run + smaller(done, k_run - PER_LANE128);
                vec rows[PER_LANE128];
                gather_transposed(SUM_TYPE, b + k_b[k], columns, PER_LANE128, rows);
                UNROLL for (int i = 0; i < PER_LANE128; i++) put_packed(packed, k + i, nv, rows[i]);
            }
        }
    } else {
        for (int64_t k = 0; k < kc; k++)
            put_packed(packed, k, nv, gather(SUM_TYPE, b + k_b[k], columns));
    }
}

INLINE bool are_adjacent(const int64_t *offsets, int count) {
    int64_t differences = 0;
    for (int lane = 1; lane < count; lane++)
        differences |= offsets[lane] - offsets[0] - lane * SCALAR_BYTES;
    return !differences;
}

/* Lays vectors over the columns, and returns their number. The last vector of a run moves back
 * until it is full. */
static int64_t lay_vectors(column_vector *vectors, const nest *columns, int64_t k,
                           const int64_t *in_b, const int64_t *in_c) {
    const int64_t first = columns->axes[0].extent, idle_lanes = -first & (LANES - 1);
    const bool keeps_runs = first >= LANES && idle_lanes * k * PARTS < 4 * LANES * LANES;
    const int64_t run = keeps_runs ? first : columns->count;
    int64_t total = 0;
    for (int64_t origin = 0; origin < columns->count; origin += run) {
        for (int64_t done = 0; done < run; done += LANES) {
            const int64_t at = run >= LANES ? smaller(done, run - LANES) : done;
            const int count = smaller(LANES, run - at), start = origin + at;
            vectors[total++] =
                (column_vector){start, count, done - at, are_adjacent(in_b + start, count),
                                are_adjacent(in_c + start, count)};
        }
    }
    return total;
}

INLINE int vectors_in_panel(int64_t left) { return left == MAX_NV + 1 ? 2 : smaller(MAX_NV, left); }

static void multiply_tiles(box *x) {
    const int own_rows = x->t->swapped ? COLUMNS : ROWS, own_columns = ROWS + COLUMNS - own_rows;
    nest batch, rows, columns, k;
    nest_groups(&batch, x, BATCH, BATCH), nest_groups(&rows, x, own_rows, own_rows);
    nest_groups(&columns, x, own_columns, own_columns), nest_groups(&k, x, K, K);
    vec *packed = (vec *)x->scratch;
    x->scratch += packed_bytes(k.count);

    panel p = {.k = x->lacks_sum ? 0 : k.count, .box = x};
    p.rows_a = offsets_of(x, rows.axes, rows.rank, A);
    p.rows_c = offsets_of(x, rows.axes, rows.rank, C);
    p.columns_c = offsets_of(x, columns.axes, columns.rank, C);
    p.k_a = offsets_of(x, k.axes, k.rank, A);
    const int64_t *columns_b = offsets_of(x, columns.axes, columns.rank, B);
    const int64_t *k_b = offsets_of(x, k.axes, k.rank, B), *entries[TENSORS], origin = 0;
    for (int tensor = 0; tensor < TENSORS; tensor++)
        entries[tensor] = batch.rank ? offsets_of(x, batch.axes, batch.rank, tensor) : &origin;
    column_vector *vectors = (column_vector *)x->scratch;
    const int64_t total = lay_vectors(vectors, &columns, k.count, columns_b, p.columns_c);
    const int64_t k_run = k.rank && k.axes[0].stride[B] == SCALAR_BYTES ? k.axes[0].extent : 1;
    const int64_t panels = BLOCK_BYTES / (uint32_t)(k.count * PARTS * MAX_NV * VECTOR_BYTES);
    const int64_t block = MAX_NV * (panels ? panels : 1);
    const int64_t height = total <= MAX_NV ? rows.count
        : k.count < 8                      ? TILE_ROWS(MAX_NV)
                                           : BLOCK_ROWS;

    for (int64_t entry = 0; entry < batch.count; entry++) {
        p.a = x->at[A] + entries[A][entry], p.c = (char *)x->at[C] + entries[C][entry];
        const char *own_b = x->at[B] + entries[B][entry];
        for (int64_t first = 0, end; first < total; first = end) {
            end = total - first <= block + MAX_NV ? total : first + block;
            for (int64_t v = first, nv; v < end; v += nv) {
                nv = vectors_in_panel(end - v);
                for (int i = 0; i < nv; i++) {
                    vec *to = packed + (v - first) * k.count * PARTS + i;
                    pack_vector(to, nv, own_b, columns_b, vectors[v + i], k_b, p.k, k_run);
                }
            }
            for (int64_t row = 0; row < rows.count; row += height) {
                for (int64_t v = first, nv; v < end; v += nv) {
                    nv = vectors_in_panel(end - v);
                    p.vectors = vectors + v, p.packed = packed + (v - first) * k.count * PARTS;
                    p.is_plain = !x->is_scaled;
                    for (int i = 0; i < nv; i++)
                        p.is_plain &=
                            vectors[v + i].is_adjacent_in_c && vectors[v + i].count == LANES;
                    multiply_panel(&p, row, smaller(row + height, rows.count), nv);
                }
            }
        }
    }
}
