"""Runs schedules outside Python: under a sanitizer, another compiler, or an emulator."""

import shutil
import subprocess
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from support import ADDRESS_SANITIZER

from einsmith.runtime.scales import UNSCALED, Scales
from einsmith.targets.cpu import machine
from einsmith.targets.cpu.schedule import CpuSchedule, encode
from einsmith.targets.cpu.source import kernel_source, sum_type_for
from einsmith.toolchain.compilers import OPTIMISATION

DRIVER = Path(__file__).with_name("kernel_driver.c").read_text()
WARNINGS = ["-std=gnu11", "-Wall", "-Wextra", "-Werror", "-fno-strict-aliasing"]
SANITIZED = ["cc", "-O1", *ADDRESS_SANITIZER]
# The widest vectors on any CPU: the same tables, tiles and shuffles, without AVX-512's masks.
WIDE = replace(machine.AVX512, name="wide", flags=("-Wno-psabi",), requires=())
QEMU = ["qemu-aarch64", "-cpu", "max"]

BUILDS = {
    "avx512": (machine.AVX512, SANITIZED, []),
    "avx2": (machine.AVX2, SANITIZED, []),
    "wide": (WIDE, SANITIZED, []),
    "portable": (
        machine.PORTABLE,
        [*SANITIZED, "-fsanitize=undefined", "-fno-sanitize-recover"],
        [],
    ),
    "threads": (machine.AVX2, ["cc", "-O1", "-fsanitize=thread", "-DTHREADS=4", "-pthread"], []),
    "clang": (machine.AVX2, ["clang", "-O2"], []),
    "gcc8": (machine.AVX2, ["gcc-8", *OPTIMISATION], []),
    "neon": (machine.NEON, ["aarch64-linux-gnu-gcc", "-O2", "-static"], QEMU),
}


class Case(NamedTuple):
    schedule: CpuSchedule
    arrays: tuple  # These are A, B, C and the epilogue's arrays.
    expected: np.ndarray
    scales: Scales = UNSCALED
    a_origin: int = 0


def instruction_set(build):
    isa, compiler, emulator = BUILDS[build]
    if missing := [x for x in (compiler[0], *emulator[:1]) if not shutil.which(x)]:
        pytest.skip(f"{missing[0]} is not installed")
    if not emulator and isa.requires and isa not in machine.supported_instruction_sets():
        pytest.skip(f"this CPU lacks {isa.name}")
    return isa


def without_split_k(schedule):
    """Adding up the partial results of split-K takes a second kernel, which other tests run."""
    if schedule.family == "small":
        return schedule
    groups, stride = [], 1
    for group in schedule.groups:
        parts = 1 if group.name == "k" else group.parts
        groups.append(group._replace(parts=parts, task_stride=stride))
        stride *= parts
    return replace(schedule, groups=tuple(groups))


def memory_of(array):
    """The buffer behind an array, and where in it the array starts."""
    owner = array if array.base is None else array.base
    return owner.tobytes(order="A"), array.ctypes.data - owner.ctypes.data


def number(value):
    return np.int64(value).tobytes()


def message_for(case):
    schedule, arrays = without_split_k(case.schedule), case.arrays
    scales = case.scales.as_array(sum_type_for(schedule.view.dtypes[2]))
    message = b""
    for part in (encode(schedule.fields()).tobytes(), scales.tobytes()):
        message += number(len(part)) + part
    for tensor in (*((1, 0) if schedule.swapped else (0, 1)), *range(2, len(arrays))):
        memory, offset = memory_of(arrays[tensor])
        message += number(len(memory)) + memory + number(offset + case.a_origin * (tensor == 0))
    return message


def check(build, cases, folder, emulates=False):
    """The result's memory must change where it should and nowhere else. Returns the families."""
    _, compiler, emulator = BUILDS[build]
    by_kernel = {}
    for case in cases:
        by_kernel.setdefault(case.schedule.key, []).append(case)
    for key, alike in by_kernel.items():
        source, program = folder / "kernel.c", folder / "kernel"
        source.write_text(kernel_source(key, emulates) + DRIVER)
        subprocess.run([*compiler, *WARNINGS, *key.flags, source, "-o", program], check=True)
        request = b"".join(map(message_for, alike))
        done = subprocess.run([*emulator, program], input=request, capture_output=True, check=False)
        assert done.returncode == 0, done.stderr.decode()

        position = 0
        for case in alike:
            out = case.arrays[2]
            before, offset = memory_of(out)
            wanted = bytearray(before)
            np.ndarray(out.shape, out.dtype, wanted, offset, out.strides)[...] = case.expected
            result = np.frombuffer(done.stdout, out.dtype, len(before) // out.itemsize, position)
            assert np.array_equal(result, np.frombuffer(wanted, out.dtype)), case.schedule
            position += len(before)
    return {key.family for key in by_kernel}
