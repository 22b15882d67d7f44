/* Packing copies a block from its tensor's own layout into vectors of the type of the sums. */
#include "kernels/prefetch.h"

typedef struct {
    const char *source;
    const vector_table *lanes;
    const steps *steps;
    vec *buffer;
    int64_t vector_pitch, step_pitch; /* These count vectors. */
} packing;

/* Rounds up to an odd number of cache lines, so that neighbours fall in different sets. */
INLINE int64_t pitch_for(int64_t vectors) {
    const int64_t per_line = LINE_BYTES / VECTOR_BYTES;
    return vectors <= 4 ? vectors : (divide_up(vectors, per_line) | 1) * per_line;
}

/* Packs `count` adjacent steps of one vector, by a transpose. */
INLINE void pack_adjacent(const int count, element_type type, const char *source,
                          const int64_t offsets[LANES], vec *out, int64_t pitch) {
    vec rows[PER_LANE128];
    gather_transposed(type, source, offsets, count, rows);
    UNROLL for (int i = 0; i < count; i++, out += pitch) {
        OPAQUE(out);
        *out = rows[i];
    }
}

/* Each kind of step has its own loop, or GCC works out and spills every lane's address first. */
INLINE void pack_scattered(element_type type, const char *source, const int64_t offsets[LANES],
                           const steps *table, int64_t first, int64_t end, vec *out,
                           int64_t pitch) {
    const int64_t *at = table->offsets;
    for (int64_t k = first; k < end;) {
        for (; k < end && fills_lane128(table->adjacent[k]); k += PER_LANE128)
            pack_adjacent(PER_LANE128, type, source + at[k], offsets, out + k * pitch, pitch);
        for (; k < end && nearly_fills_lane128(type, table->adjacent[k]); k += PER_LANE128 - 1)
            pack_adjacent(PER_LANE128 - 1, type, source + at[k], offsets, out + k * pitch, pitch);
        for (; k < end && !fills_lane128(table->adjacent[k])
             && !nearly_fills_lane128(type, table->adjacent[k]);
             k++)
            out[k * pitch] = gather(type, source + at[k], offsets);
    }
}

/* Follows a few source lines to their ends before starting others. Large strides often map all of a
 * block's lines to one cache set, where a line that is put aside half read would be lost. */
INLINE void pack_chains(element_type type, const packing *job, interleaved_prefetch *ahead) {
    const vector_table lanes = *job->lanes;
    const int64_t pitch = lanes.chain_gap * job->vector_pitch;
    for (int64_t n = 0; n < lanes.chain_count; n++) {
        const chain *c = &lanes.chains[n];
        const int64_t *offsets = lanes.patterns[lanes.at[c->head].pattern];
        const int64_t last = c->length - PER_LANE128;
        for (int64_t k = 0; k < job->steps->count; k++) {
            const char *source = job->source + lanes.at[c->head].start + job->steps->offsets[k];
            vec *out = job->buffer + c->head * job->vector_pitch + k * job->step_pitch;
            if (nearly_fills_lane128(type, c->length)) {
                advance_prefetch(ahead, PER_LANE128 - 1);
                pack_adjacent(PER_LANE128 - 1, type, source, offsets, out, pitch);
                continue;
            }
            for (int64_t i = 0;; i = smaller(i + PER_LANE128, last)) {
                advance_prefetch(ahead, PER_LANE128);
                pack_adjacent(PER_LANE128, type, source + i * bytes_of(type), offsets,
                              out + i * pitch, pitch);
                if (i == last) break;
            }
        }
    }
}

/* Packs one step, where there are too few to repay a loop over them for each vector. */
INLINE void pack_step(element_type type, const char *source, const vector_table *lanes, vec *out,
                      int64_t pitch, interleaved_prefetch *ahead) {
    for (int64_t s = 0; s < lanes->count; s++, out += pitch) {
        advance_prefetch(ahead, 1);
        const vector_ref at = lanes->at[s];
        if (at.kind == WHOLE) load_into((char *)out, type, source + at.start);
        else if (at.kind != CHAINED)
            *out = load_vector(type, source + at.start, at, lanes->patterns[at.pattern]);
    }
}

/* Packs every other element, as a convolution with a stride of 2 reads its input. */
NOINLINE void pack_alternate(const packing *job, interleaved_prefetch ahead) {
    const packing own = *job;
    const vector_table lanes = *job->lanes;
    for (int64_t k = 0; k < own.steps->count; k++) {
        const char *source = own.source + own.steps->offsets[k];
        vec *out = own.buffer + k * own.step_pitch;
        for (int64_t s = 0; s < lanes.count; s++) {
            advance_prefetch(&ahead, 1);
            const vector_ref at = lanes.at[s];
            out[s * own.vector_pitch] = at.width == LANES
                ? load_alternate(source + at.start)
                : load_first_alternate(source + at.start, at.width);
        }
    }
}

