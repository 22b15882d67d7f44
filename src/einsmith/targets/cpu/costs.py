"""The cost model's constants: one record for each processor family.

All were set by hand from timings. benchmarks/fit_costs.py can fit the floats, but no record here
came from it: docs/cpu-kernels.md says why. The integers and flags are thresholds.
A factor multiplies a cost, a share is a part of one, and `lane_cycles` are paid for each lane.
"""

from typing import NamedTuple


class CoreCosts(NamedTuple):
    multiply_adds_per_cycle: float = 2  # These are of whole vectors.
    loads_per_cycle: float = 2
    latency_cycles: float = 4.4  # A multiply-add takes 4, and a tile with no sums to spare stalls.
    issue_cycles: float = 0.05  # Each load of a microkernel also takes an issue slot.
    stall_factor: float = 1.7  # Moves stall for this much longer where no arithmetic hides them.
    exposed_share: float = 0.4  # Memory overlaps with the core, but this share of the lesser shows.


class MemoryLevel(NamedTuple):
    """A level of the memory, as one core sees it."""

    bytes_per_cycle: float
    restart_bytes: float  # Starting a new run costs as much as reading this many bytes more.


class MemoryCosts(NamedTuple):
    l2: MemoryLevel = MemoryLevel(32, 48)
    l3: MemoryLevel = MemoryLevel(16, 130)
    dram: MemoryLevel = MemoryLevel(5, 200)
    write_factor: float = 1.3  # A line is read before it is written.
    most_l3_bytes: int = 24 << 20  # One core keeps no more than this of a shared L3.
    prefetches_from_l3: bool = True  # It pays even where there is little arithmetic to hide it.
    steady_run_bytes: int = 2 << 10  # The hardware's prefetcher falls behind on shorter runs.
    long_run_bytes: int = 12 << 10  # The hardware's prefetcher is at its best from this length on.


class LoadCosts(NamedTuple):
    """The cycles to pack one vector, by how its lanes lie in memory."""

    whole_cycles: float = 1.3
    masked_cycles: float = 2
    unmasked_cycles: float = 10  # A partial vector with no mask pays this, and then for its lanes.
    split_cycles: float = 3
    alternate_cycles: float = 3
    transposed_cycles: float = 1.2
    transposed_lane128_cycles: float = 0.6
    three_lanes_factor: float = 2.4  # Three elements of a 128-bit lane move as fast as this many.
    scattered_cycles: float = 1
    scattered_lane_cycles: float = 0.9
    widening_cycles: float = 0.7  # This is added for 16-bit floats.
    converting_cycles: float = 3  # This is added for any other type that is not the sum's.
    doubling_cycles: float = 3  # A conversion that takes this long doubles a scattered load's cost.


class StoreCosts(NamedTuple):
    """The cycles to store one vector, by how its lanes lie in memory."""

    whole_cycles: float = 1.2
    masked_cycles: float = 1.5
    unmasked_cycles: float = 8
    split_cycles: float = 3.5
    alternate_cycles: float = 6
    transposed_cycles: float = 5
    transposed_lane128_cycles: float = 1.2
    scattered_cycles: float = 5
    scattered_lane_cycles: float = 1.3
    narrowing_cycles: float = 3  # This is added for 16-bit floats.
    converted_cycles: float = 12  # These two are for any other type that is not the sum's.
    converted_lane_cycles: float = 6
    staging_cycles: float = 1.5
    staged_transposed_cycles: float = 2
    staged_transposed_lane128_cycles: float = 0.8
    staged_unmasked_cycles: float = 12


class GemmCosts(NamedTuple):
    tile_cycles: float = 22
    short_tile_share: float = 0.3  # A tile of short_sums.h takes this share of those.
    resuming_cycles: float = 2.5  # A vector of sums waits in scratch memory between blocks of K.
    block_cycles: float = 70
    batch_entry_cycles: float = 30
    short_run_cycles: float = 2  # A run shorter than a cache line brings a whole line to L1.
    packing_a_cycles: float = 0.7  # This is added to each vector's load.
    packing_b_cycles: float = 6  # This starts each vector's steps of K.
    packed_window_cycles: float = 2  # A window's vectors straddle cache lines.
    arranging_cycles: float = 1  # These two are for each vector of a panel of narrow values.
    transposing_cycles: float = 4
    missed_lane_cycles: float = 0.7  # A stored lane waits for a cache line of its own.
    write_factor: float = 1.1
    non_temporal_factor: float = 0.4
    # The rest are paid where A is read in place.
    refetched_line_cycles: float = 3
    listed_step_cycles: float = 0.08  # Only a packed A is unrolled.
    window_step_cycles: float = 0.015
    crowded_cycles: float = 0.06  # An element's line shares a set of L1 with the other rows'.
    evicted_cycles: float = 1.5  # An element's line has left L1.


