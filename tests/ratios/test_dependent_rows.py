"""Copies, clusters, encodings, survey weights and ignored columns, for every estimator and for the diagnostics."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import ks_2samp
from sklearn.model_selection import KFold
from sklearn.preprocessing import TargetEncoder

import torch_covshift as cs
from tests.ratios.test_classifier import share_of_error_left
from tests.ratios.test_estimators import MAKERS, make, shifted, values  # noqa: F401
from tests.simulated_cuda import CUDA, simulated_cuda
from torch_covshift.ratios import Classifier, diagnose
from torch_covshift.ratios.reading import read_samples


def panel(units, years, random, drift=0.0):
    """Two features of the unit and two of the year. With ``drift``, the unit's features are not quite constant."""
    fixed = random.normal(size=(units, 1, 2)) + drift * random.normal(size=(units, years, 2)).cumsum(1)
    return np.c_[fixed.reshape(-1, 2), random.normal(size=(units * years, 2))]


def encoded(levels, effect, random):
    """A source and a target from one distribution, whose first column is a category's mean label."""
    category, x = random.integers(levels, size=(1600, 1)), random.normal(size=(1600, 1))
    y = effect * np.linspace(-1, 1, levels)[category[:, 0]] + x[:, 0] + random.normal(size=1600)
    encoder = TargetEncoder(cv=KFold(5))
    return np.c_[encoder.fit_transform(category[:800], y[:800]), x[:800]], np.c_[
        encoder.transform(category[800:]), x[800:]
    ]


NO_SHIFT = {
    "copies in the target": lambda random: (random.normal(size=(400, 2)), random.normal(size=(20, 2)).repeat(50, 0)),
    "copies in the source": lambda random: (random.normal(size=(80, 2)).repeat(8, 0), random.normal(size=(400, 2))),
    "noisy copies": lambda random: (
        random.normal(size=(400, 3)),
        random.normal(size=(20, 3)).repeat(30, 0) + 0.02 * random.normal(size=(600, 3)),
    ),
    "near copies on a line": lambda random: (
        random.normal(size=(400, 1)),
        random.normal(size=(20, 1)).repeat(20, 0) + 1e-5 * random.normal(size=(400, 1)),
    ),
    "panel": lambda random: (random.permutation(panel(30, 15, random)), random.permutation(panel(30, 15, random))),
    "drifting panel": lambda random: (panel(30, 15, random, 0.02)[:, :3], panel(30, 15, random, 0.02)[:, :3]),
    "encoding": lambda random: encoded(3, 2, random),
    "encoding without effect": lambda random: encoded(10, 0, random),
}


@pytest.mark.parametrize("case", NO_SHIFT)
def test_dependent_rows_are_no_shift(make, case):  # noqa: F811
    source, target = NO_SHIFT[case](np.random.default_rng(0))
    found = values(make(source.shape[1]).fit(source=source, target=target), source, target)
    assert np.abs(found - 1).mean() < 0.25
    assert found.max() < 3


@pytest.mark.parametrize("case", NO_SHIFT)
def test_dependent_rows_raise_no_alarm(case):
    source, target = NO_SHIFT[case](np.random.default_rng(0))
    found = diagnose(source=source, target=target)
    assert (found.shifted, found.without_overlap) == ((), ())
    assert found.overlap > 0.9


@pytest.mark.parametrize("case", NO_SHIFT)
def test_dependent_rows_give_the_same_ratios_on_a_card(case):
    source, target = map(torch.from_numpy, NO_SHIFT[case](np.random.default_rng(0)))
    target[:, -1] *= 0.5
    expected = Classifier().fit(source=source, target=target)(source)
    with simulated_cuda():
        found = Classifier().fit(source=source.to(CUDA), target=target.to(CUDA))(source)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(("column", "units"), [(0, 150), (3, 30)], ids=["between units", "within units"])
