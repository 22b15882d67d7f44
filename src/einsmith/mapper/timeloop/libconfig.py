"""Parses libconfig, the syntax of Timeloop's `.cfg` files, into lists and dictionaries.

The grammar is in appendix B of libconfig's manual.
"""

import re
from functools import cache
from typing import Any

import pyparsing as pp


def _table(text: str, _: int, settings: pp.ParseResults) -> list[dict[str, Any]]:
    table: dict[str, Any] = {}
    for start, (name, value), _ in settings:
        if name in table:
            raise pp.ParseFatalException(text, start, f"{name!r:.80} is given twice")
        table[name] = value
    return [table]


def _number(tokens: pp.ParseResults) -> float:
    text = tokens[0].lower().rstrip("l")
    if "x" in text:
        return int(text, 16)
    return int(text) if text.lstrip("+-").isdigit() else float(text)


@cache
def _grammar() -> pp.ParserElement:
    mark, value = pp.Suppress, pp.Forward()
    name = pp.Regex(r"[A-Za-z*][-\w*]*")
    setting = name - mark(pp.one_of("= :").set_name("'='")) - value - mark(pp.Opt(pp.one_of("; ,")))
    settings = pp.Group(pp.Located(setting))[...].set_parse_action(_table)
    items = pp.Group(pp.Opt(pp.DelimitedList(value, allow_trailing_delim=True)), aslist=True)
    number = pp.Regex(r"(0x[\da-f]{1,16}|[-+]?(\d{1,30}\.?\d*|\.\d+)(e[-+]?\d+)?)l{0,2}\b", re.I)
    flag = pp.Regex(r"(true|false)\b", re.I)
    value <<= pp.MatchFirst(
        [
            pp.QuotedString('"', esc_char="\\")[1, ...].set_parse_action("".join),
            number.set_parse_action(_number),
            flag.set_parse_action(lambda tokens: tokens[0].lower() == "true"),
            mark("{") - settings - mark("}"),
            mark("(") - items - mark(")"),
            mark("[") - items - mark("]"),
        ]
    ).set_name("a value")
    whole: pp.ParserElement = settings + pp.StringEnd().set_name("a setting such as name = 1;")
    whole.ignore(pp.Regex(r"(#|//).*|/\*(?s:.*?)\*/"))
    return whole


def parse_libconfig(text: str) -> dict[str, Any] | None:
    try:
        return _grammar().parse_string(text)[0] or None
    except pp.ParseBaseException as error:
        cause = error.msg.replace("Expected", "expected", 1)
        raise ValueError(f"line {error.lineno}: {cause}, in {error.line.strip()!r:.80}") from None
    except RecursionError:
        raise ValueError("it nests too deep") from None
