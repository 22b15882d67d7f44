/* A microkernel's arithmetic: it multiplies and adds in the type of the sums. */
#include "kernels/vectors.h"

#define EMPTY_SUM ((vec){0})
#define EMPTY_TOTAL EMPTY_SUM
#define HAS_PLAIN_TILE 0

INLINE vec add_sums(vec x, vec y) { return x + y; }
INLINE vec accumulate(vec sum, vec a, vec b) { return add_product(sum, a, b); }
INLINE vec plain_accumulate(vec sum, vec a, vec b) { return sum + a * b; }
INLINE vec accumulate_lane(vec sum, vec a, const int lane, vec b) { return sum + a[lane] * b; }
