"""All the files of one export."""

import re
from pathlib import Path

from einsmith.export.files import render
from einsmith.export.folder import PROJECT_FILE, Destination
from einsmith.export.interface import Interface, make_interface, runtime_of
from einsmith.export.names import Names, check_name
from einsmith.export.selftest import self_test
from einsmith.frontends.presets import AnyProblem
from einsmith.ir.dtypes import DType
from einsmith.planning.target import Policy
from einsmith.targets.gpu.devices import Device

_SOURCE_ENDINGS = {"": (".c", "_mod.f90"), "cuda": (".cu",), "hip": (".hip", "_launch.hip")}
_FORTRAN_TYPES = {
    "float32": "real(c_float)",
    "float64": "real(c_double)",
    "complex64": "complex(c_float_complex)",
    "complex128": "complex(c_double_complex)",
}


def write_export(
    problem: AnyProblem,
    dtype: DType,
    device: Device | None,
    policy: Policy,
    threads: int,
    destination: Destination,
) -> list[Path]:
    """Looks at the folder before it plans. `threads` is how many a CPU's tiles are planned for."""
    name, runtime = destination.name, runtime_of(device)
    check_name(name, runtime)
    endings = (".h", *_SOURCE_ENDINGS[runtime], "_test.c", "_targets.cmake")
    destination.check(name + ending for ending in endings)
    return destination.write(export(problem, dtype, device, policy, threads, name))


def export(
    problem: AnyProblem,
    dtype: DType,
    device: Device | None,
    policy: Policy,
    threads: int,
    name: str,
) -> dict[str, str]:
    """Returns each file's text, by its name."""
    problem.workload(dtype).check_limits()
    interface = make_interface(problem, dtype, device, name, not policy.fixes_shape)
    files = {f"{name}.h": render("header.h", interface=interface)}
    if device:
        from einsmith.export.gpu_source import gpu_sources

        files |= {name + ending: text for ending, text in gpu_sources(interface, policy).items()}
    else:
        from einsmith.export.cpu_source import cpu_source

        files[f"{name}.c"] = cpu_source(interface, threads)
        files[f"{name}_mod.f90"] = _fortran_module(interface)
    files[f"{name}_test.c"] = self_test(interface, policy.allows_tf32)
    files[f"{name}_targets.cmake"] = render("targets.cmake", interface=interface)
    return files | {PROJECT_FILE: render(PROJECT_FILE)}


def _fortran_module(interface: Interface) -> str:
    """Fortran ignores case, and has neither unsigned integers nor 16-bit floats."""
    names = Names([*interface.own_names, f"{interface.name}_mod"], ignores_case=True)

    def spelled(name: str) -> str:
        return names.fresh(f"tensor_{name}" if re.match("(?i)c_", name) else name)

    integer = f"integer(c_int{8 * interface.dtype.itemsize}_t)"
    return render(
        "module.f90",
        interface=interface,
        arrays=[array._replace(name=spelled(array.name)) for array in interface.arrays],
        extents=list(map(spelled, interface.extents)),
        type=_FORTRAN_TYPES.get(interface.dtype_name, integer),
    )
