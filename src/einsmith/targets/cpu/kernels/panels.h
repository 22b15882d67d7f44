/* Packs the panels that a microkernel's arithmetic arranges for itself.
 *
 * A panel is the vectors that one vector of rows or columns has along K. First each of its lanes
 * gets the next PER_WORD elements, unconverted, and zeros pad K to a multiple of DEPTH. Then the
 * arithmetic arranges it in place, and may use the vector after its last step.
 */
#include "kernels/pack.h"

enum { FOLDED_STEPS = 16 }; /* So many steps are packed one in a lane, and then folded together. */

INLINE int64_t packed_steps(int64_t kc) { return divide_up(kc, DEPTH) * (DEPTH / PER_LANE); }
INLINE int64_t packed_words(int64_t kc) { return divide_up(kc, DEPTH) * (DEPTH / PER_WORD); }

/* Returns how many vectors a panel needs while it is made. A transpose may pass a fold's end. */
INLINE int64_t panel_room(int64_t kc) {
    const int64_t folding = PER_WORD > 1 ? smaller(kc, FOLDED_STEPS) + PER_LANE128 : 0;
    const int64_t packing = packed_words(kc) + folding,
                  arranged = PANEL_COPIES * packed_steps(kc) + 1;
    return packing > arranged ? packing : arranged;
}

/* Lists every PER_WORD-th step, if the steps lie end to end in such groups, and else none. */
SETUP steps make_word_steps(const steps *all, arena *memory) {
    const int64_t count = PER_WORD > 1 ? all->count / PER_WORD : 0;
    steps table = {.offsets = take(memory, count * 8), .adjacent = take(memory, count)};
    for (int64_t k = 0; k < count * PER_WORD; k++) {
        if (all->offsets[k] != all->offsets[k - k % PER_WORD] + k % PER_WORD * 4 / PER_WORD)
            return table;
    }
    for (table.count = 0; table.count < count; table.count++)
        table.offsets[table.count] = all->offsets[table.count * PER_WORD];
    find_adjacent_steps(&table, SUM_TYPE);
    return table;
}

#if PER_WORD > 1
/* Undoes the widening of a packed vector. A float's top byte is not zero if it stands for true. */
INLINE bit_words unconverted(vec x) {
    const int unused_bits = 32 - 32 / PER_WORD;
    return SUM_TYPE == FLOAT32 ? (bit_words)x >> unused_bits : (bit_words)x & ~0u >> unused_bits;
}

/* Where K is the adjacent axis, a lane's elements move as one of the sums would. */
NOINLINE void pack_adjacent_words(const packing *job, interleaved_prefetch ahead) {
    const packing own = *job;
    for (int64_t s = 0; s < own.lanes->count; s++) {
        const vector_ref at = own.lanes->at[s];
        advance_prefetch(&ahead, own.steps->count * PER_WORD);
        pack_scattered(SUM_TYPE, own.source + at.start, own.lanes->patterns[at.pattern], own.steps,
                       0, own.steps->count, own.buffer + s * own.vector_pitch, 1);
    }
}

/* Loads every other 16-bit element. The last 128 bits start early, so as not to pass the end. */
INLINE bit_words load_alternate_halves(const char *at) {
    lane128 lane128s[LANE128S];
    bit_words shifts = {0};
    UNROLL for (int p = 0; p < LANE128S; p++) {
        lane128s[p] = READ_AS(lane128, at + 16 * p - 2 * (p == LANE128S - 1));
    }
    UNROLL for (int lane = LANES - PER_LANE128; lane < LANES; lane++) shifts[lane] = 16;
    return (bit_words)join(lane128s) >> shifts & 0xffff;
}

/* Where the lanes are adjacent or alternate, a few steps at a time follow memory. */
INLINE void pack_whole_vectors(const bool alternates, const packing *job, int64_t count,
                               interleaved_prefetch ahead) {
    const packing own = *job;
    const int64_t *offsets = own.steps->offsets;
    for (int64_t first = 0; first < count; first += 8 / PER_WORD) {
        const int64_t end = smaller(first + 8 / PER_WORD, count);
        for (int64_t s = 0; s < own.lanes->count; s++) {
            advance_prefetch(&ahead, (end - first) * PER_WORD);
            const char *source = own.source + own.lanes->at[s].start;
            for (int64_t k = first; k < end; k++) {
                bit_words word = {0};
                UNROLL for (int i = 0; i < PER_WORD; i++) {
                    const char *at = source + offsets[k * PER_WORD + i];
                    const bit_words loaded = alternates
                        ? load_alternate_halves(at)
                        : (bit_words)load_into_words(4 / PER_WORD, at);
                    word |= loaded << i * 32 / PER_WORD;
                }
                own.buffer[s * own.vector_pitch + k] = (vec)word;
            }
        }
    }
}

