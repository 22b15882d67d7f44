/* A consumer's products. It has 64 rows of wgmma's first operand, and all WIDTH of the second.
 *
 * wgmma transposes only 16-bit operands. Any other that is not K-major is transposed on its way
 * into registers. Only the first operand can be there, so B is given first if it is that one. */
#include "kernels/bytes.cuh"

using First = Either<GIVES_B_FIRST, OperandB, OperandA>;
using Second = Either<GIVES_B_FIRST, OperandA, OperandB>;
using Sums = Accumulator[2][WIDTH / 4];

static constexpr int SLICES = TILE_K / SLICE_K;
static_assert(sizeof(Element) == 2 || (Second::K_MAJOR && First::K_MAJOR != FIRST_IN_REGISTERS));

template <class Operand> static DEVICE Element *tile_in(Element *stage) {
    return stage + (Operand::TENSOR == A ? 0 : ELEMENTS_IN_TILE<OperandA>);
}

/* Returns wgmma's descriptor of a slice of K. Groups of 8 lines are 1024 bytes apart, the boxes of
 * a transposed operand are 8192, and the swizzle is of 128 bytes. */
template <class Operand> static DEVICE unsigned long long describe(const Element *tile, int slice) {
    const unsigned address = shared_address(tile) + slice * (Operand::K_MAJOR ? 32 : 2048);
    const unsigned long long leading = Operand::K_MAJOR ? 16 : 8192, stride = 1024;
    return (address & 0x3ffff) >> 4 | leading >> 4 << 16 | stride >> 4 << 32 | 1ull << 62;
}

/* Returns the first of the two rows of the first operand for which a thread has sums. */
static DEVICE int own_row(unsigned thread) {
    const int warp = thread / 32, g = thread % 32 / 4;
    if constexpr (FIRST_IN_REGISTERS) {
        /* Rows may have any order here, so a thread's two are adjacent, and come in one read. With
         * float32, the order also keeps the reads of a half-warp in different banks. */
        if constexpr (sizeof(Element) == 1) return warp * 16 + g * 2;
        else return warp / 2 * 32 + g / 2 % 2 * 16 + warp % 2 * 8 + g / 4 * 4 + g % 2 * 2;
    } else {
        return warp * 16 + g;
    }
}

template <class Operand, class T>
static DEVICE void read_fragments(const T *tile, int first_row, unsigned thread,
                                  unsigned (&to)[SLICES][4]) {
    UNROLL for (int slice = 0; slice < SLICES; slice++) {
        if constexpr (sizeof(Element) == 1) {
            read_transposed_bytes<Operand>(tile, first_row + thread / 32 * 16, slice * SLICE_K,
                                           thread % 32, to[slice]);
        } else {
            UNROLL for (int half = 0; half < 2; half++) {
                const T *at = tile + offset_in_tile<Operand>(0, slice * SLICE_K)
                    + offset_in_tile<Operand>(first_row + own_row(thread), half * 4 + thread % 4);
                const auto pair = reinterpret<Vector<float, 2>>(read_together((const Bits<8> *)at));
                UNROLL for (int i = 0; i < 2; i++) {
                    to[slice][2 * half + i] = reinterpret<unsigned>(round_to_tf32(pair.at[i]));
                }
            }
        }
    }
    UNROLL for (int i = 0; i < 4 * SLICES; i++) fence_fragment(to[i / 4][i % 4]);
}

template <class OfFirst>
static DEVICE void start_slice(Sums &sums, const OfFirst &first, unsigned long long second,
                               int adds) {
    if constexpr (sizeof(Element) == 1) {
        wgmma_8_bit<WIDTH>(typename First::Type{}, typename Second::Type{}, sums, first, second,
                           adds);
    } else if constexpr (sizeof(Element) == 2) {
        wgmma<WIDTH, !First::K_MAJOR, !Second::K_MAJOR>(Element{}, sums, first, second, adds);
    } else {
        wgmma_tf32<WIDTH>(sums, first, second, adds);
    }
}

/* Starts a step's products, which read the stage and the fragments until the wait for them. */
template <class T>
static DEVICE void start_products(T *stage, int first_row, unsigned thread, int step,
                                  [[maybe_unused]] unsigned (&fragments)[SLICES][4], Sums &sums) {
    const T *first = tile_in<First>(stage), *second = tile_in<Second>(stage);
    if constexpr (FIRST_IN_REGISTERS) read_fragments<First>(first, first_row, thread, fragments);
    wgmma_fence();
    UNROLL for (int slice = 0; slice < SLICES; slice++) {
        if constexpr (FIRST_IN_REGISTERS) {
            start_slice(sums, fragments[slice], describe<Second>(second, slice), step | slice);
        } else {
            start_slice(sums, describe<First>(first + first_row * TILE_K, slice),
                        describe<Second>(second, slice), step | slice);
        }
    }
    wgmma_commit();
}
