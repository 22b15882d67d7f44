/* The loop nest: any expression, at every point of some outer and some inner indices.
 *
 * A group of threads takes one outer point, and shares out its inner points. Values are joined in a
 * fixed order and with no atomics, so results repeat bit for bit. */

struct Call {
    void *tensors[TENSORS];     /* What is absent is null. */
    Index numbers[NUMBERS + 1]; /* These are the strides and bounds that are not compiled in. */
};

struct Shape {
    Index extents[RANK + 1]; /* The outer indices come first. */
};

using Point = Index[RANK + 1];

static DEVICE Index points_in(const Shape &shape, int first, int end) {
    Index count = 1;
    UNROLL for (int d = first; d < end; d++) count *= shape.extents[d];
    return count;
}

/* Sets some indices to those of their point with that number. The last moves fastest. */
static DEVICE void move_to(Point &at, Index number, const Shape &shape, int first, int end) {
    UNROLL for (int d = end - 1; d > first; d--) {
        at[d] = number % shape.extents[d];
        number /= shape.extents[d];
    }
    if (first < end) at[first] = number;
}

/* Returns to each thread of a group the join of `count` values, which `value_at` gives. */
template <class Join, class Value>
static DEVICE Sum reduced(Index count, Sum total, Join join, Value value_at) {
    const int thread = thread_index();
    for (Index n = thread % GROUP; n < count; n += GROUP) total = join(total, value_at(n));
    Sum *shared = (Sum *)shared_memory();
    UNROLL for (int bit = 1; bit < GROUP; bit *= 2) {
        sync_block();
        shared[thread] = total;
        sync_block();
        total = join(shared[thread & ~bit], shared[thread | bit]);
    }
    return total;
}

static DEVICE void reduce(const Call &call, const Shape &shape) {
    const Index outer = (Index)block_index() * (THREADS / GROUP) + thread_index() / GROUP;
    const bool exists = outer < points_in(shape, 0, OUTER_RANK);
    const Index count = exists ? points_in(shape, OUTER_RANK, RANK) : 0;
    Point at = {};
    move_to(at, outer, shape, 0, OUTER_RANK);
    const auto value_at = [&](Index n) {
        move_to(at, n, shape, OUTER_RANK, RANK);
        return value(call, at);
    };
    const auto plus = [](Sum x, Sum y) { return add(x, y); };
    const auto larger_of = [](Sum x, Sum y) { return maximum(x, y); };
    const auto smaller_of = [](Sum x, Sum y) { return minimum(x, y); };
    const Sum zero = {}, infinity = convert<Sum>(infinite()), lowest = times_real(infinity, -1);

    Sum total = zero;
    if constexpr (RANK == OUTER_RANK) {
        if (exists) total = value(call, at);
    } else if constexpr (REDUCTION == Reduction::SUM) {
        total = reduced(count, zero, plus, value_at);
    } else if constexpr (REDUCTION == Reduction::MAX) {
        total = reduced(count, lowest, larger_of, value_at);
    } else if constexpr (REDUCTION == Reduction::MIN) {
        total = reduced(count, infinity, smaller_of, value_at);
    } else {
        const auto top = real_part(reduced(count, lowest, larger_of, value_at));
        const auto shift = top - top == 0 ? top : 0; /* An infinity cannot be taken out. */
        const auto addend = [&](Index n) {
            return convert<Sum>(real_exponential(real_part(value_at(n)) - shift));
        };
        total = add(convert<Sum>(shift), logarithm(reduced(count, zero, plus, addend)));
    }
    if (!exists || thread_index() % GROUP) return;
    Result *result = place(call, at);
    *result = convert<Result>(ACCUMULATES ? add(convert<Sum>(*result), total) : total);
}

/* A block takes its inner points a batch at a time. Of the threads that have one element, the first
 * adds all their values to it, in the points' order. */
static DEVICE void scatter(const Call &call, const Shape &shape) {
    Sum *values = (Sum *)shared_memory();
    Result **places = (Result **)(values + THREADS);
    const Index count = points_in(shape, OUTER_RANK, RANK);
    const int thread = thread_index();
    Point at = {};
    move_to(at, block_index(), shape, 0, OUTER_RANK);
    for (Index first = 0; first < count; first += THREADS) {
        move_to(at, first + thread, shape, OUTER_RANK, RANK);
        Result *const own = places[thread] = first + thread < count ? place(call, at) : nullptr;
        if (own) values[thread] = value(call, at);
        sync_block();
        bool is_first = own;
        for (int other = 0; other < thread && is_first; other++) is_first = places[other] != own;
        if (is_first) {
            Sum total = convert<Sum>(*own);
            for (int other = thread; other < THREADS; other++) {
                if (places[other] == own) total = add(total, values[other]);
            }
            *own = convert<Result>(total);
        }
        sync_block();
    }
}

template <class Given> static DEVICE void run(const Call &call, const Given &given) {
    if constexpr (SCATTERS) scatter(call, given);
    else reduce(call, given);
}
