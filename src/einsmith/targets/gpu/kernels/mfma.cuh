/* Accumulate: a wave reads a slice of its operands from LDS, and adds their product to its sums, on
 * the matrix cores.
 *
 * An instruction makes a square block. It is given B first, so that a lane's sums lie along a row,
 * as the result's memory does. A sum may take its terms in any order, so each lane reads 16 bytes of
 * adjacent depths, and spends them on several instructions. */
#include "load.cuh"
#include "store.cuh"

constexpr int MFMA_SIDE = LANES_DOWN, OWN_DEPTH = SLICE_DEPTH / LANES_ACROSS;
constexpr int SUMS_IN_BLOCK = MFMA_SIDE / LANES_ACROSS, ITEMS = MFMA_DEPTH / LANES_ACROSS;
constexpr int BLOCKS_DOWN = WARP_ROWS / MFMA_SIDE, BLOCKS_ACROSS = WARP_COLUMNS / MFMA_SIDE;

/* Where lines run across the depth, so many blocks take turns along them, to share one read. */
constexpr int WOVEN_ROWS = ADJACENT_ROWS, WOVEN_COLUMNS = ADJACENT_COLUMNS / MFMA_TOGETHER;

/* The builtins take bfloat16 as its bits. */
using Item = Either<is_same<Element, Half>, _Float16, Either<sizeof(Element) == 2, short, Element>>;
typedef Accumulator Block __attribute__((vector_size(SUMS_IN_BLOCK * sizeof(Accumulator))));
typedef Item Items __attribute__((vector_size(ITEMS * sizeof(Item))));
using MfmaOperand = Either<ITEMS == 1, Item, Items>;

#include "instruction.cuh"

/* What a lane holds of one slice of the depth. */
template <int COUNT> struct Fragments {
    Vector<MfmaOperand, OWN_DEPTH / ITEMS> at[COUNT];
};

using FragmentsOfA = Fragments<BLOCKS_DOWN>;
using FragmentsOfB = Fragments<BLOCKS_ACROSS>;

template <class Operand, int TENSOR, int COUNT>
DEVICE void read_slice(const Element *tile, int warp_row, int slice, int lane, bool,
                       Fragments<COUNT> &to) {
    constexpr int WOVEN = TENSOR == A ? WOVEN_ROWS : WOVEN_COLUMNS;
    const Item *own = (const Item *)tile
        + offset_in_tile<Operand>(warp_row + lane_down(lane) * WOVEN,
                                  slice * SLICE_DEPTH + lane_across(lane) * OWN_DEPTH);
    UNROLL for (int first = 0; first < COUNT; first += WOVEN) {
        Vector<Item, OWN_DEPTH> values[WOVEN];
        if constexpr (Operand::K_MAJOR) {
            values[0] = load<OWN_DEPTH>(own + offset_in_tile<Operand>(first * MFMA_SIDE, 0));
        } else {
            UNROLL for (int k = 0; k < OWN_DEPTH; k++) {
                const auto across = load<WOVEN>(own + offset_in_tile<Operand>(first * MFMA_SIDE, k));
                UNROLL for (int i = 0; i < WOVEN; i++) values[i].at[k] = across.at[i];
            }
        }
        UNROLL for (int i = 0; i < WOVEN; i++) {
            to.at[first + i] = reinterpret<Vector<MfmaOperand, OWN_DEPTH / ITEMS>>(values[i]);
        }
    }
}

struct Sums {
    Block at[BLOCKS_DOWN][BLOCKS_ACROSS];
};

DEVICE void multiply_slice(const FragmentsOfA &a, const FragmentsOfB &b, Sums &sums) {
    UNROLL for (int k = 0; k < OWN_DEPTH / ITEMS; k++) {
        UNROLL for (int i = 0; i < BLOCKS_DOWN; i++) {
            UNROLL for (int j = 0; j < BLOCKS_ACROSS; j++) {
                sums.at[i][j] = mfma(b.at[j].at[k], a.at[i].at[k], sums.at[i][j]);
            }
        }
    }
}

/* The sum at `row_of_sum(i)` and `column_of_sum(j)`. */
DEVICE Accumulator sum_at(const Sums &sums, int i, int j) {
    const int woven = j / (SUMS_IN_BLOCK * WOVEN_COLUMNS) * WOVEN_COLUMNS + j % WOVEN_COLUMNS;
    return sums.at[i][woven][j / WOVEN_COLUMNS % SUMS_IN_BLOCK];
}
