/* The problem as a batch of tiled matrix products, and the tables of offsets that a tile needs. */
#include "digits.cuh"

/* The rows, the columns or the depth. Each is shared by two tensors, and counted in the order that
 * suits the first. If the second has other indices innermost, then the lowest `low` positions are a
 * run of the first and the next `high` a run of the second, which takes them the other way round.
 */
struct Side {
    Group group;
    Index span;  /* how many positions a tile uses */
    Index whole; /* how many leading positions make tiles with no holes */
    Divisor low, high;
};

/* The offsets from `begin` up to `end` lie inside an array. */
struct Span {
    Index begin, end;
};

struct Shape {
    Group batch;
    Side rows, columns, depth;

    /* Tasks go down a band of row tiles before they move across, to share operands in L2. */
    Index tasks;
    Divisor batches_inside, tiles, batches_outside, band_tiles, band, last_band;
    Index whole_bands;

    /* The depth may be split into parts, each of which leaves a result of its own. */
    Index steps, part_steps, part_stride;

    /* Results leave in runs of so many vectors along a row, one row after another. */
    Divisor run;
    Index staging_pitch;

    Index extra_strides[EXTRAS + 1]; /* along a vector of results */
    Span spans[2];                   /* of A and B */
    Bound bounds[MEASURES - FIRST_BOUND + 1];
    Digit digits[DIGITS];
};

#include "shape.cuh"

struct Task {
    Index batch, first_row, first_column, first_depth;
    int steps;
    const TypeOfA *a;
    const TypeOfB *b;
    TypeOfC *c;
    Location origin; /* of its batch */
};

DEVICE Task task_at(int number, const Shape &shape, const Call &call) {
    const auto inside = divide(number, shape.batches_inside);
    const auto tile = divide(inside.quotient, shape.tiles);
    const auto [part, outside] = divide(tile.quotient, shape.batches_outside);
    const auto [band, in_band] = divide(tile.remainder, shape.band_tiles);
    const auto [column, row] =
        band < shape.whole_bands ? divide(in_band, shape.band) : divide(in_band, shape.last_band);
    const Index batch = inside.remainder + outside, first_step = part * shape.part_steps;
    const Location origin = locate(shape.digits, shape.batch, batch);
    return {
        batch,
        (band * shape.band.value + row) * shape.rows.span,
        column * shape.columns.span,
        first_step * TILE_DEPTH,
        (int)smaller(shape.part_steps, shape.steps - first_step),
        as_base(call.a + origin.offsets[A]),
        as_base(call.b + origin.offsets[B]),
        as_base(call.c + origin.offsets[C] + part * shape.part_stride),
        origin,
    };
}

DEVICE bool has_holes(const Shape &shape, const Task &task) {
    return task.first_row + TILE_ROWS > shape.rows.whole
        || task.first_column + TILE_COLUMNS > shape.columns.whole;
}

DEVICE bool has_holes(const Shape &shape, const Task &task, Index step) {
    return MEASURES > FIRST_BOUND || has_holes(shape, task)
        || task.first_depth + (step + 1) * TILE_DEPTH > shape.depth.whole;
}

/* Exchanges the two lowest digits of a position, which have the given radices. */
DEVICE int exchange(int position, const Divisor &low, const Divisor &high) {
    const auto [rest, lowest] = divide(position, low);
    const auto [top, second] = divide(rest, high);
    return (top * (int)low.value + lowest) * (int)high.value + second;
}

/* Where the side's second tensor has a tile's position. */
DEVICE int in_second_order(const Side &side, int position) {
    return position < side.span ? exchange(position, side.low, side.high) : position;
}

/* One side's share of an element's offset in a tensor, and of MORE measures from FIRST on. `room`
 * is how many of the elements that follow in a vector exist, with this one. In a hole, all are 0.
 */
template <int TENSOR, int FIRST, int MORE> struct alignas((2 - MORE % 2) * sizeof(Index)) Place {
    Index values[2 + MORE];

    DEVICE Index offset() const { return values[0]; }
    DEVICE int room() const { return (int)values[1]; }
    DEVICE Index more(int i) const { return values[2 + i]; }

    static DEVICE Place of(const Location &at, Index room) {
        Place place = {{at.offsets[TENSOR], smaller<Index>(room, 16)}};
        UNROLL for (int i = 0; i < MORE; i++) place.values[2 + i] = at.offsets[FIRST + i];
        return is_inside(at) ? place : Place{};
    }
};

using PlaceInA = Place<A, FIRST_BOUND, BOUNDS_OF_A>;
using PlaceInB = Place<B, FIRST_BOUND + BOUNDS_OF_A, BOUNDS_OF_B>;
using PlaceInC = Place<C, FIRST_EXTRA, EXTRAS>;

/* Fills in position `i` from `first` on, in the tables of whichever tensors have one. */
template <class First, class Second>
DEVICE void tabulate(const Shape &shape, const Side &side, Index first, int i, First *first_table,
                     Second *second_table) {
    const Location at =
        locate(shape.digits, side.group, i < side.span ? first + i : side.group.size);
    if (first_table) first_table[i] = First::of(at, at.room[0]);
    if (second_table) {
        second_table[in_second_order(side, i)] =
            Second::of(at, side.high.value > 1 ? at.room[1] : at.room[0]);
    }
}

/* The depth is tabulated a few steps at a time, in a ring with one half in use. */
struct OperandTables {
    PlaceInA a_rows[TILE_ROWS], a_depth[2 * HALF_RING][TILE_DEPTH];
    PlaceInB b_columns[TILE_COLUMNS], b_depth[2 * HALF_RING][TILE_DEPTH];
};

template <int TEAM>
DEVICE void tabulate_depth(const Shape &shape, const Task &task, int first_step, int member,
                           OperandTables &tables) {
    const int count = smaller(HALF_RING, task.steps - first_step) * TILE_DEPTH;
    KEEP_LOOP for (int i = member; i < count; i += TEAM) {
        const int step = first_step + i / TILE_DEPTH, slot = step % (2 * HALF_RING);
        tabulate(shape, shape.depth, task.first_depth + (Index)step * TILE_DEPTH, i % TILE_DEPTH,
                 tables.a_depth[slot], tables.b_depth[slot]);
    }
}
