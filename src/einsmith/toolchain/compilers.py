"""Finds a C compiler and builds shared libraries with it."""

import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from einsmith.toolchain.errors import BuildError

OPTIMISATION = (
    "-std=gnu11",
    "-O2",
    "-ftree-vectorize",
    "-ffp-contract=fast",
    "-fno-strict-aliasing",
)
_LIBRARY_FLAGS = ("-pipe", "-shared", "-fPIC", "-fvisibility=hidden")


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    program: Path  # the file whose replacement means a new compiler

    @property
    def is_zig(self) -> bool:
        return "ziglang" in self.command or self.program.stem == "zig"

    @property
    def identity(self) -> str:
        """Changes when the compiler does. Asking for its version would cost a process."""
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
        self.run([*self.flags(extra_flags), str(source_file), "-o", str(library)])

    def run(self, arguments: Sequence[str]) -> str:
        name = shlex.join(self.command)
        try:
            done = subprocess.run(
                [*self.command, *arguments],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                check=False,
            )
        except OSError as error:
            raise BuildError(f"cannot run the C compiler {name}: {error}") from None
        if done.returncode:
            lines = done.stderr.splitlines() or [f"exit status {done.returncode}"]
            cause = next((line for line in lines if "error" in line), lines[-1])
            raise BuildError(f"the C compiler {name} failed: {cause}")
        return done.stdout


def _zig_spelling(flag: str) -> str:
    name, _, cpu = flag.partition("=")
    return f"{name}={cpu.replace('-', '_')}" if name == "-march" else flag


def zig_tool(*arguments: str) -> Compiler | None:
    """One of the programs in the `ziglang` package, if that is installed."""
    package = importlib.util.find_spec("ziglang")
    if not package or not package.origin:
        return None
    return Compiler((sys.executable, "-m", "ziglang", *arguments), Path(package.origin))


@cache
def find_compilers() -> tuple[Compiler, ...]:
    """The compilers to try, best first. `EINSMITH_CC`, if set, is the only one."""
    try:
        chosen = shlex.split(os.environ.get("EINSMITH_CC", ""))
    except ValueError:
        return ()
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
        raise BuildError(f"EINSMITH_CC is {chosen!r}, which is not a program")
    raise BuildError("no C compiler was found")
