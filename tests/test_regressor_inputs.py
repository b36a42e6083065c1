"""ShiftRegressor on data as users hold it, and through saving and moving."""

import copy
import io
import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributions import Normal

import torch_covshift as cs

RANDOM = np.random.default_rng(7)
X, Z = RANDOM.normal(size=(80, 3)), RANDOM.normal(0.2, 0.8, size=(60, 3))
Y = np.sin(2 * X[:, 0]) + X[:, 1] + RANDOM.normal(0, 0.1, 80)


def frame(rows):
    return pd.DataFrame(rows, columns=["a", "b", "c"])


def answers(model, z=Z):
    return np.stack([model.predict(z), *model.interval(z, 0.8)])


def fitted(x=X, y=Y, z=Z, **options):
    return cs.ShiftRegressor(**options).fit(x, y, z)


@pytest.fixture(scope="module")
def model():
    return fitted(frame(X), Y, frame(Z))


@pytest.mark.parametrize(("unit", "origin"), [(1e-6, 0), (1e6, 0), (np.array([1e-12, 1, 60]), np.array([0, 0, 1.7e9]))])
def test_the_features_units_do_not_matter(model, unit, origin):
    x, z = X * unit + origin, Z * unit + origin
    np.testing.assert_allclose(fitted(x, Y, z).predict(z), model.predict(Z), atol=1e-4)


@pytest.mark.parametrize(("unit", "origin"), [(1, 1000), (1e-9, 0), (1e9, 0)])
def test_the_labels_units_do_not_matter(model, unit, origin):
    np.testing.assert_allclose((answers(fitted(y=Y * unit + origin)) - origin) / unit, answers(model), atol=1e-4)


def test_a_constant_column_is_ignored(model):
    x, z = (np.insert(rows, 1, 0.1, 1) for rows in (X, Z))
    np.testing.assert_allclose(fitted(x, Y, z).predict(z), model.predict(Z), atol=1e-4)


def test_constant_labels_and_constant_features():
    np.testing.assert_allclose(answers(fitted(y=np.full(80, 100.0))), 100)
    np.testing.assert_allclose(fitted(X * 0, Y, Z * 0).predict(Z), Y.mean(), atol=1e-4)


def test_mostly_tied_rows():
    x = np.vstack([X, np.zeros((720, 3))])
    assert np.mean((fitted(x, x[:, 0], None).predict(Z) - Z[:, 0]) ** 2) < 0.01


@settings(max_examples=8)
@given(st.integers(2, 7), st.integers(1, 7), st.sampled_from(["auto", "truncated"]))
def test_a_handful_of_rows(count, targets, weighting):
    with warnings.catch_warnings(action="ignore", category=cs.OverlapWarning):
        model = fitted(X[:count], Y[:count], Z[:targets], weighting=weighting)
    assert np.isfinite(model.predict(Z)).all()
    assert not np.isnan(answers(model)).any()


def test_more_features_than_rows():
    x = RANDOM.normal(size=(200, 300))
    model = fitted(x[:100], x[:100, 0], x[100:])
    assert np.mean((model.predict(x[100:]) - x[100:, 0]) ** 2) < 0.3


@pytest.mark.parametrize("shape", [(), (1,), (80,)])
def test_the_output_shape_follows_the_labels(model, shape):
    many = fitted(y=np.multiply.outer(Y, np.ones(shape)))
    for count in (0, 1, 5):
        assert answers(many, Z[:count]).shape == (3, count, *shape)
    np.testing.assert_allclose(many.predict(Z).reshape(60, -1)[:, -1], model.predict(Z), atol=1e-3)


def test_outputs_of_very_different_sizes():
    found = fitted(y=np.column_stack([Y, 1e-9 * Y, 0 * Y])).predict(Z)
    np.testing.assert_allclose(found[:, 1] * 1e9, found[:, 0], atol=1e-6)
    assert not found[:, 2].any()


