"""How much a fit depends on each of the user's columns."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..preprocessing.schema import Schema

Predictor = Callable[[Tensor], Tensor]  # rows or cells (q, d) in the user's units to (q, k)

_PREDICTIONS = 2048  # for all columns together
_FEWEST_ROWS, _MOST_ROWS = 24, 256
_MOST_SWAPPED_NUMBERS = 100  # swapping each of more would take time quadratic in their number
_BLOCK_VALUES = 2**22
# A column is idle if it moves the fit by less than this share of the noise variance, or than 10 rows' worth of it.
_IDLE, _IDLE_ROWS = 0.1, 10
_LEVELS_OF_A_GAP = 3  # a gap in a number is taken to be as surprising as a new level beside so many


def column_effects(predict: Predictor, cells: Tensor, schema: Schema) -> Tensor:
    """(d, k): the variance of the predictions as one column varies and the others stay, for cells in random order."""
    numbers = [j for j, column in enumerate(schema.columns) if column.kind == "number"]
    by_slope = set(numbers if len(numbers) > _MOST_SWAPPED_NUMBERS else ())
    swapped = [j for j, column in enumerate(schema.columns) if column.used and j not in by_slope]
    cells = cells[: min(_MOST_ROWS, max(_FEWEST_ROWS, _PREDICTIONS // max(1, len(swapped))))].double()
    parts = swap_effects(predict, cells, swapped)
    effects = _slope_effects(predict, cells) if by_slope else parts.new_zeros(cells.shape[1], parts.shape[1])
    effects[swapped] = parts
    return effects


def swap_effects(predict: Predictor, cells: Tensor, columns: list[int]) -> Tensor:
    """(c, k): half the mean square change in the predictions when rows get each other's values in each column."""
    before, others = predict(cells), cells.roll(1, 0)
    every = torch.arange(cells.shape[1], device=cells.device)
    effects = [before[:0]]
    for part in every[columns].split(max(1, _BLOCK_VALUES // cells.numel())) if columns else ():
        changed = torch.where((part[:, None] == every)[:, None], others, cells)
        effects.append((predict(changed.flatten(0, 1)).unflatten(0, changed.shape[:2]) - before).square().mean(1) / 2)
    return torch.cat(effects)


def _slope_effects(predict: Predictor, cells: Tensor) -> Tensor:
    """What `swap_effects` would be for a fit that is straight between the rows."""
    steps = (cells.roll(1, 0) - cells).nan_to_num(0)
    with torch.enable_grad():
        rows = cells.clone().requires_grad_()
        slopes = (torch.autograd.grad(total, rows, retain_graph=True)[0] for total in predict(rows).sum(0))
        return torch.stack([(slope * steps).square().mean(0) / 2 for slope in slopes], 1)


def hardly_used(effects: Tensor, errors: Tensor, count: int) -> Tensor:
    """(c,) bool, for effects (c, k) on a fit of ``count`` rows whose typical errors are (k,)."""
    return (effects <= max(_IDLE, _IDLE_ROWS / count) * errors.square()).all(1)


def doubt_of_new_levels(effects: Tensor, errors: Tensor, schema: Schema) -> Tensor:
    """(d,): the variance that a new level or gap in each column adds, in squared typical ``errors`` (k,).

    If L known effects have the variance v, a new one differs from their mean by v (L + 1) / (L - 1). With few known
    levels it may also be of quite another kind, which counts for 1 / L.
    """
    levels = effects.new_tensor([max(len(column.levels), _LEVELS_OF_A_GAP) for column in schema.columns])
    return (effects / errors.square()).nan_to_num(0, 0).amax(1) * (levels + 1) / (levels - 1) + 1 / levels
