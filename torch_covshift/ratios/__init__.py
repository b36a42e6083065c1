"""Likelihood ratios q / p of target to source, and their truncation."""

from .known import Known
from .truncation import truncate

__all__ = ["Known", "truncate"]
