"""Means, matrices, absolute and per-target penalties, and the noise's prior."""

import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.linear_model import Ridge as ScikitRidge

import jaxreg
from jaxreg import GaussianPrior, InverseWishart, KnownNoise, Noise, Ridge, Status
from tests.dense_bayes import (
    COVARIANCE,
    MEAN,
    SCALE,
    SMOOTHNESS,
    X,
    Y,
    precision,
    solve_dense,
    weights,
)

LAMS, PRIOR_DF = np.array([0.3, 4.0]), 5.0
PER_FEATURE = np.array([[0.3, 0], [1, 2], [0, 0.1], [5, 0.5]])
FULL_PRIOR = Noise(prior=InverseWishart(PRIOR_DF, SCALE))
DIAGONAL_PRIOR = Noise("diagonal", prior=InverseWishart(PRIOR_DF, np.diag(SCALE)))
MODELS = {
    "singular matrix": (Ridge(SMOOTHNESS, mean=MEAN), FULL_PRIOR),
    "alpha": (
        Ridge(alpha=[1.0, 0, 30, 2], mean=0.5),
        Noise("isotropic", None, InverseWishart(3, 2)),
    ),
    "per target": (Ridge(LAMS, mean=MEAN, per_target=True), Noise("diagonal")),
    "per feature and target": (Ridge(alpha=PER_FEATURE, per_target=True), DIAGONAL_PRIOR),
    "matrix per target": (
        Ridge(np.dstack([SMOOTHNESS, COVARIANCE]), mean=MEAN, per_target=True),
        KnownNoise([1.0, 2]),
    ),
    "covariance": (GaussianPrior(COVARIANCE, mean=MEAN), FULL_PRIOR),
    "variance": (GaussianPrior(0.1, mean=MEAN[:, 0]), DIAGONAL_PRIOR),
    "noise only": (None, FULL_PRIOR),
}
QUICK_MODELS = "singular matrix", "per target", "covariance"
each_model = pytest.mark.parametrize(
    ("prior", "noise"),
    [
        pytest.param(*model, id=name, marks=[] if name in QUICK_MODELS else pytest.mark.slow)
        for name, model in MODELS.items()
    ],
)


def assert_matches_dense(fit, expected, rtol=1e-9):
    assert np.all(fit.status == 0)
    for name in ("coef", "intercept", "noise_var", "objective", "log_likelihood"):
        assert_allclose(getattr(fit, name), getattr(expected, name), rtol, rtol, err_msg=name)


@each_model
def test_closed_form_matches_dense_formulas(prior, noise):
    options = {"precision": precision, "prior": prior, "noise": noise}
    fit, expected = jaxreg.fit(X, Y, weights, **options), solve_dense(X, Y, weights, **options)
    assert_matches_dense(fit, expected)
    value = jaxreg.map_objective(fit.params, X, Y, weights, **options)
    assert_allclose(value, expected.objective * weights.sum())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["per target", "per feature and target", "variance"])
def test_direction_with_negligible_data_takes_the_prior(name):
    """Exponential forgetting gives such data, once a feature or a direction no longer varies."""
    options = dict(zip(("prior", "noise"), MODELS[name], strict=True), precision=precision)
    for scale, old_weight in [(1e-10, 1), (1e-100, 1), (1, 1e-26), (1, 1e-30)]:
        design, counts = X * [1, scale, 1, 1], weights * np.repeat([1, old_weight], [4, 17])
        fit = jaxreg.fit(design, Y, counts, **options)
        assert_matches_dense(fit, solve_dense(design, Y, counts, **options))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jaxreg.RankWarning")
