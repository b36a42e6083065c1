import numpy as np
import pytest
import torch
from scipy import stats

from tests.simulated_cuda import CUDA, simulated_cuda
from torch_covshift.runtime.randomness import exponential, normal, random_stream, shuffled, uniform_at

CPU, LONG = torch.device("cpu"), 70_000
DRAWS = {
    "expon": exponential,
    "norm": lambda count, random, device: normal((count // 2, 2), random, device).flatten(),
    "uniform": lambda count, random, device: shuffled(count, random, device).double() / count,
}


@pytest.mark.parametrize("name", DRAWS)
def test_long_draws_are_made_on_the_card_and_are_independent(name):
    with simulated_cuda() as card:
        random = random_stream(3, "test")
        draws = [DRAWS[name](LONG, stream, CUDA) for stream in (random, random, random_stream(3, "test"))]
        assert card.moved == 0
        first, second, again = (part.cpu().numpy() for part in draws)
    assert (first == again).all() and stats.kstest(first, name).pvalue > 0.01
    assert np.abs(np.corrcoef([first[1:], first[:-1], second[1:], np.arange(LONG - 1)]) - np.eye(4)).max() < 0.015


@pytest.mark.parametrize("name", DRAWS)
def test_short_draws_are_the_same_on_every_device(name):
    with simulated_cuda():
        found = DRAWS[name](100, random_stream(0, "test"), CUDA).cpu()
    assert torch.equal(found, DRAWS[name](100, random_stream(0, "test"), CPU))


@pytest.mark.parametrize("place", [CPU, CUDA], ids=str)
def test_draws_by_position_do_not_depend_on_the_cuts(place):
    with simulated_cuda():
        whole, *parts = (uniform_at(range(*ends), LONG, 0, "test", place) for ends in [(LONG,), (9,), (9, LONG)])
        assert torch.equal(whole, torch.cat(parts)) and stats.kstest(whole.cpu().numpy(), "uniform").pvalue > 0.01
