"""Learnable maps of single rows, for `Warped` kernels. Their parameters are in units that suit one common prior."""

import torch
from torch import Tensor, nn

from ..state import saved_as

_BEND = 0.25  # the change in a log slope from one piece of a warp to the next, for a parameter of 1


def quantile_knots(x: Tensor, pieces: int) -> Tensor:
    """(d, pieces + 1): the values that cut each feature of x into pieces with equally many rows."""
    places = torch.linspace(0, len(x) - 1, pieces + 1, dtype=torch.float64, device=x.device).round().long()
    return x.detach().sort(0).values[places].T.double().contiguous()


def _parameter(*shape: int, like: Tensor) -> nn.Parameter:
    return nn.Parameter(like.new_zeros(shape, dtype=torch.float64))


@saved_as("Rescale")
class Rescale(nn.Module):
    """gain_j x_j. Under `Linear` it is a trend whose slopes are shrunk feature by feature.

    Args:
        x: (n, d) training rows, for their width and device.
        gain: where every gain starts; default 1.
        ties: (d,) numbers from 0. Features with one number share their gain, as the indicators of a category do; by
            default none do.
    """

    ties: Tensor

    def __init__(self, x: Tensor, gain: float = 1.0, ties: Tensor | None = None) -> None:
        super().__init__()
        self.gain = gain
        self.log_gains = _parameter(x.shape[1] if ties is None else int(ties.max()) + 1, like=x)
        if ties is not None:
            self.register_buffer("ties", ties)

    def forward(self, x: Tensor) -> Tensor:
        gains = self.gain * self.log_gains.exp()
        return x * (gains[self.ties] if hasattr(self, "ties") else gains)


@saved_as("Metric")
class Metric(nn.Module):
    """u + u M, with u_j = x_j / lengthscale_j: a Mahalanobis metric that starts as the diagonal one.

    Args:
        x: (n, d) training rows, for their width and device.
        lengthscale: where every one starts; default 1.
        ties: as in `Rescale`.
        shape: of M, which then reads and adds to so many leading features only; by default (d, d).
    """

    def __init__(
        self, x: Tensor, lengthscale: float = 1.0, ties: Tensor | None = None, shape: tuple[int, int] | None = None
    ) -> None:
        super().__init__()
        self.rescale = Rescale(x, 1 / lengthscale, ties)
        self.mixing = _parameter(*(shape or (x.shape[1], x.shape[1])), like=x)

    def forward(self, x: Tensor) -> Tensor:
        scaled = self.rescale(x)
        added = scaled[..., : len(self.mixing)] @ (self.mixing * (0.4 / len(self.rescale.log_gains) ** 0.5))
        return scaled + nn.functional.pad(added, (0, x.shape[-1] - added.shape[-1]))


@saved_as("MonotoneWarp")
class MonotoneWarp(nn.Module):
    """An increasing piecewise linear map of each feature, with knots at the quantiles of x. It starts as a shift.

    Rows may have more features than x, and those further ones are passed on as they are.

    Args:
        x: (n, d) training rows, for their quantiles.
        pieces: of each map; default 16.
        evening: start that much of the way, from 0 to 1, towards making each feature standard normal; default 0.
    """

    knots: Tensor
    first_slopes: Tensor

    def __init__(self, x: Tensor, pieces: int = 16, evening: float = 0.0) -> None:
        super().__init__()
        self.register_buffer("knots", quantile_knots(x, pieces))
        self.bends = _parameter(x.shape[1], pieces, like=x)
        if evening:
            widths = self.knots.diff()
            shares = torch.linspace(0.01, 0.99, pieces + 1, dtype=widths.dtype, device=widths.device)
            self._start_with((torch.special.ndtri(shares).diff() / widths).pow(evening).where(widths > 0, 1), x)

    def forward(self, x: Tensor) -> Tensor:
        width = len(self.knots)
        return self._warp(x) if x.shape[-1] == width else torch.cat([self._warp(x[..., :width]), x[..., width:]], -1)

    @torch.no_grad()
    def _start_with(self, slopes: Tensor, x: Tensor) -> None:
        """Slopes in these proportions (d, pieces), and so steep that each feature of x gets the variance 1."""
        self.register_buffer("first_slopes", slopes)
        spreads = MonotoneWarp._warp(self, x.double()).std(0, correction=0)
        self.first_slopes = slopes / spreads.where(spreads > 0, 1)[:, None]

    def _warp(self, x: Tensor) -> Tensor:
        log_slopes = _BEND * self.bends.cumsum(1)  # a random walk, so that neighbouring pieces are alike
        slopes = (log_slopes - log_slopes.mean(1, keepdim=True)).exp()
        slopes = slopes * self.first_slopes if hasattr(self, "first_slopes") else slopes
        rises = slopes * self.knots.diff()
        offsets = rises.cumsum(1) - slopes * self.knots[:, 1:]
        columns = x.flatten(0, -2).T.contiguous()
        if torch.compiler.is_exporting():  # ONNX has no search
            piece = (columns[:, :, None] > self.knots[:, None, 1:-1]).sum(2)
        else:
            piece = torch.searchsorted(self.knots[:, 1:-1].contiguous(), columns.detach())
        return torch.addcmul(offsets.gather(1, piece), slopes.gather(1, piece), columns).T.reshape(x.shape)


@saved_as("Ramps")
class Ramps(nn.Module):
    """Ramps between the quantiles of each feature. Under `Linear` they give a sum of curves of one feature each.

    Args:
        x: (n, d) training rows, for their quantiles.
        pieces: the ramps of each feature; default 12.
        gain: where the size of the curves starts; default 1.
    """

    features: Tensor
    starts: Tensor
    widths: Tensor
    heights: Tensor
    means: Tensor

    def __init__(self, x: Tensor, pieces: int = 12, gain: float = 1.0) -> None:
        super().__init__()
        knots = quantile_knots(x, pieces)
        widths = knots.diff()
        live = widths > 0
        # Brownian motion in time that is half the feature and half its rank.
        time = widths / widths.sum(1, keepdim=True) + 1 / live.sum(1, keepdim=True)
        self.register_buffer("features", live.nonzero()[:, 0])
        self.register_buffer("starts", knots[:, :-1][live])
        self.register_buffer("widths", widths[live])
        self.register_buffer("heights", gain * (time[live] / 2).sqrt())
        self.register_buffer("means", self._ramps(knots.T).mean(0))
        self.log_variances = _parameter(x.shape[1], like=x)

    def forward(self, x: Tensor) -> Tensor:
        return (self._ramps(x) - self.means) * (self.heights * (self.log_variances / 2).exp()[self.features])

    def _ramps(self, x: Tensor) -> Tensor:
        return (x[..., self.features] - self.starts).div_(self.widths).clamp(0, 1)
