/* Hopper's kernel is persistent and warp-specialised: its blocks work through the tiles.
 *
 * Producer warpgroups fill a pipeline of stages, by TMA where boxes make up a tile and otherwise
 * vector by vector. Consumers multiply, and stage their results in boxes of 64 x 64. They write
 * the last boxes of a tile while the tensor cores work on the next. */
#include "hopper/products.cuh"
#include "kernels/store.cuh"

static_assert(INSTRUCTION == Instruction::WGMMA && TILE_K * sizeof(Element) == 128);

static constexpr int WARPGROUP = 128, BOX = 64, CONSUMERS = First::ROWS / BOX;
static constexpr int PRODUCER_THREADS = THREADS - CONSUMERS * WARPGROUP;
static constexpr int PRODUCER_BARRIER = 1, FIRST_CONSUMER_BARRIER = 2;

static constexpr bool USES_TMA = OperandA::COPY == Copy::TMA || OperandB::COPY == Copy::TMA;
static constexpr bool USES_ASYNC = OperandA::COPY == Copy::ASYNC || OperandB::COPY == Copy::ASYNC;
static constexpr bool THREADS_COPY = OperandA::COPY != Copy::TMA || OperandB::COPY != Copy::TMA;

template <class Operand>
static constexpr int TMA_BYTES =
    Operand::COPY == Copy::TMA ? Operand::ROWS * TILE_K * sizeof(Element) : 0;

/* A thread announces a stage this many steps after it started copying to it. */
static constexpr int LAG = USES_ASYNC ? STAGES / 2 : 0;
static_assert(LAG <= STAGES - 2, "a consumer frees a stage only once it has the next");

/* A consumer's part of a tile is a line of boxes, of which it has room to stage STAGED_BOXES. */
static constexpr int OWN_ROWS = GIVES_B_FIRST ? WIDTH : BOX,
                     OWN_COLUMNS = GIVES_B_FIRST ? BOX : WIDTH;
static constexpr int BOXES = WIDTH / BOX, FIRST_LATE_BOX = BOXES - STAGED_BOXES;

struct ResultTables {
    EntryOfC rows[OWN_ROWS], columns[OWN_COLUMNS];
};

/* The operands' tables follow, if threads copy, and then the staged results. Swizzling needs the
 * stages to start on a multiple of 1024 bytes. */
struct alignas(16) Shared {
    Element stages[STAGES][STAGE_ELEMENTS];
    Barrier full[STAGES], empty[STAGES];
    ResultTables results[CONSUMERS];
};
static constexpr int TABLE_BYTES = THREADS_COPY ? sizeof(OperandTables) : 0;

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
        constexpr int BOX_ROWS = Operand::K_MAJOR ? BOX : TILE_K;
        UNROLL for (int first = 0; first < Operand::ROWS; first += BOX_ROWS) {
            const auto row = divide(first_row + first, shape.digits[side.group.first_digit].radix);
            const int at[5] = {Operand::K_MAJOR ? k.rem : row.rem,
                               Operand::K_MAJOR ? row.rem : k.rem, row.quot, k.quot, batch};
            tma_load(tile + first * TILE_K, &map, at, full);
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

/* wgmma would truncate float32 to TF32. TMA rounds what it copies, and so does each thread. */
template <class Operand, class T> static DEVICE void round_copies(T *tile, unsigned thread) {
    if constexpr (Operand::K_MAJOR && Operand::COPY != Copy::TMA) {
        constexpr int VECTOR = Operand::VECTOR, LANES = Operand::LANES;
        T *own = tile + offset_in_tile<Operand>(thread / LANES, thread % LANES * VECTOR);
        UNROLL_BY(4) for (int row = 0; row < Operand::ROWS; row += PRODUCER_THREADS / LANES) {
            Vector<T, VECTOR> values = load<VECTOR>(own + row * TILE_K);
            UNROLL for (int v = 0; v < VECTOR; v++) values.at[v] = round_to_tf32(values.at[v]);
            store(own + row * TILE_K, values);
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
                           is_predicated, thread, tile_in<OperandB>(stage));
    commit_copies();
}

static DEVICE void produce(const Shape &shape, const Call &call, const TensorMap &a_map,
                           const TensorMap &b_map, int thread, Shared &shared) {
    PipelineState state;
    [[maybe_unused]] PipelineState oldest;
    [[maybe_unused]] int unannounced = 0;
    [[maybe_unused]] OperandTables *tables = (OperandTables *)(&shared + 1);
    [[maybe_unused]] const auto announce_oldest = [&] {
        if constexpr (sizeof(Element) == 4) {
            round_copies<OperandA>(shared.stages[oldest.stage], thread);
            round_copies<OperandB>(tile_in<OperandB>(shared.stages[oldest.stage]), thread);
        }
        fence_async_proxy();
        arrive(&shared.full[oldest.stage]);
        oldest.advance(), unannounced--;
    };
    for (unsigned number = block_index(); number < shape.tasks; number += block_count()) {
        const Task task = task_at(number, shape, call);
        if constexpr (THREADS_COPY) tabulate_operands(shape, task, thread, *tables);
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
                                     task.batch, tile_in<OperandB>(stage), full);
            }
            if constexpr (THREADS_COPY) {
                copy_step(shape, task, step, thread, *tables, stage);
                wait_for_copies<LAG>();
                if (++unannounced > LAG) announce_oldest();
            }
        }
    }
    if constexpr (THREADS_COPY) {
        wait_for_copies<0>();
        while (unannounced) announce_oldest();
    }
}

