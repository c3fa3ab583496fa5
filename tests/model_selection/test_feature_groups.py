"""One penalty per group of features, against a general optimizer on dense formulas."""

import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize

import jaxreg
from jaxreg import select_ridge
from tests.dense_bayes import SCALE, solve_dense
from tests.model_selection.dense_scores import (
    FOLD_COUNT,
    compute_dense_score,
    make_grouped_data,
    solve_dense_ridge,
)

X, Y, WEIGHTS, LABELS = make_grouped_data(24, 6)


def minimize_dense_score(criterion, X, Y, weights, labels):
    def compute_score(log_penalty):
        return compute_dense_score(criterion, X, Y, weights, np.exp(log_penalty)[labels])

    size = labels.max() + 1
    return minimize(compute_score, np.zeros(size), bounds=[(-12, 20)] * size).fun


@pytest.mark.parametrize(
    ("criterion", "shape"),
    [
        ("loo", (24, 6)),
        ("evidence", (24, 6)),
        pytest.param("kfold", (24, 6), marks=pytest.mark.slow),
        pytest.param("gcv", (12, 150), marks=pytest.mark.slow),
    ],
)
def test_penalties_minimise_the_dense_criterion(criterion, shape):
    X, Y, weights, labels = make_grouped_data(*shape)
    folds = np.arange(len(X)) % FOLD_COUNT if criterion == "kfold" else None
    hidden_X = np.where(weights[:, None] > 0, X + 1e3, np.nan)
    best = select_ridge(
        hidden_X, Y, weights, criterion=criterion, folds=folds, feature_groups=labels
    )
    lam = best.penalty[labels]
    assert best.converged
    assert_allclose(best.scores, [compute_dense_score(criterion, X, Y, weights, lam)], rtol=1e-7)
    assert best.scores[0] < minimize_dense_score(criterion, X, Y, weights, labels) + 1e-7
    design, solver = solve_dense_ridge(X, Y, weights, lam * weights.sum())
    assert_allclose(best.path, [(solver @ Y)[1:]], atol=1e-7)
    assert_allclose(best.effective_df, [np.trace(design @ solver)], rtol=1e-7)


def test_relevance_of_orthogonal_features_matches_the_closed_form():
    """With known noise, λ = 1 / (z² − 1) for a z-score above 1, and infinity otherwise."""
    n, z_scores = len(X), np.array([30, -4, 1.5, 0.9, 0.1, 0])
    basis = np.linalg.qr(X - X.mean(0))[0]
    options = {"criterion": "evidence", "noise": jaxreg.KnownNoise(1.0)}
    best = select_ridge(basis * n**0.5, basis @ z_scores, feature_groups=range(6), **options)
    assert_allclose(best.penalty[:3], 1 / (z_scores[:3] ** 2 - 1), rtol=1e-5)
    assert_array_equal(best.at_edge, np.abs(z_scores) < 1)
    assert_allclose(best.fit.coef[3:], 0, atol=1e-9)


@pytest.mark.parametrize("criterion", ["loo", "evidence"])
def test_penalties_follow_the_units_of_each_group(criterion):
    units, options = np.array([1e-6, 1, 1e8]), {"criterion": criterion, "feature_groups": LABELS}
    actual = select_ridge(X * units[LABELS], Y * 1e5, WEIGHTS, **options)
    expected = select_ridge(X, Y, WEIGHTS, **options)
    assert_allclose(actual.penalty, expected.penalty * units**2, rtol=1e-4)


@pytest.mark.parametrize("criterion", ["loo", "evidence"])
def test_constant_columns_change_no_other_penalty(criterion):
    """The last group and the last target are constant, and a feature is repeated."""
    design = np.where(LABELS == 2, 0.1, X[:, [0, 1, 2, 0, 4, 5]])
    targets = np.column_stack([Y[:, 0], np.full(len(Y), 0.3)])
    best = select_ridge(design, targets, WEIGHTS, criterion=criterion, feature_groups=LABELS)
    score = compute_dense_score(criterion, design, Y[:, 0], WEIGHTS, best.penalty[LABELS])
    assert best.at_edge[2]
    assert score < minimize_dense_score(criterion, design, Y[:, 0], WEIGHTS, LABELS) + 1e-7


