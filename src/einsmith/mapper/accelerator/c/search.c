/* Finds the best temporal loops for one choice of spatial loops, by dynamic programming.
 *
 * Loops are added from the innermost out, a prime at a time. That may give a memory two loops over
 * one dimension; merged into the inner one they cost no more, so nothing better than a legal
 * mapping is ever found. Only a loop with a halo is tried whole, since its length sets its cost.
 */
#include "terms.h"

#define EXPORT __attribute__((visibility("default")))

enum { RUNNING, FINISHED, TRIMMED, OUT_OF_MEMORY };

typedef struct {
    model model;
    store store;
    winners winners;
    bucket buckets[2][PRIMES]; /* They are this memory's, and the next one's. */
    int level, primes;         /* These name the bucket being expanded. */
    int32_t done;              /* So many of its nodes are expanded. */
    int64_t width;             /* This is the beam's, or 0 for an exact search. */
    bool has_trimmed;
    int64_t work;
} search;

/* Tells whether a memory's loops keep within its bounds or, if `is_partial`, still could. */
static bool meets_demands(const model *m, const state *x, const double *more, bool is_partial) {
    const memory *own = &m->problem->memories[x->level];
    if (!own->demand_count) return true;
    double spent[DIMENSIONS];
    unpack(m, x->spent, spent);
    for (int at = 0; at < own->demand_count; at++) {
        double product = 1;
        EACH_BIT(d, own->demanded[at]) product *= spent[d] * more[d];
        if (product > own->most[at] || (!is_partial && product < own->least[at])) return false;
        if (own->least[at] == own->most[at] && own->most[at] % (int64_t)product) return false;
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
    return meets_demands(m, x, here.left, false);
}

/* Finds the state's node, or adds it if the state is legal. */
static node *node_for(search *s, const state *x, int primes) {
    bucket *b = &s->buckets[x->level & 1][primes];
    node *found = find_node(b, x);
    if (found) return found;
    double tile[DIMENSIONS];
    unpack(&s->model, x->tile, tile);
    const bool is_legal = fits(&s->model, x->level, tile) && meets_demands(&s->model, x, ONES, true);
    return is_legal ? add_node(&s->store, b, x) : NULL;
}

/* Offers a node's labels to the state that a step leads to, with the `added` costs if any. */
static void pass_on(search *s, int32_t labels, const state *to, int primes, int32_t step,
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
        if ((added || is_last) && is_hopeless(&s->winners, bound = bound_of(m, to, costs))) continue;
        if (!is_last) {
            if (!target && !(target = node_for(s, to, primes))) return;
            add_label(&s->store, target, heading, costs);
        } else if (can_finish(m, to)) {
            const int32_t finished = new_label(&s->store, heading, costs);
            if (finished != NONE) add_winner(&s->store, &s->winners, bound, finished);
        }
    }
}

/* Forgets what no longer matters, so that more states merge. */
static inline void simplify(const model *m, state *x) {
    bool is_carrying = false;
    EACH_BIT(operand, x->open)
    is_carrying |= m->problem->streams[m->stream_at[x->level][operand]].child == MULTIPLIERS;
    if (!is_carrying) x->carried = 1;
}

/* Ends the memory's loops. That settles the operands that it keeps, and opens their next streams. */
static void leave_level(search *s, const node *from, const position *here) {
    const model *m = &s->model;
    const state *x = &from->state;
    const int keeps = m->problem->memories[x->level].keeps;
    const bool is_outermost = x->level == m->problem->memory_count - 1;
    if (is_outermost ? here->rounds > 1 : !meets_demands(m, x, ONES, false)) return;
    double added[1 + PORTS] = {0};
    EACH_BIT(operand, x->open & keeps)
    charge(m, m->stream_at[x->level][operand], here, NULL, NULL, added);
    state to = is_outermost ? *x : (state){x->tile, 0, here->carried, x->level + 1, 0, 0};
    to.open = x->open & ~keeps;
    EACH_BIT(operand, is_outermost ? 0 : keeps)
    to.open |= (m->stream_at[to.level][operand] != NONE) << operand;
    simplify(m, &to);
    pass_on(s, from->labels, &to, s->primes, NONE, added);
}

