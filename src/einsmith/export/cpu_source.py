"""Joins an export's kernels into one C file.

C has no namespaces. So each kernel's macros end with its part of the file, and where it declares a
name that is taken, a macro gives that a number.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from einsmith.export.cpu import axes_of, drive
from einsmith.export.driver import StepFunction
from einsmith.export.files import PARTS, render
from einsmith.export.interface import Interface
from einsmith.targets.cpu.machine import INSTRUCTION_SETS, PORTABLE
from einsmith.targets.cpu.source import (
    KernelKey,
    read_with_includes,
    type_preamble,
    vector_preamble,
)
from einsmith.targets.includes import Includer

_DECLARATIONS = [
    r"^(?:INLINE|NOINLINE|SETUP|EXPORT|static) [^=;({]*?\b(\w+)[(\[]",  # functions and arrays
    r"^static \w+ \(\*const (\w+)\[",
    r"^\} (\w+);",
    r"^typedef [^\n]*?\b(\w+)(?: __attribute__[^\n]*)?;",
]


class _Kernel(NamedTuple):
    family: str
    renamed: dict[str, str]
    text: str
    launches: list[StepFunction]
    macros: list[str]


def cpu_source(interface: Interface, threads: int) -> str:
    driver = drive(interface, threads)
    by_key: dict[KernelKey, list[StepFunction]] = {}
    for launch in driver.launches:
        assert launch.step.schedule
        by_key.setdefault(launch.step.schedule.key, []).append(launch)
    kernels, taken = [], {interface.name}
    for number, (key, launches) in enumerate(by_key.items(), 1):
        text = _kernel_text(key, launches)
        declared = _declared_in(text)
        renamed = {name: f"es{number}_{name}" for name in declared if name in taken}
        macros = [*dict.fromkeys(re.findall(r"^#define (\w+)", text, re.MULTILINE)), *renamed]
        kernels.append(_Kernel(key.family, renamed, text, launches, macros))
        taken.update(declared)
    has_guards = "es_is_finite(" in driver.text
    shared = [
        "state.h",
        "runner.h",
        *["pad.h"] * bool(driver.slab_rank),
        *["guard.h"] * has_guards,
    ]
    return render(
        "cpu.c",
        interface=interface,
        driver=driver,
        contract="\n".join(
            map(
                read_with_includes,
                [
                    "kernels/call.h",
                    *["kernels/finite.h"] * has_guards,
                    *["kernels/pad.h"] * bool(driver.slab_rank),
                ],
            )
        ),
        shared="".join(map(Includer(PARTS).read, shared)),
        kernels=kernels,
    )


def _kernel_text(key: KernelKey, launches: Sequence[StepFunction]) -> str:
    axes = max(1, *(len(axes_of(x.step.schedule)) for x in launches if x.step.schedule))
    return (
        type_preamble(key)
        + f"#define AXES {axes}\n\n"
        + _vector_choices(key)
        + "\n"
        + read_with_includes(f"{key.family}/{key.family}.c", without=["kernels/call.h"])
        + "\n"
        + Includer(PARTS).read(f"{key.family}.h").rstrip()
    )


def _vector_choices(key: KernelKey) -> str:
    """A plan suits any vectors that are no wider than those that it was made for."""
    text = ""
    for isa in INSTRUCTION_SETS:
        if isa.macros and isa.vector_bytes <= key.isa.vector_bytes:
            condition = " && ".join(f"defined({macro})" for macro in isa.macros)
            text += f"#{'elif' if text else 'if'} {condition}\n{vector_preamble(key, isa)}"
    return f"{text}#else\n{vector_preamble(key, PORTABLE)}#endif\n"


def _declared_in(kernel: str) -> list[str]:
    """The names that have the file's scope."""
    code = re.sub(r"/\*.*?\*/", "", kernel, flags=re.DOTALL)
    names = [x for pattern in _DECLARATIONS for x in re.findall(pattern, code, re.MULTILINE)]
    for members in re.findall(r"^(?:typedef )?enum \{(.*?)\}", code, re.MULTILINE | re.DOTALL):
        names += re.findall(r"(?:^|,)\s*([A-Z]\w*)", members)
    names += [f"multiply_{mr}x{nv}" for mr, nv in re.findall(r"X\((\d), (\d)\)", code)]
    names += [f"sum_strip_{mr}" for mr in re.findall(r"X\((\d)\)", code)]
    return sorted(set(names))
