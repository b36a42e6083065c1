"""Patches of near rows, and how much each patch counts at a query."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..state import saved_as

_SAMPLE_ROWS = 1000  # for a cut's direction
_POWER_STEPS = 8
# On each side of a cut, in standard deviations across it. It is narrow because a patch predicts worse beyond its rows,
# which its left-out residuals do not show.
_BLEND = 0.02


@saved_as("Cuts")
@dataclass(frozen=True)
class Cuts:
    """A tree of planes. Across each, a query's weight passes smoothly from one side to the other."""

    normals: Tensor  # (d, cuts), scaled so that the blend ends at -1 and 1
    offsets: Tensor  # (cuts,)
    paths: Tensor  # (depth, patches): 0 for no cut, 1 + c for below cut c, and 1 + cuts + c for above it

    def __call__(self, points: Tensor) -> Tensor:
        """(q, d) to weights (q, patches), of which few are not 0. Each row's sum is 1."""
        across = (points @ self.normals - self.offsets).clamp(-1, 1)
        above = 0.5 + across * (3 - across.square()) / 4
        sides = torch.cat([torch.ones_like(points[:, :1]), 1 - above, above], 1)
        return math.prod((sides[:, path] for path in self.paths), start=sides[:, :1])


def cut_into_patches(points: Tensor, most_rows: int) -> tuple[list[Tensor], Cuts]:
    """The row numbers of equally large patches of ``points`` (n, d), each cut across the rows' longest axis."""
    count = math.ceil(len(points) / most_rows)
    normals = points.new_zeros(points.shape[1], count - 1)
    offsets = points.new_zeros(count - 1)
    patches: list[Tensor] = []
    paths: list[list[int]] = []

    def divide(rows: Tensor, first: int, parts: int, path: list[int]) -> None:
        if parts == 1:
            patches.append(rows)
            paths.append(path)
            return
        half, part = parts // 2, points[rows]
        axis = _longest_axis(part[:: math.ceil(len(rows) / _SAMPLE_ROWS)])
        heights = part @ axis
        width = _BLEND * heights.std().clamp_min(torch.finfo(torch.float32).eps)
        # In float32, so that ties are not broken by rounding, which differs with the data's units.
        order = (heights / width).float().argsort(stable=True)
        middle, cut = len(rows) * half // parts, first + half - 1
        normals[:, cut], offsets[cut] = axis / width, heights[order[middle - 1 : middle + 1]].mean() / width
        divide(rows[order[:middle]], first, half, [*path, 1 + cut])
        divide(rows[order[middle:]], first + half, parts - half, [*path, count + cut])

    divide(torch.arange(len(points), device=points.device), 0, count, [])
    depth = max(map(len, paths))
    table = torch.tensor([path + [0] * (depth - len(path)) for path in paths], dtype=torch.long, device=points.device)
    return patches, Cuts(normals, offsets, table.T.contiguous())


def _longest_axis(points: Tensor) -> Tensor:
    centred = points - points.mean(0)
    axis = centred.square().sum(0)
    for _ in range(_POWER_STEPS):
        axis = torch.nn.functional.normalize(centred.T @ (centred @ axis), dim=0)
    return axis
