"""Dask arrays as operands, on Dask's own schedulers. test_dask_cluster.py has `distributed`."""

import math
import pickle
import string
import threading
from fractions import Fraction

import numpy as np
import pytest
from support import FLOATS, reference, run_python, seeds, small_integers, with_random_strides

import einsmith as es
from einsmith.reports.profiling import report
from einsmith.runtime.cpu import native
from einsmith.runtime.floor import Floor

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")

from dask.callbacks import Callback  # noqa: E402

from einsmith.dask import chains, graphs, grids  # noqa: E402


@pytest.fixture(autouse=True)
def one_task_at_a_time():
    with dask.config.set(scheduler="sync"):
        yield


def random_chunks(rng, extent):
    """Draws uneven chunks, some of them empty."""
    edges = np.sort(rng.integers(0, extent + 1, rng.integers(0, 3)))
    return tuple(map(int, np.diff([0, *edges, extent])))


def chunked(rng, array):
    return da.from_array(array, tuple(random_chunks(rng, n) for n in array.shape))


def computed(array):
    """Computes an array, and checks that each chunk is what the array declares."""
    assert isinstance(array, da.Array)
    places = list(np.ndindex(array.numblocks))
    chunks = dask.get(dict(array.dask), [(array.name, *place) for place in places])
    for place, chunk in zip(places, chunks, strict=True):
        assert chunk.shape == tuple(own[at] for own, at in zip(array.chunks, place, strict=True))
        assert chunk.dtype == array.dtype
    return array.compute()


def never_computed(shape, chunks, dtype=float):
    def fail(chunk):
        raise AssertionError("it was computed")

    return da.empty(shape, chunks=chunks).map_blocks(fail, meta=np.empty((0,) * len(shape), dtype))


def random_call(rng, dtype):
    """Draws up to four operands, with diagonals, broadcasting, ellipses and empty axes."""
    sizes = {x: int(rng.choice([0, *[1, 2, 3, 5, 9, 12] * 5])) for x in string.ascii_lowercase[:5]}
    inputs, operands = [], []
    for _ in range(rng.integers(1, 5)):
        labels = "".join(rng.choice(list(sizes), rng.integers(0, 4)))
        own = {x: 1 if rng.random() < 0.1 else sizes[x] for x in labels}
        dots = [(), (), (), (3,), (2, 1)][rng.integers(5)]
        inputs.append("..." * bool(dots) + labels)
        values = small_integers(rng, (*dots, *map(own.get, labels)), dtype)
        operands.append(with_random_strides(rng, values))
    used = sorted(set("".join(inputs)) - {"."})
    output = "".join(rng.permutation(used)[: rng.integers(0, 4)])
    return f"{','.join(inputs)}->...{output}", operands


@pytest.fixture(params=["as released", "tiny limits"])
def limits(request, monkeypatch):
    """Tiny limits send small problems down the paths of large ones."""
    if request.param == "tiny limits":
        monkeypatch.setattr(chains, "_SMALL_TASK_BYTES", 1)
        monkeypatch.setattr(chains, "_CALL_BYTES", 0)
        monkeypatch.setattr(chains, "_ENOUGH_CHAINS", 2)
        monkeypatch.setattr(grids, "_SMALL_RESULT_BYTES", 256)
        monkeypatch.setattr(graphs, "_SMALL_CHUNK_BYTES", 0)
        monkeypatch.setattr(graphs, "_MOST_BLOCKS_IN_A_CHUNK", 1)


@seeds(2, 40)
def test_random_calls_equal_numpy(seed, limits):
    rng = np.random.default_rng(seed)
    dtype = [*FLOATS, "int32"][seed % 5] if seed > 1 else "float64"
    for _ in range(25):
        subscripts, operands = random_call(rng, dtype)
        lazy = [
            chunked(rng, x) if at == 0 or rng.random() < 0.7 else x for at, x in enumerate(operands)
        ]
        conj = rng.random(len(operands)) < 0.3
        alpha = int(rng.choice([1, 1, -3]))
        result = computed(es.contract(subscripts, *lazy, alpha=alpha, conj=conj))
        meant = [x.conj() if flag else x for x, flag in zip(operands, conj, strict=True)]
        assert result.dtype == dtype
        np.testing.assert_array_equal(result, alpha * reference(subscripts, *meant), subscripts)


def test_every_function_is_lazy():
    a, b = never_computed((6, 8), 3), never_computed((8, 4), 2)
    assert es.einsum("ij,jk", a, b).chunks == ((3, 3), (2, 2))
    assert es.einsum(a, [0, 1], b, [1, 2], [2, 0]).shape == (4, 6)
    assert es.contract("ij,j", np.ones((2, 6)), a[:, 0], alpha=1j).dtype == complex
    assert es.tensordot(a, b, 1).shape == (6, 4)
    assert es.transpose(a).chunks == es.einsum("ij->ji", a).chunks == a.chunks[::-1]
    assert es.einsum_path("ij,jk,k", a, b, [1, 2, 3, 4])[0] == ["einsum_path", (1, 2), (0, 1)]


