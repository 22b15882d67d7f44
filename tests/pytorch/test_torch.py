"""CPU tensors go in without a copy and come back as tensors."""

from functools import partial

import numpy as np
import pytest
from support import run_python

import einsmith as es

torch = pytest.importorskip("torch")


def integers(*shape, dtype=torch.float32):
    generator = torch.Generator().manual_seed(sum(shape))
    real, imaginary = torch.randint(-2, 3, (2, *shape), generator=generator)
    return (real + 1j * imaginary if dtype.is_complex else real).to(dtype)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "complex128", "int64"])
@pytest.mark.parametrize("size", [2, 30])
def test_tensors_in_tensor_out(dtype, size):
    dtype = getattr(torch, dtype)
    a, b = integers(size, 3, 9, dtype=dtype).transpose(0, 2), integers(size, 7, dtype=dtype)[:, ::2]
    result = es.einsum("abk,kc->cab", a, b)
    assert result.dtype == dtype
    assert result.is_contiguous()
    assert torch.equal(result, torch.einsum("abk,kc->cab", a, b))
    assert torch.equal(es.einsum("ij,ij", b, b), (b * b).sum().to(dtype))


@pytest.mark.parametrize("size", [2, 30])
def test_lazy_conjugation_and_negation(size):
    z = integers(size, size, dtype=torch.complex128)
    negated = z.conj().imag
    assert negated.is_neg()
    assert torch.equal(es.einsum("ij,jk", z.conj(), z), z.conj() @ z)
    assert torch.equal(es.contract("ij,jk", z.conj(), z, conj=(True, False)), z @ z)
    assert torch.equal(es.einsum("ij,jk", negated, z.real), -z.imag @ z.real)
    assert torch.equal(es.einsum("ij->ji", z.conj()), z.mH)

    out = z.clone().conj()
    assert torch.equal(es.contract("ij,jk", z, z, beta=1j, out=out), z @ z + 1j * z.conj())
    out = z.clone().conj().imag
    assert torch.equal(
        es.contract("ij,jk", z.real, z.real, beta=1, out=out), z.real @ z.real - z.imag
    )


def test_views_share_memory():
    a = torch.zeros(5, 4, 4)[1:]
    es.einsum("iji->ji", a)[1, 2] = 3
    es.transpose(a, (2, 0, 1))[0, 1, 2] = 4
    assert es.transpose(a[:, :3, :2]).shape == (2, 3, 4)
    assert (a[2, 1, 2], a[1, 2, 0]) == (3, 4)


def test_mixed_with_numpy_and_torchs_dtypes():
    result = es.einsum("ij,jk", np.ones((2, 3), "float32"), torch.ones(3, 4), dtype=torch.float64)
    assert torch.equal(result, torch.full((2, 4), 3, dtype=torch.float64))
    assert torch.equal(es.tensordot(torch.ones(2, 3), torch.ones(3), 1), torch.full((2,), 3.0))


def test_a_gradient_is_refused_rather_than_lost():
    weights = torch.ones(3, requires_grad=True)
    with pytest.raises(ValueError, match="cannot record a gradient"):
        es.einsum("i,i", torch.ones(3), weights, out=torch.empty(()))
    with torch.no_grad():
        assert es.einsum("i,i", weights, weights) == 3


def test_autograd_notices_a_write_to_out():
    weights, saved = torch.ones(3, requires_grad=True), torch.ones(3)
    loss = (weights * saved).sum()
    es.einsum("i,i->i", saved, saved, out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_tensors_that_are_not_plain_cpu_memory():
    meta = torch.ones(2, 3, 5, device="meta")
    assert es.einsum("nci,mci", meta, meta).is_meta
    assert es.conv(meta, meta).shape == (2, 2, 1)
    for other in torch.ones(2, 3, 5), torch.ones(2, 3, 5, requires_grad=True):
        for function in partial(es.einsum, "nci,mci"), es.conv:
            with pytest.raises(TypeError, match="on cpu and on meta"):
                function(other, meta)
    with pytest.raises(TypeError, match="operand 0 is a tensor that cannot be read"):
        es.einsum("i->", torch.ones(3).to_sparse())


def test_a_class_that_handles_operators_itself_is_given_ours():
    from torch.testing._internal.two_tensor import TwoTensor

    x, w = integers(1, 2, 3), integers(2, 2, 2)
    for function in partial(es.einsum, "nci,mcr"), es.conv:
        both = function(TwoTensor(x, -x), w)
        assert torch.equal(both.a, function(x, w))
        assert torch.equal(both.b, -both.a)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_a_trace_never_takes_a_kernels_result_for_a_constant():
    from torch.fx.experimental.proxy_tensor import make_fx

    dot, double = es.compile("i,i", {"i": 3}), es.compile("y[i] = 2 * a[i]", {"i": 3})
    for trace in torch.jit.trace, lambda function, x: make_fx(function)(x):
        traced = trace(lambda x: dot(x, x) + double(a=x), torch.ones(3))
        assert traced(torch.arange(3.0)).tolist() == [5, 7, 9]


def test_torch_is_not_imported_unasked():
    run_python("""
        import sys, einsmith
        assert einsmith.einsum("i,i", [1, 2], [3, 4]) == 11
        assert "torch" not in sys.modules
    """)
