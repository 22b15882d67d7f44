/* The small kernel: one product, which is over so soon that Ctrl-C can wait for its end. */
#include "small/product.h"

EXPORT int64_t table_bytes(const plan *p) { return (void)p, SMALL_TABLE_BYTES; }

EXPORT void prepare(const plan *p, void *memory) { choose_method(p, memory); }

EXPORT void work(const tables *t, const arrays *data, worker *self) {
    (void)should_stop;
    for (int64_t task; self->claim(self, &task);) multiply_share(t, data, self->scratch, task);
}
