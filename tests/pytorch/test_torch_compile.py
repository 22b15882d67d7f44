"""`torch.compile` takes each function whole, and gives what PyTorch's own operators give."""

from functools import partial
from pathlib import Path

import numpy as np
import opt_einsum
import pytest
from support import run_python
from tensors import assert_same, integers, torch, with_gradients

import einsmith as es
from einsmith import einsum
from einsmith.runtime import plan_cache

functional, slow = torch.nn.functional, pytest.mark.slow
backends = pytest.mark.parametrize("backend", ["aot_eager", "inductor"])


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    # Otherwise extents that happen to be equal at first are taken for one.
    with torch.fx.experimental._config.patch(use_duck_shape=False):
        yield


def whole(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


# Each has our function, PyTorch's, and the shapes for a size `n`.
CASES = {
    "matrices": (
        lambda a, b: einsum("ik,kj->ji", a * 2, b) + 1,
        lambda a, b: (a * 2 @ b).T + 1,
        lambda n: [(n, n + 1), (n + 1, n + 2)],
    ),
    "four operands": (
        lambda *x: es.einsum("ab,bc,cd,de->ea", *x),
        partial(torch.einsum, "ab,bc,cd,de->ea"),
        lambda n: [(n, 2), (2, n + 1), (n + 1, 9), (9, 3 * n)],
    ),
    "sublists": (
        lambda a, b: es.einsum(a, [..., 70, 1], b, (..., 1), [70, ...]),
        partial(torch.einsum, "...ij,...j->i..."),
        lambda n: [(n, 1, 2, n + 1), (9, n + 1)],
    ),
    "diagonal": (
        lambda a, b: es.einsum("iij,xj->i", a, b) * es.einsum("iij->ji", a),
        lambda a, b: torch.einsum("iij,xj->i", a, b) * torch.einsum("iij->ji", a),
        lambda n: [(n, n, 2), (n + 1, 2)],
    ),
    "options": (
        lambda a, b: es.contract(
            "ik,kj,kj->ij",
            a,
            b,
            b,
            alpha=-0.5,
            conj=[1, 0, 0],
            order="F",
            dtype=np.float64,
            optimize=["einsum_path", (0, 1), (0, 1)],
            precision="tf32",
        ),
        lambda a, b: -0.5 * a @ (b * b),
        lambda n: [(n, 2), (2, n + 1)],
    ),
    "alpha from a shape": (
        lambda a, b: es.contract("ik,jk", a, b, alpha=a.shape[1] / 2, dtype=torch.float64),
        lambda a, b: a @ b.T * (a.shape[1] / 2),
        lambda n: [(2, n), (9, n)],
    ),
    "tensordot and transpose": (
        lambda a, b: (
            es.transpose(es.tensordot(a, b, ([0, 2], [1, 0])), (1, 0)) + es.tensordot(a, a, 3)
        ),
        lambda a, b: torch.tensordot(a, b, ([0, 2], [1, 0])).T + (a * a).sum(),
        lambda n: [(n, 2, n + 1), (n + 1, n, 9)],
    ),
    "conv": (
        lambda x, w, b: es.conv(x, w, b, stride=(2, 1), padding=1, groups=2).relu(),
        lambda x, w, b: functional.conv2d(x, w, b, (2, 1), 1, groups=2).relu(),
        lambda n: [(n, 4, n + 5, 2 * n), (6, 2, 3, 2), (6,)],
    ),
    "channels last": (
        lambda x, w: es.conv(es.conv(last(x), w, padding="same").relu(), last(w)).flatten(1),
        lambda x, w: functional.conv2d(functional.conv2d(x, w, padding=1).relu(), w).flatten(1),
        lambda n: [(n, 2, n + 5, 2 * n), (2, 2, 3, 3)],
    ),
    "conv_transpose with no batch": (
        lambda x, w, b: es.conv_transpose(x, w, b, 2, 1, 1, dilation=2, flip=True) * 2,
        lambda x, w, b: functional.conv_transpose1d(x, w.flip(2), b, 2, 1, 1, dilation=2) * 2,
        lambda n: [(2, n), (2, 7, 3), (7,)],
    ),
    "vmap": (
        torch.vmap(lambda x, w: es.einsum("mp,mcr->p", es.conv(x, w), w), (1, 0)),
        torch.vmap(lambda x, w: torch.einsum("mp,mcr->p", functional.conv1d(x, w), w), (1, 0)),
        lambda n: [(2, 8, n + 9), (8, 7, 2, 3)],
    ),
}


def test_a_layer_compiles_whole():
    def layer(conv, einsum, x, w):
        return einsum("nmpq,mcrs->nc", conv(last(x), w, stride=2).relu(), w)

    inputs = integers((2, 3, 7, 6), (4, 3, 3, 2))
    ours = with_gradients(partial(whole(layer), es.conv, es.einsum), inputs)
    assert_same(ours, with_gradients(partial(layer, functional.conv2d, torch.einsum), inputs))


@slow
@backends
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("ours", "theirs", "shapes"), CASES.values(), ids=CASES)
def test_cases(ours, theirs, shapes, dynamic, backend):
    compiled, inputs = whole(ours, backend, dynamic=dynamic), integers(*shapes(4))
    assert_same(compiled(*inputs), theirs(*inputs))
    assert_same(with_gradients(compiled, inputs), with_gradients(theirs, inputs))
    with torch.compiler.set_stance("fail_on_recompile"):
        for n in (5, 12) if dynamic else ():
            inputs = integers(*shapes(n))
            assert_same(compiled(*inputs), theirs(*inputs))
            assert_same(with_gradients(compiled, inputs), with_gradients(theirs, inputs))


