/* Takes the choices of spatial loops in order of their bounds and, for each, the choices of
 * bypasses in order of theirs. temporal.h finds the best temporal loops for each pair.
 */
#include "temporal.h"

#define EXPORT __attribute__((visibility("default")))

/* So many choices, with so many bypasses each, first get a beam search to prune the exact one. */
enum { SCOUTED_CHOICES = 8, SCOUTED_BYPASSES = 32 };
enum { WORK_TO_BEGIN = 64 };

typedef struct {
    point bound;
    double value;  /* This is the objective at the bound. */
    int64_t index; /* It is a choice's, or packs each operand's place among its options. */
} candidate;

/* One set of memories that may keep an operand. */
typedef struct {
    int64_t keepers;
    double least[1 + PORTS];
} option;

typedef struct {
    run run;
    const problem *problem;
    const int64_t *factors;
    const tile_size *const *tile_sizes;
    choice choice;

    candidate *choices, *bypasses;
    int64_t choice_count, next_choice, bypass_count, next_bypass;
    int64_t hopeful_count; /* No choice from here on can win. */
    option options[OPERANDS][1 << (MEMORIES - 1)];
    int64_t option_counts[OPERANDS];
    double floors[OPERANDS][1 + PORTS]; /* No option of the operand has lower costs. */

    bool is_running, has_run_out;
    double given_up[3]; /* The runs that ran out of memory could still reach these. */
} search;

static point bound_for(const choice *c, const double *in, const double *w, const double *out) {
    point bound = {c->compute_pj + in[0] + w[0] + out[0], c->compute_cycles};
    for (int i = 1; i <= 3 * c->problem->memory_count; i++) {
        bound.latency = larger(bound.latency, in[i] + w[i] + out[i]);
        bound.energy += c->leakages[i - 1] * bound.latency;
    }
    return bound;
}

static candidate candidate_of(const search *s, point bound, int64_t index) {
    const objective goal = s->run.winners.objective;
    const double energy = goal == LATENCY ? 1 : bound.energy;
    return (candidate){bound, energy * (goal == ENERGY ? 1 : bound.latency), index};
}

static int by_value(const void *first, const void *second) {
    const candidate *x = first, *y = second;
    const double tie = x->bound.energy * x->bound.latency - y->bound.energy * y->bound.latency;
    if (x->value != y->value) return x->value < y->value ? -1 : 1;
    return tie ? (tie < 0 ? -1 : 1) : (x->index > y->index) - (x->index < y->index);
}

/* Tells whether a memory has room for the operand's part in one step, if it held nothing else. */
static bool has_room(const choice *c, int level, int x) {
    const problem *p = c->problem;
    double extents[DIMENSIONS];
    for (int d = 0; d < p->dimension_count; d++)
        extents[d] = smaller(spread_at(c, level)->inside[d], p->sizes[d]);
    return p->memories[level].widths[x] * span(&p->operands[x], extents, p->is_factorflow)
        <= p->memories[level].capacity;
}

/* Reads a choice, and bounds each operand's options. Costs add up over the operands. */
static point list_options(search *s, int64_t index) {
    const problem *p = s->problem;
    const int count = 1 + 3 * p->memory_count;
    read_choice(&s->choice, p, s->factors + index * p->fanout_count * p->dimension_count);
    for (int x = 0; x < OPERANDS; x++) {
        int64_t optional = 0, subset = 0;
        EACH_BIT(level, p->operands[x].optional)
        optional |= has_room(&s->choice, level, x) << level;
        s->option_counts[x] = 0;
        do {
            option *own = &s->options[x][s->option_counts[x]++];
            own->keepers = p->operands[x].kept | subset;
            add_least_costs(&s->choice, x, own->keepers,
                            memset(own->least, 0, count * sizeof(double)));
            for (int i = 0; i < count; i++)
                s->floors[x][i] = subset ? smaller(s->floors[x][i], own->least[i]) : own->least[i];
        } while ((subset = (subset - optional) & optional));
    }
    return bound_for(&s->choice, s->floors[0], s->floors[1], s->floors[OUT]);
}

static void list_bypasses(search *s, int64_t index) {
    const winners *best = &s->run.winners;
    const choice *c = &s->choice;
    list_options(s, index);
    use_choice(&s->run.model, c, s->tile_sizes + index * s->problem->dimension_count);
    s->run.origin.choice = index, s->bypass_count = s->next_bypass = 0;
    for (int64_t i = 0; i < s->option_counts[0]; i++) {
        for (int64_t j = 0; j < s->option_counts[1]; j++) {
            const double *in = s->options[0][i].least, *w = s->options[1][j].least;
            if (is_hopeless(best, bound_for(c, in, w, s->floors[OUT]))) continue;
            for (int64_t k = 0; k < s->option_counts[OUT]; k++, s->run.work++) {
                const point bound = bound_for(c, in, w, s->options[OUT][k].least);
                if (!is_hopeless(best, bound))
                    s->bypasses[s->bypass_count++] = candidate_of(s, bound, i | j << 16 | k << 32);
            }
        }
    }
    qsort(s->bypasses, s->bypass_count, sizeof(candidate), by_value);
    s->run.work += WORK_TO_BEGIN;
}

