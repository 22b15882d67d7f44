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
from einsmith.ir import (
    Access,
    Affine,
    Apply,
    Constant,
    Expression,
    IndexValue,
    Statement,
    Term,
    Total,
)
from einsmith.ir.dtypes import name_of
from einsmith.ir.expressions import OPERATORS, accesses_in, takes_complex, whole_exponent
from einsmith.ir.statements import REDUCTIONS
from einsmith.targets.initialisers import number

_LONGEST_PLAIN_SUM = 100_000  # A longer sum of many factors is taken a pair at a time.

# A tolerance is a fraction of the largest result.
_TOLERANCES = {"float16": 1e-2, "bfloat16": 4e-2, "float32": 1e-4, "complex64": 1e-4}
_TF32_TOLERANCE, _DOUBLE_TOLERANCE = 1e-2, 1e-11
_LARGEST = {"float16": 6e4, "float64": 1e308, "complex128": 1e308}

# Each has its parameters and its value. The first few take complex numbers too.
_ANY_FUNCTIONS = {
    "where": ("condition, x, y", "condition != 0.0 ? x : y"),
    "whole_power": ("x, n", "n == 0.0 ? 1 : n == 1.0 ? x : x * es_whole_power(x, n - 1.0)"),
    "abs": ("x", "es_size(x)"),
}
_COMPLEX_FUNCTIONS = {
    "conj": ("x", "es_complex(__real__ x, -__imag__ x)"),
    "exp": (
        "x",
        "__builtin_exp(__real__ x)"
        " * es_complex(__builtin_cos(__imag__ x), __builtin_sin(__imag__ x))",
    ),
}
_REAL_FUNCTIONS = {
    "min": ("x, y", "x < y || x != x ? x : y"),
    "max": ("x, y", "x > y || x != x ? x : y"),
    "logsumexp": (
        "x, y",
        "x == y ? x + __builtin_log(2)"
        " : (x > y ? x : y) + __builtin_log1p(__builtin_exp(x > y ? y - x : x - y))",
    ),
    "pow": ("x, y", "__builtin_pow(x, y)"),
    "relu": ("x", "x < 0 ? 0 : x"),
    "gelu": ("x", "x * (1 + __builtin_erf(x / __builtin_sqrt(2))) / 2"),
    "sigmoid": ("x", "1 / (1 + __builtin_exp(-x))"),
    "silu": ("x", "x / (1 + __builtin_exp(-x))"),
    **{x: ("x", f"__builtin_{x}(x)") for x in ("tanh", "exp", "log", "sqrt", "sin", "cos")},
}
_C_OPERATORS = {"and": "&&", "or": "||"}


class _Function(NamedTuple):
    remark: str
    name: str
    parameters: list[str]
    body: str
    result: str


def self_test(name: str, interfaces: Sequence[Interface], allows_tf32: bool) -> str:
    """It calls a function that takes BLAS's arguments as one that does not."""
    plain, dtype = [x.contiguous for x in interfaces], interfaces[0].dtype
    references = [_Reference(x, f"es_{at}_" * bool(x.suffix)) for at, x in enumerate(plain, 1)]
    tolerance = _TOLERANCES.get(name_of(dtype), _DOUBLE_TOLERANCE)
    return render(
        "test.c",
        name=name,
        interfaces=interfaces,
        parts=list(zip(plain, references, strict=True)),
        variables=list({x: None for y in plain for x in (*y.extents, *y.derived)}),
        memos=max(x.memos for x in references),
        divisors_of=lambda x: list(dict.fromkeys(_divisors(x.workload.program.statements))),
        tolerance=max(tolerance, _TF32_TOLERANCE * allows_tf32),
        largest=_LARGEST.get(name_of(dtype), 3e38),
        functions=_functions(references, dtype.kind == "c"),
        count=lambda array: prod(array.layout.shape),
    )


def _functions(references: list["_Reference"], is_complex: bool) -> Iterator[tuple[str, str]]:
    """Yields the head and the value of each function that the references call."""
    used = "".join(function.body for x in references for function in x.functions)
    general = _ANY_FUNCTIONS | (_COMPLEX_FUNCTIONS if is_complex else {})
    for name, (parameters, value) in (_REAL_FUNCTIONS | general).items():
        if f"es_{name}(" in used:
            kind = "es_number" if name in general and is_complex else "double"
            yield (
                f"{kind} es_{name}({', '.join(f'{kind} {x}' for x in parameters.split(', '))})",
                value,
            )


def _divisors(statements: Iterable[Statement]) -> Iterator[str]:
    """Yields the tensors to keep positive: divisors, and those under a root or a logarithm."""
    waiting = [statement.epilogue for statement in statements]
    while waiting:
        if isinstance(node := waiting.pop(), Apply):
            waiting += node.arguments
            if node.function == "/":
                yield from (access.tensor for access in accesses_in(node.arguments[1]))
            elif node.function in ("sqrt", "log") and isinstance(node.arguments[0], Access):
                yield node.arguments[0].tensor


