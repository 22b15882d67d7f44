/* The tensor cores want four adjacent values of K in a register. This file transposes 8-bit
 * operands that lie the other way, as it reads them from shared memory. */
#include "kernels/load.cuh"

/* Reads 16 rows by 32 values of K. A lane gets rows 2g and 2g + 1 in the first half of K, and then
 * both in the second. Two matrices bring two values each of every four. Which brings the lower two
 * changes halfway, so that the eight lines of a matrix fall in different banks. */
template <class Operand>
static DEVICE void read_transposed_bytes(const Element *tile, int first_row, int first_k, int lane,
                                         unsigned (&to)[4]) {
    const int k = lane / 16 * 16 + lane % 8 / 2 * 4 + (lane / 4 + lane / 8) % 2 * 2 + lane % 2;
    unsigned matrices[4];
    ldmatrix<true>(
        tile + offset_in_tile<Operand>(first_row, k) + offset_in_tile<Operand>(0, first_k),
        matrices);
    const unsigned even_row = lane % 4 < 2 ? 0x6420 : 0x2064;
    UNROLL for (int i = 0; i < 4; i++) {
        to[i] = permute_bytes(matrices[i / 2 * 2], matrices[i / 2 * 2 + 1],
                              even_row + i % 2 * 0x1111);
    }
}
