/* Hopper's kernel is persistent and warp-specialised: its blocks work through the tiles.
 *
 * Producer warpgroups fill a pipeline of stages, by TMA where boxes make up a tile and otherwise
 * vector by vector. Consumers each multiply 64 rows, and store them while the pipeline refills. */
#include "kernels/load.cuh"
#include "kernels/store.cuh"

static_assert(INSTRUCTION == Instruction::WGMMA && TILE_K == 64);

static constexpr int WARPGROUP = 128, BOX = 64, CONSUMERS = TILE_ROWS / BOX;
static constexpr int PRODUCER_THREADS = THREADS - CONSUMERS * WARPGROUP;
static constexpr int PRODUCER_BARRIER = 1, FIRST_CONSUMER_BARRIER = 2;

static constexpr bool USES_TMA = OperandA::COPY == Copy::TMA || OperandB::COPY == Copy::TMA;
static constexpr bool USES_ASYNC = OperandA::COPY == Copy::ASYNC || OperandB::COPY == Copy::ASYNC;
static constexpr bool THREADS_COPY = OperandA::COPY != Copy::TMA || OperandB::COPY != Copy::TMA;

template <class Operand>
static constexpr int TMA_BYTES =
    Operand::COPY == Copy::TMA ? Operand::ROWS * BOX * sizeof(Element) : 0;

/* A thread announces a stage this many steps after it started copying to it. */
static constexpr int LAG = USES_ASYNC ? STAGES / 2 : 0;
static_assert(LAG <= STAGES - 2, "a consumer frees a stage only once it has the next");

struct ResultTables {
    EntryOfC rows[BOX], columns[TILE_COLUMNS];
};

/* The staged results follow. Swizzling needs the stages to start on a multiple of 1024 bytes. */
struct alignas(16) Shared {
    Element stages[STAGES][STAGE_ELEMENTS];
    Barrier full[STAGES], empty[STAGES];
    ResultTables results[CONSUMERS];
    OperandTables operands;
};

/* A position in the pipeline is a stage, and the parity of its barriers' phase. */
struct PipelineState {
    int stage = 0, parity = 0;

    DEVICE void advance() {
        if (++stage == STAGES) stage = 0, parity ^= 1;
    }
};

/* A tensor map's dimensions are the lowest digits of the rows and of K, with the contiguous
 * one first; then the rest of the rows, the rest of K, and the batch. */
template <class Operand>
static DEVICE void copy_boxes(const Shape &shape, const Side &side, const TensorMap &map,
                              int first_row, int first_k, int batch, Element *tile, Barrier *full) {
    if constexpr (Operand::COPY == Copy::TMA) {
        const auto k = divide(first_k, shape.digits[shape.k.group.first_digit].radix);
        UNROLL for (int box = 0; box < Operand::ROWS / BOX; box++) {
            const auto row =
                divide(first_row + box * BOX, shape.digits[side.group.first_digit].radix);
            const int at[5] = {Operand::K_MAJOR ? k.rem : row.rem,
                               Operand::K_MAJOR ? row.rem : k.rem, row.quot, k.quot, batch};
            tma_load(tile + box * BOX * BOX, &map, at, full);
        }
    }
}

template <class Operand, class Entry>
static DEVICE void copy_vectors(const Shape &shape, const Task &task,
                                const typename Operand::Type *data, const Entry *rows,
                                const Entry *k_table, bool is_predicated, unsigned thread,
                                Element *tile) {
    if constexpr (Operand::COPY != Copy::TMA) {
        using Copier = Loader<Operand, PRODUCER_THREADS>;
        const Copier loader = {shape, task, data, rows, thread};
        typename Copier::Held held[Operand::AT_ONCE];
        KEEP_LOOP for (int first = 0; first < Copier::COPIES; first += Operand::AT_ONCE) {
            if (is_predicated) loader.template start<true>(first, k_table, tile, held);
            else loader.template start<false>(first, k_table, tile, held);
            loader.finish(first, k_table, tile, held);
        }
    }
}

