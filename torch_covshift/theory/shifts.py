"""Pairs of a source P and a target Q that can be sampled, and whose ratio is known."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..inputs import Data, as_features, like_input, one_of, positive_integer, positive_number
from ..selection.rates import shift_size

Device = torch.device | str
Function = Callable[[Tensor], Tensor]

_SOURCE, _TARGET, _NOISE = range(1, 4)  # streams of one seed; 0 would repeat NumPy's own for that seed


class Shift:
    """A source P and a target Q. Subclass it with `draw_source`, `draw_target` and `density_ratio`.

    Samples are in float64, and depend on the seed but not on the device. A subclass sets the attributes that it knows.

    Attributes:
        width: the number of features; default 1.
        bound: B = sup q / p; by default infinite.
        second_moment: V^2 = E_P (q / p)^2; by default infinite.
        target_mean: under Q, as one number or one for each feature; by default unknown.
        target_variance: likewise.
        uncorrelated: whether the features are known to be so under Q; default False.
    """

    width: int = 1
    bound: float = math.inf
    second_moment: float = math.inf
    target_mean: Any = None
    target_variance: Any = None
    uncorrelated: bool = False

    def source(self, count: int, seed: int = 0, device: Device = "cpu") -> Tensor:
        """(count, width) rows from P.

        Args:
            count: of the rows.
            seed: of the draw.
            device: of the result.
        """
        return self._rows(self.draw_source, count, [seed, _SOURCE], device)

    def target(self, count: int, seed: int = 0, device: Device = "cpu") -> Tensor:
        """(count, width) rows from Q.

        Args:
            count: of the rows.
            seed: of the draw, which is independent of the source's with that seed.
            device: of the result.
        """
        return self._rows(self.draw_target, count, [seed, _TARGET], device)

    def labelled(
        self, truth: Function, count: int, noise_variance: float = 1.0, seed: int = 0, device: Device = "cpu"
    ) -> tuple[Tensor, Tensor]:
        """Source rows x, and truth(x) plus Gaussian noise.

        Args:
            truth: a function from rows (n, width) to (n,) or (n, k).
            count: of the rows.
            noise_variance: it may be 0.
            seed: of the rows and the noise.
            device: of the results.
        """
        deviation = 0.0 if noise_variance == 0 else math.sqrt(positive_number(noise_variance, "noise_variance"))
        x = self.source(count, seed, device)
        clean = truth(x)
        noise = np.random.default_rng([seed, _NOISE]).standard_normal(clean.shape)
        return x, clean + deviation * torch.from_numpy(noise).to(device)

    def ratio(self, x: Data) -> Any:
        """(n,): q / p, which is 0 where the target has no mass. A tensor gives a tensor, and all else a NumPy array.

        Args:
            x: (n, width) rows.
        """
        rows = as_features(x, width=self.width)
        return like_input(self.density_ratio(rows.double()).reshape(len(rows)).to(rows.dtype), x)

    def draw_source(self, random: np.random.Generator, count: int) -> Data:
        """For a subclass to write: (count, width) rows from P, as an array or a tensor.

        Args:
            random: the generator to draw from.
            count: of the rows.
        """
        raise NotImplementedError(f"{type(self).__name__} must define draw_source")

    def draw_target(self, random: np.random.Generator, count: int) -> Data:
        """For a subclass to write: (count, width) rows from Q, as an array or a tensor.

        Args:
            random: the generator to draw from.
            count: of the rows.
        """
        raise NotImplementedError(f"{type(self).__name__} must define draw_target")

    def density_ratio(self, x: Tensor) -> Tensor:
        """For a subclass to write: q / p as a tensor (n,).

        Args:
            x: (n, width) checked rows, in float64.
        """
        raise NotImplementedError(f"{type(self).__name__} must define density_ratio")

    def _rows(
        self, draw: Callable[[np.random.Generator, int], Data], count: int, seed: list[int], device: Device
    ) -> Tensor:
        name = f"the result of {draw.__name__}"
        rows = as_features(draw(np.random.default_rng(seed), positive_integer(count, "count")), name, width=self.width)
        if len(rows) != count:
            raise ValueError(f"{name} has {len(rows)} rows, but {count} were asked for")
        return rows.to(device, torch.float64)


class GaussianShift(Shift):
    """P = N(0, p) and Q = N(gap, q), for the variances p and q.

    B is finite if p > q, and V^2 if 2p > q.

    Args:
        source_variance: p; default 1.
        target_variance: q; default 1.
        gap: the target's mean; default 0.
    """

    def __init__(self, source_variance: float = 1.0, target_variance: float = 1.0, gap: float = 0.0) -> None:
        p = self.source_variance = positive_number(source_variance, "source_variance")
        q = self.target_variance = positive_number(target_variance, "target_variance")
        if gap != 0:
            positive_number(abs(gap), "the size of gap")
        self.target_mean = gap = float(gap)
        self.bound = 1.0 if (p, gap) == (q, 0) else math.inf
        self.second_moment = math.inf
        with np.errstate(over="ignore"):
            if p > q:
                self.bound = math.sqrt(p / q) * float(np.exp(gap**2 / (2 * (p - q))))
            if 2 * p > q:
                self.second_moment = max(1.0, p / math.sqrt(q * (2 * p - q)) * float(np.exp(gap**2 / (2 * p - q))))

    def draw_source(self, random: np.random.Generator, count: int) -> np.ndarray:
        return random.normal(0, math.sqrt(self.source_variance), (count, 1))

    def draw_target(self, random: np.random.Generator, count: int) -> np.ndarray:
        return random.normal(self.target_mean, math.sqrt(self.target_variance), (count, 1))

    def density_ratio(self, x: Tensor) -> Tensor:
        p, q = self.source_variance, self.target_variance
        return math.sqrt(p / q) * (x[:, 0] ** 2 / (2 * p) - (x[:, 0] - self.target_mean) ** 2 / (2 * q)).exp()


class TwoStepShift(Shift):
    """P and Q are flat on each half of [0, 1]. P has B times as much mass on the left, and Q on the right.

    Args:
        bound: B, at least 1.
    """

    def __init__(self, bound: float) -> None:
        self.bound = shift_size(bound, "bound")
        self.second_moment = max(1.0, self.bound - 1 + 1 / self.bound)
        small = self._small_share = 1 / (self.bound + 1)
        self.target_mean, self.target_variance = 3 / 4 - small / 2, 1 / 48 + small * (1 - small) / 4

    def draw_source(self, random: np.random.Generator, count: int) -> np.ndarray:
        return _two_steps(random, count, right_share=self._small_share)

    def draw_target(self, random: np.random.Generator, count: int) -> np.ndarray:
        return _two_steps(random, count, right_share=1 - self._small_share)

    def density_ratio(self, x: Tensor) -> Tensor:
        x = x[:, 0]
        return torch.full_like(x, self.bound).where(x >= 0.5, 1 / self.bound) * ((x >= 0) & (x <= 1))


class SignShift(Shift):
    """Q is uniform on sign vectors. P is the same, but with probability 1 - 1 / B the ``hidden`` features are 0.

    Hiding "all" gives the pair of the lower bound, and hiding the "first" gives the one on which
    `ConstrainedRegression` falls behind. The features are orthonormal under Q, so ``kernels.Mercer(mu)`` has
    eigenvalues mu.

    Args:
        bound: B, at least 1.
        width: the number of features.
        hidden: "all", which is the default, or "first".
    """

    target_mean, target_variance = 0.0, 1.0
    uncorrelated = True

    def __init__(self, bound: float, width: int, hidden: str = "all") -> None:
        one_of(hidden, "hidden", ("all", "first"))
        self.bound = self.second_moment = shift_size(bound, "bound")
        self.width, self.hidden = positive_integer(width, "width"), hidden

    def draw_source(self, random: np.random.Generator, count: int) -> np.ndarray:
        x = self.draw_target(random, count)
        x[random.random(count) >= 1 / self.bound, : self.width if self.hidden == "all" else 1] = 0
        return x

    def draw_target(self, random: np.random.Generator, count: int) -> np.ndarray:
        return 2 * random.integers(2, size=(count, self.width), dtype=np.int8) - 1

    def density_ratio(self, x: Tensor) -> Tensor:
        return self.bound * (x.abs() == 1).all(1).to(x.dtype)


def _two_steps(random: np.random.Generator, count: int, right_share: float) -> np.ndarray:
    return (random.random((count, 1)) + (random.random((count, 1)) < right_share)) / 2
