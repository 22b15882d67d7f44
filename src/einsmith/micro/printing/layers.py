"""Prints `model.c` for a model that arrived quantised."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from einsmith.export.code import Code, listed
from einsmith.ir.dtypes import Array
from einsmith.micro.chips import CodeOptions
from einsmith.micro.layers.schedule import KernelCall, LayerSchedule, plan_layers
from einsmith.micro.loops.placement import Arena
from einsmith.micro.loops.steps import LoopProgram
from einsmith.micro.loops.values import FlatArray
from einsmith.micro.printing.source import CTable
from einsmith.micro.printing.unit import TranslationUnit, render

_MEMBERS = {8: "bytes", 16: "halves", 32: "integers"}


class LayerUnit(TranslationUnit):
    def __init__(self, schedule: LayerSchedule, options: CodeOptions) -> None:
        self._schedule, self.calls = schedule, schedule.calls
        inputs, outputs, state, _ = schedule
        state = sorted(state, key=lambda x: -x.bits)  # C then leaves no gaps between them.
        super().__init__(LoopProgram(inputs[0], outputs[0]), options, inputs, outputs, state)
        # A state that starts with one value throughout needs no table.
        initial = {x: np.asarray(y.values) for x, y in self.state.items()}
        self.initial = {x: values for x, values in initial.items() if values.min() < values.max()}
        self.tables = [
            FlatArray(f"{call.node.place}'s {role}", x.size, "constant", bits=8 * x.itemsize)
            for call in self.calls
            for role, x in call.kernel.tables.items()
        ] + [self.state[x] for x in self.initial]

    def planned(self, in_place: bool) -> Arena:
        return plan_layers(self._schedule, in_place)

    def address(self, buffer: FlatArray) -> str:
        offset = self.arena.offsets[buffer]
        return f"&arena.{_MEMBERS[buffer.bits]}[{offset * 8 // buffer.bits}]"


def _shape(shape: tuple[int, ...]) -> str:
    return " x ".join(str(x) for x in shape if x > 1) or "1"


def _elements(values: Array) -> Sequence[object]:
    numbers: list[int] = values.ravel().tolist()
    return [f"0x{x:08x}" for x in numbers] if values.dtype.kind == "u" else numbers


class _LayerWriter:
    def __init__(self, unit: LayerUnit) -> None:
        self.unit, self.run = unit, Code()
        self.tables: list[CTable] = []
        self.routines: list[str] = []
        self.functions: list[str] = []
        self._outside = {x: name for name, x in unit.ports.items()}
        self._outside |= {x: f"state.{name}" for name, x in unit.state.items()}
        self._names: dict[str, str] = {}
        self._counts: Counter[str] = Counter()

    def _name(self, stem: str, text: str) -> tuple[str, bool]:
        """Returns a name for each distinct text, and whether it is new."""
        if is_new := text not in self._names:
            self._counts[stem] += 1
            self._names[text] = f"{stem}_{self._counts[stem]}"
        return self._names[text], is_new

    def routine(self, template: str, **facts: Any) -> str:
        name, is_new = self._name(template, f"{template} {facts}")
        if is_new:
            self.routines.append(render(f"layers/{template}.c", name=name, **facts))
        return name

    def read(self, bits: int, element: str) -> str:
        return f"read{bits}(&{element})" if self.unit.chip.may_be_avr else element

    def address(self, buffer: FlatArray) -> str:
        return self._outside.get(buffer) or self.unit.address(buffer)

    def call(self, at: int, call: KernelCall) -> None:
        node, kernel, stem = call.node, call.kernel, call.node.name.lower()
        suffixes = {1: [""], 2: ["_a", "_b"]}.get(len(call.inputs))
        sources = [f"in{x}" for x in suffixes or range(len(call.inputs))]
        pairs = zip(sources, call.inputs, strict=True)
        given = {f"const int{y.bits}_t *{x}": self.address(y) for x, y in pairs}
        given[f"int{call.output.bits}_t *out"] = self.address(call.output)
        for role, values in kernel.tables.items():
            name = given[f"const {values.dtype}_t *{role}"] = f"layer{at}_{role}"
            self.tables.append(CTable(f"{values.dtype}_t", name, _elements(values)))
        if call.scratch:
            offset = self.unit.arena.offsets[call.scratch]
            given["uint32_t *scratch"] = f"&arena.words[{offset // 4}]"

        def function(name: str) -> str:
            facts = {"node": node, "layer": node.operator, "sources": sources, **kernel.facts}
            facts |= {"signature": listed(f"LAYER void {name}(", given, ") {")}
            template = f"layers/{kernel.template}.c"
            return self.unit.render(template, routine=self.routine, read=self.read, **facts)

        name, is_new = self._name(stem, function(stem))
        if is_new:
            self.functions.append(function(name))
        shapes = " and ".join(_shape(x.shape) for x in node.inputs) or "flash"
        self.run.comment(f"{node.place}: {shapes} to {_shape(node.output.shape)}")
        self.run.add_list(f"{name}(", given.values(), ");")


def layers_source(unit: LayerUnit) -> str:
    writer = _LayerWriter(unit)
    if unit.state:
        writer.run.add(f"if (!state.is_set) {unit.name}_reset();")
    for name, values in unit.initial.items():
        kind = f"int{unit.state[name].bits}_t"
        writer.tables.append(CTable(kind, f"initial_{name}", np.ravel(values).tolist()))
    for at, call in enumerate(unit.calls):
        writer.call(at, call)
    for name, given in unit.inputs.items():
        if not any(given in call.inputs for call in unit.calls):
            writer.run.add(f"(void){name};")
    return unit.render(
        "layers/model.c",
        helpers=("read8", "read16", "read32"),
        read=writer.read,
        members={x.bits: _MEMBERS[x.bits] for x in unit.arena.offsets if x.bounds[1] > 127},
        tables=writer.tables,
        routines=writer.routines,
        functions=writer.functions,
        run=str(writer.run),
    )
