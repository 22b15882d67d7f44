/* Two layers of a CNN with the channels first, as PyTorch defines them.
 *
 * A generated nest could compute either, but each of a network's shapes would cost a search and a
 * compile. All tensors are contiguous, and a call's table has their addresses.
 */
#include "kernels/call.h"
#include "layers/batch_norm.h"
#include "layers/max_pool.h"

typedef struct {
    int64_t tasks, is_pooling;
    union {
        norm_plan norm;
        pool_plan pool;
    };
} layer_plan;

typedef struct {
    needs needs;
    const layer_plan *plan;
} layer_tables;

EXPORT int64_t table_bytes(const layer_plan *p) { return (void)p, sizeof(layer_tables); }

EXPORT void prepare(const layer_plan *p, layer_tables *t) {
    *t = (layer_tables){{p->tasks, p->is_pooling ? pool_scratch_bytes(&p->pool) : 0}, p};
}

EXPORT void work(const layer_tables *t, const arrays *data, worker *self) {
    const layer_plan *p = t->plan;
    const pool_arrays *pooled = (const pool_arrays *)data->a;
    const bool by_planes = p->is_pooling && pools_by_planes(&p->pool, p->tasks);
    int64_t units = p->norm.channels;
    if (p->is_pooling) units = by_planes ? p->pool.planes : pool_rows(&p->pool);
    for (int64_t task; self->claim(self, &task);) {
        for (int64_t at = units * task / p->tasks; at < units * (task + 1) / p->tasks; at++) {
            int64_t reads;
            if (by_planes) reads = pool_plane(&p->pool, pooled, at);
            else if (p->is_pooling)
                reads = pool_row(&p->pool, pooled, at, (int64_t *)self->scratch);
            else reads = normalise_channel(&p->norm, (const norm_arrays *)data->a, at);
            if (should_stop(self, reads)) return;
        }
    }
}
