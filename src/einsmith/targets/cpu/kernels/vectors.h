/* Loads, stores and arithmetic on vectors, in the best way that each instruction set has.
 *
 * Every instruction set shuffles cheaply inside a 128-bit lane, so transposes move whole 128-bit
 * lanes by loads and stores, and shuffle only within them.
 */
#include "kernels/small_integers.h"

/* Returns `sum + x * y`. With every register in use, GCC's own choice of instruction and of
 * order leaves moves and spills in an unrolled loop. */
INLINE vec add_product(vec sum, vec x, vec y) {
#if HAS_AVX && !defined(__clang__)
    if (SUM_TYPE >= FLOAT32) {
        if (REAL_BYTES == 8)
            __asm__ volatile("vfmadd231pd %2, %1, %0" : "+v"(sum) : "v"(x), "v"(y));
        else __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(x), "v"(y));
        return sum;
    }
#endif
    return sum + x * y;
}

/* A loop that takes a whole line a step outruns the L1 prefetcher of Intel's cores. */
INLINE void prefetch_vector(const vec *at) {
#if HAS_AVX512
    __asm__ volatile("prefetcht0 %0" : : "m"(*(const char *)at));
#else
    (void)at;
#endif
}

INLINE vec splat_real(real value) { return value - (vec){0}; }

/* Returns one part of an element, in every part of every lane. */
INLINE vec splat_part(element_type type, const char *at, const int part) {
    if (is_vector_half(type)) return widen(type, (halves){0} + READ_AS(uint16_t, at));
    return splat_real(read_element(type, at).part[part]);
}

INLINE vec splat(scalar value) {
#if PARTS == 2 && SCALAR_BYTES == 8
    return (vec)((long_words){0} + READ_AS(int64_t, &value));
#elif PARTS == 2
    return SHUFFLE(splat_real(value.part[0]), splat_real(value.part[1]), ZIP_PARTS);
#else
    return splat_real(value.part[0]);
#endif
}

/* Lanes from `count` on are zero, and their memory is not touched. */
INLINE vec load_first(element_type type, const char *at, int count) {
    if (is_vector_half(type)) return widen(type, load_first_halves(at, count));
#if HAS_AVX512
    if (is_native(type)) {
        uint16_t mask = (uint16_t)((1u << count * (SCALAR_BYTES / 4)) - 1);
        return (vec)__builtin_ia32_loadups512_mask((const float *)at, (floats){0}, mask);
    }
#elif HAS_AVX
    if (is_native(type)) {
        words mask = (words){0, 1, 2, 3, 4, 5, 6, 7} < count * (SCALAR_BYTES / 4);
        return (vec)__builtin_ia32_maskloadps256((const floats *)at, mask);
    }
#endif
    vec_parts parts = {0};
    for (int lane = 0; lane < count; lane++)
        parts.lanes[lane] = read_element(type, at + lane * bytes_of(type));
    return parts.whole;
}

/* Copies a vector to memory. A conversion writes narrow parts, on which `load` would stall. */
INLINE void load_into(char *restrict to, element_type type, const char *restrict at) {
    if (is_native(type) || is_vector_half(type)) {
        const vec value = is_native(type) ? READ_AS(vec, at) : widen(type, READ_AS(halves, at));
        WRITE_AS(vec, to, value);
        return;
    }
    if (is_small_integer(type)) {
        WRITE_AS(vec, to, widen_small_integers(type, at));
        return;
    }
    KEEP_LOOP for (int lane = 0; lane < LANES; lane++) {
        const scalar element = read_element(type, at + lane * bytes_of(type));
        UNROLL for (int part = 0; part < PARTS; part++) {
            WRITE_AS(real, to + (lane * PARTS + part) * REAL_BYTES, element.part[part]);
        }
    }
}

INLINE vec load(element_type type, const char *at) {
    if (is_native(type)) return READ_AS(vec, at);
    vec value = {0};
    load_into((char *)&value, type, at);
    return value;
}

/* Loads every other element. The second load overlaps the first, so as not to pass the end. */
INLINE vec load_alternate(const char *at) {
    return SHUFFLE(READ_AS(vec, at), READ_AS(vec, at + VECTOR_BYTES - SCALAR_BYTES), ALTERNATE);
}

