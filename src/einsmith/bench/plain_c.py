"""The peer of programs that people write as loops: plain C with OpenMP and fixed extents."""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from einsmith.frontends.formula import Formula
from einsmith.ir.dtypes import Array
from einsmith.toolchain.compilers import require_compilers

FLAGS = ("-O3", "-march=native", "-ffast-math", "-fopenmp")
C_TYPES = {"float32": "float", "float64": "double"}


@dataclass(frozen=True, kw_only=True)
class LoopsInC(Formula):
    """A program in index notation, with the loops that a user would write for it.

    The loops see each tensor as an array of its name, and the size of the index `i` as `NI`. The
    functions before them may take all the tensors as `PARAMETERS`, and pass them on as `ARGUMENTS`.
    """

    dtype: str
    loops: str
    functions: str = ""


def c_source(program: LoopsInC, dtype: str) -> str:
    workload = program.workload(np.dtype(dtype))
    parameters = []
    for name in workload.arguments:
        first, *others = workload.shape_of(name) or (1,)
        extents = f"[restrict {first}]" + "".join(f"[{extent}]" for extent in others)
        parameters.append(f"real {name}{extents}")
    sizes = ", ".join(f"N{index.upper()} = {size}" for index, size in program.sizes.items())
    return (
        f"#include <tgmath.h>\n#undef I\ntypedef {C_TYPES[dtype]} real;\n"
        f"enum {{ {sizes} }};\n"
        "#define FOR(index, end) for (long index = 0; index < (end); index++)\n"
        f"#define PARAMETERS {', '.join(parameters)}\n"
        f"#define ARGUMENTS {', '.join(workload.arguments)}\n"
        f"{program.functions}\nvoid run(PARAMETERS) {{\n{program.loops}\n}}\n"
    )


@cache
def _built(text: str) -> Callable[..., None]:
    with TemporaryDirectory() as folder:
        source, library = Path(folder, "loops.c"), Path(folder, "loops.so")
        source.write_text(text, encoding="utf-8")
        arguments = [*FLAGS, "-shared", "-fPIC", str(source), "-o", str(library), "-lm"]
        require_compilers()[0].run(arguments)
        return ctypes.CDLL(str(library)).run


def c_call(program: LoopsInC, operands: Sequence[Array], dtype: str) -> Callable[[], Array]:
    """The call allocates its result, as ours does."""
    run, workload = _built(c_source(program, dtype)), program.workload(np.dtype(dtype))
    shape = workload.shape_of(workload.program.outputs[0])
    addresses = [ctypes.c_void_p(x.ctypes.data) for x in operands]

    def call(operands: Sequence[Array] = operands) -> Array:  # The default keeps them alive.
        result = np.empty(shape, dtype)
        run(*addresses, ctypes.c_void_p(result.ctypes.data))
        return result

    return call
