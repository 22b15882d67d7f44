/* Hopper's kernel: resident blocks work through the tiles, with a job for each warpgroup.
 *
 * Producers fill a ring of stages, through the copy engine where a tile is made of boxes and else
 * vector by vector. Consumers each multiply 64 rows, and store them while the ring refills. */
#include "hopper_hardware.cuh"
#include "load.cuh"
#include "store.cuh"

static_assert(INSTRUCTION == Instruction::WGMMA && TILE_DEPTH == 64);

constexpr int WARPGROUP = 128, BOX = 64, CONSUMERS = TILE_ROWS / BOX;
constexpr int PRODUCER_THREADS = THREADS - CONSUMERS * WARPGROUP;
constexpr int PRODUCER_TEAM = 1, FIRST_CONSUMER_TEAM = 2;

template <Copy COPY> constexpr bool ANY_COPY_IS = OperandA::COPY == COPY || OperandB::COPY == COPY;
constexpr bool THREADS_COPY = OperandA::COPY != Copy::BOXES || OperandB::COPY != Copy::BOXES;

template <class Operand>
constexpr int BYTES_IN_BOXES =
    Operand::COPY == Copy::BOXES ? Operand::ROWS * BOX * sizeof(Element) : 0;

/* A thread announces a stage this many steps after it started copying to it. */
constexpr int LAG = ANY_COPY_IS<Copy::ASYNC> ? STAGES / 2 : 0;
static_assert(LAG <= STAGES - 2, "a consumer frees a stage only once it has the next");

struct ResultTables {
    PlaceInC rows[BOX], columns[TILE_COLUMNS];
};

/* The staged results follow. Swizzling needs the stages to start on a multiple of 1024 bytes. */
struct alignas(16) Shared {
    Element stages[STAGES][STAGE_ELEMENTS];
    Barrier full[STAGES], empty[STAGES];
    ResultTables results[CONSUMERS];
    OperandTables operands;
};

/* A position in the ring of stages, and whether its lap is odd. */
struct Turn {
    int stage = 0, parity = 0;

    DEVICE void advance() {
        if (++stage == STAGES) stage = 0, parity ^= 1;
    }
};

/* A tensor map's dimensions are the lowest digits of the rows and of the depth, with the contiguous
 * one first; then the rest of the rows, the rest of the depth, and the batch. */
template <class Operand>
DEVICE void copy_boxes(const Shape &shape, const Side &side, const TensorMap &map, int first_row,
                       int first_depth, int batch, Element *tile, Barrier *full) {
    if constexpr (Operand::COPY == Copy::BOXES) {
        const auto k = divide(first_depth, shape.digits[shape.depth.group.first_digit].radix);
        UNROLL for (int box = 0; box < Operand::ROWS / BOX; box++) {
            const auto row =
                divide(first_row + box * BOX, shape.digits[side.group.first_digit].radix);
            const int at[5] = {Operand::K_MAJOR ? k.remainder : row.remainder,
                               Operand::K_MAJOR ? row.remainder : k.remainder, row.quotient,
                               k.quotient, batch};
            copy_box(tile + box * BOX * BOX, &map, at, full);
        }
    }
}

template <class Operand, class Place>
DEVICE void copy_vectors(const Shape &shape, const Task &task, const typename Operand::Type *data,
                         const Place *rows, const Place *depth, bool holes, unsigned member,
                         Element *tile) {
    if constexpr (Operand::COPY != Copy::BOXES) {
        using Copier = Loader<Operand, PRODUCER_THREADS>;
        const Copier loader = {shape, task, data, rows, member};
        typename Copier::Held held[Operand::AT_ONCE];
        KEEP_LOOP for (int first = 0; first < Copier::COPIES; first += Operand::AT_ONCE) {
            if (holes) loader.template start<true>(first, depth, tile, held);
            else loader.template start<false>(first, depth, tile, held);
            loader.finish(first, depth, tile, held);
        }
    }
}

DEVICE void tabulate_operands(const Shape &shape, const Task &task, int member,
                              OperandTables &tables) {
    sync_team<PRODUCER_THREADS>(PRODUCER_TEAM);
    KEEP_LOOP for (int i = member; i < TILE_ROWS; i += PRODUCER_THREADS) {
        tabulate<PlaceInA, PlaceInC>(shape, shape.rows, task.first_row, i, tables.a_rows, nullptr);
    }
    KEEP_LOOP for (int i = member; i < TILE_COLUMNS; i += PRODUCER_THREADS) {
        tabulate<PlaceInB, PlaceInC>(shape, shape.columns, task.first_column, i, tables.b_columns,
                                     nullptr);
    }
    tabulate_depth<PRODUCER_THREADS>(shape, task, 0, member, tables);
}

DEVICE void copy_step(const Shape &shape, const Task &task, int step, int member,
                      OperandTables &tables, Element *stage) {
    const int slot = (unsigned)step % (2 * HALF_RING);
    if (slot % HALF_RING == 0) {
        sync_team<PRODUCER_THREADS>(PRODUCER_TEAM);
        tabulate_depth<PRODUCER_THREADS>(shape, task, step + HALF_RING, member, tables);
    }
    const bool holes = has_holes(shape, task, step);
    copy_vectors<OperandA>(shape, task, task.a, tables.a_rows, tables.a_depth[slot], holes, member,
                           stage);
    copy_vectors<OperandB>(shape, task, task.b, tables.b_columns, tables.b_depth[slot], holes,
                           member, stage + ELEMENTS_IN_TILE<OperandA>);
    commit_copies();
}

