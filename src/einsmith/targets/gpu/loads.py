"""How an operand's tile reaches shared memory (kernels/load.cuh), and at what cost."""

from functools import cache, partial
from math import gcd
from typing import NamedTuple

from einsmith.integers import ceil_div
from einsmith.planning.view import A, Axis, B, C
from einsmith.targets.gpu.cost import BlockWork, memory_penalty
from einsmith.targets.gpu.devices import LINE_BYTES, VECTOR_BYTES, WARP, Device
from einsmith.targets.gpu.digits import Digit, DigitOrder, Digits, footprint, leading, size_of
from einsmith.targets.gpu.instructions import GpuInstruction
from einsmith.targets.gpu.product import NARROW_LIMIT, GpuProduct, count
from einsmith.targets.gpu.schedule import Enumerator, Fields, TensorMap

BOX = 64  # The rows of a K-major box that TMA copies. Any other box is square.

# TMA moves bits, but for float32, which it rounds to TF32.
_MAP_ELEMENTS = {1: "UINT8", 2: "UINT16", 4: "TFLOAT32"}
_LEAST_USES = 32  # of each element, for a copy of its operand to be worth weighing
_INSTRUCTIONS_PER_COPY = {"ASYNC": 6, "REGISTERS": 9, "SHIFTED": 36}


class TileSide(NamedTuple):
    """One side of a tile."""

    order: DigitOrder
    size: int

    @property
    def span(self) -> int:
        return self.size - self.size % self.order.unit

    @property
    def tiles(self) -> int:
        return ceil_div(self.order.size, self.span)


