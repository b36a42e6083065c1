import dataclasses
import math
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import genpareto, ks_2samp

import torch_covshift as cs
from torch_covshift.ratios import diagnose
from torch_covshift.state import Model


def frames(n=800, m=600, seed=0):
    random = np.random.default_rng(seed)
    return (pd.DataFrame(random.normal(size=(size, 4)), columns=["a", "b", "c", "$d$ {0}"]) for size in (n, m))


def test_weight_summaries_by_hand(device):
    rows = torch.arange(4.0, device=device)
    found = diagnose(source=rows, target=rows, weights=[1, 1, 2, 4])
    assert found.effective_sample_size == pytest.approx(64 / 22)
    assert (found.max_ratio, found.second_moment) == pytest.approx((2, 22 / 16))
    assert (found.threshold, found.share_truncated, found.tail_index) == (2, 0.25, None)
    assert diagnose(source=rows, target=rows, weights=[1, 1, 2, 4], threshold=1.5).share_truncated == 0.5
    with pytest.raises(dataclasses.FrozenInstanceError):
        found.overlap = 0


def test_b_and_v_squared_of_a_gaussian_pair():
    random = np.random.default_rng(0)
    source, target = random.normal(0, 2, 50_000), random.normal(0, 1, 100)
    found = diagnose(source=source, target=target, weights=2 * np.exp(-3 * source**2 / 8))
    assert (found.max_ratio, found.second_moment) == pytest.approx((2, 4 / math.sqrt(7)), rel=0.01)


@pytest.mark.parametrize("shape", [-0.3, 0.2, 0.8])
def test_tail_index_agrees_with_maximum_likelihood(shape):
    weights = genpareto.rvs(shape, size=10_000, random_state=np.random.default_rng(1))
    tail = np.sort(weights)[-301:]
    expected = genpareto.fit(tail[1:] - tail[0], floc=0)[0]
    assert diagnose(source=weights, target=weights, weights=weights).tail_index == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize(
    ("weights", "size"),
    [(None, 100), ([1.0, 3.0] * 50, 80), ([0.0] * 100, 0), ([1e300] * 100, 100), ([math.inf] + [1.0] * 99, 1)],
)
def test_degenerate_weights_give_no_nan(weights, size):
    found = diagnose(source=np.ones(100), target=np.ones(3), weights=weights)
    assert found.effective_sample_size == pytest.approx(size)
    assert (found.tail_index, found.overlap) == (None, 1)
    assert "nan" not in repr(found)


@given(st.integers(0, 1000), st.sampled_from([1, 3, 1000]))
def test_distances_match_scipy_with_ties(seed, resolution):
    random = np.random.default_rng(seed)
    source, target = (np.round(resolution * random.normal(mean, 1, size)) for mean, size in ((0, 70), (0.3, 45)))
    assert diagnose(source=source, target=target).features[0].distance == pytest.approx(ks_2samp(source, target)[0])


def test_shifted_features_are_named_in_order():
    source, target = frames()
    target["b"] *= 0.5
    target["$d$ {0}"] += 1
    found = diagnose(source=source, target=target[target.columns[::-1]])
    assert found.shifted == ("$d$ {0}", "b")
    assert found.features[1].spread_ratio == pytest.approx(0.5, abs=0.05)
    assert found.features[3].mean_shift == pytest.approx(1 / math.sqrt(1.245), abs=0.1)
    assert "'$d$ {0}', 'b'" in str(found)
    assert diagnose(source=source.to_numpy(), target=target.to_numpy()).shifted == ("column 3", "column 1")


@pytest.mark.parametrize(("n", "width"), [(30, 2), (100, 300), (2000, 5)])
@pytest.mark.parametrize("law", ["normal", "lognormal", "poisson"])
def test_one_distribution_raises_no_alarm(n, width, law):
    draw = getattr(np.random.default_rng(0), law)
    found = diagnose(source=np.repeat(draw(size=(n, width)), 1 + (n > 100), 0), target=draw(size=(200, width)))
    assert (found.shifted, found.without_overlap) == ((), ())
    assert found.overlap > 0.9
    with warnings.catch_warnings(action="error"):
        found.warn()


@pytest.mark.parametrize(
    ("old", "new"),
    [(lambda c: c, lambda c: c + 50), (lambda c: 0, lambda c: 1), (lambda c: 1 + 3 * (c > 0), lambda c: 2 + (c > 0))],
    ids=["far", "indicator", "hole"],
)
def test_perfect_weights_do_not_hide_a_gap(old, new):
    source, target = frames()
    found = diagnose(source=source.assign(c=old(source.c)), target=target.assign(c=new(target.c)), weights=np.ones(800))
    assert found.effective_sample_size == 800
    assert (found.overlap, found.without_overlap, found.features[2].uncovered) == (0, ("c",), 1)
    with pytest.warns(cs.OverlapWarning, match="100% .* in 'c'"):
        found.warn()


def test_partial_overlap_is_measured():
    source, target = frames()
    target.loc[:179, "a"] += 20
    assert diagnose(source=source, target=target).overlap == pytest.approx(0.7, abs=0.02)


def test_a_gap_that_no_single_feature_shows():
    source, target = frames()
    found = diagnose(
        source=source.assign(b=source.a + source.b / 20)[["a", "b"]], target=target.assign(b=target.b / 20 - target.a)
    )
    assert found.without_overlap == ()
    with pytest.warns(cs.OverlapWarning, match="combination of features"):
        found.warn()


def test_diagnostics_are_saved_with_a_model_and_ignore_the_default_device():
    source, target = frames()
    model, loaded = Model(), Model()
    with torch.device("meta"):
        model.state = diagnose(source=source.assign(c=0), target=target, weights=np.exp(source.a))
    loaded.load_state_dict(model.state_dict())
    assert loaded.state == diagnose(source=source.assign(c=0), target=target, weights=np.exp(source.a))


@pytest.mark.parametrize("weights", [[1.0, 2.0], [1.0, -1.0, 1.0], [1.0, math.nan, 1.0]])
def test_bad_weights_are_refused(weights):
    with pytest.raises(ValueError, match="weights"):
        diagnose(source=[1, 2, 3], target=[1, 2], weights=weights)
