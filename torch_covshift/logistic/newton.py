"""Newton's method on loss + damping |f|^2 / 2.

A step solves the ridge problem whose weights are the loss's curvatures. Preparing that problem costs far more than
solving it again, so it is kept while the curvatures change little. What it misses, their change and the coupling of the
classes, is learned from the last steps, as in L-BFGS (Nocedal and Wright, Numerical Optimization, algorithm 7.4).
"""

from collections import deque
from typing import NamedTuple

from torch import Tensor

from ..runtime.progress import progress_bar
from .loss import LogLoss
from .spaces import Space

_REMEMBERED_STEPS = 30
_STALE_SHARE = 0.3  # of a score's total curvature: once so much has changed, its ridge problem is prepared again
_STALE_RATIO = 3  # of one row's curvature: at a small penalty even a row with little of it can hold a step back
_PATIENCE, _LEAST_GAIN = 2, 4  # steps are slow if so many shrink by less than this factor
_LINE_SLOPE = 0.02  # of the slope at the start of a line: where the search along it stops
_MOST_LINE_POINTS = 60
_LONGEST_STEP = 4  # in Newton steps: the error of an inexact solve grows with it


class Descent(NamedTuple):
    point: Tensor
    scores: Tensor  # (n, k): the point's
    history: tuple[float, ...] = ()  # the `_size` of each step that led there


def minimise(space: Space, loss: LogLoss, start: Descent, tol: float, most_steps: int) -> Descent:
    """Until a step is at most ``tol`` by `_size`, or after ``most_steps``."""
    point, scores, _ = start
    gradient = space.gradient(point, loss.slopes(scores))
    memory = _Memory(space)
    history: list[float] = []
    prepared_at = 0
    with progress_bar("Newton steps", unit=" steps") as bar:
        while True:
            curvatures = loss.curvatures(scores)
            if _stale(space.curvatures, curvatures, history[prepared_at:]):
                prepared_at = len(history)
                space.reweigh(curvatures)
                memory = _Memory(space)
            step = -memory.solve(gradient)
            if step.shape[1] > 1:  # a function added to all scores changes no probability, and only costs penalty
                step -= step.mean(1, keepdim=True)
            change = space.scores(step)
            history.append(_size(space, step, change, curvatures))
            length = 1.0 if history[-1] <= tol else _best_length(space, loss, point, scores, step, change)
            point = point + length * step
            scores = scores + length * change
            bar.update()
            if not history[-1] > tol or len(history) == most_steps:
                break
            before, gradient = gradient, space.gradient(point, loss.slopes(scores))
            memory.learn(length * step, gradient - before)
    return Descent(point, scores, tuple(history))


class _Memory:
    """The space's inverse Hessian, corrected to agree with the last steps and the changes in gradient along them."""

    def __init__(self, space: Space) -> None:
        self._space = space
        self._pairs: deque[tuple[Tensor, Tensor, Tensor]] = deque(maxlen=_REMEMBERED_STEPS)

    def learn(self, step: Tensor, change: Tensor) -> None:
        if (curvature := self._space.slope(change, step)) > 0:
            self._pairs.append((step, change, curvature))
        else:  # only rounding can do that to a convex function
            self._pairs.clear()

    def solve(self, gradient: Tensor) -> Tensor:
        space, shares = self._space, []
        for step, change, curvature in reversed(self._pairs):
            shares.append(space.slope(gradient, step) / curvature)
            gradient = gradient - shares[-1] * change
        result = space.solve(gradient)
        for step, change, curvature in self._pairs:
            result += (shares.pop() - space.slope(change, result) / curvature) * step
        return result


def _stale(old: Tensor, new: Tensor, sizes: list[float]) -> bool:
    """Whether the curvatures have changed in the main, or on a few rows while the steps' ``sizes`` hardly fall."""
    if ((new - old).abs().sum(0) > _STALE_SHARE * new.sum(0)).any():
        return True
    slow = len(sizes) > _PATIENCE and sizes[-1] > sizes[-1 - _PATIENCE] / _LEAST_GAIN
    return slow and bool((new.maximum(old) > _STALE_RATIO * new.minimum(old)).any())


def _size(space: Space, step: Tensor, change: Tensor, curvatures: Tensor) -> float:
    """The root mean square ``change`` in a score, weighted by curvature, for the score that changes most.

    The step's penalty is added to the squares, so that a change between the rows counts too.
    """
    squares = (curvatures * change**2).sum(0) + space.damping * space.inner(step, step).abs()
    return float((squares / curvatures.sum(0)).max().sqrt())


def _best_length(space: Space, loss: LogLoss, point: Tensor, scores: Tensor, step: Tensor, change: Tensor) -> float:
    """Where the objective is about least along the step, by its slope, which takes no pass over the kernel."""
    at_start, rise = (space.damping * space.inner(part, step).sum() for part in (point, step))

    def slope(length: float) -> float:
        return float((loss.slopes(scores + length * change) * change).sum() + at_start + length * rise)

    first = slope(0.0)
    low, high, length = 0.0, float("inf"), 1.0
    for _ in range(_MOST_LINE_POINTS if first < 0 else 0):
        found = slope(length)
        if abs(found) <= -_LINE_SLOPE * first or (found < 0 and length == _LONGEST_STEP):
            return length
        low, high = (length, high) if found < 0 else (low, length)
        secant = length * first / (first - found) if found > first else high
        inside = low + (min(high, 2 * length) - low) / 10 < secant < high - (min(high, 2 * length) - low) / 10
        length = min(_LONGEST_STEP, secant if inside else min((low + high) / 2, 2 * length))
    return low