static void add_loops_over(search *s, const node *from, const position *here, int d) {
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
        else charge(m, streams[x], here, NULL, NULL, without_halos);
    }
    bool is_demanded = false;
    for (int at = 0; at < own->demand_count; at++) is_demanded |= own->demanded[at] >> d & 1;

    const bool is_outermost = here->level == p->memory_count - 1;
    const int64_t left = here->left[d];
    for (int32_t at = p->first_step[d]; at < p->first_step[d + 1]; at++) {
        const step *by = &m->steps[at];
        if (by->prime_count > 1 && !sliding && !is_outermost) break;
        if (is_outermost ? left != by->factor : left % by->factor) continue;
        state to = from->state;
        to.tile += by->increment, to.spent += is_demanded ? by->increment : 0;
        to.rank = to.open && own->ranks[d] ? own->ranks[d] : to.rank;
        to.open &= ~moved;
        if (to.carried > 1) simplify(m, &to);
        if (sliding) memcpy(added, without_halos, m->cost_count * sizeof(double));
        EACH_BIT(x, sliding) charge(m, streams[x], here, halos[x], by, added);
        pass_on(s, from->labels, &to, s->primes + by->prime_count, at,
                sliding ? added : moved ? without_halos : NULL);
    }
}

static void expand(search *s, const node *from) {
    const position here = position_of(&s->model, &from->state);
    const problem *p = s->model.problem;
    leave_level(s, from, &here);
    for (int d = 0; d < p->dimension_count; d++) {
        if (here.left[d] > 1 && may_loop(&p->memories[here.level], &from->state, d))
            add_loops_over(s, from, &here, d);
    }
}

