"""A subclass of a prior behaves as its base class."""

import jax
import pytest
from numpy.testing import assert_allclose

import jaxreg
from tests.oracles import fit_exactly, frequencies, get_estimates, x, y


class CustomRidge(jaxreg.Ridge):
    pass


class CustomGaussianPrior(jaxreg.GaussianPrior):
    pass


@pytest.mark.parametrize("solver", [None, jaxreg.Newton()], ids=["closed form", "Newton"])
def test_ridge_subclass_applies_its_penalty(solver):
    fit = jaxreg.fit(x, y, frequencies, prior=CustomRidge(2.0), solver=solver)
    expected, noise_var = fit_exactly(x, y, frequencies, 2.0)
    assert_allclose([*get_estimates(fit), fit.noise_var], [*expected, noise_var], rtol=1e-9)


@pytest.mark.slow
def test_ridge_subclass_can_be_an_argument_of_jit():
    fit = jax.jit(jaxreg.fit)(x, y, frequencies, prior=CustomRidge(2.0))
    assert_allclose(get_estimates(fit), fit_exactly(x, y, frequencies, 2.0)[0], rtol=1e-5)


def test_gaussian_prior_subclass_applies_its_penalty():
    prior, noise = CustomGaussianPrior(0.05), jaxreg.KnownNoise(1.0)
    fit = jaxreg.fit(x, y, frequencies, prior=prior, noise=noise)
    lam = 1 / (frequencies.sum() * 0.05)
    assert_allclose(get_estimates(fit), fit_exactly(x, y, frequencies, lam)[0], rtol=1e-9)
