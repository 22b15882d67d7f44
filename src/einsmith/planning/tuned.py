"""The store of tuned choices, which planning consults before its cost model.

An entry is one JSON file, named by the hash of its `problem`: one step, without its indices' names,
and the device. Its `recipe` says how to depart from the model's choice. Entries are published by
rename, so writers need no locks; and one that cannot be used leaves the choice to the model.
"""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from math import prod
from pathlib import Path
from typing import Any, Protocol, TypeVar

from einsmith.files import replace_files
from einsmith.toolchain.cache import cache_folder, key_of

FORMAT = 2
MAX_ENTRY_BYTES = 1 << 20
_UNUSABLE = (OSError, ValueError, TypeError, KeyError, RecursionError, OverflowError)
_FAMILIES_OF_FORMAT_1 = {"packed": "gemm", "window": "direct"}

Recipe = Mapping[str, Any]  # an empty one is the model's own choice
S_co = TypeVar("S_co", covariant=True)


class Choice(Protocol[S_co]):
    """The ways in which a target can run one step."""

    def problem(self) -> dict[str, Any]:
        """All that the best way depends on."""

    def follow(self, recipe: Recipe) -> S_co:
        """Passes over what it does not know."""

    def seconds(self) -> float:
        """As the model predicts for its own choice."""

    def neighbours(self, recipe: Recipe) -> list[Recipe]:
        """What is worth trying next, the most promising first."""

    def fingerprint(self, recipe: Recipe) -> str:
        """The same for recipes that give the same plan."""


Choices = dict[str, tuple[str, Choice[Any]]]  # by key, each with its step


@dataclass
class Watch:
    recipes: Mapping[str, Recipe] | None = None  # by key, in the place of the store
    earlier: Choices = field(default_factory=dict)
    choices: Choices = field(default_factory=dict)
    tuned: set[str] = field(default_factory=set)


_watch: ContextVar[Watch | None] = ContextVar("watch", default=None)


@contextmanager
def watching(
    recipes: Mapping[str, Recipe] | None = None, earlier: Choices | None = None
) -> Iterator[Watch]:
    """Notes the choices that this thread's planning makes, for an enclosing watch too.

    `earlier` has the choices from planning the very same call, which need not be ranked again.
    """
    token = _watch.set(watch := Watch(recipes, earlier or {}))
    try:
        yield watch
    finally:
        _watch.reset(token)
        if outer := _watch.get():
            outer.choices |= watch.choices


@contextmanager
def overruling() -> Iterator[set[str]]:
    """Collects the keys of the steps in which tuning departs from the cost model."""
    if _watch.get() or not has_entries():
        yield set()
        return
    with watching() as watch:
        yield watch.tuned


def store_folder() -> Path:
    return _store_in(cache_folder(), os.geteuid())


@cache
def _store_in(folder: Path, user: int) -> Path:
    return folder / f"tuned-{user}"


@cache
def _keys_in(folder: Path) -> set[str]:
    """Listed once, so that a program that never tunes pays nothing for each new shape."""
    with suppress(OSError):
        return {path.stem for path in folder.glob("*.json")}
    return set()


def decide(choice: Choice[S_co], step: object) -> S_co:
    watch, folder = _watch.get(), store_folder()
    if not (watch or _keys_in(folder)):
        return choice.follow({})
    key = _key(choice)
    recipe = watch.recipes.get(key, {}) if watch and watch.recipes is not None else stored(key)
    if watch:
        if key in watch.earlier and watch.earlier[key][0] == str(step):
            choice = watch.earlier[key][1]
        watch.choices[key] = str(step), choice
        if recipe and choice.fingerprint(recipe) != choice.fingerprint({}):
            watch.tuned.add(key)
    return choice.follow(recipe)


def has_entries() -> bool:
    return bool(_keys_in(store_folder()))


def has_recipe(choice: Choice[Any]) -> bool:
    return has_entries() and bool(stored(_key(choice)))


def _key(choice: Choice[Any]) -> str:
    return key_of(json.dumps(choice.problem(), sort_keys=True))


def _entry(key: str) -> Any:
    with (store_folder() / f"{key}.json").open("rb") as file:
        return json.loads(file.read(MAX_ENTRY_BYTES))


def stored_multiplications() -> set[int]:
    """Returns the sizes of the tuned products, for a caller that would skip their planning."""
    counts = set()
    for key in tuple(_keys_in(store_folder())):
        with suppress(*_UNUSABLE):
            problem = _entry(key)["problem"]
            axes = [axis for group in ("batch", "m", "n", "k") for axis in problem[group]]
            counts.add(prod(int(extent) for extent, *_ in axes))
    return {count for count in counts if 0 < count < 1 << 63}


def stored(key: str) -> Recipe:
    if key not in _keys_in(store_folder()):
        return {}
    with suppress(*_UNUSABLE):
        entry = _entry(key)
        if entry["format"] in (1, FORMAT) and isinstance(recipe := entry["recipe"], dict):
            return recipe if entry["format"] == FORMAT else _from_format_1(recipe)
    return {}


def _from_format_1(recipe: Recipe) -> Recipe:
    """Gives a CPU's candidate the present name of its kernel family."""
    family, comma, rest = str(recipe.get("candidate")).partition(",")
    if family not in _FAMILIES_OF_FORMAT_1:
        return recipe
    return {**recipe, "candidate": _FAMILIES_OF_FORMAT_1[family] + comma + rest}


def _write_entries(entries: Mapping[str, bytes]) -> list[Path]:
    folder = store_folder()
    try:
        folder.parent.mkdir(0o700, parents=True, exist_ok=True)
        folder.mkdir(0o700, exist_ok=True)
        return replace_files(folder, entries)
    except OSError as error:
        raise ValueError(
            f"cannot store tuning in {folder}: {error.strerror}; set EINSMITH_CACHE_DIR"
        ) from None


def check_writable() -> None:
    _write_entries({})


def save(choice: Choice[Any], recipe: Recipe, speedup: float) -> Path:
    entry = {"format": FORMAT, "recipe": recipe, "speedup": round(speedup, 3)}
    members = [*entry.items(), ("problem", choice.problem())]
    lines = ",\n".join(f'  "{name}": {json.dumps(value)}' for name, value in members)
    (path,) = _write_entries({f"{_key(choice)}.json": f"{{\n{lines}\n}}\n".encode()})
    _keys_in(path.parent).add(path.stem)
    return path
