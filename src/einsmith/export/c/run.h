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
    char *lasting = es_reserve(kept, whole_lines(bytes), &place), *entry = lasting;
    if (!lasting) entry = state->is_measuring ? *spare = malloc(bytes) : in_workspace;
    if (!entry) return NULL;
    prepare(memcpy(entry, p, sizeof *p), entry + plan_bytes);
    if (lasting) __atomic_store_n(&kept->entries[place], lasting, __ATOMIC_RELEASE);
    return (const tables *)(entry + plan_bytes);
}

static void run_plan(const plan *p, const arrays *data, int threads, es_kept *kept,
                     es_state *state) {
    /* Where an operand is NULL, the streaming kernel packs zeros for both, though it may have been
     * measured reading in place. That is one run of each, and a run has at most 8,192 elements. */
    enum { PAGE = 4096, SCRATCH_FOR_ZEROS = 512 << 10 };
    es_range *ranges = es_take(state, threads * sizeof(es_range));
    void *spare = NULL;
    const tables *t = tables_for(p, kept, state, &spare);
    const needs wanted = t ? t->needs : (needs){0, 0};
    const int64_t each = divide_up(wanted.scratch_bytes, PAGE) * PAGE;
    const uintptr_t memory = (uintptr_t)es_take(state, PAGE + threads * (each + SCRATCH_FOR_ZEROS));
    es_give_back(state, ranges);
    free(spare);
    if (!t) state->error = ES_NO_MEMORY;
    if (state->is_measuring) return;

    char *scratch = (char *)(memory + -memory % PAGE);
    threads = (int)smaller(smaller(threads, es_threads_now()), wanted.tasks);
    for (int i = 0; i < threads; i++) {
        ranges[i].next = wanted.tasks * i / threads;
        ranges[i].end = wanted.tasks * (i + 1) / threads;
    }
    ES_PRAGMA(omp parallel num_threads(threads) if (threads > 1)) {
        const int own = es_thread_number();
        es_worker self = {{scratch + own * each, es_claim, es_never, 0}, ranges, threads, own, 0};
        work(t, data, &self.base);
    }
}
