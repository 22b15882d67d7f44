/* The small kernel's plan is only the view of a product, so C can make one as well as Python. */
#include <stdbool.h>
#include <stdint.h>

enum { A, B, C, TENSORS };
enum { BATCH, ROWS, COLUMNS, K, GROUPS };
enum { MAX_AXES = 32 }; /* No extent is 1, so a small product has fewer. */

typedef struct {
    int64_t extent,
        stride[TENSORS]; /* Strides are in bytes, and 0 where a tensor lacks the axis. */
} axis;

/* The axes come group after group, and the fastest of each group first. */
typedef struct {
    int64_t threads, ranks[GROUPS];
    axis axes[MAX_AXES];
} plan;

/* `prepare` needs no more memory than this. */
#define SMALL_TABLE_BYTES (sizeof(plan) + 128)

static inline int64_t spacing_of(const axis *x) {
    const int64_t stride = x->stride[C] ? x->stride[C] : x->stride[A] ? x->stride[A] : x->stride[B];
    return stride < 0 ? -stride : stride;
}

/* Sorts a group's axes, joins those that continue one another, and returns how many are left. */
static inline int merge_axes(axis *axes, int rank) {
    for (int i = 1; i < rank; i++) {
        const axis x = axes[i];
        int at = i;
        for (; at && spacing_of(&axes[at - 1]) > spacing_of(&x); at--) axes[at] = axes[at - 1];
        axes[at] = x;
    }
    int merged = rank > 0;
    for (int i = 1; i < rank; i++) {
        axis *inner = &axes[merged - 1];
        bool continues = true;
        for (int tensor = 0; tensor < TENSORS; tensor++)
            continues &= axes[i].stride[tensor] == inner->stride[tensor] * inner->extent;
        if (continues) inner->extent *= axes[i].extent;
        else axes[merged++] = axes[i];
    }
    return merged;
}
