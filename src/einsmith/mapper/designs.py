"""Interprets the arguments `arch`, `sweep` and `mapping`."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import product
from math import inf, prod
from os.path import exists
from pathlib import Path
from typing import Any

from einsmith.files import errors_in
from einsmith.frontends.documents import parse_document, plain, unknown
from einsmith.mapper import descriptions
from einsmith.mapper.accelerator.architecture import Architecture
from einsmith.mapper.accelerator.mappings import parse_mapping, with_bypasses
from einsmith.mapper.accelerator.task import MappedLoop
from einsmith.mapper.timeloop import is_timeloop, problem_only, read_file, read_timeloop_mapping

MAX_DESIGNS = 10_000


@dataclass(frozen=True)
class Design:
    """An architecture to evaluate. A shipped one has other constraints for convolutions."""

    usual: Architecture
    for_convolutions: Architecture
    settings: Mapping[str, Any] = field(default_factory=dict)


def read_design(arch: Any, context: Mapping[str, Any]) -> Design:
    sources = [arch] if isinstance(arch, str | Path) else arch
    are_names = isinstance(sources, list | tuple) and all(
        isinstance(x, str | Path) for x in sources
    )
    if not are_names or not sources:
        custom = descriptions.from_document("custom", arch, context)
        return Design(custom, custom)
    shipped, first = descriptions.shipped(), str(sources[0])
    if (name := plain(first)) in shipped and len(sources) == 1:
        usual = shipped[name]
        return Design(usual, shipped.get(name + descriptions.CONVOLUTION_SUFFIX, usual))
    if name in shipped and not exists(first):
        raise ValueError(f"{name} is whole as it is shipped, and takes no other file")
    if not exists(first) and not {".", "/", ":"} & set(first):
        raise ValueError(unknown("architecture or file", first, shipped))
    architecture = descriptions.from_files(list(map(str, sources)), context)
    return Design(architecture, architecture)


def swept(design: Design, sweep: Any) -> list[Design]:
    """Returns a design for each combination of the swept values."""
    if not isinstance(sweep, Mapping) or not sweep:
        raise TypeError(
            f"sweep must give values, as in {{'DRAM.read_bw': [4, 8]}}, not {sweep!r:.80}"
        )
    values = {}
    for path, given in sweep.items():
        is_list = isinstance(given, Iterable) and not isinstance(given, str | Mapping)
        values[str(path)] = [
            getattr(x, "tolist", lambda x=x: x)() for x in (given if is_list else [given])
        ]
        if [plain(x) for x in values].count(plain(path)) > 1:
            raise ValueError(f"{path} is swept twice")
        if not values[str(path)]:
            raise ValueError(f"the sweep of {path} has no values")
    if (count := prod(map(len, values.values()))) > MAX_DESIGNS:
        raise ValueError(f"the sweep has {count:,} designs, and the limit is {MAX_DESIGNS:,}")
    designs = []
    for combination in product(*values.values()):
        settings = dict(zip(values, combination, strict=True))
        variants = [design.usual, design.for_convolutions]
        # An energy or an area that is swept beside a size stands as given.
        for path, value in sorted(
            settings.items(), key=lambda x: not descriptions.is_physical(x[0])
        ):
            variants = [descriptions.with_setting(x, path, value) for x in variants]
        # JSON has no infinity.
        shown = {path: None if x == inf else x for path, x in settings.items()}
        designs.append(Design(variants[0], variants[1], shown))
    return designs


def read_mapping(
    given: Any, design: Design, context: Mapping[str, Any]
) -> tuple[Design, dict[str, list[MappedLoop]]]:
    """Reads a mapping. It may also say what each memory keeps, and so change the design."""
    is_text = isinstance(given, str) and not exists(given) and (": " in given or "{" in given)
    is_file = isinstance(given, str | Path) and not is_text
    if is_file and str(given).endswith(".map.txt"):
        raise ValueError(f"{given} is for reading; give the .map.yaml that Timeloop wrote with it")
    document = read_file(Path(given)) if is_file else given
    with errors_in(given if is_file else "the mapping"):
        document = parse_document(document) if is_text else document
        is_result = isinstance(document, Mapping) and (
            isinstance(document.get("mapping"), Mapping)
            or {"problem", "objective"} <= document.keys()
        )
        if is_result or not is_timeloop(document):
            usual, other = (
                with_bypasses(x, document) for x in (design.usual, design.for_convolutions)
            )
            return Design(usual, other), parse_mapping(document)
        (usual, loops), (other, _) = (
            read_timeloop_mapping({**problem_only(context), **document}, x)
            for x in (design.usual, design.for_convolutions)
        )
    return Design(usual, other), loops
