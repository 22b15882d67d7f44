"""Reads the entries that constraints and mappings share: factors, permutations and bypasses."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from einsmith.frontends.documents import TAG, check_known, plain, unknown
from einsmith.mapper.accelerator.architecture import OPERANDS, OTHERS
from einsmith.mapper.timeloop.problems import MAX_DIMENSIONS, read_timeloop_problem, usual_operand
from einsmith.mapper.timeloop.values import AttributeScope, as_list, as_name, as_table, as_written

CONSTRAINT_KEYS = (
    *("architecture_constraints", "arch_constraints", "mapspace_constraints"),
    *("constraints", "mapspace"),
)
# This is Timeloop's factor 0. A fixed factor shrinks to what is left of its dimension.
WHOLE = 1 << 62
SEARCH_ONLY = "In a search, "  # It begins each note that does not concern a given mapping.

_MAX_CHARACTERS = 2000
_BYPASS_TYPES = ("dataspace", "datatype", "bypass", "bypassing")
_REUSE_TYPES = ("no_multicast", "no_reduction", "no_multicast_no_reduction")
_IGNORED_TYPES = ("utilization", "parallelism", "max_overbooked_proportion", "skew")
_TYPES = ("temporal", "spatial", *_BYPASS_TYPES, *_REUSE_TYPES, "no_link_transfer", *_IGNORED_TYPES)
_IGNORED_KEYS = (
    *("maximize_dims", "maximize_dims_capacity", "remainders"),
    *("rmw_first_update", "no_coalesce", "no_temporal_reuse"),
)
_BYPASS_KEYS = ("keep", "bypass", "keep_only", "bypass_only")
_ITERATION_KEYS = ("no_iteration_over_dataspaces", "must_iterate_over_dataspaces")
_LOOP_KEYS = (
    *("factors", "factors_only", "default_min_factor", "default_max_factor"),
    *("permutation", "split", *_ITERATION_KEYS),
    *("no_reuse", "no_multicast_no_reduction", "no_link_transfer"),
)
# In P=5,3 the last round has 3 steps. That follows from the size, so only the 5 is read.
_FACTOR = re.compile(
    r"(?:([^\W\d]\w*)\s*(<=|>=|==?)\s*(\w+)|([A-Za-z]+)\s*([0-9]+))(?:,([0-9]{1,18}))?[\s,;]*"
)


@dataclass
class LoopDirectives:
    factors: dict[str, int] = field(default_factory=dict)
    permutation: tuple[str, ...] = ()  # The innermost is first.
    split: int | None = None  # This much of the permutation lies along X.
    only: set[str] | None = None  # If it is given, every other dimension has the factor 1.
    # These operands have no multicast or reduction.
    unshared: set[str] = field(default_factory=set)
    least: dict[str, int] = field(default_factory=dict)  # Under OTHERS is the default.
    most: dict[str, int] = field(default_factory=dict)

    @property
    def has_default_bounds(self) -> bool:
        return OTHERS in self.least or OTHERS in self.most

    def bounds(self, dimensions: Iterable[str]) -> list[dict[str, int]]:
        """Returns the least and the most, with each default given to the dimensions it covers."""
        bounds = []
        for own in (self.least, self.most):
            usual = dict.fromkeys(sorted(dimensions), own[OTHERS]) if OTHERS in own else {}
            bounds.append(usual | {name: n for name, n in own.items() if name != OTHERS})
        return bounds

    @property
    def longer(self) -> dict[str, int]:
        return {name: factor for name, factor in self.factors.items() if factor > 1}


class Directives:
    """What a file says of each target. `resolve(target, type)` gives the name to file it under.

    A target that is a number counts `storage_levels` from the last, which is the innermost.
    """

    def __init__(
        self,
        top: Mapping[str, Any],
        resolve: Callable[[str, str], str],
        storage_levels: Sequence[str],
    ) -> None:
        self._numbered = storage_levels[::-1]
        self.temporal: dict[str, LoopDirectives] = defaultdict(LoopDirectives)
        self.spatial: dict[str, LoopDirectives] = defaultdict(LoopDirectives)
        self.keeps: dict[str, dict[str, bool]] = defaultdict(dict)
        self.notes: list[str] = []
        self.sizes: Mapping[str, int] = {}  # They are the problem's, if the file has one.
        self._resolve, self._variables = resolve, AttributeScope.of_variables(top)
        self._operands: dict[str, str] = {}
        self._indices: dict[str, tuple[str, ...]] = {}
        if "problem" in top:
            workload = read_timeloop_problem(top)
            statement, self.sizes = workload.program.statements[0], workload.sizes
            for operand, x in zip(OPERANDS, (*statement.factors, statement.output), strict=True):
                self._operands[plain(x.tensor)], self._indices[operand] = operand, x.indices

    def add_all(self, given: Any, what: str) -> None:
        for at, entry in enumerate(_entries(given, what), 1):
            fields = as_table(entry, f"{what}, entry {at}")
            target = self._target(
                fields.pop("target", fields.pop("name", None)), f"{what}, entry {at}: target"
            )
            for nested in as_list(fields.get("constraints", [fields]), f"{target}: constraints"):
                fields = as_table(nested, f"{target}: a constraint")
                fields |= as_table(fields.pop("attributes", None), f"{target}: attributes")
                self.add(target, as_name(fields.get("type"), f"{what}, entry {at}: type"), fields)

    def add(self, target: str, type_name: str, given: Any) -> None:
        kind, what = plain(type_name), f"{target}: {type_name}"
        if kind not in _TYPES:
            raise ValueError(f"{target}: {unknown('type of constraint', type_name, _TYPES)}")
        fields = {
            k: x for k, x in as_table(given, what).items() if k not in (TAG, "type", "target")
        }
        if kind in _REUSE_TYPES:
            kind, fields = "spatial", {"no_reuse": fields.get("datatypes")}
        if kind in _IGNORED_TYPES and fields:
            self.notes.append(f"{what} is not modelled.")
        if kind not in ("temporal", "spatial", *_BYPASS_TYPES):
            return
        known = _BYPASS_KEYS if kind in _BYPASS_TYPES else _LOOP_KEYS
        for key, value in fields.items():
            if key not in _IGNORED_KEYS:
                check_known(what, "key", key, known)
            if value and (key in _IGNORED_KEYS or (kind, key) == ("temporal", "no_reuse")):
                self.notes.append(f"{what}: {key} is not modelled.")
        name = self._resolve(target, kind)
        if kind in _BYPASS_TYPES:
            self._add_bypasses(self.keeps[name], fields, what)
        else:
            loops = (self.temporal if kind == "temporal" else self.spatial)[name]
            self._add_factors(loops, fields, what)
            self._add_placement(loops, fields, what)

    def check_targets(self, memories: Iterable[str], fanouts: Iterable[str]) -> None:
        """Refuses unknown targets, but for entries that do nothing, as Timeloop's dummies do."""
        known, kind = list(memories), "memory that keeps data named"
        for target, loops in self.temporal.items():
            if loops.longer:
                check_known("temporal loops", kind, target, known)
        for target, keeps in self.keeps.items():
            if keeps and keeps != dict.fromkeys(OPERANDS, False):
                check_known("keep and bypass", kind, target, known)
        meshes = list(fanouts)
        for target in (target for target, loops in self.spatial.items() if loops.longer):
            if not meshes:
                raise ValueError(f"spatial loops: {target} has no fanout")
            check_known("spatial loops", "fanout at", target, meshes)

    def _target(self, given: Any, what: str) -> str:
        if type(given) is not int:
            return as_name(given, what)
        if not 0 <= given < len(self._numbered):
            raise ValueError(f"{what} must be a name, or 0 to {len(self._numbered) - 1}")
        return self._numbered[given]

    def _add_bypasses(self, keeps: dict[str, bool], fields: Mapping[str, Any], what: str) -> None:
        for key in (key for key in _BYPASS_KEYS if key in fields):
            listed = self._operands_in(fields[key], f"{what}: {key}")
            for operand in OPERANDS if key.endswith("only") else listed:
                is_kept = key.startswith("keep") == (operand in listed)
                if keeps.setdefault(operand, is_kept) != is_kept:
                    raise ValueError(f"{what}: the operand {operand!r} is both kept and bypassed")

    def _operands_in(self, given: Any, what: str) -> list[str]:
        names = given.replace(",", " ").split() if isinstance(given, str) else as_list(given, what)
        operands = []
        for name in (as_name(x, f"{what}: a data space") for x in names):
            if name == "*":
                return list(OPERANDS)
            if not (operand := self._operands.get(plain(name)) or usual_operand(name)):
                known = self._operands or ["Inputs", "Weights", "Outputs"]
                raise ValueError(f"{what}: {unknown('data space', name, known)}")
            operands.append(operand)
        return operands

    def _add_factors(self, loops: LoopDirectives, fields: Mapping[str, Any], what: str) -> None:
        named = set()
        for key in ("factors", "factors_only"):
            for name, relation, factor in self._factors(fields.get(key), f"{what}: {key}"):
                named.add(name)
                if relation.startswith("=") or (relation, factor) == ("<=", 1):
                    _set_factor(loops, name, factor or WHOLE, what)
                elif relation == "<=":
                    loops.most[name] = min(factor or WHOLE, loops.most.get(name, WHOLE))
                else:
                    loops.least[name] = max(factor, loops.least.get(name, 1))
        least, most = (
            self._variables.as_count(fields.get(key, 0), f"{what}: {key}", least=0)
            for key in ("default_min_factor", "default_max_factor")
        )
        if least > 1:
            loops.least[OTHERS] = least
        if "factors_only" in fields or most == 1:
            loops.only = named
        elif most:
            loops.most[OTHERS] = most
        for key in _ITERATION_KEYS:
            if not (operands := self._operands_in(fields.get(key), f"{what}: {key}")):
                continue
            if not self.sizes:
                self.notes.append(
                    f"{SEARCH_ONLY}{what}: {key} is ignored: it needs a problem file."
                )
            indices = {index for x in operands for index in self._indices.get(x, ())}
            for name in self.sizes:
                if (name in indices) == (key == _ITERATION_KEYS[0]):
                    _set_factor(loops, name, 1, what)

    def _factors(self, given: Any, what: str) -> Iterator[tuple[str, str, int]]:
        if isinstance(given, dict):
            given = [f"{name}={x}" for name, x in as_written(given, what).items()]
        text, at = _text(given, what), 0
        while at < len(text):
            if not (match := _FACTOR.match(text, at)):
                raise ValueError(f"{what}: {text[at:]!r:.80} is not a factor such as M=4 or M4")
            name, at = self._dimension(match[1] or match[4]), match.end()
            factor = self._variables.as_count(match[3] or match[5], f"{what}: {name}", least=0)
            if match[6] and not 0 < int(match[6]) <= factor:
                raise ValueError(
                    f"{what}: in {match[0].strip()}, the residual must be 1 to {factor}"
                )
            yield name, match[2] or "=", factor

    def _add_placement(self, loops: LoopDirectives, fields: Mapping[str, Any], what: str) -> None:
        given = fields.get("permutation")
        words = re.split(r"[\s,]+", _text(given, f"{what}: permutation"))
        is_letters = isinstance(given, str) and "," not in given
        if is_letters and not all(word in self.sizes for word in words):
            words = list("".join(words))
        permutation = tuple(self._dimension(x) for x in words if x not in ("", "_"))
        if len(set(permutation)) < len(permutation) or not all(map(str.isidentifier, permutation)):
            raise ValueError(f"{what}: the permutation {given!r:.80} must name distinct dimensions")
        if permutation and loops.permutation not in ((), permutation):
            raise ValueError(f"{what}: two different permutations are given")
        loops.permutation = permutation or loops.permutation
        if "split" in fields:
            split = self._variables.as_count(fields["split"], f"{what}: split", least=0)
            if loops.split not in (None, split):
                raise ValueError(f"{what}: two different splits are given")
            loops.split = split
        for key in ("no_reuse", "no_multicast_no_reduction"):
            loops.unshared.update(self._operands_in(fields.get(key), f"{what}: {key}"))

    def _dimension(self, name: str) -> str:
        """Returns a dimension's name as the problem spells it."""
        return name.swapcase() if name not in self.sizes and name.swapcase() in self.sizes else name


