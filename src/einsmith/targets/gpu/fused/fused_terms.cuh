/* The fused kernel's main loop multiplies its terms, a step of K at a time.
 *
 * While the terms of one group are multiplied, their sums are in registers, as that group's matrix
 * instructions want them. They are then added to a tile in shared memory, which regroups them. */
#include "fused/points.cuh"

static constexpr int TILE_K = 16, SLICE_K = 8;

/* A stage has A's rows and then B's. The swizzle keeps banks apart along rows and along K.
 */
static DEVICE int offset_in_stage(int row, int k) {
    return row * TILE_K + (k ^ (row % 4 * 4 + row / 4 % 4));
}

struct KStep {
    int term; /* TERMS after the last */
    Index first, outer;
};

/* Returns the first step of the first term from this one on that has its operands. */
static DEVICE KStep first_step(const Call &call, int term) {
    for_each<TERMS>([&](auto n) {
        using Own = Term<decltype(n)::VALUE>;
        term += term == decltype(n)::VALUE
            && !(is_present<typename Own::A>(call) && is_present<typename Own::B>(call));
    });
    return {term, 0, 0};
}

static DEVICE KStep step_after(KStep step, const Call &call, const Shape &shape) {
    const TermK &term_k = shape.k_of_terms[step.term];
    if (step.first + TILE_K < term_k.extents[0])
        return {step.term, step.first + TILE_K, step.outer};
    Index outer_steps = 1;
    UNROLL for (int i = 1; i < K_RANK; i++) outer_steps *= term_k.extents[i];
    return step.outer + 1 < outer_steps ? KStep{step.term, 0, step.outer + 1}
                                        : first_step(call, step.term + 1);
}

/* Threads take the operand's elements in its own order. `Codes` and `Offsets` say which those are.
 */
template <class Of, class Codes, class Offsets>
static DEVICE void copy_operand(const Call &call, const Shape &shape, const Tile &tile,
                                const KStep &step, const TermK &term_k, int operand,
                                unsigned thread, Sum *stage) {
    constexpr int COUNT = 1 << Codes::BITS;
    if (COUNT < THREADS && thread >= COUNT) return;
    const unsigned mine = Codes::of(thread), my_offset = Offsets::of(thread);
    const unsigned last = tile.last
        | (unsigned)smaller<Index>(TILE_K - 1, term_k.extents[0] - 1 - step.first)
            << shift_of(K_FIELD);
    if constexpr (Of::AT < 0) {
        stage[my_offset] = constant<Sum>(is_inside(mine, last), 0);
    } else {
        const auto &strides = term_k.strides[operand];
        Index point[RANK], rest = step.outer;
        UNROLL for (int d = 0; d < RANK; d++) point[d] = tile.start[d] + coordinate(mine, d);
        Index first =
            offset_at<Of>(shape, point) + (step.first + coordinate(mine, K_FIELD)) * strides[0];
        UNROLL for (int i = 1; i < K_RANK; i++) {
            first += rest % term_k.extents[i] * strides[i];
            rest /= term_k.extents[i];
        }
        const auto *data = (const typename Of::Type *)call.tensors[Of::AT];
        UNROLL for (int i = 0; i < COUNT; i += THREADS) {
            const unsigned code = Codes::of(i);
            UNROLL for (int d = 0; d < RANK; d++) point[d] = coordinate(code, d);
            const bool exists = is_inside(mine | code, last);
            const auto *from = data
                + (exists ? first + offset_at<Of>(shape, point)
                           + coordinate(code, K_FIELD) * strides[0]
                          : 0);
            Sum *to = stage + (my_offset ^ Offsets::of(i));
            if constexpr (COPIES_ASYNC && is_same<typename Of::Type, Sum> && sizeof(Sum) >= 4)
                copy_async<sizeof(Sum)>(to, from, exists * sizeof(Sum));
            else *to = exists ? convert<Sum>(*from) : Sum{};
        }
    }
}

/* A step's product needs to know this much of what was fetched. */
struct Fetched {
    int group, k_count;
    Sum scale;
};

static DEVICE Fetched fetch(const Call &call, const Shape &shape, const Tile &tile,
                            const KStep &step, unsigned thread, Sum *stage) {
    Fetched fetched = {-1, 0, {}};
    for_each<TERMS>([&](auto n) {
        using Own = Term<decltype(n)::VALUE>;
        if (step.term != decltype(n)::VALUE) return;
        const TermK &term_k = shape.k_of_terms[decltype(n)::VALUE];
        copy_operand<typename Own::A, typename Own::CodesOfA, typename Own::OffsetsOfA>(
            call, shape, tile, step, term_k, 0, thread, stage);
        copy_operand<typename Own::B, typename Own::CodesOfB, typename Own::OffsetsOfB>(
            call, shape, tile, step, term_k, 1, thread,
            stage + TermGroup<Own::GROUP>::ROWS * TILE_K);
        fetched = {Own::GROUP, (int)smaller<Index>(TILE_K, term_k.extents[0] - step.first),
                   Own::scale()};
    });
    commit_copies();
    return fetched;
}

/* A warp has blocks of 16 rows by 8 columns, laid out as `mma` has them. */
template <class Own> struct Warp {
    static constexpr int DOWN = Own::WARP_ROWS / 16, ACROSS = Own::WARP_COLUMNS / 8;
    static constexpr int WARPS_DOWN = Own::ROWS / Own::WARP_ROWS;
    int row, column; /* of its corner */

    DEVICE explicit Warp(unsigned thread)
        : row(thread / 32 % WARPS_DOWN * Own::WARP_ROWS),
          column(thread / 32 / WARPS_DOWN * Own::WARP_COLUMNS) {}
    DEVICE bool has_work() const { return column < Own::COLUMNS; }
};

