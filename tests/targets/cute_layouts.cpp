/* Compares the emulator's primitives, and Hopper's kernel, with the layouts that CuTe declares.
 *
 * test_gpu_cute.py writes kernels.h, which has real kernels, and defines KERNELS as their list. */
#include <cstddef>
#include <cstdio>
#include <random>

#include "block.h"
#include "kernels.h"

/* CuTe then makes its descriptors on the host. */
#define CUTE_CVTA_GENERIC_TO_SHARED_ACTIVATED 1
inline size_t __cvta_generic_to_shared(const void *at) { return shared_address(at); }
#undef __device__
#undef __global__
#undef __grid_constant__
#include <cute/atom/copy_traits_sm75.hpp>
#include <cute/atom/mma_traits_sm80.hpp>
#include <cute/atom/mma_traits_sm90.hpp>
#include <cute/atom/mma_traits_sm90_gmma.hpp>

namespace {

using cute::Int;
using cute::SM90::GMMA::Major;
namespace gmma = cute::SM90::GMMA;

long comparisons;
void require(bool holds, const char *what) { holds ? void(comparisons++) : fail(what); }

void run(const char *name, int threads, void (*check)()) {
    std::printf("%s: ", name), std::fflush(stdout);
    comparisons = 0;
    run_grid([](void **x) { ((void (*)()) * x)(); }, (void **)&check, 1, threads, 200 << 10);
    std::printf("%ld\n", comparisons);
}

/* Returns an element of a matrix of small numbers with no pattern. Unsigned ones pass 127. */
template <class T> int number(int matrix, int row, int k) {
    const int draw = (matrix * 65536u + row * 256 + k) * 2654435761u * (row + k * k + 3) >> 24;
    return is_same<T, unsigned char> ? draw : draw % 15 - 7;
}

template <class OfA, class OfB> int product(int row, int column, int first_k, int end_k) {
    int sum = 0;
    for (int k = first_k; k < end_k; k++) sum += number<OfA>(A, row, k) * number<OfB>(B, column, k);
    return sum;
}

/* Returns a thread's registers. CuTe numbers a matrix's elements down its ROWS rows first. */
template <class Register, class T, int ROWS, class Layout> auto fragment(int matrix, Layout layout) {
    constexpr int COUNT = cute::size<1>(Layout{});
    Vector<T, COUNT> values;
    for (int v = 0; v < COUNT; v++) {
        const int at = layout(thread_index(), v);
        values.at[v] = convert<T>((double)number<T>(matrix, at % ROWS, at / ROWS));
    }
    return reinterpret<Vector<Register, sizeof values / sizeof(Register)>>(values);
}

template <class Atom, class OfA, class OfB = OfA> void check_mma() {
    using Traits = cute::MMA_Traits<Atom>;
    using Register = Either<sizeof(OfA) < 4, unsigned, OfA>;
    const auto a = fragment<Register, OfA, 16>(A, typename Traits::ALayout{});
    const auto b = fragment<Register, OfB, 8>(B, typename Traits::BLayout{});
    Either<sizeof(OfA) == 1, int, Either<sizeof(OfA) == 8, double, float>> sums[4] = {};
    if constexpr (sizeof(OfA) == 1) mma_8_bit(OfA{}, OfB{}, sums, a.at, b.at);
    if constexpr (sizeof(OfA) == 2) mma(OfA{}, sums, a.at, b.at);
    if constexpr (sizeof(OfA) == 4) mma_tf32(sums, a.at, b.at);
    if constexpr (sizeof(OfA) == 8) mma_f64(sums, a.at, b.at);
    for (int v = 0; v < 4; v++) {
        const int at = typename Traits::CLayout{}(thread_index(), v);
        const int depth = cute::get<2>(typename Traits::Shape_MNK{});
        require(sums[v] == product<OfA, OfB>(at % 16, at / 16, 0, depth), "mma's fragments");
    }
}

/* On sm_80, mma_f64 is four of these, each with a quarter of the first operand. */
void check_quarters() {
    using Part = cute::MMA_Traits<cute::SM80_8x8x4_F64F64F64F64_TN>;
    using Whole = cute::MMA_Traits<cute::SM90_16x8x8_F64F64F64F64_TN>;
    for (int lane = thread_index(), i = 0; i < 4; i++) {
        const int a = Part::ALayout{}(lane, 0), b = Part::BLayout{}(lane, 0);
        require(Whole::ALayout{}(lane, i) == i % 2 * 8 + a % 8 + (i / 2 * 4 + a / 8) * 16, "A");
        require(Whole::BLayout{}(lane, i / 2) == i / 2 * 32 + b, "B");
        const int c = Part::CLayout{}(lane, i % 2);
        require(Whole::CLayout{}(lane, i) == i / 2 * 8 + c % 8 + c / 8 * 16, "C");
    }
}

/* CuTe's layouts of a copy count bits. */
template <class Atom, bool TRANSPOSES, int COUNT> void check_ldmatrix() {
    using Traits = cute::Copy_Traits<Atom>;
    const int lane = thread_index();
    unsigned short *memory = (unsigned short *)shared_memory();
    for (int i = lane; i < 256; i += 32) memory[i] = i;
    sync_block();
    unsigned words[COUNT];
    ldmatrix<TRANSPOSES>(memory + typename Traits::SrcLayout{}(lane, 0) / 16, words);
    for (int v = 0; v < 2 * COUNT; v++) {
        const int wanted = typename Traits::DstLayout{}(lane, 16 * v) / 16;
        require((words[v / 2] >> v % 2 * 16 & 0xffff) == wanted, "ldmatrix's layout");
    }
}

/* Returns CuTe's view of an operand's tile, made of its atoms with the 128-byte swizzle. */
template <class Kernel, class Operand> auto tile_at(typename Kernel::Element *start) {
    using Bits = cute::uint_bit_t<8 * sizeof *start>;
    using Shape = cute::Shape<Int<Operand::ROWS>, Int<Kernel::TILE_K>>;
    using Atom = gmma::Layout_SW128_Atom<Bits, Operand::K_MAJOR ? Major::K : Major::MN>;
    const auto layout = cute::tile_to_shape(Atom{}, Shape{}, cute::Step<Int<2>, Int<1>>{});
    return cute::make_tensor(cute::make_smem_ptr((Bits *)start), layout);
}

/* Fills a tile through CuTe's view, and compares the kernel's offsets and descriptors with it. */
template <class Kernel, class Operand> void check_tile(typename Kernel::Element *stage) {
    using T = typename Operand::Type;
    auto *start = Kernel::template tile_in<Operand>(stage);
    /* CuTe swizzles the host's address, so it gets a tile that is aligned on the host. */
    alignas(1024) static char aligned[Operand::ROWS * 128];
    auto tile = tile_at<Kernel, Operand>((decltype(start))aligned);
    for (int row = 0; row < Operand::ROWS; row++) {
        for (int k = 0; k < Kernel::TILE_K; k++) {
            const int offset = (T *)&tile(row, k) - (T *)aligned;
            require(offset == Kernel::template offset_in_tile<Operand>(row, k), "the swizzle");
            ((T *)start)[offset] = convert<T>((double)number<T>(Operand::TENSOR, row, k));
        }
    }
    if constexpr (Operand::K_MAJOR || sizeof(T) == 2) {
        constexpr auto MAJOR = Operand::K_MAJOR ? Major::K : Major::MN;
        const auto slices = cute::zipped_divide(
            tile_at<Kernel, Operand>(start), cute::Shape<Int<Operand::ROWS>, Int<Kernel::SLICE_K>>{});
        for (int slice = 0; slice < Kernel::SLICES; slice++) {
            const uint64_t wanted = gmma::make_gmma_desc<MAJOR>(cute::tensor<0>(slices));
            const int bytes = slices.layout()(0, slice) * sizeof(T);
            require(Kernel::template describe<Operand>(start, slice) == wanted + bytes / 16,
                    "a descriptor");
        }
    }
}

/* The kernel's own code multiplies a stage that CuTe has laid out. */
template <class Kernel, class Atom> void check_wgmma() {
    using Traits = cute::MMA_Traits<Atom>;
    using OfA = typename Kernel::TypeOfA;
    using OfB = typename Kernel::TypeOfB;
    auto *stage = (typename Kernel::Element *)(shared_memory() + 1024 - FIRST_SHARED_ADDRESS);
    const int thread = thread_index(), first_row = Kernel::First::ROWS - 64;
    if (thread == 0) {
        check_tile<Kernel, typename Kernel::OperandA>(stage);
        check_tile<Kernel, typename Kernel::OperandB>(stage);
    }
    sync_block();
    typename Kernel::Sums sums;
    unsigned fragments[Kernel::SLICES][4];
    Kernel::start_products(stage, first_row, thread, 0, fragments, sums);
    wgmma_wait<0>();

    /* The kernel may reorder the rows that it holds in registers. */
    const auto row_of = [&](int row) {
        const int owner = row / 16 * 32 + row % 8 * 4, apart = Kernel::FIRST_IN_REGISTERS ? 1 : 8;
        return first_row + Kernel::own_row(owner) + row / 8 % 2 * apart;
    };
    if constexpr (Kernel::FIRST_IN_REGISTERS) {
        using T = typename Kernel::First::Type;
        for (int v = 0; v < 16 / sizeof(T); v++) {
            const int at = typename Traits::ALayout{}(thread, v);
            const int wanted = number<T>(Kernel::First::TENSOR, row_of(at % 64), at / 64);
            require(((const T *)fragments[0])[v] == wanted, "wgmma's fragment");
        }
    }
    static_assert(cute::size<1>(typename Traits::CLayout{}) == Kernel::WIDTH / 2);
    for (int v = 0; v < Kernel::WIDTH / 2; v++) {
        const int at = typename Traits::CLayout{}(thread, v);
        int row = row_of(at % 64), column = at / 64;
        if (Kernel::GIVES_B_FIRST) std::swap(row, column);
        require(sums[v / 2 % 2][v / 4 * 2 + v % 2] == product<OfA, OfB>(row, column, 0, Kernel::TILE_K),
                "wgmma's sums");
    }
}

} // namespace

