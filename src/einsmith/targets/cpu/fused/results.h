/* Computes the fused kernel's results from the sums of one tile. A result is either written for
 * each point of the tile, or added up in scratch memory, from where its totals go to the task's own
 * part. */
#include "kernels/functions.h"

typedef struct {
    int64_t stride[RANK];
} strided;

/* Index 0 runs along the vectors. A tile is dense, and each of its rows starts on a vector. */
typedef struct {
    int64_t extent[RANK], block[RANK];
    int64_t is_reduced[RANK];
    strided tile, totals;
    int64_t tile_bytes, totals_bytes, part_bytes;
    strided reads[READS ? READS : 1], results[RESULTS];
    int64_t accumulates[RESULTS];
} space;

/* Which tile this is along each index, where it starts, and how many values it has there. */
typedef struct {
    int64_t number[RANK], start[RANK], size[RANK];
} box;

INLINE bool is_reduced(int result) {
    return REDUCED_RESULTS == RESULTS || (REDUCED_RESULTS > 0 && (bool[]){IS_REDUCED}[result]);
}

INLINE int64_t offset_of(const strided *tensor, const box *tile) {
    int64_t offset = 0;
    UNROLL for (int d = 0; d < RANK; d++) offset += tile->start[d] * tensor->stride[d];
    return offset;
}

NOINLINE vec read_scattered(element_type type, const char *at, int64_t stride, int width) {
    vec_parts parts = {0};
    for (int lane = 0; lane < width; lane++)
        parts.lanes[lane] = read_element(type, at + lane * stride);
    return parts.whole;
}

INLINE vec read_lanes(element_type type, const char *at, int64_t stride, int width) {
    if (stride == 0) return splat(read_element(type, at));
    if (GATHERS && stride != bytes_of(type)) return read_scattered(type, at, stride, width);
    return width == LANES ? load(type, at) : load_first(type, at, width);
}

INLINE void write_lanes(char *at, int64_t stride, int width, vec value) {
    if (SCATTERS && stride != bytes_of(C_TYPE)) {
        const vec_parts parts = {value};
        for (int lane = 0; lane < width; lane++)
            write_result(at + lane * stride, parts.lanes[lane]);
    } else if (width == LANES) {
        store(at, value);
    } else {
        store_first(at, value, width);
    }
}

/* Counts through a tile's rows. Returns the index that stepped forwards, or RANK at the end. */
INLINE int next_row(const int64_t size[RANK], int64_t counts[RANK]) {
    int d = 1;
    for (; d < RANK && ++counts[d] == size[d]; d++) counts[d] = 0;
    return d;
}

/* Returns how far a tensor's row moves when each index steps and those before it restart. */
INLINE strided jumps_of(const strided *tensor, const int64_t size[RANK]) {
    strided jumps = {{0}};
    for (int64_t d = 1, back = 0; d < RANK; d++) {
        jumps.stride[d] = tensor->stride[d] - back;
        back += (size[d] - 1) * tensor->stride[d];
    }
    return jumps;
}