@slow
@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_extents_that_become_0_or_1(backend):
    def ours(a, b, x, w):
        return es.einsum("bij,bj->bi", a, b), es.conv(x, w, stride=2, padding="same")

    compiled = whole(ours, backend, dynamic=True)
    for n, m, size in (5, 5, 8), (5, 5, 9), (5, 1, 9), (1, 1, 1), (0, 0, 4):
        inputs = integers((n, 2, 3), (m, 3), (n, 2, size), (4, 2, 3))
        assert_same(compiled(*inputs), ours(*inputs))


@slow
@backends
def test_extents_that_depend_on_data(backend):
    def ours(x, w):
        kept = x[x[:, 0, 0] > 0]
        return es.einsum("nmp,nci->mc", es.conv(kept, w), kept)

    # In PyTorch 2.6, `fullgraph` does not imply this.
    capturing = torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
    inputs, compiled = integers((9, 2, 5), (4, 2, 3)), capturing(whole(ours, backend))
    assert_same(with_gradients(compiled, inputs), with_gradients(ours, inputs))
    for count in 0, 1:
        inputs[0][:, 0, 0] = torch.arange(9) < count
        assert_same(with_gradients(compiled, inputs), with_gradients(ours, inputs))


@slow
@backends
def test_out_and_scales_that_vary(backend):
    def ours(a, c, alpha, beta):
        return es.contract("ik,jk", a, a, alpha=alpha, beta=beta, out=c)

    compiled, (a, c) = whole(ours, backend), integers((3, 4), (3, 3))
    for alpha, beta in (2.0, 0.5), (3.0, 0.25), (4.0, 2.0), (1.0, 0.0), (torch.tensor(0.5), 3):
        expected = alpha * a @ a.T + beta * c
        c = c if beta else c * torch.nan
        assert compiled(a, c, alpha, beta) is c
        assert_same(c, expected)


@slow
@backends
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.complex64, torch.int32])
def test_types(backend, dtype):
    def ours(a, b):
        return es.contract("ij,jk,k", a, b, b[0].conj(), conj=(True, False, False))

    a, b = integers((2, 3), (3, 2), dtype=dtype)
    assert_same(whole(ours, backend)(a, b), a.conj() @ b @ b[0].conj())