def test_tensordot_and_opt_einsum():
    import opt_einsum

    rng = np.random.default_rng(0)
    a, b, c = (small_integers(rng, shape, float) for shape in [(4, 5, 6), (6, 5, 3), (3, 2)])
    x, y, z = (chunked(rng, array) for array in (a, b, c))
    axes = ([1, 2], [1, 0])
    np.testing.assert_array_equal(computed(es.tensordot(x, y, axes)), np.tensordot(a, b, axes))
    result = opt_einsum.contract("ijk,kjl,lm->mi", x, y, z, backend="einsmith")
    np.testing.assert_array_equal(computed(result), reference("ijk,kjl,lm->mi", a, b, c))


def test_rank_0_computes_to_a_scalar():
    x = da.arange(10.0, chunks=3)
    result = es.einsum("i,i,", x, x, x.sum()).compute()
    assert type(result) is np.float64
    assert result == 285 * 45


def test_conjugates_and_complex_alpha():
    z = np.array([1 + 2j, 3 - 1j, 2j])
    result = es.contract("i,i", da.from_array(z, 1), z, alpha=0.5j, conj=(True, False))
    assert computed(result) == 9.5j


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_16_bit_floats_are_summed_in_float32_across_chunks(name, limits):
    dtype = pytest.importorskip("ml_dtypes").bfloat16 if name == "bfloat16" else np.float16
    values = np.array([4096, *[1] * 64, -4096], dtype)  # 4096 + 1 is 4096 in either type.
    x, ones = da.from_array(values, 1), np.ones(66, dtype)
    result = computed(es.einsum("i,i", x, ones))
    assert (result, result.dtype) == (64, dtype)
    # Neither is an intermediate rounded, nor the product before out is added.
    path = ["einsum_path", (0, 1), (0, 1)]
    rows = da.from_array(np.array([[4096, 1], [4096, 0]], dtype), 1)
    assert (
        computed(es.einsum("ij,j,i", rows, ones[:2], np.array([1, -1], dtype), optimize=path)) == 1
    )
    out = da.from_array(np.array(4096, dtype))
    assert computed(es.contract("i,i", x[:2], ones[:2], beta=-1, out=out)) == 1


def test_types_are_those_of_a_call_on_numpy_arrays(limits):
    cases = [
        (np.array([100, 100, 100], np.int8), np.array([2, 1, 1], np.int8), {}),
        (np.array([True, True, False]), np.array([True, True, True]), {}),
        (np.array([True, True, False]), np.array([True, True, True]), {"alpha": 2}),
        (np.array([1, 2, 3], np.uint8), np.array([1, 2, 3], ">f4"), {}),
        (np.array([1, 2, 3]), np.array([1, 2, 3]), {"alpha": 0.5}),
        (np.array([1, 2, 3], np.longdouble), np.array([1, 2, 3]), {}),
        (np.array([1.9, 2.9, 3.9]), np.full(3, 1.9), {"dtype": int, "casting": "unsafe"}),
        (np.array([2049.0, -2048, 0]), np.ones(3), {"dtype": "float16", "casting": "same_kind"}),
    ]
    for a, b, options in cases:
        result = computed(es.contract("i,i", da.from_array(a, 1), b, **options))
        expected = es.contract("i,i", a, b, **options)
        assert (result, result.dtype) == (expected, expected.dtype)


def test_objects(limits):
    thirds = np.full((2, 5), Fraction(1, 3))
    x = da.from_array(thirds, 2)
    assert computed(es.einsum("ij,ij->i", x, thirds)).tolist() == [Fraction(5, 9)] * 2
    assert es.einsum("ij,kl->", x, thirds).compute() == Fraction(100, 9)


def test_nan_spreads_without_a_warning(recwarn):
    x = da.from_array(np.array([np.inf, -np.inf, 1.0]), 1)
    assert np.isnan(es.einsum("i->", x).compute())
    assert not recwarn


def test_a_dask_out_stands_for_the_new_values():
    rng = np.random.default_rng(0)
    a = small_integers(rng, (6, 6), float)
    x, out = da.from_array(a, 4), da.from_array(a, (1, 5))
    before = out.copy()
    assert es.contract("ik,kj->ij", x, out, alpha=2, beta=3, out=out) is out
    assert out.chunks == before.chunks
    np.testing.assert_array_equal(computed(out), 2 * a @ a + 3 * a)
    np.testing.assert_array_equal(before.compute(), a)

    unread = never_computed((6, 3), 2, np.float32)
    es.einsum("ik,kj->ij", a, a[:, :1], out=unread, casting="same_kind")
    assert unread.dtype == np.float32
    np.testing.assert_array_equal(computed(unread), np.broadcast_to(a @ a[:, :1], (6, 3)))


