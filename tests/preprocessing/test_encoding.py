import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torch_covshift.preprocessing.encoding import Encoding
from torch_covshift.preprocessing.schema import Schema
from torch_covshift.state import Model

SOURCE = pd.DataFrame(
    {
        "size": [1, None, 2, 9, 5],
        "depth": [3, None, 4, 5, 6],
        "age": [10, 20, 30, 40, 50],
        "sex": ["f", "m", "f", "m", "m"],
        "town": ["a", "b", "b", None, None],
        "grade": pd.Categorical(list("SSMLL"), ["S", "M", "L", "XL"], ordered=True),
    }
)
QUERY = pd.DataFrame(
    [[None, 1, None, "x", "z", "XL"], [7, 8, 9, "m", None, "other"], [None, None, 9, None, "b", "S"]],
    columns=SOURCE.columns,
)


def encode(table, device="cpu", **options):
    schema = Schema.of(table)
    return schema, Encoding.of(schema, schema(table).to(device), **options)


def test_each_kind_by_hand(device):
    schema, encoding = encode(SOURCE, device, most_levels=2)
    cells = schema(QUERY).to(device)
    assert encoding.roles == ("number",) * 4 + ("gap",) + ("level",) * 3
    assert encoding.owners.tolist() == [0, 1, 2, 5, 0, 3, 4, 4]
    assert encoding(cells).tolist() == [
        [2, 1, 30, 2.5, 0.5, 0.5, 0, 0],
        [7, 8, 9, 1, 0, 1, 0, 1],
        [2, 4, 9, 0, 1, 0.5, 1, 0],
    ]
    assert encoding.level_owners.tolist() == [4, 5]
    assert encoding.level_counts.tolist() == [3, 3]
    assert encoding.levels(cells).tolist() == [[-1, -1], [2, -1], [1, 0]]
    assert encoding.unseen(cells).nonzero().tolist() == [[0, 2], [0, 3], [0, 4], [0, 5], [1, 5], [2, 3]]
    assert not encoding.unseen(schema(SOURCE).to(device)).any()
    assert encode(SOURCE, most_levels=0)[1].owners.tolist() == [0, 1, 2, 5, 0, 3]
    assert encode(SOURCE[["town"]], most_levels=0)[1](cells[:, 4:5].cpu()).shape == (3, 0)


def test_plain_numbers_are_not_copied():
    x = torch.tensor([[1.0, -1], [2, 5], [4, 6]])
    encoding = encode(x)[1]
    assert encoding(x) is x
    query = torch.tensor([[torch.nan, -1]], requires_grad=True)
    assert encoding(query).dtype == torch.float32
    assert encoding(query).tolist() == [[2, -1]]
    assert torch.autograd.grad(encoding(query).sum(), query)[0].tolist() == [[0, 1]]


@given(st.lists(st.integers(0, 3), min_size=5, max_size=5).filter(lambda counts: counts[0]))
def test_a_weight_acts_as_copies(counts):
    weights = torch.tensor(counts).double()
    schema = Schema.of(SOURCE, counted=weights > 0)
    weighted = Encoding.of(schema, schema(SOURCE), weights, most_levels=1)
    other, copied = encode(SOURCE.loc[SOURCE.index.repeat(counts)], most_levels=1)
    assert torch.equal(weighted(schema(QUERY)), copied(other(QUERY)))


@pytest.mark.parametrize(
    ("step", "count", "periods"),
    [("YS", 30, set()), ("MS", 30, {365}), ("D", 30, {7}), ("W", 60, {365}), ("h", 30, {1}), ("5h", 2000, {365, 7, 1})],
)
def test_dates_get_the_cycles_that_they_span_and_resolve(step, count, periods):
    table = pd.DataFrame({"when": pd.date_range("2001", periods=count, freq=step, tz="Europe/Paris")})
    assert set(encode(table)[1].waves[0].long().tolist()) == periods


def test_a_cycle_repeats():
    schema, encoding = encode(pd.DataFrame({"when": [*pd.date_range("2001", periods=30), None]}))
    features = encoding(schema(pd.DataFrame({"when": pd.to_datetime(["1970-01-01", "2030-01-03", None])})))
    np.testing.assert_allclose(features[:, 1:], [[0, 0, 1], [0, 0, 1], [1, 0, 0]], atol=1e-12)


def test_saved_and_exported():
    source = SOURCE.assign(when=pd.to_datetime(["2001-01", "2001-04", "2001-07", "2002-02", None]))

    class Encoder(Model):
        def forward(self, cells):
            encoding = self.state[1]
            return encoding(cells), encoding.levels(cells), encoding.unseen(cells)

    model, loaded = Encoder(), Encoder()
    model.state = encode(source)
    loaded.load_state_dict(model.state_dict())
    assert loaded.state[0] == model.state[0]
    cells = model.state[0](QUERY.assign(when=source.when[2:].to_numpy()))
    exported = torch.export.export(loaded, (cells[:2],), dynamic_shapes=[{0: torch.export.Dim("rows")}])
    torch.testing.assert_close(exported.module()(cells), model(cells))
