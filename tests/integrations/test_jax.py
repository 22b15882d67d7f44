"""JAX's arrays go in and come back without a copy."""

import numpy as np
import pytest
from support import reference, run_python, small_integers

import einsmith as es
from einsmith.runtime import arrays, dlpack

jax = pytest.importorskip("jax")
jnp, rng = jax.numpy, np.random.default_rng(0)


def integers(*shape, dtype="float32"):
    return jax.device_put(small_integers(rng, shape, jnp.dtype(dtype)))


def assert_is(result, expected, dtype):
    assert isinstance(result, jax.Array)
    assert (result.dtype, result.shape) == (jnp.dtype(dtype), np.shape(expected))
    assert np.array_equal(np.asarray(result), np.asarray(expected).astype(result.dtype))


@pytest.fixture
def copies(monkeypatch):
    """Whether JAX copied each result that it was handed."""
    seen, hand_over = [], dlpack.hand_over

    def watched(result, model):
        array = hand_over(result, model)
        seen.append(array.unsafe_buffer_pointer() != result.__array_interface__["data"][0])
        return array

    monkeypatch.setattr(dlpack, "hand_over", watched)
    return seen


@pytest.mark.parametrize(
    "dtype",
    [
        *("float32", "bfloat16", "bool"),
        *(
            pytest.param(x, marks=pytest.mark.slow)
            for x in ("float16", "complex64", "int32", "uint16")
        ),
    ],
)
@pytest.mark.parametrize("size", [2, 12])
def test_in_and_out_without_a_copy(dtype, size, copies):
    a, b = integers(size, 3, 9, dtype=dtype), integers(size, 7, dtype=dtype)
    read = arrays.adopt(a, "a").array
    assert read.__array_interface__["data"] == (a.unsafe_buffer_pointer(), True)
    for text, operands in ("kba,kc->cab", (a, b)), ("ij,ij", (b, b)), ("ijk->kij", (a,)):
        wide = [np.asarray(x).astype("int64" if dtype == "uint16" else complex) for x in operands]
        expected = np.einsum(text, *wide)
        assert_is(
            es.einsum(text, *operands), expected if dtype == "complex64" else expected.real, dtype
        )
    assert copies == [False] * 3


def test_every_function(copies):
    a, x, w, bias = integers(4, 4), integers(2, 3, 9), integers(4, 3, 2), integers(4)
    host = np.asarray(a)
    assert_is(es.contract("ij,jk", host, a, alpha=2, order="F"), 2 * host @ host, "float32")
    assert_is(es.tensordot(a, host, 1), host @ host, "float32")
    assert_is(es.transpose(a), host.T, "float32")
    assert_is(es.einsum("ii->i", a), host.diagonal(), "float32")
    assert_is(es.einsum(",", jnp.float32(2), jnp.float32(3)), 6, "float32")
    expected = np.asarray(jax.lax.conv(x, w, (2,), "SAME")) + np.asarray(bias)[:, None]
    assert_is(y := es.conv(x, w, bias, 2, "same"), expected, "float32")
    channels_last = np.asarray(x).transpose(0, 2, 1).copy().transpose(0, 2, 1)
    assert_is(es.conv(channels_last, w, bias, 2, "same"), expected, "float32")
    assert_is(es.conv_transpose(y, w), es.conv_transpose(expected, np.asarray(w)), "float32")
    assert not any(copies)
    assert_is(es.einsum("ik,jk", integers(0, 3), integers(2, 3)), np.ones((0, 2)), "float32")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_compiled_kernels(dtype, copies):
    a, w = integers(5, 6, dtype=dtype), integers(6, 7, dtype=dtype)
    expected, sizes = reference("ik,kj", a, w), {"i": 5, "k": 6, "j": 7}
    assert_is(es.compile("ik,kj", sizes, dtype=dtype)(a, w), expected, dtype)
    text = "y[i,j] = sum(a[i,k] * w[k,j])\nz[i,j] = relu(y[i,j])"
    y, z = es.compile(text, sizes, dtype=dtype, constants={"w": w}, outputs=["y", "z"])(a=a)
    assert_is(y, expected, dtype)
    assert_is(z, expected.clip(0), dtype)
    assert copies == [False] * 3


