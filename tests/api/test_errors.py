"""Bad input gets one error, which names the cause and the place."""

import numpy as np
import pytest

import einsmith as es

A, B = np.ones((2, 3)), np.ones((4, 5))
READ_ONLY = np.broadcast_to(0.0, (2,))
HUGE = np.broadcast_to(1.0, (10**7,))


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        (("ij,jk", A, B), {}, ValueError, r"index 'j' has extent 3 on operand 0 .* 4 on operand 1"),
        (("...,...", A, B), {}, ValueError, "axis -2 of the ellipsis has extent 2 on operand 0"),
        (("ii", A), {}, ValueError, "index 'i' repeats on operand 0"),
        (("ij,k", A, B), {}, ValueError, r"operand 1 has shape \(4, 5\).* 1 axis"),
        (("ijk...", A), {}, ValueError, "operand 0 has shape"),
        (("ij,jk", A), {}, ValueError, "name 2 operands, but the call has 1"),
        (("ij->ik", A), {}, ValueError, "index 'k' of the output is on no operand"),
        (("ij->ii", A), {}, ValueError, "index 'i' appears twice in the output"),
        (("ij,k$", A, B), {}, ValueError, r"operand 1, unexpected '\$'.*\n    ij,k\$\n        \^"),
        (("i..j", A), {}, ValueError, "an ellipsis is"),
        (("...i...", A), {}, ValueError, "operand 0 has more than one ellipsis"),
        (("ij-i", A), {}, ValueError, "the arrow is"),
        (("ij->i->j", A), {}, ValueError, "the output cannot contain '->'"),
        (("ij",), {}, ValueError, "at least one operand"),
        ((A, [0, "j"]), {}, TypeError, "subscripts of operand 0 must be a list of integers"),
        ((A, [0, -1]), {}, ValueError, "index -1 of operand 0 is negative"),
        (("ij,k", A, ["a"]), {}, TypeError, "operand 1 has dtype <U1"),
        (("ij,k", A, [[1], []]), {}, ValueError, "operand 1 is not an array"),
        (("ij->i", A), {"out": np.ones(3)}, ValueError, "differ at index 'i'"),
        (("ij->i", A), {"out": [0, 0]}, TypeError, "out must be"),
        (("ij->i", A), {"out": READ_ONLY}, ValueError, "out is read-only"),
        (("ij->i", A), {"order": "Z"}, ValueError, "order must be"),
        (("ij->i", A), {"casting": "any"}, ValueError, "casting must be"),
        (("ij->ji", A), {"casting": "any"}, ValueError, "casting must be"),
        (("ij->i", A), {"dtype": "U3"}, TypeError, "not numeric"),
        (("i" * 65, A), {}, ValueError, "operand 0 has more than 64 indices"),
        ((A, range(10**9)), {}, ValueError, "operand 0 has more than 64 indices"),
        (("," * 10_000, *[1] * 10_001), {}, ValueError, "limit is 10,000"),
        ((1, []) * 10_001, {}, ValueError, "limit is 10,000"),
        (("i,j", HUGE, HUGE), {}, MemoryError, r"the result, of shape \(10000000, 10000000\)"),
    ],
)
def test_einsum(arguments, options, error, message):
    with pytest.raises(error, match=message):
        es.einsum(*arguments, **options)


def test_a_result_of_more_than_64_indices():
    x = np.ones((1,) * 40)
    with pytest.raises(ValueError, match="the output has more than 64"):
        es.einsum(x, range(40), x, range(40, 80))


def test_an_intermediate_that_cannot_fit():
    with pytest.raises(MemoryError, match="intermediate"):
        es.einsum("i,j,i,j", *[HUGE] * 4, optimize=[(0, 1), (0, 1), (0, 1)])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: es.contract("ij,ij", A, A, beta=1), ValueError, "needs out="),
        (lambda: es.contract("ij,ij", A, A, conj=True), ValueError, "a flag for each of the 2"),
        (lambda: es.contract("ij,ij", A, A, alpha="2"), TypeError, "alpha must be a number"),
        (lambda: es.tensordot(A, B, 1), ValueError, "axis 1 of operand 0 has extent 3"),
        (lambda: es.tensordot(A, A[:1], (0, 0)), ValueError, "axis 0 of operand 1 has 1"),
        (lambda: es.tensordot(A, B, 3), ValueError, "has no axis"),
        (lambda: es.tensordot(A, A, ([0, 0], [0, 1])), ValueError, "twice"),
        (lambda: es.tensordot(A, A, -1), ValueError, "axes must be"),
        (lambda: es.compile("ij,jk", {"i": 2, "j": 3}), ValueError, "'k' of operand 1 has no size"),
        (lambda: es.compile("i", {"i": 2, "q": 3}), ValueError, "'q', which is not an index"),
        (lambda: es.compile("i", {"i": 2.5}), TypeError, "index 'i' must be an integer"),
        (lambda: es.compile("i", {"i": -1}), ValueError, "negative"),
        (lambda: es.compile("i...", {"i": 2}), ValueError, "ellipsis"),
        (lambda: es.compile("i", {"i": 2}, dtype="bool"), TypeError, "not bool"),
        (lambda: es.compile("i", {"i": 2}, target="abacus"), ValueError, "no target 'abacus'"),
        (lambda: es.compile("i", "i=2"), TypeError, "sizes must map"),
        (lambda: es.einsum("ij", A, casting=["safe"]), ValueError, "casting must be"),
        (lambda: es.einsum("ij->", A.astype(">f8"), casting="no"), TypeError, ">f8 to float64"),
        (lambda: es.einsum("ij->", A, optimize=("greedy", 1, 2)), TypeError, "optimize must be"),
        (lambda: es.set_num_threads(0), ValueError, "at least 1"),
    ],
)
def test_other_functions(call, error, message):
    with pytest.raises(error, match=message):
        call()
