/* What generated loops use. Every value is a vector, whose lanes lie along one of the indices. */
#include "kernels/call.h"
#include "kernels/functions.h"

typedef needs plan;

EXPORT int64_t table_bytes(const plan *p) { return sizeof *p; }
EXPORT void prepare(const plan *p, char *memory) { *(needs *)memory = *p; }

/* On x86, GCC interleaves the copies of an unrolled body only when asked to. */
#if defined(__x86_64__) && !defined(__clang__) && __GNUC__ >= 12
#define INTERLEAVED __attribute__((optimize("schedule-insns", "sched-pressure")))
#else
#define INTERLEAVED
#endif

#define EACH(index, count) UNROLL for (int64_t index = 0; index < (count); index++)
/* A loop of one step of a register tile runs a quarter slower on Zen 3. */
#define TWO_AT_A_TIME _Pragma("GCC unroll 2")

INLINE int64_t larger(int64_t x, int64_t y) { return x > y ? x : y; }
INLINE int64_t wrapped(int64_t at, int64_t extent) {
    return (uint64_t)at < (uint64_t)extent ? at : (at % extent + extent) % extent;
}

INLINE vec read_vector(const scalar *at) { return READ_AS(vec, (const char *)at); }
INLINE scalar read_scalar(const scalar *at) { return READ_AS(scalar, (const char *)at); }
INLINE vec broadcast(const scalar *at) { return splat(read_scalar(at)); }
INLINE void write_vector(scalar *at, vec value) { WRITE_AS(vec, (char *)at, value); }

/* Returns the number of each 32-bit word's lane. */
INLINE words lane_numbers(void) {
    words numbers = {0};
    EACH(word, VECTOR_BYTES / 4) numbers[word] = (int32_t)(word / (SCALAR_BYTES / 4));
    return numbers;
}

INLINE int32_t within_vector(int64_t lane) { return (int32_t)larger(0, smaller(lane, LANES)); }

/* Lanes from `count` on take the other value. */
INLINE vec first_lanes(vec value, int64_t count, vec other) {
    return choose((truths)(lane_numbers() < within_vector(count)), value, other);
}

/* Reads the lanes from `first` up to `end`. The others are zero, and their memory is not touched.
 */
INLINE vec read_lanes(const scalar *at, int64_t first, int64_t end) {
    if (first <= 0 && end >= LANES) return read_vector(at);
#if HAS_AVX512
    const uint32_t below = (1u << within_vector(first) * (SCALAR_BYTES / 4)) - 1;
    const uint16_t mask =
        (uint16_t)(((1u << within_vector(end) * (SCALAR_BYTES / 4)) - 1) & ~below);
    return (vec)__builtin_ia32_loadups512_mask((const float *)at, (floats){0}, mask);
#elif HAS_AVX
    const words lanes = lane_numbers();
    const words mask = (lanes >= within_vector(first)) & (lanes < within_vector(end));
    return (vec)__builtin_ia32_maskloadps256((const floats *)at, mask);
#else
    vec_parts parts = {0};
    EACH(lane, LANES) {
        if (first <= lane && lane < end)
            parts.lanes[lane] = READ_AS(scalar, (const char *)(at + lane));
    }
    return parts.whole;
#endif
}

INLINE void write_lane(scalar *at, vec value, int64_t lane) {
    EACH(part, PARTS) WRITE_AS(real, (char *)at + part * REAL_BYTES, value[lane * PARTS + part]);
}

INLINE void write_narrow_lane(char *at, vec value, int64_t lane) {
    write_result(at, (scalar){{value[lane * PARTS]}});
}

INLINE void write_lanes(scalar *at, vec value, int64_t count) {
    if (count >= LANES) write_vector(at, value);
    else if (is_native(C_TYPE)) store_first((char *)at, value, (int)count);
    else
        for (int64_t lane = 0; lane < count; lane++) write_lane(at + lane, value, lane);
}

INLINE vec from_lanes(const scalar lanes[LANES]) {
    lane128 lane128s[LANE128S];
    EACH(p, LANE128S) {
        lane128 some = {0};
        EACH(at, PER_LANE128 * PARTS)
        some[at] = lanes[p * PER_LANE128 + at / PARTS].part[at % PARTS];
        lane128s[p] = some;
    }
    return join(lane128s);
}

/* Reads each `lane` by itself. Those that fail the condition are zero. */
#define GATHER(condition, element)                                                                 \
    __extension__({                                                                                \
        scalar gathered[LANES];                                                                    \
        EACH(lane, LANES) gathered[lane] = (condition) ? (element) : (scalar){{0}};                \
        from_lanes(gathered);                                                                      \
    })

