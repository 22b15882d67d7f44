/* The primitives that only Hopper (sm_90a) has. */

#if defined(__CUDA_ARCH__) && !defined(__CUDA_ARCH_FEAT_SM90_ALL)
#error "These kernels are for sm_90a alone: build with -gencode=arch=compute_90a,code=sm_90a"
#endif

/* A CUtensorMap tells TMA how to find a box of a tensor, and how to swizzle it. */
struct alignas(64) TensorMap {
    char bytes[128];
};

/* An mbarrier completes a phase when enough threads have arrived and all expected bytes have
 * landed. */
struct Barrier {
    unsigned long long state;
};

DEVICE void init_barrier(Barrier *barrier, int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)),
                 "r"(arrivals)
                 : "memory");
}

DEVICE void arrive(Barrier *barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier))
                 : "memory");
}

DEVICE void arrive_expecting(Barrier *barrier, int bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
        "r"(bytes)
        : "memory");
}

/* Waits for the phase of this parity. A new barrier counts as having completed an odd one. */
DEVICE void wait_for_phase(Barrier *barrier, int parity) {
    asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], "
                 "%1; @!done bra again; }" ::"r"(shared_address(barrier)),
                 "r"(parity)
                 : "memory");
}

/* Lets the tensor cores and TMA see what this thread wrote to shared memory. */
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

/* Waits at a named barrier among THREADS threads. Barrier 0 is the whole block's. */
template <int THREADS> DEVICE void sync_named(int id) {
    asm volatile("bar.sync %0, %1;" ::"r"(id), "n"(THREADS) : "memory");
}

/* A warpgroup gives up registers, or takes those that others gave up. */
template <int COUNT> DEVICE void shrink_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT> DEVICE void grow_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

/* Starts copying the box at these coordinates. What lies outside the tensor arrives as zeros. */
DEVICE void tma_load(void *to, const TensorMap *map, const int (&at)[5], Barrier *barrier) {
    asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%0], [%1, {%3, %4, %5, %6, %7}], [%2];" ::"r"(shared_address(to)),
                 "l"(map), "r"(shared_address(barrier)), "r"(at[0]), "r"(at[1]), "r"(at[2]),
                 "r"(at[3]), "r"(at[4])
                 : "memory");
}

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING> DEVICE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

/* Keeps the compiler from moving a use of a sum above the wait for it. */
DEVICE void fence_operand(float &sum) { asm volatile("" : "+f"(sum)::"memory"); }

/* clang-format off */
#define NAMES_64 \
    "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
    "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_128 NAMES_64 ", " \
    "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
    "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define NAMES_192 NAMES_128 ", " \
    "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, " \
    "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define NAMES_256 NAMES_192 ", " \
    "%96, %97, %98, %99, %100, %101, %102, %103, " \
    "%104, %105, %106, %107, %108, %109, %110, %111, " \
    "%112, %113, %114, %115, %116, %117, %118, %119, " \
    "%120, %121, %122, %123, %124, %125, %126, %127"
#define SUMS_8(at) \
    "+f"(sums[0][at]), "+f"(sums[0][at + 1]), "+f"(sums[1][at]), "+f"(sums[1][at + 1])
#define SUMS_32(at) SUMS_8(at), SUMS_8(at + 2), SUMS_8(at + 4), SUMS_8(at + 6)
#define SUMS_64 SUMS_32(0), SUMS_32(8)
#define SUMS_128 SUMS_64, SUMS_32(16), SUMS_32(24)
#define SUMS_192 SUMS_128, SUMS_32(32), SUMS_32(40)
#define SUMS_256 SUMS_192, SUMS_32(48), SUMS_32(56)
#define WGMMA(form, names, descriptors, adds_name, transposes, ...) \
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, " adds_name ", 0; " \
                 "wgmma.mma_async.sync.aligned.m64n" form " {" names "}, " \
                 descriptors ", adds, 1, 1, " transposes "; }" \
                 : __VA_ARGS__ \
                 : "l"(a), "l"(b), "r"(adds), "n"(A_TRANSPOSED), "n"(B_TRANSPOSED))
#define WGMMA_64(types) WGMMA("64" types, NAMES_64, "%32, %33", "%34", "%35, %36", SUMS_64)
#define WGMMA_128(types) WGMMA("128" types, NAMES_128, "%64, %65", "%66", "%67, %68", SUMS_128)
#define WGMMA_192(types) WGMMA("192" types, NAMES_192, "%96, %97", "%98", "%99, %100", SUMS_192)
#define WGMMA_256(types) WGMMA("256" types, NAMES_256, "%128, %129", "%130", "%131, %132", SUMS_256)
/* clang-format on */

/* A warpgroup starts a 64 x 16 by 16 x WIDTH product of the matrices in shared memory that `a` and
 * `b` describe. Each warp has 16 rows of the sums, laid out as mma's are. */
template <int WIDTH, int A_TRANSPOSED, int B_TRANSPOSED>
DEVICE void wgmma(Half, float (&sums)[2][WIDTH / 4], unsigned long long a, unsigned long long b,
                  int adds) {
    if constexpr (WIDTH == 64) WGMMA_64("k16.f32.f16.f16");
    if constexpr (WIDTH == 128) WGMMA_128("k16.f32.f16.f16");
    if constexpr (WIDTH == 192) WGMMA_192("k16.f32.f16.f16");
    if constexpr (WIDTH == 256) WGMMA_256("k16.f32.f16.f16");
}
template <int WIDTH, int A_TRANSPOSED, int B_TRANSPOSED>
DEVICE void wgmma(BFloat16, float (&sums)[2][WIDTH / 4], unsigned long long a, unsigned long long b,
                  int adds) {
    if constexpr (WIDTH == 64) WGMMA_64("k16.f32.bf16.bf16");
    if constexpr (WIDTH == 128) WGMMA_128("k16.f32.bf16.bf16");
    if constexpr (WIDTH == 192) WGMMA_192("k16.f32.bf16.bf16");
    if constexpr (WIDTH == 256) WGMMA_256("k16.f32.bf16.bf16");
}
