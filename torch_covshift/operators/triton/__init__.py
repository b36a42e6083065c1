"""The Triton backend: distance, kernel and product in one GPU program. Importing it loads Triton."""

from .operator import TritonOperator

__all__ = ["TritonOperator"]
