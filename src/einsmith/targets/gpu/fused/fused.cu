/* The fused kernel: sums of contractions, and what is made of them. A block takes one tile.
 *
 * Once the terms are summed, each thread takes some of the tile's points, a batch at a time. It
 * adds the terms that have no K, and writes the results or adds them up. */
#include "fused/fused_terms.cuh"

static constexpr int POINTS = 1 << OwnCodes::BITS, BATCH = POINTS < 4 ? POINTS : 4;

template <class Of>
static DEVICE Sum element(const Call &call, const Shape &shape, const Index (&point)[RANK]) {
    if constexpr (Of::AT < 0) return constant<Sum>(1, 0);
    else
        return convert<Sum>(
            ((const typename Of::Type *)call.tensors[Of::AT])[offset_at<Of>(shape, point)]);
}

template <class Of>
static DEVICE Sum element_or_zero(const Call &call, const Shape &shape,
                                  const Index (&point)[RANK]) {
    using Type = typename Of::Type;
    const Type *data = (const Type *)call.tensors[Of::AT];
    return convert<Sum>(*(data ? data + offset_at<Of>(shape, point) : (const Type *)&ZEROS));
}

/* Adds up the totals of the threads that differ only in reduced indices, in a fixed order. */
static DEVICE void share_totals(Sum (&totals)[RESULTS], unsigned thread, Sum *shared) {
    UNROLL for (unsigned bit = 1; bit < THREADS; bit *= 2) {
        if (!(REDUCED_THREADS & bit)) continue;
        sync_block();
        UNROLL for (int r = 0; r < RESULTS; r++) shared[r * THREADS + thread] = totals[r];
        sync_block();
        UNROLL for (int r = 0; r < RESULTS; r++) totals[r] =
            add(totals[r], shared[r * THREADS + (thread ^ bit)]);
    }
}

static DEVICE void epilogue(const Call &call, const Shape &shape, const Tile &tile, unsigned thread,
                            const Sum *tiles, Sum *shared) {
    const bool has_points = thread < 1 << ThreadCodes::BITS;
    Sum totals[RESULTS] = {};
    KEEP_LOOP for (int first = 0; first < POINTS; first += BATCH) {
        thread = opaque(thread); /* This keeps the tensors' offsets from being hoisted and spilled. */
        const unsigned corner = ThreadCodes::of(thread) | OwnCodes::of(first);
        const unsigned place = ThreadOffsets::of(thread) ^ OwnOffsets::of(first);
        /* A point outside the tile reads what the nearest one inside does. */
        Index points[BATCH][RANK];
        Sum sums[BATCH][SUMS + 1], values[BATCH][RESULTS];
        UNROLL for (int i = 0; i < BATCH; i++) {
            UNROLL for (int d = 0; d < RANK; d++) {
                const int own = coordinate(corner, d) + coordinate(OwnCodes::of(i), d);
                points[i][d] = tile.start[d] + smaller(own, coordinate(tile.last, d));
            }
            UNROLL for (int s = 0; s < SUMS; s++) {
                sums[i][s] =
                    s < TILES ? tiles[s * TILE_POINTS + (place ^ OwnOffsets::of(i))] : Sum{};
            }
        }
        if constexpr (OUTER_TERMS > 0) {
            for_each<OUTER_TERMS>([&](auto n) {
                using Own = Outer<decltype(n)::VALUE>;
                if (!is_present<typename Own::A>(call) || !is_present<typename Own::B>(call))
                    return;
                UNROLL for (int i = 0; i < BATCH; i++) {
                    const Sum a =
                        scale(element<typename Own::A>(call, shape, points[i]), Own::scale());
                    sums[i][Own::SUM] = multiply_add(
                        a, element<typename Own::B>(call, shape, points[i]), sums[i][Own::SUM]);
                }
            });
        }
        UNROLL for (int i = 0; i < BATCH; i++) {
            Sum reads[READS + 1];
            if constexpr (READS > 0) {
                for_each<READS>([&](auto n) {
                    constexpr int R = decltype(n)::VALUE;
                    reads[R] = element_or_zero<Read<R>>(call, shape, points[i]);
                });
            }
            evaluate(sums[i], reads, call, values[i]);
        }

        UNROLL for (int i = 0; i < BATCH; i++) {
            const bool exists = has_points && is_inside(corner | OwnCodes::of(i), tile.last);
            for_each<RESULTS>([&](auto n) {
                constexpr int R = decltype(n)::VALUE;
                using Own = Written<R>;
                if (!exists) return;
                if constexpr (Own::IS_REDUCED) {
                    totals[R] = add(totals[R], values[i][R]);
                } else {
                    auto *to = (typename Own::Type *)call.tensors[Own::AT]
                        + offset_at<Own>(shape, points[i]);
                    *to = convert<typename Own::Type>(
                        Own::ACCUMULATES ? add(convert<Sum>(*to), values[i][R]) : values[i][R]);
                }
            });
            if constexpr (REDUCED_INDICES != 0) {
                if ((first + i + 1) % POINTS_IN_TOTAL) continue;
                share_totals(totals, thread, shared);
                const unsigned start =
                    ThreadCodes::of(thread) | OwnCodes::of(first + i + 1 - POINTS_IN_TOTAL);
                const bool writes =
                    has_points && !(thread & REDUCED_THREADS) && is_inside(start, tile.last);
                for_each<RESULTS>([&](auto n) {
                    using Own = Written<decltype(n)::VALUE>;
                    Sum *part = (Sum *)call.tensors[Own::AT];
                    if (Own::IS_REDUCED && writes)
                        part[tile.split * shape.split_stride + offset_at<Own>(shape, points[i])] =
                            totals[decltype(n)::VALUE];
                    totals[decltype(n)::VALUE] = {};
                });
            }
        }
    }
}

template <class Given> static DEVICE void run(const Call &call, const Given &given) {
    const Shape &shape = given;
    const Tile tile = tile_at(block_index(), shape);
    Sum *tiles = (Sum *)shared_memory(), *stages = tiles + TILES * TILE_POINTS;
    if constexpr (TERMS > 0) sum_terms(call, shape, tile, thread_index(), tiles, stages);
    epilogue(call, shape, tile, thread_index(), tiles, stages);
}