def test_with_and_without_x64():
    a, fine = jnp.ones(2), np.array([1 + 2.0**-30, -1])
    assert_is(es.einsum("i,i", a, fine), 2.0**-30, "float32")  # summed in double, rounded once
    counts = jax.device_put(np.full(2, 1 << 30, "int32"))
    assert_is(es.einsum("i,i->i", counts, np.ones(2, "int64")), [1 << 30] * 2, "int32")
    with pytest.raises(OverflowError, match="without jax_enable_x64 JAX holds only int32"):
        es.einsum("i,i", counts, np.ones(2, "int64"))
    with pytest.raises(OverflowError, match="JAX holds only float32"):
        es.einsum("i,i", a, np.array([1e300, 1]))
    assert_is(es.einsum("i,i", a, np.array([np.inf, 1])), np.inf, "float32")
    with jax.enable_x64(True):
        assert_is(es.einsum("i,i->i", a, fine), fine, "float64")
        assert_is(es.einsum("i,i", counts, np.ones(2, "int64")), 1 << 31, "int64")


def test_its_arrays_are_never_written():
    a, out = jnp.ones(3), np.zeros(3, "float32")
    with pytest.raises(TypeError, match="out would be written to, but JAX's arrays are immutable"):
        es.einsum("i,i->i", out, out, out=a)
    with pytest.raises(TypeError, match="y would be written to, but JAX's arrays are immutable"):
        es.compile("y[i] += a[i]", {"i": 3}, dtype="float32")(y=a, a=a)
    assert es.einsum("i,i->i", a, a, out=out) is out
    assert out.tolist() == a.tolist() == [1, 1, 1]


@pytest.mark.parametrize("transform", [jax.jit, jax.grad, jax.vmap])
def test_a_compiled_kernel_refuses_a_tracer(transform):
    a = jnp.ones((1, 1, 1, 3))
    kernel = es.compile("y[] = sum(a[i])", {"i": 3}, dynamic=True)
    with pytest.raises(TypeError, match=r"^a is a JAX tracer.*jax.pure_callback"):
        transform(lambda x: kernel(a=x))(a)
    assert jax.eval_shape(es.transpose, a).shape == (3, 1, 1, 1)


def test_other_arrays_that_cannot_be_read():
    with pytest.raises(TypeError, match="operand 0 has dtype float8_e4m3fn"):
        es.einsum("i->", integers(3, dtype="float8_e4m3fn"))
    (a := integers(3)).delete()
    with pytest.raises(TypeError, match=r"operand 0 .*deleted"):
        es.einsum("i->", a)


def test_a_tensor_among_them_decides():
    torch = pytest.importorskip("torch")
    a, b = integers(3, dtype="bfloat16"), torch.ones(3, dtype=torch.bfloat16, requires_grad=True)
    assert isinstance(es.einsum("i,i", a, b.detach()), torch.Tensor)
    es.einsum("i,i", a, b).backward()
    assert b.grad.tolist() == a.tolist()


@pytest.mark.slow
def test_work_in_flight_is_waited_for_and_results_may_be_donated():
    power = jax.jit(lambda x: jax.lax.fori_loop(0, 30, lambda _, y: y @ x, x))
    double = jax.jit(lambda x: 2 * x, donate_argnums=0)
    for _ in range(3):
        result = es.einsum("ij->ji", pending := power(jnp.eye(600)))
        assert_is(double(result), 2 * np.eye(600), "float32")
        assert_is(pending, np.eye(600), "float32")


@pytest.mark.slow
def test_several_devices():
    code = """
        import jax, numpy as np, einsmith as es
        a = jax.device_put(np.ones((4, 4), "float32"), jax.devices()[1])
        assert es.einsum("ij,jk", a, a).device == a.device
        mesh = jax.sharding.Mesh(jax.devices(), "rows")
        a = jax.device_put(a, jax.NamedSharding(mesh, jax.P("rows")))
        assert es.einsum("ij->", a) == 16
    """
    run_python(code, XLA_FLAGS="--xla_force_host_platform_device_count=2")


@pytest.mark.slow
def test_neither_library_brings_in_the_other():
    run_python("""
        import sys, einsmith as es
        es.einsum("i,i", [1], [2]), es.conv([[1.0]], [[[2.0]]])
        assert not {"jax", "torch"} & set(sys.modules)
        import jax
        es.einsum("i->", jax.numpy.ones(3))
        assert "torch" not in sys.modules
    """)


@pytest.mark.parametrize("number", [2, 2.0])
def test_a_python_number_takes_the_arrays_type(number):
    x = integers(3, dtype="bfloat16")

    def scaled(x, number):
        return es.einsum("i,->i", x, number)

    for result in (scaled(x, number), scaled(x, jnp.asarray(number)), jax.jit(scaled)(x, number)):
        assert_is(result, 2 * x, "bfloat16")
