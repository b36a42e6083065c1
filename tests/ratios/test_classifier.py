import copy

import numpy as np
import pytest
import torch
from scipy.stats import multivariate_normal
from sklearn.linear_model import LogisticRegression
from torch import nn

import torch_covshift as cs
from torch_covshift.ratios import Classifier, classifier
from torch_covshift.ratios.logistic import Block, Posterior, calibrate, refit


def gaussian_shift(mean, covariance, n=1000, m=2000, seed=0):
    random = np.random.default_rng(seed)
    p, q = multivariate_normal(np.zeros(len(mean))), multivariate_normal(mean, covariance)
    source = p.rvs(n, random)
    return source, q.rvs(m, random), np.exp(q.logpdf(source) - p.logpdf(source))


def share_of_error_left(found, truth):
    return np.abs(found - truth).mean() / np.abs(1 - truth).mean()


@pytest.mark.parametrize(
    ("mean", "covariance"),
    [([0, 0, 0], 0.6), ([0, 0, 0], [[1, 0.7, 0], [0.7, 1, 0], [0, 0, 1]]), ([0.15] * 20, 1)],
    ids=["spread", "correlation", "thin"],
)
def test_gaussian_shifts(mean, covariance):
    source, target, truth = gaussian_shift(mean, covariance)
    assert share_of_error_left(Classifier().fit(source=source, target=target)(source), truth) < 0.35


@pytest.mark.parametrize(
    "tilt", [lambda x: np.sin(3 * x[:, 0]), lambda x: np.sin(2 * x[:, 0]) * np.sin(2 * x[:, 1])], ids=["wave", "checks"]
)
def test_shifts_that_leave_low_moments_alone(tilt):
    random = np.random.default_rng(0)
    source, pool = random.normal(size=(2000, 2)), random.normal(size=(4000, 2))
    target = pool[2 * random.random(4000) < 1 + 0.9 * tilt(pool)]
    assert share_of_error_left(Classifier().fit(source=source, target=target)(source), 1 + 0.9 * tilt(source)) < 0.5


def test_a_feature_with_a_very_long_tail():
    source, target, truth = gaussian_shift([0.8, 0], 1)
    ratio = Classifier().fit(source=np.exp(3 * source), target=np.exp(3 * target))
    assert share_of_error_left(ratio(np.exp(3 * source)), truth) < 0.25


def test_rows_beyond_the_tuning_sample_are_used(monkeypatch):
    monkeypatch.setattr(classifier, "_TUNING_ROWS", 300)
    source, target, truth = gaussian_shift([0.5, 0], 1, 20_000, 8_000)
    assert share_of_error_left(Classifier().fit(source=source, target=target)(source), truth) < 0.08


@pytest.mark.parametrize("sizes", [(1, 1), (2, 5), (30, 1)])
def test_a_few_rows_give_moderate_ratios(sizes):
    random = np.random.default_rng(0)
    source, target = (random.normal(size=(size, 3)) for size in sizes)
    found = Classifier().fit(source=source, target=target, check_overlap=False)(source)
    assert ((found > 0.2) & (found < 5)).all()


def test_newton_and_leave_one_out_match_scikit_learn(device):
    random = np.random.default_rng(0)
    x = np.c_[np.ones(200), random.normal(size=(200, 8))]
    y, w = (random.logistic(size=200) < x[:, 1]).astype(float), random.uniform(0.5, 1.5, 200)

    def reference(rows):
        return LogisticRegression(C=2, fit_intercept=False, tol=1e-10).fit(x[rows], y[rows], w[rows]).coef_[0]

    block = Block(*(torch.tensor(part, device=device) for part in (x, y, w)))
    zeros = torch.zeros_like(block.columns[0])
    posterior = Posterior(zeros.long(), zeros, zeros + 2, zeros, 0.0)
    for _ in range(3):
        posterior = refit(lambda: zip(*(part.split(64) for part in block)), posterior, 0.0)
    np.testing.assert_allclose(posterior.mean.cpu(), reference(slice(None)), atol=1e-5)
    exact = np.array([x[row] @ reference(np.arange(200) != row) for row in range(20)])
    error = np.abs(posterior.left_out(block)[:20].cpu().numpy() - exact)
    assert error.max() < 0.05 * np.abs(x[:20] @ reference(slice(None)) - exact).max()


