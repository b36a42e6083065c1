"""Ordinary data on which a default could be confidently wrong: trends, far rows, skewed labels and idle columns."""

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import KFold
from sklearn.preprocessing import TargetEncoder

import torch_covshift as cs

far_target = pytest.mark.filterwarnings("ignore::torch_covshift.OverlapWarning")


def table(count, seed=0, noise=0.3):
    random = np.random.default_rng(seed)
    x = pd.DataFrame(random.normal(size=(count, 3)), columns=["a", "b", "c"])
    return x, (np.sin(2 * x.a) + x.b**2 + random.normal(0, noise, count)).to_numpy()


def coverage(model, x, y):
    low, high = model.interval(x)
    assert np.isfinite(high).mean() > 0.97
    return np.mean((low <= y) & (y <= high))


def widths(model, x):
    low, high = model.interval(x)
    return high - low


@pytest.fixture(scope="module")
def model():
    return cs.ShiftRegressor().fit(*table(300), table(300, 1)[0])


@far_target
@pytest.mark.parametrize("skew", [1, 2.5])
def test_a_trend_is_not_clamped(skew):
    random = np.random.default_rng(0)
    x = random.lognormal(0, skew, 300)
    queries = np.append(random.lognormal(0, skew, 200), max(57.5, 2 * x.max()))
    model = cs.ShiftRegressor().fit(x, 2 * x + random.normal(0, 0.1, 300), queries)
    low, high = model.interval(queries[-1:])
    assert model.predict(queries[-1:]) == pytest.approx(2 * queries[-1], rel=0.03)
    assert low < 2 * queries[-1] < high


@far_target
@pytest.mark.parametrize("target", [None, np.linspace(-10, 0, 100)])
def test_a_line_goes_on(target):
    random = np.random.default_rng(0)
    x, queries = random.uniform(0, 10, 200), np.array([5.0, 15, 20, 50, -9])
    model = cs.ShiftRegressor().fit(x, 2 * x + random.normal(0, 0.2, 200), target)
    np.testing.assert_allclose(model.predict(queries), 2 * queries, rtol=0.02)
    if target is None:
        low, high = model.interval(queries)
        assert ((low < 2 * queries) & (2 * queries < high)).all()
        assert (np.diff(high - low)[:3] > 0).all()
        assert model.supported(queries).tolist() == [True, False, False, False, False]


def test_a_trend_goes_on_beside_a_curve_but_not_for_a_mistyped_value():
    x, y = table(300, noise=0.1)
    x["d"] = x.c + np.random.default_rng(1).normal(0, 0.03, 300)
    model = cs.ShiftRegressor().fit(x, y + 2 * x.c + 2 * x.d)
    both, one = model.predict(pd.DataFrame({"a": 0.0, "b": 0.0, "c": [20.0, 0.0], "d": 20.0}))
    assert both == pytest.approx(80, rel=0.1)
    assert abs(one) < 10


def test_labels_that_pile_up_where_a_feature_ends_have_no_cap():
    x = np.repeat([1.0, 2, 3, 4], [20, 20, 20, 140])
    assert cs.ShiftRegressor().fit(x, 10 * x).predict([5.0]) == pytest.approx(50, abs=0.5)
    beside = np.column_stack([x, np.random.default_rng(0).normal(size=200)])
    assert cs.ShiftRegressor().fit(beside, 10 * x).predict([[5.0, 0.0]]) == pytest.approx(50, abs=0.5)
    assert cs.ShiftRegressor().fit(beside, (10 * x).clip(max=30)).predict([[5.0, 0.0]]) <= 30


@pytest.mark.parametrize("column", ["a", "b", "c"])
def test_far_rows_get_wide_intervals_and_no_support(model, column):
    x, y = table(300, 2)
    assert model.supported(x).mean() > 0.95
    far = x.assign(**{column: x[column] / 3 + 6})
    y = y + np.sin(2 * far.a) + far.b**2 - np.sin(2 * x.a) - x.b**2
    low, high = model.interval(far)
    assert not model.supported(far).any()
    assert np.median(high - low) > 2.5 * np.median(widths(model, x))
    assert np.mean((low <= y) & (y <= high)) > 0.85


def test_a_row_in_a_gap_of_the_source_has_no_support():
    random = np.random.default_rng(0)
    x = random.uniform(0, 3, 200) + 7 * (np.arange(200) % 2)
    model = cs.ShiftRegressor().fit(x, np.sin(3 * x) + random.normal(0, 0.1, 200))
    assert model.supported([1.5, 5.0]).tolist() == [True, False]
    assert widths(model, [5.0]) > 3 * widths(model, [1.5])


@pytest.mark.parametrize("kernel", [None, cs.kernels.RBF(), cs.kernels.RBF().requires_grad_(False)])
def test_an_indicator_that_the_source_never_sets(kernel):
    (x, y), target = table(200), table(400, 1)[0].assign(flag=np.arange(400) < 12)
    model = cs.ShiftRegressor(kernel).fit(x.assign(flag=False), y, target)
    assert np.isinf(widths(model, target)).tolist() == target.flag.tolist()
    assert not model.supported(target[target.flag]).any()
    assert model.report.share_infinite == pytest.approx(0.03)
    assert "'flag' (3.0% of the target rows)" in str(model.report)


