"""Kernel blocks of many small tasks, in float64. Passes over memory are most of their cost, so these make few."""

from typing import Any

import torch
from torch import Tensor, nn

from ..kernels.pairs import LARGEST_EXPONENT, Pairs
from ..kernels.stationary import RBF, Profile
from ..kernels.tree import takes_batches
from ..runtime.process import is_traced

_LARGEST_SQUARED_NORM = 1e3  # in lengthscales: inner products then give squared distances to about 1e-13


def blocks(kernel: nn.Module, x: Tensor, z: Tensor) -> Tensor:
    """(tasks, n, m). A user's module need not know of batches, so it gets one task at a time."""
    if takes_batches(kernel):
        return _TaskPairs(x, z).evaluate(kernel)
    return torch.stack([Pairs(rows, rows if z is x else others).evaluate(kernel) for rows, others in zip(x, z)])


class _TaskPairs(Pairs):
    def centre(self) -> Tensor:
        return _middle_of_three(self.z) if is_traced() else super().centre()  # a step through z would fix its length

    def radial(self, profile: Profile, scale: Tensor) -> Tensor:
        if is_traced() or not profile.smooth or self.x.numel() == 0:
            return super().radial(profile, scale)
        scale = self.constant(scale)
        with torch.no_grad():
            centre = _middle_of_three(self.z)
            b = (self.z - centre).mul_(scale)
            a = b if self.x is self.z else (self.x - centre).mul_(scale)
            b_norms = torch.linalg.vector_norm(b, dim=2, keepdim=True).square_()
            a_norms = b_norms if a is b else torch.linalg.vector_norm(a, dim=2, keepdim=True).square_()
        if not a_norms.max().maximum(b_norms.max()) <= _LARGEST_SQUARED_NORM:
            return super().radial(profile, scale)
        squared = (a_norms + b_norms.mT).baddbmm_(a, b.mT, alpha=-2)
        return _Radial.apply(self.x, None if a is b else self.z, scale, profile, (a, b, squared))


class _Radial(torch.autograd.Function):
    """profile(|a - b|^2), where a and b are x and z after centring and scaling. Without z it is x again."""

    @staticmethod
    def forward(
        context: Any, x: Tensor, z: Tensor | None, scale: Tensor, profile: Profile, known: tuple[Tensor, ...]
    ) -> Tensor:
        a, b, squared = known
        squared.clamp_(0, None if profile.root else LARGEST_EXPONENT[squared.dtype])
        values = squared.neg_().exp_() if profile == RBF.profile else profile(squared, Pairs(a, b))
        context.profile = profile
        context.save_for_backward(x, z, scale, a, b, squared)  # for RBF, the values have overwritten the last
        return values

    @staticmethod
    def backward(context: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        (x, z, scale, a, b, kept), profile = context.saved_tensors, context.profile
        needed = context.needs_input_grad[:3]
        if torch.is_grad_enabled():  # for a second derivative, the general formula is differentiated instead
            sources: list[Any] = [None if part is None else part.view_as(part) for part in (x, z, scale)]
            x, z, scale = sources
            values = Pairs(x, x if z is None else z).radial(profile, scale)
            wanted = [source for source, need in zip(sources, needed) if need]
            found = iter(torch.autograd.grad(values, wanted, cotangent, create_graph=True))
            return *(next(found) if need else None for need in needed), None, None
        slopes, factor = (kept, -2) if profile == RBF.profile else (profile.slope(kept, Pairs(a, b)), 2)
        pulls = cotangent * slopes
        sides = [(a, a, pulls + pulls.mT)] if z is None else [(a, b, pulls), (b, a, pulls.mT)]
        gradients: list[Tensor | None] = [None, None]
        of_scale: Tensor | float = 0.0
        for number, (own, other, pull) in enumerate(sides):
            change = (own * pull.sum(2, keepdim=True)).baddbmm_(pull, other, alpha=-1)
            if needed[2]:
                of_scale += (
                    torch.dot(change.flatten(), own.flatten()) if scale.ndim == 0 else (change * own).sum((0, 1))
                )
            gradients[number] = change.mul_(factor * scale)
        return *gradients, (factor * of_scale / scale).sum_to_size(scale.shape) if needed[2] else None, None, None


def _middle_of_three(z: Tensor) -> Tensor:
    """(tasks, 1, d): the median of the first, middle and last rows, which one wild row cannot move."""
    first, middle, last = (z.detach().narrow(-2, place, 1) for place in (0, z.shape[-2] // 2, z.shape[-2] - 1))
    return middle.clamp(first.minimum(last), first.maximum(last))
