/* These records are the search's input. tables.py fills them in, field for field.
 *
 * Memories are numbered from the innermost out. A tile is the product, for each dimension, of the
 * temporal loops chosen so far, or the whole number of steps if that is less.
 */
#include <stdbool.h>
#include <stdint.h>

enum { DIMENSIONS = 12, MEMORIES = 12, FANOUTS = 24, OPERANDS = 3, OUT = 2, MULTIPLIERS = -1 };
enum { STREAMS = OPERANDS * MEMORIES, PORTS = 3 * MEMORIES, DEPTHS = 80 };
enum { DOWN, UPDATES, TERMS };

#define EACH_BIT(bit, set)                                                                         \
    for (uint64_t rest_ = (set), bit; rest_ && (bit = __builtin_ctzll(rest_), true);               \
         rest_ &= rest_ - 1)

typedef struct {
    int64_t dimensions[2];
    double steps[2];
} window;

typedef struct {
    int64_t plain, relevant, irrelevant; /* Each is a set of dimensions. */
    int64_t window_count;
    window windows[DIMENSIONS / 2];
    int64_t kept, optional; /* These memories must keep it, and these may. */
} operand;

/* A dimension's tile sizes rise from 1 to the whole. Each loop adds to the depth. */
typedef struct {
    int64_t size, depth;
} tile_size;

typedef struct {
    double capacity, widths[OPERANDS];                 /* They are in bits. */
    double words[OPERANDS];                            /* A value takes so many to move. */
    double read_pj, write_pj, leak_pj, port_cycles[3]; /* A word reads, writes, or does either. */
    int64_t allowed;
    int64_t ranks[DIMENSIONS]; /* They count from 1 at the innermost; 0 may go anywhere. */
    int64_t demand_count;      /* So many factors are bounded, or fixed above 1. */
    int64_t demanded[DIMENSIONS], least[DIMENSIONS], most[DIMENSIONS];
    double largest_tile[DIMENSIONS]; /* The constraints here and inside allow no more. */
} memory;

typedef struct {
    int64_t memory; /* This is the nearest one outside it. */
    int64_t is_gated, shares[OPERANDS][TERMS];
    double mesh, hop_pj[OPERANDS];
} fanout;

typedef struct {
    int64_t is_factorflow, has_bias, has_free_drains;
    int64_t dimension_count, memory_count, fanout_count;
    double macs, mac_pj, mac_cycles, mac_leak_pj, visits;
    double sizes[DIMENSIONS];
    operand operands[OPERANDS];
    memory memories[MEMORIES];
    fanout fanouts[FANOUTS]; /* They run from the outermost in. */
} problem;

static inline double larger(double x, double y) { return x > y ? x : y; }

static inline double smaller(double x, double y) { return x < y ? x : y; }

/* Counts are whole and under 2^41, so the quotient never rounds up to a whole number. */
static inline double ceil_div(double count, double size) {
    return (int64_t)((count + size - 1) / size);
}

static inline double window_span(const window *w, double first, double second) {
    return first * second - larger(0, first - w->steps[1]) * larger(0, second - w->steps[0]);
}

/* Counts the values of an operand under these extents. */
static inline double span(const operand *x, const double *extents, bool ignores_steps) {
    double values = 1;
    EACH_BIT(d, x->plain) values *= extents[d];
    for (const window *w = x->windows; w < x->windows + x->window_count; w++) {
        const double first = extents[w->dimensions[0]], second = extents[w->dimensions[1]];
        values *= ignores_steps ? first + second - 1 : window_span(w, first, second);
    }
    return values;
}
