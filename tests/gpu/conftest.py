"""These tests run on a real GPU, or on the emulator if EINSMITH_TEST_GPU is `emulated`."""

import os

import pytest

from einsmith.runtime import plan_cache


@pytest.fixture(scope="session")
def _emulator(kernel_cache):
    if os.environ.get("EINSMITH_TEST_GPU") != "emulated":
        return None
    from emulator import Emulator

    return Emulator()


@pytest.fixture(autouse=True)
def become(_emulator):
    """`become(80)` makes the GPU an sm_80. A real one runs the test as whatever it is."""
    plan_cache.clear()
    if _emulator is None:
        return lambda capability, multiprocessors=3: None
    _emulator.become(90)
    return _emulator.become


@pytest.fixture
def emulator(_emulator):
    return _emulator or pytest.skip("it looks inside the emulator")


@pytest.fixture
def torch(_emulator):
    if _emulator:
        pytest.skip("it needs PyTorch on a real GPU")
    return pytest.importorskip("torch")
