"""Reads and prints mappings such as `{DRAM: "M4 K2"}`, with each level's loops outermost first.

Where a memory may choose, its loops are followed by what it keeps, as in `"M4 keeps in out"`.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from einsmith.files import errors_in
from einsmith.frontends.documents import check_known, unknown
from einsmith.mapper.accelerator.architecture import OPERANDS, Architecture, Memory
from einsmith.mapper.accelerator.task import MappedLoop, MappedLoops, Task

LoopsByName = Mapping[str, Sequence[MappedLoop]]  # The keys are levels' names.

FORMAT = 2  # It numbers the JSON. Format 1 had no number, no `keeps` and no remainders.

_KEEPS = re.compile(r"\bkeeps\b(?! ?[=:]? ?[0-9])", re.IGNORECASE)
_LOOP = re.compile(r"([^\W\d]\w*?)(?: ?[=:] ?| )?([0-9]{1,18})(?![\w=:])")


def mapping_text(task: Task, loops: MappedLoops) -> dict[str, str]:
    texts = {}
    for level, own in zip(task.architecture.levels, loops, strict=True):
        words = [f"{name}{'=' * name[-1].isdigit()}{size}" for name, size in own]
        if isinstance(level, Memory) and level.may_keep:
            words += ["keeps", *(level.keeps or ["nothing"])]
        texts[level.name] = " ".join(words)
    return {name: text for name, text in texts.items() if text}


def _texts(document: Any) -> dict[str, list[str]]:
    """Returns each level's loops as text and, if it says so, what it keeps."""
    if isinstance(document, Mapping) and isinstance(document.get("mapping"), Mapping):
        if (number := document.get("format", 1)) not in range(1, FORMAT + 1):
            raise ValueError(
                f"it has format {number!r:.80}, and this einsmith reads up to {FORMAT}; upgrade it"
            )
        document = document["mapping"]
    elif isinstance(document, Mapping) and {"problem", "objective"} <= document.keys():
        whole = "a fused schedule" if "groups" in document else "a network or a sweep"
        raise ValueError(
            f"it is the result for {whole}, which cannot be given back; "
            "a mapping is for one layer, on one design, with no fusion"
        )
    if not isinstance(document, Mapping):
        raise ValueError(
            f'a mapping gives levels their loops, as in {{DRAM: "M4 K2"}}, unlike {document!r:.80}'
        )
    texts = {}
    for level, given in document.items():
        if isinstance(given, Mapping):
            pairs = sorted(given.items(), key=lambda x: str(x[0]).lower() == "keeps")
            given = [f"{name}={value}" for name, value in pairs]
        if isinstance(given, list | tuple):
            given = " ".join(map(str, given))
        text = " ".join(re.sub("[,;]", " ", "" if given is None else str(given)).split())
        texts[str(level)] = _KEEPS.split(text, maxsplit=1)
    return texts


def parse_mapping(document: Any) -> dict[str, list[MappedLoop]]:
    """Parses the loops of a mapping, or of a result that `--json` printed."""
    levels = {}
    for level, (text, *_) in _texts(document).items():
        for word in _LOOP.sub("", text).split():
            raise ValueError(f'{level:.80}: cannot read {word!r:.80}; write loops as in "M4 K2"')
        levels[level] = [(name, int(size)) for name, size in _LOOP.findall(text)]
    return levels


def with_bypasses(architecture: Architecture, document: Any) -> Architecture:
    """Returns the architecture in which memories keep what a mapping says that they do."""
    memories, keeps, notes = architecture.memories, {}, []
    places = {x.name.lower(): at for at, x in memories.items()} | {
        x.name: at for at, x in memories.items()
    }
    for level, (_, *said) in _texts(document).items():
        if not said:
            continue
        if (at := places.get(level, places.get(level.lower()))) is None:
            raise ValueError(unknown("memory", level, (x.name for x in memories.values())))
        names = [x for x in re.findall(r"\w+", said[0].lower()) if x not in ("and", "nothing")]
        with errors_in(memories[at].name):
            for name in names:
                check_known("", "operand to keep named", name, OPERANDS)
        keeps[at] = tuple(x for x in OPERANDS if x in names)
        if set(names).symmetric_difference(memories[at].keeps) - set(memories[at].may_keep):
            notes.append(f"{memories[at].name}: the mapping overrides its `keeps`.")
    changed = architecture.keeping(keeps)
    return replace(changed, notes=(*changed.notes, *notes)) if keeps else architecture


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
