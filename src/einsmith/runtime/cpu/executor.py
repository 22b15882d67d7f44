"""Runs a plan on the CPU's kernels, by encoding its tree for kernels/interpreter.c."""

import ctypes
from collections.abc import Callable, Iterable, Iterator
from collections.abc import Sequence as Listed
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cache, partial
from itertools import count
from typing import Any

from einsmith.integers import ceil_div, round_up
from einsmith.ir import Access, Fused, Nest
from einsmith.ir.dtypes import Array, DType
from einsmith.ir.layouts import Layout, byte_range
from einsmith.ir.sizes import Size, evaluated, guided, terms_of
from einsmith.planning.buffers import slot_size
from einsmith.planning.pad_view import is_clearing
from einsmith.planning.plan import (
    Buffer,
    Deferred,
    Launch,
    Library,
    Loop,
    Plan,
    PlanNode,
    Sequence,
    Transform,
    When,
    children_of,
    steps_in,
    tensors_of,
)
from einsmith.planning.view import origin_of
from einsmith.runtime.cpu import native
from einsmith.runtime.cpu.fft import FftStep
from einsmith.runtime.cpu.numpy_executor import NumpyStep, array_at, check_buffer, on_numpy
from einsmith.runtime.executor import Executor
from einsmith.runtime.scales import UNSCALED, Scales
from einsmith.runtime.targets import this_cpu
from einsmith.runtime.work import Place
from einsmith.targets.cpu.machine import LINE_BYTES, this_machine
from einsmith.targets.cpu.source import exponent_bits, sum_type_for
from einsmith.targets.cpu.tasks import threads_for
from einsmith.toolchain.errors import BuildError

_PAD_BYTES_IN_A_TASK = 16 << 20  # Ctrl-C is heard between tasks.
_PAGE_BYTES = 4096

Words = list[int]
# It takes its tensors' addresses, the loops' variables, and the address of the caller's scales.
PythonStep = Callable[[dict[str, int], dict[str, int], int], None]


class _Kind(IntEnum):
    LAUNCH, PAD, JOIN, SEQUENCE, LOOP, PARALLEL, WHEN, BUFFER, PYTHON = range(9)


def host_executor(plan: Plan) -> Executor:
    """NumPy runs a plan that has no launch, and any plan if its kernels cannot be built."""
    try:
        return CpuExecutor(plan) if plan.launches else on_numpy(plan)
    except BuildError as error:
        return on_numpy(plan, error)


def _with_trusted_kernels(plan: Plan) -> Plan:
    """Plans again without any microkernel that fails its check."""
    for launch in plan.launches:
        microkernel = getattr(launch.schedule, "microkernel", None)
        if microkernel and microkernel.checks_itself:
            from einsmith.planning.planner import make_plan
            from einsmith.runtime.cpu.self_check import passes

            if not passes(launch.schedule.key, partial(CpuExecutor, is_trusted=True)):
                layouts = {name: plan.layouts[name] for name in plan.arguments}
                target = this_cpu(plan.target.traits.threads)
                return _with_trusted_kernels(make_plan(plan.workload, layouts, target, plan.policy))
    return plan


class CpuExecutor(Executor):
    """Raises BuildError if a kernel cannot be built."""

    def __init__(
        self,
        plan: Plan,
        tables: dict[int, native.AddressTables] | None = None,
        is_trusted: bool = False,
    ) -> None:
        plan = plan if is_trusted else _with_trusted_kernels(plan)
        super().__init__(plan, Place(plan.target.traits.threads))
        schedules = {id(x.schedule): x.schedule for x in plan.launches if x.route != "pad"}
        native.load_kernels({schedule.key for schedule in schedules.values()})
        self._tables = tables or {key: native.AddressTables(x) for key, x in schedules.items()}
        self.bytes = 0 if tables else sum(x.bytes for x in self._tables.values())
        self.set_up = CpuExecutor(plan.set_up) if plan.set_up else None
        encoder = _Encoder(plan, self._tables)
        root = encoder.encoded(plan.root)
        words = [len(encoder.handles), next(encoder.numbers), *root]
        self.run = native.built_in("run_plan", words, (self._tables, encoder.functions))
        self._sum_type = _sum_type_of(plan)

    def run_scaled(self, handles: Listed[Any], scales: Scales) -> None:
        self.run(*handles, scales.as_array(self._sum_type))

    def for_plan(self, plan: Plan) -> Executor:
        return CpuExecutor(plan, self._tables, is_trusted=True)


