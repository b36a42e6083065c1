"""One rank of the distributed tests: ``python ranks.py rank size folder [stop]`` saves the outcome of every job."""

import os
import sys
from datetime import timedelta
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist

import torch_covshift as cs
from torch_covshift.kernels import RBF, Linear, Matern, Polynomial, Sobolev
from torch_covshift.operators import choose
from torch_covshift.runtime.team import Team
from torch_covshift.solvers import Cholesky, ConjugateGradient, Nystrom, RandomFeatures, costs

ROWS = 900
CUTS = {1: [0, ROWS], 2: [0, 131, ROWS], 3: [0, 0, 777, ROWS]}  # the first of three ranks has no rows


def data(rank=0, size=1):
    """A rank's rows, labels and weights, and the queries of all."""
    random = np.random.default_rng(1)
    x, query = random.random((ROWS, 3)) * 3, random.random((40, 3)) * 3
    y = np.sin(x @ random.normal(size=(3, 2))) + 5 + 0.1 * random.normal(size=(ROWS, 2))
    weights, own = np.exp(x[:, 0] - 1.5) * (np.arange(ROWS) > 140), slice(*CUTS[size][rank : rank + 2])
    return tuple(map(torch.from_numpy, (x[own], y[own], weights[own], query)))


def fit(kernel, solver=None, intercept=True, dtype=torch.float64, width=3):
    def job(x, y, weights, query, group):
        model = cs.KernelRidge(kernel, 1e-4, solver, intercept).fit(x[:, :width].to(dtype), y, weights, group=group)
        return model(query[:, :width])

    return job


def path(solver, leave_one_out):
    def job(x, y, weights, query, group):
        fits = cs.ridge_path(RBF(), x, y, [1e-4, 1e-2], weights, solver, leave_one_out=leave_one_out, group=group)
        return fits.loo_residuals if leave_one_out else fits(query)

    return job


def stream(x, y, weights, query, group):
    batches = zip(x.split(100), y.split(100), weights.split(100))
    return cs.KernelRidge(RBF(), 1e-4, Nystrom(60)).fit(batches, group=group)(query)


def targeted(x, y, weights, query, group):
    return cs.KernelRidge(RBF(), 1e-4, Nystrom(300)).fit(x, y, weights, x_target=x[:9] + 0.1, group=group)(query)


def warm_start(x, y, weights, query, group):
    model = cs.KernelRidge(RBF(), 1e-4, ConjugateGradient()).fit(x, y, weights, group=group)
    assert model.fit(x, y, weights, start=model.coefficients, group=group).solution.iterations == 0
    return model(query)


def badly_scaled(x, y, weights, query, group):
    return cs.KernelRidge(Polynomial(3), 1e-10).fit(x + 300, y, weights, group=group)(query + 300)


def mixed_backends(x, y, weights, query, group):
    """As when only some machines have the CUDA toolkit: every other process has tiles that go by rows, like KeOps."""
    odd = Team(group).process % 2 == 1
    with (
        mock.patch.object(choose, "_FEWEST_FUSED_PAIRS", 10**12 if odd else 0),
        mock.patch.object(choose.TiledOperator, "divides_by_rows", odd),
    ):
        return fit(RBF() + 2 * Matern() + Linear(), ConjugateGradient())(x, y, weights, query, group)


def certified(x, y, weights, query, group):
    with (
        mock.patch.object(costs.CertifiedCosts, "most_centers", lambda _: 2000),
        mock.patch.dict(costs.MOST_DENSE_ROWS, cpu=0),
    ):
        model = cs.KernelRidge(RBF(), 1e-4).fit(x, y, weights, x_target=x[:9], group=group)
    assert model.solution.method == "certified"
    return model(query)


def constrained(x, y, weights, query, group):
    return cs.ConstrainedRegression(RBF(), 2.0).fit(x, y, weights, group=group)(query)


class Network(torch.nn.Module):
    """An encoder and a head in float32, beside a model that is fitted on its own."""

    def __init__(self):
        super().__init__()
        self.encoder = torch.nn.Linear(3, 2)
        self.encoder.weight.data, self.encoder.bias.data = torch.eye(2, 3) + 0.1, torch.zeros(2)
        self.head = cs.RidgeHead(2 * RBF(1.5), 1e-2, learn_penalty=True)
        self.ridge = cs.KernelRidge()

    def forward(self, x, y, query):
        return self.head(self.encoder(x), y, self.encoder(query)) + self.ridge(query)


def sharded(network, group):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    for part in (network.head, network) if group else ():
        fully_shard(part, mesh=DeviceMesh.from_group(group, "cpu"))
    return network


