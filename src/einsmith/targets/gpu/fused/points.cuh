/* Addressing for the fused kernel. A tile takes a power of two of each index's values, so a point
 * of it is a code with a field of bits for each index, and one more for K. Above each field
 * is a spare bit, which lets one subtraction test all of them against the tile's size. */

/* A group's terms have the same rows and columns. A term has a K, and an outer term has none. */
template <int N> using TermGroup = typename Nth<N, Groups>::Type;
template <int N> using Term = typename Nth<N, Terms>::Type;
template <int N> using Outer = typename Nth<N, OuterTerms>::Type;
template <int N> using Read = typename Nth<N, Reads>::Type;
template <int N> using Written = typename Nth<N, Results>::Type;

struct Call {
    void *tensors[TENSORS]; /* Where one is null, a term is skipped and a read is zero. */
};

/* A step takes TILE_K values of the first axis, and one of each other. */
struct TermK {
    Index extents[K_RANK], strides[2][K_RANK];
};

struct Shape {
    Index extents[RANK], strides[TENSORS][RANK];
    Index split_stride; /* Each tile along the reduced indices writes a partial result. */
    TermK k_of_terms[TERMS + 1];
};

static constexpr int K_FIELD = RANK; /* its field's number */

static DEVICE int shift_of(int d) {
    int shift = 0;
    UNROLL for (int before = 0; before < K_FIELD; before++) {
        shift += before < d ? block_bits(before) + 1 : 0;
    }
    return shift;
}

static DEVICE int coordinate(unsigned code, int d) {
    return code >> shift_of(d) & ((1 << block_bits(d)) - 1);
}

struct Tile {
    Index start[RANK], split;
    unsigned last; /* the code of its last point */
};

static DEVICE Tile tile_at(Index number, const Shape &shape) {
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

static DEVICE bool is_inside(unsigned code, unsigned last) {
    unsigned spare_bits = 0;
    UNROLL for (int d = 0; d <= K_FIELD; d++) spare_bits |= 1u << (shift_of(d) + block_bits(d));
    return (((last | spare_bits) - code) & spare_bits) == spare_bits;
}

template <class Of> static DEVICE Index offset_at(const Shape &shape, const Index (&point)[RANK]) {
    Index offset = 0;
    UNROLL for (int d = 0; d < RANK; d++) {
        if (Of::SPANS >> d & 1) offset += point[d] * shape.strides[Of::AT][d];
    }
    return offset;
}

template <class Of> static DEVICE bool is_present(const Call &call) {
    if constexpr (Of::AT < 0) return true; /* It stands for the number 1. */
    else return call.tensors[Of::AT];
}
