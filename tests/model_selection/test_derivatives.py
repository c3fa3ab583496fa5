"""Derivatives of `select_ridge`, against finite differences."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxreg import select_ridge
from jaxreg.fitting.validation import build_request
from jaxreg.model_selection.score_function import ScoreInputs, build_score_function
from jaxreg.model_selection.search import parse_search
from tests.model_selection.dense_scores import FOLD_COUNT, compute_dense_score, make_grouped_data

pytestmark = pytest.mark.filterwarnings("ignore::jaxreg.EdgeWarning")

TALL, WIDE = (24, 6), (9, 12)


def make_direction(inputs):
    rng = np.random.default_rng(5)
    return [rng.uniform(0.5, 1.5, a.shape) * np.where(a < 0, -1, 1) for a in inputs]


def compute_finite_difference(function, inputs, direction, step_size=1e-6):
    """Return a one-sided difference of second order, which keeps a weight of 0 non-negative."""
    values = [
        function(*(a + k * step_size * d for a, d in zip(inputs, direction, strict=True)))
        for k in range(3)
    ]
    return (4 * values[1] - 3 * values[0] - values[2]) / (2 * step_size)


def compute_directional_derivative(function, inputs, direction):
    """Return the value of `function`, and its derivative in reverse mode."""
    value, gradients = jax.jit(jax.value_and_grad(function, range(len(inputs))))(*inputs)
    return value, sum(np.vdot(g, d) for g, d in zip(gradients, direction, strict=True))


def make_isotropic_data(shape, intercept=True):
    """Return X, Y and weights with one 0, where all nonzero singular values of X are equal."""
    X, Y, weights, _ = make_grouped_data(*shape)
    X = X - intercept * np.average(X, axis=0, weights=weights)
    _, values, axes = np.linalg.svd(np.sqrt(weights)[:, None] * X, full_matrices=False)
    values, axes = values[values > 1e-8], axes[values > 1e-8]
    return X @ axes.T * (5 / values) @ axes, Y, weights


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    ("criterion", "shape", "intercept", "counts", "noise"),
    [
        ("loo", TALL, False, True, "diagonal"),
        ("loo", WIDE, True, False, "diagonal"),
        ("kfold", TALL, True, False, "diagonal"),
        ("kfold", WIDE, False, False, "diagonal"),
        ("gcv", WIDE, True, True, "diagonal"),
        ("evidence", TALL, True, False, "full"),
        ("evidence", WIDE, True, False, "diagonal"),
    ],
)
def test_score_function_and_its_gradient_match_dense_formulas(
    criterion, shape, intercept, counts, noise
):
    inputs = *make_isotropic_data(shape, intercept), np.geomspace(0.05, 2, shape[1])
    direction = make_direction(inputs)
    if criterion == "evidence":  # a new row changes the number of observations
        direction[2] *= inputs[2] > 0
    folds = np.arange(shape[0]) % FOLD_COUNT if criterion == "kfold" else None

    def compute_score(X, Y, weights, lam):
        request = build_request(X, Y, weights, None, {"intercept": intercept, "noise": noise})
        weights_are = "counts" if counts else None
        search, _ = parse_search(request, None, criterion, folds, None, False, weights_are)
        data = search.attach_folds(request.data)
        score_inputs = ScoreInputs.from_data(data, request.config.model, search)
        return search.combine_targets(build_score_function(score_inputs, search)(lam).scores)

    def compute_expected_score(*inputs):
        return compute_dense_score(criterion, *inputs, intercept, counts, noise == "full")

    score, derivative = compute_directional_derivative(compute_score, inputs, direction)
    assert_allclose(score, compute_expected_score(*inputs), rtol=1e-10)
    expected = compute_finite_difference(compute_expected_score, inputs, direction)
    assert_allclose(derivative, expected, rtol=2e-6)


@pytest.mark.slow
@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("has_groups", [False, True], ids=["default grid", "groups"])
def test_gradient_of_the_fit_includes_the_change_of_the_penalty(has_groups):
    *inputs, labels = make_grouped_data(*TALL)
    direction = make_direction(inputs)
    direction[2] *= inputs[2] > 0

    def sum_outputs(X, Y, weights):
        best = select_ridge(X, Y, weights, feature_groups=labels if has_groups else None)
        return best.fit.coef.sum() + best.scores.min() + best.effective_df.mean()

    assert_allclose(
        compute_directional_derivative(sum_outputs, inputs, direction)[1],
        compute_finite_difference(sum_outputs, inputs, direction, 1e-3),
        rtol=1e-3,
    )


@pytest.mark.slow
def test_float32_gradient_at_repeated_singular_values_ignores_every_undefined_value():
    """λ = 0 has no score, a row of weight 0 has no target, and the second selection fails."""
    X, Y, weights = make_isotropic_data(WIDE)
    X, y = X.astype(np.float32), Y[:, 0].astype(np.float32)
    targets = np.stack([np.where(weights > 0, y, np.nan), np.full_like(y, np.nan)])

    def compute_score(X):
        def select_for_target(y):
            return select_ridge(X, y, weights, penalties=[0, 1e-6]).scores

        return jax.vmap(select_for_target)(targets)[0, 1]

    def compute_expected_score(X):
        return compute_dense_score("loo", X, y.astype(float), weights, 1e-6)

    direction = make_direction([X])
    assert_allclose(
        compute_directional_derivative(compute_score, [X], direction)[1],
        compute_finite_difference(compute_expected_score, [X], direction, 1e-3),
        rtol=1e-3,
    )


@pytest.mark.slow
def test_differentiating_the_path_raises_type_error():
    X, Y, weights, _ = make_grouped_data(*TALL)
    with pytest.raises(TypeError, match="path cannot be differentiated"):
        jax.eval_shape(jax.grad(lambda Y: select_ridge(X, Y, weights).path.sum()), Y)
