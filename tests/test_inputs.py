from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch

import torch_covshift as cs

X = np.random.default_rng(0).integers(0, 2, (20, 3)) * np.array([1.0, 5.0, 9.0])
Y = X.sum(1)
FRAME = pd.DataFrame(X, columns=["a", "b", "c"])


def fit(x=X, y=Y, weights=None):
    return cs.KernelRidge(cs.kernels.RBF([1, 2, 3])).fit(x, y, weights)


def read_only(array):
    return np.broadcast_to(array, array.shape)


@pytest.mark.parametrize(
    "x",
    [
        X.tolist(),
        X.astype(int),
        X.astype(">f8"),
        X.astype(object),
        read_only(X),
        X[::-1].copy()[::-1],
        np.asfortranarray(X),
        np.ma.masked_array(X),
        torch.tensor(X).long(),
        FRAME.astype({"a": bool, "b": "Int64", "c": "Float64"}),
        FRAME.astype({"a": "boolean", "b": "category"}).assign(c=FRAME.c.map(Decimal)),
        FRAME.set_axis(range(40, 0, -2)),
    ],
)
def test_every_container_gives_the_float64_result(x):
    np.testing.assert_allclose(np.asarray(fit(x).predict(x)), fit().predict(X), rtol=1e-12)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_fitted_in_float32(dtype):
    half, single = torch.tensor(X, dtype=dtype), torch.tensor(X, dtype=torch.float32)
    assert torch.equal(fit(half)(half), fit(single)(single))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": FRAME.assign(b=FRAME.b.where(FRAME.index != 4))}, "x has NaN.*row 4, column 'b'"),
        ({"x": FRAME.astype("Int64").assign(c=pd.array([None] * 20, "Int64"))}, "row 0, column 'c'"),
        ({"x": np.where(X == 9, np.inf, X)}, "infinite.*column 2"),
        ({"x": np.ma.masked_equal(X, 9)}, "missing"),
        ({"x": FRAME.assign(b="1.5")}, "column 'b' of x.*text"),
        ({"x": FRAME.assign(b=pd.Timestamp("2020-01-01"))}, "column 'b' of x holds dates"),
        ({"x": FRAME.set_axis(["a", "a", "c"], axis=1)}, "more than one column named 'a'"),
        ({"x": X + 1j}, "real numbers"),
        ({"x": scipy.sparse.csr_array(X)}, "sparse"),
        ({"x": [[1, 2, 3], [1]]}, "equal length"),
        ({"x": X[:, :, None]}, "shape"),
        ({"x": X[:0], "y": Y[:0]}, "no rows"),
        ({"x": X[:, :2]}, "lengthscale has 3 values"),
        ({"y": Y[1:]}, "y has 19 rows, but x has 20"),
        ({"y": None}, "y is missing"),
        ({"weights": 0 * Y}, "weights are all zero"),
        ({"weights": -1 - Y}, "weights is negative at row 0"),
        ({"weights": np.nan * Y}, "weights has NaN"),
        ({"weights": X}, "one value per row"),
    ],
)
def test_bad_data_is_named_and_leaves_the_fit(changes, message):
    model = fit()
    before = model.predict(X)
    with pytest.raises((TypeError, ValueError), match=message):
        model.fit(**({"x": X, "y": Y} | changes))
    np.testing.assert_array_equal(model.predict(X), before)


def test_columns_are_aligned_by_name():
    model = fit(FRAME)
    np.testing.assert_array_equal(model.predict(FRAME.assign(note="text")[["c", "note", "a", "b"]]), model.predict(X))
    with pytest.raises(ValueError, match=r"missing the columns \['b'\]"):
        model.predict(FRAME[["a", "c"]])
