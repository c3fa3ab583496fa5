import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge, RidgeCV
from sklearn.model_selection import KFold

import jaxreg
from jaxreg import select_ridge

pytestmark = pytest.mark.filterwarnings("ignore::jaxreg.EdgeWarning")

X, y, precision = jaxreg.make_problem(23, 3, noise=2.0).data
COUNTS = np.floor(precision / 3)  # some are 0
Y = y[:, None] * np.linspace(0, 1, 9) + np.random.default_rng(1).standard_normal((23, 9))
PENALTIES = np.geomspace(1e-3, 10, 5)


def compute_holdout_scores(X, y, effective_weights, removed_weights, penalties=PENALTIES):
    """Return the weighted MSE of scikit-learn refits, one per row of `removed_weights`."""
    scores = np.zeros(len(penalties))
    for i, lam in enumerate(penalties):
        for removed in removed_weights:
            model = Ridge(lam * effective_weights.sum(), solver="svd").fit(
                X, y, effective_weights - removed
            )
            scores[i] += np.sum((removed > 0) * effective_weights * (y - model.predict(X)) ** 2)
    return scores / effective_weights.sum()


@pytest.mark.parametrize(
    ("keywords", "effective_weights", "removed"),
    [
        ({"precision": precision}, precision, precision),
        ({"weights": precision}, precision, precision),
        (
            {"weights": precision / 4, "weights_are": "counts"},
            precision / 4,
            np.minimum(precision / 4, 1),
        ),
        (
            {"weights": COUNTS, "precision": precision, "weights_are": "counts"},
            COUNTS * precision,
            precision * (COUNTS > 0),
        ),
        ({"weights": COUNTS}, COUNTS, COUNTS),
        ({"weights": COUNTS, "weights_are": "sampling"}, COUNTS, COUNTS),
    ],
    ids=[
        "precision",
        "fractional",
        "fractional counts",
        "counts and precision",
        "integers",
        "sampling",
    ],
)
def test_leave_one_out_matches_refitting_at_the_same_total_penalty(
    keywords, effective_weights, removed
):
    selection = select_ridge(X, y, penalties=PENALTIES, **keywords)
    expected = compute_holdout_scores(X, y, effective_weights, np.diag(removed))
    assert_allclose(selection.scores, expected, rtol=1e-10)
    assert selection.penalty == PENALTIES[expected.argmin()]


def test_leave_one_out_matches_refits_with_rescaled_lambda():
    selection = select_ridge(X, y, precision=precision, penalties=PENALTIES)
    errors = []
    for i, remaining_weights in enumerate(precision * (1 - np.eye(len(precision)))):
        refit = jaxreg.fit(
            X,
            y,
            precision=remaining_weights,
            prior=jaxreg.Ridge(PENALTIES[3] * precision.sum() / remaining_weights.sum()),
        )
        errors.append(y[i] - refit.predict(X[i]))
    assert_allclose(
        selection.scores[3], np.average(np.square(errors), weights=precision), rtol=1e-10
    )


def test_counts_match_repeated_rows_in_ridge_cv():
    rows = np.repeat(np.arange(len(y)), COUNTS.astype(int))
    peer = RidgeCV(PENALTIES * len(rows), store_cv_results=True).fit(X[rows], y[rows])
    masked_X = np.where(COUNTS[:, None] > 0, X, np.nan)
    selection = select_ridge(
        masked_X, y, COUNTS, precision=np.ones(len(y)), penalties=PENALTIES, weights_are="counts"
    )
    assert_allclose(selection.scores, peer.cv_results_.mean(0), rtol=1e-10)
    assert_allclose(selection.fit.coef, peer.coef_, rtol=1e-10)
    assert not selection.whole_rows


@pytest.mark.parametrize("criterion", ["loo", "gcv", "evidence"])
def test_selection_is_continuous_at_integer_weights(criterion):
    actual, nearby = (select_ridge(X, y, COUNTS * k, criterion=criterion) for k in (1, 1 + 1e-9))
    assert_allclose(actual.penalties, nearby.penalties, rtol=1e-7)
    assert_allclose(actual.scores, nearby.scores, rtol=1e-7)
    assert actual.whole_rows


def test_path_contains_coefficients_and_effective_df_per_penalty():
    selection = select_ridge(X, y, precision=precision, penalties=PENALTIES)
    assert_allclose(
        selection.path,
        [Ridge(lam * precision.sum()).fit(X, y, precision).coef_ for lam in PENALTIES],
    )
    traces = [np.trace(compute_hat_matrix(lam)) for lam in PENALTIES]
    assert_allclose(selection.effective_df, traces)


def compute_hat_matrix(lam):
    design = np.column_stack([np.ones(len(X)), X])
    penalty = np.diag([0, 1, 1, 1]) * lam * precision.sum()
    return design @ np.linalg.solve(design.T * precision @ design + penalty, design.T * precision)