/* Notes where each lane's row starts. Lanes past the last row repeat it. */
INLINE void row_offsets(int64_t offsets[LANES], int64_t row, int64_t rows, int64_t step) {
    EACH(lane, LANES) offsets[lane] = smaller(row + lane, rows - 1) * step * SCALAR_BYTES;
}

/* Copies rows that are `step` apart into a tile in which each column is adjacent, and `pitch` from
 * the next. The last columns move back, so as to fill a 128-bit lane. */
INLINE void pack_rows(scalar *tile, int64_t pitch, const scalar *from, int64_t step, int64_t rows,
                      const int64_t columns) {
    const int count = (int)smaller(columns, PER_LANE128);
    for (int64_t row = 0, offsets[LANES]; row < rows; row += LANES) {
        row_offsets(offsets, row, rows, step);
        for (int64_t next = 0; next < columns; next += count) {
            const int64_t column = smaller(next, columns - count);
            vec own[PER_LANE128];
            gather_transposed(SUM_TYPE, (const char *)(from + column), offsets, count, own);
            EACH(at, PER_LANE128) {
                if (at < count) write_vector(tile + (column + at) * pitch + row, own[at]);
            }
        }
    }
}

/* Undoes `pack_rows`. */
INLINE void unpack_rows(const scalar *tile, int64_t pitch, scalar *to, int64_t step, int64_t rows,
                        const int64_t columns) {
    const int count = (int)smaller(columns, PER_LANE128);
    for (int64_t row = 0, offsets[LANES]; row < rows; row += LANES) {
        row_offsets(offsets, row, rows, step);
        for (int64_t next = 0; next < columns; next += count) {
            const int64_t column = smaller(next, columns - count);
            vec own[PER_LANE128] = {{0}};
            EACH(at, PER_LANE128) {
                if (at < count) own[at] = read_vector(tile + (column + at) * pitch + row);
            }
            scatter_transposed((char *)(to + column), offsets, count, own);
        }
    }
}

/* Several quotients in a sum share one division. A subnormal divisor is first scaled, and each
 * dividend with it, since its reciprocal would overflow. */
INLINE vec divisor_scale(vec y) {
    const truths is_subnormal = without_sign(y) < power_of_two((truths){0} + (1 - EXPONENT_BIAS));
    return choose(is_subnormal, splat_real((real)(1ull << (FRACTION_BITS + 2))), splat_real(1));
}

/* Returns `first + step * lane` in each lane. */
INLINE vec counting(int64_t first, int64_t step) {
    vec steps = {0};
    EACH(lane, LANES) steps[lane * PARTS] = (real)(step * lane);
    return constant((real)first, 0) + steps;
}

/* Returns `(first + step * lane) % period` in each lane, as Python defines it. */
INLINE vec remainders(int64_t first, int64_t step, const int64_t period) {
    vec steps = {0};
    EACH(lane, LANES) steps[lane * PARTS] = (real)wrapped(step * lane, period);
    const vec sums = constant((real)wrapped(first, period), 0) + steps;
    return choose(sums >= (real)period, sums - (real)period, sums);
}

/* Exchanges the lanes whose numbers differ in one bit. */
INLINE vec exchanged(vec value, const int64_t bit) {
    vec result = {0};
    EACH(at, LANES * PARTS) result[at] = value[at ^ bit * PARTS];
    return result;
}

/* Gives every lane the reduction of all the lanes. */
#define ACROSS_LANES(function, value)                                                              \
    __extension__({                                                                                \
        vec joined = (value);                                                                      \
        EACH(bit, __builtin_ctz(LANES)) joined = function(joined, exchanged(joined, 1 << bit));    \
        joined;                                                                                    \
    })

/* A logsumexp in the making is `top + log(total)`, where `top` is the largest value so far. */
typedef struct {
    vec top, total;
} log_sum;

INLINE log_sum empty_log_sum(void) { return (log_sum){constant((real)-__builtin_inf(), 0), {0}}; }
INLINE vec log_sum_value(log_sum sum) { return real_part(sum.top + logarithm(sum.total)); }

/* The smaller of the two is scaled to the larger, which takes one exponential. */
INLINE log_sum add_to_log_sum(log_sum sum, vec x) {
    const vec scale = real_exponential(choose(x == sum.top, (vec){0}, -without_sign(x - sum.top)));
    const vec total = choose(x > sum.top, sum.total * scale + 1, sum.total + scale);
    return (log_sum){maximum(sum.top, x), total};
}

INLINE vec log_add_exp(vec x, vec y) {
    return log_sum_value(add_to_log_sum((log_sum){x, splat_real(1)}, y));
}
