import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import stats

import jaxreg
from jaxreg import infer

X, y, precision = jaxreg.make_problem(23, 3, noise=2.0).data
DESIGN = sm.add_constant(X)
COUNTS = np.floor(precision / 3)  # some are 0
REPEATED_INDICES = np.repeat(np.arange(23), COUNTS.astype(int))
CLUSTERS = np.arange(23) % 6
Y = np.column_stack([y, X[:, 0] ** 2 + y / 3])

LINE = np.arange(5.0), np.array([1.0, 3, 2, 5, 4])
LINE_WEIGHTS = np.array([1.0, 2, 1, 2, 4])


def assert_matches_statsmodels(report, expected):
    assert_allclose(report.covariance, expected.cov_params(), rtol=1e-9)
    assert_allclose(report.p, expected.pvalues, rtol=1e-9)
    assert_allclose(np.transpose([report.lower, report.upper]), expected.conf_int(), rtol=1e-9)
    assert_allclose([report.f, report.f_p], [expected.fvalue, expected.f_pvalue], rtol=1e-9)
    assert_allclose(report.adj_r_squared, expected.rsquared_adj, rtol=1e-9)
    assert_allclose(report.stderr, expected.bse, rtol=1e-9)


def fit_statsmodels(model, cov, clusters=CLUSTERS):
    if cov == "cluster":
        return model.fit(cov_type=cov, use_t=True, cov_kwds={"groups": clusters})
    return model.fit(cov_type="nonrobust" if cov == "classical" else cov, use_t=True)


@pytest.mark.parametrize("cov", ["classical", "HC0", "HC1", "HC2", "HC3", "cluster"])
def test_precisions_match_wls_and_counts_match_repeated_rows(cov):
    clusters = CLUSTERS if cov == "cluster" else None
    fit = jaxreg.fit(X, y, COUNTS, precision=precision)
    masked_X = np.where(COUNTS[:, None] > 0, X, np.nan)
    report = infer(fit, masked_X, y, COUNTS, precision=precision, cov=cov, clusters=clusters)
    model = sm.WLS(y[REPEATED_INDICES], DESIGN[REPEATED_INDICES], precision[REPEATED_INDICES])
    assert_matches_statsmodels(report, fit_statsmodels(model, cov, CLUSTERS[REPEATED_INDICES]))


def test_sampling_weights_use_a_scale_invariant_sandwich_covariance():
    report = infer(jaxreg.fit(X, y, precision / 50), X, y, precision / 50, weights_are="sampling")
    assert_matches_statsmodels(report, fit_statsmodels(sm.WLS(y, DESIGN, precision), "HC1"))
    assert (report.nobs, report.aic) == (23, None)
    assert "sampling weights" in str(report)


def test_influence_matches_that_of_the_rows_scaled_by_their_precision():
    report = infer(jaxreg.fit(X, y, precision=precision), X, y, precision=precision)
    expected = sm.OLS(y * precision**0.5, DESIGN * precision[:, None] ** 0.5).fit().get_influence()
    assert_allclose(report.leverage, expected.hat_matrix_diag)
    assert_allclose(report.cooks_distance, expected.cooks_distance[0])
    assert_allclose(report.standardized_residuals, expected.resid_studentized_internal)


def test_rows_in_many_chunks_give_the_same_clustered_errors():
    X, y, precision = jaxreg.make_problem(70_001, 3).data
    clusters = np.arange(len(y)) % 1000 * 3
    report = infer(
        jaxreg.fit(X, y, precision=precision), X, y, precision=precision, clusters=clusters
    )
    expected = fit_statsmodels(sm.WLS(y, sm.add_constant(X), precision), "cluster", clusters)
    assert_allclose(report.stderr, expected.bse, rtol=1e-9)
    assert_allclose(report.leverage.sum(), 4)


def test_intervals_at_new_rows_match_statsmodels():
    report = infer(jaxreg.fit(X, y, precision=precision), level=0.9)
    expected = (
        sm.WLS(y, DESIGN, precision)
        .fit()
        .get_prediction(sm.add_constant(2 * X), weights=precision[::-1])
    )
    confidence = report.confidence_interval(2 * X)
    prediction = report.prediction_interval(2 * X, precision=precision[::-1], level=0.99)
    assert_allclose(np.transpose(confidence[2:]), expected.conf_int(alpha=0.1))
    assert_allclose(np.transpose(prediction[2:]), expected.conf_int(obs=True, alpha=0.01))
    assert_allclose(report.confidence_interval(2 * X[0]).stderr, expected.se_mean[0])