/* Estimates what a node would cost if no operand passing its memory met more reuse. */
static float promise_of(const search *s, const node *x) {
    const model *m = &s->model;
    const position here = position_of(m, &x->state);
    double added[1 + PORTS] = {0}, costs[1 + PORTS], best = __builtin_inf();
    for (int at = 0; at < m->problem->stream_count; at++) {
        const stream *each = &m->problem->streams[at];
        if (each->child <= here.level && is_unsettled(each, here.level, x->state.open))
            charge(m, at, &here, NULL, NULL, added);
    }
    for (int32_t at = x->labels; at != NONE; at = label_at(&s->store, at)->next) {
        for (int i = 0; i < m->cost_count; i++) costs[i] = label_at(&s->store, at)->costs[i] + added[i];
        const point guess = bound_of(m, &x->state, costs);
        const double value = guess.energy * (s->winners.objective == ENERGY ? 1 : guess.latency * 1e-12);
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
static void trim(search *s, bucket *b) {
    for (int32_t at = 0; at < b->count; at++) b->nodes[at].promise = promise_of(s, &b->nodes[at]);
    qsort(b->nodes, b->count, sizeof(node), by_promise);
    int32_t kept = 0, taken[1 << OPERANDS] = {0};
    for (int32_t at = 0; at < b->count; at++) {
        if (taken[b->nodes[at].state.open]++ < s->width) b->nodes[kept++] = b->nodes[at];
    }
    s->has_trimmed |= kept < b->count;
    b->count = kept;
}

static void clear_buckets(search *s) {
    for (int at = 0; at < 2 * PRIMES; at++) clear_bucket(&s->store, &s->buckets[at & 1][at / 2]);
}

EXPORT search *create(int64_t goal, int64_t most_bytes) {
    search *s = calloc(1, sizeof *s);
    if (s) s->winners.objective = goal, s->store.most_bytes = most_bytes;
    return s;
}

EXPORT void destroy(search *s) {
    clear_buckets(s);
    free(s->store.labels);
    free(s->winners.list);
    free(s);
}

/* Starts a run. The winners stay, from whatever problem; the records must outlive the run. */
EXPORT void begin(search *s, const problem *p, const step *steps, const choice *c, int64_t width) {
    model *m = &s->model;
    double costs[1 + PORTS];
    read_problem(m, p, steps);
    read_choice(m, c, costs);
    clear_buckets(s);
    for (int64_t at = 0; at < s->winners.count; at++) s->winners.list[at].label = NONE;
    s->level = s->primes = s->done = 0, s->width = width, s->has_trimmed = false;
    s->store.label_count = 0, s->store.unused = NONE, s->store.is_full = false;
    s->store.cost_count = m->cost_count;
    s->store.label_bytes = sizeof(label) + m->cost_count * sizeof(double);

    /* Multipliers hold nothing; but FactorFlow lets them hold what bypasses the last memory. */
    state start = {.carried = 1};
    const position here = position_of(m, &start);
    for (int at = 0; at < p->stream_count; at++) {
        if (p->streams[at].child != MULTIPLIERS) continue;
        if (p->is_factorflow && p->streams[at].parent > 0) start.open |= 1 << p->streams[at].operand;
        else charge(m, at, &here, NULL, NULL, costs);
    }
    if (m->tight >> (p->memory_count - 1) || !fits(m, 0, ONES)) return;
    const int32_t root = new_label(&s->store, (label){NONE, NONE, NONE, 0}, costs);
    if (root != NONE) pass_on(s, root, &start, 0, NONE, (double[1 + PORTS]){0});
}

/* Works for about this many transitions, so that the caller can watch the clock. */
EXPORT int64_t advance(search *s, int64_t transitions) {
    for (s->work = 0; s->level < s->model.problem->memory_count; s->level++, s->primes = 0) {
        for (; s->primes < PRIMES; s->primes++, s->done = 0) {
            bucket *b = &s->buckets[s->level & 1][s->primes];
            if (s->width && !s->done && b->count > s->width) trim(s, b);
            for (; s->done < b->count; s->done++) {
                if (s->work > transitions) return RUNNING;
                expand(s, &b->nodes[s->done]);
                if (s->store.is_full) return OUT_OF_MEMORY;
            }
            if (b->room) clear_bucket(&s->store, b);
        }
    }
    return s->store.is_full ? OUT_OF_MEMORY : s->has_trimmed ? TRIMMED : FINISHED;
}

/* Bounds the EDP, energy and latency that an unfinished exact run could still reach. */
EXPORT void open_bounds(const search *s, double bounds[3]) {
    const model *m = &s->model;
    bounds[EDP] = bounds[ENERGY] = bounds[LATENCY] = __builtin_inf();
    for (int at = 0; at < 2 * PRIMES; at++) {
        const bucket *b = &s->buckets[at & 1][at / 2];
        for (const node *x = b->nodes; x && x < b->nodes + b->count; x++) {
            for (int32_t l = x->labels; l != NONE; l = label_at(&s->store, l)->next) {
                double costs[1 + PORTS];
                memcpy(costs, label_at(&s->store, l)->costs, m->cost_count * sizeof *costs);
                const point y = bound_of(m, &x->state, costs);
                const double values[] = {y.energy * y.latency, y.energy, y.latency};
                for (int i = 0; i < 3; i++) bounds[i] = values[i] < bounds[i] ? values[i] : bounds[i];
            }
        }
    }
}

EXPORT void sift(const search *s, const point *bounds, int64_t count, bool *has_hope) {
    for (int64_t at = 0; at < count; at++) has_hope[at] = !is_hopeless(&s->winners, bounds[at]);
}

EXPORT int64_t winner_count(const search *s) { return s->winners.count; }

EXPORT int64_t winner_serial(const search *s, int64_t at) { return s->winners.list[at].serial; }

/* Writes the memory and the step of each loop, outermost first; and returns how many there are. */
EXPORT int64_t winner_steps(const search *s, int64_t at, int64_t trail[PRIMES][2]) {
    int64_t count = 0;
    for (int32_t l = s->winners.list[at].label; l != NONE; l = label_at(&s->store, l)->parent) {
        const label *x = label_at(&s->store, l);
        if (x->step != NONE) trail[count][0] = x->level, trail[count++][1] = x->step;
    }
    return count;
}
