import pytest
import torch

from torch_covshift.selection import sizes
from torch_covshift.selection.sizes import Sizes, sizes_for


@pytest.fixture
def machine(monkeypatch):
    def sizes_on(device, gib, speed=1.0, float64_slowdown=2.0):
        monkeypatch.setattr(sizes, "free_bytes", lambda device: int(gib * 2**30))
        monkeypatch.setattr(sizes, "throughput", lambda device: speed)
        monkeypatch.setattr(sizes, "slowdown", lambda dtype, device: float64_slowdown)
        return sizes_for(torch.device(device))

    return sizes_on


@pytest.mark.parametrize("speed", [0.5, 1, 32])
def test_every_cpu_keeps_the_sizes_for_two_cores(machine, speed):
    assert machine("cpu", 2, speed) == Sizes(2500, 8000, 25_000, 2000, 4000)


def test_a_card_with_slow_float64_gains_exact_rows_but_few_dense_ones(machine):
    fast, consumer = machine("cuda", 80, 256), machine("cuda", 24, 256, 64)
    assert fast.exact_rows == consumer.exact_rows == 400_000
    assert consumer.centres == pytest.approx(4000, abs=1)
    assert fast.centres > 12_000


@pytest.mark.parametrize("gib", [0.25, 1, 6])
def test_dense_matrices_fit_in_memory(machine, gib):
    found = machine("cuda", gib, 256)
    assert 64 * max(found.leave_one_out_rows, found.centres, found.dense_target_rows) ** 2 <= gib * 2**30