INLINE void pack_as(element_type type, const packing *job, interleaved_prefetch ahead) {
    const vector_table lanes = *job->lanes;
    const steps table = *job->steps;
    const char *source = job->source;
    const int64_t pitch = job->vector_pitch, step_pitch = job->step_pitch;
    /* The loops follow memory: all steps where those are adjacent, and else a few at a time. */
    const int64_t together = table.has_transposes ? table.count : 8;

    if (is_native(type) && lanes.alternates && !lanes.chained_vectors) {
        pack_alternate(job, ahead);
        return;
    }
    pack_chains(type, job, &ahead);
    if (lanes.chain_count && lanes.chained_vectors == lanes.count) return;
    if (PACKS_FEW_STEPS && table.count < 4 && !table.has_transposes) {
        for (int64_t k = 0; k < table.count; k++)
            pack_step(type, source + table.offsets[k], &lanes, job->buffer + k * step_pitch, pitch,
                      &ahead);
        return;
    }
    for (int64_t first = 0; first < table.count; first += together) {
        const int64_t end = smaller(first + together, table.count);
        vec *out = job->buffer;
        for (int64_t s = 0; s < lanes.count; s++, out += pitch) {
            advance_prefetch(&ahead, end - first);
            const vector_ref at = lanes.at[s];
            if (at.kind == WHOLE) {
                for (int64_t k = first; k < end; k++)
                    load_into((char *)(out + k * step_pitch), type,
                              source + at.start + table.offsets[k]);
            } else if (at.kind == PARTIAL) {
                for (int64_t k = first; k < end; k++)
                    out[k * step_pitch] =
                        load_first(type, source + at.start + table.offsets[k], at.width);
            } else if (PARTIAL_IS_PLAIN && GATHERS && at.kind == SCATTERED && at.split) {
                const int64_t gap = gap_at_split(lanes.patterns[at.pattern], at.split);
                for (int64_t k = first; k < end; k++)
                    out[k * step_pitch] =
                        load_split(source + at.start + table.offsets[k], at.split, gap);
            } else if (GATHERS && at.kind == SCATTERED && moves_by_lane128(type, at)) {
                const int64_t *offsets = lanes.patterns[at.pattern];
                for (int64_t k = first; k < end; k++)
                    out[k * step_pitch] =
                        gather_by_lane128(source + at.start + table.offsets[k], offsets);
            } else if (GATHERS && at.kind == SCATTERED) {
                pack_scattered(type, source + at.start, lanes.patterns[at.pattern], &table, first,
                               end, out, step_pitch);
            }
        }
    }
}

NOINLINE void pack_a(const packing *job, interleaved_prefetch ahead) {
    pack_as(A_TYPE, job, ahead);
}

NOINLINE void pack_b(const packing *job, interleaved_prefetch ahead) {
    if (B_TYPE == A_TYPE) pack_a(job, ahead);
    else pack_as(B_TYPE, job, ahead);
}

/* Turns each packed b into the pair that a tile reads. Both conjugations are folded in here. */
INLINE void pair_up(const packing *packed, bool conjugates_a, bool conjugates_b) {
#if PARTS == 2
    const vec sign = splat_real(conjugates_a ? -1 : 1);
    const words b_signs = signs_of(false, conjugates_b);
    for (int64_t s = 0; s < packed->lanes->count; s++) {
        vec *column = packed->buffer + s * packed->vector_pitch;
        for (int64_t k = packed->steps->count - 1; k >= 0; k--) {
            vec b = flip_signs(column[k], b_signs);
            column[2 * k] = b;
            column[2 * k + 1] = times_i(b) * sign;
        }
    }
#else
    (void)packed, (void)conjugates_a, (void)conjugates_b;
#endif
}

/* A packed A has a vector for each step of K, unless its squares are transposed. */
#define LANE_PITCH (TRANSPOSES_A ? VECTOR_BYTES : SCALAR_BYTES)

/* Lists where each of `count` rows lies in a packed A. */
SETUP int64_t *list_packed_rows(const vector_table *rows, int64_t count, int64_t pitch,
                                arena *memory) {
    int64_t *offsets = take(memory, count * 8), *next = offsets;
    for (int64_t s = 0; s < rows->count; s++) {
        for (int lane = rows->at[s].repeated; lane < rows->at[s].width; lane++)
            *next++ = s * pitch * VECTOR_BYTES + lane * LANE_PITCH;
    }
    return offsets;
}

SETUP int64_t *list_packed_steps(int64_t count, arena *memory) {
    int64_t *offsets = take(memory, count * 8);
    for (int64_t k = 0; k < count; k++) {
        offsets[k] = k * VECTOR_BYTES;
        if (TRANSPOSES_A) offsets[k] -= k % LANES * (VECTOR_BYTES - SCALAR_BYTES);
    }
    return offsets;
}

/* Lists the first row of each packed vector of A, and then the number of rows. */
SETUP int64_t *list_first_rows(const vector_table *rows, arena *memory) {
    int64_t *first = take(memory, (rows->count + 1) * 8);
    first[0] = 0;
    for (int64_t s = 0; s < rows->count; s++)
        first[s + 1] = first[s] + rows->at[s].width - rows->at[s].repeated;
    return first;
}
