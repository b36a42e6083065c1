import pytest
import torch

from tests.simulated_cuda import CONSUMER, CUDA, DATA_CENTRE, simulated_cuda
from torch_covshift.kernels import RBF, Linear, RationalQuadratic
from torch_covshift.operators import build_operator
from torch_covshift.runtime.rates import slowdown, throughput

CPU = torch.device("cpu")


@pytest.mark.parametrize(("card", "expected"), [(DATA_CENTRE, 2), (CONSUMER, 64)])
def test_rates_follow_the_card(card, expected):
    with simulated_cuda(card=card):
        assert (slowdown(torch.float32, CUDA), slowdown(torch.float64, CUDA)) == (1, expected)
        assert slowdown(torch.float64, CPU) == 2 and 100 < throughput(CUDA) < 500
    assert throughput(CPU) == torch.get_num_threads() / 2


@pytest.mark.parametrize("kernel", [RBF(), RationalQuadratic(), 2 * RBF() + Linear()], ids=["rbf", "formula", "sum"])
def test_float64_products_are_priced_at_the_card_s_rate(kernel):
    def dearer(card):
        with simulated_cuda(card=card):
            x = torch.linspace(0, 1, 9000, device=CUDA).view(-1, 3)
            single, double = (build_operator(kernel, x, x, dtype).cost(1) for dtype in (torch.float32, torch.float64))
        return double / single

    assert dearer(DATA_CENTRE) == pytest.approx(2, rel=0.1) and dearer(CONSUMER) == pytest.approx(64, rel=0.2)
