"""Kernel matrices that are applied without being stored."""

from .base import KernelOperator
from .choose import BACKENDS, build_operator, kernel_operator

__all__ = ["BACKENDS", "KernelOperator", "build_operator", "kernel_operator"]
