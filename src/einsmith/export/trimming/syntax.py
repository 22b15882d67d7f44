"""Reads the kernels' source as a tree of statements, whose expressions are nested tokens.

It knows only as much C and C++ as they use, in the layout that .clang-format gives it. For example,
an operator is binary if it has a space on both sides, and any other `<` opens a template's list.
"""

import re
from collections import deque
from collections.abc import Container, Iterator, Mapping
from functools import lru_cache
from itertools import takewhile
from typing import NamedTuple


class CToken(NamedTuple):
    text: str
    space: str = " "  # This white space comes before it.
    inner: "Tokens" = ()  # A bracket holds what it encloses, and `#` the rest of its line.
    close: str = ""


class CStatement(NamedTuple):
    kind: str  # It is "simple", "if", "#if", "block", "lambda", "function", "struct" or "heading".
    head: "Tokens"  # An `if` has its condition here, and the others all that precedes their body.
    body: "Statements" = ()
    otherwise: "Statements" = ()
    tail: "Tokens" = ()  # This follows a body, or else a function's parameters or the word `if`.
    comment: str = ""
    remark: str = ""  # This comment ends the statement's line.
    is_apart: bool = False  # A blank line comes before it.


Tokens = tuple[CToken, ...]
Statements = tuple[CStatement, ...]

# Trimming goes over a file many times, and most of its statements stay as they were.
remembered = lru_cache(maxsize=1 << 12)

_LEVELS = [";", ",", "= += -= *= /= |= &= ^= <<= >>=", "?", "||", "&&", "|", "^", "&", "== !="]
_LEVELS += ["< <= > >=", "<< >>", "+ -", "* / %"]
PRECEDENCE = {operator: at for at, level in enumerate(_LEVELS) for operator in level.split()}
ASSIGNMENT = PRECEDENCE["="]
NAMELESS = ""  # This is what an assertion or the use of a macro declares.

_TOKEN = re.compile(
    r"""((?:\s|\\\n)*)
    (/\*.*?\*/ | "(?:\\.|[^"])*" | \d(?:[\w.]|(?<=[ep])[-+])* | \w+
    | -> | \+\+ | -- | && | \|\| | \#\# | :: | \.\.\. | (?<=\S)>
    | (?:<<|>>|[-+*/|&^<>=!])=? | \S)""",
    re.VERBOSE | re.DOTALL,
)


@remembered
def tokens_of(text: str) -> Tokens:
    found = deque(_TOKEN.findall(text))

    def enclosed(is_directive: bool = False) -> Iterator[CToken]:
        while found and found[0][1] not in ")]}" and found[0] != ("", ">"):
            if is_directive and "\n" in found[0][0].replace("\\\n", ""):
                return
            space, word = found.popleft()
            if word in "([{" or (word == "<" and not (space and found[0][0])):
                yield CToken(word, space, tuple(enclosed()), "".join(found.popleft()))
            elif word == "#" and space.endswith("\n"):
                yield CToken(word, space, tuple(enclosed(is_directive=True)))
            else:
                yield CToken(word, space)

    return tuple(enclosed())


def text_of(tokens: Tokens) -> str:
    """Returns the text with its own white space."""
    return "".join(x.space + x.text + text_of(x.inner) + x.close for x in tokens)


def words_of(tokens: Tokens) -> list[str]:
    return [token.text for token in tokens]


def spaced(tokens: Tokens, space: str) -> Tokens:
    if not tokens or tokens[0].space == space:
        return tokens
    return tokens[0]._replace(space=space), *tokens[1:]


def split(tokens: Tokens, separator: str = ",") -> list[Tokens]:
    ends = [-1, *(at for at, x in enumerate(tokens) if x.text == separator), len(tokens)]
    return [tokens[ends[at] + 1 : end] for at, end in enumerate(ends[1:])] if tokens else []


def with_commas(parts: list[Tokens], space: str = "") -> Tokens:
    """Undoes `split`. The result starts with `space`."""
    comma = CToken(",", "")
    rest = (x for part in parts[1:] for x in (comma, *spaced(part, _space_of(part))))
    return spaced((*parts[0], *rest), space) if parts else ()


def _space_of(tokens: Tokens) -> str:
    return (tokens and tokens[0].space) or " "


