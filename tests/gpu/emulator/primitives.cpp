/* The meaning of each primitive, lane by lane, after the PTX ISA.
 *
 * Whatever is asynchronous happens as late as it may: at the wait for it. Until then its target
 * holds NaNs, so that reading too early or overwriting too soon spoils the result. */
#include "primitives.h"

#include <array>
#include <bit>
#include <cstdint>
#include <map>
#include <utility>

#include "block.h"
#include "tensor_map.h"

namespace {

using Groups = std::vector<std::vector<std::function<void()>>>;

int lane() { return this_thread().index % 32; }

void require_aligned(uintptr_t address, int bytes) {
    if (address % bytes) fail("a misaligned address");
}

/* The last group is the open one. */
void finish_groups(Groups &groups, int pending) {
    while ((int)groups.size() > pending + 1) {
        for (auto &job : groups.front()) job();
        groups.erase(groups.begin());
    }
}

using emulated::Matrix;
using emulated::Type;

int size_of(Type type) { return type == Type::TF32 ? 4 : type >= Type::FLOAT16 ? 2 : 1; }

/* Every operand is exact in a float. The instructions ignore the low 13 bits of a float32. */
float value_at(const void *at, Type type) {
    switch (type) {
    case Type::INT8: return *(const int8_t *)at;
    case Type::UINT8: return *(const uint8_t *)at;
    case Type::FLOAT16: return widen(*(const Half *)at);
    case Type::BFLOAT16: return widen(*(const BFloat16 *)at);
    default: return std::bit_cast<float>(*(const unsigned *)at & ~0x1fffu);
    }
}

/* This is a row of the first operand, or a column of the second: 32 bytes of K. */
using Line = std::array<float, 32>;

/* The lanes of a group have one register each for the first half of K, and one for the second. */
Line line_in_registers(const Offer *offers, Type type, int group, int first, int second) {
    Line line = {};
    for (int size = size_of(type), byte = 0; byte < 32; byte += size) {
        const char *registers = offers[4 * group + byte / 4 % 4].bytes;
        line[byte / size] = value_at(registers + 4 * (byte < 16 ? first : second) + byte % 4, type);
    }
    return line;
}

/* A sum of 32 products of bytes is exact in a float too. Integer sums wrap around. */
void add_products(void *sums, int at, Type type, const Line &row, const Line &column) {
    float total = 0;
    for (int k = 0; k < 32 / size_of(type); k++) total += row[k] * column[k];
    if (size_of(type) == 1) ((unsigned *)sums)[at] += (int)total;
    else ((float *)sums)[at] += total;
}

uint16_t to_bfloat16(float x) {
    const unsigned bits = std::bit_cast<unsigned>(x);
    return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

struct Phases {
    int expected, missing;
    long bytes = 0, completed = 0;
    std::vector<std::function<void()>> boxes = {};

    void complete_if_ready() {
        if (missing == 0 && bytes == 0) completed++, missing = expected;
    }
};

std::map<const Barrier *, Phases> barriers;

/* The 128-byte swizzle: bits 7 to 9 of an address flip bits 4 to 6. */
char *swizzled(unsigned address) {
    return shared_start() + ((address ^ (address >> 7 & 7) << 4) - FIRST_SHARED_ADDRESS);
}

Line line_in_shared(Matrix matrix, int row) {
    const auto field = [&](int at) { return unsigned(matrix.descriptor >> at & 0x3fff) << 4; };
    const unsigned start = field(0), leading = field(16), stride = field(32);
    if (matrix.descriptor >> 62 != 1) fail("wgmma without the 128-byte swizzle");
    Line line = {};
    for (int size = size_of(matrix.type), k = 0; k < 32 / size; k++) {
        const unsigned address = matrix.is_transposed
            ? start + row / 64 * leading + row % 64 * 2 + k / 8 * stride + k % 8 * 128
            : start + row / 8 * stride + row % 8 * 128 + k * size;
        line[k] = value_at(swizzled(address), matrix.type);
    }
    return line;
}

} // namespace

int thread_index() { return this_thread().index; }

unsigned shuffle(unsigned word, int lane) {
    return *(const unsigned *)exchange_in_warp(&word, sizeof word)[lane].bytes;
}

unsigned multiply_high(unsigned x, unsigned y) { return (uint64_t)x * y >> 32; }
unsigned funnel_shift(unsigned low, unsigned high, int bits) {
    return ((uint64_t)high << 32 | low) >> bits;
}
unsigned permute_bytes(unsigned low, unsigned high, unsigned selectors) {
    unsigned bytes = 0;
    for (int i = 0; i < 4; i++)
        bytes |= (((uint64_t)high << 32 | low) >> 8 * (selectors >> 4 * i & 7) & 255) << 8 * i;
    return bytes;
}
char *shared_memory() { return shared_start(); }
unsigned shared_address(const void *at) {
    return (const char *)at - shared_start() + FIRST_SHARED_ADDRESS;
}

void read_aligned(const void *at, unsigned (&words)[4]) {
    require_aligned((uintptr_t)at, 16);
    memcpy(words, at, sizeof words);
}

float widen(Half x) { return std::bit_cast<_Float16>(x.bits); }
float widen(BFloat16 x) { return std::bit_cast<float>((unsigned)x.bits << 16); }
unsigned round_pair(BFloat16, float low, float high) {
    return to_bfloat16(low) | (unsigned)to_bfloat16(high) << 16;
}

unsigned round_pair(Half, float low, float high) {
    return std::bit_cast<uint16_t>((_Float16)low)
        | (unsigned)std::bit_cast<uint16_t>((_Float16)high) << 16;
}

float round_to_tf32(float x) {
    return x != x ? x : std::bit_cast<float>((std::bit_cast<unsigned>(x) + 0x1000) & ~0x1fffu);
}

void emulated::note_read(const void *at, int bytes) {
    if (is_watched())
        this_thread().reads.insert(this_thread().reads.end(),
                                   {shared_address(at), (unsigned)bytes});
}

void emulated::copy_async(void *to, const void *from, int bytes, int wanted) {
    require_aligned((uintptr_t)to | (uintptr_t)from, bytes);
    if (bytes != 4 && bytes != 8 && bytes != 16) fail("cp.async of an unknown size");
    if (wanted < 0 || wanted > bytes) fail("cp.async of more than its size");
    memset(to, -1, bytes);
    this_thread().copies.back().push_back([=] {
        this_thread().has_unpublished_copies = true;
        memset(to, 0, bytes);
        memcpy(to, from, wanted);
    });
}

void commit_copies() { this_thread().copies.emplace_back(); }
void emulated::wait_for_copies(int pending) { finish_groups(this_thread().copies, pending); }

void emulated::ldmatrix(const void *row, unsigned *to, int count, bool transposes) {
    struct Row {
        uint16_t values[8];
        unsigned address;
    } own = {{}, shared_address(row)};
    if (lane() < 8 * count) {
        require_aligned(own.address, 16);
        memcpy(own.values, row, sizeof own.values);
    }
    const Offer *offers = exchange_in_warp(&own, sizeof own);
    const auto row_of = [&](int lane) { return (const Row *)offers[lane].bytes; };
    const int g = lane() / 4, t = lane() % 4;
    for (int m = 0; m < count; m++) {
        const auto value = [&](int v) -> unsigned {
            return transposes ? row_of(8 * m + 2 * t + v)->values[g]
                              : row_of(8 * m + g)->values[2 * t + v];
        };
        to[m] = value(0) | value(1) << 16;
    }
    if (is_watched() && lane() == 0) {
        unsigned addresses[32];
        for (int i = 0; i < 32; i++) addresses[i] = row_of(i)->address;
        note_bank_conflicts(addresses, 8 * count, 16);
    }
}

void mma_f64(double (&sums)[4], const double (&a)[4], const double (&b)[2]) {
    const double own[6] = {a[0], a[1], a[2], a[3], b[0], b[1]};
    const Offer *offers = exchange_in_warp(own, sizeof own);
    const auto registers = [&](int g, int t) { return (const double *)offers[4 * g + t].bytes; };
    for (int i = 0; i < 4; i++) {
        const int row = lane() / 4, column = lane() % 4 * 2 + i % 2;
        for (int k = 0; k < 8; k++)
            sums[i] += registers(row, k % 4)[k / 4 * 2 + i / 2] * registers(column, k % 4)[4 + k / 4];
    }
}

void emulated::mma(void *sums, Matrix a, Matrix b) {
    unsigned own[6];
    memcpy(own, a.fragment, 16), memcpy(own + 4, b.fragment, 8);
    const Offer *offers = exchange_in_warp(own, sizeof own);
    for (int i = 0; i < 4; i++) {
        add_products(sums, i, a.type, line_in_registers(offers, a.type, lane() / 4, i / 2, 2 + i / 2),
                     line_in_registers(offers, b.type, lane() % 4 * 2 + i % 2, 4, 5));
    }
}

void mma_tf32(float (&sums)[4], const float (&a)[4], const float (&b)[2]) {
    emulated::mma(sums, {Type::TF32, (const unsigned *)a}, {Type::TF32, (const unsigned *)b});
}

void emulated::sync_named(int id, int threads) { sync_threads(id, threads); }

void forget_barriers() { barriers.clear(); }

void init_barrier(Barrier *barrier, int arrivals) {
    barrier->state = 0;
    barriers[barrier] = {arrivals, arrivals};
}

void fence_async_proxy() { this_thread().has_unpublished_copies = false; }

void arrive(Barrier *barrier) {
    if (this_thread().has_unpublished_copies) fail("copies were announced without a proxy fence");
    arrive_expecting(barrier, 0);
}

void arrive_expecting(Barrier *barrier, int bytes) {
    Phases &phases = barriers.at(barrier);
    if (--phases.missing < 0) fail("too many arrivals at a barrier");
    phases.bytes += bytes;
    phases.complete_if_ready();
}

void wait_for_phase(Barrier *barrier, int parity) {
    Phases &phases = barriers.at(barrier);
    wait_until([&] {
        if (phases.completed % 2 == parity && !phases.boxes.empty()) {
            for (auto &box : phases.boxes) box();
            phases.boxes.clear();
            phases.complete_if_ready();
        }
        return phases.completed % 2 != parity;
    });
}

void tma_load(void *to, const TensorMap *given, const int (&at)[5], Barrier *barrier) {
    const TiledMap map = *(const TiledMap *)given;
    const std::vector<long> corner(at, at + 5);
    const unsigned start = shared_address(to);
    const int size = map.strides[0];
    int count = 1;
    for (unsigned side : map.box) count *= side;
    require_aligned(start, 1024);
    require_aligned(size * at[0], 16);
    memset(to, -1, size * count);
    barriers.at(barrier).boxes.push_back([=] {
        for (int i = 0; i < count; i++) {
            unsigned long long offset = 0;
            bool is_inside = true;
            for (int d = 0, rest = i; d < 5; rest /= map.box[d++]) {
                const unsigned long long coordinate = corner[d] + rest % map.box[d];
                is_inside &= coordinate < map.extents[d];
                offset += coordinate * map.strides[d];
            }
            char *element = swizzled(start + size * i);
            is_inside ? memcpy(element, map.start + offset, size) : memset(element, 0, size);
            if (map.rounds_to_tf32) *(float *)element = round_to_tf32(*(float *)element);
        }
        barriers.at(barrier).bytes -= size * count;
    });
}

void emulated::wgmma(void *sums, int columns, Matrix a, Matrix b, bool adds) {
    const int first_row = thread_index() % 128 / 32 * 16 + lane() / 4,
              first_column = lane() % 4 * 2;
    if (!this_thread().has_begun_products) fail("wgmma without its fence");
    std::array<Line, 2> rows = {};
    std::array<unsigned, 4> fragment = {};
    if (a.fragment) {
        for (int i = 0; i < 4; i++) {
            const auto fenced = this_thread().fenced_fragments.find(a.fragment + i);
            if (fenced == this_thread().fenced_fragments.end() || fenced->second != a.fragment[i])
                fail("wgmma of a fragment that was not made before its fence");
            fragment[i] = a.fragment[i];
        }
        const Offer *offers = exchange_in_warp(a.fragment, sizeof fragment);
        for (int i = 0; i < 2; i++) rows[i] = line_in_registers(offers, a.type, lane() / 4, i, 2 + i);
    }
    this_thread().products.back().push_back([=]() mutable {
        if (a.fragment && memcmp(a.fragment, &fragment, sizeof fragment))
            fail("a fragment changed while wgmma read it");
        for (int i = 0; i < 2 && !a.fragment; i++) rows[i] = line_in_shared(a, first_row + 8 * i);
        if (!adds) memset(sums, 0, 2 * columns);
        for (int j = 0; j < columns / 4; j++) {
            const Line column = line_in_shared(b, j / 2 * 8 + first_column + j % 2);
            for (int i = 0; i < 2; i++) add_products(sums, i * columns / 4 + j, a.type, rows[i], column);
        }
    });
}

void fence_fragment(unsigned &word) { this_thread().made_fragments[&word] = word; }

void wgmma_fence() {
    this_thread().has_begun_products = true;
    this_thread().fenced_fragments = std::exchange(this_thread().made_fragments, {});
}

void wgmma_commit() {
    this_thread().has_begun_products = false;
    this_thread().products.emplace_back();
}

/* The instruction waits for the whole warp's products. */
void emulated::wgmma_wait(int pending) {
    finish_groups(this_thread().products, pending);
    exchange_in_warp(&pending, 0);
}
