/* Stands in for kernels/hardware.cuh and hopper/hopper_hardware.cuh. primitives.cpp has the meanings.
 */
#pragma once
#include <math.h>
#include <string.h>

#define __device__
#define __global__
#define __grid_constant__
#define LAUNCH_BOUNDS(...)
#define DEVICE inline
#define UNROLL
#define UNROLL_BY(count)
#define KEEP_LOOP

struct Half {
    unsigned short bits;
};
struct BFloat16 {
    unsigned short bits;
};
struct alignas(64) TensorMap {
    char bytes[128];
};
struct Barrier {
    unsigned long long state;
};

template <int BYTES> struct alignas(BYTES < 16 ? BYTES : 16) Bits {
    unsigned words[BYTES / 4];
};
template <> struct Bits<2> {
    unsigned short word;
};
template <> struct Bits<1> {
    unsigned char word;
};

int thread_index();
int block_index();
int block_count();
void sync_block();
unsigned multiply_high(unsigned x, unsigned y);
unsigned funnel_shift(unsigned low, unsigned high, int bits);
unsigned permute_bytes(unsigned low, unsigned high, unsigned selectors);
unsigned shuffle(unsigned word, int lane);
char *shared_memory();
unsigned shared_address(const void *at);
void read_aligned(const void *at, unsigned (&words)[4]);
float widen(Half x);
float widen(BFloat16 x);
unsigned round_pair(Half, float low, float high);
unsigned round_pair(BFloat16, float low, float high);
float round_to_tf32(float x);
void commit_copies();
void mma_f64(double (&sums)[4], const double (&a)[4], const double (&b)[2]);
void mma_tf32(float (&sums)[4], const float (&a)[4], const float (&b)[2]);

void init_barrier(Barrier *barrier, int arrivals);
void arrive(Barrier *barrier);
void arrive_expecting(Barrier *barrier, int bytes);
void wait_for_phase(Barrier *barrier, int parity);
void tma_load(void *to, const TensorMap *map, const int (&at)[5], Barrier *barrier);
void wgmma_commit();
inline void keep_branch() {}
inline unsigned opaque(unsigned x) { return x; }
void fence_async_proxy();
void wgmma_fence();
inline void fence_operand(float &) {}
inline void fence_operand(int &) {}
void fence_fragment(unsigned &word);
template <int COUNT> void shrink_registers() {}
template <int COUNT> void grow_registers() {}

namespace emulated {
void note_read(const void *at, int bytes);
void copy_async(void *to, const void *from, int bytes, int wanted);
void wait_for_copies(int pending);
void ldmatrix(const void *row, unsigned *to, int count, bool transposes);
void sync_named(int id, int threads);
void wgmma_wait(int pending);

enum class Type { INT8, UINT8, FLOAT16, BFLOAT16, TF32 };
inline Type type_of(signed char) { return Type::INT8; }
inline Type type_of(unsigned char) { return Type::UINT8; }
inline Type type_of(Half) { return Type::FLOAT16; }
inline Type type_of(BFloat16) { return Type::BFLOAT16; }

/* An operand of a matrix instruction is in shared memory, or in a lane's registers. */
struct Matrix {
    Type type;
    unsigned long long descriptor = 0;
    bool is_transposed = false;
    const unsigned *fragment = nullptr;

    Matrix(Type type, unsigned long long descriptor, bool is_transposed = false)
        : type(type), descriptor(descriptor), is_transposed(is_transposed) {}
    Matrix(Type type, const unsigned *fragment) : type(type), fragment(fragment) {}
};

/* The sums are int for 8-bit operands, and otherwise float. */
void mma(void *sums, Matrix a, Matrix b);
void wgmma(void *sums, int columns, Matrix a, Matrix b, bool adds);

/* Calls a kernel with parameters as the driver gets them. */
template <class X> void call(void (*kernel)(X), void **given) { kernel(*(X *)given[0]); }

template <class X, class Y> void call(void (*kernel)(X, Y), void **given) {
    kernel(*(X *)given[0], *(Y *)given[1]);
}

template <class X, class Y, class Map> void call(void (*kernel)(X, Y, Map, Map), void **given) {
    kernel(*(X *)given[0], *(Y *)given[1], *(Map *)given[2], *(Map *)given[3]);
}
} // namespace emulated

template <class T> T *as_base(T *global) { return global; }

template <class T> T load_or_zero(bool exists, const T *global) {
    return exists ? T(*global) : T{};
}

template <class T> T read_together(const T *at) {
    emulated::note_read(at, sizeof(T));
    return *at;
}

template <int BYTES> void copy_async(void *to, const void *from, int wanted = BYTES) {
    emulated::copy_async(to, from, BYTES, wanted);
}

template <int PENDING> void wait_for_copies() { emulated::wait_for_copies(PENDING); }
template <int PENDING> void wgmma_wait() { emulated::wgmma_wait(PENDING); }
template <int THREADS> void sync_named(int id) { emulated::sync_named(id, THREADS); }

template <bool TRANSPOSES, int COUNT> void ldmatrix(const void *row, unsigned (&to)[COUNT]) {
    emulated::ldmatrix(row, to, COUNT, TRANSPOSES);
}

template <class T> void mma(T, float (&sums)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
    emulated::mma(sums, {emulated::type_of(T{}), a}, {emulated::type_of(T{}), b});
}

template <class OfA, class OfB>
void mma_8_bit(OfA, OfB, int (&sums)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
    emulated::mma(sums, {emulated::type_of(OfA{}), a}, {emulated::type_of(OfB{}), b});
}

template <int N, int A_TRANSPOSED, int B_TRANSPOSED, class T>
void wgmma(T, float (&sums)[2][N / 4], unsigned long long a, unsigned long long b, int adds) {
    const auto type = emulated::type_of(T{});
    emulated::wgmma(sums, N, {type, a, A_TRANSPOSED}, {type, b, B_TRANSPOSED}, adds);
}

template <int N, class First>
void wgmma_tf32(float (&sums)[2][N / 4], const First &a, unsigned long long b, int adds) {
    emulated::wgmma(sums, N, {emulated::Type::TF32, a}, {emulated::Type::TF32, b}, adds);
}

template <int N, class OfA, class OfB, class First>
void wgmma_8_bit(OfA, OfB, int (&sums)[2][N / 4], const First &a, unsigned long long b, int adds) {
    emulated::wgmma(sums, N, {emulated::type_of(OfA{}), a}, {emulated::type_of(OfB{}), b}, adds);
}
