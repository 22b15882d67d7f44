"""The evaluator gives the IR its meaning; these pin that meaning to hand-written NumPy."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import seeds, small_integers

from einsmith.frontends.equation import bind
from einsmith.frontends.subscripts import parse
from einsmith.ir import Access, Affine, Apply, Constant, Program, Statement, Term, Total
from einsmith.ir.evaluate import evaluate
from einsmith.planning.order import AUTOMATIC
from einsmith.planning.pairwise import numbered, split_into_pairs

FLOAT = np.dtype(float)


def access(tensor, *subscripts, dtype=FLOAT, **options):
    affine = tuple(Affine.of(x) if isinstance(x, str) else x for x in subscripts)
    return Access(tensor, affine, dtype, **options)


def run(statements, sizes, **arrays):
    (result,) = evaluate(Program(tuple(statements), (statements[-1].output.tensor,)), sizes, arrays)
    return result


def test_a_strided_padded_convolution_with_an_epilogue():
    x, w, b = np.arange(9.0) - 4, np.array([1.0, -2, 3]), np.array(0.5)
    window = access("x", Affine((("p", 2), ("r", 1)), -1), bounded=frozenset([0]))
    epilogue = Apply("relu", (Apply("+", (Total(), access("b"))),))
    statement = Statement(access("y", "p"), (Term((window, access("w", "r"))),), epilogue)
    expected = np.maximum(np.correlate(np.pad(x, 1), w)[::2] + b, 0)
    assert_array_equal(run([statement], {"p": 5, "r": 3}, x=x, w=w, b=b), expected)
    assert str(statement) == "y[p] = relu(sum(x[2*p+r-1] * w[r]) + b[])"


def test_a_scatter_adds_to_the_array_and_drops_what_falls_outside():
    x, w, y = np.arange(4.0), np.array([1.0, 10, 100]), np.ones(5)
    target = access("y", Affine((("p", 1), ("r", 1))), bounded=frozenset([0]))
    statement = Statement(target, (Term((access("x", "p"), access("w", "r"))),), accumulates=True)
    assert_array_equal(run([statement], {"p": 4, "r": 3}, x=x, w=w, y=y), np.convolve(x, w)[:5] + 1)
    assert_array_equal(y, 1)


def test_terms_share_a_total_that_is_mapped_and_reduced():
    a, b = np.random.default_rng(0).random((2, 3, 3))
    terms = (
        Term((access("a", "i", "k"), access("b", "k", "j"))),
        Term((access("a", "j", "i"),), scale=-2),
    )
    epilogue = Apply("/", (Apply("*", (Total(), Total())), access("b", "i", "j")))
    statement = Statement(access("e"), terms, epilogue, reduced=("i", "j"))
    expected = ((a @ b - 2 * a.T) ** 2 / b).sum()
    assert_allclose(run([statement], dict.fromkeys("ijk", 3), a=a, b=b), expected)


def test_conjugation_and_functions():
    z = np.array([1 + 2j, 3j])
    conjugated = access("z", "i", dtype=z.dtype, conjugate=True)
    norm = Statement(
        access("n", dtype=z.dtype), (Term((conjugated, access("z", "i", dtype=z.dtype))),)
    )
    assert run([norm], {"i": 2}, z=z) == 14
    for function, expected in [("gelu", 0.8413447461), ("sigmoid", 1 / (1 + 1 / math.e))]:
        assert_allclose(
            run([Statement(access("y"), (), Apply(function, (Constant(1),)))], {}), expected
        )
    with pytest.raises(ValueError, match="no function 'relu' takes 2"):
        Apply("relu", (Total(), Total()))


def test_an_unbounded_access_must_stay_inside():
    statement = Statement(access("y", "i"), (Term((access("x", Affine((("i", 1),), 1)),)),))
    with pytest.raises(IndexError, match=r"x\[i\+1\] leaves axis 0"):
        run([statement], {"i": 3}, x=np.ones(3))


@seeds(30, 300)
def test_splitting_into_pairs_keeps_the_meaning(seed):
    rng = np.random.default_rng(seed)
    sizes = {label: int(rng.integers(1, 4)) for label in "abcdef"}
    inputs = ["".join(rng.choice(list(sizes), rng.integers(4))) for _ in range(rng.integers(1, 7))]
    output = "".join(x for x in sizes if x in "".join(inputs) and rng.random() < 0.4)
    text = f"{','.join(inputs)}->{output}"
    arrays = {
        f"x{n}": small_integers(rng, [sizes[x] for x in t], FLOAT) for n, t in enumerate(inputs)
    }
    expected = np.asarray(np.einsum(text, *arrays.values()))

    equation = bind(parse(text), [x.shape for x in arrays.values()])
    statement = equation.statement([FLOAT] * len(inputs), [False] * len(inputs), FLOAT)
    strides = {name: x.strides for name, x in (arrays | {"out": expected}).items()}
    pairs = split_into_pairs(statement, sizes, strides, AUTOMATIC, numbered("t", FLOAT))
    program = Program(tuple(pairs), (statement.output.tensor,))
    assert all(len(step.reads) <= 2 for step in program.statements)
    assert_array_equal(run([statement], sizes, **arrays), expected, strict=True)
    assert_array_equal(evaluate(program, sizes, arrays)[0], expected, strict=True)
