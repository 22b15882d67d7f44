"""A chosen tiling of the cascade kernel, and its nodes in a plan."""

from collections.abc import Collection
from functools import cached_property
from typing import NamedTuple

import numpy as np

from einsmith.ir import Access, Nest, Statement, Term
from einsmith.planning.cascades.loop import Arrange
from einsmith.planning.cascades.regions import space_of
from einsmith.planning.loops import LoopBuilder
from einsmith.planning.plan import Launch, PlanNode, in_order
from einsmith.targets.gpu.cascade.choose import CascadeTiling
from einsmith.targets.gpu.cascade.printing import RowsPrinter
from einsmith.targets.gpu.declarations import MemberFunction
from einsmith.targets.gpu.schedule import Enumerator, Fields


class GpuCascade(NamedTuple):
    """It stands where a CPU has a loop of launches (`planning/cascades/loop.py`)."""

    tiling: CascadeTiling
    fixes_shape: bool

    @property
    def declared(self) -> frozenset[str]:
        return self.tiling.problem.program.declared

    def nodes(self, loops: LoopBuilder, arrange: Arrange, known: Collection[str] = ()) -> PlanNode:
        """What a mask's zeros would multiply is first summed, to learn whether it is finite."""
        program, tensors = self.tiling.problem.program, loops.tensors
        statements, local, flag = program.region.statements, program.region.own, None
        sums: list[Statement] = []
        for name in sorted(program.mask.finite.difference(known)):
            flag = flag or tensors.nested((), program.region.anchor, "finite")
            whole = tensors.whole(Access(name, (), tensors.layouts[name].dtype))
            sums.append(Statement(flag, (Term((whole,)),), accumulates=bool(sums)))
        if flag:
            tested = tensors.nested((), flag, "tested")
            statements, local = [Statement(tested, (), flag), *statements], local | {tested.tensor}
        nest = _WholeTensors((), (), tuple(statements), local)
        schedule = GpuCascadeSchedule(self.tiling, nest, flag, self.fixes_shape)
        return in_order([arrange([*sums]), Launch(nest, schedule)])


class _WholeTensors(Nest):
    """Its kernel takes each tensor at its first element."""

    @property
    def boxes(self) -> dict[str, Access]:
        return {}


class GpuCascadeSchedule:
    """Unless it `fixes_shape`, its source has no extent or stride but the tiles' widths."""

    family, k_splits, is_wide = "cascade", 1, True

    def __init__(
        self, tiling: CascadeTiling, nest: Nest, flag: Access | None, fixes_shape: bool
    ) -> None:
        self.tiling, self.accesses, self._flag = tiling, nest.origins, flag
        self.device, self.sum_type = tiling.problem.device, tiling.problem.program.sum_type
        self.blocks, self.threads, self.estimate = tiling.blocks, tiling.threads, tiling.estimate
        self.shared_bytes, self._fixes_shape = tiling.shared_bytes, fixes_shape
        self._numbers: list[int] = []
        program = tiling.problem.program
        used = (index for x in program.statements for index in (*x.kept, *sorted(space_of(x))))
        self._indices = list(dict.fromkeys([*program.rows, *used]))

    def _number(self, value: int) -> str:
        if self._fixes_shape or value == 1:
            return "1" if value == 1 else f"{value}ll"
        self._numbers.append(value)
        return f"shape.numbers[{len(self._numbers) - 1}]"

    @cached_property
    def _run_rows(self) -> str:
        tensors = [access.tensor for access in self.accesses]
        return RowsPrinter(self.tiling, self._indices, tensors, self._flag, self._number).text()

    @cached_property
    def shape(self) -> Fields:
        assert self._run_rows  # Printing it collects the numbers.
        extents = [self.tiling.problem.sizes[index] for index in self._indices]
        return {"extents": extents, "numbers": [*self._numbers, 0]}

    @cached_property
    def constants(self) -> Fields:
        tiling = self.tiling
        operands = {
            f"Operand{at}": {
                "METHOD": Enumerator("Method", x.method),
                "K_MAJOR": x.k_major,
                "IS_ASYNC": x.is_async,
                "K": tiling.width(x.k),
                "N": tiling.width(x.n),
                "PITCH": x.pitch,
                "VECTOR": x.vector,
            }
            for at, x in enumerate(tiling.operands)
        }
        return {
            "Sum": self.sum_type,
            "Index": np.dtype(np.int32),
            "RANK": len(self._indices),
            "ROW_RANK": len(tiling.problem.program.rows),
            "TENSORS": len(self.accesses),
            "NUMBERS": len(self.shape["numbers"]) - 1,
            "TILE_ROWS": tiling.rows,
            "THREADS": tiling.threads,
            "BLOCKS_PER_SM": tiling.blocks_by_registers,
            **operands,
            "run_rows": MemberFunction(self._run_rows),
        }
