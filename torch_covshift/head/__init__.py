"""Weighted kernel ridge regression as a layer, differentiated through the conditions that its solution meets."""

from .layer import RidgeHead

__all__ = ["RidgeHead"]
