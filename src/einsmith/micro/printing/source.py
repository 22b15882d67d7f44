"""Prints `model.c`: the constants, a function for each step, and the function that calls them."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from einsmith.export.code import Code, identifiers_in, listed
from einsmith.micro.loops.steps import (
    ArrayStore,
    Assign,
    Conditional,
    ExternalCall,
    LoopStep,
    Repeat,
    buffers_of,
    leaves,
)
from einsmith.micro.loops.values import ArrayLoad, FlatArray, Immediate, Linear, Variable
from einsmith.micro.printing.nests import NestPrinter
from einsmith.micro.printing.templating import render
from einsmith.micro.printing.unit import TranslationUnit, int_type
from einsmith.models.graph.places import error_in
from einsmith.targets.initialisers import INDENT

_VERBS: dict[type, str] = {Immediate: "fill", ArrayLoad: "copy_to"}


class _CFunction(NamedTuple):
    comment: str
    signature: str
    body: str


class _CTable(NamedTuple):
    comment: str
    declaration: str
    elements: str


def rows_of(elements: Iterable[object]) -> str:
    return listed(INDENT, elements, ",")


def _meaning(buffer: FlatArray) -> str:
    if buffer.is_whole:
        return "whole numbers"
    shifted = (
        f"(q {'-+'[buffer.zero_point < 0]} {abs(buffer.zero_point)})" if buffer.zero_point else "q"
    )
    return f"real = {shifted} * {buffer.scale:.6g}"


class _StepWriter:
    def __init__(self, unit: TranslationUnit) -> None:
        self.unit, self.run = unit, Code()
        self.functions: list[_CFunction] = []
        self.prototypes: dict[str, str] = {}

    def steps(self, steps: Sequence[LoopStep]) -> None:
        name_of, conditions = (
            self.unit.name_of,
            {x.condition for x in steps if isinstance(x, Conditional)},
        )
        tests: dict[Variable, str] = {}
        for step in steps:
            if isinstance(step, Repeat):
                counter, name = step.counter, name_of(step.counter)
                head = f"{self.unit.index_type(counter)} {name} = {counter.low}"
                with self.run.block(f"for ({head}; {name} < {counter.high + 1}; {name}++)"):
                    self.steps(step.steps)
            elif isinstance(step, Conditional):
                with self.run.block(f"if ({tests[step.condition]})", end="} else {"):
                    self.steps(step.then)
                with self.run.continued():
                    self.steps(step.otherwise)
            elif isinstance(step, ExternalCall):
                self.external(step)
            elif isinstance(step, ArrayStore):
                self.run.add(f"{self.outlined(step)};")
            elif step.variable in conditions:
                tests[step.variable] = self.outlined(step)
            else:
                self.run.add_wrapped(f"{name_of(step.variable)} = {self.outlined(step)};")

    def external(self, step: ExternalCall) -> None:
        parameters = (
            ["const int16_t *"] * len(step.arguments) + ["int16_t *"] + ["int"] * len(step.shape)
        )
        prototype = listed(f"void {step.function}(", parameters, ");")
        try:
            self.unit.check_function(step.function)
            if self.prototypes.setdefault(step.function, prototype) != prototype:
                raise ValueError(f"{step.function} was called before with other arguments or ranks")
        except ValueError as error:
            raise error_in(step.place, str(error)) from None
        arguments = [*map(self.unit.address, buffers_of(step)), *step.shape]
        if self.unit.widths[1:]:
            self.run.add("TAKE_TURN();")
        self.run.add_list(f"{step.function}(", arguments, ");")

    def outlined(self, step: ArrayStore | Assign) -> str:
        """Prints a function for the step and returns its call. Plain arithmetic stays inline."""
        unit, buffers = self.unit, buffers_of(step)
        used = step.value.variables + (
            step.address.variables if isinstance(step, ArrayStore) else ()
        )
        outer = [
            x for x in dict.fromkeys(used) if not (isinstance(step, ArrayStore) and x in step.over)
        ]
        made = step.buffer if isinstance(step, ArrayStore) else step.variable
        nest = NestPrinter(unit, step.value, [*outer, *buffers], made.name)
        for buffer in dict.fromkeys(x for x in buffers if x.role == "arena"):
            declared = (
                f"{'const ' * (buffer is not made)}{int_type(buffer.bits)} *{nest.labels[buffer]}"
            )
            nest.code.add(f"{declared} = {unit.address(buffer)};")
        if isinstance(step, ArrayStore):
            is_inline = step.buffer.role == "output" and isinstance(step.value, Linear)
            if step.buffer in unit.arena.offsets and unit.widths[1:]:
                (self.run if is_inline else nest.code).add("TAKE_TURN();")
            nest.store(step)
            if is_inline:
                return str(nest.code).strip(" ;")
            verb, kind = "add_to" if step.terms else _VERBS.get(type(step.value), "compute"), "void"
            comment = f"{step.buffer.size} x int{step.buffer.bits}, {_meaning(step.buffer)}"
        else:
            result = nest.text(step.value).code
            if not str(nest.code):
                return result
            nest.code.add_wrapped(f"return {result};")
            verb, kind = "find", unit.index_type(step.variable)
            comment = f"from {step.variable.low} to {step.variable.high}"
        parameters = {
            nest.labels[x]: f"{'const ' * (x.role == 'input')}{unit.name}_{x.role}_t *"
            for x in buffers
            if x.role in ("input", "output")
        } | {nest.labels[x]: f"{unit.index_type(x)} " for x in outer}
        name = unit.names.fresh(f"{verb}_{made.name}")
        typed = [c_type + label for label, c_type in parameters.items()] or ["void"]
        signature = listed(f"static {kind} {name}(", typed, ")")
        place = f" ({step.place})" if step.place else ""
        self.functions.append(
            _CFunction(f"{made.name}{place}: {comment}", signature, str(nest.code))
        )
        return f"{name}({', '.join(parameters)})"

    def tables(self) -> list[_CTable]:
        unit, tables = self.unit, []
        for table in unit.tables:
            name, sparse = unit.name_of(table), unit.sparse.get(table)
            assert table.values is not None
            if not sparse:
                declaration = f"{int_type(table.bits)} {name}[{table.size}]"
                tables.append(_CTable("", declaration, rows_of(table.values.tolist())))
                continue
            pairs = (
                f"{{{skip}, {x}}}" for skip, x in zip(sparse.skips, sparse.weights, strict=True)
            )
            shape = f"{len(sparse.starts) - 1} rows of {sparse.length}, without their zeros"
            starts = f"int16_t {unit.name_of(table, '_starts')}[{len(sparse.starts)}]"
            tables.append(
                _CTable(shape, f"entry{table.bits}_t {name}[{len(sparse.skips)}]", rows_of(pairs))
            )
            tables.append(_CTable("", starts, rows_of(sparse.starts)))
        return tables


def _conditions(steps: Sequence[LoopStep]) -> set[Variable]:
    found = set()
    for step in steps:
        if isinstance(step, Repeat):
            found |= _conditions(step.steps)
        elif isinstance(step, Conditional):
            found |= {step.condition} | _conditions(step.then + step.otherwise)
    return found


def model_source(unit: TranslationUnit) -> str:
    writer, steps = _StepWriter(unit), unit.program.steps
    assigned = dict.fromkeys(x.variable for x in leaves(steps) if isinstance(x, Assign))
    conditions = _conditions(steps)
    for variable in assigned:
        if variable not in conditions:
            writer.run.add(f"{unit.index_type(variable)} {unit.name_of(variable)} = 0;")
    writer.steps(steps)
    if unit.in_place and unit.widths[1:]:
        writer.run.add("TAKE_TURN();")  # The caller, who writes the next input, takes a turn too.
    if "input" not in identifiers_in(str(writer.run)):
        writer.run.add("(void)input;")
    helpers = _with_their_needs(unit)
    return render(
        "model.c",
        unit=unit,
        name=unit.name,
        chip=unit.chip,
        helpers=helpers,
        macs=[x for x in ((8, 8), (16, 8), (16, 16)) if "mac{}x{}".format(*x) in helpers],
        signature=unit.signature,
        kernels=sorted(unit.kernels),
        tables=writer.tables(),
        widths=unit.widths,
        prototypes=writer.prototypes.values(),
        functions=writer.functions,
        run=str(writer.run),
    )


def _with_their_needs(unit: TranslationUnit) -> set[str]:
    helpers = unit.helpers | {f"read{x.weight_bits}" for x in unit.kernels if x.kind == "dot"}
    if "interpolate" in helpers:
        helpers |= {"read16", "mac16x16"}
    return helpers | {"mac16x16"} if "mul16x16" in helpers else helpers
