"""Lists the libraries that are timed, and says which of them a run and a problem take."""

import importlib.util
import os
from collections.abc import Callable
from typing import NamedTuple

from einsmith.bench.generators.attention import AttentionProgram
from einsmith.bench.plain_c import C_TYPES, LoopsInC
from einsmith.frontends.formula import Formula
from einsmith.frontends.presets import AnyProblem, Layer
from einsmith.frontends.problem import Problem
from einsmith.ir.dtypes import DType, as_dtype
from einsmith.targets.cpu.machine import supported_instruction_sets

OURS = "einsmith"


class Setting(NamedTuple):
    dtype_name: str
    threads: int
    on_gpu: bool = False
    precision: str | None = None
    constant_weights: bool = False

    @property
    def dtype(self) -> DType:
        return as_dtype(self.dtype_name)

    @property
    def peers(self) -> dict[str, "Peer"]:
        return GPU_PEERS if self.on_gpu else PEERS

    @property
    def reference(self) -> str:
        """Returns the name of the peer whose result checks ours."""
        return "torch" if self.on_gpu else "numpy"


def _is_einsum(problem: AnyProblem, setting: Setting) -> bool:
    return isinstance(problem, Problem)


def _is_matrix_product(problem: AnyProblem, setting: Setting) -> bool:
    if not isinstance(problem, Problem):
        return False
    inputs, output = problem.subscripts.inputs, problem.subscripts.output
    if list(map(len, (*inputs, output))) != [2, 2, 2] or len(problem.sizes) != 3:
        return False
    (m, k), (same_k, n) = inputs
    return k == same_k and output == (m, n)


def _suits_c(problem: AnyProblem, setting: Setting) -> bool:
    return isinstance(problem, LoopsInC) and setting.dtype_name in C_TYPES and not setting.on_gpu


def _suits_numpy(problem: AnyProblem, setting: Setting) -> bool:
    """Leaves convolutions to PyTorch where that is installed, since NumPy is far behind on them."""
    is_layer = isinstance(problem, Layer) and is_installed(PEERS["torch"])
    return not (is_layer or isinstance(problem, AttentionProgram) or _suits_c(problem, setting))


def _suits_torch(problem: AnyProblem, setting: Setting) -> bool:
    if isinstance(problem, AttentionProgram):
        return True
    if not isinstance(problem, Formula) or _suits_c(problem, setting):
        return not isinstance(problem, Formula)
    workload = problem.workload(setting.dtype)
    is_plain = all(x.index for access in workload.accesses() for x in access.subscripts)
    return is_plain and not any(x.is_general for x in workload.program.statements)


def _suits_onnxruntime(problem: AnyProblem, setting: Setting) -> bool:
    return setting.constant_weights and setting.dtype_name == "float32"


def _suits_ncnn(problem: AnyProblem, setting: Setting) -> bool:
    """It takes one image at a time, and Winograd's method wherever it sees fit."""
    if not (isinstance(problem, Layer) and problem.text == "conv" and setting.precision == "fast"):
        return False
    own = problem.convolution
    return _suits_onnxruntime(problem, setting) and (len(own.image), own.groups) == (2, 1)


def _is_pair(problem: AnyProblem, setting: Setting) -> bool:
    return isinstance(problem, Problem) and len(problem.shapes) == 2


def is_chain(problem: AnyProblem) -> bool:
    return isinstance(problem, Problem) and len(problem.shapes) > 2


class Peer(NamedTuple):
    module: str
    applies_to: Callable[[AnyProblem, Setting], bool] = lambda problem, setting: True


# They run in this order, so that those likely to be quick set the others a time limit.
PEERS = {
    OURS: Peer("einsmith"),
    "c": Peer("ctypes", _suits_c),
    "numpy": Peer("numpy", _suits_numpy),
    "blas": Peer("numpy", _is_matrix_product),
    "torch": Peer("torch", _suits_torch),
    "jax": Peer("jax", lambda problem, setting: is_chain(problem)),
    "onnxruntime": Peer("onnxruntime", _suits_onnxruntime),
    "ncnn": Peer("ncnn", _suits_ncnn),
    "tblis": Peer("pytblis", _is_einsum),
    "numpy-plain": Peer("numpy", _is_einsum),
}
GPU_PEERS = {
    OURS: Peer("einsmith"),
    "torch": Peer("torch", _suits_torch),
    "cutensor": Peer("nvmath", _is_pair),
}


def is_installed(peer: Peer) -> bool:
    return importlib.util.find_spec(peer.module) is not None


def environment_for(threads: int) -> dict[str, str]:
    """Returns variables that give every library the same threads, and its best kernels."""
    environment = dict(os.environ)
    for library in ("EINSMITH", "OMP", "OPENBLAS", "MKL", "BLIS", "TBLIS"):
        environment[f"{library}_NUM_THREADS"] = str(threads)
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):  # These hold OpenBLAS to older kernels.
        environment.pop(name, None)
    # In a virtual machine BLIS may not recognise the CPU, and fall back to generic kernels.
    blis_kernels = {"avx512": "skx", "avx2": "haswell"}.get(supported_instruction_sets()[0].name)
    if blis_kernels:
        environment.setdefault("BLIS_ARCH_TYPE", blis_kernels)
    environment |= {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_X64": "1", "NPROC": str(threads)}
    return environment
