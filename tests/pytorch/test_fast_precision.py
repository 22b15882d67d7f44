"""`precision="fast"` through PyTorch's operators."""

import pytest

import einsmith as es

torch = pytest.importorskip("torch")


def test_the_gradients_take_winograds_method_too():
    torch.manual_seed(0)
    x, w = (torch.randn(n, 64, side, side, requires_grad=True) for n, side in ((2, 28), (64, 3)))
    with es.profile() as profile:
        y = es.conv(x, w, padding=1, precision="fast")
        got = y, *torch.autograd.grad(y, (x, w), y.detach())
    assert ["winograd" in row["route"] for row in profile.data["contractions"]] == [True] * 3
    y = torch.conv2d(x.double(), w.double(), padding=1)
    for ours, theirs in zip(got, (y, *torch.autograd.grad(y, (x, w), y.detach())), strict=True):
        assert (ours - theirs).abs().max() < 1e-4 * theirs.abs().max()


@pytest.mark.slow
def test_a_traced_graph_names_the_precision():
    from torch.fx.experimental.proxy_tensor import make_fx

    def both(x, w):
        return es.einsum("ncp,ncq->pq", es.conv(x, w, precision="fast"), x, precision="fast")

    x, w = torch.ones(2, 3, 5), torch.ones(3, 3, 2)
    graph = make_fx(both)(x, w)
    assert "einsmith.convolve_in" in graph.code
    assert "einsmith.product_in" in graph.code
    assert graph.code.count("'fast'") == 2
    assert (graph(x, w) == 36).all()
