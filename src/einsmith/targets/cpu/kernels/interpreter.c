/* Runs a plan's tree for a Python caller, so that a loop over tiles never returns to Python.
 *
 * The tree is an array of 64-bit words, which runtime/cpu/executor.py writes. A call's state is an
 * array of `values`: the addresses of its tensors and buffers, and the variables of its loops.
 */
#include "kernels/pool.h"
#include "kernels/finite.h"
#include "kernels/pad.h"

enum { LAUNCH, PAD, JOIN, SEQUENCE, LOOP, PARALLEL, WHEN, BUFFER, PYTHON };
enum { LINE_BYTES = 64, FEW_VALUES = 64 };

/* Each node starts with this, and ends with its sums or its children. */
typedef struct {
    int64_t kind, words;
} node;

/* An address or an offset: a constant, plus multiples of some of the values. */
typedef struct {
    int64_t constant, count;
    struct {
        int64_t value, factor;
    } terms[];
} sum;

typedef struct {
    node head;
    launch kernel;
    const char *alpha_beta;
    int64_t is_scaled; /* The caller's scales, if there are any, take the place of those. */
    int64_t absent, shared_bytes;
    int64_t takes_table; /* The fused kernel finds all its addresses in a table at `a`. */
    int64_t count;       /* Its sums are the addresses of so many tensors. */
} launch_node;

/* Its sums are the box's address, the array's, and the start of each axis. */
typedef struct {
    node head;
    int64_t threads;
    needs needs;
    int64_t itemsize, rank;
    es_axis axes[];
} pad_node;

/* Launches of which none reads or writes what another writes. No thread waits between them, and
 * those that are too small to divide are shared out whole. They follow the list of their tasks. */
typedef struct {
    node head;
    int64_t threads;
    needs needs;
    struct piece_task {
        int64_t offset, task; /* The launch is so many words after the head. */
    } tasks[];
} join_node;

/* After the sum that counts its whole turns come its body, and any remainder. */
typedef struct {
    node head;
    int64_t value, has_remainder;
    int64_t tiles_per_turn; /* It is 0 unless the loop is parallel. */
} loop_node;

/* A parallel loop follows it. A thread's scratch memory has the tile's buffers first. */
typedef struct {
    node head;
    int64_t threads;
    needs needs;
    int64_t value; /* It holds the address of that memory. Later values are the thread's own. */
    int64_t values_offset, kernel_offset;
} parallel_node;

/* A tensor is tested in runs of adjacent floats. */
typedef struct {
    int64_t value, offset, run_bytes, exponents, rank;
    struct run_axis {
        int64_t extent, stride;
    } axes[];
} finite_test;

typedef struct {
    node head;
    int64_t sums, count; /* After so many sums and tests come the body and then the other node. */
} when_node;

typedef struct {
    node head;
    int64_t is_zeroed, count;
    struct {
        int64_t value, bytes;
    } slots[];
} buffer_node;

typedef struct {
    node head;
    void *function; /* It takes the addresses of the values and of the caller's scales. */
} python_node;

typedef struct {
    int64_t arguments, values;
} plan_head;

/* It stands between a tile's launches and the pool, and gives one thread all their tasks. */
typedef struct {
    worker base, *outer;
    int64_t next, end;
    bool has_stopped;
    void **error; /* The first exception of any tile goes here, for the caller to raise. */
} tile_worker;

typedef struct {
    caller caller;
    int64_t *values;
    const char *scales;
    tile_worker *tile; /* It is NULL outside a parallel loop. */
} call_state;

static const node *after(const node *n) { return (const node *)((const int64_t *)n + n->words); }

/* Evaluates a sum, and moves on to the next. */
static int64_t next_sum(const sum **cursor, const int64_t *values) {
    const sum *s = *cursor;
    int64_t total = s->constant;
    for (int64_t i = 0; i < s->count; i++) total += s->terms[i].factor * values[s->terms[i].value];
    *cursor = (const sum *)(s->terms + s->count);
    return total;
}

/* `at` has room for the launch's addresses. */
static arrays arrays_of(const launch_node *n, const call_state *state, char **at) {
    const sum *cursor = (const sum *)(n + 1);
    for (int64_t i = 0; i < n->count; i++) at[i] = (char *)next_sum(&cursor, state->values);
    if (n->takes_table) return (arrays){.a = (const char *)at};
    const char *alpha_beta = n->is_scaled && state->scales ? state->scales : n->alpha_beta;
    arrays data = {at[0], at[1], at[2], alpha_beta, {0}, n->absent, NULL, n->shared_bytes};
    for (int64_t i = 3; i < n->count; i++) data.extras[i - 3] = at[i];
    return data;
}

