"""ShiftClassifier against known probabilities, and on labels and tables as users hold them."""

import io
from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, softmax

import torch_covshift as cs
from torch_covshift.kernels import RBF, Linear
from torch_covshift.preprocessing.copies import Source
from torch_covshift.search import regression
from torch_covshift.search.classification import newton_step
from torch_covshift.search.log_odds import RankWarp
from torch_covshift.selection.sizes import Sizes


def chances(x, classes=2):
    scores = [0 * x[:, 0], 2 * x[:, 0] + 2 * np.sin(2 * x[:, 1]), -2 * x[:, 0] * x[:, 1]]
    return softmax(np.stack(scores[:classes], 1), 1)


def problem(n=120, classes=2, seed=0, m=300):
    random = np.random.default_rng(seed)
    x, target = random.normal(size=(n, 3)), random.normal([0.5, 0, 0], size=(m, 3))
    return x, (chances(x, classes).cumsum(1) < random.random((n, 1))).sum(1), target


def divergence(truth, found):
    return np.mean(np.sum(truth * np.log(truth / found), 1))


def plain(**options):
    """A model that fits quickly, as it has no kernel to learn."""
    return cs.ShiftClassifier(RBF(2.0).requires_grad_(False), **options)


@cache
def fitted(classes=2):
    x, y, target = problem(400, classes, m=1000)
    return cs.ShiftClassifier().fit(x, y, target), target


@pytest.mark.parametrize("classes", [2, 3])
def test_probabilities_sets_shares_and_report_agree_with_the_truth(classes):
    model, target = fitted(classes)
    truth, found, report = chances(target, classes), model.predict_proba(target), model.report
    np.testing.assert_allclose(found.sum(1), 1)
    assert divergence(truth, found) < 0.04 * classes
    assert (model.predict(target) == found.argmax(1)).all()
    for coverage in (0.7, 0.9):
        assert (model.prediction_sets(target, coverage) * truth).sum(1).mean() == pytest.approx(coverage, abs=0.05)
    assert report.target_log_loss == pytest.approx(-(truth * np.log(found)).sum(1).mean(), abs=0.1)
    assert report.target_accuracy == pytest.approx(truth[np.arange(1000), found.argmax(1)].mean(), abs=0.06)
    assert report.columns[-1].effect < 0.04 < report.columns[1].effect
    assert f"{classes} classes" in str(report) and "log loss" in str(report)
    shares = model.target_mean()
    assert (np.abs(shares.value - truth.mean(0)) < 3 * shares.standard_error).all()
    assert shares.value.sum() == pytest.approx(1) and (shares.standard_error < 0.05).all()
    assert model.held_out_predictions.shape == (400, classes)


@pytest.mark.parametrize(("n", "levels", "shares"), [(60, 2, [0.5, 0.5]), (300, 100, [0.6, 0.25, 0.1, 0.05])])
def test_labels_that_are_pure_noise_give_the_base_rates_and_an_honest_report(n, levels, shares):
    random = np.random.default_rng(1)
    table = pd.DataFrame(random.normal(size=(n + 500, 6))).assign(
        shop=random.integers(levels, size=n + 500).astype(str)
    )
    y = random.choice(len(shares), n, p=shares)
    model, seen = cs.ShiftClassifier().fit(table[:n], y, table[n:]), np.bincount(y) / n
    assert divergence(seen, model.predict_proba(table[n:])) < 1 / n**0.8
    assert model.report.source_log_loss > -seen @ np.log(seen) - 1 / n
    assert (model.prediction_sets(table[n:]) @ shares).mean() > 0.86


def test_many_rows_are_fitted_in_patches(monkeypatch):
    monkeypatch.setattr(regression, "sizes_for", lambda device: Sizes(leave_one_out_rows=200, patch_rows=150))
    x, y, target = problem(400, 3)
    model = cs.ShiftClassifier().fit(x, y, target)
    assert "Patches" in model.report.solver
    assert divergence(chances(target, 3), model.predict_proba(target)) < 0.12
    np.testing.assert_allclose(model.predict_proba(target[:1]), model.predict_proba(target)[:1], atol=1e-6)


def test_a_users_rows_are_held_out_together():
    random = np.random.default_rng(0)
    units = np.arange(160) // 4
    x, y = random.normal(size=(40, 4))[units] + 0.02 * random.normal(size=(160, 4)), random.integers(2, size=40)[units]
    for model in cs.ShiftClassifier().fit(x, y, groups=units), plain().fit(x, y, random.normal(size=(100, 4))):
        assert model.report.source_log_loss > 0.55
        assert np.abs(model.predict_proba(random.normal(size=(100, 4))) - 0.5).mean() < 0.2