template <class Own, class T>
static DEVICE void multiply_step(const Sum *stage, const Fetched &step, unsigned thread,
                                 T (&sums)[BLOCKS_IN_WARP][4]) {
    using Shape = Warp<Own>;
    const Shape warp(thread);
    if (!warp.has_work()) return;
    const int g = thread % 32 / 4, t = thread % 4;
    const Sum *a = stage + warp.row * TILE_K, *b = stage + Own::ROWS * TILE_K;
    if constexpr (INSTRUCTION == Instruction::MMA_FLOAT64) {
        KEEP_LOOP for (int k = t; k - t < step.k_count; k += SLICE_K) {
            /* The swizzle is linear, so a lane's reads differ from its first in a few fixed bits. */
            const auto read = [&](const Sum *first, int row, int rows_on, int k_on) {
                const int flips = offset_in_stage(rows_on, k_on) % TILE_K;
                const Sum *at = first + (offset_in_stage(row, k) ^ flips) + rows_on * TILE_K;
                return T(sizeof(Sum) == 8 ? read_together(at) : *at);
            };
            T columns[Shape::ACROSS][2];
            UNROLL for (int j = 0; j < 2 * Shape::ACROSS; j++) {
                columns[j / 2][j % 2] = read(b, warp.column + g, j / 2 * 8, j % 2 * 4) * step.scale;
            }
            UNROLL for (int i = 0; i < Shape::DOWN; i++) {
                T rows[4];
                UNROLL for (int v = 0; v < 4; v++) {
                    rows[v] = read(a, g, i * 16 + v % 2 * 8, v / 2 * 4);
                }
                UNROLL for (int j = 0; j < Shape::ACROSS; j++)
                    mma_f64(sums[i * Shape::ACROSS + j], rows, columns[j]);
            }
        }
    } else {
        KEEP_LOOP for (int k = 0; k < step.k_count; k++) {
            T rows[2 * Shape::DOWN];
            UNROLL for (int i = 0; i < 2 * Shape::DOWN; i++) rows[i] =
                scale(a[offset_in_stage(i * 8 + g, k)], step.scale);
            UNROLL for (int j = 0; j < 2 * Shape::ACROSS; j++) {
                const T column = b[offset_in_stage(warp.column + j / 2 * 8 + 2 * t + j % 2, k)];
                UNROLL for (int i = 0; i < 2 * Shape::DOWN; i++) {
                    T &sum = sums[i / 2 * Shape::ACROSS + j / 2][i % 2 * 2 + j % 2];
                    sum = multiply_add(rows[i], column, sum);
                }
            }
        }
    }
}

/* Adds a group's sums to their tile, and clears them. Rows and columns that only pad are dropped.
 */
template <class Own>
static DEVICE void regroup(Accumulator (&sums)[BLOCKS_IN_WARP][4], unsigned thread, Sum *tiles) {
    using Shape = Warp<Own>;
    using Rows = typename Own::Rows;
    using Columns = typename Own::Columns;
    const Shape warp(thread);
    const unsigned row = warp.row + thread % 32 / 4, column = warp.column + thread % 4 * 2;
    const unsigned mine = Rows::of(row) ^ Columns::of(column);
    UNROLL for (int at = 0; at < Shape::DOWN * Shape::ACROSS * 4; at++) {
        const unsigned down = at / 4 / Shape::ACROSS * 16 + at / 2 % 2 * 8,
                       across = at / 4 % Shape::ACROSS * 8 + at % 2;
        const bool is_real = (Rows::BITS >= 4 || row + down < 1 << Rows::BITS)
            && (Columns::BITS >= 3 || column + across < 1 << Columns::BITS);
        Sum *to = tiles + Own::TILE * TILE_POINTS + (mine ^ Rows::of(down) ^ Columns::of(across));
        if (warp.has_work() && is_real) *to = add(*to, convert<Sum>(sums[at / 4][at % 4]));
        sums[at / 4][at % 4] = {};
    }
}

/* One stage is filled while the other is multiplied, from one term to the next too. */
static DEVICE void sum_terms(const Call &call, const Shape &shape, const Tile &tile,
                             unsigned thread, Sum *tiles, Sum *stages) {
    KEEP_LOOP for (int at = thread; at < TILES * TILE_POINTS; at += THREADS) tiles[at] = {};
    Accumulator sums[BLOCKS_IN_WARP][4] = {};
    KStep step = first_step(call, 0);
    Fetched now = {-1, 0, {}};
    KEEP_LOOP for (int stage = 0;; stage = STAGE_ELEMENTS - stage) {
        wait_for_copies<0>();
        sync_block();
        if (now.group < 0 && step.term == TERMS) return;
        /* Otherwise every term's offsets would be worked out before the loop, and then spilled. */
        thread = opaque(thread);
        const Fetched next = fetch(call, shape, tile, step, thread, stages + stage);
        if (step.term < TERMS) step = step_after(step, call, shape);
        for_each<GROUPS>([&](auto n) {
            using Own = TermGroup<decltype(n)::VALUE>;
            if (now.group != decltype(n)::VALUE) return;
            multiply_step<Own>(stages + (STAGE_ELEMENTS - stage), now, thread, sums);
            if (next.group != now.group) regroup<Own>(sums, thread, tiles);
        });
        now = next;
    }
}
