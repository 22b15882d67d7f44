"""Implements `einsmith doctor`."""

import importlib.metadata
import platform
import shutil
from typing import Any

import numpy as np

import einsmith
from einsmith.cli import options
from einsmith.cli.common import answer
from einsmith.frontends.problem import make_problem
from einsmith.micro.chips import CHIPS
from einsmith.planning.planner import make_plan
from einsmith.planning.target import DEFAULT
from einsmith.runtime.cpu import native
from einsmith.runtime.targets import this_cpu
from einsmith.targets.cpu.machine import this_machine
from einsmith.targets.gpu.devices import AMD_DEVICES
from einsmith.toolchain.cache import Cache, cache_folder
from einsmith.toolchain.compilers import find_compilers
from einsmith.toolchain.cross import cross_compilers
from einsmith.toolchain.errors import BuildError
from einsmith.toolchain.nvrtc import nvrtc_version
from einsmith.units import format_bytes

_OPTIONAL = {
    "torch": "tensors as operands, and a peer in `bench`",
    "dask": "arrays larger than memory, and clusters",
    "pytblis": "a peer in `bench`",
    "pyscf": "einsmith.integrations.pyscf",
    "ml_dtypes": "bfloat16 NumPy arrays",
    "onnx": "ONNX models",
    "tflite": "TFLite models",
    "matplotlib": "--plot",
}


def doctor(as_json: options.Json = False) -> None:
    """Say which targets work here, and what to install for the others."""
    # HIP's exports need ROCm's compiler only to be built for a card.
    hip = {"works": True, "architectures": list(AMD_DEVICES), "hipcc": shutil.which("hipcc")}
    facts = {
        "version": einsmith.__version__,
        "python": platform.python_version(),
        "numpy": np.__version__,
        "targets": {"cpu": _cpu_facts(), "cuda": _cuda_facts(), "hip": hip, **_chip_facts()},
        "cache": _cache_facts(),
        "optional": {name: _version_of(name) for name in _OPTIONAL},
    }
    answer(as_json, facts, "\n".join(f"{label:<15}{text}" for label, text in _lines(facts)))


def _cpu_facts() -> dict[str, Any]:
    machine = this_machine()
    problem, remedy = _try_a_kernel()
    return {
        "works": problem is None,
        "problem": problem,
        "remedy": remedy,
        "name": machine.name,
        "instruction_set": machine.isa.name,
        "cache_bytes": [machine.l1_bytes, machine.l2_bytes, machine.l3_bytes],
        "threads": einsmith.get_num_threads(),
        "compilers": _compiler_versions(),
    }


def _cuda_facts() -> dict[str, Any]:
    """Builds a kernel, and loads it on each GPU."""
    from einsmith.runtime.gpu.driver import card, device_count
    from einsmith.runtime.gpu.launch import ProductLauncher
    from einsmith.targets.gpu.target import GpuTarget

    facts: dict[str, Any] = {"works": False, "problem": None, "nvrtc": None, "devices": []}
    try:
        facts["nvrtc"] = nvrtc_version()
        for gpu in map(card, range(device_count())):
            facts["devices"].append(f"{gpu.device.name}, {gpu.device.architecture}")
            problem = make_problem("ik,kj->ij", dict.fromkeys("ijk", 64))
            target = GpuTarget(gpu.device, DEFAULT)
            for step in make_plan(problem.workload(np.dtype(float)), {}, target, DEFAULT).launches:
                ProductLauncher(step.schedule, gpu, fixes_shape=False)
    except (RuntimeError, ValueError) as error:
        return facts | {"problem": f"{error}. `explain` and `emit` need neither a GPU nor NVRTC."}
    return facts | {"works": True}


def _chip_facts() -> dict[str, Any]:
    """Reports each microcontroller's compiler, which `quantize` needs only to measure the code."""
    facts = {}
    for chip in CHIPS.values():
        if chip.gcc:
            found = cross_compilers(chip.gcc, chip.zig)
            name = found and ("ziglang" if found[0].is_zig else chip.gcc[0])
            remedy = None if found else f"install {chip.gcc[0]}{' or ziglang' * bool(chip.zig)}"
            facts[chip.name] = {"works": True, "compiler": name or None, "remedy": remedy}
    return facts


def _try_a_kernel() -> tuple[str | None, str | None]:
    """Builds and runs a kernel. Returns what went wrong, if anything, and its remedy."""
    text, a = "ij,kj->ik", np.arange(40.0 * 40).reshape(40, 40)
    problem = make_problem(text, dict.fromkeys("ijk", len(a)))
    plan = make_plan(problem.workload(a.dtype), {}, this_cpu(), DEFAULT)
    try:
        native.load_kernels(step.schedule.key for step in plan.launches)
    except BuildError as error:
        return f"answers through NumPy, which is slower: {error}", error.remedy
    is_right = np.array_equal(einsmith.einsum(text, a, a), a @ a.T)
    return None if is_right else "a test kernel gave a wrong result", None


def _compiler_versions() -> list[str]:
    versions = []
    for compiler in find_compilers():
        try:
            versions.append(("ziglang: " if compiler.is_zig else "") + compiler.version())
        except BuildError as error:
            versions.append(str(error))
    return versions


def _cache_facts() -> dict[str, Any]:
    cache = Cache(cache_folder())
    sizes = [status.st_size for _, status in cache.entries()]
    usable = cache.is_usable() and cache.is_writable()
    return {
        "folder": str(cache.folder),
        "usable": usable,
        "kernels": len(sizes),
        "bytes": sum(sizes),
    }


def _version_of(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _lines(facts: dict[str, Any]) -> list[tuple[str, str]]:
    cpu, cuda, cache = facts["targets"]["cpu"], facts["targets"]["cuda"], facts["cache"]
    hip = facts["targets"]["hip"]
    caches = ", ".join(f"L{n} {format_bytes(size)}" for n, size in enumerate(cpu["cache_bytes"], 1))
    contents = f"{cache['kernels']} kernels, {format_bytes(cache['bytes'])}"
    unusable = "not writable by you alone, so every process compiles anew; set EINSMITH_CACHE_DIR"
    return [
        ("einsmith", f"{facts['version']} on Python {facts['python']}, NumPy {facts['numpy']}"),
        ("target cpu", cpu["problem"] or "works"),
        ("  processor", f"{cpu['name']}, {cpu['instruction_set']}, {cpu['threads']} thread(s)"),
        ("  caches", caches),
        *[("  compiler", version) for version in cpu["compilers"]],
        ("target cuda", cuda["problem"] or "kernels build and load"),
        *[("  compiler", f"NVRTC {version}") for version in [cuda["nvrtc"]] if version],
        *[("  GPU", device) for device in cuda["devices"]],
        ("target hip", f"`explain` and `emit` work, for {', '.join(hip['architectures'])}"),
        ("  compiler", hip["hipcc"] or "absent; install ROCm's hipcc to build an export"),
        *[
            (name, f"works; {x['remedy'] or 'using ' + x['compiler']} to measure flash")
            for name, x in facts["targets"].items()
            if name in CHIPS
        ],
        ("kernel cache", f"{cache['folder']}: {contents if cache['usable'] else unusable}"),
        *[
            (name, version or f"absent; `pip install {name}` for {_OPTIONAL[name]}")
            for name, version in facts["optional"].items()
        ],
    ]
