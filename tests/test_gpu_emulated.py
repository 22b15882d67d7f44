"""Runs tests/gpu on the emulator, in a process of its own that has AddressSanitizer."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from gpu.runner.emulation import emulator_environment


@pytest.mark.parametrize("marks", ["not slow", pytest.param("slow", marks=pytest.mark.slow)])
def test_on_the_emulator(marks):
    pytest.importorskip("cuda.bindings")
    try:
        variables = emulator_environment()
    except ValueError as lack:
        pytest.skip(str(lack))
    # A sanitizer ends its process, so its report must not be captured.
    arguments = ["-q", "-m", marks, "-n", "auto", "--maxprocesses", "8", "--capture=sys"]
    command = [sys.executable, "-m", "pytest", Path(__file__).with_name("gpu"), *arguments]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-8000:]
