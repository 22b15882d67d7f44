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
void mma(Half, float (&sums)[4], const unsigned (&a)[4], const unsigned (&b)[2]);
void mma(BFloat16, float (&sums)[4], const unsigned (&a)[4], const unsigned (&b)[2]);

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
template <int COUNT> void shrink_registers() {}
template <int COUNT> void grow_registers() {}

namespace emulated {
void note_read(const void *at, int bytes);
void copy_async(void *to, const void *from, int bytes, int wanted);
void wait_for_copies(int pending);
void ldmatrix(const void *row, unsigned *to, int count, bool transposes);
void sync_named(int id, int threads);
void wgmma_wait(int pending);

struct Matrix {
    unsigned long long descriptor;
    bool is_transposed;
};
void wgmma(bool is_bfloat16, float *sums, int columns, Matrix a, Matrix b, bool adds);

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

template <int N, int A_TRANSPOSED, int B_TRANSPOSED>
void wgmma(Half, float (&sums)[2][N / 4], unsigned long long a, unsigned long long b, int adds) {
    emulated::wgmma(false, sums[0], N, {a, A_TRANSPOSED}, {b, B_TRANSPOSED}, adds);
}

template <int N, int A_TRANSPOSED, int B_TRANSPOSED>
void wgmma(BFloat16, float (&sums)[2][N / 4], unsigned long long a, unsigned long long b,
           int adds) {
    emulated::wgmma(true, sums[0], N, {a, A_TRANSPOSED}, {b, B_TRANSPOSED}, adds);
}
