"""Fits the costs behind the report's estimate of cycles, and prints them for micro/chips.py.

    python benchmarks/fit_cycles.py [TARGET...]

It simulates single layers and small SeeDot programs, and minimises the relative error.
It needs what mlperf_tiny.py does, SciPy, and for the AVR what microcontrollers.py does.
"""

import sys
import tempfile
from collections.abc import Iterator
from itertools import product
from pathlib import Path

import numpy as np
from scipy.optimize import nnls

import einsmith as es
from einsmith.micro.chips import CHIPS, CycleCosts
from einsmith.micro.cycles import work_in
from einsmith.toolchain.cross import cross_compilers

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from firmware import hostile_inputs, type_of
from seedot import save
from simulators import on_avr, on_core
from tflite_models import Model

KINDS = CycleCosts._fields[1:]
# Each has an operator, the input's side and channels, a window's side and stride, and any option.
LAYERS = [
    ("convolution", 12, 32, 1, 1, 32),
    ("convolution", 16, 8, 1, 1, 16),
    ("convolution", 8, 24, 3, 1, 24),
    ("convolution", 20, 3, 3, 2, 8),
    ("convolution", 12, 1, 5, 1, 8),
    ("convolution", 16, 16, 3, 1, 4),
    ("convolution", 4, 16, 5, 1, 4),
    ("convolution", 1, 400, 1, 1, 64),
    ("convolution", 1, 32, 1, 1, 128),
    ("depthwise", 16, 16, 3, 1),
    ("depthwise", 24, 16, 3, 2),
    ("depthwise", 12, 16, 5, 1),
    ("depthwise", 4, 64, 3, 1),
    ("arithmetic", 8, 16, 1, 1),
    ("reduce", 8, 32, 1, 1),
    ("function", 4, 12, 1, 1, "SOFTMAX"),
    *[("pool", 12, 16, side, 2) for side in (2, 3, 3, 4)],
]
DENSE = "reshape(X, (1, 192), (1, 2)) * W"
IMAGE = "reshape(X, (1, 8, 8, 3), (1, 2))"
PROGRAMS = [
    (DENSE, (192, 40)),
    ("reshape(X, (24, 8), (1, 2)) * W", (8, 6)),
    (f"conv2d({IMAGE}, W, {{s 1 1}}, {{p 1 1 1 1}}, {{d 1 1}}, {{g 1}})", (1, 3, 3, 3, 4)),
    (f"conv2d({IMAGE}, W, {{s 1 1}}, {{p 1 1 1 1}}, {{d 1 1}}, {{g 3}})", (3, 3, 3, 1, 1)),
    ("(reshape(X, (12, 16), (1, 2)) + W) * reshape(X, (16, 12), (1, 2))", (12, 16)),
    ("relu(X + W)", (192, 1)),
    ("tanh(X + W) <*> sigmoid(X)", (192, 1)),
    (f"normaliseL2({IMAGE} + W)", (1, 8, 8, 3)),
]


class FixedWindows(Model):
    def __init__(self, seed: int, taps: int, stride: int) -> None:
        super().__init__(seed)
        self._taps, self._stride = taps, stride

    def window(self, x: int, dilates: bool) -> tuple[object, object, dict[str, int]]:
        outputs = [-(-extent // self._stride) for extent in self.shape(x)[1:3]]
        options = {"strideH": self._stride, "strideW": self._stride, "fusedActivationFunction": 1}
        return [self._taps] * 2, outputs, options | {"padding": int(self._taps == 2)}


def models(target: str, folder: Path) -> Iterator[es.QuantizedModel]:
    for seed, (kind, side, channels, taps, stride, *option) in enumerate(LAYERS):
        model, side = FixedWindows(seed, taps, stride), min(side, 4) if target == "avr" else side
        first = model.levels([1, side, side, channels])
        last = getattr(model, kind)(first, *option)
        yield es.quantize(model.save(folder / "m.tflite", first, last), target=target)
    rng = np.random.default_rng(0)
    for (body, shape), bits in product(PROGRAMS, (8, 16)):
        text = f"let X = (192, 1) in [-1.0, 1.0] in let W = {shape} in [-1.0, 1.0] in {body}"
        path, rows = (
            save(folder / "p", text, W=rng.uniform(-1, 1, shape)),
            rng.uniform(-1, 1, (50, 192)),
        )
        yield es.quantize(path, calibrate=rows, bits=bits, target=target, max_loss=np.inf)


def simulated(model: es.QuantizedModel, target: str, folder: Path) -> float:
    model.export(folder)
    rows, kind = hostile_inputs(model, np.random.default_rng(0), 1)[-1:], type_of(model, "output")
    if target == "avr":
        return on_avr(folder, rows, kind).cycles
    core = CHIPS["cortex-m4" if target == "generic" else target]
    like, compiler = (
        np.zeros(model.report["output"]["size"], kind),
        cross_compilers(core.gcc, core.zig)[0],
    )
    return on_core(core.name, folder, rows, like, compiler).cycles


def main(*targets: str) -> None:
    for target in targets or CHIPS:
        shares = []
        with tempfile.TemporaryDirectory() as folder:
            for model in models(target, Path(folder)):
                if target != "avr" or (
                    model.report["total_ram_bytes"] < 1800 and model.report["flash_bytes"] < 30_000
                ):
                    work = work_in(model._build.unit.program.steps)
                    cycles = simulated(model, target, Path(folder, "c"))
                    shares.append([work[x] / cycles for x in KINDS])
        costs, _ = nnls(np.array(shares), np.ones(len(shares)))
        errors = abs(shares @ costs - 1)
        print(f"{target}: {np.median(errors):.0%} median error, {errors.max():.0%} at worst")
        print(
            "   ",
            ", ".join(f"{x}={float(f'{y:.2g}'):g}" for x, y in zip(KINDS, costs, strict=True) if y),
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
