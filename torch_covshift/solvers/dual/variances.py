"""Variances of an exact fit whose matrix is too large to factor.

For a query z with k = S kernel(x, z) and A = S K S + damping I, the variance is the least value of

    error(u) = k(z, z) - 2 k.u + u.A u

over the weights u of a linear prediction, which with an intercept must sum to 1. Any u gives an upper bound, too large
by e.A^-1 e for the residual e = k - A u. So a fair u gives a good variance, and its residual says how good:

1. A first u comes from a low-rank factor F of S K S, and from the few rows near z for what F leaves out.
2. A few random projections of e, which need no product with A, show if that is close enough already.
3. The other queries take one product, and conjugate gradients until the excess is small.
"""

import math
from functools import cached_property

import torch
from torch import Tensor

from ...errors import ConvergenceError
from ...kernels.pairs import diagonal
from ...linalg.blas import gram, matmul
from ...linalg.cg import Iterate, conjugate_gradient
from ...linalg.cholesky import cholesky_solve, factor_with_jitter
from ...linalg.pivoted_cholesky import PivotedCholesky
from ...operators import KernelOperator
from ...runtime.memory import free_bytes
from ...runtime.randomness import normal, random_stream
from .. import costs
from ..precision import product_dtype, variance_dtype, variance_factor_dtype
from ..variances import Variances
from .brownian import BrownianVariances, brownian_rate
from .dense import dense_bytes, dense_inverse
from .matrix import WeightedKernel
from .preconditioner import rank_limit

# scripts/benchmark_variance.py measures the errors and times that follow from these.
_RANK_PER_ROOT = 12  # times sqrt(n): the factor then costs as much as a product with 200 queries
_NEGLIGIBLE = 0.02  # of the damping: once the factor leaves out no larger eigenvalue, step 2 accepts most queries
_PIVOT_BLOCK = 192
_NEIGHBOURS = 128
_FEW_NEIGHBOURS = 16  # where the factor leaves out so little that only outlying queries need any
_NEIGHBOURHOODS = 16  # at a time, so that their rows of the factor stay in the cache
_PROJECTIONS = 16  # they give |e| to about a fifth
_UNCHECKED_ERROR = 0.05  # of the variance, for the bound |u| |e| of step 2, which is two to four times the error
_EXCESS = 0.12  # of the variance, for the preconditioner's estimate of e.A^-1 e
_EXCESS_SHARE = 0.6  # the true excess is 0.3 to 0.9 of that estimate, so this much is taken off
_BOUND_SLACK = 3  # how many times `_EXCESS` a strict bound on the excess may be
_GRADIENT_EXCESS = 1e-5  # gradients err by about its root
_ROUNDING = 1e-13  # of k(z, z): a smaller variance is lost in float64
_JITTERS = (0.0, 1e-14, 1e-12, 1e-10, 1e-8)
_MOST_ITERATIONS = 2000
_ITERATIONS_BEFORE_DENSE = (
    30  # for a block of queries: a dense factor, if it fits, then costs less than the others will
)


def row_variances(matrix: WeightedKernel) -> Variances:
    """The cheapest method for these rows, whichever solver fitted them."""
    if brownian_rate(matrix.kernel, *matrix.x.shape):
        return BrownianVariances(matrix)
    if len(matrix) <= costs.most_dense_variance_rows(matrix.x.device) and _dense_fits(matrix):
        return dense_inverse(matrix)
    return IterativeVariances(matrix)


def _dense_fits(matrix: WeightedKernel) -> bool:
    return 2 * dense_bytes(len(matrix), spectrum=len(matrix.dampings) > 1) < free_bytes(matrix.x.device)


class IterativeVariances(Variances):
    def __init__(self, matrix: WeightedKernel) -> None:
        super().__init__(len(matrix))
        self._matrix = matrix
        self._factor = _Factor(matrix)
        self._solvers = [_Solver(self._factor, damping) for damping in matrix.dampings]
        self._dense: Variances | None = None

    def block(self, x: Tensor) -> Tensor:
        if self._dense is None:
            limit = _ITERATIONS_BEFORE_DENSE if _dense_fits(self._matrix) else _MOST_ITERATIONS
            try:
                return self._iterate(x, limit)
            except ConvergenceError:
                if limit == _MOST_ITERATIONS:
                    raise
                self._dense = dense_inverse(self._matrix)
        return self._dense.block(x)

    def _iterate(self, x: Tensor, limit: int) -> Tensor:
        columns, priors = self._matrix.columns(x), diagonal(self._matrix.kernel, x)
        if len(x) == 0:
            return priors[:, None].repeat(1, len(self._solvers))
        found = []
        for solver in self._solvers:
            with torch.no_grad():
                variances, u = solver.solve(columns.detach(), priors.detach(), x.requires_grad, limit)
            if x.requires_grad:  # at the best u, the gradient of error(u) in u is 0
                moving = priors - 2 * (columns * u).sum(1)
                variances = variances + (moving - moving.detach())
            found.append(variances)
        return torch.stack(found, 1)


