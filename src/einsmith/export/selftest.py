"""Prints an export's self-test, whose reference is the program as written, in plain loops.

Each statement becomes a function that gives one element of its result. So the test can check a
sample of a large result, and shares no planning with the code that it checks.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import combinations
from math import prod
from typing import NamedTuple

from einsmith.export.code import Code
from einsmith.export.files import render
from einsmith.export.interface import ArrayParameter, Interface
from einsmith.ir import Access, Affine, Apply, Constant, Expression, Statement, Term, Total
from einsmith.ir.expressions import OPERATORS, accesses_in
from einsmith.targets.initialisers import number

_LONGEST_PLAIN_SUM = 100_000  # a longer one of many factors is taken a pair at a time

# Of the largest result; and the largest number that the type holds.
_TOLERANCES = {"float16": 1e-2, "bfloat16": 4e-2, "float32": 1e-4, "complex64": 1e-4}
_TF32_TOLERANCE, _DOUBLE_TOLERANCE = 1e-2, 1e-11
_LARGEST = {"float16": 6e4, "float64": 1e308, "complex128": 1e308}


class _Function(NamedTuple):
    remark: str
    name: str
    parameters: list[str]
    body: str


def self_test(interface: Interface, allows_tf32: bool) -> str:
    reference, name = _Reference(interface), interface.dtype_name
    tolerance = _TOLERANCES.get(name, _DOUBLE_TOLERANCE)
    return render(
        "test.c",
        interface=interface,
        reference=reference,
        divisors=list(dict.fromkeys(_divisors(interface.workload.program.statements))),
        tolerance=max(tolerance, _TF32_TOLERANCE * allows_tf32),
        largest=_LARGEST.get(name, 3e38),
        count=lambda array: prod(array.layout.shape),
    )


def _divisors(statements: Iterable[Statement]) -> Iterator[str]:
    waiting = [statement.epilogue for statement in statements]
    while waiting:
        if isinstance(node := waiting.pop(), Apply):
            waiting += node.arguments
            if node.function == "/":
                yield from (access.tensor for access in accesses_in(node.arguments[1]))


class _Reference:
    def __init__(self, interface: Interface) -> None:
        self.functions: list[_Function] = []
        self.memos = 0
        self.latest: dict[str, str] = {}  # the function that gives each tensor's values by now
        self._workload, self._names = interface.workload, interface.names()
        self._sizes = interface.workload.sizes
        for at, array in enumerate(interface.arrays):
            if array.is_read:
                self._add_input(at, array)
        statements = interface.workload.program.statements
        self._readers = Counter(x.tensor for statement in statements for x in statement.reads)
        for statement in statements:
            self._add(statement, self._workload.shape_of(statement.output.tensor))

    def position(self, array: ArrayParameter) -> list[str]:
        """The subscripts of the element at `es_at` in memory."""
        layout = array.layout
        if 0 in layout.shape:  # there is no such element, and compilers refuse to divide by zero
            return ["es_at"] * len(layout.shape)
        steps = [stride // layout.dtype.itemsize for stride in layout.strides]
        return [
            "es_at" + f" / {_factor(step)}" * (step != 1) + f" % {_factor(extent)}"
            for step, extent in zip(steps, layout.shape, strict=True)
        ]

    def _begin(self, subscripts: Sequence[Affine], shape: Sequence[int]) -> tuple[Code, list[str]]:
        plain = [x.index for x in subscripts]
        axes = [
            self._names.of("index", x) if x and x not in plain[:at] else f"es_axis_{at}"
            for at, x in enumerate(plain)
        ]
        code = Code()
        if axes:
            outside = [f"!es_inside({x}, {n})" for x, n in zip(axes, shape, strict=True)]
            code.add_list("if (", outside, ") return 0;", " ||")
        return code, axes

    def _finish(self, tensor: str, remark: str, axes: list[str], code: Code) -> None:
        self.latest[tensor] = name = self._names.fresh(self._names.of("tensor", f"{tensor}_at"))
        parameters = [f"int64_t {axis}" for axis in axes] or ["void"]
        self.functions.append(_Function(remark, name, parameters, str(code)))

    def _add_input(self, number: int, array: ArrayParameter) -> None:
        first = next(x for x in self._workload.accesses() if x.tensor == array.tensor)
        code, axes = self._begin(first.subscripts, array.layout.shape)
        steps = [stride // array.layout.dtype.itemsize for stride in array.layout.strides]
        code.add_list(
            f"return es_value(es_arrays[{number}].given[", _offset(axes, steps), "]);", " +"
        )
        self._finish(array.tensor, "", axes, code)

    def _add(self, statement: Statement, shape: Sequence[int]) -> None:
        terms = [self._in_pairs(term, statement.output) for term in statement.terms]
        output = statement.output
        code, axes = self._begin(output.subscripts, shape)
        is_kept = self._readers[output.tensor] > 0
        if is_kept:
            steps = [prod(shape[at + 1 :]) for at in range(len(shape))]
            code.add_list("const int64_t es_key = ", _offset(axes, steps), ";", " +")
            code.add(f"es_memo *es_kept = es_memo_for({self.memos}, es_key);")
            code.add("if (es_kept->key == es_key + 1) return es_kept->value;")
            self.memos += 1
        before = self.latest.get(output.tensor) if statement.accumulates else None
        code.add(f"es_number es_result = {f'{before}({_joined(axes)})' if before else 0};")
        with ExitStack() as loops:
            known = {x.index for x in output.subscripts if x.index}
            for subscript, axis in zip(output.subscripts, axes, strict=True):
                if axis.startswith("es_"):
                    self._open(loops, code, [x for x, _ in subscript.terms if x not in known])
                    known.update(index for index, _ in subscript.terms)
                    loops.enter_context(code.block(f"if ({self._subscript(subscript)} == {axis})"))
            self._sum(code, terms, output)
            code.add_wrapped(f"es_result += {self._value(statement.epilogue)};")
        if is_kept:
            code.add("es_kept->key = es_key + 1, es_kept->value = es_result;")
        code.add("return es_result;")
        self._finish(output.tensor, str(statement), axes, code)

    def _open(self, loops: ExitStack, code: Code, indices: Iterable[str]) -> None:
        for index in indices:
            x = self._names.of("index", index)
            head = f"for (int64_t {x} = 0; {x} < {self._sizes[index]}; {x}++)"
            loops.enter_context(code.block(head))

    def _sum(self, code: Code, terms: Sequence[Term], output: Access) -> None:
        if terms:
            code.add("es_number es_total = 0;")
        for term in terms:
            factors: list[Expression] = [*[Constant(term.scale)] * (term.scale != 1), *term.factors]
            with ExitStack() as loops:
                self._open(loops, code, [x for x in term.indices if x not in output.indices])
                code.add_list("es_total += ", map(self._value, factors), ";", " *")

    def _in_pairs(self, term: Term, output: Access) -> Term:
        factors = list(term.factors)

        def needed_of(pair: Sequence[int]) -> list[str]:
            others = [output, *(x for at, x in enumerate(factors) if at not in pair)]
            own = Term(tuple(factors[at] for at in pair)).indices
            return [index for index in own if any(index in x.indices for x in others)]

        def points(indices: Iterable[str]) -> int:
            return prod(int(self._sizes[index]) for index in indices)

        while factors[2:] and (
            points({*Term(tuple(factors)).indices} - {*output.indices}) > _LONGEST_PLAIN_SUM
        ):
            pair = min(combinations(range(len(factors)), 2), key=lambda x: points(needed_of(x)))
            name, kept = f"pair'{len(self.functions)}", needed_of(pair)
            joined = Access(name, tuple(map(Affine.of, kept)), output.dtype)
            self._readers[name] = 1
            product = Statement(joined, (Term(tuple(factors[at] for at in pair)),))
            self._add(product, [self._sizes[index] for index in kept])
            factors = [joined, *(x for at, x in enumerate(factors) if at not in pair)]
        return Term(tuple(factors), term.scale)

    def _subscript(self, subscript: Affine) -> str:
        terms = tuple((self._names.of("index", index), step) for index, step in subscript.terms)
        return str(Affine(terms, subscript.offset))

    def _value(self, node: Expression, is_operand: bool = False) -> str:
        if isinstance(node, Total):
            return "es_total"
        if isinstance(node, Access):
            return f"{self.latest[node.tensor]}({_joined(map(self._subscript, node.subscripts))})"
        if isinstance(node, Constant):
            real, imaginary = (number(float(x)) for x in (node.value.real, node.value.imag))
            return f"es_complex({real}, {imaginary})" if node.value.imag else real
        is_operator = node.function in OPERATORS
        arguments = [self._value(argument, is_operator) for argument in node.arguments]
        if not is_operator:
            return f"es_{node.function}({_joined(arguments)})"
        text = f" {node.function} ".join(arguments)
        return f"({text})" if is_operand else text


def _joined(items: Iterable[str]) -> str:
    return ", ".join(items)


def _factor(size: int) -> str:
    return f"({size})" if " " in str(size) else str(size)


def _offset(axes: Sequence[str], steps: Sequence[int]) -> list[str]:
    terms = [x + f" * {_factor(step)}" * (step != 1) for x, step in zip(axes, steps, strict=True)]
    return terms or ["0"]
