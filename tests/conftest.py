import os
import signal

import pytest

import einsmith as es


@pytest.fixture(scope="session", autouse=True)
def kernel_cache(tmp_path_factory):
    """The suite builds its own kernels, unless it is told where to keep them."""
    os.environ.setdefault("EINSMITH_CACHE_DIR", str(tmp_path_factory.mktemp("kernels")))


@pytest.fixture(scope="session", autouse=True)
def ctrl_c_arrives():
    """A suite started in the background inherits an ignored SIGINT, and would pass that on."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def library_kernels(monkeypatch):
    """Only a statement that has no other way gets a loop nest."""
    from einsmith.export import cpu
    from einsmith.planning import nests
    from einsmith.runtime import plan_cache

    plan_cache.clear()
    monkeypatch.setattr(nests, "_WORTH_GENERATING", float("inf"))
    monkeypatch.setattr(cpu, "_is_as_fast", lambda *_: False)
    yield
    plan_cache.clear()


@pytest.fixture
def set_threads():
    yield es.set_num_threads
    es.set_num_threads(None)
