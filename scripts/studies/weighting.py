"""Unweighted, fully weighted and truncated fits under unbounded ratios: their spread, and rates in n and V^2."""

import math
from functools import partial
from itertools import product

import numpy as np
import torch

import torch_covshift as cs
from torch_covshift import theory

from .drawing import curve, finish, guide, legend_below, panels
from .exponents import fit_exponent
from .instances import decaying, finite_rank
from .sweeps import repeated

PAIRS = {
    "N(0, 0.9) to\nN(0, 1)": theory.GaussianShift(0.9, 1),
    "N(0, 0.55) to\nN(0, 1)": theory.GaussianShift(0.55, 1),
    "N(0, 1) to\nN(1.5, 1)": theory.GaussianShift(gap=1.5),
    "N(0, 1) to\nN(2.5, 1)": theory.GaussianShift(gap=2.5),
}
SPREAD_COUNT = 500
COUNTS, FIXED_MOMENT = [2000, 4000, 8000, 16_000, 32_000], 3
MOMENTS, FIXED_COUNT = [1.5, 3, 6, 12], 32_000
NOISE_VARIANCE = 0.01
CASES = {"rank 5": (5, finite_rank(5)), "decay j^-2": (255, decaying(1, 255))}
FITS = {  # the weighting, and the rule for the penalty
    "unweighted": ("unweighted", theory.minimax_rate),
    "fully weighted": ("fully weighted", theory.minimax_rate),
    "truncated": ("truncated at sqrt(n V²)", theory.minimax_rate),
    "truncated, log³ n in the penalty": ("truncated at sqrt(n V²)", theory.truncated_penalty),
}


def weightings(shift, x):
    ratio = shift.ratio(x)
    return {
        "unweighted": None,
        "fully weighted": ratio,
        "truncated at sqrt(n V²)": cs.truncate(ratio, second_moment=shift.second_moment),
        "truncated at sqrt(n)": cs.truncate(ratio),
    }


def spread_trial(draw, pair, count):
    """A straight line fitted to x and to x^2. Errors are distances to the best line under the target."""
    shift = list(PAIRS.values())[pair]
    mean, variance = shift.target_mean, shift.target_variance

    def best_lines(x):
        return torch.cat([x, 2 * mean * x + variance - mean**2], 1)

    x, y = draw.labelled(shift, lambda x: torch.cat([x, x**2], 1), count)
    model = cs.KernelRidge(cs.kernels.Linear(), 1 / count)
    return {
        name: draw.affine_error(model.fit(x, y, weights), best_lines, shift)
        for name, weights in weightings(shift, x).items()
    }


def waves(x, terms):
    """1, and then cosines and sines of the normal distribution function: bounded, and orthonormal under N(0, 1)."""
    numbers = torch.arange(terms, dtype=x.dtype, device=x.device)
    turns = torch.special.ndtr(x) * (numbers / 2).ceil() + (numbers % 2 == 0) / 4
    return turns.mul_(math.tau).cos_().mul_(math.sqrt(2)).where(numbers > 0, 1)


def rate_trial(draw, count, second_moment):
    shift, errors = theory.GaussianShift(gap=math.sqrt(math.log(second_moment))), {}
    x, noise = draw.labelled(shift, repeated(lambda x: 0 * x[:, 0], 8), count, NOISE_VARIANCE)
    weights = weightings(shift, x)
    for case, (terms, instance) in CASES.items():
        features, options = waves(x - shift.target_mean, terms), {"noise_variance": NOISE_VARIANCE, **instance.spectrum}
        y, units = instance.truth(features)[:, None] + noise, torch.eye(terms, dtype=x.dtype, device=x.device)
        for name, (weighting, rule) in FITS.items():
            model = cs.KernelRidge(instance.kernel, rule(count, second_moment, **options), intercept=False)
            coefficients = model.fit(features, y, weights[weighting])(units)
            errors[f"{case}, {name}"] = (coefficients.T - instance.truth(units)).square().sum(1).mean()  # by Parseval
    return errors


def run(lab, exponents):
    counts, fixed = [lab.rows(count) for count in COUNTS], lab.rows(FIXED_COUNT)
    spread = lab.sweep("spread", "pair", range(len(PAIRS)), 1000, partial(spread_trial, count=lab.rows(SPREAD_COUNT)))
    in_n = lab.sweep("weighted_n", "n", counts, 12, partial(rate_trial, second_moment=FIXED_MOMENT))
    in_v = lab.sweep("weighted_v", "V²", MOMENTS, 32, lambda draw, moment: rate_trial(draw, fixed, moment))
    settings = f"V² = {FIXED_MOMENT}", f"n = {fixed:,}"
    figure, axes = panels(*(f"{case}, at {setting}" for case, setting in product(CASES, settings)), rows=2)
    for panel, (case, (sweep, sign)) in zip(axes, product(CASES, [(in_n, -1), (in_v, 1)])):
        power = sign * CASES[case][1].power
        for name, marker in zip(FITS, "osx^"):
            key, predicted = f"{case}, {name}", None if name == "unweighted" else power
            exponents.append(fit_exponent(f"error, Gaussian pair, {key}", sweep, key, predicted))
            curve(panel, sweep, key, name, ls="none", marker=marker, ms=6)
        guide(panel, sweep.values, sweep.results[f"{case}, truncated"].mean(0), power, "predicted slope")
        finish(panel, sweep.axis, ticks=sweep.values)
    legend_below(figure, axes[0], columns=5)
    return {"spread": draw_spread(spread), "weighted_rates": figure}


def draw_spread(sweep):
    """Medians and means, with thick bars between the quartiles and thin ones from the 1st to the 99th percentile."""
    figure, axes = panels("Well specified: a line fitted to x", "Misspecified: a line fitted to x²")
    figure.set_size_inches(11, 4.2)
    labels = [f"{name}\nV² = {shift.second_moment:.3g}" for name, shift in PAIRS.items()]
    for output, panel in enumerate(axes):
        for index, (name, results) in enumerate(sweep.results.items()):
            errors, places, colour = results[:, :, output], sweep.values + 0.18 * (index - 1.5), f"C{index}"
            lowest, low, median, high, highest = np.percentile(errors, [1, 25, 50, 75, 99], axis=0)
            panel.vlines(places, lowest, highest, colour, lw=1)
            panel.vlines(places, low, high, colour, lw=8, label=name)
            panel.plot(places, median, "w_", ms=8)
            panel.plot(places, errors.mean(0), "kD", ms=4, label="mean" if index == 3 else None)
        panel.set_xticks(sweep.values, labels[: len(sweep.values)], fontsize=9)
        panel.set(yscale="log", ylabel="excess target error")
    legend_below(figure, axes[0], columns=5)
    return figure
