"""How the state of format 1 becomes today's. It works on names and fields, so no class of that time is kept."""

import math
from collections.abc import Callable
from typing import Any

Fields = dict[str, Any]

# Format 1 named a class "subpackage:Class". Its registered name is that "Class", except for these.
_RENAMED = {
    "features:Nystrom": "NystromFeatures",
    "solvers:Nystrom": "NystromSolver",
    "ratios:Design": "ClassifierTerms",
    "ratios:Units": "Scaling",
}


def _with_unknown_error(report: Fields) -> Fields:
    """The text said "unknown" where the overlap was poor, but the field held a number."""
    return report | {"target_error": math.nan} if report["shift"] and report["shift"].poor_overlap else report


# By the name in format 1: from the fields of that time, already read, to today's.
_FIELDS: dict[str, Callable[[Fields], Fields]] = {
    "report:Report": _with_unknown_error,
    "ratios:Units": lambda fields: fields | {"kept": None},
}


class FromFormatOne:
    @staticmethod
    def model(name: str) -> str:
        """The outermost model was named by its class alone, and only the feature map could be called Nystrom."""
        return _RENAMED["features:Nystrom"] if name == "Nystrom" else name

    @staticmethod
    def name(name: str) -> str:
        origin, _, short_name = name.partition(":")
        return name if origin in ("torch", "user") else _RENAMED.get(name, short_name)

    @staticmethod
    def fields(name: str, fields: Fields) -> Fields:
        return _FIELDS[name](fields) if name in _FIELDS else fields
