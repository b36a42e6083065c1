import benchmark_shift
import numpy as np
import pytest


def test_the_split_shifts_the_features():
    task = benchmark_shift.make_task("concrete", 2.5, 300)
    assert task.x.shape == (300, 8)
    assert np.abs(benchmark_shift.standardise(task.x_target, task.x).mean(0)).max() > 0.8


@pytest.mark.parametrize(
    "peer", [benchmark_shift.tuned_rbf, benchmark_shift.boosting, benchmark_shift.gaussian_process]
)
def test_each_peer_learns(peer):
    task = benchmark_shift.make_task("concrete", 0.0, 150)
    assert benchmark_shift.peer_error(peer, task) < 0.4 * task.y_target.var()
