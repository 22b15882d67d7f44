"""Finds which variables and members C statements read, and which they only write.

An assignment whose target is never read is dropped whole. So in the library, a call on the right of
an assignment must have no effect that matters once its result is unused.
"""

import re
from collections import Counter
from collections.abc import Iterator

from einsmith.export.trimming.syntax import (
    ASSIGNMENT,
    PRECEDENCE,
    CStatement,
    Statements,
    Tokens,
    declarators,
    declared_by,
    is_member,
    last_operator,
    remembered,
    split,
    text_of,
    walk,
    words_of,
)


def has_effects(tokens: Tokens) -> bool:
    words = words_of(tokens)
    assigns = words[:1] != ["."] and any(PRECEDENCE.get(x) == ASSIGNMENT for x in words)
    return assigns or "++" in words or "--" in words or any(has_effects(x.inner) for x in tokens)


def is_void_cast(part: Tokens) -> bool:
    return len(part) == 2 and text_of(part[0].inner) == "void"


def written_by(part: Tokens) -> list[int]:
    """Returns the places of the variable and members that an expression does nothing but write."""
    if is_void_cast(part):
        return [1]
    at = last_operator(part)
    if at is None or PRECEDENCE[part[at].text] != ASSIGNMENT or not part[0].text.isidentifier():
        return []
    if has_effects(part[:at]) or has_effects(part[at + 1 :]):
        return []
    start = max((x for x in range(at) if part[x].text == "->"), default=0)
    return [x for x in range(start, at) if part[x].text.isidentifier()]


def name_at(tokens: Tokens, at: int) -> str:
    """Returns a variable's name, or a member's with a dot before it."""
    return "." * is_member(tokens, at) + tokens[at].text


def _read_in(tokens: Tokens, written: list[int]) -> Iterator[str]:
    for at, token in enumerate(tokens):
        if token.inner:
            for part in split(token.inner):
                is_designated = token.text == "{" and words_of(part[:1]) == ["."]
                yield from _read_in(part, [1] * is_designated)
        elif at not in written:
            yield name_at(tokens, at)
        elif words_of(tokens[at + 1 : at + 2]) == ["["]:
            yield token.text + "[]"  # Writing an element reads a pointer, but not an array.


@remembered
def _read_by(statement: CStatement) -> frozenset[str]:
    head = statement.head
    if statement.kind != "simple":
        own = _read_in(head + statement.tail, [])
        return frozenset(own) | read_by(statement.body + statement.otherwise)
    if places := declarators(head):
        return frozenset(_read_in(head, list(places.values())))
    return frozenset(name for x in split(head) for name in _read_in(x, written_by(x)))


def read_by(statements: Statements) -> frozenset[str]:
    return frozenset().union(*map(_read_by, statements))


def unread_members(statements: Statements) -> set[str]:
    """Returns the members that can go. A struct that is initialised by position keeps all."""
    structs = {x.tail[0].text: x for x in walk(statements) if x.kind == "struct" and x.tail}
    whole = set[str]().union(*map(_types_by_position, statements))
    whole |= {name for name, struct in structs.items() if struct.head[1].text == "union"}
    read, waiting = set(read_by(statements)), list(whole & structs.keys())
    while waiting:
        for line in structs[waiting.pop()].body:
            read |= {f".{name}" for name in declarators(line.head)}
            if "*" not in words_of(line.head):
                waiting += structs.keys() & words_of(line.head[:1])
    lines = (line for struct in structs.values() for line in struct.body)
    return {name for line in lines for name in declarators(line.head) if f".{name}" not in read}


@remembered
def words_in(statement: CStatement) -> Counter[str]:
    text = " ".join(text_of(x.head + x.tail) for x in walk((statement,)))
    return Counter(re.findall(r"\w+", text))


def _members(struct: CStatement) -> Iterator[CStatement]:
    for member in struct.body:
        yield from _members(member) if member.kind == "struct" else [member]


def unnamed_members(statements: Statements) -> set[str]:
    """Returns the members of C++ structs that nothing names.

    Data goes only if it is `[[maybe_unused]]`, since a struct's layout may matter.
    """
    optional = [
        name
        for struct in statements
        if struct.kind == "struct" and not struct.tail
        for member in _members(struct)
        if member.kind == "function" or member.head[0].text in ("static", "using", "[")
        for name in declared_by(member)
    ]
    return {name for name in optional if sum(words_in(x)[name] for x in statements) == 1}


@remembered
def _types_by_position(statement: CStatement) -> set[str]:
    return {name for x in walk((statement,)) for name in _initialised_by_position(x.head)}


def _initialised_by_position(tokens: Tokens) -> Iterator[str]:
    """Yields the types of such initialisers, among other words."""
    for at, token in enumerate(tokens):
        yield from _initialised_by_position(token.inner)
        if (
            token.text == "{"
            and at
            and words_of(token.inner[:1]) != ["."]
            and words_of(token.inner) != ["0"]
        ):
            if tokens[at - 1].text == "=":
                yield from words_of(tokens[:3])
            elif not token.space:
                yield from words_of(tokens[at - 1].inner)
