/* The tiled kernel: a block computes one tile of the result.
 *
 * Operands flow through a pipeline of stages in shared memory, with a step of K in each. A warp
 * reads each slice of a step while it multiplies the one before, across the barrier between steps
 * too. A kernel with one stage takes all of K in one step. */
#include "tiled/multiply.cuh"

struct alignas(16) Tables {
    OperandTables operands;
    EntryOfC c_rows[TILE_ROWS], c_columns[TILE_COLUMNS];
};

static constexpr int WARP_LANES = LANES_DOWN * LANES_ACROSS;
static constexpr int STEPS_AHEAD = STAGES > 1 ? STAGES - 1 : 1;

/* AMD's copies all pass through registers, so they start a slice sooner, to have a whole step. */
static constexpr bool STARTS_EARLY = STAGES > 1 && INSTRUCTION == Instruction::MFMA;

static constexpr bool HOLDS_COPIES = OperandA::COPY != Copy::ASYNC || OperandB::COPY != Copy::ASYNC;
static_assert(TABLE_STEPS >= STAGES, "a barrier must come between filling a half and using it");

using LoaderOfA = Loader<OperandA, THREADS>;
using LoaderOfB = Loader<OperandB, THREADS>;

static DEVICE void tabulate_task(const Shape &shape, const Task &task, int thread, Tables &tables) {
    KEEP_LOOP for (int i = thread; i < TILE_ROWS + TILE_COLUMNS; i += THREADS) {
        if (i < TILE_ROWS) {
            tabulate(shape, shape.rows, task.first_row, i, tables.operands.a_rows, tables.c_rows);
        } else {
            tabulate(shape, shape.columns, task.first_column, i - TILE_ROWS,
                     tables.operands.b_columns, tables.c_columns);
        }
    }
    /* K is tabulated from the other end, since the last threads have had the least to do. */
    tabulate_k<THREADS>(shape, task, 0, THREADS - 1 - thread, tables.operands);
}

template <class Given> static DEVICE void run(const Call &call, const Given &given) {
    const Shape &shape = given;
    const Task task = task_at(block_index(), shape, call);
    const unsigned thread = thread_index();
    const int lane = thread % WARP_LANES, warp = thread / WARP_LANES;
    const int warp_row = warp % (TILE_ROWS / WARP_ROWS) * WARP_ROWS;
    const int warp_column = warp / (TILE_ROWS / WARP_ROWS) * WARP_COLUMNS;

    /* The stages' memory serves afterwards to stage the results. */
    Tables &tables = *(Tables *)shared_memory();
    char *workspace = shared_memory() + sizeof(Tables);
    const auto tile_of_a = [&](int stage) { return (Element *)workspace + stage * STAGE_ELEMENTS; };
    const auto tile_of_b = [&](int stage) { return tile_of_a(stage) + ELEMENTS_IN_TILE<OperandA>; };
    tabulate_task(shape, task, thread, tables);
    sync_block();

    const LoaderOfA load_a = {shape, task, task.a, tables.operands.a_rows, thread};
    const LoaderOfB load_b = {shape, task, task.b, tables.operands.b_columns, thread};
    typename LoaderOfA::Held held_a[LoaderOfA::COPIES];
    typename LoaderOfB::Held held_b[LoaderOfB::COPIES];

    const auto start_copies = [&](int step, int stage) {
        if (step >= task.steps) return;
        const int table_step = (unsigned)step % (2 * TABLE_STEPS);
        const EntryOfA *a_k = tables.operands.a_k[table_step];
        const EntryOfB *b_k = tables.operands.b_k[table_step];
        if (needs_predicates(shape, task, step)) {
            keep_branch();
            load_a.template start<true>(0, a_k, tile_of_a(stage), held_a);
            load_b.template start<true>(0, b_k, tile_of_b(stage), held_b);
        } else {
            load_a.template start<false>(0, a_k, tile_of_a(stage), held_a);
            load_b.template start<false>(0, b_k, tile_of_b(stage), held_b);
        }
        if (STAGES > 1 && table_step % TABLE_STEPS == 0)
            tabulate_k<THREADS>(shape, task, step + TABLE_STEPS, thread, tables.operands);
    };
    const auto finish_copies = [&](int step, int stage) {
        if (HOLDS_COPIES && step < task.steps) {
            const int table_step = (unsigned)step % (2 * TABLE_STEPS);
            load_a.finish(0, tables.operands.a_k[table_step], tile_of_a(stage), held_a);
            load_b.finish(0, tables.operands.b_k[table_step], tile_of_b(stage), held_b);
        }
        commit_copies();
    };
    const auto read = [&](int stage, int slice, FragmentsOfA &a, FragmentsOfB &b) {
        read_slice<OperandA, A>(tile_of_a(stage), warp_row, slice, lane, call.conjugates[A], a);
        read_slice<OperandB, B>(tile_of_b(stage), warp_column, slice, lane, call.conjugates[B], b);
    };

    KEEP_LOOP for (int step = 0; step < STEPS_AHEAD; step++) {
        start_copies(step, step);
        finish_copies(step, step);
    }
    wait_for_copies<STEPS_AHEAD - 1>();
    sync_block();

    Sums sums = {};
    FragmentsOfA a, next_a;
    FragmentsOfB b, next_b;
    const auto read_and_multiply = [&](int stage, int slice) {
        read(stage, slice, next_a, next_b);
        multiply_slice(a, b, sums);
        a = next_a, b = next_b;
    };
    if constexpr (STARTS_EARLY) start_copies(STEPS_AHEAD, STEPS_AHEAD);
    read(0, 0, a, b);
    const int steps = STAGES > 1 ? task.steps : 1;
    [[maybe_unused]] int free_stage = STEPS_AHEAD;
    KEEP_LOOP for (int step = 0, stage = 0;;) {
        if constexpr (STAGES > 1 && !STARTS_EARLY) start_copies(step + STEPS_AHEAD, free_stage);
        UNROLL for (int slice = 1; slice < TILE_K / SLICE_K; slice++) {
            read_and_multiply(stage, slice);
        }
        if constexpr (STAGES > 1) {
            finish_copies(step + STEPS_AHEAD, free_stage);
            wait_for_copies<STEPS_AHEAD - 1>();
            sync_block();
        }
        if constexpr (STARTS_EARLY) start_copies(step + 1 + STEPS_AHEAD, stage);
        /* The last step reads its own stage again, since a branch here would cost registers. */
        free_stage = stage;
        if (step + 1 < steps) stage = stage + 1 == STAGES ? 0 : stage + 1;
        read_and_multiply(stage, 0);
        if (++step == steps) break;
    }

    /* Where shared memory cannot hold the whole tile, the warps take turns by their columns. */
    Staged *staging = (Staged *)workspace;
    KEEP_LOOP for (int first = 0; first < TILE_COLUMNS; first += STAGED_COLUMNS) {
        const unsigned column = warp_column - first;
        sync_block();
        if (STAGED_COLUMNS == TILE_COLUMNS || column < STAGED_COLUMNS)
            stage_sums(shape, call, sums, warp_row, column, lane, staging);
        sync_block();
        write_results<TILE_ROWS, STAGED_COLUMNS, THREADS>(shape, call, task, staging, tables.c_rows,
                                                          tables.c_columns + first, thread);
    }
}
