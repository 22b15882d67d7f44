"""Parses einsum subscripts, as a string or as lists of integers, before any shape is known."""

import operator
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from typing import Any, NoReturn

ELLIPSIS = "..."
MAX_OPERANDS = 10_000
MAX_RANK = 64

_TOKEN = re.compile(r"->|\.\.\.|\S")

Labels = tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Subscripts:
    """The labels of each operand and of the output. A label may be `ELLIPSIS`."""

    inputs: tuple[Labels, ...]
    output: Labels

    def __str__(self) -> str:
        return f"{','.join(map(spell, self.inputs))}->{spell(self.output)}"


def spell(labels: Labels) -> str:
    """Returns the labels as their user wrote them."""
    if all((len(label) == 1 and not label.isdigit()) or label == ELLIPSIS for label in labels):
        return "".join(labels)
    return f"[{', '.join(labels)}]"


def _check_operand_count(count: int) -> None:
    if count > MAX_OPERANDS:
        raise ValueError(f"{count} operands are too many: the limit is {MAX_OPERANDS:,}")


def split_arguments(arguments: Sequence[Any]) -> tuple[str | Subscripts, Sequence[Any]]:
    if len(arguments) < 2:
        raise ValueError(
            "give subscripts and at least one operand, or operands with their sublists"
        )
    if isinstance(arguments[0], str | bytes):
        _check_operand_count(len(arguments) - 1)
        text = arguments[0]
        return text if isinstance(text, str) else text.decode(), arguments[1:]
    pairs = len(arguments) // 2 * 2
    output = arguments[-1] if len(arguments) % 2 else None
    return from_sublists(arguments[1:pairs:2], output), arguments[:pairs:2]


@lru_cache(maxsize=1024)
def parse(text: str) -> Subscripts:
    _check_operand_count(text.count(",") + 1)
    groups: list[list[str]] = [[]]
    has_output = False
    for match in _TOKEN.finditer(text):
        token = match.group()
        if token in (",", "->"):
            if has_output:
                _point_at(text, match.start(), f"the output cannot contain {token!r}")
            has_output = token == "->"
            groups.append([])
            continue
        # opt_einsum and cotengra carry on through Unicode once the letters run out.
        if token != ELLIPSIS and token.isascii() and not token.isalpha():
            hint = {".": "an ellipsis is '...'", "-": "the arrow is '->'", ">": "the arrow is '->'"}
            reason = hint.get(token, "an index is a letter")
            _point_at(text, match.start(), f"unexpected {token!r}: {reason}")
        groups[-1].append(token)
        if len(groups[-1]) > MAX_RANK + 1:
            break  # `_complete` refuses it.
    output = tuple(groups.pop()) if has_output else None
    inputs = tuple(map(tuple, groups))
    return _complete(inputs, output, sort_key=str)


def from_sublists(inputs: Sequence[Any], output: Any | None) -> Subscripts:
    """Parses the interleaved form, `einsum(a, [0, 1], b, [1, 2], [0, 2])`."""
    _check_operand_count(len(inputs))
    return _complete(
        tuple(_labels_of(sublist, f"operand {at}") for at, sublist in enumerate(inputs)),
        None if output is None else _labels_of(output, "the output"),
        sort_key=int,
    )


def _labels_of(sublist: Any, owner: str) -> Labels:
    try:
        numbers = [
            label if label is Ellipsis else operator.index(label)
            for label in islice(sublist, MAX_RANK + 2)
        ]
    except TypeError:
        raise TypeError(
            f"the subscripts of {owner} must be a list of integers and Ellipsis, "
            f"not {sublist!r:.80}"
        ) from None
    for number in numbers:
        if number is not Ellipsis and number < 0:
            raise ValueError(f"index {number} of {owner} is negative")
    return tuple(ELLIPSIS if number is Ellipsis else str(number) for number in numbers)


def _complete(inputs: tuple[Labels, ...], output: Labels | None, sort_key: Any) -> Subscripts:
    """Checks the labels, and supplies the output if it was left implicit."""
    for at, labels in enumerate(inputs):
        _check_labels(labels, f"operand {at}")
    uses = Counter(label for labels in inputs for label in labels)
    if output is None:
        once = (label for label, count in uses.items() if count == 1 and label != ELLIPSIS)
        output = (ELLIPSIS,) * (ELLIPSIS in uses) + tuple(sorted(once, key=sort_key))
    _check_labels(output, "the output")
    for at, label in enumerate(output):
        if label != ELLIPSIS and label not in uses:
            raise ValueError(f"index {label!r} of the output is on no operand")
        if label in output[:at]:
            raise ValueError(f"index {label!r} appears twice in the output")
    return Subscripts(inputs, output)


def _check_labels(labels: Labels, owner: str) -> None:
    ellipses = labels.count(ELLIPSIS)
    if ellipses > 1:
        raise ValueError(f"{owner} has more than one ellipsis")
    if len(labels) - ellipses > MAX_RANK:
        raise ValueError(f"{owner} has more than {MAX_RANK} indices, which is the limit")


def _point_at(text: str, position: int, problem: str) -> NoReturn:
    start = max(0, position - 40)
    shown = re.sub(r"\s", " ", text[start : position + 40])
    place = "the output" if "->" in text[:position] else f"operand {text.count(',', 0, position)}"
    caret = " " * (position - start) + "^"
    raise ValueError(f"in the subscripts of {place}, {problem}\n    {shown}\n    {caret}")
