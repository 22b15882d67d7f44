"""Prints a nest: its loop over tiles around the stages' loops, and the kernel's entry point."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from itertools import accumulate, pairwise
from math import prod
from typing import NamedTuple

from einsmith.integers import ceil_div
from einsmith.ir import Affine, Constant, Nest
from einsmith.ir.dtypes import DType, summed_in
from einsmith.ir.sizes import Size, terms_of
from einsmith.ir.statements import REDUCTIONS
from einsmith.planning.nests import in_part, parts_layout
from einsmith.planning.rewriting import Indices
from einsmith.targets.cpu.machine import LINE_BYTES
from einsmith.targets.cpu.nest.addressing import Addresser, grouped, sum_text
from einsmith.targets.cpu.nest.loops import Block, Node, Printing, StageLoops
from einsmith.targets.cpu.nest.stages import Stage
from einsmith.targets.cpu.nest.tiles import NestTiling, operator_of, whole_access
from einsmith.targets.cpu.nest.values import (
    Accumulation,
    Application,
    Load,
    Number,
    Value,
    Values,
    Write,
    is_product,
)
from einsmith.targets.cpu.source import read_with_includes
from einsmith.targets.epilogues import joined
from einsmith.targets.includes import identifiers_in
from einsmith.targets.initialisers import INDENT, WIDTH
from einsmith.targets.names import Names

_OWN_WORDS = """
vec scalar real words truths plan log_sum arrays worker needs lane copy gathered joined
bit stored task tasks tile first_tile self data tables at run run_lacking work
"""
# A line may break after a comma, an assignment or a loop's head, or before an operator.
_JOINT = re.compile(r"(?:(?<=,)|(?<=[ +]=)|(?<=\))(?= \w)|(?= for )) | (?=[-+?:] |&& |([*/]) )")


class PrintedNest(NamedTuple):
    text: str
    variables: list[str]
    scratch_bytes: int


@cache
def _library_words() -> list[str]:
    code = re.sub(r"/\*.*?\*/", "", read_with_includes("nest/nest.c"), flags=re.DOTALL)
    return [*_OWN_WORDS.split(), *re.findall(r"(\w+)\(", code)]


def printed(nest: Nest, tiling: NestTiling, labels: dict[Value, str], work: float) -> PrintedNest:
    """`work` counts the operations of a tile, so that Ctrl-C is listened for often enough."""
    sum_type = summed_in(nest.outputs[0].dtype)
    tiling, tensors = _with_parts(tiling), [x.tensor for x in nest.origins]
    variables = _variables(tiling)
    own = [name for name, array in tiling.arrays.items() if array.is_own]
    used = [name for name in tensors if name in tiling.arrays]
    written = {x.tensor for x in nest.outputs}
    tables = {x.tensor for statement in nest.statements for x in statement.tables}
    optional = frozenset(used) - written - tables

    pointee = Addresser(tiling, sum_type, {}, []).pointee

    def function(
        name: str, tiling: NestTiling, optional: frozenset[str]
    ) -> tuple[Block, list[str]]:
        names = Names([*_library_words(), *variables])
        pointers = {x: names.of("tensor", x) for x in (*used, *own)}
        loop = _TileLoop(tiling, sum_type, labels, names, pointers, optional)
        kinds = [
            f"{'const ' * (x not in written and x not in own)}{pointee(x)} *" for x in pointers
        ]
        parameters = [f"{x}restrict {y}" for x, y in zip(kinds, pointers.values(), strict=True)]
        parameters += [*(f"int64_t {x}" for x in (*variables, "tasks")), "worker *self"]
        kind = (
            "NOINLINE INTERLEAVED" if any(x.is_interleaved for x in tiling.stages) else "NOINLINE"
        )
        body = loop.nodes(work)
        words = set(identifiers_in("\n".join(_lines(body, ""))))
        unused = [x for x in (*pointers.values(), *variables, "tasks") if x not in words]
        body[:0] = [", ".join(f"(void){x}" for x in unused) + ";"] * bool(unused)
        return Block(f"{kind} void {name}({', '.join(parameters)})", body), kinds

    run, kinds = function("run", tiling, frozenset())
    places, offset = [f"at[{tensors.index(x)}]" for x in used], 0
    for name in own:
        places.append(f"({sum_text([('self->scratch', 1)], offset)})")
        offset += _room(tiling.arrays[name].bytes)
    arguments = [f"({x}){y}" for x, y in zip(kinds, places, strict=True)]
    arguments += variables
    given = [
        f"const int64_t {x} = (int64_t)at[{at}];" for at, x in enumerate(variables, len(tensors))
    ]
    call = f"({', '.join(arguments)}, ((const needs *)tables)->tasks, self);"
    functions: list[Node] = [f"/* {line} */" for line in _summary(tiling)] + [run]
    if optional:
        functions += ["", "/* This serves calls that leave out an input, which counts as zeros. */"]
        functions.append(function("run_lacking", _for_absent_inputs(tiling), optional)[0])
        present = " && ".join(f"at[{tensors.index(x)}]" for x in used if x in optional)
        call = f"({present} ? run : run_lacking){call}"
    entry = Block(
        "EXPORT void work(const void *tables, const arrays *data, worker *self)",
        ["char *const *at = (char *const *)data->a;", *given, call if optional else f"run{call}"],
    )
    text = "".join(f"{line}\n" for line in _lines([*functions, "", entry], ""))
    text = re.sub(r"}\n *else {", "} else {", text)
    return PrintedNest(text, variables, offset)


def _for_absent_inputs(tiling: NestTiling) -> NestTiling:
    """Returns plain loops. Those of a bare product only write zeros, whichever factor is absent."""
    stages = [replace(x, copies={}, is_interleaved=False) for x in tiling.stages]
    products = [x for x in stages if x.reductions]
    sums = [root.arguments[0] for stage in products for root in stage.roots]
    is_bare = all(isinstance(x, Accumulation) and is_product(x) for x in sums)
    if not (products and is_bare and all(x.summed for x in products)):
        return replace(tiling, stages=tuple(stages))
    zero, first = Number((), Constant(0)), stages.index(products[0])
    for at, stage in enumerate(stages):
        if stage.reductions:
            roots = tuple(replace(root, arguments=(zero,)) for root in stage.roots)
            shares = {x: y for x, y in stage.shares.items() if x in stage.kept}
            stages[at] = replace(stage, roots=roots, shares=shares, summed=())
    return replace(tiling, stages=tuple(stages[first:]))


def _summary(tiling: NestTiling) -> list[str]:
    blocks = [f"{x.block} of {x.name}" for x in tiling.dimensions if x.block != x.extent]
    return [f"A tile takes {' and '.join(blocks)}."] if blocks else []


def _room(size: int) -> int:
    """Leaves room for a vector that is read past the end, which also keeps tiles in other sets."""
    if isinstance(size, Size):
        return Size.named(f"divide_up({size}, {LINE_BYTES})", 1) * LINE_BYTES + LINE_BYTES
    return (ceil_div(size, LINE_BYTES) + 1) * LINE_BYTES


def _variables(tiling: NestTiling) -> list[str]:
    numbers: list[int] = []
    for stage in tiling.stages:
        numbers += map(tiling.sizes.__getitem__, stage.indices)
        numbers += [
            x.expression.subscript.offset
            for x in stage.values
            if isinstance(x, Number) and not isinstance(x.expression, Constant)
        ]
        for access in (y for x in stage.moves for y in (x.access, *x.access.tables)):
            shape, strides, _ = tiling.arrays[access.tensor].layout
            numbers += [*shape, *strides, *(x.offset for x in access.subscripts)]
    names = {name for x in numbers for product in terms_of(x) for name in product}
    return sorted(names - {"task"})


def _with_parts(tiling: NestTiling) -> NestTiling:
    """Sends the results that come in parts to the task's own, which a first stage clears."""
    if not tiling.in_parts:
        return tiling
    sizes = Indices(tiling.sizes)
    values, layouts, stages, clearing = Values(sizes, tiling.layouts), dict(tiling.layouts), [], []

    task = Affine((), Size.named("task", 0))
    for stage in tiling.stages:
        roots = list(stage.roots)
        for at, root in enumerate(roots):
            if (name := root.access.tensor) in tiling.in_parts:
                operator, (shape, _, dtype) = operator_of(root) or "", layouts[name]
                layouts[name] = parts_layout(layouts[name], 2)
                roots[at] = Write(root.arguments, in_part(root.access, name, task), operator)
                whole = whole_access(name, shape, dtype, sizes)
                start = Write(
                    (values.one(Number((), Constant(REDUCTIONS[operator]))),),
                    in_part(whole, name, task),
                )
                kept = tuple(whole.indices[x] for x in tiling.layouts[name].fastest_first[::-1])
                clearing.append(Stage((start,), kept, vector=kept[-1] if kept else None))
        stages.append(replace(stage, roots=tuple(roots)))
    return replace(tiling, stages=(*clearing, *stages), sizes=sizes, layouts=layouts)


