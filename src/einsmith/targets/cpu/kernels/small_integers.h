/* Widens booleans and integers of 8 or 16 bits, and narrows to bytes, a vector at a time. */
#include "kernels/halves.h"

typedef uint8_t quarters __attribute__((vector_size(VECTOR_BYTES / 4)));

INLINE bool is_small_integer(element_type type) {
    const bool is_byte = type == BOOL || type == INT8 || type == UINT8;
    return SCALAR_BYTES == 4 && (is_byte || type == INT16 || type == UINT16);
}

/* Loads an element of one or two bytes into the low bits of each 32-bit lane.
 * GCC 12 would convert bytes one by one. */
INLINE words load_into_words(const int64_t element_bytes, const char *at) {
    words loaded;
    if (element_bytes == 2) {
        const halves narrowed = READ_AS(halves, at);
        loaded = CONVERT_LANES(narrowed, words);
#if HAS_AVX
        __asm__("vpmovzxwd %1, %0" : "=v"(loaded) : "vm"(narrowed));
#endif
    } else {
        loaded = CONVERT_LANES(CONVERT_LANES(READ_AS(quarters, at), halves), words);
#if HAS_AVX
        __asm__("vpmovzxbd %1, %0" : "=v"(loaded) : "m"(*(const char (*)[VECTOR_BYTES / 4]) at));
#endif
    }
    return loaded;
}

INLINE vec widen_small_integers(element_type type, const char *at) {
    const int unused_bits = (32 - 8 * (int)bytes_of(type)) & 31;
    words loaded = load_into_words(bytes_of(type), at);
    if (type == INT8 || type == INT16)
        loaded = (words)((bit_words)loaded << unused_bits) >> unused_bits;
    if (type == BOOL) loaded = (loaded + 255) >> 8;
    return SUM_TYPE == FLOAT32 ? (vec)CONVERT_LANES(loaded, floats) : (vec)loaded;
}

INLINE bool narrows_to_bytes(void) {
    return HAS_AVX && (C_TYPE == BOOL || C_TYPE == INT8 || C_TYPE == UINT8);
}

/* Stores each lane's lowest byte, or for booleans whether it is not zero. */
INLINE void store_bytes(char *at, vec value) {
    words wide = C_TYPE == BOOL ? -(words)(value != 0) : (words)value;
#if HAS_AVX512
    __asm__("vpmovdb %1, %0" : "=m"(*(char (*)[16])at) : "v"(wide));
#elif HAS_AVX
    __asm__("vpshufb %1, %0, %0" : "+x"(wide) : "x"((words){0x0c080400, 0, 0, 0, 0x0c080400}));
    __asm__("vpermd %0, %1, %0" : "+x"(wide) : "x"((words){0, 4}));
    WRITE_AS(int64_t, at, ((long_words)wide)[0]);
#endif
    (void)at, (void)wide;
}