def test_r_squared_is_uncentered_without_an_intercept():
    assert_matches_statsmodels(
        infer(jaxreg.fit(X, y, precision=precision, intercept=False)), sm.WLS(y, X, precision).fit()
    )


def test_streamed_fit_supports_inference_without_rows():
    chunk_stats = [
        jaxreg.sufficient_stats(X[rows], y[rows], precision=precision[rows])
        for rows in np.s_[:9, 9:]
    ]
    report, expected = infer(jaxreg.fit_stats(sum(chunk_stats))), sm.WLS(y, DESIGN, precision).fit()
    assert_matches_statsmodels(report, expected)
    assert_allclose([report.aic, report.bic], [expected.aic + 2, expected.bic + np.log(23)])
    assert_allclose([report.noise_var, report.noise_var_ml], [expected.scale, expected.ssr / 23])


def test_each_target_matches_its_single_target_regression():
    fit = jaxreg.fit(X, Y, precision=precision)
    report = infer(fit, X, Y, precision=precision, clusters=CLUSTERS)
    expected_fits = [
        fit_statsmodels(sm.WLS(column, DESIGN, precision), "cluster") for column in Y.T
    ]
    assert_allclose(report.covariance, [expected.cov_params() for expected in expected_fits])
    assert_allclose(report.p.T, [expected.pvalues for expected in expected_fits])
    residuals = np.array([expected.wresid for expected in expected_fits])
    assert_allclose(report.noise_var, residuals @ residuals.T / 19)
    table = pd.DataFrame(report.columns).set_index(["target", "term"])
    assert_allclose(table.stderr["y1", "x2"], expected_fits[1].bse[3])


@pytest.mark.parametrize("floor", [1e-3, 1e3])
def test_isotropic_noise_is_pooled_over_the_targets_and_kept_above_its_floor(floor):
    report = infer(jaxreg.fit(X, Y, precision=precision, noise=jaxreg.Noise("isotropic", floor)))
    stacked = sm.WLS(Y.T.ravel(), np.kron(np.eye(2), DESIGN), np.tile(precision, 2)).fit()
    assert_allclose(report.stderr.T.ravel(), stacked.bse * max(floor / stacked.scale, 1) ** 0.5)
    assert report.df == stacked.df_resid


def test_weighted_r_squared_ignores_an_offset():
    report = infer(jaxreg.fit(LINE[0], LINE[1] + 100, LINE_WEIGHTS))
    assert report.r_squared == pytest.approx(0.571332, abs=1e-6)
    assert report.stderr == pytest.approx([0.578930, 0.195157], abs=1e-6)


def test_leverage_includes_the_precision():
    report = infer(jaxreg.fit(*LINE, precision=LINE_WEIGHTS), *LINE, precision=LINE_WEIGHTS)
    assert report.leverage[-1] == pytest.approx(0.784314, abs=1e-6)


def test_fractional_weights_require_weights_are():
    fit = jaxreg.fit(*LINE, LINE_WEIGHTS / 10)
    with pytest.raises(ValueError, match=r"precision=.*counts.*sampling"):
        infer(fit)
    assert np.isnan(infer(fit, weights_are="counts").stderr).all()  # they count to 1
    assert infer(jaxreg.fit(*LINE, LINE_WEIGHTS / 2), weights_are="counts").df_residual == 3


def test_known_noise_uses_the_normal_distribution():
    report = infer(jaxreg.fit(*LINE, precision=LINE_WEIGHTS, noise=jaxreg.KnownNoise(1.0)))
    assert report.stderr[1] == pytest.approx(0.2214, abs=1e-4)
    assert report.aic == pytest.approx(2 * 6.3162 + 4, abs=1e-3)
    assert_allclose(report.p, 2 * stats.norm.sf(report.estimate / report.stderr))
    assert "z" in report.columns


def test_prediction_interval_requires_the_precision_of_new_rows():
    with pytest.raises(ValueError, match=r"precision.*new rows"):
        infer(jaxreg.fit(*LINE, precision=LINE_WEIGHTS)).prediction_interval([5.0])


def test_offsets_and_extreme_scales_preserve_accuracy():
    report = infer(jaxreg.fit(LINE[0] + 1.7e9, LINE[1], precision=LINE_WEIGHTS))
    unshifted = sm.WLS(LINE[1], sm.add_constant(LINE[0]), LINE_WEIGHTS).fit().get_prediction([1, 5])
    assert_allclose(report.confidence_interval([1.7e9 + 5]).stderr, unshifted.se_mean, rtol=1e-6)
    tiny = infer(jaxreg.fit(LINE[0] * 1e-200, LINE[1], precision=LINE_WEIGHTS))
    assert_allclose(tiny.stderr, [0.945388, 0.318690e200], rtol=1e-5)