def _sum_type_of(plan: Plan) -> DType:
    return sum_type_for(plan.layouts[plan.workload.program.outputs[0]].dtype)


@cache
def _unscaled(dtype: DType, adds: bool) -> Array:
    return Scales(1, adds).as_array(dtype)


def lone_launch(schedule: Any, arguments: int) -> Callable[..., None]:
    """Returns a function that runs one kernel, outside any plan, on a table of addresses."""
    native.load_kernels([schedule.key])
    tables = native.AddressTables(schedule)
    words = [tables.work, tables.address, schedule.threads, 0, False, 0, 0, True, arguments]
    words += [word for number in range(arguments) for word in (0, 1, number, 1)]
    return native.built_in("run_plan", [arguments, arguments, *_node(_Kind.LAUNCH, words)], tables)


def _node(kind: _Kind, words: Iterable[int]) -> Words:
    node = [kind, 0, *words]
    node[1] = len(node)
    return node


@dataclass
class _OwnMemory:
    """The buffers of one thread of a parallel loop."""

    number: int  # This value holds their address.
    used_bytes: int = 0
    most_bytes: int = 0


class _Encoder:
    """Each method returns a node's words, in the order of the fields of its struct."""

    def __init__(self, plan: Plan, tables: dict[int, native.AddressTables]) -> None:
        self._plan, self._layouts, self._tables = plan, plan.layouts, tables
        self.numbers = count()  # They count a call's `values`.
        self.handles = [
            *plan.arguments,
            *(plan.set_up.workload.program.outputs if plan.set_up else ()),
        ]
        self._places = {name: (next(self.numbers), 0) for name in self.handles}
        self._variables: dict[str, int] = {}
        self._own: _OwnMemory | None = None
        self.functions: list[Callable[[int, int], None]] = []

    def encoded(self, node: PlanNode) -> Words:
        match node:
            case Launch():
                return self._pad(node) if node.route == "pad" else self._launch(node)
            case Sequence(nodes, is_independent) if is_independent and len(nodes) > 1:
                return self._join([x for x in nodes if isinstance(x, Launch)])
            case Sequence(nodes):
                return _node(_Kind.SEQUENCE, [word for x in nodes for word in self.encoded(x)])
            case Loop():
                return self._parallel(node) if node.threads and not self._own else self._loop(node)
            case When(finite, body, otherwise, bounds):
                tests = [word for name in finite for word in self._finite_test(name)]
                branches = self.encoded(body) + self.encoded(otherwise)
                sums = [word for bound in bounds for word in self._sum(bound)]
                return _node(_Kind.WHEN, [len(bounds), len(finite), *sums, *tests, *branches])
            case Buffer():
                return self._own_buffer(node, self._own) if self._own else self._buffer(node)
        return self._python(node)

    def _sum(self, value: int, tensor: str | None = None) -> Words:
        """Returns a polynomial in the loops' variables, plus any tensor's address."""
        terms = dict(terms_of(value))
        words = [terms.pop((), 0), len(terms)]
        for (variable,), factor in terms.items():
            words += (self._variables[variable], factor)
        if tensor:
            number, offset = self._places[tensor]
            words[0], words[1] = words[0] + offset, words[1] + 1
            words += (number, 1)
        return words

    def _address(self, access: Access) -> Words:
        return self._sum(origin_of(access, self._layouts[access.tensor].strides), access.tensor)

    def _launch(self, launch: Launch) -> Words:
        schedule, statement, accesses = launch.schedule, launch.statement, list(launch.accesses)
        tables = self._tables[id(schedule)]
        words = [tables.work, tables.address, schedule.threads]
        if isinstance(statement, Fused):
            variables = schedule.variables if isinstance(statement, Nest) else ()
            words += (0, False, 0, 0, True, len(accesses) + len(variables))
            for access in accesses:
                words += self._sum(0) if access.tensor in launch.absent else self._address(access)
            words += [word for name in variables for word in self._sum(Size.named(name, 0))]
            return _node(_Kind.LAUNCH, words)
        if schedule.swapped:
            accesses[:2] = accesses[1::-1]
        scales = _unscaled(sum_type_for(statement.output.dtype), statement.accumulates)
        is_result = statement.output.tensor == self._plan.workload.program.outputs[0]
        words += (native.address_of_data(scales), is_result)
        words += (launch.absent_bits, getattr(schedule, "shared_bytes", 0), False, len(accesses))
        return _node(_Kind.LAUNCH, words + [word for x in accesses for word in self._address(x)])

    def _pad(self, launch: Launch) -> Words:
        view, (source, _, box) = launch.schedule.view, launch.accesses
        words = [launch.schedule.threads, *self._needs(launch), view.itemsize, len(view.axes)]
        words += [int(field) for axis in view.axes for field in axis]
        words += self._address(box) + self._sum(0, source.tensor if view.has_source else None)
        return _node(_Kind.PAD, words + [word for x in view.axes for word in self._sum(x.start)])

    def _needs(self, launch: Launch) -> tuple[int, int]:
        """Returns its tasks, and the bytes of scratch that each thread needs."""
        schedule = launch.schedule
        if launch.route == "pad":
            return max(schedule.threads, ceil_div(schedule.view.bytes, _PAD_BYTES_IN_A_TASK)), 0
        return self._tables[id(schedule)].tasks, self._tables[id(schedule)].scratch_bytes

    def _join(self, launches: list[Launch]) -> Words:
        cycles = sum(x.schedule.cycles * x.schedule.threads for x in launches)
        counts, scratch_bytes = zip(*map(self._needs, launches), strict=True)
        threads = threads_for(this_machine().costs, cycles, self._plan.target.traits.threads)
        threads = min(threads, sum(counts))
        words = [threads, sum(counts), max(scratch_bytes)]
        pieces, offsets = Words(), []
        for launch in launches:
            offsets.append(2 + len(words) + 2 * sum(counts) + len(pieces))
            pieces += self.encoded(launch)

        # Each thread starts on its own part of every piece, and so keeps to its part of the result.
        def thread_of(entry: tuple[int, int]) -> int:
            at, task = entry
            return int((task * threads + at % threads) // counts[at])

        tasks = [(at, task) for at, own in enumerate(counts) for task in range(own)]
        for at, task in sorted(tasks, key=thread_of):
            words += (offsets[at], task)
        return _node(_Kind.JOIN, words + pieces)

    def _loop(self, loop: Loop) -> Words:
        self._variables[loop.variable] = number = next(self.numbers)
        words = [number, loop.remainder is not None, loop.tiles_per_turn if loop.threads else 0]
        words += self._sum(loop.count)
        return _node(_Kind.LOOP, words + [y for x in children_of(loop) for y in self.encoded(x)])

    def _parallel(self, loop: Loop) -> Words:
        self._own = own = _OwnMemory(next(self.numbers))
        tiles, self._own = self._loop(loop), None
        kernel_offset = round_up(own.most_bytes + 8 * next(self.numbers), _PAGE_BYTES)
        launches = [step for step, _ in steps_in(loop) if isinstance(step, Launch)]
        scratch_bytes = kernel_offset + max((self._needs(x)[1] for x in launches), default=0)
        words = [loop.threads, loop.tiles, scratch_bytes, own.number, own.most_bytes, kernel_offset]
        return _node(_Kind.PARALLEL, words + tiles)

    def _own_buffer(self, buffer: Buffer, own: _OwnMemory) -> Words:
        """Its slots have fixed places in the thread's memory, so it needs no node."""
        assert not buffer.is_zeroed
        start = own.used_bytes
        for tensors in buffer.slots:
            offset, size = slot_size(tensors, self._layouts)
            self._places |= dict.fromkeys(tensors, (own.number, own.used_bytes + offset))
            own.used_bytes += round_up(size, LINE_BYTES)
        own.most_bytes = max(own.most_bytes, own.used_bytes)
        words, own.used_bytes = self.encoded(buffer.body), start
        return words

    def _finite_test(self, name: str) -> Words:
        layout, (number, offset) = self._layouts[name], self._places[name]
        run_bytes, *axes = _runs_of(layout)
        exponents = exponent_bits(layout.dtype)
        return [number, offset + byte_range(layout)[0], run_bytes, exponents, len(axes) // 2, *axes]

    def _buffer(self, buffer: Buffer) -> Words:
        check_buffer(buffer, self._layouts)
        words = [buffer.is_zeroed, len(buffer.slots)]
        for tensors in buffer.slots:
            number, (offset, size) = next(self.numbers), slot_size(tensors, self._layouts)
            self._places |= dict.fromkeys(tensors, (number, offset))
            words += (number, size)
        return _node(_Kind.BUFFER, words + self.encoded(buffer.body))

    def _python(self, node: Library | Deferred) -> Words:
        plan, variables = self._plan, dict(self._variables)
        places = {x: self._places[x] for x in tensors_of(node) if x in self._places}
        step = _python_step(node, plan) if isinstance(node, Library) else _deferred(node, plan)

        def run(address: int, scales_address: int) -> None:
            values = ctypes.cast(address, ctypes.POINTER(ctypes.c_int64))
            at = {name: values[number] + offset for name, (number, offset) in places.items()}
            step(at, {name: values[x] for name, x in variables.items()}, scales_address)

        self.functions.append(run)
        return _node(_Kind.PYTHON, [id(run)])


def _python_step(node: Library, plan: Plan) -> PythonStep:
    if isinstance(node.statement, Transform) and not is_clearing(node.statement):
        fft = FftStep(node.statement, plan)
        return lambda at, variables, _: fft.run(at, variables)
    step, pair = NumpyStep(node, plan), Layout.contiguous((2,), _sum_type_of(plan))

    def run(at: dict[str, int], variables: dict[str, int], scales_address: int) -> None:
        arrays = {name: array_at(at[name], plan.layouts[name]) for name in at}
        scales = Scales(*array_at(scales_address, pair).tolist()) if scales_address else UNSCALED
        step.run(arrays, variables, scales)

    return run


def _deferred(node: Deferred, plan: Plan) -> PythonStep:
    """It is planned for the loops' first turns. Later turns move its unbounded tensors."""
    accesses = [y for x in node.statements for y in (*x.reads, x.output)]
    origins = {x.tensor: origin_of(x, plan.layouts[x.tensor].strides) for x in accesses}

    @cache
    def executor() -> Executor:
        from einsmith.planning.planner import plan_deferred

        first = replace(node, statements=guided(node.statements))
        return host_executor(plan_deferred(plan, first, plan.target)).without(node.absent)

    def run(at: dict[str, int], variables: dict[str, int], scales_address: int) -> None:
        moves = {name: evaluated(x, variables) - int(x) for name, x in origins.items()}
        executor().run(*[at[name] + moves[name] for name in executor().plan.arguments])

    return run


def _runs_of(layout: Layout) -> Iterator[int]:
    """Yields the bytes of a tensor's longest runs, and then each outer extent and stride."""
    axes = sorted((abs(step), n) for n, step in zip(layout.shape, layout.strides, strict=True))
    axes = [(step, extent) for step, extent in axes if step and extent != 1]
    run_bytes = layout.dtype.itemsize
    while axes and axes[0][0] == run_bytes:
        run_bytes *= axes.pop(0)[1]
    yield run_bytes
    for step, extent in axes:
        yield from (extent, step)
