"""Least squares over the unit ball falls behind ridge regression, whose best fit leaves the ball as B grows."""

import torch_covshift as cs
from torch_covshift import theory

from .drawing import curve, finish, guide, legends_inside, panels
from .exponents import fit_exponent
from .sweeps import Sweep, repeated

BOUNDS, COUNT, TERMS = [1, 3, 10, 25, 50, 100, 200], 8000, 500
KERNEL = cs.kernels.Mercer(theory.PolynomialDecay(1).eigenvalues(TERMS))
TRUTH = repeated(lambda x: x[:, 0], 32)
NOISE_PART = "all but the first feature"


def trial(draw, count, bound):
    shift = theory.SignShift(bound, TERMS, hidden="first")
    x, y = draw.labelled(shift, TRUTH, count)
    ridge = cs.KernelRidge(KERNEL, (4 / count) ** (2 / 3) * bound ** (-1 / 3), intercept=False).fit(x, y)
    ball = cs.ConstrainedRegression(KERNEL, radius=1.0, intercept=False).fit(x, y)
    squared_norm, first_slope = ridge.hilbert_norm**2, ridge(x.new_ones(1, TERMS).tril())[0]
    return {
        "constrained": draw.affine_error(ball, TRUTH, shift).mean(),
        "ridge": draw.affine_error(ridge, TRUTH, shift).mean(),
        "whole fit": squared_norm.mean(),
        NOISE_PART: (squared_norm - first_slope**2).mean(),
    }


def run(lab, exponents):
    count = lab.rows(COUNT)
    sweep = lab.sweep("ball", "B", BOUNDS, 8, lambda draw, bound: trial(draw, count, bound))
    exponents.append(fit_exponent(f"squared norm of the ridge fit, {NOISE_PART}", sweep, NOISE_PART, 1 / 2))
    exponents.extend(
        fit_exponent(f"{key} error, first feature hidden", sweep, key, None) for key in ("constrained", "ridge")
    )
    return {"ball": draw_figure(sweep, count)}


def draw_figure(sweep, count):
    figure, (errors, ratio, norms) = panels("Errors", "Constrained over ridge", "Norm of the ridge fit")
    for key in ("constrained", "ridge"):
        curve(errors, sweep, key)
    rates = [theory.minimax_rate(count, bound, smoothness=1) for bound in sweep.values]
    errors.plot(sweep.values, rates, "k--", lw=1, label="minimax rate $(B/n)^{2/3}$")
    errors.plot(sweep.values, sweep.values**3 / count**2, "k:", label="$B^3/n^2$")
    finish(errors, "B", ticks=sweep.values)
    errors.set_ylim(bottom=5e-4)
    paired = {"ratio": sweep.results["constrained"] / sweep.results["ridge"]}
    curve(ratio, Sweep("B", sweep.values, paired), "ratio", label="_hidden")
    ratio.axhline(1, color="grey", lw=1)
    finish(ratio, "B", "ratio of errors", sweep.values)
    ratio.set_yscale("linear")
    for key, colour in (("whole fit", "C1"), (NOISE_PART, "C2")):
        curve(norms, sweep, key, color=colour)
    guide(norms, sweep.values, sweep.results[NOISE_PART].mean(0), 1 / 2, "slope 1/2")
    norms.axhline(1, color="grey", lw=1, label="the truth, and the ball")
    finish(norms, "B", "squared Hilbert norm", sweep.values)
    legends_inside(figure)
    return figure
