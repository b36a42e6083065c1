"""Time and accuracy of the ratio estimators, beside the densratio package and scikit-learn's classifiers.

    python scripts/benchmark_ratios.py [--quick]

The source is standard normal. The target has another mean and spread in some features, so the true ratio is known.
An error is the root mean square difference from it on fresh source rows.
"""

import argparse
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from measure import header, row, timed
from scipy.stats import norm

import torch_covshift as cs

Ratio = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Shift:
    width: int
    shifted: int
    mean: float
    spread: float

    def draw(self, count: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
        source, target = np.random.default_rng(seed).standard_normal((2, count, self.width))
        target[:, : self.shifted] = self.mean + self.spread * target[:, : self.shifted]
        return source, target

    def error(self, ratio: Ratio) -> float:
        x, _ = self.draw(10_000, seed=1000)
        moved = x[:, : self.shifted]
        truth = np.exp((norm.logpdf(moved, self.mean, self.spread) - norm.logpdf(moved)).sum(1))
        return float(np.sqrt(np.mean((ratio(x) - truth) ** 2)))

    def __str__(self) -> str:
        return f"N({self.mean}, {self.spread}^2) in {self.shifted} of {self.width}"


def ours(kind: type, source: np.ndarray, target: np.ndarray) -> Ratio:
    return kind().fit(source=source, target=target)


def densratio_ulsif(source: np.ndarray, target: np.ndarray) -> Ratio:
    threads = torch.get_num_threads()
    from densratio import densratio

    torch.set_num_threads(threads)  # the import starts Numba's OpenMP threads, which overrides torch's count
    np.random.seed(0)  # it draws its centres from the global generator
    with warnings.catch_warnings(action="ignore"):
        return densratio(target, source, method="uLSIF", verbose=False).compute_density_ratio


def from_probabilities(model, source: np.ndarray, target: np.ndarray) -> Ratio:
    model.fit(np.r_[source, target], np.r_[np.zeros(len(source)), np.ones(len(target))])
    return lambda x: np.exp(model.decision_function(x)) * len(source) / len(target)


def boosting(source: np.ndarray, target: np.ndarray) -> Ratio:
    from sklearn.ensemble import HistGradientBoostingClassifier

    return from_probabilities(HistGradientBoostingClassifier(early_stopping=True, random_state=0), source, target)


def quadratic_logistic(source: np.ndarray, target: np.ndarray) -> Ratio:
    """It holds the true ratio of every shift here."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import PolynomialFeatures

    return from_probabilities(make_pipeline(PolynomialFeatures(2), LogisticRegression()), source, target)


ESTIMATORS = {
    **{name: partial(ours, getattr(cs.ratios, name)) for name in ("Classifier", "ULSIF", "KLIEP", "KMM")},
    "scikit-learn boosting": boosting,
    "scikit-learn quadratic logistic": quadratic_logistic,
}


def compare_with_densratio(shifts: list[Shift], count: int, seeds: int) -> None:
    header("target", "rows of each", "ULSIF s", "densratio s", "speed-up", "ULSIF error", "densratio error")
    for shift in shifts:
        results = []
        for fit in (ESTIMATORS["ULSIF"], densratio_ulsif):
            runs = [timed(partial(fit, *shift.draw(count, seed)), budget=0.3) for seed in range(seeds)]
            results.append(np.mean([(seconds, shift.error(ratio)) for seconds, ratio in runs], 0))
        (seconds, error), (peer_seconds, peer_error) = results
        row(shift, count, seconds, peer_seconds, peer_seconds / seconds, error, peer_error)


def compare_sizes(shift: Shift, counts: list[int]) -> None:
    header(str(shift), *(f"{count:,} rows: {what}" for count in counts for what in ("s", "error")))
    row("the constant 1", *[cell for _ in counts for cell in ("", shift.error(lambda x: np.ones(len(x))))])
    for name, fit in ESTIMATORS.items():
        runs = [timed(partial(fit, *shift.draw(count)), budget=0.5) for count in counts]
        row(name, *[cell for seconds, ratio in runs for cell in (seconds, shift.error(ratio))])


def compare_widths(widths: list[int], counts: list[int]) -> None:
    header("Classifier, features", *(f"{count:,} rows: {what}" for count in counts for what in ("s", "error")))
    for shift in (Shift(width, 3, 0.5, 0.8) for width in widths):
        runs = [timed(partial(ESTIMATORS["Classifier"], *shift.draw(count)), budget=0.5) for count in counts]
        row(shift.width, *[cell for seconds, ratio in runs for cell in (seconds, shift.error(ratio))])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="small sizes only")
    quick = parser.parse_args().quick
    shifts = [Shift(1, 1, 0.5, 1.0), Shift(1, 1, 1.0, 0.5), Shift(5, 5, 0.3, 0.9), Shift(10, 3, 0.5, 0.8)]
    for fit in (*ESTIMATORS.values(), densratio_ulsif):  # so that no timing includes an import
        fit(*shifts[0].draw(50))
    compare_with_densratio(shifts[:1] if quick else shifts, 2_000, 1 if quick else 3)
    compare_sizes(shifts[-1], [200, 2_000] if quick else [200, 20_000, 200_000])
    compare_widths([200] if quick else [20, 200, 2_000], [200] if quick else [500, 5_000])


if __name__ == "__main__":
    main()