class _TileLoop:
    def __init__(
        self,
        tiling: NestTiling,
        sum_type: DType,
        labels: dict[Value, str],
        names: Names,
        pointers: dict[str, str],
        optional: frozenset[str],
    ) -> None:
        self._tiling, self._names, self._pointers, self._optional = (
            tiling,
            names,
            pointers,
            optional,
        )
        self._starts = [names.of("index", f"{x.name}'first") for x in tiling.dimensions]
        self.addresser = Addresser(tiling, sum_type, pointers, self._starts)
        self.addresser.optional = optional
        self._absent: dict[Value, str | None] = {}
        self._conditions: dict[str, str] = {}
        absence = self._absent.get if optional else None
        self._printing = Printing(
            tiling, sum_type, self.addresser, names, labels, self._starts, absence
        )

    def nodes(self, work: float) -> list[Node]:
        tiling = self._tiling
        if self._optional:
            self._find_absent()
        counts = [
            Size.named(f"divide_up({x.extent}, {x.block})", 2)
            if isinstance(x.extent, Size)
            else ceil_div(x.extent, x.block)
            for x in tiling.dimensions
            if not x.is_serial
        ]
        each_thread, each_task, each_tile = list[Node](), list[Node](), list[Node]()
        for at, (start, x) in enumerate(
            zip(self._starts[: len(counts)], tiling.dimensions, strict=False)
        ):
            inner = prod(counts[at + 1 :])
            number = "tile" if inner == 1 else f"tile / {_factor(inner)}"
            number += f" % {counts[at]}" * (prod(counts[:at]) != 1)
            value = "0" if counts[at] == 1 else number + f" * {x.block}" * (x.block > 1)
            each_tile.append(f"const int64_t {start} = {value};")
        each_block = list[Node]()
        for stage in tiling.stages:
            loops = StageLoops(stage, self._printing).nodes()
            loops = (
                [Block("", loops)]
                if loops[1:] and any(isinstance(x, str) for x in loops)
                else loops
            )
            last = max([-1, *(x.dimension for x in stage.shares.values())])
            period = prod(counts[last + 1 :])
            if last >= 0 and period != 1:
                loops = [Block(f"if (tile == first_tile || tile % {_factor(period)} == 0)", loops)]
            is_shared = any(not tiling.arrays[x.access.tensor].is_own for x in stage.writes)
            is_before = last < 0 and counts
            place = each_tile if not is_before else each_task if is_shared else each_thread
            if last >= len(counts):
                each_tile += [] if each_block else [self._serial_loops(each_block)]
                place = each_block
            names = ", ".join(self._pointers[x.access.tensor] for x in stage.writes)
            place += [f"/* This writes {names}. */"] * (len(tiling.stages) > 1) + loops
        if counts:
            tiles = prod(counts)
            bits = min(round(work).bit_length(), 30)
            each_tile.append(f"if (should_stop(self, 1 << {bits})) return;")
            each_task.append(f"const int64_t first_tile = {tiles} * task / tasks;")
            head = f"for (int64_t tile = first_tile; tile < {tiles} * (task + 1) / tasks; tile++)"
            each_tile = [*each_task, Block(head, each_tile)]
        body = [*each_thread, Block("for (int64_t task; self->claim(self, &task);)", each_tile)]
        conditions: list[Node] = [f"const bool {y} = {x};" for x, y in self._conditions.items()]
        return _without_unused([*conditions, *body])

    def _serial_loops(self, body: list[Node]) -> Node:
        pairs = zip(self._starts, self._tiling.dimensions, strict=True)
        for start, x in reversed([pair for pair in pairs if pair[1].is_serial]):
            head = f"for (int64_t {start} = 0; {start} < {x.extent}; {start} += {x.block})"
            body = [Block(head, body)]
        return body[0]

    def _find_absent(self) -> None:
        """Names the condition under which each value is absent, as `planning/absence.py` has it."""
        tensors: dict[str, str | None] = {x: f"!{self._pointers[x]}" for x in self._optional}
        for value in (x for stage in self._tiling.stages for x in stage.values):
            parts = [self._absent[x] for x in value.arguments]
            function = value.function if isinstance(value, Application) else ""
            if isinstance(value, Load):
                own = tensors.get(value.access.tensor)
            elif function in ("+", "-", "*"):
                zeros = [
                    isinstance(x, Number) and x.expression == Constant(0) for x in value.arguments
                ]
                own = self._join(
                    function == "*", [x for x, y in zip(parts, zeros, strict=True) if not y]
                )
            else:
                is_sum = isinstance(value, Accumulation) and value.operator == "sum"
                own = parts[0] if is_sum or function == "/" or isinstance(value, Write) else None
            if isinstance(value, Write):
                before = [tensors.get(value.access.tensor)] if value.join else []
                tensors[value.access.tensor] = self._join(False, [*before, own])
            self._absent[value] = own

    def _join(self, is_any: bool, parts: list[str | None]) -> str | None:
        tests = sorted({x for x in parts if x})
        if not tests or (None in parts and not is_any):
            return None
        if (text := joined(is_any, tests)) not in self._conditions and tests[1:]:
            self._conditions[text] = self._names.fresh("is_absent")
        return self._conditions.get(text, text)


