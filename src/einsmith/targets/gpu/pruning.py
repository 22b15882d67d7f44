"""Cuts the kernels' C++ down to what one export needs, much as `unifdef` and a linker would.

It reads only our own kernels, as clang-format lays them out, and assumes that their conditions
and constants have no side effects. Whatever it cannot decide, it keeps. It only deletes
and never rewrites, since overloads, templates and references hide what a name means.
"""

import operator
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

from einsmith.targets.initialisers import INDENT, WIDTH

# Each name, or any other spelling of an operand, has the values that it may take.
PossibleValues = Mapping[str, Collection[int | str]]

_COMMENT_OR_STRING = re.compile(r'/\*.*?\*/|//[^\n]*|"(?:\\.|[^"\\\n])*"', re.DOTALL)
_NAME = re.compile(r"\b[A-Za-z_]\w*")
_HINT = r"(?:(?:UNROLL|KEEP_LOOP|UNROLL_BY\([^)]*\))\s+)?"
_IF = re.compile(r"(?<!#)\bif (?:constexpr )?\(")
_LOOP = re.compile(_HINT + r"(?:for|while) \(")
_PLAIN = r"[\w.]+(?: [-+*/%] [\w.]+)*"
# Only a choice between plain arithmetic is read, where it is a whole argument or value.
_TERNARY = re.compile(
    rf"(?:(?<=[(<])|(?<=, )|(?<= = )|(?<=return ))([\w:]+(?: [=!<>]=? [\w:]+)?)"
    rf" \? ({_PLAIN}) : ({_PLAIN})(?=[,;)>])"
)
_OPTIONAL = "[[maybe_unused]] "
_GONE = "\0"  # This stands for a line that was removed, until comments have been settled.
_COMPARISONS = {
    "==": operator.eq,
    "!=": operator.ne,
    ">=": operator.ge,
    "<=": operator.le,
    ">": operator.gt,
    "<": operator.lt,
}


@lru_cache(maxsize=256)  # Every new shape asks again about its kernel's text.
def identifiers(text: str) -> frozenset[str]:
    """Returns the names in the code, without those in comments and strings."""
    return frozenset(_NAME.findall(_masked(text)))


def resolved(text: str, values: PossibleValues) -> str:
    """Removes the branches of `#if`, `if` and `?:` that are never taken, and idle loops."""
    text, values = _resolve_directives(text, values), dict(values)
    for name, condition in re.findall(r"constexpr bool ([A-Z_]+) =\s+([^;]+);", text):
        if isinstance(value := _simplified(condition, values), bool):
            values[name] = [value]
    # From the end, so that what lies before an edit, and so its mask, stays as it is.
    mask = _masked(text)
    for found in [*re.finditer(f"{_IF.pattern}|{_LOOP.pattern}", mask)][::-1]:
        resolve = _resolve_if if _IF.match(found[0]) else _resolve_loop
        if edit := resolve(text, mask, found, values):
            start, end, new = edit
            text, mask = text[:start] + new + text[end:], mask[:start] + _masked(new) + mask[end:]
    for found in [*_TERNARY.finditer(mask)][::-1]:
        if isinstance(value := _simplified(found[1], values), bool):
            text = text[: found.start()] + found[2 if value else 3] + text[found.end() :]
    return _tidied(re.sub(r"(?<=[-+*] )\((\w+)\)(?=[;)])", r"\1", text))


