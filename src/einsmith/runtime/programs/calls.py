"""One call of a workload, from the caller's arrays to results of the caller's kind."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from einsmith.frontends.workload import Workload
from einsmith.ir.dtypes import Array
from einsmith.ir.layouts import Layout, Shape, byte_range, overlaps_itself
from einsmith.runtime import arrays, native, plan_cache, recording, tensors
from einsmith.runtime.dispatch import aligned_array
from einsmith.runtime.execution import allocator, warn_of_numpy
from einsmith.runtime.memory import check_fits
from einsmith.runtime.plans import Policy
from einsmith.runtime.programs.on_cpu import OnCpuKernels
from einsmith.runtime.programs.on_numpy import run_on_numpy
from einsmith.runtime.programs.plans import Prepared, prepare, usual_layouts
from einsmith.runtime.programs.routes import prepare_for_cpu
from einsmith.runtime.programs.shortcuts import (
    Runner,
    remember,
    result_by_shortcut,
    tensor_by_shortcut,
)
from einsmith.runtime.threads import get_num_threads
from einsmith.toolchain.errors import BuildError

_PLAIN_TYPES = frozenset(map(np.dtype, "efdFD"))  # native, so that nothing need be converted


class Request(NamedTuple):
    """A workload, and how it sees the caller's arrays: perhaps with other axes than theirs."""

    workload: Workload
    seen: dict[str, Layout]  # of the inputs that are present, in the order of the arrays
    result_shapes: Mapping[str, Shape] = {}  # for the caller, if not as seen
    identity: Hashable = None  # if calls that leave out other inputs may share its plan


class Operands(Protocol):
    """The arrays of one call, on one device."""

    arrays: list[Any]
    addresses: list[int]
    traits: Hashable

    def layouts(self) -> list[Layout]: ...

    def allocator(self, layout: Layout) -> Callable[[], tuple[Any, int]]: ...

    def build(
        self, workload: Workload, layouts: dict[str, Layout], policy: Policy, names: Sequence[str]
    ) -> tuple[Runner, int]:
        """What runs it, and the bytes that this holds. The arrays have these `names`."""

    def placing(self, names: Sequence[str]) -> Hashable:
        """All but the layouts that a plan depends on."""

    def copy(self, at: int) -> Any: ...

    def finished(self, result: Any) -> Any: ...


class HostOperands:
    def __init__(self, views: list[Array], model: Any = None) -> None:
        """Results are of the kind of `model`, or else NumPy's."""
        self.arrays, self._model, self._gives_tensor = views, model, arrays.is_tensor(model)
        self.addresses = list(map(native.address_of_data, views))
        kind = (model is None, self._gives_tensor)
        self.traits: Hashable = (kind, *[(x.shape, x.strides, x.dtype) for x in views])

    def layouts(self) -> list[Layout]:
        return [Layout(x.shape, x.strides, x.dtype) for x in self.arrays]

    def allocator(self, layout: Layout) -> Callable[[], tuple[Any, int]]:
        check_fits(layout, "the result")
        if self._gives_tensor:
            return tensors.allocator(layout)
        allocate = allocator(layout) if self._model is None else partial(aligned_array, layout)
        return lambda: ((array := allocate()), native.address_of_data(array))

    def build(
        self, workload: Workload, layouts: dict[str, Layout], policy: Policy, names: Sequence[str]
    ) -> tuple[Runner, int]:
        threads = get_num_threads()
        try:
            kernels = OnCpuKernels(prepare_for_cpu(workload, layouts, threads), threads)
        except BuildError as error:
            warn_of_numpy(error)
            prepared = prepare(workload, layouts)
            return lambda addresses, named: run_on_numpy(prepared, _as_seen(named, prepared)), 0
        return lambda addresses, named: kernels.run(addresses), kernels.table_bytes

    def placing(self, names: Sequence[str]) -> Hashable:
        return None

    def copy(self, at: int) -> Any:
        return self.arrays[at].copy()

    def finished(self, result: Any) -> Any:
        return result if self._gives_tensor else arrays.like(self._model, result)


def _as_seen(named: Mapping[str, Any], prepared: Prepared) -> dict[str, Array]:
    as_strided = np.lib.stride_tricks.as_strided
    layouts = prepared.layouts
    views = {name: tensors.view_of(x) if arrays.is_tensor(x) else x for name, x in named.items()}
    return {name: as_strided(x, *layouts[name][:2]) for name, x in views.items()}


def _are_plain(given: list[Any]) -> bool:
    return {type(x) is np.ndarray and x.dtype for x in given} <= _PLAIN_TYPES


def _operands_of(named: Mapping[str, Any]) -> Operands:
    given = list(named.values())
    if _are_plain(given):
        return HostOperands(given)
    named = {name: arrays.resolved(array) for name, array in named.items()}
    if any(map(arrays.is_on_gpu, given)):
        from einsmith.runtime.gpu.programs import GpuOperands

        return GpuOperands(named)
    adopted = [arrays.adopt(x, name).array for name, x in named.items()]
    return HostOperands(adopted, arrays.model_of(given))