/* ---- Work that the interpreter gives the pool itself. `data->a` is the call's state. ---- */

static void work_on_pad(const void *tables, const arrays *data, worker *self) {
    const pad_node *n = (const pad_node *)((const char *)tables - offsetof(pad_node, needs));
    const int64_t *values = ((const call_state *)data->a)->values;
    for (int64_t task; self->claim(self, &task);) {
        const sum *cursor = (const sum *)(n->axes + n->rank);
        char *to = (char *)next_sum(&cursor, values), *from = (char *)next_sum(&cursor, values);
        es_axis axes[n->rank + 1];
        for (int64_t d = 0; d < n->rank; d++) {
            axes[d] = n->axes[d];
            axes[d].start = next_sum(&cursor, values);
        }
        es_fill_part(to, from, n->itemsize, axes, n->rank, task, n->needs.tasks);
    }
}

/* It stands between one launch of a join and the pool, and passes on only that launch's tasks. */
typedef struct {
    worker base, *outer;
    const join_node *join;
    int64_t offset;
    const struct piece_task *waiting; /* It is claimed, and not yet begun. */
} piece_worker;

static bool has_task(piece_worker *w) {
    int64_t task;
    if (!w->waiting && w->outer->claim(w->outer, &task)) w->waiting = &w->join->tasks[task];
    return w->waiting;
}

static bool claim_in_piece(worker *self, int64_t *task) {
    piece_worker *w = (piece_worker *)self;
    if (!has_task(w) || w->waiting->offset != w->offset) return false;
    *task = w->waiting->task;
    w->waiting = NULL;
    return true;
}

static bool piece_interrupted(worker *self) {
    worker *outer = ((piece_worker *)self)->outer;
    return outer->interrupted(outer);
}

static void work_on_join(const void *tables, const arrays *data, worker *self) {
    const join_node *join = (const join_node *)((const char *)tables - offsetof(join_node, needs));
    piece_worker w = {{self->scratch, claim_in_piece, piece_interrupted, 0}, self, join, 0, NULL};
    while (has_task(&w)) {
        const node *piece = (const node *)((const int64_t *)join + (w.offset = w.waiting->offset));
        if (piece->kind == PAD) {
            work_on_pad(&((const pad_node *)piece)->needs, data, &w.base);
        } else {
            const launch_node *n = (const launch_node *)piece;
            char *at[n->count];
            const arrays own = arrays_of(n, (const call_state *)data->a, at);
            n->kernel.work(n->kernel.tables, &own, &w.base);
        }
    }
}

/* ---- The walk ---- */

static outcome walk(const node *n, call_state *state);

static bool claim_in_tile(worker *self, int64_t *task) {
    tile_worker *w = (tile_worker *)self;
    return !w->has_stopped && (*task = w->next++) < w->end;
}

static bool tile_interrupted(worker *self) {
    tile_worker *w = (tile_worker *)self;
    return w->has_stopped = w->outer->interrupted(w->outer);
}

static outcome run(const launch *kernel, const arrays *data, call_state *state) {
    tile_worker *w = state->tile;
    if (!w) return run_job(kernel, data, &state->caller);
    w->next = 0, w->end = kernel->tables->tasks;
    kernel->work(kernel->tables, data, &w->base);
    return w->has_stopped ? RAISED : DONE;
}

/* Returns the loop's body, and sets `count` to its whole turns. */
static const node *body_of(const loop_node *loop, const int64_t *values, int64_t *count) {
    const sum *cursor = (const sum *)(loop + 1);
    *count = next_sum(&cursor, values);
    return (const node *)cursor;
}

/* Sets the variables of nested parallel loops to one of their tiles, and returns its body. */
static const node *enter_tile(const node *n, int64_t tile, int64_t *values) {
    while (n->kind == LOOP && ((const loop_node *)n)->tiles_per_turn) {
        const loop_node *loop = (const loop_node *)n;
        int64_t count;
        n = body_of(loop, values, &count);
        values[loop->value] = tile / loop->tiles_per_turn;
        if (values[loop->value] == count) n = after(n);
        tile %= loop->tiles_per_turn;
    }
    return n;
}