static DEVICE void tabulate_results(const Shape &shape, const Task &task, int consumer, int thread,
                                    ResultTables &tables) {
    const Index first_row = task.first_row + (GIVES_B_FIRST ? 0 : consumer * BOX);
    const Index first_column = task.first_column + (GIVES_B_FIRST ? consumer * BOX : 0);
    KEEP_LOOP for (int i = thread; i < OWN_ROWS; i += WARPGROUP) {
        tabulate<EntryOfA, EntryOfC>(shape, shape.rows, first_row, i, nullptr, tables.rows);
    }
    KEEP_LOOP for (int i = thread; i < OWN_COLUMNS; i += WARPGROUP) {
        tabulate<EntryOfB, EntryOfC>(shape, shape.columns, first_column, i, nullptr,
                                     tables.columns);
    }
}

static DEVICE void stage_box(const Shape &shape, const Call &call, const Sums &sums, int box,
                             unsigned thread, Staged *staging) {
    Accumulator own[THREAD_ROWS][THREAD_COLUMNS];
    UNROLL for (int at = 0; at < BOX / 2; at++) {
        const int i = at % 2, j = at / 2;
        own[GIVES_B_FIRST ? j : i][GIVES_B_FIRST ? i : j] = sums[i][box * BOX / 4 + j];
    }
    stage_sums(shape, call, own, GIVES_B_FIRST ? 0 : own_row(thread),
               GIVES_B_FIRST ? own_row(thread) : 0, thread % 4, staging);
}

static DEVICE void consume(const Shape &shape, const Call &call, int consumer, unsigned thread,
                           Shared &shared) {
    const int barrier = FIRST_CONSUMER_BARRIER + consumer;
    ResultTables &tables = shared.results[consumer];
    Staged *staging = (Staged *)((char *)(&shared + 1) + TABLE_BYTES);
    const auto staging_of = [&](int box) {
        const int place = consumer * STAGED_BOXES + larger(box - FIRST_LATE_BOX, 0);
        return staging + place * BOX * (int)shape.staging_pitch;
    };
    Task staged = {}; /* The tables and the staged boxes are this task's. */
    int unwritten = BOXES;
    const auto write_boxes_before = [&](int end) {
        KEEP_LOOP for (; unwritten < end; unwritten++) {
            staged.c = as_base(staged.c); /* The compiler forgets that it is in global memory. */
            write_results<BOX, BOX, WARPGROUP>(
                shape, call, staged, staging_of(unwritten),
                tables.rows + (GIVES_B_FIRST ? unwritten * BOX : 0),
                tables.columns + (GIVES_B_FIRST ? 0 : unwritten * BOX), thread);
        }
    };

    Sums sums;
    unsigned fragments[SLICES][4];
    PipelineState state;
    for (unsigned number = block_index(); number < shape.tasks; number += block_count()) {
        const Task task = task_at(number, shape, call);
        int last_stage = 0;
        KEEP_LOOP for (int step = 0; step < task.steps; step++, state.advance()) {
            if constexpr (FIRST_IN_REGISTERS) {
                /* The fragments are in use until then. Another consumer's products fill the gap. */
                wgmma_wait<0>();
                if (step && thread % 32 == 0) arrive(&shared.empty[last_stage]);
            }
            wait_for_phase(&shared.full[state.stage], state.parity);
            start_products(shared.stages[state.stage], consumer * BOX, thread, step, fragments,
                           sums);
            if constexpr (!FIRST_IN_REGISTERS) {
                wgmma_wait<1>();
                if (step && thread % 32 == 0) arrive(&shared.empty[last_stage]);
            }
            last_stage = state.stage;
            write_boxes_before(step + 1 < task.steps ? smaller(unwritten + 1, BOXES) : BOXES);
        }
        sync_named<WARPGROUP>(barrier);
        staged = task, unwritten = 0;
        /* Fragments, or a third consumer, leave no registers for offsets between tiles. */
        const unsigned own = FIRST_IN_REGISTERS || CONSUMERS > 2 ? opaque(thread) : thread;
        tabulate_results(shape, task, consumer, own, tables);

        wgmma_wait<0>();
        UNROLL for (int j = 0; j < WIDTH / 4; j++) {
            fence_operand(sums[0][j]), fence_operand(sums[1][j]);
        }
        if (thread % 32 == 0) arrive(&shared.empty[last_stage]);
        UNROLL for (int box = 0; box < BOXES; box++) {
            stage_box(shape, call, sums, box, own, staging_of(box));
            if (box >= FIRST_LATE_BOX) continue;
            sync_named<WARPGROUP>(barrier);
            write_boxes_before(box + 1);
            sync_named<WARPGROUP>(barrier);
        }
        sync_named<WARPGROUP>(barrier);
    }
    write_boxes_before(BOXES);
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
