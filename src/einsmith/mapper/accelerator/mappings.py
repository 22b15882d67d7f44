"""Reads and prints mappings such as `{DRAM: "M4 K2"}`, with each level's loops outermost first."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from einsmith.files import errors_in
from einsmith.frontends.documents import unknown
from einsmith.mapper.accelerator.task import MappedLoop, MappedLoops, Task

LoopsByName = Mapping[str, Sequence[MappedLoop]]  # The keys are levels' names.

_LOOP = re.compile(r"([^\W\d]\w*?)(?: ?[=:] ?| )?([0-9]{1,18})(?![\w=:])")


def mapping_text(task: Task, loops: MappedLoops) -> dict[str, str]:
    return {
        level.name: " ".join(f"{name}{'=' * name[-1].isdigit()}{size}" for name, size in own)
        for level, own in zip(task.architecture.levels, loops, strict=True)
        if own
    }


def parse_loops(given: Any) -> list[MappedLoop]:
    if isinstance(given, Mapping):
        given = [f"{name}={size}" for name, size in given.items()]
    if isinstance(given, list | tuple):
        given = " ".join(map(str, given))
    text = " ".join(re.sub("[,;]", " ", "" if given is None else str(given)).split())
    for word in _LOOP.sub("", text).split():
        raise ValueError(f'cannot read {word!r:.80}; write loops as in "M4 K2"')
    return [(name, int(size)) for name, size in _LOOP.findall(text)]


def parse_mapping(document: Any) -> dict[str, list[MappedLoop]]:
    """Parses a mapping, or a result that `--json` printed."""
    if isinstance(document, Mapping) and isinstance(document.get("mapping"), Mapping):
        document = document["mapping"]
    if not isinstance(document, Mapping):
        raise ValueError(
            f'a mapping gives levels their loops, as in {{DRAM: "M4 K2"}}, unlike {document!r:.80}'
        )
    levels = {}
    for name, given in document.items():
        with errors_in(f"{name!s:.80}"):
            levels[str(name)] = parse_loops(given)
    return levels


def loops_of(task: Task, given: LoopsByName) -> MappedLoops:
    names = [level.name for level in task.architecture.levels]
    places = {x.lower(): at for at, x in enumerate(names)} | {x: at for at, x in enumerate(names)}
    loops: dict[int, dict[str, int]] = {}
    for level, own in given.items():
        at = places.get(level, places.get(level.lower()))
        if at is None and not own:
            continue
        if at is None:
            raise ValueError(unknown("level with loops named", level, names))
        if at in loops:
            raise ValueError(f"{names[at]} is given loops twice")
        loops[at] = {}
        for spelled, size in ((name, size) for name, size in own if size != 1):
            if (name := spelled.upper()) not in task.nest.sizes:
                raise ValueError(
                    f"{level}: {unknown('dimension to loop over named', spelled, task.nest.sizes)}"
                )
            if name in loops[at]:
                raise ValueError(f"{level} has two loops over {name}")
            loops[at][name] = size
    return tuple(tuple(loops.get(at, {}).items()) for at in range(len(names)))
