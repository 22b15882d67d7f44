"""Prints nested dicts, lists and numbers as C initialisers."""

from typing import Any, NamedTuple

WIDTH = 100
INDENT = "    "


class Remarked(NamedTuple):
    value: Any
    remark: str


def number(value: float) -> str:
    return repr(value).replace("inf", "__builtin_inf()").replace("nan", '__builtin_nan("")')


def initialiser(value: Any, margin: str = INDENT, column: int = 0, reserve: int = 0) -> str:
    """Returns the value as C. A member that is an empty list is left out.

    A value takes one line if that fits beside the `column` characters before it. Given `reserve`,
    it leaves that much instead, at every depth, so that where lines break does not hang on names.
    """
    if isinstance(value, float):
        return number(value)
    if not isinstance(value, dict | list | tuple):
        return str(int(value) if isinstance(value, bool) else value)
    inner, members = margin + INDENT, []
    pairs = value.items() if isinstance(value, dict) else (("", x) for x in value)
    for name, member in pairs:
        member, remark = member if isinstance(member, Remarked) else (member, "")
        head = f".{name} = " * bool(name)
        if member != []:
            members.append((head + initialiser(member, inner, len(head), reserve), remark))
    line = "{" + ", ".join(text for text, _ in members) + "}"
    is_plain = "\n" not in line and not any(remark for _, remark in members)
    if is_plain and len(margin + line) + (reserve or column) < WIDTH - 8:
        return line
    rows = (f"{inner}{text},{f' /* {x} */' * bool(x)}\n" for text, x in members)
    return "{\n" + "".join(rows) + margin + "}"
