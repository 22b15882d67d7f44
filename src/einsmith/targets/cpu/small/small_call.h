/* Runs `einsum` on two small NumPy arrays with no plan from Python. It is a part of the
 * interpreter.
 *
 * It makes the very view that planning/view.py would, so a planned call gives the same bits. It
 * answers None to all that is unusual or wrong, which the caller then checks and plans.
 */
#include "small/small_plan.h"

/* What runtime/cpu/small_calls.py settles for one type. */
typedef struct {
    void (*prepare)(const plan *p, void *tables);
    void (*work)(const void *tables, const arrays *data, worker *self);
    const char *(*text_of)(const void *string, intptr_t *length);
    void (*clear_error)(void);
    void (*retain)(void *object);
    void *(*new_array)(int rank, const intptr_t *shape, void *dtype, int is_fortran);
    void *(*scalar_if_rank_0)(void *array);
    void *dtype, *tiny_loop;
    const char *alpha_beta;
    int64_t itemsize, parts, tiny, most_cycles, cycles_per_thread, threads;
    int64_t tuned_count, tuned[]; /* Stored tuning has problems with so many multiplications. */
} small_settings;

/* NumPy's ABI puts these after an array's header. */
typedef struct {
    char *data;
    int rank;
    const intptr_t *shape, *strides;
} array_fields;

enum { LETTERS = 'z' - 'A' + 1 };

/* Each tensor's letters, as a list and as a set of bits. */
typedef struct {
    int ranks[TENSORS];
    uint8_t letters[TENSORS][LETTERS];
    uint64_t sets[TENSORS];
} subscripts;

static const array_fields *fields_of(const char *array) {
    return (const array_fields *)(array + python.data_offset);
}

/* It takes only two operands, with each letter on at least two tensors and once on each. */
static bool parse_pair(const char *text, intptr_t length, subscripts *s) {
    int tensor = A;
    for (int each = 0; each < TENSORS; each++) s->ranks[each] = 0, s->sets[each] = 0;
    for (intptr_t at = 0; at < length; at++) {
        const char c = text[at];
        if ((c | 32) >= 'a' && (c | 32) <= 'z') {
            if (s->sets[tensor] >> (c - 'A') & 1) return false;
            s->sets[tensor] |= 1ull << (c - 'A');
            s->letters[tensor][s->ranks[tensor]++] = c - 'A';
        } else if (c == ',' && tensor == A) {
            tensor = B;
        } else if (c == '-' && text[at + 1] == '>' && tensor == B) {
            tensor = C, at++;
        } else if (c != ' ') {
            return false;
        }
    }
    const uint64_t once = s->sets[A] ^ s->sets[B];
    if (tensor == B) {
        for (uint64_t left = s->sets[C] = once; left; left &= left - 1)
            s->letters[C][s->ranks[C]++] = __builtin_ctzll(left);
    }
    return tensor != A && !(once & ~s->sets[C]) && !(s->sets[C] & ~(s->sets[A] | s->sets[B]));
}

/* Finds each letter's extent and strides, and returns the multiplications, or 0 to decline. */
static int64_t bind_letters(const subscripts *s, const char *const operands[], int64_t most,
                            axis by_letter[LETTERS]) {
    int64_t points = 1;
    for (int tensor = A; tensor <= B; tensor++) {
        const array_fields *array = fields_of(operands[tensor]);
        if (array->rank != s->ranks[tensor]) return 0;
        for (int d = 0; d < array->rank; d++) {
            axis *x = &by_letter[s->letters[tensor][d]];
            if (tensor == A || !(s->sets[A] >> s->letters[B][d] & 1)) {
                *x = (axis){array->shape[d], {0}};
                if (x->extent > most || (points *= x->extent) > most) return 0;
            }
            if (x->extent != array->shape[d]) return 0;
            x->stride[tensor] = array->strides[d];
        }
    }
    return points;
}

/* `list` is an array that holds the extents of both operands. */
static bool has_extents(const char *const operands[], const array_fields *list) {
    const array_fields *a = fields_of(operands[A]), *b = fields_of(operands[B]);
    for (int d = 0; d < list->shape[0] && d < a->rank + b->rank; d++) {
        const intptr_t extent = d < a->rank ? a->shape[d] : b->shape[d - a->rank];
        if (extent != ((const intptr_t *)list->data)[d]) return false;
    }
    return true;
}

enum { LONG_RUN = 8, LITTLE_REUSE = 2, SCATTERED_CYCLES = 3 };

