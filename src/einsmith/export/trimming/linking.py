"""Joins several kernels' C into one file, with one copy of each declaration that they reach.

C has no namespaces. Two kernels share a declaration if it reads the same in both, as does all that
it refers to. Where declarations of one name differ, each takes its kernel's name as a prefix.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from einsmith.export.trimming.folding import Assumptions, FileFolder, substituted
from einsmith.export.trimming.layout import lines_of
from einsmith.export.trimming.syntax import (
    NAMELESS,
    CStatement,
    Statements,
    Tokens,
    declarators,
    declared_by,
    names_in,
    parse,
    remembered,
)
from einsmith.export.trimming.uses import unnamed_members, unread_members

# Each name has its declarations, and the conditions of the preprocessor that they stand under.
_Declarations = dict[str, list[tuple[CStatement, tuple[Tokens, ...]]]]


class KernelUnit(NamedTuple):
    """A C file that would compile by itself."""

    prefix: str
    texts: Sequence[str]
    roots: set[str]  # It is there for these declarations, which keep their names.
    assumed: Assumptions = Assumptions()
    generated: str = ""  # This follows the texts, and has nothing to trim.


def link(units: Sequence[KernelUnit], taken: set[str], read_elsewhere: set[str]) -> list[str]:
    """Returns each unit's part of the file. No declaration keeps a name that is `taken`.

    `read_elsewhere` has the members that must stay though no unit reads them.
    """
    files = _trimmed(units, read_elsewhere)
    tables = list(map(_declarations, files))
    versions = _versions(tables)
    used = taken.union(*(_mentioned(statement) for file in files for statement in file))
    spellings: dict[int, str] = {}
    parts = []
    for unit, file, own in zip(units, files, versions, strict=True):
        new = {name for name, version in own.items() if version not in spellings}
        for name in sorted(new):
            is_contested = any(x.get(name, own[name]) != own[name] for x in versions)
            spelling = name
            while (is_contested or name in taken) and spelling in used:
                spelling = f"{unit.prefix.upper() if name.isupper() else unit.prefix}_{spelling}"
            spellings[own[name]] = spelling
            used.add(spelling)
        table = {name: spellings[x] for name, x in own.items() if spellings[x] != name}
        lines = lines_of(_with_headings(substituted(_only(file, new), table)))
        lines += ["", _respelled(unit.generated, table)] * bool(unit.generated)
        parts.append("\n".join(lines))
    return parts


def _respelled(code: str, table: Mapping[str, str]) -> str:
    words = re.compile(r"/\*.*?\*/|(?:\.|->)?\w+", re.DOTALL)
    return words.sub(lambda word: table.get(word[0], word[0]), code.rstrip())


def trimmed_alone(text: str, roots: set[str], assumed: Assumptions) -> str:
    """Returns what is left of one text. `roots` has all the names that other code may use."""
    (file,) = _trimmed([KernelUnit("", [text], roots | {NAMELESS}, assumed)], roots)
    return "\n".join(lines_of(_with_headings(file)))


def reached_part(text: str, roots: Iterable[str]) -> str:
    """Returns the declarations that the roots reach, as they are."""
    return "\n".join(lines_of(_with_headings(_reached(parse(text), roots))))


def _trimmed(units: Sequence[KernelUnit], read_elsewhere: set[str]) -> list[Statements]:
    """Each thing that goes may leave others unused, so this repeats until nothing changes."""
    files = []
    for unit in units:
        whole = tuple(statement for text in unit.texts for statement in parse(text))
        macros = unit.assumed.macros
        files.append(substituted(_only(whole, _declarations(whole).keys() - macros.keys()), macros))
    folders, unread = [FileFolder(x.assumed, x.roots) for x in units], set[str]()
    while True:
        trimmed = [
            _reached(folder.folded(file, unread), unit.roots)
            for unit, folder, file in zip(units, folders, files, strict=True)
        ]
        joined = sum(trimmed, ())
        found = (unread | unread_members(joined) | unnamed_members(joined)) - read_elsewhere
        if (trimmed, found) == (files, unread):
            return files
        files, unread = trimmed, found


def _declarations(statements: Statements, tests: tuple[Tokens, ...] = ()) -> _Declarations:
    table: _Declarations = {}
    for x in statements:
        for name in declared_by(x):
            table.setdefault(name, []).append((x, tests))
        if x.kind == "#if":
            for name, more in _declarations(x.body + x.otherwise, (*tests, x.head)).items():
                table.setdefault(name, []).extend(more)
    return table


@remembered
def _mentioned(statement: CStatement, is_member: bool = False) -> frozenset[str]:
    members = declarators(statement.head).values() if is_member else ()
    own = tuple(x for at, x in enumerate(statement.head + statement.tail) if at not in members)
    inner = (
        _mentioned(x, statement.kind == "struct") for x in statement.body + statement.otherwise
    )
    return frozenset(names_in(own)).union(*inner)


def _references(table: _Declarations, name: str) -> list[str]:
    names: set[str] = set()
    for statement, tests in table[name]:
        names.update(_mentioned(statement), *map(names_in, tests))
    return sorted(names & table.keys())


def _reached(statements: Statements, roots: Iterable[str]) -> Statements:
    table = _declarations(statements)
    reached, waiting = set(), [name for name in roots if name in table]
    while waiting:
        if (name := waiting.pop()) not in reached:
            reached.add(name)
            waiting += _references(table, name)
    return _only(statements, reached)


def _only(statements: Statements, names: set[str]) -> Statements:
    kept = []
    for x in statements:
        if x.kind == "#if":
            x = x._replace(body=_only(x.body, names), otherwise=_only(x.otherwise, names))
        if (
            x.kind == "heading"
            or (x.body + x.otherwise and x.kind == "#if")
            or names.intersection(declared_by(x))
        ):
            kept.append(x)
    return tuple(kept)


def _with_headings(statements: Statements) -> Statements:
    """Drops the heading of each file of which nothing is left."""
    kinds = [x.kind for x in statements[1:]] + ["heading"]
    return tuple(x for x, y in zip(statements, kinds, strict=False) if {x.kind, y} != {"heading"})


def _versions(tables: Sequence[_Declarations]) -> list[dict[str, int]]:
    """Numbers the declarations so that equal ones, and only those, have equal numbers."""
    references = [{name: _references(table, name) for name in table} for table in tables]
    keys: list[Mapping[str, object]] = [
        {name: (name, *own) for name, own in table.items()} for table in tables
    ]
    count = -1
    while True:
        numbers: dict[object, int] = {}
        versions = [{x: numbers.setdefault(y, len(numbers)) for x, y in z.items()} for z in keys]
        if len(numbers) == count:
            return versions
        count = len(numbers)
        keys = [
            {name: (own[name], *map(own.get, refers[name])) for name in own}
            for own, refers in zip(versions, references, strict=True)
        ]
