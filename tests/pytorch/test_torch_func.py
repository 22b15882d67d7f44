"""`torch.vmap` and the rest of `torch.func`, against the same transforms of PyTorch's operators."""

from functools import partial
from itertools import product

import numpy as np
import pytest
from support import seeds
from tensors import assert_same, integers, operators_run, torch, with_gradients

import einsmith as es

func, functional = torch.func, torch.nn.functional

EINSUMS = [
    ("ik,kj->ji", [(3, 4), (4, 5)]),
    ("ab,bc,cd,da->", [(3, 4), (4, 5), (5, 2), (2, 3)]),
    ("...ij,...j", [(2, 1, 3, 4), (5, 4)]),
    ("iij,xj->i", [(3, 3, 4), (2, 4)]),
    ("iji->ji", [(3, 2, 3)]),
    ("ij->j", [(3, 1)]),
    (",i", [(), (2,)]),
    ("ik,kj", [(2, 0), (0, 3)]),
]
LAYER = {"stride": (2, 1), "padding": (1, 0), "dilation": (1, 2), "groups": 2}
PAIRS = {
    "einsum": (
        partial(es.einsum, "ik,kj,j->ji"),
        partial(torch.einsum, "ik,kj,j->ji"),
        [(2, 3), (3, 4), (4,)],
    ),
    "conv": (
        partial(es.conv, **LAYER),
        partial(functional.conv2d, **LAYER),
        [(2, 4, 3, 4), (6, 2, 2, 2), (6,)],
    ),
    "conv_transpose": (
        partial(es.conv_transpose, output_padding=(1, 0), **LAYER),
        partial(functional.conv_transpose2d, output_padding=(1, 0), **LAYER),
        [(4, 2, 3), (4, 3, 2, 2), (6,)],
    ),
}
every_pair = pytest.mark.parametrize(("ours", "theirs", "shapes"), PAIRS.values(), ids=PAIRS)


def looped(function, axes):
    """What `vmap` means."""

    def mapped(*inputs):
        pairs = list(zip(inputs, axes, strict=True))
        count = next(x.shape[axis] for x, axis in pairs if axis is not None)
        calls = [
            [x if axis is None else x.select(axis, at) for x, axis in pairs] for at in range(count)
        ]
        return torch.stack([function(*call) for call in calls])

    return mapped


def widened(shapes, axes, count):
    pairs = zip(shapes, axes, strict=True)
    return [x if axis is None else (*x[:axis], count, *x[axis:]) for x, axis in pairs]


def random_axes(rng, shapes):
    axes = [int(rng.integers(len(x) + 1)) if rng.random() < 0.6 else None for x in shapes]
    return random_axes(rng, shapes) if set(axes) == {None} else tuple(axes)


def check_nested(rng, ours, theirs, shapes):
    for _ in range(rng.integers(1, 4)):
        axes = random_axes(rng, shapes)
        ours, theirs = torch.vmap(ours, axes), looped(theirs, axes)
        shapes = widened(shapes, axes, int(rng.integers(1, 4)))
    inputs = integers(*shapes)
    assert_same(with_gradients(ours, inputs), with_gradients(theirs, inputs))


@seeds(8, 160)
def test_vmap_of_einsum(seed):
    text, shapes = EINSUMS[seed % len(EINSUMS)]
    rng = np.random.default_rng(seed)
    check_nested(rng, partial(es.einsum, text), partial(torch.einsum, text), shapes)


@seeds(2, 80)
def test_vmap_of_convolutions(seed):
    check_nested(np.random.default_rng(seed), *PAIRS[["conv", "conv_transpose"][seed % 2]])


@every_pair
def test_vmap_over_each_set_of_arguments_is_one_call(ours, theirs, shapes):
    steps = operators_run(lambda: with_gradients(ours, integers(*shapes)))
    for axes in list(product((None, 1), repeat=3))[1:]:
        inputs = integers(*widened(shapes, axes, 5))
        assert_same(torch.vmap(ours, axes)(*inputs), looped(theirs, axes)(*inputs))
    mapped = operators_run(lambda: with_gradients(torch.vmap(ours, axes), inputs))
    assert 0 < len(mapped) <= len(steps)


@every_pair
def test_vmap_over_nothing(ours, theirs, shapes):
    result = torch.vmap(ours)(*integers(*widened(shapes, (0, 0, 0), 0)))
    assert result.shape == (0, *theirs(*integers(*shapes)).shape)


def test_vmap_of_the_other_functions():
    a, b, c = integers((2, 3, 4), (2, 4, 5), (2, 3, 5), dtype=torch.complex128)
    assert_same(torch.vmap(partial(es.tensordot, axes=1))(a, b), a @ b)
    assert_same(torch.vmap(es.transpose)(a), a.mT)
    assert_same(torch.vmap(lambda x: es.einsum(x, [7, 9], np.ones(4), [9]))(a), a.sum(2))
    expected = 2j * a.conj() @ b + 3 * c
    scaled = partial(es.contract, "ik,kj", alpha=2j, beta=3, conj=(True, False))
    torch.vmap(lambda a, b, c: scaled(a, b, out=c))(a, b, c)
    assert_same(c, expected)


