/* What launching needs to know of the direct kernel, whose extents are always the planned ones. */
#include "run.h"

enum { GROUPS = 2 };
#define EACH_GROUP(p) &p->outputs, &p->k
#define PART_BYTES(p) 0

INLINE void fit_kernel(plan *p) { (void)p; }

INLINE void multiply_zeros(plan *p) {
    p->shifts[A] = p->shifts[B] = 0;
    for (int d = 0; d < DIMENSIONS; d++)
        p->copy.dimensions[d].extent = p->copy.dimensions[d].stride = 0;
}

#include "launch_product.h"
