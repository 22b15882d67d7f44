/* Tables of where the elements of one block lie in one tensor.
 *
 * A group is listed either as `steps`, one position at a time, or in a `vector_table`, a vector of
 * positions at a time. Building a table also finds the cheapest way to move each of its entries.
 */
#include "kernels/blocks.h"
#include "kernels/vectors.h"

INLINE element_type type_of(int tensor) { return (element_type[]){TENSOR_TYPES}[tensor]; }

typedef struct {
    int64_t count;
    int64_t *offsets;
    uint8_t *adjacent; /* From each step on, this many lie end to end, up to PER_LANE128. */
    bool has_transposes, varies;
} steps;

INLINE bool fills_lane128(int adjacent) { return PER_LANE128 > 1 && adjacent == PER_LANE128; }

/* Three elements of four still repay a transpose, where a load can be masked. */
INLINE bool nearly_fills_lane128(element_type type, int adjacent) {
    return HAS_AVX && is_native(type) && PER_LANE128 == 4 && adjacent == 3;
}

/* The ways in which a vector can lie in memory. */
enum {
    WHOLE,     /* All its lanes are adjacent. */
    PARTIAL,   /* It is a short run, whose few lanes are adjacent. */
    SCATTERED, /* Its lanes may be anywhere. */
    CHAINED,   /* It is scattered, but moves with its chain. */
};

typedef struct {
    int64_t start;           /* This is the first lane's offset. */
    int32_t pattern : 23;    /* This numbers the list of the lanes' offsets from there. */
    uint32_t by_lane128 : 1; /* It is scattered, but each 128-bit lane is whole. */
    int32_t split : 8;       /* If it is just two runs, the second starts at this lane. */
    int8_t kind;
    int8_t width;       /* This many lanes are in use. */
    int8_t repeated;    /* This many first lanes are in the vector before too. */
    uint8_t plain : 4;  /* store_plain can write this many vectors from here, up to MAX_NV. */
    uint8_t direct : 4; /* This counts split vectors as well. */
} vector_ref;

/* Scattered vectors, evenly spaced in their table, along which every lane walks through adjacent
 * elements. They move by transposes, 128 bits at a time. */
typedef struct {
    int32_t head, length;
} chain;

enum { LONGEST_CHAIN = 64 }; /* This many vectors' packed lines stay in L1 between steps. */

typedef struct {
    int64_t count, per_run;
    vector_ref *at;
    int64_t (*patterns)[LANES]; /* Unused lanes repeat the last used one. */
    bool all_plain;
    bool runs_are_adjacent; /* Each run is unbroken in memory. */
    bool alternates;        /* Each run takes every other element, and can be loaded so. */
    bool all_full;
    bool is_uniform; /* The lanes of each vector are all one element. */
    chain *chains;
    int64_t chain_count, chained_vectors, chain_gap;
} vector_table;

INLINE int64_t gap_at_split(const int64_t offsets[LANES], int split) {
    return offsets[split] - split * SCALAR_BYTES;
}

INLINE bool moves_by_lane128(element_type type, vector_ref at) {
    return PER_LANE128 > 1 && is_native(type) && at.by_lane128;
}

INLINE bool are_all(int kind, const vector_ref *vectors, int64_t count) {
    for (int64_t s = 0; s < count; s++) {
        if (vectors[s].kind != kind) return false;
    }
    return true;
}

INLINE bool stores_whole(vector_ref at) { return STORES_WHOLE || at.kind == WHOLE; }
INLINE bool stores_partial(vector_ref at) {
    return STORES_PARTIAL && (!SCATTERS || at.kind == PARTIAL);
}

/* Loads a vector of any kind, given the offsets of its lanes. */
INLINE vec load_vector(element_type type, const char *start, vector_ref at,
                       const int64_t offsets[LANES]) {
    if (at.kind == WHOLE) return load(type, start);
    if (at.kind == PARTIAL || (!GATHERS && !SCATTERS)) return load_first(type, start, at.width);
    if (PARTIAL_IS_PLAIN && at.split)
        return load_split(start, at.split, gap_at_split(offsets, at.split));
    return moves_by_lane128(type, at) ? gather_by_lane128(start, offsets)
                                      : gather(type, start, offsets);
}

SETUP int64_t positions_in(const axis *axes, int64_t rank) {
    int64_t count = 1;
    for (int i = 0; i < rank; i++) count *= axes[i].block;
    return count;
}

/* Returns the memory that tables of steps need, for all shapes of a group. */
SETUP int64_t steps_bytes(group layout, const axis *all_axes) {
    int64_t count = positions_in(all_axes + layout.first_axis, layout.rank);
    return count_shapes(layout, all_axes) * (whole_lines(count * 8) + whole_lines(count));
}

SETUP int64_t vectors_in(group layout, const axis *all_axes, int64_t rank) {
    const axis *axes = all_axes + layout.first_axis;
    return divide_up(positions_in(axes, layout.run_rank), LANES)
        * positions_in(axes + layout.run_rank, rank - layout.run_rank);
}

