"""Prints a plan's tree as the function that runs an export, with `explain`'s numbers of steps."""

from collections.abc import Callable, Iterator
from collections.abc import Sequence as Listed
from contextlib import contextmanager, nullcontext
from itertools import count
from typing import NamedTuple

from einsmith.export.code import Code, identifiers_in
from einsmith.export.interface import Interface
from einsmith.ir import Access
from einsmith.ir.layouts import Layouts
from einsmith.ir.sizes import largest
from einsmith.planning.absence import Absence
from einsmith.planning.plan import (
    NOTHING,
    Buffer,
    Deferred,
    Launch,
    Loop,
    Plan,
    PlanNode,
    Sequence,
    When,
)
from einsmith.planning.planner import make_plan, plan_deferred
from einsmith.planning.target import Policy, Target
from einsmith.planning.view import origin_of
from einsmith.targets.cpu.source import exponent_bits


class Body(NamedTuple):
    """The text of the function that launches one schedule."""

    text: str
    accesses: Listed[Access]  # It takes their tensors in this order.
    takes_origins: bool = False  # Whether it takes each tensor at the access's first element.


class StepFunction(NamedTuple):
    """Steps that differ only in where their tensors start share one function."""

    number: int
    step: Launch
    body: str
    tensor_count: int
    parameters: list[str]  # These come after the tensors.


class Dialect(NamedTuple):
    call: str  # A call of step number {} starts so, up to its first tensor.
    body: Callable[[Launch, Layouts], Body]
    deferred_target: Target | None = None  # It plans what a guard falls back on.


