/* The small kernel's plan is only the view of a product, so C can make one as well as Python. */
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
