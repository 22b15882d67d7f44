"""`einsmith bench --scaling`."""

import json

import pytest
from typer.testing import CliRunner

from einsmith.bench.scaling import thread_counts
from einsmith.cli import bench_report
from einsmith.cli.main import app


def test_the_counts_double_and_end_at_the_most():
    counts = {most: thread_counts(most) for most in (1, 2, 6, 8)}
    assert counts == {1: [1], 2: [1, 2], 6: [1, 2, 4, 6], 8: [1, 2, 4, 8]}


def test_a_problem_is_timed_on_each_count_and_checked():
    arguments = "bench ik,kj->ij i=200 j=200 k=200 --scaling --threads 3 --quick --json"
    done = CliRunner().invoke(app, arguments.split(), catch_exceptions=False)
    report = json.loads(done.stdout)
    (case,) = report["cases"]
    assert (done.exit_code, report["threads"], case["correct"]) == (0, [1, 2, 3], True)
    assert report["speedups"] == pytest.approx([case["seconds"][0] / x for x in case["seconds"]])


@pytest.mark.slow
def test_a_grouped_convolution_is_checked_by_a_peer_that_has_them():
    pytest.importorskip("torch")
    arguments = "bench conv n=1 c=8 m=8 groups=8 h=30 w=30 r=3 s=3 --scaling --threads 1 --json"
    done = CliRunner().invoke(app, arguments.split(), catch_exceptions=False)
    assert json.loads(done.stdout)["cases"][0]["correct"]


def test_the_table_has_speed_ups_failures_and_what_was_left_out(capsys):
    cases = [
        {"name": "a", "seconds": [6.0, 4.0], "correct": False},
        {"name": "b", "error": "crashed"},
    ]
    report = {"machine": "made-up", "dtype": "float32", "threads": [1, 2], "cases": cases}
    bench_report.print_scaling(report | {"speedups": [1, 1.5], "left_out": ["c"]})
    text = " ".join(capsys.readouterr().out.split())
    assert "1.50x WRONG b crashed geometric mean 1.50x --quick left out 1 case(s)" in text


@pytest.mark.parametrize("other", ["overheads", "--peers torch", "--target cuda:sm_90"])
def test_what_does_not_go_with_it_is_refused(other):
    with pytest.raises(ValueError, match="--scaling times einsmith alone"):
        CliRunner().invoke(app, ["bench", "--scaling", *other.split()], catch_exceptions=False)
