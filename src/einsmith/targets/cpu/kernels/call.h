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
    int64_t scratch_bytes; /* Each thread needs this much. */
} needs;

enum { MAX_EXTRAS = 6 };

/* A call computes c = alpha * sum(a * b) + beta * c. */
typedef struct {
    const char *a, *b;
    char *c;
    const char *alpha_beta;         /* These are two values of the type of the sums. */
    const char *extras[MAX_EXTRAS]; /* The epilogue reads these. */
    int64_t absent; /* Bit 0 is set if the call lacks the sum, and bit 1 + e for extra e. */
    char *shared;   /* Threads that share an L3 get the same memory, or else NULL. */
    int64_t shared_bytes;
} arrays;

/* Shared memory begins with flags, which are zero until a thread of the launch sets them. */
static inline int64_t flag_bytes(int64_t shared_bytes) { return shared_bytes / 65536 * 64; }

typedef struct worker worker;
struct worker {
    char *scratch; /* It is aligned to a page. */
    bool (*claim)(worker *self, int64_t *task);
    bool (*interrupted)(worker *self);
    int64_t unreported; /* It counts multiply-adds since `interrupted` was last asked. */
};

/* Notes finished work, and says whether to give up. */
static inline bool should_stop(worker *self, int64_t multiply_adds) {
    self->unreported += multiply_adds + 256;
    if (self->unreported < 1 << 20) return false;
    self->unreported = 0;
    return self->interrupted(self);
}
