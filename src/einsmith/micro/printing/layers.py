"""Prints `model.c` for a model that arrived quantised."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from einsmith.export.code import Code, listed
from einsmith.ir.dtypes import Array
from einsmith.micro.chips import CodeOptions
from einsmith.micro.layers.schedule import KernelCall, LayerSchedule, plan_layers
from einsmith.micro.loops.placement import Arena
from einsmith.micro.loops.steps import LoopProgram
from einsmith.micro.loops.values import FlatArray
from einsmith.micro.printing.source import CTable
from einsmith.micro.printing.unit import TranslationUnit, render


class LayerUnit(TranslationUnit):
    def __init__(self, schedule: LayerSchedule, options: CodeOptions) -> None:
        self._schedule, self.calls = schedule, schedule.calls
        super().__init__(LoopProgram(schedule.input, schedule.output), options)
        self.tables = [
            FlatArray(f"{call.node.place}'s {role}", x.size, "constant", bits=8 * x.itemsize)
            for call in self.calls
            for role, x in call.kernel.tables.items()
        ]

    def planned(self, in_place: bool) -> Arena:
        return plan_layers(self._schedule, in_place)

    def address(self, buffer: FlatArray) -> str:
        offset = self.arena.offsets[buffer]
        return f"&arena.words[{offset // 4}]" if buffer.bits == 32 else f"&arena.bytes[{offset}]"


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
        return self.unit.address(buffer) if buffer.role == "arena" else buffer.role

    def call(self, at: int, call: KernelCall) -> None:
        node, kernel, stem = call.node, call.kernel, call.node.name.lower()
        suffixes = {1: [""], 2: ["_a", "_b"]}.get(len(call.inputs))
        sources = [f"in{x}" for x in suffixes or range(len(call.inputs))]
        given = {
            f"const int8_t *{x}": self.address(y) for x, y in zip(sources, call.inputs, strict=True)
        }
        given["int8_t *out"] = self.address(call.output)
        for role, values in kernel.tables.items():
            name = given[f"const {values.dtype}_t *{role}"] = f"layer{at}_{role}"
            self.tables.append(CTable(f"{values.dtype}_t", name, _elements(values)))
        if call.scratch:
            given["uint32_t *scratch"] = self.address(call.scratch)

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
    for at, call in enumerate(unit.calls):
        writer.call(at, call)
    if not any(unit.program.input in call.inputs for call in unit.calls):
        writer.run.add("(void)input;")
    return unit.render(
        "layers/model.c",
        helpers=("read8", "read32"),
        tables=writer.tables,
        routines=writer.routines,
        functions=writer.functions,
        run=str(writer.run),
    )
