/* What launching needs to know of the streaming kernel. */
#include "run.h"

enum { GROUPS = 2 };
#define EACH_GROUP(p) &p->outputs, &p->k

/* A run that is read in place ends where its axes no longer lie end to end. */
INLINE void fit_kernel(plan *p) {
    if (!FITS_EXTENTS) return;
    group *lanes = p->along_k ? &p->k : &p->outputs;
    const axis *x = p->axes + lanes->first_axis;
    for (int operand = A; operand <= B; operand++) {
        for (int i = 1; i < lanes->run_rank && p->access[operand] == IN_PLACE; i++) {
            const bool is_whole = x[i - 1].block == x[i - 1].extent;
            if (!is_whole || x[i].stride[operand] != x[i - 1].stride[operand] * x[i - 1].extent)
                lanes->run_rank = i;
        }
    }
}

/* A run across the outputs is read without its table, whatever its strides. */
INLINE int64_t bytes_read_in_place(const plan *p) {
    return p->along_k ? 0 : positions_in(p->axes, p->outputs.run_rank) * SCALAR_BYTES;
}

INLINE void multiply_zeros(plan *p) { collapse(&p->k, p->axes); }

#include "launch_product.h"
