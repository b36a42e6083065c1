"""A family's kernel as learned on the source, with the noise level and the weights that go with it."""

import copy
from dataclasses import replace

from torch import Tensor

from ..grouping import numbered
from ..preprocessing.copies import Source
from ..preprocessing.labels import label_link
from ..selection.likelihood import learn_kernel
from ..selection.validation import group_count, group_sums
from .families import Family


class Learned:
    """``KernelRidge(kernel, penalty).fit(source.x, labels, precisions)`` is the likeliest fit.

    source: with its rows as the kernel sees them.
    flexible: whether the family can follow any function, so that weights seldom help.
    rows: those to learn from, by default all. The attributes describe all rows in any case.
    """

    def __init__(
        self, family: Family, source: Source, flexible: bool, seed: int, rows: Tensor | slice = slice(None)
    ) -> None:
        self.family = family
        self.flexible = flexible
        self.seed = seed
        known = source.variances
        x, groups = source.x[rows], numbered(source.groups[rows])
        found = learn_kernel(
            family.kernel,
            x,
            (label_link(source.y, family.root)(source.y) if known is None else source.y)[rows],
            weights=(source.weights if known is None else source.weights * known)[rows],
            groups=groups if group_count(groups) < len(x) else None,
            uneven_noise=family.uneven_noise,
            variances=None if known is None else known[rows],
            steps=family.steps,
            seed=seed,
        )
        self.kernel = found.kernel
        self.noise = found.noise
        self.log_likelihood = found.log_likelihood
        self.penalty = found.penalty * len(x) / len(source.x)
        # Kish's design effect: m rows that share a part of their noise are worth m / (1 + (m - 1) share) others.
        sizes = group_sums(source.weights.new_ones(len(source.x)), source.groups)[source.groups]
        self.design_effects = 1 + (sizes - 1) * found.group_share
        self._take(source)

    @classmethod
    def likeliest(cls, families: list[Family], source: Source, flexible: bool, seed: int) -> "Learned":
        return max((cls(family, source, flexible, seed) for family in families), key=lambda each: each.log_likelihood)

    def from_rows(self, rows: Tensor) -> "Learned":
        return Learned(self.family, self.source, self.flexible, self.seed, rows)

    def with_groups(self, groups: Tensor) -> "Learned":
        return Learned(self.family, replace(self.source, groups=groups), self.flexible, self.seed)

    def with_labels(self, source: Source, gain: float) -> "Learned":
        """With ``gain`` times the amplitude, for other labels of the same rows. The noise of both must be known."""
        assert source.variances is not None and self.source.variances is not None
        other = copy.copy(self)
        other.penalty *= float(source.weights @ source.variances / (self.source.weights @ self.source.variances)) / gain
        other._take(source)
        return other

    def _take(self, source: Source) -> None:
        self.source = source
        self.link = label_link(source.y, self.family.root)
        self.labels = self.link(source.y)
        self.precisions = source.weights / (self.noise(source.x) * self.design_effects)
