/* Keeps the best mappings so far: one, or all those on the front of energy against latency. */
#include "states.h"

typedef enum { EDP, ENERGY, LATENCY, FRONT } objective;

typedef struct {
    double energy, latency;
} point;

typedef struct {
    point point;
    int64_t serial, choice, keepers[OPERANDS];
    int64_t step_count;
    int32_t levels[DEPTHS], steps[DEPTHS]; /* They run from the outermost in. See `step_of`. */
} winner;

typedef struct {
    objective objective;
    winner *list;
    int64_t count, room, serials;
} winners;

/* Ties abound, and must be pruned. */
static inline bool is_at_least(double x, double y) { return x >= y * (1 - 1e-12); }

/* Energy and latency each break the other's ties. */
static inline bool cannot_beat(objective goal, point x, point y) {
    if (goal == EDP) return is_at_least(x.energy * x.latency, y.energy * y.latency);
    if (goal == ENERGY && !is_at_least(y.energy, x.energy)) return true;
    if (goal == LATENCY && !is_at_least(y.latency, x.latency)) return true;
    return is_at_least(x.energy, y.energy) && is_at_least(x.latency, y.latency);
}

static inline bool is_hopeless(const winners *w, point bound) {
    for (int64_t at = 0; at < w->count; at++) {
        if (cannot_beat(w->objective, bound, w->list[at].point)) return true;
    }
    return false;
}

/* Lowers the bounds on EDP, energy and latency to those of a point, unless it cannot win. */
static void lower_to(const winners *w, point x, double bounds[3]) {
    const double values[] = {x.energy * x.latency, x.energy, x.latency};
    if (is_hopeless(w, x)) return;
    for (int i = 0; i < 3; i++) bounds[i] = smaller(bounds[i], values[i]);
}

/* Adds the mapping that ends in a label. `origin` has its choice and its keepers. */
static void add_winner(store *s, winners *w, const winner *origin, point found, const label *last) {
    if (w->count == w->room) {
        winner *grown =
            regrow(s, w->list, w->room * sizeof(winner), (w->room + 64) * sizeof(winner));
        if (!grown) return;
        w->list = grown, w->room += 64;
    }
    int64_t kept = 0;
    for (int64_t at = 0; at < w->count && w->objective == FRONT; at++) {
        if (!cannot_beat(FRONT, w->list[at].point, found)) w->list[kept++] = w->list[at];
    }
    winner *added = &w->list[kept];
    *added = *origin, added->point = found, added->serial = w->serials++, w->count = kept + 1;
    for (const label *x = last; x->parent != NONE; x = label_at(s, x->parent)) {
        if (x->step == NONE) continue;
        added->levels[added->step_count] = x->level, added->steps[added->step_count++] = x->step;
    }
}
