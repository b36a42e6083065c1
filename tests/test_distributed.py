"""Gloo ranks on loopback, with uneven and empty shards, against the fit of a single process."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import torch_covshift as cs
from tests import ranks, reference
from tests.simulated_cuda import simulated_cuda

pytestmark = pytest.mark.xdist_group("ranks")

_HANG_SECONDS = 300


def run(size, folder, *arguments):
    """Each rank's outcomes, or None if it has none."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    settings = {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1", "PYTHONPATH": str(Path(cs.__file__).parents[1])}
    processes = [
        subprocess.Popen(
            [sys.executable, "-P", ranks.__file__, str(rank), str(size), folder, *arguments],
            env=os.environ | settings,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        for rank in range(size)
    ]
    with ThreadPoolExecutor(size) as pool:
        try:
            lines = list(pool.map(lambda process: process.stdout.readline(), processes, timeout=_HANG_SECONDS))
        finally:
            for process in processes:
                process.kill()
    for process in processes:
        process.communicate()
    return [torch.load(folder / f"{rank}.pt") if line else None for rank, line in enumerate(lines)]


@pytest.fixture(scope="module", params=[2, 3])
def outcomes(request, tmp_path_factory):
    return run(request.param, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("name", [name for name in ranks.JOBS if name != "truncation"])
def test_every_rank_gets_the_fit_of_a_single_process(outcomes, name):
    expected = ranks.JOBS[name](*ranks.data(), None)
    spread = (expected - expected.mean(-2, keepdim=True)).norm()
    assert (outcomes[0][name] - expected).norm() < 1e-3 * spread
    for outcome in outcomes[1:]:
        torch.testing.assert_close(outcome[name], outcomes[0][name], rtol=1e-9, atol=1e-9)


def test_the_sharded_exact_fit_matches_the_reference(outcomes):
    x, y, weights, query = ranks.data()
    expected = reference.ridge(reference.rbf(), x, y, query, 1e-4, weights)
    assert reference.relative_error(outcomes[-1]["cg float64"], expected) < 1e-7


def test_truncation_counts_the_rows_of_all_ranks(outcomes):
    assert torch.cat([outcome["truncation"] for outcome in outcomes]).tolist() == [ranks.ROWS**0.5] * ranks.ROWS


@pytest.mark.parametrize("fault", ranks.FAULTS)
def test_bad_input_on_one_rank_is_an_error_on_all(outcomes, fault):
    assert all(ranks.FAULTS[fault][1] in outcome[fault] for outcome in outcomes)


@pytest.mark.parametrize("stop", ["exit", "raise"])
def test_a_rank_lost_in_the_middle_of_a_solve_is_an_error_on_all(stop, tmp_path):
    *others, last = run(3, tmp_path, stop)
    assert last is None if stop == "exit" else "negative dimension" in last
    assert all("lost contact" in outcome for outcome in others)


def test_a_group_must_be_a_process_group():
    with pytest.raises(TypeError, match="group must be"):
        cs.truncate([1.0], group="world")


def test_host_rows_travel_by_way_of_the_card_in_a_group_that_takes_only_cuda_tensors(monkeypatch):
    def all_reduce(tensor, group):
        if not tensor.is_cuda:
            raise RuntimeError("No backend type associated with device type cpu")

    group = mock.Mock(spec=dist.ProcessGroup, bound_device_id=None)
    monkeypatch.setattr(dist, "all_reduce", all_reduce)
    monkeypatch.setattr(dist, "all_gather_object", lambda values, value, group: None)
    for name, answer in {"get_rank": 0, "get_world_size": 1, "get_backend_config": "cuda:nccl"}.items():
        monkeypatch.setattr(dist, name, lambda group, answer=answer: answer)
    with simulated_cuda():
        found = ranks.JOBS["cg"](*ranks.data(), group)
        assert found.device.type == "cpu"
    assert reference.relative_error(found, ranks.JOBS["cg"](*ranks.data(), None)) < 1e-4