def test_gcv_divides_the_residuals_by_the_mean_leverage():
    selection = select_ridge(X, y, precision=precision, penalties=PENALTIES, criterion="gcv")
    expected = [
        np.average((y - H @ y) ** 2, weights=precision) / (1 - np.trace(H) / len(y)) ** 2
        for H in map(compute_hat_matrix, PENALTIES)
    ]
    assert_allclose(selection.scores, expected, rtol=1e-10)


def test_evidence_is_that_of_the_posterior_at_each_penalty():
    selection = select_ridge(X, y, precision=precision, penalties=PENALTIES, criterion="evidence")
    fits = (jaxreg.fit(X, y, precision=precision, prior=jaxreg.Ridge(lam)) for lam in PENALTIES)
    assert_allclose(selection.scores, [-jaxreg.infer(fit).log_evidence for fit in fits], rtol=1e-10)


@pytest.mark.parametrize("labelled", [False, True])
def test_k_fold_matches_refitting_without_each_fold(labelled):
    test_indices = [
        indices for _, indices in KFold(3, shuffle=labelled, random_state=labelled or None).split(X)
    ]
    fold_masks = np.array([np.isin(np.arange(len(y)), indices) for indices in test_indices])
    folds = np.array(["a", "b", "c"])[fold_masks.argmax(0)] if labelled else 3
    selection = select_ridge(X + 1e6, y, precision=precision, penalties=PENALTIES, folds=folds)
    assert_allclose(
        selection.scores, compute_holdout_scores(X, y, precision, fold_masks * precision), rtol=1e-8
    )


def test_per_target_selects_one_penalty_per_target():
    selection = select_ridge(X, Y, precision=precision, penalties=PENALTIES, per_target=True)
    peer = RidgeCV(PENALTIES * precision.sum(), alpha_per_target=True).fit(X, Y, precision)
    assert len(set(selection.penalty)) > 1
    assert_allclose(selection.penalty * precision.sum(), peer.alpha_)
    assert_allclose(selection.fit.predict(X), peer.predict(X), rtol=1e-9)
    single_target_fits = [
        jaxreg.fit(X, column, precision=precision, prior=jaxreg.Ridge(lam))
        for column, lam in zip(Y.T, selection.penalty, strict=True)
    ]
    assert_allclose(selection.fit.noise_var, [fit.noise_var for fit in single_target_fits])
    assert_allclose(
        selection.fit.log_likelihood, sum(fit.log_likelihood for fit in single_target_fits)
    )
    assert selection.table().columns["penalty"] == selection.penalty.tolist()
    assert selection.fit.model.prior.per_target


def test_targets_share_the_penalty_of_least_mean_error():
    selection = select_ridge(X, Y, precision=precision, penalties=PENALTIES)
    peer = RidgeCV(PENALTIES * precision.sum()).fit(X, Y, precision)
    assert_allclose(selection.fit.coef, peer.coef_.T, rtol=1e-9)
    assert_allclose(
        selection.path[list(PENALTIES).index(selection.penalty)], peer.coef_.T, rtol=1e-9
    )
    assert selection.fit.noise_var.shape == (9,)


@pytest.mark.parametrize("rows", [23, 3], ids=["collinear", "interpolating"])
def test_rank_deficient_design_is_scored_exactly_down_to_tiny_penalties(rows):
    design = np.column_stack([X[:, :2], X[:, 0] - X[:, 1]])[:rows]
    penalties, effective_weights = PENALTIES**4, precision[:rows]
    selection = select_ridge(design, y[:rows], precision=effective_weights, penalties=penalties)
    assert_allclose(
        selection.scores,
        compute_holdout_scores(
            design, y[:rows], effective_weights, np.diag(effective_weights), penalties
        ),
        rtol=1e-8,
    )


def test_wide_data_is_scored_and_fitted_exactly():
    wide_X, target, effective_weights = jaxreg.make_problem(3, 130, targets=1).data
    selection = select_ridge(
        wide_X + 5, target, precision=effective_weights, penalties=PENALTIES, per_target=True
    )
    assert_allclose(
        selection.scores[:, 0],
        compute_holdout_scores(wide_X, target[:, 0], effective_weights, np.diag(effective_weights)),
        rtol=1e-9,
    )
    peers = [
        Ridge(lam * effective_weights.sum()).fit(wide_X + 5, target[:, 0], effective_weights)
        for lam in PENALTIES
    ]
    assert_allclose(selection.path[..., 0], [peer.coef_ for peer in peers], rtol=1e-8)
    selected_peer = peers[selection.scores.argmin()]
    assert_allclose(selection.fit.predict(wide_X)[:, 0], selected_peer.predict(wide_X), rtol=1e-8)
    assert selection.fit.rank == 131