def test_types_give_the_result_of_the_float64_copy():
    x = np.column_stack([np.round(3 * X[:, :2]), X[:, 2] > 0])
    expected = fitted(x, Y, None).predict(x)
    locked = np.asfortranarray(x[::-1])[::-1]
    locked.flags.writeable = False
    for given_x in (frame(x).astype({"a": "Int64", "b": int, "c": bool}), x.tolist(), locked):
        np.testing.assert_allclose(fitted(given_x, list(Y), None).predict(given_x), expected, atol=1e-6)


def test_columns_are_aligned_by_name(model):
    swapped = frame(Z)[["c", "a", "b"]]
    np.testing.assert_array_equal(answers(fitted(frame(X), Y, swapped), swapped), answers(model))
    with pytest.raises(ValueError, match=r"missing the columns \['b'\]"):
        model.predict(swapped[["a", "c"]])


@pytest.mark.parametrize(
    ("x", "y", "z", "message"),
    [
        (frame(X).assign(b=np.inf), Y, None, "row 0, column 'b'"),
        (frame(X), Y, frame(Z).assign(b="text"), "column 'b' of x_target"),
        (X, Y[1:], None, "y has 79 rows"),
        (X, Y * np.inf, None, "y has an infinite value"),
        (X, Y, Z[:, :2], "x_target has 2 features"),
        (X, Y, Z[:0], "x_target has no rows"),
        (X[:1], Y[:1], None, "at least 2 rows"),
    ],
)
def test_a_refusal_names_the_cause_and_keeps_the_earlier_fit(model, x, y, z, message):
    before = answers(model)
    with pytest.raises((ValueError, TypeError), match=message):
        model.fit(x, y, z)
    np.testing.assert_array_equal(answers(model), before)


