/* The tile for Intel's AMX, each of whose eight registers holds 16 vectors.
 *
 * Sixteen steps of a panel of B fill a register as they lie. A register of A has a vector for each
 * row, so A's panel is transposed, 16 steps at a time. Registers 0 to 3 have the sums, 4 and 5
 * have A, and 6 and 7 have B.
 */

#if HAS_INSTRUCTION
#define CLEAR(t) __asm__ volatile("tilezero %%tmm" #t::: "memory")
#define LOAD(t, at) __asm__ volatile("tileloadd (%0,%1), %%tmm" #t : : "r"(at), "r"(64L) : "memory")
#define STORE(t, at)                                                                               \
    __asm__ volatile("tilestored %%tmm" #t ", (%0,%1)" : : "r"(at), "r"(64L) : "memory")
#define MULTIPLY(t, a, b) __asm__ volatile(INSTRUCTION " %%tmm" #b ", %%tmm" #a ", %%tmm" #t::)

/* Another library may have left the registers in other shapes. */
INLINE void claim_registers(void) {
    static const struct {
        uint8_t palette, start_row, reserved[14];
        uint16_t row_bytes[16];
        uint8_t rows[16];
    } shapes = {1, 0, {0}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    __asm__ volatile("ldtilecfg %0" : : "m"(shapes));
}

/* Linux saves a thread's registers at each switch unless they are released. */
INLINE void release_registers(void) { __asm__ volatile("tilerelease" ::: "memory"); }
#else
static _Thread_local vec registers[8][LANES];

/* This is what the instruction means. */
NOINLINE void multiply_registers(vec sums[], const vec a[], const vec b[]) {
    for (int row = 0; row < LANES; row++) {
        for (int k = 0; k < LANES; k++)
            sums[row] =
                plain_accumulate(sums[row], splat_lane((const char *)&a[row] + 4 * k), b[k]);
    }
}

#define CLEAR(t) __builtin_memset(registers[t], 0, sizeof registers[t])
#define LOAD(t, at) __builtin_memcpy(registers[t], at, sizeof registers[t])
#define STORE(t, at) __builtin_memcpy(at, registers[t], sizeof registers[t])
#define MULTIPLY(t, a, b) multiply_registers(registers[t], registers[a], registers[b])

INLINE void claim_registers(void) {}
INLINE void release_registers(void) {}
#endif

INLINE void multiply_tile(const int mr, const int nv, product *job, const vec *a,
                          int64_t first_vector, vec tile[][MAX_NV][LANES]) {
    const int64_t a_pitch = job->a_pitch, b_pitch = job->b_pitch, kc = job->kc;
    const vec *b = panel_of_b(job, first_vector);
    CLEAR(0);
    if (nv > 1) CLEAR(1);
    if (mr > 1) CLEAR(2);
    if (mr > 1 && nv > 1) CLEAR(3);
    for (int64_t k = 0; k < kc; k += LANES) {
        if (k % STEPS_PER_BURST == 0) prefetch_some(&job->ahead);
        LOAD(4, a + k);
        LOAD(6, b + k);
        MULTIPLY(0, 4, 6);
        if (nv > 1) LOAD(7, b + b_pitch + k);
        if (nv > 1) MULTIPLY(1, 4, 7);
        if (mr > 1) LOAD(5, a + a_pitch + k);
        if (mr > 1) MULTIPLY(2, 5, 6);
        if (mr > 1 && nv > 1) MULTIPLY(3, 5, 7);
    }
    STORE(0, tile[0][0]);
    if (nv > 1) STORE(1, tile[0][1]);
    if (mr > 1) STORE(2, tile[1][0]);
    if (mr > 1 && nv > 1) STORE(3, tile[1][1]);
}

#include "kernels/tiles/whole_vectors.h"
