"""The scikit-learn estimators: its own checks, its own kernel ridge, pipelines and searches."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import sklearn
from sklearn import kernel_ridge
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import torch_covshift as cs
from tests.ratios.test_raw_tables import NEW, table
from tests.reference import problem, relative_error
from torch_covshift.interop.sklearn import KernelRidge, ShiftClassifier, ShiftRegressor, target_scorer


def arrays(n=120):
    return [part.numpy() for part in problem(n)]


def one_fixed_kernel():
    """The checks fit hundreds of times, and learning the default kernels would take minutes."""
    return cs.kernels.RBF("median").requires_grad_(False)


@parametrize_with_checks([KernelRidge(), ShiftRegressor(one_fixed_kernel()), ShiftClassifier(one_fixed_kernel())])
@pytest.mark.filterwarnings("ignore")
def test_scikit_learns_checks(estimator, check):
    # That check compares pickles, which differ between equal tensors, so it gets the default of no kernel.
    check(type(estimator)() if check.func.__name__ == "check_estimators_overwrite_params" else estimator)


def test_alpha_and_weights_mean_what_they_do_in_scikit_learn():
    x, y, weights, query = arrays()
    expected = kernel_ridge.KernelRidge(0.3, kernel="rbf", gamma=1 / 8).fit(x, y, weights).predict(query)
    found = KernelRidge(cs.kernels.RBF(2.0), 0.3, fit_intercept=False).fit(x, y, weights).predict(query)
    assert relative_error(found, expected) < 1e-9


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_the_default_kernel_has_no_unit(unit):
    x, y, _, query = arrays()
    expected = KernelRidge().fit(x, y).predict(query)
    assert relative_error(KernelRidge().fit(x * unit, y).predict(query * unit), expected) < 1e-9


def test_a_search_over_a_pipeline():
    x, y, weights, _ = arrays()
    kernels = [cs.kernels.RBF(0.01), cs.kernels.RBF(2.0)]
    grid = {"kernelridge__kernel": kernels, "kernelridge__alpha": [0.1, 1e4]}
    search = GridSearchCV(make_pipeline(StandardScaler(), KernelRidge()), grid, cv=3)
    search.fit(x * 1000, y, kernelridge__sample_weight=weights)
    assert search.best_params_ == {"kernelridge__kernel": kernels[1], "kernelridge__alpha": 0.1}


@pytest.mark.filterwarnings("ignore::torch_covshift.OverlapWarning")
def test_a_pipeline_transforms_the_target_rows_too():
    x, y, _, query = arrays()
    scaler = StandardScaler().fit(x * 1000)
    expected = cs.ShiftRegressor(cs.kernels.RBF(), weighting="truncated")
    expected.fit(scaler.transform(x * 1000), y, scaler.transform(query * 1000))
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(StandardScaler(), ShiftRegressor(cs.kernels.RBF()), transform_input=["X_target"])
        search = GridSearchCV(pipeline, {"shiftregressor__weighting": ["truncated"]}, cv=2)
        search.fit(x * 1000, y, X_target=query * 1000)
    rows = scaler.transform(query * 1000)
    np.testing.assert_allclose(search.predict(query * 1000), expected.predict(rows), atol=1e-6)
    np.testing.assert_allclose(search.best_estimator_[-1].predict_interval(rows), expected.interval(rows), atol=1e-6)


@pytest.mark.filterwarnings("ignore::torch_covshift.OverlapWarning")
def test_columns_keep_their_names_and_a_failed_fit_changes_nothing():
    x, y, _, query = arrays()
    frame, target = (pd.DataFrame(rows, columns=["height", "age", "dose"]) for rows in (x, query))
    model = ShiftRegressor(cs.kernels.RBF()).fit(frame, y, target.iloc[:, ::-1])
    before = model.predict(target)
    assert model.model_.state.columns == ("height", "age", "dose")
    with pytest.raises(ValueError, match="features"):
        model.fit(x[:, :2], y, query)
    with pytest.raises(ValueError, match="dose"):
        model.predict(target[["height", "age"]])
    np.testing.assert_array_equal(model.predict(target.iloc[:, ::-1]), before)


def test_weights_groups_and_ignored_columns_are_passed_on():
    x, y, weights, query = arrays()
    groups, kernel = np.arange(120) // 4, cs.kernels.RBF()
    expected = cs.ShiftRegressor(kernel, ignore=[0]).fit(x, y, x + 9 * np.eye(3)[0], weights, groups)
    found = ShiftRegressor(kernel, ignore=[0]).fit(x, y, x + 9 * np.eye(3)[0], sample_weight=weights, groups=groups)
    np.testing.assert_array_equal(found.predict_interval(query), expected.interval(query))
    np.testing.assert_array_equal(found.supported(query), expected.supported(query))


@pytest.mark.parametrize("estimator", [KernelRidge(), ShiftRegressor()])
def test_an_index_in_another_order_is_refused(estimator):
    x, y, weights, _ = arrays()
    with pytest.raises(ValueError, match="index"):
        estimator.fit(pd.DataFrame(x).sort_values(0), y, sample_weight=pd.Series(weights))


def test_raw_tables_reach_the_model_as_they_are():
    source, target = table(80, 0, schools=5), table(60, 1, NEW, schools=5)
    y = source["size"].fillna(0) + (source.town == "Ayr")
    expected = cs.ShiftRegressor().fit(source, y, target)
    found = ShiftRegressor().fit(pa.table(source), pa.array(y), target)
    assert list(found.feature_names_in_) == list(source)
    assert str(found.report_) == str(expected.report)
    assert found.target_mean() == expected.target_mean()
    np.testing.assert_array_equal(found.predict(pl.from_pandas(target.iloc[:, :0:-1])), expected.predict(target))
    assert len(cs.plots.summary(found, target).axes) >= 4


def test_the_classifier_is_the_one_call():
    rows = [[size, town] for size, town in table(80, 0)[["size", "town"]].to_numpy()]
    y = ["high" if size > 0 or town == "Ayr" else "low" for size, town in rows]
    expected, found = cs.ShiftClassifier().fit(rows, y), ShiftClassifier().fit(rows, y)
    assert list(found.classes_) == ["high", "low"]
    np.testing.assert_array_equal(found.predict_proba(rows), expected.predict_proba(rows))
    np.testing.assert_array_equal(found.prediction_sets(rows, 0.8), expected.prediction_sets(rows, 0.8))


@pytest.mark.parametrize("convert", [pl.from_pandas, pa.table])
def test_kernel_ridge_aligns_other_libraries_tables(convert):
    x, y, _, query = arrays()
    frame, new = (pd.DataFrame(rows, columns=["a", "b", "c"]) for rows in (x, query))
    found = KernelRidge().fit(convert(frame), y).predict(convert(new.iloc[:, ::-1]))
    np.testing.assert_allclose(found, KernelRidge().fit(x, y).predict(query))


@pytest.mark.parametrize("kernel", [None, cs.kernels.RBF("median")])
def test_a_search_over_the_lengthscale(kernel):
    x, y, _, query = arrays()
    search = GridSearchCV(KernelRidge(kernel, alpha=0.1), {"kernel__lengthscale": [0.01, 3.0, 1e3]}, cv=3).fit(x, y)
    assert search.best_estimator_.get_params()["kernel__lengthscale"] == 3
    np.testing.assert_allclose(search.predict(query), KernelRidge(cs.kernels.RBF(3.0), 0.1).fit(x, y).predict(query))


def test_nested_parameters_make_a_new_kernel():
    k = cs.kernels

    def build(scale, nu, period, degree):
        mixture = k.SpectralMixture([1, 2], [0.1, 0.2], [0.3, 0.4])
        return scale * k.Matern(nu, [1, 2, 3]) + k.Periodic(period) * k.Polynomial(degree) + k.Linear() + mixture

    kernel, x = build(2, 0.5, 1, 2).requires_grad_(False), problem(5)[0]
    estimator = ShiftRegressor(kernel)
    estimator.set_params(**estimator.get_params())
    estimator.set_params(
        kernel__k1__scale=3, kernel__k1__kernel__nu=2.5, kernel__k2__k1__period=4, kernel__k2__k2__degree=3, seed=1
    )
    assert relative_error(estimator.kernel(x), build(3, 2.5, 4, 3)(x).detach()) < 1e-12
    assert relative_error(kernel(x), build(2, 0.5, 1, 2)(x).detach()) < 1e-12
    assert estimator.get_params()["kernel__k1__kernel__lengthscale"] == [1, 2, 3]
    assert not any(parameter.requires_grad for parameter in estimator.kernel.parameters())
    with pytest.raises(ValueError, match=r"'lengthscale' for the kernel Sum.*'k1__kernel__lengthscale'"):
        estimator.set_params(kernel__lengthscale=2)


@pytest.mark.parametrize("routing", [False, True])
def test_the_scorer_estimates_the_targets_loss(routing):
    random = np.random.default_rng(0)
    x, target = random.normal(size=(3000, 1)), random.normal(0.7, 0.5, (3000, 1))
    y, new_y = (np.abs(rows[:, 0]) - 0.8 * rows[:, 0] for rows in (x, target))
    grid = {"fit_intercept": [True, False]}
    with sklearn.config_context(enable_metadata_routing=routing):
        search = GridSearchCV(LinearRegression(), grid, scoring=target_scorer(source=x, target=target)).fit(x, y)
    losses = [
        np.mean((LinearRegression(fit_intercept=b).fit(x, y).predict(target) - new_y) ** 2) for b in (True, False)
    ]
    np.testing.assert_allclose(-search.cv_results_["mean_test_score"], losses, rtol=0.1)
