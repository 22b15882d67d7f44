"""Drops the statements that are never reached or have no effect, given what an export assumes."""

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from einsmith.export.trimming.expressions import ExpressionFolder, Folded, bracketed, parameters_of
from einsmith.export.trimming.syntax import (
    CStatement,
    Statements,
    Tokens,
    declarators,
    enumerators,
    is_member,
    names_in,
    remembered,
    replaced,
    spaced,
    split,
    tokens_of,
    walk,
    with_commas,
    words_of,
)
from einsmith.export.trimming.uses import (
    has_effects,
    is_void_cast,
    name_at,
    read_by,
    words_in,
    written_by,
)

_JUMPS = ("return", "break", "continue")
_NO_CHANGE = ("+= 0", "-= 0", "|= false", "&= true")


class Assumptions(NamedTuple):
    """What holds whenever one kernel of an export runs."""

    macros: Mapping[str, str] = {}  # These are expanded, and lose their own definitions.
    members: Mapping[str, str] = {}  # A member of that name, in any struct, has that value.
    never: frozenset[str] = frozenset()  # No variable takes these enumerators or these types.
    possible: Mapping[str, Collection[int | str]] = {}  # An operand has one of those values.
    # In C++, overloads, templates and references hide what a parameter is for, so all of them stay.
    is_cpp: bool = False


def substituted(statements: Statements, table: Mapping[str, str], kind: str = "") -> Statements:
    """Replaces identifiers. `kind` is that of the statement whose body this is."""
    return tuple(
        x._replace(
            head=replaced(x.head, table, declarators(x.head).values() if kind == "struct" else ()),
            body=substituted(x.body, table, x.kind),
            otherwise=substituted(x.otherwise, table),
            tail=replaced(x.tail, table),
        )
        for x in statements
    )


@remembered
def _not_called_by(statement: CStatement) -> set[str]:
    return {name for x in walk((statement,)) for name in _not_called(x.head)}


def _not_called(tokens: Tokens) -> Iterator[str]:
    """Yields the names that are used in a macro, or other than by a call."""
    for at, token in enumerate(tokens):
        if token.inner:
            yield from (names_in if token.text == "#" else _not_called)(token.inner)
        elif words_of(tokens[at + 1 : at + 2]) != ["("] and not is_member(tokens, at):
            yield token.text


def _first_word(statement: CStatement) -> str:
    return statement.head[0].text if statement.kind == "simple" else ""


def _initial_value(declaration: Tokens) -> Tokens:
    return declaration[[*words_of(declaration), "="].index("=") + 1 :]


def _bare(statement: CStatement) -> CStatement:
    return statement._replace(comment="", is_apart=False)


def _without_last(jump: str, body: Statements) -> Statements:
    """Drops a jump to where control would go anyway."""
    if body and body[-1].kind == "if":
        last = body[-1]
        own, other = _without_last(jump, last.body), _without_last(jump, last.otherwise)
        return (*body[:-1], last._replace(body=own, otherwise=other))
    return body[:-1] if body and words_of(body[-1].head) == [jump] else body


