/* Stands in for libcuda.so.1, so that the real bindings and the whole runtime are tested too.
 *
 * It has two small GPUs, and refuses what NVIDIA's documentation forbids. A module's image is the
 * path of a shared library. A function that waits or allocates fails, unless `may_wait` is set.
 */
#include <dlfcn.h>

#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <string>

#include "block.h"
#include "tensor_map.h"

/* Tests set and read these. */
extern "C" {
int capability = 90, multiprocessors = 3, block_shared_bytes = 227 << 10;
long launches, last_stream, last_context, may_wait, allocations;
long events, lags, captures; /* while it `lags`, an event is reached only by waiting for it */
}

namespace {

enum Status {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    INVALID_DEVICE = 101,
    INVALID_IMAGE = 200,
    INVALID_CONTEXT = 201,
    INVALID_HANDLE = 400,
    NOT_FOUND = 500,
    NOT_READY = 600
};
constexpr int DEVICES = 2, MAX_DYNAMIC_SHARED_SIZE = 8;

struct Function {
    void (*kernel)(void **);
    long context;
    int shared_bytes = 48 << 10;
};

struct Event {
    long context;
    bool is_reached = false;
    std::chrono::steady_clock::time_point time = {};
};

thread_local std::vector<long> contexts; /* a device's is its number plus one */
long current_context() { return contexts.empty() ? 0 : contexts.back(); }

template <class T> Status answer(T *to, T value) { return *to = value, SUCCESS; }

Status init(unsigned) { return SUCCESS; }
Status count_devices(int *count) { return answer(count, DEVICES); }
Status get_device(int *device, int index) {
    return index < DEVICES ? answer(device, index) : INVALID_DEVICE;
}
Status get_name(char *name, int, int) { return strcpy(name, "Emulated GPU"), SUCCESS; }
Status get_memory(size_t *bytes, int) { return *bytes = size_t{80} << 30, SUCCESS; }
Status retain_context(long *context, int device) { return answer(context, device + 1L); }
Status get_context(long *context) { return answer(context, current_context()); }
Status push_context(long context) { return contexts.push_back(context), SUCCESS; }

Status pop_context(long *context) {
    if (contexts.empty()) return INVALID_CONTEXT;
    *context = contexts.back();
    return contexts.pop_back(), SUCCESS;
}

Status get_attribute(int *value, int attribute, int) {
    const std::map<int, int> values = {
        {16, multiprocessors},  {36, 100'000 /* kHz of memory */}, {37, 4096 /* bits of bus */},
        {38, 1 << 20 /* L2 */}, {39, 2048 /* threads */},          {75, capability / 10},
        {76, capability % 10},  {97, block_shared_bytes},
    };
    return values.count(attribute) ? answer(value, values.at(attribute)) : INVALID_VALUE;
}

Status load_module(void **module, const char *path) {
    if (!current_context()) return INVALID_CONTEXT;
    return (*module = dlopen(path, RTLD_NOW)) ? SUCCESS : INVALID_IMAGE;
}

Status get_function(Function **function, void *module, const char *name) {
    if (!dlsym(module, name)) return NOT_FOUND;
    return answer(function,
                  new Function{(void (*)(void **))dlsym(module, "call_kernel"), current_context()});
}

Status set_attribute(Function *function, int attribute, int value) {
    if (attribute != MAX_DYNAMIC_SHARED_SIZE || value > block_shared_bytes) return INVALID_VALUE;
    return answer(&function->shared_bytes, value);
}

Status launch(Function *function, int blocks, int, int, int threads, int, int, int shared_bytes,
              long stream, void **parameters, void **) {
    static std::mutex one_at_a_time;
    const std::lock_guard lock(one_at_a_time);
    if (function->context != current_context()) return INVALID_CONTEXT;
    if (blocks < 1 || threads > 1024 || threads % 32 || shared_bytes > function->shared_bytes)
        return INVALID_VALUE;
    launches++, last_stream = stream, last_context = current_context();
    run_grid(function->kernel, parameters, blocks, threads, shared_bytes);
    return SUCCESS;
}

Status clear(void *memory, int value, size_t bytes, long) {
    return memset(memory, value, bytes), SUCCESS;
}

Status wait(long) { return may_wait && current_context() ? SUCCESS : INVALID_CONTEXT; }

Status allocate(void **memory, size_t bytes) {
    return wait(0) ? INVALID_CONTEXT : (allocations++, answer(memory, malloc(bytes)));
}

Status release(void *memory) {
    return wait(0) ? INVALID_CONTEXT : (allocations--, free(memory), SUCCESS);
}

Status copy(void *to, const void *from, size_t bytes) { return memcpy(to, from, bytes), wait(0); }

Status create_event(Event **event, unsigned) {
    if (!current_context()) return INVALID_CONTEXT;
    return events++, answer(event, new Event{current_context()});
}

Status record_event(Event *event, long) {
    if (event->context != current_context() || captures) return INVALID_HANDLE;
    event->time = std::chrono::steady_clock::now();
    return answer(&event->is_reached, !lags);
}

Status query_event(Event *event) { return event->is_reached || !lags ? SUCCESS : NOT_READY; }
Status destroy_event(Event *event) { return events--, delete event, SUCCESS; }

Status wait_for_event(Event *event) {
    return wait(0) ? INVALID_CONTEXT : answer(&event->is_reached, true);
}

Status time_between(float *milliseconds, Event *start, Event *end) {
    const std::chrono::duration<float, std::milli> elapsed = end->time - start->time;
    return query_event(end) ? NOT_READY : answer(milliseconds, elapsed.count());
}

Status is_capturing(long, int *status) { return answer(status, int(captures)); }

Status move_map(TiledMap *map, const char *start) {
    if ((uintptr_t)map % 64 || (uintptr_t)start % 16) return INVALID_VALUE;
    return answer(&map->start, start);
}

Status encode_map(TiledMap *map, int type, unsigned rank, const char *start,
                  const uint64_t *extents, const uint64_t *strides, const unsigned *box,
                  const unsigned *steps, int interleave, int swizzle, int, int fill) {
    constexpr int UINT8 = 0, UINT16 = 1, TFLOAT32 = 11, SWIZZLE_128B = 3;
    const int size = type == UINT8 ? 1 : type == UINT16 ? 2 : type == TFLOAT32 ? 4 : 0;
    if (box[0] * size != 128 || rank != 5 || interleave || swizzle != SWIZZLE_128B || fill)
        return INVALID_VALUE;
    map->rounds_to_tf32 = type == TFLOAT32;
    for (int d = 0; d < 5; d++) {
        map->extents[d] = extents[d], map->strides[d] = d ? strides[d - 1] : size,
        map->box[d] = box[d];
        if (extents[d] - 1 >= 1ull << 32 || box[d] - 1 >= 256 || steps[d] != 1)
            return INVALID_VALUE;
        if (d && (strides[d - 1] % 16 || strides[d - 1] >> 40)) return INVALID_VALUE;
    }
    return move_map(map, start);
}

} // namespace

extern "C" int cuGetProcAddress_v2(const char *name, void **address, int, uint64_t,
                                   int *is_missing) {
    static const std::map<std::string, void *> functions = {
        {"cuGetProcAddress", (void *)cuGetProcAddress_v2},
        {"cuInit", (void *)init},
        {"cuDeviceGetCount", (void *)count_devices},
        {"cuDeviceGet", (void *)get_device},
        {"cuDeviceGetName", (void *)get_name},
        {"cuDeviceTotalMem", (void *)get_memory},
        {"cuDeviceGetAttribute", (void *)get_attribute},
        {"cuDevicePrimaryCtxRetain", (void *)retain_context},
        {"cuCtxGetCurrent", (void *)get_context},
        {"cuCtxPushCurrent", (void *)push_context},
        {"cuCtxPopCurrent", (void *)pop_context},
        {"cuModuleLoadData", (void *)load_module},
        {"cuModuleGetFunction", (void *)get_function},
        {"cuFuncSetAttribute", (void *)set_attribute},
        {"cuLaunchKernel", (void *)launch},
        {"cuMemsetD8Async", (void *)clear},
        {"cuStreamSynchronize", (void *)wait},
        {"cuStreamIsCapturing", (void *)is_capturing},
        {"cuEventCreate", (void *)create_event},
        {"cuEventRecord", (void *)record_event},
        {"cuEventQuery", (void *)query_event},
        {"cuEventSynchronize", (void *)wait_for_event},
        {"cuEventElapsedTime", (void *)time_between},
        {"cuEventDestroy", (void *)destroy_event},
        {"cuMemAlloc", (void *)allocate},
        {"cuMemFree", (void *)release},
        {"cuMemcpyHtoD", (void *)copy},
        {"cuMemcpyDtoH", (void *)copy},
        {"cuTensorMapEncodeTiled", (void *)encode_map},
        {"cuTensorMapReplaceAddress", (void *)move_map},
    };
    *address = functions.count(name) ? functions.at(name) : nullptr;
    if (is_missing) *is_missing = !*address;
    return SUCCESS;
}