/* Any other layout is widened as usual, just past what is done, and then folded. */
INLINE void pack_and_fold(int operand, const packing *job, int64_t first) {
    const steps *all = job->steps;
    steps some = *all;
    some.count = smaller(FOLDED_STEPS, all->count - first);
    some.offsets += first, some.adjacent += first;
    packing part = *job;
    part.steps = &some, part.buffer += first / PER_WORD;
    if (operand == A) pack_a(&part, NO_PREFETCH);
    else pack_b(&part, NO_PREFETCH);
    for (int64_t s = 0; s < job->lanes->count; s++) {
        vec *panel = part.buffer + s * job->vector_pitch;
        for (int64_t k = some.count; k % PER_WORD; k++) panel[k] = (vec){0};
        for (int64_t k = 0; k * PER_WORD < some.count; k++) {
            bit_words word = {0};
            UNROLL for (int i = 0; i < PER_WORD; i++) {
                word |= unconverted(panel[k * PER_WORD + i]) << i * 32 / PER_WORD;
            }
            panel[k] = (vec)word;
        }
    }
}

INLINE void pack_words(int operand, const packing *job, const steps *word_steps,
                       interleaved_prefetch ahead) {
    int64_t done = 0;
    if (word_steps->count && are_all(SCATTERED, job->lanes->at, job->lanes->count)) {
        packing by_words = *job;
        by_words.steps = word_steps;
        pack_adjacent_words(&by_words, ahead);
        done = word_steps->count;
    } else if (are_all(WHOLE, job->lanes->at, job->lanes->count)) {
        done = job->steps->count / PER_WORD;
        pack_whole_vectors(false, job, done, ahead);
    } else if (PER_WORD == 2 && LANE128S > 1 && job->lanes->alternates && job->lanes->all_full) {
        done = job->steps->count / PER_WORD;
        pack_whole_vectors(true, job, done, ahead);
    }
    for (int64_t k = done * PER_WORD; k < job->steps->count; k += FOLDED_STEPS) {
        if (!done) advance_prefetch(&ahead, FOLDED_STEPS * job->lanes->count);
        pack_and_fold(operand, job, k);
    }
}
#else
INLINE void pack_words(int operand, const packing *job, const steps *word_steps,
                       interleaved_prefetch ahead) {
    (void)word_steps;
    if (operand == A) pack_a(job, ahead);
    else pack_b(job, ahead);
}
#endif

/* Then the first of each two vectors has both steps of the low lanes, and the second of the high.
 */
INLINE void zip_steps(vec *panel, int64_t steps) {
#if ZIPS_STEPS
    for (int64_t k = 0; k < steps; k += 2) {
        const vec first = panel[k], second = panel[k + 1];
        panel[k] = SHUFFLE(first, second, ZIP_LOW), panel[k + 1] = SHUFFLE(first, second, ZIP_HIGH);
    }
#else
    (void)panel, (void)steps;
#endif
}

/* Then each vector has LANES steps of one row. */
INLINE void transpose_squares(vec *panel, int64_t steps) {
    int64_t offsets[LANES];
    UNROLL for (int k = 0; k < LANES; k++) offsets[k] = k * VECTOR_BYTES;
    for (vec *square = panel; square < panel + steps; square += LANES) {
        vec rows[LANES];
        UNROLL for (int row = 0; row < LANES; row += PER_LANE128) {
            gather_transposed(SUM_TYPE, (const char *)square + row * SCALAR_BYTES, offsets,
                              PER_LANE128, rows + row);
        }
        UNROLL for (int row = 0; row < LANES; row++) square[row] = rows[row];
    }
}

/* Says whether a packed block holds values that only the plain loop gets right. */
INLINE bool needs_plain_loop(const vec *block, int64_t steps) {
    return HAS_PLAIN_TILE && READ_AS(int32_t, block + steps);
}

NOINLINE void pack_panels(int operand, const packing *job, const steps *word_steps,
                          interleaved_prefetch ahead) {
    const int64_t kc = job->steps->count, steps = packed_steps(kc);
    words is_special = {0};
    pack_words(operand, job, word_steps, ahead);
    for (int64_t s = 0; s < job->lanes->count; s++) {
        vec *panel = job->buffer + s * job->vector_pitch;
        for (int64_t k = divide_up(kc, PER_WORD); k < packed_words(kc); k++) panel[k] = (vec){0};
        arrange(operand == A ? A_TYPE : B_TYPE, operand == A, panel, steps);
#if HAS_PLAIN_TILE
        is_special |= special_lanes(panel, steps);
#endif
        zip_steps(panel, steps);
        if (TRANSPOSES_A && operand == A) transpose_squares(panel, steps);
    }
    if (!HAS_PLAIN_TILE) return;
    int32_t any = 0;
    for (int word = 0; word < VECTOR_BYTES / 4; word++) any |= is_special[word];
    WRITE_AS(int32_t, job->buffer + steps, any);
}
