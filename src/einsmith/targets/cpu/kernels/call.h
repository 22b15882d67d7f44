/* The contract between a kernel and whoever runs it.
 *
 * A kernel exports three functions. `table_bytes(plan)` bounds the memory in which
 * `prepare(plan, memory)` builds the address tables, once for each plan; the tables begin with a
 * `needs`. Any number of threads then enter `work(tables, arrays, worker)` and claim tasks until
 * none is left. Tasks write disjoint results, so which thread runs which changes no bit.
 */
#include <stdbool.h>
#include <stdint.h>

#ifndef EXPORT
#define EXPORT __attribute__((visibility("default")))
#endif

typedef struct {
    int64_t tasks;
    int64_t scratch_bytes; /* for each thread */
} needs;

/* c = alpha * sum(a * b) + beta * c */
typedef struct {
    const char *a, *b;
    char *c;
    const char *alpha_beta; /* two values of the type of the sums */
    const char *extras[6];  /* what the epilogue reads, to make its value of the sum */
    int64_t absent;         /* a bit for the sum and one for each extra, set if the call lacks it */
} arrays;

typedef struct worker worker;
struct worker {
    char *scratch; /* aligned to a page */
    bool (*claim)(worker *self, int64_t *task);
    bool (*interrupted)(worker *self);
    int64_t unreported; /* multiply-adds since `interrupted` was last asked */
};

/* Notes finished work, and says whether to give up. */
static inline bool should_stop(worker *self, int64_t multiply_adds) {
    self->unreported += multiply_adds + 256;
    if (self->unreported < 1 << 20) return false;
    self->unreported = 0;
    return self->interrupted(self);
}