@pytest.mark.parametrize("use_dummies", [False, True], ids=["sum", "dummies"])
def test_unidentified_coefficients_have_nan_stderr(use_dummies):
    pair = np.column_stack([X[:, 1] > 0, X[:, 1] <= 0]) if use_dummies else X[:, [1, 1]] * [1, 1e3]
    design = np.column_stack([X[:, 0], pair])
    with pytest.warns(jaxreg.RankWarning):
        report = infer(jaxreg.fit(design, y, precision=precision))
    expected = sm.WLS(y, sm.add_constant(design[:, :2]), precision).fit()
    assert_allclose(
        report.stderr, [np.nan if use_dummies else expected.bse[0], expected.bse[1], np.nan, np.nan]
    )
    assert_allclose(report.f, expected.fvalue)
    assert_allclose(report.confidence_interval(design).stderr, expected.get_prediction().se_mean)
    assert np.isnan(report.confidence_interval(design + np.array([0, 1e-3, 0])).stderr).all()


def test_hc3_is_undefined_for_a_row_of_leverage_one():
    design = np.column_stack([X[:, :2], np.arange(23) == 0])
    report = infer(
        jaxreg.fit(design, y, precision=precision), design, y, precision=precision, cov="HC3"
    )
    assert np.isnan(report.stderr).all()
    assert "leverage 1" in str(report)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("case", ["two clusters", "cluster terms", "leverage 1", "exact fit"])
def test_f_is_nan_when_the_robust_covariance_is_singular(case, dtype):
    design, target, keywords = X, y + 100, {"cov": "HC1"}
    if case == "two clusters":
        design, keywords = CLUSTERS[:, None] % 2, {"clusters": CLUSTERS % 2}
    elif case == "cluster terms":
        design, keywords = np.eye(4)[np.arange(23) % 4, 1:], {"clusters": np.arange(23) % 4}
    elif case == "leverage 1":
        design = np.column_stack([X[:, 0], np.eye(23)[:, :2]])
        design[:2, 0] = 0.25  # the difference of the two indicators has no estimated variance
    else:
        design = np.round(4 * X)
        target = design @ [1, 2, 3] / 7
    design, target = design.astype(dtype), target.astype(dtype)
    report = infer(jaxreg.fit(design, target), design, target, **keywords)
    assert np.isnan([report.f, report.f_p]).all()
    assert "no F test" in str(report)
    assert np.isnan(report.stderr).all() == ("clusters" in keywords)


def test_robust_f_is_defined_for_variances_of_very_different_sizes():
    design = np.eye(3)[np.arange(23) % 3]
    target = (y + 1) * (design @ [1, 1e-7, 1e-3])
    report = infer(jaxreg.fit(design, target, intercept=False), design, target, cov="HC0")
    groups = [target[i::3] for i in range(3)]
    assert_allclose(report.f, np.mean([len(g) * g.mean() ** 2 / g.var() for g in groups]))


def test_table_states_the_meaning_of_the_weights_that_were_given():
    def get_note(report):
        (note,) = (note for note in report.table().notes if note.startswith("Weights"))
        return note

    counted = jaxreg.fit(X, y, COUNTS)
    streamed = jaxreg.sufficient_stats(X, y) + jaxreg.sufficient_stats(X, y, COUNTS)
    assert get_note(infer(jaxreg.fit(X, y))).startswith("Weights: none")
    assert get_note(infer(counted)).startswith("Weights: weights= are counts")
    assert get_note(infer(jaxreg.fit_stats(streamed))) == get_note(infer(counted))
    assert "sampling" in get_note(infer(counted, X, y, COUNTS, weights_are="sampling"))
    precision_note = get_note(infer(jaxreg.fit(X, y, precision=precision)))
    assert "inverse variances" in precision_note
    assert "counts" not in precision_note


def test_table_has_no_estimate_for_a_term_that_its_group_does_not_identify():
    groups = np.arange(23) % 2
    design = np.column_stack([X[:, :2], X[:, 2] * groups])
    with pytest.warns(jaxreg.RankWarning, match="1 of 2 fits"):
        report = infer(jaxreg.fit_groups(design, y, groups=groups))
    first = sm.OLS(y[::2], DESIGN[::2, :3]).fit().params
    second = sm.OLS(y[1::2], DESIGN[1::2]).fit().params
    assert_allclose(report.columns["estimate"], [*first, np.nan, *second])
    assert "rank-deficient in 1 of 2 fits" in str(report)


