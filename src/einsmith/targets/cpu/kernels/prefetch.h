/* Fetches the next blocks' cache lines, a few at a time, while this block is multiplied.
 *
 * The hardware's prefetcher follows long runs only, and is idle while the core does arithmetic on
 * a packed copy. A queue of the lines that will be wanted, in memory order, has neither limit.
 */
#include "tables.h"

enum { MAX_RUNS = 8192, QUEUE_LINES = 4096, QUEUE_BYTES = 2 * QUEUE_LINES * 8 };

/* The memory that a full block covers in a tensor. */
typedef struct {
    int64_t runs, *run_starts;
    int64_t run_lines, run_bytes;
} footprint;

INLINE int64_t footprint_room(bool wanted) { return wanted ? MAX_RUNS * 8 : 0; }

SETUP footprint make_footprint(const grid *first, const grid *second, int tensor, arena *memory) {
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

    /* A run need not start on a line, so it may reach into one more. */
    footprint area = {1, take(memory, footprint_room(true)), divide_up(span - 1, LINE_BYTES) + 1, span};
    area.run_starts[0] = lowest;
    for (; outer < rank; outer++) {
        int64_t size = smaller(sorted[outer].size, MAX_RUNS / area.runs);
        area.runs = repeat_offsets(area.run_starts, area.runs, size, sorted[outer].stride);
    }
    return area;
}

/* Holds numbers, not pointers: a ragged block's footprint reaches past the tensor. */
typedef struct {
    uintptr_t *next, *end;
    int64_t burst;
    uintptr_t *lines; /* twice QUEUE_LINES, for the last burst runs past the end */
} prefetcher;

INLINE void empty_queue(prefetcher *queue) { queue->next = queue->end = queue->lines; }

/* Queues the `share`-th of `shares` equal parts of a block. */
NOINLINE void enqueue(prefetcher *queue, const footprint *area, const char *origin, int64_t share, int64_t shares) {
    int64_t wanted = area->runs * area->run_lines, run = 0, line = 0;
    if (shares > 1) {
        int64_t first = wanted * share / shares;
        wanted = wanted * (share + 1) / shares - first;
        run = first / area->run_lines, line = first % area->run_lines;
    }
    uintptr_t *end = queue->end;
    const int64_t run_lines = area->run_lines, last_byte = area->run_bytes - 1;
    for (wanted = smaller(wanted, queue->lines + QUEUE_LINES - end); wanted > 0; run++, line = 0) {
        const uintptr_t start = (uintptr_t)origin + area->run_starts[run];
        const int64_t count = smaller(wanted, run_lines - line);
        for (int64_t i = 0; i < count; i++) end[i] = start + (line + i) * LINE_BYTES;
        end += count, wanted -= count;
        end -= end[-1] / LINE_BYTES > (start + last_byte) / LINE_BYTES;
    }
    queue->end = end;
}

/* Spreads what is queued over this many calls of prefetch_some. */
INLINE void spread_queue(prefetcher *queue, int64_t bursts) {
    const uint32_t count = (uint32_t)(queue->end - queue->lines);
    if (!count) return;
    queue->burst = (count - 1) / (uint32_t)smaller(bursts, QUEUE_LINES) + 1;
    for (int64_t i = 0; i < queue->burst; i++) queue->end[i] = queue->end[-1];
}

INLINE void prefetch_some(prefetcher *queue) {
    uintptr_t *next = queue->next;
    if (next >= queue->end) return;
    queue->next = next + queue->burst;
    do __builtin_prefetch((const void *)*next, 0, 2);
    while (++next < queue->next);
}
