"""uLSIF, KLIEP and KMM against their definitions, solved with NumPy and SciPy."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize
from scipy.stats import norm

from tests import reference
from torch_covshift.ratios import KLIEP, KMM, ULSIF
from torch_covshift.ratios.expansion import Folded
from torch_covshift.ratios.kliep import mixture_shares
from torch_covshift.ratios.kmm import match_means


def samples(n=120, m=90, seed=0):
    random = np.random.default_rng(seed)
    return random.normal(size=(n, 2)), random.normal(0.5, 0.8, size=(m, 2))


def gaussians(ratio, source, target, lengthscale):
    """The constant and the basis functions of a fit, at both samples."""
    pooled = np.r_[source, target]
    centers = reference.array(ratio.state.function.basis.centers) * pooled.std(0) + ratio.state.units.centre.numpy()
    kernel = reference.rbf(lengthscale * pooled.std(0))
    return (np.c_[np.ones(len(rows)), kernel(rows, centers)] for rows in (source, target))


@pytest.mark.parametrize("alpha", [0, 0.3])
def test_ulsif_solves_its_normal_equations(alpha):
    source, target = samples()
    ratio = ULSIF(alpha, lengthscale=1.2, penalty=0.01, num_centers=20).fit(source=source, target=target)
    a, b = gaussians(ratio, source, target, 1.2)
    matrix = (1 - alpha) * a.T @ a / len(a) + alpha * b.T @ b / len(b) + np.diag([0] + [0.01] * 20)
    np.testing.assert_allclose(ratio(target), np.maximum(0, b @ np.linalg.solve(matrix, b.mean(0))), atol=1e-8)


def test_rulsif_estimates_the_relative_ratio():
    random, query = np.random.default_rng(0), np.linspace(-1.5, 2.5, 9)
    ratio = ULSIF(alpha=0.5).fit(source=random.normal(size=4000), target=random.normal(1, 1, 4000))
    p, q = norm.pdf(query), norm.pdf(query, 1)
    np.testing.assert_allclose(ratio(query), 2 * q / (p + q), atol=0.08)
    assert ratio(np.linspace(-9, 9, 200)).max() <= 2


@pytest.mark.parametrize("kind", [ULSIF, KLIEP])
def test_source_values_are_held_out(kind):
    source, target = samples()
    ratio = kind(lengthscale=0.4).fit(source=source, target=target)
    assert ratio(source).mean() > 1.01 * ratio(source * (1 + 1e-12)).mean()


def test_a_fold_takes_no_part_in_its_own_moments():
    columns, fold = np.c_[np.ones(30), np.random.default_rng(0).normal(size=(30, 3))], np.arange(30) % 6
    counts = np.arange(30) % 4 + 1
    folded = Folded(torch.tensor(columns), torch.tensor(fold), torch.tensor(counts / 7))
    for number, rows in ((2, columns.repeat(counts * (fold != 2), 0)), (5, columns.repeat(counts, 0))):
        np.testing.assert_allclose(folded.moments()[number], rows.mean(0))
        np.testing.assert_allclose(folded.moments(second=True)[number], rows.T @ rows / len(rows))


def test_kliep_reaches_the_constrained_maximum():
    source, target = samples()
    ratio = KLIEP(lengthscale=0.8, num_centers=15).fit(source=source, target=target)
    a, b = gaussians(ratio, source, target, 0.8)
    best = minimize(
        lambda c: -np.log(b @ c).mean(),
        np.full(16, 0.1),
        method="SLSQP",
        bounds=[(1e-12, None)] * 16,
        constraints={"type": "eq", "fun": lambda c: a.mean(0) @ c - 1},
        tol=1e-12,
    )
    assert np.log(ratio(target)).mean() == pytest.approx(-best.fun, abs=1e-4)
    assert ratio(source * (1 + 1e-12)).mean() == pytest.approx(1)


@given(st.integers(0, 1000), st.floats(0.1, 8))
def test_mixture_shares_meet_the_optimality_conditions(seed, roughness):
    densities = np.exp(roughness * np.random.default_rng(seed).normal(size=(60, 12)))
    weights = np.linspace(0.1, 3, 60)
    shares = mixture_shares(torch.tensor(densities), torch.tensor(weights), torch.full((12,), 1 / 12).double()).numpy()
    assert shares.min() >= 0
    assert shares.sum() == pytest.approx(1)
    assert np.average(densities / (densities @ shares)[:, None], 0, weights).max() < 1 + 1e-3


def test_kmm_solves_the_quadratic_programme():
    source, target = samples(40, 60)
    weights = KMM(2, lengthscale=2, penalty=1e-3).fit(source=source, target=target)(source)
    kernel = reference.rbf(2 * np.r_[source, target].std(0))
    matrix, linear = kernel(source, source) / 40 + 1e-3 * np.eye(40), kernel(source, target).mean(1)
    best = minimize(
        lambda w: (w @ matrix @ w / 2 - linear @ w, matrix @ w - linear),
        np.ones(40),
        jac=True,
        method="SLSQP",
        bounds=[(0, 2)] * 40,
        constraints={"type": "eq", "fun": lambda w: w.mean() - 1},
        options={"maxiter": 1000, "ftol": 1e-14},
    )
    assert (weights.min(), weights.max()) == (0, 2)
    np.testing.assert_allclose(weights, best.x, atol=2e-3)


@given(st.integers(0, 1000), st.floats(0, 3), st.floats(1.1, 50), st.sampled_from([1e-6, 1e-3, 1.0]))
def test_matched_weights_have_mean_one_however_far_the_goal(seed, distance, bound, penalty):
    random = np.random.default_rng(seed)
    columns, goal = np.c_[np.ones(80), random.normal(size=(80, 6)) / 3], np.r_[1, distance * random.normal(size=6) / 3]
    mass = random.uniform(0.1, 3, 80)
    coefficients = match_means(*map(torch.tensor, (columns, mass, goal)), penalty, bound).numpy()
    assert np.average(np.clip(columns @ coefficients, 0, bound), weights=mass) == pytest.approx(1, abs=1e-6)
