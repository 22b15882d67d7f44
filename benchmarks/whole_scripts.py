"""Times whole scripts, unchanged, under `python` and under `einsmith accelerate`.

    python benchmarks/whole_scripts.py [SCRIPT ...] [--rounds 3]

With no script it runs those in benchmarks/scripts. Times run from start to exit, so they include
imports and planning, and the least counts. The first round fills the kernel cache.
"""

import argparse
import os
import platform
import subprocess
import sys
from pathlib import Path
from time import perf_counter

WAYS = {"python": [], "accelerate": ["-m", "einsmith", "accelerate"]}


def timed(way: str, script: Path) -> tuple[float, subprocess.CompletedProcess[str]]:
    environment = os.environ.copy()
    if "pyscf" in script.read_text() and platform.machine() == "x86_64":
        # Its wheel's OpenBLAS does not know recent processors, and falls back to SSE.
        environment.setdefault("OPENBLAS_CORETYPE", "Haswell")
    command, start = [sys.executable, *WAYS[way], script], perf_counter()
    done = subprocess.run(command, env=environment, text=True, capture_output=True)
    return perf_counter() - start, done


def compare(script: Path, rounds: int, shows_calls: bool) -> None:
    seconds: dict[str, list[float]] = {way: [] for way in WAYS}
    outputs = {}
    for way in [*WAYS] * rounds:
        spent, done = timed(way, script)
        if done.returncode:
            print(f"{script.stem:<14} failed under {way}: {done.stderr.strip()[-300:]}")
            return
        seconds[way].append(spent)
        outputs[way] = done.stdout.strip()
    theirs, ours = map(min, seconds.values())
    printed = " against ".join(dict.fromkeys(outputs.values()))
    print(f"{script.stem:<14} {theirs:8.2f} {ours:12.2f} {theirs / ours:9.2f}  {printed}")
    if shows_calls:
        print(done.stderr)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("scripts", nargs="*", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--calls", action="store_true", help="show what was taken and left")
    options = parser.parse_args()
    print("Script         Python s accelerate s  Speed-up  It printed")
    for each in options.scripts or sorted(Path(__file__).with_name("scripts").glob("*.py")):
        compare(each, options.rounds, options.calls)
