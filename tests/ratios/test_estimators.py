"""What every estimated ratio must do."""

import copy
import io
import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import torch_covshift as cs
from torch_covshift.ratios import KLIEP, KMM, ULSIF, Classifier


def small_network(width=2):
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        layers = nn.Linear(width, 16, device="cpu"), nn.Tanh(), nn.Dropout(0.05), nn.Linear(16, 1, device="cpu")
    return nn.Sequential(*layers)


MAKERS = {
    "classifier": lambda width=2, **options: Classifier(**options),
    "network": lambda width=2, **options: Classifier(small_network(width), learning_rate=0.02, **options),
    "ulsif": lambda width=2, **options: ULSIF(num_centers=30, **options),
    "kliep": lambda width=2, **options: KLIEP(num_centers=30, **options),
    "kmm": lambda width=2, **options: KMM(num_centers=30, **options),
}


@pytest.fixture(params=MAKERS)
def make(request):
    return MAKERS[request.param]


def shifted(n=200, m=150, width=2, seed=0):
    random = np.random.default_rng(seed)
    return random.normal(size=(n, width)), random.normal(0.5, 0.8, size=(m, width))


def values(ratio, source, target):
    """At fitted source rows and at other rows, which take different routes."""
    return np.concatenate([ratio(source), ratio(target)])


def fitted_values(ratio, source, target):
    return values(ratio.fit(source=source, target=target), source, target)


@pytest.mark.parametrize("name", ["Classifier", "ULSIF", "KLIEP", "KMM", "network"])
def test_the_ratio_is_target_over_source(name, device):
    random = np.random.default_rng(1)
    source, target = (torch.tensor(random.normal(mean, 1, 5000), device=device) for mean in (0, 0.5))
    ratio = MAKERS[name](1) if name == "network" else getattr(cs.ratios, name)()
    found = ratio.fit(source=source, target=target)(torch.tensor([-1.0, 0, 1], device=device))
    assert (found.device.type, found.dtype) == (device.type, torch.float32)
    np.testing.assert_allclose(found.cpu(), [0.535, 0.882, 1.455], rtol=0.12)


@pytest.mark.parametrize("sizes", [(2000, 200), (200, 2000)])
def test_one_distribution_gives_ratios_near_one(make, sizes):
    random = np.random.default_rng(2)
    found = fitted_values(make(), *(random.normal(size=(size, 2)) for size in sizes))
    assert abs(found.mean() - 1) < 0.05
    assert found.std() < 0.15


def test_a_sample_against_itself_gives_one(make):
    source, _ = shifted()
    np.testing.assert_allclose(make().fit(source=source, target=source)(source), 1, atol=0.1)


def test_units_and_origins_do_not_matter(make):
    source, target = shifted()
    expected = fitted_values(make(), source, target)
    for scale, origin in ((1e6, 0), (np.array([1e-12, 600]), np.array([0, 1.7e9]))):
        found = fitted_values(make(), source * scale + origin, target * scale + origin)
        np.testing.assert_allclose(found, expected, rtol=2e-3, atol=1e-4)


def test_constant_tied_and_wild_columns_leave_the_shift_visible(make):
    random = np.random.default_rng(3)

    def rows(mean):
        return np.c_[random.normal(mean, 1, 800), np.full(800, 0.1), random.random(800) < 0.1]

    source, target = rows(0), rows(0.7)
    truth = np.exp(0.7 * source[:, 0] - 0.245)
    source[0, 0] = 1e12
    found = make(3).fit(source=source, target=target.astype(np.float32))(source)
    assert np.isfinite(found).all()
    assert np.abs(found - truth)[1:].mean() < 0.5 * np.abs(1 - truth).mean()


def test_rows_that_are_all_the_same_give_one(make):
    rows = np.full((40, 2), 3.0)
    np.testing.assert_allclose(fitted_values(make(), rows, rows[:20]), 1, atol=0.05)


@pytest.mark.parametrize("gap", ["far", "indicator"])
def test_no_overlap_is_finite_and_warns_by_name(make, gap):
    source, target = (pd.DataFrame(rows, columns=["age", "site"]) for rows in shifted())
    source["site"], target["site"] = (source.site, target.site + 50) if gap == "far" else (0, 1)
    with pytest.warns(cs.OverlapWarning, match="in 'site'\\."):
        found = fitted_values(make(), source, target)
    assert np.isfinite(found).all()
    assert np.isinf(cs.conformal_radius(np.ones(200), found[:200], found[200:])).mean() > 0.9


def test_frames_are_aligned_by_name_and_other_types_match_float64(make):
    source, target = (np.round(3 * rows) for rows in shifted())
    expected = fitted_values(make(), source, target)
    frame, new = (pd.DataFrame(rows, columns=["a", "b"]).astype({"a": "Int64", "b": int}) for rows in (source, target))
    ratio = make().fit(source=frame, target=new[["b", "a"]])
    np.testing.assert_allclose(values(ratio, frame[["b", "a"]], new), expected)
    frozen = np.asfortranarray(source)[::-1]
    frozen.flags.writeable = False
    np.testing.assert_allclose(ratio(frozen)[::-1], expected[:200])
    np.testing.assert_allclose(ratio(target.tolist()), expected[200:], atol=1e-6)
    assert (ratio(source[:0]).shape, ratio(target[:1]).shape) == ((0,), (1,))
    with pytest.raises(ValueError, match="missing the columns \\['b'\\]"):
        ratio(new[["a"]])


