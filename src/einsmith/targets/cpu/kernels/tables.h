/* Where the elements of one block lie in one tensor.
 *
 * A group is seen either as `steps`, one position at a time, or as `slots`, a vector of positions at
 * a time. Building a table also finds the cheapest way to move each of its entries.
 */
#include "blocks.h"
#include "vectors.h"

INLINE element_type type_of(int tensor) {
    return tensor == A ? A_TYPE : tensor == B ? B_TYPE : C_TYPE;
}

typedef struct {
    int64_t count;
    int64_t *offsets;
    bool *starts_piece; /* this step and the next PIECE_LANES - 1 are adjacent in memory */
    bool has_pieces;
} steps;

typedef enum {
    WHOLE,     /* all lanes, adjacent in memory */
    PARTIAL,   /* a short run: fewer lanes, adjacent in memory */
    SCATTERED, /* lanes anywhere */
    CHAINED,   /* scattered, but moved with its chain */
} slot_kind;

typedef struct {
    int64_t start; /* offset of the first lane */
    int8_t kind;
    int8_t width;    /* lanes in use */
    int8_t repeated; /* leading lanes that the slot before has too */
    int32_t plain;   /* how many slots in a row, from this one, a single instruction can store */
} slot;

/* Scattered slots, evenly spaced in their table, along which every lane walks through adjacent
 * elements. They move by transposes, a piece of each lane at a time. */
typedef struct {
    int32_t head, length;
} chain;

enum { LONGEST_CHAIN = 64 }; /* so many slots' packed lines stay in L1 from one step to the next */

typedef struct {
    int64_t count, per_run;
    slot *at;
    int64_t *lane_offsets; /* LANES for each slot; unused lanes repeat the last used one */
    bool runs_are_adjacent; /* a run is unbroken in memory */
    chain *chains;
    int64_t chain_count, chained_slots, chain_gap;
} slots;

/* Positions in a full block, each run padded to whole vectors if `padded`. */
SETUP int64_t block_capacity(group layout, const axis *all_axes, bool padded) {
    int64_t count = 1;
    for (int i = 0; i <= layout.rank; i++) {
        if (padded && i == layout.run_rank) count = divide_up(count, LANES) * LANES;
        if (i < layout.rank) count *= all_axes[layout.first_axis + i].block;
    }
    return count;
}

/* Memory for one table of either kind, for every shape of a group. */
SETUP int64_t table_room(group layout, const axis *all_axes, bool padded) {
    int64_t count = block_capacity(layout, all_axes, padded);
    int64_t bytes = whole_lines(count * 8);
    if (padded) bytes += whole_lines(count / LANES * sizeof(slot)) + whole_lines(count / LANES / 2 * sizeof(chain));
    else bytes += whole_lines(count);
    return count_shapes(layout, all_axes) * bytes;
}

enum {
    DISTINCT = 1, /* leave out the axes that the tensor lacks, so that nothing is listed twice */
    OVERLAP = 2,  /* move a run's last slot back until it is full; never where lanes are summed */
};

SETUP steps make_steps(const grid *g, int shape, int tensor, int options, arena *memory) {
    const bool distinct = options & DISTINCT;
    int64_t sizes[MAX_RANK], count = 1;
    sizes_of_shape(g, shape, sizes);
    for (int i = 0; i < g->layout.rank; i++) {
        if (distinct && g->axes[i].stride[tensor] == 0) sizes[i] = 1;
        count *= sizes[i];
    }
    steps table = {1, take(memory, count * 8), take(memory, count), false};
    table.offsets[0] = 0;
    for (int i = 0; i < g->layout.rank; i++)
        table.count = repeat_offsets(table.offsets, table.count, sizes[i], g->axes[i].stride[tensor]);

    int adjacent = 0;
    for (int64_t at = count - 1; at >= 0; at--) {
        bool continues = at + 1 < count
            && table.offsets[at + 1] - table.offsets[at] == bytes_of(type_of(tensor));
        adjacent = continues ? adjacent + 1 : 1;
        table.starts_piece[at] = PIECE_LANES > 1 && adjacent >= PIECE_LANES;
        table.has_pieces |= table.starts_piece[at];
    }
    return table;
}

