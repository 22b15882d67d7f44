"""`accelerate` on PyTorch, with PyTorch itself as the reference."""

import pytest
from switching import taking_all

import einsmith as es

torch = pytest.importorskip("torch")
nn = torch.nn


def values(*shape):
    return torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(sum(shape))).float()


def with_gradients(function, tensors):
    result = function()
    return [result, *torch.autograd.grad(result, tensors, values(*result.shape))]


@pytest.mark.parametrize(
    ("make", "shape", "memory_format"),
    [
        (lambda: nn.Conv2d(4, 6, 3, padding=1), (2, 4, 6, 5), torch.contiguous_format),
        (lambda: nn.Conv2d(4, 6, (5, 4), bias=False), (2, 4, 5, 4), torch.channels_last),
        (lambda: nn.Conv1d(4, 6, 3, 2, dilation=2, groups=2), (4, 11), torch.contiguous_format),
        (lambda: nn.ConvTranspose2d(4, 6, 3, 2, 1, 1), (2, 4, 3, 3), torch.contiguous_format),
    ],
)
def test_convolutions_and_their_gradients(make, shape, memory_format):
    torch.manual_seed(0)
    layer, x = make(), values(*shape).to(memory_format=memory_format).requires_grad_()
    step = (lambda: layer(x)), [x, *layer.parameters()]
    theirs = with_gradients(*step)
    with taking_all() as report:
        with_gradients(*step)
        planned, ours = with_gradients(*step), with_gradients(*step)
    assert report.taken == {"torch convolution": 2, "torch convolution, backward": 4}
    torch.testing.assert_close(ours, planned, check_stride=True, atol=0, rtol=0)
    assert ours[0].grad_fn.name() == theirs[0].grad_fn.name()
    torch.testing.assert_close(ours, theirs, check_stride=True, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: torch.einsum("abc,cbd->da", a, b),
        lambda a, b: torch.einsum("...c,cbd", [a, b]),
        lambda a, b: torch.einsum(a, [0, 1, 2], b, [2, 1, 3], [3, 1, 0]),
        lambda a, b: torch.einsum("abc,cbd,aef->fde", a, b, a),
        lambda a, b: torch.tensordot(a, b, dims=([1, 2], [1, 0])),
    ],
)
def test_contractions_and_their_gradients(function):
    tensors = [values(3, 4, 5).requires_grad_(), values(5, 4, 6).requires_grad_()]
    theirs = with_gradients(lambda: function(*tensors), tensors)
    with taking_all() as report:
        ours = with_gradients(lambda: function(*tensors), tensors)
    assert sum(report.taken.values()) == 1
    assert ours[0].stride() == theirs[0].stride()
    torch.testing.assert_close(ours, theirs)


def test_fast_methods_need_every_blocks_consent():
    x, w = values(1, 32, 24, 24), values(32, 32, 3, 3)
    exact = torch.conv2d(x, w)
    with taking_all(precision="fast"):
        torch.conv2d(x, w)
        with es.accelerate():
            assert torch.equal(torch.conv2d(x, w), exact)
        assert 0 < (torch.conv2d(x, w) - exact).abs().max() < 0.1
    with pytest.raises(ValueError, match="None or 'fast'"), es.accelerate(precision="tf32"):
        pass


def test_a_repeated_convolution_reads_each_calls_tensors_and_is_profiled():
    x, w = values(4, 2, 4, 6, 5), values(4, 6, 4, 3, 3)
    pairs = [*zip(x, w, strict=True), (torch._neg_view(x[1]), w[2])]
    theirs = [torch.conv2d(*pair) for pair in pairs]
    with taking_all():
        ours = [torch.conv2d(*pair) for pair in pairs]
        with es.profile() as profile:
            torch.conv2d(*pairs[0])
    torch.testing.assert_close(ours, theirs)
    assert "conv" in str(profile)


def test_an_operand_may_change_before_the_backward_pass():
    def gradient():
        x, w = values(3, 4, 5), values(4, 4).requires_grad_()
        x += torch.einsum("abc,bd->adc", x, w)
        return torch.autograd.grad(x.sum(), w)

    theirs = gradient()
    with taking_all() as report:
        torch.testing.assert_close(gradient(), theirs)
    assert report.taken


@pytest.mark.slow
def test_a_checkpoint_may_recompute_inside_the_block():
    from torch.utils.checkpoint import checkpoint

    tensors = [values(3, 4, 5).requires_grad_(), values(4, 4).requires_grad_()]
    theirs = torch.autograd.grad(torch.einsum("abc,bd", *tensors).sum(), tensors)
    result = checkpoint(torch.einsum, "abc,bd", *tensors, use_reentrant=False)
    with taking_all():
        torch.testing.assert_close(torch.autograd.grad(result.sum(), tensors), theirs)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "error::torch.jit.TracerWarning")
