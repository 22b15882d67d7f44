"""An exported function's arguments, and the workload in terms of them."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from einsmith.export import index_checks
from einsmith.export.names import Names
from einsmith.frontends.formula import Formula
from einsmith.frontends.index_ranges import IndexRange, index_ranges
from einsmith.frontends.presets import AnyProblem, Layer
from einsmith.frontends.workload import Workload
from einsmith.ir import Access, Affine, Program
from einsmith.ir.dtypes import DType, name_of
from einsmith.ir.layouts import Layout
from einsmith.ir.sizes import Size, largest
from einsmith.planning.rewriting import map_accesses
from einsmith.targets.cpu.source import sum_type_for
from einsmith.targets.gpu.devices import Device

_MOST_SPANNED = "1e17"  # This many elements of any type have offsets that fit in 64 bits.
_LEAST_GUIDE = 2  # The planner drops an index that has one value.

_C_TYPES = {
    "float16": "uint16_t",
    "bfloat16": "uint16_t",
    "float32": "float",
    "float64": "double",
    "complex64": "es_complex64",
    "complex128": "es_complex128",
}
# As CUDA's own headers name them; the structs are declared, so that C can include the header.
_CUDA_TYPES = {
    "float16": "struct __half",
    "bfloat16": "struct __nv_bfloat16",
    "complex64": "struct float2",
    "complex128": "struct double2",
}


def runtime_of(device: Device | None) -> str:
    """Returns the prefix of the names in a GPU's runtime."""
    return "" if not device else "hip" if device.gfx else "cuda"


class ArrayParameter(NamedTuple):
    tensor: str
    name: str
    layout: Layout
    is_read: bool
    is_written: bool
    nesting: tuple[int, ...]  # These are its axes, the fastest first.
    is_table: bool = False  # Whether it is an index array.

    @property
    def dimensions(self) -> list[int]:
        return [self.layout.shape[axis] for axis in self.nesting]


class Stride(NamedTuple):
    """An argument that counts the elements between an array's neighbours along one axis."""

    name: str
    array: ArrayParameter
    axis: int
    least: str  # This much room is needed for the faster axes.

    @property
    def contiguous(self) -> int:
        return self.array.layout.strides[self.axis] // self.array.layout.dtype.itemsize


