"""The speed of two one-thread gloo ranks on loopback against one, fitting the flights table in float32.

Cases with more rows than the table has repeat it. Every rank factors the m x m matrices of the feature solvers, so
their speed-up grows with the rows.
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

import tables
import torch
import torch.distributed as dist
from measure import header, row

import torch_covshift as cs

CASES = [  # a name, the solver and its rows
    ("exact", cs.solvers.ConjugateGradient(), 60_000),
    *(("Nystrom, 1,000 centres", cs.solvers.Nystrom(1000), count) for count in (320_000, 1_280_000)),
    *(("1,000 random features", cs.solvers.RandomFeatures(1000), count) for count in (320_000, 1_280_000)),
]
RUNS = 2


def run_rank(rank, size, folder, x, y, shrink):
    """Saves the least wall time of each case, and its predictions."""
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", store=dist.FileStore(str(folder / f"store{size}"), size), rank=rank, world_size=size
    )
    results = []
    for _, solver, count in CASES:
        own = torch.arange(count // shrink).tensor_split(size)[rank] % len(x)
        shard = x[own], y[own]
        model, times = cs.KernelRidge(cs.kernels.RBF(2.0), 1e-5, solver), []
        for _ in range(RUNS):
            dist.barrier()
            start = time.perf_counter()
            model.fit(*shard, group=dist.group.WORLD if size > 1 else None)
            dist.barrier()
            times.append(time.perf_counter() - start)
        results.append((min(times), model(x[-2000:])))
    if rank == 0:
        torch.save(results, folder / f"{size}.pt")
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a fortieth of the rows, to check that it runs")
    shrink = 40 if parser.parse_args().quick else 1
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", GLOO_SOCKET_IFNAME=loopback)
    x, y = (torch.tensor(part, dtype=torch.float32) for part in tables.standardised("flights"))
    with tempfile.TemporaryDirectory() as folder:
        for size in (1, 2):
            torch.multiprocessing.spawn(run_rank, (size, Path(folder), x, y, shrink), size)
        one, two = (torch.load(Path(folder) / f"{size}.pt") for size in (1, 2))
    header("solver", "rows", "one rank, s", "two ranks, s", "speed-up", "difference in predictions")
    for (name, _, count), (alone, expected), (shared, found) in zip(CASES, one, two):
        row(name, count // shrink, alone, shared, alone / shared, float((found - expected).norm() / expected.norm()))


if __name__ == "__main__":
    main()
