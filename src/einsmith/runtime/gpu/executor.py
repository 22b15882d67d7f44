"""Runs a plan on a GPU: on the caller's stream, with the caller's allocator, without waiting."""

from collections.abc import Callable
from collections.abc import Sequence as Listed
from typing import Any

import numpy as np

from einsmith.ir import Fused
from einsmith.ir.layouts import Layout
from einsmith.ir.sizes import Size, evaluated
from einsmith.planning.absence import without
from einsmith.planning.buffers import bytes_of, slot_size
from einsmith.planning.plan import Buffer, Launch, Loop, Plan, PlanNode, Sequence, nodes_in
from einsmith.planning.view import origin_of
from einsmith.runtime import recording
from einsmith.runtime.executor import Executor
from einsmith.runtime.gpu.driver import api, card, check
from einsmith.runtime.gpu.frameworks import GpuMemory
from einsmith.runtime.gpu.launch import ListLauncher, ProductLauncher
from einsmith.runtime.gpu.timing import profiled
from einsmith.runtime.scales import UNSCALED, Scales
from einsmith.runtime.work import Place

_ADDING = Scales(1, 1)

# It takes each tensor's address and each loop's variable by name, the scales, and the stream.
GpuRunner = Callable[[dict[str, int], Scales, int], None]


class _NoRoom(Exception):
    """Carries the allocator's error. A plan allocates all before its first launch."""


def _in_less_memory(plan: Plan) -> Plan | None:
    """Plans again with none of the copies that only save time, if that leaves less to allocate."""
    from einsmith.planning.planner import make_plan

    if plan.policy.spares_memory:
        return None
    layouts = {name: plan.layouts[name] for name in plan.workload.arguments}
    other = make_plan(plan.workload, layouts, plan.target, plan.policy._replace(spares_memory=True))
    other = without(other, plan.absent) if plan.absent else other
    return other if _allocated(other) < _allocated(plan) else None


def _allocated(plan: Plan) -> int:
    return sum(bytes_of(x, plan.layouts) for x in nodes_in(plan.root) if isinstance(x, Buffer))


class GpuExecutor(Executor):
    def __init__(
        self, plan: Plan, memory: GpuMemory, device: int, launchers: dict[int, Any] | None = None
    ) -> None:
        super().__init__(plan, Place(gpu=device, allows_tf32=plan.policy.allows_tf32))
        self._memory, self._device, self._card = memory, device, card(device)
        self._context, self._current_context = int(self._card.context), api().cuCtxGetCurrent
        self._launchers, self._arguments = launchers or {}, plan.arguments
        self._walk = self._walker(plan.root)
        self._smaller: Executor | None = None  # It takes over once the temporaries have not fitted.
        self.run = lambda *addresses: self.run_scaled(addresses, UNSCALED)

    def run_scaled(self, handles: Listed[Any], scales: Scales) -> None:
        if self._smaller:
            return self._smaller.run_scaled(handles, scales)
        try:
            return self._queue(handles, scales)
        except _NoRoom as lack:
            error = lack.args[0].with_traceback(None)  # Its frames hold what was allocated.
        if not (plan := _in_less_memory(self.plan)):
            raise error
        smaller = GpuExecutor(plan, self._memory, self._device)
        smaller.run_scaled(handles, scales)
        self._smaller = smaller

    def _queue(self, handles: Listed[Any], scales: Scales) -> None:
        if int(self._current_context()[1]) != self._context:
            with self._card.made_current():
                return self._queue(handles, scales)
        values = dict(zip(self._arguments, handles, strict=True))
        stream = self._memory.stream(self._device)
        if not recording.listeners:
            return self._walk(values, scales, stream)
        with profiled(self.work, self._card, stream):
            self._walk(values, scales, stream)

    def for_plan(self, plan: Plan) -> Executor:
        return GpuExecutor(plan, self._memory, self._device, self._launchers)

    def _walker(self, node: PlanNode) -> GpuRunner:
        """Returns a function that queues the node's launches."""
        if isinstance(node, Launch):
            return self._launching(node)
        if isinstance(node, Buffer):
            return self._allocating(node)
        if isinstance(node, Loop):
            return self._looping(node)
        assert isinstance(node, Sequence), "the host cannot wait for a GPU"
        children = list(map(self._walker, node.nodes))

        def walk(values: dict[str, int], scales: Scales, stream: int) -> None:
            for child in children:
                child(values, scales, stream)

        return walk

    def _looping(self, loop: Loop) -> GpuRunner:
        body = self._walker(loop.body)

        def walk(values: dict[str, int], scales: Scales, stream: int) -> None:
            for turn in range(loop.count):
                values[loop.variable] = turn
                body(values, scales, stream)

        return walk

    def _allocating(self, buffer: Buffer) -> GpuRunner:
        memory, body, slots = self._memory, self._walker(buffer.body), []
        for tensors in buffer.slots:
            offset, size = slot_size(tensors, self.plan.layouts)
            allocate = memory.allocator(Layout((size,), (1,), np.dtype(np.uint8)), self._device)
            slots.append((tensors, offset, size, allocate))

        def walk(values: dict[str, int], scales: Scales, stream: int) -> None:
            # Only once all is queued may the allocator give these to later work on the stream.
            arrays = []
            for tensors, offset, size, allocate in slots:
                try:
                    arrays.append(allocate())
                except (MemoryError, RuntimeError) as error:  # These are CuPy's and PyTorch's.
                    raise _NoRoom(error) from None
                address = memory.address(arrays[-1])
                values.update(dict.fromkeys(tensors, address + offset))
                if buffer.is_zeroed:
                    check(api().cuMemsetD8Async(address, 0, size, stream), "clear memory")
            body(values, scales, stream)

        return walk

    def _launching(self, launch: Launch) -> GpuRunner:
        plan, statement, schedule = self.plan, launch.statement, launch.schedule
        kind = (
            ListLauncher if isinstance(statement, Fused) or not statement.terms else ProductLauncher
        )
        if id(schedule) not in self._launchers:
            self._launchers[id(schedule)] = kind(schedule, self._card, plan.policy.fixes_shape)
        run, absent = self._launchers[id(schedule)].run, launch.absent_bits
        places = [(x.tensor, origin_of(x, plan.layouts[x.tensor].strides)) for x in launch.accesses]
        is_in_loop = any(isinstance(origin, Size) for _, origin in places)

        if isinstance(statement, Fused):
            return lambda values, scales, stream: run(
                [0 if name in launch.absent else values[name] + origin for name, origin in places],
                stream,
            )
        if not statement.terms:
            return lambda values, scales, stream: run(
                [0 if name in launch.absent else values[name] for name, _ in places]
                + [evaluated(number, values) for number in (*schedule.numbers, 0)],
                stream,
            )
        is_result = statement.output.tensor == plan.workload.program.outputs[0]
        own_scales = _ADDING if statement.accumulates else None if is_result else UNSCALED

        def walk(values: dict[str, int], scales: Scales, stream: int) -> None:
            if is_in_loop:
                a, b, c, *extras = [values[x] + evaluated(origin, values) for x, origin in places]
            else:
                a, b, c, *extras = [values[name] + origin for name, origin in places]
            run(a, b, c, own_scales or scales, stream, extras, absent)

        return walk
