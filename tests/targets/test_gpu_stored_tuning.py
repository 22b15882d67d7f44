"""Tuning that release cc60535 stored for a GPU still selects the schedule that it did then."""

import json
import os
from pathlib import Path

import pytest
from support import invoke

CASES = json.loads((Path(__file__).parents[1] / "released" / "gpu_tuning.json").read_text())


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["arguments"][0][:12])
def test_a_released_entry_selects_its_schedule(case, tmp_path, monkeypatch):
    def chosen_with(cache):
        monkeypatch.setenv("EINSMITH_CACHE_DIR", str(cache))
        step = json.loads(invoke("explain", *case["arguments"], "--json").stdout)["steps"][0]
        if step["kernel"] == "hopper":  # The release had tables here that TMA never read.
            step["shared_bytes"] += 5120
        return {fact: step.get(fact) for fact in case["chosen"]}

    store = tmp_path / "released" / f"tuned-{os.geteuid()}"
    store.mkdir(parents=True)
    (store / case["file"]).write_text(case["entry"])
    assert chosen_with(store.parent) == case["chosen"] != chosen_with(tmp_path / "empty")
