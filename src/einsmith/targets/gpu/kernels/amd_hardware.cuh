/* The hardware's primitives, on AMD's CDNA chips. They are Clang's builtins, so they need none of
 * ROCm's headers. No other file names a builtin of the chip, so the kernels also run on a CPU,
 * against emulations of these functions. */

#ifndef __device__
#define __device__ __attribute__((device))
#define __global__ __attribute__((global))
#endif
#ifndef __grid_constant__
#define __grid_constant__
#endif
#define DEVICE __device__ inline __attribute__((always_inline))
#define PRAGMA(text) _Pragma(#text)
#define UNROLL PRAGMA(unroll)
#define UNROLL_BY(count) PRAGMA(unroll count)
#define KEEP_LOOP PRAGMA(nounroll)

/* Asking for a number of resident blocks would only make the compiler spill. */
#define LAUNCH_BOUNDS(threads, blocks)                                                             \
    __attribute__((amdgpu_flat_work_group_size(threads, threads)))

struct Half {
    unsigned short bits;
};
struct BFloat16 {
    unsigned short bits;
};

/* Vectors move as aligned words. Clang would copy a struct of them by way of memory. */
template <int BYTES> struct BitsOf {
    struct Type {
        unsigned __attribute__((vector_size(16))) parts[BYTES / 16];
    };
};
#define BITS_OF(bytes, ...)                                                                        \
    template <> struct BitsOf<bytes> {                                                             \
        using Type = __VA_ARGS__;                                                                  \
    }
BITS_OF(1, unsigned char);
BITS_OF(2, unsigned short);
BITS_OF(4, unsigned);
BITS_OF(8, unsigned __attribute__((vector_size(8))));
BITS_OF(16, unsigned __attribute__((vector_size(16))));
#undef BITS_OF
template <int BYTES> using Bits = typename BitsOf<BYTES>::Type;

DEVICE int thread_index() { return __builtin_amdgcn_workitem_id_x(); }
DEVICE int block_index() { return __builtin_amdgcn_workgroup_id_x(); }

DEVICE void sync_block() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
    __builtin_amdgcn_s_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

/* Returns the LDS. Its size is in the code object, where the compiler checks it and plans registers
 * by it. */
template <int BYTES> DEVICE char *fixed_shared_memory() {
    static __attribute__((shared, aligned(16))) char memory[BYTES];
    return memory;
}

DEVICE void memcpy(void *to, const void *from, unsigned long bytes) {
    __builtin_memcpy(to, from, bytes);
}

DEVICE unsigned multiply_high(unsigned x, unsigned y) { return (unsigned long long)x * y >> 32; }

/* Returns the low word of `high:low >> bits`, for fewer than 32 bits. */
DEVICE unsigned funnel_shift(unsigned low, unsigned high, int bits) {
    return ((unsigned long long)high << 32 | low) >> (bits & 31);
}

/* A branch around a load would make it wait for the loads before. */
__device__ Bits<16> sixteen_zeros = {};

template <class T> DEVICE T load_or_zero(bool exists, const T *global) {
    using InGlobal = const __attribute__((address_space(1))) T *;
    return *(InGlobal)(exists ? global : (const T *)&sixteen_zeros);
}

/* Reads 16 aligned bytes of an operand. */
DEVICE void read_aligned(const void *at, unsigned (&words)[4]) {
    const Bits<16> read = *(const __attribute__((address_space(1))) Bits<16> *)at;
    UNROLL for (int i = 0; i < 4; i++) words[i] = read[i];
}

DEVICE float widen(Half x) { return __builtin_bit_cast(_Float16, x); }
DEVICE float widen(BFloat16 x) { return __builtin_bit_cast(float, (unsigned)x.bits << 16); }

/* Rounds two floats to the first argument's type, and packs them in one word. */
DEVICE unsigned round_pair(Half, float low, float high) {
    using Pair = _Float16 __attribute__((vector_size(4)));
    return __builtin_bit_cast(unsigned, Pair{(_Float16)low, (_Float16)high});
}

DEVICE unsigned round_pair(BFloat16, float low, float high) {
    const auto rounded = [](float x) {
        const unsigned bits = __builtin_bit_cast(unsigned, x);
        return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    };
    return rounded(low) | rounded(high) << 16;
}

/* What helps NVIDIA's compiler or its asynchronous copies has nothing to do here. */
DEVICE void keep_branch() {}
DEVICE void commit_copies() {}
DEVICE unsigned opaque(unsigned x) { return x; }
template <int PENDING> DEVICE void wait_for_copies() {}
template <class T> DEVICE T *as_base(T *global) { return global; }
template <class T> DEVICE T read_together(const T *at) { return *at; }
template <int BYTES> __device__ void copy_async(void *to, const void *from, int wanted);
__device__ unsigned permute_bytes(unsigned low, unsigned high, unsigned selectors);
template <bool TRANSPOSES, class To> __device__ void ldmatrix(const void *row, To &to);
