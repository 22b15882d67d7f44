"""Prints a schedule's constants as the members of a C++ struct, and its shape as an initialiser."""

import re
import textwrap
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from einsmith.targets.gpu.schedule import Enumerator, Fields
from einsmith.targets.gpu.types import type_name
from einsmith.targets.initialisers import INDENT, WIDTH


class CppType(NamedTuple):
    spelling: str


class MemberFunction(NamedTuple):
    definition: str


def is_type(value: Any) -> bool:
    return isinstance(value, np.dtype | CppType | dict)


def filled(head: str, items: Iterable[str], tail: str, margin: str = INDENT) -> str:
    """Returns a list with commas, in as few lines as hold it."""
    lines = [margin + head]
    for at, item in enumerate(f"{x}," for x in items):
        if len(f"{lines[-1]} {item}{tail}") > WIDTH and at:
            lines.append(margin + INDENT + item)
        else:
            lines[-1] += " " * bool(at) + item
    return "\n".join(lines).removesuffix(",") + tail


def struct_text(head: str, members: Fields, margin: str = "") -> str:
    """Returns a struct with the members in order. Neighbouring values of one type share lines."""
    lines = "".join(f"{x}\n" for x in _members(members, margin + INDENT))
    return f"{margin}struct {head} {{\n{lines}{margin}}};" if lines else f"struct {head} {{}};"


def _members(members: Fields, margin: str) -> Iterator[str]:
    for kind, run in groupby(members.items(), lambda member: type(member[1])):
        if kind in (int, bool):
            values = (f"{name} = {str(value).lower()}" for name, value in run)
            yield filled(f"static constexpr {kind.__name__} ", values, ";", margin)
            continue
        for name, value in run:
            if isinstance(value, dict):
                yield struct_text(name, value, margin)
            elif isinstance(value, MemberFunction):
                yield from (_wrapped(margin + line) for line in value.definition.split("\n"))
            elif isinstance(value, Enumerator):
                yield f"{margin}static constexpr auto {name} = {'::'.join(value)};"
            else:
                spelling = value.spelling if isinstance(value, CppType) else type_name(value)
                is_nested = spelling.count("<") > 1
                parts = re.split(r"(?<=>), (?=[A-Z])" if is_nested else ", ", spelling)
                yield filled(f"using {name} = ", parts, ";", margin)


def _wrapped(line: str) -> str:
    more = " " * (len(line) - len(line.lstrip())) + INDENT
    return textwrap.fill(
        line, WIDTH, subsequent_indent=more, break_long_words=False, break_on_hyphens=False
    )


def shape_text(shape: Fields) -> str:
    """Returns the initialiser of a kernel's `Shape`, with a line for each side and each digit."""
    lines = []
    for is_long, run in groupby(shape.items(), lambda member: len(_text(member[1])) > WIDTH // 2):
        if is_long:
            lines += [filled(f".{name} = {{", _items(value, True), "},") for name, value in run]
        else:
            lines.append(filled("", _items(dict(run), True), ",").replace(INDENT * 2, INDENT))
    return "{\n" + "\n".join(lines) + "\n}"


def _items(value: Any, are_named: bool) -> list[str]:
    if isinstance(value, dict):
        return [f".{name} = " * are_named + _text(x) for name, x in value.items()]
    return list(map(_text, value))


def _text(value: Any) -> str:
    """Only a side, a digit and a term's K name their members."""
    if not isinstance(value, dict | list | tuple):
        return "1 << 30" if value == 1 << 30 else str(value)
    are_named = isinstance(value, dict) and bool({"group", "radix", "extents"} & value.keys())
    return "{" + ", ".join(_items(value, are_named)) + "}"
