"""These tests run on a real GPU, or on the emulator if EINSMITH_TEST_GPU is `emulated`."""

import os

import pytest

from einsmith.runtime import plan_cache


@pytest.fixture(scope="session")
def emulator_if_any(kernel_cache):
    if os.environ.get("EINSMITH_TEST_GPU") != "emulated":
        return None
    from emulator import Emulator

    return Emulator()


@pytest.fixture(autouse=True)
def become(emulator_if_any):
    """`become(80)` makes the GPU an sm_80. A real one runs the test as whatever it is."""
    plan_cache.clear()
    if emulator_if_any is None:
        return lambda capability, multiprocessors=3: None
    emulator_if_any.become(90)
    return emulator_if_any.become


@pytest.fixture
def emulator(emulator_if_any):
    return emulator_if_any or pytest.skip("it looks inside the emulator")


@pytest.fixture
def real_gpu(emulator_if_any):
    if emulator_if_any:
        pytest.skip("it needs a real GPU")


@pytest.fixture
def torch(emulator_if_any, monkeypatch):
    module = pytest.importorskip("torch")
    if emulator_if_any:
        from emulator.tensors import disguise

        disguise(module, monkeypatch)
    return module