def trained_in_shards(x, y, weights, query, group):
    """FSDP2, and a checkpoint as docs/saving.md loads it. Every process has the same rows."""
    import torch.distributed.checkpoint as dcp
    from torch.distributed.tensor import DTensor

    x, y, _, query = (part[:40].float() for part in data())
    network = Network()
    network.ridge.fit(x, y - 5)
    optimiser = torch.optim.SGD(sharded(network, group).parameters(), lr=0.1)
    for _ in range(3):
        optimiser.zero_grad()
        (network(x[:20], y[:20], x[20:]) - y[20:]).square().mean().backward()
        optimiser.step()
    if group:
        folder = Path(sys.argv[3]) / "checkpoint"
        dcp.save(network.state_dict(), checkpoint_id=folder)
        network, entries = sharded(Network(), group), dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
        state = {key: torch.empty(entry.size, dtype=entry.properties.dtype) for key, entry in entries.items()}
        state |= {key: value for key, value in network.state_dict().items() if isinstance(value, DTensor)}
        dcp.load(state, checkpoint_id=folder)
        network.load_state_dict(state)
    return network(x, y, query).detach()


JOBS = {
    "median": fit(None),
    "fsdp": trained_in_shards,
    "default": fit(RBF()),
    "cholesky": fit(RBF(), Cholesky(), intercept=False),
    "cg": fit(RBF(), ConjugateGradient()),
    "cg float32": fit(Matern(1.5), ConjugateGradient(), dtype=torch.float32),
    "cg tiled": fit(RBF() * Polynomial(1) + Linear(), ConjugateGradient(backend="tiled"), intercept=False),
    "cg float64": fit(RBF(), ConjugateGradient(tol=1e-9, max_rank=60)),
    "nystrom": fit(RBF(), Nystrom(60)),
    "nystrom cg": fit(RBF(), Nystrom(60, "uniform", method="cg")),
    "features": fit(RBF(), RandomFeatures(101)),
    "features cg": fit(Matern(2.5), RandomFeatures(100, method="cg"), dtype=torch.float32),
    "polynomial": fit(Polynomial(2)),
    "badly scaled": badly_scaled,
    "sobolev": fit(Sobolev(), width=1),
    "path": path(ConjugateGradient(), False),
    "leave one out": path(Nystrom(60), True),
    "stream": stream,
    "targeted": targeted,
    "warm start": warm_start,
    "constrained": constrained,
    "certified": certified,
    "mixed backends": mixed_backends,
    "truncation": lambda x, y, weights, query, group: cs.truncate(weights.new_full((len(x),), 1e9), group=group),
}


FAULTS = {  # what the last rank alone changes in a call, and the words that every rank's error must hold
    "nan": (lambda x: {"x": x * torch.nan}, "x has NaN"),
    "length": (lambda x: {"x": x[1:]}, "lengths must match"),
    "negative": (lambda x: {"weights": -x[:, 0]}, "weights is negative"),
    "type": (lambda x: {"x": None}, "must hold numbers"),
    "width": (lambda x: {"x": x[:, :2]}, "disagree on the columns"),
    "penalty": (lambda x: {"penalty": 0.5}, "disagree on the settings"),
    "tolerance": (lambda x: {"solver": ConjugateGradient(tol=1e-2)}, "disagree on the settings"),
    "start": (lambda x: {"start": x[:, :2]}, "disagree on the settings"),
    "kernel": (lambda x: {"kernel": RBF(2.0)}, "disagree on the kernel"),
    "lengthscales": (lambda x: {"kernel": RBF([1.0, 2.0])}, "lengthscale has 2 values"),
}


def attempt(group, x, y, weights, kernel=None, penalty=1e-3, solver=None, **options):
    model = cs.KernelRidge(kernel or RBF(), penalty, solver or ConjugateGradient())
    try:
        model.fit(x, y, weights, group=group, **options)
    except (RuntimeError, TypeError, ValueError) as error:
        return str(error)
    return "no error"


class Failing(RBF):
    """Stops its rank in the middle of a solve."""

    def __init__(self, stop):
        super().__init__()
        self.stop, self._calls = stop, 0

    def forward(self, x, z):
        self._calls += x.dtype == torch.float32  # the checks before the solve are in float64
        if self._calls == 4 and dist.get_rank() == dist.get_world_size() - 1:
            os._exit(1) if self.stop == "exit" else torch.empty(-1)
        return torch.cdist(x, z).square().neg().exp()


def main(rank, size, folder, stop=None):
    store = dist.FileStore(str(folder / "store"), size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timedelta(hours=1))
    group, (x, y, weights, query) = dist.group.WORLD, data(rank, size)
    if stop:
        outcomes = attempt(group, x, y, weights, Failing(stop))
    else:
        arguments = {"x": x, "y": y, "weights": weights}
        outcomes = {
            name: attempt(group, **arguments | (change(x) if rank == size - 1 else {}))
            for name, (change, _) in FAULTS.items()
        }
        outcomes |= {name: job(x, y, weights, query, group) for name, job in JOBS.items()}
    torch.save(outcomes, folder / f"{rank}.pt")
    print("done", flush=True)
    sys.stdin.read()  # a rank that left would wake the others, and hide that they were hanging
    os._exit(0)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]), *sys.argv[4:])