def test_unpenalised_collinear_columns_leave_the_other_variances_defined():
    design = X[:, [0, 0, 2, 3]] * [1, 2, 1, 1e-5]
    alpha = np.array([[0, 0], [0, 0], [3, 0.1], [5, 0.5]])
    options = {"precision": precision, "noise": DIAGONAL_PRIOR}
    fit = jaxreg.fit(design, Y, weights, prior=Ridge(alpha=alpha, per_target=True), **options)
    prior = Ridge(alpha=alpha[1:], per_target=True)
    expected = solve_dense(design[:, 1:], Y, weights, prior=prior, **options).covariance
    assert_allclose(
        jaxreg.compute_posterior(fit).covariance[0, 3:, 3:], expected[0, 2:, 0, 2:], 1e-4, 1e-8
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["per target", "variance"])
def test_newton_reaches_the_dense_solution_and_passes_the_cross_check(name):
    options = dict(zip(("prior", "noise"), MODELS[name], strict=True), precision=precision)
    fit = jaxreg.fit(X, Y, weights, solver=jaxreg.Newton(), **options)
    assert_matches_dense(fit, solve_dense(X, Y, weights, **options), 1e-6)
    assert jaxreg.cross_check(fit, X, Y, weights, precision=precision).ok
    assert not jaxreg.cross_check(fit, X, Y[::-1], weights, precision=precision).ok


@pytest.mark.slow
@pytest.mark.parametrize("name", ["singular matrix", "covariance"])
def test_prior_determines_what_three_rows_do_not(name):
    options = dict(zip(("prior", "noise"), MODELS[name], strict=True), precision=precision)
    few = np.where(np.arange(len(X)) < 3, weights, 0)
    assert_matches_dense(jaxreg.fit(X, Y, few, **options), solve_dense(X, Y, few, **options))


@pytest.mark.parametrize(
    ("prior", "noise"),
    [
        (Ridge(alpha=3.0, mean=np.linspace(0, 1, 130)), Noise()),
        pytest.param(Ridge(LAMS, mean=0.1, per_target=True), "diagonal", marks=pytest.mark.slow),
        pytest.param(
            GaussianPrior(np.linspace(1, 2, 130), mean=1), FULL_PRIOR, marks=pytest.mark.slow
        ),
        pytest.param(Ridge(np.eye(130) + 1), Noise(), marks=pytest.mark.slow),
    ],
)
def test_wide_fit_matches_dense_formulas(prior, noise):
    wide = np.random.default_rng(0).normal(size=(len(X), 130))
    options = {"prior": prior, "noise": Noise(noise) if isinstance(noise, str) else noise}
    fit = jaxreg.fit(wide, Y, weights, **options)
    assert_matches_dense(fit, solve_dense(wide, Y, weights, **options), 1e-8)


def test_alpha_per_target_matches_scikit_learn():
    fit = jaxreg.fit(X, Y, weights, prior=Ridge(alpha=LAMS, per_target=True), noise="diagonal")
    assert_allclose(fit.coef.T, ScikitRidge(LAMS).fit(X, Y, weights).coef_)


def test_noise_prior_is_the_inverse_wishart_density_up_to_a_constant():
    def compute_excess(covariance):
        factor = np.linalg.cholesky(covariance)
        log_var = np.tril(factor, -1) + np.diag(2 * np.log(np.diag(factor)))
        arguments = jaxreg.Params(MEAN, np.zeros(2), log_var), X, Y
        term = jaxreg.map_objective(*arguments, noise=FULL_PRIOR)
        term -= jaxreg.nll(*arguments, noise=FULL_PRIOR)
        return term + stats.invwishart(PRIOR_DF, SCALE).logpdf(covariance)

    assert_allclose(compute_excess(COVARIANCE[:2, :2]), compute_excess(3 * np.eye(2)))


def test_exact_fit_has_a_minimum_under_a_noise_prior():
    options = {"prior": GaussianPrior(COVARIANCE, mean=MEAN), "noise": FULL_PRIOR}
    exact = X @ (2 * MEAN)
    fit = jaxreg.fit(X, exact, weights, precision=precision, **options)
    assert_matches_dense(fit, solve_dense(X, exact, weights, precision=precision, **options))


