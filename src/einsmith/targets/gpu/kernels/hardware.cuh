/* The hardware's primitives. No other file has PTX or names a CUDA built-in, so the kernels also
 * run on a CPU, against emulations of these functions. See the PTX ISA for each instruction. */

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define PRAGMA(text) _Pragma(#text)
#define UNROLL_BY(count) PRAGMA(unroll(count))
#define KEEP_LOOP UNROLL_BY(1)
#define LAUNCH_BOUNDS(threads, blocks) __launch_bounds__(threads, blocks)

struct Half {
    unsigned short bits;
};
struct BFloat16 {
    unsigned short bits;
};

/* Vectors move as aligned words, which the compiler does not split into elements. */
template <int BYTES> struct alignas(BYTES < 16 ? BYTES : 16) Bits {
    unsigned words[BYTES / 4];
};
template <> struct Bits<2> {
    unsigned short word;
};
template <> struct Bits<1> {
    unsigned char word;
};

DEVICE int thread_index() { return threadIdx.x; }
DEVICE int block_index() { return blockIdx.x; }
DEVICE int block_count() { return gridDim.x; }
DEVICE void sync_block() { __syncthreads(); }

/* Keeps the assembler from turning a branch into predicates, whose instructions issue either way.
 */
DEVICE void keep_branch() { __syncwarp(); }

DEVICE unsigned multiply_high(unsigned x, unsigned y) { return __umulhi(x, y); }

/* Returns the low word of `high:low >> bits`, for fewer than 32 bits. */
DEVICE unsigned funnel_shift(unsigned low, unsigned high, int bits) {
    return __funnelshift_r(low, high, bits);
}

/* Returns four of the eight bytes of `high:low`. Each hexadecimal digit selects one. */
DEVICE unsigned permute_bytes(unsigned low, unsigned high, unsigned selectors) {
    return __byte_perm(low, high, selectors);
}

/* Returns the word that another lane gives. Every lane of the warp must ask. */
DEVICE unsigned shuffle(unsigned word, int lane) { return __shfl_sync(~0u, word, lane); }

DEVICE char *shared_memory() {
    extern __shared__ __align__(16) char memory[];
    return memory;
}

DEVICE unsigned shared_address(const void *at) { return (unsigned)__cvta_generic_to_shared(at); }

/* Hides how a pointer was made, so that each offset from it costs one instruction and not four. */
template <class T> DEVICE T *as_base(T *global) {
    asm("" : "+l"(global));
    __builtin_assume(__isGlobal(global));
    return global;
}

/* Returns its argument, but keeps the compiler from moving what depends on it out of a loop. */
DEVICE unsigned opaque(unsigned x) {
    asm volatile("" : "+r"(x));
    return x;
}

/* Reads shared memory with the whole warp at once. There must be no bank conflict. */
template <class T> DEVICE T read_together(const T *at) { return *at; }

template <class T> DEVICE T load_or_zero(bool exists, const T *global) {
    return exists ? T(*global) : T{};
}

/* Reads 16 aligned bytes of an operand. */
DEVICE void read_aligned(const void *at, unsigned (&words)[4]) {
    const uint4 read = __ldg((const uint4 *)at);
    words[0] = read.x, words[1] = read.y, words[2] = read.z, words[3] = read.w;
}

DEVICE float widen(BFloat16 x) { return __uint_as_float((unsigned)x.bits << 16); }

DEVICE float widen(Half x) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
    return wide;
}

/* Rounds two floats to the first argument's type, and packs them in one word. */
DEVICE unsigned round_pair(Half, float low, float high) {
    unsigned pair;
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
#else
    asm("{ .reg .f16 x, y; cvt.rn.f16.f32 x, %1; cvt.rn.f16.f32 y, %2; mov.b32 %0, {x, y}; }"
        : "=r"(pair)
        : "f"(low), "f"(high));
#endif
    return pair;
}

DEVICE unsigned round_pair(BFloat16, float low, float high) {
#if __CUDA_ARCH__ >= 800
    unsigned pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
#else
    const unsigned x = __float_as_uint(low), y = __float_as_uint(high);
    return (low != low ? 0x7fff : (x + 0x7fff + (x >> 16 & 1)) >> 16)
        | (high != high ? 0x7fff : (y + 0x7fff + (y >> 16 & 1)) >> 16) << 16;
#endif
}

