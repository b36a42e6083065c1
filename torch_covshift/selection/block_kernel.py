"""A kernel on blocks of rows against themselves, in float32, with few passes over the entries for its gradient."""

import itertools
from typing import Any

import torch
from torch import Tensor, nn

from ..kernels import Linear
from ..kernels.base import is_plain, terms
from ..kernels.levels import SameLevel
from ..kernels.pairs import LARGEST_EXPONENT, Block, Pairs, call_like_input
from ..kernels.stationary import Profile, Radial
from ..kernels.tree import Mapper

_LARGEST_NORM = 10.0  # of rows whose distances come from float32 products, which are then off by 1e-5 at most


class BlockKernel:
    """K on rows x (blocks, rows, d). Its terms are kept apart, so that autograd never scales or adds a matrix."""

    def __init__(self, kernel: nn.Module, x: Tensor) -> None:
        mapper = Mapper(_LearningPairs(x, x))
        self.terms = [(term.scale, mapper.through(term.transforms).evaluate(term.leaf)) for term in terms(kernel)]

    @torch.no_grad()
    def total(self, amplitude: Tensor | float) -> Tensor:
        """amplitude K as a new tensor (blocks, rows, rows)."""
        (scale, first), *others = self.terms
        total = first * (amplitude * scale)
        for scale, term in others:
            total.addcmul_(term, torch.as_tensor(amplitude * scale, dtype=total.dtype, device=total.device))
        return total

    def inner_product(self, symmetric: Tensor) -> Tensor:
        """sum_ij symmetric_ij K_ij over all blocks, with its gradient in the kernel's parameters."""
        return torch.stack(
            [scale * (symmetric.flatten() @ term.flatten()).double() for scale, term in self.terms]
        ).sum()


class _LearningPairs(Pairs):
    def evaluate(self, kernel: Any) -> Block:
        if is_plain(kernel, Radial):
            return _RadialBlock.apply(self.scaled(kernel.scale(self.x.shape[-1]))[0], kernel.profile)
        if is_plain(kernel, Linear):
            return _LinearBlock.apply(self.x.float())
        if is_plain(kernel, SameLevel):
            codes = self.x.detach().float()
            return torch.eq(codes, codes.mT, out=codes.new_empty(*codes.shape[:2], codes.shape[1]))
        return super().evaluate(kernel).float()

    def call(self, kernel: nn.Module) -> Block:
        """A user's module need not know of batches."""
        return torch.stack([call_like_input(kernel, rows, rows) for rows in self.x])


# The gradient that reaches these two is symmetric, as the likelihood's is, which halves their work.


class _LinearBlock(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor) -> Tensor:
        context.save_for_backward(rows)
        return rows @ rows.mT

    @staticmethod
    def backward(context: Any, outer: Tensor) -> Tensor:  # type: ignore[override]
        return 2 * (outer @ context.saved_tensors[0])


class _RadialBlock(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, profile: Profile) -> Tensor:
        norms = rows.square().sum(-1, keepdim=True)
        # A GPU is not asked, as the answer would have to be waited for.
        if profile.smooth and rows.is_cpu and norms.max() <= _LARGEST_NORM**2:
            rows, norms = rows.float(), norms.float()
        squared = (norms + norms.mT).baddbmm_(rows, rows.mT, alpha=-2).float()
        squared.diagonal(0, 1, 2).zero_()
        largest = LARGEST_EXPONENT[torch.float32]
        s = squared.clamp_(0, largest**2).sqrt_() if profile.root else squared.clamp_(0, largest)
        decay = s.neg().exp_()
        if context.needs_input_grad[0]:
            # The leading coefficient is left for the backward pass, which applies it to far fewer numbers.
            slope = profile.slope
            context.factor = slope.coefficients[0]
            slopes = _times_polynomial(decay, s, [each / context.factor for each in slope.coefficients])
            context.save_for_backward(rows.float(), (slopes / s).nan_to_num_(0, 0) if slope.over_s else slopes)
        return _times_polynomial(decay, s, list(profile.coefficients))

    @staticmethod
    def backward(context: Any, outer: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        rows, slopes = context.saved_tensors
        pulls = outer * slopes
        return 4 * context.factor * (pulls.sum(-1, keepdim=True) * rows - pulls @ rows).double(), None


def _times_polynomial(values: Tensor, s: Tensor, coefficients: list[float]) -> Tensor:
    """values (1 + c_1 s + c_2 s^2 + ...), in one pass for each further coefficient."""
    total = values
    for lower, higher in reversed(list(itertools.pairwise(coefficients))):
        total = torch.addcmul(values, total, s, value=higher / lower)
    return total
