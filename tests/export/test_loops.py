"""An export prints its plan's loops, joins and buffers, and builds them under the sanitizers."""

import pytest
from exports import Export

from einsmith.frontends.presets import read_problem
from einsmith.frontends.problem import make_problem
from einsmith.planning import padding, slicing
from einsmith.targets.cpu import target


@pytest.mark.slow
@pytest.mark.parametrize("text", ["ijk,j->i", "ijk,ij->", "ijk,jlm->il"])
def test_slices(text, tmp_path, monkeypatch, library_kernels):
    monkeypatch.setattr(slicing.Slicer, "_limit", lambda *_: 900)
    sizes = {x: n for x, n in zip("ijklm", (37, 23, 3, 11, 2), strict=True) if x in text}
    export = Export(tmp_path, make_problem(text, sizes))
    assert "for (int64_t tile_" in (tmp_path / "f.c").read_text()
    export.self_test()


@pytest.mark.parametrize(
    ("which", "dynamic"),
    [
        ("filter-grad", False),
        pytest.param("filter-grad", True, marks=pytest.mark.slow),
        pytest.param("forward", False, marks=pytest.mark.slow),
        pytest.param("forward", True, marks=pytest.mark.slow),
    ],
)
def test_slabs(which, dynamic, tmp_path, monkeypatch, library_kernels):
    monkeypatch.setattr(target, "SLAB_BYTES_PER_THREAD", 4000)
    monkeypatch.setattr(padding, "_has_plain_windows", lambda statement: False)
    sizes = {"n": 3, "c": 5, "m": 70, "h": 31, "w": 29, "r": 3, "s": 3, "pad": 1}
    export = Export(tmp_path, read_problem("conv", sizes, which), dynamic=dynamic)
    assert "for (int64_t tile_" in (tmp_path / "f.c").read_text()
    export.self_test()
