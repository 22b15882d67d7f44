/* One block of a GPU, on one CPU thread: each GPU thread is a fiber. */
#pragma once
#include <functional>
#include <map>
#include <vector>

[[noreturn]] void fail(const char *what);

struct Thread {
    int index;
    std::vector<std::vector<std::function<void()>>> copies{{}},
        products{{}};            /* groups, oldest first */
    std::vector<unsigned> reads; /* the address and the width of each read_together, in turn */
    long exchanges = 0;
    /* These are the values that fence_fragment has seen, and then those that wgmma_fence has. */
    std::map<const unsigned *, unsigned> made_fragments, fenced_fragments;
    bool has_unpublished_copies = false, has_begun_products = false;
};

Thread &this_thread();
bool is_watched(); /* Bank conflicts are counted in the first and last warps of one block. */
char *shared_start();
void reserve_shared(int bytes); /* for a kernel that declares its own */
constexpr unsigned FIRST_SHARED_ADDRESS = 16; /* the least alignment that a kernel may count on */

/* Lets other threads run until the condition holds. */
void wait_until(const std::function<bool()> &condition);
void sync_threads(int barrier, int count);

/* Each lane of a warp, or of one of AMD's waves, gives up to 64 bytes, and gets everyone's. */
struct Offer {
    alignas(16) char bytes[64];
};
const Offer *exchange_in_warp(const void *bytes, int count, int lanes = 32);

/* Counts the passes over the banks beyond the least, for a warp's accesses of this width. */
void note_bank_conflicts(const unsigned *addresses, int count, unsigned width);

void run_grid(void (*kernel)(void **), void **parameters, int blocks, int threads,
              int shared_bytes);
void forget_barriers();