/* Separates three interleaved rows. */
INLINE void load_thirds(const char *at, vec rows[3]) {
    const vec low = READ_AS(vec, at), middle = READ_AS(vec, at + VECTOR_BYTES),
              high = READ_AS(vec, at + 2 * VECTOR_BYTES);
    rows[0] = SHUFFLE(SHUFFLE(low, middle, THIRDS_0_START), high, THIRDS_0_END);
    rows[1] = SHUFFLE(SHUFFLE(low, middle, THIRDS_1_START), high, THIRDS_1_END);
    rows[2] = SHUFFLE(SHUFFLE(low, middle, THIRDS_2_START), high, THIRDS_2_END);
}

INLINE vec load_first_alternate(const char *at, int count) {
    const int span = 2 * count - 1;
    const vec high = span < LANES
        ? (vec){0}
        : load_first(SUM_TYPE, at + VECTOR_BYTES - SCALAR_BYTES, span - (LANES - 1));
    return SHUFFLE(load_first(SUM_TYPE, at, span < LANES ? span : LANES), high, ALTERNATE);
}

/* Loads the first `count` elements of a 128-bit lane. */
INLINE lane128 load_lane128(element_type type, const char *at, int count) {
    if (is_native(type) && count == PER_LANE128) return READ_AS(lane128, at);
    if (is_vector_half(type) && count == 4) /* Their eight bytes are loaded as one. */
        return widen_lane128(type, (eight_halves)(two_doubles){READ_AS(double, at)});
#if HAS_AVX
    if (is_native(type)) {
        const four_words mask = (four_words){0, 1, 2, 3} < count * (SCALAR_BYTES / 4);
        return (lane128)__builtin_ia32_maskloadps((const four *)at, mask);
    }
#endif
    union {
        lane128 whole;
        scalar lanes[PER_LANE128];
    } parts = {0};
    KEEP_LOOP for (int lane = 0; lane < count; lane++) {
        parts.lanes[lane] = read_element(type, at + lane * bytes_of(type));
    }
    return parts.whole;
}

INLINE void store_lane128(char *at, lane128 value, int count) {
#if HAS_AVX512
    if (count < PER_LANE128) {
        const uint8_t mask = (uint8_t)((1u << count * (SCALAR_BYTES / 4)) - 1);
        __builtin_ia32_storeups128_mask((void *)at, (four)value, mask);
        return;
    }
#endif
    __builtin_memcpy(at, &value, count < PER_LANE128 ? count * SCALAR_BYTES : 16);
}

#define JOIN_TWO(x, y) __builtin_shufflevector((four)(x), (four)(y), 0, 1, 2, 3, 4, 5, 6, 7)

/* GCC before 12 has no shuffle that widens, so it takes the instructions by name. */
INLINE vec join(const lane128 lane128s[LANE128S]) {
#if HAS_AVX512 && defined(__clang__)
    return (vec)__builtin_shufflevector(JOIN_TWO(lane128s[0], lane128s[1]),
                                        JOIN_TWO(lane128s[2], lane128s[3]), 0, 1, 2, 3, 4, 5, 6, 7,
                                        8, 9, 10, 11, 12, 13, 14, 15);
#elif HAS_AVX512
    floats all = __builtin_ia32_ps512_ps((four)lane128s[0]);
    all = __builtin_ia32_insertf32x4_mask(all, (four)lane128s[1], 1, all, 0xffff);
    all = __builtin_ia32_insertf32x4_mask(all, (four)lane128s[2], 2, all, 0xffff);
    return (vec)__builtin_ia32_insertf32x4_mask(all, (four)lane128s[3], 3, all, 0xffff);
#elif HAS_AVX && defined(__clang__)
    return (vec)JOIN_TWO(lane128s[0], lane128s[1]);
#elif HAS_AVX
    floats low = __builtin_ia32_ps256_ps((four)lane128s[0]);
    return (vec)__builtin_ia32_vinsertf128_ps256(low, (four)lane128s[1], 1);
#else
    vec_parts parts;
    UNROLL for (int at = 0; at < LANE128S; at++) parts.lane128s[at] = lane128s[at];
    return parts.whole;
#endif
}

