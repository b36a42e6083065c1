"""Fitted models under torch.func."""

from functools import cache

import pytest
import torch
from torch import func
from torch.autograd.functional import jacobian

import torch_covshift as cs
from tests import reference, saved_models
from tests.saved_models import MODELS, data
from torch_covshift.kernels import RBF, Matern, RationalQuadratic
from torch_covshift.ratios import Ratio
from torch_covshift.selection.sizes import Sizes

LAYERS = [name for name, (make, _) in MODELS.items() if not isinstance(make(), Ratio)]


@cache
def fitted(name):
    return saved_models.fitted(name, *data())


def assert_transforms_agree(function, x):
    """With calls on one row at a time, and with torch.autograd."""
    each = torch.stack([function(row) for row in x])
    torch.testing.assert_close(func.vmap(function)(x), each)
    torch.testing.assert_close(func.vmap(function, 1)(x.T), each)
    batches = x.unflatten(0, (2, -1))
    torch.testing.assert_close(func.vmap(function)(batches), torch.stack([function(rows) for rows in batches]))
    whole = jacobian(function, x)
    for derivative in (func.jacrev, func.jacfwd):
        torch.testing.assert_close(derivative(function)(x), whole)
    torch.testing.assert_close(func.vmap(func.jacrev(function))(x), torch.stack([jacobian(function, row) for row in x]))


@pytest.mark.parametrize("name", LAYERS)
def test_predictions(name):
    assert_transforms_agree(fitted(name), data(4)[0])


@pytest.mark.parametrize("name", ["iterative", "centres", "waves", "path"])
def test_variances(name):
    model, x = fitted(name).release(), data(4)[0]
    func.jacrev(model.variance)(x)  # what the model keeps from its first call must outlive the transform
    assert_transforms_agree(model.variance, x)


@pytest.mark.parametrize("kernel", [RBF(2.0), Matern(2.5, 2.0), RationalQuadratic(2.0)], ids=repr)
def test_hessians_in_every_order_of_modes_also_on_a_training_row(kernel):
    x, y, _, query = reference.problem(20, 5)
    model, rows = cs.KernelRidge(kernel).fit(x, y), torch.stack([x[0], query[0]])
    slopes, steps = func.vmap(func.grad(model)), 1e-4 * torch.eye(5, dtype=x.dtype)
    expected = torch.stack([(slopes(row + steps) - slopes(row - steps)) / 2e-4 for row in rows])
    for outer in (func.jacfwd, func.jacrev):
        for inner in (func.jacfwd, func.jacrev):
            assert reference.relative_error(func.vmap(outer(inner(model)))(rows), expected) < 1e-6


def test_a_model_of_one_feature_inside_a_network():
    x, y, _, query = reference.problem(20, 1, dtype=torch.float32, queries=5)
    model = cs.KernelRidge(RBF()).fit(x, y)

    def loss(scale, value):
        return model(scale * value).square().sum()

    scale = x.new_ones(())
    found = func.vmap(func.grad(loss), (None, 0))(scale, query[:, 0])
    torch.testing.assert_close(found.sum(), jacobian(lambda scale: loss(scale, query), scale))


def test_bad_rows_are_still_refused():
    with pytest.raises(ValueError, match="NaN"):
        func.vmap(fitted("exact"))(torch.full((3, 2), torch.nan))
    with pytest.raises(ValueError, match="2 are expected"):
        func.vmap(fitted("exact"))(torch.ones(3, 3))


def test_the_one_call_models_on_patches_and_on_classes(monkeypatch):
    x, y, target = data(60)
    assert_transforms_agree(cs.ShiftClassifier().fit(x, y > y.median(), target), target[:4])
    sizes = Sizes(leave_one_out_rows=50, stored_rows=50, exact_rows=50, centres=10, patch_rows=20)
    monkeypatch.setattr("torch_covshift.search.regression.sizes_for", lambda device: sizes)
    model = cs.ShiftRegressor().fit(x, y, target)
    assert model.report.approximate
    assert_transforms_agree(model, target[:4])


def test_what_has_no_gradient_still_maps():
    x, ratio = data(4)[0], fitted("uLSIF")
    for function in (fitted("logistic").predict_proba, fitted("exact").predict, ratio):
        torch.testing.assert_close(func.vmap(function)(x), function(x))
    torch.testing.assert_close(func.grad(lambda x: ratio(x) @ x[:, 0])(x)[:, 0], ratio(x))
