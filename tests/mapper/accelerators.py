"""Tasks for the mapper: FactorFlow's, random ones, and every legal mapping of a small one."""

import itertools
import math
from dataclasses import replace

from einsmith.mapper.accelerator.architecture import OPERANDS, Architecture, Compute, Fanout, Memory
from einsmith.mapper.accelerator.nest import Dataspace, MappedNest, NestDimension, SlidingWindow
from einsmith.mapper.accelerator.task import Task


def nest_of(kind, shape, bias=False):
    """One of FactorFlow's four kinds, built without the product's own binding."""
    sizes = {x: n for x, n in shape.items() if len(x) == 1 and n > 1}

    def operand(plain, slides=False):
        plain, windows = list(plain), []
        for place, tap in ("PR", "QS") if slides else ():
            if place in sizes and tap in sizes:
                steps = shape.get(f"{place}stride", 1), shape.get(f"{tap}dilation", 1)
                windows.append(SlidingWindow.of((place, steps[0]), (tap, steps[1])))
            else:
                plain += [place, tap]
        return Dataspace(tuple(x for x in plain if x in sizes), tuple(windows))

    operands = (operand("NC", True), operand("MCRS"), operand("NMPQ"))
    if kind == "gemm":
        operands = (operand("KN"), operand("MK"), operand("MN"))
    if kind == "tconv":
        operands = (operand("NCPQ"), operand("MCRS"), operand("NM", True))
    return MappedNest(tuple(NestDimension(x, n, x) for x, n in sizes.items()), operands, bias)


def pick(rng, options):
    return options[rng.integers(len(options))]


def some(rng, options, chance=0.5):
    return tuple(x for x in options if rng.random() < chance)


def random_nest(rng, most_macs, kinds=("gemm", "conv", "conv", "tconv", "odd")):
    kind = pick(rng, kinds)
    while True:
        names = "MKN" if kind == "gemm" else "NCMPQRS"
        extents = (
            [1, 2, 3, 4, 5, 6, 7, 8, 11, 12] if kind == "gemm" else [1] * 4 + [2, 2, 3, 4, 5, 6, 7]
        )
        shape = {x: pick(rng, extents) for x in names}
        if most_macs / 6 <= math.prod(shape.values()) <= most_macs:
            break
    for setting in ("Pstride", "Qstride", "Rdilation", "Sdilation"):
        shape[setting] = pick(rng, [1, 1, 2, 3])
    nest = nest_of(kind, shape, rng.random() < 0.2)
    if kind != "odd":
        return nest

    # Any dimension in any operands, windows in all of them, and shared names in the constraints.
    def operand():
        names = [str(x) for x in rng.permutation(some(rng, nest.sizes, 0.7))]
        if len(names) < 2 or rng.random() < 0.5:
            return Dataspace(tuple(names))
        return Dataspace(
            tuple(names[2:]), (SlidingWindow.of(*((x, pick(rng, [1, 2, 3])) for x in names[:2])),)
        )

    dimensions = tuple(NestDimension(x, n, pick(rng, "MKN")) for x, n in nest.sizes.items())
    return MappedNest(
        dimensions, (operand(), operand() if rng.random() < 0.8 else None, operand()), nest.bias
    )


def random_architecture(rng, nest, most_memories=4):
    """Its buffers and bandwidths are tiny, so that they bind."""
    names = sorted({x.alias for x in nest.dimensions})
    leaks = rng.random() < 0.3

    def fixed():
        return {x: pick(rng, [1, 1, 1, 2, 4]) for x in some(rng, names, pick(rng, [0, 0, 0.3]))}

    def bounds():
        least, most = (some(rng, names, pick(rng, [0, 0, 0, chance])) for chance in (0.2, 0.6))
        return {"least": dict.fromkeys(least, 2), "most": {x: pick(rng, [1, 2, 3]) for x in most}}

    count, levels = rng.integers(1, most_memories + 1), []
    keeps = [set(some(rng, ("in", "w", "out"), 0.6 if at else 0.9)) for at in range(count)]
    keeps[0] |= {"in", "w", "out"}.difference(*keeps)
    optional = [(at, x) for at in range(count) for x in OPERANDS if x in set().union(*keeps[:at])]
    optional = some(rng, optional, pick(rng, [0, 0.4]))[:3]
    for at in range(count):
        ordered = pick(rng, [0, 0, 0.7])
        levels.append(
            Memory(
                f"Memory{at}",
                *(rng.uniform(0.2, 2, 2) * 3.0 ** (count - at)).tolist(),
                size=pick(rng, [3, 4, 6, 10, 16, 40]) if at else None,
                keeps=tuple(sorted(keeps[at])),
                read_bw=pick(rng, [0.25, 0.5, 1, 2, 4, math.inf]),
                write_bw=pick(rng, [0.25, 0.5, 1, 2, 4, math.inf]),
                leak_pj=leaks * pick(rng, [0, 1, 10]),
                order=tuple(map(str, rng.permutation(some(rng, [*names, "*"], ordered)))),
                fixed=fixed() if at or rng.random() < 0.3 else {},
                shared_bw=pick(rng, [0.5, 2, math.inf, math.inf]),
                may_keep=tuple(x for level, x in optional if level == at),
                word_bits=pick(rng, [None, 8, 12]),
                **bounds(),
            )
        )
        for number in range(pick(rng, [0, 0, 1, 1, 2]) if len(levels) < 5 else 0):
            dims = some(rng, names)
            flags = [bool(x) for x in rng.random(3) < (0.8, 0.8, 0.2)]
            demands = {x: n for x, n in fixed().items() if x in dims}
            flags[0] = flags[0] or some(rng, ("in", "w", "out"), 0.3)
            more = bounds() | {"exclusive": rng.random() < 0.5, "hop_pj": pick(rng, [0, 0, 2])}
            mesh = pick(rng, [2, 3, 4, 6])
            if number and not more["exclusive"]:
                more["most_together"] = dict.fromkeys(dims, 3)
            levels.append(Fanout(f"Fanout{at}{number}", mesh, dims, demands, *flags, **more))
    return Architecture(
        "random", tuple(levels), Compute("Compute", 0.5, pick(rng, [1, 2]), leaks * 0.5)
    )


