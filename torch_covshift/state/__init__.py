"""Fitted state: one immutable tree per model, which is moved, saved and loaded whole."""

from .model import FORMAT_VERSION, Model, fingerprint, frozen_copy
from .registry import saved_as

__all__ = ["FORMAT_VERSION", "Model", "fingerprint", "frozen_copy", "saved_as"]
