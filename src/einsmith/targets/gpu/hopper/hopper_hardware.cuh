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
DEVICE void fence_operand(int &sum) { asm volatile("" : "+r"(sum)::"memory"); }

/* Keeps the compiler from making a fragment after wgmma_fence. */
DEVICE void fence_fragment(unsigned &word) { asm volatile("" : "+r"(word)::"memory"); }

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
#define SUMS_8(as, at) \
    as(sums[0][at]), as(sums[0][at + 1]), as(sums[1][at]), as(sums[1][at + 1])
#define SUMS_32(as, at) SUMS_8(as, at), SUMS_8(as, at + 2), SUMS_8(as, at + 4), SUMS_8(as, at + 6)
#define SUMS_64(as) SUMS_32(as, 0), SUMS_32(as, 8)
#define SUMS_128(as) SUMS_64(as), SUMS_32(as, 16), SUMS_32(as, 24)
#define SUMS_192(as) SUMS_128(as), SUMS_32(as, 32), SUMS_32(as, 40)
#define SUMS_256(as) SUMS_192(as), SUMS_32(as, 48), SUMS_32(as, 56)

/* Each width tells a form the names of its sums, and of the six inputs that may follow them. */
#define WGMMA_64(form, types, tail, as) \
    form("64" types " {" NAMES_64, tail, "%32", "%33", "%34", "%35", "%36", "%37", SUMS_64(as))
#define WGMMA_128(form, types, tail, as) \
    form("128" types " {" NAMES_128, tail, "%64", "%65", "%66", "%67", "%68", "%69", SUMS_128(as))
#define WGMMA_192(form, types, tail, as) \
    form("192" types " {" NAMES_192, tail, "%96", "%97", "%98", "%99", "%100", "%101", SUMS_192(as))
#define WGMMA_256(form, types, tail, as) \
    form("256" types " {" NAMES_256, tail, "%128", "%129", "%130", "%131", "%132", "%133", \
         SUMS_256(as))
#define WGMMA(head, a, b, adds, tail) \
    "{ .reg .pred adds; setp.ne.b32 adds, " adds ", 0; " \
    "wgmma.mma_async.sync.aligned.m64n" head "}, " a ", " b ", adds" tail "; }"
#define TRANSPOSING(head, tail, x0, x1, x2, x3, x4, x5, ...) \
    asm volatile(WGMMA(head, x0, x1, x2, tail ", " x3 ", " x4) : __VA_ARGS__ \
                 : "l"(a), "l"(b), "r"(adds), "n"(A_TRANSPOSED), "n"(B_TRANSPOSED))
#define FROM_SHARED(head, tail, x0, x1, x2, x3, x4, x5, ...) \
    asm volatile(WGMMA(head, x0, x1, x2, tail) : __VA_ARGS__ : "l"(a), "l"(b), "r"(adds))
#define FROM_REGISTERS(head, tail, x0, x1, x2, x3, x4, x5, ...) \
    asm volatile(WGMMA(head, "{" x0 ", " x1 ", " x2 ", " x3 "}", x4, x5, tail) : __VA_ARGS__ \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(adds))
#define ON_BYTES(width, form) \
    do { \
        if constexpr (is_signed<OfA> && is_signed<OfB>) width(form, "k32.s32.s8.s8", "", "+r"); \
        else if constexpr (is_signed<OfA>) width(form, "k32.s32.s8.u8", "", "+r"); \
        else if constexpr (is_signed<OfB>) width(form, "k32.s32.u8.s8", "", "+r"); \
        else width(form, "k32.s32.u8.u8", "", "+r"); \
    } while (false)
/* clang-format on */

/* A warpgroup starts a 64 x K by K x WIDTH product, where K has 32 bytes. `b` describes a matrix in
 * shared memory. So does `a`, or it is a fragment in registers, which must not change until the
 * wait. Each warp has 16 rows of the fragment and of the sums, laid out as mma's are. */
