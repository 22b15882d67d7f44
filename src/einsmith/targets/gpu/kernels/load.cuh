/* Threads copy an operand's tile to shared memory, in the operand's own order.
 *
 * A tile is made of lines. They run along K if the operand is K_MAJOR, else along its rows
 * (for B, the result's columns). Each thread takes the same vectors of every few lines. */
#include "kernels/tiles.cuh"

template <class Operand> static DEVICE int offset_in_tile(int row, int k) {
    if constexpr (INSTRUCTION == Instruction::WGMMA) {
        /* Hopper wants lines of 128 bytes, in its 128-byte swizzle. */
        const int line = Operand::K_MAJOR ? row : row / TILE_K * TILE_K + k;
        const int along = Operand::K_MAJOR ? k : row % TILE_K;
        return line * TILE_K + (along ^ line % 8 * (TILE_K / 8));
    } else {
        /* The pitch pads the lines, which keeps the banks apart. */
        return Operand::K_MAJOR ? row * Operand::PITCH + k : k * Operand::PITCH + row;
    }
}

template <class Operand>
static constexpr int ELEMENTS_IN_TILE =
    (Operand::K_MAJOR ? Operand::ROWS : TILE_K) * Operand::PITCH;
static constexpr int STAGE_ELEMENTS = ELEMENTS_IN_TILE<OperandA> + ELEMENTS_IN_TILE<OperandB>;

