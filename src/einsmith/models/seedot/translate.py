"""Turns a SeeDot program into a graph.

A loop's state and a slice assignment change a variable. Tensors never change, so each variable is
a cell that holds its latest tensor, and loops and branches carry the cells that they change.
"""

import re
from bisect import bisect_right
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from difflib import get_close_matches

from einsmith.frontends.syntax import error_at
from einsmith.ir.dtypes import Array
from einsmith.ir.layouts import Shape
from einsmith.models.graph import Branch, Graph, GraphLoop, GraphSum, Node, Tensor
from einsmith.models.graph import operators as op
from einsmith.models.graph.graphs import INT, FilePlace, Operator, whole
from einsmith.models.seedot.operators import (
    Misuse,
    SeeDotBuilder,
    check_shape,
    described,
    filled,
    require,
)
from einsmith.models.seedot.syntax import SyntaxNode, deep_recursion, parse

INPUT = "X"

Parameters = Callable[[str], Array]  # It raises ValueError for a name that it lacks.


@dataclass(eq=False)
class _Cell:
    tensor: Tensor
    is_state: bool = False  # `let` updates the state of a loop that is being read.


def translate(text: str, parameters: Parameters, clips_tanh: bool = False, file: str = "") -> Graph:
    """Returns a program's graph. `file` starts the errors that running the graph finds later."""
    text = re.sub(r"\r\n?", "\n", text)
    translator = _Translator(text, parameters, clips_tanh, file)
    with deep_recursion():
        result = translator.value(parse(text))
    if not translator.input:
        raise ValueError(f"the program declares no input; write `let {INPUT} = (n, 1) in [...] in`")
    return Graph((translator.input,), tuple(translator.build.nodes), (result,))