SETUP int64_t vector_table_bytes(group layout, const axis *all_axes) {
    int64_t count = vectors_in(layout, all_axes, layout.rank);
    int64_t patterns = layout.run_rank > 1 ? vectors_in(layout, all_axes, layout.run_rank) : 2;
    return count_shapes(layout, all_axes)
        * (whole_lines(count * sizeof(vector_ref)) + whole_lines(count / 2 * sizeof(chain))
           + whole_lines(patterns * LANES * 8));
}

enum {
    DISTINCT = 1, /* Leave out the axes that the tensor lacks, so that nothing is listed twice. */
    OVERLAP = 2, /* Move a run's last vector back until it is full. Lanes that are summed cannot. */
    ONE_PERIOD = 4, /* End a run where its vectors start to repeat. This needs OVERLAP. */
};

INLINE void find_adjacent_steps(steps *table, element_type type) {
    int adjacent = 0;
    for (int64_t at = table->count - 1; at >= 0; at--) {
        bool continues =
            at + 1 < table->count && table->offsets[at + 1] - table->offsets[at] == bytes_of(type);
        adjacent = continues ? adjacent + 1 : 1;
        table->adjacent[at] = (uint8_t)smaller(adjacent, PER_LANE128);
        table->has_transposes |=
            fills_lane128(table->adjacent[at]) || nearly_fills_lane128(type, table->adjacent[at]);
        table->varies |= table->offsets[at] != 0;
    }
}

SETUP steps make_steps(const grid *g, int shape, int tensor, int options, arena *memory) {
    const bool distinct = PACKS_DISTINCT && options & DISTINCT;
    int64_t sizes[MAX_RANK], count = 1;
    sizes_of_shape(g, shape, sizes);
    for (int i = 0; i < g->layout.rank; i++) {
        if (distinct && g->axes[i].stride[tensor] == 0) sizes[i] = 1;
        count *= sizes[i];
    }
    steps table = {.count = 1, .offsets = take(memory, count * 8), .adjacent = take(memory, count)};
    table.offsets[0] = 0;
    for (int i = 0; i < g->layout.rank; i++)
        table.count =
            repeat_offsets(table.offsets, table.count, sizes[i], g->axes[i].stride[tensor]);
    find_adjacent_steps(&table, type_of(tensor));
    return table;
}

SETUP void find_chains(vector_table *table, element_type type) {
    const int64_t element_bytes = bytes_of(type);
    vector_ref *at = table->at;
    const int64_t gap = table->chain_gap;
    for (int64_t head = 0; head < table->count; head++) {
        int32_t length = 0;
        for (int64_t s = head; s < table->count && length < LONGEST_CHAIN + PER_LANE128;
             s += gap, length++) {
            if (at[s].kind != SCATTERED || at[s].start != at[head].start + length * element_bytes)
                break;
        }
        if (length < PER_LANE128 && !nearly_fills_lane128(type, length)) continue;
        if (length == LONGEST_CHAIN + PER_LANE128)
            length = LONGEST_CHAIN; /* The rest makes another chain. */
        for (int i = 0; i < length; i++) at[head + i * gap].kind = CHAINED;
        table->chains[table->chain_count++] = (chain){(int32_t)head, length};
        table->chained_vectors += length;
    }
}

/* Two masked moves can take the place of one for each lane. */
SETUP int find_split(const int64_t offsets[LANES]) {
    if (!PARTIAL_IS_PLAIN) return 0;
    int split = 0, splits = 0;
    for (int lane = 1; lane < LANES; lane++) {
        if (offsets[lane] - offsets[lane - 1] != SCALAR_BYTES) split = lane, splits++;
    }
    return splits == 1 ? split : 0;
}

SETUP bool lies_by_lane128(const int64_t offsets[LANES]) {
    for (int lane = 0; lane < LANES; lane++) {
        if (lane % PER_LANE128 && offsets[lane] - offsets[lane - 1] != SCALAR_BYTES) return false;
    }
    return true;
}

