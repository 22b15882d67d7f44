"""Under autocast, results have the types and values of PyTorch's own operators."""

from functools import partial

import pytest
from tensors import assert_same, integers, torch, with_gradients

import einsmith as es

functional = torch.nn.functional
F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64


def check(ours, theirs, inputs, lower=BF16):
    with torch.autocast("cpu", lower):
        assert_same(ours(*inputs), theirs(*inputs))
    ours, theirs = (torch.autocast("cpu", lower)(f) for f in (ours, theirs))
    assert_same(with_gradients(ours, inputs), with_gradients(theirs, inputs))


@pytest.mark.parametrize(
    ("text", "shapes"),
    [
        ("ij,jk", [(2, 3), (3, 4)]),
        ("ij,jk,k", [(2, 3), (3, 2), (2,)]),
        ("i,i", [(3,), (3,)]),
        ("ij,ij->i", [(2, 3), (2, 3)]),
        ("ij,ij->ij", [(2, 3), (2, 3)]),
        ("ij,jk", [(2, 3), (1, 4)]),
        ("i,j", [(3,), (4,)]),
        ("ij,k->k", [(2, 3), (4,)]),
        ("ii", [(3, 3)]),
        ("ij->ji", [(2, 3)]),
    ],
)
def test_einsum_is_lowered_where_pytorchs_is(text, shapes):
    check(partial(es.einsum, text), partial(torch.einsum, text), integers(*shapes, dtype=F32))


@pytest.mark.parametrize(
    ("first", "second", "lower"),
    [
        (F32, F32, BF16),
        (BF16, F32, BF16),
        (F64, F64, BF16),
        pytest.param(F32, BF16, F16, marks=pytest.mark.slow),
        pytest.param(torch.complex64, torch.complex64, BF16, marks=pytest.mark.slow),
    ],
)
def test_types(first, second, lower):
    (x,), (w, bias) = integers((2, 2, 4), dtype=first), integers((2, 2, 2), (2,), dtype=second)
    check(partial(es.einsum, "nci,mcr"), partial(torch.einsum, "nci,mcr"), (x, w), lower)
    check(es.conv, functional.conv1d, (x, w, bias), lower)
    check(es.conv_transpose, functional.conv_transpose1d, (x, w, bias), lower)


def test_what_autocast_leaves_alone():
    x, out = torch.full((2, 2), 1 + 2**-10), torch.empty(2, 2)
    exact = x @ x
    with torch.autocast("cpu"):
        assert_same(es.einsum("ij,jk", x, x, dtype=F32), exact)
        assert_same(es.einsum("ij,jk", x, x, out=out), exact)
        assert es.einsum("ij,jk", x.numpy(), x.numpy()).dtype == "float32"
        assert es.einsum("ij,jk", x.int(), x.int()).dtype == torch.int32
        with torch.autocast("cpu", enabled=False):
            assert_same(es.einsum("ij,jk", x, x), exact)
        assert es.tensordot(x, x, 1).dtype == es.contract("ij,jk", x, x, alpha=0.5).dtype == BF16


def test_a_backward_pass_inside_autocast_keeps_the_types_of_the_forward_one():
    x = torch.full((3,), 1 + 2**-10, requires_grad=True)
    result = es.einsum("i,i", x, x)
    with torch.autocast("cpu"):
        result.backward()
    assert_same(x.grad, 2 * x.detach())
