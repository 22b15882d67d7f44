/* What launching needs to know of the packed kernel. */
#include "run.h"
#include "fit_tile.h"

enum { GROUPS = 4 };
#define EACH_GROUP(p) &p->batch, &p->rows, &p->columns, &p->depth
#define PART_BYTES(p) p->part_bytes

INLINE void fit_kernel(plan *p) {
    fit_tile(&p->mr, &p->nv);
    for (int i = 0; i < AXES; i++) {
        const axis *x = &p->axes[i];
        const int64_t counts = i == p->columns.first_axis ? x->block | x->extent : 1;
        if (counts * x->stride[C] % LINE_BYTES) p->bypasses_cache = false;
    }
}

INLINE void multiply_zeros(plan *p) { collapse(&p->depth, p->axes); }

#include "launch_product.h"
