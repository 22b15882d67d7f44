"""Prints an export's C file: the runner, the program, and what its steps need of the kernels."""

from collections.abc import Sequence

from einsmith.export.code import as_comment, identifiers_in, listed
from einsmith.export.cpu import drive
from einsmith.export.cpu_features import kernel_assumptions, microkernels, shared_assumptions
from einsmith.export.driver import StepFunction
from einsmith.export.files import PARTS, render
from einsmith.export.interface import Interface
from einsmith.export.trimming.linking import TranslationUnit, link, reached_part
from einsmith.ir import Fused, Statement
from einsmith.targets.cpu.machine import INSTRUCTION_SETS, PORTABLE
from einsmith.targets.cpu.source import (
    KernelKey,
    library_source,
    read_with_includes,
    stride_count,
    type_preamble,
    vector_preamble,
)
from einsmith.targets.includes import Includer

# Nothing interrupts an export.
_NEVER_STOPS = "static bool should_stop(worker *self, int64_t work) { return false; }\n"


def cpu_source(interface: Interface, threads: int) -> str:
    driver = drive(interface, threads)
    kernels = _kernels(driver.launches, interface.name)
    program = render("cpu.c", interface=interface, driver=driver, kernels=kernels, runner="")
    runner = "\n".join(
        map(read_with_includes, ("kernels/call.h", "kernels/finite.h", "kernels/pad.h"))
    )
    runner += "".join(map(Includer(PARTS).read, ("state.h", "runner.h", "pad.h", "guard.h")))
    runner = reached_part(runner, identifiers_in(program))
    return render("cpu.c", interface=interface, driver=driver, kernels=kernels, runner=runner)


def _kernels(launches: Sequence[StepFunction], name: str) -> list[str]:
    """Returns the text of each kernel, with the functions of its steps at its end."""
    by_key: dict[KernelKey, list[StepFunction]] = {}
    for launch in launches:
        assert launch.step.schedule
        by_key.setdefault(launch.step.schedule.key, []).append(launch)
    adds = any(_adds(launch.step.statement) for launch in launches)
    shared = shared_assumptions([x.step.schedule for x in launches if x.step.schedule], adds)
    strides = max(map(stride_count, by_key), default=0)
    units, headings = [], []
    for number, (key, own) in enumerate(by_key.items(), 1):
        schedules = [x.step.schedule for x in own if x.step.schedule]
        axes = max(1, *(len(x.fields()["axes"]) for x in schedules))
        choices = ""
        # A plan suits any vectors that are no wider than those that it was made for.
        for isa in INSTRUCTION_SETS:
            if isa.vector_bytes <= key.isa.vector_bytes:
                test = " && ".join(f"defined({macro})" for macro in isa.macros)
                choices += "#else" if isa == PORTABLE else f"#{'elif' if choices else 'if'} {test}"
                choices += "\n" + vector_preamble(key, isa, *microkernels(schedules, isa))
        texts = [
            type_preamble(key, strides, axes) + choices + "#endif\n" + _NEVER_STOPS,
            library_source(key, without=["kernels/call.h"]),
            Includer(PARTS).read(f"{key.family}.h"),
            "/* The plans of its steps. */\n\n" + "\n".join(map(_step_function, own)),
        ]
        is_alone = sum(x.family == key.family for x in by_key) == 1
        prefix, numbers = key.family + str(number) * (not is_alone), [x.number for x in own]
        roots = {f"es_step_{x}" for x in numbers}
        units.append(
            TranslationUnit(prefix, texts, roots, kernel_assumptions(key, schedules, shared))
        )
        steps = as_comment(f"step{'s' * (len(own) > 1)} {', '.join(map(str, numbers))}")
        headings.append(
            f"/* Kernel {number} of {len(by_key)}, for {steps}: the {key.family} kernel. */"
        )
    return [f"{x}\n{y}" for x, y in zip(headings, link(units, {name}, {"needs"}), strict=True)]


def _adds(statement: Statement | Fused) -> bool:
    results = statement.results if isinstance(statement, Fused) else (statement,)
    return any(result.accumulates for result in results)


def _step_function(launch: StepFunction) -> str:
    parameters = ["const es_tensors tensors", *launch.parameters, "es_state *state"]
    head = listed(f"static void es_step_{launch.number}(", parameters, ") {")
    return f"/* {as_comment(launch.step.statement)} */\n{head}\n{launch.body}\n}}\n"
