from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st

import torch_covshift as cs
from torch_covshift.grouping import merge_copies
from torch_covshift.inputs import as_groups
from torch_covshift.rows import as_rows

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
        FRAME.convert_dtypes(dtype_backend="pyarrow"),
        pl.from_pandas(FRAME.astype({"a": bool, "b": int})),
        pa.table(FRAME.astype({"a": bool, "b": "category"})),
        pa.record_batch(FRAME),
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
        ({"x": pa.table(FRAME.assign(b=FRAME.b.where(FRAME.index != 4).astype("category")))}, "row 4, column 'b'"),
        ({"x": pl.from_pandas(FRAME.assign(b=pd.Timestamp("2020", tz="CET")))}, "column 'b' of x holds dates"),
        ({"x": pl.from_pandas(FRAME).lazy()}, "collect"),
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


@pytest.mark.parametrize("convert", [pl.from_pandas, pa.table])
def test_other_libraries_give_labels_and_weights(convert):
    table = convert(FRAME.assign(y=Y, w=Y + 1))
    model = fit(table.select(["a", "b", "c"]), table["y"], table["w"])
    np.testing.assert_array_equal(model.predict(table.select(["w", "c", "a", "b"])), fit(weights=Y + 1).predict(X))


def test_every_nan_has_one_fingerprint():
    rows = torch.tensor([[torch.nan, 1], [-torch.nan, 1], [0, 1], [torch.inf, 1]])
    assert merge_copies(rows).tolist() == [0, 0, 1, 2]


def test_columns_are_aligned_by_name():
    model = fit(FRAME)
    np.testing.assert_array_equal(model.predict(FRAME.assign(note="text")[["c", "note", "a", "b"]]), model.predict(X))
    with pytest.raises(ValueError, match=r"missing the columns \['b'\]"):
        model.predict(FRAME[["a", "c"]])


@pytest.mark.parametrize(
    "groups",
    [
        ["b", "a", "b", 1],
        ["1", 1, "1", 2],
        np.array([2**60 + 1, 2**60, 2**60 + 1, 0]),
        torch.tensor([7.5, 3, 7.5, 1]),
        list(torch.tensor([7, 3, 7, 1])),
        pd.Series(["z", "y", "z", "x"], dtype="category"),
        pd.to_datetime(pd.Series(["2021", "2020", "2021", "2019"])),
        pd.DataFrame({"site": [0.5, 0.5, 0.5, 1], "unit": [2**60, 2**60 + 1, 2**60, 2**60]}),
        pd.MultiIndex.from_arrays([["a", "a", "a", "b"], [1, 2, 1, 1]]),
        np.array([[0, 1], [1, 0], [0, 1], [1, 1]]),
        pl.Series(["z", "y", "z", "x"], dtype=pl.Categorical),
        pa.array(["z", "y", "z", "x"]),
        pa.table({"site": [0.5, 0.5, 0.5, 1], "unit": [2**60, 2**60 + 1, 2**60, 2**60]}),
    ],
)
def test_groups_of_any_type_become_codes(groups):
    assert as_groups(groups, torch.zeros(4, 1)).tolist() == [0, 1, 0, 2]


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ([1, 1, None], "missing value at row 2"),
        (np.array([1, np.nan, np.nan]), "missing value at row 1"),
        (pd.Series(["a", None, "b"], dtype="string"), "missing value at row 1"),
        (np.ma.masked_equal([1, 2, 3], 3), "missing value at row 2"),
        (pa.array(["a", None, "b"]).dictionary_encode(), "missing value at row 1"),
        ([1, 2], "groups has 2 rows, but x has 3"),
        ("abc", "one label per row"),
    ],
)
def test_bad_groups_are_refused(groups, message):
    with pytest.raises((TypeError, ValueError), match=message):
        as_groups(groups, torch.zeros(3, 1))


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3), st.integers(0, 20)), min_size=1, max_size=15))
def test_merged_groups_are_the_chains_of_copies_and_labels(table):
    rows, groups = torch.tensor(table).split([2, 1], 1)
    linked = ((rows[:, None] == rows).all(2) | (groups == groups.T)).double()
    codes = merge_copies(rows.double(), groups[:, 0])
    assert torch.equal(codes[:, None] == codes, linked.matrix_power(len(table)) > 0)
    assert list(dict.fromkeys(codes.tolist())) == list(range(codes.max() + 1))
    copies = merge_copies(rows.float())
    assert torch.equal(copies[:, None] == copies, (rows[:, None] == rows).all(2))


@pytest.mark.parametrize("index", [range(20), [f"row {row // 2}" for row in range(20)], [*range(19), "last"]])
def test_an_index_in_another_order_is_refused(index):
    x, y = FRAME.set_axis(index), pd.Series(Y, index)
    for parts in ((x[::-1], y), (x, y, y[::-1] + 1), (X, y, y[::-1] + 1), ([(x, y), (x, y[::-1])], None)):
        with pytest.raises(ValueError, match="same index in different orders"):
            fit(*parts)
    np.testing.assert_allclose(fit(x[::-1], y[::-1]).predict(X), fit().predict(X))
    np.testing.assert_array_equal(fit(x, y.set_axis(range(100, 120))).predict(X), fit().predict(X))


def test_streamed_labels_are_aligned_by_name():
    labels = pd.DataFrame({"u": Y, "v": -2 * Y})
    model = cs.KernelRidge(cs.kernels.RBF(3.0), solver=cs.solvers.Nystrom(8))
    expected = model.fit(X, labels).predict(X)
    found = model.fit([(X[:10], labels[:10]), (X[10:], labels[10:][["v", "u"]])]).predict(X)
    np.testing.assert_allclose(found, expected, atol=1e-6)
    with pytest.raises(ValueError, match="number of outputs in y changes at row 10"):
        model.fit([(X[:10], labels[:10]), (X[10:], labels[10:].assign(w=0))])


def test_masks_are_never_dropped():
    masked = np.ma.masked_equal(X, 9)
    for call in (lambda: fit(list(masked)), lambda: cs.kernels.RBF()(masked), lambda: cs.truncate(masked[:, 2])):
        with pytest.raises(ValueError, match="missing"):
            call()


@given(st.lists(st.integers(1, 25), min_size=1, max_size=3))
def test_samples_from_one_pass_equal_separate_ones(sizes):
    rows = as_rows([(X[:7], Y[:7], Y[:7]), (X[7:], Y[7:], Y[7:])])
    torch.testing.assert_close(rows.samples(sizes, 3), [rows.sample(size, 3) for size in sizes])
