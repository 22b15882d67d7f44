"""Draws long filters on signals and images, for `precision="fast"` beside SciPy's FFT methods."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import einsmith
from einsmith.bench.peers import OURS
from einsmith.bench.races.runner import small_integers
from einsmith.ir.dtypes import Array
from einsmith.ir.layouts import Shape

PEERS = {"fftconvolve": "scipy", "oaconvolve": "scipy"}

_CASES = 40
# For each rank, these are the least and the most taps along an axis, and then the samples.
_RANGES = {1: ((31, 50_000), (20_000, 4_000_000)), 2: ((9, 191), (200, 2000))}


@dataclass(frozen=True)
class _Filter:
    name: str
    signal: Shape
    taps: Shape
    mode: str
    dtype: str

    def call_for(self, peer: str) -> Callable[[], Any]:
        rng = np.random.default_rng(0)
        x, w = (small_integers(rng, shape, self.dtype) for shape in (self.signal, self.taps))
        if peer == OURS:
            padding = [n - 1 for n in self.taps] if self.mode == "full" else self.mode
            options: dict[str, Any] = {"padding": padding, "flip": True, "precision": "fast"}
            return partial(einsmith.conv, x[None], w[None, None], **options)
        import scipy.fft
        import scipy.signal

        def call() -> Any:
            with scipy.fft.set_workers(einsmith.get_num_threads()):
                return getattr(scipy.signal, peer)(x, w, self.mode)

        return call

    def arrays_in(self, peer: str, result: Any) -> list[Array]:
        return [result.round()]


def races(seed: int) -> Iterator[_Filter]:
    draw = random.Random(seed)

    def between(low: int, high: int) -> int:
        return int(low * (high / low) ** draw.random())

    for number in range(_CASES):
        rank, dtype = 1 + number % 2, draw.choice(("float32", "float64"))
        lengths, (least, most) = _RANGES[rank]
        taps = (between(*lengths) | 1,) * rank  # SciPy centres an even filter differently.
        signal = tuple(between(max(least, 2 * n), most) for n in taps)
        mode = draw.choice(("full", "same", "valid"))
        shapes = ("x".join(map(str, shape)) for shape in (signal, taps))
        yield _Filter("-".join([*shapes, mode, dtype]), signal, taps, mode, dtype)
