"""The scikit-learn estimators: its own checks, its own kernel ridge, pipelines and searches."""

import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn import kernel_ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import torch_covshift as cs
from tests.reference import problem, relative_error
from torch_covshift.interop.sklearn import KernelRidge, ShiftRegressor


def arrays(n=120):
    return [part.numpy() for part in problem(n)]


@parametrize_with_checks([KernelRidge(), ShiftRegressor()])
@pytest.mark.filterwarnings("ignore")
def test_scikit_learns_checks(estimator, check):
    check(estimator)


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
