"""Reads an architecture: a shipped one, a list of levels, or Timeloop's files."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import MISSING, fields, replace
from functools import cache, reduce
from math import inf
from numbers import Real
from pathlib import Path
from typing import Any

from einsmith.files import errors_in, read_text
from einsmith.frontends.documents import check_known, plain, read_document, unknown
from einsmith.mapper.accelerator.architecture import (
    OPERANDS,
    Architecture,
    Bytes,
    Compute,
    Fanout,
    HierarchyLevel,
    Memory,
)
from einsmith.mapper.accelerator.technology import CLASSES, access_pj, repriced
from einsmith.mapper.timeloop import (
    has_architecture,
    is_timeloop,
    problem_only,
    read_file,
    read_timeloop_architecture,
)
from einsmith.mapper.timeloop.directives import CONSTRAINT_KEYS

CONVOLUTION_SUFFIX = "_conv"

_TYPES: dict[str, type[HierarchyLevel | Compute]] = {
    "memory": Memory,
    "fanout": Fanout,
    "compute": Compute,
}
_LARGEST = 1 << 62
_STATS_CHARACTERS = 16 << 20
_BYTES = re.compile(r"([0-9]{1,18}(?:\.[0-9]{1,18})?) ?(?:([kmgt])i?)?(b|bytes?)", re.IGNORECASE)


def _is_number(given: Any, least: float) -> bool:
    is_real = isinstance(given, Real) and not isinstance(given, bool)
    return is_real and bool(least <= given <= _LARGEST)


def _number(given: Any) -> float:
    if not _is_number(given, 0):
        raise ValueError("a number, 0 or more")
    return int(float(given)) if float(given).is_integer() else float(given)


def _duration(given: Any) -> float:
    if not _is_number(given, 1e-9):
        raise ValueError("a number above 0")
    return _number(given)


def _bandwidth(given: Any) -> float:
    return inf if given is None or given == inf else _duration(given)


def _count(given: Any) -> int:
    if not _is_number(given, 1) or given % 1:
        raise ValueError("a whole number, 1 or more")
    return int(given)


def _size(given: Any) -> int | None:
    if given is None or given == inf:
        return None
    if not isinstance(given, str):
        return _count(given)
    match = _BYTES.fullmatch(given.strip())
    if not match or (match[3] == "b" and not given.islower()):  # As in Kb, it may stand for bits.
        raise ValueError("a whole number of values, or bytes as in 256KiB")
    return Bytes(_count(float(match[1]) * 1024 ** " kmgt".index((match[2] or " ").lower()) // 1))


def _class(given: Any) -> str:
    if str(given).lower() not in CLASSES:
        raise ValueError(f"one of {', '.join(CLASSES)}")
    return str(given).lower()


def _flag(given: Any) -> bool:
    if not isinstance(given, bool):
        raise ValueError("true or false")
    return given


def _names(given: Any) -> tuple[str, ...]:
    names = given.replace(",", " ").split() if isinstance(given, str) else given
    if not isinstance(names, list | tuple) or not all(isinstance(x, str) for x in names):
        raise ValueError("a list of names, as in [M, K]")
    if len({name.upper() for name in names}) < len(names):
        raise ValueError("a list that names nothing twice")
    return tuple(name.upper() for name in names)


def _operands(given: Any) -> tuple[str, ...]:
    try:
        names = {name.lower() for name in _names(given)}
    except ValueError:
        names = {""}
    if not names <= set(OPERANDS):
        raise ValueError("a list of operands, from: in, w, out")
    return tuple(name for name in OPERANDS if name in names)


def _factors(given: Any) -> dict[str, int]:
    try:
        return dict(zip(_names(list(given.keys())), map(_count, given.values()), strict=True))
    except (AttributeError, ValueError):
        raise ValueError("a whole number for each dimension, as in {M: 16}") from None


def _name(given: Any) -> str:
    if not isinstance(given, str | int) or not str(given).strip() or not str(given).isprintable():
        raise ValueError("text on one line")
    return str(given).strip()


_READERS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("read_pj", "write_pj", "mac_pj", "leak_pj", "hop_pj", "area_um2"), _number),
    **dict.fromkeys(("read_bw", "write_bw", "shared_bw"), _bandwidth),
    **dict.fromkeys(("reduction", "power_gating", "exclusive"), _flag),
    **dict.fromkeys(("mesh", "buffering", "word_bits"), _count),
    **dict.fromkeys(("order", "dims"), _names),
    **dict.fromkeys(("fixed", "least", "most"), _factors),
    "multicast": lambda given: (_operands if isinstance(given, list | tuple) else _flag)(given),
    "name": _name,
    "size": _size,
    "class": _class,
    "keeps": _operands,
    "may_keep": _operands,
    "cycles": _duration,
}


def _settings(kind: type[HierarchyLevel | Compute], given: Mapping[str, Any]) -> dict[str, Any]:
    settings, names = {}, {field.name.rstrip("_"): field.name for field in fields(kind)}
    known = [key for key in names if key in _READERS]
    for key, value in given.items():
        check_known("", f"{kind.__name__.lower()} key", key, known)
        try:
            settings[names[key]] = _READERS[key](value)
        except ValueError as error:
            raise ValueError(f"`{key}` must be {error}, not {value!r:.80}") from None
    return settings


def _level(entry: Any) -> HierarchyLevel | Compute:
    if not isinstance(entry, Mapping):
        raise ValueError(
            f"it must have keys, as in {{name: DRAM, type: memory}}, not be {entry!r:.80}"
        )
    given = {plain(key): value for key, value in entry.items()}
    if len(given) < len(entry):
        raise ValueError("a key is given twice, in two spellings")
    if "type" not in given:
        for key in sorted(given.keys() - _READERS.keys()):
            raise ValueError(unknown("key", key, ["type", *_READERS]))
        raise ValueError(f"it needs a `type`: {', '.join(_TYPES)}")
    if not (kind := _TYPES.get((spelled := str(given.pop("type"))).lower())):
        raise ValueError(unknown("type", spelled, _TYPES))
    settings = _settings(kind, given)
    if class_ := settings.get("class_"):
        memory = replace(Memory("", 0, 0), **settings)
        if class_ != "dram" and memory.size is None:
            raise ValueError(f"with the class {class_} it needs the key `size`")
        estimate = access_pj(class_, memory.words, memory.word)
        settings = {"read_pj": estimate, "write_pj": estimate} | settings
    for field in fields(kind):
        if field.name not in settings and field.default is field.default_factory is MISSING:
            raise ValueError(f"it needs the key `{field.name}`")
    return kind(**settings)


def from_levels(name: str, entries: Any) -> Architecture:
    if not isinstance(entries, list | tuple) or not entries:
        raise ValueError(f"an architecture is a list of levels, not {entries!r:.80}")
    levels = []
    for number, entry in enumerate(entries, 1):
        label = entry.get("name") if isinstance(entry, Mapping) else None
        with errors_in(f"level {label or number!s:.80}"):
            levels.append(_level(entry))
    *outer, compute = levels
    above = [level for level in outer if not isinstance(level, Compute)]
    if not isinstance(compute, Compute) or len(above) < len(outer):
        raise ValueError("the last level, and no other, must have the type `compute`")
    return Architecture(name, tuple(above), compute)


@cache
def shipped() -> dict[str, Architecture]:
    """Returns each shipped architecture twice: as NAME for products, and as NAME_conv."""
    architectures = {}
    for name, parts in read_document(Path(__file__).with_name("architectures.yaml")).items():
        for suffix, kind in (("", "products"), (CONVOLUTION_SUFFIX, "convolutions")):
            levels = [level | parts[kind].get(level["name"], {}) for level in parts["levels"]]
            architectures[name + suffix] = from_levels(name + suffix, levels)
    return architectures


def from_document(
    name: str, document: Any, context: Mapping[str, Any], stats: str | None = None
) -> Architecture:
    """Builds an architecture. `context` is the problem's own document, if that is Timeloop's."""
    if is_timeloop(document):
        # Constraints beside the problem count, unless they belong to another architecture.
        if has_architecture(context) and has_architecture(document):
            context = problem_only(context)
        joined = {x: _joined(context.get(x), document[x]) for x in CONSTRAINT_KEYS if x in document}
        return read_timeloop_architecture({**context, **document, **joined}, name, stats)
    if isinstance(document, Mapping) and len(document) == 1:
        ((name, document),) = document.items()
    elif isinstance(document, Mapping) and {type(x) for x in document.values()} == {list}:
        listed = ", ".join(map(str, document))
        raise ValueError(
            f"it has several architectures; name one, as in FILE:NAME, of: {listed:.400}"
        )
    return from_levels(str(name), document)


def from_files(sources: Sequence[str], context: Mapping[str, Any]) -> Architecture:
    """Reads one file, one entry of it as `FILE:NAME`, or the several files of a Timeloop design."""
    documents, stats = [], None
    for source in sources:
        file, _, entry = (source, "", "") if Path(source).exists() else source.rpartition(":")
        path = Path(file or source)
        if path.name.endswith(".stats.txt"):
            stats = read_text(path, _STATS_CHARACTERS)
            continue
        document = read_file(path)
        if is_timeloop(document) and {str(key).lower() for key in document} == {"mapping"}:
            raise ValueError(f"{path} is a mapping, so give it with --mapping")
        if file and entry:
            if not isinstance(document, Mapping) or entry not in document:
                known = map(str, document) if isinstance(document, Mapping) else ()
                raise ValueError(f"{path}: {unknown('architecture', entry, known)}")
            document = {entry: document[entry]}
        documents.append(document)
    with errors_in(", ".join(sources)):
        document = documents[0] if len(sources) == len(documents) == 1 else _merged(documents)
        return from_document(Path(sources[0]).stem, document, context, stats)


def _merged(documents: Sequence[Any]) -> Any:
    merged: Any = reduce(_joined, documents, {})
    if not is_timeloop(merged) or not all(isinstance(x, dict) for x in documents):
        raise ValueError("several files make one architecture only if they are Timeloop's")
    return merged


def _joined(first: Any, second: Any) -> Any:
    if isinstance(first, dict) and isinstance(second, dict):
        return first | {key: _joined(first.get(key), value) for key, value in second.items()}
    return first + second if isinstance(first, list) and isinstance(second, list) else second


def is_physical(path: str) -> bool:
    """Tells whether a memory's energy and area follow a setting."""
    return plain(path.rpartition(".")[2]) in ("size", "word_bits", "class")


