"""ShiftRegressor on rows that are not independent and equal: copies, panels and survey weights."""

import benchmark_panels
import numpy as np
import panels
import pytest
from sklearn.linear_model import Ridge

import torch_covshift as cs


def rows(count, seed):
    random = np.random.default_rng(seed)
    x = random.normal(size=(count, 4))
    return x, np.sin(2 * x[:, 0]) + x[:, 1] + random.normal(0, 0.6, count)


def panel(units, seed):
    """Five years of each unit, whose features and whose own effect hardly change."""
    random = np.random.default_rng(seed)
    groups = np.repeat(np.arange(units), 5)
    x, y = rows(units, seed)
    return x[groups] + random.normal(0, 0.05, (len(groups), 4)), y[groups] + random.normal(0, 0.1, len(groups)), groups


def honesty(model, x, y):
    """The shares of intervals that are finite and that cover, and the reported error over the real one."""
    low, high = model.interval(x)
    error = np.sqrt(np.mean((model.predict(x) - y) ** 2))
    return np.isfinite(high).mean(), np.mean((low <= y) & (y <= high)), model.report.target_error / error


def assert_honest(models, x, y):
    """Of one model, or on average over a list of them."""
    finite, covered, error = np.mean(
        [honesty(each, x, y) for each in (models if isinstance(models, list) else [models])], 0
    )
    assert finite > 0.97
    assert 0.83 < covered < 0.97
    assert 0.75 < error < 1.35


X, Y = rows(200, 0)
TARGET, LABELS = rows(1000, 1)


def test_rows_that_all_come_twice_give_the_fit_without_copies():
    once, twice = (cs.ShiftRegressor().fit(np.tile(X, (count, 1)), np.tile(Y, count)) for count in (1, 2))
    np.testing.assert_allclose(twice.interval(TARGET), once.interval(TARGET), atol=1e-8)
    np.testing.assert_allclose(twice.held_out_predictions, np.tile(once.held_out_predictions, 2), atol=1e-8)
    assert (twice.report.rows, twice.report.copies) == (400, 200)


@pytest.mark.parametrize("rounded", [False, True])
def test_copies_as_after_a_join(rounded):
    copies = np.repeat(np.arange(200), np.random.default_rng(2).integers(1, 5, 200))
    y, labels = (part.round() if rounded else part for part in (Y, LABELS))
    assert_honest(cs.ShiftRegressor().fit(X[copies], y[copies], TARGET), TARGET, labels)


def test_rows_that_are_equal_by_chance_all_count():
    random = np.random.default_rng(0)
    x = random.integers(0, 4, (600, 2))
    chance = 0.05 + 0.1 * x.sum(1)
    model = cs.ShiftRegressor().fit(x, random.random(600) < chance, x[::-1])
    assert (model.report.copies, model.report.groups) == (0, None)
    assert np.abs(model.predict(x) - chance).mean() < 0.04


def test_a_target_of_few_distinct_rows_is_no_shift():
    model = cs.ShiftRegressor().fit(X, Y, np.repeat(TARGET[:20], 50, 0))
    assert 0.3 < model.ratios.min() <= model.ratios.max() < 3
    assert_honest(model, TARGET, LABELS)


@pytest.mark.parametrize("solver", [None, cs.solvers.Nystrom(400)])
@pytest.mark.parametrize("given", [True, False])
def test_new_units_of_a_panel(given, solver):
    (x, y, groups), (target, labels, _) = panel(100, 0), panel(400, 1)
    model = cs.ShiftRegressor(solver=solver).fit(x, y, target, groups=[f"unit {g}" for g in groups] if given else None)
    assert_honest(model, target, labels)
    assert model.report.inferred_groups != given
    assert model.report.groups == 100 if given else model.report.groups <= 110


def test_groups_that_are_too_fine_are_joined():
    target, labels, _ = panel(400, 1)
    sources = [panel(100, seed) for seed in (0, 2, 3)]  # the coverage from 100 units varies by several points
    halves = np.arange(500) % 2
    models = [cs.ShiftRegressor().fit(x, y, target, groups=2 * groups + halves) for x, y, groups in sources]
    assert_honest(models, target, labels)


def test_a_target_of_the_same_units_keeps_its_narrow_intervals():
    x, y, _ = panel(100, 0)
    later = np.arange(500) % 5 == 4
    model = cs.ShiftRegressor().fit(x[~later], y[~later], x[later])
    assert model.report.groups is None
    assert_honest(model, x[later], y[later])


def test_a_real_panel():
    covered, finite, error = benchmark_panels.honesty(panels.split("county crime", 1), with_groups=True)
    assert covered > 0.82
    assert finite > 0.9
    assert 0.7 < error < 1.4


def test_held_out_predictions_equal_refits_without_the_group():
    x, y, groups = panel(12, 0)
    weights = np.random.default_rng(0).exponential(size=60) * (np.arange(60) != 7)
    weights *= 59 / weights.sum()
    model = cs.ShiftRegressor(cs.kernels.Linear(), penalty=0.1).fit(x, y, None, weights, groups)
    x = x / x[weights > 0].std(0)
    expected = np.empty(60)
    for held in groups == np.arange(12)[:, None]:
        expected[held] = Ridge(5.9).fit(x[~held], y[~held], weights[~held]).predict(x[held])
    np.testing.assert_allclose(model.held_out_predictions, np.where(weights > 0, expected, np.nan), atol=1e-8)


def test_a_weight_is_as_many_copies_in_any_order():
    counts = np.random.default_rng(0).integers(0, 4, 200)
    weighted = cs.ShiftRegressor().fit(X[::-1], Y[::-1], weights=1e6 * counts[::-1])
    repeated = cs.ShiftRegressor().fit(X.repeat(counts, 0), Y.repeat(counts))
    np.testing.assert_allclose(weighted.interval(TARGET), repeated.interval(TARGET), atol=1e-4)


def test_survey_weights_reach_the_fit_the_ratio_and_the_intervals():
    """Half the sample is of a stratum that is a tenth of the population, and that the features show only in part."""
    random = np.random.default_rng(0)

    def draw(count, share):
        rare = random.random(count) < share
        return random.normal(size=(count, 2)) + rare[:, None], 3 * rare + random.normal(0, 0.3 + rare), rare

    (x, y, rare), (target, labels, _) = draw(600, 0.5), draw(2000, 0.1)
    model = cs.ShiftRegressor().fit(x, y, target, weights=np.where(rare, 1, 9))
    assert model.predict(target).mean() == pytest.approx(labels.mean(), abs=0.1)
    assert model.ratios.log().std() < 0.2
    assert_honest(model, target, labels)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": np.zeros(200)}, "one group"),
        ({"groups": np.arange(5)}, "groups has 5 rows"),
        ({"weights": np.zeros(200)}, "weights are all zero"),
        ({"weights": np.arange(200) == 3}, "at least 2 rows"),
        ({"weights": -np.ones(200)}, "weights is negative"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        cs.ShiftRegressor().fit(X, Y, **options)
