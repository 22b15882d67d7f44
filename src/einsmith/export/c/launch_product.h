/* Launches one product, whose last group of axes is K. */

/* Gives no task more blocks than were planned, so that its scratch memory stays bounded. */
static void partition_tasks(group *groups[], int count, const int64_t blocks[],
                            const es_guide *guide, int threads) {
    int64_t tasks = 1, strides[4];
    for (int g = 0; g < count; g++) {
        if (FITS_EXTENTS && g < count - 1 && blocks[g] != guide->blocks[g])
            groups[g]->parts = divide_up(blocks[g], divide_up(guide->blocks[g], groups[g]->parts));
        tasks *= groups[g]->parts;
    }
    while (tasks % threads && tasks < 8 * threads) {
        int most = 0;
        for (int g = 1; g < count - 1; g++) {
            if (blocks[g] * groups[most]->parts > blocks[most] * groups[g]->parts) most = g;
        }
        if (groups[most]->parts == blocks[most]) break;
        tasks += tasks / groups[most]->parts++;
    }
    /* Tasks keep their planned order. */
    for (int g = 0; g < count; g++) {
        strides[g] = 1;
        for (int h = 0; h < count; h++) {
            if (groups[h]->task_stride * count + h < groups[g]->task_stride * count + g)
                strides[g] *= groups[h]->parts;
        }
    }
    for (int g = 0; g < count; g++) groups[g]->task_stride = strides[g];
}

/* `tensors` has A, B, C and what the epilogue reads. */
static void launch(plan *p, const es_guide *guide, const void *const tensors[], bool adds,
                   es_kept *kept, es_state *state) {
    group *groups[GROUPS] = {EACH_GROUP(p)};
    const double terms = FITS_EXTENTS ? points_in(&p->k, p->axes) : 1;
    double cycles = guide->cycles;
    int64_t blocks[GROUPS];
    if (FITS_EXTENTS) {
        double outputs = 1;
        for (int g = 0; g < GROUPS - 1; g++) outputs *= points_in(groups[g], p->axes);
        if (!outputs) return;
        if (!terms) collapse(&p->k, p->axes);
        cycles *= outputs * terms / guide->multiply_adds;
    }
    for (int g = 0; g < GROUPS; g++)
        blocks[g] = FITS_EXTENTS ? fit_blocks(groups[g], p->axes) : guide->blocks[g];
    fit_kernel(p);

    /* An absent tensor is read from a few zeros, with strides of 0. */
    es_join(state);
    const int64_t zero_bytes = 256 + bytes_read_in_place(p);
    char *zeros = es_take(state, zero_bytes);
    const bool lacks_sum = !tensors[A] || !tensors[B], is_zero = lacks_sum || !terms;
    const char *at[TENSORS + EXTRAS];
    for (int t = 0; t < TENSORS + EXTRAS; t++) {
        at[t] = tensors[t];
        if (t < C ? !is_zero : t == C || tensors[t]) continue;
        at[t] = state->is_measuring ? zeros : memset(zeros, 0, zero_bytes);
        for (int i = 0; i < AXES; i++) p->axes[i].stride[t] = 0;
    }
    if (is_zero) multiply_zeros(p), blocks[GROUPS - 1] = 1;

    static const scalar alpha_beta[2][2] = {{{{1}}, {{0}}}, {{{1}}, {{1}}}};
    arrays data = {.a = at[A], .b = at[B], .c = (char *)at[C], .absent = lacks_sum};
    data.alpha_beta = (const char *)alpha_beta[adds];
    if (MAY_SCALE && tensors[C] == state->result) data.alpha_beta = state->scales;
    for (int e = 0; e < EXTRAS; e++) {
        data.extras[e] = at[TENSORS + e];
        data.absent |= tensors[TENSORS + e] ? 0 : 2 << e;
    }
    if (SPLITS_K)
        p->k.parts = fit_parts(p->k.parts, blocks[GROUPS - 1], data.c, p->part_bytes, state);
    const int threads = es_threads_for(cycles, state);
    partition_tasks(groups, GROUPS, blocks, guide, threads);
    if (SHARES_B && threads > 1) {
        const int64_t l3s = divide_up(state->threads, L3_CORES), bytes = p->shared_bytes;
        data.shared = es_take(state, l3s * bytes), data.shared_bytes = bytes;
        for (int64_t l3 = 0; l3 < l3s && !state->is_measuring; l3++)
            memset(data.shared + l3 * bytes, 0, flag_bytes(bytes));
    }
    const es_job job = {p, sizeof *p, table_bytes(p), prepare_any, work_on_any};
    es_enqueue_plan(state, job, data, cycles, kept);
    es_wait(state);
}
