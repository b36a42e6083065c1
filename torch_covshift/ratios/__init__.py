"""Likelihood ratios q / p of target to source, their truncation and their diagnostics."""

from .base import Ratio
from .classifier import Classifier
from .diagnostics import Diagnostics, FeatureShift, diagnose
from .known import Known
from .truncation import truncate

__all__ = ["Classifier", "Diagnostics", "FeatureShift", "Known", "Ratio", "diagnose", "truncate"]
