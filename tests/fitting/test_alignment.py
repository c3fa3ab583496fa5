import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxreg
from jaxreg import InputError, KnownNoise, LogLinearNoise, Params, Ridge
from tests.entry_points import fit_as_group

rng = np.random.default_rng(0)
X, Y, Z = (
    pd.DataFrame(rng.normal(size=(40, 2)), np.arange(40) + 100, list(names))
    for names in ("ab", "st", "uv")
)
y, weights = Y.s, pd.Series(rng.integers(1, 4, 40), X.index)
PENALTIES = pd.Series({"b": 100.0, "a": 0.0})
PARAMS = Params(np.array([1.0, -2.0]), 0.5, 0.0)
COVARIANCE = pd.DataFrame([[1.0, 0.5], [0.5, 4.0]], list("st"), list("st"))


def solve_ridge(penalties):
    centered = (X - X.mean()).to_numpy()
    return np.linalg.solve(centered.T @ centered + 40 * np.diag(penalties), centered.T @ y.array)


@pytest.mark.parametrize(
    "fit_coef",
    [
        lambda prior: jaxreg.fit(X, y, prior=prior).coef,
        lambda prior: fit_as_group(X, y, prior=prior).coef,
        lambda prior: jaxreg.fit_batch([X, X], [y, y], prior=prior).coef[1],
        lambda prior: jaxreg.fit_stats(jaxreg.sufficient_stats(X, y), prior=prior).coef,
        lambda prior: jaxreg.fit(pl.DataFrame(X.to_dict("list")), y, prior=prior).coef,
        lambda prior: jaxreg.fit([row for _, row in X.iterrows()], y, prior=prior).coef,
    ],
    ids=["fit", "groups", "batch", "stream", "polars", "list of rows"],
)
def test_penalties_are_matched_with_the_features_by_name(fit_coef):
    assert_allclose(fit_coef(Ridge(PENALTIES)), solve_ridge([0, 100]))


def test_penalties_without_names_are_read_by_position():
    assert_allclose(jaxreg.fit(X, y, prior=Ridge(pd.Series([0, 9]))).coef, solve_ridge([0, 9]))
    assert_allclose(jaxreg.fit(X.to_numpy(), y, prior=Ridge(PENALTIES)).coef, solve_ridge([100, 0]))


@pytest.mark.parametrize("labels", [["a", "c"], ["a", "a"], ["s", "t"], [1, 0], ["a", "b", "c"]])
def test_penalties_with_other_labels_are_rejected(labels):
    with pytest.raises(InputError, match=r"labels of lam.*'a', 'b'"):
        jaxreg.fit(X, y, prior=Ridge(pd.Series(1.0, labels)))


def test_dict_of_penalties_is_rejected():
    with pytest.raises(InputError, match="lam must have shape"):
        jaxreg.fit(X, y, prior=Ridge(PENALTIES.to_dict()))


def test_mapped_axis_of_penalties_indexes_the_fits():
    grid = pd.DataFrame({"weak": PENALTIES / 100, "strong": PENALTIES})
    expected = [solve_ridge([0, 1]), solve_ridge([0, 100])]
    for lam, axis in ((grid, 1), (grid.T, 0), ([grid.weak, grid.strong], 0)):
        fits = jaxreg.fit_batch(X, y, prior=Ridge(lam), in_axes={"prior": axis})
        assert_allclose(fits.coef, expected)
    fits = jaxreg.fit_batch(X, y, prior=Ridge(PENALTIES), in_axes={"prior": 0})
    assert_allclose(fits.coef, [solve_ridge([100, 100]), solve_ridge([0, 0])])


class QuadraticPrior(jaxreg.Prior):
    strengths: np.ndarray

    def compute_penalty(self, coef, noise_scale, total_weight):
        return self.strengths @ coef[:, 0] ** 2


@pytest.mark.parametrize(
    "prior", [QuadraticPrior(PENALTIES + 1), jaxreg.GaussianPrior(0.5 / (PENALTIES + 1))]
)
def test_objective_matches_params_and_priors_by_name(prior):
    params = Params(pd.Series({"b": -2.0, "a": 1.0}), 0.5, 0.0)
    expected = -stats.norm.logpdf(y, 0.5 + X.a - 2 * X.b).sum() + 1 + 101 * 4
    assert_allclose(jaxreg.map_objective(params, X, y, prior=prior), expected)


@pytest.mark.parametrize(
    ("var", "expected"),
    [
        (pd.Series({"t": 4.0, "s": 1.0}), [1, 4]),
        (COVARIANCE.iloc[::-1, ::-1], COVARIANCE),
        (COVARIANCE.iloc[::-1], COVARIANCE),
        (COVARIANCE.iloc[::-1, ::-1].reset_index(drop=True), COVARIANCE),
        (pl.DataFrame({"t": [4.0, 0.5], "s": [0.5, 1.0]}), COVARIANCE),
    ],
    ids=["series", "both axes", "index", "columns only", "polars"],
)
def test_known_variances_are_matched_with_the_targets_by_name(var, expected):
    assert_allclose(jaxreg.fit(X, Y, noise=KnownNoise(var)).noise_var, expected)


