/* The streaming kernel, for products with too little reuse to repay tiles: element-wise and outer
 * products, dots, matrix-vector products, many tiny matrices, reductions and permutations.
 *
 * The outputs and K each have some digits spread over a block's threads, its lanes, and
 * others that a thread steps through. Lanes follow memory, so that a warp's reads fill sectors. A
 * thread moves a vector at a time, which lies along the outputs or along K. */
#include "kernels/digits.cuh"

/* Steps carry their group's limits; lanes have none, so that what remains of the two adds up. */
struct Shape {
    Group output_lanes, output_steps, k_lanes, k_steps;
    Index k_is_inside; /* whether neighbouring threads differ in K, rather than in output */
    Divisor inner_lanes, blocks;
    Index block_steps;
    Index split_steps, split_stride; /* Each split of K leaves a partial result. */
    Index vector_strides[FIRST_BOUND];
    Bound bounds[OFFSETS - FIRST_BOUND + 1];
    Digit digits[DIGITS];
};

static constexpr int RESULT_VECTOR = VECTOR_IS_SUMMED ? 1 : VECTOR;
using Sums = Vector<Sum, RESULT_VECTOR>;

struct Shared {
    Sums partial[SHARES_SUMS ? OUTPUTS_AT_ONCE : 1][SHARES_SUMS ? THREADS : 1];
    Location outputs[THREADS], k[THREADS];
};

/* Offsets are 0 out of bounds, so that it is safe to read there. */
static DEVICE Location combine(const Location &lane, const Location &step) {
    Location at = {{},
                   {lane.remaining[0] + step.remaining[0], lane.remaining[1] + step.remaining[1]}};
    UNROLL for (int t = 0; t < OFFSETS; t++) at.offsets[t] =
        is_inside(at) ? lane.offsets[t] + step.offsets[t] : 0;
    return at;
}

/* Reads a vector. Past one of the COUNT bounds from FIRST on, it gives zeros and clears `is_real`.
 */
template <int TENSOR, Spacing SPACING, int FIRST, int COUNT, class T>
static DEVICE Vector<T, VECTOR> read(const Shape &shape, const T *data, const Location &output,
                                     const Location &k, bool &is_real) {
    if constexpr (BOUNDS_OF_A || BOUNDS_OF_B) {
        bool exists = true;
        UNROLL for (int i = FIRST; i < FIRST + COUNT; i++) {
            exists &= is_within(output.offsets[FIRST_BOUND + i] + k.offsets[FIRST_BOUND + i],
                                shape.bounds[i]);
        }
        if constexpr (IS_REDO) is_real &= exists;
        if (!exists) return {};
    }
    return gather<SPACING, VECTOR>(data + (output.offsets[TENSOR] + k.offsets[TENSOR]),
                                   shape.vector_strides[TENSOR]);
}