class StreamCosts(NamedTuple):
    block_cycles: float = 280
    real_vector_cycles: float = 1.4
    complex_vector_cycles: float = 2.1
    short_run_factor: float = 1.3
    window_factor: float = 1.6  # Both operands come from L2, and their vectors straddle lines.
    masked_cycles: float = 0.5
    unmasked_cycles: float = 10
    resuming_cycles: float = 3  # A vector of sums waits in scratch memory between blocks of K.
    packing_cycles: float = 8  # This starts each packed vector's steps.
    most_packing_cycles: float = 2
    lookup_cycles: float = 0.7  # Each vector is looked up where only one period of a run is packed.
    write_share: float = 0.3  # The result costs this much more than a pass that reads it.
    reread_share: float = 0.6  # A further pass costs this share, since the rest is in a near cache.
    # The rest are paid where vectors lie along K.
    adding_lanes_cycles: float = 2
    adding_wide_lanes_cycles: float = 6  # Each of these lanes has 128 bits.
    run_cycles: float = 2.5
    overlap_share: float = 0.6  # Only this share of that work shows, as outputs overlap.


class DirectCosts(NamedTuple):
    block_cycles: float = 500
    tile_cycles: float = 16
    wide_issue_cycles: float = 0.1  # Each load of a tile whose rows are channels takes this,
    wide_column_cycles: float = 18  # and the tile these two.
    wide_vector_cycles: float = 1
    overflow_share: float = 0.12  # Such a tile slows by this much once what it reads has left L1.
    packing_cycles: float = 1.3
    packing_lane_cycles: float = 0.5
    store_cycles: float = 2.5
    near_lane_cycles: float = 1.6  # A stored lane shares its cache line with others.
    far_lane_cycles: float = 3.5
    pass_factor: float = 1.15
    refetch_factor: float = 1.6  # A byte that is fetched again comes in a short run.
    spill_passes: float = 3
    # The rest are for copying what a block's windows cover.
    row_cycles: float = 4
    row_vector_cycles: float = 2.5
    row_element_cycles: float = 1.5
    phase_cycles: float = 10
    thirds_cycles: float = 10
    thirds_vector_cycles: float = 3
    transpose_cycles: float = 30
    transpose_vector_cycles: float = 6
    transpose_lane_cycles: float = 1.2


class FusedCosts(NamedTuple):
    tile_cycles: float = 400
    row_cycles: float = 8
    k_block_cycles: float = 250
    microkernel_cycles: float = 25
    adding_cycles: float = 2.5  # A microkernel's vector is added to the tile.
    packing_cycles: float = 2
    packing_lane_cycles: float = 0.5
    whole_cycles: float = 1.5  # These four move a vector of a tensor that is in no sum.
    scattered_cycles: float = 8
    scattered_lane_cycles: float = 1.5
    converting_cycles: float = 4
    reducing_lane_cycles: float = 3
    part_byte_cycles: float = 0.25  # Each part of a split reduction has results of its own.
    imbalance_share: float = 0.7  # Threads finish this share of a tile apart.


class WinogradCosts(NamedTuple):
    step_factor: float = 1.03
    listed_step_factor: float = 1.07  # A's vectors lie along K, so the loop is not unrolled.
    tile_cycles: float = 20
    block_cycles: float = 63
    strip_cycles: float = 140  # The rest of these cycles are for each vector.
    whole_cycles: float = 2.2
    transposed_cycles: float = 1.8
    scattered_lane_cycles: float = 1
    point_cycles: float = 7  # A point is transformed within L1,
    packed_point_cycles: float = 1.2  # or on its way to or from a block.
    l2_share: float = 0.93  # Transformed blocks may fill this much of L2.
    tensor_factor: float = 1  # These two weigh the traffic of the tensors and of the blocks.
    block_factor: float = 1.2
    unfetched_factor: float = 1.2


class FftCosts(NamedTuple):
    call_cycles: float = 180_000  # It includes the waits for Python's lock.
    point_cycles: float = 1.3  # A real line of n points takes n log2(n) of these.
    lane_share: float = 0.27  # Each further line in a vector adds this share.
    twiddle_factor: float = 2
    near_byte_cycles: float = 0.12  # The other steps pass over buffers that are in L2,
    far_byte_cycles: float = 0.24  # or beyond it.
    product_byte_cycles: float = 0.08


