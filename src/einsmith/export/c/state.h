/* The state of one call, and arithmetic on its extents.
 *
 * A call takes all its memory from one workspace. To learn how large that must be, it is first run
 * in a mode that only measures.
 */

typedef struct {
    int open_joins, launches;
    uintptr_t start; /* The queue's part of the workspace starts here. */
    const struct es_launch *last;
    double cycles;
    int64_t scratch_bytes; /* Each thread needs this much. */
} es_queue;

typedef struct {
    uintptr_t next, peak; /* These are the workspace's first free byte, now and at its highest. */
    bool is_measuring;
    int error;
    void *stream;   /* On a GPU, the steps are launched on this. */
    int threads;    /* On a CPU, the workspace has room for this many. */
    es_queue queue; /* On a CPU, launches wait here until they can run together. */
    const void *result, *scales; /* Alpha and beta apply to the step that writes this array. */
} es_state;

#define ES_INLINE static inline __attribute__((unused))
#define ES_ALIGNMENT ((uintptr_t)256)
#define ES_SOMEWHERE ((void *)ES_ALIGNMENT) /* It stands for every array while measuring. */

ES_INLINE int64_t es_smaller(int64_t x, int64_t y) { return x < y ? x : y; }
ES_INLINE int64_t es_larger(int64_t x, int64_t y) { return x > y ? x : y; }
ES_INLINE int64_t es_divide_up(int64_t x, int64_t y) { return x > 0 ? (x + y - 1) / y : 0; }
ES_INLINE bool es_inside(int64_t at, int64_t extent) { return 0 <= at && at < extent; }

/* An absent array stays NULL. */
ES_INLINE void *es_moved(const void *array, int64_t bytes) {
    return array ? (void *)((uintptr_t)array + bytes) : NULL;
}

/* These two narrow a range of i to where `step * i + start` lies inside an axis. */
ES_INLINE int64_t es_first(int64_t first, int64_t step, int64_t start, int64_t extent) {
    if (step < 0) step = -step, start = extent - 1 - start;
    return es_larger(first, es_divide_up(-start, step));
}

ES_INLINE int64_t es_end(int64_t end, int64_t step, int64_t start, int64_t extent) {
    if (step < 0) step = -step, start = extent - 1 - start;
    return es_smaller(end, es_divide_up(extent - start, step));
}

ES_INLINE es_state es_start(void *workspace, bool is_measuring, void *stream) {
    const uintptr_t first = ((uintptr_t)workspace + ES_ALIGNMENT - 1) & ~(ES_ALIGNMENT - 1);
    const es_state state = {first, first, is_measuring, 0, stream, 1, {0, 0, 0, 0, 0, 0}, NULL, NULL};
    return state;
}

ES_INLINE void *es_take(es_state *state, int64_t bytes) {
    void *taken = (void *)state->next;
    state->next += es_divide_up(es_larger(bytes, 1), ES_ALIGNMENT) * ES_ALIGNMENT;
    if (state->next > state->peak) state->peak = state->next;
    return taken;
}

/* Frees that, and all that was taken after it. */
ES_INLINE void es_give_back(es_state *state, void *taken) { state->next = (uintptr_t)taken; }

/* Returns the measured size, with room for a workspace that does not start on ES_ALIGNMENT. */
ES_INLINE size_t es_workspace_bytes(const es_state *state) {
    return state->peak > ES_ALIGNMENT ? state->peak : 0;
}
