"""Stencils in one to three dimensions, with zeros, a period or a halo beyond their grids."""

import random
import re
from collections.abc import Callable
from itertools import product

from einsmith.bench.plain_c import LoopsInC
from einsmith.frontends.cases import Case

_DRAWN_OF_EACH_KIND = 4
_READ = re.compile(r"(\w+)<([-\d,]*)>")

# Each tensor has its value, in which `u<-1,0>` is `u` one step back along the first axis.
Stencil = dict[str, str]


def _at(name: str, rank: int, axis: int = 0, step: int = 0) -> str:
    return f"{name}<{','.join(str(step * (x == axis)) for x in range(rank))}>"


def _around(name: str, rank: int, step: int = 1) -> str:
    return " + ".join(_at(name, rank, axis, x) for axis in range(rank) for x in (-step, step))


def _laplacian(name: str, rank: int) -> str:
    return f"{_around(name, rank)} - {2 * rank}*{_at(name, rank)}"


def _star(rank: int, draw: random.Random) -> Stencil:
    rings = (
        f"{1 / step:.3f}*({_around('u', rank, step)})" for step in range(1, draw.randint(2, 5))
    )
    return {"w": f"{' + '.join(rings)} - 2.5*{_at('u', rank)}"}


def _box(rank: int, draw: random.Random) -> Stencil:
    reach = 1 if rank == 3 else draw.randint(1, 2)
    offsets = product(map(str, range(-reach, reach + 1)), repeat=rank)
    return {"w": " + ".join(f"{draw.uniform(0.1, 1):.3f}*u<{','.join(x)}>" for x in offsets)}


def _diffusion(rank: int, draw: random.Random) -> Stencil:
    u, c, steps = _at("u", rank), _at("c", rank), product(range(rank), (-1, 1))
    fluxes = (f"({c} + {_at('c', rank, *x)})*({_at('u', rank, *x)} - {u})" for x in steps)
    return {"w": f"{u} + 0.05*({' + '.join(fluxes)})"}


def _wave(rank: int, draw: random.Random) -> Stencil:
    u, old, speed = (_at(name, rank) for name in ("u", "old", "c"))
    curvature = f"1.333*({_around('u', rank)}) - 0.083*({_around('u', rank, 2)}) - 7.5*{u}"
    return {"w": f"2*{u} - {old} + {speed}*({curvature})"}


def _reaction(rank: int, draw: random.Random) -> Stencil:
    u, v = _at("u", rank), _at("v", rank)
    return {"w": f"{u} + 0.16*({_laplacian('u', rank)}) - {u}*{v}*{v} + 0.04*(1 - {u})"}


def _biharmonic(rank: int, draw: random.Random) -> Stencil:
    return {"t": _laplacian("u", rank), "w": f"{_at('u', rank)} - 0.01*({_laplacian('t', rank)})"}


def _blur(rank: int, draw: random.Random) -> Stencil:
    names = ["u", *(f"t{axis}" for axis in range(1, rank)), "w"]
    return {
        name: " + ".join(
            f"{y}*{_at(names[axis], rank, axis, x)}" for x, y in enumerate((0.25, 0.5, 0.25), -1)
        )
        for axis, name in enumerate(names[1:])
    }


def _gradient(rank: int, draw: random.Random) -> Stencil:
    slopes = {f"g{x}": f"{_at('u', rank, x, 1)} - {_at('u', rank, x, -1)}" for x in range(rank)}
    squares = " + ".join(f"{_at(name, rank)}*{_at(name, rank)}" for name in slopes)
    return slopes | {"w": f"sqrt(1 + {squares})"}


_KINDS: tuple[Callable[[int, random.Random], Stencil], ...] = (
    _star, _box, _diffusion, _wave, _reaction, _biharmonic, _blur, _gradient,
)  # fmt: skip


def _reach(stencil: Stencil, name: str, axis: int) -> int:
    reads = _READ.findall(stencil.get(name, ""))
    return max([0, *(_reach(stencil, x, axis) + abs(int(y.split(",")[axis])) for x, y in reads)])