static bool is_long_run(const axis *x, int64_t itemsize) {
    bool holds = x->extent >= LONG_RUN;
    for (int tensor = 0; tensor < TENSORS; tensor++)
        holds &= !x->stride[tensor] || x->stride[tensor] == itemsize;
    return holds;
}

/* Fills in the plan's axes, and returns its cycles as small/schedule.py estimates them. */
static int64_t make_view(plan *p, const subscripts *s, const axis by_letter[LETTERS],
                         int64_t itemsize, int64_t bytes_per_point) {
    int64_t sizes[GROUPS];
    axis *axes = p->axes;
    for (int g = 0; g < GROUPS; g++) {
        const int tensor = g == K ? A : C;
        int rank = 0;
        sizes[g] = 1;
        for (int d = 0; d < s->ranks[tensor]; d++) {
            const axis *x = &by_letter[s->letters[tensor][d]];
            const int own = !x->stride[C] ? K
                : !x->stride[B]           ? ROWS
                : x->stride[A]            ? BATCH
                                          : COLUMNS;
            if (own == g && x->extent != 1) axes[rank++] = *x, sizes[g] *= x->extent;
        }
        axes += p->ranks[g] = merge_axes(axes, rank);
    }
    const int64_t m = sizes[ROWS], n = sizes[COLUMNS], k = sizes[K];
    const int64_t points = sizes[BATCH] * m * n * k;
    const int64_t elements = sizes[BATCH] * (m * k + k * n + m * n);
    bool is_scattered = points < LITTLE_REUSE * elements;
    for (const axis *x = p->axes; x < axes; x++) is_scattered &= !is_long_run(x, itemsize);
    return points * bytes_per_point / 64 + elements * (is_scattered ? SCATTERED_CYCLES : 1);
}

/* Python calls this as a method of the array that holds the settings. Its arguments are a string
 * and two arrays of the settings' type. A compiled kernel adds an array of the extents that it
 * insists on, and never takes NumPy's loop. */
EXPORT void *run_small(const char *words, const char *const *arguments, intptr_t count) {
    const small_settings *settings = (const small_settings *)fields_of(words)->data;
    const int64_t bytes_per_point = settings->itemsize * settings->parts;
    subscripts s;
    axis by_letter[LETTERS];
    intptr_t length, shape[LETTERS];
    const char *text = settings->text_of(arguments[0], &length);
    if (!text) settings->clear_error(); /* A lone surrogate is a letter that UTF-8 lacks. */
    if (!text || !parse_pair(text, length, &s)) return python.build("");
    const int64_t points = bind_letters(&s, arguments + 1, 64 * settings->most_cycles, by_letter);
    bool declines = !points || points * bytes_per_point > 64 * settings->most_cycles;
    if (count > 3) declines = declines || !has_extents(arguments + 1, fields_of(arguments[3]));
    else if (!declines && points <= settings->tiny)
        return python.call(settings->tiny_loop, "OOO", arguments[0], arguments[1], arguments[2]);
    for (int64_t i = 0; i < settings->tuned_count; i++) declines |= settings->tuned[i] == points;
    if (declines) return python.build("");

    for (int64_t d = s.ranks[C] - 1, stride = settings->itemsize; d >= 0; stride *= shape[d--]) {
        by_letter[s.letters[C][d]].stride[C] = stride;
        shape[d] = by_letter[s.letters[C][d]].extent;
    }
    plan p;
    const int64_t cycles = make_view(&p, &s, by_letter, settings->itemsize, bytes_per_point);
    if (cycles > settings->most_cycles) return python.build("");
    p.threads = cycles < 2 * settings->cycles_per_thread ? 1 : cycles / settings->cycles_per_thread;
    if (p.threads > settings->threads) p.threads = settings->threads;

    settings->retain(settings->dtype); /* NumPy takes over this reference. */
    char *result = settings->new_array(s.ranks[C], shape, settings->dtype, 0);
    if (!result) return NULL;
    int64_t tables[SMALL_TABLE_BYTES / sizeof(int64_t)];
    settings->prepare(&p, tables);
    const launch kernel = {settings->work, (const needs *)tables, p.threads};
    const arrays data = {.a = fields_of(arguments[1])->data,
                         .b = fields_of(arguments[2])->data,
                         .c = fields_of(result)->data,
                         .alpha_beta = settings->alpha_beta};
    caller own = {python.release_lock(), 0};
    const outcome ending = run_job(&kernel, &data, &own);
    python.take_lock(own.thread_state);
    if (ending == DONE) return settings->scalar_if_rank_0(result);
    python.release(result);
    return failure(ending);
}
