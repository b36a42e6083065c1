"""Compact groups of rows in a sweep through space, each with the nearest rows of the groups before it."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime.randomness import random_stream, shuffled

GROUPS_PER_NEIGHBOURHOOD = 3  # a mean group is this many times smaller than its neighbourhood, and none twice as large

_SEARCH_WIDTH = 32  # wider points are projected on their leading directions, which decide what is near
_SPREAD_ROWS = 4096  # that are enough to find those directions
_DIMENSION_ROWS = 128  # around which the dimension is measured, to about a tenth
_NEAR_RANK, _FAR_RANK = 4, 32  # the neighbours whose distances it compares
_ROUNDS = 5  # of k-means: the groups need to be compact, not optimal
_ROWS_PER_CENTER = 32  # that those rounds look at
_CANDIDATES = 4  # for each place in a neighbourhood, among the rows that are nearest to its group's centre
_LEAST_CLOSENESS = 1e-4  # its sixth power, which is a vote, is still a normal float32 number
_MOST_DISTANCES = 2**22  # held at once


class Neighbourhood(NamedTuple):
    rows: Tensor  # (q,): the numbers of some earlier rows, and then those of the group
    members: int  # how many rows the group has


def neighbourhoods(points: Tensor, size: int, seed: int) -> list[Neighbourhood]:
    """Neighbourhoods of at most ``size`` rows, such that each row of ``points`` (n, d) is in the group of just one."""
    points = _on_leading_directions(points)
    mean_size = max(1, size // GROUPS_PER_NEIGHBOURHOOD)
    labels, order = _clusters(points, -(-len(points) // mean_size), seed).sort(stable=True)
    points, found, start = points[order], [], 0
    for cluster in order.split(labels.unique_consecutive(return_counts=True)[1].tolist()):
        for group in cluster.tensor_split(-(-len(cluster) // (2 * mean_size))):
            near = _nearest(points[:start], points[start : start + len(group)], size - len(group))
            found.append(Neighbourhood(torch.cat([order[near], group]), len(group)))
            start += len(group)
    return found


def dimension(points: Tensor) -> float:
    """In about how many directions ``points`` (n, d) spread locally: the rows within r of one grow as r^dimension."""
    sample = points[:: len(points) // _SPREAD_ROWS + 1]
    if len(sample) <= _FAR_RANK:
        return 1.0
    distances = torch.cdist(sample[:: len(sample) // _DIMENSION_ROWS + 1], sample).topk(_FAR_RANK + 1, largest=False)[0]
    # Copies of a row would give a ratio of 0 or none, and count as a single direction.
    ratios = (distances[:, _NEAR_RANK] / distances[:, _FAR_RANK]).nan_to_num(0).clamp_min(_NEAR_RANK / _FAR_RANK)
    return min(points.shape[1], math.log(_NEAR_RANK / _FAR_RANK) / min(float(ratios.log().mean()), -1e-9))


def _on_leading_directions(points: Tensor) -> Tensor:
    """Centred, and in the coordinates of their principal directions, of which the longest comes last."""
    sample = points[:: len(points) // _SPREAD_ROWS + 1]
    center = sample.mean(0)
    directions = torch.linalg.svd(sample - center, full_matrices=False).Vh[:_SEARCH_WIDTH].flip(0)
    return ((points - center) @ directions.T).float()


def _clusters(points: Tensor, count: int, seed: int) -> Tensor:
    """(n,): each row's cluster by k-means. Clusters are numbered along the last coordinate."""
    sample = points[shuffled(len(points), random_stream(seed, "neighbours"), points.device)[: _ROWS_PER_CENTER * count]]
    centers, with_ones = sample[:count], torch.nn.functional.pad(sample.double(), (0, 1), value=1.0)
    for _ in range(_ROUNDS):
        labels = _nearest_center(sample, centers)
        totals = with_ones.new_zeros(count, with_ones.shape[1]).index_put_((labels,), with_ones, accumulate=True)
        centers = (totals[:, :-1] / totals[:, -1:]).float().where(totals[:, -1:] > 0, centers)
    return _nearest_center(points, centers[centers[:, -1].argsort()])


def _nearest_center(points: Tensor, centers: Tensor) -> Tensor:
    norms, parts = centers.square().sum(1), points.split(max(1, _MOST_DISTANCES // len(centers)))
    return torch.cat([torch.addmm(norms, part, centers.T, alpha=-2).min(1).indices for part in parts])


def _nearest(earlier: Tensor, group: Tensor, count: int) -> Tensor:
    """The numbers of the ``count`` rows of ``earlier`` that get the most votes from the rows of the group.

    Each row shares one vote among its nearest. By distance alone, a group's crowded side would take every place.
    """
    if len(earlier) <= count:
        return torch.arange(len(earlier), device=earlier.device)
    center = group.mean(0)
    earlier, group = earlier - center, group - center
    candidates = earlier.norm(dim=1).topk(min(_CANDIDATES * count, len(earlier)), largest=False, sorted=False).indices
    distances = torch.cdist(group, earlier[candidates]).clamp_min_(torch.finfo(group.dtype).tiny)
    votes = (distances.amin(1, keepdim=True) / distances).clamp_min_(_LEAST_CLOSENESS).square_().pow_(3)
    totals = (votes / votes.sum(1, keepdim=True)).sum(0)
    return candidates[totals.topk(count, sorted=False).indices]
