/* The direct kernel: convolutions with too few channels for a matrix product, such as depthwise.
 *
 *     C[outputs] = alpha * sum over taps of A[outputs, taps] * B[outputs, taps] + beta * C
 *
 * A block of outputs spans three axes: the lanes, the rows and the planes. What its windows cover
 * is copied into the inner caches, with its padding. The sums are real. A tile is one vector in
 * each of several rows, which share their weights; or, where the rows are channels, a few vectors
 * of the copy that they share.
 */
#include "kernels/pack.h"
#include "direct/direct_microkernels.h"

enum { LONGEST_BURST = 4 }; /* It counts segments. */

EXPORT void work(const tables *t, const arrays *data, worker *self) {
    const plan *p = t->plan;
    vec *scratch = (vec *)self->scratch;
    const char *bases[TENSORS] = {data->a + p->shifts[A], data->b + p->shifts[B], data->c};
    pass job = {.tables = t, .copy = self->scratch, .epilogue = make_epilogue(data)};
    job.ahead.segments = (segment *)(scratch + t->queue_start);
    packing packed_b = {NULL, NULL, &t->b_steps, scratch + t->b_start, t->b_pitch, 1};
    /* It starts before any other box, so the first copy clears everything. */
    box last_copied = {{-1}, {0}};
    walk outputs;

    for (int64_t task; self->claim(self, &task);) {
        start_walk(&outputs, &t->outputs, task);
        for (bool more = true; more;) {
            const block at = outputs.at;
            more = advance(&outputs);
            int64_t sizes[MAX_RANK];
            sizes_of_shape(&t->outputs, at.shape, sizes);
            job.lanes = &t->lane_shapes[sizes[LANE_AXIS] < p->axes[LANE_AXIS].block];
            job.planes = sizes[PLANE_AXIS];
            job.b = bases[B] + at.origin[B];
            job.c = data->c + at.origin[C];
            for (int e = 0; e < EXTRAS; e++) {
                job.extras[e] = data->extras[e] + at.origin[TENSORS + e];
                job.epilogue.extras[e] = make_extra(NULL, &job.lanes->extras[e], &t->extras[e]);
            }
            const tiling rows = make_tiling(sizes[ROW_AXIS], p->mr);
            const tiling columns = make_tiling(job.planes * job.lanes->c_vectors.count, p->nv);
            const int64_t tiles = rows.tiles * columns.tiles;
            empty_queue(&job.ahead);
            for (int tensor = 0; tensor < TENSORS && more; tensor++) {
                const char *next = bases[tensor] + outputs.at.origin[tensor];
                if (p->prefetches[tensor]) enqueue(&job.ahead, &t->footprints[tensor], next, 0, 1);
            }
            /* A core drops most of a long burst, so the copy takes what the tiles cannot. */
            const int64_t surplus = job.ahead.end - job.ahead.next - tiles * LONGEST_BURST;
            interleaved_prefetch early =
                interleave_prefetch(&job.ahead, surplus, p->copy.bytes / VECTOR_BYTES);
            copy_halo(&p->copy, bases[A] + at.origin[A], at.origin + POSITIONS, &last_copied,
                      self->scratch, &early);
            spread_queue(&job.ahead, tiles);

            if (p->packs_b
                && (packed_b.source != job.b || packed_b.lanes != &job.lanes->b_vectors)) {
                packed_b.source = job.b, packed_b.lanes = &job.lanes->b_vectors;
                pack_b(&packed_b, NO_PREFETCH);
            }
            if (p->packs_b) job.b = (const char *)packed_b.buffer;
            if (p->is_wide) {
                sum_block_of_channels(&job, &rows, &columns);
            } else {
                for (const strip *r = rows.strips; r < rows.strips + 2 && r->count; r++)
                    row_microkernels[r->size](&job, r);
            }
            if (should_stop(self, tiles * p->mr * p->nv * LANES * t->b_steps.count)) return;
        }
    }
}
