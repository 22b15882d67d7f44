/* The streaming kernel, for products with too little reuse to repay tiles: element-wise and outer
 * products, dots, matrix-vector products, many tiny matrices, reductions and permutations.
 *
 * The outputs and the depth each have some digits spread over a block's threads, its lanes, and
 * others that a thread steps through. Lanes follow memory, so that a warp's reads fill sectors. A
 * thread moves a vector at a time, which lies along the outputs or along the depth. */
#include "digits.cuh"

/* Steps carry their group's limits; lanes have none, so that the two rooms add up. */
struct Shape {
    Group output_lanes, output_steps, depth_lanes, depth_steps;
    Index depth_is_inside; /* whether neighbouring threads differ in depth, rather than in output */
    Divisor inner_lanes, blocks;
    Index block_steps;
    Index part_steps, part_stride; /* each part of a split depth leaves a result of its own */
    Index vector_strides[FIRST_BOUND];
    Bound bounds[MEASURES - FIRST_BOUND + 1];
    Digit digits[DIGITS];
};

#include "shape.cuh"

#include "epilogue.cuh"

constexpr int RESULT_VECTOR = VECTOR_IS_SUMMED ? 1 : VECTOR;
using Sums = Vector<Sum, RESULT_VECTOR>;

struct Shared {
    Sums partial[SHARES_SUMS ? OUTPUTS_AT_ONCE : 1][SHARES_SUMS ? THREADS : 1];
    Location outputs[THREADS], depth[THREADS];
};

/* Offsets are 0 in a hole, so that it is safe to read there. */
DEVICE Location combine(const Location &lane, const Location &step) {
    Location at = {{}, {lane.room[0] + step.room[0], lane.room[1] + step.room[1]}};
    UNROLL for (int t = 0; t < MEASURES; t++) at.offsets[t] =
        is_inside(at) ? lane.offsets[t] + step.offsets[t] : 0;
    return at;
}

/* Zeros, if one of the operand's COUNT bounds from FIRST on is passed. Then it clears `is_real`. */
template <int TENSOR, Spacing SPACING, int FIRST, int COUNT, class T>
DEVICE Vector<T, VECTOR> read(const Shape &shape, const T *data, const Location &output,
                              const Location &depth, bool &is_real) {
    bool exists = true;
    UNROLL for (int i = FIRST; i < FIRST + COUNT; i++) {
        exists &= is_within(output.offsets[FIRST_BOUND + i] + depth.offsets[FIRST_BOUND + i],
                            shape.bounds[i]);
    }
    if constexpr (IS_REDO) is_real &= exists;
    if (!exists) return {};
    return gather<SPACING, VECTOR>(data + (output.offsets[TENSOR] + depth.offsets[TENSOR]),
                                   shape.vector_strides[TENSOR]);
}

/* Adds DEPTH_AT_ONCE steps to each sum. All the loads come first, so that they overlap. */
template <int DEPTH>
DEVICE void add_terms(const Shape &shape, const Call &call,
                      const Location (&outputs)[OUTPUTS_AT_ONCE], const Location &lane,
                      const Location *steps, Sums (&sums)[OUTPUTS_AT_ONCE]) {
    Vector<TypeOfA, VECTOR> a[DEPTH][OUTPUTS_AT_ONCE];
    Vector<TypeOfB, VECTOR> b[DEPTH][OUTPUTS_AT_ONCE];
    bool exists[DEPTH][OUTPUTS_AT_ONCE];
    UNROLL for (int k = 0; k < DEPTH; k++) {
        const Location at = combine(lane, steps[k]);
        UNROLL for (int i = 0; i < OUTPUTS_AT_ONCE; i++) {
            bool &is_real = exists[k][i] = is_inside(at);
            a[k][i] = read<A, SPACING_IN_A, 0, BOUNDS_OF_A>(shape, call.a, outputs[i], at, is_real);
            if constexpr (HAS_B) {
                b[k][i] = read<B, SPACING_IN_B, BOUNDS_OF_A, BOUNDS_OF_B>(shape, call.b, outputs[i],
                                                                          at, is_real);
            }
        }
    }
    UNROLL for (int k = 0; k < DEPTH; k++) {
        UNROLL for (int i = 0; i < OUTPUTS_AT_ONCE; i++) {
            UNROLL for (int v = 0; v < VECTOR; v++) {
                Sum &sum = sums[i].at[v % RESULT_VECTOR];
                const Sum x = conjugate_if(call.conjugates[A], convert<Sum>(a[k][i].at[v]));
                if constexpr (HAS_B) {
                    const Sum y = conjugate_if(call.conjugates[B], convert<Sum>(b[k][i].at[v]));
                    sum = exists[k][i] ? multiply_add(x, y, sum) : sum;
                } else {
                    sum = exists[k][i] ? add(x, sum) : sum;
                }
            }
        }
    }
}

/* Adds up the depth lanes' sums in a fixed order, eight at a time. Lane 0 ends with the total. */
DEVICE void share_sums(int thread, int lane, int lanes, int apart, Shared &shared,
                       Sums (&sums)[OUTPUTS_AT_ONCE]) {
    for (int width = lanes; width > 1;) {
        const int kept = (width + 7) / 8;
        sync_block();
        UNROLL for (int i = 0; i < OUTPUTS_AT_ONCE; i++) shared.partial[i][thread] = sums[i];
        sync_block();
        for (int other = kept; lane < kept && lane + other < width; other += kept) {
            UNROLL for (int i = 0; i < OUTPUTS_AT_ONCE; i++) {
                const Sums more = shared.partial[i][thread + other * apart];
                UNROLL for (int v = 0; v < RESULT_VECTOR; v++) sums[i].at[v] =
                    add(sums[i].at[v], more.at[v]);
            }
        }
        width = kept;
    }
}

