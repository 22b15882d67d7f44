"""Prints the functions that a program's kernel calls need, and their constants."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from einsmith.export.code import Code, listed
from einsmith.ir.dtypes import Array
from einsmith.micro.printing.unit import CTable, TranslationUnit, table_key
from einsmith.micro.program.steps import KernelCall
from einsmith.micro.program.values import FlatArray, Linear


def _shape(shape: tuple[int, ...]) -> str:
    return " x ".join(str(x) for x in shape if x > 1) or "1"


def _elements(values: Array) -> Sequence[object]:
    numbers: list[int] = values.ravel().tolist()
    return [f"0x{x:08x}" for x in numbers] if values.dtype == "uint32" else numbers


class KernelPrinter:
    def __init__(self, unit: TranslationUnit) -> None:
        self.unit = unit
        self.tables: list[CTable] = []
        self.routines: list[str] = []
        self.functions: list[str] = []
        self._names: dict[str, str] = {}
        self._table_names: dict[tuple[str, bytes], str] = {}
        self._counts: Counter[str] = Counter()
        self._calls = {call: self._printed(at, call) for at, call in enumerate(unit.calls)}
        self.text = ""
        if unit.calls:
            unit.helpers |= {"min32", "max32", "rescale"}
            parts = {"routines": self.routines, "functions": self.functions}
            self.text = unit.render("layers/functions.c", **parts)
            unit.reserve(
                [*re.findall(r"\b[a-z]\w*(?=\()", self.text), *(x.name for x in self.tables)]
            )

    def _name(self, stem: str, text: str) -> tuple[str, bool]:
        """Returns a name for each distinct text, and whether it is new."""
        if is_new := text not in self._names:
            self._counts[stem] += 1
            self._names[text] = f"{stem}_{self._counts[stem]}"
        return self._names[text], is_new

    def routine(self, template: str, **facts: Any) -> str:
        name, is_new = self._name(template, f"{template} {facts}")
        if is_new:
            self.routines.append(self.unit.render(f"layers/{template}.c", name=name, **facts))
        return name

    def address(self, buffer: FlatArray, offset: Linear) -> str:
        start = self.unit.name_of(buffer) if buffer.is_port else self.unit.address(buffer)
        terms = [f"{step} * {self.unit.name_of(x)}" for x, step in offset.terms.items()]
        return " + ".join([start, *terms, *[str(offset.offset)] * bool(offset.offset)])

    def _printed(self, at: int, call: KernelCall) -> tuple[str, list[str]]:
        """Prints a call's function and tables, and returns its name and arguments."""
        node, kernel, stem = call.node, call.kernel, call.node.name.lower()
        suffixes = {1: [""], 2: ["_a", "_b"]}.get(len(call.inputs))
        sources = [f"in{x}" for x in suffixes or range(len(call.inputs))]
        *offsets, start = call.offsets or [Linear()] * (1 + len(sources))
        parts = zip(sources, call.inputs, offsets, strict=True)
        given = {f"const int{y.bits}_t *{x}": self.address(y, z) for x, y, z in parts}
        given[f"int{call.output.bits}_t *out"] = self.address(call.output, start)
        for role, values in kernel.tables.items():
            if (key := table_key(values)) not in self._table_names:
                self._table_names[key] = name = f"layer{at}_{role}"
                self.tables.append(CTable(f"{values.dtype}_t", name, _elements(values)))
            given[f"const {values.dtype}_t *{role}"] = self._table_names[key]
        if call.scratch:
            offset = self.unit.arena.offsets[call.scratch]
            given["uint32_t *scratch"] = f"&arena.words[{offset // 4}]"

        def function(name: str) -> str:
            facts = {"node": node, "layer": node.operator, "sources": sources, **kernel.facts}
            facts |= {"signature": listed(f"LAYER void {name}(", given, ") {")}
            template = f"layers/{kernel.template}.c"
            return self.unit.render(template, routine=self.routine, **facts)

        name, is_new = self._name(stem, function(stem))
        if is_new:
            self.functions.append(function(name))
        return name, [*given.values()]

    def add_call(self, code: Code, call: KernelCall) -> None:
        (name, arguments), node = self._calls[call], call.node
        shapes = " and ".join(_shape(x.shape) for x in node.inputs)
        code.comment(f"{node.place}: {shapes} to {_shape(node.output.shape)}")
        code.add_list(f"{name}(", arguments, ");")
