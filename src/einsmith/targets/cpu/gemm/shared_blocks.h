/* Packed blocks of B that several threads share, in memory that their runner gives them.
 * If B is constant, the memory is the call's, and later calls find the blocks there.
 *
 * Each block has a number, and that picks its slot. The first thread to claim a slot packs its
 * block there, and the slot never changes again. No thread waits for another: one that finds its
 * block unfinished, or another block in the slot, packs a copy of its own, which has the same bits.
 */
#include "kernels/call.h"
#include "kernels/pack.h"

typedef struct {
    int64_t *flags; /* A flag is 0, or 1 + its block's number, negated while that is packed. */
    vec *blocks;
    int64_t slots, block_vectors;
} shared_blocks;

INLINE shared_blocks make_shared_blocks(const arrays *data, int64_t kept_bytes,
                                        int64_t block_vectors) {
    char *memory = kept_bytes ? (char *)data->extras[EXTRAS % MAX_EXTRAS] : data->shared;
    /* Zeros stand in for the factors of an absent sum, and later calls must not find those. */
    if (!SHARES_B || !memory || data->absent & 1) return (shared_blocks){.slots = 0};
    const int64_t bytes = kept_bytes ? kept_bytes : data->shared_bytes, start = flag_bytes(bytes);
    const int64_t fitting = (bytes - start) / (block_vectors * VECTOR_BYTES);
    return (shared_blocks){(int64_t *)memory, (vec *)(memory + start), smaller(fitting, start / 8),
                           block_vectors};
}

INLINE vec *slot_of(const shared_blocks *s, int64_t number) {
    return s->blocks + number % s->slots * s->block_vectors;
}

INLINE int64_t flag_of(const shared_blocks *s, int64_t number) {
    return __atomic_load_n(&s->flags[number % s->slots], __ATOMIC_ACQUIRE);
}

INLINE bool is_being_packed(const shared_blocks *s, int64_t number) {
    return flag_of(s, number) == -1 - number;
}

/* Returns the packed block, or NULL if no thread has finished it. */
INLINE const vec *find_block(const shared_blocks *s, int64_t number) {
    return s->slots && flag_of(s, number) == 1 + number ? slot_of(s, number) : NULL;
}

/* A thread that gets the slot must pack the block, and then publish it. */
INLINE bool claim_block(const shared_blocks *s, int64_t number) {
    int64_t flag = flag_of(s, number);
    return !flag
        && __atomic_compare_exchange_n(&s->flags[number % s->slots], &flag, -1 - number, false,
                                       __ATOMIC_RELAXED, __ATOMIC_RELAXED);
}

INLINE void publish_block(const shared_blocks *s, int64_t number) {
    __atomic_store_n(&s->flags[number % s->slots], 1 + number, __ATOMIC_RELEASE);
}