@dataclass(frozen=True)
class Interface:
    name: str
    text: str
    dtype: DType
    device: Device | None
    is_dynamic: bool
    is_column_major: bool
    guides: dict[str, int]  # These are the sizes that the user gave.
    workload: Workload
    arrays: list[ArrayParameter]
    extents: dict[str, int]  # These extents are arguments, and each has its guide.
    ties: list[tuple[str, str]]  # The two arguments of each pair must be equal.
    derived: dict[str, str]  # The other extents are these C expressions.
    suffix: str = ""  # In a library, this ends the names of the function's own helpers.
    scales: tuple[str, ...] = ()  # These name alpha and beta, if it takes them.
    strides: tuple[Stride, ...] = ()  # These are among the extents.

    @property
    def layouts(self) -> dict[str, Layout]:
        """Returns those of the arrays whose strides are arguments."""
        layouts = {x.array.tensor: x.array.layout for x in self.strides}
        for name, array, axis, *_ in self.strides:
            steps = list(layouts[array.tensor].strides)
            steps[axis] = Size.named(name, self.extents[name]) * self.dtype.itemsize
            layouts[array.tensor] = array.layout._replace(strides=tuple(steps))
        return layouts

    @property
    def contiguous(self) -> "Interface":
        """Returns the interface that it has without BLAS's arguments."""
        strides = {x.name for x in self.strides}
        extents = {name: guide for name, guide in self.extents.items() if name not in strides}
        return replace(self, extents=extents, scales=(), strides=())

    @property
    def scale_type(self) -> DType:
        sums = sum_type_for(self.dtype)
        return np.dtype(f"i{sums.itemsize}") if sums.kind == "u" else sums

    def with_scales(self, arguments: Sequence[str], scales: Sequence[str] = ()) -> list[str]:
        """Puts alpha first and beta before the result, as BLAS has them."""
        if not self.scales:
            return list(arguments)
        (alpha, beta), at = scales or self.scales, len(self.arrays) - 1
        return [alpha, *arguments[:at], beta, *arguments[at:]]

    @property
    def dtype_name(self) -> str:
        return name_of(self.dtype)

    @property
    def runtime(self) -> str:
        return runtime_of(self.device)

    @property
    def c_type(self) -> str:
        types = _C_TYPES | (_CUDA_TYPES if self.runtime == "cuda" else {})
        return types.get(self.dtype_name, f"{self.dtype_name}_t")

    @property
    def summary(self) -> str:
        sizes = " ".join(f"{index}={size}" for index, size in self.guides.items())
        kind = "for any extents, tiled for" if self.is_dynamic else "with"
        return f"In {self.dtype_name}" + f", {kind} {sizes}" * bool(sizes) + "."

    @property
    def arguments(self) -> list[str]:
        return [*(array.name for array in self.arrays), *self.extents]

    @property
    def extent_parameters(self) -> list[str]:
        return [f"int64_t {name}" for name in self.extents]

    def parameters(self, element: str) -> list[str]:
        index = "void" if element == "void" else "int64_t"
        arrays = [
            f"{'const ' * (not x.is_written)}{index if x.is_table else element} *{x.name}"
            for x in self.arrays
        ]
        if element == "void":
            return arrays + self.extent_parameters
        scale = _C_TYPES.get(name_of(self.scale_type), f"{self.scale_type}_t")
        scales = [f"{scale} {name}" for name in self.scales]
        return self.with_scales(arrays + self.extent_parameters, scales)

    @property
    def tables(self) -> list[ArrayParameter]:
        return [array for array in self.arrays if array.is_table]

    def ranges_of(self, table: ArrayParameter) -> list[IndexRange]:
        return [x for x in index_ranges(self.workload) if x.table == table.tensor]

    def index_test(self, table: ArrayParameter) -> str:
        ranges = self.ranges_of(table)
        return index_checks.index_test(ranges, table.layout, self.extents, self.in_arguments)

    def in_arguments(self, size: int) -> str:
        """Returns a size as C, with no derived extent in it."""
        return re.sub(
            r"\w+", lambda x: f"({self.derived[x[0]]})" if x[0] in self.derived else x[0], str(size)
        )

    @property
    def subscript_faults(self) -> list[str]:
        faults = []
        for pairs in index_checks.subscript_faults(self.workload):
            late = [pair for pair in pairs if any(isinstance(x, Size) for x in pair)]
            if late and all(x < y for x, y in pairs if (x, y) not in late):
                tests = [" < ".join(map(self.in_arguments, pair)) for pair in late]
                faults.append(f"({' && '.join(tests)})")
        fixed = [f"{x} != {y}" for x, y in self.ties if x.isdigit()]
        return list(dict.fromkeys(faults + fixed))

    @property
    def takes_windowed_extents(self) -> bool:
        return any(not name.startswith("extent_") for name in self.contiguous.extents)

    @property
    def extent_faults(self) -> list[str]:
        faults = [f"{x} < 0" for x in self.contiguous.extents] + [
            f"{x} != {y}" for x, y in self.ties
        ]
        for name, array, axis, least in self.strides:  # Each test keeps the next from overflowing.
            span = f"{name} * ({array.layout.shape[axis]} + 1.0)"
            faults += [f"{name} < {least}", f"{span} > {_MOST_SPANNED}"]
        return list(dict.fromkeys(faults + self.subscript_faults))

    @property
    def array_faults(self) -> list[str]:
        """An output or an index array may be NULL only if it is empty."""
        faults, written = [], [x for x in self.arrays if x.is_written or x.is_table]
        for array in written:
            late = [str(x) for x in array.layout.shape if isinstance(x, Size)]
            tests = [f"{self.derived.get(x, x)} > 0" for x in dict.fromkeys(late)]
            fault = " && ".join([f"!{array.name}", *tests])
            faults.append(f"({fault})" if tests and len(written) > 1 else fault)
        return faults

    def describe(self, array: ArrayParameter) -> str:
        if self.is_column_major:
            shape = f"({', '.join(map(str, array.dimensions))})" * bool(array.nesting)
        else:
            shape = "".join(f"[{extent}]" for extent in array.dimensions[::-1])
        use = "added to" if array.is_read else "written"
        return f"{array.name}{shape or '[1]'}" + f", {use}" * array.is_written

    @property
    def own_names(self) -> list[str]:
        return _own_names(self.name)

    def names(self) -> Names:
        """Returns a source of variables' names that clash with none of these arguments."""
        return Names([*self.own_names, *self.arguments, *self.derived, *self.scales])


def _own_names(name: str) -> list[str]:
    entries = [name, f"{name}_with_workspace", f"{name}_workspace_bytes"]
    return [*entries, "workspace", "stream", "state"]


def make_interface(
    problem: AnyProblem, dtype: DType, device: Device | None, name: str, is_dynamic: bool
) -> Interface:
    workload, names = problem.workload(dtype), Names(_own_names(name))
    guides, outputs = dict(workload.sizes), workload.program.outputs
    if not is_dynamic and (empty := [index for index, size in guides.items() if size == 0]):
        raise ValueError(f"index {empty[0]!r} has size 0, so there is nothing to export")
    tensors = [*(x for x in workload.inputs if x not in outputs), *dict.fromkeys(outputs)]
    spelled = {tensor: names.of("tensor", tensor) for tensor in tensors}

    periods = index_checks.irregular_axes(problem, dtype, is_dynamic)
    late = _LateSizes(workload, names, periods)
    if is_dynamic:
        is_layer = isinstance(problem, Layer)
        fixed = ["g"] if is_layer and guides["g"] == 1 else []
        declared = problem.shapes if isinstance(problem, Formula) else workload.shapes
        workload = late.bind(fixed, declared)

    layouts = workload.layouts({})
    written = {x.output.tensor for x in workload.program.statements}
    arrays = []
    for tensor, c_name in spelled.items():
        layout, is_read = layouts[tensor], tensor in workload.inputs
        nesting = tuple(workload.nestings.get(tensor) or range(len(layout.shape))[::-1])
        arrays.append(
            ArrayParameter(
                tensor,
                c_name,
                layout,
                is_read,
                tensor in written,
                nesting,
                tensor in workload.tables,
            )
        )
    return Interface(
        name,
        workload.text,
        dtype,
        device,
        is_dynamic,
        not isinstance(problem, Layer) and problem.is_column_major,
        guides,
        workload,
        arrays,
        late.extents,
        late.ties,
        late.derived,
    )


