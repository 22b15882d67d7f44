"""Compiles HIP kernels for whole suites, and reads their code. No card is needed, and none is used.

python benchmarks/hip_proof.py tccg-all --arch gfx942 --dtype float16
python benchmarks/hip_proof.py miopen.log --arch gfx90a

The problems are a suite of `einsmith bench`, a CSV file, or MIOpenDriver lines, which have their
own types. The exit status is 1 if any kernel has a fault.
"""

import sys
from pathlib import Path

import typer

from einsmith.api.kernel import kernel_dtype
from einsmith.bench.suites import SUITES, suite
from einsmith.frontends.cases import read_cases, with_each_pass
from einsmith.frontends.presets import command_of
from einsmith.targets.gpu.devices import AMD_DEVICES

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from amd_code import prove

ROW = "{:24} {:9} {:>7} {:>5} {:>14} {:>10} {:>7}  {}"


def main(problems: str, arch: str = "gfx942", dtype: str = "float32") -> None:
    cases = suite(problems, 0) if problems in SUITES else read_cases(Path(problems))
    print(ROW.format("", "type", "kernels", "MFMA", "16-byte loads", "registers", "LDS", "faults"))
    proofs = []
    for name, problem in with_each_pass(cases, None):
        own = command.dtype if (command := command_of(problem)) else dtype
        proofs.append(proof := prove(problem, kernel_dtype(own), AMD_DEVICES[arch]))
        counts = len(proof.kernels), proof.count("v_mfma"), proof.count("global_load_dwordx4")
        most = (max(x.registers for x in proof.kernels), max(x.lds_bytes for x in proof.kernels))
        remark = ", ".join(proof.faults) or "none" + " (it streams)" * (not proof.is_tiled)
        print(ROW.format(name, own, *counts, *most, remark), flush=True)
    with_mfma, with_wide_loads = (
        sum(bool(proof.count(x)) for proof in proofs) for x in ("v_mfma", "global_load_dwordx4")
    )
    faulty = sum(bool(proof.faults) for proof in proofs)
    print(
        f"{len(proofs)} problems: {with_mfma} with MFMA, {with_wide_loads} with 16-byte loads,",
        end=" ",
    )
    print(f"{faulty} with a fault")
    raise typer.Exit(bool(faulty))


if __name__ == "__main__":
    typer.run(main)
