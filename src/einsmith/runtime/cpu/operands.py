"""A call's arrays in the host's memory: NumPy's, PyTorch's, and those of other libraries."""

from collections.abc import Callable, Collection, Hashable, Sequence
from copy import copy
from functools import partial
from typing import Any

import numpy as np
from numpy import ndarray

from einsmith.frontends.equation import Equation
from einsmith.ir.dtypes import BFLOAT16, Array, DType, common_type, convert, summed_in
from einsmith.ir.layouts import Layout
from einsmith.planning.plan import Plan
from einsmith.planning.target import Policy, Target
from einsmith.runtime import arrays, tensors
from einsmith.runtime.arrays import HostArray
from einsmith.runtime.cpu import native
from einsmith.runtime.cpu.executor import host_executor
from einsmith.runtime.cpu.numpy_executor import NumpyExecutor
from einsmith.runtime.cpu.numpy_sums import store_scaled
from einsmith.runtime.executor import Executor
from einsmith.runtime.memory import check_fits
from einsmith.runtime.operands import Allocate, Contract, Operand, Operands, PreparedCall
from einsmith.runtime.options import Options
from einsmith.runtime.orders import rearranged_layout
from einsmith.runtime.scales import Scales
from einsmith.runtime.targets import this_cpu
from einsmith.runtime.tensors import ALL_MEMORY

_ALIGN_FROM_BYTES = 256 << 10  # Below this, aligning costs more than it saves.


def array_allocator(layout: Layout, always_aligns: bool = False) -> Callable[[], Array]:
    """Large arrays start on a cache line, so that no vector straddles two."""
    (shape, strides, dtype), size = layout, layout.bytes
    new_array: Callable[..., Array] = ndarray
    if dtype.hasobject or (size < _ALIGN_FROM_BYTES and not always_aligns):
        return partial(new_array, shape, dtype, None, 0, strides)
    return lambda: new_array(shape, dtype, *native.aligned_memory(size), strides)