static void work_on_tiles(const void *tables, const arrays *data, worker *self) {
    const parallel_node *n =
        (const parallel_node *)((const char *)tables - offsetof(parallel_node, needs));
    const call_state *shared = (const call_state *)data->a;
    tile_worker w = {.base = {self->scratch + n->kernel_offset, claim_in_tile, tile_interrupted, 0},
                     .outer = self};
    w.error = (void **)data->c;
    call_state own = {.values = (int64_t *)(self->scratch + n->values_offset),
                      .scales = shared->scales,
                      .tile = &w};
    memcpy(own.values, shared->values, n->value * sizeof(int64_t));
    own.values[n->value] = (int64_t)self->scratch;
    for (int64_t tile; !tile_interrupted(&w.base) && self->claim(self, &tile);)
        walk(enter_tile((const node *)(n + 1), tile, own.values), &own);
}

static bool runs_are_finite(const char *at, const finite_test *test, int64_t rank) {
    if (!rank) return es_all_finite(at, test->run_bytes, test->exponents);
    const struct run_axis x = test->axes[rank - 1];
    for (int64_t i = 0; i < x.extent; i++) {
        if (!runs_are_finite(at + i * x.stride, test, rank - 1)) return false;
    }
    return true;
}

static outcome walk_when(const when_node *n, call_state *state) {
    const sum *cursor = (const sum *)(n + 1);
    bool holds = true;
    for (int64_t i = 0; i < n->sums; i++) holds &= next_sum(&cursor, state->values) >= 0;
    const finite_test *test = (const finite_test *)cursor;
    for (int64_t i = 0; i < n->count; i++, test = (const finite_test *)(test->axes + test->rank)) {
        const char *start = (const char *)(state->values[test->value] + test->offset);
        holds = holds && runs_are_finite(start, test, test->rank);
    }
    return walk(holds ? (const node *)test : after((const node *)test), state);
}

static uintptr_t rounded_up(uintptr_t bytes, uintptr_t unit) { return (bytes + unit - 1) & -unit; }

/* Python's own allocator lets `tracemalloc` see this memory. The slots share one block: glibc keeps
 * up to twice its largest block for the next call, which would otherwise fault in every page. */
static outcome walk_buffer(const buffer_node *n, call_state *state) {
    size_t bytes = 0;
    for (int64_t i = 0; i < n->count; i++) bytes += rounded_up(n->slots[i].bytes, LINE_BYTES);
    /* A large block gets whole huge pages, or its ends would take hundreds of faults. */
    const uintptr_t unit = bytes >= 2 * HUGE_PAGE ? HUGE_PAGE : LINE_BYTES;
    bytes = rounded_up(bytes, unit);
    void *block = n->is_zeroed ? python.calloc(1, bytes + unit) : python.malloc(bytes + unit);
    if (!block) return OUT_OF_MEMORY;
    uintptr_t start = rounded_up((uintptr_t)block, unit);
#ifdef MADV_HUGEPAGE
    if (unit > LINE_BYTES) madvise((void *)start, bytes, MADV_HUGEPAGE);
#endif
    for (int64_t i = 0; i < n->count; i++) {
        state->values[n->slots[i].value] = (int64_t)start;
        start += rounded_up(n->slots[i].bytes, LINE_BYTES);
    }
    const outcome result = walk((const node *)(n->slots + n->count), state);
    python.free(block);
    return result;
}

static outcome walk_python_in_tile(const python_node *n, call_state *state) {
    tile_worker *w = state->tile;
    const int lock = python.ensure_lock();
    void *answer = python.call(n->function, "nn", state->values, state->scales), *later[3] = {0};
    void **error = w->error[0] ? later : w->error;
    if (!answer) {
        python.fetch_error(error, error + 1, error + 2);
        ((member *)w->outer)->job->cancelled = true;
    }
    python.release(answer);
    for (int i = 0; i < 3; i++) python.release(later[i]);
    python.restore_lock(lock);
    return answer ? DONE : RAISED;
}

static outcome walk_parallel(const parallel_node *n, call_state *state) {
    void *error[3] = {0};
    const arrays data = {.a = (const char *)state, .c = (char *)error};
    const outcome result = run(&(launch){work_on_tiles, &n->needs, n->threads}, &data, state);
    if (!error[0]) return result;
    const int lock = python.ensure_lock();
    python.restore_error(error[0], error[1], error[2]);
    if (!state->caller.thread_state) python.print_error(NULL);
    python.restore_lock(lock);
    return RAISED;
}

static outcome walk_python(const python_node *n, call_state *state) {
    if (state->tile) return walk_python_in_tile(n, state);
    const int lock = python.ensure_lock();
    void *answer = python.call(n->function, "nn", state->values, state->scales);
    if (!answer && !state->caller.thread_state) python.print_error(NULL);
    python.release(answer);
    python.restore_lock(lock);
    return answer ? DONE : RAISED;
}