template <class T> DEVICE bool is_finite(T x) {
    if constexpr (is_complex<T>) return is_finite(x.re) && is_finite(x.im);
    else return x - x == 0;
}

/* A copy starts from this, since 0 + -0 would lose its sign. */
template <class T> DEVICE T negative_zero() {
    if constexpr (is_complex<T>) return {-0.0f, -0.0f};
    else return T(-0.0f);
}

DEVICE void write_sums(const Shape &shape, const Call &call, Sums sums, const Location &at,
                       TypeOfC *part) {
    TypeOfC *to = part + at.offsets[C];
    apply_epilogue(sums, call, at.offsets + FIRST_EXTRA, shape.vector_strides + FIRST_EXTRA);
    const Index stride = shape.vector_strides[C];
    if constexpr (IS_SCALED) {
        UNROLL for (int v = 0; v < RESULT_VECTOR; v++) sums.at[v] = scale(sums.at[v], call.alpha);
    }
    if constexpr (READS_RESULT) {
        const auto old = convert_each<Sum>(gather<SPACING_IN_C, RESULT_VECTOR>(to, stride));
        UNROLL for (int v = 0; v < RESULT_VECTOR; v++) sums.at[v] =
            add(sums.at[v], scale(old.at[v], call.beta));
    }
    const auto results = convert_each<TypeOfC>(sums);
    if constexpr (SPACING_IN_C == Spacing::ADJACENT) {
        store(to, results);
    } else {
        UNROLL for (int v = 0; v < RESULT_VECTOR; v++) to[v * stride] = results.at[v];
    }
}

ENTRY void LAUNCH_BOUNDS(THREADS, BLOCKS_PER_SM)
    stream(const Call call, const __grid_constant__ ShapeArgument given) {
    /* A redo makes good what infinities made of padding, if its first extra says there are any. */
    if constexpr (IS_REDO) {
        if (is_finite(*(const Sum *)call.extras[0])) return;
    }
    const Shape &shape = shape_from(given);
    Shared &shared = *(Shared *)shared_memory();
    const int thread = thread_index();
    const auto [outer, inner] = divide(thread, shape.inner_lanes);
    const int output_lane = shape.depth_is_inside ? outer : inner;
    const int depth_lane = shape.depth_is_inside ? inner : outer;
    const bool has_work =
        output_lane < shape.output_lanes.size && depth_lane < shape.depth_lanes.size;
    const Location own_output = locate(shape.digits, shape.output_lanes, output_lane);
    const Location own_depth = locate(shape.digits, shape.depth_lanes, depth_lane);

    const auto [part, block] = divide(block_index(), shape.blocks);
    const Index first_output = block * shape.block_steps, first_depth = part * shape.part_steps;
    const int output_steps = smaller(shape.block_steps, shape.output_steps.size - first_output);
    const Index depth_steps = smaller(shape.part_steps, shape.depth_steps.size - first_depth);
    const auto tabulate_depth = [&](Index first) {
        if (first + thread < depth_steps)
            shared.depth[thread] =
                locate(shape.digits, shape.depth_steps, first_depth + first + thread);
    };
    if (thread < shape.block_steps)
        shared.outputs[thread] = locate(shape.digits, shape.output_steps, first_output + thread);
    tabulate_depth(0);
    sync_block();

    const bool is_copy =
        !HAS_B && !VECTOR_IS_SUMMED && !SHARES_SUMS && shape.depth_steps.size == 1;
    KEEP_LOOP for (int step = 0; step < output_steps; step += OUTPUTS_AT_ONCE) {
        Location outputs[OUTPUTS_AT_ONCE];
        UNROLL for (int i = 0; i < OUTPUTS_AT_ONCE; i++) outputs[i] =
            combine(own_output, shared.outputs[step + i]);

        Sums sums[OUTPUTS_AT_ONCE] = {};
        UNROLL for (int i = 0; is_copy && i < OUTPUTS_AT_ONCE; i++) {
            UNROLL for (int v = 0; v < RESULT_VECTOR; v++) sums[i].at[v] = negative_zero<Sum>();
        }
        KEEP_LOOP for (Index first = 0; first < depth_steps; first += THREADS) {
            if (depth_steps > THREADS && (first || step)) {
                sync_block();
                tabulate_depth(first);
                sync_block();
            }
            const int count = has_work ? smaller<Index>(THREADS, depth_steps - first) : 0;
            int k = 0;
            KEEP_LOOP for (; k + DEPTH_AT_ONCE <= count; k += DEPTH_AT_ONCE) {
                add_terms<DEPTH_AT_ONCE>(shape, call, outputs, own_depth, shared.depth + k, sums);
            }
            KEEP_LOOP for (; DEPTH_AT_ONCE > 1 && k < count; k++) {
                add_terms<1>(shape, call, outputs, own_depth, shared.depth + k, sums);
            }
        }
        if constexpr (SHARES_SUMS) {
            share_sums(thread, has_work ? depth_lane : THREADS, shape.depth_lanes.size,
                       shape.depth_is_inside ? 1 : shape.inner_lanes.value, shared, sums);
        }
        UNROLL for (int i = 0; i < OUTPUTS_AT_ONCE; i++) {
            if (has_work && depth_lane == 0 && is_inside(outputs[i]))
                write_sums(shape, call, sums[i], outputs[i], call.c + part * shape.part_stride);
        }
    }
}
