"""The demo and the benchmarks keep working, at sizes too small to time."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[1] / "scripts"


def run(script, *arguments):
    command, environment = (
        [sys.executable, SCRIPTS / script, *arguments],
        os.environ | {"PYTHONPATH": str(SCRIPTS.parent)},
    )
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_the_demo_reports_both_exact_fits_and_draws(tmp_path):
    output = run("demo.py", "--rows", "1600", "--picture", tmp_path / "demo.png")
    for line in output.splitlines()[-2:]:
        *_, iterations, _, residual, error = line.split()
        assert int(iterations) > 0 and float(residual) <= 1e-4 and float(error) < 30
    assert (tmp_path / "demo.png").stat().st_size > 10_000


def table(script, part, scale):
    """The script's one table, as a dict for each row."""
    names, _, *rows = (
        line.strip("| ").split(" | ") for line in run(script, part, "--scale", scale).strip().splitlines()
    )
    return [dict(zip(names, row, strict=True)) for row in rows]


def test_the_large_fits_of_the_benchmark_converge():
    rows = table("benchmark_exact.py", "large", "0.02")
    assert [(row["rows"], row["kernel"]) for row in rows[:2]] == [("200", "RBF"), ("2,000", "RBF")]
    assert all(float(row["residual"]) <= 1e-4 and 0 < float(row["peak GiB"]) < 2 for row in rows)
    assert all(int(row["iterations"]) > 0 for row in rows[1:])


def test_with_more_centres_than_rows_the_benchmark_finds_the_exact_error():
    rows = table("benchmark_approximate.py", "centers", "0.02")
    assert len(rows) == 5
    for row in rows:
        assert [float(row[rule]) for rule in ("uniform", "weighted", "pivoted")] == pytest.approx([1] * 3, abs=0.01)


def test_the_benchmark_of_variances_agrees_with_its_references():
    for part in ("error", "cost", "approximate", "certified"):
        assert all(float(row["within 5%"]) == 1 for row in table("benchmark_variance.py", part, "0.02"))


def test_the_benchmark_of_certified_fits_compares_with_the_full_solve():
    for row in table("benchmark_certified.py", "flights", "0.01"):
        assert max(float(row[name]) for name in ("distance", "far", "outlying")) < 1e-3


def last_row(*arguments):
    return run(*arguments).strip().splitlines()[-1].strip("| ").split(" | ")


def test_the_benchmark_of_classes_compares_with_catboost():
    pytest.importorskip("catboost")
    loss, *_, covered, _ = map(float, last_row("benchmark_classes.py", "Chilean vote", "--rows", "150")[3:])
    assert loss < 1.1 and covered > 0.8


def test_the_benchmark_of_the_mean_undoes_the_tilt():
    source, _, ours, *_ = last_row("benchmark_mean.py", "diamond prices", "--draws", "2")[1:]
    assert float(ours.replace(",", "")) < float(source.replace(",", "")) / 3


def test_the_lalonde_example_has_the_experiments_effect():
    lines = run("example_lalonde.py", "--quick").splitlines()
    assert "1,794 (" in lines[1] and len(lines) == 7
