"""Progress bars that appear only on long jobs, at a terminal or in a notebook."""

from typing import Any

_DELAY_SECONDS = 2.0


def progress_bar(description: str, total: float | None = None, unit: str = "it") -> Any:
    from tqdm.auto import tqdm

    return tqdm(desc=description, total=total, unit=unit, delay=_DELAY_SECONDS, leave=False, disable=None)