class FunctionCosts(NamedTuple):
    """The cycles for an element-wise operation on one vector."""

    division_cycles: float = 6
    exp_cycles: float = 14
    sigmoid_cycles: float = 20
    tanh_cycles: float = 24
    gelu_cycles: float = 32
    other_cycles: float = 0.5
    log_cycles: float = 18
    sqrt_cycles: float = 8
    sine_cycles: float = 20

    def of(self, function: str) -> float:
        alike = {"/": "division", "silu": "sigmoid", "sin": "sine", "cos": "sine", "**": "gelu"}
        return float(getattr(self, f"{alike.get(function, function)}_cycles", self.other_cycles))


class NestCosts(NamedTuple):
    """The cycles for one vector in a generated loop nest."""

    operation_cycles: float = 0.35  # Most additions and multiplications pair up.
    load_cycles: float = 0.5
    store_cycles: float = 1
    loaded_lane_cycles: float = 0.7
    stored_lane_cycles: float = 1.2
    partial_cycles: float = 2  # A row's last vector is stored in pieces.
    across_lanes_cycles: float = 4
    spill_cycles: float = 1.5  # A running sum has no register.
    turn_cycles: float = 0.4
    loop_cycles: float = 3
    stage_cycles: float = 10
    overlap_cycles: float = 120  # The core looks far enough ahead to overlap shorter chains.
    complex_product_factor: float = 2.5  # It takes two multiply-adds, and some shuffles.
    # The rest are for a product that does not fit in L2.
    unfetched_share: float = 0.3  # This much more of its traffic shows than in the GEMM kernel.
    unblocked_factor: float = 1.25  # Operands that are not packed collide in the caches.
    copying_factor: float = 1.5  # These two weigh the traffic of packing, which nothing hides.
    transposing_factor: float = 1.8


class PadCosts(NamedTuple):
    copied_byte_cycles: float = 0.3
    written_byte_cycles: float = 0.1
    row_cycles: float = 12
    lone_element_cycles: float = 3


class ThreadCosts(NamedTuple):
    least_cycles: int = 30_000  # Less work than this does not repay waking a thread.
    task_cycles: float = 1_500
    late_share: float = 0.06  # One of two threads waits this share of a task for the other,
    latest_share: float = 0.2  # and many wait this share for the slowest or latest of them.
    split_k_cycles: float = 20_000  # Each thread pays this for the pass that adds up the parts.
    split_k_byte_cycles: float = 0.5


class PlanCosts(NamedTuple):
    """What the planner adds to the kernels' own costs."""

    launch_cycles: float = 25_000  # Each thread pays this.
    joined_launch_cycles: float = 4_000
    fresh_byte_cycles: float = 0.15
    added_byte_cycles: float = 0.12  # A result that is added to is read by vectors,
    added_lane_cycles: float = 2.5  # or else lane by lane.


class Costs(NamedTuple):
    core: CoreCosts = CoreCosts()
    memory: MemoryCosts = MemoryCosts()
    load: LoadCosts = LoadCosts()
    store: StoreCosts = StoreCosts()
    gemm: GemmCosts = GemmCosts()
    stream: StreamCosts = StreamCosts()
    direct: DirectCosts = DirectCosts()
    fused: FusedCosts = FusedCosts()
    winograd: WinogradCosts = WinogradCosts()
    fft: FftCosts = FftCosts()
    functions: FunctionCosts = FunctionCosts()
    nest: NestCosts = NestCosts()
    pad: PadCosts = PadCosts()
    threads: ThreadCosts = ThreadCosts()
    plan: PlanCosts = PlanCosts()


# These numbers are one compromise between AMD's Zen 3 to Zen 5 and an Ice Lake Xeon.
GENERIC = Costs()
# Zen's L3 serves a few cores, not a whole mesh, and is so near that prefetching only costs time.
ZEN = Costs(memory=MemoryCosts(prefetches_from_l3=False))

# A key is a vendor as Linux names it, alone or with a family's number and an instruction set.
FAMILIES = {"AuthenticAMD": ZEN}


def costs_for(vendor: str, family: str, isa: str) -> Costs:
    return FAMILIES.get(f"{vendor} {family} {isa}") or FAMILIES.get(vendor, GENERIC)