@pytest.mark.parametrize("zeros", [0.0, 0.8])
def test_skewed_counts_keep_their_mean_and_their_floor(zeros):
    random = np.random.default_rng(0)
    x = random.normal(size=(500, 4))
    y = random.poisson(np.exp(0.7 * x[:, 0] + random.normal(size=500))) * (random.random(500) >= zeros)
    model = cs.ShiftRegressor().fit(x, y)
    assert model.predict(x).mean() == pytest.approx(y.mean(), rel=0.01)
    assert model.interval(x)[0].min() == 0


def test_cross_fitted_label_means_are_no_shift():
    random = np.random.default_rng(0)
    levels, other = random.integers(0, 12, (1000, 1)), random.normal(size=(1000, 1))
    y = random.normal(size=12)[levels[:, 0]] + other[:, 0] + random.normal(0, 0.5, 1000)
    encoder = TargetEncoder(target_type="continuous", cv=KFold(5, shuffle=True, random_state=0))
    x = np.hstack([encoder.fit_transform(levels[:400], y[:400]), other[:400]])
    target = np.hstack([encoder.transform(levels[400:]), other[400:]])
    assert 0.84 < coverage(cs.ShiftRegressor().fit(x, y[:400], target), target, y[400:]) < 0.96


@pytest.mark.parametrize("column", [np.arange(800), np.append(2015 + np.arange(300) % 5, [2021] * 500)])
def test_a_column_that_the_fit_hardly_uses_may_lack_overlap(column):
    x, y = table(800)
    x["when"] = column
    with pytest.warns(cs.OverlapWarning, match="'when', which the fit hardly uses"):
        model = cs.ShiftRegressor().fit(x[:300], y[:300], x[300:])
    without = cs.ShiftRegressor().fit(x[:300].drop(columns="when"), y[:300], x[300:])
    assert coverage(without, x[300:], y[300:]) - 0.03 < coverage(model, x[300:], y[300:]) < 0.96
    assert model.report.idle == ("when",)
    assert "hardly uses them: 'when'" in str(model.report)
    assert model.report.target_error < 0.5


def test_a_column_that_the_fit_uses_can_be_left_out_of_the_ratio():
    x, y = table(600)
    x["year"] = np.append(2015 + np.arange(300) % 5, [2020] * 300)
    y = y + 0.5 * (x.year - 2015)
    with pytest.warns(cs.OverlapWarning, match="poor overlap"):
        model = cs.ShiftRegressor().fit(x[:300], y[:300], x[300:])
    assert np.isnan([model.report.target_error, *model.report.target_error_range]).all()
    assert model.report.share_infinite == 1
    assert "unknown on the target" in " ".join(str(model.report).split())
    model = cs.ShiftRegressor(ignore="year").fit(x[:300], y[:300], x[300:])
    assert coverage(model, x[300:], y[300:]) > 0.85
    assert abs(np.mean(model.predict(x[300:]) - y[300:])) < 0.15
    assert model.report.ignored == ("year",)
    with pytest.raises(ValueError, match="ignore holds 'yaer'"):
        cs.ShiftRegressor(ignore=["yaer"]).fit(x, y)


def test_float32_rows_keep_the_digits_of_float64_labels():
    x, y = table(200)
    x = x.to_numpy(np.float32)
    plain, offset = (cs.ShiftRegressor().fit(x, y / 100 + origin) for origin in (0, 412_345))
    np.testing.assert_allclose(offset.predict(x) - 412_345, plain.predict(x), atol=1e-4)
    np.testing.assert_allclose(widths(offset, x), widths(plain, x), rtol=0.01)
    assert plain.predict(x).dtype == np.float32


def test_a_given_kernel_finds_a_short_lengthscale():
    random = np.random.default_rng(0)
    x, queries = random.random(400), np.linspace(0.02, 0.98, 300)
    model = cs.ShiftRegressor(cs.kernels.RBF()).fit(x, np.sin(30 * np.pi * x) + random.normal(0, 0.1, 400))
    assert np.mean((model.predict(queries) - np.sin(30 * np.pi * queries)) ** 2) < 0.005


@pytest.mark.parametrize("name", ["y", "weights", "groups"])
def test_an_index_in_another_order_is_refused(name):
    x, y = table(30)
    arguments = {"y": y, name: pd.Series(np.arange(30.0))}
    with pytest.raises(ValueError, match="index"):
        cs.ShiftRegressor().fit(x.sort_values("a"), **arguments)


def test_the_error_has_a_range_that_holds_the_real_one(model):
    x, y = table(3000, 2)
    low, high = model.report.target_error_range
    assert low < np.sqrt(np.mean((model.predict(x) - y) ** 2)) < high < 1.6 * low
    assert low < model.report.target_error < high
    assert not model.report.wild_labels
    assert "V^2" not in str(model.report)


def test_wild_labels_are_named():
    x, y = table(100)
    report = cs.ShiftRegressor().fit(x, np.where(np.isin(np.arange(100), [17, 40]), -999, y)).report
    assert report.wild_labels == ((17, -999), (40, -999))
    assert "-999 at row 17" in str(report)