def without_unused(text: str, used_by: str, absent_types: Collection[str] = ()) -> str:
    """Removes the definitions that neither `used_by` nor the rest of the text needs.

    An overload goes if it takes one of `absent_types`. A struct's data goes only if it is marked
    `[[maybe_unused]]`, since its layout may matter.
    """
    lines, masks = text.split("\n"), _masked(text).split("\n")
    words = [_NAME.findall(line) for line in masks]
    kept, outside = list(_definitions(masks, range(len(masks)), None)), identifiers(used_by)

    def count(span: range) -> Counter[str]:
        return Counter(word for at in span for word in words[at])

    while True:
        uses = count(range(len(lines)))
        for name, span in {(x, at) for y in kept if not y.scope for x in y.names for at in y.lines}:
            uses[name] -= words[span].count(name)
        unused = [
            x
            for x in kept
            if any(name in absent_types for name in x.parameters)
            or not any(
                (count(x.scope) - count(x.lines))[name]
                if x.scope
                else uses[name] or name in outside
                for name in x.names
            )
        ]
        if not unused:
            return _tidied("\n".join(lines))
        for at in (at for x in unused for at in x.lines):
            lines[at], words[at] = _GONE, []
        kept = [x for x in kept if lines[x.lines[0]] != _GONE]


def _masked(text: str) -> str:
    """Returns the text with its comments and strings blanked, and all else in its place."""
    return _COMMENT_OR_STRING.sub(lambda x: re.sub(r"[^\n]", " ", x[0]), text)


def _closing(mask: str, opening: int) -> int:
    """Returns the place just past the bracket that matches the one at `opening`."""
    level = 0
    for bracket in re.compile(r"[(){}]").finditer(mask, opening):
        level += 1 if bracket[0] in "({" else -1
        if not level:
            break
    return bracket.end()


def _simplified(condition: str, values: PossibleValues) -> bool | str:
    """Returns the condition's value, or as much of it as is left to decide."""
    condition = " ".join(condition.split())
    for joint, decisive in ((" || ", True), (" && ", False)):
        parts = [""]
        for part in condition.split(joint):
            is_open = parts[-1].count("(") > parts[-1].count(")")
            parts[-1:] = [parts[-1] + joint + part] if is_open else [parts[-1], part]
        if len(parts) > 2 and "?" not in condition:
            each = [_simplified(part, values) for part in parts[1:]]
            left = joint.join(x for x in each if isinstance(x, str))
            return decisive if decisive in each else left or not decisive
    if condition.startswith("(") and _closing(condition, 0) == len(condition):
        inner = _simplified(condition[1:-1], values)
        return f"({inner})" if isinstance(inner, str) else inner

    def values_of(operand: str) -> Collection[int | str]:
        if re.fullmatch(r"-?\d+", operand):
            return [int(operand)]
        enumeration = re.match(r"\w+::", operand)
        known = (str(x) for each in values.values() for x in each)
        is_enumerator = bool(enumeration and any(x.startswith(enumeration[0]) for x in known))
        return values.get(operand, [operand] * is_enumerator)

    left, sign, right = condition.removeprefix("!"), "==" if condition[0] == "!" else "!=", "0"
    if comparison := re.fullmatch(r"(\S+) ([=!<>]=|[<>]) (\S+)", condition):
        left, sign, right = comparison.groups()
    outcomes = {bool(_COMPARISONS[sign](x, y)) for x in values_of(left) for y in values_of(right)}
    return outcomes.pop() if len(outcomes) == 1 else condition


def _resolve_directives(text: str, values: PossibleValues) -> str:
    """`#ifdef X` asks for the value of `defined(X)`."""
    lines: list[str] = []
    # Each open `#if` has whether its lines are kept, one of its branches is sure, and it is shown.
    groups = [(True, True, True)]
    for line in text.split("\n"):
        if not (found := re.match(r"#(if|ifdef|ifndef|elif|else|endif)\b(.*)", _masked(line))):
            lines += [line] * groups[-1][0]
            continue
        word, rest = found[1], found[2].strip()
        _, is_settled, is_shown = (
            (False, not groups[-1][0], False) if word[0] == "i" else groups.pop()
        )
        if word == "endif":
            lines += [line] * is_shown
            continue
        rest = {"ifdef": f"defined({rest})", "ifndef": f"!defined({rest})"}.get(word, rest or "1")
        value = not is_settled and _simplified(rest, values)
        if isinstance(value, str):
            lines.append(line if is_shown else line.replace("#elif", "#if"))
        elif value and is_shown:
            lines.append("#else")
        groups.append(
            (bool(value), is_settled or value is True, is_shown or isinstance(value, str))
        )
    return "\n".join(lines)


