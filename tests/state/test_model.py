"""Damaged state, users' own modules, interrupted fits, warm starts and export."""

import copy
import dataclasses
import io
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import torch_covshift as cs
from tests import reference
from tests.reference import problem, relative_error
from torch_covshift.kernels import RBF, Linear, Matern, Polynomial, RationalQuadratic, Sobolev, Sum, Warped
from torch_covshift.solvers import ConjugateGradient, Nystrom, RandomFeatures
from torch_covshift.state import FORMAT_VERSION, Model, fingerprint, saved_as

X, Y, WEIGHTS, QUERY = problem(40)
COEFFICIENTS = "state.solution.coefficients"


def reloaded(model, blank):
    blank.load_state_dict(model.state_dict())
    return blank


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: state.update(format_version=torch.tensor(FORMAT_VERSION + 1)), "needs an upgrade"),
        (lambda state: state.pop("format_version"), "format_version.* is missing"),
        (lambda state: state.pop("layout"), "damaged"),
        (lambda state: state.pop(COEFFICIENTS), "damaged"),
        (lambda state: state["layout"][-9:].zero_(), "damaged"),
        (lambda state: state[COEFFICIENTS][3].mul_(1 + 1e-12), "damaged"),
        (lambda state: state.update({COEFFICIENTS: state[COEFFICIENTS][1:]}), "damaged"),
        (lambda state: state.update({COEFFICIENTS: state[COEFFICIENTS].half()}), "cast"),
        (lambda state: state.update({COEFFICIENTS: "text"}), "damaged"),
        (lambda state: state.update(cs.ratios.KMM().state_dict()), "damaged|KMM"),
        (lambda state: state.pop("kernel.log_lengthscale"), "Missing key"),
        (lambda state: state.update(extra=X), "Unexpected key"),
        (lambda state: state.clear(), "Missing key"),
    ],
)
def test_bad_state_is_refused_and_changes_nothing(damage, message):
    model, state = cs.KernelRidge(RBF()).fit(X, Y), cs.KernelRidge(RBF(3.0)).fit(X[:9], Y[:9]).state_dict()
    before = model.state_dict()
    damage(state)
    with pytest.raises(RuntimeError, match=message):
        model.load_state_dict(state)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_state_of_another_kind_of_model_is_refused():
    with pytest.raises(cs.StateError, match="that of a KernelRidge"):
        reloaded(cs.KernelRidge(RBF()).fit(X, Y), cs.features.Nystrom(RBF()))


def test_a_pickle_from_a_newer_version_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("torch_covshift.state.model.FORMAT_VERSION", FORMAT_VERSION + 1)
        saved = pickle.dumps(cs.KernelRidge(RBF()).fit(X, Y))
    with pytest.raises(cs.StateError, match="needs an upgrade"):
        pickle.loads(saved)


def test_column_names_survive():
    names = ["a.b", 'say "hi"', "größe"]
    model = cs.KernelRidge(RBF([1.0, 2.0, 3.0])).fit(pd.DataFrame(X.numpy(), columns=names), Y)
    swapped = pd.DataFrame(QUERY.numpy(), columns=names).iloc[:, ::-1]
    assert torch.equal(reloaded(model, cs.KernelRidge(RBF()))(swapped), model(QUERY))


def test_loaded_state_goes_where_the_model_was_moved(device):
    model = cs.KernelRidge(RBF()).fit(X, Y)
    assert reloaded(model, cs.KernelRidge(RBF()).to(device).float()).coefficients.device.type == device.type


class Laplace(nn.Module):
    def __init__(self, power, rate):
        super().__init__()
        self.power, self.rate = power, nn.Parameter(torch.tensor(rate))

    def forward(self, x, z):
        return (-self.rate * torch.cdist(x, z, p=self.power)).exp()


def network():
    convolution = nn.Sequential(nn.Unflatten(1, (1, 3)), nn.Conv1d(1, 2, 3, padding=1, padding_mode="circular"))
    return nn.Sequential(convolution, nn.TransformerEncoderLayer(3, 1, 4, 0.0, batch_first=True), nn.Flatten())


@pytest.mark.parametrize(
    "make",
    [
        lambda saved: Sum(Laplace(1, 0.3), Laplace(2, 0.5)) if saved else Sum(Laplace(2, 1.0), Laplace(1, 1.0)),
        lambda saved: Warped(RBF(), network()),
        lambda saved: Warped(RBF(), nn.Identity()) + Warped(RBF(), lambda x: x.tanh()) + Warped(RBF(), lambda x: -x),
        lambda saved: Warped(Linear(), torch.sin),
    ],
    ids=["class", "network", "functions", "features"],
)
def test_a_users_own_parts_are_taken_from_the_model_that_loads(make):
    model = cs.KernelRidge(make(True)).fit(X, Y)
    assert torch.equal(reloaded(model, cs.KernelRidge(make(False)))(QUERY), model(QUERY))
    with pytest.raises(cs.StateError, match="construct the model with one"):
        reloaded(model, cs.KernelRidge(RBF()))


