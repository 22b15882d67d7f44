"""`jit`, `grad` and `vmap` against JAX's own `einsum` and convolution."""

import subprocess
import sys
import threading
from functools import partial

import numpy as np
import pytest
from support import random_pair

import einsmith as es

jax = pytest.importorskip("jax")
jnp = jax.numpy

CHOSEN = [
    ("ab,bc,cd,d->a", [(5, 6), (6, 7), (7, 4), (4,)]),
    ("iij,jk->k", [(4, 4, 5), (5, 3)]),
    ("...ij,...j->...i", [(3, 1, 4, 5), (2, 5)]),
    ("ij->", [(4, 5)]),
    ("ij,jk->ik", [(3, 0), (0, 2)]),
]
LAYERS = [
    {"stride": 2, "padding": 1, "groups": 2},
    pytest.param({"stride": 1, "padding": 2, "dilation": 2, "groups": 1}, marks=pytest.mark.slow),
]


def draw(rng, shape, dtype="float32"):
    real, imaginary = rng.integers(-2, 3, (2, *shape))
    return jnp.asarray(real + 1j * imaginary if "complex" in dtype else real, dtype)


def assert_same(ours, theirs):
    for x, y in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        np.testing.assert_array_equal(x, y)


def everything(function, operands, axes):
    """Returns the value, each gradient, and the same for a stack of operands."""

    def with_gradients(*given):
        value, back = jax.vjp(function, *given)
        return value, back(value % 3 if value.dtype.kind == "f" else jnp.full_like(value, 1 + 2j))

    stacks = [
        x if at is None else jnp.stack([x, -x, x], at) for x, at in zip(operands, axes, strict=True)
    ]
    return function(*operands), with_gradients(*operands), jax.vmap(with_gradients, axes)(*stacks)


@pytest.mark.parametrize(
    ("dtypes", "count"),
    [
        (["float32"], 0),
        pytest.param(["float32"], 40, marks=pytest.mark.slow),
        pytest.param(["complex64", "float32"], 10, marks=pytest.mark.slow),
    ],
)
@pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")
def test_contractions(dtypes, count):
    rng = np.random.default_rng(0)
    for text, shapes in CHOSEN[: 2 + count] + [random_pair(rng, 20_000) for _ in range(count)]:
        operands = [draw(rng, x, dtypes[at % len(dtypes)]) for at, x in enumerate(shapes)]
        axes = [None if rng.random() < 0.4 else int(rng.integers(len(x) + 1)) for x in shapes]
        axes[-1] = 0 if set(axes) == {None} else axes[-1]
        ours, theirs = (partial(everything, partial(x.einsum, text), axes=axes) for x in (es, jnp))
        assert_same(jax.jit(ours)(operands), jax.jit(theirs)(operands))