def test_separable_classes_and_a_table_of_categories_alone():
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.choice(list("abc"), (200, 3)), columns=list("uvw"))
    y = (table.u == "a") ^ (table.v == "b")
    model = cs.ShiftClassifier().fit(table[:120], y[:120], table[120:])
    assert (model.predict(table[120:]) == y[120:]).all()
    assert model.predict_proba(table[120:]).max(1).min() > 0.8
    assert model.prediction_sets(table[120:])[np.arange(80), y[120:].astype(int)].mean() > 0.8


def test_many_classes_of_which_one_has_two_rows():
    random = np.random.default_rng(0)
    y, centres = np.r_[np.arange(240) % 24, 24, 24], 3 * random.normal(size=(25, 4))
    x, query = (centres[y] + 0.5 * random.normal(size=(242, 4)) for _ in range(2))
    model = cs.ShiftClassifier().fit(x, y, query)
    found = model.predict_proba(query)
    assert (found.argmax(1) == y).mean() > 0.9 and found[-2:, 24].min() > 0.05
    assert model.prediction_sets(query)[np.arange(242), y].mean() > 0.84


@pytest.mark.parametrize(
    "held",
    [
        lambda y: np.array(["no", "yes"])[y].tolist(),
        lambda y: y > 0,
        lambda y: pd.Series(pd.Categorical.from_codes(y, ["a", "b", "unused"])),
        lambda y: pd.Series(5 * y - 1, dtype="Int64"),
    ],
)
def test_labels_of_any_type_come_back_as_they_were_also_from_a_file(held):
    x, y, target = problem(40)
    buffer, model = io.BytesIO(), plain()
    torch.save(plain().fit(x, held(y)).state_dict(), buffer)
    model.load_state_dict(torch.load(io.BytesIO(buffer.getvalue()), weights_only=True))
    assert model.classes.tolist() == list(held(np.arange(2)))
    assert model.predict(target).tolist() == list(held(plain().fit(x, y).predict(target)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": ["a"] * 40}, "only one class"),
        ({"y": [0, 1] * 20, "weights": [0, 1] * 20}, "only one class"),
        ({"y": np.linspace(0, 1, 40)}, "continuous"),
        ({"y": ["a", None] * 20}, "row 1 is missing"),
        ({"y": [0, 1] * 10}, "20 rows"),
        ({"y": np.ones((40, 2))}, "one class label per row"),
        ({"weights": [-1] * 40}, "weights"),
        ({"x_target": np.full((5, 3), np.inf)}, "x_target"),
    ],
)
def test_bad_input_is_refused_and_leaves_the_earlier_fit(change, message):
    model, (x, y, _) = fitted()[0], problem(40)
    state = model.state
    with pytest.raises(ValueError, match=message):
        model.fit(**{"x": x, "y": y} | change)
    assert model.state is state


def test_weights_are_copies_and_weight_zero_is_no_row():
    x, y, target = problem(80)
    counts = np.arange(80) % 4
    y[0] = 9  # its only row has no weight
    weighted = plain(weighting="none").fit(x, y, weights=counts / 7)
    copied = plain(weighting="none").fit(x.repeat(counts, 0), y.repeat(counts))
    assert weighted.classes.tolist() == [0, 1] and weighted.held_out_predictions[::4].isnan().all()
    np.testing.assert_allclose(weighted.predict_proba(target), copied.predict_proba(target), atol=1e-5)


def test_survey_weights_undo_an_oversampled_class():
    x, y = np.random.default_rng(0).normal(size=(200, 2)), np.arange(200) % 2
    assert plain().fit(x, y, weights=9 - 8 * y).predict_proba(x)[:, 1].mean() == pytest.approx(0.1, abs=0.02)


def test_units_column_order_autocast_aliasing_and_global_generators_change_nothing():
    x, y, target = (pd.DataFrame(part) for part in problem(50, m=50))
    state, expected = torch.get_rng_state(), cs.ShiftClassifier().fit(x, y, target).predict_proba(target)
    x, target = (part * [1e-6, 1, 1e6] + [0, 1.7e6, 0] for part in (x, target))
    with torch.autocast("cpu"), torch.inference_mode():
        model = cs.ShiftClassifier().fit(x, y, target[[2, 0, 1]])
    x[:] = 0
    np.testing.assert_allclose(model.predict_proba(target[[1, 2, 0]]), expected, atol=2e-3)
    assert torch.equal(state, torch.get_rng_state())