@pytest.mark.parametrize("beta", [0, 2])
def test_a_numpy_out_is_filled_at_once(beta):
    a = small_integers(np.random.default_rng(0), (6, 6), float)
    out = a.copy().T
    assert es.contract("ik,kj->ij", da.from_array(a, 4), out, beta=beta, out=out) is out
    np.testing.assert_array_equal(out, a @ a.T + beta * a.T)


def test_an_empty_sum_leaves_beta_times_out():
    out = da.ones((2, 3), chunks=2)
    es.contract("ik,kj->ij", da.ones((2, 0)), np.ones((0, 3)), beta=2, out=out)
    np.testing.assert_array_equal(computed(out), np.full((2, 3), 2))


def test_beside_a_tensor_the_result_is_a_tensor():
    torch = pytest.importorskip("torch")
    assert es.einsum("i,i", torch.ones(3), da.ones(3, chunks=2)).item() == 3


def test_errors_come_at_the_call():
    x = never_computed((4, 6), 2)
    unknown = x[x[:, 0] > 0]
    for call in [
        lambda: es.einsum("ij,kj", x, unknown),
        lambda: es.tensordot(x, unknown, (0, 0)),
        lambda: es.einsum_path("ij,kj", x, unknown),
    ]:
        with pytest.raises(
            ValueError, match=r"operand 1 has shape \(nan, 6\).*compute_chunk_sizes"
        ):
            call()
    other_chunks = x.copy()
    other_chunks._meta = Fraction(0)
    for error, message, operand, options in [
        (ValueError, "index 'j' has extent 6 on operand 0", x.T, {}),
        (TypeError, "operand 1 has dtype <U1", x.astype("U1"), {}),
        (TypeError, "operand 1 has chunks of type fractions.Fraction", other_chunks, {}),
        (TypeError, "cannot be cast", x, {"dtype": "float32"}),
        (ValueError, "order must be", x, {"order": "Z"}),
        (ValueError, "needs out=", x, {"beta": 1}),
        (ValueError, r"out has shape \(4, 6\)", x, {"out": x}),
        (ValueError, "out has chunks of unknown size", x, {"out": unknown}),
        (ValueError, "out is read-only", x, {"out": np.broadcast_to(0.0, (4, 4))}),
        (TypeError, "out must be a Dask array or a NumPy array", x, {"out": []}),
    ]:
        with pytest.raises(error, match=message):
            es.contract("ij,kj", x, operand, **options)
    with pytest.raises(ValueError, match=r"27,000,000 products \(300 along 'i'"):
        es.einsum("ij,jk", *[da.ones((300, 300), chunks=1)] * 2)


def test_chunks_that_are_not_as_declared():
    halves = da.ones(4, chunks=2).map_blocks(lambda x: x / 2, dtype=int)
    with pytest.raises(TypeError, match="dtype float64, but its Dask array declares int64"):
        es.einsum("i->", halves).compute()


def test_tasks_leave_their_inputs_alone_and_can_be_repeated(limits):
    rng = np.random.default_rng(0)
    a, b, out = (da.from_array(rng.random(x), (20, 4)) for x in [(20, 96), (20, 96), (20, 20)])
    es.contract("ik,jk->ij", a, b, beta=1, out=out)
    tasks, done = dask._task_spec.convert_legacy_graph(dict(out.dask)), {}
    for key in dask.core.toposort(tasks):
        before = pickle.dumps(done)
        first, again = (tasks[key]({x: done[x] for x in tasks[key].dependencies}) for _ in range(2))
        assert pickle.dumps(done) == before
        assert first.tobytes() == again.tobytes()
        done[key] = first


def test_bits_depend_on_neither_the_scheduler_nor_a_move(set_threads):
    rng = np.random.default_rng(0)
    a, b = (da.from_array(rng.random((20, 30, 40)), (10, 15, 20)) for _ in range(2))
    strided = a.transpose(2, 0, 1)
    moved = strided.map_blocks(np.ascontiguousarray)
    expected = es.einsum("kij,ijk->i", strided, b).compute().tobytes()
    set_threads(3)
    for x in (strided, moved):
        result = es.einsum("kij,ijk->i", x, b).compute(scheduler="threads", num_workers=4)
        assert result.tobytes() == expected


