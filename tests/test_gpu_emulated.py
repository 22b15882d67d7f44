"""Runs tests/gpu on the emulator, in a process of its own that has AddressSanitizer."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


def library(name):
    return subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()


@pytest.mark.parametrize("marks", ["not slow", pytest.param("slow", marks=pytest.mark.slow)])
def test_on_the_emulator(marks):
    pytest.importorskip("cuda.bindings")
    version = shutil.which("g++") and subprocess.check_output(["g++", "-dumpversion"], text=True)
    if (
        not version
        or int(version.partition(".")[0]) < 12
        or not Path(library("libasan.so")).exists()
    ):
        pytest.skip("the emulator needs g++ 12 or later, with AddressSanitizer")
    variables = {
        "EINSMITH_TEST_GPU": "emulated",
        "LD_PRELOAD": f"{library('libasan.so')} {library('libstdc++.so')}",
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0",
    }
    # A sanitizer ends its process, so its report must not be captured.
    arguments = ["-q", "-m", marks, "-n", "auto", "--maxprocesses", "8", "--capture=sys"]
    command = [sys.executable, "-m", "pytest", Path(__file__).with_name("gpu"), *arguments]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-8000:]
