/* The epilogue: threads stage their sums in shared memory in the result's order, and write them
 * from there in long runs, so that stores fill whole sectors. */
#include "kernels/tiles.cuh"

/* A warp's lanes stand in a grid, as its matrix instruction has them. Each holds ADJACENT_ROWS rows
 * and ADJACENT_COLUMNS columns at a time. */
static constexpr int THREAD_ROWS = WARP_ROWS / LANES_DOWN,
                     THREAD_COLUMNS = WARP_COLUMNS / LANES_ACROSS;

static DEVICE int lane_down(int lane) {
    return LANES_GO_DOWN ? lane % LANES_DOWN : lane / LANES_ACROSS;
}
static DEVICE int lane_across(int lane) {
    return LANES_GO_DOWN ? lane / LANES_DOWN : lane % LANES_ACROSS;
}

static DEVICE int row_of_sum(int i, int lane) {
    return (i / ADJACENT_ROWS * LANES_DOWN + lane_down(lane)) * ADJACENT_ROWS + i % ADJACENT_ROWS;
}

static DEVICE int column_of_sum(int j, int lane) {
    return (j / ADJACENT_COLUMNS * LANES_ACROSS + lane_across(lane)) * ADJACENT_COLUMNS
        + j % ADJACENT_COLUMNS;
}

static DEVICE Accumulator sum_at(const Accumulator (&sums)[THREAD_ROWS][THREAD_COLUMNS], int i,
                                 int j) {
    return sums[i][j];
}

/* Stages a thread's sums. STAGED_TOGETHER of them, STAGED_APART from one another in its registers,
 * are adjacent in the result: its own neighbours, or if the columns' digits are exchanged, sums of
 * several instructions. Transposing those costs nothing. */
template <class Sums>
static DEVICE void stage_sums(const Shape &shape, const Call &call, const Sums &sums, int warp_row,
                              int warp_column, int lane, Staged *staging) {
    const int own_column = warp_column + column_of_sum(0, lane);
    Staged *rows[THREAD_ROWS];
    UNROLL for (int i = 0; i < THREAD_ROWS; i++) {
        int row = warp_row + row_of_sum(i, lane);
        if constexpr (EXCHANGES_ROWS) row = in_second_order(shape.rows, row);
        rows[i] = staging + (row * (int)shape.staging_pitch + (EXCHANGES_COLUMNS ? 0 : own_column));
    }
    UNROLL for (int j = 0; j < THREAD_COLUMNS; j++) {
        if (j / STAGED_APART % STAGED_TOGETHER) continue;
        int column = column_of_sum(j, 0);
        if constexpr (EXCHANGES_COLUMNS) {
            if (own_column + column >= shape.columns.span) continue;
            column = exchange(own_column + column, shape.columns.low, shape.columns.high);
        }
        UNROLL for (int i = 0; i < THREAD_ROWS; i++) {
            Vector<Sum, STAGED_TOGETHER> values;
            UNROLL for (int v = 0; v < STAGED_TOGETHER; v++) {
                values.at[v] = convert<Sum>(sum_at(sums, i, j + v * STAGED_APART));
                if constexpr (IS_SCALED) values.at[v] = scale(values.at[v], call.alpha);
            }
            store(rows[i] + column, convert_each<Staged>(values));
        }
    }
}

/* Writes COUNT results from the `v`-th of a vector on. */
template <int COUNT>
static DEVICE void write_vector(const Shape &shape, const Call &call, const Task &task,
                                const EntryOfC &row, const EntryOfC &column, int v,
                                const Staged *from) {
    TypeOfC *to = task.c + (row.offset() + column.offset() + v);
    Vector<Staged, COUNT> values = load<COUNT>(from + v);
    if constexpr (HAS_EPILOGUE) {
        Index extras[EXTRAS + 1];
        UNROLL for (int e = 0; e < EXTRAS; e++) {
            extras[e] = task.origin.offsets[FIRST_EXTRA + e] + row.more(e) + column.more(e)
                + v * shape.extra_strides[e];
        }
        apply_epilogue(values, call, extras, shape.extra_strides);
    }
    if constexpr (READS_RESULT) {
        const auto old = convert_each<Sum>(load<COUNT>(to));
        UNROLL for (int i = 0; i < COUNT; i++) {
            values.at[i] = add(convert<Sum>(values.at[i]), scale(old.at[i], call.beta));
        }
    }
    store(to, convert_each<TypeOfC>(values));
}

template <int ROWS, int THREAD_COUNT, bool PREDICATED>
static DEVICE void write_vectors(const Shape &shape, const Call &call, const Task &task,
                                 const Staged *staging, const EntryOfC *rows,
                                 const EntryOfC *columns, int column_count, int thread) {
    constexpr int APART = ROWS / STORED_ROWS; /* A thread writes its column in several rows. */
    UNROLL_BY(EXTRAS ? 1 : 4 / STORED_ROWS)
    for (int i = thread; i < APART * column_count / RESULT_VECTOR; i += THREAD_COUNT) {
        const auto [run, in_run] = divide(i, shape.run);
        const unsigned column =
            ((unsigned)run / APART * (int)shape.run.value + in_run) * RESULT_VECTOR;
        const EntryOfC across = columns[column];
        UNROLL for (int part = 0; part < STORED_ROWS; part++) {
            const unsigned row = (unsigned)run % APART + part * APART;
            const EntryOfC down = rows[row];
            const Staged *from = staging + (row * (int)shape.staging_pitch + column);
            if (!PREDICATED
                || (down.remaining()
                    && across.remaining() >= (HAS_PARTIAL_RESULTS ? RESULT_VECTOR : 1))) {
                write_vector<RESULT_VECTOR>(shape, call, task, down, across, 0, from);
            } else if (HAS_PARTIAL_RESULTS && down.remaining()) {
                KEEP_LOOP for (int v = 0; v < across.remaining(); v++)
                    write_vector<1>(shape, call, task, down, across, v, from);
            }
        }
    }
}

/* Writes ROWS x COLUMNS staged results. */
template <int ROWS, int COLUMNS, int THREAD_COUNT>
static DEVICE void write_results(const Shape &shape, const Call &call, const Task &task,
                                 const Staged *staging, const EntryOfC *rows,
                                 const EntryOfC *columns, int thread) {
    if (!needs_predicates(shape, task)) {
        write_vectors<ROWS, THREAD_COUNT, false>(shape, call, task, staging, rows, columns, COLUMNS,
                                                 thread);
    } else {
        const int count = smaller(COLUMNS, (int)shape.columns.span);
        write_vectors<ROWS, THREAD_COUNT, true>(shape, call, task, staging, rows, columns, count,
                                                thread);
    }
}
