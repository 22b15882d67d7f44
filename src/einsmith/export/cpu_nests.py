"""Prints the steps of an export that are generated loop nests."""

import re
from collections.abc import Sequence

from einsmith.export.code import Code, identifiers_in
from einsmith.export.cpu_features import types_other_than
from einsmith.export.driver import Body, StepFunction
from einsmith.export.trimming.folding import Assumptions
from einsmith.export.trimming.linking import KernelUnit
from einsmith.ir.dtypes import name_of
from einsmith.planning.plan import Launch
from einsmith.targets.cpu.source import KernelKey, library_source, type_preamble, vector_preamble

_MOST_TASKS = 256  # The code may meet many more threads than it was planned for.
ANY_WIDTH = '\n#pragma GCC diagnostic ignored "-Wpsabi" /* A compiler may split these vectors. */'
# Nothing interrupts an export.
_LISTENING = re.compile(r"^ *if \(should_stop\(.*\n", re.MULTILINE)


def nest_body(launch: Launch) -> Body:
    schedule, code = launch.schedule, Code()
    tasks = schedule.tasks if schedule.in_parts else min(schedule.tiling.tiles, _MOST_TASKS)
    table = [f"tensors[{at}]" for at in range(len(launch.accesses))]
    table += [f"(const void *)(intptr_t){name}" for name in schedule.variables]
    code.add_list("const void *const es_table[] = {", table, "};")
    code.add(f"const needs es_needs = {{{tasks}, {schedule.fields()['scratch_bytes']}}};")
    code.add("const es_launch es_own = {NULL, work, &es_needs, {.a = (const char *)es_table}};")
    code.add("es_join(state);")
    code.add(f"es_enqueue(state, es_own, {schedule.estimate.cycles:.2g}, es_needs.scratch_bytes);")
    code.add("es_wait(state);")
    return Body(str(code), launch.accesses, takes_origins=True)


def nest_unit(prefix: str, key: KernelKey, steps: Sequence[tuple[StepFunction, str]]) -> KernelUnit:
    """Each step comes with its function's text. The loops are for one width of vectors."""
    parts = []
    for step, function in steps:
        text = _LISTENING.sub("", step.step.schedule.key.loops).replace("EXPORT ", "static ")
        own = rf"es_\1_{step.number}"
        parts.append(
            re.sub(r"(?<![\w[])(run|run_lacking|work)(?=[(), ])", own, f"{text}\n{function}")
        )
    texts = [
        type_preamble(key, 0, 0) + vector_preamble(key, key.isa, (), ()),
        library_source(key, without=["kernels/call.h"]),
    ]
    code = "\n".join(parts)
    macros = {} if key.isa.vector_bytes == 64 else {"HAS_AVX512": "0", "PARTIAL_IS_PLAIN": "0"}
    arrays = [x for step, _ in steps for x in step.step.schedule.tiling.arrays.values()]
    types = map(name_of, (*key.dtypes, *(x.layout.dtype for x in arrays)))
    assumed = Assumptions(macros, never=types_other_than(types))
    return KernelUnit(prefix, texts, set(identifiers_in(code)), assumed, code)