class _Factor:
    """F (r, n) with F.T @ F close to S K S, and a last row sqrt(w) for the intercept if there is one."""

    def __init__(self, matrix: WeightedKernel) -> None:
        self.matrix = matrix
        self.operators = {dtype: matrix.operator(dtype) for dtype in (torch.float32, torch.float64)}
        self.dtype = variance_factor_dtype(len(matrix), matrix.level, min(matrix.dampings))
        room = min(rank_limit(matrix, self.dtype) // 2 + 1, round(_RANK_PER_ROOT * math.sqrt(len(matrix))))
        block = self.operators[self.dtype].block
        cholesky = PivotedCholesky(block, matrix.diagonal, matrix.root[:, 0], room, self.dtype)
        while cholesky.grow(_PIVOT_BLOCK) > _NEGLIGIBLE * min(matrix.dampings):
            pass
        self.neighbours = min(len(matrix), _NEIGHBOURS if cholesky.rank == room else _FEW_NEIGHBOURS)
        self.pivots = cholesky.pivots
        self.remainder = cholesky.remainder
        self.by_row = torch.cat([cholesky.factor.T, matrix.root[:, : int(matrix.intercept)].to(self.dtype)], 1)  # F.T
        self._lower = self.by_row[self.pivots, : cholesky.rank].double()

    def combine(self, features: Tensor) -> Tensor:
        """(q, r) @ F, in the precision of F. Fewer columns take its leading rows."""
        return matmul(features.to(self.dtype).contiguous(), self.by_row[:, : features.shape[1]].T)

    def split(self, columns: Tensor) -> tuple[Tensor, Tensor]:
        """From k (q, n), the queries' own features (q, r) and what F leaves out of k."""
        features = torch.linalg.solve_triangular(self._lower, columns[:, self.pivots].T, upper=False).T
        left_out = self.combine(features).neg_().add_(columns)
        return torch.nn.functional.pad(features, (0, int(self.matrix.intercept)), value=1.0), left_out


class _Solver:
    """For one damping. Its preconditioner is F.T @ F + D, where the diagonal D is the damping plus what F leaves out.

    Vectors are rows (q, n), for the sake of memory order. The intercept's feature has a flat prior, so the
    preconditioner keeps the sum of the weights u as it is.
    """

    def __init__(self, factor: _Factor, damping: float) -> None:
        self._factor = factor
        self._matrix = factor.matrix
        self._damping = damping
        self._noise = damping + factor.remainder
        self._dtype = product_dtype(len(factor.matrix), factor.matrix.level, damping)
        information = gram((factor.by_row * self._noise.rsqrt().to(factor.dtype)[:, None]).T)
        information.diagonal()[: len(factor.pivots)] += 1
        self._lower = factor_with_jitter(information, _JITTERS)

    def solve(self, columns: Tensor, priors: Tensor, for_gradients: bool, limit: int) -> tuple[Tensor, Tensor]:
        """The variances (q,) and the weights u (q, n), from k (q, n) and k(z, z) (q,)."""
        u = self._first_weights(columns)
        variances, bound = self._unchecked(columns, priors, u)
        pending = (~(bound <= _UNCHECKED_ERROR * variances) | for_gradients).nonzero()[:, 0]
        if len(pending):
            rough = variances[pending].maximum(self._damping * u[pending].square().sum(1))
            operator = self._factor.operators[torch.promote_types(self._dtype, variance_dtype(rough, priors[pending]))]
            excess = _GRADIENT_EXCESS if for_gradients else _EXCESS
            variances[pending], u[pending] = self._refine(
                operator, columns[pending], priors[pending], u[pending], excess, limit
            )
        return variances, u

    def _first_weights(self, columns: Tensor) -> Tensor:
        """The nearest rows predict what F leaves out of the query, and all rows predict the rest of its features."""
        factor = self._factor
        features, left_out = factor.split(columns)
        near = left_out.square().div_(self._noise.to(factor.dtype)).topk(factor.neighbours, 1, sorted=False).indices
        local = []
        for sets, cross, wanted in zip(
            *(part.split(_NEIGHBOURHOODS) for part in (near, left_out.gather(1, near), features))
        ):
            theirs = factor.by_row[sets]
            explaining = theirs[:, :, : len(factor.pivots)]
            covariance = self._matrix.blocks(sets) - explaining @ explaining.mT
            covariance.diagonal(dim1=1, dim2=2).add_(self._damping)
            weights = torch.linalg.solve_ex(covariance, cross.double())[0].nan_to_num(0, 0, 0)
            wanted -= (weights[:, None].to(theirs.dtype) @ theirs)[:, 0]
            local.append(weights)
        u = self._from_features(features)
        return self._summing_to(1.0, u.scatter_(1, near, u.gather(1, near) + torch.cat(local)))

    def _unchecked(self, columns: Tensor, priors: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
        """error(u) = k(z, z) - k.u - u.e without the part of u.e that needs a product, and a bound on its error."""
        directions, images = self._sketch
        projections = matmul(columns, directions) - matmul(u, images)
        size = projections[:, 1:].square().mean(1).sqrt()
        variances = priors - torch.linalg.vecdot(columns, u) - projections[:, 0]
        return variances, u.norm(dim=1) * size + size**2 / self._damping

    def _refine(
        self, operator: KernelOperator, columns: Tensor, priors: Tensor, u: Tensor, excess: float, limit: int
    ) -> tuple[Tensor, Tensor]:
        root, strictness = self._matrix.root, self._noise * self._factor.remainder / self._damping

        def multiply(v: Tensor, _: Tensor | None = None) -> Tensor:
            return operator.multiply(root * v).mul_(root).add_(v, alpha=self._damping)

        def measure(state: Iterate) -> Tensor:
            """The excess over what is allowed, and the variance."""
            u, e, step, which = state
            upper = priors[which] - torch.linalg.vecdot(u.T, columns[which] + e.T)
            estimate = torch.linalg.vecdot(e.T, step.T)
            # A is at least F.T @ F + damping I, and under that matrix e's form is at most this.
            bound = estimate + strictness @ step.square()
            allowed = excess * upper.maximum(_ROUNDING * priors[which]).clamp_min(1e-300)
            return torch.stack([estimate.maximum(bound / _BOUND_SLACK) / allowed, upper - _EXCESS_SHARE * estimate])

        result = conjugate_gradient(
            multiply,
            lambda e, _: self._precondition(e.T).T,
            lambda a, b: torch.linalg.vecdot(a.T, b.T),
            measure,
            u.T,
            (columns - multiply(u.T).T).T,
            limit,
        )
        if not (result.measures[0] <= 1).all():
            raise ConvergenceError(f"variances did not settle in {result.iterations} iterations: raise the penalty")
        return result.measures[1], result.solution.T

    def _precondition(self, residuals: Tensor) -> Tensor:
        factor, scaled = self._factor, residuals / self._noise
        return self._summing_to(
            0.0, scaled.sub_(self._from_features(matmul(scaled.to(factor.dtype), factor.by_row).double()))
        )

    def _from_features(self, features: Tensor) -> Tensor:
        """(q, r) to (q, n): the weights that best predict these combinations of the features' coefficients."""
        return self._factor.combine(cholesky_solve(self._lower, features.T).T) / self._noise

    def _summing_to(self, total: float, u: Tensor) -> Tensor:
        """With an intercept, the weights with what rounding has changed of their sum put right."""
        matrix = self._matrix
        if not matrix.intercept:
            return u
        return u.addmm_(total - u @ matrix.root, (matrix.root * matrix.centring.mean_variance).T)

    @cached_property
    def _sketch(self) -> tuple[Tensor, Tensor]:
        """Directions (n, .) and A times them. The first is that of the weighted mean, and the others are random."""
        matrix = self._matrix
        noise = normal((len(matrix), _PROJECTIONS), random_stream(0, "variances"), matrix.x.device)
        directions = torch.cat([matrix.root * matrix.centring.mean_variance, matrix.centring.project(noise)], 1)
        images = matrix.root * self._factor.operators[self._dtype].multiply(matrix.root * directions)
        return directions, images + self._damping * directions
