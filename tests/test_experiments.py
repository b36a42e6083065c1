import experiments
import numpy as np
import pytest
import torch
from studies import instances, large_n, weighting
from studies.exponents import fit_exponent
from studies.sweeps import Sweep

from tests import reference


def test_quick_mode_draws_every_figure_and_redraws_without_simulating(tmp_path, device, monkeypatch):
    arguments = ["--quick", "--device", str(device), "--output", str(tmp_path)]
    experiments.main(arguments)
    table = (tmp_path / "quick/exponents.md").read_text(encoding="utf-8").splitlines()
    figures = {path.stem for path in tmp_path.glob("quick/*.png")}
    assert figures == {"tradeoff", "rates", "ball", "spread", "weighted_rates", "large_n"}
    assert np.isfinite([float(line.split("|")[4]) for line in table[2:]]).all()
    monkeypatch.setattr(large_n, "trial", None)
    experiments.main(["large_n", "--redraw", *arguments])
    assert (tmp_path / "quick/exponents.md").read_text(encoding="utf-8").splitlines()[2:] == table[-3:]


@pytest.mark.parametrize("arguments", [["speed"], ["--device", "abacus"]])
def test_refuses_unknown_names(arguments, capsys):
    with pytest.raises(SystemExit):
        experiments.main(arguments)
    assert arguments[-1] in capsys.readouterr().err


def test_exponent_and_its_standard_error():
    values = np.array([1.0, 10.0])
    results = values**-0.5 * np.random.default_rng(0).normal(1, 0.1, (400, 2))
    found = fit_exponent("error", Sweep("n", values, {"error": results}), "error", -0.5)
    assert found.fitted == pytest.approx(-0.5, abs=0.01)
    assert found.standard_error == pytest.approx(0.1 * (2 / 400) ** 0.5 / np.log(10), rel=0.1)


def test_the_change_of_variables_gives_the_exact_matern_fit():
    x, y = large_n.SHIFT.labelled(instances.rough_wave, 400)
    query, matern = large_n.SHIFT.target(50), reference.matern(0.5, large_n.LENGTHSCALE)
    expected = reference.ridge(lambda a, b: large_n.SCALE * matern(a, b), x, y, query, 1e-3, intercept=False)
    assert reference.relative_error(large_n.exact_fit(x, y, 1e-3)(query), expected) < 1e-8


def test_the_waves_are_orthonormal_and_the_rough_wave_has_unit_norm():
    grid = (torch.arange(10_000.0).double()[:, None] + 0.5) / 10_000
    features = weighting.waves(torch.special.ndtri(grid), 9)
    assert torch.allclose(features.T @ features / len(grid), torch.eye(9).double(), atol=1e-9)
    assert float((instances.rough_wave(grid).diff() * len(grid)).square().mean()) == pytest.approx(1, rel=2e-3)