static void begin_bypass(search *s, int64_t packed) {
    double costs[1 + PORTS] = {s->choice.compute_pj};
    for (int x = 0; x < OPERANDS; x++) {
        const option *own = &s->options[x][packed >> 16 * x & 0xffff];
        s->run.origin.keepers[x] = own->keepers;
        for (int i = 0; i <= 3 * s->problem->memory_count; i++) costs[i] += own->least[i];
    }
    s->is_running = begin_run(&s->run, costs);
    s->run.work += WORK_TO_BEGIN;
}

static void lower_to_candidates(const search *s, const candidate *from, const candidate *to,
                                double bounds[3]) {
    for (; from < to; from++) lower_to(&s->run.winners, from->bound, bounds);
}

/* Bounds what the run under way could still reach. */
static void lower_to_current(const search *s, double bounds[3]) {
    const candidate *own = &s->bypasses[s->next_bypass - 1];
    double labels[3] = {__builtin_inf(), __builtin_inf(), __builtin_inf()};
    lower_to_labels(&s->run, labels);
    if (labels[EDP] == __builtin_inf() && s->run.store.is_full)
        lower_to_candidates(s, own, own + 1, labels);
    for (int i = 0; i < 3; i++) bounds[i] = smaller(bounds[i], labels[i]);
}

EXPORT search *create(int64_t goal, int64_t most_bytes) {
    search *s = calloc(1, sizeof *s);
    if (s) s->run.winners.objective = goal, s->run.store.most_bytes = most_bytes;
    return s;
}

EXPORT void destroy(search *s) {
    clear_buckets(&s->run);
    free(s->run.store.labels);
    free(s->run.winners.list);
    free(s->choices);
    free(s);
}

/* Starts on a problem, or returns false for lack of memory. The winners stay, from whatever
 * problem. Each choice has its `factors` and its `tile_sizes`, which must outlive the search. */
EXPORT int64_t begin(search *s, const problem *p, const int64_t *factors,
                     const tile_size *const *tile_sizes, int64_t count, int64_t beam_width) {
    int64_t most_bypasses = 1;
    for (int x = 0; x < OPERANDS; x++)
        most_bypasses <<= __builtin_popcountll(p->operands[x].optional);
    free(s->choices);
    if (!(s->choices = malloc((count + most_bypasses) * sizeof(candidate)))) return false;
    s->problem = p, s->factors = factors, s->tile_sizes = tile_sizes,
    s->bypasses = s->choices + count;
    s->choice_count = s->hopeful_count = count, s->run.width = beam_width;
    s->next_choice = s->next_bypass = s->bypass_count = 0, s->is_running = s->has_run_out = false;
    for (int i = 0; i < 3; i++) s->given_up[i] = __builtin_inf();
    for (int64_t at = 0; at < count; at++)
        s->choices[at] = candidate_of(s, list_options(s, at), at);
    qsort(s->choices, count, sizeof(candidate), by_value);
    return true;
}

/* Works for about this many transitions, so that the caller can watch the clock. Returns the share
 * of the hopeful choices that are solved, which is 1 only at the end. */
EXPORT double advance(search *s, int64_t transitions) {
    run *r = &s->run;
    for (r->work = 0; r->work <= transitions;) {
        const bool has_scouted = r->width && r->winners.count;
        if (s->is_running) {
            const run_status status = advance_run(r, transitions);
            if (status == OUT_OF_MEMORY && !r->width) lower_to_current(s, s->given_up);
            s->is_running = status == RUNNING, s->has_run_out |= status == OUT_OF_MEMORY;
        } else if (s->next_bypass < s->bypass_count
                   && !(has_scouted && s->next_bypass >= SCOUTED_BYPASSES)) {
            const candidate *next = &s->bypasses[s->next_bypass++];
            if (!is_hopeless(&r->winners, next->bound)) begin_bypass(s, next->index);
        } else if (s->next_choice < s->choice_count
                   && !(has_scouted && s->next_choice >= SCOUTED_CHOICES)) {
            const candidate *next = &s->choices[s->next_choice++];
            if (!is_hopeless(&r->winners, next->bound)) list_bypasses(s, next->index);
        } else if (r->width) {
            r->width = s->next_choice = s->next_bypass = s->bypass_count = 0;
        } else {
            return 1;
        }
    }
    while (s->hopeful_count > s->next_choice
           && is_hopeless(&r->winners, s->choices[s->hopeful_count - 1].bound))
        s->hopeful_count--;
    return r->width ? 0
                    : larger(0, s->next_choice - 1) / larger(s->hopeful_count + 1, s->next_choice);
}

/* Bounds the EDP, energy and latency that an unfinished search could still reach. They are
 * infinite if nothing that is left can win. Returns whether a run has run out of memory. */
EXPORT int64_t open_bounds(const search *s, double bounds[3]) {
    memcpy(bounds, s->given_up, sizeof s->given_up);
    lower_to_candidates(s, s->choices + (s->run.width ? 0 : s->next_choice),
                        s->choices + s->choice_count, bounds);
    if (!s->run.width) {
        lower_to_candidates(s, s->bypasses + s->next_bypass, s->bypasses + s->bypass_count, bounds);
        if (s->is_running) lower_to_current(s, bounds);
    }
    return s->has_run_out;
}

EXPORT int64_t winner_count(const search *s) { return s->run.winners.count; }

EXPORT void copy_winners(const search *s, winner *to) {
    if (winner_count(s)) memcpy(to, s->run.winners.list, winner_count(s) * sizeof *to);
}
