/* Addressing for the fused kernel. A tile takes a power of two of each index's values, so a point
 * of it is a code with a field of bits for each index, and one more for the depth. Above each field
 * is a spare bit, which lets one subtraction test all of them against the tile's size. */
#include "elements.cuh"

/* Sends each bit of a number to a place of its own. Where places overlap, they swizzle. */
template <unsigned... PLACES> struct Spread {
    static constexpr int BITS = sizeof...(PLACES);
    static DEVICE unsigned of([[maybe_unused]] unsigned number) {
        unsigned spread = 0;
        ((spread ^= (number & 1) * PLACES, number >>= 1), ...);
        return spread;
    }
};

/* One of the call's tensors, by number, and the set of indices that it has. */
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

template <int N> struct Split;   /* of the indices into rows and columns */
template <int N> struct Term;    /* one that has a depth */
template <int N> struct Outer;   /* one that has none */
template <int N> struct Read;    /* what the results read */
template <int N> struct Written; /* a result */

#include "constants.cuh"

#include "functions.cuh"

struct Call {
    void *tensors[TENSORS]; /* a term is skipped, and a read is zero, where one is null */
};

#include "structure.cuh"

/* A step takes TILE_DEPTH values of the first axis, and one of each other. */
struct Depth {
    Index extents[DEPTH_RANK], strides[2][DEPTH_RANK];
};

struct Shape {
    Index extents[RANK], strides[TENSORS][RANK];
    Index part_stride; /* each tile along the reduced indices writes a part of its own */
    Depth depths[TERMS + 1];
};

#include "shape.cuh"

constexpr int DEPTH = RANK; /* its field's number */

DEVICE int shift_of(int d) {
    int shift = 0;
    UNROLL for (int before = 0; before < DEPTH; before++) {
        shift += before < d ? block_bits(before) + 1 : 0;
    }
    return shift;
}

DEVICE int coordinate(unsigned code, int d) {
    return code >> shift_of(d) & ((1 << block_bits(d)) - 1);
}

struct Tile {
    Index start[RANK], part;
    unsigned last; /* the code of its last point */
};

DEVICE Tile tile_at(Index number, const Shape &shape) {
    Tile tile = {};
    Index parts = 1;
    UNROLL for (int d = 0; d < RANK; d++) {
        const Index block = 1 << block_bits(d), count = (shape.extents[d] + block - 1) / block;
        tile.start[d] = number % count * block;
        tile.last |= (unsigned)(smaller(block, shape.extents[d] - tile.start[d]) - 1)
            << shift_of(d);
        if (REDUCED_INDICES >> d & 1) tile.part += number % count * parts, parts *= count;
        number /= count;
    }
    return tile;
}

DEVICE bool is_inside(unsigned code, unsigned last) {
    unsigned spare_bits = 0;
    UNROLL for (int d = 0; d <= DEPTH; d++) spare_bits |= 1u << (shift_of(d) + block_bits(d));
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
    if constexpr (Of::AT < 0) return true; /* it stands for the number 1 */
    else return call.tensors[Of::AT];
}
