"""The cost model, which turns the work of one block into the time of a launch.

The rates are the cards'; the latencies and instruction counts are estimates, which no timing of
these kernels has yet corrected.
"""

from collections.abc import Callable
from typing import NamedTuple

from einsmith.integers import ceil_div
from einsmith.targets.gpu.devices import Device
from einsmith.targets.gpu.digits import Footprint

SCHEDULERS = 4
MEMORY_LATENCY_CYCLES = 700
BLOCK_START_CYCLES = 600  # A block takes this long to build its tables.
STORE_COST = 2  # L2 takes stores more slowly than it gives loads.
LEAST_SECONDS = 2.8e-6  # This covers a launch, a block's start and one load.

_LAUNCH_SECONDS = 2e-6
_RUN_START_BYTES = 24  # DRAM takes as long to start a run as to move this many bytes.


class BlockWork(NamedTuple):
    """What a block asks of each part of its multiprocessor."""

    arithmetic: float = 0  # cycles
    shared_memory: float = 0  # cycles of the pipe that L1 and shared memory have in common
    instructions: float = 0  # of 32 lanes
    l2_bytes: float = 0

    def plus(self, other: "BlockWork", times: float = 1) -> "BlockWork":
        return BlockWork(
            self[0] + other[0] * times,
            self[1] + other[1] * times,
            self[2] + other[2] * times,
            self[3] + other[3] * times,
        )

    def cycles_by_part(self, device: Device) -> dict[str, float]:
        return {
            "arithmetic": self.arithmetic,
            "shared memory": self.shared_memory,
            "instruction issue": self.instructions / device.issue_rate,
            "L2": self.l2_bytes / device.l2_bytes_per_cycle,
        }

    def cycles(self, device: Device) -> float:
        return overlap(*self.cycles_by_part(device).values())


# Tells whether a candidate could be the best, if its blocks do at least this work between them.
MayWin = Callable[[BlockWork], bool]


def overlap(*cycles: float) -> float:
    """Returns the time of things that run side by side, which is a little over the longest's."""
    return float(sum([x**4 for x in cycles]) ** 0.25)


def memory_penalty(area: Footprint) -> float:
    """Returns DRAM's time for a tensor taken in such runs, over its time for one long run."""
    return min(1 + _RUN_START_BYTES / area.run_bytes, 4)


class EstimateInputs(NamedTuple):
    """The arguments of `estimate_launch`, which are kept so that the model can be fitted."""

    tasks: int
    resident: int
    work: BlockWork
    cycles_alone: float
    traffic_bytes: float
    penalised_bytes: float


class LaunchEstimate(NamedTuple):
    seconds: float
    bound: str
    traffic_bytes: float  # to and from DRAM
    waves: float
    terms: EstimateInputs
    k_splits: int = 1
    adding_seconds: float = 0  # The split-K reduction takes this much of `seconds`.


def estimate_launch(
    device: Device,
    tasks: int,
    resident: int,
    work: BlockWork,
    cycles_alone: float,
    traffic_bytes: float,
    penalised_bytes: float,
) -> LaunchEstimate:
    """Prices a launch. A task takes `cycles_alone` with no other block to hide its latencies."""
    each, busy = ceil_div(tasks, device.multiprocessors), work.cycles(device)
    alone = max(cycles_alone, busy)

    def wave(blocks: int) -> float:
        return float((alone**3 + (blocks**3 - 1) * busy**3) ** (1 / 3)) if blocks else 0

    on_chip = each // resident * wave(resident) + wave(each % resident)
    memory = penalised_bytes / device.memory_bytes_per_cycle
    limits = {name: each * cycles for name, cycles in work.cycles_by_part(device).items()}
    limits |= {"memory": memory, "latency": on_chip - each * busy}
    return LaunchEstimate(
        _LAUNCH_SECONDS + overlap(on_chip, memory) / device.gigahertz / 1e9,
        max(limits, key=limits.__getitem__),
        traffic_bytes,
        tasks / (device.multiprocessors * resident),
        EstimateInputs(tasks, resident, work, cycles_alone, traffic_bytes, penalised_bytes),
    )


def lower_bound(device: Device, work: BlockWork, traffic_bytes: int) -> float:
    """Returns seconds that no estimate is below, for a launch with this work in all its blocks."""
    on_chip = work.cycles(device) / device.multiprocessors
    cycles = overlap(on_chip, traffic_bytes / device.memory_bytes_per_cycle)
    return _LAUNCH_SECONDS + cycles / device.gigahertz / 1e9


def with_split_k_reduction(
    estimate: LaunchEstimate, device: Device, k_splits: int, part_bytes: int
) -> LaunchEstimate:
    """Adds the launch that reduces the partial results of split-K."""
    if k_splits == 1:
        return estimate
    cycles = (k_splits + 1) * part_bytes / device.memory_bytes_per_cycle + 3 * MEMORY_LATENCY_CYCLES
    adding = _LAUNCH_SECONDS + cycles / device.gigahertz / 1e9
    return estimate._replace(
        seconds=estimate.seconds + adding, k_splits=k_splits, adding_seconds=adding
    )