/* `absent` has a bit for each sum, and then for each read. */
INLINE void compute_results(const space *given, const box *tile, char *const tensors[],
                            const char *tile_sums, char *totals, const uint64_t absent) {
    enum { TILE = READS + RESULTS, TOTALS, MOVING };
    static const vec zeros;
    static const strided nowhere;
    const space s = *given;
    const int64_t length = tile->size[0];
    char *rows[MOVING];
    int64_t apart[MOVING], counts[RANK] = {0};
    strided jumps[MOVING];
    UNROLL for (int t = 0; t < MOVING; t++) {
        const bool is_absent = READS && t < READS && !tensors[t];
        const strided *tensor = is_absent ? &nowhere
            : READS && t < READS          ? &s.reads[t]
            : t < TILE                    ? &s.results[t - READS]
            : t == TILE                   ? &s.tile
                                          : &s.totals;
        rows[t] = is_absent ? (char *)&zeros
            : t < TILE      ? tensors[t] + offset_of(tensor, tile)
            : t == TILE     ? (char *)tile_sums
                            : totals;
        apart[t] = tensor->stride[0];
        jumps[t] = jumps_of(tensor, tile->size);
    }
    vec_parts last_lanes = {0};
    if (REDUCED_RESULTS)
        __builtin_memset(&last_lanes, 0xff, ((length - 1) % LANES + 1) * SCALAR_BYTES);

    for (;;) {
        vec running[RESULTS] = {{0}};
        for (int64_t first = 0; first < length; first += LANES) {
            const int width = (int)smaller(LANES, length - first);
            vec sums[SUMS + 1], reads[READS + 1];
            UNROLL for (int n = 0; n < SUMS; n++) {
                sums[n] = *(const vec *)(rows[TILE] + n * s.tile_bytes + first * SCALAR_BYTES);
            }
            UNROLL for (int t = 0; t < READS; t++) {
                const element_type type = (element_type[]){READ_TYPES}[t];
                reads[t] = read_lanes(type, rows[t] + first * apart[t], apart[t], width);
            }
            const vec values[RESULTS] = {VALUES};
            (void)sums, (void)reads, (void)absent;
            UNROLL for (int r = 0; r < RESULTS; r++) {
                const int t = READS + r;
                if (!is_reduced(r)) {
                    char *to = rows[t] + first * apart[t];
                    vec value = values[r];
                    if (s.accumulates[r]) value += read_lanes(C_TYPE, to, apart[t], width);
                    write_lanes(to, apart[t], width, value);
                } else if (!s.is_reduced[0]) {
                    *(vec *)(rows[TOTALS] + r * s.totals_bytes + first * SCALAR_BYTES) += values[r];
                } else if (width == LANES) {
                    running[r] += values[r];
                } else {
                    running[r] += (vec)((words)values[r] & (words)last_lanes.whole);
                }
            }
        }
        UNROLL for (int r = 0; r < RESULTS; r++) {
            if (is_reduced(r) && s.is_reduced[0])
                *(vec *)(rows[TOTALS] + r * s.totals_bytes) += running[r];
        }
        const int d = next_row(tile->size, counts);
        if (d == RANK) return;
        UNROLL for (int t = 0; t < MOVING; t++) rows[t] += jumps[t].stride[d];
    }
}

/* `tensors` has what is read, which is zero where it is NULL, and then the results. A sum
 * `has_terms` unless all of them were skipped. */
NOINLINE void write_back_tile(const space *s, const box *tile, char *const tensors[],
                              const char *tile_sums, const bool has_terms[], char *totals) {
    uint64_t absent = 0;
    UNROLL for (int n = 0; n < SUMS + READS; n++) {
        absent |= (uint64_t)(n < SUMS ? !has_terms[n] : !tensors[n - SUMS]) << n;
    }
    /* Most calls lack nothing, and their copy of the loops has no tests. */
    if (absent) compute_results(s, tile, tensors, tile_sums, totals, absent);
    else compute_results(s, tile, tensors, tile_sums, totals, 0);
}

/* Moves one result's totals to its part, and leaves zeros. */
NOINLINE void flush_totals(const space *s, const box *tile, const strided *part, char *to,
                           char *totals, bool adds) {
    int64_t size[RANK], counts[RANK] = {0};
    for (int d = 0; d < RANK; d++) size[d] = s->is_reduced[d] ? 1 : tile->size[d];
    const strided from_jumps = jumps_of(&s->totals, size), to_jumps = jumps_of(part, size);
    to += offset_of(part, tile);
    for (char *from = totals;;) {
        for (int64_t i = 0; i < size[0]; i++) {
            char *at = to + i * part->stride[0];
            scalar sum = adds ? READ_AS(scalar, at) : (scalar){{0}};
            for (int lane = 0; lane < (s->is_reduced[0] ? LANES : 1); lane++) {
                const scalar more = READ_AS(scalar, from + (i + lane) * SCALAR_BYTES);
                for (int p = 0; p < PARTS; p++) sum.part[p] += more.part[p];
            }
            __builtin_memcpy(at, &sum, sizeof sum);
        }
        const int d = next_row(size, counts);
        if (d == RANK) break;
        from += from_jumps.stride[d], to += to_jumps.stride[d];
    }
    __builtin_memset(totals, 0, s->totals_bytes);
}
