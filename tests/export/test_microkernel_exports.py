"""An export takes its machine's microkernel, and is right with the instruction and without it."""

import platform
from dataclasses import replace

import pytest
from exports import Export
from standalone import QEMU

from einsmith.export import cpu as cpu_export
from einsmith.frontends.presets import read_problem
from einsmith.targets.cpu.machine import INSTRUCTION_SETS, Machine, supported_instruction_sets
from einsmith.targets.cpu.microkernels import MICROKERNELS

ARM = ["aarch64-linux-gnu-gcc", "-O2", "-static", "-march=armv8.6-a"]
QUICK = ("avx2-vpmaddwd-int8",)


def parameters():
    for microkernel in MICROKERNELS:
        dtype = microkernel.lanes[1] if microkernel.operands[1:] else None
        dtype = (
            dtype
            if dtype in microkernel.operands
            else (microkernel.operands or microkernel.sums)[0]
        )
        name = f"{microkernel.isa}-{microkernel.name}-{dtype}"
        if microkernel.macros is not None and dtype != "bool":
            marks = () if name in QUICK else pytest.mark.slow
            yield pytest.param(microkernel, dtype, id=name, marks=marks)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="its compilers' flags are for x86")
@pytest.mark.parametrize(("microkernel", "dtype"), list(parameters()))
def test_an_export_passes_its_own_test(microkernel, dtype, tmp_path, monkeypatch):
    isa = next(x for x in INSTRUCTION_SETS if x.name == microkernel.isa)
    host = replace(Machine("any", isa), microkernels=(microkernel,))
    monkeypatch.setattr(cpu_export, "this_machine", lambda: host)
    problem = read_problem("kia,kj->iaj", {"i": 9, "a": 14, "j": 150, "k": 203})
    export = Export(tmp_path, problem, dtype, dynamic=True)
    assert (microkernel.assembly or "accumulate_lane") in (tmp_path / "f.c").read_text()
    if isa.name == "neon":
        export.self_test(ARM, QEMU)
    elif isa in supported_instruction_sets():
        export.self_test()
    export.self_test(["gcc", "-O1"])