def test_vmap_keeps_channels_last():
    x, w = integers((3, 2, 5, 5, 4), (6, 4, 2, 2))
    result = torch.vmap(es.conv, (0, None))(x.movedim(-1, 2), w)
    assert result.movedim(2, -1).is_contiguous()


def squared(function):
    return lambda *inputs: function(*inputs).square().sum()


ALL = (0, 1, 2)
slow = partial(pytest.param, marks=pytest.mark.slow)


@every_pair
@pytest.mark.parametrize(
    "transform",
    [
        pytest.param(lambda f: func.jacrev(f, ALL), id="jacrev"),
        pytest.param(lambda f: func.jacfwd(f, ALL), id="jacfwd"),
        slow(lambda f: func.grad(squared(f), ALL), id="grad"),
        slow(lambda f: func.hessian(squared(f), ALL), id="hessian"),
        slow(lambda f: func.jacfwd(func.jacfwd(squared(f), ALL), ALL), id="forward twice"),
        slow(lambda f: func.jacrev(func.jacfwd(squared(f), ALL), ALL), id="reverse of forward"),
        slow(lambda f: func.jacrev(func.jacrev(squared(f), ALL), ALL), id="reverse twice"),
        slow(lambda f: lambda *x: func.linearize(f, *x)[1](*x), id="linearize"),
        slow(lambda f: lambda *x: func.vjp(f, *x)[1](f(*x)), id="vjp"),
        slow(
            lambda f: lambda *x: torch.autograd.functional.jacobian(f, x, vectorize=True),
            id="vectorized jacobian",
        ),
    ],
)
def test_transforms(transform, ours, theirs, shapes):
    inputs = integers(*shapes)
    assert_same(transform(ours)(*inputs), transform(theirs)(*inputs))


def test_an_outer_tangent_survives_an_inner_one():
    def second_derivative(function):
        return func.jacfwd(func.jacfwd(function))(torch.ones(1, 1, 2, dtype=torch.float64))

    expected = 2 * torch.eye(2, dtype=torch.float64)
    assert_same(second_derivative(lambda x: es.einsum("abc,abc", x, x)).squeeze(), expected)
    assert_same(second_derivative(lambda x: es.conv(x, x)).squeeze(), expected)


@every_pair
def test_per_sample_gradients(ours, theirs, shapes):
    axes = (0, None, None)
    inputs = integers(*widened(shapes, axes, 3))
    results = [torch.vmap(func.grad(squared(f), ALL), axes)(*inputs) for f in (ours, theirs)]
    assert_same(*results)


def test_errors_speak_of_the_shapes_that_the_function_sees():
    with pytest.raises(ValueError, match=r"'j' has extent 3 on operand 0 \('ij', shape \(2, 3\)\)"):
        torch.vmap(partial(es.einsum, "ij,j"))(torch.ones(9, 2, 3), torch.ones(9, 4))
    with pytest.raises(ValueError, match=r"bias has shape \(3,\), but the result has 1 channels"):
        torch.vmap(es.conv)(torch.ones(9, 1, 4), torch.ones(9, 1, 1, 2), torch.ones(9, 3))


@pytest.mark.parametrize("name", PAIRS)
def test_functionalize(name):
    ours, theirs, shapes = PAIRS[name]
    given = [
        torch.arange(float(np.prod(x))).reshape(x).remainder(5).requires_grad_() for x in shapes
    ]

    def results(f):
        def changing(first, *rest):
            return f(first.clone().add_(1), *rest)

        mapped = torch.vmap(func.functionalize(changing))(*[torch.stack([x, -x]) for x in given])
        return mapped, *torch.autograd.grad(func.functionalize(changing)(*given).sum(), given)

    assert all(map(torch.equal, results(ours), results(theirs)))
    with pytest.raises(TypeError, match="only from backward"):
        func.jvp(func.functionalize(ours), tuple(given), tuple(given))


def test_a_compiled_kernel_is_functionalized():
    kernel = es.compile("ik,kj->ij", {"i": 2, "j": 2, "k": 2})
    assert (func.functionalize(kernel)(*torch.ones(2, 2, 2, dtype=torch.float64)) == 2).all()


@pytest.mark.parametrize(
    "f", [partial(es.einsum, "ij,jk"), es.conv, es.tensordot, lambda a, b: es.transpose(a)]
)
def test_symbolic_tracing_is_refused(f):
    with pytest.raises(TypeError, match=r"torch\.fx proxy"):
        torch.fx.symbolic_trace(lambda a, b: f(a, b))


@torch.fx.wrap
def leaf(a, b):
    return es.einsum("ij,jk", a, b)


def test_symbolic_tracing_of_a_wrapped_call():
    a, b = torch.ones(2, 3), torch.ones(3, 4)
    assert torch.equal(torch.fx.symbolic_trace(lambda x: leaf(x, b))(a), a @ b)
