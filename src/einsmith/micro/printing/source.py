"""Prints `model.c`: the constants, a function for each step, and the function that calls them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from einsmith.export.code import Code, identifiers_in, listed
from einsmith.micro.printing.layers import KernelPrinter
from einsmith.micro.printing.nests import NestPrinter
from einsmith.micro.printing.unit import CTable, TranslationUnit, int_type
from einsmith.micro.program.steps import (
    ArrayStore,
    Assign,
    Conditional,
    ExternalCall,
    KernelCall,
    LoopStep,
    Repeat,
    all_steps,
    buffers_of,
)
from einsmith.micro.program.values import ArrayLoad, FlatArray, Immediate, Linear, Variable
from einsmith.models.graph.graphs import error_in

_VERBS: dict[type, str] = {Immediate: "fill", ArrayLoad: "copy_to"}
_NEEDS = {"interpolate": ("read16", "mac16x16"), "mul16x16": ("mac16x16",)}  # Helpers call these.


class _CFunction(NamedTuple):
    comment: str
    signature: str
    body: str


def _meaning(buffer: FlatArray) -> str:
    if buffer.is_whole:
        return "whole numbers"
    zero = buffer.zero_point
    shifted = f"(q {'-+'[zero < 0]} {abs(zero)})" if zero else "q"
    return f"real = {shifted} * {buffer.scale:.6g}"


def _tables(unit: TranslationUnit) -> Iterator[CTable]:
    for table in (x for x in unit.tables if x.values is not None):
        name = unit.name_of(table, "_initial" * (table.role == "state"))
        if sparse := unit.sparse.get(table):
            pairs = map("{{{}, {}}}".format, sparse.skips, sparse.weights)
            shape = f"{len(sparse.starts) - 1} rows of {sparse.length}, without their zeros"
            yield CTable(f"entry{table.bits}_t", name, list(pairs), shape)
            yield CTable("int16_t", unit.name_of(table, "_starts"), sparse.starts.tolist())
        else:
            yield CTable(int_type(table.bits), name, np.asarray(table.values).ravel().tolist())


class _StepWriter:
    def __init__(self, unit: TranslationUnit) -> None:
        self.unit, self.run, self.kernels = unit, Code(), KernelPrinter(unit)
        self.functions: list[_CFunction] = []
        self.prototypes: dict[str, str] = {}

    def steps(self, steps: Sequence[LoopStep]) -> None:
        name_of = self.unit.name_of
        conditions = {x.condition for x in steps if isinstance(x, Conditional)}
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
            elif isinstance(step, KernelCall):
                self.kernels.add_call(self.run, step)
            elif isinstance(step, ArrayStore):
                self.run.add(f"{self.outlined(step)};")
            elif step.variable in conditions:
                tests[step.variable] = self.outlined(step)
            else:
                self.run.add_wrapped(f"{name_of(step.variable)} = {self.outlined(step)};")

    def external(self, step: ExternalCall) -> None:
        arrays = ["const int16_t *"] * len(step.arguments) + ["int16_t *"]
        prototype = listed(f"void {step.function}(", arrays + ["int"] * len(step.shape), ");")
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
        outer = list(step.value.variables)
        if isinstance(step, ArrayStore):
            used = dict.fromkeys([*outer, *step.address.variables])
            outer = [x for x in used if x not in step.over]
        made = step.buffer if isinstance(step, ArrayStore) else step.variable
        nest = NestPrinter(unit, step.value, [*outer, *buffers], made.name)
        for buffer in dict.fromkeys(x for x in buffers if x.role in ("arena", "state")):
            element = "const " * (buffer is not made) + int_type(buffer.bits)
            nest.code.add(f"{element} *{nest.labels[buffer]} = {unit.address(buffer)};")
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
            nest.labels[x]: f"{'const ' * (x.role == 'input')}{unit.name}_{unit.name_of(x)}_t *"
            for x in buffers
            if x.is_port
        } | {nest.labels[x]: f"{unit.index_type(x)} " for x in outer}
        label = unit.name_of(made) if isinstance(made, FlatArray) and made.is_port else made.name
        name = unit.names.fresh(f"{verb}_{label}")
        typed = [c_type + name for name, c_type in parameters.items()] or ["void"]
        signature = listed(f"static {kind} {name}(", typed, ")")
        place = f" ({step.place})" if step.place else ""
        comment = f"{label}{place}: {comment}"
        self.functions.append(_CFunction(comment, signature, str(nest.code)))
        return f"{name}({', '.join(parameters)})"


def model_source(unit: TranslationUnit) -> str:
    writer, steps = _StepWriter(unit), unit.program.steps
    conditions = {x.condition for x in all_steps(steps) if isinstance(x, Conditional)}
    for variable in dict.fromkeys(x.variable for x in unit.program.assignments):
        if variable not in conditions:
            writer.run.add(f"{unit.index_type(variable)} {unit.name_of(variable)} = 0;")
    if unit.state:
        writer.run.add(f"if (!state.is_set) {unit.name}_reset();")
    writer.steps(steps)
    # The caller, who writes the next input or runs another model, takes a turn too.
    if (unit.in_place and unit.widths[1:]) or unit.options.arena:
        writer.run.add("TAKE_TURN();")
    for name in sorted(unit.inputs.keys() - set(identifiers_in(str(writer.run)))):
        writer.run.add(f"(void){name};")
    unit.helpers |= {f"read{x.bits}" for x in unit.state.values() if x in unit.tables}
    helpers = unit.helpers | {f"read{x.weight_bits}" for x in unit.kernels if x.kind == "dot"}
    helpers |= {x for helper, needs in _NEEDS.items() if helper in helpers for x in needs}
    return unit.render(
        "model.c",
        helpers=helpers,
        macs=[x for x in ((8, 8), (16, 8), (16, 16)) if "mac{}x{}".format(*x) in helpers],
        kernels=sorted(unit.kernels),
        tables=[*_tables(unit), *writer.kernels.tables],
        layers=writer.kernels.text,
        prototypes=writer.prototypes.values(),
        functions=writer.functions,
        run=str(writer.run),
    )
