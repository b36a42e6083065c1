"""ShiftRegressor on raw tables: categories, gaps, dates, ids and embeddings."""

import io
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch

import torch_covshift as cs
from torch_covshift.selection.sizes import Sizes

COLOURS = {"red": 1.0, "green": -1.0, "blue": 0.0}
SHOPS = np.random.default_rng(0).normal(0, 0.7, 40)
NOISE = 0.2


def shop_table(count, seed, shift=0.0):
    """The table, and its labels without noise. A gap in "size" has an effect of its own."""
    random = np.random.default_rng(seed)
    shops, days = random.integers(40, size=count), random.integers(700, size=count)
    table = pd.DataFrame(
        {
            "order_id": 10_000 * seed + np.arange(count),
            "price": random.normal(shift, 1, count),
            "size": np.where(random.random(count) < 0.2, np.nan, random.normal(size=count)),
            "colour": random.choice(list(COLOURS), count),
            "shop": [f"shop {shop}" for shop in shops],
            "day": pd.Timestamp("2020-01-01", tz="UTC") + pd.to_timedelta(days, "D"),
            "member": random.random(count) < 0.5,
            "remark": [f"a few words on order {seed} {row}, as a clerk wrote them" for row in range(count)],
        }
    )
    effects = 2 * np.sin(table.price) + table["size"].fillna(2) / 2 + table.colour.map(COLOURS) + SHOPS[shops]
    return table, (effects + 0.7 * np.sin(2 * np.pi * days / 365.25)).to_numpy()


def noisy(labels, seed=0):
    return labels + np.random.default_rng(seed).normal(0, NOISE, len(labels))


X, TRUTH = shop_table(300, 1)
Z, TARGET_TRUTH = shop_table(400, 2, 0.6)
Y = noisy(TRUTH)


def answers(model, z):
    return np.stack([model.predict(z), *model.interval(z), model.supported(z)])


@pytest.fixture(scope="module")
def model():
    return cs.ShiftRegressor().fit(X, Y, Z)


@pytest.fixture
def patches(monkeypatch):
    sizes = Sizes(leave_one_out_rows=200, patch_rows=110, patch_centres=80)
    monkeypatch.setattr("torch_covshift.search.regression.sizes_for", lambda device: sizes)


def test_every_kind_of_column_is_used_and_the_intervals_cover(model):
    assert np.mean((model.predict(Z) - TARGET_TRUTH) ** 2) < 0.15  # leaving out any one column costs over 0.2
    low, high = model.interval(Z)
    labels = noisy(TARGET_TRUTH, 5)
    assert 0.85 < np.mean((low <= labels) & (labels <= high)) < 0.97


def test_the_report_ranks_the_users_columns_and_names_those_left_out(model):
    columns = {column.name: column for column in model.report.columns}
    assert next(iter(columns)) == "price" and set(columns) == set(X)
    assert columns["colour"].effect == pytest.approx(np.std(list(COLOURS.values())), rel=0.2)
    assert columns["member"].effect < 0.05
    assert columns["price"].shift > 0.1 > columns["colour"].shift
    assert model.report.shift.shifted == ("price",)
    assert "Left out: 'order_id' (an id), 'remark' (free text)." in str(model.report)
    np.testing.assert_array_equal(model.predict(Z.drop(columns=["order_id", "remark"])), model.predict(Z))


def otherwise(table):
    """The same values in other types, level orders, zones and units."""
    return table.assign(
        size=table["size"].astype("Float64"),
        colour=pd.Categorical(table.colour, ["red", "unused", "green", "blue"]),
        shop=table.shop.astype(object),
        day=table.day.dt.tz_convert("Asia/Tokyo").dt.as_unit("s"),
    )


def test_the_same_table_in_other_types_gives_the_same_fit(model):
    other = cs.ShiftRegressor().fit(otherwise(X), Y, pl.from_pandas(Z))
    np.testing.assert_array_equal(answers(other, pa.Table.from_pandas(Z[Z.columns[::-1]])), answers(model, Z))