def test_default_grid_scales_with_x_and_is_invariant_to_y():
    selection = select_ridge(X, y, precision=precision)
    assert not selection.at_edge
    assert selection.effective_df[0] > 3.999
    assert selection.effective_df[-1] < 1.01
    assert_allclose(select_ridge(X, y * 1e9, precision=precision).penalty, selection.penalty)
    assert_allclose(
        select_ridge(X * 1e3, y, precision=precision / 7).penalty, selection.penalty * 1e6
    )


@pytest.mark.parametrize(("scale", "edge"), [(1e4, "smallest"), (1e-6, "largest")])
def test_penalty_at_the_edge_is_reported(scale, edge):
    with pytest.warns(jaxreg.EdgeWarning, match=edge):
        selection = select_ridge(X, y, precision=precision, penalties=PENALTIES * scale)
    assert selection.at_edge
    assert "end of the grid" in str(selection)


@pytest.mark.slow
def test_select_ridge_supports_jit_and_vmap():
    def compute_scores(y):
        return select_ridge(X, y, precision, penalties=PENALTIES).scores

    actual = jax.jit(jax.vmap(compute_scores))(jnp.array([y, 2 * y]))
    expected = compute_holdout_scores(X, y, precision, np.diag(precision))
    assert_allclose(actual, [expected, 4 * expected], rtol=1e-4)


def test_plot_shows_the_scores_and_the_selected_penalty():
    pyplot = pytest.importorskip("matplotlib.pyplot")
    selection = select_ridge(
        pd.DataFrame(X, columns=list("abc")), y, precision=precision, penalties=PENALTIES[::-1]
    )
    figure = selection.plot()
    curve, marker = figure.axes[0].lines
    pyplot.close(figure)
    assert_allclose(curve.get_xydata().T, [PENALTIES, selection.scores[::-1]])
    assert_allclose(marker.get_xydata(), [[selection.penalty, selection.scores.min()]])
    assert selection.fit.names.features == ("a", "b", "c")


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"penalties": [1, -2]}, "penalties.*-2"),
        ({"penalties": []}, r"penalties.*\(0,\)"),
        ({"criterion": "aic"}, "criterion.*loo.*gcv.*kfold.*evidence.*aic"),
        ({"criterion": "gcv", "folds": 3}, "(?=.*folds)(?=.*gcv)"),
        ({"folds": 24}, "folds.*23.*24"),
        ({"folds": np.zeros(23)}, "folds.*labels"),
        ({"prior": jaxreg.Ridge(1.0)}, "prior.*penalties"),
        ({"noise": jaxreg.LogLinearNoise(precision)}, "LogLinearNoise"),
        ({"y": Y, "per_target": True, "noise": "full"}, "per_target"),
        ({"weights_are": "precision"}, "weights_are.*precision"),
        ({"y": np.where(np.arange(23) == 4, np.nan, y)}, "y .*nan.*row 4"),
        ({"precision": np.eye(23)[0]}, "finite score"),
    ],
)
def test_invalid_argument_raises_value_error(keywords, message):
    with pytest.raises(ValueError, match=message):
        select_ridge(**{"X": X, "y": y, "precision": precision, "penalties": PENALTIES} | keywords)


@pytest.mark.parametrize("keyword", ["weights", "precision"])
@pytest.mark.parametrize("zero_indices", [range(17, 23), range(6), [1, 2, 3, 11, 12]])
def test_rows_of_zero_weight_do_not_move_the_fold_boundaries(keyword, zero_indices):
    mask = ~np.isin(np.arange(len(y)), zero_indices)
    selection = select_ridge(X, y, penalties=PENALTIES, folds=3, **{keyword: 1.0 * mask})
    row_indices = np.arange(mask.sum())
    fold_weights = [1.0 * np.isin(row_indices, fold) for _, fold in KFold(3).split(row_indices)]
    expected = compute_holdout_scores(X[mask], y[mask], np.ones(mask.sum()), fold_weights)
    assert_allclose(selection.scores, expected, rtol=1e-8)
    assert selection.penalty == PENALTIES[expected.argmin()]


def test_constant_column_beside_a_repeated_one_does_not_change_the_scores():
    design = np.column_stack([X[:, 0], np.full(len(X), 0.1), X[:, 0]])
    selection = select_ridge(design, y, precision=precision, penalties=PENALTIES)
    expected = compute_holdout_scores(design, y, precision, np.diag(precision))
    assert_allclose(selection.scores, expected, rtol=1e-10)


def test_evidence_under_a_noise_prior_is_that_of_the_posterior():
    options = {"precision": precision, "noise": jaxreg.Noise(prior=jaxreg.InverseWishart(9, 50.0))}
    selection = select_ridge(X, y, penalties=PENALTIES, criterion="evidence", **options)
    expected = -jaxreg.compute_posterior(selection.fit).log_evidence
    assert_allclose(selection.scores.min(), expected, rtol=1e-10)
