"""What workers run. A task writes only to memory that it allocated, so it can be run again."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from einsmith.frontends.subscripts import Subscripts
from einsmith.ir.dtypes import Array, DType, as_dtype, can_cast, common_type, convert, summed_in
from einsmith.runtime import recording
from einsmith.runtime.arrays import adopt
from einsmith.runtime.contractions import contract_operands
from einsmith.runtime.cpu.numpy_sums import store_scaled
from einsmith.runtime.cpu.operands import HostOperands
from einsmith.runtime.options import Options
from einsmith.runtime.scales import Scales, make_scales

Cut = tuple[Any, ...]  # takes a block out of its chunk, without the axes that broadcast


class Reading(NamedTuple):
    declared: DType
    converted: DType
    conjugate: bool


class Product(NamedTuple):
    """What is done to each block of one factor, or each pair of blocks of two."""

    subscripts: Subscripts
    readings: tuple[Reading, ...]
    sum_type: DType
    alpha: Any


class Ending(NamedTuple):
    """What makes a chunk of the result out of a complete total."""

    dtype: DType
    unit_axes: tuple[int, ...]


def add_products(
    product: Product, cuts: Sequence[Cut], ending: Ending | None, earlier: Any, *chunks: Any
) -> Any:
    """`chunks` and `cuts` hold the factors of each product in turn."""
    total = None if earlier is None else np.array(earlier, order="C")
    count = len(product.readings)
    for start in range(0, len(chunks), count):
        blocks = [
            _read(chunks[at], reading)[cuts[at]]
            for at, reading in enumerate(product.readings, start)
        ]
        total = _add_product(product, blocks, total)
    assert total is not None
    return _end(total, ending)


class _Blocks(HostOperands):
    """Plans are for one thread, since the scheduler already runs a task on each core."""

    threads, gives_bare_arrays = 1, True
    finds_aliases = False  # Whether equal chunks share memory depends on the scheduler.

    def __init__(self, given: Sequence[Array]) -> None:
        super().__init__(given, ["a chunk"] * len(given))
        self.traits, self.are_plain = (_Blocks, *self.traits), False


@recording.recorded
def _add_product(product: Product, blocks: Sequence[Array], total: Any) -> Any:
    conjugates = tuple([reading.conjugate for reading in product.readings])
    scales = make_scales(product.alpha, int(total is not None))
    options = Options(total, product.sum_type, scales=scales, conjugates=conjugates)
    operands = _Blocks(blocks if total is None else (*blocks, total))
    if total is not None:
        sizes = {
            x: n
            for y, block in zip(product.subscripts.inputs, blocks, strict=True)
            for x, n in zip(y, block.shape, strict=True)
        }
        if total.shape != tuple(map(sizes.get, product.subscripts.output)):
            shapes = " and ".join(str(x.shape) for x in blocks)
            raise ValueError(f"chunks of shape {shapes} are not as their Dask arrays declare")
    return contract_operands(product.subscripts, operands, options)


def add_totals(ending: Ending | None, first: Array, second: Array, *others: Array) -> Any:
    with np.errstate(all="ignore"):  # as in the kernels
        total = np.add(first, second, out=np.empty(first.shape, first.dtype))
        for other in others:
            total += other
    return _end(total, ending)


def add_to_out(product: Any, old: Any, beta: Any, dtype: DType) -> Any:
    """`product + beta * old`, rounded once."""
    product, old = adopt(product, "the product").array, adopt(old, "out").array
    sum_type = summed_in(common_type((product.dtype, old.dtype)))
    total = np.array(convert(old, sum_type))
    store_scaled(np.array(convert(product, sum_type)), total, Scales(1, beta))
    return converted(total, dtype)


def converted(chunk: Any, dtype: DType) -> Any:
    """As Dask holds it: bfloat16 in its public type, and rank 0 as a scalar."""
    with np.errstate(all="ignore"):
        array = convert(adopt(chunk, "a chunk").array, as_dtype(dtype))
    array = array if array.dtype == dtype else array.view(dtype)
    return array if array.ndim or dtype.hasobject else array[()]


def _end(total: Array, ending: Ending | None) -> Any:
    if ending is None:
        return total
    return converted(np.expand_dims(total, ending.unit_axes), ending.dtype)


def _read(chunk: Any, reading: Reading) -> Array:
    """Strides decide the order of a sum, and only C's and Fortran's survive a move or a spill."""
    array = adopt(chunk, "a chunk").array
    if array.dtype != reading.declared and not can_cast(array.dtype, reading.declared, "same_kind"):
        raise TypeError(
            f"a chunk has dtype {array.dtype}, but its Dask array declares {reading.declared}"
        )
    if not (array.flags.forc and array.flags.aligned):
        array = array.copy("A")
    return convert(array, reading.converted)
