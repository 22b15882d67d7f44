"""Gradients, and gradients of those, against finite differences and PyTorch's own."""

import pytest

import einsmith as es

torch = pytest.importorskip("torch")


def leaves(*shapes, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    return [
        torch.randn(shape, dtype=dtype, generator=generator, requires_grad=True) for shape in shapes
    ]


def check(function, inputs):
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize(
    ("text", "shapes"),
    [
        ("ik,kj->ji", [(9, 8), (8, 7)]),
        ("ab,bc,cd,da->", [(3, 4), (4, 5), (5, 2), (2, 3)]),
        ("...ij,...j", [(2, 1, 3, 4), (5, 4)]),
        ("iij,xj->i", [(3, 3, 4), (2, 4)]),
        ("iji->ji", [(3, 2, 3)]),
        ("ij->j", [(3, 1)]),
        (",", [(), ()]),
    ],
)
def test_einsum(text, shapes, dtype):
    inputs = leaves(*shapes, dtype=dtype)
    assert torch.allclose(es.einsum(text, *inputs), torch.einsum(text, *inputs))
    check(lambda *x: es.einsum(text, *x), inputs)


def test_contract_and_tensordot():
    (z,), (x,) = leaves((3, 4), dtype=torch.complex128), leaves((4, 5))
    check(lambda z, x: es.contract("ik,kj", z, x, alpha=2j, conj=(True, False), order="F"), (z, x))
    check(lambda x: es.tensordot(x.detach().numpy() * 0 + 2, x, ([0], [0])), (x,))
    with pytest.raises(ValueError, match="out= cannot record"):
        es.einsum("ij->j", x, out=torch.zeros(5, dtype=torch.float64))


@pytest.mark.parametrize(
    "dtype", [torch.float64, pytest.param(torch.complex128, marks=pytest.mark.slow)]
)
def test_convolutions(dtype):
    options = {
        "stride": (2, 1),
        "padding": ((0, 2), 1),
        "dilation": (1, 2),
        "groups": 2,
        "flip": True,
    }
    check(lambda *x: es.conv(*x, **options), leaves((2, 4, 6, 5), (6, 2, 3, 2), (6,), dtype=dtype))
    inputs = leaves((6, 4, 3), (6, 2, 3, 2), (4,), dtype=dtype)
    check(lambda *x: es.conv_transpose(*x, output_padding=1, **options), inputs)


def test_the_backward_pass_runs_none_of_pytorchs_products():
    x, w, v = leaves((2, 3, 9, 9), (4, 3, 3, 3), (4, 5), dtype=torch.float32)
    with torch.profiler.profile() as profile:
        es.einsum("nmpq,mk->k", es.conv(x, w, stride=2), v).sum().backward()
    names = {event.key for event in profile.key_averages()}
    assert {"einsmith::product", "einsmith::convolve"} <= names
    assert not [
        name for name in names if name.startswith("aten::") and ("mm" in name or "conv" in name)
    ]


def test_only_what_needs_a_gradient_gets_one():
    (a,), b = leaves((30, 40), dtype=torch.bfloat16), torch.ones(40, 20, dtype=torch.bfloat16)
    es.einsum("ij,jk,k->", a, b, b[0]).backward()
    assert torch.equal(a.grad, torch.full_like(a, 20))
    with pytest.raises(ValueError, match="cannot record"):
        es.compile("ij,jk", {"i": 30, "j": 40, "k": 20}, dtype="bfloat16")(a, b)


def test_a_tangent_is_refused_rather_than_lost():
    forward, ones = torch.autograd.forward_ad, torch.ones(1, 1, 5)
    with forward.dual_level():
        assert es.einsum("ijk,ijk", ones, ones) == 5
        for call in (es.conv, lambda x, y: es.einsum("ijk,ijk", x, y)):
            with pytest.raises(ValueError, match="has a tangent"):
                call(forward.make_dual(ones, ones), ones)
