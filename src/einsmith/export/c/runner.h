/* What all kernels share: threads, and the address tables that earlier calls built. */

typedef const void *es_tensors[];

enum { ES_BAD_ARGUMENT = 1, ES_NO_MEMORY = 2 };
enum { ES_CYCLES_PER_THREAD = 30000 }; /* Less work does not repay waking a thread. */

/* What a step was planned for. */
typedef struct {
    double cycles, multiply_adds;
    int64_t blocks[4]; /* Each group of axes has this many. */
} es_guide;

#ifdef _OPENMP
#define ES_PRAGMA(text) _Pragma(#text)
ES_INLINE int es_threads_now(void) { return omp_get_max_threads(); }
ES_INLINE int es_thread_number(void) { return omp_get_thread_num(); }
ES_INLINE int es_processors(void) { return omp_get_num_procs(); }
#else
#define ES_PRAGMA(text)
ES_INLINE int es_threads_now(void) { return 1; }
ES_INLINE int es_thread_number(void) { return 0; }
ES_INLINE int es_processors(void) { return 1; }
#endif

/* A caller's workspace is for this many threads. The number never changes, so a workspace stays
 * large enough whatever OpenMP's thread count becomes. */
ES_INLINE int es_most_threads(void) {
    static int most;
    int first = 0, wanted = (int)es_larger(es_processors(), es_threads_now());
    __atomic_compare_exchange_n(&most, &first, wanted, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
    return first ? first : wanted;
}

ES_INLINE int es_threads_for(double cycles, const es_state *state) {
    const double useful = cycles / ES_CYCLES_PER_THREAD;
    return useful < 2 ? 1 : useful < state->threads ? (int)useful : state->threads;
}

/* Each thread starts on a range of the tasks, and then helps with the others' ranges. */
typedef struct {
    int64_t next, end;
    char padding[48];
} es_range;

typedef struct {
    worker base;
    es_range *ranges;
    int range_count, own, finished;
} es_worker;

ES_INLINE bool es_claim(worker *base, int64_t *task) {
    es_worker *self = (es_worker *)base;
    for (; self->finished < self->range_count; self->finished++) {
        es_range *range = &self->ranges[(self->own + self->finished) % self->range_count];
        *task = __atomic_fetch_add(&range->next, 1, __ATOMIC_RELAXED);
        if (*task < range->end) return true;
    }
    return false;
}

ES_INLINE bool es_never(worker *self) { return (void)self, false; }

typedef struct es_launch {
    const struct es_launch *previous;
    void (*work)(const void *tables, const arrays *data, worker *self);
    const needs *tables;
    arrays data;
} es_launch;

/* Launches from here to the matching es_wait must be independent, and run together. Memory that
 * they use must be taken before, and given back after. */
ES_INLINE void es_join(es_state *state) {
    if (!state->queue.open_joins++) state->queue = (es_queue){1, 0, state->next, NULL, 0, 0};
}

ES_INLINE void es_enqueue(es_state *state, es_launch launch, double cycles, int64_t scratch_bytes) {
    es_queue *queue = &state->queue;
    es_launch *queued = es_take(state, sizeof launch);
    launch.previous = queue->last;
    if (!state->is_measuring) *queued = launch;
    queue->last = queued, queue->launches++, queue->cycles += cycles;
    queue->scratch_bytes = es_larger(queue->scratch_bytes, scratch_bytes);
}

/* Runs the queue in one parallel region, with no barrier between its launches. */
ES_INLINE void es_wait(es_state *state) {
    enum { PAGE = 4096 };
    const es_queue *queue = &state->queue;
    if (--state->queue.open_joins || !queue->launches) return;
    int threads = es_threads_for(queue->cycles, state);
    const int64_t each = es_divide_up(queue->scratch_bytes, PAGE) * PAGE;
    es_range *ranges = es_take(state, queue->launches * threads * sizeof(es_range));
    const uintptr_t memory = (uintptr_t)es_take(state, PAGE + threads * each);
    state->next = queue->start;
    if (state->is_measuring) return;

    int64_t all_tasks = 0;
    for (const es_launch *x = queue->last; x; x = x->previous) all_tasks += x->tables->tasks;
    threads = (int)es_smaller(es_smaller(threads, es_threads_now()), all_tasks);
    es_range *range = ranges;
    for (const es_launch *x = queue->last; x; x = x->previous) {
        const int64_t tasks = x->tables->tasks, count = es_smaller(threads, tasks);
        for (int i = 0; i < count; i++, range++)
            range->next = tasks * i / count, range->end = tasks * (i + 1) / count;
    }
    ES_PRAGMA(omp parallel num_threads(threads) if (threads > 1)) {
        const int own = es_thread_number();
        char *scratch = (char *)(memory + -memory % PAGE) + own * each;
        es_worker self = {{scratch, es_claim, es_never, 0}, ranges, 0, own, 0};
        for (const es_launch *x = queue->last; x; x = x->previous) {
            self.ranges += self.range_count, self.finished = 0;
            self.range_count = (int)es_smaller(threads, x->tables->tasks);
            x->work(x->tables, &x->data, &self.base);
        }
    }
}

/* A loop over tiles, each of which one thread runs in its own part of the workspace. */
typedef struct {
    es_state *outer;
    int64_t count;
    int pass, threads; /* The first pass only measures the tiles, and the second runs them. */
    uintptr_t start, bytes_each;
} es_tiles;

ES_INLINE bool es_next_pass(es_tiles *tiles) {
    es_state *outer = tiles->outer;
    tiles->threads = 1;
    if (++tiles->pass != 2) return tiles->pass == 1;
    const int64_t most = es_smaller(outer->threads, tiles->count);
    tiles->start = (uintptr_t)es_take(outer, most * tiles->bytes_each);
    outer->next = tiles->start;
    tiles->threads = (int)es_smaller(most, es_threads_now());
    return !outer->is_measuring && !outer->error;
}

ES_INLINE es_state es_start_tile(const es_tiles *tiles) {
    if (tiles->pass == 1) return es_start(ES_SOMEWHERE, true, NULL);
    return es_start((void *)(tiles->start + es_thread_number() * tiles->bytes_each), false, NULL);
}

ES_INLINE void es_end_tile(es_tiles *tiles, const es_state *own) {
    if (own->error) __atomic_store_n(&tiles->outer->error, own->error, __ATOMIC_RELAXED);
    if (own->is_measuring) tiles->bytes_each = es_larger(tiles->bytes_each, own->peak);
}

/* A step keeps the tables of its first few plans on the heap, each behind a copy of that plan.
 * Entries never change once they are listed, so any number of threads may call at once. */
enum { ES_KEPT_PLANS = 8, ES_MOST_KEPT_BYTES = 8 << 20 };

typedef struct {
    const char *entries[ES_KEPT_PLANS];
    int64_t claimed;
} es_kept;

typedef struct {
    const void *plan;
    int64_t plan_bytes, table_bytes;
    void (*prepare)(const void *plan, char *memory);
    void (*work)(const void *tables, const arrays *data, worker *self);
} es_job;

/* Queues a plan. Tables that cannot be kept go to the workspace, or while measuring to the heap. */
static void es_enqueue_plan(es_state *state, es_job job, arrays data, double cycles,
                            es_kept *kept) {
    static int64_t kept_bytes;
    const int64_t start = es_divide_up(job.plan_bytes, 64) * 64, bytes = start + job.table_bytes;
    char *in_workspace = es_take(state, bytes), *spare = NULL;
    const char *entry = NULL;
    for (int i = 0; i < ES_KEPT_PLANS && !entry; i++) {
        const char *listed = __atomic_load_n(&kept->entries[i], __ATOMIC_ACQUIRE);
        if (listed && !memcmp(listed, job.plan, job.plan_bytes)) entry = listed;
    }
    if (!entry) {
        const int64_t place = __atomic_fetch_add(&kept->claimed, 1, __ATOMIC_RELAXED);
        const bool has_room = place < ES_KEPT_PLANS
            && __atomic_add_fetch(&kept_bytes, bytes, __ATOMIC_RELAXED) <= ES_MOST_KEPT_BYTES;
        char *lasting = has_room ? malloc(bytes) : NULL, *fresh = lasting;
        if (!lasting) fresh = state->is_measuring ? spare = malloc(bytes) : in_workspace;
        if (!(entry = fresh)) {
            state->error = ES_NO_MEMORY;
            return;
        }
        job.prepare(memcpy(fresh, job.plan, job.plan_bytes), fresh + start);
        if (lasting) __atomic_store_n(&kept->entries[place], lasting, __ATOMIC_RELEASE);
    }
    const needs *tables = (const needs *)(entry + start);
    es_enqueue(state, (es_launch){NULL, job.work, tables, data}, cycles, tables->scratch_bytes);
    free(spare);
}

/* The caller frees it. On small pages a packed block would collide with itself in L2. */
static void *es_allocate(size_t bytes) {
    char *memory = bytes <= PTRDIFF_MAX ? malloc(bytes) : NULL;
#ifdef MADV_HUGEPAGE
    const uintptr_t page = 2 << 20, skipped = -(uintptr_t)memory % page;
    if (memory && bytes >= skipped + page)
        madvise(memory + skipped, bytes - skipped, MADV_HUGEPAGE);
#endif
    return memory;
}

static void es_release(void *memory) { free(memory); }
