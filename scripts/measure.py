"""What the benchmarks share: clocks, peak memory, the command line and table rows."""

import argparse
import multiprocessing
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

Result = TypeVar("Result")


def timed(
    job: Callable[[], Result], budget: float = 2.0, most_runs: int = 7, clock: Callable[[], float] = time.perf_counter
) -> tuple[float, Result]:
    """The least time over runs that total about ``budget`` seconds, and the last result."""
    times: list[float] = []
    while not times or (sum(times) < budget and len(times) < most_runs):
        start = clock()
        result = job()
        times.append(clock() - start)
    return min(times), result


def in_new_process(job: Callable[..., Result], *arguments: Any) -> tuple[Result, float]:
    """The job's result, and the peak resident memory in GiB of a process that ran only it."""
    # A fork server's children start small; spawned ones would inherit this process's peak.
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(_with_peak, job, *arguments).result()


def _with_peak(job: Callable[..., Result], *arguments: Any) -> tuple[Result, float]:
    return job(*arguments), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def scaled_parser(description: str, parts: list[str] | None = None) -> argparse.ArgumentParser:
    """A benchmark's command line: ``--scale``, and any of its parts by name, which by default are all."""
    parser = argparse.ArgumentParser(description=description)
    if parts:
        parser.add_argument("parts", nargs="*", default=parts, help=", ".join(parts))
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the numbers of rows")
    return parser


def run_parts(description: str, *parts: Callable[[float], None]) -> None:
    """Call the parts that the command line names with its scale."""
    by_name = {part.__name__: part for part in parts}
    options = scaled_parser(description, list(by_name)).parse_args()
    for name in options.parts:
        by_name[name](options.scale)


def header(*names: str) -> None:
    print()
    row(*names)
    row(*["---"] * len(names))


def row(*cells: object) -> None:
    """One line of a Markdown table."""
    texts = (
        f"{cell:.3g}"
        if isinstance(cell, float) and cell < 1e3
        else f"{cell:,.0f}"
        if isinstance(cell, int | float)
        else str(cell)
        for cell in cells
    )
    print("|", " | ".join(texts), "|", flush=True)