def test_per_target_gives_each_target_its_own_penalties():
    best = select_ridge(X, Y, WEIGHTS, feature_groups=LABELS, per_target=True)
    for y, penalty, coef in zip(Y.T, best.penalty.T, best.fit.coef.T, strict=True):
        score = compute_dense_score("loo", X, y, WEIGHTS, penalty[LABELS])
        assert score < minimize_dense_score("loo", X, y, WEIGHTS, LABELS) + 1e-7
        solver = solve_dense_ridge(X, y, WEIGHTS, penalty[LABELS] * WEIGHTS.sum())[1]
        assert_allclose(coef, (solver @ y)[1:], atol=1e-8)
    assert best.table().columns["penalty"] == best.penalty.ravel().tolist()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jaxreg.EdgeWarning")
def test_per_target_evidence_uses_the_diagonal_of_a_matrix_scale():
    noise = jaxreg.Noise("diagonal", prior=jaxreg.InverseWishart(3.0, SCALE))
    options = {"criterion": "evidence", "per_target": True, "noise": noise}
    best = select_ridge(X, Y, feature_groups=LABELS, penalties=[1e-3, 1e3], **options)
    prior = jaxreg.Ridge(best.penalty[LABELS], per_target=True)
    expected = solve_dense(X, Y, np.ones(len(X)), prior=prior, noise=noise)
    assert_allclose(best.scores.sum(), -expected.log_evidence)


def test_penalties_bound_the_search():
    with pytest.warns(jaxreg.EdgeWarning, match="of 3 groups"):
        best = select_ridge(X, Y, WEIGHTS, feature_groups=LABELS, penalties=[1e-3, 1e-4])
    assert_array_equal(best.penalty[best.at_edge], 1e-3)
    assert ((best.penalty >= 1e-4) & (best.penalty <= 1e-3)).all()


def test_labels_are_sorted_and_a_series_is_matched_by_column_name():
    frame, names = pd.DataFrame(X, columns=list("abcdef")), np.array(["strong", "weak", "none"])
    labels = pd.Series(names[LABELS], frame.columns)[::-1]
    best = pickle.loads(pickle.dumps(select_ridge(frame, Y, WEIGHTS, feature_groups=labels)))
    expected = select_ridge(X, Y, WEIGHTS, feature_groups=LABELS).penalty[[2, 0, 1]]
    assert best.groups.tolist() == best.table().columns["group"] == ["none", "strong", "weak"]
    assert_allclose(best.penalty, expected, rtol=1e-5)
    pyplot = pytest.importorskip("matplotlib.pyplot")
    figure = best.plot()
    pyplot.close(figure)
    assert_array_equal(figure.axes[0].lines[0].get_ydata(), best.penalty)


@pytest.mark.slow
def test_search_supports_jit_and_vmap_and_isolates_a_failed_selection():
    def select_penalty(Y):
        return select_ridge(X, Y, WEIGHTS, feature_groups=LABELS).penalty

    actual = jax.jit(jax.vmap(select_penalty))(np.stack([Y, Y * np.nan]))
    assert_allclose(actual[0], select_penalty(Y), rtol=1e-4)
    assert np.isnan(actual[1]).all()


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"feature_groups": [0, 1]}, r"feature_groups.*6 columns.*\(2,\)"),
        ({"feature_groups": [0, 1, 2, None, 1, 2]}, "feature_groups.*missing"),
        ({"y": np.where(np.arange(24)[:, None] == 4, np.nan, Y)}, "y .*nan.*row 4"),
        ({"weights": -WEIGHTS}, "weights"),
        ({"weights": 0 * WEIGHTS}, "no rows"),
        ({"weights": np.eye(24)[0]}, "finite score"),
    ],
)
def test_invalid_argument_raises_value_error(keywords, message):
    with pytest.raises(ValueError, match=message):
        select_ridge(**{"X": X, "y": Y, "weights": WEIGHTS, "feature_groups": LABELS} | keywords)
