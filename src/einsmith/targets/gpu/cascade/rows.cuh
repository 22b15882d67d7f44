/* Tiles in registers. A warp holds 16 rows of a tile, as the matrix instructions hold their sums:
 * of each 8 columns a lane has two, in two rows. So a row lies in four lanes, and one product's
 * result is the next one's first operand as it stands (Dao, FlashAttention-2, 2023). */

enum class Method {
    MULTIPLY_ADDS,
    FLOAT64,
    TF32,
    EXACT_16_BIT,    /* The first operand's values fit the second's type. */
    BFLOAT16_HALVES, /* The first operand is split in two, and keeps 15 bits. */
    TF32_HALVES,     /* The same keeps 21 bits, with the range that float16 lacks. */
};

/* These give the place of a lane's element in its block's tile. */
DEVICE int row_in_tile(int e) {
    return thread_index() / 32 * 16 + thread_index() % 32 / 4 + e / 2 % 2 * 8;
}

DEVICE int column_in_tile(int e) { return e / 4 * 8 + thread_index() % 4 * 2 + e % 2; }

template <class T> DEVICE T from_lane(T x, int lane) {
    auto words = reinterpret<Vector<unsigned, sizeof(T) / 4>>(x);
    UNROLL for (int i = 0; i < int(sizeof(T) / 4); i++) words.at[i] = shuffle(words.at[i], lane);
    return reinterpret<T>(words);
}

template <class T, int COUNT> DEVICE void fill(T (&tile)[COUNT], T value) {
    UNROLL for (int e = 0; e < COUNT; e++) tile[e] = value;
}

template <class T, int COUNT> DEVICE void clear_columns_from(T (&tile)[COUNT], int first) {
    UNROLL for (int e = 0; e < COUNT; e++) tile[e] = column_in_tile(e) < first ? tile[e] : 0;
}

template <Reduction REDUCTION, class T> DEVICE T join(T x, T y) {
    if constexpr (REDUCTION == Reduction::SUM) {
        return x + y;
    } else if constexpr (REDUCTION == Reduction::MAX) {
        return maximum(x, y);
    } else if constexpr (REDUCTION == Reduction::MIN) {
        return minimum(x, y);
    } else {
        const T top = maximum(x, y);
        return top - top == 0 ? top + logarithm(1 + exponential(minimum(x, y) - top)) : top;
    }
}

/* Joins the four lanes' parts of their two rows to the rows' totals, in a fixed order. */
template <Reduction REDUCTION, class T> DEVICE void join_rows(T (&parts)[2], T (&totals)[2]) {
    const int lane = thread_index() % 32;
    UNROLL for (int r = 0; r < 2; r++) {
        parts[r] = join<REDUCTION>(parts[r], from_lane(parts[r], lane ^ 1));
        parts[r] = join<REDUCTION>(parts[r], from_lane(parts[r], lane ^ 2));
        totals[r] = join<REDUCTION>(totals[r], parts[r]);
    }
}

/* Returns whether the test holds in any thread. `votes` has a word for each warp. */
template <int THREAD_COUNT> DEVICE bool any_in_block(bool holds, unsigned *votes) {
    unsigned vote = holds;
    UNROLL for (int bit = 1; bit < 32; bit *= 2) vote |= shuffle(vote, (thread_index() % 32) ^ bit);
    if (thread_index() % 32 == 0) votes[thread_index() / 32] = vote;
    sync_block();
    UNROLL for (int warp = 0; warp < THREAD_COUNT / 32; warp++) vote |= votes[warp];
    return vote;
}

/* Starts copying a product's second operand to shared memory, in its own order, with zeros past its
 * ends. Its lines are `apart`, and their elements `step` apart. */
