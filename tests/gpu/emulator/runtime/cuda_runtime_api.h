/* What exported code uses of the CUDA runtime, on the emulator. */
#pragma once
#include <stdlib.h>
#include <string.h>

#include "primitives.h"

typedef void *cudaStream_t;
enum cudaError_t { cudaSuccess, cudaErrorInvalidValue, cudaErrorNotSupported = 801 };
enum { cudaFuncAttributeMaxDynamicSharedMemorySize, cudaEnableDefault };
enum { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost };

void run_grid(void (*kernel)(void **), void **parameters, int blocks, int threads,
              int shared_bytes);
extern "C" int cuGetProcAddress_v2(const char *, void **, int, unsigned long, int *);

inline const char *cudaGetErrorString(cudaError_t) { return "on the emulator"; }
inline cudaError_t cudaFuncSetAttribute(auto, int, int) { return cudaSuccess; }
inline cudaError_t cudaDeviceSynchronize() { return cudaSuccess; }
inline cudaError_t cudaMalloc(void **to, size_t bytes) { return *to = malloc(bytes), cudaSuccess; }
inline cudaError_t cudaFree(void *memory) { return free(memory), cudaSuccess; }
inline cudaError_t cudaMallocAsync(void **to, size_t bytes, cudaStream_t) {
    return cudaMalloc(to, bytes);
}
inline cudaError_t cudaFreeAsync(void *memory, cudaStream_t) { return cudaFree(memory); }
inline cudaError_t cudaMemsetAsync(void *to, int value, size_t bytes, cudaStream_t) {
    return memset(to, value, bytes), cudaSuccess;
}
inline cudaError_t cudaMemcpy(void *to, const void *from, size_t bytes, int) {
    return memcpy(to, from, bytes), cudaSuccess;
}
inline cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, int kind, cudaStream_t) {
    return cudaMemcpy(to, from, bytes, kind);
}
inline cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }

inline cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, int version,
                                                    int) {
    return (cudaError_t)cuGetProcAddress_v2(name, function, version, 0, nullptr);
}

template <class Kernel>
cudaError_t cudaLaunchKernel(Kernel kernel, int blocks, int threads, void **parameters,
                             int shared_bytes, cudaStream_t) {
    static Kernel launched;
    launched = kernel;
    run_grid([](void **given) { emulated::call(launched, given); }, parameters, blocks, threads,
             shared_bytes);
    return cudaSuccess;
}
