import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torch_covshift as cs


@pytest.mark.parametrize(("options", "level"), [({}, 2), ({"second_moment": 4}, 4), ({"threshold": 3}, 3)])
def test_levels(options, level, device):
    ratios = torch.tensor([0.0, 1.0, 50.0, math.inf], device=device)
    assert cs.truncate(ratios, **options).tolist() == [0, 1, level, level]
    assert ratios[2] == 50


@given(st.lists(st.floats(0, 1e300), min_size=1, max_size=50))
def test_the_default_level_ignores_the_values(ratios):
    np.testing.assert_array_equal(cs.truncate(ratios), np.minimum(ratios, math.sqrt(len(ratios))))


@pytest.mark.parametrize(
    ("ratios", "options", "message"),
    [
        ([1, -1], {}, "negative or NaN at row 1"),
        ([math.nan], {}, "negative or NaN at row 0"),
        ([[1, 2]], {}, "one value per row"),
        ([1], {"threshold": 0}, "threshold"),
        ([1], {"second_moment": 0.5}, "at least 1"),
        ([1], {"threshold": 2, "second_moment": 2}, "not both"),
    ],
)
def test_refusals(ratios, options, message):
    with pytest.raises(ValueError, match=message):
        cs.truncate(ratios, **options)
