/* A wave reads a slice of its operands from LDS into fragments, and adds their product to its
 * accumulators on the matrix cores.
 *
 * An instruction makes a square block. It is given B first, so that a lane's sums lie along a row,
 * as the result's memory does. A sum may take its terms in any order, so each lane reads 16 bytes
 * of adjacent values of K, and spends them on several instructions. */
#include "kernels/load.cuh"
#include "kernels/store.cuh"

static constexpr int MFMA_SIDE = LANES_DOWN, OWN_K = SLICE_K / LANES_ACROSS;
static constexpr int SUMS_IN_BLOCK = MFMA_SIDE / LANES_ACROSS, ITEMS = MFMA_K / LANES_ACROSS;
static constexpr int BLOCKS_DOWN = WARP_ROWS / MFMA_SIDE, BLOCKS_ACROSS = WARP_COLUMNS / MFMA_SIDE;

/* If an operand is not K-major, so many blocks interleave along its lines to share one read. */
static constexpr int INTERLEAVED_ROWS = ADJACENT_ROWS,
                     INTERLEAVED_COLUMNS = ADJACENT_COLUMNS / MFMA_TOGETHER;

/* The builtins take bfloat16 as its bits, and bytes packed in an integer. */
using Item = Either<is_same<Element, Half>, _Float16, Either<sizeof(Element) == 2, short, Element>>;
typedef Accumulator Block __attribute__((vector_size(SUMS_IN_BLOCK * sizeof(Accumulator))));
typedef Item Items __attribute__((vector_size(ITEMS * sizeof(Item))));
using MfmaOperand =
    Either<sizeof(Item) == 1, Either<ITEMS == 4, int, long>, Either<ITEMS == 1, Item, Items>>;

/* A lane holds these registers of one slice of K. */
template <int COUNT> struct Fragments {
    Vector<MfmaOperand, OWN_K / ITEMS> at[COUNT];
};

using FragmentsOfA = Fragments<BLOCKS_DOWN>;
using FragmentsOfB = Fragments<BLOCKS_ACROSS>;

template <class Operand, int TENSOR, int COUNT>
static DEVICE void read_slice(const Element *tile, int warp_row, int slice, int lane, bool,
                              Fragments<COUNT> &to) {
    constexpr int INTERLEAVED = TENSOR == A ? INTERLEAVED_ROWS : INTERLEAVED_COLUMNS;
    const Item *own = (const Item *)tile
        + offset_in_tile<Operand>(warp_row + lane_down(lane) * INTERLEAVED,
                                  slice * SLICE_K + lane_across(lane) * OWN_K);
    UNROLL for (int first = 0; first < COUNT; first += INTERLEAVED) {
        Vector<Item, OWN_K> values[INTERLEAVED];
        if constexpr (Operand::K_MAJOR) {
            values[0] = load<OWN_K>(own + offset_in_tile<Operand>(first * MFMA_SIDE, 0));
        } else {
            UNROLL for (int k = 0; k < OWN_K; k++) {
                const auto across =
                    load<INTERLEAVED>(own + offset_in_tile<Operand>(first * MFMA_SIDE, k));
                UNROLL for (int i = 0; i < INTERLEAVED; i++) values[i].at[k] = across.at[i];
            }
        }
        UNROLL for (int i = 0; i < INTERLEAVED; i++) {
            to.at[first + i] = reinterpret<Vector<MfmaOperand, OWN_K / ITEMS>>(values[i]);
        }
    }
}

struct Sums {
    Block at[BLOCKS_DOWN][BLOCKS_ACROSS];
};

static DEVICE void multiply_slice(const FragmentsOfA &a, const FragmentsOfB &b, Sums &sums) {
    UNROLL for (int k = 0; k < OWN_K / ITEMS; k++) {
        UNROLL for (int i = 0; i < BLOCKS_DOWN; i++) {
            UNROLL for (int j = 0; j < BLOCKS_ACROSS; j++) {
                sums.at[i][j] = mfma(b.at[j].at[k], a.at[i].at[k], sums.at[i][j]);
            }
        }
    }
}

/* Returns the sum at `row_of_sum(i)` and `column_of_sum(j)`. */
static DEVICE Accumulator sum_at(const Sums &sums, int i, int j) {
    const int interleaved =
        j / (SUMS_IN_BLOCK * INTERLEAVED_COLUMNS) * INTERLEAVED_COLUMNS + j % INTERLEAVED_COLUMNS;
    return sums.at[i][interleaved][j / INTERLEAVED_COLUMNS % SUMS_IN_BLOCK];
}
