"""Ridge regression in linear time that keeps local detail: exact within patches, and of low rank between them.

The kernel matrix is taken as F F' + D, where F holds Nyström features and level effects, and D is what they miss
within each patch, plus the noise. That is Snelson and Ghahramani's partially independent conditional (2007). Woodbury's
identity gives its inverse, and so the fit and the residual of every row when it is left out. The effect of a level that
lies within one patch is part of D.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self, cast

import torch
from torch import Tensor, nn

from ..kernels import Sum
from ..kernels.base import is_plain, terms
from ..kernels.levels import SameLevel
from ..kernels.pairs import Pairs, diagonal
from ..kernels.tree import ColumnRange
from ..linalg.blas import lower_inverse, lower_matmul, matmul
from ..linalg.cholesky import factor_with_jitter
from ..operators import build_operator
from ..runtime.memory import free_bytes
from ..selection.left_out import positive_weights
from ..selection.sizes import Sizes
from ..selection.validation import holdout_order
from ..solvers.precision import patch_dtype
from ..state import frozen_copy, saved_as
from .matching import coordinates
from .patch_levels import MOST_LEVELS, PatchFeatures, level_places
from .patches import Cuts, cut_into_patches

_CENTRE_JITTERS = (1e-6, 1e-4)
_PATCH_JITTERS = (0.0, 1e-8, 1e-6, 1e-4)
_FEWEST_FUSED_QUERIES = 500  # the blocks are small, but so many are worth loading the compiled loops for
_WIDE = 1.5  # features for each row of a patch, above which it is quicker to go by the matrix between its rows
_MOST_WEIGHTS = 2**24  # of patches at queries, held at once
_MOST_KEPT_BYTES = 2**30  # of solved features; those of further patches are computed twice


@dataclass(frozen=True)
class Patches:
    """The options of the method, which stands where a `Solver` would."""

    centres: int
    rows: int  # in a patch, at most
    seed: int
    approximate = True

    @classmethod
    def for_rows(cls, x: Tensor, width: int, sizes: Sizes, seed: int) -> Self:
        """For rows x (n, p) with codes from ``width`` on. Wide rows get more centres, as their trend has that rank."""
        centres = max(sizes.patch_centres, min(2 * width, sizes.centres))
        levels = min(MOST_LEVELS, sum(int((codes.long().bincount() > 1).sum()) for codes in x[:, width:].T))
        # What joins the patches must be a smaller system than that of all rows.
        return cls(centres, len(x) if levels and len(x) <= centres + levels else sizes.patch_rows, seed)

    def describe(self) -> str:
        return f"Patches of up to {self.rows:,} near rows, joined by {self.centres:,} centres"


@saved_as("Patchwork")
class Patchwork(nn.Module):
    """intercept + level effects + sum_p weight_p(x) [k(x, centres) shared_p + k(x, rows_p) own_p]."""

    def __init__(self, kernel: nn.Module, cuts: Cuts, columns: list[int], **tensors: Tensor) -> None:
        super().__init__()
        self.kernel = kernel
        self.columns = columns  # of the codes
        for name, tensor in (tensors | vars(cuts)).items():
            self.register_buffer(name, tensor)

    normals: Tensor
    offsets: Tensor
    paths: Tensor
    centres: Tensor  # (m, d)
    rows: Tensor  # (patches, b, d), of which a last one may be padding
    shared: Tensor  # (patches, m, k)
    own: Tensor  # (patches, b, k)
    effects: Tensor  # (codes, levels + 1, k); the last is 0, for a new level
    intercept: Tensor  # (k,)

    def forward(self, x: Tensor) -> Tensor:
        """(q, d) to (q, k) in float64, differentiable in x."""
        if torch.compiler.is_compiling():
            values = self._every_patch(x)
        else:
            values = torch.cat([self._near_patches(part) for part in x.split(_MOST_WEIGHTS // len(self.rows))])
        # A fit without some groups may lack the last levels, which are then new to it.
        codes = x[:, self.columns].long().clamp_max(self.effects.shape[1] - 1)
        effects = (table[column] for column, table in zip(codes.T, self.effects))
        return sum(effects, values + self.intercept)

    def _weights(self, x: Tensor) -> Tensor:
        return Cuts(self.normals, self.offsets, self.paths)(coordinates(self.kernel, x))

    def _near_patches(self, x: Tensor) -> Tensor:
        weights = self._weights(x)
        values = x.new_zeros(len(x), len(self.intercept))
        backend = "fused" if x.is_cpu and len(x) >= _FEWEST_FUSED_QUERIES else "auto"
        patches, queries = weights.T.nonzero().T
        for patch, near in enumerate(queries.split(patches.bincount().tolist())):
            if len(near):
                rows = torch.cat([self.centres, self.rows[patch]])
                operator = build_operator(self.kernel, x[near], rows, x.dtype, backend)
                found = operator.apply(torch.cat([self.shared[patch], self.own[patch]]))
                values.index_put_((near,), weights[near, patch, None] * found, accumulate=True)
        return values

    def _every_patch(self, x: Tensor) -> Tensor:
        """The same with no step that depends on the data."""
        to_centres = Pairs(x, self.centres).evaluate(self.kernel)
        to_rows = Pairs(x, self.rows.flatten(0, 1)).evaluate(self.kernel).unflatten(1, self.rows.shape[:2])
        values = to_centres @ self.shared + to_rows.transpose(0, 1) @ self.own
        return (self._weights(x).T[:, :, None] * values).sum(0)


class _Patch(NamedTuple):
    """D^-1 applied on one patch of b rows, which has f of the features."""

    features: PatchFeatures
    solved: Tensor  # (b, f): D^-1 F
    labels: Tensor  # (b, k): D^-1 y
    diagonal: Tensor  # (b,) of D^-1
    inverse: Tensor | None  # (b, b): D^-1, where f is far above b

    @property
    def nbytes(self) -> int:
        return self.solved.nbytes + self.features.dense.nbytes + (0 if self.inverse is None else self.inverse.nbytes)

    def explained(self, covariance: Tensor) -> Tensor:
        """(b,): the diagonal of D^-1 F covariance F' D^-1."""
        if self.inverse is None:
            return matmul(self.solved, covariance).mul_(self.solved).sum(1)
        between = self.features.times(self.features.times(covariance).T)
        return matmul(self.inverse, between).mul_(self.inverse).sum(1)