def test_shapes_and_gradients():
    model, target = fitted(3)
    rows = torch.tensor(np.r_[target[:2], problem(400, 3)[0][:1], [[7.0, 0, 0]]])
    assert model.predict_proba(target[:0]).shape == model.prediction_sets(target[:0]).shape == (0, 3)
    assert model.predict(target[:0]).shape == (0,) and model.predict(rows[:1]).shape == (1,)
    assert model.predict_proba(rows.float()).dtype == torch.float32
    assert torch.autograd.gradcheck(model, (rows + 1e-3).requires_grad_())
    assert torch.autograd.grad(model(rows.requires_grad_())[:, 0].sum(), rows)[0].isfinite().all()


@pytest.mark.parametrize("move", [[50, 0, 0, 0], [0, 0, 0, 1]], ids=["far", "a new flag"])
def test_without_overlap_nothing_pretends(move):
    x, y, target = problem()
    x, target = np.pad(x, [(0, 0), (0, 1)]), np.pad(target, [(0, 0), (0, 1)]) + move
    with pytest.warns(cs.OverlapWarning):
        model = cs.ShiftClassifier(Linear()).fit(x, y, target)
    assert model.prediction_sets(target).all() and not model.supported(target).any()
    assert model.predict_proba(target).max() < 0.8
    assert "unknown on the target" in str(model.report)
    with pytest.warns(cs.OverlapWarning):
        assert not model.target_mean().known


@pytest.mark.parametrize(
    "options",
    [
        {"weighting": "none"},
        {"weighting": "truncated", "ratio": lambda rows: (0.5 * rows[:, 0] - 0.125).exp()},
        {"weighting": "doubly_robust"},
        {"solver": cs.solvers.Nystrom(40), "ratio": cs.ratios.ULSIF()},
        {"solver": cs.solvers.RandomFeatures(100)},
    ],
    ids=lambda options: str(next(iter(options.values()))),
)
def test_a_users_kernel_solver_ratio_and_weighting(options):
    x, y, target = problem(200)
    model = cs.ShiftClassifier(RBF(), **options).fit(x, y, target)
    assert divergence(chances(target), model.predict_proba(target)) < 0.12
    assert model.report.weighting.asked == options.get("weighting", "auto")
    assert model.report.approximate == ("solver" in options)


def test_a_linear_kernel_comes_near_logistic_regression():
    random = np.random.default_rng(0)
    x = random.normal(size=(900, 2))
    y = random.random(900) < expit(x @ [2, -1] - 1)
    expected = cs.KernelLogistic(Linear(), 1e-6).fit(x, y).predict_proba(x)
    found = cs.ShiftClassifier(Linear().requires_grad_(False)).fit(x, y).predict_proba(x)
    np.testing.assert_allclose(found, expected, atol=0.025)


def test_the_regressor_keeps_binary_labels_in_range_and_points_here():
    x, y, target = problem()
    model = cs.ShiftRegressor(Linear()).fit(x, y, target)
    predictions = model.predict(3 * target)
    assert predictions.min() == 0 and predictions.max() == 1
    assert "ShiftClassifier" in str(model.report)


@given(st.integers(0, 1000), st.integers(2, 5))
def test_a_newton_step_has_the_gradient_of_the_log_loss(seed, classes):
    random = np.random.default_rng(seed)
    scores = torch.tensor(4 * random.normal(size=(12, classes)))
    scores = (scores - scores.mean(1, keepdim=True)).requires_grad_()
    y, weights = torch.tensor(random.integers(classes, size=12)), torch.tensor(random.random(12) + 0.1)
    (expected,) = torch.autograd.grad(weights @ torch.nn.functional.cross_entropy(scores, y, reduction="none"), scores)
    rows = torch.arange(12)
    source = Source(rows[:, None], torch.eye(classes).double()[y], weights, rows, rows, rows)
    stepped = newton_step(source, scores.detach().log_softmax(1))
    found = stepped.weights[:, None] * (scores.detach() - stepped.y)
    torch.testing.assert_close(found / found.norm(), expected / expected.norm())


def test_ranks_undo_skew_and_stay_flat_beyond_the_range():
    even = torch.linspace(0, 1, 161, dtype=torch.float64)
    x = torch.stack([(9 * even).exp(), (even > 0.98).double(), 0 * even], 1)
    ranks = RankWarp(x)
    torch.testing.assert_close(ranks(x)[:, 0], (even - 0.5) / even.std(), atol=0.05, rtol=0)
    assert ranks(x)[:, 1].std(correction=0) == pytest.approx(1) and not ranks(x + 1)[:, 2].any()
    torch.testing.assert_close(ranks(x[-1:] + 100), ranks(x[-1:]))
