"""Progress bars that appear only on long jobs, at a terminal or in a notebook."""

from typing import Any

_DELAY_SECONDS = 2.0
_LONG_SECONDS = 20.0  # a job that is expected to take longer shows its bar at once
_UNITS = (("days", 86_400), ("hours", 3600), ("minutes", 60))


def progress_bar(description: str, total: float | None = None, unit: str = "it", seconds: float = 0.0) -> Any:
    """A tqdm bar. ``seconds`` is how long the fit should take from now, which a long one says from the start."""
    from tqdm.auto import tqdm

    long = seconds >= _LONG_SECONDS
    description = f"{description} (about {duration(seconds)} to fit)" if long else description
    return tqdm(
        desc=description, total=total, unit=unit, delay=0 if long else _DELAY_SECONDS, leave=False, disable=None
    )


def duration(seconds: float) -> str:
    """Such as "3 hours", in the largest unit of which there are at least two."""
    name, length = next(((name, length) for name, length in _UNITS if seconds >= 2 * length), ("seconds", 1))
    return f"{seconds / length:,.0f} {name}"
