/* Prices an operand's streams under one choice of spatial loops. model.py has the same rules.
 *
 * With that choice made, costs are linear in the streams' terms. A list of costs has the energy,
 * and then the cycles of each port from the innermost out.
 */
#include "problem.h"

#include <string.h>

/* The spatial loops, as one level sees them. All but `inside` are of the fanouts outside it. */
typedef struct {
    double inside[DIMENSIONS];
    double instances, powered;
    double copies[OPERANDS];          /* So many instances have the same part of an operand. */
    double unshared[OPERANDS][TERMS]; /* So many of those need a transfer of their own. */
    double hop_pj[OPERANDS][TERMS];
    double imbalance[OPERANDS]; /* It is the busiest instance's share, over the mean. */
} spread;

typedef struct {
    const problem *problem;
    double steps[DIMENSIONS], spatial[DIMENSIONS]; /* They multiply to each size, or just over. */
    spread levels[1 + MEMORIES];                   /* The multipliers come first. */
    double compute_cycles, compute_pj;
    double leakages[PORTS]; /* Each lasts as long as the slowest port up to it. */
} choice;

typedef struct {
    int operand, parent, child;
    int grandchild;                       /* It keeps the operand next, after the child. */
    double repeats[TERMS], first_touches; /* No temporal loop changes these. */
    double least[TERMS];
} stream;

/* A loop over a dimension, which takes the tile to this size. */
typedef struct {
    const window *halo; /* It is NULL if the loop has none for the stream. */
    int dimension;
    double size;
} loop;

static const loop NO_HALO = {0};

static inline const spread *spread_at(const choice *c, int level) { return &c->levels[1 + level]; }

/* Takes a view from just outside a fanout to just inside it. */
static void cross(const problem *p, const fanout *f, const int64_t *factors, spread *view) {
    double used = 1;
    for (int d = 0; d < p->dimension_count; d++) used *= factors[d], view->inside[d] /= factors[d];
    view->instances *= used, view->powered *= f->is_gated ? used : f->mesh;
    for (int x = 0; x < OPERANDS; x++) {
        double stride = 1, copies = 1, nearest = 1, spare = 0;
        for (int d = p->dimension_count - 1; d >= 0; stride *= factors[d--]) {
            if (p->operands[x].relevant >> d & 1) nearest += stride * (factors[d] - 1) / 2;
            else spare += stride * (factors[d] - 1), copies *= factors[d];
        }
        for (int t = 0; t < TERMS; t++) {
            const double hops = nearest + (f->shares[x][t] ? spare : spare / 2);
            view->hop_pj[x][t] += f->hop_pj[x] * hops * view->copies[x] / view->unshared[x][t];
            view->unshared[x][t] *= f->shares[x][t] ? 1 : copies;
        }
        view->copies[x] *= copies;
    }
}

static void weigh_busiest(const choice *c, spread *view) {
    const problem *p = c->problem;
    for (int x = 0; x < OPERANDS; x++) view->imbalance[x] = 1;
    for (int d = 0; d < p->dimension_count; d++) {
        const double idle = c->steps[d] * c->spatial[d] - p->sizes[d];
        if (!idle) continue;
        const double inside = view->inside[d], others = c->spatial[d] - inside;
        const double share = c->steps[d] * inside - larger(0, idle - others);
        for (int x = 0; x < OPERANDS; x++) {
            if (p->operands[x].relevant >> d & 1)
                view->imbalance[x] *= share * (c->spatial[d] / inside) / p->sizes[d];
        }
    }
}

/* `factors` has each fanout's loop over each dimension. */
static void read_choice(choice *c, const problem *p, const int64_t *factors) {
    const int count = p->dimension_count;
    spread view = {.instances = 1, .powered = 1};
    for (int x = 0; x < OPERANDS; x++)
        view.copies[x] = view.unshared[x][DOWN] = view.unshared[x][UPDATES] = 1;
    c->problem = p, c->compute_cycles = p->mac_cycles, c->compute_pj = p->macs * p->mac_pj;
    for (int d = 0; d < count; d++) {
        view.inside[d] = 1;
        for (int f = 0; f < p->fanout_count; f++) view.inside[d] *= factors[f * count + d];
        c->spatial[d] = view.inside[d];
        c->compute_cycles *= c->steps[d] = ceil_div(p->sizes[d], c->spatial[d]);
    }
    for (int level = p->memory_count - 1, f = 0; level >= MULTIPLIERS; level--) {
        for (; f < p->fanout_count && p->fanouts[f].memory > level; f++)
            cross(p, &p->fanouts[f], factors + f * count, &view);
        weigh_busiest(c, &view);
        c->levels[1 + level] = view;
    }

    /* FactorFlow's multipliers leak for one operation, and its memories until they are done. */
    const int last = 3 * p->memory_count - 1;
    memset(c->leakages, 0, sizeof c->leakages);
    if (p->is_factorflow) c->compute_pj += p->mac_leak_pj * view.powered * p->mac_cycles;
    else c->leakages[last] = p->mac_leak_pj * view.powered;
    for (int level = 0; level < p->memory_count; level++)
        c->leakages[p->is_factorflow ? 3 * level + 2 : last] +=
            p->memories[level].leak_pj * spread_at(c, level)->powered;
}

