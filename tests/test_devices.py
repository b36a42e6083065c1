"""Every estimator computes where its input is, and gives there what it gives on the CPU."""

import importlib
import pkgutil
from contextlib import contextmanager, nullcontext
from functools import cache, partial

import pytest
import torch

import torch_covshift as cs
from tests import reference
from tests.reference import problem, relative_error
from tests.simulated_cuda import CONSUMER, CUDA, simulated_cuda
from torch_covshift.kernels import RBF, Linear, Matern, Polynomial, RationalQuadratic, Sobolev
from torch_covshift.linalg import sparse_inverse
from torch_covshift.search.families import Layout, with_levels
from torch_covshift.search.patchwork import Patches, PatchSystem
from torch_covshift.solvers import Cholesky, ConjugateGradient, Nystrom, RandomFeatures, costs
from torch_covshift.state import Model

PENALTIES = [1e-4, 1e-3, 1e-2]
CASES = {}  # each takes x, y, weights and target rows, and returns a tensor
COVERED = set()


def case(*models, name=None):
    def register(function):
        CASES[name or function.__name__] = function
        COVERED.update(models)

    return register


def ridge(kernel, solver, x, y, weights, target):
    return cs.KernelRidge(kernel, 1e-3, solver).fit(x, y, weights, x_target=target).predict(target)


def logistic(solver, x, y, weights, target):
    model = cs.KernelLogistic(RBF(), 1e-2, solver).fit(x, (2 * y).round().clamp(-1, 1), weights)
    assert model.predict(target).device == x.device
    return model.predict_proba(target)


def ratio(kind, x, y, weights, target):
    return kind().fit(source=x, target=target)(torch.cat([x[:20], target[:20]]))


def feature_map(kind, x, y, weights, target):
    features = kind(RBF(), 30).fit(x)(target)
    return features @ features.T


for name, (kernel, solver) in {
    "cholesky": (Matern(0.5), Cholesky()),
    "conjugate gradients": (2 * RBF() + Linear(), ConjugateGradient()),
    "conjugate gradients on any formula": (RationalQuadratic() * Matern(), ConjugateGradient()),
    "nystrom": (RBF(), Nystrom(40, method="direct")),
    "nystrom by iteration": (Matern(), Nystrom(40, method="cg")),
    "random features": (RBF(), RandomFeatures(40, method="direct")),
    "random features by iteration": (Matern(), RandomFeatures(40, method="cg")),
    "polynomial": (Polynomial(2), None),
}.items():
    case(cs.KernelRidge, name=name)(partial(ridge, kernel, solver))
for name, solver in {"exact": None, "iterative": ConjugateGradient(), "nystrom": Nystrom(30, method="cg")}.items():
    case(cs.KernelLogistic, name=f"logistic, {name}")(partial(logistic, solver))
for kind in (cs.ratios.Classifier, cs.ratios.ULSIF, cs.ratios.KLIEP, cs.ratios.KMM):
    case(kind, name=kind.__name__)(partial(ratio, kind))
for kind in (cs.features.Nystrom, cs.features.RandomFourier):
    case(kind, name=f"features.{kind.__name__}")(partial(feature_map, kind))


@case(cs.KernelRidge)
def sobolev(x, y, weights, target):
    return ridge(Sobolev(), None, x[:, :1].abs(), y, weights, target[:, :1].abs())


@case(cs.KernelRidge)
def sparse_preconditioner(x, y, weights, target):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(costs.SPARSE_ROW_COST, x.device.type, -1e9)
        return ridge(Matern(0.5), ConjugateGradient(max_rank=20), x, y, weights, target)


@case(cs.KernelRidge)
def saved_state(x, y, weights, target):
    model = cs.KernelRidge(RBF())
    model.load_state_dict(cs.KernelRidge(RBF()).fit(x, y, weights).state_dict())
    return model.to(x.device).predict(target)


@case(cs.KernelRidge)
def gradient_of_predictions(x, y, weights, target):
    target = target.clone().requires_grad_()
    return torch.autograd.grad(cs.KernelRidge(Matern()).fit(x, y)(target).sum(), target)[0]


