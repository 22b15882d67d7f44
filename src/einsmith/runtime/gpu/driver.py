"""The CUDA driver: what a card is like, its context, and loading code."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, cached_property
from typing import Any

from einsmith.targets.gpu.devices import RESERVED_SHARED_BYTES, Device, typical_device
from einsmith.toolchain.errors import BuildError
from einsmith.toolchain.nvrtc import OLDER_REMEDY, REMEDY, cubin_for, nvrtc_release

_COPY_EFFICIENCY = 0.89  # of the memory bus's nominal rate


class DriverError(RuntimeError):
    """The CUDA driver is missing, or refused a request."""


@cache
def api() -> Any:
    """The module `cuda.bindings.driver`, ready for use."""
    try:
        from cuda.bindings import driver
    except ImportError:
        raise BuildError(f"GPU arrays need the package cuda.bindings; {REMEDY}") from None
    try:
        check(driver.cuInit(0), "start")
    except RuntimeError as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise DriverError(f"there is no working NVIDIA driver and GPU: {cause}") from None
    return driver


def check(answer: tuple[Any, ...], action: str) -> Any:
    """The value that follows a call's status."""
    if answer[0]:
        raise DriverError(f"CUDA could not {action}: {answer[0].name}")
    return answer[-1]


def device_count() -> int:
    return int(check(api().cuDeviceGetCount(), "count the GPUs"))


def _load_module(cubin: bytes) -> Any:
    answer = api().cuModuleLoadData(cubin)
    if answer[0]:
        runs = check(api().cuDriverGetVersion(), "read the driver's version") // 1000
        if runs < (built_for := nvrtc_release()[0]):
            raise DriverError(
                f"the NVIDIA driver runs CUDA {runs}, but NVRTC builds for CUDA {built_for}: "
                f"update the driver, or {OLDER_REMEDY}"
            )
    return check(answer, "load a kernel")


class Card:
    """One GPU, in the primary context that PyTorch and CuPy also use."""

    def __init__(self, index: int) -> None:
        self._index = index
        self.handle = check(api().cuDeviceGet(index), f"find GPU {index}")
        self.device = self._describe()
        self._architecture = self.device.architecture
        self._functions: dict[str, Any] = {}

    @cached_property
    def context(self) -> Any:
        """It takes much of the GPU's memory, so a card that is only planned for gets none."""
        return check(api().cuDevicePrimaryCtxRetain(self.handle), f"use GPU {self._index}")

    def _attribute(self, name: str) -> int:
        cuda = api()
        attribute = getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(check(cuda.cuDeviceGetAttribute(attribute, self.handle), f"read {name}"))

    def _describe(self) -> Device:
        read = self._attribute
        typical = typical_device(
            10 * read("COMPUTE_CAPABILITY_MAJOR") + read("COMPUTE_CAPABILITY_MINOR")
        )
        name = check(api().cuDeviceGetName(256, self.handle), "read the GPU's name")
        bus_rate = 2e-6 * read("MEMORY_CLOCK_RATE") * read("GLOBAL_MEMORY_BUS_WIDTH") / 8
        return replace(
            typical,
            name=name.partition(b"\0")[0].decode(errors="replace"),
            multiprocessors=read("MULTIPROCESSOR_COUNT"),
            gigabytes_per_second=bus_rate * _COPY_EFFICIENCY or typical.gigabytes_per_second,
            l2_bytes=read("L2_CACHE_SIZE"),
            shared_bytes=read("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN") + RESERVED_SHARED_BYTES,
            memory_bytes=int(check(api().cuDeviceTotalMem(self.handle), "read the memory's size")),
            resident_threads=read("MAX_THREADS_PER_MULTIPROCESSOR"),
        )

    @contextmanager
    def made_current(self) -> Iterator[None]:
        """The caller's thread may have another GPU's context, or none."""
        check(api().cuCtxPushCurrent(self.context), "switch to the arrays' GPU")
        try:
            yield
        finally:
            api().cuCtxPopCurrent()

    def function(self, source: str, name: str) -> Any:
        """Kernels stay loaded, since a CUDA graph may hold them."""
        if source not in self._functions:
            cuda, cubin = api(), cubin_for(source, self._architecture)
            limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            with self.made_current():
                module = _load_module(cubin)
                function = check(cuda.cuModuleGetFunction(module, name.encode()), "find a kernel")
                most = self.device.block_shared_bytes
                check(cuda.cuFuncSetAttribute(function, limit, most), "grant shared memory")
            self._functions[source] = function
        return self._functions[source]


card = cache(Card)