static DEVICE void tabulate_operands(const Shape &shape, const Task &task, int thread,
                                     OperandTables &tables) {
    sync_named<PRODUCER_THREADS>(PRODUCER_BARRIER);
    KEEP_LOOP for (int i = thread; i < TILE_ROWS; i += PRODUCER_THREADS) {
        tabulate<EntryOfA, EntryOfC>(shape, shape.rows, task.first_row, i, tables.a_rows, nullptr);
    }
    KEEP_LOOP for (int i = thread; i < TILE_COLUMNS; i += PRODUCER_THREADS) {
        tabulate<EntryOfB, EntryOfC>(shape, shape.columns, task.first_column, i, tables.b_columns,
                                     nullptr);
    }
    tabulate_k<PRODUCER_THREADS>(shape, task, 0, thread, tables);
}

static DEVICE void copy_step(const Shape &shape, const Task &task, int step, int thread,
                             OperandTables &tables, Element *stage) {
    const int table_step = (unsigned)step % (2 * TABLE_STEPS);
    if (table_step % TABLE_STEPS == 0) {
        sync_named<PRODUCER_THREADS>(PRODUCER_BARRIER);
        tabulate_k<PRODUCER_THREADS>(shape, task, step + TABLE_STEPS, thread, tables);
    }
    const bool is_predicated = needs_predicates(shape, task, step);
    copy_vectors<OperandA>(shape, task, task.a, tables.a_rows, tables.a_k[table_step],
                           is_predicated, thread, stage);
    copy_vectors<OperandB>(shape, task, task.b, tables.b_columns, tables.b_k[table_step],
                           is_predicated, thread, stage + ELEMENTS_IN_TILE<OperandA>);
    commit_copies();
}

static DEVICE void produce(const Shape &shape, const Call &call, const TensorMap &a_map,
                           const TensorMap &b_map, int thread, Shared &shared) {
    PipelineState state;
    [[maybe_unused]] PipelineState oldest;
    [[maybe_unused]] int unannounced = 0;
    [[maybe_unused]] const auto announce_oldest = [&] {
        fence_async_proxy();
        arrive(&shared.full[oldest.stage]);
        oldest.advance(), unannounced--;
    };
    for (unsigned number = block_index(); number < shape.tasks; number += block_count()) {
        const Task task = task_at(number, shape, call);
        if constexpr (THREADS_COPY) tabulate_operands(shape, task, thread, shared.operands);
        KEEP_LOOP for (int step = 0; step < task.steps; step++, state.advance()) {
            Element *stage = shared.stages[state.stage];
            Barrier *full = &shared.full[state.stage];
            wait_for_phase(&shared.empty[state.stage], state.parity ^ 1);
            if (USES_TMA && thread == 0) {
                const int first_k = task.first_k + step * TILE_K;
                arrive_expecting(full, TMA_BYTES<OperandA> + TMA_BYTES<OperandB>);
                copy_boxes<OperandA>(shape, shape.rows, a_map, task.first_row, first_k, task.batch,
                                     stage, full);
                copy_boxes<OperandB>(shape, shape.columns, b_map, task.first_column, first_k,
                                     task.batch, stage + ELEMENTS_IN_TILE<OperandA>, full);
            }
            if constexpr (THREADS_COPY) {
                copy_step(shape, task, step, thread, shared.operands, stage);
                wait_for_copies<LAG>();
                if (++unannounced > LAG) announce_oldest();
            }
        }
    }
    wait_for_copies<0>();
    if constexpr (THREADS_COPY) {
        while (unannounced) announce_oldest();
    }
}

/* Returns wgmma's descriptor of a slice of 16 values of K. Groups of 8 lines are 1024 bytes apart,
 * boxes are 8192, and the swizzle is of 128 bytes. */
template <class Operand> static DEVICE unsigned long long describe(const Element *tile, int slice) {
    const unsigned address = shared_address(tile) + slice * (Operand::K_MAJOR ? 32 : 2048);
    const unsigned long long leading = Operand::K_MAJOR ? 0 : 8192, stride = 1024;
    return (address & 0x3ffff) >> 4 | leading >> 4 << 16 | stride >> 4 << 32 | 1ull << 62;
}

