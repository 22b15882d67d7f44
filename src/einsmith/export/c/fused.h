/* Launches the fused kernel. */
#include "run.h"
#include "fit_tile.h"

/* `tensors` has the terms' operands, what is read, and the results. */
static void launch(plan *p, const es_guide *guide, const void *const tensors[], es_kept *kept,
                   es_state *state) {
    char *at[2 * TERMS + READS + RESULTS];
    for (int t = 0; t < p->first_read + READS + RESULTS; t++) at[t] = (char *)tensors[t];

    space *s = &p->space;
    int64_t tiles[2] = {1, 1}; /* They lie along the kept indices, and along the reduced ones. */
    double points = 1, k = 1;
    for (int d = 0; d < RANK; d++) {
        if (FITS_EXTENTS) s->block[d] = es_larger(1, smaller(s->block[d], s->extent[d]));
        tiles[s->is_reduced[d]] *= divide_up(s->extent[d], s->block[d]);
        points *= s->extent[d];
    }
    for (term *x = p->terms; x < p->terms + TERMS; x++) {
        fit_tile(&x->mr, &x->nv);
        if (!FITS_EXTENTS) continue;
        const double terms = points_in(&x->k, p->axes);
        if (!terms) collapse(&x->k, p->axes), at[x->tensors[B]] = NULL;
        k += terms;
        fit_blocks(&x->k, p->axes);
    }
    for (int r = 0; r < RESULTS; r++) {
        if (FITS_EXTENTS && is_reduced(r))
            fit_parts(p->k_splits, tiles[1], at[p->first_read + READS + r], s->part_bytes, state);
    }
    if (FITS_EXTENTS && !points) return;

    const double cycles = guide->cycles * (FITS_EXTENTS ? points * k / guide->multiply_adds : 1);
    p->k_splits = smaller(p->k_splits, tiles[1]);
    p->kept_parts = smaller(es_larger(p->kept_parts, 8 * es_threads_for(cycles, state)), tiles[0]);
    es_join(state);
    char *queued = es_take(state, sizeof at);
    if (!state->is_measuring) memcpy(queued, at, sizeof at);
    const es_job job = {p, sizeof *p, table_bytes(p), prepare_any, work_on_any};
    es_enqueue_plan(state, job, (arrays){.a = queued}, cycles, kept);
    es_wait(state);
}
