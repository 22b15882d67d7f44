/* Fetches the next block's cache lines, a few at a time, while this block is multiplied.
 *
 * The hardware's prefetcher follows long runs only, and is idle while the core does arithmetic on
 * a packed copy. A list of the block's lines, in memory order, has neither limit.
 */
#include "tables.h"

enum { MAX_LINES = 8192 };

typedef struct {
    int64_t count;
    int64_t *offsets;
} lines;

INLINE int64_t lines_room(bool wanted) { return wanted ? MAX_LINES * 8 : 0; }

/* The lines that a full block of `first` by a full block of `second` covers in a tensor. */
NOINLINE lines make_lines(const grid *first, const grid *second, int tensor, arena *memory) {
    struct { int64_t size, stride; } sorted[2 * MAX_RANK];
    int rank = 0;
    int64_t lowest = 0;
    for (int i = 0; i < first->layout.rank + second->layout.rank; i++) {
        const axis *x = i < first->layout.rank ? &first->axes[i] : &second->axes[i - first->layout.rank];
        int64_t stride = magnitude(x->stride[tensor]);
        if (x->block == 1 || stride == 0) continue;
        if (x->stride[tensor] < 0) lowest -= (x->block - 1) * stride;
        int at = rank++;
        for (; at > 0 && sorted[at - 1].stride > stride; at--) sorted[at] = sorted[at - 1];
        sorted[at].size = x->block, sorted[at].stride = stride;
    }

    int64_t span = bytes_of(type_of(tensor));
    int outer = 0;
    for (; outer < rank && sorted[outer].stride < span + LINE_BYTES; outer++)
        span += (sorted[outer].size - 1) * sorted[outer].stride;

    /* A run need not start on a line, so its last byte is listed too. */
    lines list = {smaller(divide_up(span - 1, LINE_BYTES) + 1, MAX_LINES), take(memory, lines_room(true))};
    for (int64_t i = 0; i < list.count; i++) list.offsets[i] = lowest + smaller(i * LINE_BYTES, span - 1);
    for (; outer < rank; outer++) {
        int64_t size = smaller(sorted[outer].size, MAX_LINES / list.count);
        list.count = repeat_offsets(list.offsets, list.count, size, sorted[outer].stride);
    }
    return list;
}

typedef struct {
    uintptr_t origin; /* not a pointer: a ragged block's list reaches past the tensor */
    const int64_t *next, *end;
    int64_t burst;
} prefetcher;

/* Spreads the list over `bursts` calls of prefetch_some. */
INLINE prefetcher start_prefetching(const lines *list, const char *origin, int64_t bursts) {
    uint32_t burst = ((uint32_t)list->count + (uint32_t)bursts - 1) / (uint32_t)bursts;
    return (prefetcher){(uintptr_t)origin, list->offsets, list->offsets + list->count, burst};
}

INLINE void prefetch_some(prefetcher *ahead) {
    const int64_t *next = ahead->next;
    if (next == ahead->end) return;
    const int64_t *end = next + smaller(ahead->burst, ahead->end - next);
    do __builtin_prefetch((const void *)(ahead->origin + *next), 0, 2);
    while (++next < end);
    ahead->next = end;
}
