"""The KeOps backend: any kernel with a formula, as lazy tensors. pykeops is loaded on first use."""

from .operator import KeopsOperator

__all__ = ["KeopsOperator"]
