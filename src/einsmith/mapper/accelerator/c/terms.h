/* Applies the cost model to a partial mapping. model.py has it for a whole one.
 *
 * A stream's terms settle at the first loop that moves its operand, or else at its parent: every
 * loop from there outwards just multiplies them, and the tile says what those loops multiply to.
 */
#include "winners.h"

typedef struct {
    const problem *problem;
    const choice *choice;
    const tile_size *const *tile_sizes;
    int wholes[DIMENSIONS], shifts[DIMENSIONS + 1]; /* A tile's last places, and their bits. */
    uint64_t fields[DIMENSIONS], demanded[MEMORIES];

    int stream_count, keeps[MEMORIES];
    stream streams[STREAMS];
    int stream_at[MEMORIES][OPERANDS]; /* This one passes each memory's loops, or NONE. */
    uint64_t tight;                    /* The whole problem would overfill these memories. */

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

static inline int place_of(const model *m, uint64_t packed, int d) {
    return (packed & m->fields[d]) >> m->shifts[d];
}

static inline void unpack(const model *m, uint64_t packed, double extents[DIMENSIONS]) {
    for (int d = 0; d < m->problem->dimension_count; d++)
        extents[d] = m->tile_sizes[d][place_of(m, packed, d)].size;
}

static inline position position_of(const model *m, const state *x) {
    position at = {.rounds = 1, .carried = x->carried, .level = x->level};
    unpack(m, x->tile, at.tile);
    for (int d = 0; d < m->problem->dimension_count; d++) {
        at.rounds *= at.left[d] = ceil_div(m->choice->steps[d], at.tile[d]);
        if (x->level == 0 && m->problem->is_factorflow) at.carried *= at.tile[d];
    }
    return at;
}

static inline void extents_at(const model *m, int level, const double *tile, double *extents) {
    for (int d = 0; d < m->problem->dimension_count; d++)
        extents[d] =
            smaller(tile[d] * spread_at(m->choice, level)->inside[d], m->problem->sizes[d]);
}

static bool fits_in(const model *m, int level, const double *tile) {
    const problem *p = m->problem;
    double extents[DIMENSIONS], bits = 0;
    extents_at(m, level, tile, extents);
    EACH_BIT(x, m->keeps[level])
    bits += p->memories[level].widths[x] * span(&p->operands[x], extents, p->is_factorflow);
    return bits <= p->memories[level].capacity;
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
    const stream *s = &m->streams[at];
    const operand *x = &m->problem->operands[s->operand];
    if (x->plain >> d & 1 || (s->child == MULTIPLIERS && level == 0)) return NULL;
    const window *w = x->windows;
    while (w->dimensions[0] != d && w->dimensions[1] != d) w++;
    const double *outer = spread_at(m->choice, level)->inside;
    const double *inner =
        spread_at(m->choice, m->problem->is_factorflow ? level - 1 : s->child)->inside;
    const int64_t a = w->dimensions[0], b = w->dimensions[1];
    return outer[a] > inner[a] || outer[b] > inner[b] ? NULL : w;
}

static void settle_as_factorflow(const model *m, const stream *s, const position *here,
                                 const loop *by, double terms[TERMS]) {
    const operand *x = &m->problem->operands[s->operand];
    const bool is_held = s->child == MULTIPLIERS;
    double extents[DIMENSIONS];
    extents_at(m, s->child, here->tile, extents);
    const double tile = is_held ? here->carried : span(x, extents, false);
    terms[UPDATES] = 0;
    for (int t = 0; t < (s->operand == OUT ? TERMS : 1); t++) {
        const double outer = transfers(m->choice, s, s->parent, t);
        terms[t] = tile * outer * here->rounds;
        if (by->halo) {
            const int64_t a = by->halo->dimensions[0], b = by->halo->dimensions[1];
            const double factor = by->size / here->tile[by->dimension];
            const double inner = transfers(m->choice, s, here->level, t);
            extents_at(m, here->level, here->tile, extents);
            const double first = window_span(by->halo, extents[a], extents[b]);
            extents[by->dimension] *= factor;
            terms[t] = (double)(uint64_t)(tile * inner / first)
                * window_span(by->halo, extents[a], extents[b]) * (outer / inner)
                * (here->rounds / factor);
        }
        terms[t] *= s->repeats[t];
    }
    if (s->operand == OUT && !m->problem->has_bias) {
        double visits = is_held ? here->carried : 1;
        EACH_BIT(d, x->irrelevant) visits *= here->left[d];
        terms[DOWN] -= terms[DOWN] / visits;
    }
}

/* Computes how far a stream's terms exceed their least, if `by` is the first loop to move it. */
static inline void settle(const model *m, int at, const position *here, const loop *by,
                          double excess[TERMS]) {
    const stream *s = &m->streams[at];
    if (m->problem->is_factorflow) settle_as_factorflow(m, s, here, by, excess);
    else count_terms(m->choice, s, here->tile, here->left, by, excess);
    for (int t = 0; t < TERMS; t++) excess[t] -= s->least[t];
}

/* Adds what settling a stream costs beyond its least. */
static inline void charge(const model *m, int at, const position *here, const loop *by,
                          double *costs) {
    double excess[TERMS];
    settle(m, at, here, by, excess);
    for (int t = 0; t < (m->streams[at].operand == OUT ? TERMS : 1); t++) {
        for (int i = 0; i < m->cost_count; i++) costs[i] += excess[t] * m->unit_costs[at][t][i];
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

/* Takes up a choice of spatial loops, and lays out the word that packs a tile. */
static void use_choice(model *m, const choice *c, const tile_size *const *tile_sizes) {
    const problem *p = m->problem = c->problem;
    m->choice = c, m->tile_sizes = tile_sizes;
    for (int d = 0; d < p->dimension_count; d++) {
        int whole = 0;
        while (tile_sizes[d][whole].size < c->steps[d]) whole++;
        const int bits = outermost_of(whole) + 1;
        m->wholes[d] = whole, m->shifts[d + 1] = m->shifts[d] + bits;
        m->fields[d] = ((UINT64_C(1) << bits) - 1) << m->shifts[d];
    }
    for (int level = 0; level < p->memory_count; level++) {
        const memory *own = &p->memories[level];
        m->demanded[level] = 0;
        for (int at = 0; at < own->demand_count; at++)
            EACH_BIT(d, own->demanded[at]) m->demanded[level] |= m->fields[d];
    }
}

/* Takes up the memories that keep each operand. Returns false if not even one step fits them. */
static bool use_keepers(model *m, const int64_t keepers[OPERANDS]) {
    const problem *p = m->problem;
    memset(m->keeps, 0, sizeof m->keeps);
    for (int x = 0; x < OPERANDS; x++) EACH_BIT(level, keepers[x]) m->keeps[level] |= 1 << x;
    m->tight = 0;
    for (int level = 0; level < p->memory_count; level++)
        m->tight |= (uint64_t)!fits_in(m, level, m->choice->steps) << level;
    if (m->tight >> (p->memory_count - 1) || !fits(m, 0, ONES)) return false;

    m->stream_count = 0;
    for (int x = 0; x < OPERANDS; x++)
        m->stream_count += list_streams(m->choice, x, keepers[x], m->streams + m->stream_count);
    memset(m->stream_at, NONE, sizeof m->stream_at);
    for (int at = 0; at < m->stream_count; at++) {
        for (int level = m->streams[at].child + 1; level <= m->streams[at].parent; level++)
            m->stream_at[level][m->streams[at].operand] = at;
    }
    return true;
}

static inline bool is_unsettled(const stream *s, int level, int open) {
    return s->child >= level || (s->parent >= level && open >> s->operand & 1);
}

/* Picks the ports to track, and drops the others from the least costs. */
static void track_ports(model *m, double *costs) {
    const choice *c = m->choice;
    const int ports = 3 * m->problem->memory_count;
    const position start = position_of(m, &(state){.carried = 1});
    double growth[STREAMS][1 + PORTS]; /* A stream that settles at once has no reuse at all. */
    for (int at = 0; at < m->stream_count; at++) {
        double excess[TERMS];
        settle(m, at, &start, &NO_HALO, excess);
        memset(growth[at], 0, (1 + ports) * sizeof(double));
        add_costs(c, &m->streams[at], excess, growth[at]);
        for (int t = 0; t < (m->streams[at].operand == OUT ? TERMS : 1); t++) {
            memset(m->unit_costs[at][t], 0, (1 + ports) * sizeof(double));
            add_costs(c, &m->streams[at], (double[]){t == DOWN, t == UPDATES},
                      m->unit_costs[at][t]);
        }
    }

    m->cost_count = 0;
    for (int i = 0; i <= ports; i++) {
        double ceiling = costs[i];
        for (int at = 0; at < m->stream_count; at++) ceiling += growth[at][i];
        if (i == 0 || ceiling > c->compute_cycles) {
            const int kept = m->cost_count++;
            m->leakages[kept] = 0, costs[kept] = costs[i];
            for (int at = 0; at < m->stream_count; at++) {
                growth[at][kept] = growth[at][i];
                for (int t = 0; t < TERMS; t++)
                    m->unit_costs[at][t][kept] = m->unit_costs[at][t][i];
            }
        }
        if (i) m->leakages[m->cost_count - 1] += c->leakages[i - 1];
    }
    costs[0] += m->leakages[0] * c->compute_cycles;
    for (int i = m->cost_count - 1; i > 0; i--)
        m->leaks_next[i] = m->leakages[i] || i == m->cost_count - 1 ? i : m->leaks_next[i + 1];

    for (int level = 0; level < m->problem->memory_count; level++) {
        for (int open = 0; open < 1 << OPERANDS; open++) {
            double *slack = memset(m->slack[level][open], 0, m->cost_count * sizeof *slack);
            for (int at = 0; at < m->stream_count; at++) {
                if (!is_unsettled(&m->streams[at], level, open)) continue;
                for (int i = 1; i < m->cost_count; i++) slack[i] += growth[at][i];
            }
        }
    }
}