def _statement(mask: str, at: int) -> tuple[int, int]:
    """Returns the start and the end of the first statement from `at` on."""
    start = len(mask) - len(mask[at:].lstrip())
    if mask[start] == "{":
        return start, _closing(mask, start)
    if head := _IF.match(mask, start) or _LOOP.match(mask, start):
        end = _statement(mask, _closing(mask, head.end() - 1))[1]
        other = _else_branch(mask, end) if head.re is _IF else None
        return start, other[1] if other else end
    return start, mask.index(";", start) + 1


def _else_branch(mask: str, at: int) -> tuple[int, int] | None:
    word = re.compile(r"\s*else\b").match(mask, at)
    return _statement(mask, word.end()) if word else None


def _resolve_if(
    text: str, mask: str, head: re.Match[str], values: PossibleValues
) -> tuple[int, int, str] | None:
    """Returns the span to replace and its replacement, if there is any."""
    start, after = head.start(), _closing(mask, head.end() - 1)
    line_start, condition = mask.rfind("\n", 0, start) + 1, text[head.end() : after - 1]
    value, before = _simplified(condition, values), mask[:start].rstrip()
    if isinstance(value, str):
        line = text[line_start : head.end()] + value + text[after - 1 : text.index("\n", after)]
        return (head.end(), after - 1, value) if len(line) <= WIDTH else None
    then = _statement(mask, after)
    other = _else_branch(mask, then[1])
    taken, end = then if value else other, (other or then)[1]
    if before.endswith(" else"):
        return (start, end, text[slice(*taken)]) if taken else (len(before[:-4].rstrip()), end, "")
    if before.endswith(")") or mask[line_start:start].strip() or "\n#" in mask[start:end]:
        return None
    if not taken:
        return line_start, text.index("\n", end), _GONE
    new = text[slice(*taken)]
    if new.startswith("{"):
        return (
            line_start,
            end,
            re.sub(f"(?m)^{INDENT}", "", new[new.index("\n") + 1 : new.rindex("\n")]),
        )
    shift = (
        0 if _IF.match(new) else taken[0] - mask.rfind("\n", 0, taken[0]) - 1 - (start - line_start)
    )
    return start, end, re.sub(rf"\n {{{shift}}}(?={INDENT * 2})", "\n", new)


def _resolve_loop(
    text: str, mask: str, head: re.Match[str], values: PossibleValues
) -> tuple[int, int, str] | None:
    """Removes a counting loop that has no trips, or nothing left in its body."""
    counting = re.compile(r"int (\w+) = 0[^;]*; \1 < (\w+);").match(mask, head.end())
    line_start = mask.rfind("\n", 0, head.start()) + 1
    if not counting or mask[:line_start].rstrip().endswith((")", "else")):
        return None
    start, end = _statement(mask, _closing(mask, head.end() - 1))
    is_idle = _simplified(counting[2], values) is False or not mask[start:end].strip(
        "{} \n" + _GONE
    )
    is_alone = not mask[line_start : head.start()].strip()
    return (line_start, end, _GONE) if is_idle and is_alone else None


class _Definition(NamedTuple):
    names: list[str]
    lines: range
    scope: range | None  # the lines that can use it, if it is local to a function
    parameters: list[str]  # the words in a function's parameter list