/* Starts copying 4, 8 or 16 aligned bytes to shared memory: `wanted` of them, and then zeros. */
template <int BYTES> DEVICE void copy_async(void *to, const void *from, int wanted = BYTES) {
#if __CUDA_ARCH__ >= 800
    if constexpr (BYTES == 16) {
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
                     "l"(from), "r"(wanted));
    } else {
        asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared_address(to)),
                     "l"(from), "n"(BYTES), "r"(wanted));
    }
#endif
}

/* Closes a group of copies. */
DEVICE void commit_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.commit_group;");
#endif
}

/* Waits until at most PENDING of this thread's groups are unfinished. */
template <int PENDING> DEVICE void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
}

#define LDMATRIX_4(how)                                                                            \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];"         \
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])                              \
                 : "r"(shared_address(row)))
#define LDMATRIX_2(how)                                                                            \
    asm volatile("ldmatrix.sync.aligned.m8n8.x2" how ".shared.b16 {%0, %1}, [%2];"                 \
                 : "=r"(to[0]), "=r"(to[1])                                                        \
                 : "r"(shared_address(row)))

/* Loads 8 x 8 matrices of 16-bit values. Lane l points at row l % 8 of matrix l / 8, and receives
 * of each matrix, or of its transpose, row l / 4 at columns 2 * (l % 4) and the next. */
template <bool TRANSPOSES, int COUNT> DEVICE void ldmatrix(const void *row, unsigned (&to)[COUNT]) {
    if constexpr (COUNT == 4 && TRANSPOSES) LDMATRIX_4(".trans");
    else if constexpr (COUNT == 4) LDMATRIX_4("");
    else if constexpr (TRANSPOSES) LDMATRIX_2(".trans");
    else LDMATRIX_2("");
}

/* The matrix instructions add a 16 x K by K x 8 product to sums that a warp holds. With g = lane /
 * 4 and t = lane % 4, a lane has:
 *
 *   sums   rows g and g + 8, each at columns 2t and 2t + 1
 *   a      rows g and g + 8 in the first half of K, then both in the second half
 *   b      column g in the first half of K, then in the second
 *
 * Within a half it has element t, or for narrow types the t-th word of elements. */
#define MMA(form, sum, operand)                                                                    \
    asm("mma.sync.aligned." form " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "                 \
        "{%0, %1, %2, %3};"                                                                        \
        : sum(sums[0]), sum(sums[1]), sum(sums[2]), sum(sums[3])                                   \
        : operand(a[0]), operand(a[1]), operand(a[2]), operand(a[3]), operand(b[0]),               \
          operand(b[1]))

DEVICE void mma_f64(double (&sums)[4], const double (&a)[4], const double (&b)[2]) {
#if __CUDA_ARCH__ >= 900
    MMA("m16n8k8.row.col.f64.f64.f64.f64", "+d", "d");
#elif __CUDA_ARCH__ >= 800
    UNROLL for (int i = 0; i < 4; i++) {
        asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
            : "+d"(sums[i % 2 * 2]), "+d"(sums[i % 2 * 2 + 1])
            : "d"(a[i]), "d"(b[i / 2]));
    }
#endif
}

DEVICE void mma(Half, float (&sums)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
    MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f", "r");
}

DEVICE void mma(BFloat16, float (&sums)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
    MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f", "r");
}

template <class Byte> constexpr bool is_signed = Byte(-1) < Byte(1);

/* The first two arguments give the operands' types. The sums wrap around. */
template <class OfA, class OfB>
DEVICE void mma_8_bit(OfA, OfB, int (&sums)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
    if constexpr (is_signed<OfA> && is_signed<OfB>)
        MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r", "r");
    else if constexpr (is_signed<OfA>) MMA("m16n8k32.row.col.s32.s8.u8.s32", "+r", "r");
    else if constexpr (is_signed<OfB>) MMA("m16n8k32.row.col.s32.u8.s8.s32", "+r", "r");
    else MMA("m16n8k32.row.col.s32.u8.u8.s32", "+r", "r");
}

#define AS_WORD(x) "r"(__float_as_uint(x))

/* The operands must have been through round_to_tf32. */
DEVICE void mma_tf32(float (&sums)[4], const float (&a)[4], const float (&b)[2]) {
    MMA("m16n8k8.row.col.f32.tf32.tf32.f32", "+f", AS_WORD);
}

DEVICE float round_to_tf32(float x) {
    unsigned bits;
#if __CUDA_ARCH__ >= 900 /* This takes one instruction rather than two, and differs only in ties.  \
                          */
    asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
#else
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
#endif
    return __uint_as_float(bits);
}