def _program(stencil: Stencil, extents: list[int], boundary: str, dtype: str) -> LoopsInC:
    """With a halo, the inputs are larger than the result."""
    sizes, reach = dict(zip("ijk", extents, strict=False)), _reach(stencil, "w", 0)
    shift, indices = reach * (boundary == "halo"), ", ".join(sizes)
    inputs = {x for value in stencil.values() for x, _ in _READ.findall(value)} - stencil.keys()

    def places(read: re.Match[str]) -> list[str]:
        steps = (int(x) + shift * (read[1] in inputs) for x in read[2].split(","))
        return [
            f"{index}{step:+}" if step else index for index, step in zip(sizes, steps, strict=True)
        ]

    def in_notation(read: re.Match[str]) -> str:
        own = zip(places(read), extents, strict=True)
        wrapped = (
            f"({x}) % {n}" if boundary == "periodic" and x not in sizes else x for x, n in own
        )
        return f"{read[1]}[{', '.join(wrapped)}]"

    def in_c(read: re.Match[str]) -> str:
        return f"{read[1]}_at(ARGUMENTS, {', '.join(places(read))}, is_edge)"

    element = "".join(f"[{x}]" for x in sizes)
    bodies = {name: name + element for name in sorted(inputs)}
    for name, value in stencil.items():
        bodies[name] = re.sub(r"\d+\.\d+", r"(real)\g<0>", _READ.sub(in_c, value))
    at_edge = " ".join(
        f"{x} += {x} < 0 ? {n} : {x} >= {n} ? -{n} : 0;"
        if boundary == "periodic"
        else f"if ({x} < 0 || {x} >= {n}) return 0;"
        for x, n in sizes.items()
    )
    head = f"(PARAMETERS, {', '.join(f'long {x}' for x in sizes)}, int is_edge)"
    functions = "\n".join(
        f"static inline __attribute__((always_inline)) real {name}_at{head} {{\n"
        f"    if (is_edge) {{ {at_edge} }}\n    return {body};\n}}"
        for name, body in bodies.items()
    )
    *outer, (last, length) = sizes.items()
    edge = reach - shift

    def row(start: int, end: int, is_edge: int) -> str:
        value = f"w{element} = w_at(ARGUMENTS, {indices}, {is_edge});"
        pragma = f"#pragma omp {'parallel for ' * (not outer)}simd\n" * (not is_edge)
        return f"{pragma}for (long {last} = {start}; {last} < {end}; {last}++) {value}\n"

    loops = row(0, edge, 1) + row(edge, length - edge, 0) + row(length - edge, length, 1)
    if outer:
        is_edge = " || ".join(f"{x} < {edge} || {x} >= {n - edge}" for x, n in outer)
        heads = " ".join(f"FOR({x}, {n})" for x, n in outer)
        loops = f"{heads} if ({is_edge}) {{ {row(0, length, 1)} }} else {{\n{loops}}}"
        loops = f"#pragma omp parallel for\n{loops}"
    text = "\n".join(f"{x}[{indices}] = {_READ.sub(in_notation, y)}" for x, y in stencil.items())
    shapes = {name: tuple(n + 2 * shift for n in extents) for name in inputs}
    return LoopsInC(text, sizes, shapes, dtype=dtype, loops=loops, functions=functions)


def stencils(seed: int) -> list[Case]:
    draw = random.Random(seed)
    cases = [Case("seven-point", _program({"w": _laplacian("u", 3)}, [160] * 3, "zero", "float64"))]
    for kind, number in product(_KINDS, range(1, _DRAWN_OF_EACH_KIND + 1)):
        rank = draw.choice((1, 2, 2, 2, 3, 3, 3, 3))
        side, stencil = 10 ** (draw.uniform(5.3, 6.9) / rank), kind(rank, draw)
        extents = [round(side * draw.uniform(0.8, 1.25)) for _ in range(rank)]
        if draw.random() < 0.5:
            extents = [max(16, extent // 16 * 16) for extent in extents]
        boundary = draw.choice(("zero", "periodic", *["halo"] * (len(stencil) == 1)))
        program = _program(stencil, extents, boundary, draw.choice(("float32", "float64")))
        cases.append(Case(f"{kind.__name__[1:]}{number}", program))
    return cases
