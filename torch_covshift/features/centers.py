"""The choice of Nyström centres."""

import math

import torch
from torch import Tensor, nn

from ..grouping import fingerprints, first_rows
from ..inputs import Data, one_of
from ..kernels import Linear, Polynomial, RationalQuadratic
from ..kernels.base import is_plain
from ..kernels.pairs import Pairs, diagonal
from ..kernels.stationary import Radial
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
_ALWAYS_DEFINITE = Radial, RationalQuadratic, Linear, Polynomial
_LEAST_CHECKED = 512  # rows on which any other kernel must be positive semi-definite, however few the centres
_FLOAT32_NOISE = 4e-6  # times sqrt(m): how far below 0 the rounding in a user's float32 kernel can put an eigenvalue


def check_rule(centers: str | Data) -> None:
    if isinstance(centers, str):
        one_of(centers, "centers", RULES)


@torch.no_grad()
def choose_centers(
    kernel: nn.Module, rows: Rows, target: Tensor | None, rule: str | Data, count: int, seed: int
) -> tuple[Tensor, Tensor]:
    """The centres Z (m, d), and the lower triangular L (m, m) with L L^T = k(Z, Z).

    They are up to ``count`` rows chosen by the rule, or the rows given in its place, less any that the others span.
    """
    mass = None
    if not isinstance(rule, str):
        pool = rows.as_features(rule, "centers")
        count = len(pool)
        if count == 0:
            raise ValueError("centers has no rows")
    elif rule in ("uniform", "weighted"):
        size = max(_POOL_PER_CENTER * count, _LEAST_POOL)
        pool, _ = rows.sample(size, seed, by_weight if rule == "weighted" else evenly)
        pool = pool[_copies_last(kernel, pool)]
    else:
        if rule == "target" and target is None:
            raise ValueError("centers='target' needs the target rows: pass x_target to fit")
        pool, mass = _pool(rows, None if rule == "pivoted" else target, _POOL_PER_CENTER * count, seed)
    with rows.team.together():
        _refuse_indefinite(kernel, pool[: max(count, _LEAST_CHECKED)])
    candidates = pool[:count] if mass is None else pool[_pivots(kernel, pool, mass, count, seed, rows.team)]
    centers, lower = _independent(kernel, candidates)
    # Processes with different hardware may round differently, so all take the first one's choice.
    first = rows.team.process == 0
    centers = rows.team.gather(centers if first else centers[:0])
    return centers, rows.team.sum(lower if first else lower.new_zeros(len(centers), len(centers)))


def _refuse_indefinite(kernel: nn.Module, x: Tensor) -> None:
    """Pivoting would keep the few centres on which an indefinite kernel happens to be definite, and fit with those."""
    if all(any(is_plain(term.leaf, kind) for kind in _ALWAYS_DEFINITE) for term in leaves(kernel)):
        return
    matrix = build_operator(kernel, x, x, torch.float64).block()
    spread = matrix.diagonal().abs().sqrt()
    spread = spread.where(spread > 0, 1)
    matrix.div_(spread).div_(spread[:, None]).diagonal().add_(_FLOAT32_NOISE * len(x) ** 0.5)
    if torch.linalg.cholesky_ex(matrix).info:
        raise ValueError("the kernel is not finite and positive semi-definite on x, which Nyström centres need")


def _copies_last(kernel: nn.Module, x: Tensor) -> Tensor:
    """The order of the rows, but with those that the kernel can hardly tell from an earlier one at the end."""
    x = Mapper(Pairs(x, x)).through(shared_transforms(leaves(kernel))).x
    # Cells, not equality, and edges off round numbers, so that a tiny move of one copy leaves the centres as they are.
    cell = (x.double().std(0, correction=0).clamp_min(1e-300).log2().floor() - 10).exp2()
    distinct, cells = fingerprints((x / cell + math.pi).floor()).unique(return_inverse=True)
    repeated = first_rows(cells, len(distinct))[cells] != torch.arange(len(x), device=x.device)
    return repeated.byte().argsort(stable=True)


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


def _independent(kernel: nn.Module, centers: Tensor) -> tuple[Tensor, Tensor]:
    """Those of the centres that the others do not span, and the Cholesky factor of their kernel matrix."""
    matrix = build_operator(kernel, centers, centers, torch.float64).block()
    spread = tapered(matrix.diagonal().sqrt().clamp_min(torch.finfo(matrix.dtype).tiny))
    pivots, lower = greedy_cholesky(matrix.div_(spread).div_(spread[:, None]), _SMALLEST_PIVOT, len(centers))
    if len(pivots) == 0:
        raise ValueError("the kernel is zero at every centre: check x and centers")
    return centers[pivots], lower.mul_(spread[pivots, None])
