"""Turns C source into a loaded library, from the cache where it can."""

import ctypes
import os
import platform
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from einsmith.toolchain.cache import Cache, cache_folder, key_of
from einsmith.toolchain.compilers import (
    OPTIMISATION,
    ROOM_REMEDY,
    Compiler,
    chosen_command,
    find_compilers,
    require_compilers,
)
from einsmith.toolchain.errors import BuildError, BuildInterruptedError, NoRoomError

_SHARED_MEMORY = Path("/dev/shm")
_OTHER_COMPILER = "set EINSMITH_CC to a compiler that works, such as GCC 8 or later"


def load_library(source: str, flags: Sequence[str], cpu: str) -> ctypes.PyDLL:
    """Builds and loads a library. Calls into it keep the GIL, unless it releases that itself.

    An entry's key has two parts: what was built, and by which compiler. Where no compiler here can
    build it, any compiler's entry serves, since a cluster's nodes often have none.
    """
    if platform.machine() == "x86_64":
        # Some compilers default to their host's instructions. Told which, they build for any host.
        has_march = any(flag.startswith("-march=") for flag in flags)
        flags, cpu = flags if has_march else [*flags, "-march=x86-64"], "x86-64"
    cache = Cache(cache_folder())
    what = key_of(source, *OPTIMISATION, *flags, *chosen_command()[1:], sys.platform, cpu)
    keys = {x: f"{what}-{key_of(x.identity, *x.flags(flags))[:16]}" for x in find_compilers()}
    if library := _first_that_loads(map(cache.find, keys.values())):
        return library
    try:
        return _build_with_any(source, flags, cache, keys)
    except BuildInterruptedError:
        raise
    except BuildError:
        if library := _first_that_loads(map(cache.find, cache.keys_starting(what))):
            return library
        raise


def _first_that_loads(paths: Iterable[Path | None]) -> ctypes.PyDLL | None:
    for path in filter(None, paths):
        with suppress(OSError):  # It may have vanished, or be on a mount that forbids code.
            return ctypes.PyDLL(str(path))
    return None


def _build_with_any(
    source: str, flags: Sequence[str], cache: Cache, keys: dict[Compiler, str]
) -> ctypes.PyDLL:
    failures = []
    for compiler in require_compilers():
        try:
            return _build_anywhere(compiler, source, flags, cache, keys[compiler])
        except (BuildInterruptedError, NoRoomError):  # The next compiler would fare no better.
            raise
        except BuildError as error:
            failures.append(error)
    remedy = next((x.remedy for x in failures if x.remedy), _OTHER_COMPILER)
    raise BuildError("; ".join(x.cause for x in failures), remedy)


def _places_to_build(cache: Cache) -> Iterator[Path]:
    with suppress(FileNotFoundError):  # None of the usual folders may be writable.
        yield Path(tempfile.gettempdir())
    if cache.is_usable():
        yield cache.folder
    if _SHARED_MEMORY.is_dir():
        yield _SHARED_MEMORY


def _build_anywhere(
    compiler: Compiler, source: str, flags: Sequence[str], cache: Cache, key: str
) -> ctypes.PyDLL:
    """Builds in the first folder that is neither full nor mounted `noexec`."""
    causes = []
    for place in _places_to_build(cache):
        try:
            with tempfile.TemporaryDirectory(
                prefix="einsmith-", dir=place, ignore_cleanup_errors=True
            ) as folder:
                built = Path(folder, "kernel.so")
                compiler.build(source, flags, built)
                return _first_that_loads([cache.store(key, built.read_bytes())]) or _load(built)
        except NoRoomError as error:
            causes.append(error.cause)
        except OSError as error:
            causes.append(f"cannot write in {place}: {error.strerror}")
    raise NoRoomError(next(iter(causes), "there is no folder to build in"), ROOM_REMEDY)


def _load(built: Path) -> ctypes.PyDLL:
    try:
        return ctypes.PyDLL(str(built))
    except OSError as error:
        if os.statvfs(built).f_flag & getattr(os, "ST_NOEXEC", 0):
            raise NoRoomError(f"{built.parents[1]} is mounted noexec") from None
        raise BuildError(f"the compiler's output cannot be loaded: {error}") from None
