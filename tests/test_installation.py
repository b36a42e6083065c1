"""The package as users get it: built from a git URL, installed from the wheel, and run elsewhere with no compiler."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PROGRAM = """
import sys

sys.modules.update(dict.fromkeys(["matplotlib", "polars", "sklearn"]))  # none is a requirement

import numpy as np, pandas as pd, torch, torch_covshift as cs

assert cs.__file__.startswith(sys.argv[1]), cs.__file__
random = np.random.default_rng(0)
size, shop = random.normal(size=200), random.choice(["north", "south", "west"], 200)
day = pd.Timestamp("2020-01-01") + pd.to_timedelta(random.integers(900, size=200), "D")
table = pd.DataFrame({"size": size, "shop": shop, "day": day, "stock": np.where(size > 1, np.nan, random.random(200))})
y = size + 2 * (shop == "south")
source, target = table[:120], table[120:]
assert np.abs(cs.ShiftRegressor().fit(source, y[:120], target).predict(target) - y[120:]).mean() < 0.2
labels = np.where(y > 0.7, "high", "low")
assert (cs.ShiftClassifier().fit(source, labels[:120], target).predict(target) == labels[120:]).mean() > 0.85

x = torch.rand(800, 2)  # enough for a compiled loop
operator = cs.kernel_operator(cs.kernels.RBF(), x)
assert operator.backend == "fused" and torch.allclose(operator @ x[:, 0], cs.kernels.RBF()(x) @ x[:, 0], rtol=1e-4)
"""


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.skipif(shutil.which("git") is None, reason="needs git")
def test_both_one_call_models_fit_a_raw_table(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "torch_covshift", source / "torch_covshift", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    # Neither the caller's repository nor their settings may reach the one that is made here.
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("GIT_", "PYTHONPATH"))}
    environment["GIT_CONFIG_GLOBAL"] = os.devnull
    for step in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m."],
    ):
        run("git", *step, cwd=source, env=environment)
    pip, offline = [sys.executable, "-m", "pip"], ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]
    run(*pip, "wheel", *offline, f"git+{source.as_uri()}", cwd=tmp_path, env=environment)
    run(*pip, "install", *offline, "--target", site, *tmp_path.glob("*.whl"), env=environment)
    shutil.rmtree(source)
    bare = {"PYTHONPATH": str(site), "PATH": str(tmp_path), "CC": "missing", "CXX": "missing"}
    run(sys.executable, "-W", "error::RuntimeWarning", "-c", PROGRAM, site, cwd=tmp_path, env=environment | bare)
