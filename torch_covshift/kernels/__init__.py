"""Kernels as modules. ``kernel(x, z)`` is the dense block; ``+`` and ``*`` combine kernels and scale them."""

from . import foreign as foreign
from .base import Kernel, Product, Scaled, Sum, Warped
from .dot_product import Linear, Polynomial
from .median import median_distance
from .mercer import Mercer
from .periodic import Periodic, SpectralMixture
from .sobolev import Sobolev
from .stationary import RBF, Matern, RationalQuadratic

__all__ = [
    "RBF",
    "Kernel",
    "Linear",
    "Matern",
    "Mercer",
    "Periodic",
    "Polynomial",
    "Product",
    "RationalQuadratic",
    "Scaled",
    "Sobolev",
    "SpectralMixture",
    "Sum",
    "Warped",
    "median_distance",
]