def _definitions(masks: list[str], lines: range, scope: range | None) -> Iterator[_Definition]:
    """Yields the definitions among the lines and inside them. `scope` is a function's lines."""
    first, level = None, 0
    for at in lines:
        line = masks[at].strip()
        if first is None and (not line or re.match(r"namespace .*\{$|\}", line)):
            continue
        first, level = at if first is None else first, level + line.count("{") - line.count("}")
        is_directive = masks[first].startswith("#")
        if line.endswith("\\") if is_directive else level or not line.endswith((";", "}")):
            continue
        own, first, level = range(first, at + 1), None, 0
        code = " ".join(masks[x].strip() for x in own)
        names, parameters, is_struct = _declared(code, is_local=bool(scope))
        if names:
            yield _Definition(names, own, scope, parameters)
        levels = accumulate(masks[x].count("{") - masks[x].count("}") for x in own)
        inside = [x for x, y in zip(own, levels, strict=True) if y]
        if inside and not is_directive and (scope or is_struct or parameters or "()" in code):
            body = range(inside[0] + 1, inside[-1] + 1)
            yield from _definitions(masks, body, None if is_struct and not scope else body)


def _declared(code: str, is_local: bool) -> tuple[list[str], list[str], bool]:
    """Returns the names that may go with the code, its parameters, and whether it is a struct."""
    if code.startswith("#"):
        return re.findall(r"^#(?:define|undef) ([A-Z]\w*)", code), [], False
    code = re.sub(r"^template <(?:[^<>]|<[^<>]*>)*> ", "", code)
    code = re.sub(
        r" ?(?:alignas|__attribute__)(\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\))", "", code
    )
    if found := re.match(r"(struct|enum class|using) (\w+)(?= =| \{| :|<)", code):
        return [found[2]], [], found[1] == "struct"
    if code.startswith("typedef"):
        return re.findall(r"(\w+);$", code), [], False
    if not is_local and (found := re.match(r"[^=({]*[ *&](\w+)\(", code)):
        return [found[1]], _NAME.findall(code[found.end() : _closing(code, found.end() - 1)]), False
    is_constant = re.match(r"(?:static |__device__ )*(?:constexpr|const)\b", code)
    if code.startswith(_OPTIONAL) or (is_constant and re.match(r"[^(]* =", code)):
        while (flat := re.sub(r"\([^()]*\)|\{[^{}]*\}|\[[^][]*\]", "", code)) != code:
            code = flat
        first = re.findall(r"^[^=]*?(\w+)(?:<\w.*?>)?(?: =|;|, \w+[,;])", code)
        if not re.match(r"const auto +=", code):
            return first + re.findall(r", [*&]?(\w+)(?= =|[,;])", code), [], False
    return [], [], False


def _tidied(text: str) -> str:
    """Removes the marks of removed lines, and the comments that spoke only of those lines.

    A comment speaks of the lines up to the next blank line or comment. A heading, which a blank
    line follows, speaks of all up to the next heading.
    """
    comment = r"^ */\*(?:(?!\*/).)*\*/\n"
    flags = re.MULTILINE | re.DOTALL
    text = re.sub(
        rf"{comment}(?={_GONE}[{_GONE}\n]*?\n(?:\n| */\*| *\}}|\Z))", "", text + "\n", flags=flags
    )
    text = re.sub(rf"{comment}(?=\n[{_GONE}\n]*(?:{comment}\n|\Z))", "", text, flags=flags)
    text = re.sub(r"\n{3,}", "\n\n", text.replace(_GONE + "\n", ""))
    text = re.sub(r"\n\n(?= *\}(?!;? //))|(?<=[^/]\{)\n\n(?= )", "\n", text)
    text = re.sub(r"\{\n *\}", "{}", re.sub(r" else \{\n *\}|/\* clang-format \w+ \*/\n", "", text))

    def on_one_line(function: re.Match[str]) -> str:
        line = f"{function[1]} {function[3]} }}"
        return line if len(line) <= WIDTH else function[0]

    short = r"(?m)^(( *)(?:\w.*)?DEVICE .*\{)\n +(\w.*;)\n\2\}$"
    return re.sub(short, on_one_line, text).strip("\n") + "\n"
