"""For each row, near rows among those before it in a random order. The search is approximate."""

import math

import numpy as np
import torch
from torch import Tensor

from ..runtime.memory import step_size
from ..runtime.randomness import normal, random_stream, shuffled

NEIGHBOURS = 12

_SEARCH_WIDTH = 10  # trees are slow or miss much in more dimensions, so wider points are projected
_SPREAD_ROWS = 4096  # that are enough to find the directions to project on
_JITTER = 1e-3  # in lengthscales: it stops all the copies of a row from choosing the same few neighbours
_SPARE_NEIGHBOURS = 5  # asked of a k-d tree, because up to a quarter of its answers come later in the order
_TREES = 4  # a neighbour that lies across one random tree's cut is seldom across those of all
_LEAF_ROWS = 512
_PAIR_BYTES = 16  # of a pair in a leaf: its distance, a copy of that, and a mask
_MOST_LEAVES = 256  # at a time


def earlier_neighbours(points: Tensor, seed: int) -> Tensor:
    """(n, NEIGHBOURS + 1): near rows that come earlier in a random order, or -1 for none, and last the row itself.

    ``points`` is (n, d), in float64 and in units of the kernel's lengthscale.
    """
    count, device = len(points), points.device
    if points.shape[1] > _SEARCH_WIDTH:
        directions = torch.linalg.eigh(points[:: count // _SPREAD_ROWS + 1].T.cov())[1]
        points = points @ directions[:, -_SEARCH_WIDTH:]
    random = random_stream(seed, "neighbours")
    order = shuffled(count, random, device)
    ordered = points[order] + _JITTER * normal(points.shape, random, device)
    near = _by_kd_trees(ordered.numpy()) if device.type == "cpu" else _by_random_trees(ordered, random)
    positions = torch.cat([near, torch.arange(count, device=device)[:, None]], 1)
    return torch.where(positions >= 0, order[positions], -1)[order.argsort()]


def _by_kd_trees(points: np.ndarray) -> Tensor:
    """(n, NEIGHBOURS). The last quarter of the rows search a tree of all, then the last quarter of the rest."""
    from scipy.spatial import KDTree

    found, stop = np.full((len(points), NEIGHBOURS), -1), len(points)
    while stop > 1:
        start = stop * 3 // 4
        tree = KDTree(points[:stop], leafsize=32, balanced_tree=False)
        asked = min(stop, NEIGHBOURS + _SPARE_NEIGHBOURS)
        near = tree.query(points[start:stop], asked, eps=1, workers=torch.get_num_threads())[1]
        near = np.where(near < np.arange(start, stop)[:, None], near, -1)
        near = np.take_along_axis(near, np.argsort(near < 0, axis=1, kind="stable")[:, :NEIGHBOURS], 1)
        found[start:stop, : near.shape[1]] = near
        stop = start
    return torch.from_numpy(found)


def _by_random_trees(points: Tensor, random: np.random.Generator) -> Tensor:
    """`_by_kd_trees` in sorts and matrix products, for a GPU: all pairs are tried within each leaf of a few trees."""
    if len(points) <= _LEAF_ROWS:
        return _nearest_earlier(points, torch.arange(len(points), device=points.device)[None])[1]
    half = len(points) // 2
    found = [_nearest_earlier(points, _leaves(points, random)) for _ in range(_TREES)]
    distances, near = (torch.cat([part[half:] for part in parts], 1) for parts in zip(*found))
    near, order = near.sort(1)
    distances = distances.gather(1, order)
    distances[:, 1:].masked_fill_(near[:, 1:] == near[:, :-1], math.inf)  # found by several trees
    distances, best = distances.topk(NEIGHBOURS, largest=False)
    return torch.cat([_by_random_trees(points[:half], random), near.gather(1, best).where(distances.isfinite(), -1)])


def _leaves(points: Tensor, random: np.random.Generator) -> Tensor:
    """(leaves, size): row numbers, halved again and again along the line between two members.

    Numbers from n on fill the leaves up, and stand for copies of the first rows.
    """
    count = len(points)
    leaves = 2 ** math.ceil(math.log2(count / _LEAF_ROWS))
    groups = torch.arange(leaves * math.ceil(count / leaves), device=points.device)[None]
    while len(groups) < leaves:
        members = points[groups % count]
        first, second = random.choice(groups.shape[1], 2, replace=False).tolist()
        along = (members * (members[:, first] - members[:, second])[:, None]).sum(2)
        groups = groups.gather(1, along.argsort(1)).view(2 * len(groups), -1)
    return groups


def _nearest_earlier(points: Tensor, leaves: Tensor) -> tuple[Tensor, Tensor]:
    """For each row, the distances and numbers (n, NEIGHBOURS) of the nearest earlier rows of its leaf, or inf, -1."""
    count, size = len(points), leaves.shape[1]
    distances = points.new_full((leaves.numel(), NEIGHBOURS), math.inf, dtype=torch.float32)
    near = leaves.new_zeros(distances.shape)
    for part in leaves.split(step_size(_PAIR_BYTES * size**2, points.device, _MOST_LEAVES)):
        members = points[part % count]
        members = (members - members[:, :1]).float()
        apart = torch.cdist(members, members).masked_fill_(part[:, None] >= part[:, :, None], math.inf)
        least, where = apart.topk(min(NEIGHBOURS, size), largest=False)
        distances[part, : least.shape[2]] = least
        near[part, : least.shape[2]] = part.gather(1, where.flatten(1)).view(where.shape)
    return distances[:count], near.where(distances.isfinite(), -1)[:count]