def with_blas_arguments(interface: Interface) -> Interface:
    """Adds alpha, beta, and a stride for each axis but an array's fastest."""
    names, strides = interface.names(), []
    for array in interface.arrays:
        step = 1
        for faster, axis in pairwise(array.nesting):
            name = names.fresh(f"{array.name}_stride_{axis + interface.is_column_major}")
            strides.append(Stride(name, array, axis, str(step * array.layout.shape[faster])))
            step = Size.named(name, 2)
    extents = interface.extents | {x.name: int(x.contiguous) for x in strides}
    scales = tuple(map(names.fresh, ("alpha", "beta")))
    return replace(interface, extents=extents, scales=scales, strides=tuple(strides))


class _LateSizes:
    """Puts variables in the place of a workload's extents."""

    def __init__(
        self, workload: Workload, names: Names, periods: Mapping[tuple[str, int], int | str | None]
    ) -> None:
        self._workload, self._names, self._periods = workload, names, periods
        self.extents: dict[str, int] = {}
        self.ties: list[tuple[str, str]] = []
        self.derived: dict[str, str] = {}
        self._sizes = dict(workload.sizes)
        # The keys of these two are a tensor's name and one of its axes.
        self._subscripts: dict[tuple[str, int], list[Affine]] = {}
        # These indices have the axis's extent.
        self._spanning: dict[tuple[str, int], list[str]] = {}
        for access in workload.accesses():
            for axis, subscript in enumerate(access.subscripts):
                self._subscripts.setdefault((access.tensor, axis), []).append(subscript)
                is_irregular = axis in access.periodic or any(
                    x.axis == axis for x in access.lookups
                )
                if subscript.index and axis not in access.bounded and not is_irregular:
                    self._spanning.setdefault((access.tensor, axis), []).append(subscript.index)
        for place, period in periods.items():
            if isinstance(period, str) and period in self._sizes:
                self._spanning.setdefault(place, []).append(period)

    def bind(self, fixed: Collection[str], declared: Collection[str]) -> Workload:
        """An axis that no index spans is an argument if its tensor's shape was `declared`."""
        workload, sizes = self._workload, self._sizes
        for index, size in sizes.items():
            sizes[index] = size if index in fixed else self._argument(f"extent_{index}", size)
        for plain in self._spanning.values():
            for index in plain[1:]:
                self._tie(sizes[plain[0]], sizes[index])
        for place, period in self._periods.items():
            if isinstance(period, int) and place in self._spanning:
                self._tie(period, sizes[self._spanning[place][0]])
        shapes = {
            tensor: tuple(
                self._extent(tensor, axis, extent, tensor in declared)
                for axis, extent in enumerate(shape)
            )
            for tensor, shape in workload.shapes.items()
        }

        def tightened(access: Access) -> Access:
            shape = shapes.get(access.tensor)
            inside = {
                axis
                for axis in access.bounded
                if shape and str(shape[axis]) in self.derived and _rises(access.subscripts[axis])
            }
            return replace(access, bounded=access.bounded - inside)

        statements = tuple(map_accesses(x, tightened) for x in workload.program.statements)
        program = Program(statements, workload.program.outputs)
        return replace(workload, program=program, sizes=sizes, shapes=shapes)

    def _argument(self, wanted: str, guide: int) -> int:
        name = self._names.fresh(wanted)
        self.extents[name] = guide
        return Size.named(name, max(guide, _LEAST_GUIDE))

    def _tie(self, first: int, second: int) -> None:
        if first != second:
            self.ties.append((str(first), str(second)))
            self._sizes.update({x: first for x, size in self._sizes.items() if size == second})

    def _extent(self, tensor: str, axis: int, guide: int, is_declared: bool) -> int:
        subscripts = self._subscripts[tensor, axis]
        if plain := self._spanning.get((tensor, axis)):
            return self._sizes[plain[0]]
        if isinstance(period := self._periods.get((tensor, axis)), int):
            return period
        if is_declared or (tensor, axis) in self._periods:
            return self._argument(f"{tensor}_extent_{axis}", guide)
        name = self._names.fresh(f"{tensor}_extent_{axis}")
        self.derived[name] = largest([0, *(x.range(self._sizes)[1] + 1 for x in subscripts)])
        return Size.named(name, max(guide, _LEAST_GUIDE))


def _rises(subscript: Affine) -> bool:
    return subscript.offset >= 0 and all(step > 0 for _, step in subscript.terms)
