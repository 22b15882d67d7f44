/* The tiled kernel: a block computes one tile of the result.
 *
 * Operands flow through a ring of stages in shared memory, a step of the depth in each. A warp reads
 * each slice of a step while it multiplies the one before, across the barrier between steps too. */
#include "multiply.cuh"

struct alignas(16) Tables {
    OperandTables operands;
    Place c_rows[TILE_ROWS], c_columns[TILE_COLUMNS];
};

using LoaderOfA = Loader<OperandA, THREADS>;
using LoaderOfB = Loader<OperandB, THREADS>;

DEVICE void tabulate_task(const Shape &shape, const Task &task, int thread, Tables &tables) {
    KEEP_LOOP for (int i = thread; i < TILE_ROWS + TILE_COLUMNS; i += THREADS) {
        if (i < TILE_ROWS) {
            tabulate<A, C>(shape, shape.rows, task.first_row, i, tables.operands.a_rows, tables.c_rows);
        } else {
            tabulate<B, C>(shape, shape.columns, task.first_column, i - TILE_ROWS,
                           tables.operands.b_columns, tables.c_columns);
        }
    }
    /* From the other end, since the last threads have had the least to do. */
    tabulate_depth<THREADS>(shape, task, 0, THREADS - 1 - thread, tables.operands);
}

ENTRY void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    tiled(const Call call, const __grid_constant__ ShapeArgument given) {
    const Shape &shape = shape_from(given);
    const Task task = task_at(block_index(), shape, call);
    const unsigned thread = thread_index(), lane = thread % 32, warp = thread / 32;
    const int warp_row = warp % (TILE_ROWS / WARP_ROWS) * WARP_ROWS;
    const int warp_column = warp / (TILE_ROWS / WARP_ROWS) * WARP_COLUMNS;

    /* The stages' memory serves afterwards to stage the results. */
    Tables &tables = *(Tables *)shared_memory();
    char *workspace = shared_memory() + sizeof(Tables);
    const auto tile_of_a = [&](int stage) { return (Element *)workspace + stage * STAGE_ELEMENTS; };
    const auto tile_of_b = [&](int stage) { return tile_of_a(stage) + ELEMENTS_IN_TILE<OperandA>; };
    tabulate_task(shape, task, thread, tables);
    sync_block();

    const LoaderOfA load_a = {task.a, tables.operands.a_rows, shape.depth, thread};
    const LoaderOfB load_b = {task.b, tables.operands.b_columns, shape.depth, thread};
    const bool all_rows = is_whole(shape.rows, task.first_row, TILE_ROWS);
    const bool all_columns = is_whole(shape.columns, task.first_column, TILE_COLUMNS);
    LoaderOfA::Held held_a[LoaderOfA::COPIES];
    LoaderOfB::Held held_b[LoaderOfB::COPIES];

    const auto start_copies = [&](int step, int stage) {
        if (step >= task.steps) return;
        const int slot = (unsigned)step % (2 * HALF_RING);
        const bool all_depth = is_whole(shape.depth, task.first_depth + (Index)step * TILE_DEPTH, TILE_DEPTH);
        load_a.start(0, !(all_rows && all_depth), tables.operands.a_depth[slot], tile_of_a(stage), held_a);
        load_b.start(0, !(all_columns && all_depth), tables.operands.b_depth[slot], tile_of_b(stage), held_b);
        if (slot % HALF_RING == 0)
            tabulate_depth<THREADS>(shape, task, step + HALF_RING, thread, tables.operands);
    };
    const auto finish_copies = [&](int step, int stage) {
        if (step < task.steps) {
            load_a.finish(0, tile_of_a(stage), held_a);
            load_b.finish(0, tile_of_b(stage), held_b);
        }
        commit_copies();
    };
    const auto read = [&](int stage, int slice, FragmentsOfA &a, FragmentsOfB &b) {
        read_slice<OperandA, A>(tile_of_a(stage), warp_row, slice, lane, call.conjugates[A], a);
        read_slice<OperandB, B>(tile_of_b(stage), warp_column, slice, lane, call.conjugates[B], b);
    };

    KEEP_LOOP for (int step = 0; step < STAGES - 1; step++) {
        start_copies(step, step);
        finish_copies(step, step);
    }
    wait_for_copies<STAGES - 2>();
    sync_block();

    Accumulator sums[THREAD_ROWS][THREAD_COLUMNS] = {};
    FragmentsOfA a, next_a;
    FragmentsOfB b, next_b;
    read(0, 0, a, b);
    KEEP_LOOP for (int step = 0, stage = 0, free_stage = STAGES - 1; step < task.steps; step++) {
        start_copies(step + STAGES - 1, free_stage);
        UNROLL for (int slice = 1; slice < TILE_DEPTH / SLICE_DEPTH; slice++) {
            read(stage, slice, next_a, next_b);
            multiply_slice(a, b, sums);
            a = next_a, b = next_b;
        }
        finish_copies(step + STAGES - 1, free_stage);
        wait_for_copies<STAGES - 2>();
        sync_block();

        free_stage = stage;
        stage = stage + 1 == STAGES ? 0 : stage + 1;
        if (step + 1 < task.steps) read(stage, 0, next_a, next_b);
        multiply_slice(a, b, sums);
        a = next_a, b = next_b;
    }

    Staged *staging = (Staged *)workspace;
    stage_sums<THREAD_COLUMNS>(shape, call, sums, 0, warp_row, warp_column, lane, staging);
    sync_block();
    write_results<TILE_ROWS, TILE_COLUMNS, THREADS>(shape, call, task, staging, tables.c_rows,
                                                    tables.c_columns, thread);
}
