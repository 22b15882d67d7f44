/* Applies the cost model to a partial mapping. model.py has it for a whole one.
 *
 * A stream's terms settle at the first loop that moves its operand, or else at its parent: every
 * loop from there outwards just multiplies them, and the tile says what those loops multiply to.
 */
#include "winners.h"

typedef struct {
    const problem *problem;
    const step *steps;
    const choice *choice;
    int stream_at[MEMORIES][OPERANDS]; /* This one passes each memory's loops, or NONE. */
    int64_t prime_count;
    const step *primes[PRIMES];
    double powers[PRIMES][64];
    uint64_t tight; /* The whole problem would overfill these memories. */

    /* Only the ports that could be slower than the multipliers are tracked. */
    int cost_count;
    double unit_costs[STREAMS][TERMS][1 + PORTS], leakages[1 + PORTS];
    int leaks_next[1 + PORTS]; /* This port next ends a leakage, or is the last. */
    double slack[MEMORIES][1 << OPERANDS][1 + PORTS]; /* No cost can still grow by more. */
} model;

/* A state, unpacked. */
typedef struct {
    double tile[DIMENSIONS], left[DIMENSIONS];
    double rounds; /* The loops that are left multiply to this. */
    double carried;
    int level;
} position;

static const double ONES[DIMENSIONS] = {1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1};

static inline void unpack(const model *m, uint64_t packed, double extents[DIMENSIONS]) {
    memcpy(extents, ONES, sizeof ONES);
    for (int64_t at = 0; at < m->prime_count; at++) {
        const step *prime = m->primes[at];
        extents[prime->dimension] *=
            m->powers[at][(packed & prime->field) >> __builtin_ctzll(prime->field)];
    }
}

static inline position position_of(const model *m, const state *x) {
    position at = {.rounds = 1, .carried = x->carried, .level = x->level};
    unpack(m, x->tile, at.tile);
    for (int d = 0; d < m->problem->dimension_count; d++) {
        at.rounds *= at.left[d] = m->choice->temporal[d] / at.tile[d];
        if (x->level == 0) at.carried *= at.tile[d];
    }
    return at;
}

static bool fits_in(const model *m, int level, const double *tile) {
    const problem *p = m->problem;
    double values = 0;
    EACH_BIT(x, p->memories[level].keeps)
    values += span(&p->operands[x], tile, m->choice->inside[level], p->is_factorflow);
    return values <= p->memories[level].capacity;
}

/* The outer memories will hold this tile too. */
static bool fits(const model *m, int level, const double *tile) {
    EACH_BIT(outer, m->tight >> level << level) {
        if (!fits_in(m, outer, tile)) return false;
    }
    return true;
}

/* Returns the window along which a loop over `d` slides the stream's tile with a halo, if any. */
static inline const window *halo_window(const model *m, int at, int level, int d) {
    const stream *s = &m->problem->streams[at];
    const operand *x = &m->problem->operands[s->operand];
    if (x->plain >> d & 1 || (s->child == MULTIPLIERS && level == 0)) return NULL;
    const window *w = x->windows;
    while (w->dimensions[0] != d && w->dimensions[1] != d) w++;
    const int64_t both = 1 << w->dimensions[0] | 1 << w->dimensions[1];
    return m->choice->streams[at].no_halo[level] & both ? NULL : w;
}

/* Computes a stream's final terms. `halo`, if there is one, is that of the loop `by`. */
static void settle(const model *m, int at, const position *here, const window *halo, const step *by,
                   double terms[TERMS]) {
    const problem *p = m->problem;
    const stream *s = &p->streams[at];
    const stream_costs *own = &m->choice->streams[at];
    const operand *x = &p->operands[s->operand];
    const bool is_held = s->child == MULTIPLIERS;
    const double tile = is_held ? here->carried : span(x, here->tile, m->choice->inside[s->child], false);
    for (int t = 0; t < TERMS; t++) terms[t] = tile * own->transfers[s->parent][t] * here->rounds;
    if (halo) {
        double extents[2];
        for (int i = 0; i < 2; i++) {
            const int64_t d = halo->dimensions[i];
            extents[i] = here->tile[d] * m->choice->inside[here->level][d];
        }
        const double first = window_span(halo, extents[0], extents[1]);
        extents[halo->dimensions[1] == by->dimension] *= p->is_factorflow ? by->factor : 2;
        double swept = window_span(halo, extents[0], extents[1]);
        if (!p->is_factorflow) swept = first + (by->factor - 1) * (swept - first);
        for (int t = 0; t < TERMS; t++) {
            const double inner = own->transfers[here->level][t];
            terms[t] = (double)(uint64_t)(tile * inner / first) * swept
                * (own->transfers[s->parent][t] / inner) * (here->rounds / by->factor);
        }
    }
    for (int t = 0; t < TERMS; t++) terms[t] *= own->repeats[t];
    if (s->operand != OUT) {
        terms[UPDATES] = 0;
    } else if (!p->has_bias && p->is_factorflow) {
        double visits = is_held ? here->carried : 1;
        EACH_BIT(d, ~x->relevant & ((1 << p->dimension_count) - 1)) visits *= here->left[d];
        terms[DOWN] -= terms[DOWN] / visits;
    } else if (!p->has_bias) {
        terms[DOWN] -= own->first_touches;
    }
}

