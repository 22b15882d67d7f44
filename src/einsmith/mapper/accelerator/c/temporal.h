/* Finds the best temporal loops for given spatial loops and bypasses, by dynamic programming.
 *
 * Loops are added from the innermost out, a prime at a time. That may give a memory two loops over
 * one dimension; merged into the inner one they cost no more, so nothing better than a legal
 * mapping is ever found. Only a loop with a halo is tried whole, since its length sets its cost.
 */
#include "terms.h"

typedef enum { RUNNING, FINISHED, OUT_OF_MEMORY } run_status;

typedef struct {
    model model;
    store store;
    winners winners;
    bucket buckets[2][DEPTHS]; /* They are this memory's, and the next one's. */
    int level, depth;          /* These name the bucket being expanded. */
    int32_t done;              /* So many of its nodes are expanded. */
    int64_t width;             /* This is the beam's, or 0 for an exact search. */
    winner origin;             /* It has the run's choice and keepers. */
    int64_t work;
} run;

/* A label's step names a dimension, and the place among its tile sizes that a loop reaches. */
static inline int32_t step_of(int d, int place) { return place * DIMENSIONS + d; }

/* Tells whether a memory's loops, up to a tile, keep within its bounds or, if `is_partial`, could.
 */
static bool meets_demands(const model *m, const state *x, const double *tile, bool is_partial) {
    const memory *own = &m->problem->memories[x->level];
    if (!own->demand_count) return true;
    double entry[DIMENSIONS];
    unpack(m, x->entry, entry);
    for (int at = 0; at < own->demand_count; at++) {
        double product = 1;
        EACH_BIT(d, own->demanded[at]) product *= ceil_div(tile[d], entry[d]);
        if (product > own->most[at] || (!is_partial && product < own->least[at])) return false;
    }
    return true;
}

static inline bool may_loop(const memory *own, const state *x, int d) {
    return own->allowed >> d & 1 && (!own->ranks[d] || own->ranks[d] >= x->rank);
}

/* Tells whether the outermost memory can take all the loops that are left. */
static bool can_finish(const model *m, const state *x) {
    const position here = position_of(m, x);
    for (int d = 0; d < m->problem->dimension_count; d++) {
        if (here.left[d] > 1 && !may_loop(&m->problem->memories[x->level], x, d)) return false;
    }
    return meets_demands(m, x, m->choice->steps, false);
}

/* Finds the state's node, or adds it if the state is legal. */
static node *node_for(run *s, const state *x, int depth) {
    bucket *b = &s->buckets[x->level & 1][depth];
    node *found = find_node(b, x);
    if (found) return found;
    double tile[DIMENSIONS];
    unpack(&s->model, x->tile, tile);
    const bool is_legal =
        fits(&s->model, x->level, tile) && meets_demands(&s->model, x, tile, true);
    return is_legal ? add_node(&s->store, b, x) : NULL;
}

/* Offers a node's labels to the state that a step leads to, with the `added` costs if any. */
static void pass_on(run *s, int32_t labels, const state *to, int depth, int32_t step,
                    const double *added) {
    const model *m = &s->model;
    const bool is_last = to->level == m->problem->memory_count - 1 && !to->open;
    node *target = NULL;
    for (int32_t at = labels; at != NONE; at = label_at(&s->store, at)->next) {
        const double *before = label_at(&s->store, at)->costs;
        const label heading = {NONE, at, step, s->level};
        double costs[1 + PORTS];
        point bound = {0, 0};
        s->work++;
        for (int i = 0; i < m->cost_count; i++) costs[i] = before[i] + (added ? added[i] : 0);
        if ((added || is_last) && is_hopeless(&s->winners, bound = bound_of(m, to, costs)))
            continue;
        if (!is_last) {
            if (!target && !(target = node_for(s, to, depth))) return;
            add_label(&s->store, target, heading, costs);
        } else if (can_finish(m, to)) {
            add_winner(&s->store, &s->winners, &s->origin, bound, &heading);
        }
    }
}

/* Forgets what no longer matters, so that more states merge. */
static inline void simplify(const model *m, state *x) {
    bool is_carrying = false;
    EACH_BIT(operand, x->open)
    is_carrying |= m->streams[m->stream_at[x->level][operand]].child == MULTIPLIERS;
    if (!is_carrying) x->carried = 1;
}

