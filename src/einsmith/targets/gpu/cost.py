"""From the work of one block to the time of a launch.

The rates are the cards'; the latencies and instruction counts are estimates, which no timing of
these kernels has yet corrected.
"""

from typing import NamedTuple

from einsmith.integers import ceil_div
from einsmith.targets.gpu.devices import Device
from einsmith.targets.gpu.digits import Footprint

SCHEDULERS = 4
MEMORY_LATENCY = 700  # cycles
BLOCK_START = 600  # cycles, until a block has its tables
STORE_COST = 2  # L2 takes stores more slowly than it gives loads
LEAST_SECONDS = 2.8e-6  # a launch, a start and one load

_LAUNCH_SECONDS = 2e-6
_RUN_START_BYTES = 24  # DRAM takes as long over starting a run as over this many bytes more


class Work(NamedTuple):
    """What a block asks of each part of its multiprocessor."""

    arithmetic: float = 0  # cycles
    shared_memory: float = 0  # cycles of the pipe that L1 and shared memory have in common
    instructions: float = 0  # of 32 lanes
    l2_bytes: float = 0

    def plus(self, other: "Work", times: float = 1) -> "Work":
        return Work(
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


def overlap(*cycles: float) -> float:
    """Things that run side by side take a little longer than the longest of them."""
    return float(sum([x**4 for x in cycles]) ** 0.25)


def memory_penalty(area: Footprint) -> float:
    """DRAM's time for a tensor that is taken in such pieces, over its time for one long run."""
    return min(1 + _RUN_START_BYTES / area.run_bytes, 4)


class Terms(NamedTuple):
    """The arguments of `estimate_launch`, which are kept so that the model can be fitted."""

    tasks: int
    resident: int
    work: Work
    cycles_alone: float
    traffic_bytes: float
    penalised_bytes: float


class Estimate(NamedTuple):
    seconds: float
    bound: str
    traffic_bytes: float  # to and from DRAM
    waves: float
    terms: Terms
    adding_seconds: float = 0  # of those seconds, for the launch that totals a split sum


def estimate_launch(
    device: Device,
    tasks: int,
    resident: int,
    work: Work,
    cycles_alone: float,
    traffic_bytes: float,
    penalised_bytes: float,
) -> Estimate:
    """`cycles_alone` is how long a task takes with nothing beside it to hide its latencies."""
    each, busy = ceil_div(tasks, device.multiprocessors), work.cycles(device)
    alone = max(cycles_alone, busy)

    def wave(blocks: int) -> float:
        return float((alone**3 + (blocks**3 - 1) * busy**3) ** (1 / 3)) if blocks else 0

    on_chip = each // resident * wave(resident) + wave(each % resident)
    memory = penalised_bytes / device.memory_bytes_per_cycle
    limits = {name: each * cycles for name, cycles in work.cycles_by_part(device).items()}
    limits |= {"memory": memory, "latency": on_chip - each * busy}
    return Estimate(
        _LAUNCH_SECONDS + overlap(on_chip, memory) / device.gigahertz / 1e9,
        max(limits, key=limits.__getitem__),
        traffic_bytes,
        tasks / (device.multiprocessors * resident),
        Terms(tasks, resident, work, cycles_alone, traffic_bytes, penalised_bytes),
    )


def with_sum_of_parts(estimate: Estimate, device: Device, parts: int, part_bytes: int) -> Estimate:
    """Adds the launch that totals a split sum."""
    if parts == 1:
        return estimate
    cycles = (parts + 1) * part_bytes / device.memory_bytes_per_cycle + 3 * MEMORY_LATENCY
    adding = _LAUNCH_SECONDS + cycles / device.gigahertz / 1e9
    return estimate._replace(seconds=estimate.seconds + adding, adding_seconds=adding)
