"""No call leaves a tensor's storage unresizable, be it an operand, a result or a gradient."""

import numpy as np
import pytest
from support import run_python
from tensors import assert_same, integers, torch

import einsmith as es


def assert_resizable(*tensors):
    """Frees each storage, as sharded training does with its gathered parameters."""
    for x in tensors:
        x.untyped_storage().resize_(0)
        assert x.untyped_storage().nbytes() == 0


CALLS = {
    "two operands": lambda a, b: es.einsum("ij,jk", a, b),
    "three operands": lambda a, b: es.einsum("ij,jk,kl", a, b, b),
    "rank 0": lambda a, b: es.einsum("ij,ij", a, b),
    "order": lambda a, b: es.einsum("ij,jk", a, b, order="F"),
    "scaled": lambda a, b: es.contract("ij,jk", a, b, alpha=2),
    "narrowed": lambda a, b: es.einsum("ij,jk", a, b, dtype="float32", casting="unsafe"),
    "tensordot": lambda a, b: es.tensordot(a, b, 1),
    "beside NumPy": lambda a, b: es.einsum("ij,jk,k", a, b, np.ones(len(b))),
    "conv": lambda a, b: es.conv(a[None], b[..., None]),
}


@pytest.mark.parametrize("size", [2, 20])
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_operands_results_and_gradients(call, size):
    for wants_gradient in False, False, True:  # the second call takes a shortcut
        a, b = (x.requires_grad_(wants_gradient) for x in integers((size, size), (size, size)))
        result = call(a, b)
        gradients = torch.autograd.grad(result, (a, b), result.detach()) if wants_gradient else ()
        assert_resizable(a, b, result, *gradients)


def test_out_and_compiled_kernels():
    product = es.compile("ij,jk", dict.fromkeys("ijk", 20))
    program = es.compile("c[i,k] += sum(a[i,j] * b[j,k])", dict.fromkeys("ijk", 20))
    for _ in range(2):
        a, b, out = integers((20, 20), (20, 20), (20, 20))
        es.einsum("ij,jk", a, b, out=out)
        result = product(a, b)
        assert_same((out, result), (a @ b, a @ b))
        program(a=a, b=b, c=out)
        assert_same(out, 2 * result)
        assert_resizable(a, b, out, result)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.complex128, torch.bool])
def test_other_types(dtype):
    a, b = integers((3, 3), (3, 3), dtype=dtype)
    result = es.einsum("ij,ij->ij", a.conj(), b)
    assert_same(result, a.conj() * b)
    assert_resizable(a, b, result)


def test_a_stack_of_tensors():
    a, b = integers((3,), (3,))
    assert es.einsum("ij->j", [a, b]).tolist() == (a + b).tolist()
    assert_resizable(a, b)


def test_a_large_result_grows_in_place():
    a, b = integers((800, 2), (2, 800))
    assert_same(es.einsum("ij,jk", a, b).resize_(900, 800)[:800], a @ b)


def test_a_freed_operand_is_refused():
    a, b = integers((3, 3), (3, 3))
    es.einsum("ij,jk", a, b)
    assert_resizable(b)
    with pytest.raises(TypeError, match=r"operand 1 .* no memory of its own"):
        es.einsum("ij,jk", a, b)


def test_results_ignore_the_default_device():
    a, b = integers((3, 3), (3, 3))
    with torch.device("meta"):
        result = es.einsum("ij,jk", a, b)
    assert_same(result, a @ b)


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.8", reason="this PyTorch cannot shard on a CPU")
def test_sharded_training(tmp_path):
    run_python(f"""
        import os, torch, einsmith as es
        from torch import distributed
        from torch.distributed.fsdp import fully_shard

        class Layer(torch.nn.Module):
            def __init__(self, einsum):
                super().__init__()
                self.einsum, self.weights = einsum, torch.nn.Parameter(torch.eye(20) + 1)

            def forward(self, x):
                return self.einsum("bi,ij->bj", x, self.weights)

        def gradients(einsum):
            network = torch.nn.Sequential(Layer(einsum), Layer(einsum))
            for part in *network, network:
                fully_shard(part, mesh=mesh)
            for _ in range(2):
                network(torch.ones(4, 20)).sum().backward()
            return torch.stack([x.grad.to_local() for x in network.parameters()])

        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        store = distributed.FileStore({str(tmp_path / "store")!r}, 1)
        distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
        mesh = distributed.device_mesh.init_device_mesh("cpu", (1,))
        assert torch.equal(gradients(es.einsum), gradients(torch.einsum))
        distributed.destroy_process_group()
    """)
