/* One block from each of several groups, seen as a single group that has a single block. */
#include "kernels/tables.h"

typedef struct {
    int64_t rank;
    axis axes[MAX_RANK];
} box;

SETUP void add_block(box *to, const grid *g, int shape) {
    int64_t sizes[MAX_RANK];
    sizes_of_shape(g, shape, sizes);
    for (int i = 0; i < g->layout.rank; i++) {
        axis *x = &to->axes[to->rank++];
        *x = g->axes[i];
        x->extent = x->block = sizes[i];
    }
}

INLINE grid grid_of(const box *b, int64_t run_rank) {
    return (grid){{0, b->rank, run_rank, 1, 1}, b->axes, NULL, 0, 1, 1};
}

/* Joins two blocks, keeping the first group's run. `room` must outlive the grid. */
SETUP grid join_blocks(box *room, const grid *first, int first_shape, const grid *second,
                       int second_shape) {
    room->rank = 0;
    add_block(room, first, first_shape);
    add_block(room, second, second_shape);
    return grid_of(room, first->layout.run_rank);
}
