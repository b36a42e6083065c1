"""Simulate the claims of Ma, Pathak and Wainwright: a figure for each study, and a table of exponents.

python scripts/experiments.py [study ...] [--device cuda] [--quick] [--redraw]
"""

import argparse
import time
from pathlib import Path

import torch
from studies import ball, large_n, rates, tradeoff, weighting
from studies.exponents import table
from studies.sweeps import Lab

STUDIES = {"tradeoff": tradeoff, "rates": rates, "ball": ball, "weighting": weighting, "large_n": large_n}


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("studies", nargs="*", help=f"some of {', '.join(STUDIES)}; all by default")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--quick", action="store_true", help="few rows and seeds: shows only that everything runs")
    parser.add_argument("--redraw", action="store_true", help="use the saved results, and simulate only missing ones")
    parser.add_argument("--output", type=Path, default=Path("results/experiments"), help="for results and the table")
    parser.add_argument("--figures", type=Path, help="for the figures; by default with the results")
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.studies if name not in STUDIES]:
        parser.error(f"there is no study named {unknown[0]!r}: choose from {', '.join(STUDIES)}")
    try:
        torch.empty(0, device=options.device)
    except (AssertionError, RuntimeError) as error:
        parser.error(f"cannot use --device {options.device}: {error}")
    return options


def main(arguments: list[str] | None = None) -> None:
    options = parse(arguments)
    folder = options.output / "quick" if options.quick else options.output
    figures, exponents = options.figures or folder, []
    for path in (folder, figures):
        path.mkdir(parents=True, exist_ok=True)
    lab = Lab(folder, torch.device(options.device), options.quick, options.redraw)
    for name in options.studies or STUDIES:
        start = time.process_time()
        for label, figure in STUDIES[name].run(lab, exponents).items():
            figure.savefig(figures / f"{label}.png", dpi=90)
        print(f"{name}: {time.process_time() - start:.0f} s of CPU", flush=True)
    (folder / "exponents.md").write_text(table(exponents), encoding="utf-8")
    print(f"\n{table(exponents)}\nFigures are in {figures}")


if __name__ == "__main__":
    main()
