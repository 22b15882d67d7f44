"""Prints a tree of C statements in the library's own layout."""

import re
from collections.abc import Iterator

from einsmith.export.trimming.syntax import (
    ASSIGNMENT,
    PRECEDENCE,
    CStatement,
    Statements,
    Tokens,
    enumerators,
    spaced,
    text_of,
    words_of,
)
from einsmith.targets.initialisers import INDENT, WIDTH

_WORST_BREAK = len(PRECEDENCE)


def lines_of(statements: Statements, margin: str = "") -> list[str]:
    lines: list[str] = []
    was_long = False
    for statement in statements:
        own = _lines(statement, margin)
        if statement.remark and len(own[-1] + statement.remark) < WIDTH:
            own[-1] += " " + statement.remark
        elif statement.remark:
            own.insert(0, margin + statement.remark)
        is_long = not margin and (len(own) > 1 or statement.kind == "heading")
        lines += [""] * bool(lines and (statement.is_apart or is_long or was_long))
        lines += [margin + _comment(statement)] * bool(statement.comment) + own
        was_long = is_long
    return lines


def _comment(statement: CStatement) -> str:
    """A heading keeps its first paragraph, since the others may describe code that has gone."""
    first, *others = statement.comment.split("\n *\n")
    return first + " */" if others and statement.kind == "heading" else statement.comment


def _lines(statement: CStatement, margin: str) -> list[str]:
    kind, head, body = statement[:3]
    if kind == "heading":
        return []
    if kind == "#if":
        return [*_conditional(statement, margin, "if"), "#endif"]
    if kind == "if":
        return _branches(statement, margin)
    if kind == "simple":
        if head[0].text == "#":
            return re.sub(r" *\\\n", r" \\\n", text_of(head)).split("\n")
        fits = len(text_of(head)) < WIDTH or "\n" in text_of(head)
        is_laid_out = (not margin and fits) or any("\n" in token.close for token in head)
        is_laid_out &= not enumerators(head) or "/*" in text_of(head)
        is_laid_out &= head[0].text != "using" and "constexpr" not in words_of(head)
        return (margin + text_of(head) + ";").split("\n") if is_laid_out else _filled(head, margin)
    if kind == "function":
        head, tail = head + statement.tail, ""
    else:
        tail = text_of(statement.tail) + ";" if statement.tail or kind != "block" else ""
    *opening, last = _filled(head, margin, " {" if head else "{")
    inner = lines_of(body, margin + INDENT)
    is_loop = kind == "block" and words_of(head[-2:-1]) in (["for"], ["while"])
    if is_loop and not opening and (_is_bare(body) or _is_short_if(body, inner)):
        return _unbraced(last.removesuffix(" {"), inner, _is_bare(body))
    if not body:
        return [*opening, f"{last}}}{tail}"]
    line = f"{last} {''.join(inner).strip()} }}{tail}"
    if _is_bare(body) and len(opening + inner) == 1 and len(line) <= WIDTH and kind != "block":
        return [line]
    return [*opening, last, *inner, f"{margin}}}{tail}"]


def _is_bare(body: Statements) -> bool:
    return len(body) == 1 and body[0].kind == "simple" and not body[0].comment + body[0].remark


def _is_short_if(body: Statements, lines: list[str]) -> bool:
    return len(lines) == 1 and body[0].kind == "if"


def _unbraced(head: str, body: list[str], may_join: bool = True) -> list[str]:
    whole = f"{head} {body[0].strip()}"
    return [whole] if may_join and len(body) == 1 and len(whole) <= WIDTH else [head, *body]


def _if(statement: CStatement) -> str:
    return f"if{text_of(statement.tail)} ("


