import os
import subprocess
import sys
import time
from functools import partial

import benchmark_gpu
import pytest


def test_the_small_run_fills_every_row(tmp_path):
    pytest.importorskip("triton")
    command = [sys.executable, benchmark_gpu.__file__, "--small"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    assert "failed" not in output and "stopped" not in output, output
    rows = [line.strip("| ").split(" | ") for line in output.splitlines() if line.startswith("|")]
    errors = [float(cells[5]) for cells in rows if cells[0] in ("keops", "triton", "tiled")]
    assert len(errors) == 9 and max(errors) < 3e-6
    fits = {cells[0]: cells for cells in rows}
    assert {"Nystrom(100)", "RandomFeatures(100)"} < set(fits)
    assert float(fits["exact, Matern 3/2"][5]) < 0.2
    assert all(0 < float(fits[name][4].split()[-1]) < 0.5 for name in ("variances", "head", "one call"))
    for name in ("exact, auto", "exact, triton", "exact, float64"):
        assert float(fits[name][4]) < 1.1e-4
        assert float(fits[name][5]) == pytest.approx(float(fits["GPyTorch with KeOps"][5]), rel=0.02)


@pytest.mark.parametrize(
    ("job", "seconds", "report"),
    [
        (partial(int, "x"), 300, "failed: ValueError"),
        (partial(os._exit, 3), 300, "failed: exit code 3"),
        (partial(time.sleep, 600), 0.1, "stopped after"),
    ],
)
def test_a_failing_job_is_reported_and_does_not_stop_the_run(job, seconds, report, capsys):
    benchmark_gpu.run("job", job, seconds)
    assert f"| job | {report}" in capsys.readouterr().out