INLINE lane128 gather_lane128(element_type type, const char *at,
                              const int64_t offsets[PER_LANE128]) {
#if SCALAR_BYTES == 8 /* The two parts of a complex64 go as one. */
    if (is_native(type))
        return (lane128)(two_doubles){READ_AS(double, at + offsets[0]),
                                      READ_AS(double, at + offsets[1])};
#endif
    if (is_vector_half(type)) {
        eight_halves narrowed = {0};
        UNROLL for (int lane = 0; lane < PER_LANE128; lane++) {
            narrowed[lane] = READ_AS(uint16_t, at + offsets[lane]);
        }
        return widen_lane128(type, narrowed);
    }
    lane128 gathered = {0};
    UNROLL for (int lane = 0; lane < PER_LANE128; lane++) {
        const scalar element = read_element(type, at + offsets[lane]);
        UNROLL for (int part = 0; part < PARTS; part++) {
            gathered[lane * PARTS + part] = element.part[part];
        }
    }
    return gathered;
}

/* GCC would build a whole vector on the stack, where loading it must wait for every store. */
INLINE vec gather(element_type type, const char *at, const int64_t offsets[LANES]) {
    OPAQUE(at);
    lane128 lane128s[LANE128S];
    UNROLL for (int p = 0; p < LANE128S; p++) {
        lane128s[p] = gather_lane128(type, at, offsets + p * PER_LANE128);
    }
    return join(lane128s);
}

/* Gathers a vector in which each 128-bit lane is whole in memory. */
INLINE vec gather_by_lane128(const char *at, const int64_t offsets[LANES]) {
    lane128 lane128s[LANE128S];
    UNROLL for (int p = 0; p < LANE128S; p++) {
        lane128s[p] = READ_AS(lane128, at + offsets[p * PER_LANE128]);
    }
    return join(lane128s);
}

/* Transposes the square that each 128-bit lane forms with those of the other vectors. */
INLINE void transpose_lane128s(vec rows[PER_LANE128]) {
#if PER_LANE128 == 2
    vec low = SHUFFLE(rows[0], rows[1], ZIP_LOW), high = SHUFFLE(rows[0], rows[1], ZIP_HIGH);
    rows[0] = low, rows[1] = high;
#elif PER_LANE128 == 4
    vec even_low = SHUFFLE(rows[0], rows[2], ZIP_LOW),
        even_high = SHUFFLE(rows[0], rows[2], ZIP_HIGH);
    vec odd_low = SHUFFLE(rows[1], rows[3], ZIP_LOW),
        odd_high = SHUFFLE(rows[1], rows[3], ZIP_HIGH);
    rows[0] = SHUFFLE(even_low, odd_low, ZIP_LOW), rows[1] = SHUFFLE(even_low, odd_low, ZIP_HIGH);
    rows[2] = SHUFFLE(even_high, odd_high, ZIP_LOW),
    rows[3] = SHUFFLE(even_high, odd_high, ZIP_HIGH);
#else
    (void)rows;
#endif
}

/* `out[i]` is the gather at `offsets` from the i-th element after `at`, for i below `count`. */
INLINE void gather_transposed(element_type type, const char *at, const int64_t offsets[LANES],
                              int count, vec out[PER_LANE128]) {
    OPAQUE(at);
    UNROLL for (int row = 0; row < PER_LANE128; row++) {
        lane128 lane128s[LANE128S];
        UNROLL for (int p = 0; p < LANE128S; p++) {
            lane128s[p] = load_lane128(type, at + offsets[p * PER_LANE128 + row], count);
        }
        out[row] = join(lane128s);
    }
    transpose_lane128s(out);
}

/* Undoes gather_transposed. C has the type of the sums, or is 16 bits wide with `count` at its
 * most. The stores go backwards, as those of `scatter` do. */
INLINE void scatter_transposed(char *at, const int64_t offsets[LANES], int count,
                               vec rows[PER_LANE128]) {
    transpose_lane128s(rows);
    UNROLL for (int p = LANE128S - 1; p >= 0; p--) {
        UNROLL for (int row = PER_LANE128 - 1; row >= 0; row--) {
            char *to = at + offsets[p * PER_LANE128 + row];
            const vec_parts parts = {rows[row]};
            const halves narrowed = narrow(rows[row]);
            if (is_vector_half(C_TYPE))
                __builtin_memcpy(to, (const uint16_t *)&narrowed + 4 * p, 8);
            else store_lane128(to, parts.lane128s[p], count);
        }
    }
}

