"""Lays out generated C: indentation, long lists and comments."""

import re
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from einsmith.targets.includes import identifiers_in
from einsmith.targets.initialisers import INDENT, WIDTH, Remarked, initialiser

__all__ = ["Code", "Remarked", "as_comment", "identifiers_in", "initialiser", "listed"]


def listed(head: str, items: Iterable[object], tail: str, joint: str = ",", mark: str = "") -> str:
    """Fills lines, aligned with the first item. `mark` ends each line that is continued."""
    words = [f"{item}{joint}" for item in items] or [joint]
    words[-1] = words[-1].removesuffix(joint) + tail
    margin = len(head) if len(head) <= WIDTH // 2 else len(head) - len(head.lstrip()) + 8
    lines = [head + words[0]]
    for word in words[1:]:
        if len(lines[-1]) + len(word) + len(mark) < WIDTH:
            lines[-1] += " " + word
        else:
            lines.append(" " * margin + word)
    return f"{mark}\n".join(lines)


def as_comment(text: object, margin: str = " * ") -> str:
    """Lines that go inside a comment. Without its own comments, a program is printable text."""
    lines = [line.partition("#")[0].rstrip() for line in re.split("[\r\n]", str(text))]
    room = WIDTH - len(margin) - 3
    wrapped = [x for line in lines for x in textwrap.wrap(line, room, subsequent_indent=INDENT)]
    return f"\n{margin}".join(wrapped).replace("*/", "* /").replace("/*", "/ *")


class Code:
    """The body of a function."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._margin = INDENT

    def add(self, line: str) -> None:
        self._lines.append((self._margin + line).rstrip())

    def add_list(self, head: str, items: Iterable[object], tail: str, joint: str = ",") -> None:
        self._lines.append(listed(self._margin + head, items, tail, joint))

    def add_wrapped(self, line: str) -> None:
        first, *others = textwrap.wrap(line, WIDTH - len(self._margin), break_long_words=False)
        self._lines += [self._margin + first, *(self._margin + INDENT + x for x in others)]

    def comment(self, text: object) -> None:
        self.add(f"/* {as_comment(text, self._margin + ' * ')} */")

    @contextmanager
    def block(self, head: str, end: str = "}") -> Iterator[None]:
        self.add(f"{head} {{".lstrip())
        with self.continued(end):
            yield

    @contextmanager
    def continued(self, end: str = "}") -> Iterator[None]:
        """Indents a block whose opening line is written already, as by `} else {`."""
        self._margin += INDENT
        yield
        self._margin = self._margin.removesuffix(INDENT)
        self.add(end)

    def __str__(self) -> str:
        """Constants that nothing came to use are left out."""
        lines = self._lines
        while True:
            uses = Counter(identifiers_in("\n".join(lines)))
            declared = [re.match(r" *const (?:int64_t|bool) (\w+) =", line) for line in lines]
            kept = [x for x, y in zip(lines, declared, strict=True) if not y or uses[y[1]] > 1]
            if kept == lines:
                return "\n".join(lines).strip("\n")
            lines = kept
