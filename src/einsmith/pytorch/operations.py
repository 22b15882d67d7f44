"""What `einsmith::program` is told to run. Saved programs hold this, so it has a version."""

import json
from dataclasses import asdict, dataclass, replace
from functools import cached_property, lru_cache

from einsmith.frontends.notation import parse_notation
from einsmith.frontends.programs import CheckedProgram, check_program
from einsmith.frontends.writing import FreshNames
from einsmith.ir.dtypes import as_dtype

FORMAT = 1


@dataclass(frozen=True)
class NotationOperation:
    """A program in index notation. It changes no input: one that it adds to is copied first."""

    text: str
    dtype: str
    inputs: tuple[str, ...]  # The operator's tensors are these. Any other input is absent.
    outputs: tuple[str, ...]
    indices: tuple[str, ...]  # The operator's sizes are of these.
    shifted: tuple[tuple[str, int], ...]  # These axes may have any extent.
    precision: str | None
    fixes_shape: bool

    @cached_property
    def program(self) -> CheckedProgram:
        program = check_program(parse_notation(self.text), as_dtype(self.dtype), self.outputs)
        return replace(program, shifted=program.shifted.union(self.shifted))

    def names(self) -> FreshNames:
        """Returns a source of names that are new to it."""
        return FreshNames([self.text, *self.indices, *(name for name, _ in self.shifted)])

    @cached_property
    def as_json(self) -> str:
        return json.dumps({"format": FORMAT, **asdict(self)})

    @staticmethod
    @lru_cache(maxsize=256)
    def from_json(text: str) -> "NotationOperation":
        fields = json.loads(text)
        if (found := fields.pop("format", None)) != FORMAT:
            raise ValueError(
                f"this program was saved in format {found!r:.20}, but this einsmith reads "
                f"format {FORMAT}: upgrade einsmith"
            )
        fields["shifted"] = list(map(tuple, fields["shifted"]))
        fields |= {name: tuple(x) for name, x in fields.items() if type(x) is list}
        return NotationOperation(**fields)