@case(cs.RidgePath)
def path(x, y, weights, target):
    fitted = cs.ridge_path(RBF(), x, y, PENALTIES, weights, leave_one_out=True)
    return torch.cat([fitted(target), fitted.loo_residuals], 1)


@case(cs.ConstrainedRegression)
def constrained(x, y, weights, target):
    return cs.ConstrainedRegression(RBF(), radius=1.0).fit(x, y)(target)


@case(cs.RidgeHead)
def head(x, y, weights, target):
    return cs.RidgeHead(RBF()).to(x.device)(x, y, target, weights)


@case(cs.selection.DoublyRobustPath)
def doubly_robust(x, y, weights, target):
    pilot = cs.KernelRidge(RBF())
    return cs.selection.doubly_robust_path(RBF(), x, y, target, PENALTIES, weights, pilot=pilot)(target)


@case(cs.ShiftRegressor)
def patches_with_levels(x, y, weights, target):
    codes = torch.arange(len(x), device=x.device)[:, None] // 2
    x, layout = torch.cat([x[:, :1], codes], 1).double(), Layout(1, 1, 1, codes[0], x[0, :1])
    system = PatchSystem(with_levels(Matern(), x, layout), x, None, Patches(20, 30, 0))
    model, residuals = system.fit(y.double().reshape(len(x), -1), 0.1, weights.double())
    return torch.cat([model(x), residuals])


@case(cs.ShiftRegressor)
def regressor(x, y, weights, target):
    model = cs.ShiftRegressor().fit(x, y, target)
    return torch.stack([model.predict(target), *model.interval(target)])


@case(cs.ShiftClassifier)
def classifier(x, y, weights, target):
    model = cs.ShiftClassifier().fit(x[:100], (2 * y[:100]).round().clamp(-1, 1), target, weights[:100])
    assert model.predict(target).device == model.prediction_sets(target).device == x.device
    return model.predict_proba(target)


@case(cs.ShiftRegressor)
def doubly_robust_regressor(x, y, weights, target):
    return cs.ShiftRegressor(kernel=Matern(), weighting="doubly_robust").fit(x, y, target).predict(target)


@case(cs.KernelRidge)
def host_batches(x, y, weights, target):
    batches = list(zip(*(part.cpu().split(100) for part in (x, y, weights))))
    return cs.KernelRidge(RBF(), solver=Nystrom(40)).fit(batches, device=x.device).predict(target)


@case(cs.ratios.Known)
def known_ratio(x, y, weights, target):
    source, shifted = (torch.distributions.Normal(x.new_tensor(mean), x.new_tensor(1.0)) for mean in (0.0, 0.4))
    return cs.ratios.Known(source=source, target=shifted)(x[:, 0])


@case()
def learned_kernel(x, y, weights, target):
    return cs.selection.learn_kernel(RBF([1.0] * 3), x, y, steps=3).kernel(x, target)


@case()
def cross_validation(x, y, weights, target):
    return cs.selection.cross_validate(RBF(), x, y, PENALTIES, weights, folds=2).risks


@case()
def pseudo_labels(x, y, weights, target):
    return cs.selection.pseudo_label(RBF(), x, y, target, PENALTIES).model(target)


@case()
def intervals(x, y, weights, target):
    return cs.conformal_radius(y, cs.truncate(weights), weights[:9], coverage=0.8)


@case()
def diagnostics(x, y, weights, target):
    return x.new_tensor(cs.ratios.diagnose(source=x, target=target, weights=weights).effective_sample_size)


def data(device):
    return [part.to(device) for part in ON_CPU]


ON_CPU = problem(n=260, queries=120, dtype=torch.float32)


@cache
def expected(name):
    return CASES[name](*data("cpu"))


@contextmanager
def meta_by_default():
    """A tensor made without naming its device then holds no values, so the first use of it fails."""
    torch.set_default_device("meta")
    try:
        yield
    finally:
        torch.set_default_device(None)