class _Translator:
    def __init__(self, text: str, parameters: Parameters, clips_tanh: bool, file: str) -> None:
        self.prefix = f"{file}: " if file else ""
        self.text, self.parameters, self.clips_tanh = text, parameters, clips_tanh
        self.line_ends = [match.start() for match in re.finditer("\n", text)]
        self.build = SeeDotBuilder()
        self.scope: ChainMap[str, _Cell] = ChainMap()
        self.input: Tensor | None = None

    @contextmanager
    def at(self, node: SyntaxNode) -> Iterator[None]:
        text, prefix = self.text, self.prefix
        place = FilePlace(f"line {bisect_right(self.line_ends, node.at) + 1}")
        place.error = lambda message: ValueError(f"{prefix}{error_at(text, node.at, message)}")
        outer, self.build.place = self.build.place, place
        try:
            yield
        except Misuse as misuse:
            raise error_at(self.text, node.at, str(misuse)) from None
        self.build.place = outer

    @contextmanager
    def inner_scope(self) -> Iterator[None]:
        self.scope = self.scope.new_child()
        yield
        self.scope = self.scope.parents

    def cell(self, name: str) -> _Cell:
        if name not in self.scope:
            hints = "".join(f"; did you mean {x}?" for x in get_close_matches(name, self.scope, 1))
            raise Misuse(f"{name:.80} is not defined{hints}")
        return self.scope[name]

    def values(self, nodes: Sequence[SyntaxNode]) -> tuple[Tensor, ...]:
        return tuple([self.value(node) for node in nodes])

    def value(self, node: SyntaxNode) -> Tensor:
        with self.at(node):
            match node.kind:
                case "int":
                    return whole(*node.literals)
                case "real":
                    return filled(self.build.name, (), *node.literals)
                case "init":
                    return filled(self.build.name, *node.literals)
                case "name":
                    return self.cell(*node.literals).tensor
                case "declaration":
                    raise Misuse("a declaration needs a name, as in `let W = (2, 3) in [...] in`")
                case "chain":
                    left = self.value(node.operands[0])
                    for link in node.operands[1:]:
                        left = self.linked(left, link)
                    return left
                case "let":
                    with self.inner_scope():
                        for binding in node.operands[:-1]:
                            self.bind(binding)
                        return self.value(node.operands[-1])
                case "$" | "loop":
                    return self.repetition(node)
            return self.application(node, self.values(node.operands))

    def application(self, node: SyntaxNode, operands: tuple[Tensor, ...]) -> Tensor:
        if node.kind == "call":
            return self.build.call(node.literals[0], operands)
        if node.literals:
            method: Callable[..., Tensor] = getattr(self.build, node.kind)
            return method(*operands, *node.literals)
        if node.kind == "tanh" and self.clips_tanh and not operands[0].is_integer:
            return self.build.add(op.Clip(-1, 1), operands, operands[0].shape)
        return self.build.function(node.kind, *operands)

    def linked(self, left: Tensor, link: SyntaxNode) -> Tensor:
        with self.at(link):
            if link.kind == "?":
                return self.branch(left, link)
            operands = self.values(link.operands)
            if link.kind == "^T":
                return self.build.transposed(left)
            if link.kind == "index":
                return self.build.index(left, *operands)
            if link.kind == "slice":
                rank = len(left.shape) or len(operands)
                # A slice of a slice is one run of brackets.
                for first in range(0, len(operands), rank):
                    run = slice(first, first + rank)
                    left = self.build.slice(left, operands[run], link.literals[run])
                return left
            return self.build.binary(link.kind, left, *operands)

    def bind(self, binding: SyntaxNode) -> None:
        (name,), given = binding.literals, binding.operands[0]
        outer, self.build.name = self.build.name, name
        with self.at(binding):
            is_declared = given.kind == "declaration"
            tensor = self.declared(name, *given.literals) if is_declared else self.value(given)
            if binding.kind == "assign":
                block, cell = binding.operands[1], self.cell(name)
                starts = self.values(block.operands)
                cell.tensor = self.build.update(cell.tensor, tensor, starts, block.literals)
            elif name in self.scope and (cell := self.scope[name]).is_state:
                kept = described(cell.tensor)
                require(described(tensor) == kept, f"the loop's state must stay {kept}", tensor)
                cell.tensor = tensor
            else:
                self.scope[name] = _Cell(tensor)
        self.build.name = outer

    def declared(self, name: str, shape: Shape, bounds: tuple[float, float]) -> Tensor:
        check_shape(shape)
        require(bounds[0] <= bounds[1], f"the range of {name} ends below its start")
        tensor = Tensor(name, shape, bounds=bounds)
        if name == INPUT:
            require(not self.input, f"the input {INPUT} is declared twice")
            self.input = tensor
            return tensor
        try:
            values = self.parameters(name)
        except ValueError as error:
            raise Misuse(str(error)) from None
        counts = f"{described(tensor)}, with {tensor.size} elements, but {values.size} are given"
        require(values.size == tensor.size, f"{name} is declared {counts}")
        return Tensor(name, shape, values=values.reshape(shape), bounds=bounds)

    def changed_by(self, node: SyntaxNode) -> list[_Cell]:
        """Returns the cells that an expression might change."""
        cells = []
        for inner in node.descendants():
            if inner.kind in ("assign", "bind", "loop"):
                cell = self.scope.get(inner.literals[-1])
                if cell and not cell.tensor.is_integer and (inner.kind != "bind" or cell.is_state):
                    cells.append(cell)
        return list(dict.fromkeys(cells))

    def body(self, node: SyntaxNode, cells: list[_Cell], inputs: tuple[Tensor, ...] = ()) -> Graph:
        """Builds a subgraph whose outputs are the cells' tensors, and then its value."""
        outer, self.build.nodes = self.build.nodes, []
        result = self.value(node)
        nodes, self.build.nodes = tuple(self.build.nodes), outer
        return Graph(inputs, nodes, (*(cell.tensor for cell in cells), result))

    def compound(
        self, what: Operator, inputs: Sequence[Tensor], like: Sequence[Tensor], cells: list[_Cell]
    ) -> tuple[Tensor, ...]:
        build = self.build
        names = [cell.tensor.name for cell in cells] + [build.name]
        outputs = tuple(
            Tensor(name, x.shape, x.dtype) for name, x in zip(names, like, strict=False)
        )
        build.nodes.append(Node(build.name, what, tuple(inputs), outputs, build.place))
        for cell, output in zip(cells, outputs, strict=False):
            cell.tensor = output
        return outputs

    def branch(self, condition: Tensor, node: SyntaxNode) -> Tensor:
        require(condition.size == 1, "a condition is an int or one element", condition)
        cells, arms = self.changed_by(node), []
        before = [cell.tensor for cell in cells]
        for arm in node.operands:
            arms.append(self.body(arm, cells))
            for cell, tensor in zip(cells, before, strict=True):
                cell.tensor = tensor
        a, b = (arm.outputs[-1] for arm in arms)
        require(described(a) == described(b), "both arms must have one type", a, b)
        return self.compound(Branch(*arms), [condition], arms[0].outputs, cells)[-1]

    def repetition(self, node: SyntaxNode) -> Tensor:
        counter_name, rounds, *state_name = node.literals
        require(rounds, f"the range [{rounds.start}:{rounds.stop}] is empty")
        state = self.cell(*state_name) if state_name else _Cell(filled("sum", (), 0))
        require(not state.tensor.is_integer, "a loop's state is a tensor", state.tensor)
        require(not (state_name and rounds.start), "a loop starts at 0")
        was_state, state.is_state = state.is_state, True
        cells = self.changed_by(node)
        starts = [cell.tensor for cell in cells]
        for cell in cells:
            cell.tensor = Tensor(cell.tensor.name, cell.tensor.shape)
        counter = Tensor(counter_name, (), INT)
        with self.inner_scope():
            self.scope[counter_name] = _Cell(counter)
            body = self.body(node.operands[0], cells, (counter, *(x.tensor for x in cells)))
        state.is_state = was_state
        *following, result = body.outputs
        if node.kind == "$":
            require(not result.is_integer, "'$' sums tensors", result)
            if not cells:
                return self.compound(GraphSum(rounds, body), [], [result], [])[0]
            starts.append(filled(self.build.name, result.shape, 0))
            body = self.with_running_total(body)
        elif result in following:
            body = Graph(body.inputs, body.nodes, tuple(following))
        outputs = self.compound(GraphLoop(rounds, body), starts, body.outputs, cells)
        return outputs[following.index(result) if len(outputs) == len(following) else -1]

    def with_running_total(self, body: Graph) -> Graph:
        """Adds a running total to a body's state, for a sum that also changes variables."""
        *following, term = body.outputs
        total = Tensor(self.build.name, term.shape)
        build = SeeDotBuilder([], self.build.name, self.build.place)
        increased = build.entrywise("+", total, term)
        return Graph((*body.inputs, total), (*body.nodes, *build.nodes), (*following, increased))