def test_scan_finds_the_lower_of_two_minima():
    x, y = np.linspace(-1, 1, 9), 30 * np.linspace(-1, 1, 9) + np.sin(np.arange(9))
    variances = np.geomspace(1e-3, 1e4, 20_000)
    for tau2 in (5.0, 20.0):
        fit = jaxreg.fit(
            x, y, intercept=False, prior=GaussianPrior(tau2, mean=-2.0),
            noise=Noise(prior=InverseWishart(1.0, 0.5)),
        )  # fmt: skip
        slopes = (x @ y / variances - 2 / tau2) / (x @ x / variances + 1 / tau2)
        squares = ((y[:, None] - np.outer(x, slopes)) ** 2).sum(0) + 0.5
        profile = 12 * np.log(variances) + squares / variances + (slopes + 2) ** 2 / tau2
        assert_allclose(fit.noise_var, variances[profile.argmin()], rtol=1e-3)


@pytest.mark.parametrize(
    "prior",
    [
        GaussianPrior(COVARIANCE, mean=MEAN),
        pytest.param(Ridge(alpha=COVARIANCE, mean=MEAN), marks=pytest.mark.slow),
    ],
)
def test_fit_without_rows_is_the_mode_of_the_prior(prior):
    options = {"prior": prior, "noise": FULL_PRIOR, "intercept": False}
    fit = jaxreg.fit(X * np.nan, Y, 0 * weights, **options)
    assert_matches_dense(fit, solve_dense(X, Y, 0 * weights, **options))
    assert_allclose(fit.coef, MEAN)
    assert_allclose(fit.noise_var, SCALE / (PRIOR_DF + 3))


@pytest.mark.slow
def test_solver_reaches_the_mode_from_empty_statistics():
    noise = Noise(prior=InverseWishart(3.0, 10.0))
    options = {"prior": GaussianPrior(2.0, mean=MEAN[:, 0]), "noise": noise, "intercept": False}
    summary = jaxreg.sufficient_stats(X[:0], Y[:0, 0])
    fit = jaxreg.fit_stats(summary, solver=jaxreg.Newton(), **options)
    assert fit.status == 0
    assert_allclose([*fit.coef, fit.noise_var], [*MEAN[:, 0], 10 / 5], 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [{"intercept": True}, {"noise": None}, {"prior": Ridge(1.0)}, {"prior": Ridge(alpha=0)}],
)
def test_improper_model_needs_rows(change):
    options = {"prior": GaussianPrior(1.0), "noise": KnownNoise(1.0), "intercept": False}
    with pytest.raises(jaxreg.InputError, match="no rows"):
        jaxreg.fit(X, Y[:, 0], 0 * weights, **options | change)


@pytest.mark.slow
@pytest.mark.parametrize("intercept", [False, True])
def test_empty_component_leaves_the_others_and_their_gradients(intercept, x64):
    def compute_loss(X, mean, scale, responsibilities):
        noise = Noise(prior=InverseWishart(3.0, scale))
        options = {"prior": GaussianPrior(2.0, mean=mean), "noise": noise, "intercept": intercept}
        fits = jax.vmap(lambda w: jaxreg.fit(X, Y[:, 0], w, **options))(responsibilities)
        return (fits.coef[0] ** 2).sum() + fits.noise_var[0], fits.status

    compute_gradients = jax.jit(jax.grad(compute_loss, (0, 1, 2), has_aux=True))
    expected, _ = compute_gradients(X, MEAN[:, 0], 2.0, np.stack([weights, precision]))
    for scale in (0, 1e-30, 1e-300):
        actual, status = compute_gradients(X, MEAN[:, 0], 2.0, np.stack([weights, scale * weights]))
        assert status.tolist() == [0, Status.NO_DATA * (intercept and not scale)]
        jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-13), actual, expected)


