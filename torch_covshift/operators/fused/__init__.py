"""The CPU backend: distance, kernel and product in one vectorised Numba loop. Importing it loads Numba."""

from .operator import FusedOperator

__all__ = ["FusedOperator"]
