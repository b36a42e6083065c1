"""Patches against dense NumPy solves."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import reference
from torch_covshift import kernel_operator
from torch_covshift.kernels import Linear, Matern
from torch_covshift.kernels.levels import SameLevel
from torch_covshift.search import patch_levels, patchwork
from torch_covshift.search.families import Layout, with_levels
from torch_covshift.search.patches import cut_into_patches
from torch_covshift.search.patchwork import Patches, PatchSystem
from torch_covshift.selection.sizes import Sizes

DAMPING = 0.05


def problem(count, device="cpu", levels=15):
    """Two numbers and a code, two outputs, uneven weights, and queries of which some have a new level."""
    x, y, weights, query = reference.problem(count, 2, 2, device)
    random = np.random.default_rng(1)
    codes, new = (x.new_tensor(random.integers(low, levels, (len(rows), 1))) for low, rows in ((0, x), (-1, query)))
    x, query = torch.cat([x, codes], 1), torch.cat([query, new], 1)
    kernel = with_levels(Matern(1.5, 0.7) + 0.1 * Linear(), x, Layout(2, 2, 2, torch.arange(2), torch.ones(2)))
    return kernel, x, y + (3 * codes).sin() / 4 + 5, weights, query


def formula(x, z):
    x, z = reference.array(x), reference.array(z)
    return reference.matern(1.5, 0.7)(x[:, :2], z[:, :2]) + 0.1 * x[:, :2] @ z[:, :2].T + 0.03 * (x[:, 2:] == z[:, 2])


@pytest.mark.parametrize("damping", [DAMPING, 1e-5], ids=["float32", "float64"])
def test_one_patch_is_the_exact_fit_however_few_the_centres(damping, device):
    kernel, x, y, weights, query = problem(120, device)
    model, residuals = PatchSystem(kernel, x, query, Patches(10, 120, 0)).fit(y, damping, weights)
    expected = reference.ridge(formula, x, y, query, damping / 120, weights)
    assert reference.relative_error(model(query) - 5, expected - 5) < 1e-3
    without = reference.ridge(formula, x[1:], y[1:], x[:1], damping / 119, weights[1:])
    np.testing.assert_allclose(reference.array(y[:1] - residuals[:1]), without, atol=1e-3)


@pytest.mark.parametrize("wide", [0, 100], ids=["between rows", "between features"])
def test_patches_are_exact_with_every_row_a_centre_for_levels_within_and_across_them(wide, device, monkeypatch):
    monkeypatch.setattr(patchwork, "_WIDE", wide)
    kernel, x, y, weights, query = problem(120, device, levels=60)
    query[0, 2] = 1000  # as a level of a held-out group may be
    system = PatchSystem(kernel, x, None, Patches(120, 40, 0))
    assert system.local.sum() > 10 and (system.places >= 0).sum() > 10
    model, residuals = system.fit(y, DAMPING, weights)
    expected = reference.ridge(formula, x, y, query, DAMPING / 120, weights)
    assert reference.relative_error(model(query) - 5, expected - 5) < 1e-3
    for row in range(0, 120, 20):
        kept = torch.arange(120, device=device) != row
        without = reference.ridge(formula, x[kept], y[kept], x[~kept], DAMPING / 119, weights[kept])
        np.testing.assert_allclose(reference.array((y - residuals)[~kept]), without, atol=1e-3)


def test_rows_are_one_patch_if_joining_their_levels_would_cost_more():
    codes, sizes = torch.arange(3000.0)[:, None].expand(-1, 4) // 3, Sizes()
    assert [Patches.for_rows(codes, width, sizes, 0).rows for width in (1, 3, 4)] == [3000, 1000, 1000]


def test_many_patches_are_nearer_the_exact_fit_than_their_centres_alone():
    kernel, x, y, weights, query = problem(900)
    expected = reference.ridge(formula, x, y, query, DAMPING / 900, weights)
    errors = []
    for rows in (130, 4):
        model, _ = PatchSystem(kernel, x, query, Patches(30, rows, 0)).fit(y, DAMPING, weights)
        errors.append(reference.relative_error(model(query) - 5, expected - 5))
    assert errors[0] < min(0.05, errors[1] / 1.5)


def test_a_left_out_prediction_does_not_depend_on_its_own_label():
    kernel, x, y, weights, query = problem(300)
    system, changed = PatchSystem(kernel, x, query, Patches(20, 70, 0)), y.clone()
    changed[7] += 10
    before, after = (labels - system.fit(labels, DAMPING, weights)[1] for labels in (y, changed))
    torch.testing.assert_close(after[7], before[7], atol=2e-3, rtol=0)
    assert (after - before).abs().max() > 0.5


def test_predictions_are_smooth_and_independent_of_the_batch():
    kernel, x, y, weights, query = problem(300)
    model, _ = PatchSystem(kernel, x, query, Patches(20, 70, 0)).fit(y, DAMPING, weights)
    torch.testing.assert_close(torch.cat([model(row[None]) for row in query]), model(query))
    assert model(query[:0]).shape == (0, 2)
    assert torch.autograd.gradcheck(
        lambda rows: model(torch.cat([rows, query[:4, 2:]], 1)), query[:4, :2].clone().requires_grad_()
    )
    line = torch.linspace(-2, 2, 2001).double()[:, None] * x.new_tensor([1, 0.7, 0])
    assert model(line).diff(dim=0).abs().max() < 0.01


def test_the_fit_is_the_same_without_room_to_keep_the_patches(monkeypatch):
    kernel, x, y, weights, query = problem(300)
    system = PatchSystem(kernel, x, query, Patches(20, 70, 0))
    kept = system.fit(y, DAMPING, weights)[0](query)
    monkeypatch.setattr(patchwork, "_MOST_KEPT_BYTES", 30_000)
    torch.testing.assert_close(system.fit(y, DAMPING, weights)[0](query), kept)


def test_levels_past_the_limit_have_no_effect_and_the_most_frequent_keep_theirs(monkeypatch):
    monkeypatch.setattr(patch_levels, "MOST_LEVELS", 5)
    kernel, x, y, weights, query = problem(300)
    model, _ = PatchSystem(kernel, x, query, Patches(20, 70, 0)).fit(y, DAMPING, weights)
    counts, has_effect = x[:, 2].long().bincount(), model.effects[0, :-1, 0] != 0
    assert has_effect.sum() == 5 and counts[has_effect].min() >= counts[~has_effect].max()


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(1, 200), st.integers(2, 60), st.sampled_from([1, 2, 1000]))
def test_patches_hold_each_row_once_and_their_weights_add_up_to_one(count, most_rows, values):
    points = torch.from_numpy(np.random.default_rng(count).integers(values, size=(count, 3))).double()
    patches, cuts = cut_into_patches(points, most_rows)
    assert sorted(torch.cat(patches).tolist()) == list(range(count))
    assert max(map(len, patches)) <= most_rows
    weights = cuts(torch.cat([points, points + 1e6]))
    assert (weights >= 0).all()
    torch.testing.assert_close(weights.sum(1), torch.ones(2 * count).double())
    assert all((weights[rows, patch] > 0).all() for patch, rows in enumerate(patches))


def test_the_operator_of_levels_is_their_matrix(device):
    _, x, y, _, query = problem(60, device)
    operator, expected = kernel_operator(SameLevel(), query[:, 2], x[:, 2]), (query[:, 2:] == x[:, 2]).double()
    torch.testing.assert_close(SameLevel()(query[:, 2], x[:, 2]), expected)
    torch.testing.assert_close(operator.block(), expected)
    torch.testing.assert_close(operator @ y, expected @ y)
