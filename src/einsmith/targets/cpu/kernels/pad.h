/* The pad kernel: it copies a box of an array, with zeros wherever the box lies outside. */
#include <stdbool.h>
#include <stdint.h>

typedef struct {
    int64_t start, length; /* of the box, along the array's axis */
    int64_t extent;
    int64_t stride, pitch; /* in bytes, in the array and in the box */
} es_axis;

#define ES_MOVE(bytes, at)                                                                         \
    (from ? __builtin_memcpy(to + (at), from + (at), bytes) : __builtin_memset(to + (at), 0, bytes))

/* Copies bytes, or clears them if `from` is NULL. Most rows are too short to repay a call. */
static inline __attribute__((always_inline)) void es_move(char *to, const char *from, int64_t n) {
    if (n > 256) {
        ES_MOVE(n, 0);
    } else if (n >= 32) {
        for (int64_t at = 0; at < n - 32; at += 32) ES_MOVE(32, at);
        ES_MOVE(32, n - 32);
    } else if (n >= 16) {
        ES_MOVE(16, 0), ES_MOVE(16, n - 16);
    } else if (n >= 8) {
        ES_MOVE(8, 0), ES_MOVE(8, n - 8);
    } else if (n >= 4) {
        ES_MOVE(4, 0), ES_MOVE(4, n - 4);
    } else if (n >= 1) {
        ES_MOVE(1, 0), ES_MOVE(1, n / 2), ES_MOVE(1, n - 1);
    }
}

static inline int64_t es_clamp(int64_t value, int64_t low, int64_t high) {
    return value < low ? low : value > high ? high : value;
}

/* Fills a plane whose rows lie end to end, so that one store clears the gap between two. */
static void es_fill_plane(char *to, const char *from, int64_t bytes, es_axis x, es_axis y) {
    const int64_t low = es_clamp(-x.start, 0, x.length),
                  high = es_clamp(x.extent - x.start, low, x.length);
    const int64_t top = es_clamp(-y.start, 0, y.length),
                  bottom = es_clamp(y.extent - y.start, top, y.length);
    const int64_t row = (high - low) * bytes, gap = y.pitch - row;
    char *end = to + y.length * y.pitch;
    if (from && row && top < bottom) {
        es_move(to, 0, top * y.pitch + low * bytes);
        to += top * y.pitch + low * bytes;
        from += (y.start + top) * y.stride + (x.start + low) * bytes;
        for (int64_t left = bottom - top; left > 1; left--, to += y.pitch, from += y.stride) {
            es_move(to, from, row);
            if (gap <= 16 && y.pitch >= 16) es_move(to + row, 0, 16);
            else es_move(to + row, 0, gap);
        }
        es_move(to, from, row);
        to += row;
    }
    es_move(to, 0, end - to);
}

/* Fills the box along its two innermost axes. */
static void es_fill_rows(char *to, const char *from, int64_t bytes, es_axis x, es_axis y) {
    const int64_t low = es_clamp(-x.start, 0, x.length),
                  high = es_clamp(x.extent - x.start, low, x.length);
    const bool is_dense = x.pitch == bytes && (!from || x.stride == bytes);
    const int64_t together = y.pitch == x.length * bytes ? y.length : 1;
    for (int64_t at = y.start; at < y.start + y.length; at++, to += y.pitch) {
        if (is_dense) {
            es_fill_plane(to, from, bytes, x,
                          (es_axis){at, together, y.extent, y.stride, x.length * bytes});
            if (together > 1) return;
            continue;
        }
        const bool exists = from && 0 <= at && at < y.extent && low < high;
        if (!exists && bytes == 4) {
            for (int64_t i = 0; i < x.length; i++) es_move(to + i * x.pitch, 0, 4);
            continue;
        }
        const char *row = exists ? from + at * y.stride + (x.start + low) * x.stride : 0;
        for (int64_t i = 0; i < x.length; i++) {
            if (row && low <= i && i < high)
                es_move(to + i * x.pitch, row + (i - low) * x.stride, bytes);
            else es_move(to + i * x.pitch, 0, bytes);
        }
    }
}

/* `from` is the array's element at which all these axes are 0, or NULL if there is none. */
static void es_fill(char *to, const char *from, int64_t bytes, const es_axis *axes, int64_t rank) {
    const es_axis single = {0, 1, 1, bytes, bytes};
    if (rank <= 2) {
        es_fill_rows(to, from, bytes, rank > 0 ? axes[0] : single, rank > 1 ? axes[1] : single);
        return;
    }
    const es_axis x = axes[rank - 1];
    for (int64_t at = x.start; at < x.start + x.length; at++, to += x.pitch) {
        const bool exists = from && 0 <= at && at < x.extent;
        es_fill(to, exists ? from + at * x.stride : 0, bytes, axes, rank - 1);
    }
}

/* Fills one of `parts` shares of a box. `axes` has the fastest first, and is changed. */
static void es_fill_part(char *to, const char *from, int64_t bytes, es_axis *axes, int64_t rank,
                         int64_t part, int64_t parts) {
    if (rank) {
        es_axis *shared = axes + rank - 1; /* It is the outermost axis that is long enough. */
        for (es_axis *x = shared; x > axes && shared->length < 4 * parts; x--)
            shared = x[-1].length > shared->length ? x - 1 : shared;
        const int64_t first = shared->length * part / parts;
        to += first * shared->pitch;
        shared->start += first;
        shared->length = shared->length * (part + 1) / parts - first;
    }
    /* Rows that are whole and dense act as one element of the next axis. */
    for (; rank && axes->pitch == bytes; axes++, rank--) {
        if (from && (axes->stride != bytes || axes->start || axes->length != axes->extent)) break;
        bytes *= axes->length;
    }
    es_fill(to, from, bytes, axes, rank);
}
