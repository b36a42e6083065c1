"""Layers whose kernels are now held in another form. saved_kernels.pt.xz has them as version 0.2.0 saved them.

That file is never rewritten: its point is that `write` ran on the earlier code.
"""

import io
import lzma
from pathlib import Path

import torch
from gpytorch import kernels as gk

import torch_covshift as cs
from torch_covshift.kernels import RBF, Matern, Mercer, Periodic, Polynomial, SpectralMixture

FILE = Path(__file__).with_suffix(".pt.xz")
KERNELS = {
    "own": lambda: 3 * RBF() + Matern(2.5, [1.0, 2.0]) * Polynomial() + Mercer([1.0, 0.3]),
    "repeating": lambda: Periodic(2.0) + SpectralMixture([1.0, 0.5], [0.3, 0.7], [0.2, 0.1]),
    "periodic": lambda: gk.ScaleKernel(gk.PeriodicKernel(active_dims=(1,))) + gk.PeriodicKernel() * gk.RBFKernel(),
    "mixture": lambda: gk.SpectralMixtureKernel(2, ard_num_dims=2),
}
X = torch.linspace(0, 9, 24, dtype=torch.float64).view(12, 2).sin()
Y = X.sum(1).cos()


def make(name):
    kernel = KERNELS[name]()
    return torch.nn.ModuleDict({"head": cs.RidgeHead(kernel, learn_penalty=True), "ridge": cs.KernelRidge(kernel)})


def outputs(modules):
    return [modules["head"](X, Y, X[:4] + 0.2).detach(), modules["ridge"](X[:4] + 0.2)]


def load():
    return torch.load(io.BytesIO(lzma.decompress(FILE.read_bytes())), weights_only=True)


def write():
    saved, buffer = {}, io.BytesIO()
    for name in KERNELS:
        modules = make(name)
        for number, parameter in enumerate(modules.parameters()):
            parameter.data += 0.1 * (number + 1)
        modules["ridge"].fit(X, Y)
        saved[name] = dict(modules.state_dict()), outputs(modules)
    torch.save(saved, buffer)
    FILE.write_bytes(lzma.compress(buffer.getvalue()))