@slow
@backends
def test_operands_that_are_not_tensors(backend):
    def ours(a, b):
        return es.einsum("ij,j,i,->i", a, b + 1, [1, 2], 0.5, dtype="float64")

    (a,), b = integers((2, 3)), np.arange(3.0)
    assert_same(whole(ours, backend)(a, b), ours(a, b))


@slow
@backends
def test_autocast(backend):
    def ours(x, w):
        return es.einsum("nmp,mcr->nc", es.conv(x, w), w)

    inputs = integers((2, 2, 4), (2, 2, 2), dtype=torch.float32)
    lowered = torch.autocast("cpu")(ours)
    expected, compiled = with_gradients(lowered, inputs), whole(ours, backend)
    assert expected[0].dtype == torch.bfloat16
    assert compiled(*inputs).dtype == torch.float32
    assert_same(with_gradients(torch.autocast("cpu")(compiled), inputs), expected)
    assert_same(with_gradients(whole(lowered, backend), inputs), expected)


@slow
@backends
def test_transforms_inside(backend):
    def loss(w, x):
        return es.einsum("mp,mp", y := es.conv(x, w), y)

    def per_sample(w, x):
        return torch.vmap(torch.func.grad(loss), (None, 0))(w, x)

    def pushed(w, x):
        return torch.func.jvp(lambda w: loss(w, x[0]), (w,), (w + 1,))

    def dual(w, x):
        forward = torch.autograd.forward_ad
        with forward.dual_level():
            return tuple(forward.unpack_dual(loss(forward.make_dual(w, w + 1), x[0])))

    inputs = integers((4, 2, 3), (5, 2, 6))
    for function in per_sample, pushed, dual:
        assert_same(whole(function, backend)(*inputs), function(*inputs))


@slow
@pytest.mark.parametrize(
    ("start", "prefix", "backend"),
    [
        ("import einsmith as es", "es.", "inductor"),
        ("from einsmith import conv, einsum", "", "aot_eager"),
        ("import einsmith", "einsmith.", "eager"),
    ],
)
@pytest.mark.parametrize("is_local", [False, True])
def test_the_first_use_is_inside(start, prefix, backend, is_local):
    run_python(
        f"""
        {"" if is_local else start}
        import torch

        @torch.compile(fullgraph=True, backend="{backend}")
        def layer(x, w):
            {start if is_local else ""}
            return {prefix}einsum("nmp,mcr->", {prefix}conv(x, w), w)

        x, w = torch.ones(2, 3, 5), torch.ones(4, 3, 2, requires_grad=True)
        layer(x, w).backward()
        assert (w.grad == 96).all()
        with torch.compiler.set_stance("fail_on_recompile"):
            assert layer(x, w) == 1152
    """,
        timeout=600,
    )


@slow
def test_what_cannot_enter_a_graph_runs_beside_it():
    kernel = es.compile("ik,kj", {"i": 20, "k": 20, "j": 20})
    program = es.compile("y[i] = sum(a[i,k] * a[i,k])", {"i": 20, "k": 20})
    filters = np.ones((20, 20, 1))

    def ours(a, b):
        searched = es.einsum("ij,jk,kl", a, a, a, optimize=opt_einsum.DynamicProgramming())
        plain = es.einsum("ij,jk,kl", b, b, b) + es.conv(b, filters) + kernel(b, b) + program(a=b)
        return searched + torch.from_numpy(plain)

    graphs = []
    compiled = torch.compile(ours, backend=lambda graph, _: graphs.append(graph.code) or graph)
    for scale in 1, 2:
        a, b = integers((20, 20), (20, 20))
        assert_same(compiled(a * scale, b.numpy()), ours(a * scale, b.numpy()))
    assert [x for x in graphs if "add" not in x] == [], "only the caller's own work is compiled"


