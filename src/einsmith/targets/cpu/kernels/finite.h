/* Tests whether floats of any width are all finite. */
#include <stdbool.h>
#include <stdint.h>

/* `exponents` has the bits of each exponent in 8 bytes of them. Where those are all set, adding the
 * lowest carries into the sign's place. */
static inline bool es_all_finite(const void *floats, int64_t bytes, uint64_t exponents) {
    const uint64_t lowest = exponents & ~(exponents << 1), signs = exponents << 1 & ~exponents;
    const char *at = floats;
    uint64_t word, carries = 0;
    for (; bytes >= 64; bytes -= 64, at += 64) {
        for (int i = 0; i < 8; i++) {
            __builtin_memcpy(&word, at + 8 * i, 8);
            carries |= (word & exponents) + lowest;
        }
    }
    for (; bytes > 0; bytes -= 8, at += 8) {
        word = 0;
        __builtin_memcpy(&word, at, bytes < 8 ? bytes : 8);
        carries |= (word & exponents) + lowest;
    }
    return !(carries & signs);
}
