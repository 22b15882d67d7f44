/* Addressing for the fused kernel. A tile takes a power of two of each index's values, so a point
 * of it is a code with a field of bits for each index, and one more for K. Above each field
 * is a spare bit, which lets one subtraction test all of them against the tile's size. */
#include "kernels/elements.cuh"

/* Sends each bit of a number to a place of its own. Where places overlap, they swizzle. */
template <unsigned... PLACES> struct Spread {
    static constexpr int BITS = sizeof...(PLACES);
    static DEVICE unsigned of([[maybe_unused]] unsigned number) {
        unsigned spread = 0;
        ((spread ^= (number & 1) * PLACES, number >>= 1), ...);
        return spread;
    }
};

/* This names one of the call's tensors by number, with the set of indices that it has. */
template <class T, int NUMBER, unsigned INDICES> struct Tensor {
    using Type = T;
    static constexpr int AT = NUMBER;
    static constexpr unsigned SPANS = INDICES;
};

template <int N> struct Number {
    static constexpr int VALUE = N;
};

template <int END, int FIRST = 0, class Action> DEVICE void for_each(const Action &action) {
    if constexpr (FIRST < END) action(Number<FIRST>{}), for_each<END, FIRST + 1>(action);
}

template <int N> struct TermGroup; /* terms with the same rows and columns */
template <int N> struct Term;      /* a term that has a K */
template <int N> struct Outer;     /* a term that has none */
template <int N> struct Read;      /* what the results read */
template <int N> struct Written;   /* a result */

#include "constants.cuh"

#include "kernels/functions.cuh"

struct Call {
    void *tensors[TENSORS]; /* Where one is null, a term is skipped and a read is zero. */
};

#include "structure.cuh"

/* A step takes TILE_K values of the first axis, and one of each other. */
struct TermK {
    Index extents[K_RANK], strides[2][K_RANK];
};

struct Shape {
    Index extents[RANK], strides[TENSORS][RANK];
    Index split_stride; /* Each tile along the reduced indices writes a partial result. */
    TermK k_of_terms[TERMS + 1];
};

#include "shape.cuh"

constexpr int K_FIELD = RANK; /* its field's number */

DEVICE int shift_of(int d) {
    int shift = 0;
    UNROLL for (int before = 0; before < K_FIELD; before++) {
        shift += before < d ? block_bits(before) + 1 : 0;
    }
    return shift;
}

DEVICE int coordinate(unsigned code, int d) {
    return code >> shift_of(d) & ((1 << block_bits(d)) - 1);
}

struct Tile {
    Index start[RANK], split;
    unsigned last; /* the code of its last point */
};

DEVICE Tile tile_at(Index number, const Shape &shape) {
    Tile tile = {};
    Index k_splits = 1;
    UNROLL for (int d = 0; d < RANK; d++) {
        const Index block = 1 << block_bits(d), count = (shape.extents[d] + block - 1) / block;
        tile.start[d] = number % count * block;
        tile.last |= (unsigned)(smaller(block, shape.extents[d] - tile.start[d]) - 1)
            << shift_of(d);
        if (REDUCED_INDICES >> d & 1) tile.split += number % count * k_splits, k_splits *= count;
        number /= count;
    }
    return tile;
}

DEVICE bool is_inside(unsigned code, unsigned last) {
    unsigned spare_bits = 0;
    UNROLL for (int d = 0; d <= K_FIELD; d++) spare_bits |= 1u << (shift_of(d) + block_bits(d));
    return (((last | spare_bits) - code) & spare_bits) == spare_bits;
}

template <class Of> DEVICE Index offset_at(const Shape &shape, const Index (&point)[RANK]) {
    Index offset = 0;
    UNROLL for (int d = 0; d < RANK; d++) {
        if (Of::SPANS >> d & 1) offset += point[d] * shape.strides[Of::AT][d];
    }
    return offset;
}

template <class Of> DEVICE bool is_present(const Call &call) {
    if constexpr (Of::AT < 0) return true; /* It stands for the number 1. */
    else return call.tensors[Of::AT];
}