def test_a_trace_records_pytorchs_own_convolution():
    x, w = values(2, 4, 6, 5), values(3, 4, 3, 3)
    with taking_all():
        traced = torch.jit.trace(lambda x: torch.conv2d(x, w), x, check_trace=False)
    assert torch.equal(traced(2 * x), torch.conv2d(2 * x, w))


class Subclass(torch.Tensor):
    pass


def test_what_we_cannot_match_stays():
    a, image = values(3, 3), values(1, 3, 4, 4)
    with taking_all() as report:
        for _ in range(2):
            assert type(torch.einsum("ij,jk", a.as_subclass(Subclass), a)) is Subclass
            assert torch.einsum("ij,jk", a.to("meta"), a.to("meta")).is_meta
            assert torch.einsum("ij->ji", a).data_ptr() == a.data_ptr()
            with torch.autocast("cpu", torch.bfloat16):
                assert torch.einsum("ij,jk", a, a).dtype == torch.bfloat16
                assert torch.conv2d(image, image).dtype == torch.bfloat16
            with pytest.raises(RuntimeError, match="expected"):
                torch.einsum("ij,jk", a, a.double())
            with pytest.raises(RuntimeError, match="channels"):
                torch.conv2d(image, image[:, :2])
    assert not report.taken


def test_transforms_still_work():
    x, w = values(3, 2, 5, 5), values(4, 2, 3, 3)

    def loss(w, image):
        y = nn.functional.conv2d(image, w)
        return torch.tensordot(y, y, dims=3)

    per_image = torch.vmap(torch.func.grad(loss), (None, 0))
    theirs = per_image(w, x), torch.func.jvp(loss, (w, x[0]), (w, x[1]))
    with taking_all() as report:
        for _ in range(2):
            ours = per_image(w, x), torch.func.jvp(loss, (w, x[0]), (w, x[1]))
            torch.testing.assert_close(ours, theirs)
    assert report.taken


def test_pytorchs_threads_hold_and_leaving_restores():
    x, threads, ours = values(2, 4, 6, 5), torch.get_num_threads(), es.get_num_threads()
    torch.set_num_threads(1)
    try:
        with taking_all():
            torch.conv2d(x, x)
            assert es.get_num_threads() == 1
    finally:
        torch.set_num_threads(threads)
    assert es.get_num_threads() == ours
    assert not torch._C._dispatch_has_kernel_for_dispatch_key("aten::convolution", "CPU")


@pytest.mark.slow
def test_torch_compile_sees_pytorchs_own_operators():
    def function(x, w):
        return torch.einsum("nchw,nchw->n", *[torch.conv2d(x, w)] * 2)

    x, w = values(3, 2, 5, 5), values(4, 2, 3, 3)
    theirs = function(x, w)
    with taking_all():
        compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
        for _ in range(3):
            torch.testing.assert_close(compiled(x, w), theirs)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["einsum", "tensordot"]
    + [f"nn.functional.conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)],
)
def test_pytorchs_own_samples(name):
    pytest.importorskip("expecttest")
    from torch.testing._internal.common_methods_invocations import op_db

    (operator,) = [x for x in op_db if x.name == name]

    def results(sample):
        result = operator(sample.input, *sample.args, **sample.kwargs)
        given = torch.utils._pytree.tree_leaves((sample.input, sample.args))
        tensors = [x for x in given if torch.is_tensor(x) and x.requires_grad]
        first = torch.autograd.grad(result.square().sum(), tensors, create_graph=True)
        return result, first, torch.autograd.grad(first[0].square().sum(), tensors)

    taken = 0
    for sample in operator.sample_inputs("cpu", torch.float64, requires_grad=True):
        theirs = results(sample)
        with taking_all() as report:
            for _ in range(2):
                torch.testing.assert_close(ours := results(sample), theirs, rtol=1e-9, atol=1e-3)
        assert ours[0].is_contiguous() == theirs[0].is_contiguous()
        taken += sum(report.taken.values())
    assert taken
    for bad in operator.error_inputs("cpu") if operator.error_inputs_func else ():
        with taking_all(), pytest.raises(bad.error_type, match=bad.error_regex):
            operator(bad.sample_input.input, *bad.sample_input.args, **bad.sample_input.kwargs)
