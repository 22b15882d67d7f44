"""Exports a problem, builds it without einsmith, and calls it through its C interface."""

import ctypes
import shutil
import subprocess

import numpy as np
import pytest
from fusions import RandomFusion
from layers import RandomProgram, random_layer
from support import ADDRESS_SANITIZER, PAIR_ROLES, random_pair

from einsmith.export.folder import Destination
from einsmith.export.interface import make_interface
from einsmith.export.package import write_export
from einsmith.frontends.convolution import Pass, convolution_of
from einsmith.frontends.formula import make_formula
from einsmith.frontends.presets import Layer
from einsmith.frontends.problem import make_problem
from einsmith.ir.dtypes import as_dtype
from einsmith.planning.target import Policy

STRICT = ["-std=c99", "-Wall", "-Wextra", "-Werror"]
SANITIZED = ["gcc", "-O1", "-march=native", "-fopenmp", *ADDRESS_SANITIZER]


def run(folder, *command):
    if not shutil.which(folder / command[0]) and not shutil.which(command[0]):
        pytest.skip(f"{command[0]} is not installed")
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, (done.stdout + done.stderr)[:6000]
    return done.stdout + done.stderr


class Export:
    def __init__(
        self, folder, problem, dtype="float64", dynamic=False, device=None, name="f", tf32=False
    ):
        self.folder, self.name, dtype = folder, name, as_dtype(dtype)
        self.interface = make_interface(problem, dtype, device, name, dynamic)
        policy = Policy(fixes_shape=not dynamic, allows_tf32=tf32)
        write_export(problem, dtype, device, policy, 2, Destination(folder, name))

    def self_test(self, compiler=SANITIZED, runner=()):
        sources = [f"{self.name}.c", f"{self.name}_test.c"]
        assert not run(self.folder, *compiler, *STRICT, *sources, "-o", "test", "-lm")
        assert "passed" in run(self.folder, *runner, "./test")

    def library(self):
        flags = ["-O1", "-march=native", "-fopenmp", "-shared", "-fPIC"]
        run(self.folder, "gcc", *STRICT, *flags, f"{self.name}.c", "-o", "library.so", "-lm")
        return ctypes.CDLL(self.folder / "library.so")

    def call(self, function, given, sizes, shapes, upload=None, status=0):
        """Returns the arrays that are written. `shapes` has those that are not read."""
        interface, arrays = self.interface, {}
        for array in interface.arrays:
            value = given.get(array.tensor)
            if not array.is_read:
                value = np.full(shapes[array.tensor], 77, interface.dtype_name)
            arrays[array.tensor] = None if value is None else (upload or np.copy)(value.copy("C"))
        extents = {f"extent_{index}": size for index, size in sizes.items()}
        for name, value in given.items():
            extents |= {f"{name}_extent_{at}": n for at, n in enumerate(np.shape(value))}
        pointers = [
            x if x is None else x.data.ptr if upload else x.ctypes.data for x in arrays.values()
        ]
        arguments = [ctypes.c_int64(extents[name]) for name in interface.extents]
        arguments += [None] * bool(upload)
        assert function(*map(ctypes.c_void_p, pointers), *arguments) == status
        written = [arrays[array.tensor] for array in interface.arrays if array.is_written]
        return [x.get() for x in written] if upload else written


def random_problem(rng, kind):
    """Returns a problem of that kind, and a type that it can have."""
    floats = ["float32", "float64", "float64", "float16", "bfloat16", "complex64", "complex128"]
    if kind == "contraction":
        text, shapes = random_pair(rng, 200_000, [*PAIR_ROLES, (0,), (1,)])
        labels = text.replace("-", ",").split(",")
        sizes = {
            x: n
            for own, shape in zip(labels, shapes, strict=False)
            for x, n in zip(own, shape, strict=True)
        }
        return make_problem(text, sizes), str(rng.choice([*floats, "int8", "uint16", "int64"]))
    if kind == "convolution":
        x, w, options = random_layer(rng)
        which, is_last = list(Pass)[rng.integers(3)], rng.random() < 0.5
        return Layer("conv", {}, convolution_of(x, w, **options), which, is_last), str(
            rng.choice(floats)
        )
    if kind == "program":
        program = RandomProgram(rng)
        shapes = {name: x.shape for name, x in program.arrays.items() if rng.random() < 0.6}
        return make_formula(program.text, program.sizes, shapes), str(rng.choice(floats[:4]))
    fusion = RandomFusion(rng)
    problem = make_formula(fusion.text, fusion.sizes, outputs=fusion.outputs)
    return problem, str(rng.choice(["float32", "float64", "complex128"]))


KINDS = ["contraction", "convolution", "program", "fusion"]