/* Adds what settling a stream costs beyond its least. */
static inline void charge(const model *m, int at, const position *here, const window *halo,
                          const step *by, double *costs) {
    double terms[TERMS];
    settle(m, at, here, halo, by, terms);
    for (int t = 0; t < (m->problem->streams[at].operand == OUT ? TERMS : 1); t++) {
        const double excess = terms[t] - m->choice->streams[at].least[t];
        for (int i = 0; i < m->cost_count; i++) costs[i] += excess * m->unit_costs[at][t][i];
    }
}

/* Bounds a label's final cost. A port that cannot overtake the slowest is raised until it
 * just could, which changes no result and lets labels that differ only there be compared. */
static inline point bound_of(const model *m, const state *x, double *costs) {
    double slowest[1 + PORTS];
    point bound = {costs[0], slowest[0] = m->choice->compute_cycles};
    for (int i = 1; i < m->cost_count; i++) {
        bound.latency = slowest[i] = larger(bound.latency, costs[i]);
        bound.energy += m->leakages[i] * bound.latency;
    }
    const double *slack = m->slack[x->level][x->open];
    for (int i = 1; i < m->cost_count; i++)
        costs[i] = larger(costs[i], slowest[m->leaks_next[i]] - slack[i]);
    return bound;
}

static void read_problem(model *m, const problem *p, const step *steps) {
    m->problem = p, m->steps = steps, m->prime_count = 0;
    for (const step *x = steps; x < steps + p->first_step[p->dimension_count]; x++) {
        if (x->prime_count > 1) continue;
        double *powers = m->powers[m->prime_count];
        m->primes[m->prime_count++] = x;
        for (uint64_t e = 0; e <= x->field / x->increment; e++)
            powers[e] = e ? powers[e - 1] * x->factor : 1;
    }
    memset(m->stream_at, NONE, sizeof m->stream_at);
    for (int at = 0; at < p->stream_count; at++) {
        for (int level = p->streams[at].child + 1; level <= p->streams[at].parent; level++)
            m->stream_at[level][p->streams[at].operand] = at;
    }
}

static inline bool is_unsettled(const stream *s, int level, int open) {
    return s->child >= level || (s->parent >= level && open >> s->operand & 1);
}

/* Gives the costs of the mapping that has no temporal loop yet. */
static void read_choice(model *m, const choice *c, double *costs) {
    const problem *p = m->problem;
    m->choice = c, m->tight = 0;
    for (int level = 0; level < p->memory_count; level++)
        m->tight |= (uint64_t)!fits_in(m, level, c->temporal) << level;

    const position start = position_of(m, &(state){.carried = 1});
    double most[STREAMS][TERMS]; /* A stream that settles at once has no reuse at all. */
    for (int at = 0; at < p->stream_count; at++) {
        settle(m, at, &start, NULL, NULL, most[at]);
        for (int t = 0; t < TERMS; t++) most[at][t] -= c->streams[at].least[t];
    }

    m->cost_count = 0;
    for (int i = 0; i <= 3 * p->memory_count; i++) {
        double ceiling = c->least[i];
        for (int at = 0; at < p->stream_count; at++) {
            for (int t = 0; t < TERMS; t++) {
                m->unit_costs[at][t][m->cost_count] = c->streams[at].unit_costs[t][i];
                ceiling += most[at][t] * c->streams[at].unit_costs[t][i];
            }
        }
        if (i == 0 || ceiling > c->compute_cycles)
            m->leakages[m->cost_count] = 0, costs[m->cost_count++] = c->least[i];
        if (i) m->leakages[m->cost_count - 1] += c->leakages[i - 1];
    }
    costs[0] += m->leakages[0] * c->compute_cycles;
    for (int i = m->cost_count - 1; i > 0; i--)
        m->leaks_next[i] = m->leakages[i] || i == m->cost_count - 1 ? i : m->leaks_next[i + 1];

    for (int level = 0; level < p->memory_count; level++) {
        for (int open = 0; open < 1 << OPERANDS; open++) {
            double *slack = memset(m->slack[level][open], 0, m->cost_count * sizeof *slack);
            for (int at = 0; at < p->stream_count; at++) {
                for (int i = 1; i < m->cost_count && is_unsettled(&p->streams[at], level, open); i++)
                    slack[i] += most[at][DOWN] * m->unit_costs[at][DOWN][i]
                        + most[at][UPDATES] * m->unit_costs[at][UPDATES][i];
            }
        }
    }
}