/* Counts a value's transfers between two levels: one for each copy that cannot share. */
static inline double penalty(const choice *c, int x, int outer, int inner, int t) {
    return spread_at(c, inner)->unshared[x][t] / spread_at(c, outer)->unshared[x][t];
}

/* Counts the instances that take part in one transfer. FactorFlow counts every copy. */
static inline double sharers(const choice *c, int x, int outer, int inner, int t) {
    const double copies = spread_at(c, inner)->copies[x] / spread_at(c, outer)->copies[x];
    return c->problem->is_factorflow ? copies : copies / penalty(c, x, outer, inner, t);
}

/* Counts the tiles that cross a memory when each child of one instance gets one. */
static inline double transfers(const choice *c, const stream *s, int level, int t) {
    double tiles = penalty(c, s->operand, level, s->child, t);
    EACH_BIT(d, c->problem->operands[s->operand].relevant)
    tiles *= spread_at(c, level)->inside[d] / spread_at(c, s->child)->inside[d];
    return tiles;
}

/* Computes a stream's terms under the default model. `left` has the rounds outside the tile. */
static inline void count_terms(const choice *c, const stream *s, const double *tile,
                               const double *left, const loop *by, double terms[TERMS]) {
    const problem *p = c->problem;
    const operand *x = &p->operands[s->operand];
    const double *inside = spread_at(c, s->child)->inside;
    double values = 1;
    EACH_BIT(d, x->irrelevant) values *= left[d];
    for (const window *w = x->windows; w < x->windows + x->window_count; w++) {
        double pairs = 1, overlap = 1;
        for (int i = 0; i < 2; i++) {
            const int d = w->dimensions[i];
            const double step = w->steps[1 - i], outside = c->spatial[d] / inside[d];
            const double tiles = outside * left[d];
            const bool slides = by->halo && d == by->dimension;
            const double sweeps = slides ? outside * ceil_div(c->steps[d], by->size) : tiles;
            const double gaps =
                larger(0, step - tile[d] * inside[d]) * larger(0, tiles - 2 * sweeps);
            pairs *= p->sizes[d], overlap *= larger(0, p->sizes[d] - step * sweeps - gaps);
        }
        values *= pairs - overlap;
    }
    terms[DOWN] = values * s->repeats[DOWN] - s->first_touches;
    terms[UPDATES] = s->operand == OUT ? values * s->repeats[UPDATES] : 0;
}

/* Bounds a stream's terms by those of the largest tile that its parent may have. */
static void bound_stream(const choice *c, stream *s) {
    const problem *p = c->problem;
    const operand *x = &p->operands[s->operand];
    const spread *parent = spread_at(c, s->parent);
    double tile[DIMENSIONS], left[DIMENSIONS], plain = parent->copies[s->operand];
    for (int d = 0; d < p->dimension_count; d++) {
        tile[d] = s->child == MULTIPLIERS ? 1 : p->memories[s->parent].largest_tile[d];
        left[d] = tile[d] >= c->steps[d] ? 1 : ceil_div(c->steps[d], tile[d]);
    }
    EACH_BIT(d, x->plain) plain *= p->sizes[d];
    for (int t = 0; t < TERMS; t++)
        s->repeats[t] = plain * penalty(c, s->operand, s->parent, s->child, t);
    if (s->operand == OUT && !p->has_bias)
        s->first_touches = span(x, p->sizes, false) * parent->copies[OUT]
            * penalty(c, OUT, s->parent, s->child, DOWN) / p->visits;
    count_terms(c, s, tile, left, &NO_HALO, s->least);
}

/* Under FactorFlow's rules, a child gets its part once at the least, and a multiplier always. */
static void bound_stream_as_factorflow(const choice *c, stream *s) {
    const problem *p = c->problem;
    const operand *x = &p->operands[s->operand];

    /* Across a bypass it charges twice, but lets instances share their windows' overlap. */
    const bool bypasses = s->child < s->parent - 1;
    double extents[DIMENSIONS];
    for (int d = 0; d < p->dimension_count; d++)
        extents[d] = c->steps[d] * spread_at(c, bypasses ? s->parent : s->child)->inside[d];
    double each = span(x, extents, false), visits = 1;
    EACH_BIT(d, x->irrelevant) visits *= extents[d];
    if (s->parent == 0) each = p->macs / spread_at(c, MULTIPLIERS)->instances;
    for (int t = 0; t < TERMS; t++) {
        s->repeats[t] = spread_at(c, s->parent)->instances
            * (bypasses ? penalty(c, s->operand, s->parent, s->parent - 1, t) : 1);
        s->least[t] = each * s->repeats[t]
            * (bypasses ? penalty(c, s->operand, s->parent, s->child, t)
                        : transfers(c, s, s->parent, t));
    }
    if (s->operand != OUT) s->least[UPDATES] = 0;
    else if (!p->has_bias)
        s->least[DOWN] = s->parent ? 0 : s->least[DOWN] - s->least[DOWN] / visits;
}

