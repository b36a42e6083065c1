import pytest
import torch

from tests.simulated_cuda import CUDA, simulated_cuda
from torch_covshift.runtime import memory

CPU, MIB = torch.device("cpu"), 2**20


@pytest.fixture
def control_groups(tmp_path, monkeypatch):
    """Writes a tree of control groups, and makes the process a member."""

    def write(membership, files):
        for name, text in {"self": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        memory._limiting_groups.cache_clear()

    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "self")
    monkeypatch.setattr(memory, "_CONTROL_GROUPS", tmp_path)
    yield write
    memory._limiting_groups.cache_clear()


def test_the_limit_of_a_job_above_this_step_counts_and_cached_files_do_not(control_groups):
    job = {"memory.max": 100 * MIB, "memory.current": 90 * MIB, "memory.stat": f"anon 5\ninactive_file {30 * MIB}"}
    control_groups("0::/job/step", {"job/step/memory.max": "max"} | {f"job/{name}": job[name] for name in job})
    assert memory.free_bytes(CPU) == 40 * MIB
    with pytest.raises(ValueError, match="the fit needs"):
        memory.require_memory(41 * MIB, CPU, "the fit", "use fewer")


def test_a_container_of_the_first_version_sees_its_group_at_the_root(control_groups):
    files = {"limit_in_bytes": 64 * MIB, "usage_in_bytes": 20 * MIB, "stat": f"total_active_file {MIB}"}
    control_groups("5:cpu,cpuacct:/a\n4:memory:/docker/a", {f"memory/memory.{name}": files[name] for name in files})
    assert memory.free_bytes(CPU) == 45 * MIB


def test_without_a_limit_the_machine_s_memory_counts(control_groups):
    control_groups("0::/", {"memory.max": "max"})
    assert memory.free_bytes(CPU) > 100 * MIB


def test_only_failed_allocations_are_passed_over():
    kept = []
    with memory.unless_out_of_memory():
        kept.append(torch.empty(2**60, dtype=torch.uint8))
    with simulated_cuda(MIB), memory.unless_out_of_memory():
        kept.append(torch.empty(MIB, device=CUDA))
    assert not kept
    with pytest.raises(RuntimeError, match="negative"), memory.unless_out_of_memory():
        torch.empty(-1)
