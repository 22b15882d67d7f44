"""Candidates of every kind, not only the chosen ones, on random shapes, strides and types."""

import math
import string
from contextlib import suppress

import numpy as np
import pytest
from arrays import buffer_of, cupy, in_longer_rows, upload, values
from layers import channels_last, check_all_passes, random_layer
from support import PAIR_ROLES, seeds, with_random_strides

from einsmith.planning.target import Policy
from einsmith.runtime import contractions, plan_cache
from einsmith.runtime.gpu import driver
from einsmith.runtime.options import Options
from einsmith.runtime.scales import make_scales
from einsmith.targets.gpu import loads, schedule
from einsmith.targets.gpu.target import GpuTarget

ODD = [2, 3, 5, 7, 9, 13, 17, 33, 53, 70, 131, 301]
EVEN = [2, 4, 8, 8, 16, 16, 24, 24, 32, 40, 64, 72, 128, 136, 264]

# The family, a word of its idea, the types of A, B and the result, and the architecture.
KINDS = {
    "float64-mma": ("tiled", "float64 mma", "float64", 90),
    "float64-fma": ("tiled", "multiply-adds", "float64", 86),
    "float32-fma": ("tiled", "multiply-adds", "float32", 80),
    "float32-mma": ("tiled", "float64 mma", "float32", 90),
    "tf32": ("tiled", "TF32", "float32", 80),
    "bfloat16-mma": ("tiled", "16 mma", "bfloat16", 80),
    "float16-mma": ("tiled", "16 mma", "float16", 89),
    "bfloat16-wgmma": ("hopper", "wgmma", "bfloat16", 90),
    "bfloat16-tma": ("hopper", "2 operand(s) by TMA", "bfloat16", 90),
    "widest-wgmma": ("hopper", "128 x 256", "bfloat16", 90),
    "float16-wgmma": ("hopper", "1 operand(s) by TMA", "float16", 90),
    "overlapped-wgmma": ("hopper", "boxes staged", "bfloat16", 90),
    "tf32-wgmma": ("hopper", "TF32", "float32", 90),
    "int8-wgmma": ("hopper", "int8", "int8,uint8,int32", 90),
    "int8-mma": ("tiled", "8 mma", "uint8,int8,int32", 80),
    "wrapping-int8-mma": ("tiled", "8 mma", "int8", 89),
    "complex128-mma": ("tiled", "float64 mma", "complex128", 80),
    "complex128-fma": ("tiled", "multiply-adds", "complex128", 75),
    "complex64": ("tiled", "", "complex64", 90),
    "complex64-tf32": ("tiled", "TF32", "complex64", 90),
    "old-float16": ("tiled", "", "float16", 75),
    "old-float32": ("tiled", "", "float32", 70),
    "mixed": ("tiled", "", "complex128,float64,complex128", 90),
    "widened": ("tiled", "", "bfloat16,float32,float32", 90),
    "integers": ("tiled", "", "int8,int16,int64", 90),
    "split-tiled": ("tiled", "split-K", "float32", 90),
    "split-hopper": ("hopper", "split-K", "bfloat16", 90),
    "split-stream": ("stream", "split-K", "float16", 90),
    "stream": ("stream", "", "float32", 90),
    "stream-vectors": ("stream", "vectors", "bfloat16", 90),
    "stream-complex": ("stream", "", "complex64,float32,complex64", 75),
    "stream-integers": ("stream", "", "uint8,bool,int32", 90),
}


# The rate of the instruction that a word asks for, which a real card may lack.
RATES = {"float64 mma": "mma64", "TF32": "tf32", "16 mma": "mma16", "8 mma": "mma16"}


def skip_without_instruction(kind):
    family, word = KINDS[kind][:2]
    rate = "wgmma" if family == "hopper" else RATES.get(word)
    if rate and not getattr(driver.card(0).device.rates, rate):
        pytest.skip("this GPU lacks the instruction")


class NoSuchCandidate(Exception):
    pass


def draw_problem(rng, family):
    extents = EVEN if rng.random() < 0.6 else ODD + EVEN
    while True:
        labels = string.ascii_lowercase[: rng.integers(1 if family == "stream" else 3, 8)]
        sizes = {label: int(rng.choice(extents)) for label in labels}
        tensors = [[], [], []]
        for label in labels:
            for tensor in PAIR_ROLES[rng.integers(len(PAIR_ROLES))]:
                tensors[tensor].append(label)
        a, b, c = ("".join(rng.permutation(tensor)) for tensor in tensors)
        shapes = [tuple(sizes[label] for label in x) for x in (a, b, c)]
        most = {"stream": 60_000, "tiled": 1_500_000, "hopper": 12_000_000}[family]
        if math.prod(sizes.values()) <= most and max(map(math.prod, shapes)) < 200_000:
            return f"{a},{b}->{c}", shapes


