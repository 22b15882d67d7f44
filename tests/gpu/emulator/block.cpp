/* Runs a grid one block at a time.
 *
 * To expose a missing barrier, warps take turns in a random order and each runs as far as it can.
 * Shared memory is a heap block of the exact size, which starts out full of NaNs. */
#include "block.h"

#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <numeric>
#include <random>
#include <set>

extern "C" long bank_conflicts;
long bank_conflicts;

namespace {

constexpr int WARP = 32, WAVE = 64, MAX_THREADS = 1024, STACK_BYTES = 256 << 10;

struct Fiber {
    void *place[5];
    bool has_started, is_done;
    const std::function<bool()> *condition;
    Thread thread;
};

struct Warp {
    Offer offers[2][WAVE];
    long arrivals;
};

struct Block {
    int index, count;
    void (*kernel)(void **);
    void **parameters;
    std::vector<Fiber> fibers;
    std::vector<Warp> warps;
    std::vector<char> shared;
    std::map<int, long> arrivals; /* at each barrier */
} block;

Fiber *running;
void *scheduler[5];
alignas(64) char stacks[MAX_THREADS][STACK_BYTES];

/* The builtins cost a few nanoseconds, where swapcontext makes two system calls. */
#define SWITCHES __attribute__((noinline, no_sanitize("address")))
SWITCHES void jump(void **place) { __builtin_longjmp(place, 1); }

SWITCHES void leave_fiber() {
    if (!__builtin_setjmp(running->place)) jump(scheduler);
}

void fiber_main() {
    block.kernel(block.parameters);
    for (auto &group : running->thread.products)
        if (!group.empty()) fail("a thread ended before its products");
    running->is_done = true;
    leave_fiber();
}

SWITCHES void enter_fiber(Fiber *fiber) {
    static ucontext_t start;
    running = fiber;
    if (__builtin_setjmp(scheduler)) return;
    if (running->has_started) jump(running->place);
    running->has_started = true;
    getcontext(&start);
    start.uc_stack.ss_sp = stacks[running->thread.index];
    start.uc_stack.ss_size = STACK_BYTES;
    makecontext(&start, fiber_main, 0);
    setcontext(&start);
}

/* Returns whether any lane moved. */
bool run_warp(int warp) {
    bool moved = false;
    for (bool again = true; again; moved |= again) {
        again = false;
        for (int lane = 0; lane < WARP; lane++) {
            Fiber &fiber = block.fibers[warp * WARP + lane];
            if (fiber.is_done || (fiber.condition && !(*fiber.condition)())) continue;
            fiber.condition = nullptr;
            enter_fiber(&fiber);
            again = true;
        }
    }
    return moved;
}

void note_conflicts_of_reads(const Fiber *lanes) {
    for (size_t at = 0; at < lanes->thread.reads.size(); at += 2) {
        unsigned addresses[WARP];
        for (int lane = 0; lane < WARP; lane++) addresses[lane] = lanes[lane].thread.reads.at(at);
        note_bank_conflicts(addresses, WARP, lanes->thread.reads[at + 1]);
    }
}

void run_block(int threads, int shared_bytes) {
    static std::minstd_rand random;
    block.fibers.assign(threads, {});
    for (int i = 0; i < threads; i++) block.fibers[i].thread.index = i;
    block.warps.assign(threads / WARP, {});
    block.shared = std::vector<char>(shared_bytes, -1);
    block.arrivals.clear();
    forget_barriers();

    std::vector<int> order(threads / WARP);
    std::iota(order.begin(), order.end(), 0);
    do std::shuffle(order.begin(), order.end(), random);
    while (std::any_of(order.begin(), order.end(), run_warp));
    for (const Fiber &fiber : block.fibers)
        if (!fiber.is_done) fail("deadlock");
    for (int first : {0, threads - WARP}) note_conflicts_of_reads(&block.fibers[first]);
}

} // namespace

void fail(const char *what) {
    std::fprintf(stderr, "emulated GPU, block %d: %s\n", block.index, what);
    std::abort();
}

Thread &this_thread() { return running->thread; }
bool is_watched() {
    const int thread = this_thread().index;
    return block.index == 0 && (thread < WARP || thread + WARP >= (int)block.fibers.size());
}
char *shared_start() { return block.shared.data(); }
void reserve_shared(int bytes) { block.shared.resize(bytes, -1); }
int block_index() { return block.index; }
int block_count() { return block.count; }
void sync_block() { sync_threads(0, block.fibers.size()); }

void wait_until(const std::function<bool()> &condition) {
    running->condition = &condition;
    leave_fiber();
}

void sync_threads(int barrier, int count) {
    long &arrivals = block.arrivals[barrier];
    const long enough = (arrivals++ / count + 1) * count;
    wait_until([&] { return arrivals >= enough; });
}

const Offer *exchange_in_warp(const void *bytes, int count, int lanes) {
    Thread &thread = this_thread();
    Warp &warp = block.warps[thread.index / lanes];
    Offer *offers = warp.offers[thread.exchanges++ % 2];
    std::memcpy(offers[thread.index % lanes].bytes, bytes, count);
    warp.arrivals++;
    wait_until([&] { return warp.arrivals >= thread.exchanges * lanes; });
    return offers;
}

/* The banks serve 128 bytes at once: so many lanes go together, and equal addresses count once. */
void note_bank_conflicts(const unsigned *addresses, int count, unsigned width) {
    const int together = 128 / width;
    for (int first = 0; first < count; first += together) {
        const std::set<unsigned> distinct(addresses + first, addresses + first + together);
        std::map<unsigned, long> in_bank;
        long passes = 1;
        for (unsigned address : distinct) passes = std::max(passes, ++in_bank[address % 128]);
        bank_conflicts += passes - 1;
    }
}

void run_grid(void (*kernel)(void **), void **parameters, int blocks, int threads,
              int shared_bytes) {
    block.kernel = kernel, block.parameters = parameters, block.count = blocks;
    for (block.index = blocks - 1; block.index >= 0; block.index--)
        run_block(threads, shared_bytes);
}
