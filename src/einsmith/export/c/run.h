/* Launching fits a plan to the extents and the threads of a call, and queues it. */

SETUP double points_in(const group *g, const axis *all_axes) {
    double points = 1;
    for (int i = 0; i < g->rank; i++) points *= es_larger(all_axes[g->first_axis + i].extent, 0);
    return points;
}

/* Returns how many blocks the group has. */
INLINE int64_t fit_blocks(const group *g, axis *all_axes) {
    int64_t blocks = 1, ragged = 0;
    for (axis *x = all_axes + g->first_axis; x < all_axes + g->first_axis + g->rank; x++) {
        x->block = smaller(x->block, x->extent);
        ragged += is_ragged(x);
        while (ragged > MAX_RAGGED_AXES && is_ragged(x)) x->block--;
        blocks *= divide_up(x->extent, x->block);
    }
    return blocks;
}

/* Leaves a group one point, as the K of a sum that has no terms. */
INLINE void collapse(const group *g, axis *all_axes) {
    for (axis *x = all_axes + g->first_axis; x < all_axes + g->first_axis + g->rank; x++)
        x->extent = x->block = 1;
}

/* Clears the results of the parts that have no block left to sum. */
INLINE int64_t fit_parts(int64_t parts, int64_t blocks, char *results, int64_t part_bytes,
                         const es_state *state) {
    if (blocks >= parts) return parts;
    if (!state->is_measuring)
        memset(results + blocks * part_bytes, 0, (parts - blocks) * part_bytes);
    return blocks;
}

static void prepare_any(const void *p, char *memory) { prepare(p, memory); }

/* OpenMP's neighbouring threads are taken to share an L3, as with OMP_PROC_BIND=close. */
static void work_on_any(const void *t, const arrays *data, worker *self) {
    arrays own = *data;
    if (SHARES_B && own.shared) own.shared += es_thread_number() / L3_CORES * own.shared_bytes;
    work(t, &own, self);
}