template <class Operand, int THREAD_COUNT, class T>
DEVICE void stage_operand(T *to, const void *tensor, long long origin, long long apart,
                          long long step, int k_left, int n_left) {
    constexpr int VECTOR = Operand::VECTOR, LINES = Operand::K_MAJOR ? Operand::N : Operand::K;
    constexpr int PER_LINE = Operand::K * Operand::N / LINES / VECTOR;
    const int lines = Operand::K_MAJOR ? n_left : k_left, length = Operand::K_MAJOR ? k_left : n_left;
    if (!tensor) return;
    UNROLL_BY(4) for (unsigned i = thread_index(); i < LINES * PER_LINE; i += THREAD_COUNT) {
        const int line = i / PER_LINE, along = i % PER_LINE * VECTOR;
        const int count = line < lines ? smaller(larger(length - along, 0), VECTOR) : 0;
        const T *from = (const T *)tensor + (origin + (count ? line * apart + along * step : 0));
        T *place = to + (line * Operand::PITCH + along);
        if constexpr (Operand::IS_ASYNC) {
            copy_async<VECTOR * sizeof(T)>(place, from, count * sizeof(T));
        } else {
            *place = load_or_zero(count, from);
        }
    }
}

template <class Operand> DEVICE int place_in_operand(int k, int n) {
    return Operand::K_MAJOR ? n * Operand::PITCH + k : k * Operand::PITCH + n;
}

/* A high half falls just short of its value, so the low half has the value's sign and is not zero.
 * An infinity in either operand then gives no NaN. */
DEVICE float low_half(float x, float high) { return x == high ? x : x - high; }

DEVICE float high_tf32(float x) { return round_to_tf32(x * (1 - 0x1p-11f)); }

/* Adds 8 values of K to 8 columns. The instructions want a lane to have K's values t and t + 4, and
 * it has 2t and 2t + 1. That only reorders the sum, since both operands agree. */
template <Method METHOD, class T> DEVICE void multiply_8(const T *x, T y0, T y1, T (&sums)[4]) {
    if constexpr (METHOD == Method::FLOAT64) {
        mma_f64(sums, {x[0], x[2], x[1], x[3]}, {y0, y1});
    } else {
        T high[4], low[4];
        UNROLL for (int i = 0; i < 4; i++) {
            const T value = x[i % 2 * 2 + i / 2];
            high[i] = METHOD == Method::TF32 ? round_to_tf32(value) : high_tf32(value);
            low[i] = round_to_tf32(low_half(value, high[i]));
        }
        if constexpr (METHOD == Method::TF32) {
            mma_tf32(sums, high, {round_to_tf32(y0), round_to_tf32(y1)});
        } else {
            mma_tf32(sums, low, {y0, y1});
            mma_tf32(sums, high, {y0, y1});
        }
    }
}

/* Adds 16 values of K to 8 columns, of which `y` holds the lane's 16-bit elements. */
template <Method METHOD, class Narrow>
DEVICE void multiply_16(const float *x, const unsigned (&y)[2], float (&sums)[4]) {
    if constexpr (METHOD == Method::TF32_HALVES) {
        UNROLL for (int half = 0; half < 2; half++) {
            const auto pair = reinterpret<Vector<Narrow, 2>>(y[half]);
            multiply_8<METHOD>(x + 4 * half, widen(pair.at[0]), widen(pair.at[1]), sums);
        }
    } else {
        unsigned high[4], low[4];
        UNROLL for (int i = 0; i < 4; i++) {
            const float first = x[2 * i], second = x[2 * i + 1];
            const float scale = METHOD == Method::EXACT_16_BIT ? 1 : 1 - 0x1p-8f;
            high[i] = round_pair(Narrow{}, first * scale, second * scale);
            const auto pair = reinterpret<Vector<Narrow, 2>>(high[i]);
            low[i] = round_pair(Narrow{}, low_half(first, widen(pair.at[0])),
                                low_half(second, widen(pair.at[1])));
        }
        if constexpr (METHOD == Method::BFLOAT16_HALVES) mma(Narrow{}, sums, low, y);
        mma(Narrow{}, sums, high, y);
    }
}

