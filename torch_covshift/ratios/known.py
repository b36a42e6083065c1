"""The ratio of two known densities."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution, Transform
from torch.distributions.constraints import Constraint

from ..inputs import Data, as_features, like_input
from ..runtime.precision import full_precision
from ..state import saved_as


@saved_as("Known")
class Known(nn.Module):
    """q(x) / p(x) for two ``torch.distributions``. A scalar distribution applies to each feature independently.

    Args:
        source: p.
        target: q.
    """

    def __init__(self, *, source: Distribution, target: Distribution) -> None:
        super().__init__()
        for name, distribution in (("source", source), ("target", target)):
            if not isinstance(distribution, Distribution):
                raise TypeError(f"{name} must be a torch.distributions.Distribution, not {distribution!r}")
        self.source, self.target = source, target

    @full_precision()
    def forward(self, x: Data) -> Any:
        """(n,) ratios: 0 where the target has no density, and infinite where only the source has none.

        Args:
            x: (n, d) rows.
        """
        rows = as_features(x)
        source, target = (_log_density(getattr(self, name), rows.double(), name) for name in ("source", "target"))
        return like_input((target - source).exp().where(target > -torch.inf, 0).to(rows.dtype), x)


def _log_density(distribution: Distribution, x: Tensor, name: str) -> Tensor:
    shape = distribution.batch_shape + distribution.event_shape
    if len(shape) > 1 or (shape.numel() != x.shape[1] and (distribution.event_shape or shape.numel() != 1)):
        raise ValueError(f"x has {x.shape[1]} features, but the {name} distribution has shape {tuple(shape)}")
    if len(x) == 0:
        return x[:, 0]
    distribution = _moved(distribution, x)
    inside = distribution.support.check(x).reshape(len(x), -1).all(1)
    logs = x.new_full((len(x),), -torch.inf)
    if inside.any():
        logs[inside] = distribution.log_prob(x[inside]).reshape(int(inside.sum()), -1).sum(1)
    return logs


def _moved(part: Any, like: Tensor) -> Any:
    """A copy of a distribution with the device and precision of ``like``: torch's own have no ``.to()``."""
    if isinstance(part, Tensor):
        return part.to(like if part.is_floating_point() else like.device)
    if isinstance(part, list):
        return [_moved(item, like) for item in part]
    if not isinstance(part, Distribution | Transform | Constraint):
        return part
    copy = object.__new__(type(part))
    vars(copy).update({name: _moved(value, like) for name, value in vars(part).items()})
    return copy
