/* What launching needs to know of the streaming kernel. */
#include "run.h"

enum { GROUPS = 2 };
#define EACH_GROUP(p) &p->outputs, &p->k
#define PART_BYTES(p) p->part_bytes

/* A run that is read in place ends where its axes no longer lie end to end. */
INLINE void fit_kernel(plan *p) {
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

INLINE void multiply_zeros(plan *p) {
    collapse(&p->k, p->axes);
    for (int operand = A; operand <= B; operand++) {
        if (p->access[operand] == IN_PLACE) p->access[operand] = PACKED;
    }
}

#include "launch_product.h"
