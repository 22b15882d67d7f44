/* With primitives.h, stands in for kernels/amd_hardware.cuh. mfma.py writes the builtins after it. */
#pragma once
#include "block.h"
#include "primitives.h"

template <int BYTES> char *fixed_shared_memory() {
    if (BYTES > 64 << 10) fail("more LDS than a compute unit has");
    return reserve_shared(BYTES), shared_start();
}

namespace emulated {

struct Cell {
    int lane, item;
};

inline float number(short bits) { return widen(BFloat16{(unsigned short)bits}); }
/* Sums of integers wrap around. */
inline unsigned number(signed char x) { return x; }
inline float number(_Float16 x) { return x; }
inline float number(float x) { return x; }
inline double number(double x) { return x; }

/* D[i][j] = C[i][j] + the sum of A[i][k] * B[k][j]. The tables say which lane has each element. */
template <class Item, int SIDE, int DEPTH, class Operand, class Sums>
Sums mfma(const Cell (&in_a)[SIDE][DEPTH], const Cell (&in_b)[DEPTH][SIDE],
          const Cell (&in_d)[SIDE][SIDE], Operand a, Operand b, Sums sums) {
    static_assert(sizeof a * 64 == SIDE * DEPTH * sizeof(Item));
    static_assert(sizeof sums * 64 == SIDE * SIDE * sizeof(number(Item{})));
    const Operand own[2] = {a, b};
    const Offer *offers = exchange_in_warp(own, sizeof own, 64);
    const auto element = [&](int operand, Cell cell) {
        return number(((const Item *)(offers[cell.lane].bytes + operand * sizeof a))[cell.item]);
    };
    const int lane = thread_index() % 64, j = lane % SIDE;
    for (int i = 0; i < SIDE; i++) {
        for (int k = 0; k < DEPTH && in_d[i][j].lane == lane; k++)
            sums[in_d[i][j].item] += element(0, in_a[i][k]) * element(1, in_b[k][j]);
    }
    return sums;
}

} // namespace emulated
