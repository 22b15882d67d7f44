"""PyTorch's tensors on a GPU, and the benchmark, which takes them."""

import pytest
from manual import PAGES

import einsmith as es
from einsmith.bench import harness
from einsmith.bench.peers import Setting
from einsmith.cli.bench_report import print_report
from einsmith.frontends.cases import Case
from einsmith.frontends.presets import read_problem
from einsmith.frontends.problem import make_problem


def integers(torch, *shape, dtype):
    parts = torch.randint(-2, 3, (2, *shape), generator=torch.Generator().manual_seed(len(shape)))
    return (parts[0] + 1j * parts[1] if dtype.is_complex else parts[0]).to(dtype).cuda()


@pytest.mark.parametrize("name", ["bfloat16", "float64"])
def test_tensors(torch, name):
    a, b = (
        integers(torch, *shape, dtype=getattr(torch, name)) for shape in ((8, 24, 16), (24, 40))
    )
    result = es.einsum("abc,bd->dca", a, b)
    assert (result.device, result.dtype, result.is_contiguous()) == (a.device, a.dtype, True)
    assert torch.equal(result, torch.einsum("abc,bd->dca", a, b))
    assert es.einsum("abc->cab", a).data_ptr() == a.data_ptr()
    assert es.tensordot(es.einsum("ij,ij", b, b), b, 0).shape == b.shape


@pytest.mark.parametrize("name", ["bool", "uint8"])
@pytest.mark.slow
def test_small_integers_are_summed_in_int64(torch, name):
    x = torch.full((2, 300), 200).to(getattr(torch, name)).cuda()
    result = es.einsum("bt->b", x)
    assert (result.dtype, result.tolist()) == (torch.int64, [300 * int(x[0, 0])] * 2)


def test_lazy_conjugates_and_negatives(torch):
    z = integers(torch, 9, 9, dtype=torch.complex64)
    assert torch.equal(es.einsum("ij,jk", z.conj(), z), z.conj() @ z)
    assert torch.equal(es.contract("ij,jk", z.conj(), z, conj=(True, False)), z @ z)
    assert torch.equal(es.einsum("ij,jk", z.conj().imag, z.real), -z.imag @ z.real)
    out = z.clone().conj()
    es.contract("ij,jk", z, z, beta=1j, out=out)
    assert torch.equal(out, z @ z + 1j * z.conj())


@pytest.mark.slow
def test_the_examples_in_the_manual(torch):
    blocks = [x for page in PAGES.values() for x in page.blocks("python") if 'device="cuda"' in x]
    names = {}
    exec("\n".join(blocks), names)
    expected = torch.einsum("aegd,cbgf->fedcba", names["t"], names["v"])
    assert torch.allclose(names["r"], expected, atol=0.05)  # its operands were rounded to TF32


def test_an_empty_sum(torch):
    a = integers(torch, 3, 0, dtype=torch.float32)
    assert es.einsum("ik,jk", a, a).tolist() == [[0] * 3] * 3


def test_gradients(torch):
    x, w = (
        integers(torch, *shape, dtype=torch.float64).requires_grad_()
        for shape in ((2, 3, 7), (4, 3, 3))
    )
    ours = es.einsum("nmp,mcr->", es.conv(x, w, stride=2, padding=1), w)
    theirs = torch.einsum("nmp,mcr->", torch.conv1d(x, w, stride=2, padding=1), w)
    assert all(map(torch.allclose, *(torch.autograd.grad(y, (x, w)) for y in (ours, theirs))))


def test_vmap(torch):
    x, w = (integers(torch, *shape, dtype=torch.float64) for shape in ((2, 3, 7), (4, 3, 3)))

    def mapped(conv, einsum):
        def loss(x):
            return einsum("mp,mcr->", conv(x, w, stride=2, padding=1), w)

        losses = torch.vmap(loss)(x)
        return losses, *torch.autograd.grad(losses.sum(), w)

    w.requires_grad_()
    assert all(map(torch.equal, mapped(es.conv, es.einsum), mapped(torch.conv1d, torch.einsum)))


def test_autocast(torch, monkeypatch):
    """Unlike on a CPU, every einsum is lowered."""
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda *_, **__: True)
    a = integers(torch, 24, 16, dtype=torch.float32)
    expected = (a * a).bfloat16()
    with torch.autocast("cuda", torch.bfloat16):
        result = es.einsum("ij,ij->ij", a, a)
    assert result.dtype == expected.dtype
    assert torch.equal(result, expected)


