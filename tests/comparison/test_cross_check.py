import dataclasses

import numpy as np
import pytest

import jaxreg
from tests.oracles import frequencies, x, y


def perturb_fit(fit, field, perturbation):
    params = dataclasses.replace(fit.params, **{field: getattr(fit.params, field) + perturbation})
    return dataclasses.replace(fit, params=params)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize(
    "data",
    [(x, y), (x + 2020, y), (x * 1e9, y * 1e-9), (x, 1 + 2 * x), (x, 0 * x + 3), (x, x + 1e-4 * y)],
)
def test_correct_fit_passes(data, dtype):
    X, target = (np.asarray(array, dtype) for array in data)
    assert jaxreg.cross_check(jaxreg.fit(X, target, frequencies), X, target, frequencies).ok


@pytest.mark.parametrize("field", ["coef", "intercept", "log_var"])
@pytest.mark.parametrize(("dtype", "perturbation"), [(np.float64, 1e-6), (np.float32, 1e-2)])
def test_perturbed_fit_fails_in_distance_and_in_gradient(field, dtype, perturbation):
    X, target = x.astype(dtype), y.astype(dtype)
    check = jaxreg.cross_check(
        perturb_fit(jaxreg.fit(X, target, frequencies), field, perturbation), X, target, frequencies
    )
    assert not check.ok
    assert (check.noise if field == "log_var" else check.coef) > check.tol
    assert check.gradient > check.tol


def test_distances_have_the_documented_scale():
    fit = perturb_fit(
        perturb_fit(jaxreg.fit(x, y, frequencies), "intercept", 0.01), "log_var", np.log(1.1)
    )
    check = jaxreg.cross_check(fit, x, y, frequencies)
    assert check.coef == pytest.approx(0.01 / np.cov(y, aweights=frequencies, ddof=0) ** 0.5)
    assert check.noise == pytest.approx(0.1)


@pytest.mark.parametrize(
    "data",
    [
        (x, y[::-1], frequencies),
        (x, y, np.ones(5)),
        (x + 1e-4, y, frequencies),
        (x, 1 + 2 * x, frequencies),
    ],
)
def test_different_data_fails(data):
    assert not jaxreg.cross_check(jaxreg.fit(x, y, frequencies), *data).ok
