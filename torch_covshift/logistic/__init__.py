"""Weighted kernel logistic regression, by Newton steps that are each a weighted ridge solve."""

from .model import KernelLogistic

__all__ = ["KernelLogistic"]
