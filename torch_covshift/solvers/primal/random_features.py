"""The random-feature solver."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from ...features.base import Basis
from ...features.fourier import draw_fourier, stationary_terms
from ...inputs import positive_integer
from ...state import saved_as
from ..base import Job, LiveBasis
from ..problem import Problem
from .base import FeatureSolver
from .numbered import numbered_rows, positions
from .prepared import check_size


@saved_as("RandomFeatures")
@dataclass(frozen=True)
class RandomFeatures(FeatureSolver):
    """Ridge regression on the features of `features.RandomFourier`, in O(m^2) memory.

    Args:
        num_features: m; default 2,000.
        orthogonal: whether frequencies are drawn in orthogonal sets, which lowers the variance; default True.
        method: as in `Nystrom`; default "auto".
        tol: likewise; default 1e-4.
        max_iter: likewise; default None.
        backend: likewise; default "auto".
        seed: of the frequencies; default 0.
    """

    num_features: int = 2000
    orthogonal: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        positive_integer(self.num_features, "num_features")

    @property
    def feature_count(self) -> int:
        return self.num_features

    def takes(self, kernel: nn.Module) -> bool:
        try:
            return bool(stationary_terms(kernel))
        except ValueError:
            return False

    def check(self, job: Job) -> None:
        super().check(job)
        stationary_terms(job.kernel)
        check_size(job, self.num_features)

    def draw(self, problem: Problem) -> Basis:
        return draw_fourier(problem.kernel, problem.rows.typical[0], self.num_features, self.orthogonal, self.seed)

    def follow(self, kernel: nn.Module, problem: Problem, x: Tensor, query: Tensor) -> LiveBasis:
        origin = x[positions(numbered_rows(problem).typical)[0]].double()
        waves = draw_fourier(kernel, torch.zeros_like(origin), self.num_features, self.orthogonal, self.seed)
        return LiveBasis(waves, replace(waves, centers=waves.centers.detach(), mixing=waves.mixing.detach()), origin)

    def describe(self) -> str:
        return f"RandomFeatures with {self.num_features:,} features"