def plain_conv(x, w, bias, stride, padding, groups, dilation=1):
    options = {"rhs_dilation": (dilation,) * 2, "feature_group_count": groups}
    y = jax.lax.conv_general_dilated(x, w, (stride,) * 2, [(padding,) * 2] * 2, **options)
    return y + bias[:, None, None]


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize(
    "axes",
    [
        (0, 1, None),
        *(
            pytest.param(x, marks=pytest.mark.slow)
            for x in [(2, None, 0), (None, 0, 1), (None, None, 0)]
        ),
    ],
)
def test_convolutions(layer, axes):
    rng = np.random.default_rng(1)
    operands = [draw(rng, x) for x in ((2, 4, 7, 6), (6, 4 // layer["groups"], 3, 3), (6,))]
    ours, theirs = (
        partial(everything, partial(x, **layer), axes=axes) for x in (es.conv, plain_conv)
    )
    assert_same(jax.jit(ours)(operands), jax.jit(theirs)(operands))


def test_no_python_runs_in_a_compiled_call():
    a = jnp.ones((30, 30))
    compiled = jax.jit(partial(es.einsum, "ij,jk->ik")).lower(a, a)
    assert "einsmith_run" in compiled.as_text()
    assert "callback" not in compiled.as_text()


def test_options_and_transformations_without_jit():
    rng = np.random.default_rng(2)
    a, b = draw(rng, (4, 5)), draw(rng, (5, 3))

    def ours(scale, x):
        return es.contract("ij,jk->", es.tensordot(x, b, 1), b.T, alpha=scale) ** 2

    def theirs(scale, x):
        return (scale * (x @ b @ b.T).sum()) ** 2

    assert_same(*(jax.hessian(x, (0, 1))(2.0, a) for x in (ours, theirs)))
    assert_same(jax.jit(partial(es.contract, "ij,jk", alpha=0.5))(a, b), 0.5 * a @ b)
    with pytest.raises(TypeError, match="out cannot be written under a JAX transformation"):
        jax.jit(partial(es.einsum, "ij,jk", out=np.empty((4, 3))))(a, b)


@pytest.mark.slow
def test_narrow_types_semirings_and_transposed_convolutions():
    rng = np.random.default_rng(3)
    a = draw(rng, (40, 40))
    for dtype, options in (("bfloat16", {}), ("int8", {"dtype": "int32"}), ("bool", {})):
        call, x = partial(es.einsum, "ij,jk", **options), a.astype(dtype)
        assert_same(jax.jit(call)(x, x), call(x, x))
    tropical = partial(es.einsum, "ij,jk", semiring="max-plus")
    assert_same(jax.jit(tropical)(a, a), (a[:, :, None] + a).max(1))
    with pytest.raises(TypeError, match="cannot differentiate a product in a semiring"):
        jax.grad(lambda x: tropical(x, x).sum())(a)
    x, w = draw(rng, (4, 9, 9)), draw(rng, (4, 2, 3, 3))
    call = partial(es.conv_transpose, bias=jnp.ones(2), stride=2, padding=1)
    for weights in (w, w.at[0, 0, 0, 0].set(np.inf)):  # The second is planned as it runs.
        assert_same(jax.jit(call)(x, weights), call(x, weights))


@pytest.mark.slow
def test_threads_may_call_at_once():
    a = draw(np.random.default_rng(4), (200, 200))
    call, results = jax.jit(partial(es.einsum, "ij,jk")), []
    threads = [
        threading.Thread(target=lambda: results.extend(call(a, a) for _ in range(50)))
        for _ in range(4)
    ]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert_same(results, [a @ a] * 200)


@pytest.mark.slow
def test_helpers_that_start_inside_xla_keep_subnormals():
    program = """
import jax, numpy as np, einsmith as es
es.set_num_threads(2)
a = np.ones((900, 900), np.float32)
jax.jit(lambda x: es.einsum("ij,jk", x, x))(a).block_until_ready()
assert all(es.einsum("ij,jk", a * np.float32(1e-42), a).all() for _ in range(3))
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_shared_weights_gradient_is_summed_over_devices():
    program = """
import jax, jax.numpy as jnp, numpy as np, einsmith as es
jax.config.update("jax_num_cpu_devices", 2)
P, mesh = jax.sharding.PartitionSpec, jax.sharding.Mesh(jax.devices("cpu"), "batch")
x, w = jnp.arange(24.0).reshape(4, 2, 3) % 5, jnp.arange(12.0).reshape(2, 2, 3) % 7
for ours, theirs in [
    (lambda x, w: es.einsum("nck,mck->nm", x, w), lambda x, w: jnp.einsum("nck,mck->nm", x, w)),
    (es.conv, lambda x, w: jax.lax.conv(x, w, [1], "VALID")),
]:
    def gradients(layer):
        return jax.grad(lambda x, w: (layer(x, w) ** 2).sum(), (0, 1))

    specs = {"mesh": mesh, "in_specs": (P("batch"), P())}
    inside = jax.shard_map(gradients(ours), out_specs=(P("batch"), P()), **specs)
    outside = gradients(jax.shard_map(ours, out_specs=P("batch"), **specs))
    for call in (inside, outside):
        jax.tree.map(np.testing.assert_array_equal, jax.jit(call)(x, w), gradients(theirs)(x, w))
"""
    subprocess.run([sys.executable, "-c", program], check=True)