@pytest.mark.parametrize(
    "options",
    [{"weighting": "yes"}, {"weighting": "truncated"}, {"weighting": "doubly_robust"}, {"kernel": "rbf"}, {"seed": -1},
     {"ratio": "kmm"}, {"ratio": cs.ratios.KMM}, {"ratio": lambda x: -x[:, 0]}, {"solver": "cg"}, {"penalty": 0}],
)  # fmt: skip
def test_bad_options_are_named(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        fitted(z=None, **options)


def test_misuse(model):
    with pytest.raises(ValueError, match="at least 10 rows"):
        fitted(X[:9], Y[:9], weighting="doubly_robust")
    with pytest.raises(cs.NotFittedError):
        cs.ShiftRegressor().predict(Z)
    with pytest.raises(ValueError, match="coverage"):
        model.interval(Z, 90)


def test_a_dense_solver_on_too_many_rows_is_refused_before_any_learning(monkeypatch):
    monkeypatch.setattr("torch_covshift.search.regression.Learned", None)
    with pytest.raises(ValueError, match=r"GiB.*ConjugateGradient"):
        fitted(np.arange(3e6), np.arange(3e6), None, solver=cs.solvers.Cholesky())


@pytest.mark.parametrize("weighting", ["auto", "truncated", "doubly_robust"])
@pytest.mark.parametrize(("source", "target"), [(X[:, 1], Z[:, 1] + 50), (0.0, 1.0)])
def test_no_overlap(source, target, weighting):
    z = frame(Z).assign(b=target)
    with pytest.warns(cs.OverlapWarning, match="'b'") as caught:
        model = fitted(frame(X).assign(b=source), Y, z, weighting=weighting)
    assert len(caught) == 1
    assert np.abs(model.predict(z)).max() < 60
    assert np.isinf(model.interval(z)).all()
    assert "poor overlap in 'b'" in str(model.report)


def test_a_fit_is_seeded_and_leaves_the_caller_alone(model):
    x, y, z = (torch.tensor(part, requires_grad=True) for part in (X, Y, Z))
    states = torch.get_rng_state(), np.random.get_state()[1]
    again = fitted(x, y, z)
    assert torch.equal(states[0], torch.get_rng_state())
    np.testing.assert_array_equal(states[1], np.random.get_state()[1])
    np.testing.assert_array_equal(x.detach(), X)
    assert x.grad is None
    for part in (x, y, z):
        part.detach().zero_()
    np.testing.assert_array_equal(answers(again), answers(model))


def test_a_given_kernel_is_neither_changed_nor_followed():
    kernel = cs.kernels.RBF(2.0)
    model = fitted(kernel=kernel)
    before = answers(model)
    assert kernel.lengthscale.item() == pytest.approx(2)
    kernel.log_lengthscale.data += 1
    np.testing.assert_array_equal(answers(model), before)


@pytest.mark.parametrize("context", [lambda: torch.autocast("cpu"), torch.inference_mode, lambda: torch.device("meta")])
def test_ambient_settings_change_nothing(context):
    x, y, z = (torch.tensor(part, dtype=torch.float32) for part in (X, Y, Z))
    expected = answers(fitted(x, y, z), z)
    with context():
        found = answers(fitted(x.clone(), y.clone(), z.clone()), z)
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_device_and_dtype_follow_the_input(model, dtype, device):
    x, y, z = (torch.tensor(part, dtype=dtype, device=device) for part in (X, Y, Z))
    own = fitted(x, y, z)
    for result in (own(z), own.predict(z), *own.interval(z)):
        assert (result.dtype, result.device) == (torch.promote_types(dtype, torch.float32), z.device)
    np.testing.assert_allclose(own.predict(z).cpu(), model.predict(Z), atol=0.03)


def test_predictions_are_differentiable(model):
    assert torch.autograd.gradcheck(model, torch.tensor(Z[:3], requires_grad=True), atol=1e-4)


def reloaded(model, into):
    file = io.BytesIO()
    torch.save(torch.nn.Sequential(model).state_dict(), file)
    torch.nn.Sequential(into).load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    return into


def test_saving_copying_and_moving(model, device):
    others = [reloaded(model, cs.ShiftRegressor()), reloaded(model, fitted(X[:9, 0], Y[:9], None))]
    others += [pickle.loads(pickle.dumps(model)), copy.deepcopy(model), copy.deepcopy(model).float().to(device)]
    for other in others:
        np.testing.assert_allclose(answers(other, frame(Z)[["c", "b", "a"]]), answers(model), atol=1e-10)
        assert str(other.report) == str(model.report)


@pytest.mark.parametrize(
    "options",
    [
        {"kernel": cs.kernels.Matern(), "ratio": cs.ratios.ULSIF(), "weighting": "doubly_robust"},
        {"ratio": cs.ratios.Known(source=Normal(0.0, 1.0), target=Normal(0.2, 0.8)), "solver": cs.solvers.Nystrom(30)},
    ],
)
def test_forced_choices_are_saved(options):
    model = fitted(**options)
    np.testing.assert_array_equal(answers(reloaded(model, cs.ShiftRegressor(**options))), answers(model))


def test_intervals_refuse_to_go_on_without_a_known_ratio():
    model = reloaded(fitted(ratio=lambda x: x[:, 0].exp()), cs.ShiftRegressor())
    with pytest.raises(ValueError, match="construct it with that ratio"):
        model.interval(Z)


def test_given_centres_are_in_the_units_and_columns_of_x():
    x, z = (pd.DataFrame(rows * 1e3 + [1e4, 0, 0]) for rows in (X, Z))
    solvers = cs.solvers.Nystrom(centers=x[[2, 0, 1]]), cs.solvers.Nystrom(len(x), "uniform")
    given, drawn = (cs.ShiftRegressor(cs.kernels.Matern(), solver=solver).fit(x, Y).predict(z) for solver in solvers)
    np.testing.assert_allclose(given, drawn, atol=0.05)


def test_random_features_need_no_kernel():
    model = cs.ShiftRegressor(solver=cs.solvers.RandomFeatures(300)).fit(X, Y, Z)
    assert np.mean((model.predict(Z) - np.sin(2 * Z[:, 0]) - Z[:, 1]) ** 2) < 0.05


@pytest.mark.parametrize("code", [9999, 9.97e36])
def test_a_code_for_missing_does_not_set_the_unit_of_a_stationary_kernel(code):
    x = np.random.default_rng(0).normal(size=(200, 3))
    y = np.sin(2 * x[:, 0]) + x[:, 1]
    x[0] = code
    model = cs.ShiftRegressor(cs.kernels.RBF()).fit(x, y, Z)
    assert np.mean((model.predict(Z) - np.sin(2 * Z[:, 0]) - Z[:, 1]) ** 2) < 0.05