template <int WIDTH, int A_TRANSPOSED, int B_TRANSPOSED>
DEVICE void wgmma(Half, float (&sums)[2][WIDTH / 4], unsigned long long a, unsigned long long b,
                  int adds) {
    if constexpr (WIDTH == 64) WGMMA_64(TRANSPOSING, "k16.f32.f16.f16", ", 1, 1", "+f");
    if constexpr (WIDTH == 128) WGMMA_128(TRANSPOSING, "k16.f32.f16.f16", ", 1, 1", "+f");
    if constexpr (WIDTH == 192) WGMMA_192(TRANSPOSING, "k16.f32.f16.f16", ", 1, 1", "+f");
    if constexpr (WIDTH == 256) WGMMA_256(TRANSPOSING, "k16.f32.f16.f16", ", 1, 1", "+f");
}
template <int WIDTH, int A_TRANSPOSED, int B_TRANSPOSED>
DEVICE void wgmma(BFloat16, float (&sums)[2][WIDTH / 4], unsigned long long a, unsigned long long b,
                  int adds) {
    if constexpr (WIDTH == 64) WGMMA_64(TRANSPOSING, "k16.f32.bf16.bf16", ", 1, 1", "+f");
    if constexpr (WIDTH == 128) WGMMA_128(TRANSPOSING, "k16.f32.bf16.bf16", ", 1, 1", "+f");
    if constexpr (WIDTH == 192) WGMMA_192(TRANSPOSING, "k16.f32.bf16.bf16", ", 1, 1", "+f");
    if constexpr (WIDTH == 256) WGMMA_256(TRANSPOSING, "k16.f32.bf16.bf16", ", 1, 1", "+f");
}

/* The operands must have been rounded to TF32. */
template <int WIDTH>
DEVICE void wgmma_tf32(float (&sums)[2][WIDTH / 4], unsigned long long a, unsigned long long b,
                       int adds) {
    if constexpr (WIDTH == 64) WGMMA_64(FROM_SHARED, "k8.f32.tf32.tf32", ", 1, 1", "+f");
    if constexpr (WIDTH == 128) WGMMA_128(FROM_SHARED, "k8.f32.tf32.tf32", ", 1, 1", "+f");
    if constexpr (WIDTH == 192) WGMMA_192(FROM_SHARED, "k8.f32.tf32.tf32", ", 1, 1", "+f");
    if constexpr (WIDTH == 256) WGMMA_256(FROM_SHARED, "k8.f32.tf32.tf32", ", 1, 1", "+f");
}
template <int WIDTH>
DEVICE void wgmma_tf32(float (&sums)[2][WIDTH / 4], const unsigned (&a)[4], unsigned long long b,
                       int adds) {
    if constexpr (WIDTH == 64) WGMMA_64(FROM_REGISTERS, "k8.f32.tf32.tf32", ", 1, 1", "+f");
    if constexpr (WIDTH == 128) WGMMA_128(FROM_REGISTERS, "k8.f32.tf32.tf32", ", 1, 1", "+f");
    if constexpr (WIDTH == 192) WGMMA_192(FROM_REGISTERS, "k8.f32.tf32.tf32", ", 1, 1", "+f");
    if constexpr (WIDTH == 256) WGMMA_256(FROM_REGISTERS, "k8.f32.tf32.tf32", ", 1, 1", "+f");
}

template <int WIDTH, class OfA, class OfB>
DEVICE void wgmma_8_bit(OfA, OfB, int (&sums)[2][WIDTH / 4], unsigned long long a,
                        unsigned long long b, int adds) {
    if constexpr (WIDTH == 64) ON_BYTES(WGMMA_64, FROM_SHARED);
    if constexpr (WIDTH == 128) ON_BYTES(WGMMA_128, FROM_SHARED);
    if constexpr (WIDTH == 192) ON_BYTES(WGMMA_192, FROM_SHARED);
    if constexpr (WIDTH == 256) ON_BYTES(WGMMA_256, FROM_SHARED);
}
template <int WIDTH, class OfA, class OfB>
DEVICE void wgmma_8_bit(OfA, OfB, int (&sums)[2][WIDTH / 4], const unsigned (&a)[4],
                        unsigned long long b, int adds) {
    if constexpr (WIDTH == 64) ON_BYTES(WGMMA_64, FROM_REGISTERS);
    if constexpr (WIDTH == 128) ON_BYTES(WGMMA_128, FROM_REGISTERS);
    if constexpr (WIDTH == 192) ON_BYTES(WGMMA_192, FROM_REGISTERS);
    if constexpr (WIDTH == 256) ON_BYTES(WGMMA_256, FROM_REGISTERS);
}
