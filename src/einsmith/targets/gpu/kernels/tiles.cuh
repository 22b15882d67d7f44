/* The problem as a batch of tiled matrix products, and the tables of offsets that a tile needs. */
#include "kernels/digits.cuh"

/* A side is the rows, the columns or K. It is shared by two tensors, and counted in the order that
 * suits the first. If the second has other indices innermost, then the lowest `low` positions are a
 * run of the first and the next `high` a run of the second, which takes them the other way round.
 */
struct Side {
    Group group;
    Index span;  /* how many positions a tile uses */
    Index whole; /* how many leading positions make tiles that need no predicates */
    Divisor low, high;
};

/* The offsets from `begin` up to `end` lie inside an array. */
struct Span {
    Index begin, end;
};

struct Shape {
    Group batch;
    Side rows, columns, k;

    /* A task is one tile and one split of K. Tasks go down a band of row tiles before they move
     * across, to share operands in L2. */
    Index tasks;
    Divisor batches_inside, tiles, batches_outside, band_tiles, band, last_band;
    Index whole_bands;

    /* With split-K, each split leaves a partial result of its own. */
    Index steps, split_steps, split_stride;

    /* Results leave in runs of so many vectors along a row, one row after another. */
    Divisor run;
    Index staging_pitch;

    Index extra_strides[EXTRAS + 1]; /* along a vector of results */
    Span spans[2];                   /* of A and B */
    Bound bounds[OFFSETS - FIRST_BOUND + 1];
    Digit digits[DIGITS];
};

struct Task {
    Index batch, first_row, first_column, first_k;
    int steps;
    const TypeOfA *a;
    const TypeOfB *b;
    TypeOfC *c;
    Location origin; /* of its batch */
};

static DEVICE Task task_at(int number, const Shape &shape, const Call &call) {
    const auto inside = divide(number, shape.batches_inside);
    const auto tile = divide(inside.quot, shape.tiles);
    const auto [split, outside] = divide(tile.quot, shape.batches_outside);
    const auto [band, in_band] = divide(tile.rem, shape.band_tiles);
    const auto [column, row] =
        band < shape.whole_bands ? divide(in_band, shape.band) : divide(in_band, shape.last_band);
    const Index batch = inside.rem + outside, first_step = split * shape.split_steps;
    const Location origin = locate(shape.digits, shape.batch, batch);
    return {
        batch,
        (band * shape.band.value + row) * shape.rows.span,
        column * shape.columns.span,
        first_step * TILE_K,
        (int)smaller(shape.split_steps, shape.steps - first_step),
        as_base(call.a + origin.offsets[A]),
        as_base(call.b + origin.offsets[B]),
        as_base(call.c + origin.offsets[C] + split * shape.split_stride),
        origin,
    };
}

static DEVICE bool needs_predicates(const Shape &shape, const Task &task) {
    return task.first_row + TILE_ROWS > shape.rows.whole
        || task.first_column + TILE_COLUMNS > shape.columns.whole;
}

static DEVICE bool needs_predicates(const Shape &shape, const Task &task, Index step) {
    return OFFSETS > FIRST_BOUND || needs_predicates(shape, task)
        || task.first_k + (step + 1) * TILE_K > shape.k.whole;
}

/* Exchanges the two lowest digits of a position, which have the given radices. */
static DEVICE int exchange(int position, const Divisor &low, const Divisor &high) {
    const auto [rest, lowest] = divide(position, low);
    const auto [top, second] = divide(rest, high);
    return (top * (int)low.value + lowest) * (int)high.value + second;
}

/* Returns where the side's second tensor has a tile's position. */
static DEVICE int in_second_order(const Side &side, int position) {
    return position < side.span ? exchange(position, side.low, side.high) : position;
}

/* An entry holds one side's share of an element's offset in a tensor, and of MORE offsets from
 * FIRST on. `remaining` counts the elements of a vector that exist from this one on. Out of bounds,
 * all are 0.
 */
template <int TENSOR, int FIRST, int MORE> struct alignas((2 - MORE % 2) * sizeof(Index)) Entry {
    Index values[2 + MORE];

    DEVICE Index offset() const { return values[0]; }
    DEVICE int remaining() const { return (int)values[1]; }
    DEVICE Index more(int i) const { return values[2 + i]; }

    static DEVICE Entry of(const Location &at, Index remaining) {
        Entry entry = {{at.offsets[TENSOR], smaller<Index>(remaining, 16)}};
        UNROLL for (int i = 0; i < MORE; i++) entry.values[2 + i] = at.offsets[FIRST + i];
        return is_inside(at) ? entry : Entry{};
    }
};

using EntryOfA = Entry<A, FIRST_BOUND, BOUNDS_OF_A>;
using EntryOfB = Entry<B, FIRST_BOUND + BOUNDS_OF_A, BOUNDS_OF_B>;
using EntryOfC = Entry<C, FIRST_EXTRA, EXTRAS>;

/* Fills in position `i` from `first` on, in the tables of whichever tensors have one. */
template <class First, class Second>
static DEVICE void tabulate(const Shape &shape, const Side &side, Index first, int i,
                            First *first_table, Second *second_table) {
    const Location at =
        locate(shape.digits, side.group, i < side.span ? first + i : side.group.size);
    if (first_table) first_table[i] = First::of(at, at.remaining[0]);
    if (second_table) {
        second_table[in_second_order(side, i)] =
            Second::of(at, side.high.value > 1 ? at.remaining[1] : at.remaining[0]);
    }
}

/* K is tabulated TABLE_STEPS steps at a time, in a double buffer. */
struct OperandTables {
    EntryOfA a_rows[TILE_ROWS], a_k[2 * TABLE_STEPS][TILE_K];
    EntryOfB b_columns[TILE_COLUMNS], b_k[2 * TABLE_STEPS][TILE_K];
};

template <int THREAD_COUNT>
static DEVICE void tabulate_k(const Shape &shape, const Task &task, int first_step, int thread,
                              OperandTables &tables) {
    const int count = smaller(TABLE_STEPS, task.steps - first_step) * TILE_K;
    KEEP_LOOP for (int i = thread; i < count; i += THREAD_COUNT) {
        const int step = first_step + i / TILE_K, table_step = step % (2 * TABLE_STEPS);
        tabulate(shape, shape.k, task.first_k + (Index)step * TILE_K, i % TILE_K,
                 tables.a_k[table_step], tables.b_k[table_step]);
    }
}