class _Reference:
    def __init__(self, interface: Interface, prefix: str) -> None:
        self._prefix = prefix  # In a library, this keeps its functions' names apart from others'.
        self.functions: list[_Function] = []
        self.memos = 0
        # It names the function that now gives each tensor's values.
        self.latest: dict[str, str] = {}
        self._workload, self._names = interface.workload, interface.names()
        self._sizes, self._is_complex = interface.workload.sizes, interface.dtype.kind == "c"
        for at, array in enumerate(interface.arrays):
            if array.is_read:
                self._add_input(at, array)
        statements = interface.workload.program.statements
        self._readers = Counter(x.tensor for statement in statements for x in statement.reads)
        for statement in statements:
            self._add(statement, self._workload.shape_of(statement.output.tensor))

    def position(self, array: ArrayParameter) -> list[str]:
        """Returns the subscripts of the element at `es_at` in memory."""
        layout = array.layout
        if 0 in layout.shape:  # There is no such element, and compilers refuse to divide by zero.
            return ["es_at"] * len(layout.shape)
        steps = [stride // layout.dtype.itemsize for stride in layout.strides]
        return [
            "es_at" + f" / {_factor(step)}" * (step != 1) + f" % {_factor(extent)}"
            for step, extent in zip(steps, layout.shape, strict=True)
        ]

    def _begin(self, access: Access, shape: Sequence[int]) -> tuple[Code, list[str]]:
        plain = [x.index if access.is_affine else None for x in access.subscripts]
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
        own = self._names.fresh(self._names.of("tensor", f"{tensor}_at"))
        self.latest[tensor] = name = self._prefix + own
        parameters = [f"int64_t {axis}" for axis in axes] or ["void"]
        result = "int64_t" if tensor in self._workload.tables else "es_number"
        self.functions.append(_Function(remark, name, parameters, str(code), result))

    def _add_input(self, number: int, array: ArrayParameter) -> None:
        first = next(x for x in self._workload.accesses() if x.tensor == array.tensor)
        code, axes = self._begin(first, array.layout.shape)
        steps = [stride // array.layout.dtype.itemsize for stride in array.layout.strides]
        given = f"es_arrays[{number}].given"
        head = f"return (((int64_t *){given})[" if array.is_table else f"return es_value({given}["
        code.add_list(head, _offset(axes, steps), "]);", " +")
        self._finish(array.tensor, "", axes, code)

    def _add(self, statement: Statement, shape: Sequence[int]) -> None:
        terms = [self._in_pairs(term, statement.output) for term in statement.terms]
        output = statement.output
        code, axes = self._begin(output, shape)
        is_kept = self._readers[output.tensor] > 0
        if is_kept:
            steps = [prod(shape[at + 1 :]) for at in range(len(shape))]
            code.add_list("const int64_t es_key = ", _offset(axes, steps), ";", " +")
            code.add(f"es_memo *es_kept = es_memo_for({self.memos}, es_key);")
            code.add("if (es_kept->key == es_key + 1) return es_kept->value;")
            self.memos += 1
        before = self.latest.get(output.tensor) if statement.accumulates else None
        start = f"{before}({_joined(axes)})" if before else number(REDUCTIONS[statement.reduction])
        code.add(f"es_number es_result = {start};")
        with ExitStack() as loops:
            known = {x.index for x in output.subscripts if x.index and output.is_affine}
            for at, (place, axis) in enumerate(zip(self._places(output), axes, strict=True)):
                if axis.startswith("es_"):
                    own = [x for x, _ in output.subscripts[at].terms]
                    own += [x for y in output.lookups if y.axis == at for x in y.table.indices]
                    self._open(loops, code, [x for x in dict.fromkeys(own) if x not in known])
                    known.update(own)
                    loops.enter_context(code.block(f"if ({place} == {axis})"))
            self._open(loops, code, statement.reduced)
            self._sum(code, terms, output)
            value = self._value(statement.epilogue)
            if statement.reduction == "sum":
                code.add_wrapped(f"es_result += {value};")
            else:
                both = _joined(map(self._real, ("es_result", value)))
                code.add_wrapped(f"es_result = es_{statement.reduction}({both});")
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

    def _places(self, access: Access) -> list[str]:
        places = list(map(self._subscript, access.subscripts))
        for axis, table, step in access.lookups:
            places[axis] = f"{step} * {self._value(table)} + {places[axis]}".removeprefix("1 * ")
        for axis in access.periodic:
            extent = self._workload.shape_of(access.tensor)[axis]
            places[axis] = f"es_wrapped({places[axis]}, {extent})"
        return places

    def _real(self, text: str) -> str:
        return f"__real__ (es_number)({text})" if self._is_complex else text

    def _value(self, node: Expression, is_operand: bool = False) -> str:
        if isinstance(node, Total):
            return "es_total"
        if isinstance(node, IndexValue):
            place = self._subscript(node.subscript)
            return f"(double)({f'es_wrapped({place}, {node.period})' if node.period else place})"
        if isinstance(node, Access):
            return f"{self.latest[node.tensor]}({_joined(self._places(node))})"
        if isinstance(node, Constant):
            real, imaginary = (number(float(x)) for x in (node.value.real, node.value.imag))
            return f"es_complex({real}, {imaginary})" if node.value.imag else real
        name = node.function
        arguments = [self._value(argument, name in OPERATORS) for argument in node.arguments]
        if (exponent := whole_exponent(node)) is not None:
            base = f"1.0 / {arguments[0]}" if exponent < 0 else arguments[0]
            return f"es_whole_power({base}, {abs(exponent)})"
        arguments = arguments if takes_complex(node) else list(map(self._real, arguments))
        if name == "**" or name not in OPERATORS:
            return f"es_{name.replace('**', 'pow')}({_joined(arguments)})"
        if name in _C_OPERATORS:
            arguments = [f"{x} != 0" for x in arguments]
        text = f" {_C_OPERATORS.get(name, name)} ".join(arguments)
        return (
            f"(double)({text})" if not takes_complex(node) else f"({text})" if is_operand else text
        )


def _joined(items: Iterable[str]) -> str:
    return ", ".join(items)


def _factor(size: int) -> str:
    return f"({size})" if " " in str(size) else str(size)


def _offset(axes: Sequence[str], steps: Sequence[int]) -> list[str]:
    terms = [x + f" * {_factor(step)}" * (step != 1) for x, step in zip(axes, steps, strict=True)]
    return terms or ["0"]
