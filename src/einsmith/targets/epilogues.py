"""Prints an epilogue as a C or CUDA expression. No name of the user's reaches it."""

from collections.abc import Callable, Iterable
from math import isinf
from typing import Any

from einsmith.ir import Access, Apply, Constant, Expression, Total
from einsmith.ir.expressions import REDO, accesses_in, whole_exponent
from einsmith.planning.absence import absence_of

_NAMES = {
    "+": "add",
    "-": "subtract",
    "*": "multiply",
    "/": "quotient",
    "min": "minimum",
    "max": "maximum",
    "**": "power",
    "<": "less_than",
    "<=": "at_most",
    ">": "greater_than",
    ">=": "at_least",
    "==": "equal_to",
    "!=": "unequal_to",
    "and": "logical_and",
    "or": "logical_or",
    "abs": "absolute",
    "conj": "conjugate",
    "sqrt": "square_root",
    "log": "logarithm",
    "sin": "sine",
    "cos": "cosine",
    "exp": "exponential",
    "tanh": "hyperbolic_tangent",
}


def name_of_leaf(leaf: Access | Total) -> str:
    return leaf.tensor if isinstance(leaf, Access) else "total"


def absent_bit(leaf: Access | Total) -> str:
    """Returns the test of a product's total, or of a read that its view has numbered."""
    return f"absent & {2 << int(leaf.tensor) if isinstance(leaf, Access) else 1}"


def expression_text(
    expression: Expression,
    infinity: str,
    value_of: Callable[[Any], str] = name_of_leaf,
    is_absent: Callable[[Access | Total], str | None] = lambda leaf: None,
) -> str:
    """Returns the source, with each operator as a function so that it serves complex numbers too.

    `value_of` spells the total, a read or an index's value, and `is_absent` the test of whether a
    call lacks it.
    """

    def number(value: float) -> str:
        return (
            ("-" * (value < 0) + infinity)
            if isinf(value)
            else "0.0 * " + infinity
            if value != value
            else repr(value)
        )

    def text(node: Expression, is_tested: bool = False) -> str:
        if isinstance(node, Constant):
            return f"constant({number(float(node.value.real))}, {number(float(node.value.imag))})"
        needs_test = not is_tested and _may_spoil_zero(node, expression)
        if needs_test and (condition := absence_of(node, is_absent, joined)):
            return f"zero_if({condition}, {text(node, is_tested=True)})"
        if not isinstance(node, Apply):
            return value_of(node)
        if node.function == REDO:
            return text(node.arguments[1])
        if (exponent := whole_exponent(node)) is not None:
            return f"whole_power({text(node.arguments[0])}, {exponent})"
        name, arguments = _NAMES.get(node.function, node.function), list(node.arguments)
        real = [x for x in arguments if isinstance(x, Constant) and not x.value.imag]
        if node.function == "*" and real:  # In a cross term, 0 * inf would be NaN.
            arguments.remove(real[0])
            factor = number(float(real[0].value.real))
            return f"times_real({text(arguments[0], is_tested)}, {factor})"
        # A product's own test covers its factors.
        covered = {"*": (is_tested, is_tested), "/": (is_tested, False)}.get(
            node.function, (False,) * 3
        )
        return f"{name}({', '.join(map(text, arguments, covered))})"

    return text(expression)


def joined(is_any: bool, tests: list[str]) -> str:
    """Returns the C test that any of the tests holds, or that all do."""
    operator, other = (" || ", " && ") if is_any else (" && ", " || ")
    return operator.join(f"({test})" if other in test else test for test in tests)


def _may_spoil_zero(node: Expression, whole: Expression) -> bool:
    """Returns whether a value could be other than zero where it is absent."""
    if isinstance(node, Total):
        return any(accesses_in(whole))  # A factor that is also read here cannot be set to zero.
    if not isinstance(node, Apply) or node.function not in ("*", "/"):
        return False
    scales = node.arguments[node.function == "/" :]
    return not any(isinstance(x, Constant) and 1e-37 < abs(x.value) < 1e38 for x in scales)


def operations_in(expressions: Iterable[Expression]) -> list[str]:
    """Lists the operations. A repeated subexpression counts once, as a compiler does it once."""
    waiting, found = list(expressions), {}
    while waiting:
        if isinstance(node := waiting.pop(), Apply) and node not in found:
            found[node] = node.function
            waiting += node.arguments
    return list(found.values())
