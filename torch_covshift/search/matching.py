"""Groups of near rows to hold out together, so that held-out rows stand as far from the rest as the target's do.

In a panel each row has near twins, the same unit in other years, which a row of a new unit lacks. This is
nearest-neighbour distance matching (Mila and others, 2022), with clusters, and in the metric of the learned kernel.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from ..grouping import numbered
from ..kernels.pairs import Pairs
from ..kernels.stationary import Stationary
from ..kernels.tree import Mapper, leaves
from ..preprocessing.scaling import standardise
from ..selection.validation import group_count, group_sums, holdout_order

_PROBES = 500  # rows of each sample whose distances are compared
_BLOCK_VALUES = 2**22
_NEIGHBOURS = 12
_FEWEST_CLUSTERS = 15
_ROUND = 0.85  # distances are compared again when this share of the clusters is left
# Chances that a target row stands farther from the source than a held-out row does; 1/2 is a match. Both were chosen
# on the tuning tables of scripts/panels.py. Merging goes past 1/2 because a twin tells more than a stranger as near.
_MISMATCHED, _MATCHED = 0.65, 0.35
_ERROR_OF_A_CHANCE = 12**-0.5  # for one row: the deviation of a uniform rank


@torch.no_grad()
def match_distances(kernel: nn.Module, x: Tensor, groups: Tensor, mass: Tensor, target: Tensor, seed: int) -> Tensor:
    """(n,) codes: ``groups`` themselves if they stand far enough apart, and else unions of them.

    x, target: rows (n, d) and (m, d) as the kernel sees them.
    mass: (n,), how much each row of x counts for the target.
    """
    target = target[holdout_order(len(target), seed, x.device)[:_PROBES]]
    rows = torch.cat([x, target])
    points = coordinates(kernel, rows)
    points = standardise(rows)(rows) if points is rows else points
    points, target = (points - points[: len(x)].mean(0)).split([len(x), len(target)])
    probes = holdout_order(len(x), seed, x.device)[:_PROBES]
    shares = mass[probes] / mass[probes].sum()
    gaps = _nearest(target, points)

    def chance(codes: Tensor) -> float:
        """That a target row is the farther, with ties counted half."""
        held = _nearest(points[probes], points, (codes[probes], codes))
        return float(shares @ ((gaps - held[:, None]).sign().mean(1) + 1) / 2)

    error = _ERROR_OF_A_CHANCE * float(shares @ shares + 1 / len(target)) ** 0.5
    if not chance(groups) > _MISMATCHED + 2 * error:
        return groups
    merged = groups
    for merged in _ever_larger(points, groups):
        if chance(merged) <= _MATCHED:
            break
    return merged


def coordinates(kernel: nn.Module, x: Tensor) -> Tensor:
    """The rows as each stationary part of the kernel sees them, side by side; without such a part, x itself."""
    mapper = Mapper(Pairs(x, x))
    views = []
    for term in leaves(kernel):
        if isinstance(term.leaf, Stationary):
            rows = mapper.through(term.transforms).x
            views.append(rows * term.leaf.inverse_lengthscale(rows.shape[1]))
    return torch.cat(views, 1) if views else x


def _nearest(queries: Tensor, points: Tensor, codes: tuple[Tensor, Tensor] | None = None) -> Tensor:
    """(q,): the squared distance to the nearest point, of another code if both have ``codes``."""
    least = queries.new_full((len(queries),), torch.inf)
    step = _BLOCK_VALUES // len(queries)
    for start in range(0, len(points), step):
        part = points[start : start + step]
        block = torch.addmm(part.square().sum(1), queries, part.T, alpha=-2)
        if codes is not None:
            block.masked_fill_(codes[0][:, None] == codes[1][start : start + step], torch.inf)
        least = least.minimum(block.amin(1))
    norms = queries.square().sum(1)
    squared = least + norms
    return squared.where(squared > 1e-12 * norms, 0).float().double()  # so that rounding breaks no ties


def _ever_larger(points: Tensor, groups: Tensor) -> Iterator[Tensor]:
    """Codes for fewer and fewer clusters: single linkage of the groups' centres, with a limit on a cluster's rows."""
    from scipy.cluster.hierarchy import DisjointSet
    from scipy.spatial import KDTree

    count, most_rows = group_count(groups), len(points) // _FEWEST_CLUSTERS
    rows = group_sums(torch.ones_like(points[:, :1]), groups)
    centres = (group_sums(points, groups) / rows).cpu().numpy()
    neighbours = min(_NEIGHBOURS + 1, count)
    distances, ends = KDTree(centres).query(centres, neighbours, eps=0.5)
    order = np.argsort(distances, axis=None, kind="stable")
    clusters, sizes = DisjointSet(range(count)), rows[:, 0].tolist()

    def codes() -> Tensor:
        return numbered(groups.new_tensor([clusters[group] for group in range(count)])[groups])

    shown = count
    for start, end in zip((order // neighbours).tolist(), ends.ravel()[order].tolist()):
        size = sizes[clusters[start]] + sizes[clusters[end]]
        if size <= most_rows and clusters.merge(start, end):
            sizes[clusters[start]] = size
            if clusters.n_subsets <= _ROUND * shown:
                shown = clusters.n_subsets
                yield codes()
    yield codes()
