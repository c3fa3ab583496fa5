import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import Status
from tests.oracles import fit_exactly, get_estimates, solve_lstsq

pytestmark = pytest.mark.filterwarnings("ignore::jaxreg.RankWarning")
slow = pytest.mark.slow
EXPECTED_FLAGS = {
    3: Status.INVALID_DATA,
    700: Status.NO_DATA,
    701: Status.RANK_DEFICIENT,
    2000: Status.EXACT_FIT,
    4998: Status.INVALID_DATA,
}


@pytest.fixture(scope="module")
def batch():
    X, y, weights, _ = jaxreg.make_problem(12, 2, batch=5000)
    X[3, 4, 1], weights[700], X[701, :, 0], y[2000], weights[4998, 0] = np.nan, 0, 5, 1, -1
    X[100:140, :, 1] = X[100:140, :, 0] + np.geomspace(1e-2, 1e-10, 40)[:, None] * X[100:140, :, 1]
    return X, y, weights


def assert_single_fits(fits, batch_indices, get_data, rtol=1e-9, **options):
    for i in batch_indices:
        expected, actual = jaxreg.fit(*get_data(i), **options), fits[i]
        assert (actual.status, actual.rank) == (expected.status, expected.rank)
        assert_allclose(get_estimates(actual), get_estimates(expected), rtol=rtol, atol=1e-12)
        assert_allclose(actual.log_likelihood, expected.log_likelihood, rtol=rtol)


def test_batch_warns_once_with_the_count_of_rank_deficient_fits(batch):
    with pytest.warns(jaxreg.RankWarning, match="1 of 5,000 fits") as records:
        jaxreg.fit_batch(*batch)
    assert [record.filename for record in records] == [__file__]


@pytest.mark.filterwarnings("error::jaxreg.RankWarning")
def test_batch_of_summaries_warns_only_outside_a_trace(batch):
    summaries = (jaxreg.sufficient_stats(*(array[i] for array in batch)) for i in (701, 702))
    stats = jax.tree.map(lambda *leaves: np.stack(leaves), *summaries)
    assert jax.eval_shape(jaxreg.fit_stats, stats).status.shape == (2,)
    with pytest.warns(jaxreg.RankWarning, match="1 of 2 fits"):
        jaxreg.fit_stats(stats)


def fit_with_nested_vmap(*arrays):
    fits = jax.vmap(jax.vmap(jaxreg.fit))(
        *(array.reshape(50, 100, *array.shape[1:]) for array in arrays)
    )
    return jax.tree.map(lambda array: np.asarray(array).reshape((5000, *array.shape[2:])), fits)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    "fit_all", [jaxreg.fit_batch, pytest.param(fit_with_nested_vmap, marks=slow)]
)
def test_batch_matches_single_fits_and_flags_invalid_problems(batch, fit_all):
    fits = fit_all(*batch)
    assert {i: fits.status[i] for i in np.flatnonzero(fits.status)} == EXPECTED_FLAGS
    assert np.isnan(fits.coef[[3, 700, 4998]]).all()
    valid_indices = [i for i in range(5000) if i not in (3, 700, 4998)]
    assert_single_fits(
        fits,
        valid_indices[:150] + valid_indices[150::7] + [701, 2000],
        lambda i: [array[i] for array in batch],
    )
    assert_allclose(
        get_estimates(fits[139]), fit_exactly(*(array[139] for array in batch))[0], rtol=1e-14
    )


def test_correlated_float32_batch_is_accurate():
    Xs, ys, ws = jaxreg.make_problem(40, 2, batch=600, condition=50, dtype=np.float32).data
    fits = jaxreg.fit_batch(Xs, ys, ws)
    assert fits.coef.dtype == fits.noise_var.dtype == np.float32
    assert_allclose(fits.coef[-1], fit_exactly(Xs[-1], ys[-1], ws[-1])[0][1:], rtol=2e-7)


def test_batch_larger_than_one_transfer_keeps_its_order_and_precision(batch):
    fits, original_fits = (
        jaxreg.fit_batch(*(np.concatenate([array] * 5) for array in batch)),
        jaxreg.fit_batch(*batch),
    )
    assert fits.coef.dtype == np.float64
    assert_allclose(fits.coef, np.concatenate([original_fits.coef] * 5), rtol=1e-10)


def test_batch_supports_indexing_iteration_and_prediction(batch):
    X, fits = batch[0][10:14], jaxreg.fit_batch(*batch)[10:14]
    assert len(fits) == 4
    assert_allclose(fits.predict(X), [fit.predict(rows) for fit, rows in zip(fits, X, strict=True)])
    assert_allclose(fits.predict(X[0])[2], fits.intercept[2] + X[0] @ fits.coef[2])


