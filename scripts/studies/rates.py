"""The unweighted fit attains the minimax rates in n and in B."""

from functools import partial

import torch_covshift as cs
from torch_covshift import theory

from .drawing import curve, finish, guide, legend_below, panels
from .exponents import fit_exponent
from .instances import SOBOLEV, decaying, finite_rank
from .sweeps import repeated

COUNTS, FIXED_BOUND = [2000, 4000, 8000, 16_000, 32_000, 64_000], 4
BOUNDS, FIXED_COUNT = [4, 8, 16, 32, 64], 64_000
NOISE_VARIANCE = 0.01
CASES = {
    "sign pair, rank 10": (finite_rank(10), partial(theory.SignShift, width=10)),
    "two-step pair, Sobolev": (SOBOLEV, theory.TwoStepShift),
    "sign pair, decay j^-4": (decaying(2, 24), partial(theory.SignShift, width=24)),
}


def trial(draw, count, bound):
    errors = {}
    for name, (instance, family) in CASES.items():
        shift, truth = family(bound), repeated(instance.truth, 4)
        penalty = theory.bounded_penalty(count, bound, noise_variance=NOISE_VARIANCE, **instance.spectrum)
        model = cs.KernelRidge(instance.kernel, penalty, intercept=False)
        model.fit(*draw.labelled(shift, truth, count, NOISE_VARIANCE))
        errors[name] = (draw.error if instance is SOBOLEV else draw.affine_error)(model, truth, shift).mean()
    return errors


def run(lab, exponents):
    counts, count = [lab.rows(count) for count in COUNTS], lab.rows(FIXED_COUNT)
    in_n = lab.sweep("rates_n", "n", counts, 20, partial(trial, bound=FIXED_BOUND))
    in_b = lab.sweep("rates_b", "B", BOUNDS, 20, lambda draw, bound: trial(draw, count, bound))
    figure, axes = panels(f"In n, at B = {FIXED_BOUND}", f"In B, at n = {count:,}")
    for panel, sweep, sign in zip(axes, (in_n, in_b), (-1, 1)):
        for index, (name, (instance, _)) in enumerate(CASES.items()):
            exponents.append(fit_exponent(f"unweighted error, {name}", sweep, name, sign * instance.power))
            curve(panel, sweep, name, ls="none")
            label = None if index else "predicted slopes"
            guide(panel, sweep.values, sweep.results[name].mean(0), sign * instance.power, label)
        finish(panel, sweep.axis, ticks=sweep.values)
    legend_below(figure, axes[0])
    return {"rates": figure}
