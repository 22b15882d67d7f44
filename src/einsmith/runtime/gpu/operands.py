"""A call's arrays on a GPU, which are PyTorch's or CuPy's."""

from collections.abc import Callable, Collection, Hashable, Sequence
from functools import cached_property
from math import gcd
from typing import Any

from einsmith.frontends.equation import Equation
from einsmith.ir.dtypes import DType, as_dtype, common_type, name_of, summed_in
from einsmith.ir.layouts import Layout
from einsmith.planning.plan import Plan
from einsmith.planning.target import Policy, Target
from einsmith.runtime import arrays
from einsmith.runtime.executor import Executor
from einsmith.runtime.gpu.driver import card
from einsmith.runtime.gpu.executor import GpuExecutor
from einsmith.runtime.gpu.frameworks import Framework, check_arrays, describe, traits_of
from einsmith.runtime.operands import Allocate, Contract, Operand, Operands, PreparedCall
from einsmith.runtime.options import Options
from einsmith.runtime.orders import rearranged_layout
from einsmith.runtime.scales import UNSCALED, Scales
from einsmith.targets.gpu.devices import VECTOR_BYTES
from einsmith.targets.gpu.product import Scaling
from einsmith.targets.gpu.target import GpuTarget
from einsmith.targets.gpu.types import has_type


class GpuOperands(Operands):
    def __init__(self, given: Sequence[Any], names: Sequence[str]) -> None:
        self.given, self.names = given, names
        traits, self.handles = traits_of(given, self._named)
        self.traits = tuple(traits)

    def _named(self) -> dict[str, Any]:
        return dict(zip(self.names, self.given, strict=True))

    @cached_property
    def _home(self) -> tuple[Framework, int]:
        return check_arrays(self._named())

    def described(self) -> list[Operand]:
        each = zip(self.names, self.given, self.handles, strict=True)
        return [describe(self._home[0], *array) for array in each]

    def addresses(self) -> Sequence[int]:
        return self.handles

    def gives_tensors(self) -> bool:
        return arrays.is_tensor(self.given[0])

    def target(self, tensors: Sequence[str], policy: Policy, scales: Scales) -> Target:
        placed = zip(tensors, self.handles, strict=False)
        alignments = tuple((x, gcd(at, VECTOR_BYTES)) for x, at in placed if at % VECTOR_BYTES)
        scaling = (
            Scaling.NONE if scales is UNSCALED else Scaling.ADDS if scales.beta else Scaling.SCALES
        )
        return GpuTarget(card(self._home[1]).device, policy, scaling, alignments)

    def device(self) -> Hashable:
        framework, device = self._home
        return framework.name, device

    def executor(self, plan: Plan) -> Executor:
        return GpuExecutor(plan, *self._home)

    def check_type(self, dtype: DType) -> None:
        if not has_type(dtype):
            raise TypeError(f"dtype {name_of(dtype)} has no kernel on a GPU")

    def allocator(self, layout: Layout) -> Allocate:
        framework, device = self._home
        allocate, address = framework.allocator(layout, device), framework.address
        return lambda: (array := allocate(), address(array))

    def viewing(self, equation: Equation) -> PreparedCall:
        view, layout = self._home[0].view, rearranged_layout(equation, self.described()[0].layout)
        return PreparedCall(lambda operands, _: view(operands.given[0], layout))

    def _changed(self, positions: Collection[int], change: Callable[[Any], Any]) -> Operands:
        given = [change(x) if at in positions else x for at, x in enumerate(self.given)]
        return GpuOperands(given, self.names)

    def converted(self, positions: Collection[int], dtype: DType) -> Operands:
        return self._changed(positions, lambda x: self._home[0].convert(x, dtype))

    def copied(self, positions: Collection[int], contract: Contract) -> Operands:
        return self._changed(positions, lambda x: _rewritten(x, contract, Options(order="K")))

    def without_out(self) -> Operands:
        return GpuOperands(self.given[:-1], self.names[:-1])

    def store_in_out(self, result: Any, beta: Any, contract: Contract) -> None:
        framework, out = self._home[0], self.given[-1]
        if beta:
            wide = summed_in(common_type((as_dtype(result.dtype), as_dtype(out.dtype))))
            old = _rewritten(out, contract, Options(dtype=wide, scales=Scales(beta, 0)))
            result = framework.add(old, framework.convert(result, wide))
        framework.assign(out, result)


def _rewritten(array: Any, contract: Contract, options: Options) -> Any:
    return contract("...->...", GpuOperands([array], ["operand 0"]), options)
