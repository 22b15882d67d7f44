"""What a report says of the machine and of the code that it tested."""

import hashlib
import importlib.metadata
import platform
import subprocess

from runner.archive import Record
from runner.stage import ROOT, core_count

_PACKAGES = ("cuda", "cupy", "cutensor", "numpy", "nvidia", "nvmath", "torch")
_COMMANDS = {
    "commit": ["git", "describe", "--always", "--dirty"],
    "nvidia-smi": ["nvidia-smi", "--query", "--display=MEMORY,CLOCK,POWER,PERFORMANCE"],
    "gpus": ["nvidia-smi", "--query-gpu=name,driver_version,compute_cap", "--format=csv"],
    "nvcc": ["nvcc", "--version"],
}


def _output_of(command: list[str]) -> str | None:
    try:
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=10)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return None if done.returncode else done.stdout.strip()


def source_digest() -> str:
    """It tells one state of the code from another in a copy that has no git history."""
    files = sorted(x for x in (ROOT / "src").rglob("*") if x.suffix in (".py", ".cu", ".cuh"))
    return hashlib.sha256(b"".join(x.read_bytes() for x in files)).hexdigest()[:16]


def machine_facts() -> Record:
    installed = {x.name: x.version for x in importlib.metadata.distributions() if x.name}
    return {
        "source": source_digest(),
        "python": platform.python_version(),
        "platform": platform.platform(),
        "cores": core_count(),
        "packages": {
            name: installed[name] for name in sorted(installed) if name.startswith(_PACKAGES)
        },
    } | {name: _output_of(command) for name, command in _COMMANDS.items()}