def test_noise_floor_is_matched_with_the_targets_by_name():
    noise = jaxreg.Noise("diagonal", floor=pd.Series({"t": 90.0, "s": 50.0}))
    assert_allclose(jaxreg.fit(X, Y, noise=noise).noise_var, [50, 90])


def test_cholesky_factor_in_another_order_is_rejected():
    with pytest.raises(InputError, match=r"log_var.*order of y"):
        jaxreg.nll(Params(np.eye(2), np.zeros(2), COVARIANCE.iloc[::-1, ::-1]), X, Y)


@pytest.mark.parametrize(
    "call",
    [
        lambda noise: jaxreg.fit(X, y, noise=noise),
        lambda noise: jaxreg.fit(X.to_numpy(), y, noise=noise),
        lambda noise: jaxreg.fit_groups(X, y, groups=weights, noise=noise),
        lambda noise: jaxreg.fit_batch(X, Y, in_axes={"y": 1}, noise=noise),
        lambda noise: jaxreg.trace(X, y, solver=jaxreg.Newton(), noise=noise),
        lambda noise: jaxreg.compare(X, y, noise=noise),
        lambda noise: jaxreg.nll(PARAMS, X, y, noise=noise),
    ],
)
def test_noise_features_with_other_row_labels_are_rejected(call):
    with pytest.raises(InputError, match="row labels of Z"):
        call(LogLinearNoise(Z[::-1]))


def test_noise_features_of_new_rows_are_matched_by_name():
    report = jaxreg.infer(jaxreg.fit(X, y, noise=LogLinearNoise(Z)))
    params, mean_stderr = report.fit.params, report.confidence_interval(X).stderr
    expected = np.sqrt(mean_stderr**2 + np.exp(params.log_var + Z.to_numpy() @ params.gamma))
    assert_allclose(report.prediction_interval(X, Z=Z[["v", "u"]]).stderr, expected)


@pytest.mark.parametrize(
    "call",
    [
        lambda: jaxreg.nll(PARAMS, X, y[::-1]),
        lambda: jaxreg.map_objective(PARAMS, X, y, weights[::-1]),
        lambda: jaxreg.log_density(PARAMS, X, y, precision=weights[::-1]),
        lambda: jaxreg.cross_check(jaxreg.fit(X, y), X[::-1], y),
        lambda: jaxreg.infer(jaxreg.fit(X, y), X, y, clusters=weights[::-1]),
        lambda: jaxreg.select_ridge(X, y, folds=weights[::-1]),
        lambda: jaxreg.fit_batch([X, X], [y, y[::-1]]),
        lambda: jaxreg.fit_batch(X, [y, y[::-1]], in_axes={"y": 0}),
        lambda: jaxreg.fit_batch(X, Y[::-1].T, in_axes={"y": 0}),
        lambda: jaxreg.fit([X.iloc[0], X.iloc[1, ::-1]], [1, 2]),
        lambda: jaxreg.infer(jaxreg.fit_batch([X, X], [y, y]), [X, X[::-1]], [y, y]),
    ],
)
def test_data_with_other_row_labels_is_rejected(call):
    with pytest.raises(InputError, match="row labels"):
        call()


def test_batch_of_frames_may_have_its_own_row_labels_in_each_fit():
    fits = jaxreg.fit_batch([X, X[::-1]], [y, y[::-1]])
    assert_allclose(fits.coef, [solve_ridge([0, 0])] * 2)
    assert_allclose(fits.predict([X, X[["b", "a"]]]), fits.predict(X.to_numpy()))
    with pytest.raises(InputError, match="frames in X differ"):
        jaxreg.fit_batch([X, X[["b", "a"]]], [y, y])


def test_mapped_axes_in_different_orders_are_rejected():
    with pytest.raises(InputError, match="mapped axis of weights"):
        jaxreg.fit_batch(X, Y, Y[["t", "s"]] ** 2, in_axes=(None, 1, 1))


def test_targets_in_another_order_are_rejected():
    unnamed, swapped = X.to_numpy(), Y[["t", "s"]]
    total = jaxreg.sufficient_stats(X, Y.to_numpy()) + jaxreg.sufficient_stats(unnamed, Y)
    assert (total.names.features, total.names.targets) == (("a", "b"), ("s", "t"))
    with pytest.raises(InputError, match="columns of y differ"):
        total + jaxreg.sufficient_stats(unnamed, swapped)
    with pytest.raises(InputError, match="y has the columns"):
        jaxreg.cross_check(jaxreg.fit(X, Y), X, swapped)
