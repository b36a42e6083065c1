"""Fitted models through torch.export and ONNX, for any number of rows."""

import io

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch

import torch_covshift as cs
from torch_covshift.kernels import Matern, Periodic, Polynomial, RationalQuadratic
from torch_covshift.selection.sizes import Sizes
from torch_covshift.solvers import RandomFeatures

pytestmark = pytest.mark.filterwarnings("ignore:Exporting a model while it is in training mode")

RANDOM = np.random.default_rng(0)
X = np.c_[RANDOM.normal(size=(120, 5)), np.ones(120)]
Y = np.exp(X[:, 0]) + X[:, 1] * X[:, 2] + 0.1 * RANDOM.normal(size=120)
WITH_GAPS = np.where(RANDOM.random(X.shape) < [0, 0.2, 0, 0, 0, 0], np.nan, X)
TARGET = X + np.array([0.3, 0, 0, 0, 0, 0])
ANY_ROWS = ({0: torch.export.Dim("rows")},)


def queries(gaps):
    """New rows, training rows, far rows and the mean row."""
    rows = np.r_[TARGET[:9], X[:3], 5 * TARGET[:3], X.mean(0)[None]]
    if gaps:
        rows[0, 1] = rows[1, 3] = np.nan
    return torch.from_numpy(rows)


def in_patches():
    with pytest.MonkeyPatch.context() as patch:
        sizes = Sizes(leave_one_out_rows=100, stored_rows=100, exact_rows=100, centres=30, patch_rows=40)
        patch.setattr("torch_covshift.search.regression.sizes_for", lambda device: sizes)
        model = cs.ShiftRegressor().fit(WITH_GAPS, Y, TARGET)
    assert model.report.approximate
    return model


MODELS = {
    "regressor in patches": in_patches,
    "classifier": lambda: cs.ShiftClassifier().fit(WITH_GAPS, np.digitize(Y, [0.5, 2]), TARGET),
    "ridge": lambda: cs.KernelRidge(Periodic(3.0) * Matern(2.5, 2.0) + RationalQuadratic(3.0) + Polynomial()).fit(X, Y),
    "logistic": lambda: cs.KernelLogistic(solver=RandomFeatures(20)).fit(X, Y > 1),
}


@pytest.mark.parametrize("name", MODELS)
def test_programs_and_onnx_files_give_the_models_values(name, tmp_path):
    model = MODELS[name]()
    rows = queries(gaps=name in ("regressor in patches", "classifier")).float()
    program = torch.onnx.export(model, (rows[:4],), tmp_path / "model.onnx", dynamic_shapes=ANY_ROWS, verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for batch in (rows, rows[:1]):
        torch.testing.assert_close(program.exported_program.module()(batch), model(batch))
        (found,) = session.run(None, {"x": batch.numpy()})
        torch.testing.assert_close(torch.from_numpy(found), model(batch), rtol=1e-5, atol=1e-5)


def test_a_saved_program_of_a_doubly_robust_fit_of_two_outputs():
    model = cs.ShiftRegressor(Matern(), weighting="doubly_robust").fit(X, np.c_[Y, X[:, 0]], TARGET)
    rows, file = queries(gaps=True), io.BytesIO()
    torch.export.save(torch.export.export(model, (rows[:4].clone(),), dynamic_shapes=ANY_ROWS), file)
    torch.testing.assert_close(torch.export.load(io.BytesIO(file.getvalue())).module()(rows), model(rows))


def test_categories_are_refused_by_name():
    table = pd.DataFrame({"size": X[:40, 0], "shop": pd.Categorical(np.arange(40) % 3)})
    with pytest.raises(TypeError, match="'shop'"):
        torch.export.export(cs.ShiftRegressor(Matern()).fit(table, Y[:40]), (torch.ones(4, 2),))