class Driver:
    def __init__(
        self,
        interface: Interface,
        target: Target,
        policy: Policy,
        dialect: Dialect,
        numbers: Iterator[int] | None = None,
    ) -> None:
        self._interface, self._dialect = interface, dialect
        self._code, self._names = Code(), interface.names()
        self._variables = [*interface.extents, *interface.derived]
        self._functions: dict[object, StepFunction] = {}
        self._numbers = numbers or count(1)
        self._state = "state"  # A tile of a parallel loop has a state of its own.
        self.plan = make_plan(
            interface.workload, interface.layouts, target, policy, self._names.fresh
        )
        for name, value in interface.derived.items():
            self._code.add(f"const int64_t {name} = {value};")
        self._print_plan(self.plan, {array.tensor: array.name for array in interface.arrays})
        self.launches = list(self._functions.values())

    @property
    def text(self) -> str:
        text = str(self._code)
        used, arguments = set(identifiers_in(text)), [*self._interface.arguments, "state"]
        return "".join(f"    (void){x};\n" for x in arguments if x not in used) + text

    def _print_plan(self, plan: Plan, pointers: dict[str, str]) -> None:
        absence = Absence(plan.root, plan.workload)
        tests = [f"!{pointers[name]}" for name in absence.optional]
        for number, (is_any, parts) in enumerate(absence.conditions, 1):
            tests.append(self._names.fresh(f"absent_{number}"))
            terms, joint = [tests[x] for x in sorted(parts)], " ||" if is_any else " &&"
            self._code.add_list(f"const bool {tests[-1]} = ", terms, ";", joint)
        self._print(plan.root, _Scope(plan, pointers, absence, tests))

    def _print(self, node: PlanNode, scope: "_Scope") -> None:
        code = self._code
        match node:
            case Launch():
                self._launch(node, scope)
            case Sequence(nodes, is_independent, constants):
                for name, value in constants:
                    code.add_wrapped(f"const int64_t {name} = {value};")
                    self._variables.append(name)
                with (
                    self._between(f"es_join({self._state});", f"es_wait({self._state});")
                    if is_independent
                    else nullcontext()
                ):
                    for child in nodes:
                        self._print(child, scope)
            case Loop(threads=0, variable=turn):
                code.add("")
                with code.block(f"for (int64_t {turn} = 0; {turn} < {node.turns}; {turn}++)"):
                    self._turn(node, lambda body: self._print(body, scope))
            case Loop():
                self._parallel(node, scope)
            case When(conditions=()):
                self._when(node, scope)
            case When():
                self._by_extents(node, scope)
            case Buffer():
                self._buffer(node, scope)
            case Deferred():
                assert self._dialect.deferred_target
                plan = plan_deferred(
                    scope.plan, node, self._dialect.deferred_target, self._names.fresh
                )
                self._print_plan(plan, {x: scope.to_read(node, x) for x in plan.arguments})

    def _turn(self, loop: Loop, print_body: Callable[[PlanNode], None]) -> None:
        self._variables.append(loop.variable)
        if not loop.remainder:
            return print_body(loop.body)
        with self._code.block(f"if ({loop.variable} < {loop.count})", "} else {"):
            print_body(loop.body)
        with self._code.continued():
            print_body(loop.remainder)

    def _parallel(self, loop: Loop, scope: "_Scope") -> None:
        """The loop makes two passes, of which the first measures what memory a tile needs."""
        code, names = self._code, ("tiles", "tile", "own")
        tiles, tile, own = (self._names.another("local", x) for x in names)

        def print_tile(node: PlanNode) -> None:
            if not (isinstance(node, Loop) and node.threads):
                return self._print(node, scope)
            turn = tile + f" / {node.tiles_per_turn}" * (node.tiles_per_turn > 1)
            turn += f" % {node.turns}" * (node is not loop)
            code.add(f"const int64_t {node.variable} = {turn};")
            self._turn(node, print_tile)

        code.add("")
        code.add(f"es_tiles {tiles} = {{.outer = state, .count = {loop.tiles}}};")
        with code.block(f"while (es_next_pass(&{tiles}))"):
            code.add(f"ES_PRAGMA(omp parallel for schedule(dynamic) num_threads({tiles}.threads))")
            with code.block(f"for (int64_t {tile} = 0; {tile} < {loop.tiles}; {tile}++)"):
                code.add(f"es_state {own}[1] = {{es_start_tile(&{tiles})}};")
                self._state = own
                print_tile(loop)
                self._state = "state"
                code.add(f"es_end_tile(&{tiles}, {own});")

    @contextmanager
    def _between(self, first: str, last: str) -> Iterator[None]:
        self._code.add("")
        self._code.add(first)
        yield
        self._code.add(last)

    def _when(self, node: When, scope: "_Scope") -> None:
        """Measuring takes both branches, since a call may need the memory of either."""
        code, tests = self._code, [f"{bound} >= 0" for bound in node.nonnegative]
        name = self._names.fresh("is_finite" if node.finite else "is_unmasked")
        for tensor in node.finite:
            layout, pointer = scope.plan.layouts[tensor], scope.to_read(node, tensor)
            bits = exponent_bits(layout.dtype)
            tests.append(f"es_is_finite({self._state}, {pointer}, {layout.bytes}, {bits:#x})")
        code.add("")
        code.add_list(f"const bool {name} = ", tests, ";", " &&")
        fails = f"!{name} || {self._state}->is_measuring"
        holds = name if node.finite else f"{name} || {self._state}->is_measuring"
        for test, branch in (holds, node.body), (fails, node.otherwise):
            if branch is not NOTHING:
                with code.block(f"if ({test})"):
                    self._print(branch, scope)

    def _by_extents(self, node: When, scope: "_Scope") -> None:
        code, name = self._code, self._names.fresh("is_typical")
        code.add("")
        code.add_wrapped(f"const bool {name} = {' && '.join(node.conditions)};")
        with code.block(f"if ({name})", "} else {"):
            self._print(node.body, scope)
        with code.continued():
            self._print(node.otherwise, scope)

    def _buffer(self, node: Buffer, scope: "_Scope") -> None:
        for tensors in node.slots:
            first, *others = names = [self._names.another("tensor", x) for x in tensors]
            scope.pointers.update(zip(tensors, names, strict=True))
            size = largest([scope.plan.layouts[x].bytes for x in tensors])
            self._code.add_list(f"void *{first} = es_take(", [self._state, size], ");")
            if others:
                self._code.add_list("void ", [f"*{name} = {first}" for name in others], ";")
        self._print(node.body, scope)
        if node is not self.plan.root:
            self._code.add(f"es_give_back({self._state}, {scope.pointers[node.slots[0][0]]});")

    def _launch(self, launch: Launch, scope: "_Scope") -> None:
        code, number, skip = self._code, next(self._numbers), scope.absence.skips.get(launch)
        code.add("")
        code.comment(f"Step {number}: {launch.statement}")
        is_needed = "" if skip is None else f"!{scope.tests[skip]}".removeprefix("!!")
        with code.block(f"if ({is_needed})") if is_needed else nullcontext():
            if launch.route == "pad":
                self._pad(launch, scope)
                return
            body = self._dialect.body(launch, scope.plan.layouts)
            used = set(identifiers_in(body.text))
            variables = [name for name in self._variables if name in used]
            parameters = [f"int64_t {name}" for name in variables]
            own = StepFunction(number, launch, body.text, len(body.accesses), parameters)
            function = self._functions.setdefault((id(launch.schedule), body.text), own)
            tensors = [scope.address(launch, x, body.takes_origins) for x in body.accesses]
            tensors[-1] += "}"
            code.add_list(
                self._dialect.call.format(function.number),
                [*tensors, *variables],
                f", {self._state});",
            )

    def _pad(self, launch: Launch, scope: "_Scope") -> None:
        view, (source, _, box) = launch.schedule.view, launch.accesses
        axes, table = view.axes or [(0, 1, 1, 0, 0)], self._names.fresh("axes")
        with self._code.block(f"const es_axis {table}[] =", "};"):
            for axis in axes:
                self._code.add_list("{", axis, "},")
        array = scope.to_read(launch, source.tensor) if view.has_source else "NULL"
        arguments = [self._state, scope.address(launch, box, True), array, view.itemsize, table]
        self._code.add_list("es_pad(", [*arguments, len(axes)], ");")


class _Scope(NamedTuple):
    """What the C calls one plan's tensors, and its conditions of absence."""

    plan: Plan
    pointers: dict[str, str]
    absence: Absence
    tests: list[str]

    def to_read(self, node: PlanNode, tensor: str) -> str:
        """Returns a tensor's pointer, or NULL where it is absent. A step reads NULL as zeros."""
        pointer, number = self.pointers[tensor], self.absence.reads[node].get(tensor)
        if number is None or self.tests[number] == f"!{pointer}":
            return pointer
        return f"({self.tests[number]} ? NULL : {pointer})"

    def address(self, node: PlanNode, access: Access, at_origin: bool) -> str:
        pointer = self.to_read(node, access.tensor)
        origin = origin_of(access, self.plan.layouts[access.tensor].strides)
        return f"es_moved({pointer}, {origin})" if at_origin and origin else pointer