/* A lane needs all of its rows, which the four lanes that hold them give out in turn. */
template <class Operand, class T, class Stored>
DEVICE void multiply_plainly(const T *x, const Stored *y, T *sums) {
    const int lane = thread_index() % 32;
    KEEP_LOOP for (int giver = 0; giver < 4; giver++) {
        const Stored *own = y + place_in_operand<Operand>(2 * giver, column_in_tile(0));
        UNROLL for (int k = 0; k < Operand::K; k += 8) {
            T rows[4];
            UNROLL for (int i = 0; i < 4; i++) rows[i] = from_lane(x[k / 2 + i], lane / 4 * 4 + giver);
            UNROLL for (int n = 0; n < Operand::N; n += 8) {
                UNROLL for (int line = 0; line < 2; line++) {
                    const Stored *at = own + place_in_operand<Operand>(k, n) + line * Operand::PITCH;
                    const auto pair = convert_each<T>(load<2>(at));
                    UNROLL for (int i = 0; i < 4; i++) {
                        const int row = i / 2 * 2, v = i % 2;
                        T &sum = sums[n / 2 + row + (Operand::K_MAJOR ? line : v)];
                        sum += rows[row + (Operand::K_MAJOR ? v : line)] * pair.at[v];
                    }
                }
            }
        }
    }
}

/* Adds the product of a tile in registers and an operand in shared memory to another tile. */
template <class Operand, class T, class Stored>
DEVICE void multiply_tile(const T (&x)[Operand::K / 2], const Stored *y, T (&sums)[Operand::N / 2]) {
    constexpr Method METHOD = Operand::METHOD;
    const int lane = thread_index() % 32;
    if constexpr (METHOD == Method::MULTIPLY_ADDS) {
        multiply_plainly<Operand>(x, y, sums);
    } else if constexpr (sizeof(Stored) == 2) {
        const int matrix = lane / 8;
        const Stored *own = y + place_in_operand<Operand>(matrix % 2 * 8, matrix / 2 * 8)
            + lane % 8 * Operand::PITCH;
        UNROLL for (int k = 0; k < Operand::K; k += 16) {
            UNROLL for (int n = 0; n < Operand::N; n += 16) {
                unsigned words[4];
                ldmatrix<!Operand::K_MAJOR>(own + place_in_operand<Operand>(k, n), words);
                UNROLL for (int i = 0; i < 2; i++) {
                    multiply_16<METHOD, Stored>(x + k / 2, {words[2 * i], words[2 * i + 1]},
                                                (T(&)[4])sums[n / 2 + 4 * i]);
                }
            }
        }
    } else {
        /* Single precision may go through the double-precision tensor cores. */
        using Wide = Either<METHOD == Method::FLOAT64, double, T>;
        Wide wide[Operand::N / 8][4];
        UNROLL for (int e = 0; e < Operand::N / 2; e++) wide[e / 4][e % 4] = sums[e];
        const Stored *own = y + place_in_operand<Operand>(lane % 4 * 2, lane / 4);
        UNROLL for (int k = 0; k < Operand::K; k += 8) {
            const Wide rows[4] = {x[k / 2], x[k / 2 + 1], x[k / 2 + 2], x[k / 2 + 3]};
            UNROLL for (int n = 0; n < Operand::N; n += 8) {
                const Stored *at = own + place_in_operand<Operand>(k, n);
                Vector<T, 2> pair;
                if constexpr (Operand::K_MAJOR) {
                    pair = reinterpret<Vector<T, 2>>(read_together((const Bits<sizeof pair> *)at));
                } else {
                    pair = {{read_together(at), read_together(at + Operand::PITCH)}};
                }
                multiply_8<METHOD, Wide>(rows, pair.at[0], pair.at[1], wide[n / 8]);
            }
        }
        UNROLL for (int e = 0; e < Operand::N / 2; e++) sums[e] = T(wide[e / 4][e % 4]);
    }
}
