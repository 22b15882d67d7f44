"""Chooses which of a file's inputs and outputs the C has, and which are its state."""

import re
from collections.abc import Mapping
from difflib import SequenceMatcher
from typing import NamedTuple

from einsmith.frontends.documents import unknown
from einsmith.models.graph import Tensor

_STATE_WORD = re.compile(
    r"state|hidden|cell|cache|memory|carry|past|present|(?<![a-z])[hc][nxy]?(?![a-z])"
)


class WantedEnds(NamedTuple):
    all_outputs: bool = False
    state: Mapping[str, str] | None = None  # It maps inputs to outputs. None leaves it to names.


USUAL_ENDS = WantedEnds()


def _by_name(inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> dict[str, str]:
    """Pairs inputs and outputs of one shape that are named as state is, the most alike first."""
    given, made = (
        [x for x in names if _STATE_WORD.search(x.lower())] for names in (inputs, outputs)
    )
    candidates = [(x, y) for x in given for y in made if inputs[x].shape == outputs[y].shape]
    pairs: dict[str, str] = {}
    for x, y in sorted(candidates, key=lambda pair: -SequenceMatcher(None, *pair).ratio()):
        if x not in pairs and y not in pairs.values():
            pairs[x] = y
    return {x: pairs[x] for x in given if x in pairs}


def state_pairs(
    inputs: Mapping[str, Tensor],
    outputs: Mapping[str, Tensor],
    asked: Mapping[str, str] | None,
    notes: list[str],
) -> dict[str, str]:
    """Returns the inputs that are state, each with the output that the next call takes for it."""
    if asked is None:
        others = [*inputs][1:]  # The first is the data.
        pairs = _by_name({x: inputs[x] for x in others}, outputs)
        left = [
            (x, y) for x in others for y in [*outputs][1:] if inputs[x].shape == outputs[y].shape
        ]
        if hints := [f"{x}={y}" for x, y in left if x not in pairs and y not in pairs.values()]:
            notes.append(
                f"if there is {'more ' * bool(pairs)}state, name it all: --state {hints[0]:.200}"
            )
    else:
        pairs = dict(asked)
    for given, made in pairs.items():
        for role, name, names in (("input", given, inputs), ("output", made, outputs)):
            if name not in names:
                raise ValueError(f"--state: {unknown(role, name, list(names))}")
        if inputs[given].size != outputs[made].size:
            shapes = f"{inputs[given].shape}, but {made!r:.80} is {outputs[made].shape}"
            raise ValueError(f"--state: {given!r:.80} is {shapes}")
    if pairs:
        listed = ", ".join(f"{y!r:.80} as {x!r:.80}" for x, y in pairs.items())
        notes.append(f"the state starts at zero, and each call passes on {listed}")
    return pairs
