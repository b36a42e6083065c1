import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from torch_covshift import TruncatedLoss


@pytest.mark.parametrize(("options", "level"), [({}, 10), ({"second_moment": 4}, 20), ({"threshold": 3}, 3)])
def test_the_level_comes_from_the_whole_set(options, level, device):
    prediction, y = torch.tensor([[1.0], [2.0]], device=device), torch.zeros(2, device=device)
    with torch.device("meta"):
        loss = TruncatedLoss(100, **options)(prediction, y, np.array([0.5, np.inf]))
    assert loss.dtype == torch.float32
    assert loss.item() == (0.5 + 4 * level) / 2


@given(st.integers(0, 1000), st.sampled_from([1, 4, 12]))
def test_batches_average_to_the_whole_loss(seed, size):
    prediction, y, logs = torch.tensor(np.random.default_rng(seed).normal(size=(3, 12, 12)))
    ratios, loss = (2 * logs[0]).exp(), TruncatedLoss(12)
    batches = zip(prediction.split(size), y.split(size), ratios.split(size))
    expected = np.mean(np.minimum(ratios.numpy(), 12**0.5)[:, None] * (prediction - y).numpy() ** 2)
    assert np.mean([loss(*batch).item() for batch in batches]) == pytest.approx(expected)


def test_another_loss_and_no_gradient_for_the_ratios():
    logits, ratios = torch.zeros(2, 3, requires_grad=True), torch.tensor([1.0, 5.0], requires_grad=True)
    loss = TruncatedLoss(9, nn.CrossEntropyLoss(reduction="none"))(logits, torch.tensor([0, 2]), ratios)
    loss.backward()
    assert loss.item() == pytest.approx(2 * np.log(3))
    torch.testing.assert_close(logits.grad, torch.tensor([[-2, 1, 1], [3, 3, -6]]) / 6)
    assert ratios.grad is None


def test_half_precision_does_not_overflow():
    assert TruncatedLoss(4)(torch.tensor([1000.0]).half(), torch.zeros(1).half(), [2.0]).item() == 2e6


def test_training_finds_the_weighted_least_squares_line():
    x = torch.tensor(np.random.default_rng(0).normal(size=400))
    design, y, ratios = torch.stack([x, torch.ones_like(x)], 1), x**2, (1.5 * x - 1.125).exp()
    line, loss = torch.zeros(2, dtype=torch.float64, requires_grad=True), TruncatedLoss(400)
    optimiser = torch.optim.SGD([line], 0.02)
    for _ in range(400):
        optimiser.zero_grad()
        for rows in torch.arange(400).split(100):
            loss(design[rows] @ line, y[rows], ratios[rows]).backward()
        optimiser.step()
    expected = np.polyfit(x.numpy(), y.numpy(), 1, w=np.minimum(ratios.numpy(), 20) ** 0.5)
    np.testing.assert_allclose(line.detach(), expected, atol=1e-3)


def test_refusals():
    two = torch.ones(2)
    for call, message in [
        (lambda: TruncatedLoss(0), "num_rows"),
        (lambda: TruncatedLoss(9)(two, two, torch.ones(9)), "ratios has 9 rows"),
        (lambda: TruncatedLoss(9)(two, two, -two), "negative"),
        (lambda: TruncatedLoss(9)(torch.ones(2, 2), two, two), "y has shape"),
        (lambda: TruncatedLoss(9, nn.MSELoss())(two, two, two), "reduction='none'"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