def _set_factor(loops: LoopDirectives, name: str, factor: int, what: str) -> None:
    if loops.factors.setdefault(name, factor) != factor:
        raise ValueError(f"{what}: {name} is given two different factors")
    if len(loops.factors) > MAX_DIMENSIONS:
        raise ValueError(f"{what}: it has over {MAX_DIMENSIONS} factors, which is the limit")


def _text(given: Any, what: str) -> str:
    words = [given] if isinstance(given, str) else as_list(given, what)
    if not all(isinstance(word, str) for word in words):
        raise ValueError(f"{what} must be text or a list of it, not {given!r:.80}")
    text = " ".join(words).strip()
    if len(text) > _MAX_CHARACTERS:
        raise ValueError(f"{what} has over {_MAX_CHARACTERS} characters, which is the limit")
    return text


def _entries(given: Any, what: str) -> list[Any]:
    if not isinstance(given, dict):
        return as_list(given, what)
    table = as_table(given, what)
    for key in table:
        if key not in (TAG, "targets", "version", "template") and not key.startswith("constraints"):
            raise ValueError(f"{what}: {unknown('key', key, ['targets', 'constraints'])}")
    inner = table.get("targets", table.get("constraints"))
    if isinstance(inner, str):  # It names one of several lists.
        if (key := f"constraints_{plain(inner)}") not in table:
            raise ValueError(f"{what}: {key!r:.80} is missing")
        inner = table[key]
    return _entries(inner, what)
