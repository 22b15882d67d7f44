"""Prints an export's C file: the runner, the program, and what its steps need of the kernels."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import count

from einsmith.export.code import as_comment, identifiers_in, listed
from einsmith.export.cpu import drive
from einsmith.export.cpu_accesses import AnyCpuSchedule, microkernels
from einsmith.export.cpu_features import kernel_assumptions, shared_assumptions
from einsmith.export.cpu_nests import ANY_WIDTH, nest_unit
from einsmith.export.driver import StepFunction
from einsmith.export.files import PARTS, render
from einsmith.export.interface import Interface
from einsmith.export.trimming.linking import KernelUnit, link, reached_part
from einsmith.ir import Fused, Statement
from einsmith.targets.cpu.machine import INSTRUCTION_SETS, PORTABLE
from einsmith.targets.cpu.source import (
    KernelKey,
    all_tiles,
    library_source,
    read_with_includes,
    stride_count,
    type_preamble,
    vector_preamble,
)
from einsmith.targets.includes import Includer

_MOST_STEPS_LISTED = 12
# Nothing interrupts an export.
_NEVER_STOPS = "static bool should_stop(worker *self, int64_t work) { return false; }\n"


def cpu_source(name: str, interfaces: Sequence[Interface], threads: int) -> str:
    """A library's steps are numbered in one series, and share their kernels."""
    numbers = count(1)
    drivers = [drive(interface, threads, numbers) for interface in interfaces]
    kernels = _kernels([x for driver in drivers for x in driver.launches], interfaces)
    source = partial(
        render, "cpu.c", name=name, interfaces=interfaces, drivers=drivers, kernels=kernels
    )
    program = source(runner="")
    runner = "\n".join(
        map(read_with_includes, ("kernels/call.h", "kernels/finite.h", "kernels/pad.h"))
    )
    runner += "".join(map(Includer(PARTS).read, ("state.h", "runner.h", "pad.h", "guard.h")))
    runner = reached_part(runner, identifiers_in(program))
    return source(runner=runner)


def _kernels(steps: Sequence[StepFunction], interfaces: Sequence[Interface]) -> list[str]:
    """Returns the text of each kernel, with the functions of its steps at its end."""
    by_key: dict[KernelKey, list[StepFunction]] = {}
    for function in steps:
        by_key.setdefault(replace(function.step.schedule.key, loops=""), []).append(function)
    launches = [function.step for function in steps if function.step.route != "nest"]
    adds = any(_adds(launch.statement) for launch in launches)
    shared = shared_assumptions(
        [launch.schedule for launch in launches], adds, bool(interfaces[0].scales)
    )
    strides = max(map(stride_count, by_key), default=0)
    units, headings = [], []
    for number, (key, own) in enumerate(by_key.items(), 1):
        schedules, numbers = [x.step.schedule for x in own], [str(x.number) for x in own]
        prefix = key.family + str(number) * (sum(x.family == key.family for x in by_key) > 1)
        served = as_comment(f"step{'s' * (len(own) > 1)} {', '.join(numbers)}")
        served = f"{len(own)} steps" if len(own) > _MOST_STEPS_LISTED else served
        kind = "generated loops" if key.family == "nest" else f"the {key.family} kernel"
        headings.append(f"/* Kernel {number} of {len(by_key)}, for {served}: {kind}. */")
        if key.family == "nest":
            headings[-1] += ANY_WIDTH
            units.append(nest_unit(prefix, key, [(x, _step_function(x)) for x in own]))
            continue
        axes = max(1, *(len(schedule.fields()["axes"]) for schedule in schedules))
        texts = [
            type_preamble(key, strides, axes) + _vector_choices(key, schedules) + _NEVER_STOPS,
            library_source(key, without=["kernels/call.h"]),
            Includer(PARTS).read(f"{key.family}.h"),
            "\n".join(map(_step_function, own)),
        ]
        assumed = kernel_assumptions(key, schedules, shared)
        units.append(KernelUnit(prefix, texts, {f"es_step_{x}" for x in numbers}, assumed))
    parts = link(units, taken={x.name for x in interfaces}, read_elsewhere={"needs"})
    return [f"{heading}\n{part}" for heading, part in zip(headings, parts, strict=True)]


def _vector_choices(key: KernelKey, schedules: Sequence[AnyCpuSchedule]) -> str:
    """A plan suits any vectors that are no wider than those that it was made for."""
    text = ""
    for isa in INSTRUCTION_SETS:
        if isa.vector_bytes <= key.isa.vector_bytes:
            test = _are_defined(isa.macros)
            text += "#else" if isa == PORTABLE else f"#{'elif' if text else 'if'} {test}"
            tiles, heights = microkernels(schedules, isa)
            if key.microkernel and key.microkernel.takes_whole_vectors:
                tiles = all_tiles(key)
            text += "\n" + vector_preamble(key, isa, tiles, heights)
    text += "#endif\n"
    if key.microkernel and key.microkernel.assembly:
        text += "/* A build for a processor without the instruction takes its plain loop. */\n"
        text += f"#if {_are_defined(key.isa.macros + (key.microkernel.macros or ()))}\n"
        text += "#define HAS_INSTRUCTION 1\n#else\n#define HAS_INSTRUCTION 0\n#endif\n"
    return text


def _are_defined(macros: Sequence[str]) -> str:
    return " && ".join(f"defined({macro})" for macro in macros)


def _adds(statement: Statement | Fused) -> bool:
    results = statement.results if isinstance(statement, Fused) else (statement,)
    return any(result.accumulates for result in results)


def _step_function(function: StepFunction) -> str:
    parameters = ["const es_tensors tensors", *function.parameters, "es_state *state"]
    head = listed(f"static void es_step_{function.number}(", parameters, ") {")
    return f"/* {as_comment(function.step.statement)} */\n{head}\n{function.body}\n}}\n"
