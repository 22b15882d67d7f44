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
    PARTIAL,   /* the end of a run: fewer lanes, adjacent in memory */
    SCATTERED, /* lanes anywhere */
    LEADER,    /* scattered, and each lane begins a piece that its followers complete */
    FOLLOWER,
} slot_kind;

typedef struct {
    int64_t start; /* offset of the first lane */
    int16_t width; /* lanes in use */
    int16_t kind;
    int32_t whole_in_a_row; /* from this slot on */
} slot;

typedef struct {
    int64_t count;
    slot *at;
    int64_t *lane_offsets; /* LANES for each slot; unused lanes repeat the last used one */
    int64_t leaders;
    int64_t follower_gap;  /* slots from a leader to its first follower */
} slots;

/* Positions in a full block, each run padded to whole vectors if `padded`. */
NOINLINE int64_t block_capacity(group layout, const axis *all_axes, bool padded) {
    int64_t count = 1;
    for (int i = 0; i <= layout.rank; i++) {
        if (padded && i == layout.run_rank) count = divide_up(count, LANES) * LANES;
        if (i < layout.rank) count *= all_axes[layout.first_axis + i].block;
    }
    return count;
}

/* Memory for one table of either kind, for every shape of a group. */
static int64_t table_room(group layout, const axis *all_axes, bool padded) {
    int64_t count = block_capacity(layout, all_axes, padded);
    int64_t extra = padded ? count / LANES * (int64_t)sizeof(slot) : count;
    return count_shapes(layout, all_axes) * (whole_lines(count * 8) + whole_lines(extra));
}

/* With `distinct`, axes that the tensor lacks are left out, so that nothing is listed twice. */
NOINLINE steps make_steps(const grid *g, int shape, int tensor, bool distinct, arena *memory) {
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

static bool is_followed(const slots *table, int64_t leader, int64_t element_bytes) {
    for (int i = 1; i < PIECE_LANES; i++) {
        int64_t follower = leader + i * table->follower_gap;
        if (follower >= table->count || table->at[follower].kind != SCATTERED
            || table->at[follower].start != table->at[leader].start + i * element_bytes)
            return false;
    }
    return true;
}

NOINLINE slots make_slots(const grid *g, int shape, int tensor, bool distinct, arena *memory) {
    const int64_t element_bytes = bytes_of(type_of(tensor)), run_rank = g->layout.run_rank;
    int64_t sizes[MAX_RANK], run = 1, runs = 1;
    sizes_of_shape(g, shape, sizes);
    for (int i = 0; i < g->layout.rank; i++) {
        if (distinct && i >= run_rank && g->axes[i].stride[tensor] == 0) sizes[i] = 1;
        *(i < run_rank ? &run : &runs) *= sizes[i];
    }
    const int64_t slots_per_run = divide_up(run, LANES), count = slots_per_run * runs;
    slots table = {count, take(memory, count * sizeof(slot)), take(memory, count * LANES * 8), 0, 0};

    int64_t *offsets = table.lane_offsets, listed = 1;
    offsets[0] = 0;
    for (int i = 0; i < run_rank; i++)
        listed = repeat_offsets(offsets, listed, sizes[i], g->axes[i].stride[tensor]);
    for (; listed % LANES; listed++) offsets[listed] = offsets[run - 1];
    for (int i = run_rank; i < g->layout.rank; i++) {
        if (g->axes[i].stride[tensor] == element_bytes) table.follower_gap = listed / LANES;
        listed = repeat_offsets(offsets, listed, sizes[i], g->axes[i].stride[tensor]);
    }

    for (int64_t s = 0; s < slots_per_run; s++) {
        int16_t width = (int16_t)smaller(LANES, run - s * LANES);
        int16_t kind = width == LANES ? WHOLE : PARTIAL;
        for (int lane = 1; lane < width; lane++) {
            if (offsets[s * LANES + lane] != offsets[s * LANES] + lane * element_bytes) kind = SCATTERED;
        }
        for (int64_t same = s; same < count; same += slots_per_run)
            table.at[same] = (slot){offsets[same * LANES], width, kind, 0};
    }
    for (int64_t s = count - 1, whole = 0; s >= 0; s--) {
        whole = table.at[s].kind == WHOLE ? whole + 1 : 0;
        table.at[s].whole_in_a_row = (int32_t)whole;
    }
    for (int64_t s = 0; s < count && table.follower_gap && PIECE_LANES > 1; s++) {
        if (table.at[s].kind != SCATTERED || !is_followed(&table, s, element_bytes)) continue;
        table.leaders++;
        for (int i = 0; i < PIECE_LANES; i++)
            table.at[s + i * table.follower_gap].kind = i ? FOLLOWER : LEADER;
    }
    return table;
}
