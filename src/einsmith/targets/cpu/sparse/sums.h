/* A sum of products for one block of C. Each term is a product whose K is a single axis. */
#include "small/strided.h"

/* So many terms are multiplied together, with at most KC of K, or more where C is tiny. */
enum { MAX_TERMS = 32, KC = 256, LONGEST_K = 8192 };

typedef struct {
    const char *at[2]; /* These and the other pairs are for A and B. */
    int64_t k, steps[2], strides[2][MAX_AXES];
} term;

/* Only the axes of C that have several values are listed, the fastest first. */
typedef struct {
    worker *self;
    char *scratch;
    box scales;
    char *c;
    int rank, groups[MAX_AXES];
    int64_t extents[MAX_AXES], c_strides[MAX_AXES];
    int64_t count, k;             /* It has so many terms, with so much of K together. */
    int64_t strides[2][MAX_AXES]; /* These are for the product that is being added. */
    bool is_stopped;
    term terms[MAX_TERMS];
} block_sum;

/* Some axes of a sum. Each is known by the fastest of those that were joined to make it. */
typedef struct {
    int rank, ids[MAX_AXES];
    int64_t extents[MAX_AXES];
} axis_list;

static const scalar ONE = {{1}};

INLINE void append(axis_list *list, int id, int64_t extent) {
    list->ids[list->rank] = id, list->extents[list->rank++] = extent;
}

/* The last of `count` lanes repeats to the end of the vector. */
INLINE void list_lanes(int64_t offsets[LANES], int64_t count, int64_t pitch) {
    UNROLL for (int i = 0; i < LANES; i++) offsets[i] = smaller(i, count - 1) * pitch;
}

/* What is summed next adds to C. */
INLINE void resume(box *scales) { scales->beta = ONE, scales->is_scaled = scales->adds = true; }

INLINE bool continues(const block_sum *s, int inner, int64_t extent, int outer) {
    if (s->groups[inner] != s->groups[outer]) return false;
    bool holds = s->c_strides[inner] * extent == s->c_strides[outer];
    for (const term *t = s->terms; holds && t < s->terms + s->count; t++) {
        holds = t->strides[A][inner] * extent == t->strides[A][outer]
            && t->strides[B][inner] * extent == t->strides[B][outer];
    }
    return holds;
}

/* Joins the axes that continue one another in C and in every term. */
INLINE void join_axes(axis_list *axes, const block_sum *s) {
    axes->rank = 0;
    for (int id = 0; id < s->rank; id++) {
        const int last = axes->rank - 1;
        if (id && continues(s, axes->ids[last], axes->extents[last], id))
            axes->extents[last] *= s->extents[id];
        else append(axes, id, s->extents[id]);
    }
}
