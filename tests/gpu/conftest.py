"""These tests run on a real GPU, or on the emulator if EINSMITH_TEST_GPU is `emulated`."""

import os
from dataclasses import replace

import pytest

from einsmith.runtime import plan_cache
from einsmith.runtime.gpu import driver
from einsmith.targets.gpu.devices import Rates, typical_device

MODE = os.environ.get("EINSMITH_TEST_GPU")


@pytest.fixture(scope="session")
def emulator_if_any(kernel_cache):
    if MODE != "emulated":
        if MODE == "unpooled":  # so that memcheck sees each array's ends
            import cupy

            cupy.cuda.set_allocator(None)
        return None
    from emulator import Emulator

    return Emulator()


@pytest.fixture(autouse=True)
def leave_after_a_fault(emulator_if_any, request):
    """A kernel's fault would fail every later test of its process. ./test-gpu starts another."""
    yield
    if emulator_if_any:
        return
    try:
        with driver.card(0).made_current():
            driver.check(driver.api().cuStreamSynchronize(0), "finish a test's kernels")
    except driver.DriverError as error:
        request.session.shouldstop = str(error)
        raise


@pytest.fixture(autouse=True)
def become(emulator_if_any, monkeypatch):
    """`become(80)` makes the GPU a small sm_80. A real one is planned for as one, if it can be."""
    plan_cache.clear()
    if emulator_if_any:
        emulator_if_any.become(90)
        return emulator_if_any.become
    card = driver.card(0)
    own = card.device

    def plan_for(capability, multiprocessors=3):
        wanted = zip(typical_device(capability).rates, own.rates, strict=True)
        rates = Rates(*(rate * bool(has) for rate, has in wanted))
        monkeypatch.setattr(
            card, "device", replace(own, multiprocessors=multiprocessors, rates=rates)
        )

    return plan_for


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
