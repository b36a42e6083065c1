import datetime
import io
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.csv
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torch_covshift.preprocessing.schema import Schema

NAN = np.nan
TABLE = pd.DataFrame(
    {
        "size": [1.5, None, 3.0, 4.0],
        "count": [1, 2, None, 7],
        "flag": pd.array([True, False, None, True], "boolean"),
        "town": ["b", None, "a", "b"],
        "grade": pd.Categorical(["low", "high", None, "low"], ["low", "high"], ordered=True),
        "when": pd.to_datetime(["1970-01-02 06:00", None, "1969-12-31 12:00", "2020-01-01 00:00"]),
        "wait": pd.to_timedelta(["36h", "-6h", None, "0h"]),
    }
)
CELLS = [
    [1.5, 1, 1, 1, 0, 1.25, 1.5],
    [NAN, 2, 0, NAN, 1, NAN, -0.25],
    [3, NAN, NAN, 0, NAN, -0.5, NAN],
    [4, 7, 1, 1, 0, 18262, 0],
]


def objects(table, missing):
    return table.astype(object).where(table.notna(), missing).assign(grade=table.grade)


VARIANTS = {
    "as it is": TABLE,
    "None": objects(TABLE, None),
    "NaN": objects(TABLE, NAN),
    "NA": objects(TABLE, pd.NA),
    "NaT": objects(TABLE, pd.NaT),
    "nullable": TABLE.convert_dtypes(),
    "pandas on Arrow": pa.table(TABLE).to_pandas(types_mapper=pd.ArrowDtype),
    "categories": TABLE.astype(dict.fromkeys(["flag", "town", "when"], "category")),
    "unused levels": TABLE.assign(
        town=pd.Categorical(TABLE.town, ["z", "b", "a"]),
        grade=TABLE.grade.cat.set_categories(["none", "low", "middle", "high"]),
    ),
    "blanks": TABLE.assign(town=[" b", " ", "a", "b "]),
    "decimals": TABLE.assign(size=[Decimal("1.5"), Decimal("NaN"), Decimal(3), 4]),
    "zone": TABLE.assign(when=TABLE.when.dt.tz_localize("UTC").dt.tz_convert("Asia/Kolkata")),
    "units": TABLE.astype({"when": "datetime64[s]", "wait": "timedelta64[ns]"}),
    "ISO text": TABLE.assign(when=["1970-01-02T08:00+02:00", "", "1969-12-31 12:00:00", "2020-01-01"]),
    "polars": pl.from_pandas(TABLE).cast({"grade": pl.Enum(["low", "high"])}),
    "polars categories": pl.from_pandas(TABLE)
    .cast({"grade": pl.Enum(["low", "high"]), "town": pl.Categorical, "count": pl.Int128})
    .with_columns(pl.col("when").dt.replace_time_zone("UTC").dt.convert_time_zone("America/Lima")),
    "Arrow": pa.table(TABLE),
    "Arrow chunks": pa.concat_tables([pa.table(part.astype({"town": "category"})) for part in (TABLE[:2], TABLE[2:])]),
}


def cells(source, query=None):
    return Schema.of(source)(source if query is None else query).numpy()


def kinds(*tables):
    return {column.name: column.kind for column in Schema.of(*tables).columns}


@pytest.mark.parametrize("name", VARIANTS)
def test_every_variant_gives_the_same_cells(name):
    table = VARIANTS[name]
    assert list(kinds(table).values()) == ["number", "number", "number", "category", "ordered", "date", "duration"]
    for source, query in ((table, table), (TABLE, table), (table, TABLE[TABLE.columns[::-1]])):
        np.testing.assert_array_equal(cells(source, query), CELLS)
    for row in range(4):
        np.testing.assert_array_equal(cells(TABLE, table[row : row + 1]), CELLS[row : row + 1])
    assert cells(TABLE, table[:0]).shape == (0, 7)


def test_arrays_and_lists_may_mix_types():
    table = TABLE.drop(columns="grade")
    for rows in (table.to_numpy(), table.to_numpy().tolist()):
        np.testing.assert_array_equal(cells(rows), np.delete(CELLS, 4, 1))
    np.testing.assert_array_equal(cells([[1.5, "b"], [2, "a"]]), [[1.5, 1], [2, 0]])
    np.testing.assert_array_equal(cells(np.ma.masked_equal([1, 2], 2)), [[1], [NAN]])
    for column in (TABLE.town, pd.Categorical(TABLE.town)):
        np.testing.assert_array_equal(cells(column), [[1], [NAN], [0], [1]])


