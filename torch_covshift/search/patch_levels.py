"""The effects of levels in a fit in patches: which of them the patches share, and products with their indicators."""

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from ..linalg.blas import matmul

MOST_LEVELS = 4096  # that patches share, in all categories together: their system is dense


def level_places(codes: Tensor, patches: list[Tensor], first: int) -> tuple[Tensor, Tensor]:
    """Two tables (c, levels + 1) for codes (n, c), whose rows are in ``patches``.

    The first numbers the frequent levels that span patches, from ``first`` on, and has -1 for all others. The second
    says which levels lie within one patch, which can then hold their effect alone.
    """
    size = int(codes.max()) + 2 if codes.numel() else 1
    keys = codes + size * torch.arange(codes.shape[1], device=codes.device)
    spans = torch.cat([keys[rows].unique() for rows in patches]).bincount(minlength=size * codes.shape[1])
    counts = keys.flatten().bincount(minlength=len(spans)) * (spans > 1)
    chosen = counts.argsort(descending=True, stable=True)[: min(MOST_LEVELS, int(counts.count_nonzero()))]
    places = torch.full_like(counts, -1)
    places[chosen] = first + torch.arange(len(chosen), device=codes.device)
    return places.view(-1, size), (spans == 1).view(-1, size)


class PatchFeatures:
    """F (b, f) on one patch: the ``dense`` features (p, b), then the indicators of levels, which are never formed.

    places: (b, c), the number of each row's level among all features, or -1 if it has none.
    sizes: (c,), the value of each category's indicators.
    """

    def __init__(self, dense: Tensor, places: Tensor, sizes: Tensor) -> None:
        self.dense = dense
        self.rows, categories = (places >= 0).nonzero().T
        levels, self.levels = places[self.rows, categories].unique(return_inverse=True)
        self.values = sizes[categories].to(dense.dtype)
        self.columns = torch.cat([torch.arange(len(dense), device=dense.device), levels])

    def times(self, matrix: Tensor) -> Tensor:
        """F matrix, for (f, k)."""
        count, rows = self.dense.shape
        return matmul(self.dense.T, matrix[:count]) + self._sums(matrix[count:], self.levels, self.rows, rows)

    def transposed_times(self, matrix: Tensor) -> Tensor:
        """F' matrix, for (b, k)."""
        product, levels = matmul(self.dense, matrix), len(self.columns) - len(self.dense)
        return torch.cat([product, self._sums(matrix, self.rows, self.levels, levels)]) if levels else product

    def _sums(self, matrix: Tensor, sources: Tensor, ends: Tensor, count: int) -> Tensor:
        """(count, k): for each entry, its value times row ``sources`` of the matrix is added to row ``ends``."""
        ends, order = ends.sort(stable=True)
        starts = torch.searchsorted(ends, torch.arange(count, device=ends.device))
        return embedding_bag(
            sources[order], matrix.contiguous(), starts, mode="sum", per_sample_weights=self.values[order]
        )
