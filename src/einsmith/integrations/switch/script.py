"""Runs a script inside the switch, as `python` would run it."""

import atexit
import builtins
import os
import pkgutil
import runpy
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from importlib.machinery import SourceFileLoader
from types import ModuleType, TracebackType
from typing import NoReturn

from einsmith.integrations.switch.block import accelerate
from einsmith.integrations.switch.ledger import CallReport

_BAD_INPUT = 2
# NumPy and SciPy each have an OpenBLAS, whose idle threads spin for long on the cores that the
# other's, OpenMP's and ours need. 2**21 cycles still cover the gap between calls in a loop.
_BLAS_SPIN = "OPENBLAS_THREAD_TIMEOUT", "21"


def run_script(arguments: Sequence[str]) -> None:
    """The switch stays on until Python exits, for the script's threads and exit handlers."""
    precision = None
    if arguments[0].partition("=")[0] == "--precision":
        _, precision, *arguments = [*arguments[0].split("=", 1), *arguments[1:], ""]
        if not (arguments := arguments[:-1]) or precision.lower() != "fast":
            _refuse("--precision takes only fast, and then a script must follow")
    if arguments[0] == "--" and arguments[1:]:
        arguments = arguments[1:]
    target, *rest = arguments
    is_module = target == "-m"
    if not (rest if is_module else os.path.exists(target)):
        problem = "-m needs a module's name" if is_module else f"there is no script {target!r}"
        if not is_module and target.startswith("-"):
            problem += "; give Python's options as `python OPTIONS -m einsmith accelerate SCRIPT`"
        _refuse(problem)
    os.environ.setdefault(*_BLAS_SPIN)  # OpenBLAS reads this only as it loads.
    block = ExitStack()
    report = block.enter_context(accelerate(precision=precision))
    atexit.register(_finish, block, report, os.getpid())
    sys.argv[:] = rest if is_module else arguments
    try:
        if is_module:
            _look_first_in(os.getcwd())
            runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
        elif pkgutil.get_importer(target):  # It is a folder or a zip file.
            runpy.run_path(target, run_name="__main__")
        else:
            _run_file(os.path.abspath(target))
    except Exception as error:
        error.__traceback__ = _from_script(error.__traceback__)
        sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(1)


def _refuse(problem: str) -> NoReturn:
    print(f"einsmith: {problem}", file=sys.stderr)
    sys.exit(_BAD_INPUT)


def _look_first_in(folder: str) -> None:
    if not sys.flags.safe_path:
        sys.path[0] = folder


def _run_file(path: str) -> None:
    """`runpy` would withdraw the module at its last line, while its threads may still need it."""
    _look_first_in(os.path.dirname(os.path.realpath(path)))
    main = sys.modules["__main__"] = ModuleType("__main__")
    loader = SourceFileLoader("__main__", path)
    vars(main).update(__file__=path, __cached__=None, __loader__=loader, __builtins__=builtins)
    exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(main))


def _from_script(trace: TracebackType | None) -> TracebackType | None:
    while trace and trace.tb_frame.f_globals["__name__"] in (__name__, "runpy"):
        trace = trace.tb_next
    return trace


def _finish(block: ExitStack, report: CallReport, process: int) -> None:
    block.close()
    if os.getpid() == process:
        with suppress(OSError, ValueError):  # The script may have closed either stream.
            sys.stdout.flush()
            print(f"\n{report}", file=sys.stderr)
