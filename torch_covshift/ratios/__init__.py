"""Likelihood ratios q / p of target to source, their truncation and their diagnostics."""

from .base import Ratio
from .classifier import Classifier
from .diagnostics import Diagnostics, diagnose
from .kliep import KLIEP
from .kmm import KMM
from .known import Known
from .marginals import FeatureShift
from .truncation import truncate
from .ulsif import ULSIF

__all__ = [
    "KLIEP",
    "KMM",
    "ULSIF",
    "Classifier",
    "Diagnostics",
    "FeatureShift",
    "Known",
    "Ratio",
    "diagnose",
    "truncate",
]
