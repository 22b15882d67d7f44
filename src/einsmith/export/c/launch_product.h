/* Launches one product. Its last group of axes is K. */

/* No task gets more blocks than were planned, so that its scratch memory stays bounded. */
INLINE void partition_tasks(group *groups[GROUPS], const int64_t blocks[GROUPS],
                            const es_guide *guide, int threads) {
    int64_t tasks = groups[GROUPS - 1]->parts, strides[GROUPS];
    for (int g = 0; g < GROUPS - 1; g++) {
        if (blocks[g] != guide->blocks[g])
            groups[g]->parts = divide_up(blocks[g], divide_up(guide->blocks[g], groups[g]->parts));
        tasks *= groups[g]->parts;
    }
    while (tasks % threads && tasks < 8 * threads) {
        int most = 0;
        for (int g = 1; g < GROUPS - 1; g++) {
            if (blocks[g] * groups[most]->parts > blocks[most] * groups[g]->parts) most = g;
        }
        if (groups[most]->parts == blocks[most]) break;
        tasks += tasks / groups[most]->parts++;
    }
    for (int g = 0; g < GROUPS; g++) { /* tasks keep their planned order */
        strides[g] = 1;
        for (int h = 0; h < GROUPS; h++) {
            if (groups[h]->task_stride * GROUPS + h < groups[g]->task_stride * GROUPS + g)
                strides[g] *= groups[h]->parts;
        }
    }
    for (int g = 0; g < GROUPS; g++) groups[g]->task_stride = strides[g];
}

INLINE const char *read_zeros(plan *p, int tensor) {
    for (int i = 0; i < AXES; i++) p->axes[i].stride[tensor] = 0;
    return es_zeros;
}

/* `tensors` has A, B, C and what the epilogue reads. */
static void launch(plan *p, const es_guide *guide, const void *const tensors[],
                   bool adds, es_kept *kept, es_state *state) {
    group *groups[GROUPS] = {EACH_GROUP(p)}, *k = groups[GROUPS - 1];
    double outputs = 1;
    for (int g = 0; g < GROUPS - 1; g++) outputs *= points_in(groups[g], p->axes);
    const double terms = points_in(k, p->axes);
    if (!outputs) return;
    if (!terms) collapse(k, p->axes);

    const char *at[TENSORS + EXTRAS];
    for (int t = 0; t < TENSORS + EXTRAS; t++) at[t] = tensors[t];
    int64_t blocks[GROUPS];
    for (int g = 0; g < GROUPS; g++) blocks[g] = fit_blocks(groups[g], p->axes);
    fit_kernel(p);
    const bool is_absent = !tensors[A] || !tensors[B];
    if (!terms || is_absent) {
        at[A] = read_zeros(p, A), at[B] = read_zeros(p, B);
        multiply_zeros(p);
        blocks[GROUPS - 1] = 1;
    }
    static const scalar alpha_beta[2][2] = {{{{1}}, {{0}}}, {{{1}}, {{1}}}};
    arrays data = {at[A], at[B], (char *)at[C], (const char *)alpha_beta[adds], {NULL}, is_absent};
    for (int e = 0, t = TENSORS; e < EXTRAS; e++, t++) {
        data.extras[e] = tensors[t] ? at[t] : read_zeros(p, t);
        data.absent |= tensors[t] ? 0 : 2 << e;
    }

    const double cycles = guide->cycles * outputs * terms / guide->multiply_adds;
    k->parts = fit_parts(k->parts, blocks[GROUPS - 1], data.c, PART_BYTES(p), state);
    partition_tasks(groups, blocks, guide, es_threads_for(cycles, state));
    es_join(state);
    enqueue_plan(p, data, cycles, kept, state);
    es_wait(state);
}
