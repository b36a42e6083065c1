"""Groups of dependent rows that the user did not name: the units of a panel, or noisy copies.

Only the other sample can reveal them: rows that are much more like their own sample's rows than like the other's,
although the two samples mix at a coarser scale, are no independent evidence of a shift.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ..grouping import fingerprints
from ..runtime.process import serial_blas
from .overlap import far_values
from .samples import FOLDS, Sample, Samples, blocks
from .ties import SURVEY_ROWS, Ties, tied_columns

_FEWEST_GROUPS = 2 * FOLDS
_QUERIES = 400
_MOST_NEIGHBOURS = 400
_DEVIATIONS = 3.5  # by which the nearest neighbours must mix less than those further out
# Rates of mixing. On real panels the nearest neighbours mix at most 0.55 times as much as the 8th to 32nd, which mix
# as if by chance; on real tables under a tilt, at least 0.85 times. Tight clusters of any size stay below 0.1.
_LOOSE, _TIGHT = 0.7, 0.15
_MIDDLE = slice(8, 32)
_METRIC_ROUNDS = 2
_ROUNDING = 1e-2  # of a small distance from float32 inner products
_UNEVEN = 0.7  # the spread of the groups' sizes over their mean: 0.58 if any size up to the largest is as likely

Finder = Callable[[Samples, int], Tensor | None]  # the groups of the source (0) or the target (1), if it shows any


def with_groups(samples: Samples, find: Finder) -> Samples:
    """Give each sample that has no groups those that ``find`` sees in it."""
    found = []
    for side, sample in enumerate(samples):
        groups = find(samples, side) if sample.groups is None and len(sample) >= 2 * _FEWEST_GROUPS else None
        found.append(sample if groups is None else Sample.of(sample.rows, sample.weights, groups))
    return replace(samples, source=found[0], target=found[1])


def by_constant_features(samples: Samples, side: int) -> Tensor | None:
    """Groups from a feature that is constant within a unit, and takes other values in the other sample's units.

    One such feature may as well describe a category, such as the length of a route or a cross-fitted mean label. So
    it counts only beside a second one, or if its levels come in runs of rows, or if they are as even as a panel's.
    """
    rows = list(samples)[side].rows
    found = {column: ties for column, ties in tied_columns(samples, side) if len(ties.levels(side)) >= _FEWEST_GROUPS}
    if not found:
        return None
    finest = max(found, key=lambda column: len(found[column].levels(side)))
    groups = fingerprints(rows[:, [finest]])
    count = len(groups.unique())
    constant = [column for column in found if len(fingerprints(rows[:, [finest, column]]).unique()) == count]
    in_runs = len(groups.unique_consecutive()) == count
    return groups if len(constant) > 1 or in_runs or _balanced(found[finest]) else None


def _balanced(ties: Ties) -> bool:
    """Whether all levels of both samples have about as many rows, and the source has no excess of them from folds."""
    sizes = ties.counts[ties.counts > 0].double()
    return len(ties.levels(0)) < 2 * len(ties.levels(1)) and bool(sizes.std() < _UNEVEN * sizes.mean())


def by_distance(samples: Samples, side: int) -> Tensor | None:
    """Ward's clusters, if the rows' nearest neighbours mix much less than their further ones.

    Where a share c_k of the k-th neighbours is of the other sample, and c far out, a row's cluster holds about
    1 + sum_k (1 - c_k / c) rows. Among independent rows c_k hardly depends on k, whatever the shift.
    """
    from scipy.cluster.hierarchy import fcluster, linkage

    few = list(samples.surveyed(SURVEY_ROWS))
    count = len(few[side])
    pooled = samples.units(torch.cat([few[side].rows, few[1 - side].rows])).float()
    if not _clustered(pooled, count):
        return None
    if far_values(samples)[0].double().mean(1).max() > 0.5:  # one feature's gap looks the same
        return None
    # A unit's rows differ in few directions, such as time. Shrinking those brings all its rows together.
    whitened = pooled
    for _ in range(_METRIC_ROUNDS):
        nearest = _distances(whitened, count)[:, :count].argmin(1)
        whiten = _whitening(pooled[_queries(count)] - pooled[nearest])
        whitened = whiten(pooled)
    mixing = _mixing(_distances(whitened, count), count)
    deficit = 1 - mixing / max(_far(mixing), 1e-9)
    size = 1 + float(deficit @ (deficit > 0.1).long().cumprod(0).double())
    own = whitened[:count]
    with serial_blas():
        labels = fcluster(linkage(own.cpu().numpy(), "ward"), max(_FEWEST_GROUPS, round(count / size)), "maxclust")
    groups, rows = torch.from_numpy(labels).to(own.device, torch.int64), list(samples)[side].rows
    if count == len(rows):
        return groups
    parts = (whiten(samples.units(part).float()) for part in blocks(rows, count))
    return torch.cat([groups[torch.cdist(part, own).argmin(1)] for part in parts])


def _clustered(pooled: Tensor, count: int) -> bool:
    """Whether the first ``count`` rows, which are one sample, keep to themselves nearby but not further out."""
    distances = _distances(pooled, count)
    chance = 1 - count / len(pooled)
    noise = _DEVIATIONS * math.sqrt(chance * (1 - chance) / len(distances))
    rounding = 0 if pooled.shape[1] == 1 else _ROUNDING
    # A tie goes to the other sample, so that discrete rows do not pass for clusters.
    nearest = float((distances[:, count:].amin(1) <= distances[:, :count].amin(1) + rounding).double().mean())
    if nearest > min(_LOOSE * chance, chance - noise):
        return False
    middle = float(_mixing(distances, count, _MIDDLE.stop)[_MIDDLE].mean())
    if middle > _LOOSE * chance and nearest < min(_LOOSE * middle, middle - noise):
        return True
    return nearest < _TIGHT * chance and _far(_mixing(distances, count)) > max(chance / 2, nearest / _TIGHT)


def _queries(count: int) -> slice:
    return slice(0, count, math.ceil(count / _QUERIES))


def _distances(pooled: Tensor, count: int) -> Tensor:
    """From some of the first ``count`` rows to all rows; infinite to the row itself."""
    queries = pooled[_queries(count)]
    # On a line, neighbours are nearer than the rounding.
    distances = (queries - pooled.T).abs_() if pooled.shape[1] == 1 else torch.cdist(queries, pooled)
    distances[:, _queries(count)].diagonal().fill_(torch.inf)
    return distances


def _mixing(distances: Tensor, count: int, most: int = _MOST_NEIGHBOURS) -> Tensor:
    """For each k up to ``most``, the share of k-th nearest rows that are not among the first ``count``."""
    neighbours = distances.topk(min(most, distances.shape[1] // 3), 1, largest=False).indices
    return (neighbours >= count).double().mean(0)


def _far(mixing: Tensor) -> float:
    return float(mixing[len(mixing) // 2 :].mean())


def _whitening(steps: Tensor) -> Callable[[Tensor], Tensor]:
    """The map that gives ``steps`` (rows, d) a unit covariance, shrunk the more the fewer rows there are for d."""
    count, width = steps.shape
    _, values, axes = torch.linalg.svd(steps.double(), full_matrices=False)
    variances = values.square() / count
    floor = variances.sum() / width * (0.01 + width / count / 4) + 1e-12
    rest, along = float(floor.rsqrt()), ((variances + floor).rsqrt() - floor.rsqrt()).float()
    axes = axes.float()
    return lambda rows: rows * rest + (rows @ axes.T * along) @ axes
