"""Tensors for the tests of the PyTorch adapter."""

import pytest

torch = pytest.importorskip("torch")


def integers(*shapes, dtype=torch.float64):
    """Sums of their products are exact, so results can be compared exactly."""
    generator = torch.Generator().manual_seed(0)
    parts = [torch.randint(-2, 3, (2, *shape), generator=generator) for shape in shapes]
    return [(re + 1j * im if dtype.is_complex else re).to(dtype).clone() for re, im in parts]


def assert_same(ours, theirs):
    """Compares tensors, or collections of them, in shape, type and every value."""
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def with_gradients(function, inputs):
    """Returns the result, and the gradients of its squared norm."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    result = function(*leaves)
    return result, torch.autograd.grad(result, leaves, result.detach())


def operators_run(function):
    """Returns the names of the outermost operators that had real work."""
    with torch.profiler.profile() as profile:
        function()
    events = [x for x in profile.events() if x.name.startswith("einsmith::")]
    return [x.name for x in events if not any(y.name == x.name for y in x.cpu_children)]