def laid_out(rng, array):
    choice = rng.random()
    if choice < 0.6:
        return array.copy()
    return (in_longer_rows if choice < 0.85 else with_random_strides)(rng, array)


def pick_from(rng, family, word, picked):
    """A planner that takes any of the 40 best of one kind for the first step."""
    best = GpuTarget.schedule

    def pick(target, *step, **options):
        if picked:
            return best(target, *step, **options)
        candidates, _ = target.rank(*step, **options)
        fitting = [x for x in candidates if x.idea.startswith(family) and word in x.idea][:40]
        if not fitting:
            raise NoSuchCandidate
        picked.append(fitting[rng.integers(len(fitting))].schedule())
        return picked[0]

    return pick


def run_case(rng, kind, monkeypatch):
    family, word, dtypes, _ = KINDS[kind]
    dtypes = (dtypes.split(",") * 3)[:3]
    text, shapes = draw_problem(rng, family)
    a, b, out = (laid_out(rng, values(rng, *x)) for x in zip(shapes, dtypes, strict=True))
    alpha, beta = [(1, 0), (1, 0), (-2, 0), (2, 3)][rng.integers(4)]
    conj = tuple(bool(x) for x in rng.integers(2, size=2))
    policy = Policy(allows_tf32="tf32" in kind, fixes_shape=rng.random() < 0.2)
    memory, picked = cupy().asarray(buffer_of(out)), []
    plan_cache.clear()
    with monkeypatch.context() as patch:
        patch.setattr(GpuTarget, "schedule", pick_from(rng, family, word, picked))
        if rng.random() < 0.15:
            patch.setattr(schedule, "NARROW_LIMIT", 1)
        options = Options(
            upload(out, memory), None, None, "safe", policy, make_scales(alpha, beta), conj
        )
        contractions.contract(text, (upload(a), upload(b)), options)

    wide = complex if out.dtype.kind == "c" else float
    x, y = (
        v.astype(wide).conj() if c else v.astype(wide) for v, c in zip((a, b), conj, strict=True)
    )
    expected = alpha * np.einsum(text, x, y, optimize=True) + beta * out.astype(wide)
    out[...] = expected.astype(int if out.dtype.kind == "i" else wide).astype(out.dtype)
    got, wanted = (bytes_.view(out.dtype).astype(wide) for bytes_ in (memory.get(), buffer_of(out)))
    assert np.array_equal(got, wanted), (text, shapes, picked[0].facts, picked[0].constants)


# In the quick suite, `test_each_form_on_several_tiles` stands for these.
NARROW = ("overlapped-wgmma", "tf32-wgmma", "int8-wgmma", "wrapping-int8-mma")


@pytest.mark.parametrize(
    "kind", [pytest.param(x, marks=pytest.mark.slow) if x in NARROW else x for x in KINDS]
)
@seeds(1, 24)
def test_a_candidate(kind, seed, become, monkeypatch, emulator_if_any):
    become(KINDS[kind][3], multiprocessors=16 if "split" in kind else 1 if "wgmma" in kind else 3)
    skip_without_instruction(kind)
    rng = np.random.default_rng([seed, *kind.encode()])
    for _ in range(2000):
        with suppress(NoSuchCandidate):
            run_case(rng, kind, monkeypatch)
            assert not emulator_if_any or emulator_if_any.counter("bank_conflicts") == 0
            return
    assert not emulator_if_any, "no problem had such a candidate"
    pytest.skip("no problem had such a candidate on this GPU")


def any_values(rng, shape, dtype):
    """Returns bytes of every value, or floats just short of integers, and what they stand for."""
    if "int8" in dtype:
        array = rng.integers(0, 256, shape).astype(dtype)
        return array, array.astype(int)
    exact = values(rng, shape, dtype)
    return (exact * np.float32(1 - 2**-14) if dtype == "float32" else exact), exact.astype(int)


def forms():
    """Yields each way in which the narrow instructions get their operands."""
    yield "hopper", "ik,kj->ij", "float32", 2
    yield "hopper", "ki,jk->ij", "int8,uint8", 2
    for text in ("ik,kj->ij", "ki,jk->ij", "ik,jk->ij", "ki,kj->ij"):
        for dtypes in ("float32", "uint8,int8", "bfloat16"):
            kinds = [("tiled", None)] * ("int8" in dtypes)
            kinds += [("hopper", 2), ("hopper", 0)] * (text != "ki,kj->ij" or "16" in dtypes)
            for family, boxed in kinds:
                yield pytest.param(family, text, dtypes, boxed, marks=pytest.mark.slow)


