/* What launching needs to know of the direct kernel, whose extents are always the planned ones. */
#include "run.h"
#include "fit_tile.h"

enum { GROUPS = 2 };
#define EACH_GROUP(p) &p->outputs, &p->k

INLINE void fit_kernel(plan *p) {
    if (p->is_wide) fit_tile(&p->mr, &p->nv);
}
INLINE int64_t bytes_read_in_place(const plan *p) { return 0; }

INLINE void multiply_zeros(plan *p) {
    p->shifts[A] = p->shifts[B] = 0;
    for (int d = 0; d < DIMENSIONS; d++)
        p->copy.dimensions[d].extent = p->copy.dimensions[d].stride = 0;
}

#include "launch_product.h"