class FileFolder:
    """Folds one file, each time that more is found to be unused. `roots` keep their parameters."""

    def __init__(self, assumed: Assumptions, roots: set[str]) -> None:
        self._known = ExpressionFolder(assumed.members, assumed.possible)
        self._is_cpp = assumed.is_cpp
        self._fold, self._never, self._roots = self._known.fold, assumed.never, roots
        self._done: dict[object, tuple[CStatement, frozenset[int]]] = {}

    def folded(self, statements: Statements, unread: set[str]) -> Statements:
        """Returns a file that does the same, without the members that are `unread`."""
        self._known.unread, self._known.functions = unread, {}
        self._unread = frozenset(f".{name}" for name in unread)
        # A function keeps its parameters unless every use of it is a plain call.
        self._fixed = self._roots.union(
            *(_not_called_by(x) for x in statements if x.kind != "struct")
        )
        self._file(tuple(x for x in statements if enumerators(x.head)))  # Macros name these early.
        return self._file(statements)

    def _file(self, statements: Statements, is_certain: bool = True) -> Statements:
        """`is_certain` is false under a condition that only the user's compiler can decide."""
        result: list[CStatement] = []
        comments: dict[str, str] = {}  # An overload that goes leaves its comment to the next.
        for x in statements:
            if x.kind == "#if":
                test, value = self._test(x)
                if value is None:
                    body, otherwise = self._file(x.body, False), self._file(x.otherwise, False)
                    result.append(x._replace(head=test, body=body, otherwise=otherwise))
                else:
                    result += self._file(x.body if value else x.otherwise, is_certain)
            elif x.kind == "function":
                comment = x.comment or comments.pop(x.head[-2].text, "")
                if self._never.isdisjoint(names_in(x.head[-1].inner)):
                    result.append(self._function(x._replace(comment=comment), is_certain))
                else:
                    comments[x.head[-2].text] = comment
            elif x.kind == "struct":
                result.append(self._struct(x))
            elif words_of(x.head[:2]) == ["static", "constexpr"]:
                result.append(x._replace(head=self._constants(x.head)))
            elif _first_word(x) == "using":
                result.append(x._replace(head=self._declaration(x.head, set())))
            else:
                result.append(x)
                if is_certain and x.head:
                    self._learn(x.head)
        return tuple(result)

    def _test(self, branch: CStatement) -> Folded:
        test, value = self._fold(branch.head)
        is_bracketed = words_of(test) == ["("] and not has_effects(test)
        return test[0].inner if is_bracketed else test, value

    def _constants(self, declaration: Tokens) -> Tokens:
        for name, part in zip(declarators(declaration), split(declaration), strict=True):
            if (value := self._fold(_initial_value(part))[1]) is not None:
                self._known.values[name] = value
        return self._declaration(declaration, set())

    def _learn(self, declaration: Tokens) -> None:
        known = self._known
        if declaration[0].text == "#":
            _, name, *rest = (x for x in declaration[0].inner if not x.text.startswith("/*"))
            if (value := self._fold(tuple(rest))[1]) is not None:
                known.values[name.text] = value
            if len(rest) == 1 and rest[0].text in known.is_always:
                known.is_always[name.text] = known.is_always[rest[0].text]
        names, value = [], -1
        for name, *given in enumerators(declaration):
            value = self._fold(tuple(given[1:]))[1] if given or value is None else value + 1
            names.append(name.text)
            if value is not None:
                known.values[name.text] = value
        if len(possible := [name for name in names if name not in self._never]) < len(names):
            known.is_always |= dict.fromkeys(self._never.intersection(names), False)
            known.is_always |= dict.fromkeys(possible if len(possible) == 1 else (), True)

    def _struct(self, struct: CStatement) -> CStatement:
        lines = []
        for line in struct.body:
            unread = {name for name in declarators(line.head) if f".{name}" in self._unread}
            if line.kind == "struct":
                lines.append(self._struct(line))
            elif line.kind == "function":
                if line.head[-2].text not in self._known.unread:
                    lines.append(self._function(line, is_certain=False))
            elif head := self._declaration(line.head, unread):
                lines.append(line._replace(head=head))
        # A struct cannot be empty, and what still names this one is about to go.
        return struct._replace(body=tuple(lines) or struct.body)

    def _function(self, function: CStatement, is_certain: bool) -> CStatement:
        name, known, words = function.head[-2].text, self._known, words_in(function).keys()
        is_fixed = self._is_cpp or name in self._fixed or not is_certain
        called = frozenset((x, known.functions[x]) for x in known.functions.keys() & words)
        key = function, is_fixed, frozenset(words & known.unread), called
        if key not in self._done:
            self._done[key] = self._folded_function(function, is_fixed)
        if not is_fixed:
            known.functions[name] = self._done[key]
        return self._done[key][0]

    def _folded_function(
        self, function: CStatement, is_fixed: bool
    ) -> tuple[CStatement, frozenset[int]]:
        """Returns the folded function, and the places of the parameters that it has lost."""
        head, dead, lost = function.head, self._unread, frozenset[int]()
        if not is_fixed:
            read, names = read_by(function.body), parameters_of(function)
            lost = frozenset(at for at, x in enumerate(names) if not read & {x, f"{x}[]"})
            kept = [part for at, part in enumerate(split(head[-1].inner)) if at not in lost]
            head = (*head[:-1], head[-1]._replace(inner=with_commas(kept) or tokens_of("void")))
            dead |= {names[at] for at in lost}
            if not any(x.kind == "#if" for x in walk(function.body)):
                dead |= {"void"}  # A cast to void is of no use where all that is unused goes.
        body = _without_last("return", self._block(function.body, dead))
        return function._replace(head=head, body=body), lost

    def _block(self, statements: Statements, dead: frozenset[str]) -> Statements:
        """`dead` has the variables and members that are never read."""
        result: list[CStatement] = []
        while statements and not (result and _first_word(result[-1]) in _JUMPS):
            x, statements = statements[0], statements[1:]
            if x.kind == "#if" and (value := self._test(x)[1]) is not None:
                # It is no scope, so what it declares may be used after it.
                statements = (*(x.body if value else x.otherwise), *statements)
            elif x.kind in ("if", "#if"):
                result += self._branch(x, dead, (*result, *statements))
            elif x.kind == "block":
                result += self._loop(x, dead)
            elif x.kind == "lambda":
                if read_by(statements).issuperset(declarators(x.head)):
                    result.append(x._replace(body=self._block(x.body, dead)))
            elif places := declarators(x.head):
                unused = self._unused(x.head, places, statements)
                dead = dead.difference(places) | unused
                initial = _initial_value(x.head)
                if len(places) == len(unused) == 1 and has_effects(initial):
                    statements = (x._replace(head=spaced(initial, "")), *statements)
                elif head := self._declaration(x.head, unused):
                    result.append(x._replace(head=head))
                    statements = self._with_constants(head, statements)
            elif names := {member[0].text for member in enumerators(x.head)}:
                result += [x] * bool(names & read_by(statements))
            elif head := self._expression(x.head, dead):
                result.append(x._replace(head=head))
        return tuple(result)

    def _expression(self, tokens: Tokens, dead: frozenset[str]) -> Tokens:
        start = tokens[:1] if tokens[0].text == "return" else ()
        parts = [
            self._fold(part)[0]
            for part in split(tokens[len(start) :])
            if not any(name_at(part, at) in dead for at in written_by(part))
            and not (is_void_cast(part) and "void" in dead)
        ]
        parts = [x for x in parts if x and " ".join(words_of(x[-2:])) not in _NO_CHANGE]
        return start + with_commas(parts, " " * len(start))

    def _unused(self, tokens: Tokens, places: dict[str, int], later: Statements) -> set[str]:
        read, unused = read_by((CStatement("simple", tokens), *later)), set()
        for (name, at), part in zip(places.items(), split(tokens), strict=True):
            is_array = words_of(tokens[at + 1 : at + 2]) == ["["]
            is_read = name in read or (f"{name}[]" in read and not is_array)
            if tokens[at - 1].text == "&":  # Writing to a reference has an effect.
                is_read = any(name in words_in(x) for x in later)
            if not is_read and (len(places) == 1 or not has_effects(_initial_value(part))):
                unused.add(name)
        return unused

    def _declaration(self, tokens: Tokens, unused: set[str]) -> Tokens:
        if not (places := declarators(tokens)):
            return tokens
        start = min([*places.values(), *(at for at, x in enumerate(tokens) if x.text in "*&")])
        parts = []
        for name, part in zip(places, split(tokens[start:]), strict=True):
            if name not in unused:
                parts.append(self._fold(part)[0] if "=" in words_of(part) else part)
        return tokens[:start] + with_commas(parts, " ") if parts else ()

    def _with_constants(self, declaration: Tokens, later: Statements) -> Statements:
        """Puts the values in the place of constants that have come to be 0, 1 or a truth."""
        table = {
            part[-3].text: part[-1].text
            for part in split(declaration)
            if words_of(part[-2:]) in [["=", value] for value in ("true", "false", "0", "1")]
        }
        return substituted(later, table) if table and declaration[0].text == "const" else later

    def _branch(self, x: CStatement, dead: frozenset[str], others: Statements) -> Statements:
        test, value = self._test(x)
        if value is None:
            body, otherwise = self._block(x.body, dead), self._block(x.otherwise, dead)
            if x.kind == "if" and list(map(_bare, body)) == list(map(_bare, otherwise)):
                return body
            if otherwise and not body:
                test, body, otherwise = tokens_of("!") + spaced(bracketed(test), ""), otherwise, ()
            return (x._replace(head=test, body=body, otherwise=otherwise),) if body else ()
        if not (taken := self._block(x.body if value else x.otherwise, dead)):
            return ()
        own = {name for each in taken if each.kind == "simple" for name in declarators(each.head)}
        in_scope = {
            name for each in others if each.kind == "simple" for name in declarators(each.head)
        }
        if own & (in_scope | read_by(others)):
            return (x._replace(kind="block", head=(), body=taken, otherwise=()),)
        comment = taken[0].comment or (x.comment if value else "")
        return taken[0]._replace(comment=comment, is_apart=x.is_apart), *taken[1:]

    def _in_brackets(self, tokens: Tokens) -> Tokens:
        return tuple(token._replace(inner=self._fold(token.inner)[0]) for token in tokens)

    def _loop(self, x: CStatement, dead: frozenset[str]) -> Statements:
        head, own = x.head, {}
        if words_of(head[-2:]) == ["for", "("] and ";" in words_of(head[-1].inner):
            start, test, _ = split(head[-1].inner, ";")
            own = declarators(start)
            starts = [words_of(start[at : at + 4]) for at in own.values()]
            first = {y[0]: "0" for y in starts if y[1:3] == ["=", "0"] and y[3:] in ([], [","])}
            if (own or not start) and self._fold(replaced(test, first))[1] == 0:
                return ()
        head, tail = self._in_brackets(head), self._in_brackets(x.tail)
        body = _without_last("continue", self._block(x.body, dead.difference(own)))
        return (x._replace(head=head, body=body, tail=tail),) if body or not own else ()
