/* What exported code uses of HIP's runtime, on the emulator. It mirrors CUDA's. */
#pragma once
#include "amd_builtins.h"
#include "cuda_runtime_api.h"

using dim3 = int;
#define hipStream_t cudaStream_t
#define hipError_t cudaError_t
#define hipGetErrorString cudaGetErrorString
#define hipErrorInvalidValue cudaErrorInvalidValue
#define hipMalloc cudaMalloc
#define hipMallocAsync cudaMallocAsync
#define hipFree cudaFree
#define hipFreeAsync cudaFreeAsync
#define hipMemcpy cudaMemcpy
#define hipMemcpyHostToDevice cudaMemcpyHostToDevice
#define hipMemcpyDeviceToHost cudaMemcpyDeviceToHost
#define hipMemcpyAsync cudaMemcpyAsync
#define hipStreamSynchronize cudaStreamSynchronize
#define hipMemsetAsync cudaMemsetAsync
#define hipDeviceSynchronize cudaDeviceSynchronize

/* The real one looks a kernel up by its address; this needs its type, and so takes its variable. */
#define hipLaunchKernel(address, ...) cudaLaunchKernel(kernel, __VA_ARGS__)
