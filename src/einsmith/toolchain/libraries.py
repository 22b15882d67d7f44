"""Turns C source into a loaded library, from the cache where it can."""

import ctypes
import os
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from einsmith.toolchain.cache import Cache, cache_folder, key_of
from einsmith.toolchain.compilers import Compiler, require_compilers
from einsmith.toolchain.errors import BuildError


def load_library(source: str, flags: Sequence[str], cpu: str) -> ctypes.PyDLL:
    """Calls into the library keep the interpreter's lock; it must release that itself."""
    if os.name != "posix":
        raise BuildError("the kernels need POSIX threads (on Windows, use WSL)")
    cache = Cache(cache_folder())
    keys = {
        compiler: key_of(source, *compiler.flags(flags), compiler.identity, cpu)
        for compiler in require_compilers()
    }
    for key in keys.values():
        if library := _try_loading(cache.find(key)):
            return library
    failures = []
    for compiler, key in keys.items():
        try:
            return _build(compiler, source, flags, cache, key)
        except (BuildError, OSError) as error:
            failures.append(str(error))
    raise BuildError("; ".join(failures))


def _try_loading(path: Path | None) -> ctypes.PyDLL | None:
    if path:
        with suppress(OSError):  # it may have vanished, or be on a mount that forbids code
            return ctypes.PyDLL(str(path))
    return None


def _build(
    compiler: Compiler, source: str, flags: Sequence[str], cache: Cache, key: str
) -> ctypes.PyDLL:
    with tempfile.TemporaryDirectory(prefix="einsmith-", ignore_cleanup_errors=True) as folder:
        built = Path(folder, "kernel.so")
        compiler.build(source, flags, built)
        return _try_loading(cache.store(key, built.read_bytes())) or ctypes.PyDLL(str(built))