def test_rows_in_another_order_than_the_noise_features_are_rejected():
    fit = jaxreg.fit(X, y, noise=jaxreg.LogLinearNoise(X[:, 0]))
    with pytest.raises(jaxreg.InputError, match="not the rows"):
        infer(fit, X[::-1], y[::-1])


def test_log_linear_covariance_is_the_inverse_observed_information():
    z = X[:, 0]
    fit = jaxreg.fit(X, y, noise=jaxreg.LogLinearNoise(z))
    report, G = infer(fit, X, y), np.column_stack([np.ones(23), z])
    r, q = y - fit.predict(X), np.exp(-fit.params.log_var - fit.params.gamma * z)
    cross = DESIGN.T * q * r @ G
    information = np.block([[DESIGN.T * q @ DESIGN, cross], [cross.T, G.T * q * r**2 @ G / 2]])
    covariance = np.linalg.inv(information)
    assert_allclose([*report.stderr, *report.noise_stderr], np.diag(covariance) ** 0.5, rtol=1e-6)
    variance = np.diag(DESIGN @ covariance[:4, :4] @ DESIGN.T) + 1 / q
    assert_allclose(report.prediction_interval(X, Z=z).stderr, variance**0.5, rtol=1e-6)
    assert_allclose(report.standardized_residuals, r * q**0.5)
    assert_allclose(report.aic, 12 - 2 * fit.log_likelihood)
    assert "Hessian" in str(report)


def test_infer_supports_jit_and_vmap():
    def compute_stderr(fit, y):
        return infer(fit, X, y, precision=precision, clusters=CLUSTERS).stderr

    fit = jaxreg.fit(X, y, precision=precision)
    expected = fit_statsmodels(sm.WLS(y, DESIGN, precision), "cluster").bse
    actual = jax.jit(jax.vmap(compute_stderr, (None, 0)))(fit, jnp.array([y, y[::-1]]))
    assert_allclose(actual, [expected, expected * np.nan], rtol=1e-4)


def test_names_are_escaped_in_the_table_and_the_plot():
    pyplot = pytest.importorskip("matplotlib.pyplot")
    frame, target = pd.DataFrame(X, columns=["<b>", "\x1b[2J", "c"]), pd.Series(y, name="$^$")
    fit = jaxreg.fit(frame, target, precision=precision)
    report = infer(fit, frame[["c", "<b>", "\x1b[2J"]], target, precision=precision)
    assert "\x1b" not in str(report)
    assert "&lt;b&gt;" in report._repr_html_()
    figure = report.plot()
    figure.draw_without_rendering()  # the name would raise if parsed as mathtext
    pyplot.close(figure)
    residuals, quantiles = (axes.lines[0].get_xydata().T for axes in figure.axes)
    assert_allclose(residuals, [fit.predict(X), report.standardized_residuals])
    assert_allclose(quantiles, [stats.norm.ppf(np.arange(0.5, 23) / 23), np.sort(residuals[1])])


ROW_ARGUMENTS = {"X": X, "y": y, "precision": precision}


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"cov": "HC3"}, r"HC3.*\bX\b"),
        ({"cov": "HC9"}, "cov.*HC9"),
        ({"level": 95}, "level.*95"),
        ({"X": X, "y": y}, "precision"),
        (ROW_ARGUMENTS | {"cov": "cluster"}, "cov.*clusters"),
        (
            ROW_ARGUMENTS | {"cov": "classical", "weights_are": "sampling"},
            "(?=.*sampling)(?=.*classical)",
        ),
        (ROW_ARGUMENTS | {"clusters": CLUSTERS[1:]}, r"clusters.*\(23,\)"),
        (ROW_ARGUMENTS | {"X": X[:, :2]}, r"X.*\b3\b.*\(23, 2\)"),
        (ROW_ARGUMENTS | {"y": y[::-1]}, "X, y, weights"),
        (ROW_ARGUMENTS | {"weights": COUNTS}, "X, y, weights"),
    ],
)
def test_invalid_argument_raises_value_error(keywords, message):
    with pytest.raises(ValueError, match=message):
        infer(jaxreg.fit(X, y, precision=precision), **keywords)


def test_calling_summary_raises_an_error_that_names_infer():
    with pytest.raises(TypeError, match=r"jaxreg.infer\(fit\)"):
        jaxreg.fit(X, y).summary()