def _factor(value: int) -> str:
    return f"({value})" if "*" in str(value) else grouped(str(value))


def _without_unused(nodes: list[Node]) -> list[Node]:
    """Drops the constants that nothing came to use."""
    while True:
        words = identifiers_in("\n".join(_texts(nodes)))

        def pruned(nodes: list[Node], words: list[str] = words) -> Iterator[Node]:
            for node in nodes:
                if isinstance(node, Block):
                    yield Block(node.head, list(pruned(node.body)))
                elif (
                    not (own := re.match(r"const (?:int64_t|bool) (\w+)", node))
                    or words.count(own[1]) > 1
                ):
                    yield node

        if (kept := list(pruned(nodes))) == nodes:
            return nodes
        nodes = kept


def _texts(nodes: Iterable[Node]) -> Iterator[str]:
    for node in nodes:
        yield from [node] if isinstance(node, str) else [node.head, *_texts(node.body)]


def _lines(nodes: Iterable[Node], margin: str) -> Iterator[str]:
    """An unrolled loop around one statement shares its line."""
    for node in nodes:
        while isinstance(node, Block) and len(node.body) == 1:
            (only,) = node.body
            if isinstance(only, Block) and not node.head:
                node = only
            elif isinstance(only, Block) and not only.head:
                node = Block(node.head, only.body)
            elif node.head.startswith(("EACH", "if")) and isinstance(only, str):
                node = f"{node.head} {only}"
            elif (
                node.head.startswith("EACH")
                and isinstance(only, Block)
                and only.head.startswith("EACH")
            ):
                node = Block(f"{node.head} {only.head}", only.body)
            else:
                break
        if isinstance(node, str):
            yield from _wrapped(node, margin)
        else:
            yield from _wrapped(f"{node.head} {{".lstrip(), margin)
            yield from _lines(node.body, margin + INDENT)
            yield margin + "}"


def _wrapped(line: str, margin: str) -> list[str]:
    """Fills lines with the largest pieces that fit."""
    first, *others = (
        _pieces(line, WIDTH - len(margin + INDENT)) if len(margin + line) > WIDTH else [line]
    )
    lines = [margin * bool(first) + first]
    for piece in others:
        if len(lines[-1]) + len(piece) < WIDTH:
            lines[-1] += f" {piece}"
        else:
            lines.append(margin + INDENT + piece)
    return lines


def _pieces(text: str, room: int) -> list[str]:
    """Splits text at its loosest joints: those in the fewest brackets, and a sum's first."""
    if len(text) <= room:
        return [text]
    depths = list(accumulate((x in "([") - (x in ")]") for x in text))
    joints = {x.start(): (depths[x.start()], bool(x[1])) for x in _JOINT.finditer(text)}
    if not joints:
        return [text]
    loosest = min(joints.values())
    ends = [-1, *(at for at, rank in joints.items() if rank == loosest), len(text)]
    return [y for start, end in pairwise(ends) for y in _pieces(text[start + 1 : end], room)]