def with_setting(architecture: Architecture, path: str, value: Any) -> Architecture:
    """Returns a copy with one setting changed, as in `GlobalBuffer.size` or `SARows.fixed.M`."""
    levels: list[Any] = [*architecture.levels, architecture.compute]
    matches = [x for x in levels if path.lower().startswith(f"{x.name.lower()}.")]
    if not matches:
        name, dot, _ = path.partition(".")
        if not dot:
            raise ValueError(
                f"{path!r:.80} must name a level and a key, as in {levels[0].name}.size"
            )
        raise ValueError(unknown("level", name, [x.name for x in levels]))
    level = max(matches, key=lambda x: len(x.name))
    key, _, dimension = plain(path[len(level.name) + 1 :]).partition(".")
    if key in ("fixed", "least", "most") and dimension and hasattr(level, key):
        value, dimension = {**getattr(level, key), dimension.upper(): value}, ""
    with errors_in(f"level {level.name}"):
        settings = _settings(type(level), {f"{key}.{dimension}" if dimension else key: value})
    changed = replace(level, **settings)
    is_repriced = isinstance(level, Memory) and is_physical(key)
    levels[levels.index(level)] = repriced(level, changed) if is_repriced else changed
    return replace(architecture, levels=tuple(levels[:-1]), compute=levels[-1])
