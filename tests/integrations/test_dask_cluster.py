"""Dask arrays on a `distributed` cluster of local processes."""

import os
import signal
import time
from contextlib import contextmanager

import numpy as np
import pytest

import einsmith as es

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")
distributed = pytest.importorskip("distributed")

pytestmark = pytest.mark.slow

MEMORY_LIMIT = 400 << 20


@contextmanager
def cluster(folder, **options):
    with distributed.Client(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        local_directory=folder,
        **options,
    ) as client:
        yield client


def worker_processes(client):
    return sorted(client.run(os.getpid).values())


def test_a_cluster_gives_the_bits_that_threads_give(tmp_path):
    rng = da.random.default_rng(0)
    a = rng.random((60, 50, 70), chunks=(20, 25, 30)).transpose(1, 2, 0)[:, ::2]
    b = rng.random((35, 50, 40), chunks=(10, 20, 40))
    c = np.random.default_rng(0).random((40, 60), np.float32)
    results = [
        es.einsum("jki,kjl->il", a, b),
        es.contract("jki,kjl,li->", a, b, c, alpha=1j),
        es.einsum("jki,kjl->l", a.astype("float16"), b.astype("float16") / 64),
    ]
    expected = [x.compute(scheduler="threads") for x in results]
    np.testing.assert_allclose(expected[0], np.einsum("jki,kjl->il", a.compute(), b.compute()))
    with cluster(tmp_path):
        for _ in range(3):
            assert [x.compute().tobytes() for x in results] == [x.tobytes() for x in expected]
        out = np.zeros((60, 40))
        es.einsum("jki,kjl->il", a, b, out=out)
        assert out.tobytes() == expected[0].tobytes()


def test_a_long_sum_over_operands_larger_than_memory(tmp_path):
    rng = da.random.default_rng(0)
    a, b = (rng.random((200, 640_000), chunks=(200, 5_000)) for _ in range(2))
    assert a.nbytes > 2 * MEMORY_LIMIT
    expected = sum(
        x @ y.T for x, y in (dask.compute(a.blocks[0, at], b.blocks[0, at]) for at in range(128))
    )
    with cluster(tmp_path, memory_limit=MEMORY_LIMIT) as client:
        workers = worker_processes(client)
        np.testing.assert_allclose(es.einsum("ik,jk->ij", a, b).compute(), expected)
        assert worker_processes(client) == workers  # None was restarted for its memory.


def test_a_product_whose_operand_and_result_are_larger_than_memory(tmp_path):
    rng = da.random.default_rng(0)
    a = rng.random((200_000, 600), chunks=(4_000, 200))
    b = rng.random((600, 600), chunks=300)
    assert a.nbytes > 2 * MEMORY_LIMIT
    expected = a.sum(0).compute() @ b.compute()
    with cluster(tmp_path, memory_limit=MEMORY_LIMIT) as client:
        workers = worker_processes(client)
        np.testing.assert_allclose(es.einsum("ik,kj->ij", a, b).sum(0).compute(), expected)
        assert worker_processes(client) == workers


def test_a_worker_killed_in_mid_sum_changes_no_bit(tmp_path):
    def slowly(chunk):
        time.sleep(0.02)
        return chunk

    def holds_a_partial_sum(dask_worker):
        return os.getpid() if any("einsum" in str(key) for key in dask_worker.data) else None

    a = da.random.default_rng(0).random((600, 60_000), chunks=(600, 300))
    expected = es.einsum("ik,jk->ij", a, a).compute(scheduler="threads")
    with cluster(tmp_path) as client:
        a = a.map_blocks(slowly)
        future = client.compute(es.einsum("ik,jk->ij", a, a))
        holders = []
        while not holders and not future.done():
            holders = [pid for pid in client.run(holds_a_partial_sum).values() if pid]
        assert not future.done()
        os.kill(holders[0], signal.SIGKILL)
        assert future.result(timeout=100).tobytes() == expected.tobytes()