@pytest.mark.parametrize(
    ("setting", "device"),
    [
        pytest.param(meta_by_default, "cpu", id="meta by default"),
        pytest.param(simulated_cuda, CUDA, id="simulated"),
        pytest.param(
            nullcontext,
            CUDA,
            id="real",
            marks=[pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")],
        ),
    ],
)
@pytest.mark.parametrize("name", CASES)
def test_results_stay_on_the_device_of_the_input(name, setting, device):
    with setting():
        found = CASES[name](*data(device))
        assert found.device == torch.device(device)
        found = found.cpu()
    assert relative_error(found, expected(name)) < 2e-3


def test_every_public_model_has_a_case():
    packages = [module.name for module in pkgutil.walk_packages(cs.__path__, "torch_covshift.") if module.ispkg]
    modules = [cs, *(importlib.import_module(name) for name in packages if ".operators." not in name)]
    public = [getattr(module, name) for module in modules for name in getattr(module, "__all__", [])]
    models = {value for value in public if isinstance(value, type) and issubclass(value, Model)}
    assert cs.KernelRidge in models
    assert not {model for model in models if not any(issubclass(covered, model) for covered in COVERED)}


@pytest.mark.filterwarnings("ignore::torch_covshift.ConvergenceWarning")
@pytest.mark.parametrize(
    "solver",
    [
        partial(ConjugateGradient, max_rank=5),
        partial(ConjugateGradient, max_rank=5, backend="tiled"),
        partial(Nystrom, 40, method="cg"),
        partial(RandomFeatures, 40, method="cg"),
    ],
)
@pytest.mark.parametrize("kernel", [2 * RBF(), Matern(0.5), RationalQuadratic()], ids=["rbf", "matern", "rational"])
def test_an_iteration_waits_for_the_card_once(solver, kernel):
    def waits(iterations):
        with simulated_cuda() as card:
            model = cs.KernelRidge(kernel, 1e-4, solver(tol=1e-12, max_iter=iterations)).fit(*data(CUDA)[:3])
        assert model.solution.iterations == iterations
        return card.waits

    assert 0 < waits(5) - waits(2) <= 3


def test_tiles_and_preconditioner_follow_the_free_memory():
    x, y, weights, target = problem(n=2000, dtype=torch.float32)

    def fit(free_bytes):
        with simulated_cuda(free_bytes) as card:
            model = cs.KernelRidge(RBF(), 1e-3).fit(x, y, weights, device=CUDA)
            return model.predict(target).cpu(), card.largest

    (tight, small), (roomy, large) = fit(2**22), fit(2**33)
    assert small <= 2**22 / 2 < large and relative_error(tight, roomy) < 1e-3


@pytest.mark.filterwarnings("ignore:KeOps cannot run")
def test_a_wide_rough_fit_keeps_within_a_consumer_card_s_memory_or_does_without_its_speed_ups(monkeypatch):
    x, y, weights, target = problem(n=700, d=768, dtype=torch.float32)
    exact = reference.ridge(reference.matern(0.5, 30), x, y, target, 1e-3, weights)
    monkeypatch.setitem(costs.SPARSE_ROW_COST, "cuda", -1e12)

    def fit(free_bytes):
        with simulated_cuda(free_bytes, CONSUMER) as card:
            model = cs.KernelRidge(Matern(0.5, 30.0), 1e-3, ConjugateGradient(max_rank=20))
            assert relative_error(model.fit(x, y, weights, device=CUDA).predict(target), exact) < 1e-3
        return model.solution.iterations, card.peak

    with_sparse_term, peak = fit(2**27)
    assert peak < 2**27 * 0.75
    # As if another program took the memory.
    monkeypatch.setattr(sparse_inverse, "gram", lambda columns: columns.new_zeros(2**27))
    assert fit(2**27)[0] > with_sparse_term


def test_the_simulated_card_is_strict():
    with simulated_cuda():
        x = torch.ones(3, device=CUDA)
        assert (x + 1).is_cuda and not x.cpu().is_cuda
        with pytest.raises(RuntimeError, match="same device"):
            x + torch.ones(3)
        with pytest.raises(TypeError, match="numpy"):
            x[1:].numpy()
