"""Gradients, and gradients of those, against finite differences and PyTorch's own."""

import numpy as np
import pytest

import einsmith as es

torch = pytest.importorskip("torch")
checkpoint = pytest.importorskip("torch.utils.checkpoint").checkpoint


def leaves(*shapes, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    return [
        torch.randn(shape, dtype=dtype, generator=generator, requires_grad=True) for shape in shapes
    ]


def check(function, inputs):
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True, check_fwd_over_rev=True)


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
    check(lambda x: es.tensordot(np.full((4, 5), 2.0), x, ([0], [0])), (x,))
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
    es.compile("ij,jk", {"i": 30, "j": 40, "k": 20}, dtype="bfloat16")(a, b).sum().backward()
    assert torch.equal(a.grad, torch.full_like(a, 40))


def test_a_compiled_kernel_carries_a_tangent():
    forward, ones = torch.autograd.forward_ad, torch.ones(5)
    kernel = es.compile("i,i", {"i": 5}, dtype="float32")
    with forward.dual_level():
        assert kernel(ones, ones) == 5
        assert forward.unpack_dual(kernel(forward.make_dual(ones, 2 * ones), ones)).tangent == 10


@pytest.mark.parametrize("order", ["C", "F", "A", "K"])
def test_a_gradient_changes_no_layout(order):
    a, b = (x.permute(2, 1, 0) for x in leaves((2, 3, 4), (5, 2, 3)))
    recorded = es.einsum("abc,bcd->acd", a, b, order=order)
    plain = es.einsum("abc,bcd->acd", a.detach(), b.detach(), order=order)
    assert recorded.stride() == plain.stride()
    assert torch.allclose(recorded, plain)


def test_gradients_keep_channels_last():
    x, w = leaves((2, 3, 6, 6), (4, 3, 3, 3))
    x = x.contiguous(memory_format=torch.channels_last)
    (gradient,) = torch.autograd.grad(es.conv(x, w).sum(), x)
    assert gradient.stride() == x.stride()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_result_may_be_changed_in_place(dtype):
    (x,) = leaves((1, 2, 5), dtype=dtype)
    for result in es.conv(x, x), es.einsum("nci,ndi->cd", x, x):
        assert torch.autograd.grad(result.mul_(0).sum(), x)[0].count_nonzero() == 0


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing(is_reentrant):
    def layer(x, w):
        return es.einsum("nmp,mcr->", es.conv(x, w), w)

    inputs = leaves((2, 3, 5), (4, 3, 2))
    checkpoint(layer, *inputs, use_reentrant=is_reentrant).backward()
    expected = torch.autograd.grad(layer(*inputs), inputs)
    assert all(map(torch.equal, [x.grad for x in inputs], expected))


def test_gradients_that_have_no_memory():
    """That of `sgn` is a zero tensor, and `is_grads_batched` makes batched ones."""
    x, w = leaves((2, 3, 5), (4, 3, 2))
    for result in es.conv(x, w), es.einsum("nci,mcr->nm", x, w):
        (zeros,) = torch.autograd.grad(result.sgn().sum(), x, retain_graph=True)
        assert not zeros.any()
        ones = torch.ones(2, *result.shape, dtype=x.dtype)
        (both,) = torch.autograd.grad(result, x, ones, retain_graph=True, is_grads_batched=True)
        assert torch.allclose(both[1], torch.autograd.grad(result, x, ones[1])[0])
