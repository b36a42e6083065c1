"""Solving again with what was prepared: new labels, callbacks, resuming, and solvers of a user's own."""

import copy
from dataclasses import dataclass

import numpy as np
import pytest
import torch

import torch_covshift as cs
from tests import reference
from tests.reference import problem, relative_error
from torch_covshift import solvers
from torch_covshift.kernels import RBF, Matern, Polynomial, Sobolev
from torch_covshift.rows import as_rows
from torch_covshift.solvers import Cholesky, ConjugateGradient, Nystrom, RandomFeatures
from torch_covshift.solvers.dual.dense import CentredMatrix
from torch_covshift.solvers.dual.preconditioner import LowRankPreconditioner
from torch_covshift.solvers.primal import direct, iterative

ITERATIVE = [ConjugateGradient(max_rank=20), Nystrom(60, method="cg"), RandomFeatures(60, method="cg")]
EVERY = [(RBF(), solver) for solver in (None, *ITERATIVE, Nystrom(60), RandomFeatures(60))]
EVERY += [(Polynomial(2), None), (Sobolev(), None)]


def forbid_preparing(monkeypatch):
    monkeypatch.delattr(CentredMatrix, "of")
    monkeypatch.delattr(LowRankPreconditioner, "_build")
    monkeypatch.delattr(iterative.FeatureSystem, "_sampled")
    monkeypatch.delattr(direct, "normal_equations")


@pytest.mark.parametrize(("kernel", "solver"), EVERY)
def test_new_labels_reuse_the_factor_and_the_rows_as_they_were(kernel, solver, device, monkeypatch):
    x, y, weights, query = (part.abs() for part in problem(400, 1 if isinstance(kernel, Sobolev) else 3, 3, device))
    expected = cs.KernelRidge(kernel, solver=solver).fit(x, y[:, 1:] + 100, weights)
    model = cs.KernelRidge(kernel, solver=solver).fit(x, y[:, 0], weights, keep=True)
    x.zero_(), weights.zero_()
    forbid_preparing(monkeypatch)
    assert relative_error(model.refit(y[:, 1:] + 100)(query) - 100, expected(query) - 100) < 1e-3
    assert relative_error(model.hilbert_norm, expected.hilbert_norm) < 1e-3
    with pytest.raises(ValueError, match="y has 9 rows"):
        model.refit(y[:9])


def test_an_exact_fit_keeps_a_small_preconditioner_unasked_and_can_make_it_again(monkeypatch):
    x, y, weights, query = problem(1600, outputs=2)
    model, loaded = cs.KernelRidge(RBF()).fit(x, y[:, 0], weights), cs.KernelRidge(RBF(), penalty=5.0)
    expected = reference.ridge(reference.rbf(), x, y[:, 1], query, 1e-3, weights)
    loaded.load_state_dict(model.state_dict())
    assert relative_error(loaded.refit(y[:, 1])(query), expected) < 1e-3
    forbid_preparing(monkeypatch)
    assert relative_error(model.refit(y[:, 1])(query), expected) < 1e-3


@pytest.mark.parametrize(("kernel", "solver"), [(RBF(), Nystrom(9)), (Polynomial(2), None)])
def test_a_loaded_exact_fit_refits_exactly_whatever_the_solver_of_its_model(kernel, solver):
    x, y, weights, query = problem(outputs=2)
    model = cs.KernelRidge(kernel, solver=Cholesky()).fit(x, y[:, 0], weights)
    loaded = cs.KernelRidge(kernel, solver=solver)
    loaded.load_state_dict(model.state_dict())
    model.fit(x, y[:, 1], weights)
    assert relative_error(loaded.refit(y[:, 1])(query), model(query)) < 1e-6
    assert relative_error(loaded.variance(query), model.variance(query)) < 1e-6


def test_an_approximate_fit_says_how_to_keep_its_rows():
    x, y, _, _ = problem()
    with pytest.raises(ValueError, match="keep=True"):
        cs.KernelRidge(RBF(), solver=Nystrom(9)).fit(x, y).refit(-y)


@pytest.mark.parametrize("solver", ITERATIVE, ids=repr)
def test_a_callback_sees_every_iteration_stops_the_fit_and_resumes(solver, device, monkeypatch, recwarn):
    x, y, weights, query = problem(2000, device=device)
    whole, seen = cs.KernelRidge(Matern(), 1e-4, solver).fit(x, y, weights), []

    def stop_at_three(iteration, residual):
        seen.append((iteration, residual))
        return iteration == 3

    model = cs.KernelRidge(Matern(), 1e-4, solver).fit(x, y, weights, callback=stop_at_three)
    assert (model.solution.iterations, model.solution.converged, len(recwarn)) == (3, False, 0)
    assert model.solution.residual == pytest.approx(seen[-1][1], rel=0.05)
    assert model.solution.history == whole.solution.history[:3]
    saved = copy.deepcopy(model)
    with monkeypatch.context() as patch:
        forbid_preparing(patch)
        model.resume(stop_at_three)
    assert seen == list(enumerate(model.solution.history, 1)) and model.solution.converged
    assert relative_error(model(query), whole(query)) < 1e-3
    with pytest.raises(ValueError, match=r"start=model\.coefficients"):
        saved.resume()
    assert saved.fit(x, y, weights, start=model.coefficients).solution.iterations == 0


