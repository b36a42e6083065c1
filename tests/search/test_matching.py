import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torch_covshift as cs
from torch_covshift.search.matching import match_distances


def matched(x, target, mass=None, kernel=None, device="cpu"):
    x, target = (torch.tensor(rows, device=device) for rows in (x, target))
    mass = torch.ones_like(x[:, 0]) if mass is None else torch.tensor(mass)
    return match_distances(kernel or cs.kernels.RBF(), x, torch.arange(len(x), device=device), mass, target, 0).cpu()


@settings(max_examples=15)
@given(st.integers(0, 99), st.integers(1, 6), st.sampled_from([0.0, 1.0]), st.booleans())
def test_independent_rows_stay_alone_under_a_shift_that_the_ratio_explains(seed, width, move, rounded):
    x, target = np.random.default_rng(seed).normal(size=(2, 400, width))
    target[:, 0] += move
    x, target = (x.round(), target.round()) if rounded else (x, target)
    assert matched(x, target, np.exp(move * x[:, 0])).tolist() == list(range(400))


def test_twins_are_found_in_the_metric_of_the_kernel(device):
    random = np.random.default_rng(0)
    units = np.arange(300) // 5
    x = np.column_stack([random.normal(size=(60, 3))[units], 100 * random.normal(size=300)])
    target = random.normal(size=(300, 4)) * [1, 1, 1, 100]
    groups = matched(x, target, kernel=cs.kernels.RBF([1, 1, 1, 1e5]).to(device), device=device).view(60, 5)
    assert (groups == groups[:, :1]).all()
    assert len(groups.unique()) >= 30