static inline int outermost_of(uint64_t levels) {
    return levels ? 63 - __builtin_clzll(levels) : MULTIPLIERS;
}

/* Lists the streams of an operand that a set of memories keep, and returns their number. */
static int list_streams(const choice *c, int x, uint64_t keepers, stream *streams) {
    int count = 0;
    for (int parent; (parent = outermost_of(keepers)) != MULTIPLIERS; count++) {
        const int child = outermost_of(keepers ^= UINT64_C(1) << parent);
        const uint64_t further = child == MULTIPLIERS ? 0 : keepers ^ UINT64_C(1) << child;
        streams[count] = (stream){x, parent, child, outermost_of(further)};
        (c->problem->is_factorflow ? bound_stream_as_factorflow : bound_stream)(c, &streams[count]);
    }
    return count;
}

static inline void add_accesses(const choice *c, int level, int x, double reads, double writes,
                                double *costs) {
    const memory *own = &c->problem->memories[level];
    const double words = own->words[x];
    const double busiest =
        words * spread_at(c, level)->imbalance[x] / spread_at(c, level)->instances;
    costs[0] += words * (reads * own->read_pj + writes * own->write_pj);
    costs[1 + 3 * level] += busiest * reads * own->port_cycles[0];
    costs[2 + 3 * level] += busiest * writes * own->port_cycles[1];
    costs[3 + 3 * level] += busiest * (reads + writes) * own->port_cycles[2];
}

/* Adds the costs of a stream's terms. A child drains an output once for each write above it. */
static void add_costs(const choice *c, const stream *s, const double terms[TERMS], double *costs) {
    const int x = s->operand;
    const spread *parent = spread_at(c, s->parent), *child = spread_at(c, s->child);
    for (int t = 0; t < TERMS; t++)
        costs[0] += terms[t] * (child->hop_pj[x][t] - parent->hop_pj[x][t]) * parent->unshared[x][t]
            / parent->copies[x];
    add_accesses(c, s->parent, x, terms[DOWN], terms[UPDATES], costs);
    if (s->child == MULTIPLIERS) return;
    const bool drains = x == OUT && !c->problem->has_free_drains;
    const double fills = sharers(c, x, s->parent, s->child, DOWN) * terms[DOWN];
    const double reads = sharers(c, x, s->parent, s->child, UPDATES) * terms[UPDATES];
    add_accesses(c, s->child, x, drains * reads, fills, costs);
    if (drains && s->grandchild != MULTIPLIERS)
        add_accesses(c, s->grandchild, x,
                     sharers(c, x, s->child, s->grandchild, UPDATES) * fills, 0, costs);
}

/* Computes what the multipliers fetch, without those that idle in a last step. */
static void count_working(const choice *c, const stream *s, double terms[TERMS]) {
    const problem *p = c->problem;
    const operand *x = &p->operands[s->operand];
    const double *inside = spread_at(c, s->parent)->inside;
    double values = 1, touches = s->first_touches ? span(x, p->sizes, false) / p->visits : 0;
    EACH_BIT(d, x->relevant) values *= p->sizes[d];
    EACH_BIT(d, x->irrelevant) {
        const double visits = ceil_div(p->sizes[d], inside[d]);
        values *= visits, touches *= smaller(visits, c->spatial[d] / inside[d]);
    }
    terms[DOWN] = (values - touches) * penalty(c, s->operand, s->parent, s->child, DOWN);
    terms[UPDATES] = s->operand == OUT ? values * penalty(c, OUT, s->parent, s->child, UPDATES) : 0;
}

/* Adds the least costs of an operand that a set of memories keep. Idling takes only time. */
static void add_least_costs(const choice *c, int x, uint64_t keepers, double *costs) {
    stream streams[MEMORIES];
    const int count = list_streams(c, x, keepers, streams);
    for (const stream *s = streams; s < streams + count; s++) {
        const double energy = costs[0];
        add_costs(c, s, s->least, costs);
        if (s->child != MULTIPLIERS || c->problem->is_factorflow) continue;
        double terms[TERMS], working[1 + PORTS] = {energy};
        count_working(c, s, terms);
        add_costs(c, s, terms, working);
        costs[0] = working[0];
    }
}