class HostOperands(Operands):
    """A result is of the kind of the `model`, which is None for NumPy's arrays."""

    threads: int | None = None  # By default a plan may use all that the process has.
    gives_bare_arrays = False  # A scalar or bfloat16 result then stays as a plan holds it.
    finds_aliases = True  # One array that is given twice may get a plan of its own.

    def __init__(self, given: Sequence[Any], names: Sequence[str]) -> None:
        self.given, self.names = given, names
        self._adopted: list[HostArray] | None = None
        if all(type(x) is ndarray for x in given):
            self.handles, self.are_plain, self._model = given, True, None
            self.traits = tuple([each for x in given for each in (x.shape, x.strides, x.dtype)])
        elif plain := tensors.traits_of(given):
            (self.traits, self.handles), self.are_plain, self._model = plain, True, given[0]
        else:
            self._model = arrays.model_of(given)
            self._hold(self.adopted())

    def _hold(self, adopted: list[HostArray]) -> None:
        self._adopted, self.handles, self.are_plain = adopted, [x.array for x in adopted], False
        kind = self._model is None, self.gives_tensors()
        self.traits = (kind, *self.described())

    def _holding(self, adopted: list[HostArray]) -> "HostOperands":
        other = copy(self)
        other._hold(adopted)
        return other

    def adopted(self) -> list[HostArray]:
        if self._adopted is None:
            self._adopted = list(map(arrays.adopt, self.given, self.names))
        return self._adopted

    def described(self) -> list[Operand]:
        if (
            self.are_plain
            and self._model is None
            and all(x.dtype.kind in "iufc" for x in self.given)
        ):
            return [Operand(Layout(x.shape, x.strides, x.dtype)) for x in self.given]
        return [
            Operand(Layout(x.shape, x.strides, x.dtype), *flags) for x, *flags in self.adopted()
        ]

    def addresses(self) -> Sequence[int]:
        return [x if type(x) is int else native.address_of_data(x) for x in self.handles]

    def readable(self, at: int) -> Array:
        given = self.given[at]
        return given if type(given) is ndarray else self.adopted()[at].array

    def gives_tensors(self) -> bool:
        return self._model is not None and arrays.is_tensor(self._model)

    def target(self, tensors: Sequence[str], policy: Policy, scales: Scales) -> Target:
        return this_cpu(self.threads)

    def device(self) -> Hashable:
        return "cpu"

    def executor(self, plan: Plan) -> Executor:
        return host_executor(plan)

    def allocator(self, layout: Layout) -> Allocate:
        check_fits(layout, "the result")
        if self.gives_tensors():
            return tensors.allocator(layout)
        # Another library would copy a result that is not aligned.
        allocate = array_allocator(layout, always_aligns=self._model is not None)
        return lambda: (array := allocate(), array)

    def finished(self, result: Any) -> Any:
        is_done = self.gives_bare_arrays or type(result) is not ndarray
        return result if is_done else arrays.like(self._model, result)

    def bare_call(self, executor: Executor, result: Layout) -> Callable[..., Any] | None:
        run, loop = (executor.run, executor.loop if isinstance(executor, NumpyExecutor) else None)
        if self._model is not None:
            allocate_tensor = tensors.allocator(result)
            if loop and len(self.given) == 2:
                a, b = (x.layout for x in self.described())
                return _loop_on_tensors(loop, a, b, result)

            def on_tensors(*addresses: int) -> Any:
                tensor, address = allocate_tensor()
                run(*addresses, address)
                return tensor

            return on_tensors
        allocate = array_allocator(result)

        def on_arrays(*operands: Array) -> Any:
            run(*operands, array := allocate())
            return array

        def on_two_arrays(a: Array, b: Array) -> Any:
            run(a, b, array := allocate())
            return array

        if loop or (result.shape and result.dtype != BFLOAT16):
            return loop or (on_two_arrays if len(self.given) == 2 else on_arrays)
        return lambda *operands: arrays.like(None, on_arrays(*operands))

    def bare_call_into(self, executor: Executor) -> Callable[..., Any] | None:
        if self._model is not None:
            return None
        run, loop = (executor.run, executor.loop if isinstance(executor, NumpyExecutor) else None)

        def into_out(*given: Array) -> Any:
            *inputs, out = given
            for x in inputs:
                if np.may_share_memory(x, out):
                    return None
            if not out.flags.writeable:
                return None
            if loop:
                out[...] = loop(*inputs)
            else:
                run(*given)
            return out

        return into_out

    def viewing(self, equation: Equation) -> PreparedCall | None:
        shape, strides, dtype = rearranged_layout(equation, self.described()[0].layout)
        if self.gives_tensors():
            steps = [stride // dtype.itemsize for stride in strides]
            return PreparedCall(lambda operands, _: operands.given[0].as_strided(shape, steps))
        if self._model is not None:
            return None
        axes = [equation.inputs[0].index(label) for label in equation.output]

        def view(array: Array) -> Array:
            if len(axes) == array.ndim:
                return array.transpose(axes)
            return np.lib.stride_tricks.as_strided(array, shape, strides)

        def run(operands: Operands, options: Options) -> Any:
            return arrays.like(None, view(operands.handles[0]))

        return PreparedCall(run, view)

    def converted(self, positions: Collection[int], dtype: DType) -> Operands:
        return self._holding(
            [
                x._replace(array=convert(x.array, dtype)) if at in positions else x
                for at, x in enumerate(self.adopted())
            ]
        )

    def copied(self, positions: Collection[int], contract: Contract) -> Operands:
        def plain(x: HostArray) -> HostArray:
            return HostArray(_meaning_of(x.array, x).astype(common_type([x.array.dtype])))

        return self._holding(
            [plain(x) if at in positions else x for at, x in enumerate(self.adopted())]
        )

    def check_writable(self, at: int, message: str) -> None:
        if type(array := self.handles[at]) is not int and not array.flags.writeable:
            raise ValueError(message)

    def without_out(self) -> Operands:
        inputs = copy(self)
        inputs._model, inputs.gives_bare_arrays = None, True
        inputs._hold(self.adopted()[:-1])
        return inputs

    def store_in_out(self, result: Array, beta: Any, contract: Contract) -> None:
        out = self.adopted()[-1]
        if beta:
            # The sum takes a type that holds both, since the result's may be narrower than out's.
            dtype = summed_in(common_type((result.dtype, out.array.dtype)))
            product = np.broadcast_to(convert(result, dtype), out.array.shape).copy()
            result = convert(_meaning_of(out.array, out), dtype).copy()
            store_scaled(product, result, Scales(1, beta))
        out.array[...] = convert(_meaning_of(result, out), out.array.dtype)


def _meaning_of(values: Array, flags: HostArray) -> Array:
    """Converts either way between what a lazily conjugated or negated tensor stores and means."""
    if flags.negative:
        values = convert(np.asarray(-convert(values, summed_in(values.dtype))), values.dtype)
    return np.asarray(values.conj()) if flags.conjugate else values


def _loop_on_tensors(
    loop: "partial[Any]", a: Layout, b: Layout, result: Layout
) -> Callable[..., Any]:
    """The views are made in line, since a function for each would add a tenth to a tiny call."""
    (a_shape, a_strides, a_type), (b_shape, b_strides, b_type) = a, b
    (shape, strides, dtype), allocate = result, tensors.allocator(result)

    def call(a_address: int, b_address: int) -> Any:
        tensor, address = allocate()
        ndarray(shape, dtype, ALL_MEMORY, address - 1, strides)[...] = loop(
            ndarray(a_shape, a_type, ALL_MEMORY, a_address - 1, a_strides),
            ndarray(b_shape, b_type, ALL_MEMORY, b_address - 1, b_strides),
        )
        return tensor

    return call