@slow
def test_a_compiled_function_calls_backward_on_an_eager_result():
    (x,) = integers((2, 3, 9))
    loss = es.einsum("nmp,mcr->", es.conv(x.requires_grad_(), x), x)
    (expected,) = torch.autograd.grad(loss, x, retain_graph=True)
    torch.compile(lambda: loss.backward(), backend="aot_eager")()
    assert_same(x.grad, expected)


@pytest.mark.parametrize("is_kernel", [False, True])
@pytest.mark.parametrize("size", [3, pytest.param(30, marks=slow)])
def test_two_numpy_arrays_in_a_compiled_function(size, is_kernel):
    kernel = es.compile("ij,jk", dict.fromkeys("ijk", size))
    product = kernel if is_kernel else lambda *x: es.einsum("ij,jk", *x)
    compiled = torch.compile(lambda b: product(b, b) + 1, backend="eager")
    b = integers((size, size))[0].numpy()
    square = integers((20, 20))[0].numpy()
    es.einsum("ij,jk", square, square)  # This loads the small kernel.
    plan_cache.clear()
    for view in b, b + 1, b.T:
        assert (compiled(view) == view @ view + 1).all()


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_jit_trace_records_the_call_and_not_its_result():
    def ours(x, w):
        return es.einsum("nmp,mcr->nc", es.conv_transpose(x, w), w)

    x, w, other = integers((2, 3, 5), (3, 3, 2), (2, 3, 5))
    recorded = torch.jit.trace(ours, (x, w), check_trace=False)
    assert_same(recorded(other, w), ours(other, w))
    with pytest.raises(RuntimeError, match="recorded for other shapes"):
        recorded(other[..., :3], w)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_jit_trace_never_pads_for_another_size():
    def ours(x, w):
        return es.conv(x, w, stride=2, padding="same")

    x, w, longer = integers((1, 1, 7), (1, 1, 3), (1, 1, 8))
    recorded = torch.jit.trace(ours, (x, w), check_trace=False)
    assert_same(recorded(x + 1, w), ours(x + 1, w))
    with pytest.raises(RuntimeError, match="sum exactly to 8"):
        recorded(longer, w)


@slow
def test_flops_are_counted_from_the_first_call():
    run_python("""
        import torch, einsmith as es
        from torch.nn import functional
        from torch.utils.flop_counter import FlopCounterMode

        def count(conv, conv_transpose, einsum):
            x, w = (torch.ones(*s, requires_grad=True) for s in ((2, 3, 9), (4, 3, 2)))
            with FlopCounterMode(display=False) as counter:
                y = conv_transpose(conv(x, w, stride=2), w)
                einsum("ncp,mcr->npm", y, w).sum().backward()
            return counter.get_total_flops()

        expected = count(functional.conv1d, functional.conv_transpose1d, torch.einsum)
        for _ in range(2):
            assert count(es.conv, es.conv_transpose, es.einsum) == expected > 0
    """)


@slow
def test_bad_shapes_get_their_usual_message():
    with pytest.raises(Exception, match="index 'j' has extent 3 on operand 0"):
        whole(lambda a: es.einsum("ij,jk", a, a), dynamic=True)(torch.ones(2, 3))
    with pytest.raises(Exception, match="x has 3 channels"):
        whole(es.conv)(torch.ones(1, 3, 4), torch.ones(1, 2, 2))


@slow
@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    class Layer(torch.nn.Module):
        def forward(self, x, w):
            return es.einsum("nmp,mcr->nc", es.conv(x, w, padding=1), w)

    shapes = ({0: torch.export.Dim("batch"), 2: torch.export.Dim("length", min=4)}, None)
    inputs = tuple(integers((5, 2, 6), (4, 2, 3)))
    exported = torch.export.export(Layer(), inputs, dynamic_shapes=shapes, strict=strict).module()
    inputs = integers((7, 2, 9), (4, 2, 3))
    assert_same(with_gradients(exported, inputs), with_gradients(Layer(), inputs))
    exported = torch.export.export(Layer(), tuple(inputs), strict=strict).module()
    inputs = integers((2, 7, 2, 9), (2, 4, 2, 3))
    assert_same(torch.vmap(exported)(*inputs), torch.vmap(Layer())(*inputs))


