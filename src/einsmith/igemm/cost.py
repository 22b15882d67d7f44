"""Counts the work of a tunable's workgroup, in the terms of the GPU cost model.

The counts follow from the tunable's fields. No timing on an AMD card has corrected them.
"""

from math import gcd, prod
from typing import NamedTuple

from einsmith.igemm import resources
from einsmith.igemm.tunables import WAVE, Tunable
from einsmith.igemm.validity import Gemm
from einsmith.integers import ceil_div
from einsmith.ir.dtypes import FLOAT16, FLOAT32
from einsmith.targets.gpu.cost import (
    BLOCK_START_CYCLES,
    MEMORY_LATENCY_CYCLES,
    SCHEDULERS,
    STORE_COST,
    BlockWork,
    LaunchEstimate,
    estimate_launch,
    memory_penalty,
)
from einsmith.targets.gpu.devices import AMD_DEVICES, LINE_BYTES, Device
from einsmith.targets.gpu.digits import Footprint
from einsmith.targets.gpu.instructions import MFMAS

_HALVES = 2  # A wave has 64 lanes, and the model counts instructions of 32.
_BARRIER_CYCLES = 60
_LOOP_INSTRUCTIONS = 8
_WINDOW_INSTRUCTIONS = 16  # With nxe = 1, these move to the next taps and test their bounds.
_START_INSTRUCTIONS = 200
_LANE_BYTES = {"fp32": 4, "fp16": 8}  # A lane holds this much of a matrix instruction's operand.


class TunableCost(NamedTuple):
    waste: float  # This share of the multiply-adds is padding.
    workgroups: int
    estimate: LaunchEstimate


def cost_of(tunable: Tunable, gemm: Gemm, device: Device) -> TunableCost:
    """Estimates the cost of a valid tunable."""
    (rows, columns, tile_k), convolution = tunable.tile, gemm.convolution
    down, across = ceil_div(gemm.m, rows), ceil_div(gemm.n(tunable), columns)
    steps, launches = ceil_div(gemm.k, tile_k), convolution.batch // gemm.batch
    workgroups = convolution.groups * down * across * launches

    step, ends = _step_work(tunable, gemm, device), _end_work(tunable, gemm)
    # Each wave has one matrix core, and the next operands load while it multiplies.
    share = min(tunable.waves / SCHEDULERS, 1)
    step_alone = max(step.cycles(device) / share, MEMORY_LATENCY_CYCLES) + _BARRIER_CYCLES
    estimate = estimate_launch(
        device,
        workgroups,
        _resident(tunable, device),
        ends.plus(step, steps),
        BLOCK_START_CYCLES + ends.cycles(device) / share + steps * step_alone,
        *_traffic(tunable, gemm, device, down, across * launches),
    )
    padded = workgroups * steps * rows * columns * tile_k
    return TunableCost(1 - convolution.multiply_adds / padded, workgroups, estimate)


def _resident(tunable: Tunable, device: Device) -> int:
    registers = resources.allotted_registers(tunable, device)
    by_registers = device.thread_registers // registers * SCHEDULERS // tunable.waves
    by_lds = device.shared_bytes // resources.lds_bytes(tunable)
    return max(min(by_registers, by_lds, device.resident_threads // tunable.threads), 1)


def _rate(tunable: Tunable, device: Device) -> float:
    """Returns the MFMA's rate. One of several small blocks is taken to run at gfx908's rate."""
    own = [x for x in MFMAS if x.element == (FLOAT32 if tunable.precision == "fp32" else FLOAT16)]
    shape = tunable.wave_tile_m, tunable.wave_tile_n, tunable.wave_tile_k
    whole = (x.rate(device) for x in own if (x.side, x.side, x.k) == shape)
    return next(whole, own[0].rate(AMD_DEVICES["gfx908"]))


def _runs(number: int, elements: int, pitch: int, gemm: Gemm) -> Footprint:
    """Returns the footprint of `number` runs of `elements` each, in rows of `pitch`."""
    size = gemm.element_bytes
    return Footprint(number, min(elements, pitch) * size, gcd(pitch * size, LINE_BYTES))


def _input_runs(tunable: Tunable, gemm: Gemm) -> Footprint:
    _, columns, tile_k = tunable.tile
    span = (tunable.nxb - 1) * gemm.convolution.stride[-1] + 1
    number = min(tile_k, gemm.k) * columns // tunable.nxb
    area = _runs(number, span, prod(gemm.convolution.image), gemm)
    return area if gemm.is_unit else area._replace(alignment=gemm.element_bytes)


def _output_runs(tunable: Tunable, gemm: Gemm) -> Footprint:
    rows, columns, _ = tunable.tile
    return _runs(min(rows, gemm.m) * columns // tunable.nxb, tunable.nxb, gemm.positions, gemm)


def _step_work(tunable: Tunable, gemm: Gemm, device: Device) -> BlockWork:
    rows, columns, tile_k = tunable.tile
    slices = tile_k // tunable.wave_tile_k
    down = tunable.wave_rows // tunable.wave_tile_m
    across = tunable.wave_columns // tunable.wave_tile_n
    reads = slices * (down + across)  # Each wave makes these from LDS.
    read = tunable.waves * reads * WAVE * _LANE_BYTES[tunable.precision]
    instructions = slices * down * across + reads + 2 * resources.loads(tunable)
    instructions += _LOOP_INSTRUCTIONS + _WINDOW_INSTRUCTIONS * tunable.nxe
    areas = _runs(min(rows, gemm.m), tile_k, gemm.k, gemm), _input_runs(tunable, gemm)
    return BlockWork(
        rows * columns * tile_k / _rate(tunable, device),
        (read + tunable.bytes_of((rows + columns) * tile_k)) / LINE_BYTES,
        tunable.waves * instructions * _HALVES,
        sum(area.sector_bytes for area in areas),
    )


def _end_work(tunable: Tunable, gemm: Gemm) -> BlockWork:
    """Returns the work of the prologue, and of the epilogue's write-back through LDS."""
    rows, columns, _ = tunable.tile
    instructions = _START_INSTRUCTIONS + 3 * resources.accumulators(tunable)
    return BlockWork(
        0,
        2 * tunable.bytes_of(rows * columns) / LINE_BYTES,
        tunable.waves * instructions * _HALVES,
        STORE_COST * _output_runs(tunable, gemm).sector_bytes,
    )


def _traffic(
    tunable: Tunable, gemm: Gemm, device: Device, down: int, across: int
) -> tuple[float, float]:
    """Returns the bytes to and from memory, and the same with short runs penalised."""
    x, w, y = (tunable.bytes_of(prod(gemm.convolution.shape(name))) for name in "xwy")
    # What a group cannot keep in L2 is read again: the input for each row of tiles, and the filter
    # each time that the chip is filled.
    room = device.l2_bytes * gemm.convolution.groups
    x *= down if x > room else 1
    w *= ceil_div(across, device.multiprocessors) if w > room else 1
    reading, writing = (memory_penalty(runs(tunable, gemm)) for runs in (_input_runs, _output_runs))
    return x + w + y, x * reading + w + y * writing
