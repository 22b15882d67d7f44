"""Differentiates a program in index notation, in reverse mode. The result is index notation too.

It works out again whatever it needs of the program's values, so only the inputs need be kept, and
the planner can fuse it as it does any program. For complex numbers it follows PyTorch: a gradient
is multiplied by the conjugate of a derivative.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from functools import reduce
from itertools import accumulate
from typing import NamedTuple

from einsmith.frontends.notation import parse_notation
from einsmith.frontends.programs import CheckedProgram
from einsmith.frontends.syntax import (
    Assignment,
    Element,
    FunctionCall,
    IndexName,
    NotationNode,
    NumberLiteral,
    elements_in,
    indices_in,
    nodes_in,
)
from einsmith.frontends.writing import FreshNames, element, map_elements, text_of, written

# The gradient of each argument, `a` and `b`, from the gradient `g` of the function's value `y`.
# Where there is no derivative, these choose as PyTorch does.
_RULES = {
    "+": ("g[]", "g[]"),
    "-": ("g[]", "-g[]"),
    "*": ("g[] * b[]", "g[] * a[]"),
    "/": ("g[] / b[]", "-(g[] / b[]) * a[] / b[]"),
    "**": (
        "where(b[] == 0, 0, g[] * b[] * a[] ** (b[] - 1))",
        "where(a[] == 0 and b[] >= 0, 0, g[] * y[] * log(a[]))",
    ),
    "max": (
        "where(a[] < b[], 0, where(a[] == b[], g[] / 2, g[]))",
        "where(a[] > b[], 0, where(a[] == b[], g[] / 2, g[]))",
    ),
    "min": (
        "where(a[] > b[], 0, where(a[] == b[], g[] / 2, g[]))",
        "where(a[] < b[], 0, where(a[] == b[], g[] / 2, g[]))",
    ),
    "abs": ("where(a[] > 0, g[], where(a[] < 0, -g[], 0))",),
    "sqrt": ("g[] / (2 * y[])",),
    "exp": ("g[] * y[]",),
    "log": ("g[] / a[]",),
    "sin": ("g[] * cos(a[])",),
    "cos": ("-g[] * sin(a[])",),
    "tanh": ("g[] * (1 - y[] * y[])",),
    "conj": ("conj(g[])",),
    "relu": ("where(a[] <= 0, 0, g[])",),
    "sigmoid": ("g[] * y[] * (1 - y[])",),
    "silu": ("g[] * sigmoid(a[]) * (1 + a[] * (1 - sigmoid(a[])))",),
    # The normal distribution function is y / a, or near 0 its Taylor series.
    "gelu": (
        "g[] * (where(abs(a[]) < 0.01, 0.5 + 0.3989422804014327 * a[]"
        " * (1 - a[] ** 2 / 6 + a[] ** 4 / 40), y[] / a[])"
        " + 0.3989422804014327 * a[] * exp(-a[] * a[] / 2))",
    ),
}
_COMPLEX_RULES = _RULES | {"abs": ("where(y[] == 0, 0, (g[] + conj(g[])) / 2 * conj(a[]) / y[])",)}

# A part with more is given a line of its own, which keeps every line within the parser's limits.
_MOST_NODES, _MOST_BRACKETS, _MOST_ADDENDS = 32, 8, 4


class Derivative(NamedTuple):
    text: str
    seeds: dict[str, str]  # For each output, it has the new input that is its gradient.
    gradients: dict[str, str]  # For each input that has one, it has the new output.
    extents: dict[str, tuple[str, int]]  # Each new index spans an axis of one of the inputs.
    shifted: frozenset[tuple[str, int]]  # These axes may have any extent.


class _Flow(NamedTuple):
    """A gradient on its way into an expression."""

    gradient: NotationNode
    indices: tuple[str, ...]  # The expression is taken at each of their values.
    condition: NotationNode | None = None  # Where this is false, a `where` takes another branch.


def differentiate(
    program: CheckedProgram, outputs: Collection[str], inputs: Collection[str], names: FreshNames
) -> Derivative:
    """Returns the program that takes those outputs' gradients and gives those inputs'."""
    return _Differentiator(program, inputs, names).derivative(outputs)


def _call(function: str, *arguments: NotationNode | float) -> FunctionCall:
    nodes = (NumberLiteral(0, x) if isinstance(x, int | float) else x for x in arguments)
    return FunctionCall(0, function, tuple(nodes))


def _filled(formula: str, **values: NotationNode) -> NotationNode:
    tree = parse_notation(f"y[] = {formula}").assignments[0].value
    return map_elements(tree, lambda x: values[x.tensor])


def _summed(flow: _Flow, kept: Collection[str]) -> NotationNode:
    """Returns the gradient, summed over all of its indices but those."""
    value = _call("where", flow.condition, flow.gradient, 0) if flow.condition else flow.gradient
    used = indices_in(value)
    if over := tuple(x for x in flow.indices if x in used and x not in kept):
        value = FunctionCall(0, "sum", (value,), over)
    for index in (x for x in flow.indices if x not in used and x not in kept):
        size = FunctionCall(0, "sum", (_call(">=", IndexName(0, index), 0),), (index,))
        value = _call("*", value, size)
    return value


def _is_product(node: NotationNode) -> bool:
    if not isinstance(node, FunctionCall):
        return True
    is_scaled = node.function == "/" and isinstance(node.arguments[1], NumberLiteral)
    return (is_scaled or node.function in ("*", "conj")) and all(map(_is_product, node.arguments))


class _Differentiator:
    def __init__(self, program: CheckedProgram, wanted: Collection[str], names: FreshNames) -> None:
        self._program, self._wanted = program, wanted
        self._is_complex = any(x.kind == "c" for x in program.types.values())
        self._names, self._shifted = names, set(program.shifted)
        self._lines: list[Assignment] = []
        self._extents: dict[str, tuple[str, int]] = {}
        self._wholes: dict[str, Element] = {}  # Each covers all of its tensor.
        self._values: dict[int, NotationNode] = {}  # The keys are the identities of nodes.
        self._addends: dict[str, list[tuple[Element, NotationNode]]] = defaultdict(list)
        self._varying = set(wanted)  # These tensors depend on an input that is wanted.

    def derivative(self, outputs: Collection[str]) -> Derivative:
        forward, latest = self._with_versions()
        writes = Counter(x.target.tensor for x in forward)
        for assignment in forward:
            self._replay(assignment, writes[assignment.target.tensor] == 1)
        seeds = {name: self._copy_of(latest[name], f"d_{name}") for name in outputs}
        gradients: dict[str, str | None] = {}
        read = {x.tensor for assignment in forward for x in elements_in(assignment.value)}
        for name, seed in seeds.items():
            if (whole := self._whole(latest[name])).tensor in read:
                self._addends[whole.tensor].append((whole, whole._replace(tensor=seed)))
            else:
                gradients[whole.tensor] = seed
        for target, _, value in reversed(forward):
            if target.tensor not in gradients:
                gradients[target.tensor] = self._gradient_of(target.tensor)
            if own := gradients[target.tensor]:
                self._flow(value, _Flow(target._replace(tensor=own), tuple(indices_in(target))))
        results = {x: own for x in self._wanted if (own := self._gradient_of(x))}
        text = written(self._needed_for(results.values()))
        return Derivative(text, seeds, results, self._extents, frozenset(self._shifted))

    def _with_versions(self) -> tuple[list[Assignment], dict[str, str]]:
        """Returns the program with no write to an input, or to a tensor that has been read."""
        latest = {name: name for name in self._program.types}
        lines, fixed = [], set(self._program.inputs)
        for target, accumulates, value in self._program.notation.assignments:
            value = map_elements(value, lambda x: x._replace(tensor=latest[x.tensor]))
            fixed.update(x.tensor for x in elements_in(value))
            if not accumulates:
                self._wholes[target.tensor] = target
            elif (old := latest[target.tensor]) in fixed:
                latest[target.tensor] = new = self._copy_of(old, target.tensor)
                lines.append(Assignment(self._whole(new), False, self._whole(old)))
            lines.append(
                Assignment(target._replace(tensor=latest[target.tensor]), accumulates, value)
            )
        return lines, latest

    def _whole(self, name: str) -> Element:
        if name not in self._wholes:
            uses = [x for x in self._program.elements if x.tensor == name]
            indices: list[str] = []
            for axis in range(len(uses[0].subscripts)):
                plain = [x.index_on(axis) for x in uses if (name, axis) not in self._shifted]
                if not (index := next((x for x in plain if x and x not in indices), None)):
                    self._extents[index := self._names.fresh(f"{name}_{axis}")] = name, axis
                indices.append(index)
            self._wholes[name] = element(name, indices)
        return self._wholes[name]

    def _is_whole(self, use: Element) -> bool:
        whole = self._whole(use.tensor)
        indices = [use.index_on(axis) for axis in range(len(use.subscripts))]
        return len(set(indices)) == len(indices) and all(
            index == whole.index_on(axis) or (index and (use.tensor, axis) not in self._shifted)
            for axis, index in enumerate(indices)
        )

    def _copy_of(self, name: str, wanted: str) -> str:
        """Returns the name of a new tensor of the same shape."""
        new = self._names.fresh(wanted)
        self._wholes[new] = self._whole(name)._replace(tensor=new)
        self._shifted |= {(new, axis) for tensor, axis in self._shifted if tensor == name}
        return new

    def _varies(self, node: NotationNode) -> bool:
        return any(x.tensor in self._varying for x in elements_in(node))

    def _replay(self, assignment: Assignment, is_only_write: bool) -> None:
        target, _, value = assignment
        self._lines.append(assignment._replace(value=self._of_values(value)))
        if self._varies(value):
            self._varying.add(target.tensor)
        if is_only_write and indices_in(value).keys() == indices_in(target).keys():
            self._values[id(value)] = target

    def _of_values(self, node: NotationNode) -> NotationNode:
        if not isinstance(node, FunctionCall):
            return node
        if node.over == ():
            return self._value(node.arguments[0])
        if node.over and node.function in ("max", "min"):
            body = node.arguments[0]
            self._values[id(body)] = self._stored(self._value(body))
        return node._replace(arguments=tuple(map(self._value, node.arguments)))

    def _value(self, node: NotationNode) -> NotationNode:
        """Returns the node's value as a small expression with no reduction."""
        if not isinstance(node, FunctionCall) or node.function == "%":
            return node
        if id(node) not in self._values:
            value = self._of_values(node)
            self._values[id(node)] = self._stored(value) if node.over else self._small(value)
        return self._values[id(node)]

    def _stored(self, node: NotationNode, stem: str = "part") -> NotationNode:
        if not isinstance(node, FunctionCall):
            return node
        target = element(self._names.fresh(stem), indices_in(node))
        self._lines.append(Assignment(target, False, node))
        return target

    def _small(self, node: NotationNode) -> NotationNode:
        brackets = max(accumulate((x in "([") - (x in ")]") for x in text_of(node)))
        is_small = len(list(nodes_in(node))) <= _MOST_NODES and brackets <= _MOST_BRACKETS
        return node if is_small else self._stored(node)

    def _flow(self, node: NotationNode, flow: _Flow) -> None:
        """Passes a gradient down to each element that the node reads."""
        if not self._varies(node):
            return
        if isinstance(node, Element):
            self._addends[node.tensor].append((node, _summed(flow, indices_in(node))))
            return
        assert isinstance(node, FunctionCall)
        if node.over is not None:
            self._flow(node.arguments[0], self._into_reduction(node, flow) if node.over else flow)
        elif node.function == "where":
            test = self._value(node.arguments[0])
            for own, branch in zip((test, _call("==", test, 0)), node.arguments[1:], strict=True):
                both = _call("and", flow.condition, own) if flow.condition else own
                self._flow(branch, flow._replace(condition=self._small(both)))
        else:
            values = dict(zip("yab", map(self._value, (node, *node.arguments)), strict=False))
            if self._is_complex:
                values = {name: _conjugate(x) for name, x in values.items()}
            for argument, rule in zip(node.arguments, self._rules_of(node), strict=False):
                if self._varies(argument):
                    gradient = self._small(_filled(rule, g=flow.gradient, **values))
                    self._flow(argument, flow._replace(gradient=gradient))

    def _rules_of(self, node: FunctionCall) -> tuple[str, ...]:
        """A comparison has none. The derivative of a whole power has only whole powers."""
        if node.function == "**" and isinstance(exponent := node.arguments[1], NumberLiteral):
            if (power := exponent.value.real) < 0:
                return ("g[] * b[] * y[] / a[]",)
            return (f"g[] * b[] * a[] ** {power - 1}",) if power else ()
        return (_COMPLEX_RULES if self._is_complex else _RULES).get(node.function, ())

    def _into_reduction(self, node: FunctionCall, flow: _Flow) -> _Flow:
        (body,), kept, condition = node.arguments, indices_in(node), flow.condition
        gradient = self._stored(_summed(flow, kept), "d_part")
        # A sum of products has the gradient of zero in place of the condition, and stays a product.
        is_product = node.function == "sum" and _is_product(body)
        if condition and (is_product or not indices_in(condition).keys() <= kept.keys()):
            condition = None
        if node.function == "logsumexp":
            shares = _call("exp", _call("-", self._value(body), self._value(node)))
            gradient = _call("*", gradient, shares)
        elif node.function != "sum":
            # Ties share the gradient. Both tests read stored values, which are equal to the bit.
            wins = _call("==", self._value(body), self._value(node))
            ties = self._stored(FunctionCall(0, "sum", (wins,), node.over), "ties")
            gradient = _call("where", wins, self._stored(_call("/", gradient, ties), "share"), 0)
        return _Flow(gradient, (*kept, *(node.over or ())), condition)

    def _gradient_of(self, name: str) -> str | None:
        """Adds up a tensor's gradient and returns its name, or None if it has none."""
        if not (addends := self._addends[name]):
            return None
        new, by_place = self._copy_of(name, f"d_{name}"), defaultdict(list)
        for use, value in sorted(addends, key=lambda addend: not self._is_whole(addend[0])):
            by_place[text_of(use)].append((use, value))
        lines = []
        for alike in by_place.values():
            for at in range(0, len(alike), _MOST_ADDENDS):
                values = [value for _, value in alike[at : at + _MOST_ADDENDS]]
                total = reduce(lambda x, y: _call("+", x, y), values)
                lines.append(Assignment(alike[0][0]._replace(tensor=new), True, total))
        if self._is_whole(lines[0].target):
            lines[0] = lines[0]._replace(accumulates=False)
        else:
            lines.insert(0, Assignment(self._whole(new), False, NumberLiteral(0, 0.0)))
        self._lines += lines
        return new

    def _needed_for(self, results: Iterable[str]) -> list[Assignment]:
        needed, lines = set(results), []
        for line in reversed(self._lines):
            if line.target.tensor in needed:
                needed.update(x.tensor for x in elements_in(line.value))
                lines.append(line)
        return lines[::-1]


def _conjugate(node: NotationNode) -> NotationNode:
    """A product stays a product of elements, which a kernel can conjugate as it reads them."""
    if isinstance(node, NumberLiteral):
        return node._replace(value=node.value.conjugate())
    if isinstance(node, FunctionCall) and node.function == "conj":
        return node.arguments[0]
    if isinstance(node, FunctionCall) and node.function == "*":
        return node._replace(arguments=tuple(map(_conjugate, node.arguments)))
    return _call("conj", node)
