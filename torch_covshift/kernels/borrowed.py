"""GPyTorch's kernels as this package's. Only `foreign` imports this, and only once the user has imported GPyTorch.

A kernel that we recognise becomes our own class of the same formula, reading GPyTorch's parameters in place.
"""

from typing import Any, ClassVar

import gpytorch
import torch
from gpytorch import kernels as theirs
from gpytorch.kernels import keops
from linear_operator import to_dense
from torch import Tensor, nn

from ..inputs import positive_integer
from ..state import saved_as
from .base import Kernel, Product, Scaled, Sum, Warped, as_kernel
from .dot_product import Linear, Polynomial
from .pairs import call_like_input
from .periodic import Circle, SpectralMixture, UnitRBF
from .positive import PositiveArguments
from .stationary import RBF, Matern, RationalQuadratic


@saved_as("Constrained")
class Constrained(nn.Module):
    """One of a GPyTorch kernel's raw parameters, which stays shared with it, and the constraint on it."""

    def __init__(self, kernel: nn.Module, name: str) -> None:
        super().__init__()
        self.raw, self.constraint = getattr(kernel, f"raw_{name}"), getattr(kernel, f"raw_{name}_constraint")

    def forward(self) -> Tensor:
        return self.constraint.transform(self.raw).double().squeeze()


class Borrowed(Kernel):
    """Stands in front of one of our classes, and serves each ``log_<name>`` that it reads from ``borrowed[name]``."""

    def __init__(self, source: nn.Module, **their_names: str) -> None:
        nn.Module.__init__(self)
        self.borrowed = nn.ModuleDict({name: Constrained(source, other) for name, other in their_names.items()})

    def __getattr__(self, name: str) -> Tensor | nn.Module:
        return self.borrowed[name[4:]]().log() if name.startswith("log_") else super().__getattr__(name)

    def logarithm(self, name: str) -> Tensor:
        return self.borrowed[name]().log()

    def take_over(self) -> None:
        """Become the plain class, with parameters of its own, unless a constraint other than positivity binds them."""
        if all(type(value.constraint) is gpytorch.constraints.Positive for value in self.borrowed.values()):
            borrowed = self.borrowed
            del self.borrowed
            self.__class__ = type(self).__bases__[-1]
            for name, value in borrowed.items():
                learned = bool(value.raw.requires_grad)
                self.register_parameter(f"log_{name}", nn.Parameter(value().detach().log(), learned))


@saved_as("BorrowedRBF")
class BorrowedRBF(Borrowed, RBF):
    def __init__(self, source: nn.Module) -> None:
        super().__init__(source, lengthscale="lengthscale")


@saved_as("BorrowedMatern")
class BorrowedMatern(Borrowed, Matern):
    def __init__(self, source: theirs.MaternKernel) -> None:
        super().__init__(source, lengthscale="lengthscale")
        self.nu = float(source.nu)


@saved_as("BorrowedRationalQuadratic")
class BorrowedRationalQuadratic(Borrowed, RationalQuadratic):
    def __init__(self, source: nn.Module) -> None:
        super().__init__(source, lengthscale="lengthscale", alpha="alpha")


@saved_as("BorrowedPolynomial")
class BorrowedPolynomial(Borrowed, Polynomial):
    def __init__(self, source: theirs.PolynomialKernel) -> None:
        super().__init__(source, offset="offset")
        self.degree = positive_integer(int(source.power), "power")


@saved_as("BorrowedScale")
class BorrowedScale(Borrowed, Scaled):
    def __init__(self, source: nn.Module, name: str, kernel: nn.Module) -> None:
        super().__init__(source, scale=name)
        self.kernel = kernel


@saved_as("Variances")
class Variances(nn.Module):
    """sqrt(variance_j) x_j, for a linear kernel with one variance per feature."""

    def __init__(self, source: nn.Module) -> None:
        super().__init__()
        self.variance = Constrained(source, "variance")

    def forward(self, x: Tensor) -> Tensor:
        if len(variance := self.variance()) != x.shape[-1]:
            raise ValueError(f"the kernel's variance has {len(variance)} values, but x has {x.shape[-1]} features")
        return x * variance.sqrt().to(x)


@saved_as("ActiveDims")
class ActiveDims(nn.Module):
    def __init__(self, numbers: Tensor) -> None:
        super().__init__()
        self.numbers = numbers.reshape(-1).tolist()

    def forward(self, x: Tensor) -> Tensor:
        if max(self.numbers) >= x.shape[-1]:
            raise ValueError(f"the kernel's active_dims are {self.numbers}, but x has {x.shape[-1]} features")
        return x[..., self.numbers]


@saved_as("Dense")
class Dense(nn.Module):
    def __init__(self, source: nn.Module) -> None:
        super().__init__()
        self.source = source

    def forward(self, x: Tensor, z: Tensor) -> Tensor:
        # The correction applies only where x equals z, so it would make entries depend on how tiles are cut.
        with gpytorch.settings.sgpr_diagonal_correction(False):
            return to_dense(self.source(x, z))