def test_saved_programs_keep_their_operators():
    """A saved program names them and their arguments, so a change needs a new overload."""
    import einsmith.pytorch.operators  # noqa: F401

    x, w = integers((2, 3, 5), (4, 3, 2))
    product = torch.ops.einsmith.product.default(
        first=x, second=w, subscripts="abc,dbe->ad", dtype=x.dtype, tf32=False
    )
    assert_same(product, torch.einsum("abc,dbe->ad", x, w))
    window = {"stride": [2], "dilation": [1], "before": [1], "after": [1], "groups": 1}
    flags = {"flip": False, "channels_last": False, "tf32": False}
    convolved = torch.ops.einsmith.convolve.default(
        first=x, second=w, bias=None, which="forward", shape=[2, 4, 3], **window, **flags
    )
    assert_same(convolved, functional.conv1d(x, w, stride=2, padding=1))


@slow
def test_another_process_loads_a_saved_program(tmp_path):
    class Layer(torch.nn.Module):
        def forward(self, x):
            return es.einsum("nmp,mcr->", es.conv(x, x), x)

    path = str(tmp_path / "layer.pt2")
    torch.export.save(torch.export.export(Layer(), (torch.ones(2, 3, 5),)), path)
    run_python(f"""
        import torch, einsmith.pytorch.operators
        assert torch.export.load({path!r}).module()(torch.ones(2, 3, 5)) == 900
    """)


def calls_of(function):
    """Each of our operators that it runs, with its arguments."""
    calls = []

    class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), named=None):
            if operator.namespace == "einsmith":
                calls.append((operator, arguments))
            return operator(*arguments, **named or {})

    with Recorder():
        function()
    return calls


@slow
@pytest.mark.parametrize(("ours", "theirs", "shapes"), CASES.values(), ids=CASES)
def test_opcheck(ours, theirs, shapes):
    calls = calls_of(lambda: with_gradients(ours, integers(*shapes(4))))
    assert calls
    for operator, arguments in calls:
        leaves = [x.detach().requires_grad_() if torch.is_tensor(x) else x for x in arguments]
        torch.library.opcheck(operator, tuple(leaves))


@pytest.mark.parametrize("arrange", [torch.clone, last])
@pytest.mark.parametrize(
    "shapes",
    [
        [(2, 4, 5, 6), (6, 2, 3, 2)],
        [(1, 4, 5, 1), (2, 2, 1, 1)],
        [(2, 2, 5), (4, 1, 2)],
        [(2, 4, 3, 4, 3), (4, 2, 2, 2, 3)],
        [(0, 4, 5), (2, 2, 2)],
    ],
)
def test_fake_kernels_give_the_true_strides(shapes, arrange):
    x, w = integers(*shapes)
    calls = calls_of(lambda: with_gradients(partial(es.conv, groups=2), (arrange(x), w)))
    assert len(calls) == 3
    for operator, arguments in calls:
        real = operator(*arguments)
        fake = operator(*[x.to("meta") if torch.is_tensor(x) else x for x in arguments])
        assert fake.shape == real.shape
        steps = zip(real.shape, real.stride(), fake.stride(), strict=True)
        assert all(ours == told for n, ours, told in steps if n > 1 and real.numel())


@slow
def test_the_example_trains_to_the_same_loss():
    example = Path(__file__).parents[2] / "examples/train_network.py"
    done = run_python(f"import runpy; runpy.run_path({str(example)!r}, run_name='__main__')", 900)
    rows = [line.split()[-2:] for line in done.stdout.splitlines()[1:]]
    (first, reference), *others = [map(float, row) for row in rows]
    assert reference < first / 2
    assert [end for _, end in others] == pytest.approx([reference] * 2, rel=1e-3)
