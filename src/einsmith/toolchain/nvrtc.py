"""Turns CUDA source into a cubin, from the cache where it can. It needs no GPU and no driver."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path
from threading import Lock
from typing import IO

from einsmith.extras import how_to_install
from einsmith.toolchain.cache import Cache, cache_folder, key_of
from einsmith.toolchain.errors import BuildError

REMEDY = how_to_install("cuda")
OLDER_REMEDY = "install 'cuda-core[cu12]<1.3' in place of the `cuda` extra"

_STANDARD = "c++20"
_importing = Lock()  # A second thread would see cuda.core half imported.


@cache
def nvrtc_version() -> str:
    try:
        from cuda.bindings import nvrtc

        _, major, minor = nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise BuildError(f"NVRTC cannot be loaded ({cause}); {REMEDY}") from None
    return f"{major}.{minor}"


def nvrtc_release() -> tuple[int, ...]:
    return tuple(map(int, nvrtc_version().split(".")))


def saved_source(source: str) -> str | None:
    """Saves the source if EINSMITH_CUDA_SOURCES names a folder, and returns the file's path."""
    if not (folder := os.environ.get("EINSMITH_CUDA_SOURCES")):
        return None
    path = Path(folder, f"kernel-{key_of(source)[:16]}.cu").expanduser().absolute()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError), path.open("x", encoding="utf-8") as file:
            file.write(source)
    except OSError as error:
        raise BuildError(
            f"cannot write {path} for EINSMITH_CUDA_SOURCES: {error.strerror}"
        ) from None
    return str(path)


def cubin_for(source: str, architecture: str) -> bytes:
    store = Cache(cache_folder(), suffix=".cubin")
    saved = saved_source(source)
    key = key_of(source, architecture, _STANDARD, nvrtc_version(), saved or "")
    if cubin := store.read(key):
        return cubin
    cubin = compile_cubin(source, architecture)
    store.store(key, cubin)
    return cubin


def compile_cubin(source: str, architecture: str, log: IO[str] | None = None) -> bytes:
    """Compiles CUDA source. `log` receives warnings, and the count of registers and spills."""
    release = nvrtc_release()
    if release >= (13,) and architecture in ("sm_70", "sm_72"):
        raise BuildError(f"NVRTC {nvrtc_version()} has dropped {architecture}; {OLDER_REMEDY}")
    try:
        with _importing:
            from cuda.core import Program, ProgramOptions
    except ImportError as error:
        raise BuildError(f"cuda.core cannot be imported ({error}); {REMEDY}") from None
    saved = saved_source(source)
    options = ProgramOptions(
        name=saved or "kernel.cu",
        lineinfo=bool(saved),
        arch=architecture,
        std=_STANDARD,
        device_as_default_execution_space=True,
        ptxas_options="--verbose" if log else None,
        no_cache=release >= (12, 9),  # Its own cache starts the driver, and a hit has no log.
    )
    try:
        return bytes(Program(source, "c++", options).compile("cubin", logs=log).code)
    except Exception as error:  # cuda.core's own classes are private.
        lines = [line for line in str(error).splitlines() if "error" in line] or [str(error)]
        message = f"NVRTC {nvrtc_version()} cannot build a kernel for {architecture}"
        raise BuildError(f"{message}: {' '.join(lines[:3])}") from None
