"""What a ratio sees of a table with categories, dates or gaps."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ..preprocessing.encoding import Encoding
from ..preprocessing.schema import UNSEEN, Column, Schema
from ..state import saved_as
from .levels import LEAST_ROWS, Tally
from .overlap import POOR
from .samples import Sample

_INDICATORS = 128  # of frequent levels, over all categories
_INDICATORS_EACH = 4  # for each category, if that makes more


@saved_as("RatioFeatures")
@dataclass(frozen=True)
class Features:
    """Cells (n, d) to the `Encoding` of all but the categories, and then an indicator for each bucket of levels."""

    encoding: Encoding
    categories: Tensor  # (c,): their columns
    gap_places: Tensor  # (c,): where in `buckets` each has its gap, after its levels and before its unseen level
    sizes: Tensor  # (c,): their numbers of levels
    buckets: Tensor  # for each code of each category, its indicator
    bucket_owners: Tensor  # for each indicator, its column

    @classmethod
    def of(cls, columns: tuple[Column, ...], source: Sample) -> Self:
        """Without indicators as yet: which levels get one depends on the groups that the numbers show."""
        others = (replace(column, kind="ignored") if column.kind == "category" else column for column in columns)
        encoding = Encoding.of(Schema(tuple(others), None), source.rows, source.weights)
        return cls(encoding, *(encoding.owners[:0] for _ in range(5)))

    def with_levels(self, tallies: dict[int, Tally]) -> Self:
        """With indicators for the frequent levels of each category, by its column, and one for all its other levels.

        A level that the source lacks has no finite ratio, so the rarest levels stand for it: enough of them to give
        it a ratio of about 2 at most. None join for that purpose where such levels make the overlap poor.
        """
        if not tallies:
            return self
        shares = np.sort(np.concatenate([tally.pooled_shares for tally in tallies.values()]))[::-1]
        cut = shares[: max(_INDICATORS, _INDICATORS_EACH * len(tallies))][-1]
        tables = []
        owners: list[int] = []
        for column, tally in tallies.items():
            least = max(cut * (1 + 1e-9), LEAST_ROWS / tally.source.weights.sum())  # ties with the cut would be many
            buckets = tally.buckets(least, source_share=tally.unseen if 1 - tally.novel >= POOR else 0)
            tables.append(len(owners) + buckets)
            owners += [column] * (int(buckets.max()) + 1)
        lengths = np.array([len(table) for table in tables])
        parts = list(tallies), lengths.cumsum() - 2, lengths - 2, np.concatenate(tables), owners
        return type(self)(self.encoding, *(torch.tensor(part, device=self.buckets.device) for part in parts))

    @property
    def owners(self) -> Tensor:
        return torch.cat([self.encoding.owners, self.bucket_owners])

    @property
    def roles(self) -> tuple[str, ...]:
        return self.encoding.roles + ("level",) * len(self.bucket_owners)

    def __call__(self, cells: Tensor) -> Tensor:
        return self.with_indicators([self.encoded(cells)], cells)

    def encoded(self, cells: Tensor) -> Tensor:
        """An ordered level that the source lacks counts as its neighbour, to keep its ratio finite."""
        between = (self.encoding.sizes > 0) & (cells != UNSEEN)
        return self.encoding(cells.floor().clamp_min(0).where(between, cells) if between.any() else cells)

    def with_indicators(self, parts: list[Tensor], cells: Tensor) -> Tensor:
        """The ``parts`` of the encoding and the indicators side by side, with no second copy of those."""
        codes = cells[:, self.categories]
        offsets = (codes - self.sizes).where(codes != UNSEEN, 1).nan_to_num(0).long()
        zeros = cells.new_zeros(1, 1).expand(len(cells), len(self.bucket_owners))
        features = torch.cat([*parts, zeros], 1)
        return features.scatter_(1, len(self.encoding.roles) + self.buckets[self.gap_places + offsets], 1)
