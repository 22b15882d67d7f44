"""Runs a plan on a GPU: on the caller's stream, with the caller's allocator, without waiting."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from einsmith.frontends.equation import RESULT, operand_name
from einsmith.ir.layouts import Layout
from einsmith.runtime import recording
from einsmith.runtime.gpu.driver import api, card
from einsmith.runtime.gpu.frameworks import Memory
from einsmith.runtime.gpu.launch import Launch
from einsmith.runtime.gpu.timing import profiled
from einsmith.runtime.plans import EinsumPlan, Policy
from einsmith.runtime.scales import UNSCALED, Scales
from einsmith.runtime.work import Place, einsum_work
from einsmith.targets.gpu.schedule import GpuSchedule


class Executable:
    """A plan with its kernels loaded."""

    def __init__(
        self, plan: EinsumPlan[GpuSchedule], framework: Memory, device: int, policy: Policy
    ) -> None:
        self.plan, self._framework, self._device = plan, framework, device
        self.allocate_result = framework.allocator(plan.layouts[RESULT], device)
        self._card, self._current_context = card(device), api().cuCtxGetCurrent
        self._context = int(self._card.context)
        # Tensors are numbered: the operands, then each step's output.
        numbers = {operand_name(at): at for at in range(len(plan.equation.inputs))}
        steps = []
        for statement, _, schedule in plan.steps:
            assert schedule
            first, last = (numbers[statement.reads[at].tensor] for at in (0, -1))
            numbers[statement.output.tensor] = len(numbers)
            size = plan.layouts[statement.output.tensor].bytes
            allocate = framework.allocator(Layout((size,), (1,), np.dtype(np.uint8)), device)
            steps.append(
                (Launch(schedule, self._card, policy.fixes_shape).run, first, last, allocate)
            )
        *self._early_steps, self._last_step = steps
        place = Place(gpu=device, allows_tf32=policy.allows_tf32)
        self._work = cache(partial(einsum_work, plan, plan.route, place))

    def run(self, operands: list[int], out: int, scales: Scales) -> None:
        """Takes addresses."""
        if int(self._current_context()[1]) != self._context:
            with self._card.made_current():
                return self.run(operands, out, scales)
        stream = self._framework.stream(self._device)
        if not recording.listeners:
            return self._launch(operands, out, scales, stream)
        with profiled(self._work, self._card, stream):
            self._launch(operands, out, scales, stream)

    def _launch(self, operands: list[int], out: int, scales: Scales, stream: int) -> None:
        addresses, buffers = (
            self._run_early_steps(operands, stream) if self._early_steps else (operands, ())
        )
        launch, first, last, _ = self._last_step
        launch(addresses[first], addresses[last], out, scales, stream)
        del buffers  # only now may the allocator give them to later work on this stream

    def _run_early_steps(self, operands: Sequence[int], stream: int) -> tuple[list[int], list[Any]]:
        addresses, buffers = list(operands), [None] * len(operands)
        for launch, first, last, allocate in self._early_steps:
            buffers.append(allocate())
            addresses.append(self._framework.address(buffers[-1]))
            launch(addresses[first], addresses[last], addresses[-1], UNSCALED, stream)
            buffers[first] = buffers[last] = None  # each is read once
        return addresses, buffers
