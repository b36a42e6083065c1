"""Categories, gaps and dates, for every estimator and for the diagnostics."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chi2_contingency, ks_2samp

import torch_covshift as cs
from tests.ratios.test_classifier import share_of_error_left
from tests.ratios.test_estimators import MAKERS, values
from torch_covshift.preprocessing.schema import Schema
from torch_covshift.ratios import Classifier, diagnose
from torch_covshift.ratios.diagnostics import diagnose_reading
from torch_covshift.ratios.reading import read_cells, read_samples

TOWNS = np.array(["Ayr", "Bath", "Cork", "Derry"])
OLD, NEW = np.array([0.4, 0.3, 0.2, 0.1]), np.array([0.15, 0.2, 0.25, 0.4])


def table(rows, seed, towns=OLD, gaps=0.2, schools=2000):
    random = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "name": [f"person {seed} {row}" for row in range(rows)],
            "size": np.where(random.random(rows) < gaps, np.nan, random.normal(size=rows)),
            "town": random.choice(TOWNS, rows, p=towns),
            "school": [f"school {number}" for number in random.integers(schools, size=rows)],
            "grade": pd.Categorical(random.choice(list("SML"), rows), ["S", "M", "L", "XL"], ordered=True),
            "day": pd.Timestamp("2020") + pd.to_timedelta(random.integers(730, size=rows), "D"),
        }
    )


def by_name(found):
    return {feature.name: feature for feature in found.features}


@pytest.mark.parametrize("name", ["classifier", "ulsif", "kliep", "kmm"])
def test_a_shifted_category_gets_its_ratio_and_survives_saving(name):
    source, target = table(1000, 0), table(1000, 1, NEW)
    ratio, loaded = MAKERS[name]().fit(source=source, target=target), MAKERS[name]()
    assert share_of_error_left(ratio(source), source.town.map(dict(zip(TOWNS, NEW / OLD)))) < 0.3
    loaded.load_state_dict(ratio.state_dict())
    query = [pa.table(part.drop(columns="name")) for part in (source, target)]
    np.testing.assert_array_equal(values(loaded, *query), values(ratio, source, target))
    np.testing.assert_allclose(ratio(target[:1]), ratio(target)[:1])


def test_every_library_gives_the_same_fit():
    source, target = table(300, 0), table(300, 1, NEW)
    expected = values(Classifier().fit(source=source, target=target), source, target)
    for convert in (pa.table, lambda part: pl.from_pandas(part).cast({"grade": pl.Enum(["S", "M", "L"])})):
        tables = {"source": convert(source), "target": convert(target)}
        np.testing.assert_array_equal(values(Classifier().fit(**tables), source, target), expected)
        assert diagnose(**tables) == diagnose(source=source, target=target)


def test_gaps_and_weekdays_are_shifts_like_any_other():
    source, target = table(2000, 0), table(4000, 1, gaps=0.5)
    target = target[(target.day.dt.day_of_week < 4) | (np.arange(4000) % 3 == 0)]
    truth = np.where(source["size"].isna(), 2.5, 0.625) * np.where(source.day.dt.day_of_week < 4, 7 / 5, 7 / 15)
    assert share_of_error_left(Classifier().fit(source=source, target=target)(source), truth) < 0.35
    size = by_name(diagnose(source=source, target=target))["size"]
    assert (size.level, size.shares) == ("(missing)", pytest.approx((0.2, 0.5), abs=0.03))
    assert size.distance == pytest.approx(ks_2samp(source["size"].fillna(-99), target["size"].fillna(-99))[0])


def test_arrays_may_hold_nan(device):
    random = np.random.default_rng(0)
    source, target = (torch.tensor(random.normal(mean, 1, (1000, 2)), device=device) for mean in (0, [0.7, 0]))
    plain = Classifier().fit(source=source, target=target)
    assert plain(source.new_tensor([[1, torch.nan]])).item() == pytest.approx(np.exp(0.455), rel=0.15)
    source[::5, 1], target[::5, 1] = torch.nan, -torch.nan
    found = Classifier().fit(source=source, target=target)(source)
    assert share_of_error_left(found.cpu().numpy(), (0.7 * source[:, 0] - 0.245).exp().cpu().numpy()) < 0.2
    assert diagnose(source=source, target=target).shifted == ("column 0",)


def test_cells_that_are_already_read_give_the_same(device):
    source, target = table(300, 0, schools=50), table(300, 1, NEW, schools=50).assign(grade="XL")
    schema = Schema.of(source, target)
    cells = [schema(part).to(device) for part in (source, target)]
    reading = read_cells(schema, *cells, ignored=[name == "day" for name in source])
    ratio = Classifier().fit_reading(reading)
    expected = Classifier().fit(source=source, target=target, ignore="day", check_overlap=False)
    np.testing.assert_allclose(ratio.at_cells(torch.cat(cells)).cpu(), values(expected, source, target), rtol=1e-6)
    found = diagnose_reading(reading)
    assert (found.without_overlap, found.left_out) == (("grade",), ("name",))
    assert list(by_name(found)) == ["size", "town", "school", "grade"]


@pytest.mark.parametrize(("n", "m", "schools"), [(1000, 2000, 2000), (1000, 60, 100), (3000, 1000, 500), (40, 900, 30)])
@pytest.mark.parametrize("alone", [False, True])
def test_many_rare_levels_are_no_shift(n, m, schools, alone):
    source, target = table(n, 0, schools=schools), table(m, 1, schools=schools)
    source, target = (part[["school"]] if alone else part for part in (source, target))
    found = diagnose(source=source, target=target)
    assert (found.shifted, found.without_overlap) == ((), ())
    assert found.overlap > 0.9
    assert by_name(found)["school"].uncovered == pytest.approx((~target.school.isin(source.school)).mean())
    assert np.abs(values(Classifier().fit(source=source, target=target), source, target) - 1).max() < 0.5
    assert not read_samples(source, target, None, None, None, ()).samples.grouped


@pytest.mark.parametrize(("column", "value"), [("town", "Ely"), ("town", None), ("grade", "XL"), ("day", pd.NaT)])
@pytest.mark.parametrize("name", ["classifier", "ulsif"])
def test_a_few_unseen_levels_are_named_but_do_no_harm(column, value, name):
    source, target = table(1000, 0), table(2000, 1)
    target.loc[:99, column] = value
    found = diagnose(source=source, target=target)
    assert (found.without_overlap, found.overlap) == ((column,), pytest.approx(0.95, abs=0.02))
    assert by_name(found)[column].uncovered == pytest.approx(0.05)
    assert values(MAKERS[name]().fit(source=source, target=target), source, target).max() < 4


@pytest.mark.parametrize("column", ["town", "school"])
def test_levels_that_are_all_new_lack_overlap(column):
    source, target = table(1000, 0), table(500, 1)
    target[column] += " annex"
    found = diagnose(source=source, target=target)
    assert (found.shifted, found.without_overlap, found.overlap) == ((column,), (column,), 0)
    assert by_name(found)[column].change == "(new levels) from 0.0% to 100.0%"
    with pytest.warns(cs.OverlapWarning, match=f"in '{column}'"):
        ratios = values(Classifier().fit(source=source, target=target), source, target)
    assert np.isfinite(ratios).all()
    assert column == "school" or np.isinf(cs.conformal_radius(np.ones(1000), ratios[:1000], ratios[1000:])).all()


def test_new_units_of_named_groups_are_no_shift():
    random = np.random.default_rng(0)

    def visits(prefix):
        units = pd.DataFrame({"unit": [f"{prefix}{k}" for k in range(40)], "town": random.choice(TOWNS, 40, p=OLD)})
        return units.loc[units.index.repeat(20)].assign(dose=random.normal(size=800))

    source, target = visits("a"), visits("b")
    tables = {"source": source, "target": target, "groups": source.unit, "target_groups": target.unit}
    found = diagnose(**tables)
    assert (found.shifted, found.without_overlap, found.poor_overlap) == ((), ("unit",), False)
    assert np.abs(values(Classifier().fit(**tables), source, target) - 1).max() < 0.5


def test_a_few_target_rows_with_rare_levels_raise_no_alarm():
    source = table(1000, 0, schools=800)
    target = table(100, 1, schools=800)
    assert diagnose(source=source, target=target[~target.school.isin(source.school)][:5]).without_overlap == ()


@pytest.mark.parametrize(("column", "value"), [("school", "new"), ("school", None), ("day", None)])
def test_a_lone_column_of_unseen_values_is_not_one_copied_row(column, value):
    source = table(200, 0, schools=20)[[column]]
    assert diagnose(source=source, target=source.assign(**{column: value})).without_overlap == (column,)


def test_rare_flags_that_a_small_source_misses_are_no_gap():
    flags = np.random.default_rng(0).random((2200, 100)) < 0.01
    assert diagnose(source=flags[:200], target=flags[200:]).without_overlap == ()


def test_copies_with_unseen_levels_are_merged():
    source, target = table(500, 0), pd.concat([table(20, 1)] * 50)
    assert diagnose(source=source, target=target).shifted == ()


def test_a_later_period_lacks_overlap():
    source, target = table(500, 0), table(500, 1)
    assert diagnose(source=source, target=target.assign(day=target.day + pd.Timedelta(days=730))).without_overlap == (
        "day",
    )


def test_a_column_in_single_precision_is_no_shift():
    source, target = table(500, 0).round({"size": 0}), table(500, 1).round({"size": 0})
    source["size"], target["size"] = source["size"] + 0.1, (target["size"] + 0.1).astype("float32")
    assert diagnose(source=source, target=target).shifted == ()


@given(st.integers(0, 1000))
def test_a_category_matches_scipy(seed):
    random = np.random.default_rng(seed)
    source, target = random.choice(TOWNS, 400, p=OLD), random.choice(TOWNS, 300, p=(3 * OLD + NEW) / 4)
    counts = np.array([[(part == town).sum() for town in TOWNS] for part in (source, target)])
    old, new = counts / [[400], [300]]
    (found,) = diagnose(source=source, target=target).features
    by_chance = np.abs(random.multinomial(400, OLD, 2000) / 400 - random.multinomial(300, OLD, 2000) / 300).sum(1) / 2
    assert found.distance**2 == pytest.approx(
        max(0, (np.abs(new - old).sum() / 2) ** 2 - by_chance.mean() ** 2), abs=5e-4
    )
    assert found.p_value == pytest.approx(min(1, 2 * chi2_contingency(counts).pvalue), rel=0.05)
    most = list(TOWNS).index(found.level)
    assert abs(new - old)[most] == pytest.approx(abs(new - old).max())
    assert found.shares == pytest.approx((old[most], new[most]))


@given(st.integers(0, 1000))
def test_balance_matches_its_definition(seed):
    source, target = table(300, seed, gaps=0), table(200, seed + 1, NEW, gaps=0)
    target["size"] += 0.5
    ratios, survey = np.exp(source["size"] / 2), np.random.default_rng(seed).uniform(1, 2, 300)
    found = diagnose(source=source, target=target, weights=ratios, source_weights=survey)
    for name, read in (("size", lambda part: part[["size"]]), ("town", lambda part: pd.get_dummies(part.town))):
        old, new = read(source).to_numpy(float), read(target).to_numpy(float)
        unit = np.sqrt((np.atleast_2d(np.cov(old.T, aweights=survey, ddof=0)).diagonal() + new.var(0)) / 2)
        expected = [(abs(new.mean(0) - np.average(old, 0, mass)) / unit).max() for mass in (survey, survey * ratios)]
        assert [by_name(found)[name].balance_before, by_name(found)[name].balance_after] == pytest.approx(expected)


def test_the_text_speaks_of_the_users_columns():
    source, target = table(1000, 0), table(1000, 1, NEW)
    found = diagnose(source=source, target=target, weights=source.town.map(dict(zip(TOWNS, NEW / OLD))))
    town, lines = by_name(found)["town"], str(found).splitlines()
    assert town.balance_after < 0.1 < 0.6 < town.balance_before
    assert lines[8].split() == ["left", "out", "'name'"]
    assert lines[12].split()[:5] == [
        "'town'",
        f"{town.balance_before:.2f}",
        f"{town.balance_after:.2f}",
        "'Derry'",
        "from",
    ]
    assert "nan" not in repr(diagnose(source=source, target=target.assign(size=None, town=None, day=None)))