@pytest.mark.slow
def test_compiled(torch, real_gpu):
    def layer(conv, einsum, x, w):
        return einsum("nmpq,mcrs->nc", conv(x, w, stride=2).relu(), w)

    x, w = (integers(torch, *x, dtype=torch.float64) for x in ((2, 3, 7, 6), (4, 3, 3, 2)))
    inputs = x.contiguous(memory_format=torch.channels_last).requires_grad_(), w.requires_grad_()
    ours = torch.compile(layer, fullgraph=True)(es.conv, es.einsum, *inputs)
    theirs = layer(torch.conv2d, torch.einsum, *inputs)
    assert torch.equal(ours, theirs)
    assert all(map(torch.equal, *(torch.autograd.grad(y.sum(), inputs) for y in (ours, theirs))))


def test_a_tensor_with_no_memory_is_refused(torch):
    x = integers(torch, 3, 3, dtype=torch.float32)
    es.einsum("ij,jk", x, x)
    x.untyped_storage().resize_(0)
    with pytest.raises(TypeError, match="operand 0 cannot be read in place"):
        es.einsum("ij,jk", x, x)


@pytest.mark.slow
def test_reported_case_23_beyond_32_bits(torch, real_gpu):
    if torch.cuda.mem_get_info()[0] < 20 << 30:
        pytest.skip("it needs 20 GiB on the GPU")
    x, w = (
        torch.zeros(1, 2, 32800, 32800, device="cuda"),
        integers(torch, 2, 1, 3, 3, dtype=torch.float32),
    )
    x[..., -9:, -9:] = integers(torch, 1, 2, 9, 9, dtype=torch.float32)
    result = es.conv(x, w, padding=1, groups=2)
    expected = es.conv(x[..., -10:, -10:].cpu(), w.cpu(), padding=1, groups=2)
    assert torch.equal(result[..., -10:, -10:].cpu(), expected)
    assert result.sum() == expected.sum().cuda()


@pytest.mark.parametrize("shape", [(40, 8), (4, 30_000), (1024, 512)])
def test_capture_in_a_graph(torch, real_gpu, shape):
    """Even the first call, which loads the kernel, may fall inside the capture."""
    x = torch.zeros(shape, dtype=torch.bfloat16, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = es.einsum("ik,jk", x, x)
    x.copy_(integers(torch, *shape, dtype=x.dtype))
    graph.replay()
    assert torch.equal(result, (x.double() @ x.double().T).to(x.dtype))


def test_work_waits_for_the_callers_stream(torch, real_gpu):
    x = torch.zeros(64, 64, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        es.einsum("ij,jk", x.fill_(2), x)  # loading a kernel or growing the pool may wait
        torch.cuda._sleep(200_000_000)
        x.fill_(1)
        result = es.einsum("ij,jk", x, x)
        assert not torch.cuda.current_stream().query()
        assert (result == 64).all()


@pytest.mark.slow
def test_bench(torch, monkeypatch, capsys):
    from einsmith.bench import gpu_worker

    class InThisProcess:
        is_running = True

        def __init__(self, name, setting):
            self.worker = gpu_worker.GpuWorker(name, setting)

        def ask(self, method, *arguments, timeout):
            return getattr(self.worker, method)(*arguments)

        def close(self):
            pass

    monkeypatch.setattr(harness, "PeerProcess", InThisProcess)
    monkeypatch.setitem(harness._CALIBRATION_SIDE, True, 32)
    monkeypatch.setattr(gpu_worker, "_MOST_SETS", 2)
    monkeypatch.setattr(gpu_worker, "_COPY_BYTES", 4096)
    monkeypatch.setattr(gpu_worker, "DEVICE", torch.zeros(1).cuda().untyped_storage().device)
    cases = [Case("small", make_problem("abk,kc->cab", {"a": 5, "b": 6, "c": 7, "k": 8}))]
    cases.append(
        Case(
            "layer",
            read_problem("conv", {"c": 2, "m": 3, "h": 5, "r": 3}, "filter-grad", "channels-last"),
        )
    )
    report = harness.run_benchmark(cases, Setting("float32", 1, on_gpu=True), ["torch"], False)
    row, layer = report["cases"]
    assert row["correct"] is layer["correct"] is True
    assert row["speedup"] == row["peers"]["torch"]["seconds"] / row["seconds"]
    assert report["summary"]["compiled_speedup"] == pytest.approx(
        row["seconds"] / row["compiled_seconds"]
    )
    print_report(report)
    assert "over torch.einsum's" in capsys.readouterr().out
