/* Load: copies a block from its tensor's own layout into aligned vectors of the type of the sums. */
#include "tables.h"

typedef struct {
    const char *source;
    const slots *lanes;
    const steps *steps;
    vec *buffer;
    int64_t slot_pitch; /* slot s of step k goes to buffer[s * slot_pitch + k] */
} packing;

/* An odd number of cache lines, so that neighbouring slots fall in different cache sets. */
INLINE int64_t pitch_for(int64_t vectors) {
    const int64_t per_line = LINE_BYTES / VECTOR_BYTES;
    return vectors <= 4 ? vectors : (divide_up(vectors, per_line) | 1) * per_line;
}

INLINE void pack_scattered(element_type type, const char *source, const int64_t *lane_offsets,
                           const steps *table, int64_t first, int64_t end, vec *out) {
    int64_t offsets[LANES];
    __builtin_memcpy(offsets, lane_offsets, sizeof offsets);
    const int64_t *step_offsets = table->offsets;
    const bool *starts_piece = table->starts_piece;
    for (int64_t k = first; k < end;) {
        if (starts_piece[k]) {
            vec rows[PIECE_LANES];
            gather_transposed(type, source + step_offsets[k], offsets, rows);
            UNROLL for (int i = 0; i < PIECE_LANES; i++) out[k + i] = rows[i];
            k += PIECE_LANES;
        } else {
            out[k] = gather(type, source + step_offsets[k], offsets);
            k++;
        }
    }
}

/* Follows a few source lines to their ends before starting others. Large strides often map all of a
 * block's lines to one cache set, where a line that is put aside half read would be lost. */
INLINE void pack_leaders(element_type type, const packing *job) {
    const slots lanes = *job->lanes;
    const int64_t gap = lanes.follower_gap, pitch = job->slot_pitch;
    const int64_t stretch = gap * 64; /* slots whose packed lines stay in L1 from step to step */
    for (int64_t first = 0; first < lanes.count; first += stretch) {
        const int64_t end = smaller(first + stretch, lanes.count);
        for (int64_t head = first; head < first + gap; head++) {
            int64_t offsets[LANES];
            UNROLL for (int lane = 0; lane < LANES; lane++)
                offsets[lane] = lanes.lane_offsets[head * LANES + lane] - lanes.at[head].start;
            for (int64_t k = 0; k < job->steps->count; k++) {
                const char *source = job->source + job->steps->offsets[k];
                vec *out = job->buffer + k;
                for (int64_t s = head; s < end;) {
                    if (lanes.at[s].kind != LEADER) {
                        s += gap;
                        continue;
                    }
                    vec rows[PIECE_LANES];
                    gather_transposed(type, source + lanes.at[s].start, offsets, rows);
                    UNROLL for (int i = 0; i < PIECE_LANES; i++, s += gap) out[s * pitch] = rows[i];
                }
            }
        }
    }
}

INLINE void pack_as(element_type type, const packing *job) {
    const slots lanes = *job->lanes;
    const steps table = *job->steps;
    const char *source = job->source;
    const int64_t pitch = job->slot_pitch;
    /* Follow memory: along the steps where they are adjacent, else along a few steps' slots. */
    const int64_t together = table.has_pieces ? table.count : 8;

    if (PIECE_LANES > 1 && lanes.leaders) pack_leaders(type, job);
    if (lanes.leaders * PIECE_LANES == lanes.count) return;
    for (int64_t first = 0; first < table.count; first += together) {
        const int64_t end = smaller(first + together, table.count);
        vec *out = job->buffer;
        for (int64_t s = 0; s < lanes.count; s++, out += pitch) {
            const slot at = lanes.at[s];
            if (at.kind == WHOLE) {
                for (int64_t k = first; k < end; k++)
                    out[k] = load(type, source + at.start + table.offsets[k]);
            } else if (at.kind == PARTIAL) {
                for (int64_t k = first; k < end; k++)
                    out[k] = load_first(type, source + at.start + table.offsets[k], at.width);
            } else if (at.kind == SCATTERED) {
                pack_scattered(type, source, lanes.lane_offsets + s * LANES, &table, first, end, out);
            }
        }
    }
}

NOINLINE void pack_a(const packing *job) { pack_as(A_TYPE, job); }

NOINLINE void pack_b(const packing *job) {
    if (B_TYPE == A_TYPE) pack_a(job);
    else pack_as(B_TYPE, job);
}