def test_names_tell_calls_apart():
    x = da.ones((4, 4), chunks=2, dtype=complex)
    calls = [{}, {"alpha": 2}, {"conj": (True, False)}, {"dtype": np.clongdouble}]
    names = [es.contract("ij,jk", x, x, **options).name for options in calls]
    assert len({*names, es.einsum("ij,kj", x, x).name}) == 5
    assert es.einsum("ij,jk", x, x).name == names[0]


def test_tasks_take_one_thread_and_other_calls_keep_theirs(set_threads, monkeypatch):
    planned, during = [], []
    start = native.AddressTables.__init__

    def record(self, schedule):
        planned.append(schedule.threads)
        other = threading.Thread(target=lambda: during.append(es.get_num_threads()))
        other.start()
        other.join()
        start(self, schedule)

    monkeypatch.setattr(native.AddressTables, "__init__", record)
    set_threads(4)
    a = np.ones((400, 400))
    for scheduler in ("threads", "sync"):
        es.einsum("ij,jk", da.from_array(a), a).compute(scheduler=scheduler)
    assert (planned, during) == ([1], [4])
    es.einsum("ij,jk", a, a)
    assert planned[1] > 1


def own_tasks(array):
    return {key: task for key, task in array.dask.items() if key[0].startswith("einsum")}


def longest_path(tasks):
    depth = {}
    for key, task in tasks.items():
        depth[key] = 1 + max(depth.get(x, 0) for x in task.dependencies)
    return max(depth.values())


@pytest.mark.parametrize("rows", [10, 2000])
def test_a_long_sum_into_one_chunk_runs_in_parallel(rows):
    x = da.empty((rows, 1000 * 1000), chunks=(rows, 1000))
    result = es.einsum("ik,jk->ij", x, x)
    tasks = own_tasks(result)
    assert len(tasks) >= 32
    assert len(tasks) / longest_path(tasks) >= 16


def test_partial_products_do_not_pile_up(monkeypatch):
    monkeypatch.setattr(chains, "_SMALL_TASK_BYTES", 1)
    held = []

    def count(key, result, graph, state, worker):
        held.append(sum("einsum" in str(key) for key in state["cache"]))

    x = da.ones((20, 512 * 20), chunks=20)
    with Callback(posttask=count):
        assert es.einsum("ik,jk->ij", x, x).compute()[0, 0] == 512 * 20
    assert max(held) <= math.log2(512) + 2


@pytest.mark.parametrize(
    ("subscripts", "ranks"),
    [("ii->i", [2]), ("i,j->", [1, 1]), ("i,i,j,j->", [1] * 4), ("i,ii->", [1, 2])],
)
def test_the_graph_grows_with_the_work_that_is_planned(subscripts, ranks):
    """Each needs 200 chunks of an operand, where every combination of them would be 40,000."""
    operands = [da.empty((2000,) * rank, chunks=10) for rank in ranks]
    graph = es.einsum(subscripts, *operands).dask
    layers = [layer for name, layer in graph.layers.items() if name.startswith("einsum")]
    assert sum(len(task.args) for layer in layers for task in layer.values()) < 2000


def test_small_chunks_do_not_multiply_into_a_huge_one():
    x = da.empty((100_000, 4), chunks=(50_000, 4))
    result = es.einsum("ik,jk->ij", x, x)
    assert 32 << 20 < math.prod(result.chunksize) * 8 <= 128 << 20
    with dask.config.set({"array.chunk-size": "1GiB"}):
        assert es.einsum("ik,jk->ij", x, x).npartitions < result.npartitions


def test_a_profile_lists_the_products_of_chunks(monkeypatch):
    monkeypatch.setattr(report, "floor_at", lambda place, dtype: Floor(1e9, 1e9))
    x = da.ones((40, 90), chunks=(40, 30))
    with es.profile() as profile:
        es.einsum("ik,jk->ij", x, x).compute(scheduler="threads")
    (row,) = profile.data["contractions"]
    assert (row["contraction"], row["shapes"], row["calls"]) == ("ik,jk->ij", [[40, 30]] * 2, 3)
    assert profile.data["floors"][0]["threads"] == 1


@pytest.mark.slow
def test_dask_is_imported_only_by_the_caller():
    run_python("""
        import sys
        import einsmith as es
        import einsmith.cli.main

        es.contract("i,i", [1, 2], [3, 4], alpha=2)
        assert "dask" not in sys.modules
    """)


def test_bits_do_not_depend_on_whether_equal_chunks_share_memory():
    a = da.random.default_rng(0).random((600, 600), chunks=(600, 300))
    shared, apart = (es.einsum("ik,jk->ij", a, b).compute() for b in (a, a.map_blocks(np.copy)))
    assert shared.tobytes() == apart.tobytes()
