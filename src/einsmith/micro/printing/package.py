"""Prints a quantised model's header, its self-test and its Arduino sketch."""

import re
from collections.abc import Callable
from functools import partial

import numpy as np

from einsmith.ir.dtypes import Array
from einsmith.micro.printing.unit import TranslationUnit
from einsmith.micro.program.values import split_rows
from einsmith.version import __version__

_SELF_TEST_CALLS = 8
_SYSTEM_HEADERS = re.compile(
    r"assert|complex|w?ctype|errno|features|fenv|float|iso646|limits|locale|(tg)?math|setjmp|signal"
    r"|std(align|arg|atomic|bit|bool|ckdint|def|int|io|lib|noreturn)|strings?|threads|time|[uw]char"
    r"|inttypes|unistd|arduino",
    re.IGNORECASE,  # Some file systems ignore case too.
)


def header_notes(name: str) -> list[str]:
    note = f"{name}.h is also a system header, so keep its folder off the include path"
    return [note] if _SYSTEM_HEADERS.fullmatch(name) else []


def _scale_literal(scale: float) -> str:
    """Prints a scale as a float, or as a double if a float would lose it."""
    return f"{float(scale)}f" if 1e-37 < scale < 1e38 else str(float(scale))


def model_header(unit: TranslationUnit) -> str:
    facts = {"scale_literal": _scale_literal, "printable": partial(re.sub, r"[^ -Z_a-z]|\?", "_")}
    return unit.render("model.h", version=__version__, **facts)


def self_test(unit: TranslationUnit, given: Array, run: Callable[[Array], Array]) -> str:
    """Returns a test on one row of inputs, which a model with state is given several times."""
    calls = _SELF_TEST_CALLS if unit.state else 1
    row = np.append(given, run(np.repeat(given, calls, axis=0))[-1])
    parts = split_rows(row[None], unit.ports.values())
    known = {name: parts[port][0].tolist() for name, port in unit.ports.items()}
    return unit.render("test.c", known=known, calls=calls)


def sketch(unit: TranslationUnit, folder_name: str, has_self_test: bool) -> tuple[str, str]:
    """Returns a sketch's file name and text. Arduino's tools want it named after its folder."""
    stem = folder_name if re.fullmatch(r"\w[\w.-]{0,62}", folder_name, re.ASCII) else unit.name
    return f"{stem}.ino", unit.render("sketch.ino", has_self_test=has_self_test)


def check_fits(unit: TranslationUnit) -> None:
    """Refuses a model that the chip's compiler or its pointers cannot address."""
    chip = unit.chip
    arrays = {x.name: unit.table_bytes(x) for x in (*unit.tables, *unit.ports.values())}
    arrays |= {"the arena": unit.arena.bytes, "the state": unit.state_bytes}
    for name, size in arrays.items():
        if size > chip.most_array_bytes:
            limit = f"an array on {chip.description} holds {chip.most_array_bytes:,} at most"
            raise ValueError(f"{name} would take {size:,} bytes, but {limit}")
    if unit.constant_bytes > chip.most_constant_bytes:
        limit = f"{chip.description} can address {chip.most_constant_bytes:,}"
        raise ValueError(f"the constants take {unit.constant_bytes:,} bytes, but {limit}")