template <class Operand, int THREAD_COUNT> struct Loader {
    using Stored = typename Operand::Type;
    using Entry = Either<Operand::TENSOR == A, EntryOfA, EntryOfB>;
    static constexpr int BOUNDS = Operand::TENSOR == A ? BOUNDS_OF_A : BOUNDS_OF_B;
    static constexpr Copy COPY = Operand::COPY;
    static constexpr int VECTOR = Operand::VECTOR, LANES = Operand::LANES;
    static constexpr int LINES = Operand::K_MAJOR ? Operand::ROWS : TILE_K;
    static constexpr int LINE_LENGTH = Operand::K_MAJOR ? TILE_K : Operand::ROWS;
    static constexpr int LINES_AT_ONCE = THREAD_COUNT / LANES,
                         PER_LINE = LINE_LENGTH / VECTOR / LANES;
    static constexpr int COPIES = (LINES + LINES_AT_ONCE - 1) / LINES_AT_ONCE * PER_LINE;

    /* A thread holds these words while a copy is in flight. Splitting them into elements would make
     * it wait for them. */
    using Words = Bits<VECTOR * sizeof(Stored)>;
    struct Held {
        Words words;
        [[maybe_unused]] unsigned low_words[4], high_words[4];
        [[maybe_unused]] int marks; /* a byte each for the shift, and a Source's `end` and `first` */
    };

    /* This bit of the marks, in the first of the copies that start together, says that one of them
     * was too near an end of the array to be read in aligned vectors. */
    static constexpr int LEFT_OUT = 16;

    /* The elements of a vector from `first` up to `end` exist. */
    struct Source {
        Index offset;
        int first, end;
    };

    const Stored *data;
    const Entry *rows;
    const Side &k_side;
    int first_line, first_along;
    [[maybe_unused]] Bound bounds[BOUNDS + 1];

    /* SHIFTED copies count their offsets from the array's first whole, aligned vector, and `data`
     * points there. Such vectors hold `aligned_size` elements. A negative offset is a large one. */
    using Unsigned = Either<sizeof(Index) == 8, unsigned long long, unsigned>;
    [[maybe_unused]] Index aligned_start = 0;
    [[maybe_unused]] Unsigned aligned_size = 0;

    DEVICE Loader(const Shape &shape, const Task &task, const Stored *data, const Entry *rows,
                  unsigned thread)
        : data(data), rows(rows), k_side(shape.k), first_line(thread / LANES),
          first_along(thread % LANES * VECTOR) {
        UNROLL for (int i = 0, at = Operand::TENSOR == A ? 0 : BOUNDS_OF_A; i < BOUNDS; i++, at++) {
            bounds[i] = {shape.bounds[at].start + task.origin.offsets[FIRST_BOUND + at],
                         shape.bounds[at].extent};
        }
        if constexpr (COPY == Copy::SHIFTED) {
            const Span &span = shape.spans[Operand::TENSOR];
            const Index begin = span.begin - task.origin.offsets[Operand::TENSOR];
            const int before = (0 - (unsigned long long)(data + begin)) / sizeof(Stored) % VECTOR;
            const Index size = span.end - span.begin - before;
            aligned_start = begin + before;
            aligned_size = size < 0 ? 0 : size & -VECTOR;
            this->data = as_base(data + aligned_start);
        }
    }

    /* These say how far each of a thread's copies is from its first. */
    static DEVICE int lines_on(int copy) { return copy / PER_LINE * LINES_AT_ONCE; }
    static DEVICE int further_along(int copy) { return copy % PER_LINE * LANES * VECTOR; }

    DEVICE bool takes_part(int copy) const {
        return copy < COPIES && (THREAD_COUNT % LANES == 0 || first_line < LINES_AT_ONCE)
            && (lines_on(copy) + LINES_AT_ONCE <= LINES || first_line < LINES - lines_on(copy));
    }

    static DEVICE int offset_of(int line, int along) {
        return Operand::K_MAJOR ? offset_in_tile<Operand>(line, along)
                                : offset_in_tile<Operand>(along, line);
    }

    DEVICE Element *destination(Element *tile, int copy, int element = 0) const {
        if constexpr (Operand::PERMUTES_K) {
            /* The operand is read in its own order of K, and written in the other's. */
            const int k = exchange(first_along + further_along(copy), k_side.high, k_side.low);
            return tile + offset_of(first_line, k + element * (int)k_side.low.value)
                + offset_of(lines_on(copy), 0);
        } else {
            return tile + offset_of(first_line, first_along)
                + offset_of(lines_on(copy), further_along(copy));
        }
    }

    template <bool PREDICATED> DEVICE Source look_up(int copy, const Entry *k_table) const {
        const Entry line = ((Operand::K_MAJOR ? rows : k_table) + first_line)[lines_on(copy)];
        const Entry along =
            ((Operand::K_MAJOR ? k_table : rows) + first_along)[further_along(copy)];
        Source source = {line.offset() + along.offset(), 0, VECTOR};
        if constexpr (COPY == Copy::SHIFTED) source.offset -= aligned_start;
        if constexpr (PREDICATED) {
            bool exists = line.remaining() && along.remaining();
            if (Operand::HAS_PARTIAL_VECTORS) source.end = smaller(along.remaining(), VECTOR);
            UNROLL for (int i = 0; i < BOUNDS; i++) {
                const Index position = line.more(i) + along.more(i);
                if (Operand::BOUND_ALONG_VECTORS >= 0 && i == Operand::BOUND_ALONG_VECTORS) {
                    const Index first = position + bounds[i].start;
                    source.first = first < 0 ? smaller<Index>(-first, VECTOR) : 0;
                    exists &= bounds[i].extent - first > source.first && source.end > source.first;
                    source.end = smaller<Index>(source.end, bounds[i].extent - first);
                } else {
                    exists &= is_within(position, bounds[i]);
                }
            }
            if (!exists) source.first = source.end = 0;
        }
        return source;
    }

    /* These are the offsets of the aligned vectors that hold a source's first and last elements. */
    static DEVICE Unsigned low_of(Source x) { return (x.offset + x.first) & -VECTOR; }
    static DEVICE Unsigned high_of(Source x) { return (x.offset + x.end - 1) & -VECTOR; }

    static DEVICE Unsigned farthest_read(Source x) {
        return x.end ? larger(low_of(x), high_of(x)) : 0;
    }

    DEVICE void start_one(int copy, Source source, Element *tile, Held &held) const {
        const Stored *from = data + source.offset;
        if constexpr (COPY == Copy::ASYNC) {
            copy_async<VECTOR * sizeof(Stored)>(destination(tile, copy), from,
                                                source.end * sizeof(Stored));
        } else if constexpr (COPY == Copy::REGISTERS) {
            held.words = load_or_zero(source.end, (const Words *)from);
        } else {
            const int shift = (source.offset & (VECTOR - 1)) * sizeof(Stored);
            held.marks = (source.first * 256 + source.end) * 256 + shift;
            const Unsigned low = low_of(source), high = high_of(source);
            if (source.end && low < aligned_size) read_aligned(data + low, held.low_words);
            if (source.end && high < aligned_size) read_aligned(data + high, held.high_words);
        }
    }

    /* Starts as many copies from `first` on as can be held. A read of shared memory would wait for
     * the copies before it to issue, so all the look-ups come first. */
    template <bool PREDICATED, int COUNT>
    DEVICE void start(int first, const Entry *k_table, Element *tile, Held (&held)[COUNT]) const {
        Source sources[COUNT];
        UNROLL for (int i = 0; i < COUNT; i++) {
            sources[i] = takes_part(first + i) ? look_up<PREDICATED>(first + i, k_table) : Source{};
        }
        [[maybe_unused]] Unsigned farthest = 0;
        UNROLL for (int i = 0; i < COUNT; i++) {
            if (takes_part(first + i)) start_one(first + i, sources[i], tile, held[i]);
            if (COPY == Copy::SHIFTED) farthest = larger(farthest, farthest_read(sources[i]));
        }
        if (COPY == Copy::SHIFTED && farthest >= aligned_size && takes_part(first))
            held[0].marks |= LEFT_OUT;
    }

    template <int COUNT>
    DEVICE void finish(int first, const Entry *k_table, Element *tile,
                       const Held (&held)[COUNT]) const {
        if constexpr (COPY != Copy::ASYNC) {
            UNROLL for (int i = 0; i < COUNT; i++) {
                if (takes_part(first + i)) finish_one(first + i, tile, held[i]);
            }
        }
        if constexpr (COPY == Copy::SHIFTED) {
            if (!takes_part(first) || !(held[0].marks & LEFT_OUT)) return;
            KEEP_LOOP for (int copy = first; copy < first + COUNT && takes_part(copy); copy++) {
                const Source source = look_up<true>(copy, k_table);
                if (farthest_read(source) >= aligned_size) copy_elements(copy, source, tile);
            }
        }
    }

    /* Only the few vectors at an array's two ends take this way. */
    DEVICE void copy_elements(int copy, Source source, Element *tile) const {
        Vector<Element, VECTOR> values;
        UNROLL for (int i = 0; i < VECTOR; i++) {
            const bool exists = source.first <= i && i < source.end;
            values.at[i] = reinterpret<Element>(
                load_or_zero(exists, (const Bits<sizeof(Stored)> *)(data + source.offset) + i));
        }
        write(copy, tile, values);
    }

    DEVICE void finish_one(int copy, Element *tile, const Held &held) const {
        if constexpr (COPY == Copy::SHIFTED) {
            write(copy, tile, realign(held));
        } else if constexpr (is_same<Stored, Element> && !Operand::PERMUTES_K) {
            *(Words *)destination(tile, copy) = held.words;
        } else {
            write(copy, tile,
                  convert_each<Element>(reinterpret<Vector<Stored, VECTOR>>(held.words)));
        }
    }

    DEVICE void write(int copy, Element *tile, const Vector<Element, VECTOR> &values) const {
        if constexpr (Operand::PERMUTES_K) {
            UNROLL for (int i = 0; i < VECTOR; i++) * destination(tile, copy, i) = values.at[i];
        } else {
            store(destination(tile, copy), values);
        }
    }

    /* Registers cannot be indexed, so the shift is made one bit at a time. */
    static DEVICE Vector<Element, VECTOR> realign(const Held &held) {
        const int shift = held.marks;
        unsigned words[8];
        UNROLL for (int i = 0; i < 4; i++) words[i] = held.low_words[i],
                                           words[i + 4] = held.high_words[i];
        UNROLL for (int i = 0; i < 6; i++) words[i] = either(shift & 8, words[i + 2], words[i]);
        UNROLL for (int i = 0; i < 5; i++) words[i] = either(shift & 4, words[i + 1], words[i]);
        Vector<unsigned, 4> cut;
        UNROLL for (int i = 0; i < 4; i++) {
            cut.at[i] = funnel_shift(words[i], words[i + 1], (shift & (4 - sizeof(Stored))) * 8);
        }
        if (held.marks >> 8 != VECTOR) {
            constexpr int BITS = 8 * sizeof(Stored);
            const int first = Operand::BOUND_ALONG_VECTORS >= 0 ? held.marks >> 16 : 0;
            const int end = held.marks >> 8 & 255;
            UNROLL for (int i = 0; i < VECTOR; i++) {
                const unsigned own = ~0u >> (32 - BITS) << i * BITS % 32;
                cut.at[i * BITS / 32] &= first <= i && i < end ? ~0u : ~own;
            }
        }
        return reinterpret<Vector<Element, VECTOR>>(cut);
    }
};
