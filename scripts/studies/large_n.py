"""The rate out to a million rows: the exact fit against Nyström and random features, all for one Matern kernel."""

import math

import torch_covshift as cs
from torch_covshift import theory

from .drawing import curve, finish, guide, legend_below, panels
from .exponents import fit_exponent
from .instances import rough_wave
from .sweeps import Sweep

COUNTS, SHIFT, NOISE_VARIANCE = [4000, 16_000, 64_000, 250_000, 1_000_000], theory.TwoStepShift(4), 0.1
LENGTHSCALE = 0.2
SCALE = LENGTHSCALE / 2  # which makes the kernel as rough as min(x, z)
KERNEL = SCALE * cs.kernels.Matern(nu=0.5, lengthscale=LENGTHSCALE)


def exact_fit(x, y, penalty):
    """In O(n log n), because exp(-|x - z|) = g(x) g(z) min(g(x)^-2, g(z)^-2), with g(x) = exp(-x)."""

    def g(x):
        return (-x[:, 0] / LENGTHSCALE).exp()

    model = cs.KernelRidge(SCALE * cs.kernels.Sobolev(), penalty, intercept=False).fit(g(x) ** -2, y / g(x), g(x) ** 2)
    return lambda z: g(z) * model(g(z) ** -2)


def trial(draw, count):
    x, y = draw.labelled(SHIFT, rough_wave, count, NOISE_VARIANCE)
    penalty = theory.bounded_penalty(count, SHIFT.bound, smoothness=1, noise_variance=NOISE_VARIANCE)
    solvers = {
        "Nyström": cs.solvers.Nystrom(math.ceil(2 * count ** (1 / 3)), seed=draw.seed),
        "random features": cs.solvers.RandomFeatures(math.ceil(count**0.5), seed=draw.seed),
    }
    models = {"exact": exact_fit(x, y, penalty)}
    for name, solver in solvers.items():
        models[name] = cs.KernelRidge(KERNEL, penalty, solver, intercept=False).fit(x, y)
    return {name: draw.error(model, rough_wave, SHIFT) for name, model in models.items()}


def run(lab, exponents):
    sweep = lab.sweep("large_n", "n", [lab.rows(count) for count in COUNTS], 16, trial)
    figure, (errors, ratios) = panels("Errors", "Against the exact fit on the same rows")
    relative = Sweep("n", sweep.values, {name: found / sweep.results["exact"] for name, found in sweep.results.items()})
    for name, marker in zip(sweep.results, "ox^"):
        exponents.append(fit_exponent(f"error to n = {sweep.values[-1]:,}, {name}", sweep, name, -2 / 3))
        for panel, shown in ((errors, sweep), (ratios, relative)):
            curve(panel, shown, name, marker=marker, ms=6)
    guide(errors, sweep.values, sweep.results["exact"].mean(0), -2 / 3, "slope -2/3")
    finish(errors, "n", ticks=sweep.values)
    finish(ratios, "n", "ratio of errors", sweep.values)
    legend_below(figure, errors)
    ratios.set_yscale("linear")
    return {"large_n": figure}