def _branches(statement: CStatement, margin: str) -> list[str]:
    """Lays out a chain of `if` and `else`, in which all branches have braces if one needs them."""
    chain: list[tuple[str, Tokens, Statements]] = [(_if(statement), statement.head, statement.body)]
    while len(rest := statement.otherwise) == 1 and rest[0].kind == "if" and not rest[0].comment:
        statement = rest[0]
        chain.append(("else " + _if(statement), statement.head, statement.body))
    chain += [("else", (), rest)] * bool(rest)
    bodies = [lines_of(body, margin + INDENT) for *_, body in chain]
    heads = [_filled(test, margin, ")" * bool(test), word) for word, test, _ in chain]
    if all(len(head) == 1 for head in heads) and all(_is_bare(body) for *_, body in chain):
        return [
            x for (head,), body in zip(heads, bodies, strict=True) for x in _unbraced(head, body)
        ]
    lines: list[str] = []
    for (word, test, _), body in zip(chain, bodies, strict=True):
        lines += _filled(test, margin, ")" * bool(test) + " {", "} " * bool(lines) + word) + body
    return [*lines, margin + "}"]


def _conditional(statement: CStatement, margin: str, word: str) -> list[str]:
    test, rest = text_of(spaced(statement.head, "")), statement.otherwise
    if word == "if" and words_of(statement.head) == ["defined", "("]:
        word, test = "ifdef", text_of(statement.head[1].inner)
    lines = [f"#{word} {test}", *lines_of(statement.body, margin)]
    if len(rest) == 1 and rest[0].kind == "#if":
        return lines + _conditional(rest[0], margin, "elif")
    return lines + ["#else"] * bool(rest) + lines_of(rest, margin)


def _flattened(tokens: Tokens, is_padded: bool = False) -> Iterator[tuple[bool, str]]:
    """Yields each token and closing bracket, after whether a space comes before it."""
    for at, token in enumerate(tokens):
        is_spaced = bool(token.space and (at or is_padded))
        if token.close == ">" and len(text := text_of((token,)).strip()) < WIDTH // 2:
            yield is_spaced, " ".join(text.split())  # A template's short list stays on one line.
            continue
        yield is_spaced, token.text
        yield from _flattened(token.inner, len(token.close) > 1)
        if token.close:
            yield len(token.close) > 1, token.close[-1]


def _filled(tokens: Tokens, margin: str, end: str = ";", start: str = "") -> list[str]:
    """Breaks each full line at its loosest operator, and aligns the next with the open bracket."""
    words, lines = [*_flattened(tokens), (False, end)], list[str]()
    if words[0][1] == "template" and len(margin + " ".join(text_of(tokens).split()) + end) > WIDTH:
        return _filled(tokens[:2], margin, "") + _filled(tokens[2:], margin, end)
    line, first, columns = margin + start, 0, [len(margin + INDENT)]
    while True:
        breaks = []
        for at, (is_spaced, word) in enumerate(words[first:], first):
            if is_spaced and at > first:
                is_early = len(line) < WIDTH // 3
                cost = is_early, len(columns) * _WORST_BREAK + _cost(words, at), -at
                breaks.append((cost, at, line, columns))
                line += " "
            line += word
            if word in ("(", "[", "{"):
                columns = [*columns, len(line) if len(line) < WIDTH * 0.7 else columns[-1] + 4]
            elif word in (")", "]", "}") and at + 1 < len(words):
                columns = columns[:-1]
            if len(line) > WIDTH and breaks:
                break
        else:
            return [*lines, line]
        _, first, line, columns = min(breaks)
        lines.append(line)
        line = " " * columns[-1]


def _cost(words: list[tuple[bool, str]], at: int) -> int:
    """A line ends after a comma or an assignment, or before another binary operator."""
    before, (_, word), (is_binary, _) = words[at - 1][1], words[at], words[at + 1]
    if (level := PRECEDENCE.get(before, _WORST_BREAK)) <= ASSIGNMENT:
        return level if level < ASSIGNMENT else _WORST_BREAK + 2
    level = PRECEDENCE.get("?" if word == ":" else word, 0)
    return level if level > ASSIGNMENT and is_binary else 10 * _WORST_BREAK
