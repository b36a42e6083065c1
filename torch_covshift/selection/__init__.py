"""Choosing kernels, penalties and weights without target labels."""

from .doubly_robust import DoublyRobustPath, doubly_robust_path
from .grid import Selection, cross_validate, hold_out, leave_one_out
from .likelihood import LearnedKernel, learn_kernel
from .pseudo_labels import PseudoLabelSelection, pseudo_label
from .rates import bounded_penalty, minimax_rate, truncated_penalty
from .stacking import stacking_shares

__all__ = [
    "DoublyRobustPath",
    "LearnedKernel",
    "PseudoLabelSelection",
    "Selection",
    "bounded_penalty",
    "cross_validate",
    "doubly_robust_path",
    "hold_out",
    "learn_kernel",
    "leave_one_out",
    "minimax_rate",
    "pseudo_label",
    "stacking_shares",
    "truncated_penalty",
]