@pytest.mark.parametrize("change", [{"colour": "mauve"}, {"shop": "a new one"}, {"price": np.nan}, {"colour": None}])
def test_a_level_or_gap_that_the_source_lacks_is_unsupported_and_widens_the_interval(model, change):
    (_, *known, supported), (middle, *new, still_supported) = (answers(model, z) for z in (Z, Z.assign(**change)))
    assert supported.mean() > 0.9 and not still_supported.any()
    assert np.median((new[1] - new[0]) / (known[1] - known[0])) > 1.5
    labels = noisy(TARGET_TRUTH, 5)
    assert np.isfinite(middle).all() and np.mean((new[0] <= labels) & (labels <= new[1])) > 0.8


def test_a_saved_fit_holds_its_encoding(model):
    torch.save(model.state_dict(), saved := io.BytesIO())
    loaded = cs.ShiftRegressor()
    loaded.load_state_dict(torch.load(io.BytesIO(saved.getvalue()), weights_only=True))
    z = Z.assign(shop=Z.shop.where(Z.price > 0, "a new one"))
    np.testing.assert_array_equal(answers(loaded, z), answers(model, z))
    assert str(loaded.report) == str(model.report)


def test_patches_lose_little_where_they_take_over_and_are_saved(model, patches):
    patched = cs.ShiftRegressor().fit(X, Y, Z)
    assert patched.report.solver.startswith("Patches") and patched.held_out_predictions.isfinite().all()
    errors = [np.mean((each.predict(Z) - TARGET_TRUTH) ** 2) + NOISE**2 for each in (patched, model)]
    assert errors[0] < 1.1 * errors[1]
    loaded = cs.ShiftRegressor()
    loaded.load_state_dict(patched.state_dict())
    np.testing.assert_array_equal(answers(loaded, Z), answers(patched, Z))


def test_left_out_errors_in_patches_are_those_of_new_rows_where_only_near_rows_tell(patches):
    random = np.random.default_rng(9)
    x = np.c_[random.uniform(0, 60, 2000), random.normal(size=2000)]
    y = np.sin(3 * x[:, 0]) + random.normal(0, 0.03, 2000)
    found = cs.ShiftRegressor().fit(x[:1000], y[:1000])
    assert found.report.source_error / np.sqrt(np.mean((found.predict(x[1000:]) - y[1000:]) ** 2)) > 0.8


def test_patches_hold_out_whole_groups(patches):
    groups = np.arange(300) // 5
    shared = np.random.default_rng(3).normal(size=(60, 3))
    x = shared[groups, :2] + np.random.default_rng(4).normal(0, 0.01, (300, 2))
    report = cs.ShiftRegressor().fit(x, shared[groups, 2], groups=groups).report
    assert report.solver.startswith("Patches") and report.source_error > 0.8


@pytest.mark.parametrize("in_patches", [False, True])
def test_labels_of_pure_noise_do_not_leak_through_many_levels(in_patches, request):
    if in_patches:
        request.getfixturevalue("patches")
    random = np.random.default_rng(5)
    x = pd.DataFrame({"a": random.integers(120, size=300).astype(str), "b": random.integers(30, size=300).astype(str)})
    x, y = "level " + x, random.normal(size=300)
    found = cs.ShiftRegressor().fit(x, y)
    assert np.sqrt(np.mean((found.held_out_predictions.numpy() - y) ** 2)) > 0.97 * y.std()
    assert found.report.source_error > 0.97 * y.std()


def test_an_ordered_category_lends_strength_to_neighbouring_levels():
    random, grades = (
        np.random.default_rng(6),
        [f"grade {number}" for number in np.random.default_rng(0).permutation(40)],
    )
    ranks = 2 * random.integers(20, size=100)
    x, z = (pd.DataFrame({"g": pd.Categorical.from_codes(part, grades, True)}) for part in (ranks, np.arange(1, 38, 2)))
    found = cs.ShiftRegressor().fit(x, noisy(ranks / 10))
    assert np.abs(found.predict(z) - np.arange(1, 38, 2) / 10).max() < 0.3


def test_tensors_may_hold_gaps_and_predictions_stay_differentiable(device):
    x, z = (torch.tensor(table[["price", "size"]].to_numpy(), device=device) for table in (X[:120], X[120:180]))
    found = cs.ShiftRegressor().fit(x, x[:, 0].sin() + x[:, 1].nan_to_num(2), z)
    assert (found(z) - z[:, 0].sin() - z[:, 1].nan_to_num(2)).square().mean() < 0.02
    (slopes,) = torch.autograd.grad(found(z.requires_grad_()).sum(), z)
    assert (slopes[:, 1][z[:, 1].isnan()] == 0).all()
    assert (slopes[:, 0] - z[:, 0].cos()).abs().median() < 0.1


