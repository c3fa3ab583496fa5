import dataclasses
import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import jaxreg
from jaxreg.sklearn import GaussianRegressor

X, Y, WEIGHTS = jaxreg.make_problem(40, 2, targets=2).data
y = Y[:, 0]


def assert_same_model(actual, expected):
    assert_allclose(actual.coef_, expected.coef_, rtol=1e-8, strict=True)
    assert_allclose(actual.intercept_, expected.intercept_, rtol=1e-8)
    assert_allclose(actual.predict(X), expected.predict(X), rtol=1e-7, strict=True)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jaxreg.RankWarning")
def test_every_check_of_scikit_learn_passes():
    check_estimator(GaussianRegressor())


@pytest.mark.parametrize(
    ("target", "alpha", "peer"),
    [(y, 0, LinearRegression()), (y, 7.0, Ridge(7.0)), (Y, 7.0, Ridge(7.0))],
)
def test_alpha_is_that_of_scikit_learn(target, alpha, peer):
    actual = GaussianRegressor(alpha).fit(X, target, WEIGHTS)
    assert_same_model(actual, peer.fit(X, target, WEIGHTS))


def test_fit_intercept_false_matches_scikit_learn():
    actual = GaussianRegressor(fit_intercept=False).fit(X, y, WEIGHTS)
    assert_same_model(actual, LinearRegression(fit_intercept=False).fit(X, y, WEIGHTS))


def test_iterative_solver_converges_to_the_same_model():
    actual = GaussianRegressor(solver=jaxreg.Newton()).fit(X, y, WEIGHTS)
    assert actual.fit_.steps > 0
    assert_same_model(pickle.loads(pickle.dumps(actual)), LinearRegression().fit(X, y, WEIGHTS))


@pytest.mark.parametrize("first_method", ["fit", "partial_fit"])
@pytest.mark.parametrize("alpha", [0, 7.0])
def test_partial_fit_accumulates_rows(first_method, alpha):
    actual = getattr(GaussianRegressor(alpha), first_method)(X[:10], y[:10], WEIGHTS[:10])
    for rows in (slice(10, 11), slice(11, None)):
        actual = pickle.loads(pickle.dumps(actual)).partial_fit(X[rows], y[rows], WEIGHTS[rows])
    assert_same_model(actual, Ridge(alpha).fit(X, y, WEIGHTS))


@pytest.mark.filterwarnings("ignore::jaxreg.RankWarning")
def test_collinear_columns_stay_collinear_from_fit_to_partial_fit():
    dummies = np.column_stack([X[:, 0] > 0, X[:, 0] <= 0]).astype(float)
    actual = GaussianRegressor().fit(dummies[:30], y[:30], WEIGHTS[:30])
    actual.partial_fit(dummies[30:], y[30:], WEIGHTS[30:])
    assert actual.fit_.rank == 2
    assert_same_model(actual, LinearRegression().fit(dummies, y, WEIGHTS))


def test_fit_discards_earlier_rows():
    actual = GaussianRegressor().partial_fit(X, -y, WEIGHTS).fit(X[:9], y[:9], WEIGHTS[:9])
    actual.partial_fit(X[9:], y[9:], WEIGHTS[9:])
    assert_same_model(actual, LinearRegression().fit(X, y, WEIGHTS))


def test_partial_fit_rejects_an_incompatible_previous_fit():
    actual = GaussianRegressor().fit(X, y, WEIGHTS)
    with pytest.raises(ValueError, match="fit_intercept"):
        actual.set_params(fit_intercept=False).partial_fit(X, y, WEIGHTS)
    actual.fit_ = dataclasses.replace(actual.fit_, summary=None)  # as after a wide X
    with pytest.raises(ValueError, match="more features than rows"):
        actual.set_params(fit_intercept=True).partial_fit(X, y, WEIGHTS)


def test_return_std_is_the_prediction_stderr():
    counts = np.ceil(WEIGHTS).astype(int)
    mean, std = GaussianRegressor().fit(X, y, counts).predict(X[:3], return_std=True)
    design = sm.add_constant(X)
    peer = sm.OLS(y.repeat(counts), design.repeat(counts, axis=0)).fit().get_prediction(design[:3])
    assert_allclose(mean, peer.predicted_mean)
    assert_allclose(std, peer.se_obs)


def test_return_std_rejects_fractional_weights():
    with pytest.raises(ValueError, match=r"sample_weight.*counts"):
        GaussianRegressor().fit(X, y, WEIGHTS).predict(X, return_std=True)


def test_grid_search_over_a_pipeline_scores_as_with_ridge():
    def compute_scores(model):
        pipeline = Pipeline([("scale", StandardScaler()), ("model", model)])
        search = GridSearchCV(pipeline, {"model__alpha": [0.1, 3, 100]}, cv=2, error_score="raise")
        search.fit(X, y, model__sample_weight=WEIGHTS)
        return search.cv_results_["mean_test_score"]

    assert_allclose(compute_scores(GaussianRegressor()), compute_scores(Ridge()))


def test_frame_names_are_stored_and_validated():
    frame, target = pd.DataFrame(X, columns=["u", "v"]), pd.Series(y, name="t")
    actual = GaussianRegressor().fit(frame, target, WEIGHTS)
    assert (actual.fit_.names.features, actual.fit_.names.targets) == (("u", "v"), ("t",))
    with pytest.raises(ValueError, match="same order"):
        actual.predict(frame[["v", "u"]])


def test_rows_are_paired_by_position_whatever_their_labels():
    frame, target = pd.DataFrame(X), pd.Series(y, index=np.arange(40)[::-1])
    weights = pd.Series(WEIGHTS, index=np.arange(40) + 3)
    expected = LinearRegression().fit(X, y, WEIGHTS)
    assert_same_model(GaussianRegressor().fit(frame, target, weights), expected)
    assert_same_model(GaussianRegressor().partial_fit(frame, target, weights), expected)


@pytest.mark.parametrize("target", [y, Y], ids=["one target", "two targets"])
def test_predict_follows_changes_to_the_coefficients(target):
    actual, expected = (
        model.fit(X, target, WEIGHTS) for model in (GaussianRegressor(), LinearRegression())
    )
    fitted_predictions = expected.predict(X)
    for model in (actual, expected):
        model.coef_[..., 0] = 0
    assert_same_model(actual, expected)
    for model in (actual, expected):
        model.coef_, model.intercept_ = model.coef_ * 2, 1.5
    assert_same_model(actual, expected)
    assert_allclose(actual.fit_.predict(X), fitted_predictions)


def test_assigned_coefficients_predict_without_a_fit():
    model = GaussianRegressor()
    model.coef_, model.intercept_ = np.array([2.0, -1.0]), 3.0
    assert_allclose(model.predict(X), 3 + 2 * X[:, 0] - X[:, 1])


def test_partial_fit_waits_for_a_row_of_positive_weight():
    actual = GaussianRegressor().partial_fit(X, -y, 0 * WEIGHTS).partial_fit(X, y, 0 * WEIGHTS)
    with pytest.raises(NotFittedError):
        actual.predict(X)
    assert_same_model(actual.partial_fit(X, y, WEIGHTS), LinearRegression().fit(X, y, WEIGHTS))


@pytest.mark.parametrize("alpha", [-1, np.nan, np.inf, "1", [1, 2]])
def test_invalid_alpha_is_rejected(alpha):
    with pytest.raises(ValueError, match=r"alpha.*finite"):
        GaussianRegressor(alpha).fit(X, y)
