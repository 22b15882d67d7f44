"""Max pooling and batch norm under `accelerate`, with PyTorch itself as the reference."""

import random
from functools import partial

import pytest
from switching import taking_all

torch = pytest.importorskip("torch")
nn, functional = torch.nn, torch.nn.functional
TYPES = [torch.float32, pytest.param(torch.float64, marks=pytest.mark.slow)]
POOL, NORM = "torch max pooling", "torch batch norm"


@pytest.fixture(autouse=True)
def one_thread():
    """On a busy machine, each tiny call would wait for the other thread's turn."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def noise(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(sum(shape)))


def switched(function):
    """PyTorch runs the first call of each kind, so the second is the one to check."""
    with taking_all() as report:
        nn.Conv1d(1, 1, 1)(noise(1, 1, 4)).sum().backward()  # A network is training.
        function()
        return function(), report.taken


def with_two_derivatives(layer, x, *parameters):
    y = layer(x)
    first = torch.autograd.grad(y.sin().sum(), [x, *parameters], create_graph=True)
    return y, first, torch.autograd.grad(first[0].square().sum(), x)


@pytest.mark.parametrize("dtype", TYPES)
def test_max_pooling_has_pytorchs_ties_nans_and_zeros(dtype):
    draw = random.Random(0)
    for _ in range(80):
        rank = draw.choice((1, 2, 2, 3))
        window, stride, dilation = ([draw.randint(1, n) for _ in range(rank)] for n in (4, 3, 2))
        padding = [draw.randint(0, x // 2) for x in window]
        image = [
            draw.randint(0, 6) + (x - 1) * y + 1 for x, y in zip(window, dilation, strict=True)
        ]
        x = noise(*[2][: draw.randint(0, 1)], draw.randint(1, 11), *image, dtype=dtype).round()
        x[x == 2], x[x < 0] = torch.nan, -torch.inf
        pool = getattr(functional, f"max_pool{rank}d")
        call = partial(pool, x, window, stride, padding, dilation, draw.random() < 0.5, True)
        theirs, (ours, taken) = call(), switched(call)
        assert taken[POOL] == 1
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True, check_stride=True)
        assert torch.equal(ours[0].signbit(), theirs[0].signbit())


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("ceil_mode", [False, True])
def test_max_pooling_by_two_at_every_width(dtype, ceil_mode):
    for width in range(2, 70):
        x = noise(2, 3, 2 + width % 5, width, dtype=dtype).round()
        x[x == 2], x[x < 0] = torch.nan, -torch.inf
        call = partial(functional.max_pool2d, x, 2, ceil_mode=ceil_mode, return_indices=True)
        theirs, (ours, taken) = call(), switched(call)
        assert taken[POOL] == 1
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
        assert torch.equal(ours[0].signbit(), theirs[0].signbit())


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (partial(nn.BatchNorm2d, 3, momentum=None), (4, 3, 5, 7)),
        (partial(nn.BatchNorm3d, 9, affine=False), (2, 9, 1, 4, 4)),
        (partial(nn.BatchNorm1d, 2, eps=0.1, track_running_stats=False), (1, 2, 300)),
        (partial(nn.InstanceNorm1d, 3, affine=True, track_running_stats=True), (2, 3, 20)),
    ],
)
def test_batch_norm_with_its_derivatives_and_running_statistics(make, shape, dtype):
    x = (noise(*shape, dtype=dtype) + 5).requires_grad_()

    def trained():
        layer = make(dtype=dtype)
        for parameter in layer.parameters():
            parameter.data = noise(shape[1], dtype=dtype)
        layer(2 * x).relu_()
        derivatives = with_two_derivatives(layer, x, *layer.parameters())
        return derivatives, layer.eval()(x), layer.state_dict()

    theirs, (ours, taken) = trained(), switched(trained)
    assert taken[NORM] >= 3
    error = 1e-4 if dtype is torch.float32 else 1e-11
    torch.testing.assert_close(ours, theirs, check_stride=True, atol=error, rtol=error)


@pytest.mark.parametrize("dtype", TYPES)
def test_batch_norm_of_awkward_channels(dtype):
    x = noise(8, 7, 50, dtype=dtype)
    x[0, 0, 0], x[3, 1, 49], x[2, 2, 5], x[0, 3, 0] = torch.inf, -torch.inf, torch.nan, 1e6
    x[:, 4], x[:, 5] = 0.3, x[:, 5] + 1e5

    def statistics(x):
        means, variances = x.new_zeros(7), x.new_ones(7)
        y, *saved = torch.native_batch_norm(x, None, None, means, variances, True, 0.1, 1e-5)
        return y[:, [0, 1, 2, 3, 6]].double(), [
            each.double() for each in (*saved, means, variances)
        ]

    ours, taken = switched(partial(statistics, x))
    assert taken[NORM] == 1
    error = 1000 * torch.finfo(dtype).eps if dtype is torch.float64 else 1e-6
    torch.testing.assert_close(ours, statistics(x.double()), equal_nan=True, rtol=error, atol=error)


def test_threads_share_the_work():
    def call():
        y = functional.batch_norm(noise(3, 21, 18, 18), None, None, training=True)
        return y, functional.max_pool2d(y, 2)

    theirs = call()
    torch.set_num_threads(2)
    ours, taken = switched(call)
    assert taken[POOL] == taken[NORM] == 1
    torch.testing.assert_close(ours, theirs)


def test_max_pooling_has_its_derivatives():
    call = partial(with_two_derivatives, nn.MaxPool2d(3, 2, 1), noise(2, 3, 9, 8).requires_grad_())
    ours, taken = switched(call)
    assert taken[POOL] == 1
    torch.testing.assert_close(ours, call(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.contiguous(memory_format=torch.channels_last),
        lambda x: x[..., ::2],
        lambda x: x.bfloat16(),
    ],
)
def test_other_layouts_and_types_stay(change):
    def call():
        x = change(noise(2, 4, 6, 6))
        return functional.max_pool2d(x, 2), functional.batch_norm(x, None, None, training=True)

    ours, taken = switched(call)
    assert not {POOL, NORM} & taken.keys()
    torch.testing.assert_close(ours, call(), rtol=0, atol=0, check_stride=True)


def test_strided_running_statistics_are_updated():
    def call():
        running = torch.ones(4, 2)
        functional.batch_norm(noise(2, 4, 6, 6), *running.T, training=True)
        return running

    torch.testing.assert_close(switched(call)[0], call())


@pytest.mark.parametrize(
    "call",
    [
        lambda x: functional.max_pool2d(x, 7),
        lambda x: functional.max_pool2d(x, 2, padding=2),
        lambda x: functional.max_pool2d(x, (2, 2, 2)),
        lambda x: functional.batch_norm(x, None, None, torch.ones(3), training=True),
        lambda x: functional.batch_norm(x, None, None, torch.ones(4).double(), training=True),
    ],
)
def test_errors_are_pytorchs_own(call):
    def message():
        with pytest.raises(RuntimeError) as caught:
            call(noise(2, 4, 6, 6))
        return str(caught.value)

    assert switched(message)[0] == message()