/* Fills in the vectors of the first run. */
SETUP void lay_run(vector_table *table, const grid *g, const int64_t sizes[], int64_t run,
                   int tensor, bool overlaps, arena *memory) {
    /* Along one axis all vectors but the last are alike, so only two are listed. */
    const int64_t rank = g->layout.run_rank,
                  listed = rank > 1 ? table->per_run : smaller(table->per_run, 2);
    const int64_t unlisted = table->per_run - listed, element_bytes = bytes_of(type_of(tensor));
    run -= unlisted * LANES;
    table->patterns = take(memory, listed * LANES * 8);
    int64_t *offsets = (int64_t *)table->patterns, count = 1;
    offsets[0] = 0;
    for (int i = 0; i < rank; i++)
        count =
            repeat_offsets(offsets, count, rank > 1 ? sizes[i] : run, g->axes[i].stride[tensor]);
    table->alternates = (is_native(type_of(tensor)) || (PER_LANE > 1 && tensor < C)) && run > 1;
    table->all_full = overlaps ? run >= LANES : run % LANES == 0;
    for (int64_t at = 0; at < run; at++) {
        table->runs_are_adjacent &= offsets[at] == at * element_bytes;
        table->alternates &= offsets[at] == 2 * at * element_bytes;
        table->is_uniform &= offsets[at] == 0;
    }
    const int64_t repeated = overlaps && run > LANES ? listed * LANES - run : 0;
    for (int64_t at = listed * LANES - 1; at >= (listed - 1) * LANES; at--)
        offsets[at] = offsets[smaller(at - repeated, run - 1)];

    const bool may_scatter = tensor != C ? GATHERS : SCATTERS;
    for (int32_t s = 0; s < listed; s++, offsets += LANES) {
        vector_ref at = {.start = offsets[0], .pattern = s, .kind = WHOLE, .width = LANES};
        if (s == listed - 1)
            at.width = (int8_t)(run + repeated - s * LANES), at.repeated = (int8_t)repeated;
        if (at.width < LANES) at.kind = PARTIAL;
        for (int lane = 0; lane < LANES; lane++) {
            offsets[lane] -= at.start;
            if (may_scatter && lane < at.width && offsets[lane] != lane * element_bytes)
                at.kind = SCATTERED;
        }
        if (at.kind == SCATTERED && at.width == LANES && is_native(type_of(tensor)))
            at.split = find_split(offsets), at.by_lane128 = lies_by_lane128(offsets);
        table->at[s] = at;
    }
    for (int64_t s = table->per_run - 1; unlisted && s > 0; s--) {
        const bool is_last = s == table->per_run - 1;
        table->at[s] = table->at[is_last];
        table->at[s].start += (s - is_last) * LANES * g->axes[0].stride[tensor];
    }
}

/* If a run ends in axes that the tensor lacks, keeps only enough of them to fill whole vectors. */
SETUP void keep_one_period(const grid *g, int tensor, int64_t sizes[]) {
    int64_t own_rank = g->layout.run_rank, repeats = 1, elements = 1, needed = 1;
    while (own_rank > 0 && g->axes[own_rank - 1].stride[tensor] == 0) repeats *= sizes[--own_rank];
    for (int i = 0; i < own_rank; i++) elements *= sizes[i];
    while (needed * elements % LANES) needed *= 2;
    if (needed >= repeats) return;
    for (int64_t i = own_rank; i < g->layout.run_rank; i++) sizes[i] = i == own_rank ? needed : 1;
}

SETUP vector_table make_vectors(const grid *g, int shape, int tensor, int options, arena *memory) {
    const int64_t element_bytes = bytes_of(type_of(tensor)), run_rank = g->layout.run_rank;
    int64_t sizes[MAX_RANK], run = 1, runs = 1;
    sizes_of_shape(g, shape, sizes);
    if (PACKS_ONE_PERIOD && options & ONE_PERIOD) keep_one_period(g, tensor, sizes);
    for (int i = 0; i < g->layout.rank; i++) {
        if (PACKS_DISTINCT && options & DISTINCT && i >= run_rank && g->axes[i].stride[tensor] == 0)
            sizes[i] = 1;
        *(i < run_rank ? &run : &runs) *= sizes[i];
    }
    vector_table table = {.per_run = divide_up(run, LANES),
                          .all_plain = true,
                          .runs_are_adjacent = true,
                          .is_uniform = true};
    table.at = take(memory, table.per_run * runs * sizeof(vector_ref));
    table.chains = take(memory, table.per_run * runs / 2 * sizeof(chain));
    lay_run(&table, g, sizes, run, tensor, options & OVERLAP, memory);

    table.count = table.per_run;
    for (int i = run_rank; i < g->layout.rank; i++) {
        const int64_t stride = g->axes[i].stride[tensor], before = table.count;
        if (stride == element_bytes) table.chain_gap = before;
        for (; table.count < before * sizes[i]; table.count++) {
            table.at[table.count] = table.at[table.count - before];
            table.at[table.count].start += stride;
        }
    }
    for (int64_t s = table.count - 1, plain = 0, direct = 0; TESTS_PLAIN && s >= 0; s--) {
        vector_ref *at = &table.at[s];
        plain = at->kind == WHOLE || (PARTIAL_IS_PLAIN && at->kind == PARTIAL)
            ? smaller(plain + 1, MAX_NV)
            : 0;
        direct = plain || at->split ? smaller(direct + 1, MAX_NV) : 0;
        at->plain = (uint8_t)plain, at->direct = (uint8_t)direct;
        table.all_plain &= plain > 0;
    }
    if (PER_LANE128 > 1 && table.chain_gap && !(table.alternates && table.all_full))
        find_chains(&table, type_of(tensor));
    return table;
}