leaves = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(allow_nan=False),
    st.text(max_size=3),
    st.sampled_from([torch.float32, X[:0], X[0, 0], X.T, X.bfloat16(), X > 0, X.numpy()[::-1]]),
)
keys = st.text("a0.", max_size=3)
trees = st.recursive(leaves, lambda items: st.lists(items) | st.tuples(items, items) | st.dictionaries(keys, items))


@given(trees)
def test_any_tree_survives(tree):
    model = Model()
    model.state = [tree]
    found = reloaded(model, Model()).state
    assert repr(found) == repr([tree])
    assert fingerprint(found) == fingerprint([tree]) != fingerprint([tree, 1])


def test_keys_with_dots_do_not_collide():
    model = Model()
    model.state = {"a": {"b": X}, "a.b": Y}
    torch.testing.assert_close(reloaded(model, Model()).state, model.state)


class Interrupting(RBF):
    calls_left = -1

    def formula(self, pairs):
        Interrupting.calls_left -= 1
        if Interrupting.calls_left == 0:
            raise KeyboardInterrupt
        return super().formula(pairs)


@pytest.mark.parametrize("solver", [None, ConjugateGradient(), Nystrom(9, method="cg")], ids=repr)
def test_an_interrupted_fit_leaves_the_earlier_one(solver):
    model = cs.KernelRidge(Interrupting(), solver=solver).fit(X, Y)
    before = model(QUERY)
    for calls in range(1, 100):
        Interrupting.calls_left = calls
        try:
            model.fit(X[:30], -Y[:30])
            break
        except KeyboardInterrupt:
            assert torch.equal(model(QUERY), before)
            assert torch.is_grad_enabled()
    Interrupting.calls_left = -1
    assert 1 < calls < 99


@pytest.mark.parametrize("outputs", [None, 2])
def test_a_warm_start_saves_iterations_and_keeps_the_answer(outputs, device):
    x, y, weights, query = problem(600, outputs=outputs, device=device)
    weights[:5] = 0
    model = cs.KernelRidge(Matern(1.5), 1e-4, ConjugateGradient(max_rank=30))
    cold = model.fit(x, y, weights).solution.iterations
    assert model.fit(x, y, weights, start=model.coefficients).solution.iterations == 0
    assert model.fit(x, y + 1e-3 * y.roll(1, 0), weights, start=model.coefficients).solution.iterations < 0.7 * cold
    expected = reference.ridge(reference.matern(1.5), x, y, query, 1e-4, weights)
    for start in (copy.deepcopy(model).fit(x[:550], y[:550]).coefficients, 1e9 * y, np.zeros(y.shape)):
        assert relative_error(model.fit(x, y, weights, start=start)(query), expected) < 1e-3
    with pytest.raises(ValueError, match="start has 600 rows"):
        model.fit(x[:9], y[:9], start=y)


@pytest.mark.parametrize(
    ("kernel", "solver", "width"),
    [
        (RBF(), None, 3),
        (2 * Matern(0.5, [2.0] * 6) + RationalQuadratic(), None, 6),
        (Polynomial(2), None, 3),
        (Sobolev(), None, 1),
        (Warped(RBF(), nn.Linear(3, 2)), Nystrom(9), 3),
        (RBF(), RandomFeatures(10), 3),
    ],
)
def test_export(kernel, solver, width, device):
    x, y, _, query = (part.abs() for part in problem(40, width, dtype=torch.float32, device=device))
    model, buffer = cs.KernelRidge(kernel, solver=solver).fit(x, y).to(device), io.BytesIO()
    program = torch.export.export(model, (query[:5].clone(),), dynamic_shapes=({0: torch.export.Dim("rows")},))
    torch.export.save(program, buffer)
    loaded = torch.export.load(io.BytesIO(buffer.getvalue())).module()
    torch.testing.assert_close(loaded(query), model(query), rtol=1e-4, atol=1e-4)
    assert type(model(query)) is torch.Tensor


def test_a_class_that_moves_keeps_its_saved_name(monkeypatch):
    model = cs.KernelRidge(RBF()).fit(X, Y)
    before = model.state_dict()
    for kind in (RBF, cs.KernelRidge, type(model.solution)):
        monkeypatch.setattr(kind, "__module__", "torch_covshift.elsewhere")
    assert torch.equal(model.state_dict()["layout"], before["layout"])
    assert torch.equal(reloaded(model, cs.KernelRidge(RBF()))(QUERY), model(QUERY))


def test_a_saved_name_has_one_class_and_a_dataclass_needs_one():
    @dataclasses.dataclass
    class Unnamed:
        value: int

    with pytest.raises(ValueError, match="already saved as 'RBF'"):
        saved_as("RBF")(Unnamed)
    model = Model()
    model.state = Unnamed(1)
    with pytest.raises(TypeError, match="saved_as"):
        model.state_dict()