@pytest.mark.parametrize(
    "options",
    [{"kernel": cs.kernels.RBF()}, {"solver": cs.solvers.RandomFeatures(400)}, {"solver": cs.solvers.Nystrom(150)}],
)
def test_a_kernel_or_solver_of_ones_own_takes_raw_tables(options):
    found = cs.ShiftRegressor(**options, ratio=lambda table: np.exp(0.6 * table.price - 0.18)).fit(X, Y, Z)
    assert np.mean((found.predict(Z) - TARGET_TRUTH) ** 2) < 0.2 * TARGET_TRUTH.var()


@pytest.mark.parametrize(
    ("names", "culprit"), [(["member", "price"], "member"), (["order_id", "price"], "order_id"), (["size"], "size")]
)
def test_a_kernel_that_goes_by_position_is_refused_where_columns_move(names, culprit):
    x = X.assign(member=np.where(X.member, "yes", "no"))[names][:60]
    with pytest.raises(ValueError, match=f"positions.*'{culprit}'"):
        cs.ShiftRegressor(cs.kernels.RBF([1.0, 10.0]).requires_grad_(False)).fit(x, Y[:60])
    assert np.isfinite(
        cs.ShiftRegressor(cs.kernels.RBF("median").requires_grad_(False)).fit(x, Y[:60]).predict(x)
    ).all()


def test_a_constant_category_alone_gives_the_mean_and_many_left_out_columns_are_counted():
    x = pd.DataFrame({"land": ["here"] * 30} | {f"empty {j}": np.nan for j in range(50)})
    found = cs.ShiftRegressor().fit(x, Y[:30], x)
    assert found.predict(x) == pytest.approx(Y[:30].mean(), abs=0.05)
    assert not found.supported(x.assign(land="there")).any()
    assert "and 30 more." in " ".join(str(found.report).split())


def test_patches_hold_out_groups_that_are_also_a_column(patches):
    units = np.arange(210) // 3
    x = pd.DataFrame({"price": X.price[:210], "unit": pd.Categorical(units)})
    report = cs.ShiftRegressor().fit(x, noisy(np.resize(SHOPS, 70)[units]), groups=units // 3).report
    assert report.solver.startswith("Patches") and report.source_error > 0.8 * SHOPS.std()


def test_a_batch_label_that_the_fit_does_not_use_is_left_out_of_the_ratio():
    x, z = X.assign(batch=np.resize(["a", "b", "c"], len(X))), Z.assign(batch="d")
    with pytest.warns(cs.OverlapWarning, match="'batch'"):
        found = cs.ShiftRegressor().fit(x, Y, z)
    assert found.report.idle == ("batch",) and found.supported(z).mean() > 0.8


def embedded(count, seed):
    """Five factors, spread over 150 features."""
    factors = np.random.default_rng(seed).normal(size=(count, 5))
    return np.tanh(factors @ np.random.default_rng(0).normal(0, 0.4, (5, 150))), np.sin(factors.sum(1) / 2)


def test_an_embedding_gets_one_lengthscale_and_does_as_well_as_a_grid():
    from sklearn.kernel_ridge import KernelRidge
    from sklearn.model_selection import GridSearchCV

    (x, truth), (z, expected) = embedded(200, 1), embedded(300, 2)
    with warnings.catch_warnings(action="error"):
        found = cs.ShiftRegressor().fit(x, noisy(truth), z)
    grid = GridSearchCV(KernelRidge(kernel="rbf"), {"gamma": np.logspace(-3.5, -1, 6), "alpha": np.logspace(-3, 0, 4)})
    errors = [np.mean((each.predict(z) - expected) ** 2) + NOISE**2 for each in (found, grid.fit(x, noisy(truth)))]
    assert len(found.report.kernels) == 1 and errors[0] < 1.05 * errors[1]
    assert found.supported(z).mean() > 0.8


def test_among_many_numbers_the_few_that_matter_rank_first():
    x = np.random.default_rng(8).normal(size=(150, 120))
    report = cs.ShiftRegressor().fit(x, noisy(2 * x[:, 17] + x[:, 90])).report
    assert [column.name for column in report.columns[:2]] == ["column 17", "column 90"]
    assert [column.effect for column in report.columns[:2]] == pytest.approx([2, 1], rel=0.25)
