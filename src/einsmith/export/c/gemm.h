/* What launching needs to know of the GEMM kernel. */
#include "run.h"
#include "fit_tile.h"

enum { GROUPS = 4 };
#define EACH_GROUP(p) &p->batch, &p->rows, &p->columns, &p->k

INLINE void fit_kernel(plan *p) {
    fit_tile(&p->mr, &p->nv);
    if (!FITS_EXTENTS || !p->non_temporal) return;
    for (int i = 0; i < AXES; i++) {
        const axis *x = &p->axes[i];
        const int64_t counts = i == p->columns.first_axis ? x->block | x->extent : 1;
        if (counts * x->stride[C] % LINE_BYTES) p->non_temporal = false;
    }
}

INLINE int64_t bytes_read_in_place(const plan *p) { return 0; }
INLINE void multiply_zeros(plan *p) { collapse(&p->k, p->axes); }

#include "launch_product.h"
