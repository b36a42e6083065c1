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
        *_, iterations, residual, error = line.split()
        assert int(iterations) > 0 and float(residual) <= 1e-4 and float(error) < 30
    assert (tmp_path / "demo.png").stat().st_size > 10_000


@pytest.mark.parametrize(
    ("script", "part", "rows"), [("benchmark_exact.py", "large", 4), ("benchmark_approximate.py", "centers", 5)]
)
def test_benchmarks_print_their_tables(script, part, rows):
    assert len(run(script, part, "--scale", "0.02").strip().splitlines()) == rows + 2