DEVICE void produce(const Shape &shape, const Call &call, const TensorMap &a_map,
                    const TensorMap &b_map, int member, Shared &shared) {
    Turn turn, oldest;
    int unannounced = 0;
    const auto announce_oldest = [&] {
        publish_writes();
        arrive(&shared.full[oldest.stage]);
        oldest.advance(), unannounced--;
    };
    for (unsigned number = block_index(); number < shape.tasks; number += block_count()) {
        const Task task = task_at(number, shape, call);
        if constexpr (THREADS_COPY) tabulate_operands(shape, task, member, shared.operands);
        KEEP_LOOP for (int step = 0; step < task.steps; step++, turn.advance()) {
            Element *stage = shared.stages[turn.stage];
            Barrier *full = &shared.full[turn.stage];
            wait_for_phase(&shared.empty[turn.stage], turn.parity ^ 1);
            if (ANY_COPY_IS<Copy::BOXES> && member == 0) {
                const int depth = task.first_depth + step * TILE_DEPTH;
                arrive_expecting(full, BYTES_IN_BOXES<OperandA> + BYTES_IN_BOXES<OperandB>);
                copy_boxes<OperandA>(shape, shape.rows, a_map, task.first_row, depth, task.batch,
                                     stage, full);
                copy_boxes<OperandB>(shape, shape.columns, b_map, task.first_column, depth,
                                     task.batch, stage + ELEMENTS_IN_TILE<OperandA>, full);
            }
            if constexpr (THREADS_COPY) {
                copy_step(shape, task, step, member, shared.operands, stage);
                wait_for_copies<LAG>();
                if (++unannounced > LAG) announce_oldest();
            }
        }
    }
    wait_for_copies<0>();
    while (unannounced) announce_oldest();
}

/* The descriptor of a slice of 16 of the depth. Groups of 8 lines are 1024 bytes apart, boxes are
 * 8192, and the swizzle is of 128 bytes. */
template <class Operand> DEVICE unsigned long long describe(const Element *tile, int slice) {
    const unsigned address = shared_address(tile) + slice * (Operand::K_MAJOR ? 32 : 2048);
    const unsigned long long leading = Operand::K_MAJOR ? 0 : 8192, stride = 1024;
    return (address & 0x3ffff) >> 4 | leading >> 4 << 16 | stride >> 4 << 32 | 1ull << 62;
}

DEVICE void consume(const Shape &shape, const Call &call, int consumer, unsigned member,
                    Shared &shared) {
    const int team = FIRST_CONSUMER_TEAM + consumer;
    ResultTables &tables = shared.results[consumer];
    Staged *staging = (Staged *)(&shared + 1) + consumer * BOX * (int)shape.staging_pitch;
    float sums[THREAD_ROWS][THREAD_COLUMNS];
    Turn turn;
    for (unsigned number = block_index(); number < shape.tasks; number += block_count()) {
        const Task task = task_at(number, shape, call);
        if (member < BOX) {
            tabulate<PlaceInA, PlaceInC>(shape, shape.rows, task.first_row + consumer * BOX, member,
                                         nullptr, tables.rows);
        }
        KEEP_LOOP for (int i = member; i < TILE_COLUMNS; i += WARPGROUP) {
            tabulate<PlaceInB, PlaceInC>(shape, shape.columns, task.first_column, i, nullptr,
                                         tables.columns);
        }

        int last_stage = 0;
        KEEP_LOOP for (int step = 0; step < task.steps; step++, turn.advance()) {
            const Element *a = shared.stages[turn.stage] + consumer * BOX * BOX;
            const Element *b = shared.stages[turn.stage] + ELEMENTS_IN_TILE<OperandA>;
            wait_for_phase(&shared.full[turn.stage], turn.parity);
            begin_products();
            UNROLL for (int slice = 0; slice < TILE_DEPTH / SLICE_DEPTH; slice++) {
                wgmma<TILE_COLUMNS, !OperandA::K_MAJOR, !OperandB::K_MAJOR>(
                    Element{}, sums, describe<OperandA>(a, slice), describe<OperandB>(b, slice),
                    step | slice);
            }
            commit_products();
            wait_for_products<1>();
            if (step && member % 32 == 0) arrive(&shared.empty[last_stage]);
            last_stage = turn.stage;
        }
        wait_for_products<0>();
        UNROLL for (int j = 0; j < THREAD_COLUMNS; j++) pin(sums[0][j]), pin(sums[1][j]);
        if (member % 32 == 0) arrive(&shared.empty[last_stage]);

        UNROLL for (int first = 0; first < TILE_COLUMNS; first += STAGED_COLUMNS) {
            stage_sums<STAGED_COLUMNS / 4>(shape, call, sums, first / 4, member / 32 * WARP_ROWS, 0,
                                           member % 32, staging);
            sync_team<WARPGROUP>(team);
            write_results<BOX, STAGED_COLUMNS, WARPGROUP>(shape, call, task, staging, tables.rows,
                                                          tables.columns + first, member);
            sync_team<WARPGROUP>(team);
        }
    }
}

ENTRY void LAUNCH_BOUNDS(THREADS, 1)
    hopper(const Call call, const __grid_constant__ ShapeArgument given,
           const __grid_constant__ TensorMap a_map, const __grid_constant__ TensorMap b_map) {
    const Shape &shape = shape_from(given);
    Shared &shared = *(Shared *)(shared_memory() + (0u - shared_address(shared_memory())) % 1024);
    const unsigned thread = thread_index();
    if (thread == 0) {
        for (int stage = 0; stage < STAGES; stage++) {
            init_barrier(&shared.full[stage],
                         ANY_COPY_IS<Copy::BOXES> + THREADS_COPY * PRODUCER_THREADS);
            init_barrier(&shared.empty[stage], CONSUMERS * WARPGROUP / 32);
        }
        publish_writes();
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