SETUP void find_chains(slots *table, int64_t element_bytes) {
    slot *at = table->at;
    const int64_t gap = table->chain_gap;
    for (int64_t head = 0; head < table->count; head++) {
        int32_t length = 0;
        for (int64_t s = head; s < table->count && length < LONGEST_CHAIN + PIECE_LANES; s += gap, length++) {
            if (at[s].kind != SCATTERED || at[s].start != at[head].start + length * element_bytes) break;
        }
        if (length < PIECE_LANES) continue;
        if (length == LONGEST_CHAIN + PIECE_LANES) length = LONGEST_CHAIN; /* the rest makes another */
        for (int i = 0; i < length; i++) at[head + i * gap].kind = CHAINED;
        table->chains[table->chain_count++] = (chain){(int32_t)head, length};
        table->chained_slots += length;
    }
}

SETUP slots make_slots(const grid *g, int shape, int tensor, int options, arena *memory) {
    const bool distinct = options & DISTINCT;
    const int64_t element_bytes = bytes_of(type_of(tensor)), run_rank = g->layout.run_rank;
    int64_t sizes[MAX_RANK], run = 1, runs = 1;
    sizes_of_shape(g, shape, sizes);
    for (int i = 0; i < g->layout.rank; i++) {
        if (distinct && i >= run_rank && g->axes[i].stride[tensor] == 0) sizes[i] = 1;
        *(i < run_rank ? &run : &runs) *= sizes[i];
    }
    const int64_t slots_per_run = divide_up(run, LANES), count = slots_per_run * runs;
    slots table = {.count = count, .per_run = slots_per_run, .runs_are_adjacent = true};
    table.at = take(memory, count * sizeof(slot));
    table.lane_offsets = take(memory, count * LANES * 8);
    table.chains = take(memory, count / 2 * sizeof(chain));

    int64_t *offsets = table.lane_offsets, listed = 1;
    offsets[0] = 0;
    for (int i = 0; i < run_rank; i++)
        listed = repeat_offsets(offsets, listed, sizes[i], g->axes[i].stride[tensor]);
    for (int64_t at = 0; at < run; at++) table.runs_are_adjacent &= offsets[at] == at * element_bytes;
    const int64_t repeated = options & OVERLAP && run > LANES ? slots_per_run * LANES - run : 0;
    listed = slots_per_run * LANES;
    for (int64_t at = listed - 1; at >= listed - LANES; at--) offsets[at] = offsets[smaller(at - repeated, run - 1)];
    for (int i = run_rank; i < g->layout.rank; i++) {
        if (g->axes[i].stride[tensor] == element_bytes) table.chain_gap = listed / LANES;
        listed = repeat_offsets(offsets, listed, sizes[i], g->axes[i].stride[tensor]);
    }

    for (int64_t s = 0; s < slots_per_run; s++) {
        int8_t width = (int8_t)smaller(LANES, run + repeated - s * LANES);
        int8_t shared = (int8_t)(s == slots_per_run - 1 ? repeated : 0);
        int8_t kind = width == LANES ? WHOLE : PARTIAL;
        for (int lane = 1; lane < width; lane++) {
            if (offsets[s * LANES + lane] != offsets[s * LANES] + lane * element_bytes) kind = SCATTERED;
        }
        for (int64_t same = s; same < count; same += slots_per_run)
            table.at[same] = (slot){offsets[same * LANES], kind, width, shared, 0};
    }
    for (int64_t s = count - 1, plain = 0; s >= 0; s--) {
        plain = table.at[s].kind <= (HAS_AVX512 ? PARTIAL : WHOLE) ? plain + 1 : 0;
        table.at[s].plain = (int32_t)plain;
    }
    if (PIECE_LANES > 1 && table.chain_gap) find_chains(&table, element_bytes);
    return table;
}