def test_refusals_name_the_argument_and_keep_the_earlier_fit(make):
    source, target = shifted()
    ratio = make()
    with pytest.raises(cs.NotFittedError):
        ratio(source)
    expected = fitted_values(ratio, source, target)
    for bad, message in [
        (np.where(target > 2, np.inf, target), "target has an infinite value"),
        (target[:, :1], "target has 1 features"),
        (target[:0], "target has no rows"),
        (target.astype(str), "'column 0' of target holds text"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            ratio.fit(source=source, target=bad)
    with pytest.raises(TypeError, match="positional"):
        ratio.fit(source, target)
    with warnings.catch_warnings(action="error"), pytest.raises(cs.OverlapWarning):
        ratio.fit(source=source, target=target + 50)
    np.testing.assert_array_equal(values(ratio, source, target), expected)


def test_a_seed_fixes_the_fit_and_nothing_global_or_given_changes(make, device):
    source, target = (torch.tensor(rows, device=device) for rows in shifted())
    given, generators = source.clone(), (torch.get_rng_state(), np.random.get_state()[1].copy())
    ratio = make(seed=4).fit(source=source, target=target)
    assert torch.equal(torch.get_rng_state(), generators[0])
    assert (np.random.get_state()[1] == generators[1]).all()
    assert torch.equal(source, given)
    again, other = (make(seed=seed).fit(source=source, target=target)(given) for seed in (4, 5))
    source.zero_(), target.zero_()
    assert torch.equal(ratio(given), again)
    assert not torch.equal(again, other)


def test_ambient_settings_do_not_matter(make):
    source, target = (torch.tensor(rows).half() for rows in shifted())
    expected = make().fit(source=source.float(), target=target.float())(target.float())
    with torch.device("meta"), torch.autocast("cpu"), torch.inference_mode():
        found = make().fit(source=source, target=target)(target)
        assert torch.is_autocast_enabled("cpu")
    torch.testing.assert_close(found, expected)


def test_saving_copying_and_moving_keep_the_values(make, device):
    source, target = (pd.DataFrame(rows, columns=["a", "b"]) + 1e6 for rows in shifted())
    ratio = make()
    expected = fitted_values(ratio, source, target)
    file = io.BytesIO()
    torch.save(nn.ModuleDict({"ratio": ratio}).state_dict(), file)
    blank, used = make(), make().fit(source=shifted(50)[0], target=shifted(50)[1])
    for loaded in (blank, used):
        nn.ModuleDict({"ratio": loaded}).load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for other in (blank, used, pickle.loads(pickle.dumps(ratio)), copy.deepcopy(ratio)):
        np.testing.assert_array_equal(values(other, source[["b", "a"]], target), expected)
    for dtype in (torch.float16, torch.float64):
        np.testing.assert_allclose(values(ratio.to(device, dtype), source, target), expected, rtol=1e-4, atol=1e-9)


def test_source_rows_keep_their_values_in_any_order_and_copies_agree(make):
    source, target = shifted()
    source[1] = source[0]
    ratio = make().fit(source=source, target=target)
    found = ratio(source)
    assert found[0] == found[1]
    np.testing.assert_array_equal(ratio(np.r_[target[:3], source[[7, 2]]])[3:], found[[7, 2]])


@pytest.mark.parametrize("name", ["classifier", "ulsif", "kliep", "kmm"])
def test_one_shifted_feature_is_found_among_many(name):
    source, target = np.random.default_rng(5).normal(size=(2, 1000, 60))
    target[:, 17] += 0.7
    truth = np.exp(0.7 * source[:, 17] - 0.245)
    found = MAKERS[name]().fit(source=source, target=target)(source)
    assert np.abs(found - truth).mean() < 0.4 * np.abs(1 - truth).mean()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ULSIF(alpha=1), "alpha"),
        (lambda: ULSIF(penalty=0), "penalty"),
        (lambda: KLIEP(lengthscale=-1), "lengthscale"),
        (lambda: KMM(bound=0.5), "bound"),
        (lambda: KMM(num_centers=0), "num_centers"),
        (lambda: Classifier(seed=None), "seed"),
        (lambda: Classifier("forest"), "network"),
        (lambda: Classifier(nn.ReLU()), "no parameters"),
        (lambda: Classifier(nn.Linear(2, 2)).fit(source=shifted()[0], target=shifted()[1]), "one logit per row"),
        (lambda: Classifier(nn.Linear(3, 1)).fit(source=shifted()[0], target=shifted()[1]), "rows of 2 features"),
        (lambda: ULSIF().fit(source=shifted()[0], target=shifted()[1][:3]), "target has 3 rows"),
    ],
)
def test_bad_settings_are_refused(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()