@pytest.mark.parametrize(("family", "text", "dtypes", "boxed"), list(forms()))
def test_each_form_on_several_tiles(
    family, text, dtypes, boxed, become, monkeypatch, emulator_if_any
):
    """Truncating to TF32, or a wrong sign, would show. Stores overlap the next tile's products."""
    become(90, multiprocessors=1)
    skip_without_instruction("bfloat16-wgmma" if family == "hopper" else "int8-mma")
    rng, picked = np.random.default_rng(list(f"{text}{dtypes}".encode())), []
    dtypes = (dtypes.split(",") * 2)[:2]
    line = 128 // np.dtype(dtypes[0]).itemsize
    sizes = {"i": 272, "j": 144, "k": line + 16} if rng.integers(2) else {"i": 144, "j": 272}
    sizes.setdefault("k", 3 * line)
    shapes = [[sizes[x] for x in own] for own in text[:5].split(",")]
    (a, exact_a), (b, exact_b) = (any_values(rng, *x) for x in zip(shapes, dtypes, strict=True))
    if boxed == 0:
        monkeypatch.setattr(loads, "_boxes", lambda *_: None)
    word = "8 mma" if family == "tiled" else "boxes staged"
    monkeypatch.setattr(GpuTarget, "schedule", pick_from(rng, family, word, picked))
    out = upload(np.zeros((sizes["i"], sizes["j"]), "i" if "int8" in dtypes[0] else "f"))
    options = Options(out, out.dtype, policy=Policy(allows_tf32=True))
    contractions.contract(text, (upload(a), upload(b)), options)
    assert np.array_equal(out.get(), np.einsum(text, exact_a, exact_b)), picked[0].facts
    assert sum(map(bool, picked[0].tensor_maps)) == (boxed or 0)
    assert not emulator_if_any or emulator_if_any.counter("bank_conflicts") == 0


def test_tensor_maps_follow_their_arrays(become, monkeypatch):
    """A map is made at a plan's first call, and moved to the arrays of each later one."""
    become(90)
    skip_without_instruction("bfloat16-tma")
    rng, picked = np.random.default_rng(0), []
    monkeypatch.setattr(GpuTarget, "schedule", pick_from(rng, *KINDS["bfloat16-tma"][:2], picked))
    pairs = [[values(rng, (64, 72), "bfloat16") for _ in "ab"] for _ in range(2)]
    uploaded = [tuple(map(upload, pair)) for pair in pairs]
    options = Options(policy=Policy(fixes_shape=True))
    for at in (0, 1, 0):
        a, b = (x.astype(float) for x in pairs[at])
        got = contractions.contract("ik,jk->ij", uploaded[at], options).get()
        assert np.array_equal(got, (a @ b.T).astype(got.dtype))
    assert all(picked[0].tensor_maps)


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param("float64-mma", marks=pytest.mark.slow),
        "float32-fma",
        pytest.param("bfloat16-mma", marks=pytest.mark.slow),
        "bfloat16-wgmma",
        "stream",
    ],
)
@seeds(1, 20)
def test_a_convolution_on_a_candidate(kind, seed, become, monkeypatch):
    """Each pass takes a candidate of that kind for its first step, if it has one."""
    family, word, dtype, capability = KINDS[kind]
    become(capability)
    skip_without_instruction(kind)
    rng, picked = np.random.default_rng([seed, *kind.encode()]), []
    best, pick = GpuTarget.schedule, pick_from(rng, family, word, picked)

    def pick_if_any(target, *step, **options):
        with suppress(NoSuchCandidate):
            picked.clear()
            return pick(target, *step, **options)
        return best(target, *step, **options)

    monkeypatch.setattr(GpuTarget, "schedule", pick_if_any)
    while True:
        x, w, options = random_layer(
            rng, {"stream": 40_000, "tiled": 400_000}.get(family, 4_000_000)
        )
        channels = min(w[0] // options["groups"], w[1])
        if channels >= {"stream": 1, "tiled": 3, "hopper": 40}[family] and math.prod(x[2:]) > 40 * (
            family == "hopper"
        ):
            break
    arrange = channels_last if rng.random() < 0.5 else np.copy
    check_all_passes(
        rng,
        x,
        w,
        options,
        dtype,
        lambda v: upload(arrange(v) if v.ndim > 1 else v),
        lambda v: v.get(),
    )
