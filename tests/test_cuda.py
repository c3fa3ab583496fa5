"""What can be checked of the GPU path without a GPU: the programs that it would be given."""

import re

import jax
import numpy as np
import optax
import pytest

import jaxreg

X, Y, weights, truth = jaxreg.make_problem(40, 14, targets=2, dtype=np.float32)
y, many = Y[:, 0], np.stack([weights, weights + 1])
PRIOR = jaxreg.GaussianPrior(1.0)
ENTRY_POINTS = {
    "objective": lambda X: jaxreg.map_objective(truth, X, Y, weights, prior=PRIOR),
    "fit": lambda X: jaxreg.fit(X, Y, weights, prior=jaxreg.Ridge(1.0)).predict(X),
    "newton": lambda X: jaxreg.fit(X, Y, prior=PRIOR, solver=jaxreg.Newton()).noise_var,
    "lbfgs": lambda X: jaxreg.fit(X, y, solver=optax.lbfgs()).coef,
    "log-linear": lambda X: jaxreg.fit(X, y, noise=jaxreg.LogLinearNoise(X[:, :2])).coef,
    "wide": lambda X: jaxreg.fit(X.reshape(4, -1), y[:4], prior=jaxreg.Ridge(1.0)).coef,
    "batch": lambda X: jaxreg.fit_batch(X, y, many, in_axes={"weights": 0}).coef,
    "groups": lambda X: jaxreg.fit_groups(X, y, groups=np.arange(40) % 2).coef,
    "rolling": lambda X: jaxreg.fit_rolling(X[:, :2], y, window=35, half_life=9.0).coef,
    "stats": lambda X: jaxreg.fit_stats(jaxreg.sufficient_stats(X, Y)).coef,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_cuda_programs_use_full_precision_and_never_call_the_host(name):
    with_gradient = jax.jit(jax.value_and_grad(lambda X: ENTRY_POINTS[name](X).sum()))
    program = with_gradient.trace(X).lower(lowering_platforms=("cuda",)).as_text()
    products = re.findall(r"stablehlo.dot_general.*", program)
    assert products
    assert [line for line in products if "[HIGHEST, HIGHEST]" not in line] == []
    assert not re.search("callback|hybrid|lapack", program)