static DEVICE void consume(const Shape &shape, const Call &call, int consumer, unsigned thread,
                           Shared &shared) {
    const int barrier = FIRST_CONSUMER_BARRIER + consumer;
    ResultTables &tables = shared.results[consumer];
    Staged *staging = (Staged *)(&shared + 1) + consumer * BOX * (int)shape.staging_pitch;
    float sums[THREAD_ROWS][THREAD_COLUMNS];
    PipelineState state;
    for (unsigned number = block_index(); number < shape.tasks; number += block_count()) {
        const Task task = task_at(number, shape, call);
        if (thread < BOX) {
            tabulate<EntryOfA, EntryOfC>(shape, shape.rows, task.first_row + consumer * BOX, thread,
                                         nullptr, tables.rows);
        }
        KEEP_LOOP for (int i = thread; i < TILE_COLUMNS; i += WARPGROUP) {
            tabulate<EntryOfB, EntryOfC>(shape, shape.columns, task.first_column, i, nullptr,
                                         tables.columns);
        }

        int last_stage = 0;
        KEEP_LOOP for (int step = 0; step < task.steps; step++, state.advance()) {
            const Element *a = shared.stages[state.stage] + consumer * BOX * BOX;
            const Element *b = shared.stages[state.stage] + ELEMENTS_IN_TILE<OperandA>;
            wait_for_phase(&shared.full[state.stage], state.parity);
            wgmma_fence();
            UNROLL for (int slice = 0; slice < TILE_K / SLICE_K; slice++) {
                wgmma<TILE_COLUMNS, !OperandA::K_MAJOR, !OperandB::K_MAJOR>(
                    Element{}, sums, describe<OperandA>(a, slice), describe<OperandB>(b, slice),
                    step | slice);
            }
            wgmma_commit();
            wgmma_wait<1>();
            if (step && thread % 32 == 0) arrive(&shared.empty[last_stage]);
            last_stage = state.stage;
        }
        wgmma_wait<0>();
        UNROLL for (int j = 0; j < THREAD_COLUMNS; j++) {
            fence_operand(sums[0][j]), fence_operand(sums[1][j]);
        }
        if (thread % 32 == 0) arrive(&shared.empty[last_stage]);

        UNROLL for (int first = 0; first < TILE_COLUMNS; first += STAGED_COLUMNS) {
            stage_sums<STAGED_COLUMNS / 4>(shape, call, sums, first / 4, thread / 32 * WARP_ROWS, 0,
                                           thread % 32, staging);
            sync_named<WARPGROUP>(barrier);
            write_results<BOX, STAGED_COLUMNS, WARPGROUP>(shape, call, task, staging, tables.rows,
                                                          tables.columns + first, thread);
            sync_named<WARPGROUP>(barrier);
        }
    }
}

template <class Given>
static DEVICE void run(const Call &call, const Given &given, const TensorMap &a_map,
                       const TensorMap &b_map) {
    const Shape &shape = given;
    Shared &shared = *(Shared *)(shared_memory() + (0u - shared_address(shared_memory())) % 1024);
    const unsigned thread = thread_index();
    if (thread == 0) {
        for (int stage = 0; stage < STAGES; stage++) {
            init_barrier(&shared.full[stage], USES_TMA + THREADS_COPY * PRODUCER_THREADS);
            init_barrier(&shared.empty[stage], CONSUMERS * WARPGROUP / 32);
        }
        fence_async_proxy();
    }
    sync_block();

    if (thread < PRODUCER_THREADS) {
        if constexpr (PRODUCER_REGISTERS) shrink_registers<PRODUCER_REGISTERS>();
        if (THREADS_COPY || thread == 0) produce(shape, call, a_map, b_map, thread, shared);
    } else {
        if constexpr (CONSUMER_REGISTERS) grow_registers<CONSUMER_REGISTERS>();
        consume(shape, call, (thread - PRODUCER_THREADS) / WARPGROUP, thread % WARPGROUP, shared);
    }
}