def test_shared_design_with_batched_weights():
    X, y, _, _ = jaxreg.make_problem(700, 2)
    counts = np.random.default_rng(0).poisson(1, (60, 700)).astype(float)
    counts[:, 9], X[9], counts[1, 9], counts[2] = 0, 1e3, -1, np.exp(-200 * (X[:, 0] - 1) ** 2)
    fits = jaxreg.fit_batch(X, y, counts, in_axes=(None, None, 0))
    assert fits.status[1] == Status.INVALID_DATA
    assert_single_fits(fits, [0, *range(2, 60)], lambda i: (X, y, counts[i]))


def test_shared_design_with_targets_batched_along_axis_one():
    X, Y, weights, _ = jaxreg.make_problem(700, 2, targets=60)
    fits = jaxreg.fit_batch(X, Y, weights, in_axes={"y": 1})
    assert_allclose(np.c_[fits.intercept, fits.coef], solve_lstsq(X, Y, weights).T, rtol=1e-10)


def test_shared_data_with_batched_penalties():
    get_data, lams = jaxreg.make_problem(300, 2).data, np.geomspace(1e-3, 1e3, 64)
    fits = jaxreg.fit_batch(*get_data, prior=jaxreg.Ridge(lams), in_axes={"prior": 0})
    for i in (0, 30, 63):
        assert_allclose(get_estimates(fits[i]), fit_exactly(*get_data, lams[i])[0], rtol=1e-12)
        assert fits[i].model.prior.lam == lams[i]


@slow
@pytest.mark.usefixtures("x64")
def test_nested_vmaps_may_map_different_arguments():
    (X, y, weights, _), lams = jaxreg.make_problem(12, 2, batch=3), np.array([0.0, 0.5])

    def fit_ridge(X, y, weights, lam):
        return jaxreg.fit(X, y, weights, prior=jaxreg.Ridge(lam))

    fits = jax.vmap(jax.vmap(fit_ridge, (None, None, None, 0)), (0, 0, 0, None))(
        X, y, weights, lams
    )
    for i, j in np.ndindex(3, 2):
        assert_allclose(get_estimates(fits[i, j]), fit_exactly(X[i], y[i], weights[i], lams[j])[0])


@slow
@pytest.mark.parametrize(
    "options",
    [
        {"solver": jaxreg.Newton(), "prior": jaxreg.GaussianPrior(0.5)},
        {"noise": jaxreg.LogLinearNoise(np.arange(12.0))},
    ],
)
def test_batch_supports_other_priors_and_noise_models(batch, options):
    fits = jaxreg.fit_batch(*(array[:8] for array in batch), **options)
    assert fits.status[3] == Status.INVALID_DATA
    assert_single_fits(fits, [0, 1, 2, 7], lambda i: [array[i] for array in batch], **options)


@pytest.mark.parametrize("target_shape", [(), pytest.param((2,), marks=slow)])
def test_targets_with_their_own_weights_share_x_and_may_be_missing(target_shape):
    random = np.random.default_rng(0)
    X, Y = random.normal(5, size=(300, 3)), random.normal(size=(20, 300, *target_shape))
    weights = random.poisson(1, (20, 300)).astype(float)
    hidden_Y = Y.copy()
    hidden_Y[weights == 0] = np.nan
    fits = jaxreg.fit_batch(X, hidden_Y, weights, in_axes=(None, 0, 0))
    for fit, y, counts in zip(fits, Y, weights.astype(int), strict=True):
        design, y = np.c_[np.ones(300), X].repeat(counts, 0), y.repeat(counts, 0)
        expected = np.linalg.lstsq(design, y)[0]
        assert_allclose(fit.coef, expected[1:], atol=1e-12)
        assert_allclose(fit.intercept, expected[0], atol=1e-12)
        assert_allclose(fit.noise_var, np.cov((y - design @ expected).T, bias=True), atol=1e-12)
        assert jaxreg.infer(fit).nobs == counts.sum()


@pytest.mark.parametrize(
    ("in_axes", "message"),
    [
        ({"lam": 0}, "in_axes.*lam"),
        ((0, 1, 0), r"(?=.*\bX\b)(?=.*weights)(?=.*\by\b)(?=.*5,?000)(?=.*12)"),
        ((0, 0, None), r"weights.*\(12,\)"),
        (3, "axis 3"),
    ],
)
def test_invalid_in_axes_raises_value_error(batch, in_axes, message):
    with pytest.raises(ValueError, match=message):
        jaxreg.fit_batch(*batch, in_axes=in_axes)
