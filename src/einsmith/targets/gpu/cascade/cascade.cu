/* The cascade kernel: a block takes a tile of rows through some statements, which `run_rows` has.
 *
 * Their tensors stay in registers, and each product's second operand passes through shared memory.
 * Blocks that share those operands are neighbours. The last rows go first, since under a causal
 * mask they have the most to do. */

struct Call {
    void *tensors[TENSORS]; /* What is absent is null. */
};

struct Shape {
    long long extents[RANK]; /* The tiled rows come first, and then the other rows. */
    long long numbers[NUMBERS + 1]; /* These are the strides and bounds that are not compiled in. */
};

template <class Given> static DEVICE void run(const Call &call, const Given &given) {
    const Shape &shape = given;
    const int tiles = ((int)shape.extents[0] + TILE_ROWS - 1) / TILE_ROWS;
    Index at[RANK] = {};
    int number = block_index() / tiles;
    UNROLL for (int d = 1; d < ROW_RANK; d++) {
        at[d] = number % (int)shape.extents[d];
        number /= (int)shape.extents[d];
    }
    run_rows(call, shape, (tiles - 1 - block_index() % tiles) * TILE_ROWS, at);
}
