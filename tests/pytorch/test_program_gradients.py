"""A compiled program is an operator of PyTorch's, with the derivatives of its formula."""

import copy
import io
from math import inf

import numpy as np
import pytest
from tensors import integers, torch

import einsmith as es

slow, F, close = pytest.mark.slow, torch.nn.functional, torch.testing.assert_close

ATTENTION = """
    s[i,j] = where(j <= i, sum(q[i,d] * k[j,d]) / 2, -inf)
    top[i] = max(s[i,j])
    e[i,j] = exp(s[i,j] - top[i])
    total[i] = sum(e[i,j])
    out[i,c] = sum(e[i,j] * v[j,c]) / total[i]
"""
INDEX = torch.tensor([2, 0, 2, 1])


def leaves(shapes, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    return {
        name: torch.randn(shape, dtype=dtype, generator=generator).requires_grad_()
        for name, shape in shapes.items()
    }


def case(text, sizes, shapes, formula, dtype="float64", **constants):
    return pytest.param(text, sizes, shapes, formula, dtype, constants, marks=slow, id=text[:30])


@pytest.mark.parametrize(
    ("text", "sizes", "shapes", "formula", "dtype", "constants"),
    [
        case(
            "y[i] = tanh(sum(a[i,k] * x[k]))",
            {"i": 2, "k": 3},
            {"a": (2, 3), "x": (3,)},
            lambda a, x: torch.tanh(a @ x),
        ),
        case(
            ATTENTION,
            {"i": 3, "j": 3, "d": 4, "c": 2},
            {"q": (3, 4), "k": (3, 4), "v": (3, 2)},
            lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
        ),
        case(
            "y[m,p] = gelu(sum(x[c,2*p+r-1] * w[m,c,r]) + b[m])",
            {"m": 2, "c": 2, "p": 3, "r": 3},
            {"x": (2, 6), "w": (2, 2, 3), "b": (2,)},
            lambda x, w, b: F.gelu(F.conv1d(x, w, b, stride=2, padding=1)),
        ),
        case(
            "y[e] = logsumexp(x[index[e],c] * w[(c+1) % 2])",
            {"e": 4, "c": 2},
            {"x": (3, 2), "w": (2,)},
            lambda x, w: (x[INDEX] * w.roll(-1)).logsumexp(1),
            index=INDEX,
        ),
        case(
            "y[i] = 0\ny[index[e]] -= silu(x[e])\ny[i] += y[i] ** 2",
            {"e": 4, "i": 3},
            {"x": (4,)},
            lambda x: (y := x.new_zeros(3).index_add(0, INDEX, -F.silu(x))) + y**2,
            index=INDEX,
        ),
        case(
            "y[i] = sum(exp(a[i,k]) * conj(x[k])) / abs(z[i])",
            {"i": 2, "k": 2},
            {"a": (2, 2), "x": (2,), "z": (2,)},
            lambda a, x, z: a.exp() @ x.conj() / z.abs(),
            "complex128",
        ),
    ],
)
def test_derivatives(text, sizes, shapes, formula, dtype, constants):
    kernel = es.compile(text, sizes, dtype=dtype, constants=constants, shapes=shapes)
    given = tuple(leaves(shapes, getattr(torch, dtype)).values())

    def ours(*tensors):
        return kernel(**dict(zip(shapes, tensors, strict=True)))

    results = ours(*given), formula(*given)
    close(*[(x, torch.autograd.grad(x, given, x.detach())) for x in results])
    assert torch.autograd.gradcheck(ours, given, check_forward_ad=True, check_undefined_grad=False)
    assert torch.autograd.gradgradcheck(ours, given, check_undefined_grad=False)


@slow
def test_corners_have_pytorchs_gradients():
    x = torch.tensor([0, 0, 1, 1, -2.0], dtype=torch.float64, requires_grad=True)
    text = "top[] = max(x[i])\ny[] = top[] + sum(abs(x[i]) + 3 * relu(x[i]) + 7 * min(x[i], 1))"
    theirs = x.amax() + (x.abs() + 3 * x.relu() + 7 * torch.minimum(x, torch.ones(()))).sum()
    close(*[torch.autograd.grad(y, x) for y in (es.compile(text, {"i": 5})(x=x), theirs)])


def test_the_branch_not_taken_gives_no_nan():
    x = torch.tensor([-1, 0, 4, -inf], dtype=torch.float64, requires_grad=True)
    es.compile("y[i] = where(x[i] > 0, sqrt(x[i]), 0)", {"i": 4})(x=x).sum().backward()
    assert x.grad.tolist() == [0, 0, 0.25, 0]


@slow
def test_several_outputs_absent_inputs_and_adding_in_place():
    text = "h[i] = a[i] * x[i] + b[i]\ntotal[i] += h[i] * total[i]"
    kernel = es.compile(text, {"i": 3}, outputs=["h", "total"])
    a, x, start = leaves({"a": 3, "x": 3, "start": 3}).values()
    h, total = kernel(a=a.float(), x=x, b=None, total=(given := start * 2))
    assert total is given
    theirs = 2 * start * (1 + a.float() * x)
    close(
        *[torch.autograd.grad(y.sum(), (a, x, start), retain_graph=True) for y in (total, theirs)]
    )
    assert torch.autograd.grad(h.sum(), (x, start), allow_unused=True)[0].equal(a.float().double())


def test_bad_calls_are_refused_as_they_are_without_gradients():
    kernel, (x,) = (
        es.compile("y[i] = 2 * x[i]", {"i": 3}, dtype="float32"),
        leaves({"x": 3}).values(),
    )
    with pytest.raises(TypeError, match="cannot hold"):
        kernel(x=x)
    with pytest.raises(ValueError, match="has extent 2"):
        kernel(x=x[:2].float())
    with pytest.raises(ValueError, match="cannot record"):
        kernel(x=x.float(), out=torch.empty(3))


@slow
def test_function_transforms():
    kernel = es.compile("y[e] = sin(x[index[e]]) * w[e]", {"e": 4}, shapes={"x": (3,)})
    x, w = leaves({"x": (5, 3), "w": 4}).values()

    def results(f):
        each = torch.vmap(torch.func.grad(lambda x, i: f(x, i).sum()), (1, 0))
        return each(x.T, INDEX.expand(5, 4)), torch.func.hessian(lambda x: f(x, INDEX))(x[0])

    close(results(lambda x, i: kernel(x=x, w=w, index=i)), results(lambda x, i: x[i].sin() * w))


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        text = "y[n,p] = sum(x[n,p+r] * w[r]) * scale[]"
        constants = {"scale": np.array(3.0)}
        self.kernel = es.compile(text, {"n": 2, "p": 3, "r": 2}, dynamic=True, constants=constants)
        self.w = torch.nn.Parameter(torch.tensor([1, -2.0], dtype=torch.float64))

    def forward(self, x):
        return self.kernel(x=x, w=self.w)

    def formula(self, x):
        return 3 * (x[:, :-1] * self.w[0] + x[:, 1:] * self.w[1])


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@slow
def test_torch_compile(backend):
    layer = copy.deepcopy(Layer())
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    for at, x in enumerate(integers((4, 7), (5, 9))):
        given = x.requires_grad_(), layer.w
        with torch.compiler.set_stance("fail_on_recompile" if at else "default"):
            results = compiled(x), layer.formula(x)
        close(*[(y, torch.autograd.grad(y, given, y.detach())) for y in results])


@pytest.mark.parametrize("strict", [False, True])
@slow
def test_export(strict):
    layer, (x, other), saved = Layer(), integers((4, 7), (6, 7)), io.BytesIO()
    shapes = ({0: torch.export.Dim("n")},)
    torch.export.save(torch.export.export(layer, (x,), dynamic_shapes=shapes, strict=strict), saved)
    loaded = torch.export.load(saved).module()
    results = loaded(other.requires_grad_()), layer.formula(other)
    close(*[(y, torch.autograd.grad(y.sum(), other)) for y in results])


def test_the_saved_text_of_format_1_runs_and_a_later_one_is_refused():
    import einsmith.pytorch.operators  # noqa: F401

    saved = (
        '{"format": 1, "text": "y[i] = 2 * x[i]", "dtype": "float32", "inputs": ["x"], "outputs": '
        '["y"], "indices": ["i"], "shifted": [], "precision": null, "fixes_shape": true}'
    )
    assert torch.ops.einsmith.program(saved, [3], [torch.ones(3)])[0].tolist() == [2, 2, 2]
    with pytest.raises(ValueError, match="upgrade einsmith"):
        torch.ops.einsmith.program(saved.replace("1", "2"), [3], [torch.ones(3)])