INLINE void store(char *at, vec value) {
    if (is_native(C_TYPE)) {
        WRITE_AS(vec, at, value);
        return;
    }
    if (is_vector_half(C_TYPE)) {
        WRITE_AS(halves, at, narrow(value));
        return;
    }
    if (narrows_to_bytes()) {
        store_bytes(at, value);
        return;
    }
    vec_parts parts = {value};
    KEEP_LOOP for (int lane = 0; lane < LANES; lane++) {
        write_result(at + lane * bytes_of(C_TYPE), parts.lanes[lane]);
    }
}

/* Writes an aligned vector without first reading its cache line. The rest of the line must follow
 * soon, and `store_fence` must come before another thread reads it. */
INLINE void store_non_temporal(char *at, vec value) {
#if HAS_AVX
    __asm__("vmovntps %1, %0" : "=m"(*(vec *)at) : "v"(value));
#else
    store(at, value);
#endif
}

INLINE void store_fence(void) {
#if HAS_AVX
    __asm__ volatile("sfence" ::: "memory");
#endif
}

/* Stores the first `count` lanes. They may be all only where vectors have 64 bytes. */
INLINE void store_first(char *at, vec value, int count) {
    if (is_vector_half(C_TYPE)) {
        store_first_halves(at, narrow(value), count);
        return;
    }
    vec_parts parts = {value};
    if (!is_native(C_TYPE)) {
        for (int lane = 0; lane < count; lane++)
            write_result(at + lane * bytes_of(C_TYPE), parts.lanes[lane]);
        return;
    }
#if HAS_AVX512
    uint16_t mask = (uint16_t)((1u << count * (SCALAR_BYTES / 4)) - 1);
    __builtin_ia32_storeups512_mask((float *)at, (floats)parts.whole, mask);
#else /* AVX2 has masked stores too, but AMD's cores before Zen 4 microcode them. */
    const char *from = (const char *)&parts;
    UNROLL for (int halvings = PARTIAL_IS_PLAIN ? 0 : 1; halvings <= 4; halvings++) {
        const int lanes = LANES >> halvings;
        if (count & lanes) {
            __builtin_memcpy(at, from, lanes * SCALAR_BYTES);
            at += lanes * SCALAR_BYTES, from += lanes * SCALAR_BYTES;
        }
    }
#endif
}

/* Stores adjacent lanes by one instruction: all of them, or with AVX-512 any number. */
INLINE void store_plain(char *at, vec value, int count) {
    if (PARTIAL_IS_PLAIN && is_native(C_TYPE)) store_first(at, value, count);
    else store(at, value);
}

INLINE vec load_plain(element_type type, const char *at, int count) {
    return PARTIAL_IS_PLAIN ? load_first(type, at, count) : load(type, at);
}

/* Loads a vector whose lanes from `split` on lie `gap` bytes from where they would. Only AVX-512
 * does it faster than a lane at a time. */
INLINE vec load_split(const char *at, int split, int64_t gap) {
    vec_parts parts = {load_first(SUM_TYPE, at, split)};
#if HAS_AVX512
    const uint16_t mask = (uint16_t)(~0u << split * (SCALAR_BYTES / 4));
    const float *rest = (const float *)((uintptr_t)at + gap);
    parts.whole = (vec)__builtin_ia32_loadups512_mask(rest, (floats)parts.whole, mask);
#else
    for (int lane = split; lane < LANES; lane++)
        parts.lanes[lane] = READ_AS(scalar, at + (gap + lane * SCALAR_BYTES));
#endif
    return parts.whole;
}

INLINE void store_after_split(char *at, vec value, int split, int64_t gap) {
#if HAS_AVX512
    const uint16_t mask = (uint16_t)(~0u << split * (SCALAR_BYTES / 4));
    __builtin_ia32_storeups512_mask((float *)((uintptr_t)at + gap), (floats)value, mask);
#else
    __builtin_memcpy(at + (gap + split * SCALAR_BYTES), (const scalar *)&value + split,
                     (LANES - split) * SCALAR_BYTES);
#endif
}

/* Writes `count` lanes to every other element. Only AVX-512 does it faster than `scatter`. */
INLINE void store_alternate(char *at, vec value, int count) {
#if HAS_AVX512
    const uint32_t evens = SCALAR_BYTES == 4 ? 0x55555555
        : SCALAR_BYTES == 8                  ? 0x33333333
                                             : 0x0f0f0f0f;
    const uint32_t mask = evens & ~0u >> (32 - count * (SCALAR_BYTES / 2));
    float *high = (float *)((uintptr_t)at + VECTOR_BYTES);
    __builtin_ia32_storeups512_mask((float *)at, (floats)SHUFFLE(value, value, TWICE_LOW),
                                    (uint16_t)mask);
    __builtin_ia32_storeups512_mask(high, (floats)SHUFFLE(value, value, TWICE_HIGH),
                                    (uint16_t)(mask >> 16));
#else
    const vec_parts parts = {value};
    for (int lane = 0; lane < count; lane++)
        write_result(at + 2 * lane * SCALAR_BYTES, parts.lanes[lane]);
#endif
}

