"""The choice of Nyström centres."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from ..inputs import Data, one_of
from ..kernels.pairs import Pairs, diagonal
from ..kernels.tree import Mapper, leaves, shared_transforms
from ..linalg.pivoted_cholesky import PivotedCholesky, greedy_cholesky, tapered
from ..operators import build_operator
from ..rows import Rows, by_weight, evenly
from ..runtime.randomness import random_stream, shuffled
from ..runtime.team import Team

RULES = ("uniform", "weighted", "pivoted", "target")

_POOL_PER_CENTER = 3
_LEAST_POOL = 4096  # enough to meet every row of a table that has few distinct ones
_SMALLEST_PIVOT = 1e-11  # of k(x, x); a centre that adds less is a combination of the others but for rounding


def check_rule(centers: str | Data) -> None:
    if isinstance(centers, str):
        one_of(centers, "centers", RULES)


@torch.no_grad()
def choose_centers(
    kernel: nn.Module, rows: Rows, target: Tensor | None, rule: str | Data, count: int, seed: int
) -> Tensor:
    """Up to ``count`` rows by the rule, or the rows given in its place, less any that the others span."""
    if not isinstance(rule, str):
        centers = rows.as_features(rule, "centers")
        if len(centers) == 0:
            raise ValueError("centers has no rows")
    elif rule in ("uniform", "weighted"):
        pool, _ = rows.sample(
            max(_POOL_PER_CENTER * count, _LEAST_POOL), seed, by_weight if rule == "weighted" else evenly
        )
        centers = pool[_copies_last(kernel, pool)[:count]]
    else:
        if rule == "target" and target is None:
            raise ValueError("centers='target' needs the target rows: pass x_target to fit")
        pool, mass = _pool(rows, None if rule == "pivoted" else target, _POOL_PER_CENTER * count, seed)
        centers = pool[_pivots(kernel, pool, mass, count, seed, rows.team)]
    centers = _independent(kernel, centers)
    # Ranks with different hardware may round differently, so all take the first one's choice.
    return rows.team.gather(centers if rows.team.process == 0 else centers[:0])


def _copies_last(kernel: nn.Module, x: Tensor) -> Tensor:
    """The order of the rows, but with those that the kernel can hardly tell from an earlier one at the end."""
    x = Mapper(Pairs(x, x)).through(shared_transforms(leaves(kernel))).x
    # Cells, not equality, and edges off round numbers, so that a tiny move of one copy leaves the centres as they are.
    cell = (x.double().std(0, correction=0).clamp_min(1e-300).log2().floor() - 10).exp2()
    _, first = np.unique((x / cell + math.pi).floor().cpu().numpy(), axis=0, return_index=True)
    return torch.from_numpy(np.argsort(~np.isin(np.arange(len(x)), first), kind="stable")).to(x.device)


def _pool(rows: Rows, target: Tensor | None, size: int, seed: int) -> tuple[Tensor, Tensor]:
    """Rows and their masses, standing for the weighted source, or for it and the target in equal parts."""
    pool, mass = rows.sample(size, seed)
    if target is None:
        return pool, mass
    picks = shuffled(len(target), random_stream(seed, "target centres"), target.device)[: size // 2]
    target = rows.team.gather(target[picks])
    return torch.cat([pool, target]), torch.cat([mass, (mass.sum() / max(1, len(target))).expand(len(target))])


def _pivots(kernel: nn.Module, pool: Tensor, mass: Tensor, count: int, seed: int, team: Team) -> Tensor | slice:
    if len(pool) <= count:
        return slice(None)
    block = build_operator(kernel, pool, pool, torch.float64).block
    cholesky = PivotedCholesky(block, diagonal(kernel, pool.double()), mass.sqrt(), count, torch.float64, seed, team)
    while cholesky.grow(max(16, min(200, count // 6))):
        pass
    return cholesky.pivots if cholesky.rank else slice(1)


def _independent(kernel: nn.Module, centers: Tensor) -> Tensor:
    matrix = build_operator(kernel, centers, centers, torch.float64).block()
    spread = tapered(matrix.diagonal().sqrt().clamp_min(torch.finfo(matrix.dtype).tiny))
    pivots, _ = greedy_cholesky(matrix.div_(spread).div_(spread[:, None]), _SMALLEST_PIVOT, len(centers))
    if len(pivots) == 0:
        raise ValueError("the kernel is zero at every centre: check x and centers")
    return centers[pivots]