@pytest.mark.parametrize("named", [False, True])
def test_a_real_shift_on_a_panel_is_found(column, units, named, device):
    random = np.random.default_rng(1)
    source, target = (torch.tensor(panel(units, 900 // units, random), device=device) for _ in range(2))
    target[:, column] += 0.8
    groups = [f"unit {row * units // 900}" for row in range(900)] if named else None
    found = Classifier().fit(source=source, target=target, groups=groups, target_groups=groups)(source)
    assert share_of_error_left(found.cpu().numpy(), (0.8 * source[:, column] - 0.32).exp().cpu().numpy()) < 0.4
    assert diagnose(source=source, target=target, groups=groups).shifted == (f"column {column}",)


def test_a_real_shift_in_an_encoded_category_is_found():
    random = np.random.default_rng(0)
    source, target = encoded(2, 2, random)
    target = target[(target[:, 0] > 0) | (random.random(800) < 0.25)]
    found = Classifier().fit(source=source, target=target)(source)
    assert share_of_error_left(found, np.where(source[:, 0] > 0, 1.6, 0.4)) < 0.3


@pytest.mark.parametrize(("width", "levels"), [(1, 4), (2, 5), (5, 3)])
def test_rows_that_are_equal_by_chance_each_count(width, levels):
    random, chances = np.random.default_rng(0), np.geomspace(7, 1, levels) / np.geomspace(7, 1, levels).sum()
    source, target = random.choice(levels, (2, 800, width), p=chances)
    target[:, 0] = levels - 1 - target[:, 0]
    found = Classifier().fit(source=source, target=target)(source)
    assert share_of_error_left(found, (chances[::-1] / chances)[source[:, 0]]) < 0.2


@pytest.mark.parametrize(("old", "new"), [([1, 2, 3, 4, 5, 8, 9, 10, 11, 12], [6, 7]), ([0.3, 1.1, 4.7], [2.9])])
def test_a_gap_in_a_grid_or_a_new_site_is_not_blurred_away(old, new):
    random = np.random.default_rng(0)
    source, target = random.choice(old, 300), random.choice(new, 300)
    found = diagnose(source=np.c_[source, random.random(300)], target=np.c_[target, random.random(300)])
    assert (found.overlap, found.without_overlap) == (0, ("column 0",))


def test_a_weight_counts_as_that_many_copies_and_zero_as_no_row(make):  # noqa: F811
    source, target = shifted()
    counts = np.random.default_rng(0).integers(0, 4, 200)
    weighted = make().fit(source=source, target=target, weights=counts * 1e-3)
    repeated = make().fit(source=source.repeat(counts, 0), target=target.repeat(2, 0))
    np.testing.assert_allclose(values(weighted, source, target), values(repeated, source, target), atol=1e-3)


def test_survey_weights_that_undo_the_shift_leave_ratios_near_one(make):  # noqa: F811
    random = np.random.default_rng(0)
    source, target = random.normal(size=(1000, 2)), random.normal([0.6, 0], size=(1000, 2))
    found = make().fit(source=source, target=target, weights=np.exp(0.6 * source[:, 0]))(source)
    assert np.abs(found - 1).mean() < 0.15


@pytest.mark.parametrize("name", ["classifier", "ulsif", "kliep"])
def test_whole_groups_are_held_out(name):
    source, target = shifted(400, 400)
    twins = source.repeat(2, 0) + 1e-6 * np.random.default_rng(0).normal(size=(800, 2))
    ratio = MAKERS[name]().fit(source=twins, target=target + 0.5, groups=np.arange(800) // 2)
    found = ratio(twins)
    np.testing.assert_allclose(found[::2], found[1::2], atol=1e-3)
    assert np.abs(found - ratio(twins * (1 + 1e-12))).mean() > 0.01


@pytest.mark.parametrize("count", [1, 2, 3])
def test_very_few_groups_give_finite_ratios(make, count):  # noqa: F811
    source, target = shifted()
    ratio = make().fit(
        source=source, target=target, groups=np.arange(200) % count, target_groups=np.arange(150) % count
    )
    assert values(ratio, source, target).max() < 20


def test_ignored_columns_take_no_part(make):  # noqa: F811
    source, target = shifted()
    expected = values(make().fit(source=source, target=target), source, target)
    wide = [np.insert(rows, 1, year, 1) for rows, year in ((source, 2020), (target, 2021))]
    np.testing.assert_array_equal(values(make().fit(source=wide[0], target=wide[1], ignore=[1]), *wide), expected)
    frames = [pd.DataFrame(rows, columns=["a", "id", "b"]).astype({"id": str}) for rows in wide]
    ratio, loaded = make().fit(source=frames[0], target=frames[1][["b", "a"]], ignore="id"), make()
    loaded.load_state_dict(ratio.state_dict())
    for rows in (frames, wide):
        np.testing.assert_array_equal(values(loaded, *rows), expected)
    assert [each.name for each in diagnose(source=frames[0], target=frames[1], ignore=["id"]).features] == ["a", "b"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ignore": ["c"]}, "ignore holds 'c'"),
        ({"ignore": [2]}, "ignore holds 2"),
        ({"ignore": ["a", -1]}, "leaves no column"),
        ({"weights": np.zeros(200)}, "weights are all zero"),
        ({"groups": range(5)}, "groups has 5 rows"),
        ({"target_groups": range(5)}, "target_groups has 5 rows"),
        ({"weights": pd.Series(np.ones(200))[::-1]}, "index"),
        ({"groups": pd.Series(np.ones(200))[::-1]}, "index"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    source, target = (pd.DataFrame(rows, columns=["a", "b"]) for rows in shifted())
    with pytest.raises(ValueError, match=message):
        Classifier().fit(source=source, target=target, **options)


@given(st.integers(0, 1000))
def test_diagnostics_treat_copies_as_weights(seed):
    source, target = shifted(60, 50, seed=seed)
    counts, ratios = np.random.default_rng(seed).integers(1, 5, 60), np.exp(source[:, 0])
    weighted = diagnose(source=source, target=target, weights=ratios, source_weights=counts)
    repeated = diagnose(source=source.repeat(counts, 0), target=target, weights=ratios.repeat(counts))
    for found in (weighted, repeated):
        assert found.effective_sample_size == pytest.approx((counts @ ratios) ** 2 / ((counts * ratios) ** 2).sum())
        assert found.max_ratio == pytest.approx(ratios.max() / np.average(ratios, weights=counts))
        assert found.features[0].distance == pytest.approx(ks_2samp(source[:, 0].repeat(counts), target[:, 0])[0])
    assert weighted.features[1].p_value == pytest.approx(repeated.features[1].p_value)


@given(st.integers(0, 1000), st.sampled_from([1, 2, 10]), st.floats(0, 3), st.booleans())
def test_independent_rows_get_no_groups(seed, width, distance, rounded):
    source, target = np.random.default_rng(seed).normal(size=(2, 300, width))
    target[:, 0] += distance
    if rounded:
        source, target = source.round(), target.round()
    assert not read_samples(source, target, None, None, None, ()).samples.grouped


@pytest.mark.parametrize(("count", "old"), [(200, [0]), (1000, [0]), (1000, [0, 2])])
def test_a_rare_value_that_the_source_lacks_is_named(count, old):
    source, target = (pd.DataFrame(rows, columns=["a", "b"]) for rows in shifted(count, count))
    source["flag"], target["flag"] = np.resize(old, count), np.resize(old, count)
    target.loc[: 0.03 * count - 1, "flag"] = 1
    found = diagnose(source=source, target=target)
    assert found.without_overlap == ("flag",)
    assert found.features[2].uncovered == pytest.approx(0.03)
    assert not found.poor_overlap


def test_a_few_far_values_of_a_continuous_feature_are_named():
    source, target = np.random.default_rng(0).normal(size=(2, 1000, 2))
    target[:30, 1] = 9
    assert diagnose(source=source, target=target).without_overlap == ("column 1",)


def test_no_source_row_outweighs_the_whole_source():
    source, target = shifted(300, 300)
    source[0], target = 6, target + 4
    assert cs.ratios.Classifier().fit(source=source, target=target, check_overlap=False)(source).max() <= 300
