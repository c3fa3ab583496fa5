import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxreg
from jaxreg import SingularNoiseWarning, Status
from jaxreg.fitting import programs
from jaxreg.sklearn import GaussianRegressor

pytestmark = pytest.mark.filterwarnings("ignore::jaxreg.SingularNoiseWarning")

rng = np.random.default_rng(0)
X, WEIGHTS = rng.normal(size=(60, 3)) + 5, rng.integers(1, 4, 60).astype(float)
DENSE, ONE_HOT = rng.normal(size=(60, 20)), np.eye(20)[np.arange(60) % 20]
CASES = {
    "few rows": (X[:12], DENSE[:12], WEIGHTS[:12]),
    "one row too few": (X[:23], DENSE[:23], WEIGHTS[:23]),
    "rows of weight 0": (X[:30], DENSE[:30], WEIGHTS[:30] * (np.arange(30) < 12)),
    "one-hot": (X, ONE_HOT, WEIGHTS),
    "signed one-hot": (X, 2 * ONE_HOT.astype(int) - 1, WEIGHTS),
    "two factors": (X, np.hstack([np.eye(k)[np.arange(60) % k] for k in (7, 13)]), WEIGHTS),
    "absent class": (X, ONE_HOT, WEIGHTS * (1 - ONE_HOT[:, 2])),
}


def solve_reference(X, Y, weights, lam=0.0):
    """Return the coefficients and the noise covariance, from the normal equations."""
    fractions = weights / weights.sum()
    X, Y = X - fractions @ X, Y - fractions @ Y
    coef = np.linalg.solve(X.T * fractions @ X + lam * np.eye(X.shape[1]), X.T * fractions @ Y)
    residuals = Y - X @ coef
    return coef, residuals.T * fractions @ residuals + lam * coef.T @ coef


def assert_is_singular_fit(fit, coef, covariance, atol=1e-12):
    assert (fit.status, fit.ok, fit.log_likelihood) == (Status.EXACT_FIT, True, np.inf)
    assert_allclose(fit.coef, coef, atol=atol)
    assert_allclose(fit.noise_var, covariance, atol=atol)
    log_var = np.asarray(fit.params.log_var)
    factor = np.tril(log_var, -1) + np.diag(np.exp(np.diag(log_var) / 2))
    assert_allclose(factor @ factor.T, covariance, atol=atol)
    assert np.diag(log_var).min() == -np.inf


@pytest.fixture
def fitted_noise_kinds(monkeypatch):
    """The kind of noise of each pass over the rows."""
    kinds, run_program = [], programs.run_program

    def record_kind(program, data, config, *args, **keywords):
        kinds.append(config.model.noise.kind)
        return run_program(program, data, config, *args, **keywords)

    monkeypatch.setattr(programs, "run_program", record_kind)
    return kinds


@pytest.mark.parametrize("case", CASES)
def test_singular_noise_needs_only_the_diagonal_fit(case, fitted_noise_kinds):
    with pytest.warns(SingularNoiseWarning, match='infinite.*singular.*noise="diagonal"'):
        fit = jaxreg.fit(*CASES[case])
    assert fitted_noise_kinds == ["diagonal"]
    assert_is_singular_fit(fit, *solve_reference(*CASES[case]))


@pytest.mark.parametrize("case", ["few rows", "one-hot"])
def test_singular_noise_includes_the_ridge_penalty(case):
    X, Y, precision = CASES[case]
    fit = jaxreg.fit(X, Y, precision=precision, prior=jaxreg.Ridge(0.3))
    coef, covariance = solve_reference(X, Y, precision, 0.3)
    assert_is_singular_fit(fit, coef, covariance * precision.mean())


@pytest.mark.parametrize("case", ["few rows", "one-hot"])
def test_float32_jax_arrays_give_the_same_fit(case):
    fit = jaxreg.fit(*map(jnp.asarray, CASES[case]))
    assert isinstance(fit.noise_var, jax.Array)
    assert_is_singular_fit(fit, *solve_reference(*CASES[case]), atol=1e-5)


def test_wide_design_has_singular_noise():
    wide = np.random.default_rng(1).normal(size=(12, 150))
    fit = jaxreg.fit(wide, DENSE[:12], prior=jaxreg.Ridge(0.3))
    assert_is_singular_fit(fit, *solve_reference(wide, DENSE[:12], np.ones(12), 0.3))


@pytest.mark.filterwarnings("error::jaxreg.SingularNoiseWarning")
@pytest.mark.parametrize("case", ["enough rows", "one other row"])
def test_regular_noise_has_a_finite_likelihood(case):
    Y = DENSE[:24] if case == "enough rows" else np.vstack([ONE_HOT[:-1], ONE_HOT[:2].sum(0)])
    data = X[: len(Y)], Y, WEIGHTS[: len(Y)]
    fit = jaxreg.fit(*data)
    log_det = np.linalg.slogdet(2 * np.pi * np.e * solve_reference(*data)[1])[1]
    assert fit.status == 0
    assert_allclose(fit.log_likelihood, -data[2].sum() * log_det / 2)


@pytest.mark.parametrize("Y", [DENSE, ONE_HOT], ids=["few rows", "one-hot"])
def test_groups_have_singular_noise_and_their_own_status(Y, fitted_noise_kinds):
    groups, invalid_X = np.repeat([0, 1, 2], [22, 20, 18]), X.copy()
    invalid_X[-1] = np.nan
    fits = jaxreg.fit_groups(invalid_X, Y, WEIGHTS, groups=groups)
    assert fitted_noise_kinds == ["diagonal"]
    for i in range(2):
        rows = groups == i
        assert_is_singular_fit(fits[i], *solve_reference(X[rows], Y[rows], WEIGHTS[rows]))
    assert fits.status[2] == Status.INVALID_DATA
    assert np.isnan([*fits.noise_var[2].flat, fits.log_likelihood[2]]).all()


def test_batch_of_penalties_has_singular_noise():
    data, penalties = CASES["few rows"], np.array([0.0, 0.3])
    fits = jaxreg.fit_batch(*data, prior=jaxreg.Ridge(penalties), in_axes={"prior": 0})
    for fit, lam in zip(fits, penalties, strict=True):
        assert_is_singular_fit(fit, *solve_reference(*data, lam))


def test_noise_is_unaffected_by_later_writes_and_is_pickled():
    data = [array.copy() for array in CASES["few rows"]]
    fit, (_, covariance) = jaxreg.fit(*data), solve_reference(*data)
    for array in (*data, fit.coef):
        array[:] = 1
    assert_allclose(pickle.loads(pickle.dumps(fit)).noise_var, covariance, atol=1e-12)


def test_table_explains_the_infinite_likelihood():
    report = jaxreg.infer(jaxreg.fit(X, ONE_HOT, WEIGHTS))
    assert 'noise="diagonal"' in str(report)
    assert "fit is exact" not in str(report)
    variances = np.diag(solve_reference(X, ONE_HOT, WEIGHTS)[1])
    assert_allclose(report.sigma**2, variances * WEIGHTS.sum() / (WEIGHTS.sum() - 4))


def test_partial_fit_continues_from_singular_noise():
    model = GaussianRegressor().fit(*CASES["few rows"])
    model.partial_fit(X[12:], DENSE[12:], WEIGHTS[12:])
    coef, covariance = solve_reference(X, DENSE, WEIGHTS)
    assert_allclose(model.coef_.T, coef)
    assert_allclose(model.fit_.noise_var, covariance)
    assert_array_equal(model.fit_.status, 0)