class PatchSystem:
    """The patches and centres for one kernel on rows x (n, d). Half the centres are rows of ``x_target``, if given."""

    def __init__(self, kernel: nn.Module, x: Tensor, x_target: Tensor | None, options: Patches) -> None:
        self.x = x
        self.kernel, levels = _split_off_levels(frozen_copy(kernel, x.device))
        self.patches, self.cuts = cut_into_patches(coordinates(self.kernel, x), options.rows)
        self.centres = _centres(x[torch.cat(self.patches)], x_target, options)
        between = build_operator(self.kernel, self.centres, self.centres, torch.float64).block()
        self.whitening = lower_inverse(factor_with_jitter(between, _CENTRE_JITTERS))
        self.diagonal = diagonal(self.kernel, x)
        self.code_columns = list(levels)
        self.deviations = x.new_tensor(list(levels.values())).sqrt()
        self.codes = x[:, self.code_columns].long()
        self.places, self.local = level_places(self.codes, self.patches, len(self.centres) + 1)

    def fit(self, y: Tensor, damping: float, weights: Tensor) -> tuple[Patchwork, Tensor]:
        """The fit to labels (n, k) with noise ``damping / weights`` (n,), and its leave-one-out residuals (n, k)."""
        noise, count = damping / positive_weights(weights), len(self.centres)
        size = count + 1 + int((self.places >= 0).sum())
        precision = torch.eye(size, dtype=y.dtype, device=y.device)
        precision[count, count] = 0  # the intercept is free
        pulls = y.new_zeros(size, y.shape[1])
        kept: list[_Patch] = []
        room = min(_MOST_KEPT_BYTES, free_bytes(y.device) // 4)
        for rows in self.patches:
            patch = self._solved(rows, y, noise)
            features, columns = patch.features, patch.features.columns
            precision[columns[:, None], columns] += features.transposed_times(patch.solved)
            pulls[columns] += features.transposed_times(patch.labels)
            room -= patch.nbytes
            kept += [patch] * (room > 0)
        covariance = torch.cholesky_inverse(factor_with_jitter((precision + precision.T) / 2, _PATCH_JITTERS))
        means = covariance @ pulls
        own = y.new_zeros(len(self.patches), max(map(len, self.patches)), y.shape[1])
        shared = means[:count].repeat(len(self.patches), 1, 1)
        duals, residuals = torch.empty_like(y), torch.empty_like(y)
        for index, rows in enumerate(self.patches):
            patch = kept[index] if index < len(kept) else self._solved(rows, y, noise)
            smooth, columns = patch.features.dense[:count], patch.features.columns
            own[index, : len(rows)] = duals[rows] = dual = patch.labels - patch.solved.double() @ means[columns]
            shared[index] -= smooth.double() @ dual  # the centres account for this much of what the rows add
            part = covariance[columns[:, None], columns] if len(columns) < size else covariance
            unexplained = patch.diagonal - patch.explained(part.to(smooth.dtype))
            residuals[rows] = dual / unexplained.clamp_min(1e-6 * patch.diagonal)[:, None]
        return self._model(means, duals, self.whitening.T @ shared, own), residuals

    def _solved(self, rows: Tensor, y: Tensor, noise: Tensor) -> _Patch:
        x, count, noise = self.x[rows], len(self.centres), noise[rows]
        dtype = patch_dtype(self.diagonal[rows], noise)
        block = build_operator(self.kernel, torch.cat([self.centres, x]), x, dtype).block().to(dtype)
        smooth = lower_matmul(self.whitening.to(dtype), block[:count])
        codes = self.codes[rows].T
        places, local = self.places.gather(1, codes), self.local.gather(1, codes)
        missed = block[count:].sub_(matmul(smooth.T, smooth))
        # A level that spans patches but is too rare for a column of its own counts as noise.
        missed.diagonal().add_(noise + self.deviations.square() @ ((places < 0) & ~local).double())
        for column, within, deviation in zip(codes, local, self.deviations.to(dtype)):
            missed.addcmul_((column[:, None] == column).to(dtype), within * deviation.square())
        inverse = torch.cholesky_inverse(factor_with_jitter(missed, _PATCH_JITTERS))
        features = PatchFeatures(torch.cat([smooth, torch.ones_like(smooth[:1])]), places.T, self.deviations)
        solved, labels = features.transposed_times(inverse.T).T, matmul(inverse, y[rows].to(dtype))
        wide = len(features.columns) > _WIDE * len(rows)
        return _Patch(features, solved, labels, inverse.diagonal().double().clone(), inverse if wide else None)

    def _model(self, means: Tensor, duals: Tensor, shared: Tensor, own: Tensor) -> Patchwork:
        count = len(self.centres)
        rows = self.x[nn.utils.rnn.pad_sequence(self.patches, batch_first=True)]
        effects = means[self.places] * (self.deviations[:, None] * (self.places >= 0))[:, :, None]
        for table, codes, local, deviation in zip(effects, self.codes.T, self.local, self.deviations):
            table.index_put_((codes,), duals * (local[codes, None] * deviation.square()), accumulate=True)
        tensors = {"centres": self.centres, "rows": rows, "shared": shared, "own": own, "effects": effects}
        return Patchwork(self.kernel, self.cuts, self.code_columns, intercept=means[count].clone(), **tensors)


def _split_off_levels(kernel: nn.Module) -> tuple[nn.Module, dict[int, float]]:
    """The kernel without its level effects, and the variance of those for each column of codes."""
    found = [term for term in terms(kernel) if is_plain(term.leaf, SameLevel)]
    levels = {cast(ColumnRange, term.transforms[0]).start: float(term.scale) for term in found}
    return (Sum(*cast(Sum, kernel).parts()[: -len(levels)]) if levels else kernel), levels


def _centres(ordered: Tensor, x_target: Tensor | None, options: Patches) -> Tensor:
    """Evenly from all patches, whose rows are ``ordered`` (n, d), and at random from the target."""
    drawn = ordered[:0] if x_target is None else x_target[holdout_order(len(x_target), options.seed, ordered.device)]
    drawn = drawn[: options.centres // 2]
    return torch.cat([ordered[:: math.ceil(len(ordered) / (options.centres - len(drawn)))], drawn])
