"""Lists the libraries that are timed, each set up as its maker recommends."""

import importlib.util
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from einsmith.bench.setting import OURS, Setting
from einsmith.frontends.formula import Formula
from einsmith.frontends.presets import AnyProblem, Layer
from einsmith.frontends.problem import Problem
from einsmith.ir.dtypes import Array
from einsmith.targets.cpu.machine import supported_instruction_sets


class PeerCall(NamedTuple):
    """A library's call. `compute` may return any layout; `lay_out` makes that C-contiguous."""

    compute: Callable[[], Any]
    lay_out: Callable[[Any], Any] = lambda result: result


def _einsmith(text: str, operands: Sequence[Array], shape: tuple[int, ...]) -> PeerCall:
    import einsmith

    return PeerCall(
        lambda: einsmith.einsum(text, *operands, order="C" if len(operands) == 1 else None)
    )


def _numpy(text: str, operands: Sequence[Array], shape: tuple[int, ...]) -> PeerCall:
    return PeerCall(lambda: np.einsum(text, *operands, optimize=True), np.ascontiguousarray)


def _numpy_plain(text: str, operands: Sequence[Array], shape: tuple[int, ...]) -> PeerCall:
    return PeerCall(lambda: np.einsum(text, *operands, order="C"), np.ascontiguousarray)


def _blas(text: str, operands: Sequence[Array], shape: tuple[int, ...]) -> PeerCall:
    return PeerCall(lambda: np.matmul(*operands))


def _torch(text: str, operands: Sequence[Array], shape: tuple[int, ...]) -> PeerCall:
    import torch

    tensors = [torch.from_numpy(operand) for operand in operands]
    return PeerCall(lambda: torch.einsum(text, *tensors), lambda result: result.contiguous())


def _tblis(text: str, operands: Sequence[Array], shape: tuple[int, ...]) -> PeerCall:
    import pytblis

    dtype = operands[0].dtype
    return PeerCall(lambda: pytblis.einsum(text, *operands, out=np.empty(shape, dtype)))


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


def _suits_numpy(problem: AnyProblem, setting: Setting) -> bool:
    """Leaves convolutions to PyTorch where that is installed, since NumPy is far behind on them."""
    return not (isinstance(problem, Layer) and is_installed(PEERS["torch"]))


def _suits_torch(problem: AnyProblem, setting: Setting) -> bool:
    if not isinstance(problem, Formula):
        return True
    accesses = problem.workload(setting.dtype).accesses()
    return all(x.index for access in accesses for x in access.subscripts)


def _suits_onnxruntime(problem: AnyProblem, setting: Setting) -> bool:
    return setting.constant_weights and setting.dtype_name == "float32"


def _is_pair(problem: AnyProblem, setting: Setting) -> bool:
    return isinstance(problem, Problem) and len(problem.shapes) == 2


class Peer(NamedTuple):
    module: str
    # It sets up a problem in subscripts.
    set_up: Callable[[str, Sequence[Array], tuple[int, ...]], PeerCall] | None
    applies_to: Callable[[AnyProblem, Setting], bool] = lambda problem, setting: True


# They run in this order, so that those likely to be quick set the others a time limit.
PEERS = {
    OURS: Peer("einsmith", _einsmith),
    "numpy": Peer("numpy", _numpy, _suits_numpy),
    "blas": Peer("numpy", _blas, _is_matrix_product),
    "torch": Peer("torch", _torch, _suits_torch),
    "onnxruntime": Peer("onnxruntime", None, _suits_onnxruntime),
    "tblis": Peer("pytblis", _tblis, _is_einsum),
    "numpy-plain": Peer("numpy", _numpy_plain, _is_einsum),
}

# gpu_worker.py sets these up.
GPU_PEERS = {
    OURS: Peer("einsmith", None),
    "torch": Peer("torch", None, _suits_torch),
    "cutensor": Peer("nvmath", None, _is_pair),
}


def peers_for(on_gpu: bool) -> dict[str, Peer]:
    return GPU_PEERS if on_gpu else PEERS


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
    return environment