def last_operator(tokens: Tokens) -> int | None:
    """Returns the place of the binary operator that is applied last."""
    found, lowest = None, len(_LEVELS)
    for at, token in enumerate(tokens):
        if (level := PRECEDENCE.get(token.text)) is None or level > lowest:
            continue
        is_binary = at and token.space and at + 1 < len(tokens) and tokens[at + 1].space
        groups_rightwards = level in (ASSIGNMENT, PRECEDENCE["?"])
        if level < ASSIGNMENT or (is_binary and not (level == lowest and groups_rightwards)):
            found, lowest = at, level
    return found


def is_member(tokens: Tokens, at: int) -> bool:
    return at > 0 and tokens[at - 1].text in (".", "->")


def names_in(tokens: Tokens) -> Iterator[str]:
    """Yields every identifier but the names of members."""
    for at, token in enumerate(tokens):
        if token.inner:
            yield from names_in(token.inner)
        elif token.text.isidentifier() and not is_member(tokens, at):
            yield token.text


def replaced(tokens: Tokens, table: Mapping[str, str], spared: Container[int] = ()) -> Tokens:
    """Replaces identifiers, but not the names of members, nor those at the places `spared`."""
    result: list[CToken] = []
    for at, token in enumerate(tokens):
        if token.inner:
            result.append(token._replace(inner=replaced(token.inner, table)))
        elif token.text in table and not is_member(tokens, at) and at not in spared:
            result += spaced(tokens_of(table[token.text]), token.space)
        else:
            result.append(token)
    return tuple(result)


def walk(statements: Statements) -> Iterator[CStatement]:
    for statement in statements:
        yield statement
        yield from walk(statement.body + statement.otherwise)


@remembered
def declarators(tokens: Tokens) -> dict[str, int]:
    """Returns the place of each name that a declaration declares. Other statements have none."""
    # Attributes and templates' lists say nothing of what kind of statement it is.
    plain = [x for at, x in enumerate(tokens) if x.text != "<" and (at or x.text != "[")]
    words = words_of(tuple(plain))
    if len(words) < 2 or not words[0].isidentifier() or words[0] in ("return", "asm", "__asm__"):
        return {}
    if not (words[1].isidentifier() or (words[1] in ("*", "&") and not plain[2].space)):
        return {}
    if words[1:3] == ["auto", "["]:  # A structured binding stays whole.
        return {}
    places, start = {}, 0
    for part in split(tokens):
        own = [*words_of(part), "="]
        named = [at for at in range(own.index("=")) if own[at].isidentifier()]
        at = [at for at in named if own[at] != "__attribute__"][-1]
        places[own[at]], start = start + at, start + len(part) + 1
    return places


def enumerators(tokens: Tokens) -> list[Tokens]:
    """Returns each member of an enumeration that has no scope, with its value if it has one."""
    words = words_of(tokens)
    if "enum" not in words[:2] or "class" in words:
        return []
    listed = tokens[words.index("{")].inner
    return [x for x in split(tuple(x for x in listed if not x.text.startswith("/*"))) if x]


def declared_by(statement: CStatement) -> list[str]:
    head = statement.head
    if statement.kind == "struct":
        before_base = takewhile(lambda word: word != ":", words_of(head))
        return words_of(statement.tail) or [x for x in before_base if x.isidentifier()][-1:]
    if statement.kind == "function":
        return [head[-2].text]
    if statement.kind != "simple":
        return []
    if head[0].text == "#":
        return [NAMELESS if _directive(head[0]) == "error" else head[0].inner[1].text]
    names = [member[0].text for member in enumerators(head)]
    if head[0].text == "enum" and names:
        return names
    if words_of(head[1:]) == ["("]:
        return [NAMELESS]
    # A macro that defines a table's entries may come before the table.
    return names + list(declarators(head[2:] if head[1].text == "(" else head))


@remembered
def parse(text: str) -> Statements:
    text = re.sub(r"/\* clang-format \w+ \*/\n", "", text)
    return _statements(deque(tokens_of("\n" + text)), is_outermost=True)


def _directive(token: CToken) -> str:
    return token.inner[0].text if token.text == "#" and token.inner else ""


