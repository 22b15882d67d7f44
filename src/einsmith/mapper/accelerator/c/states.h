/* Keeps the search's states in hashed buckets, each with its Pareto-optimal labels. */
#include "streams.h"

#include <stdlib.h>

enum { NONE = -1 };

/* Two partial mappings in one state have the same futures, at the same further costs. */
typedef struct {
    uint64_t tile;  /* It packs each dimension's place among its tile sizes. */
    uint64_t entry; /* This tile came in, along dimensions with a fixed or bounded factor here. */
    double carried; /* An operand held at the multipliers sees these innermost loops. */
    int16_t level;
    int16_t open; /* No loop has moved these operands since a memory last kept them. */
    int32_t rank; /* The outermost loop so far has this place in the memory's order. */
} state;

/* One partial mapping. Its costs take every term that is yet to settle at its least. */
typedef struct {
    int32_t next, parent;
    int32_t step, level; /* It adds this loop to its parent, or NONE. See `step_of`. */
    double costs[];      /* The energy comes first, then each port's cycles. */
} label;

typedef struct {
    state state;
    int32_t labels;
    float promise; /* Lower is better. Only a beam needs it. */
} node;

/* The states at one memory whose tiles have the same depth. */
typedef struct {
    node *nodes;
    int32_t *slots; /* There are twice as many as there is room for nodes. */
    int32_t count, room;
} bucket;

typedef struct {
    char *labels;
    int64_t label_room, label_bytes, cost_count;
    int32_t label_count, unused;
    int64_t bytes, most_bytes;
    bool is_full;
} store;

static void *regrow(store *s, void *block, int64_t old_bytes, int64_t new_bytes) {
    void *grown =
        s->bytes + new_bytes - old_bytes > s->most_bytes ? NULL : realloc(block, new_bytes);
    if (grown) s->bytes += new_bytes - old_bytes;
    else s->is_full = true;
    return grown;
}

static inline label *label_at(const store *s, int32_t at) {
    return (label *)(s->labels + at * s->label_bytes);
}

/* Allocates a label, which may move all the others. Returns NONE if memory has run out. */
static int32_t new_label(store *s, label heading, const double *costs) {
    int32_t at = s->unused;
    if (at != NONE) {
        s->unused = label_at(s, at)->next;
    } else {
        if ((s->label_count + 1) * s->label_bytes > s->label_room) {
            const int64_t room = s->label_room + s->label_room / 4 + (1 << 16);
            char *grown = regrow(s, s->labels, s->label_room, room);
            if (!grown) return NONE;
            s->labels = grown, s->label_room = room;
        }
        at = s->label_count++;
    }
    *label_at(s, at) = heading;
    memcpy(label_at(s, at)->costs, costs, s->cost_count * sizeof *costs);
    return at;
}

/* Sums of the same terms in another order differ in their last bits. */
static inline bool is_no_worse(const double *x, const double *y, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        if (x[i] > y[i] * (1 + 1e-14)) return false;
    }
    return true;
}

static void add_label(store *s, node *to, label heading, const double *costs) {
    for (int32_t *link = &to->labels; *link != NONE;) {
        const int32_t at = *link;
        label *rival = label_at(s, at);
        if (is_no_worse(rival->costs, costs, s->cost_count)) return;
        if (is_no_worse(costs, rival->costs, s->cost_count))
            *link = rival->next, rival->next = s->unused, s->unused = at;
        else link = &rival->next;
    }
    heading.next = to->labels;
    const int32_t added = new_label(s, heading, costs);
    if (added != NONE) to->labels = added;
}

static inline int32_t *slot_of(const bucket *b, const state *x) {
    const uint64_t rest = (uint64_t)x->carried << 8 | x->rank << 3 | x->open;
    const uint64_t hash = (x->tile * 0x9e3779b97f4a7c15u + x->entry * 0xbf58476d1ce4e5b9u + rest)
        * 0x94d049bb133111ebu;
    const uint32_t last = 2 * b->room - 1;
    for (uint32_t at = hash >> 37;; at++) {
        int32_t *slot = &b->slots[at & last];
        if (*slot == NONE || !memcmp(&b->nodes[*slot].state, x, sizeof *x)) return slot;
    }
}

static inline node *find_node(const bucket *b, const state *x) {
    const int32_t at = b->count ? *slot_of(b, x) : NONE;
    return at == NONE ? NULL : &b->nodes[at];
}

enum { BYTES_PER_NODE = sizeof(node) + 2 * sizeof(int32_t) };

static node *add_node(store *s, bucket *b, const state *x) {
    if (b->count == b->room) {
        const int64_t room = b->room ? 2 * (int64_t)b->room : 32;
        node *grown = regrow(s, b->nodes, (int64_t)b->room * BYTES_PER_NODE, room * BYTES_PER_NODE);
        if (!grown) return NULL;
        b->nodes = grown, b->room = room, b->slots = (int32_t *)(grown + room);
        memset(b->slots, NONE, 2 * room * sizeof *b->slots);
        for (int32_t at = 0; at < b->count; at++) *slot_of(b, &b->nodes[at].state) = at;
    }
    *slot_of(b, x) = b->count;
    b->nodes[b->count] = (node){*x, NONE, 0};
    return &b->nodes[b->count++];
}

static void clear_bucket(store *s, bucket *b) {
    if (!b->room) return;
    free(b->nodes);
    s->bytes -= (int64_t)b->room * BYTES_PER_NODE;
    *b = (bucket){0};
}
