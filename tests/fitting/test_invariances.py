import hypothesis.strategies as st
import numpy as np
from hypothesis import given
from numpy.testing import assert_allclose

import jaxreg
from tests.oracles import get_estimates

problems = st.builds(
    jaxreg.make_problem,
    st.integers(6, 700),
    st.just(2),
    condition=st.sampled_from([1, 100, 1e5]),
    noise=st.sampled_from([1e-3, 1, 100]),
    weight_spread=st.sampled_from([1, 1e4]),
    seed=st.integers(0, 2**16),
)
powers = st.integers(-100, 100).map(lambda k: 10.0**k)


def assert_fits_close(fit, expected, rtol=1e-12):
    assert_allclose(
        [*get_estimates(fit), fit.noise_var],
        [*get_estimates(expected), expected.noise_var],
        rtol=rtol,
    )


@given(problems, st.integers(0, 99))
def test_fit_is_invariant_to_row_order(problem, seed):
    order = np.random.default_rng(seed).permutation(len(problem.y))
    assert_fits_close(
        jaxreg.fit(*(array[order] for array in problem.data)), jaxreg.fit(*problem.data)
    )


@given(problems, st.integers(-(2**20), 2**20), st.integers(-(2**20), 2**20))
def test_shifts_move_only_the_intercept(problem, dx, dy):
    X, y = (
        np.round(array * 2**28) / 2**28 for array in (problem.X, problem.y)
    )  # so that shifts are exact
    original, shifted = (
        jaxreg.fit(X, y, problem.weights),
        jaxreg.fit(X + dx, y + dy, problem.weights),
    )
    assert_allclose(
        [*shifted.coef, shifted.noise_var], [*original.coef, original.noise_var], rtol=1e-12
    )


@given(problems, powers, powers, powers)
def test_estimates_are_equivariant_to_scaling(problem, first_scale, second_scale, target_scale):
    X, y, weights = problem.data
    original, scaled = (
        jaxreg.fit(X, y, weights),
        jaxreg.fit(X * [first_scale, second_scale], y * target_scale, weights),
    )
    assert_allclose(
        scaled.coef * [first_scale, second_scale] / target_scale, original.coef, rtol=1e-7
    )
    assert_allclose(scaled.noise_var / target_scale**2, original.noise_var, rtol=1e-7)


@given(problems, st.integers(-500, 500), st.sampled_from([0, 0.1]))
def test_fit_is_invariant_to_weight_scale(problem, power, lam):
    X, y, weights = problem.data
    fits = (jaxreg.fit(X, y, w, prior=jaxreg.Ridge(lam)) for w in (weights, weights * 2.0**power))
    assert_fits_close(*fits)


@given(problems)
def test_integer_weights_match_repeated_rows(problem):
    X, y, _ = problem.data
    counts = np.arange(len(y)) % 3 + 1
    weighted = jaxreg.fit(X, y, counts)
    repeated = jaxreg.fit(X.repeat(counts, 0), y.repeat(counts), np.ones(counts.sum()))
    assert_fits_close(weighted, repeated)
    assert_allclose(weighted.log_likelihood, repeated.log_likelihood, rtol=1e-11)


@given(problems, st.integers(1, 300), st.floats())
def test_fit_is_invariant_to_zero_weight_padding(problem, padding_count, fill_value):
    X, y, weights = problem.data
    padded = (
        np.r_[np.full((padding_count, 2), fill_value), X],
        np.r_[[fill_value] * padding_count, y],
        np.r_[[0] * padding_count, weights],
    )
    assert_fits_close(jaxreg.fit(*padded), jaxreg.fit(X, y, weights))


@given(problems)
def test_several_targets_are_separate_fits(problem):
    X, y, weights = problem.data
    Y = np.column_stack([y, y[::-1] * 1e8, X[:, 0] ** 2])
    joint_fit = jaxreg.fit(X, Y, weights, noise="diagonal")
    single_target_fits = [jaxreg.fit(X, column, weights) for column in Y.T]
    assert_allclose(joint_fit.coef.T, [fit.coef for fit in single_target_fits], rtol=1e-12)
    assert_allclose(joint_fit.noise_var, [fit.noise_var for fit in single_target_fits], rtol=1e-12)


@given(problems, st.sampled_from([jaxreg.Newton(), jaxreg.GradientDescent()]))
def test_solvers_converge_to_the_closed_form(problem, solver):
    expected, actual = jaxreg.fit(*problem.data), jaxreg.fit(*problem.data, solver=solver)
    assert_allclose(
        actual.predict(problem.X), expected.predict(problem.X), atol=1e-8 * problem.y.std()
    )
    assert_allclose(actual.noise_var, expected.noise_var, rtol=1e-9)