def test_an_error_in_the_callback_leaves_the_earlier_fit():
    x, y, _, query = problem()
    model = cs.KernelRidge(RBF(), solver=ConjugateGradient()).fit(x, y)
    before = model(query)
    for solve in (lambda **options: model.refit(-y, **options), lambda **options: model.fit(x, -y, **options)):
        with pytest.raises(ZeroDivisionError):
            solve(callback=lambda iteration, residual: 1 / 0)
        with pytest.raises(TypeError, match="callback"):
            solve(callback=3)
    assert torch.equal(model(query), before)


@pytest.mark.parametrize(("kernel", "solver"), EVERY)
@pytest.mark.parametrize("intercept", [True, False])
@torch.no_grad()
def test_the_adjoint_is_the_transpose_of_the_solve(kernel, solver, intercept):
    x, y, weights, query = (part.abs() for part in problem(300, 1 if isinstance(kernel, Sobolev) else 3, 1))
    posed = solvers.Problem(kernel, as_rows(x, y, weights), (1e-2,), intercept, gradients=isinstance(kernel, RBF))
    prepared = (solver or solvers.Exact()).prepare(posed)
    fit = prepared.solve()
    cotangent = torch.cat([fit.kernel(query, fit.centers).sum(0), y.new_tensor([len(query) * intercept])])[:, None]
    expansion, per_weight = prepared.adjoint(cotangent)
    per_weight = fit.kernel(x, fit.centers) @ expansion[:-1] + expansion[-1] if per_weight is None else per_weight
    assert float((weights * per_weight[:, 0]) @ y[:, 0]) == pytest.approx(float(fit(query).sum()), rel=1e-4)
    assert (
        relative_error(
            prepared.at([1e-4]).solve()(query), prepared.solver.prepare(prepared.at([1e-4]).problem).solve()(query)
        )
        < 1e-3
    )


@torch.no_grad()
def test_the_dense_inverse_leaves_out_any_set_of_rows():
    x, y, weights, _ = problem(60, outputs=1)
    inverse = Cholesky().prepare(solvers.Problem(RBF(), as_rows(x, y, weights), (1.0, 1e-3), True)).inverse(1)
    expected = y[:5].numpy() - reference.ridge(reference.rbf(), x[5:], y[5:], x[:5], 1e-3 * 60 / 55, weights[5:])
    assert relative_error(torch.linalg.solve(inverse[:5, :5], (inverse @ y)[:5]), expected) < 1e-9


class PreparedLU(solvers.PreparedInverse):
    def coefficients(self, labels):
        matrix = self.matrix
        block, identity = matrix.operator(torch.float64).block(), torch.eye(len(labels), device=labels.device)
        systems = (matrix.weights[:, None] * block + damping * identity.double() for damping in matrix.dampings)
        return torch.stack([torch.linalg.solve(system, matrix.weights[:, None] * labels) for system in systems], 1)


@dataclass(frozen=True)
class LU(solvers.Solver):
    def prepare(self, problem):
        return PreparedLU(self, problem)


class Jacobi(solvers.Preconditioner):
    calls = 0

    def __init__(self, matrix):
        self.diagonals = (matrix.weights * matrix.diagonal)[:, None] + matrix.weights.new_tensor(matrix.dampings)

    def solve(self, residual, which):
        Jacobi.calls += 1
        return residual / self.diagonals[:, which]


@pytest.mark.parametrize(
    "solver", [LU(), ConjugateGradient(preconditioner=Jacobi, tol=1e-8)], ids=["solver", "preconditioner"]
)
@pytest.mark.parametrize("intercept", [True, False])
def test_a_users_own_parts_serve_every_estimator(solver, intercept):
    x, y, weights, query = problem(80)
    calls, expected = Jacobi.calls, reference.ridge(reference.rbf(), x, y, query, 1e-2, weights, intercept)
    model = cs.KernelRidge(RBF(), 1e-2, solver, intercept).fit(x, y, weights)
    assert model.solution.method == "LU" or Jacobi.calls > calls
    assert relative_error(model(query), expected) < 1e-6
    assert (
        relative_error(cs.ridge_path(RBF(), x, y, [1.0, 1e-2], weights, solver, intercept)(query)[1], expected) < 1e-6
    )
    assert (
        relative_error(model.variance(query), reference.variance(reference.rbf(), x, query, 1e-2, weights, intercept))
        < 1e-8
    )
    ball = cs.ConstrainedRegression(RBF(), float(model.hilbert_norm), solver, intercept).fit(x, y, weights)
    assert relative_error(ball(query), expected) < 1e-4
    inputs = [part.requires_grad_() for part in (x, y, query, weights)]
    found, dense = (
        torch.autograd.grad(cs.RidgeHead(RBF(), 1e-2, each, intercept)(*inputs).square().sum(), inputs)
        for each in (solver, None)
    )
    assert max(map(relative_error, found, dense)) < 1e-5


def test_a_users_solver_serves_the_one_call_and_is_saved_with_it():
    x, y, _, target = problem(120)
    model, loaded = (cs.ShiftRegressor(RBF(), solver=LU()) for _ in range(2))
    loaded.load_state_dict(model.fit(x, y, target).state_dict())
    assert "LU" in str(model.report) and np.corrcoef(loaded.predict(x), y)[0, 1] > 0.9


def test_a_solver_is_refused_for_what_it_cannot_do():
    x, y, _, _ = problem()
    for solver in (LU(), ConjugateGradient(), Nystrom(method="cg")):
        with pytest.raises(ValueError, match="leave_one_out needs a factorisation"):
            cs.ridge_path(RBF(), x, y, [1.0], solver=solver, leave_one_out=True)