def call(
    key: Hashable,
    named: Mapping[str, Any],
    request: Callable[[list[Layout]], Request],
    policy: Policy,
) -> list[Any]:
    """The outputs. `request` is asked once for each `key` and kind of arrays."""
    given = named.values()
    if (result := result_by_shortcut(key, given)) is None:
        result = tensor_by_shortcut(key, given)
    return _checked_call(key, named, request, policy) if result is None else [result]


@recording.recorded
def _checked_call(
    key: Hashable,
    named: Mapping[str, Any],
    request: Callable[[list[Layout]], Request],
    policy: Policy,
) -> list[Any]:
    operands = _operands_of(named)
    ready = plan_cache.entries.get(full_key := (key, policy, operands.traits))
    if ready is None:
        recording.planning_starts()
        ready = _Ready(request(operands.layouts()), operands, policy)
        plan_cache.remember(full_key, ready, ready.bytes)
    for at in ready.changed:
        _check_changeable(ready.inputs[at], list(named.values())[at], operands.arrays[at])
    if ready.changed and (shared := ready.sharing_memory(operands.addresses)):
        names = list(named)
        copies = {names[at]: operands.copy(at) for at in shared}
        return _checked_call(key, {**named, **copies}, request, policy)
    given = list(named.values())
    if _are_plain(given) or tensors.traits_of(given):
        ready.offer_shortcut(key, given)
    return ready.run(operands, given)


def _check_changeable(name: str, given: Any, array: Any) -> None:
    arrays.check_writable(given, name)
    if arrays.resolved(given) is not given:
        raise ValueError(
            f"{name} is added to, so it cannot be a converted or lazily conjugated view"
        )
    if isinstance(array, np.ndarray) and not array.flags.writeable:
        raise ValueError(f"{name} is added to, but it is read-only")


class _Ready:
    def __init__(self, request: Request, operands: Operands, policy: Policy) -> None:
        workload = request.workload
        layouts = usual_layouts(workload) | request.seen
        self.inputs, self._outputs = list(request.seen), workload.program.outputs
        self._absent = {name: 0 for name in workload.inputs if name not in request.seen}
        self.changed = [self.inputs.index(name) for name in workload.changed]
        self._ranges = [
            byte_range(layouts[name]) if layouts[name].bytes else (0, 0) for name in self.inputs
        ]
        for name in workload.changed:
            if layouts[name].bytes and overlaps_itself(layouts[name]):
                raise ValueError(f"{name} is added to, but its elements share memory")
        for name, layout in layouts.items():
            layout.check_size(name)
        self._new = {
            name: operands.allocator(layouts[name].reshaped(request.result_shapes.get(name)))
            for name in self._outputs
            if name not in self.inputs
        }
        key = (request.identity, policy, *layouts.values(), operands.placing(self.inputs))
        shared, self.bytes = plan_cache.entries.get(key), 0
        if shared is None:
            shared, self.bytes = operands.build(workload, layouts, policy, self.inputs)
            if request.identity is not None:
                plan_cache.remember(key, shared, self.bytes)
        self._run: Runner = shared
        result = layouts[self._outputs[0]]
        is_array = bool(result.shape) and result.dtype in _PLAIN_TYPES
        self._is_simple = (
            is_array and len(self._outputs) == 1 and not (self.changed or self._absent)
        )

    def offer_shortcut(self, key: Hashable, given: list[Any]) -> None:
        """If the call only makes one new array."""
        if self._is_simple:
            ((output, allocate),) = self._new.items()
            remember(key, given, [*self.inputs, output], allocate, self._run)

    def sharing_memory(self, addresses: Sequence[int]) -> list[int]:
        """The inputs that must be copied, since they lie where the program adds."""
        spans = [
            (start + low, start + high)
            for start, (low, high) in zip(addresses, self._ranges, strict=True)
        ]
        meeting = [
            (at, other)
            for at in self.changed
            for other, (low, high) in enumerate(spans)
            if other != at and low < spans[at][1] and spans[at][0] < high
        ]
        for at, other in meeting:
            if other in self.changed:
                raise ValueError(
                    f"{self.inputs[at]} and {self.inputs[other]} are both added to, but overlap"
                )
        return [other for _, other in meeting]

    def run(self, operands: Operands, given: Sequence[Any]) -> list[Any]:
        addresses = dict(zip(self.inputs, operands.addresses, strict=True), **self._absent)
        named = dict(zip(self.inputs, operands.arrays, strict=True))
        for name, allocate in self._new.items():
            named[name], addresses[name] = allocate()
        self._run(addresses, named)
        for at in self.changed:
            arrays.mark_written(given[at])
        return [
            operands.finished(named[x]) if x in self._new else given[self.inputs.index(x)]
            for x in self._outputs
        ]
