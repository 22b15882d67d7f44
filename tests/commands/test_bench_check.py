"""The benchmark's check passes right results, and sees the least of faults."""

import numpy as np
import pytest

from einsmith.bench.peers import Setting
from einsmith.bench.worker import Worker
from einsmith.frontends.presets import read_problem
from einsmith.frontends.problem import parse_sizes

PROBLEMS = {
    "product": ("ik,kj->ij", "i=24 j=40 k=8192"),
    "dot": ("k,k->", "k=8192"),
    "chain": ("ik,kj,jl->il", "i=9 j=10 k=8192 l=11"),
    "program": ("y[i,j] = gelu(sum(a[i,k] * b[k,j])) + c[j]", "i=24 j=40 k=8192"),
    "quotient": ("y[i,j] = sum(a[i,k] * b[k,j]) / c[j]", "i=24 j=40 k=8192"),
}


@pytest.fixture(params=["float16", "float64", "complex64", "bfloat16 gpu", "float32 gpu"])
def worker(request, monkeypatch):
    """A GPU's process has its tensors on the CPU here."""
    dtype, *on_gpu = request.param.split()
    if not on_gpu:
        return Worker("numpy", Setting(dtype, 1))
    torch = pytest.importorskip("torch")
    from einsmith.bench import gpu_worker

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(gpu_worker, "DEVICE", "cpu")
    monkeypatch.setattr(gpu_worker, "_set_up_torch", lambda *_, **__: None)
    return gpu_worker.GpuWorker("torch", Setting(dtype, 1, True, "tf32" * (dtype == "float32")))


def verdict(worker, name, before=lambda operands: None, after=lambda result, call: None):
    """Checks a stand-in for einsmith that sums in double precision, and may be spoiled."""
    text, sizes = PROBLEMS[name]
    problem, dtype = read_problem(text, parse_sizes(sizes)), worker._setting.dtype
    wide, calls = "complex128" if dtype.kind == "c" else "float64", iter(range(9))

    def our_results(problem, operands):
        operands = [worker.converted(x, wide) for x in operands]
        before(operands)
        result = worker.own_result(problem, operands, wide)
        after(result, next(calls))
        return [worker.converted(result, worker._setting.dtype_name)]

    worker.our_results = our_results
    return worker.check(problem, 3)


@pytest.mark.parametrize("name", PROBLEMS)
def test_results_that_lack_32_of_8192_terms_fail(worker, name):
    if worker._setting.dtype.kind == "c" and name == "program":
        pytest.skip("gelu takes no complex numbers")

    def drop_terms(operands):
        operands[0][..., -32:] = 0

    assert verdict(worker, name) is True
    assert verdict(worker, name, before=drop_terms) is False


def test_results_that_lack_one_term_fail(worker):
    def drop_term(operands):
        operands[0][5, 77] = 0

    assert verdict(worker, "product", before=drop_term) is False


@pytest.mark.parametrize("fault", [8, np.nan])
def test_one_wrong_element_in_the_last_draw_fails(worker, fault):
    def spoil(result, call):
        result[-1, -1] += fault if call == 2 else 0

    assert verdict(worker, "product", after=spoil) is False


@pytest.mark.parametrize("layout", ["channels-first", "channels-last"])
@pytest.mark.parametrize("which", ["forward", "input-grad", "filter-grad"])
def test_numpy_alone_passes_a_right_convolution(which, layout):
    sizes = parse_sizes("n=2 c=4 m=6 groups=2 h=12 w=13 r=3 s=3 stride=2 pad=1")
    assert Worker("numpy", Setting("float64", 1)).check(
        read_problem("conv", sizes, which, layout), 1
    )
