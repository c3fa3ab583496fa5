"""Correctness checks on JAX's default device."""

import jax
import numpy as np
import optax
from numpy.testing import assert_allclose

import jaxreg
from tests.oracles import fit_exactly, get_estimates


def check_default_device() -> None:
    """Compare ill-conditioned fits with exact arithmetic, and a large batch with the CPU."""
    for dtype, condition, rtol in [(np.float64, 1e10, 1e-14), (np.float32, 1e4, 3e-6)]:
        data = jaxreg.make_problem(40, 3, condition=condition, dtype=dtype).data
        assert_allclose(get_estimates(jaxreg.fit(*data)), fit_exactly(*data)[0], rtol=rtol)
    data = jaxreg.make_problem(5000, 3).data
    for solver in (jaxreg.Newton(), jaxreg.GradientDescent(), optax.lbfgs()):
        assert jaxreg.cross_check(jaxreg.fit(*data, solver=solver), *data).ok
    batch = jaxreg.make_problem(32, 4, batch=1_000_000, dtype=np.float32).data
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jaxreg.fit_batch(*batch)
    actual = jaxreg.fit_batch(*batch)
    assert (actual.status == expected.status).all()
    assert_allclose(actual.coef, expected.coef, atol=3e-5)
    print("all checks passed on", jax.devices()[0].device_kind)
