"""One small model of each kind. ``python tests/saved_models.py`` saves them as the guard of the format.

Run it only when `FORMAT_VERSION` rises: the point of the file is that it was written by earlier code.
"""

import io
import lzma
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import torch

import torch_covshift as cs
from torch_covshift.kernels import RBF, Linear, Matern, Polynomial, RationalQuadratic, Sobolev
from torch_covshift.selection.sizes import Sizes
from torch_covshift.solvers import ConjugateGradient, Nystrom, RandomFeatures
from torch_covshift.state import FORMAT_VERSION

FILES = {1: "saved_models.pt.xz", 2: "saved_models_2.pt.xz", 3: "saved_models_3.pt.xz"}  # by format version
PENALTIES = [1e-3, 1e-1]


def data(count=24, device="cpu", dtype=torch.float64):
    """Rows, labels and target rows."""
    random = np.random.default_rng(count)
    x, target = random.random((count, 2)), random.random((count, 2)) ** 0.7
    y = np.sin(3 * x[:, 0]) + x[:, 1] + 0.1 * random.normal(size=count)
    return [torch.tensor(part, dtype=dtype, device=device) for part in (x, y, target)]


def labelled(model, x, y, target):
    return model.fit(x, y)


def classified(model, x, y, target):
    return model.fit(x, [("low", "middle", "high")[place % 3] for place in y.argsort().argsort().tolist()])


def classified_for_a_target(model, x, y, target):
    return model.fit(x, ["high" if high else "low" for high in (y > y.median()).tolist()], target)


def shifted(model, x, y, target):
    return model.fit(x, y, target)


def unlabelled(model, x, y, target):
    return model.fit(x)


def two_samples(model, x, y, target):
    return model.fit(source=x, target=target)


def path(model, x, y, target):
    return cs.ridge_path(model.kernel, x, y, PENALTIES, leave_one_out=True)


def doubly_robust(model, x, y, target):
    return cs.selection.doubly_robust_path(RBF(), x, y, target, PENALTIES, None, pilot=cs.KernelRidge(RBF()))


MODELS = {  # how to make each unfitted, and how to fit it
    "exact": (lambda: cs.KernelRidge(2 * Matern(2.5, [1.0, 2.0]) + RationalQuadratic() * Sobolev()), labelled),
    "iterative": (lambda: cs.KernelRidge(RBF(), solver=ConjugateGradient()), labelled),
    "polynomial": (lambda: cs.KernelRidge(Polynomial(2) + Linear()), labelled),
    "centres": (lambda: cs.KernelRidge(RBF(), solver=Nystrom(5)), labelled),
    "waves": (lambda: cs.KernelRidge(RBF(), solver=RandomFeatures(6)), labelled),
    "path": (lambda: cs.RidgePath(RBF()), path),
    "logistic": (lambda: cs.KernelLogistic(RBF()), classified),
    "constrained": (lambda: cs.ConstrainedRegression(RBF()), labelled),
    "doubly robust": (cs.selection.DoublyRobustPath, doubly_robust),
    "Nystrom map": (lambda: cs.features.Nystrom(RBF(), 5), unlabelled),
    "Fourier map": (lambda: cs.features.RandomFourier(RBF(), 6), unlabelled),
    "classifier": (cs.ratios.Classifier, two_samples),
    "uLSIF": (lambda: cs.ratios.ULSIF(num_centers=5), two_samples),
    "KLIEP": (lambda: cs.ratios.KLIEP(num_centers=5), two_samples),
    "KMM": (cs.ratios.KMM, two_samples),
    "regressor": (cs.ShiftRegressor, shifted),
    "robust regressor": (lambda: cs.ShiftRegressor(RBF(), weighting="doubly_robust"), shifted),
    "shift classifier": (cs.ShiftClassifier, classified_for_a_target),
}
FIRST_GUARDS = {"logistic": 2, "shift classifier": 3}  # the first version whose file holds each, where that is not 1


def fitted(name, *arrays):
    make, fit = MODELS[name]
    with warnings.catch_warnings(action="ignore", category=cs.OverlapWarning):
        return fit(make(), *arrays)


def outputs(model, x):
    """All that a user would read from the model at these rows."""
    return [model(x), *(model.interval(x, 0.5) if hasattr(model, "interval") else ())]


def raw_table(count):
    """A column of each kind, and labels. Another ``count`` has other levels."""
    x, y, _ = (part.numpy() for part in data(count))
    steps = np.arange(count)
    columns = {
        "number": np.where(steps % 5, x[:, 0], np.nan),
        "few": [("red", "green", None)[step % 3] for step in steps],
        "many": [f"shop {step % 14 + count % 3}" for step in steps],
        "ordered": pd.cut(x[:, 1], [0, 0.2, 0.5, 0.8, 1]).rename_categories(["d", "b", "c", "a"]),
        "date": pd.Timestamp("2020") + pd.to_timedelta(steps * 11, "D"),
    }
    return pd.DataFrame(columns), y + steps % 14 / 10


def fitted_in_patches():
    sizes = Sizes(leave_one_out_rows=20, patch_rows=15, patch_centres=6)
    with mock.patch("torch_covshift.search.regression.sizes_for", return_value=sizes):
        return cs.ShiftRegressor(ignore="date").fit(*raw_table(42), raw_table(36)[0])


def table_outputs(model):
    query = raw_table(20)[0]
    return [torch.as_tensor(part) for part in (*outputs(model, query), model.supported(query))]


def load(version):
    return torch.load(
        io.BytesIO(lzma.decompress(Path(__file__).with_name(FILES[version]).read_bytes())), weights_only=True
    )


if __name__ == "__main__":
    models, query, buffer = {name: fitted(name, *data()) for name in MODELS}, data(4)[0], io.BytesIO()
    saved = {name: (dict(model.state_dict()), query, outputs(model, query)) for name, model in models.items()}
    patched = fitted_in_patches()
    saved["raw table"] = dict(patched.state_dict()), str(patched.report), table_outputs(patched)
    torch.save(saved, buffer)
    Path(__file__).with_name(FILES[FORMAT_VERSION]).write_bytes(lzma.compress(buffer.getvalue()))