class TileLoad(NamedTuple):
    tensor: int
    rows: int
    k: int
    k_major: bool
    copy: str  # a member of `Copy` in kernels/elements.cuh
    vector: int
    permutes_k: bool
    has_partial_vectors: bool
    bound_along_vectors: int  # which of the operand's bounds a vector can cross, or -1
    work: BlockWork  # for one step
    memory_penalty: float
    tensor_map: TensorMap | None = None

    @property
    def lines(self) -> int:
        return self.rows if self.k_major else self.k

    @property
    def line_length(self) -> int:
        return self.k if self.k_major else self.rows

    def pitch(self, instruction: GpuInstruction) -> int:
        """Returns the least distance between lines at which a warp has no bank conflict."""
        size = instruction.element.itemsize
        if instruction.kind == "WGMMA":
            return self.line_length
        if instruction.kind in ("FMA", "MMA_16_BIT", "MMA_8_BIT", "MFMA"):
            unit = VECTOR_BYTES // size  # Eight lanes read 16 bytes from eight lines.
        else:
            unit = 4 if self.k_major else 32 // size  # Four lanes lie along K.
        return (ceil_div(self.line_length, unit) | 1) * unit

    def tile_bytes(self, instruction: GpuInstruction) -> int:
        return self.lines * self.pitch(instruction) * instruction.element.itemsize

    def copies(self, threads: int) -> int:
        """Returns how many copies each thread makes in a step."""
        return _share_out(self.lines, self.line_length // self.vector, threads)[0]

    def _lanes(self, instruction: GpuInstruction, threads: int) -> int:
        vectors = self.line_length // self.vector
        if instruction.kind == "WGMMA":  # A thread's copies must all have one swizzle.
            return self.k // self.vector
        return _share_out(self.lines, vectors, threads)[1]

    def registers_per_copy(self, product: GpuProduct) -> int:
        """Returns the registers that a copy holds while it is in flight."""
        if self.copy == "REGISTERS":
            return ceil_div(self.vector * product.itemsizes[self.tensor], 4)
        return 9 if self.copy == "SHIFTED" else 0

    def constants(self, product: GpuProduct, instruction: GpuInstruction, threads: int) -> Fields:
        return {
            "Type": product.dtypes[self.tensor],
            "TENSOR": self.tensor,
            "ROWS": self.rows,
            "K_MAJOR": self.k_major,
            "PITCH": self.pitch(instruction),
            "COPY": Enumerator("Copy", self.copy),
            "VECTOR": self.vector,
            "LANES": self._lanes(instruction, threads),
            "PERMUTES_K": self.permutes_k,
            "HAS_PARTIAL_VECTORS": self.has_partial_vectors,
            "BOUND_ALONG_VECTORS": self.bound_along_vectors,
        }

    def __str__(self) -> str:
        how = {
            "ASYNC": "copied asynchronously",
            "REGISTERS": "copied through registers",
            "SHIFTED": "realigned by funnel shifts",
            "TMA": "copied by TMA",
        }[self.copy]
        vectors = "" if self.copy == "TMA" else f" {self.vector} at a time"
        along = "K" if self.k_major else "the rows" if self.tensor == A else "the columns"
        return f"{how}{vectors} along {along}" + ", with K permuted" * self.permutes_k


@cache
def _share_out(lines: int, vectors: int, threads: int) -> tuple[int, int]:
    """Returns the fewest copies for each thread, and how many threads then share a line."""
    options = [
        (ceil_div(lines, threads // lanes) * (vectors // lanes), -lanes)
        for lanes in range(1, min(vectors, threads) + 1)
        if vectors % lanes == 0 and (lanes >= 8 or lanes == vectors)
    ]
    copies, negated_lanes = min(options)
    return copies, -negated_lanes


def preferred_multiple(product: GpuProduct, tensor: int, instruction: GpuInstruction) -> int:
    """Returns the number that an operand's first digit must divide by, for the widest copies."""
    if product.unit_axes[tensor] and instruction.element.itemsize <= 2:
        return VECTOR_BYTES // instruction.element.itemsize
    return product.widths[tensor]


def awkward_tensors(product: GpuProduct, device: Device) -> list[int]:
    """Returns the tensors whose layouts would starve the instructions.

    A tile has one batch entry, so in any type it wastes sectors where the batch is innermost.
    """
    uses = {A: count(product.n), B: count(product.m)}
    awkward = {tensor for tensor in (A, B, C) if product.unit_axes[tensor] in product.batch}
    if min(uses.values()) < _LEAST_USES:
        awkward = set()  # The streaming kernel follows the batch.
    size = max(product.itemsizes[A], product.itemsizes[B])
    if size > (4 if product.allows_tf32 else 2):
        return sorted(awkward)
    units = [product.unit_axes[tensor] for tensor in (A, B)]
    k_major = [axis in product.k for axis in units]
    disagree = all(k_major) and units[A] != units[B]
    disagree |= not any(k_major) and size != 2 and device.rates.wgmma > 0
    for tensor in (A, B):
        if uses[tensor] >= _LEAST_USES and (disagree or not _has_whole_vectors(product, tensor)):
            awkward.add(tensor)
    return sorted(awkward)


def _has_whole_vectors(product: GpuProduct, tensor: int) -> bool:
    is_wide = product.widths[tensor] * product.itemsizes[tensor] == VECTOR_BYTES
    axis = product.unit_axes[tensor]
    return bool(axis and is_wide and not _bounds_moved(product, tensor, Digit(axis, 1)))


def plan_load(
    product: GpuProduct,
    device: Device,
    instruction: GpuInstruction,
    tensor: int,
    rows: TileSide,
    k: TileSide,
) -> TileLoad | None:
    """Returns the best way to copy the operand, or None if it cannot be read in these orders."""
    size = product.itemsizes[tensor]
    k_digits = k.order.second_digits if tensor == B else k.order.digits
    k_major = _spread(k_digits, tensor, size) <= _spread(rows.order.digits, tensor, size)
    plan = partial(_plan_along, product, device, instruction, tensor, rows, k)
    load, across = plan(k_major), rows.order.digits if k_major else k_digits
    # A window's taps and its positions are both adjacent, but only one may be long enough.
    if load and load.vector == 1 and across and across[0].stride(tensor) == 1:
        other = plan(not k_major)
        return other if other and other.vector > 1 else load
    return load


def _plan_along(
    product: GpuProduct,
    device: Device,
    instruction: GpuInstruction,
    tensor: int,
    rows: TileSide,
    k: TileSide,
    k_major: bool,
) -> TileLoad | None:
    size, element_size = product.itemsizes[tensor], instruction.element.itemsize
    permutes_k = tensor == B and bool(k.order.high)
    if permutes_k and not k_major:
        return None
    row_digits = rows.order.digits
    k_digits = k.order.second_digits if permutes_k else k.order.digits
    area = footprint(leading(row_digits, rows.span) + leading(k_digits, k.size), tensor, size)
    elements = rows.size * k.size
    known = (tensor, rows.size, k.size, k_major)
    is_wgmma = instruction.kind == "WGMMA"
    is_plain = instruction.takes_as_it_is(product.dtypes[tensor]) and device.copies_async
    if is_wgmma and is_plain and (boxes := _boxes(product, tensor, rows, k, k_major)):
        work = BlockWork(0, elements * size / LINE_BYTES, 20, area.sector_bytes)
        vector = VECTOR_BYTES // size
        return TileLoad(*known, "TMA", vector, False, False, -1, work, memory_penalty(area), boxes)

    major, minor_digits = (k, row_digits) if k_major else (rows, k_digits)
    first = major.order.vector_digit(permutes_k)
    copy, vector = _copy_for(product, tensor, element_size, is_plain, first, major.span, permutes_k)
    whole = 1 if permutes_k else gcd(_width_across(product, tensor, major.order.digits), major.span)
    whole = gcd(whole, VECTOR_BYTES // element_size)
    if whole >= (vector / 2 if copy == "SHIFTED" else 2 * vector):
        copy = "ASYNC" if is_plain and whole * size >= 4 else "REGISTERS"
        vector, first = whole, None
    in_line = k.size if is_wgmma else min(major.size, WARP * vector)
    along = leading(k_digits if k_major else row_digits, in_line)
    request = footprint(along + leading(minor_digits, WARP * vector // in_line), tensor, size)
    passes = max(1, WARP * vector * element_size / LINE_BYTES)
    shared_memory = 1 + max(request.lines, passes) * (2 if copy == "SHIFTED" else 1)
    instructions = _INSTRUCTIONS_PER_COPY[copy] + 2 * len(product.bounds_of(tensor))
    if copy != "ASYNC":
        shared_memory += vector if permutes_k else passes
        instructions += 4 * vector * permutes_k
    if is_wgmma and element_size == 4 and k_major:  # The tile is then rounded to TF32 in place.
        shared_memory, instructions = shared_memory + 2 * passes, instructions + 2 + vector
    requests = elements / vector / WARP
    # Only copies of 16 bytes bypass L1, which otherwise joins up the requests of a step.
    bypasses = copy == "ASYNC" and vector * size == VECTOR_BYTES
    filled = min(1, rows.order.size / rows.size) * min(1, k.order.size / k.size)
    l2_bytes = requests * filled * request.sector_bytes if bypasses else area.sector_bytes
    work = BlockWork(0, requests * shared_memory, requests * instructions, l2_bytes)
    crossed = next(iter(_bounds_moved(product, tensor, first)), -1) if vector > 1 else -1
    is_partial = copy == "SHIFTED" or bool(first and first.axis.extent % vector)
    return TileLoad(
        *known, copy, vector, permutes_k, is_partial, crossed, work, memory_penalty(area)
    )


def _spread(digits: Digits, tensor: int, size: int) -> tuple[float, int]:
    """Returns how far apart the lanes of a warp would read, if they followed these digits."""
    if not digits or not digits[0].stride(tensor):
        return float("inf"), 0
    stride, lanes = abs(digits[0].stride(tensor)), leading(digits, 8)
    return footprint(lanes, tensor, size).runs / size_of(lanes), stride


def _bounds_moved(product: GpuProduct, tensor: int, digit: Digit | None) -> dict[int, int]:
    """Returns how far a digit moves along the operand's bounded axes, where it moves at all."""
    moves = [digit.axis.moves[at] for at in product.bounds_of(tensor)] if digit else []
    return {at: move for at, move in enumerate(moves) if move}


def _width_across(product: GpuProduct, tensor: int, digits: Digits) -> int:
    """Returns the widest vector across several whole indices, such as a filter's taps."""
    run = 1
    inside: list[Axis] = []
    for digit in digits:
        is_whole = digit.radix == digit.axis.extent and digit.stride(tensor) == run
        if not is_whole or _bounds_moved(product, tensor, digit):
            break
        run, inside = run * digit.radix, [*inside, digit.axis]
    others = [axis.strides[tensor] for axis in product.axes if axis not in inside]
    aligned = gcd(VECTOR_BYTES, product.alignments[tensor]) // product.itemsizes[tensor]
    return gcd(run, aligned, *others) if len(inside) > 1 and product.exact is product else 1


def _copy_for(
    product: GpuProduct,
    tensor: int,
    size: int,
    is_plain: bool,
    first: Digit | None,
    span: int,
    permutes_k: bool,
) -> tuple[str, int]:
    """Returns the way to copy and its vector. `is_plain` says that it could be asynchronous."""
    may_be_async = is_plain and size >= 4
    if not first or first.stride(tensor) != 1 or (permutes_k and may_be_async):
        return "ASYNC" if may_be_async else "REGISTERS", 1
    vector = gcd(product.widths[tensor], first.radix, span, VECTOR_BYTES // size)
    widest = VECTOR_BYTES // size
    can_shift = gcd(first.radix, span) % widest == 0 and size <= 2 and not product.is_generic
    if moves := list(_bounds_moved(product, tensor, first).values()):
        if can_shift and moves == [1]:
            return "SHIFTED", widest
        vector = 1
    if is_plain and not permutes_k and vector * size >= (8 if can_shift else 4):
        return "ASYNC", vector
    vector = gcd(vector, first.axis.extent)  # Through registers, a vector is whole or absent.
    return ("SHIFTED", widest) if can_shift and vector * size < 8 else ("REGISTERS", vector)


def _boxes(
    product: GpuProduct, tensor: int, rows: TileSide, k: TileSide, k_major: bool
) -> TensorMap | None:
    """Returns the tensor map for `copy_boxes` (hopper/hopper.cu), if boxes make up the tile."""
    sides, size = (rows.order, k.order), product.itemsizes[tensor]
    box_rows = BOX if k_major else k.size
    is_aligned = product.widths[tensor] * size >= VECTOR_BYTES
    if not is_aligned or len(product.batch) > 1 or product.bounds_of(tensor):
        return None
    if product.takes_any_size:
        return None
    if any(x.high or len(x.rest) > 1 or not x.low for x in sides):
        return None
    if rows.order.low[0].radix % box_rows or k.order.low[0].radix % k.size:
        return None
    lowest = [order.low[0].axis for order in (sides[::-1] if k_major else sides)]
    others = [[digit.axis for digit in order.rest] for order in sides] + [list(product.batch)]
    axes = [*lowest, *(group[0] if group else None for group in others)]
    axes = [axis and product.exact_axis(axis) for axis in axes]
    extents = tuple(axis.extent if axis else 1 for axis in axes)
    strides = tuple(axis.strides[tensor] * size if axis else VECTOR_BYTES for axis in axes)
    fits = max(x.size for x in sides) < NARROW_LIMIT and all(0 < x < 2**40 for x in strides)
    if lowest[0] != product.unit_axes[tensor] or not fits:
        return None
    element = f"CU_TENSOR_MAP_DATA_TYPE_{_MAP_ELEMENTS[size]}"
    return TensorMap(element, extents, strides[1:], (k.size, box_rows, 1, 1, 1))