/* Adds K_AT_ONCE steps to each sum. All the loads come first, so that they overlap. */
template <int K_COUNT>
static DEVICE void add_terms(const Shape &shape, const Call &call,
                             const Location (&outputs)[OUTPUTS_AT_ONCE], const Location &lane,
                             const Location *steps, Sums (&sums)[OUTPUTS_AT_ONCE]) {
    Vector<TypeOfA, VECTOR> a[K_COUNT][OUTPUTS_AT_ONCE];
    [[maybe_unused]] Vector<TypeOfB, VECTOR> b[K_COUNT][OUTPUTS_AT_ONCE];
    bool exists[K_COUNT][OUTPUTS_AT_ONCE];
    UNROLL for (int k = 0; k < K_COUNT; k++) {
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
    UNROLL for (int k = 0; k < K_COUNT; k++) {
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

/* Adds up the sums of the lanes along K in a fixed order, eight at a time. Lane 0 ends with the
 * total. */
static DEVICE void share_sums(int thread, int lane, int lanes, int apart, Shared &shared,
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

template <class T> static DEVICE bool is_finite(T x) {
    if constexpr (is_complex<T>) return is_finite(x.re) && is_finite(x.im);
    else return x - x == 0;
}

/* A copy starts from this, since 0 + -0 would lose its sign. */
template <class T> static DEVICE T negative_zero() {
    if constexpr (is_complex<T>) return {-0.0f, -0.0f};
    else return T(-0.0f);
}

static DEVICE void write_sums(const Shape &shape, const Call &call, Sums sums, const Location &at,
                              TypeOfC *c) {
    TypeOfC *to = c + at.offsets[C];
    if constexpr (HAS_EPILOGUE)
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

template <class Given> static DEVICE void run(const Call &call, const Given &given) {
    /* A redo recomputes a result without its padding, if its first extra is not finite. */
    if constexpr (IS_REDO) {
        if (is_finite(*(const Sum *)call.extras[0])) return;
    }

    const Shape &shape = given;
    Shared &shared = *(Shared *)shared_memory();
    const int thread = thread_index();
    const auto [outer, inner] = divide(thread, shape.inner_lanes);
    const int output_lane = shape.k_is_inside ? outer : inner;
    const int k_lane = shape.k_is_inside ? inner : outer;
    const bool has_work = output_lane < shape.output_lanes.size && k_lane < shape.k_lanes.size;
    const Location own_output = locate(shape.digits, shape.output_lanes, output_lane);
    const Location own_k = locate(shape.digits, shape.k_lanes, k_lane);

    const auto [split, block] = divide(block_index(), shape.blocks);
    const Index first_output = block * shape.block_steps, first_k = split * shape.split_steps;
    const int output_steps = smaller(shape.block_steps, shape.output_steps.size - first_output);
    const Index k_steps = smaller(shape.split_steps, shape.k_steps.size - first_k);
    const auto tabulate_k = [&](Index first) {
        if (first + thread < k_steps)
            shared.k[thread] = locate(shape.digits, shape.k_steps, first_k + first + thread);
    };
    if (thread < shape.block_steps)
        shared.outputs[thread] = locate(shape.digits, shape.output_steps, first_output + thread);
    tabulate_k(0);
    sync_block();

    KEEP_LOOP for (int step = 0; step < output_steps; step += OUTPUTS_AT_ONCE) {
        Location outputs[OUTPUTS_AT_ONCE];
        UNROLL for (int i = 0; i < OUTPUTS_AT_ONCE; i++) outputs[i] =
            combine(own_output, shared.outputs[step + i]);

        Sums sums[OUTPUTS_AT_ONCE] = {};
        if (!HAS_B && !VECTOR_IS_SUMMED && !SHARES_SUMS && shape.k_steps.size == 1) {
            UNROLL for (int i = 0; i < OUTPUTS_AT_ONCE; i++) {
                UNROLL for (int v = 0; v < RESULT_VECTOR; v++) sums[i].at[v] = negative_zero<Sum>();
            }
        }
        KEEP_LOOP for (Index first = 0; first < k_steps; first += THREADS) {
            if (k_steps > THREADS && (first || step)) {
                sync_block();
                tabulate_k(first);
                sync_block();
            }
            const int count = has_work ? smaller<Index>(THREADS, k_steps - first) : 0;
            int k = 0;
            KEEP_LOOP for (; k + K_AT_ONCE <= count; k += K_AT_ONCE) {
                add_terms<K_AT_ONCE>(shape, call, outputs, own_k, shared.k + k, sums);
            }
            KEEP_LOOP for (; K_AT_ONCE > 1 && k < count; k++) {
                add_terms<1>(shape, call, outputs, own_k, shared.k + k, sums);
            }
        }
        if constexpr (SHARES_SUMS) {
            share_sums(thread, has_work ? k_lane : THREADS, shape.k_lanes.size,
                       shape.k_is_inside ? 1 : shape.inner_lanes.value, shared, sums);
        }
        UNROLL for (int i = 0; i < OUTPUTS_AT_ONCE; i++) {
            if (has_work && k_lane == 0 && is_inside(outputs[i]))
                write_sums(shape, call, sums[i], outputs[i], call.c + split * shape.split_stride);
        }
    }
}