def _statements(tokens: deque[CToken], is_outermost: bool = False) -> Statements:
    found = []
    while tokens and _directive(tokens[0]) not in ("elif", "else", "endif"):
        if _directive(tokens[0]) == "include":
            tokens.popleft()
        else:
            found.append(_commented(tokens, is_outermost))
    return tuple(found)


def _commented(tokens: deque[CToken], is_outermost: bool = False) -> CStatement:
    is_apart, comment, remark = "\n\n" in tokens[0].space, "", ""
    if tokens[0].text.startswith("/*"):
        comment = tokens.popleft().text
        if not tokens or "\n\n" in tokens[0].space or _directive(tokens[0]) == "include":
            return CStatement("heading", (), comment=comment, is_apart=True)
    statement = _statement(tokens, is_outermost)
    if tokens and tokens[0].text.startswith("/*") and "\n" not in tokens[0].space:
        remark = tokens.popleft().text
    return statement._replace(comment=comment, remark=remark, is_apart=is_apart)


def _body(tokens: deque[CToken], is_outermost: bool = False) -> Statements:
    if tokens[0].text == "{":
        return _statements(deque(tokens.popleft().inner), is_outermost)
    return (_commented(tokens),)


def _conditional(tokens: deque[CToken], is_outermost: bool) -> CStatement:
    word, *rest = (x for x in tokens.popleft().inner if not x.text.startswith("/*"))
    prefix = {"ifdef": "", "ifndef": "!"}.get(word.text)
    test = tuple(rest) if prefix is None else tokens_of(f"{prefix}defined({rest[0].text})")
    body = _statements(tokens, is_outermost)
    if _directive(tokens[0]) == "elif":
        return CStatement("#if", test, body, (_conditional(tokens, is_outermost),))
    if _directive(tokens.popleft()) == "endif":
        return CStatement("#if", test, body)
    otherwise = _statements(tokens, is_outermost)
    tokens.popleft()
    return CStatement("#if", test, body, otherwise)


def _statement(tokens: deque[CToken], is_outermost: bool) -> CStatement:
    if _directive(tokens[0]).startswith("if"):
        return _conditional(tokens, is_outermost)
    head = [tokens.popleft()._replace(space="")]
    if head[0].text == "#":
        return CStatement("simple", tuple(head))
    if head[0].text == "if":
        tail = (tokens.popleft(),) if tokens[0].text == "constexpr" else ()
        test, body = tokens.popleft().inner, _body(tokens)
        has_else = tokens and tokens[0].text == "else" and tokens.popleft()
        return CStatement("if", test, body, _body(tokens) if has_else else (), tail)
    while tokens[0].text != ";":
        words, opens = words_of(tuple(head)), tokens[0].text == "{" and tokens[0].space
        if opens and is_outermost and words[-1] in ("(", "const"):
            # A method's `const` and a constructor's initialisers come after the parameters.
            end = words.index(":") if ":" in words else len(words) - (words[-1] == "const")
            return CStatement("function", tuple(head[:end]), _body(tokens), (), tuple(head[end:]))
        if opens and is_outermost and {"struct", "union"} & {*words} and "=" not in words:
            body = _body(tokens, is_outermost="typedef" not in words)
            return CStatement("struct", tuple(head), body, (), _to_semicolon(tokens))
        if opens and (words[-1] in ("do", "[") or words[-2:] == ["[", "("]):
            kind = "block" if words == ["do"] else "lambda"
            return CStatement(kind, tuple(head), _body(tokens), (), _to_semicolon(tokens))
        if words[-2:] in (["for", "("], ["while", "("]) or (opens and words[-1] == "("):
            return CStatement("block", tuple(head), _body(tokens))
        head.append(tokens.popleft())
    tokens.popleft()
    if words_of(head[-1].inner[-3:]) == ["[", "(", "{"]:  # The call's last argument is a lambda.
        *start, braces = head[-1].inner
        head[-1] = head[-1]._replace(inner=tuple(start), close="")
        return CStatement("lambda", tuple(head), _body(deque([braces])), (), (CToken(")", ""),))
    return CStatement("simple", tuple(head))


def _to_semicolon(tokens: deque[CToken]) -> Tokens:
    taken = []
    while (token := tokens.popleft()).text != ";":
        taken.append(token)
    return tuple(taken)