/* Ctrl-C is heard between steps too, since each may be too short to listen for it. */
static outcome walk_on(const node *n, call_state *state) {
    tile_worker *w = state->tile;
    return (w ? should_stop(&w->base, 0) : has_raised(&state->caller)) ? RAISED : walk(n, state);
}

static outcome walk_loop(const loop_node *loop, call_state *state) {
    int64_t count;
    const node *body = body_of(loop, state->values, &count);
    outcome result = DONE;
    for (int64_t turn = 0; turn < count + loop->has_remainder && result == DONE; turn++) {
        state->values[loop->value] = turn;
        result = walk_on(turn < count ? body : after(body), state);
    }
    return result;
}

static outcome walk(const node *n, call_state *state) {
    const arrays own_state = {.a = (const char *)state};
    outcome result = DONE;
    switch (n->kind) {
    case LAUNCH: {
        const launch_node *step = (const launch_node *)n;
        char *at[step->count];
        const arrays data = arrays_of(step, state, at);
        return run(&step->kernel, &data, state);
    }
    case PAD: {
        const pad_node *pad = (const pad_node *)n;
        return run(&(launch){work_on_pad, &pad->needs, pad->threads}, &own_state, state);
    }
    case JOIN: {
        const join_node *join = (const join_node *)n;
        return run(&(launch){work_on_join, &join->needs, join->threads}, &own_state, state);
    }
    case PARALLEL: return walk_parallel((const parallel_node *)n, state);
    case SEQUENCE:
        for (const node *child = n + 1; child < after(n) && result == DONE; child = after(child))
            result = walk_on(child, state);
        return result;
    case LOOP: return walk_loop((const loop_node *)n, state);
    case WHEN: return walk_when((const when_node *)n, state);
    case BUFFER: return walk_buffer((const buffer_node *)n, state);
    default: return walk_python((const python_node *)n, state);
    }
}

/* ---- Entry points ---- */

/* A tensor comes as a NumPy array, or as its address in a Python int. */
static int64_t address_in(const char *object) {
    const void *type = *(void *const *)(object + python.data_offset - sizeof(void *));
    if (type == python.int_type) return (int64_t)python.as_address(object);
    return *(const int64_t *)(object + python.data_offset);
}

static void *failure(outcome result) {
    if (result == OUT_OF_MEMORY)
        python.raise(python.memory_error, "there is no memory left for a call's scratch space");
    return NULL;
}

/* Python calls this as a method of the array that holds the plan. After the plan's arguments may
 * come an array of the caller's scales. */
EXPORT void *run_plan(const char *words, const char *const *arguments, intptr_t count) {
    const plan_head *plan = (const plan_head *)address_in(words);
    int64_t few[FEW_VALUES], *values = few; /* A thread's stack may be too small for thousands. */
    if (plan->values > FEW_VALUES) values = python.malloc(plan->values * sizeof *values);
    if (!values) return failure(OUT_OF_MEMORY);
    for (int64_t i = 0; i < plan->arguments; i++) values[i] = address_in(arguments[i]);
    const int64_t scales = count > plan->arguments ? address_in(arguments[count - 1]) : 0;
    call_state state = {{python.release_lock(), 0}, values, (const char *)scales, NULL};
    const outcome result = walk((const node *)(plan + 1), &state);
    python.take_lock(state.caller.thread_state);
    if (values != few) python.free(values);
    return result == DONE ? python.build("") : failure(result);
}

/* Any thread may call this, without Python's lock. It hears no signal, and prints any exception. */
EXPORT bool run_plan_without_lock(const plan_head *plan, const int64_t *addresses) {
    int64_t *values = python.malloc(plan->values * sizeof *values);
    if (!values) return false;
    memcpy(values, addresses, plan->arguments * sizeof *values);
    call_state state = {{NULL, INT64_MAX}, values, NULL, NULL};
    const outcome result = walk((const node *)(plan + 1), &state);
    python.free(values);
    return result == DONE;
}

#include "small/small_call.h"

EXPORT void start(const python_api *api) {
    if (python.data_offset) return;
    python = *api;
    pthread_key_create(&scratch_key, free_scratch);
}

/* A child of fork has none of its parent's threads. */
EXPORT void forget_helpers(void) {
    python.main_thread = pthread_self();
    seats = 1;
    atomic_flag_clear(&pool_in_use);
}
