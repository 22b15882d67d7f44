"""All the files of one export: of one function, or of a library of many."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from einsmith.export.files import render
from einsmith.export.folder import PROJECT_FILE, Destination
from einsmith.export.fortran import fortran_modules, module_names
from einsmith.export.interface import Interface, make_interface, runtime_of, with_blas_arguments
from einsmith.export.names import check_name
from einsmith.export.selftest import self_test
from einsmith.files import errors_in
from einsmith.frontends.cases import Case
from einsmith.frontends.presets import AnyProblem
from einsmith.frontends.problem import Problem
from einsmith.ir.dtypes import DType
from einsmith.planning.target import Policy
from einsmith.targets.gpu.devices import Device

MOST_FUNCTIONS = 5_000

_SOURCE_ENDINGS = {"": (".c", "_mod.f90"), "cuda": (".cu",), "hip": (".hip", "_launch.hip")}


def write_export(
    problem: AnyProblem | list[Case],
    dtype: DType,
    device: Device | None,
    policy: Policy,
    threads: int,
    destination: Destination,
    blas: bool = False,
) -> list[Path]:
    """Looks at the folder before it plans. `threads` is how many a CPU's tiles are planned for."""
    name, runtime = destination.name, runtime_of(device)
    check_name(name, runtime)
    endings = (".h", *_SOURCE_ENDINGS[runtime], "_test.c", "_targets.cmake")
    destination.check(name + ending for ending in endings)
    return destination.write(export(problem, dtype, device, policy, threads, name, blas))


def export(
    problem: AnyProblem | list[Case],
    dtype: DType,
    device: Device | None,
    policy: Policy,
    threads: int,
    name: str,
    blas: bool = False,
) -> dict[str, str]:
    """Returns each file's text, by its name. A list of named problems makes a library."""
    if device and (blas or isinstance(problem, list)):
        raise ValueError("a library of many problems, or BLAS's arguments, need the target cpu")
    if isinstance(problem, list):
        _check_names(name, [case.name for case in problem])
        interfaces = []
        for own, each in problem:
            with errors_in(f"the problem {own}"):
                interface = _interface(each, dtype, None, policy, own, blas)
            interfaces.append(replace(interface, suffix=f"_{own}"))
        extents = {x for interface in interfaces for x in (*interface.extents, *interface.derived)}
        if taken := extents.intersection(case.name for case in problem):
            raise ValueError(f"the name of the problem {min(taken)} clashes with an argument's")
    else:
        interfaces = [_interface(problem, dtype, device, policy, name, blas)]

    files = {f"{name}.h": render("header.h", name=name, interfaces=interfaces)}
    if device:
        from einsmith.export.gpu_source import gpu_sources

        files |= {name + end: text for end, text in gpu_sources(interfaces[0], policy).items()}
    else:
        from einsmith.export.cpu_source import cpu_source

        files[f"{name}.c"] = cpu_source(name, interfaces, threads)
        files[f"{name}_mod.f90"] = fortran_modules(name, interfaces)
    files[f"{name}_test.c"] = self_test(name, interfaces, policy.allows_tf32)
    files[f"{name}_targets.cmake"] = render("targets.cmake", name=name, interface=interfaces[0])
    return files | {PROJECT_FILE: render(PROJECT_FILE)}


def _interface(
    problem: AnyProblem, dtype: DType, device: Device | None, policy: Policy, name: str, blas: bool
) -> Interface:
    if blas and not isinstance(problem, Problem):
        raise ValueError("alpha, beta and strides are for einsum's subscripts, such as 'ik,kj->ij'")
    problem.workload(dtype).check_limits()
    interface = make_interface(problem, dtype, device, name, not policy.fixes_shape)
    return with_blas_arguments(interface) if blas else interface


def _check_names(library: str, names: Sequence[str]) -> None:
    """Fortran ignores case, so names must differ in more than that."""
    if len(names) > MOST_FUNCTIONS:
        raise ValueError(f"a library has at most {MOST_FUNCTIONS:,} problems, not {len(names):,}")
    owners = {x.lower(): f"the library's module {x}" for x in module_names(library)}
    for name in names:
        check_name(name)
        for own in (name, f"{name}_with_workspace", f"{name}_workspace_bytes"):
            if own.lower() in owners:
                raise ValueError(
                    f"the name of the problem {name} clashes with {owners[own.lower()]}"
                )
            owners[own.lower()] = f"the problem {name}"
