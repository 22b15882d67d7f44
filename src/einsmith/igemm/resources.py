"""Estimates what a tunable's kernel takes of a compute unit, and which limits it exceeds.

MISA alone knows its registers. The estimates here are not below its counts for any tunable of the
original enumerator's forward lists.
"""

from collections.abc import Iterator
from math import prod

from einsmith.igemm.tunables import Fault, Tunable
from einsmith.targets.gpu.devices import VECTOR_BYTES, Device

_MOST_THREADS = 1024
_MOST_SCALAR_REGISTERS = 102  # MISA stops here.
_OTHER_SCALAR_REGISTERS = 54  # There is also one offset for each load.
_OTHER_VECTOR_REGISTERS = 70  # There is also one for each element on its way to LDS.


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def operand_bytes(tunable: Tunable) -> int:
    """Returns the LDS that the operands take in one pass of the main loop."""
    rows, columns, tile_k = tunable.tile
    return _power_of_two(sum(_power_of_two(tunable.bytes_of(tile_k * x)) for x in (rows, columns)))


def lds_bytes(tunable: Tunable) -> int:
    """Returns the LDS that MISA allots, which it doubles for fp16.

    It also enlarges a small amount for the result, to 32 KiB at most.
    """
    return operand_bytes(tunable) * (1 if tunable.precision == "fp32" else 2)


def accumulators(tunable: Tunable) -> int:
    return tunable.gemm_m_per_block * tunable.gemm_n_per_block // tunable.threads


def loads(tunable: Tunable) -> int:
    """Counts one thread's loads in one pass. The input is contiguous only along its last axis."""
    filters = prod(tunable.tensor_a_thread_lengths) // tunable.filter_vector
    return filters + prod(tunable.tensor_b_thread_lengths[:3])


def vector_registers(tunable: Tunable) -> int:
    copied = prod(tunable.tensor_a_thread_lengths) + prod(tunable.tensor_b_thread_lengths)
    return max(_OTHER_VECTOR_REGISTERS + copied, accumulators(tunable))


def scalar_registers(tunable: Tunable) -> int:
    return _OTHER_SCALAR_REGISTERS + loads(tunable)


def allotted_registers(tunable: Tunable, device: Device) -> int:
    """Returns a thread's registers. Where the file is split in halves, it gets as many of each."""
    needs = vector_registers(tunable), accumulators(tunable)
    return 2 * max(needs) if device.splits_registers else sum(needs)


def certain_excesses(tunable: Tunable, device: Device) -> Iterator[Fault]:
    """Yields the limits that any generator would exceed, in any direction and layout."""
    for key, needed, limit, what in (
        ("tensor_a_cluster_lengths", tunable.threads, _MOST_THREADS, "threads in a workgroup"),
        ("gemm_k_per_block", operand_bytes(tunable), device.block_shared_bytes, "bytes of LDS"),
        ("gemm_m_per_block", accumulators(tunable), device.thread_registers // 2, "accumulators"),
    ):
        if needed > limit:
            yield Fault(key, f"it needs {needed:,} {what}, and {device.gfx} allows {limit:,}")


def likely_excesses(tunable: Tunable, device: Device) -> Iterator[Fault]:
    """Yields the limits that a forward NCHW kernel, as MISA writes it, would exceed."""
    if (width := tunable.bytes_of(tunable.filter_vector)) > VECTOR_BYTES:
        yield Fault(
            "tensor_a_thread_lengths",
            f"it loads {width} bytes of the filter at once, and MISA cannot assemble a load of "
            f"over {VECTOR_BYTES}",
        )
    registers = device.thread_registers
    for needed, limit, what in (
        (lds_bytes(tunable), device.block_shared_bytes, "bytes of LDS"),
        (vector_registers(tunable), registers // 2, "vector registers"),
        (allotted_registers(tunable, device), registers, "vector registers and accumulators"),
        (scalar_registers(tunable), _MOST_SCALAR_REGISTERS, "scalar registers"),
    ):
        if needed > limit:
            yield Fault(
                "gemm_k_per_block",
                f"it needs about {needed:,} {what}, and the limit on {device.gfx} is {limit:,}",
            )


def excess_of(tunable: Tunable, device: Device) -> str | None:
    faults = (*certain_excesses(tunable, device), *likely_excesses(tunable, device))
    return faults[0].text if faults else None