/* Ends the memory's loops. That settles the operands that it keeps, and opens their next streams.
 */
static void leave_level(run *s, const node *from, const position *here) {
    const model *m = &s->model;
    const state *x = &from->state;
    const int keeps = m->keeps[x->level];
    const bool is_outermost = x->level == m->problem->memory_count - 1;
    if (is_outermost ? here->rounds > 1 : !meets_demands(m, x, here->tile, false)) return;
    double added[1 + PORTS] = {0};
    EACH_BIT(operand, x->open & keeps)
    charge(m, m->stream_at[x->level][operand], here, &NO_HALO, added);
    state to = *x;
    if (!is_outermost)
        to = (state){x->tile, x->tile & m->demanded[x->level + 1], here->carried, x->level + 1, 0,
                     0};
    to.open = x->open & ~keeps;
    EACH_BIT(operand, is_outermost ? 0 : keeps)
    to.open |= (m->stream_at[to.level][operand] != NONE) << operand;
    simplify(m, &to);
    pass_on(s, from->labels, &to, s->depth, NONE, added);
}

static void add_loops_over(run *s, const node *from, const position *here, int d) {
    const model *m = &s->model;
    const problem *p = m->problem;
    const memory *own = &p->memories[here->level];
    const int *streams = m->stream_at[here->level];
    const window *halos[OPERANDS];
    double without_halos[1 + PORTS], added[1 + PORTS];
    int moved = 0, sliding = 0;
    memset(without_halos, 0, m->cost_count * sizeof(double));
    EACH_BIT(x, from->state.open) {
        if (!(p->operands[x].relevant >> d & 1)) continue;
        moved |= 1 << x;
        if ((halos[x] = halo_window(m, streams[x], here->level, d))) sliding |= 1 << x;
        else charge(m, streams[x], here, &NO_HALO, without_halos);
    }
    const bool is_outermost = here->level == p->memory_count - 1;
    const tile_size *sizes = m->tile_sizes[d];
    const int start = place_of(m, from->state.tile, d), whole = m->wholes[d];
    bool has_grown = false;
    for (int at = is_outermost ? whole : start + 1; at <= whole; at++) {
        const int deeper = sizes[at].depth - sizes[start].depth;
        if (at < whole && ((deeper != 1 && !sliding) || sizes[at].size % sizes[start].size))
            continue;
        if (at == whole && has_grown && !sliding) break; /* The larger tile leads there too. */
        has_grown = true;
        state to = from->state;
        to.tile += (uint64_t)(at - start) << m->shifts[d];
        to.rank = to.open && own->ranks[d] ? own->ranks[d] : to.rank;
        to.open &= ~moved;
        if (to.carried > 1) simplify(m, &to);
        if (sliding) memcpy(added, without_halos, m->cost_count * sizeof(double));
        EACH_BIT(x, sliding)
        charge(m, streams[x], here, &(loop){halos[x], d, sizes[at].size}, added);
        pass_on(s, from->labels, &to, s->depth + deeper, step_of(d, at),
                sliding     ? added
                    : moved ? without_halos
                            : NULL);
    }
}

static void expand(run *s, const node *from) {
    const position here = position_of(&s->model, &from->state);
    const problem *p = s->model.problem;
    leave_level(s, from, &here);
    for (int d = 0; d < p->dimension_count; d++) {
        if (here.left[d] > 1 && may_loop(&p->memories[here.level], &from->state, d))
            add_loops_over(s, from, &here, d);
    }
}

/* Estimates what a node would cost if no operand passing its memory met more reuse. */
static float promise_of(const run *s, const node *x) {
    const model *m = &s->model;
    const position here = position_of(m, &x->state);
    double added[1 + PORTS] = {0}, costs[1 + PORTS], best = __builtin_inf();
    for (int at = 0; at < m->stream_count; at++) {
        const stream *each = &m->streams[at];
        if (each->child <= here.level && is_unsettled(each, here.level, x->state.open))
            charge(m, at, &here, &NO_HALO, added);
    }
    for (int32_t at = x->labels; at != NONE; at = label_at(&s->store, at)->next) {
        for (int i = 0; i < m->cost_count; i++)
            costs[i] = label_at(&s->store, at)->costs[i] + added[i];
        const point guess = bound_of(m, &x->state, costs);
        const double value =
            guess.energy * (s->winners.objective == ENERGY ? 1 : guess.latency * 1e-12);
        best = value < best ? value : best;
    }
    return best;
}

