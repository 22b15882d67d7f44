"""Finds a C compiler and builds shared libraries with it."""

import errno
import importlib.util
import os
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from einsmith.toolchain.errors import C_REMEDY, BuildError, BuildInterruptedError, NoRoomError

OPTIMISATION = (
    "-std=gnu11",
    "-O2",
    "-ftree-vectorize",
    "-ffp-contract=fast",
    "-fno-strict-aliasing",
)
_LIBRARY_FLAGS = ("-pipe", "-shared", "-fPIC", "-fvisibility=hidden")
_INTERRUPTED = (-signal.SIGINT, 128 + signal.SIGINT)  # A shell script's status is the second.
# The first two are the C library's spellings, and the others are Zig's.
_DISK_FULL = (*map(os.strerror, (errno.ENOSPC, errno.EDQUOT)), "NoSpaceLeft", "DiskQuota")
_OUT_OF_MEMORY = ("out of memory", "memory exhausted", "Killed", os.strerror(errno.ENOMEM))

ROOM_REMEDY = "free some disk space, or set TMPDIR to a folder that has room and may hold programs"


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    program: Path  # If this file is replaced, the compiler is a new one.

    @property
    def is_zig(self) -> bool:
        return "ziglang" in self.command or self.program.stem == "zig"

    @property
    def identity(self) -> str:
        """Returns text that changes when the compiler does, without the cost of running it."""
        status = self.program.stat()
        return f"{self.command} {self.program} {status.st_size} {status.st_mtime_ns}"

    def version(self) -> str:
        return self.run(["--version"]).partition("\n")[0]

    def flags(self, extra: Sequence[str]) -> list[str]:
        flags = [*OPTIMISATION, *_LIBRARY_FLAGS, *extra]
        if self.is_zig:
            # Zig would spend seconds building a C library; the process has one already.
            flags = [*map(_zig_spelling, flags), "-nostdlib", "-g0"]
        return flags

    def build(self, source: str, extra_flags: Sequence[str], library: Path) -> None:
        """Writes `library`, and the source beside it."""
        source_file = library.with_suffix(".c")
        source_file.write_text(source, encoding="utf-8")
        self.run([*self.flags(extra_flags), str(source_file), "-o", str(library)], library.parent)

    def run(self, arguments: Sequence[str], temporary_folder: Path | None = None) -> str:
        name = shlex.join(self.command)
        # Its messages are searched, so they must not be translated.
        variables = {**os.environ, "LC_ALL": "C"}
        if temporary_folder:
            variables["TMPDIR"] = str(temporary_folder)
        try:
            done = subprocess.run(
                [*self.command, *arguments],
                env=variables,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                check=False,
            )
        except OSError as error:
            raise BuildError(f"cannot run the C compiler {name}: {error}") from None
        if done.returncode:
            raise _failure(name, done.returncode, done.stderr.splitlines())
        return done.stdout


def _failure(compiler: str, status: int, lines: Sequence[str]) -> BuildError:
    if status in _INTERRUPTED:
        return BuildInterruptedError(f"the C compiler {compiler} was interrupted")
    for line in lines:
        if any(sign in line for sign in _DISK_FULL):
            return NoRoomError(
                f"the C compiler {compiler} found the disk full: {line}", ROOM_REMEDY
            )
        if any(sign in line for sign in _OUT_OF_MEMORY):
            cause = f"the C compiler {compiler} ran out of memory: {line}"
            return BuildError(cause, "give the process more memory")
    lines = lines or [f"exit status {status}"]
    cause = next((line for line in lines if "error" in line), lines[-1])
    return BuildError(f"the C compiler {compiler} failed: {cause}")


def _zig_spelling(flag: str) -> str:
    name, _, cpu = flag.partition("=")
    cpu = cpu.replace("armv8.2-a", "generic+v8_2a")
    return f"{name}={cpu.replace('-', '_')}" if name == "-march" else flag


def zig_tool(*arguments: str) -> Compiler | None:
    """Returns one of the programs in the `ziglang` package, if that is installed."""
    package = importlib.util.find_spec("ziglang")
    if not package or not package.origin:
        return None
    return Compiler((sys.executable, "-m", "ziglang", *arguments), Path(package.origin))


def chosen_command() -> list[str]:
    """Returns the words of `EINSMITH_CC`. An unclosed quote makes one word that names nothing."""
    text = os.environ.get("EINSMITH_CC", "")
    try:
        return shlex.split(text)
    except ValueError:
        return [text]


@cache
def find_compilers() -> tuple[Compiler, ...]:
    """Returns the compilers to try, best first. `EINSMITH_CC`, if set, is the only one."""
    chosen = chosen_command()
    found: dict[Path, Compiler] = {}
    for name, *arguments in [chosen] if chosen else [["cc"], ["gcc"], ["clang"]]:
        if path := shutil.which(name):
            program = Path(path).resolve()
            found.setdefault(program, Compiler((path, *arguments), program))
    if not chosen and (zig := zig_tool("cc")):
        found[zig.program] = zig
    return tuple(found.values())


def require_compilers() -> tuple[Compiler, ...]:
    if compilers := find_compilers():
        return compilers
    if chosen := os.environ.get("EINSMITH_CC", "").strip():
        raise BuildError(
            f"EINSMITH_CC is {chosen!r}, which is not a program", "correct or unset it"
        )
    raise BuildError("no C compiler was found", C_REMEDY)
