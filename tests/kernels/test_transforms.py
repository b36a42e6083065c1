import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torch_covshift.kernels.transforms import Metric, MonotoneWarp, Ramps, Rescale


def table(seed=0):
    """A continuous, a binary and a constant column."""
    random = np.random.default_rng(seed)
    return torch.from_numpy(np.column_stack([random.lognormal(size=50), random.random(50) < 0.2, np.ones(50)]))


def disturbed(transform, seed):
    for parameter in transform.parameters():
        parameter.data = torch.from_numpy(np.random.default_rng(seed).normal(size=parameter.shape))
    return transform.requires_grad_(False)


@given(st.integers(0, 99))
def test_a_warp_is_increasing_and_continuous(seed):
    grid = torch.linspace(-1, 9, 10001, dtype=torch.float64)[:, None].expand(-1, 3)
    steps = disturbed(MonotoneWarp(table(seed)), seed)(grid).diff(dim=0)
    assert 0 < steps.min() <= steps.max() < 0.03


def test_a_warp_starts_as_a_shift():
    x = table()
    torch.testing.assert_close(MonotoneWarp(x)(x), x - x.amin(0))


def test_ramps_span_the_piecewise_linear_curves_and_are_flat_outside():
    x = table()
    ramps = Ramps(x, pieces=4).requires_grad_(False)
    curve = np.interp(x[:, 0], [*ramps.starts[:4], x[:, 0].max()], [0, 3, -1, 2, 2.5])
    design = np.column_stack([ramps(x), np.ones(50)])
    assert design.shape[1] == 4 + 1 + 1
    np.testing.assert_allclose(design @ np.linalg.lstsq(design, curve)[0], curve, atol=1e-9)
    torch.testing.assert_close(ramps(x + 100), ramps(x + 200))


@pytest.mark.parametrize("kind", [Metric, MonotoneWarp, Ramps, Rescale])
def test_each_row_is_mapped_alone(kind, device):
    x, transform = table().to(device), disturbed(kind(table()), 1).to(device)
    torch.testing.assert_close(transform(x)[7:8], transform(x[7:8]))
    torch.testing.assert_close(transform(x.view(5, 10, 3)).flatten(0, 1), transform(x))
    assert len(transform(x[:0])) == 0
