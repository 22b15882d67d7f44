/* What launching needs to know of the GEMM kernel. */
#include "run.h"
#include "fit_tile.h"

enum { GROUPS = 4 };
#define EACH_GROUP(p) &p->batch, &p->rows, &p->columns, &p->k
#define PART_BYTES(p) p->part_bytes

INLINE void fit_kernel(plan *p) {
    fit_tile(&p->mr, &p->nv);
    for (int i = 0; i < AXES; i++) {
        const axis *x = &p->axes[i];
        const int64_t counts = i == p->columns.first_axis ? x->block | x->extent : 1;
        if (counts * x->stride[C] % LINE_BYTES) p->non_temporal = false;
    }
}

INLINE void multiply_zeros(plan *p) { collapse(&p->k, p->axes); }

#include "launch_product.h"
