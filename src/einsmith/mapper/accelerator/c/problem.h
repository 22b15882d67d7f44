/* These records are the search's input. tables.py fills them in, field for field.
 *
 * Memories are numbered from the innermost out. A tile is the product, for each dimension, of the
 * temporal loops chosen so far.
 */
#include <stdbool.h>
#include <stdint.h>

enum { DIMENSIONS = 12, MEMORIES = 12, OPERANDS = 3, OUT = 2, MULTIPLIERS = -1 };
enum { STREAMS = OPERANDS * MEMORIES, PORTS = 3 * MEMORIES, PRIMES = 64 };
enum { DOWN, UPDATES, TERMS };

#define EACH_BIT(bit, set)                                                                         \
    for (uint64_t rest_ = (set), bit; rest_ && (bit = __builtin_ctzll(rest_), true);               \
         rest_ &= rest_ - 1)

typedef struct {
    int64_t dimensions[2];
    double steps[2];
} window;

typedef struct {
    int64_t plain, relevant; /* Each is a set of dimensions. */
    int64_t window_count;
    window windows[DIMENSIONS / 2];
} operand;

/* A loop that could be added. A tile packs into one word, as the exponents of its primes. */
typedef struct {
    int64_t dimension, factor, prime_count;
    uint64_t increment, field; /* A prime's exponent is in the bits of `field`. */
} step;

typedef struct {
    double capacity;
    int64_t keeps, allowed;
    int64_t ranks[DIMENSIONS]; /* They count from 1 at the innermost; 0 may go anywhere. */
    int64_t demand_count;      /* So many factors are bounded, or fixed above 1. */
    int64_t demanded[DIMENSIONS], least[DIMENSIONS], most[DIMENSIONS];
} memory;

typedef struct {
    int64_t operand, parent, child;
} stream;

typedef struct {
    int64_t is_factorflow, has_bias;
    int64_t dimension_count, memory_count, stream_count;
    int64_t first_step[DIMENSIONS + 1]; /* A dimension's steps are its divisors, primes first. */
    operand operands[OPERANDS];
    memory memories[MEMORIES];
    stream streams[STREAMS];
} problem;

/* With the spatial loops chosen, costs are linear in the streams' terms. */
typedef struct {
    double transfers[MEMORIES][TERMS], repeats[TERMS], first_touches;
    int64_t no_halo[MEMORIES];
    double least[TERMS];
    double unit_costs[TERMS][1 + PORTS]; /* They are in energy, and in each port's cycles. */
} stream_costs;

typedef struct {
    double temporal[DIMENSIONS];         /* The spatial loops leave these extents. */
    double inside[MEMORIES][DIMENSIONS]; /* These spatial loops lie inside each memory. */
    double compute_cycles;
    double least[1 + PORTS]; /* These costs have every term at its least. */
    double leakages[PORTS];  /* Each lasts as long as the slowest port up to it. */
    stream_costs streams[STREAMS];
} choice;

static inline double larger(double x, double y) { return x > y ? x : y; }

static inline double window_span(const window *w, double first, double second) {
    return first * second - larger(0, first - w->steps[1]) * larger(0, second - w->steps[0]);
}

/* Counts the values of an operand under a tile and some spatial loops. */
static inline double span(const operand *x, const double *tile, const double *spatial,
                          bool ignores_steps) {
    double values = 1;
    EACH_BIT(d, x->plain) values *= tile[d] * spatial[d];
    for (const window *w = x->windows; w < x->windows + x->window_count; w++) {
        const int64_t a = w->dimensions[0], b = w->dimensions[1];
        const double first = tile[a] * spatial[a], second = tile[b] * spatial[b];
        values *= ignores_steps ? first + second - 1 : window_span(w, first, second);
    }
    return values;
}
