/* A warp reads a slice of its operands from shared memory into fragments, and adds their product to
 * its accumulators, on the tensor cores or by plain multiply-adds. */
#include "kernels/bytes.cuh"
#include "kernels/store.cuh"

/* A lane holds these registers of one slice of K. */
template <int COUNT, int PARTS> struct Fragments {
    Register at[COUNT][PARTS];
};

using Sums = Accumulator[THREAD_ROWS][THREAD_COLUMNS];

static constexpr bool USES_MMA = INSTRUCTION != Instruction::FMA;
using FragmentsOfA = Fragments<THREAD_ROWS, USES_MMA ? 2 : SLICE_K>;
using FragmentsOfB =
    Fragments<USES_MMA ? THREAD_COLUMNS / 2 : THREAD_COLUMNS, USES_MMA ? 2 : SLICE_K>;

template <int COUNT, class T> static DEVICE Vector<T, COUNT> read_vector(const T *at) {
    return reinterpret<Vector<T, COUNT>>(read_together((const Bits<COUNT * sizeof(T)> *)at));
}

/* For multiply-adds, a lane needs the whole slice of each of its rows or columns. */
template <class Operand, int ADJACENT, int COUNT, int PARTS, class RowOf>
static DEVICE void read_rows(const Element *corner, int lane, RowOf row_of,
                             Fragments<COUNT, PARTS> &to) {
    constexpr int ROWS = Operand::K_MAJOR ? 1 : ADJACENT, K_COUNT = Operand::K_MAJOR ? PARTS : 1;
    const Element *own = corner + offset_in_tile<Operand>(row_of(0, lane), 0);
    UNROLL for (int i = 0; i < COUNT; i += ROWS) {
        UNROLL for (int k = 0; k < PARTS; k += K_COUNT) {
            const auto values =
                read_vector<ROWS * K_COUNT>(own + offset_in_tile<Operand>(row_of(i, 0), k));
            UNROLL for (int v = 0; v < ROWS * K_COUNT; v++) {
                to.at[i + v % ROWS][k + v / ROWS] = values.at[v];
            }
        }
    }
}

template <class T> static DEVICE T as_operand(T x) {
    if constexpr (INSTRUCTION != Instruction::MMA_TF32) return x;
    else if constexpr (is_complex<T>) return {round_to_tf32(x.re), round_to_tf32(x.im)};
    else return round_to_tf32(x);
}

/* For mma, a lane needs a register for each block of 8 rows and each half of the slice. */
template <class Operand, class T, int COUNT>
static DEVICE void read_blocks(const T *corner, int lane, Fragments<COUNT, 2> &to) {
    const T *own = corner + offset_in_tile<Operand>(lane / 4, lane % 4);
    UNROLL for (int i = 0; i < COUNT; i++) {
        UNROLL for (int half = 0; half < 2; half++) {
            const T *at = own + offset_in_tile<Operand>(8 * i, 4 * half);
            to.at[i][half] = convert<Register>(as_operand(read_together(at)));
        }
    }
}

/* Blocks of narrow types come several at once, in the order in which mma wants their registers. */
template <class Operand, int BLOCKS, bool HALVES_FIRST, int COUNT>
static DEVICE void read_matrices(const Element *corner, int lane, int first,
                                 Fragments<COUNT, 2> &to) {
    const auto block_of = [](int matrix) {
        return HALVES_FIRST ? matrix / 2 % BLOCKS : matrix % 2;
    };
    const auto half_of = [](int matrix) { return HALVES_FIRST ? matrix % 2 : matrix / 2; };
    const Element *own = corner
        + (offset_in_tile<Operand>(8 * block_of(lane / 8), SLICE_K / 2 * half_of(lane / 8))
           + lane % 8 * Operand::PITCH);
    unsigned matrices[2 * BLOCKS];
    ldmatrix<!Operand::K_MAJOR>(own + offset_in_tile<Operand>(8 * first, 0), matrices);
    UNROLL for (int m = 0; m < 2 * BLOCKS; m++) to.at[first + block_of(m)][half_of(m)] =
        matrices[m];
}