def test_calibration_undoes_overconfidence_and_class_sizes():
    random = np.random.default_rng(0)
    source, target = (torch.tensor(random.normal(mean, 1, size)) for mean, size in ((0, 20_000), (1, 5_000)))
    scores = 4 * torch.cat([source, target]) + 8  # the log ratio is x - 1/2
    slope, intercept = calibrate(scores, torch.ones_like(source), torch.ones_like(target), steepest=2)
    assert (slope, intercept) == pytest.approx((0.25, -2.5), rel=0.05)


def test_source_rows_get_held_out_values():
    source, target, _ = gaussian_shift([0.3] * 10, 1, 300, 300)
    ratio = Classifier().fit(source=source, target=target)
    # The fit to all rows has seen that these are source rows, and so rates every one lower.
    assert (ratio(source) > ratio(source * (1 + 1e-12))).all()


def test_a_network_that_could_memorise_is_cross_fitted_and_left_alone():
    source, target = np.random.default_rng(0).normal(size=(2, 150, 30))
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        network = nn.Sequential(nn.Linear(30, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 1))
    before = copy.deepcopy(network.state_dict())
    found = Classifier(network).fit(source=source, target=target)(source)
    assert abs(found.mean() - 1) < 0.1
    assert found.std() < 0.3
    torch.testing.assert_close(network.state_dict(), before)


def test_estimated_weights_restore_conformal_coverage():
    random, covered = np.random.default_rng(0), []
    for seed in range(5):
        source, target, _ = gaussian_shift([1, 0, 0], 1, seed=seed)
        noise, new_noise = (np.exp(rows[:, 0] / 2) * random.normal(size=len(rows)) for rows in (source, target))
        ratio = Classifier().fit(source=source, target=target)
        weighted, plain = (ratio(source), ratio(target)), (np.ones(1000), np.ones(2000))
        covered.append([np.mean(abs(new_noise) <= cs.conformal_radius(noise, *pair)) for pair in (weighted, plain)])
    weighted, plain = np.mean(covered, 0)
    assert plain < 0.8 < 0.88 < weighted < 0.93


def wide_shift(kind, rows=1000, width=400):
    """Normal rows with falling variances along random axes, or with equal ones, and the true ratio at the source."""
    random = np.random.default_rng(0)
    source, target = random.normal(size=(2, rows, width))
    mean = {"one": 0.8 * (np.arange(width) == 17), "thin": np.full(width, 1.2 / width**0.5)}.get(kind, np.zeros(width))
    mean[:3] += 0.5 * (kind == "leading")
    spread = 0.97 if kind == "spread" else 1
    logs = (source**2 - ((source - mean) / spread) ** 2).sum(1) / 2 - width * np.log(spread)
    target = mean + spread * target
    if kind == "leading":
        mixing = np.linalg.qr(random.normal(size=(width, width)))[0] / np.arange(1, width + 1)[:, None] ** 0.5
        source, target = source @ mixing, target @ mixing
    return source, target, np.exp(logs)


@pytest.mark.parametrize(("kind", "most"), [("one", 0.25), ("thin", 0.8), ("leading", 0.4), ("spread", 0.25)])
def test_each_kind_of_shift_is_found_among_hundreds_of_features(kind, most, device):
    source, target, truth = (torch.tensor(part, device=device) for part in wide_shift(kind))
    ratio, loaded = Classifier().fit(source=source, target=target), Classifier()
    loaded.load_state_dict(ratio.state_dict())
    for rows in (source, source * (1 + 1e-12)):
        assert share_of_error_left(loaded(rows).cpu().numpy(), truth.cpu().numpy()) < most


@pytest.mark.parametrize("sizes", [(100, 100), (1, 2), (500, 30)])
def test_thousands_of_features_invent_no_shift(sizes):
    source, target = (np.random.default_rng(side).normal(size=(size, 3000)) for side, size in enumerate(sizes))
    ratio = Classifier().fit(source=source, target=target, check_overlap=False)
    assert np.abs(np.log(ratio(np.r_[source, target]))).max() < 0.5
