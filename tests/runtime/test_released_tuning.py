"""Entries that the last release stored, in format 1, still select their schedules."""

import json
import os
from pathlib import Path

from support import run_python

# Each has the arguments of `einsmith explain`, the entry's file, and what that release then chose.
ENTRIES = json.loads((Path(__file__).parents[1] / "released" / "tuning_entries.json").read_text())
RENAMED = {"packed": "gemm", "window": "direct"}

EXPLAIN_ON_A_MADE_UP_MACHINE = """
    import contextlib, shlex, sys
    from einsmith.targets.cpu import machine
    machine.this_machine = lambda: machine.Machine("made-up", machine.AVX2)
    from einsmith.cli.main import main
    for arguments in {}:
        sys.argv = ["einsmith", "explain", *shlex.split(arguments), "--json"]
        with contextlib.suppress(SystemExit):
            main()
        print("\\0")
"""


def test_an_entry_of_each_family_selects_its_schedule(tmp_path):
    store = tmp_path / f"tuned-{os.geteuid()}"
    store.mkdir(0o700)
    for entry in ENTRIES:
        (store / entry["file"]).write_text(entry["text"])
    script = EXPLAIN_ON_A_MADE_UP_MACHINE.format([entry["arguments"] for entry in ENTRIES])
    *outputs, _ = run_python(script, EINSMITH_CACHE_DIR=tmp_path).stdout.split("\0")
    for entry, output in zip(ENTRIES, outputs, strict=True):
        explained = json.loads(output)
        step = explained["steps"][0]
        assert explained["tuned_steps"] == 1, entry["arguments"]
        assert step["kernel"] == RENAMED.get(entry["kernel"], entry["kernel"])
        # An entry does not store a GEMM's tile, which follows from the blocks.
        assert step["kernel"] == "gemm" or step.get("tile") == entry["tile"]
        assert step.get("vectors_along") == entry["vectors_along"]