template <class Operand, int TENSOR, int COUNT, int PARTS>
static DEVICE void read_slice(const Element *tile, int warp_row, int slice, int lane,
                              bool conjugates, Fragments<COUNT, PARTS> &to) {
    const Element *corner =
        tile + offset_in_tile<Operand>(warp_row, 0) + offset_in_tile<Operand>(0, slice * SLICE_K);
    if constexpr (!USES_MMA && TENSOR == A) {
        read_rows<Operand, ADJACENT_ROWS>(corner, lane, row_of_sum, to);
    } else if constexpr (!USES_MMA) {
        read_rows<Operand, sizeof(Element) < 16 ? 2 : 1>(corner, lane, column_of_sum, to);
    } else if constexpr (INSTRUCTION == Instruction::MMA_8_BIT && !Operand::K_MAJOR) {
        /* Two blocks interleave their rows. */
        UNROLL for (int i = 0; i < COUNT; i += 2) {
            unsigned four[4];
            read_transposed_bytes<Operand>(corner, 8 * i, 0, lane, four);
            UNROLL for (int v = 0; v < 4; v++) to.at[i + v % 2][v / 2] = four[v];
        }
    } else if constexpr (INSTRUCTION == Instruction::MMA_16_BIT
                         || INSTRUCTION == Instruction::MMA_8_BIT) {
        UNROLL for (int i = 0; i + 2 <= COUNT; i += 2) {
            read_matrices<Operand, 2, TENSOR == B>(corner, lane, i, to);
        }
        if constexpr (COUNT % 2) read_matrices<Operand, 1, true>(corner, lane, COUNT - 1, to);
    } else {
        read_blocks<Operand>(corner, lane, to);
    }
    if constexpr (is_complex<Element>) {
        UNROLL for (int i = 0; i < COUNT; i++) {
            UNROLL for (int k = 0; k < PARTS; k++) to.at[i][k] =
                conjugate_if(conjugates, to.at[i][k]);
        }
    }
}

template <class T, class R>
static DEVICE void multiply_blocks(T (&sums)[4], const R (&a)[4], const R (&b)[2]) {
    if constexpr (is_complex<T>) {
        /* A complex product is four real ones. */
        using Real = decltype(T::re);
        Real re[4], im[4], a_re[4], a_im[4];
        UNROLL for (int i = 0; i < 4; i++) {
            re[i] = sums[i].re, im[i] = sums[i].im, a_re[i] = a[i].re, a_im[i] = a[i].im;
        }
        multiply_blocks(re, a_re, {b[0].re, b[1].re});
        multiply_blocks(im, a_re, {b[0].im, b[1].im});
        multiply_blocks(re, a_im, {-b[0].im, -b[1].im});
        multiply_blocks(im, a_im, {b[0].re, b[1].re});
        UNROLL for (int i = 0; i < 4; i++) sums[i] = {re[i], im[i]};
    } else if constexpr (INSTRUCTION == Instruction::MMA_FLOAT64) {
        mma_f64(sums, a, b);
    } else if constexpr (INSTRUCTION == Instruction::MMA_TF32) {
        mma_tf32(sums, a, b);
    } else if constexpr (INSTRUCTION == Instruction::MMA_8_BIT) {
        mma_8_bit(TypeOfA{}, TypeOfB{}, sums, a, b);
    } else {
        mma(Element{}, sums, a, b);
    }
}

template <class T, class OfA, class OfB>
static DEVICE void multiply_slice(const OfA &a, const OfB &b,
                                  T (&sums)[THREAD_ROWS][THREAD_COLUMNS]) {
    if constexpr (USES_MMA) {
        UNROLL for (int i = 0; i < THREAD_ROWS; i += 2) {
            const Register rows[4] = {a.at[i][0], a.at[i + 1][0], a.at[i][1], a.at[i + 1][1]};
            UNROLL for (int block = 0; block < THREAD_COLUMNS / 2; block++) {
                constexpr int APART = ADJACENT_COLUMNS / 2; /* So many blocks interleave. */
                const int j = block / APART * ADJACENT_COLUMNS + block % APART;
                T four[4];
                UNROLL for (int v = 0; v < 4; v++) four[v] = sums[i + v / 2][j + v % 2 * APART];
                multiply_blocks(four, rows, b.at[block]);
                UNROLL for (int v = 0; v < 4; v++) sums[i + v / 2][j + v % 2 * APART] = four[v];
            }
        }
    } else {
        UNROLL for (int k = 0; k < SLICE_K; k++) {
            UNROLL for (int i = 0; i < THREAD_ROWS; i++) {
                UNROLL for (int j = 0; j < THREAD_COLUMNS; j++) {
                    sums[i][j] = multiply_add(a.at[i][k], b.at[j][k], sums[i][j]);
                }
            }
        }
    }
}
