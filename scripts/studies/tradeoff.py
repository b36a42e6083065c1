"""Bias against variance: the best penalty falls as B grows, for the bound and in simulation."""

import numpy as np

import torch_covshift as cs
from torch_covshift import theory

from .drawing import finish, guide, legends_inside, panels
from .exponents import fit_exponent
from .instances import decaying
from .sweeps import repeated

BOUNDS, COUNT, TERMS = [1, 5, 10, 15], 8000, 64
PENALTIES = np.logspace(-4, -1, 25)
SPECTRUM = theory.PolynomialDecay(1)


def run(lab, exponents):
    count, instance = lab.rows(COUNT), decaying(1, TERMS)

    def trial(draw, bound):
        shift, truth = theory.SignShift(bound, TERMS), repeated(instance.truth)
        path = cs.ridge_path(instance.kernel, *draw.labelled(shift, truth, count), PENALTIES, intercept=False)
        return {"error": draw.affine_error(path, truth, shift).mean(1)}

    sweep = lab.sweep("tradeoff", "B", BOUNDS, 40, trial)
    exponents.append(fit_exponent("best penalty, sign pair, decay j^-2", sweep, "error", -1 / 3, minimisers))
    return {"tradeoff": draw_figure(sweep, count)}


def minimisers(errors):
    """For each row, the vertex of the parabola through its least error and the two beside it, in log penalty."""
    places = errors.argmin(1).clip(1, len(PENALTIES) - 2)
    fits = [np.polyfit(np.log(PENALTIES[i - 1 : i + 2]), row[i - 1 : i + 2], 2) for i, row in zip(places, errors)]
    return np.exp([-b / (2 * a) for a, b, _ in fits]).clip(PENALTIES[0], PENALTIES[-1])


def draw_figure(sweep, count):
    figure, (of_bound, simulated, best) = panels("The bound", "Simulation", "The best penalty")
    errors = sweep.results["error"].mean(0)
    by_bound, found = (
        np.array([theory.best_penalty(SPECTRUM, count, bound) for bound in sweep.values]),
        minimisers(errors),
    )
    for index, bound in enumerate(sweep.values):
        parts = np.array([theory.upper_bound(SPECTRUM, penalty, count, bound) for penalty in PENALTIES])
        if index == 0:
            of_bound.plot(PENALTIES, parts[:, 0], "C0:", label="bias, B = 1")
            of_bound.plot(PENALTIES, parts[:, 1], "C0--", label="variance, B = 1")
        for panel, values, least in ((of_bound, parts.sum(1), by_bound), (simulated, errors[index], found)):
            panel.plot(PENALTIES, values, f"C{index}", label=f"B = {bound}")
            panel.plot(least[index], np.interp(least[index], PENALTIES, values), f"C{index}o")
    for label, penalties, colour in (("of the bound", by_bound, "C4"), ("in simulation", found, "C5")):
        best.plot(sweep.values, penalties, "o", color=colour, label=label)
        guide(best, sweep.values, penalties, -1 / 3, "slope -1/3" if penalties is found else None)
    finish(of_bound, "penalty", "bound on the target error")
    of_bound.set_ylim(bottom=1e-3)
    finish(simulated, "penalty")
    finish(best, "B", "penalty", sweep.values)
    legends_inside(figure)
    return figure