/* Lanes past the last real one repeat its offset; storing backwards leaves the real value there. */
INLINE void scatter(char *at, const int64_t offsets[LANES], vec value) {
    const vec_parts parts = {value};
    const halves narrowed = narrow(value);
    UNROLL for (int lane = LANES - 1; lane >= 0; lane--) {
        if (is_vector_half(C_TYPE)) WRITE_AS(uint16_t, at + offsets[lane], narrowed[lane]);
        else write_result(at + offsets[lane], parts.lanes[lane]);
    }
}

INLINE void scatter_by_lane128(char *at, const int64_t offsets[LANES], vec value) {
    const vec_parts parts = {value};
    UNROLL for (int p = LANE128S - 1; p >= 0; p--) {
        WRITE_AS(lane128, at + offsets[p * PER_LANE128], parts.lane128s[p]);
    }
}

/* Adds up the lanes of each of PER_LANE128 vectors, and overwrites the vectors. */
INLINE void sum_lanes(vec vectors[PER_LANE128], scalar totals[PER_LANE128]) {
    transpose_lane128s(vectors);
    UNROLL for (int half = PER_LANE128 / 2; half > 0; half /= 2) {
        UNROLL for (int i = 0; i < half; i++) vectors[i] += vectors[i + half];
    }
    vec_parts parts = {vectors[0]};
    lane128 sum = parts.lane128s[0];
    UNROLL for (int p = 1; p < LANE128S; p++) sum += parts.lane128s[p];
    UNROLL for (int at = 0; at < PER_LANE128 * PARTS; at++) {
        totals[at / PARTS].part[at % PARTS] = sum[at];
    }
}

#if PARTS == 2
/* Conjugation is a mask for `flip_signs`, not a branch: with AVX-512, GCC 12 turns
 * `flag ? x * y : x` in a loop into a multiplication of the first lane alone. The mask is made of
 * integers, since -Ofast takes -0.0 for 0.0. */
INLINE words signs_of(bool real_part, bool imaginary_part) {
    enum { PER_PART = REAL_BYTES / 4 };
    words real_signs, imaginary_signs;
    UNROLL for (int word = 0; word < VECTOR_BYTES / 4; word++) {
        real_signs[word] = word % (2 * PER_PART) == PER_PART - 1 ? INT32_MIN : 0;
        imaginary_signs[word] = word % (2 * PER_PART) == 2 * PER_PART - 1 ? INT32_MIN : 0;
    }
    return (real_signs & -(int32_t)real_part) | (imaginary_signs & -(int32_t)imaginary_part);
}

INLINE vec flip_signs(vec x, words signs) { return (vec)((words)x ^ signs); }
INLINE vec times_i(vec x) { return SHUFFLE(x, x, SWAP_PARTS) * splat((scalar){{-1, 1}}); }

INLINE vec repeat_part(vec x, const int part) {
    return part ? SHUFFLE(x, x, IMAGINARY_PARTS) : SHUFFLE(x, x, REAL_PARTS);
}

INLINE vec multiply_add(vec x, vec y, vec sum) {
    return sum + x * repeat_part(y, 0) + times_i(x) * repeat_part(y, 1);
}

/* A real factor skips the cross terms, where 0 * inf would make a NaN. */
INLINE vec scale(vec x, scalar factor) {
    return factor.part[1] == 0 ? x * factor.part[0]
                               : x * factor.part[0] + times_i(x) * factor.part[1];
}
#else
INLINE words signs_of(bool real_part, bool imaginary_part) {
    return (void)real_part, (void)imaginary_part, (words){0};
}
INLINE vec repeat_part(vec x, const int part) { return (void)part, x; }
INLINE vec flip_signs(vec x, words signs) { return (void)signs, x; }
INLINE vec multiply_add(vec x, vec y, vec sum) { return sum + x * y; }
INLINE vec scale(vec x, scalar factor) { return x * factor.part[0]; }
#endif