@pytest.mark.parametrize(
    ("matrix", "is_semidefinite"),
    [
        (COVARIANCE - np.eye(4) * 2, False),
        (np.triu(COVARIANCE), False),
        (COVARIANCE * np.nan, False),
        (np.diag([1e9, 1, 1, -1e-9]), False),
        (SMOOTHNESS, True),
    ],
)
def test_invalid_matrix_is_named(matrix, is_semidefinite):
    options = {"precision": precision, "noise": FULL_PRIOR}
    with pytest.raises(jaxreg.InputError, match=r"tau2 must be .* positive definite"):
        jaxreg.fit(X, Y, weights, prior=GaussianPrior(matrix, mean=MEAN), **options)
    if not is_semidefinite:
        with pytest.raises(jaxreg.InputError, match=r"lam must be .* semidefinite"):
            jaxreg.fit(X, Y, weights, prior=Ridge(matrix, mean=MEAN), **options)


@pytest.mark.slow
def test_invalid_matrix_flags_only_its_fit():
    prior = Ridge(np.stack([SMOOTHNESS, -1e-3 * SMOOTHNESS]))
    fits = jaxreg.fit_batch(X, Y, weights, prior=prior, in_axes={"prior": 0})
    assert fits.status.tolist() == [0, Status.INVALID_DATA]
    assert_matches_dense(fits[0], solve_dense(X, Y, weights, prior=Ridge(SMOOTHNESS)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prior": Ridge(LAMS, per_target=True)}, "needs diagonal noise"),
        ({"prior": Ridge(LAMS, per_target=True), "noise": "isotropic"}, "needs diagonal noise"),
        ({"prior": Ridge(LAMS)}, r"lam must have shape \(\) or \(4,\) or \(4, 4\)"),
        ({"prior": Ridge(1.0, mean=LAMS)}, "mean must have shape"),
        ({"prior": Ridge(mean=0.0)}, "exactly one of lam and alpha"),
        ({"noise": Noise(prior=Ridge(1.0))}, "must be InverseWishart"),
        ({"prior": InverseWishart(3, 1)}, r"pass noise=Noise\(prior="),
        ({"noise": InverseWishart(3, 1)}, r"pass noise=Noise\(prior="),
        ({"noise": Noise(prior=InverseWishart(None, 1))}, "df must have shape .* not be None"),
        ({"noise": Noise("isotropic", prior=InverseWishart(3, SCALE))}, "scale must have shape"),
        ({"noise": Noise(prior=InverseWishart(-1, SCALE))}, "df must be finite and above 0"),
        ({"noise": Noise(prior=InverseWishart(3, -SCALE))}, "scale must be finite, symmetric"),
    ],
)
def test_invalid_model_is_rejected(options, message):
    with pytest.raises(jaxreg.InputError, match=message):
        jaxreg.fit(X, Y, weights, **options)


def test_alpha_with_log_linear_noise_is_rejected_by_fit_and_objective():
    options = {"prior": Ridge(alpha=2.0), "noise": jaxreg.LogLinearNoise(precision)}
    with pytest.raises(jaxreg.InputError, match="lam = alpha /"):
        jaxreg.fit(X, Y[:, 0], **options)
    with pytest.raises(jaxreg.InputError, match="lam = alpha /"):
        jaxreg.map_objective(jaxreg.Params(np.ones(4), 0, 0, np.ones(1)), X, Y[:, 0], **options)


def test_lam_and_alpha_exclude_each_other():
    with pytest.raises(jaxreg.InputError, match="exactly one of lam and alpha"):
        Ridge(1.0, alpha=1.0)


def test_labelled_matrices_are_matched_by_name_and_survive_pickling():
    features, targets = list("abcd"), ["u", "v"]

    def reverse(array, index, columns):
        return pd.DataFrame(array, index, columns).iloc[::-1, ::-1]

    fit = jaxreg.fit(
        pd.DataFrame(X, columns=features),
        pd.DataFrame(Y, columns=targets),
        weights,
        precision=precision,
        prior=GaussianPrior(
            reverse(COVARIANCE, features, features), mean=reverse(MEAN, features, targets)
        ),
        noise=Noise(prior=InverseWishart(PRIOR_DF, reverse(SCALE, targets, targets))),
    )
    restored = pickle.loads(pickle.dumps(fit))
    assert_matches_dense(restored, solve_dense(X, Y, weights, precision, *MODELS["covariance"]))
    assert_allclose(restored.model.noise.prior.scale, SCALE)
