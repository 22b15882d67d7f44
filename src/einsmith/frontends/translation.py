"""Turns index notation into statements: a product with an epilogue, or else a general one.

The formula's arithmetic is kept. A sum of differences is never split, and a sum never grows larger
on its way than the formula makes it, where it could overflow.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import count
from math import frexp, inf, prod

import numpy as np

from einsmith.frontends.syntax import (
    Assignment,
    Element,
    FunctionCall,
    IndexName,
    NotationNode,
    NumberLiteral,
    as_subscript,
    children_of,
    elements_in,
    indices_in,
    is_reduction,
    nodes_in,
)
from einsmith.ir import (
    Access,
    Affine,
    Apply,
    Constant,
    Expression,
    IndexValue,
    Lookup,
    Sizes,
    Statement,
    Term,
)
from einsmith.ir.dtypes import DType, summed_in
from einsmith.ir.expressions import COMPARISONS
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
        value = _simplified(value, is_real=types[target.tensor].kind != "c")
        translator.add(translator.access(target), value, accumulates)
    return tuple(translator.statements)


class _StatementBuilder:
    """Collects statements.

    Each keeps its last sum, unless it is general. Other reductions, and factors that are not plain
    tensors, become temporaries before it.
    """

    def __init__(
        self, types: Mapping[str, DType], sizes: Sizes, shapes: Mapping[str, Shape]
    ) -> None:
        self.statements: list[Statement] = []
        self._types, self._sizes, self._shapes = types, sizes, shapes
        self._sum_type = summed_in(next(iter(types.values())))
        self._numbers = count()
        self._reductions: dict[int, Access] = {}  # One that is used twice is worked out once.

    def access(self, element: Element) -> Access:
        shape, dtype = self._shapes[element.tensor], self._types[element.tensor]
        bounded = frozenset(
            axis
            for axis, x in enumerate(element.subscripts)
            if element.is_affine(axis) and (not x.index or self._sizes[x.index] != shape[axis])
        )
        lookups = tuple(
            Lookup(axis, replace(self.access(table), bounded=frozenset()), step)
            for axis, (step, table) in element.lookups.items()
        )
        periodic = frozenset(element.periods)
        return Access(element.tensor, element.subscripts, dtype, False, bounded, periodic, lookups)

    def add(self, output: Access, value: NotationNode, accumulates: bool = False) -> None:
        is_dense = output.is_affine and not output.bounded
        is_dense &= len(output.indices) == len(output.subscripts)
        match value:
            case FunctionCall(_, name, (inner,), tuple(over)) if is_dense and not _is_product(
                value
            ):
                if name == "sum" or not accumulates:
                    epilogue = self._expression(inner, output.indices + over)
                    self.statements.append(
                        Statement(output, (), epilogue, over, accumulates, reduction=name)
                    )
                    return
        terms: list[Term] = []
        if output.is_affine and not _is_general(value):
            sums = [x for x in nodes_in(value, enters_reductions=False) if _is_product(x)]
            # Fused with the write, a sum could read what it had already changed.
            last = sums[-1] if sums and not _works_on(sums[-1], output.tensor) else None
            epilogue = self._expression(value, output.indices, last, terms)
        elif output.is_affine and not is_dense:  # The library kernels do such scatters.
            epilogue = self._temporary(value, [x for x in output.indices if x in indices_in(value)])
        else:
            epilogue = self._expression(value, output.indices)
        self.statements.append(Statement(output, tuple(terms), epilogue, accumulates=accumulates))

    def _expression(
        self,
        value: NotationNode,
        kept: Sequence[str],
        own_sum: NotationNode | None = None,
        terms: list[Term] | None = None,
    ) -> Expression:
        """`own_sum` becomes the total, and its term is added to the list."""

        def translated(node: NotationNode) -> Expression:
            if isinstance(node, Element):
                return self.access(node)
            if isinstance(node, NumberLiteral):
                return Constant(node.value)
            if isinstance(node, IndexName):
                return IndexValue(Affine.of(node.name))
            if node is own_sum and terms == []:
                term, steps = self._divided_term(node.arguments[0], set(kept))
                terms.append(term)
                total: Expression = TOTAL
                for operator, operand in steps:
                    total = Apply(operator, (total, translated(operand)))
                return total
            if is_reduction(node):
                if node.at not in self._reductions:
                    indices = [x for x in kept if x in indices_in(node)]
                    self._reductions[node.at] = self._temporary(node, indices)
                return self._reductions[node.at]
            whole = _in_whole_numbers(node)
            return whole or Apply(node.function, tuple(map(translated, node.arguments)))

        return translated(value)

    def _factor(self, node: NotationNode) -> Access:
        if isinstance(node, Element) and (access := self.access(node)).is_affine:
            return access
        return self._temporary(node, list(indices_in(node)))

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
        accesses = [self._factor(x) for x in factors if not isinstance(x, NumberLiteral)]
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
    """Tells whether a sum reads the tensor in a factor that must itself be computed."""
    factors = [x for y in children_of(node) for x in _factors(y) if isinstance(x, FunctionCall)]
    return any(x.tensor == tensor for factor in factors for x in elements_in(factor))


def _is_divided_alike(call: FunctionCall, kept: set[str]) -> bool:
    divisor = call.arguments[-1]
    return call.function == "/" and indices_in(divisor).keys() <= kept and not _is_general(divisor)


def _is_general(node: NotationNode) -> bool:
    """Whether, outside any reduction, it uses an index otherwise than in an affine subscript."""
    return any(
        isinstance(x, IndexName) or (isinstance(x, Element) and bool(x.periods or x.lookups))
        for x in nodes_in(node, enters_reductions=False)
    )


def _is_product(node: NotationNode) -> bool:
    """Whether it is a sum for the library kernels: no general factor has all of its indices."""
    if not (isinstance(node, FunctionCall) and node.function == "sum"):
        return False
    (value,), kept = node.arguments, set(indices_in(node))
    while isinstance(value, FunctionCall) and _is_divided_alike(value, kept):
        value = value.arguments[0]
    count = len(indices_in(value))
    return not any(_is_general(x) and len(indices_in(x)) == count for x in _factors(value))


def _simplified(node: NotationNode, is_real: bool) -> NotationNode:
    """Replaces a reduction over no index, or the conjugate of a real, with its argument."""
    if not isinstance(node, FunctionCall):
        return node
    arguments = tuple(_simplified(x, is_real) for x in node.arguments)
    is_idle = node.over == () or (is_real and node.function == "conj")
    return arguments[0] if is_idle else node._replace(arguments=arguments)


def _in_whole_numbers(node: FunctionCall) -> Expression | None:
    """Does arithmetic and comparisons on indices in integers, where they are exact."""
    first: NotationNode = node
    last, period = node.arguments[-1], 0
    if node.function == "%" and isinstance(last, NumberLiteral):
        first, period = node.arguments[0], int(last.value.real)
    elif node.function in COMPARISONS:
        first = node._replace(function="-")
    if not ((subscript := as_subscript(first)) and subscript.terms):
        return None
    value = IndexValue(subscript, period)
    return Apply(node.function, (value, Constant(0))) if node.function in COMPARISONS else value