#define MMA(atom, ...) run(#atom, 32, check_mma<cute::atom, __VA_ARGS__>)
#define LDMATRIX(atom, ...) run(#atom, 32, check_ldmatrix<cute::atom, __VA_ARGS__>)
#define WGMMA(kernel, ...) run(#__VA_ARGS__, 128, check_wgmma<kernel, gmma::__VA_ARGS__>);

int main() {
    MMA(SM90_16x8x8_F64F64F64F64_TN, double);
    run("SM80_8x8x4_F64F64F64F64_TN", 32, check_quarters);
    MMA(SM80_16x8x8_F32TF32TF32F32_TN, float);
    MMA(SM80_16x8x16_F32F16F16F32_TN, Half);
    MMA(SM80_16x8x16_F32BF16BF16F32_TN, BFloat16);
    MMA(SM80_16x8x32_S32S8S8S32_TN, signed char);
    MMA(SM80_16x8x32_S32S8U8S32_TN, signed char, unsigned char);
    MMA(SM80_16x8x32_S32U8S8S32_TN, unsigned char, signed char);
    MMA(SM80_16x8x32_S32U8U8S32_TN, unsigned char);
    LDMATRIX(SM75_U32x2_LDSM_N, false, 2);
    LDMATRIX(SM75_U32x4_LDSM_N, false, 4);
    LDMATRIX(SM75_U16x4_LDSM_T, true, 2);
    LDMATRIX(SM75_U16x8_LDSM_T, true, 4);
    KERNELS
}
