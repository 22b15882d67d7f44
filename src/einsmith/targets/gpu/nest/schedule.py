"""Shares a general statement's points among threads, and prints its expressions."""

from collections.abc import Iterable
from math import prod

from einsmith.ir import Access, Sizes, Statement
from einsmith.ir.dtypes import INT64, summed_in
from einsmith.ir.layouts import Layouts
from einsmith.ir.sizes import Size, blocks_along
from einsmith.planning.view import index_strides
from einsmith.targets.gpu.cost import LEAST_SECONDS
from einsmith.targets.gpu.declarations import MemberFunction
from einsmith.targets.gpu.devices import Device
from einsmith.targets.gpu.nest.places import Places
from einsmith.targets.gpu.schedule import Enumerator, Fields
from einsmith.targets.gpu.types import epilogue_text

_THREADS = 256
_POINTER_BYTES = 8
_LONGEST_RUN = 1024  # A thread joins no more values than this, unless its group is a whole block.

_FUNCTION = """\
template <class Call> static DEVICE {}(const Call &call, const Index *at) {{
{}    return {};
}}"""


class GpuNestSchedule:
    """Unless it `fixes_shape`, its source has no extent or stride, and so serves any shape."""

    family, threads, k_splits, is_wide = "nest", _THREADS, 1, True

    def __init__(
        self,
        statement: Statement,
        sizes: Sizes,
        layouts: Layouts,
        device: Device,
        fixes_shape: bool,
    ) -> None:
        self.device, self._layouts, self.fixes_shape = device, layouts, fixes_shape
        self.accesses, output = (*statement.reads, statement.output), statement.output
        self.sum_type, self.scatters = summed_in(output.dtype), not output.is_affine
        self.numbers: list[int] = []  # A call passes these, after the tensors.

        # Points that differ in an outer index never write the same element.
        irregular = output.periodic | {x.axis for x in output.lookups}
        direct = [x for axis, x in enumerate(output.subscripts) if axis not in irregular]
        outer = list({x.terms[0][0]: None for x in direct if len(x.terms) == 1})
        steps = index_strides(output, layouts[output.tensor].strides)
        outer.sort(key=lambda index: -abs(steps[index]))
        self._indices = [*outer, *(x for x in statement.kept if x not in outer)]
        extents = [sizes[index] for index in self._indices]
        self.points = prod(extents)
        self.shape: Fields = {"extents": [*extents, 1]}
        self.group = self._group(
            statement, prod(extents[: len(outer)]), prod(extents[len(outer) :])
        )
        self.blocks = blocks_along([prod(extents[: len(outer)])], [_THREADS // self.group])
        self.shared_bytes = _THREADS * (self.sum_type.itemsize + _POINTER_BYTES)

        self._places = Places(self._indices, layouts, self.accesses, self._pointer, self._number)
        value, place = self._value(statement), self._place(output)
        self.constants: Fields = {
            "Sum": self.sum_type,
            "Result": output.dtype,
            "Index": INT64,
            "REDUCTION": Enumerator("Reduction", statement.reduction.upper()),
            "SCATTERS": self.scatters,
            "ACCUMULATES": statement.accumulates,
            "RANK": len(extents),
            "OUTER_RANK": len(outer),
            "TENSORS": len(self.accesses),
            "NUMBERS": len(self.numbers),
            "THREADS": _THREADS,
            "GROUP": self.group,
            "BLOCKS_PER_SM": 1,
            "value": value,
            "place": place,
        }

    def _group(self, statement: Statement, outer: int, inner: int) -> int:
        """Threads share an output if it has many values, they lie together, or outputs are few."""
        if self.scatters:
            return _THREADS
        largest = max(statement.reads, key=lambda x: self._layouts[x.tensor].bytes, default=None)
        steps = index_strides(largest, self._layouts[largest.tensor].strides) if largest else {}
        is_along = min(steps, key=lambda x: abs(steps[x]), default=None) in statement.reduced
        resident = self.device.multiprocessors * self.device.resident_threads
        wanted = max(32 * is_along, resident // max(1, int(outer)), int(inner) // _LONGEST_RUN)
        return 1 << max(1, min(wanted, int(inner), _THREADS)).bit_length() - 1

    def _value(self, statement: Statement) -> MemberFunction:
        reads = self._declarations(x for read in statement.extras for x in (*read.tables, read))
        value = epilogue_text(
            statement.epilogue, self._places.value, lambda x: f"!{self._pointer(x)}"
        )
        return MemberFunction(_FUNCTION.format("Sum value", reads, value))

    def _place(self, output: Access) -> MemberFunction:
        reads = self._declarations(output.tables)
        offset, *inside = self._places.location(output)
        place = f"(Result *)call.tensors[{len(self.accesses) - 1}] + ({offset})"
        place = f"{inside[0]} ? {place} : nullptr" if inside else place
        return MemberFunction(_FUNCTION.format("Result *place", reads, place))

    def _declarations(self, reads: Iterable[Access]) -> str:
        return "".join(f"    {self._places.declaration(x)}\n" for x in dict.fromkeys(reads))

    def _pointer(self, access: Access) -> str:
        return f"call.tensors[{self.accesses.index(access)}]"

    def _number(self, value: int) -> str:
        if self.fixes_shape and not isinstance(value, Size):
            return str(value)
        self.numbers.append(value)
        return f"call.numbers[{len(self.numbers) - 1}]"


def least_seconds(accesses: Iterable[Access], layouts: Layouts, device: Device) -> float:
    """Returns a bound on a nest's time, which is one pass over each tensor."""
    traffic = sum(layouts[name].bytes for name in {access.tensor for access in accesses})
    return LEAST_SECONDS + traffic / device.gigabytes_per_second / 1e9
