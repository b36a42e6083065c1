import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

import torch_covshift as cs
from tests import reference
from torch_covshift.kernels import RBF, Warped
from torch_covshift.runtime.precision import full_precision

FIT_AND_FORK = """
import os, signal, torch, torch_covshift as cs
torch.set_num_threads(2)
x = torch.linspace(0, 9, 6000).view(-1, 2)
def fit():
    return cs.KernelRidge(cs.kernels.RBF()).fit(x, x[:, 0].sin())(x)
before = fit()
if os.fork() == 0:
    signal.alarm(50)
    os._exit(not torch.equal(fit(), before))
assert os.wait()[1] == 0 and torch.equal(fit(), before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_child_forked_after_a_fit_can_use_threads():
    environment = os.environ | {"OMP_WAIT_POLICY": "passive"}
    subprocess.run([sys.executable, "-c", FIT_AND_FORK], cwd=Path(__file__).parents[2], env=environment, check=True)


def test_threads_that_share_a_model_leave_its_network_as_it_was():
    x, y, _, query = reference.problem(100)
    model = cs.KernelRidge(Warped(RBF(), nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3)))).fit(x, y)
    expected = model(query)
    with ThreadPoolExecutor(4) as pool:
        assert all(torch.equal(found, expected) for found in pool.map(model, [query] * 400))
    assert {value.dtype for value in model.solution.kernel.transform.parameters()} == {torch.float32}


def test_tf32_stays_off_until_the_last_of_overlapping_fits_ends(request):
    settings, first, second = torch.backends.cuda.matmul, full_precision(), full_precision()
    request.addfinalizer(partial(setattr, settings, "fp32_precision", settings.fp32_precision))
    settings.fp32_precision = "tf32"
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        assert settings.fp32_precision == "ieee"
    assert settings.fp32_precision == "tf32"
