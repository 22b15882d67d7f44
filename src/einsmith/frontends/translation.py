"""Turns index notation into statements of one product and an epilogue.

The formula's arithmetic is kept. A sum of differences is never split, and a sum never grows larger
on its way than the formula makes it, where it could overflow.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial, reduce
from itertools import count
from math import frexp, inf, prod

import numpy as np

from einsmith.frontends.notation import (
    Assignment,
    Element,
    FunctionCall,
    NotationNode,
    NumberLiteral,
    elements_in,
    indices_in,
    is_sum,
    nodes_in,
)
from einsmith.ir import Access, Affine, Apply, Constant, Expression, Sizes, Statement, Term
from einsmith.ir.dtypes import DType, summed_in
from einsmith.ir.layouts import Shape
from einsmith.ir.statements import TOTAL

_HALF = np.dtype(np.float16)  # Its products cannot overflow the float32 that sums them.
_SPARE_BITS = 8  # A dynamic export may be called with more terms than it was planned for.
_FAR_FROM_ONE = 2.0**24  # The planner keeps a scale nearer to 1 in range, at less cost.
_MOST_BITS = 100  # A power of two must be a normal number in single precision.


def translate(
    assignments: Sequence[Assignment],
    types: Mapping[str, DType],
    sizes: Sizes,
    shapes: Mapping[str, Shape],
) -> tuple[Statement, ...]:
    translator = _StatementBuilder(types, sizes, shapes)
    for target, accumulates, value in assignments:
        translator.add(translator.access(target), value, accumulates)
    return tuple(translator.statements)


class _StatementBuilder:
    """Collects statements.

    Each keeps its last sum; other sums, and factors that are not plain tensors, become temporaries
    before it.
    """

    def __init__(
        self, types: Mapping[str, DType], sizes: Sizes, shapes: Mapping[str, Shape]
    ) -> None:
        self.statements: list[Statement] = []
        self._types, self._sizes, self._shapes = types, sizes, shapes
        self._sum_type = summed_in(next(iter(types.values())))
        self._numbers = count()

    def access(self, element: Element) -> Access:
        axes = enumerate(zip(element.subscripts, self._shapes[element.tensor], strict=True))
        bounded = frozenset(at for at, (x, n) in axes if not x.index or self._sizes[x.index] != n)
        dtype = self._types[element.tensor]
        return Access(element.tensor, element.subscripts, dtype, bounded=bounded)

    def add(self, output: Access, value: NotationNode, accumulates: bool = False) -> None:
        kept = set(output.indices)
        value = _without_empty_sums(value, kept)
        last_sum = next((x for x in reversed(list(nodes_in(value))) if is_sum(x)), None)
        if isinstance(last_sum, FunctionCall) and _works_on(last_sum.arguments[0], output.tensor):
            last_sum = None  # Fused with the write, it would read what it had already changed.
        terms: list[Term] = []

        def translated(node: NotationNode) -> Expression:
            if isinstance(node, Element):
                return self.access(node)
            if isinstance(node, NumberLiteral):
                return Constant(node.value)
            if node is last_sum:
                term, steps = self._divided_term(node.arguments[0], kept)
                terms.append(term)
                total: Expression = TOTAL
                for operator, operand in steps:
                    total = Apply(operator, (total, translated(operand)))
                return total
            if is_sum(node):
                return self._temporary(node, [x for x in output.indices if x in indices_in(node)])
            return Apply(node.function, tuple(map(translated, node.arguments)))

        epilogue = translated(value)
        self.statements.append(Statement(output, tuple(terms), epilogue, accumulates=accumulates))

    def _temporary(self, node: NotationNode, indices: Sequence[str]) -> Access:
        subscripts = tuple(map(Affine.of, indices))
        temporary = Access(f"t'{next(self._numbers)}", subscripts, self._sum_type)
        self.add(temporary, node)
        return temporary

    def _divided_term(
        self, node: NotationNode, kept: set[str]
    ) -> tuple[Term, list[tuple[str, NotationNode]]]:
        """Returns the term, and the operations that then make the formula's sum of its total.

        A divisor that is the same for every product is taken out, so that the rest can run as a
        matrix product. A power of two stays inside, to keep the total in range without rounding.
        """
        dividend, divisors = node, list[NotationNode]()
        while isinstance(dividend, FunctionCall) and _is_divided_alike(dividend, kept):
            dividend, divisor = dividend.arguments
            divisors.insert(0, divisor)
        if not divisors:
            return self._term(node), []
        numbers = [x.value for x in divisors if isinstance(x, NumberLiteral)]
        if len(numbers) == len(divisors):
            bits = min(_bits_to_reach(prod(map(abs, numbers))), _MOST_BITS)
        elif len(list(filter(elements_in, _factors(dividend)))) == 1:
            return self._term(node), []  # This costs no more than the plain sum does.
        elif len(divisors) == 1 and (shared := self._with_divisor_shared(dividend, divisors[0])):
            return shared
        else:
            products = prod(self._sizes[x] for x in indices_in(dividend) if x not in kept)
            bits = _bits_to_reach(products) + _SPARE_BITS
        if not all(0 < abs(x) < inf for x in numbers) or bits > _MOST_BITS:
            return self._term(node), []
        term, inside = self._term(dividend), 2.0**-bits
        steps = [*(("/", x) for x in divisors), ("*", NumberLiteral(node.at, 1 / inside))]
        if len(numbers) == len(divisors) == 1:
            steps = [("/", NumberLiteral(node.at, numbers[0] * inside))]
        steps = [x for x in steps if x[1] != NumberLiteral(node.at, 1)]
        return Term(term.factors, term.scale * inside), steps

    def _with_divisor_shared(
        self, dividend: NotationNode, divisor: NotationNode
    ) -> tuple[Term, list[tuple[str, NotationNode]]] | None:
        """Puts a large divisor into a factor that has its indices, and leaves a small one outside.

        Then neither can take the sum out of range. Returns None if there is no such factor.
        """
        factors, at = list(_factors(dividend)), divisor.at
        covering = [x for x in factors if indices_in(x).keys() >= indices_in(divisor).keys()]
        types = {self._types[x.tensor] for x in elements_in(dividend)}
        if not any(map(elements_in, covering)) or self._sum_type.kind == "c" or types == {_HALF}:
            return None

        def call(function: str, *arguments: NotationNode | float) -> FunctionCall:
            return FunctionCall(
                at,
                function,
                tuple(NumberLiteral(at, x) if isinstance(x, int | float) else x for x in arguments),
            )

        chosen = min(
            filter(elements_in, covering), key=lambda x: prod(self._sizes[i] for i in indices_in(x))
        )
        large = call("max", call("max", divisor, call("*", -1.0, divisor)), 1.0)
        factors[factors.index(chosen)] = call("/", chosen, large)
        # Numbers go last, so that the new product joins none of them to a single tensor.
        factors.sort(key=lambda x: isinstance(x, NumberLiteral))
        small = call("max", call("min", divisor, 1.0), -1.0)
        return self._term(reduce(partial(call, "*"), factors)), [("/", small)]

    def _term(self, node: NotationNode) -> Term:
        factors = list(_factors(node))
        scale = prod([x.value for x in factors if isinstance(x, NumberLiteral)])
        if not 0 < abs(scale) < inf:  # It cannot leave the sum, since 0 * inf is NaN.
            factors, scale = [node], 1
        accesses = [
            self.access(x) if isinstance(x, Element) else self._temporary(x, list(indices_in(x)))
            for x in factors
            if not isinstance(x, NumberLiteral)
        ]
        return Term(tuple(accesses), scale)


def _bits_to_reach(number: float) -> int:
    """Returns the least n, from 0 on, for which 2^n is at least `number`."""
    fraction, exponent = frexp(min(number, 1e300))
    return max(0, exponent - (fraction == 0.5))


def _factors(node: NotationNode) -> Iterator[NotationNode]:
    """A very large or small number stays with its tensor, which it may be bringing into range."""
    if not (isinstance(node, FunctionCall) and node.function == "*"):
        yield node
        return
    for argument in node.arguments:
        factors = list(_factors(argument))
        numbers = [abs(x.value) for x in factors if isinstance(x, NumberLiteral)]
        is_far = not 1 / _FAR_FROM_ONE <= prod(numbers) <= _FAR_FROM_ONE
        yield from [argument] if is_far and len(factors) == len(numbers) + 1 else factors


def _works_on(node: NotationNode, tensor: str) -> bool:
    """Tells whether a product reads the tensor in a factor that must itself be computed."""
    factors = [x for x in _factors(node) if isinstance(x, FunctionCall)]
    return any(x.tensor == tensor for factor in factors for x in elements_in(factor))


def _is_divided_alike(call: FunctionCall, kept: set[str]) -> bool:
    return call.function == "/" and indices_in(call.arguments[1]).keys() <= kept


def _without_empty_sums(node: NotationNode, kept: set[str]) -> NotationNode:
    """Replaces each sum over no index with its argument."""
    if not isinstance(node, FunctionCall):
        return node
    if not is_sum(node):
        return node._replace(arguments=tuple(_without_empty_sums(x, kept) for x in node.arguments))
    return node if indices_in(node).keys() - kept else node.arguments[0]