def random_task(rng, most_macs, is_factorflow=False, architecture=None):
    nest = random_nest(rng, most_macs)
    return Task(
        architecture or random_architecture(rng, nest),
        nest,
        is_factorflow,
        free_drains=rng.random() < 0.3,
        bits=pick(rng, [None, (8, 4, 16), (3, 12, 8)]),
        remainders=not is_factorflow and rng.random() < 0.7,
    )


def every_bypass(task):
    memories = task.architecture.memories
    options = [
        [x.must_keep + y for n in range(4) for y in itertools.combinations(x.may_keep, n)]
        for x in memories.values()
    ]
    for keeps in itertools.product(*options):
        architecture = task.architecture.keeping(dict(zip(memories, keeps, strict=True)))
        yield replace(task, architecture=architecture)


def _divisors(size):
    return [x for x in range(1, size + 1) if size % x == 0]


def _tile_sizes(task, name, steps):
    """The sizes that docs/cost-model.md says are searched."""
    if not task.remainders:
        return _divisors(steps)
    dense = steps
    while steps > 3 and any(y > 2 * x for x, y in itertools.pairwise(_divisors(dense))):
        dense += 1
    memories = task.architecture.memories
    fixed = math.prod(x.most for at in memories for x in task.fixed[at] if name in x.dimensions)
    wholes = steps, dense, math.ceil(steps / fixed) * fixed if fixed < steps else steps
    return sorted({min(x, steps) for whole in wholes for x in _divisors(whole)})


def _factorisations(task, name, is_searched=True):
    """Each level's factor. Unless `is_searched`, remainder tiles may have any size."""
    size, architecture, found = task.nest.sizes[name], task.architecture, []
    meshes = [x.mesh if name in task.allowed(at) else 1 for at, x in architecture.fanouts.items()]
    for spread in itertools.product(*(range(1, min(x, size) + 1) for x in meshes)):
        if size % math.prod(spread) and not task.remainders:
            continue
        steps = math.ceil(size / math.prod(spread))
        is_any = task.remainders and not is_searched
        tiles = range(1, steps + 1) if is_any else _tile_sizes(task, name, steps)
        for inner in itertools.combinations_with_replacement(tiles, len(architecture.memories) - 1):
            pairs = list(itertools.pairwise((1, *inner, steps)))[::-1]
            factors = dict(zip(architecture.fanouts, spread, strict=True))
            factors |= zip(architecture.memories, (math.ceil(y / x) for x, y in pairs), strict=True)
            is_allowed = all(n == 1 or name in task.allowed(at) for at, n in factors.items())
            if is_allowed and all(y % x == 0 or y == steps for x, y in pairs):
                found.append(tuple(factors[at] for at in sorted(factors)))
    return found


def _has_spare(task, loops):
    """Tells whether a spatial factor could be one less, and take no more steps."""
    fanouts = task.architecture.fanouts
    spread = task.extents(loops[at] for at in fanouts)
    for at in fanouts:
        for name, factor in loops[at]:
            size, lowered = task.nest.sizes[name], task.extents([loops[at]]) | {name: factor - 1}
            demands = (*task.fixed[at], *task.bounds[at])
            if all(math.prod(map(lowered.get, x.dimensions)) >= x.least for x in demands):
                fewer = spread[name] // factor * (factor - 1)
                if math.ceil(size / fewer) == math.ceil(size / spread[name]):
                    return True
    return False


def _loops(task, splits):
    rows = zip(*splits, strict=True)
    return tuple(
        tuple((x, n) for x, n in zip(task.nest.sizes, row, strict=True) if n > 1) for row in rows
    )


def count_factorisations(task):
    return math.prod(len(_factorisations(task, name)) for name in task.nest.sizes)


def every_mapping(task):
    memories = task.architecture.memories
    for splits in itertools.product(*(_factorisations(task, name) for name in task.nest.sizes)):
        loops = _loops(task, splits)
        if not any(task.faults(loops)) and not _has_spare(task, loops):
            orders = (
                itertools.permutations(x) if at in memories else [x] for at, x in enumerate(loops)
            )
            yield from (x for x in itertools.product(*orders) if not any(task.violations(x)))


def random_mapping(rng, task, tries=200):
    """A legal one but for its order, or None."""
    options = [_factorisations(task, name, is_searched=False) for name in task.nest.sizes]
    for _ in range(tries if all(options) else 0):
        loops = _loops(task, [pick(rng, splits) for splits in options])
        if not any(task.faults(loops)):
            return tuple(tuple(x[at] for at in rng.permutation(len(x))) for x in loops)
    return None