@saved_as("Unrecognised")
class Unrecognised(Kernel):
    """Any other GPyTorch kernel, tile by tile. Its distances come from inner products, so it runs in float64."""

    def __init__(self, source: theirs.Kernel) -> None:
        super().__init__()
        for part in source.modules():
            if getattr(part, "grid_is_dynamic", False):
                raise ValueError("the kernel's grid would move with every block of rows: give it grid_bounds")
            if isinstance(part, theirs.RFFKernel) and not hasattr(part, "randn_weights"):
                raise ValueError("the kernel has not drawn its random features yet: give it num_dims")
        self.dense = Dense(source)

    def forward(self, x: Tensor, z: Tensor | None = None) -> Tensor:
        block = call_like_input(self.dense, x.double(), (x if z is None else z).double())
        return block.to(torch.promote_types(x.dtype, torch.float32))


class _Reader(PositiveArguments):
    """Stands in front of one of our classes, and reads its positive arguments from a GPyTorch kernel at each use."""

    their_names: ClassVar[dict[str, str]]

    def __init__(self, source: nn.Module) -> None:
        nn.Module.__init__(self)
        self.source = source

    def logarithm(self, name: str) -> Tensor:
        # Only a frequency or a scale of a mixture can be negative, and the kernel is even in both.
        return getattr(self.source, self.their_names[name]).double().squeeze().abs().log()


class _ReadScale(_Reader, Scaled):
    their_names: ClassVar = {"scale": "outputscale"}

    def __init__(self, source: nn.Module, kernel: nn.Module) -> None:
        super().__init__(source)
        self.kernel = kernel


class _ReadCircle(_Reader, Circle):
    their_names: ClassVar = {"period": "period_length", "lengthscale": "lengthscale"}

    def logarithm(self, name: str) -> Tensor:
        """GPyTorch's lengthscale is the square of ours."""
        return super().logarithm(name) / (2 if name == "lengthscale" else 1)


class _ReadMixture(_Reader, SpectralMixture):
    their_names: ClassVar = {"weights": "mixture_weights", "means": "mixture_means", "scales": "mixture_scales"}


@saved_as("Translated")
class Translated(Sum):
    """A periodic or spectral mixture kernel of GPyTorch's, as a sum whose one term is our kernel of that formula.

    That term is no registered child, so the saved entries are those of `Unrecognised`, and files of either load.
    """

    _derived: nn.Module | None = None  # the term, which is never saved

    def __init__(self, source: theirs.Kernel) -> None:
        Kernel.__init__(self)
        self.dense = Dense(source)
        self.parts()  # now, as a module cannot be made while torch.compile traces

    @property
    def kernels(self) -> list[nn.Module]:  # type: ignore[override]
        if self._derived is None:
            vars(self)["_derived"] = _on_active_dims(_translate(self.dense.source), self.dense.source)
        return [vars(self)["_derived"]]


def borrow(kernel: theirs.Kernel) -> nn.Module:
    """A kernel with the same values as GPyTorch's, whose gradients reach the same parameters."""
    if kernel.batch_shape:
        raise ValueError(f"kernel has batch_shape {tuple(kernel.batch_shape)}: pass one kernel, such as kernel[0]")
    ours = _recognise(kernel)
    if ours is not None:
        return _on_active_dims(ours, kernel)
    return Unrecognised(kernel) if _translate(kernel) is None else Translated(kernel)


def _on_active_dims(ours: Any, kernel: theirs.Kernel) -> nn.Module:
    return ours if kernel.active_dims is None else Warped(ours, ActiveDims(kernel.active_dims))


def _translate(kernel: theirs.Kernel) -> nn.Module | None:
    """`_recognise` for the kernels of `Translated`."""
    kind = type(kernel)
    if kind in (theirs.PeriodicKernel, keops.PeriodicKernel):
        return Warped(UnitRBF(), _ReadCircle(kernel))
    if kind is theirs.SpectralMixtureKernel:
        return _ReadMixture(kernel)
    if kind is theirs.ScaleKernel and (base := _translate(kernel.base_kernel)) is not None:
        return _ReadScale(kernel, base)
    return None


def _recognise(kernel: theirs.Kernel) -> nn.Module | None:
    """Our form of ``kernel.forward``, which ignores ``active_dims``. A subclass may compute anything, so has none."""
    kind = type(kernel)
    if kind in (theirs.RBFKernel, keops.RBFKernel):
        return BorrowedRBF(kernel)
    if kind in (theirs.MaternKernel, keops.MaternKernel):
        return BorrowedMatern(kernel)
    if kind is theirs.RQKernel:
        return BorrowedRationalQuadratic(kernel)
    if kind is theirs.PolynomialKernel and kernel.power in range(1, 100):
        return BorrowedPolynomial(kernel)
    if kind is theirs.LinearKernel:
        one = kernel.raw_variance.numel() == 1
        return BorrowedScale(kernel, "variance", Linear()) if one else Warped(Linear(), Variances(kernel))
    if kind is theirs.ScaleKernel and (base := _recognise(kernel.base_kernel)) is not None:
        return BorrowedScale(kernel, "outputscale", base)
    if kind in (theirs.AdditiveKernel, theirs.ProductKernel):
        return (Sum if kind is theirs.AdditiveKernel else Product)(*map(as_kernel, kernel.kernels))
    return None
