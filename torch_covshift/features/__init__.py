"""Feature maps phi with phi(x) . phi(z) close to k(x, z)."""

from .fourier import RandomFourier
from .nystrom import Nystrom

__all__ = ["Nystrom", "RandomFourier"]
