"""Calls that are made for tensors take arrays and frames too, and models work in any autograd mode."""

import numpy as np
import pandas as pd
import pytest
import torch

import torch_covshift as cs
from tests import reference
from torch_covshift.interop import sklearn
from torch_covshift.kernels import RBF, Polynomial


def test_a_kernel_takes_arrays_and_aligns_frames():
    x, _, _, z = map(reference.array, reference.problem(20, 2))
    for block in (RBF()(x, z.tolist()), RBF()(pd.DataFrame(x), pd.DataFrame(z)[[1, 0]])):
        assert reference.relative_error(block, reference.rbf()(x, z)) < 1e-12


@pytest.mark.parametrize("kind", [cs.features.Nystrom, cs.features.RandomFourier])
def test_a_feature_map_takes_arrays_and_aligns_frames(kind):
    x = reference.problem(20, 2)[0]
    frame = pd.DataFrame(x.numpy())
    features = kind(RBF(), 10).fit(frame)
    assert torch.equal(features(frame[[1, 0]]), features(x))
    assert torch.equal(features(x.numpy()), features(x))


@pytest.mark.parametrize("backend", ["fused", "tiled"])
@pytest.mark.parametrize("held", [lambda v: v[::-1].copy()[::-1], lambda v: pd.Series(v, index=v), list, torch.tensor])
def test_an_operator_takes_vectors_however_they_are_held(backend, held):
    x, v = reference.problem(20)[0], np.linspace(0.1, 1, 20)
    operator, matrix = cs.kernel_operator(RBF(), x, backend=backend), reference.rbf()(x, x)
    assert reference.relative_error(operator @ held(v), matrix @ v) < 1e-12
    assert reference.relative_error(operator @ torch.ones(20, dtype=torch.bfloat16), matrix.sum(1)) < 1e-12


def test_scikit_learn_estimators_align_columns_that_are_numbered():
    x, y, _, query = map(reference.array, reference.problem(30, 2))
    model = sklearn.KernelRidge().fit(pd.DataFrame(x), y)
    np.testing.assert_allclose(model.predict(pd.DataFrame(query)[[1, 0]]), model.predict(query))


def test_several_penalties_are_refused_by_name():
    with pytest.raises(TypeError, match="penalty must be a number"):
        cs.KernelRidge(RBF(), np.array([1.0, 2.0]))


@pytest.mark.parametrize("make", [lambda: cs.KernelRidge(RBF()), lambda: cs.KernelRidge(Polynomial())])
def test_a_model_fitted_in_inference_mode_is_differentiable(make):
    x, y, _, query = reference.problem(30)
    model = make()
    with torch.inference_mode():
        model.fit(x, y)
    assert torch.autograd.gradcheck(model, query[:3].requires_grad_())
