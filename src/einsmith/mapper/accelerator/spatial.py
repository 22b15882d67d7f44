"""Enumerates the choices of spatial loops."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from math import prod

import numpy as np

from einsmith.ir.dtypes import Array
from einsmith.mapper.accelerator.architecture import Fanout
from einsmith.mapper.accelerator.nest import divisors
from einsmith.mapper.accelerator.task import Task
from einsmith.mapper.accelerator.tiles import next_dense

MAX_CHOICES = 500_000

# A pair is one option of a fanout, with one choice for those outside it.
_MAX_PAIRS = 100 * MAX_CHOICES


class _TooManyChoices(ValueError):
    """The fanouts can be filled in more ways than the search takes."""


def widest_choices(task: Task) -> tuple[Task, Array]:
    """Returns the choices, with the task narrowed as far as it takes to keep within the limit."""
    for wide in (task, replace(task, has_few_factors=True)) if task.remainders else ():
        with suppress(_TooManyChoices):
            return wide, _spatial_choices(wide)
    task = replace(task, remainders=False)
    return task, _spatial_choices(task)


def _spatial_choices(task: Task) -> Array:
    """Returns every legal set of spatial factors, indexed by choice, fanout and dimension.

    With remainders, it leaves out those in which a factor could be lowered at no cost in steps.
    """
    sizes = np.array(list(task.nest.sizes.values()), np.int64)
    choices = np.ones((1, 0, len(sizes)), np.int64)
    for at, fanout in task.architecture.fanouts.items():
        options, outside = _options(task, at, fanout), choices.prod(axis=1)
        _check_count(fanout, len(options) * len(choices), _MAX_PAIRS)
        fitting = np.ones((len(choices), len(options)), bool)
        for name, column, factors in zip(task.nest.sizes, outside.T, options.T, strict=True):
            distinct, places = np.unique(factors, return_inverse=True)
            fitting &= _suits(task, at, name, column[:, None], distinct)[:, places]
        if excluded := _columns(task, task.exclusions(at)):
            fitting &= ~((choices[:, -1, excluded] > 1) @ (options[:, excluded] > 1).T)
        for _, names, _, most in task.joint_bounds(at):
            first, second = (x[:, _columns(task, names)].prod(1) for x in (choices[:, -1], options))
            fitting &= second <= most // first[:, None]
        _check_count(fanout, int(fitting.sum()), 4 * MAX_CHOICES)
        outer, own = fitting.nonzero()
        choices = np.concatenate([choices[outer], options[own, None]], axis=1)
        if task.remainders:
            choices = choices[_have_no_spare(task, sizes, choices)]
        is_last = at == max(task.architecture.fanouts)
        # Of two equals, a later fanout may leave a factor to spare in only one.
        must_wait = task.remainders and not task.has_few_factors
        if is_last or not (must_wait or task.is_exclusive(at + 1) or task.joint_bounds(at + 1)):
            choices = _distinct(task, choices)
        _check_count(fanout, len(choices), MAX_CHOICES)
    choices = choices[_leave_fixed_factors(task, steps_left(sizes, choices.prod(axis=1)))]
    # Those that divide come first, and so win ties.
    return choices[np.argsort((sizes % choices.prod(axis=1) > 0).sum(axis=1), kind="stable")]


def _check_count(fanout: Fanout, count: int, limit: int) -> None:
    if count > limit:
        raise _TooManyChoices(
            f"{fanout.name}: the fanouts down to it can be filled in too many ways (the limit is "
            f"{MAX_CHOICES:,}); narrow them with `dims` or `fixed`"
        )


def steps_left(sizes: "Array | int", factors: Array) -> Array:
    return np.asarray(-(-sizes // factors))


def _columns(task: Task, names: Sequence[str]) -> list[int]:
    return list(map(list(task.nest.sizes).index, names))


def _suits(task: Task, at: int, name: str, outside: "Array | int", factors: Array) -> Array:
    """Marks the factors that a fanout may take, where those outside it spread so much."""
    size = task.nest.sizes[name]
    if task.has_few_factors or not task.remainders:
        wholes = {size, next_dense(size) if task.remainders else size}
        divides = [(x % outside == 0) & (x // outside % factors == 0) for x in wholes]
        return np.asarray(np.any(divides, axis=0))
    left = steps_left(size, np.asarray(outside))
    demands = (*task.fixed[at], *task.bounds[at])
    return _saves_steps(left, factors) | any(x.least > 1 for x in demands if name in x.dimensions)


def _saves_steps(left: "Array | int", factors: Array) -> Array:
    """Marks the factors that leave fewer steps than one less would."""
    return np.asarray(steps_left(left, factors) * (factors - 1) < left)


def _options(task: Task, at: int, fanout: Fanout) -> Array:
    options = np.ones((1, len(task.nest.sizes)), np.int64)
    for name in task.allowed(at):
        size = task.nest.sizes[name]
        factors = np.array(divisors(size))
        if task.has_few_factors:
            factors = np.union1d(factors, divisors(next_dense(size)))
        elif task.remainders:
            _check_count(fanout, min(size, fanout.mesh), MAX_CHOICES)
            factors = np.arange(1, min(size, fanout.mesh) + 1)
            factors = factors[_suits(task, at, name, 1, factors)]
        counts = np.searchsorted(factors, fanout.mesh // options.prod(axis=1), "right")
        _check_count(fanout, int(counts.sum()), MAX_CHOICES)
        options = options.repeat(counts, axis=0)
        starts = (counts.cumsum() - counts).repeat(counts)
        options[:, _columns(task, [name])[0]] = factors[np.arange(len(options)) - starts]
    for _, names, least, most in (*task.fixed[at], *task.bounds[at]):
        products = options[:, _columns(task, names)].prod(axis=1)
        options = options[(least <= products) & (products <= most)]
    return options


def _have_no_spare(task: Task, sizes: Array, choices: Array) -> Array:
    """Marks the choices in which no factor could be lowered, and no round is idle."""
    spread, is_outermost = choices.prod(axis=1), np.ones((len(choices), len(sizes)), bool)
    suits = np.ones(len(choices), bool)
    for at, factors in zip(task.architecture.fanouts, choices.swapaxes(0, 1), strict=False):
        is_needed = _saves_steps(steps_left(sizes, spread // factors), factors)
        may_idle = ~is_outermost | (spread < sizes)
        for _, names, least, _ in (*task.fixed[at], *task.bounds[at]):
            own = factors[:, (columns := _columns(task, names))]
            is_demanded = own.prod(axis=1, keepdims=True) // own * (own - 1) < least
            is_needed[:, columns] |= is_demanded & may_idle[:, columns]
        suits &= is_needed.all(axis=1)
        is_outermost &= factors == 1
    return suits


def _distinct(task: Task, choices: Array) -> Array:
    """Drops equals: among neighbouring fanouts of the usual kind, only products matter."""
    runs: list[Array] = []
    last_usual = None
    for (at, x), factors in zip(
        task.architecture.fanouts.items(), choices.swapaxes(0, 1), strict=False
    ):
        is_usual = x.multicast is True and x.reduction and not (x.power_gating or x.hop_pj)
        runs.append(runs.pop() * factors if is_usual and last_usual == at - 1 else factors)
        last_usual = at if is_usual else None
    if len(runs) == choices.shape[1] or not choices.size:
        return choices
    rows = np.concatenate(runs, axis=1)
    whole = rows.view(np.dtype((np.void, rows[0].nbytes))).ravel()
    return choices[np.sort(np.unique(whole, return_index=True)[1])]


def _leave_fixed_factors(task: Task, left: Array) -> Array:
    """Marks the choices that leave the memories' fixed factors, and no more if none is free."""
    suits, memories = np.ones(len(left), bool), task.architecture.memories
    for alias in {x.alias for x in task.nest.dimensions}:
        demands = [x for at in memories for x in task.fixed[at] if x.alias == alias]
        steps, most = (
            left[:, _columns(task, task.named(alias))].prod(axis=1),
            prod(x.most for x in demands),
        )
        if not task.remainders:
            suits &= steps % most == 0
        if len(demands) == len(memories):
            suits &= steps <= most
    return suits
