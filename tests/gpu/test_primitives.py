"""Each warp-wide primitive against its layout in the PTX ISA, emulated or on hardware."""

import ctypes

import numpy as np
import pytest
from arrays import upload, values
from numpy.testing import assert_array_equal

from einsmith.runtime.gpu import driver
from einsmith.targets.gpu.devices import typical_device
from einsmith.targets.gpu.source import primitives_source
from einsmith.targets.gpu.types import type_name

rng = np.random.default_rng(0)
LANES = np.arange(32)
G, T = LANES // 4, LANES % 4


def run_warp(body, given, result_shape, result_type, needs=80):
    """`body` reads `in` and writes `out`, both pointers to bytes."""
    card = driver.card(0)
    if card.device.capability < needs:
        pytest.skip(f"it needs sm_{needs}")
    common = primitives_source(typical_device(90))
    source = (
        f'#define ENTRY extern "C" __global__\n{common}'
        f"ENTRY void probe(const char *in, char *out) {{ const int lane = thread_index(); {body} }}"
    )
    arrays = [upload(given.copy()), upload(np.zeros(result_shape, result_type))]
    parameters = (tuple(x.data.ptr for x in arrays), (ctypes.c_void_p,) * 2)
    with card.made_current():
        function = card.function(source, "probe")
        answer = driver.api().cuLaunchKernel(function, 1, 1, 1, 32, 1, 1, 1024, 0, parameters, 0)
        driver.check(answer, "launch the probe")
    return arrays[1].get()


def test_shuffle():
    words, givers = rng.integers(0, 2**32, 32, np.uint32), rng.integers(0, 32, 32, np.uint32)
    body = (
        "auto *own = (const unsigned *)in + lane; ((unsigned *)out)[lane] = shuffle(*own, own[32]);"
    )
    found = run_warp(body, np.concatenate([words, givers]), 32, np.uint32, needs=70)
    assert_array_equal(found, words[givers])


@pytest.mark.parametrize(
    ("dtype", "call", "register", "sums"),
    [
        ("float64", "mma_f64(", "double", "float64"),
        ("float32", "mma_tf32(", "float", "float32"),
        ("float16", "mma(Half{}, ", "unsigned", "float32"),
        ("bfloat16", "mma(BFloat16{}, ", "unsigned", "float32"),
        ("int8", "mma_8_bit((signed char)0, (signed char)0, ", "unsigned", "int32"),
    ],
)
def test_mma(dtype, call, register, sums):
    pair = max(1, 4 // np.dtype(dtype).itemsize)
    a, b = values(rng, (16, 8 * pair), dtype), values(rng, (8, 8 * pair), dtype)
    depth = [(4 * half + T[:, None]) * pair + np.arange(pair) for half in (0, 1)]
    of_a = [a[G[:, None] + 8 * lower, k] for k in depth for lower in (0, 1)]
    fragments = np.stack(of_a + [b[G[:, None], k] for k in depth], axis=1)
    body = f"""
        const auto *own = (const {register} *)in + 6 * lane;
        auto &sums = (({type_name(np.dtype(sums))} (*)[4])out)[lane];
        {call}sums, {{own[0], own[1], own[2], own[3]}}, {{own[4], own[5]}});"""
    product = a.astype(float) @ b.astype(float).T
    expected = np.stack([product[G + 8 * (i // 2), 2 * T + i % 2] for i in range(4)], axis=1)
    assert_array_equal(run_warp(body, fragments, (32, 4), sums), expected)


@pytest.mark.parametrize(("count", "transposes"), [(4, False), (4, True), (2, False), (2, True)])
def test_copy_async_and_load_matrices(count, transposes):
    """Lane l copies the first l % 9 values of its row."""
    body = f"""
        char *row = shared_memory() + 16 * lane;
        copy_async<16>(row, in + 16 * lane, lane % 9 * 2);
        commit_copies(), wait_for_copies<0>(), sync_block();
        ldmatrix<{int(transposes)}>(row, ((unsigned (*)[{count}])out)[lane]);"""
    rows = np.arange(1, 257, dtype=np.uint16).reshape(32, 8)
    matrices = np.where(np.arange(8) < LANES[:, None] % 9, rows, 0).reshape(4, 8, 4, 2)[:count]
    if transposes:
        matrices = matrices.reshape(count, 8, 8).transpose(0, 2, 1).reshape(count, 8, 4, 2)
    expected = matrices[:, G, T].transpose(1, 0, 2)
    assert_array_equal(run_warp(body, rows, (32, count, 2), np.uint16), expected)


def test_rounding():
    x = (rng.normal(size=(32, 2)) * 10.0 ** rng.integers(-8, 6, (32, 2))).astype("f")
    x[0], x[1] = (np.nan, -np.inf), (1 + 2**-11, 1 + 3 * 2**-8)
    body = """
        const float low = ((const float *)in)[2 * lane], high = ((const float *)in)[2 * lane + 1];
        float *own = (float *)out + 5 * lane;
        const auto halves = convert_each<Half>(Vector<float, 2>{{low, high}});
        const auto bfloats = convert_each<BFloat16>(Vector<float, 2>{{low, high}});
        for (int i = 0; i < 2; i++) own[i] = widen(halves.at[i]), own[2 + i] = widen(bfloats.at[i]);
        own[4] = round_to_tf32(high);"""
    got = run_warp(body, x, (32, 5), "f")
    with np.errstate(over="ignore"):
        assert_array_equal(
            got[:, :4], np.hstack([x.astype(t).astype("f") for t in ("e", "bfloat16")])
        )
    fraction, exponent = np.frexp(x[:, 1])
    assert_array_equal(got[:, 4], np.ldexp(np.round(fraction * 2048) / 2048, exponent))
