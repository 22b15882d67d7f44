/* Fetches the next blocks' cache lines, a few at a time, while this block is worked on.
 *
 * The hardware's prefetcher follows long runs only, and is idle while the core does arithmetic on
 * a packed copy. A queue of the lines that will be wanted, in memory order, has neither limit.
 */
#include "kernels/tables.h"

/* Four evenly spaced addresses, at most a line apart. They are numbers, not pointers, because a
 * ragged block's footprint reaches past its tensor. */
typedef struct {
    uintptr_t first, step;
} segment;

enum { MAX_RUNS = 8192, QUEUE_SEGMENTS = 2048 };

INLINE int64_t queue_bytes(void) { return PREFETCHES ? 2 * QUEUE_SEGMENTS * sizeof(segment) : 0; }

/* The memory that a full block covers in a tensor. */
typedef struct {
    int64_t runs, *run_starts;
    int64_t run_segments, step;
} footprint;

INLINE int64_t footprint_bytes(bool wanted) { return PREFETCHES && wanted ? MAX_RUNS * 8 : 0; }

SETUP footprint make_footprint(const grid *first, const grid *second, int tensor, arena *memory) {
    struct {
        int64_t size, stride;
    } sorted[2 * MAX_RANK];
    int rank = 0;
    int64_t lowest = 0;
    for (int i = 0; i < first->layout.rank + second->layout.rank; i++) {
        const axis *x =
            i < first->layout.rank ? &first->axes[i] : &second->axes[i - first->layout.rank];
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
    const int64_t run_segments = divide_up(divide_up(span - 1, LINE_BYTES) + 1, 4);
    footprint area = {1, take(memory, footprint_bytes(true)), run_segments,
                      divide_up(span - 1, 4 * run_segments - 1)};
    area.run_starts[0] = lowest;
    for (; outer < rank; outer++) {
        int64_t size = smaller(sorted[outer].size, MAX_RUNS / area.runs);
        area.runs = repeat_offsets(area.run_starts, area.runs, size, sorted[outer].stride);
    }
    return area;
}

SETUP footprint footprint_of_run(int64_t bytes) {
    static int64_t start;
    return (footprint){1, &start, divide_up(bytes, 4 * LINE_BYTES), LINE_BYTES};
}

typedef struct {
    segment *next, *end;
    int64_t burst;
    segment *segments; /* It has room for two queues, since the last burst runs past the end. */
} prefetcher;

INLINE void empty_queue(prefetcher *queue) {
    if (PREFETCHES) queue->next = queue->end = queue->segments;
}

/* Queues the `share`-th of `shares` equal parts of a block. */
NOINLINE void enqueue(prefetcher *queue, const footprint *area, const char *origin, int64_t share,
                      int64_t shares) {
    const int64_t per_run = area->run_segments;
    const uintptr_t step = area->step;
    int64_t wanted = area->runs * per_run, run = 0, within = 0;
    if (shares > 1) {
        int64_t first = wanted * share / shares;
        wanted = wanted * (share + 1) / shares - first;
        run = first / per_run, within = first % per_run;
    }
    segment *next = queue->end;
    segment *end = queue->end = next + smaller(wanted, queue->segments + QUEUE_SEGMENTS - next);
    for (const int64_t *run_starts = area->run_starts; next < end; next++) {
        *next = (segment){(uintptr_t)origin + run_starts[run] + within * 4 * step, step};
        if (++within == per_run) within = 0, run++;
    }
}

INLINE void enqueue_run(prefetcher *queue, const void *start, int64_t bytes) {
    segment *next = queue->end;
    segment *end = queue->end +=
        smaller(divide_up(bytes, 4 * LINE_BYTES), queue->segments + QUEUE_SEGMENTS - next);
    for (uintptr_t at = (uintptr_t)start; next < end; at += 4 * LINE_BYTES)
        *next++ = (segment){at, LINE_BYTES};
}

/* Spreads what is queued over this many calls of prefetch_some. */
INLINE void spread_queue(prefetcher *queue, int64_t bursts) {
    const uint32_t count = (uint32_t)(queue->end - queue->next);
    if (!PREFETCHES || !count) return;
    queue->burst = (count - 1) / (uint32_t)smaller(bursts, QUEUE_SEGMENTS) + 1;
    for (int64_t i = 1; i < queue->burst; i++) queue->end[i - 1] = queue->end[-1];
}

INLINE void prefetch_segment(const segment *x) {
    UNROLL for (int i = 0; i < 4; i++)
        __builtin_prefetch((const void *)(x->first + i * x->step), 0, 2);
}

INLINE void prefetch_some(prefetcher *queue) {
    const segment *next = queue->next;
    if (!PREFETCHES || next >= queue->end) return;
    const segment *end = queue->next += queue->burst;
    do {
        prefetch_segment(next);
    } while (++next < end);
}

/* The front of a queue, whose prefetches are interleaved with a copy. */
typedef struct {
    const segment *next, *end;
    int64_t pace, owed; /* They count 256ths of a segment, per vector copied and so far. */
} interleaved_prefetch;

#define NO_PREFETCH ((interleaved_prefetch){0})

/* Takes `count` segments off the queue, for a copy of that many vectors. */
INLINE interleaved_prefetch interleave_prefetch(prefetcher *queue, int64_t count, int64_t vectors) {
    if (count <= 0 || vectors <= 0) return NO_PREFETCH;
    const segment *first = queue->next;
    queue->next += count;
    return (interleaved_prefetch){first, queue->next,
                                  (uint32_t)(256 * count) / (uint32_t)vectors + 1, 0};
}

INLINE void advance_prefetch(interleaved_prefetch *e, int64_t vectors) {
    if (!INTERLEAVES_PREFETCH || e->next >= e->end) return;
    for (e->owed += vectors * e->pace; e->owed > 0 && e->next < e->end; e->owed -= 256)
        prefetch_segment(e->next++);
}