static int by_promise(const void *first, const void *second) {
    const node *x = first, *y = second;
    if (x->state.open != y->state.open) return x->state.open - y->state.open;
    if (x->promise != y->promise) return x->promise < y->promise ? -1 : 1;
    return x->labels - y->labels;
}

/* Keeps the most promising nodes for each set of open operands. */
static void trim(run *s, bucket *b) {
    for (int32_t at = 0; at < b->count; at++) b->nodes[at].promise = promise_of(s, &b->nodes[at]);
    qsort(b->nodes, b->count, sizeof(node), by_promise);
    int32_t kept = 0, taken[1 << OPERANDS] = {0};
    for (int32_t at = 0; at < b->count; at++) {
        if (taken[b->nodes[at].state.open]++ < s->width) b->nodes[kept++] = b->nodes[at];
    }
    b->count = kept;
}

static void clear_buckets(run *s) {
    for (int at = 0; at < 2 * DEPTHS; at++) clear_bucket(&s->store, &s->buckets[at & 1][at / 2]);
}

/* Starts on the keepers in `origin`, whose least costs are given. Returns false if nothing fits. */
static bool begin_run(run *s, double *costs) {
    model *m = &s->model;
    if (!use_keepers(m, s->origin.keepers)) return false;
    track_ports(m, costs);
    clear_buckets(s);
    s->level = s->depth = s->done = 0;
    s->store.label_count = 0, s->store.unused = NONE, s->store.is_full = false;
    s->store.cost_count = m->cost_count;
    s->store.label_bytes = sizeof(label) + m->cost_count * sizeof(double);

    /* Multipliers hold nothing; but FactorFlow lets them hold what bypasses the last memory. */
    state start = {.carried = 1};
    const position here = position_of(m, &start);
    for (int at = 0; at < m->stream_count && m->problem->is_factorflow; at++) {
        if (m->streams[at].child != MULTIPLIERS) continue;
        if (m->streams[at].parent > 0) start.open |= 1 << m->streams[at].operand;
        else charge(m, at, &here, &NO_HALO, costs);
    }
    const int32_t root = new_label(&s->store, (label){NONE, NONE, NONE, 0}, costs);
    if (root != NONE) pass_on(s, root, &start, 0, NONE, (double[1 + PORTS]){0});
    return true;
}

/* Works until the run ends, or `work` passes this many transitions. */
static run_status advance_run(run *s, int64_t transitions) {
    for (; s->level < s->model.problem->memory_count; s->level++, s->depth = 0) {
        for (; s->depth < DEPTHS; s->depth++, s->done = 0) {
            bucket *b = &s->buckets[s->level & 1][s->depth];
            if (s->width && !s->done && b->count > s->width) trim(s, b);
            for (; s->done < b->count; s->done++) {
                if (s->work > transitions) return RUNNING;
                expand(s, &b->nodes[s->done]);
                if (s->store.is_full) return OUT_OF_MEMORY;
            }
            clear_bucket(&s->store, b);
        }
    }
    return s->store.is_full ? OUT_OF_MEMORY : FINISHED;
}

/* Lowers the bounds to what an unfinished exact run could still reach. */
static void lower_to_labels(const run *s, double bounds[3]) {
    const model *m = &s->model;
    for (int at = 0; at < 2 * DEPTHS; at++) {
        const bucket *b = &s->buckets[at & 1][at / 2];
        for (const node *x = b->nodes; x && x < b->nodes + b->count; x++) {
            for (int32_t l = x->labels; l != NONE; l = label_at(&s->store, l)->next) {
                double costs[1 + PORTS];
                memcpy(costs, label_at(&s->store, l)->costs, m->cost_count * sizeof *costs);
                lower_to(&s->winners, bound_of(m, &x->state, costs), bounds);
            }
        }
    }
}
