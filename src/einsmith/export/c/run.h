/* Runs a plan: fits its blocks to the extents, finds its tables, and shares out its tasks. */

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

/* Leaves a group one point, as K of a sum that has no terms. */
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

/* A plan's tables. Where they cannot be kept they go to `spare`, which measuring must allocate. */
static const tables *tables_for(const plan *p, es_kept *kept, es_state *state, void **spare) {
    const int64_t plan_bytes = whole_lines(sizeof *p), bytes = plan_bytes + table_bytes(p);
    char *in_workspace = es_take(state, bytes);
    const char *found = es_find(kept, p, sizeof *p);
    if (found) return (const tables *)(found + plan_bytes);

    int64_t place;
    char *lasting = es_reserve(kept, bytes, &place), *entry = lasting;
    if (!lasting) entry = state->is_measuring ? *spare = malloc(bytes) : in_workspace;
    if (!entry) return NULL;
    prepare(memcpy(entry, p, sizeof *p), entry + plan_bytes);
    if (lasting) __atomic_store_n(&kept->entries[place], lasting, __ATOMIC_RELEASE);
    return (const tables *)(entry + plan_bytes);
}

static void run_tasks(const void *t, const arrays *data, worker *self) { work(t, data, self); }

/* Queues a plan in an open join. */
static void enqueue_plan(const plan *p, arrays data, double cycles, es_kept *kept,
                         es_state *state) {
    void *spare = NULL;
    const tables *t = tables_for(p, kept, state, &spare);
    if (t)
        es_enqueue(state, (es_launch){NULL, run_tasks, &t->needs, data}, cycles,
                   t->needs.scratch_bytes);
    else state->error = ES_NO_MEMORY;
    free(spare);
}
