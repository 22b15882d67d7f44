"""Reads a user's YAML, or JSON, into plain lists and dictionaries."""

import re
from collections.abc import Collection, Iterable, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import yaml

from einsmith.files import errors_in, read_text

MAX_CHARACTERS = 1 << 20
MAX_DEPTH = 64
MAX_VALUES = 200_000

TAG = "!"  # A mapping keeps its tag, such as Timeloop's "Component", under this key.
_DEEP_MERGE, _NO_MERGE = "<<<", "!nomerge"  # Timeloop's front end adds these to YAML.


class _Loader(yaml.SafeLoader):
    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        for key, given in [x for x in node.value if x[0].value == _DEEP_MERGE]:
            node.value.remove((key, given))
            for base in given.value if isinstance(given, yaml.SequenceNode) else [given]:
                if not isinstance(base, yaml.MappingNode):
                    raise yaml.MarkedYAMLError(
                        problem="<<< takes keys and values to merge", problem_mark=key.start_mark
                    )
                node.value = _merged_pairs(node, base)
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen and key.value != "<<":
                raise yaml.MarkedYAMLError(
                    problem=f"{key.value!r:.80} is given twice", problem_mark=key.start_mark
                )
            seen.add(key.value)
        return super().construct_mapping(node, deep)


def _merged_pairs(own: yaml.Node, base: yaml.Node) -> list[tuple[yaml.Node, yaml.Node]]:
    """Adds the base's entries. A key overrides the base's even if it has another case."""
    inherited = {str(key.value): (key, value) for key, value in base.value}
    names = {str(key.value) for key, _ in own.value}
    spellings = {plain(name): name for name in inherited if name not in names}
    pairs = []
    for key, value in own.value:
        name = key.value if str(key.value) in inherited else spellings.get(plain(key.value), "")
        _, other = inherited.pop(str(name), (key, None))
        pairs.append((key, _merged(value, other)))
    return pairs + list(inherited.values())


def _merged(own: yaml.Node, base: yaml.Node | None) -> yaml.Node:
    if own.tag == _NO_MERGE:
        return own
    if isinstance(own, yaml.MappingNode) and isinstance(base, yaml.MappingNode):
        return yaml.MappingNode(own.tag, _merged_pairs(own, base), own.start_mark)
    if isinstance(own, yaml.SequenceNode) and isinstance(base, yaml.SequenceNode):
        return yaml.SequenceNode(own.tag, own.value + base.value, own.start_mark)
    return own


def _tagged(loader: _Loader, tag: str, node: yaml.Node) -> Any:
    if isinstance(node, yaml.MappingNode):
        mark = {} if node.tag == _NO_MERGE else {TAG: tag}
        return mark | loader.construct_mapping(node, deep=True)
    if isinstance(node, yaml.SequenceNode):
        return loader.construct_sequence(node, deep=True)
    return node.value or {TAG: tag}


_Loader.add_multi_constructor("!", _tagged)
# Numbers are as in YAML 1.2. Version 1.1 would read 064 as octal, 4:16 as 256, and 1e9 as text.
_INT, _FLOAT = "tag:yaml.org,2002:int", "tag:yaml.org,2002:float"
_Loader.yaml_implicit_resolvers = {
    first: [(tag, form) for tag, form in resolvers if tag not in (_INT, _FLOAT)]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
_Loader.add_implicit_resolver(_INT, re.compile(r"[-+]?\d+(_\d+)*$|0x[\da-fA-F]+$"), None)
_Loader.add_implicit_resolver(
    _FLOAT, re.compile(r"(?i)[-+]?((\d+(_\d+)*\.?\d*|\.\d+)(e[-+]?\d+)?|\.?inf)$|\.nan$"), None
)
_Loader.add_constructor(_INT, lambda _, node: int(node.value, 16 if "x" in node.value else 10))


def _check_size(text: str) -> None:
    """Refuses a document that is too deep or too large.

    An alias counts as all that it stands for, since a few of them can stand for billions of values.
    """
    sizes: dict[str | None, int] = {}
    opened: list[tuple[str | None, int]] = []
    values = 0
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.AliasEvent):
            is_within_itself = any(anchor == event.anchor for anchor, _ in opened)
            values += MAX_VALUES if is_within_itself else sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = values - before
        values += isinstance(event, yaml.NodeEvent)
        if len(opened) > MAX_DEPTH:
            raise ValueError(f"it nests over {MAX_DEPTH} deep, which is the limit")
        if values > MAX_VALUES:
            raise ValueError(f"it has over {MAX_VALUES:,} values, which is the limit")


def parse_document(text: str, places: Sequence[str] = ()) -> Any:
    """Parses YAML. Where the text joins several files, `places` names each of its lines."""
    try:
        _check_size(text)
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        if not error.problem_mark:
            raise ValueError(error.problem) from None
        line = error.problem_mark.line
        place = places[line] if line < len(places) else f"line {line + 1}"
        raise ValueError(f"{place}: {error.problem}") from None
    except yaml.YAMLError as error:
        raise ValueError(str(error).partition("\n")[0]) from None


def read_document(path: Path) -> Any:
    text = read_text(path, MAX_CHARACTERS)
    with errors_in(path):
        document = parse_document(text)
    if document is None:
        raise ValueError(f"{path} is empty")
    return document


def unknown(kind: str, given: object, known: Iterable[str]) -> str:
    """Returns a message that a name is not among those known, with the one probably meant."""
    names = {name.lower(): name for name in known}
    nearest = get_close_matches(str(given)[:80].lower(), names, 1)
    listed = ", ".join(names.values())
    advice = f"did you mean {names[nearest[0]]!r}?" if nearest else f"choose from: {listed}"
    return f"there is no {kind} {given!r:.80}; {advice}"


def check_known(place: str, kind: str, given: object, known: Collection[str]) -> None:
    """Refuses a name that is not among those known. The place may be empty."""
    if given not in known:
        raise ValueError(f"{place}: " * bool(place) + unknown(kind, given, known))


def plain(key: object) -> str:
    """Normalises a key or a name, which may have any case, and hyphens for underscores."""
    return str(key).strip().lower().replace("-", "_")