@given(st.lists(st.datetimes(datetime.datetime(1700, 1, 1), datetime.datetime(2200, 1, 1)), min_size=1, max_size=5))
def test_dates_have_the_same_bits_in_every_unit(times):
    times = [time.replace(microsecond=time.microsecond // 1000 * 1000) for time in times]
    columns = [np.array(times, kind) for kind in ("M8[ms]", "M8[us]", "M8[ns]", object)]
    found = [cells(column)[:, 0] for column in (*columns, pl.Series(times), pa.array(times))]
    assert all((each == found[0]).all() for each in found)
    expected = [(time - datetime.datetime(1970, 1, 1)) / datetime.timedelta(1) for time in times]
    np.testing.assert_allclose(found[0], expected, rtol=1e-15, atol=1e-15)


@given(st.lists(st.sampled_from(["a", "B", "é", "10", "9", None]), min_size=1).filter(any))
def test_codes_count_the_levels_in_the_order_of_their_text(labels):
    levels = sorted(set(labels) - {None})
    expected = [NAN if label is None else levels.index(label) for label in labels]
    encoded = pa.array(labels).dictionary_encode()
    for column in (labels, pd.Series(labels), pd.Series(labels, dtype="category"), pl.Series(labels), encoded):
        np.testing.assert_array_equal(cells(column)[:, 0], expected)


def test_days_times_and_periods():
    day, time = datetime.date(1970, 2, 1), datetime.time(18)
    table = pd.DataFrame({"day": [day, None], "time": [time, None]})
    months = table.assign(day=pd.PeriodIndex(["1970-02", None], freq="M"), time=["18:00", None])
    for variant in (table, months, pl.from_pandas(table), pa.table(table)):
        np.testing.assert_array_equal(cells(variant), [[31, 0.75], [NAN, NAN]])


def test_codes_match_whatever_holds_them():
    source = pd.DataFrame({"code": pd.Categorical([1, 2**60 + 1, 2])})
    np.testing.assert_array_equal(cells(source, pd.DataFrame({"code": [2.0, NAN, 5.0]}))[:, 0], [2, NAN, -1])
    np.testing.assert_array_equal(cells(source, pl.DataFrame({"code": [2**60 + 1, None, 2**60]}))[:, 0], [1, NAN, -1])
    mixed = pd.DataFrame({"code": [1, "a", "1"]})
    np.testing.assert_array_equal(cells(mixed, pd.DataFrame({"code": [1.0]})), [[0]])


def test_a_declared_level_that_the_source_lacks_keeps_its_place():
    source = pd.DataFrame({"size": pd.Categorical(["S", "L"], ["XS", "S", "M", "L", "XL"], ordered=True)})
    query = pd.DataFrame({"size": ["XS", "S", "M", "L", "XL", "other"]})
    np.testing.assert_array_equal(cells(source, query)[:, 0], [-0.5, 0, 0.5, 1, 1.5, -1])


def test_columns_without_values():
    for missing in (None, NAN, pd.NA, pd.NaT):
        nothing = pd.DataFrame([dict.fromkeys(TABLE, missing)])
        assert np.isnan(cells(TABLE, nothing)).all()
        assert kinds(TABLE.assign(town=missing), TABLE)["town"] == "empty"
        assert (cells(TABLE.assign(town=missing), TABLE)[:, 3] == 0).all()
    for library in (pl.DataFrame, pa.table):
        assert np.isnan(cells(TABLE, library({name: [None] for name in TABLE}))).all()
    np.testing.assert_array_equal(cells(np.array([[1, NAN]]), np.array([[2.0, 3.0]])), [[2, 0]])


def test_rows_without_weight_shape_nothing():
    schema = Schema.of(TABLE, counted=torch.tensor([True, False, False, True]))
    assert schema.columns == Schema.of(TABLE.iloc[[0, 3]]).columns


def test_numbers_pass_through(device):
    x = torch.tensor([[1, NAN], [2, 3]], device=device, requires_grad=True)
    assert Schema.of(x).numeric
    assert Schema.of(x)(x) is x
    assert cells(TABLE[["size", "count"]].astype("float32")).dtype == np.float32
    assert cells(TABLE[["size", "town"]].astype({"size": "float32"})).dtype == np.float64
    coded = Schema.of(pd.DataFrame({"code": pd.Categorical([2, 5]), "size": [0.5, 1]}))(x)
    assert coded[:, 0].tolist() == [-1, 0]
    assert torch.autograd.grad(coded[1].sum(), x)[0].tolist() == [[0, 0], [0, 1]]


def people(rows, start=0):
    random, number = np.random.default_rng(start), np.arange(start, start + rows)
    return pd.DataFrame(
        {
            "Unnamed: 0": number,
            "PersonId": 7 * number,
            "name": [f"person {each}" for each in number],
            "note": [f"this is what we wrote down at visit {each * 2 // 3}" for each in number],
            "school": [f"school {each % (rows * 4 // 5)}" for each in number],
            "shop_id": number % 20,
            "year": number,
            "paid": random.permutation(rows),
        }
    )


def test_ids_and_free_text_are_left_out():
    source, target = people(1000), people(500, 1000)
    expected = ["id", "id", "id", "text", "category", "number", "number", "number"]
    assert list(kinds(source).values()) == list(kinds(source, target).values()) == expected
    assert list(kinds(pd.concat([source] * 3), target).values())[:3] == expected[:3]
    np.testing.assert_array_equal(cells(source, target.iloc[:, 4:]), cells(source, target))
    assert kinds(source[["PersonId"]]) == {"PersonId": "number"}
    with pytest.raises(ValueError, match=r"no column to learn from.*'name' \(id\)"):
        Schema.of(source[["name"]])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"size": [1, 2, "?", 4]},
            r"'size' of x_target holds text, such as '\?' at row 2, but in the source .* numbers",
        ),
        ({"town": 3}, "'town' of x_target holds numbers, but in the source it holds text"),
        ({"when": 3.5}, "'when' of x_target holds numbers, but in the source it holds dates"),
        ({"when": "01/02/2020"}, "'when' of x_target holds text"),
        ({"count": TABLE.wait}, "'count' of x_target holds durations"),
        ({"size": [1, np.inf, 2, 3]}, "infinite value at row 1, column 'size'"),
        ({"town": [[1], [2], [], []]}, "'town' of x_target holds nested"),
        ({"town": b"a"}, "'town' of x_target holds binary"),
        ({"size": 1j}, "'size' of x_target holds values of type complex"),
    ],
)
def test_a_column_of_another_type_is_refused_by_name(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Schema.of(TABLE)(TABLE.assign(**changes), "x_target")


@pytest.mark.parametrize("library", [pd.DataFrame, pl.DataFrame, pa.table])
def test_nested_columns_are_refused(library):
    for value in ([1], {"a": 1}, b"a"):
        with pytest.raises(TypeError, match=r"column 'odd' of x holds (nested|binary)"):
            Schema.of(library({"size": [1], "odd": [value]}))


@pytest.mark.parametrize(
    ("spell", "message"),
    [
        (lambda k: "?" if k == 7 else str(5 * k), r"numbers as text, with '\?' at row 7"),
        (lambda k: f"{k},5", "numbers as text"),
        (lambda k: f"${k},000.00", "numbers as text"),
        (lambda k: f"{k}%", "numbers as text"),
        (lambda k: f"{k}.5 kg", "numbers as text"),
        (lambda k: f"Mar {k % 28 + 1}, {2000 + k}", "dates as text"),
        (lambda k: f"{k % 28 + 1}/{k % 12 + 1}/2020", "dates as text"),
    ],
)
def test_numbers_and_dates_that_were_read_as_text_are_refused(spell, message):
    table = pd.DataFrame({"odd": [spell(k) for k in range(40)] * 3})
    with pytest.raises(ValueError, match=f"column 'odd' of x holds {message}"):
        Schema.of(table)
    assert kinds(table.astype("category")) == {"odd": "category"}


def test_codes_as_text_are_categories():
    codes = {"post": ["unknown", *(f"{k:05}" for k in range(39))], "job": [str(5 * k) for k in range(40)]}
    assert set(kinds(pd.concat([pd.DataFrame(codes)] * 3)).values()) == {"category"}


def test_each_library_reads_one_file_alike():
    file = b"day,town,paid,size\n2020-01-31,Lyon,true,1\n,,,\n2020-02-01, Nice,false,2.5\n"
    for read in (pd.read_csv, pl.read_csv, pyarrow.csv.read_csv):
        np.testing.assert_array_equal(cells(read(io.BytesIO(file))), [[18292, 0, 1, 1], [NAN] * 4, [18293, 1, 0, 2.5]])
