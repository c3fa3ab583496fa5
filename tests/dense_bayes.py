"""Textbook Bayesian regression with dense matrices over all targets, and a small problem for it."""

import types

import jax
import numpy as np
from numpy.testing import assert_allclose
from scipy import linalg

import jaxreg

_generator = np.random.default_rng(16)
X = _generator.normal(size=(21, 4)) + 1
Y = X @ _generator.normal(size=(4, 2)) + _generator.normal(size=(21, 2)) @ [[1, 0.5], [0, 1]]
weights = _generator.integers(1, 4, 21).astype(float)
precision = _generator.uniform(0.5, 2, 21)
MEAN = _generator.normal(size=(4, 2))
COVARIANCE = 0.5 * 0.6 ** abs(np.subtract.outer(np.arange(4), np.arange(4))) + np.diag([0, 1, 0, 0])
SMOOTHNESS = 0.7 * np.diff(np.eye(4), 2, axis=0).T @ np.diff(np.eye(4), 2, axis=0)
SCALE = np.array([[2.0, -0.7], [-0.7, 1.0]])


def expand_matrix(value, size):
    value = np.asarray(value, float)
    return value if value.ndim == 2 else np.eye(size) * value


def build_prior_precision(prior, noise_precision, total_weight, p):
    """Return the prior precision of the coefficients, target after target."""
    m = len(noise_precision)
    if prior is None:
        return np.zeros((m * p, m * p))
    if isinstance(prior, jaxreg.GaussianPrior):
        return np.kron(np.eye(m), np.linalg.inv(expand_matrix(prior.tau2, p)))
    strength = np.asarray(
        prior.alpha if prior.lam is None else np.multiply(prior.lam, total_weight)
    )
    if not prior.per_target:
        return np.kron(noise_precision, expand_matrix(strength, p))
    blocks = (expand_matrix(strength[..., j], p) * noise_precision[j, j] for j in range(m))
    return linalg.block_diag(*blocks)


def solve_dense(X, Y, weights, precision=1.0, prior=None, noise=None, intercept=True):
    """Alternate between the joint Gaussian posterior of the coefficients and the mode of Σ.

    `covariance` has the shape (m, k, m, k), with the intercept first if there is one.
    """
    noise, (n, p), m = noise or jaxreg.Noise(), X.shape, Y.shape[1]
    design = np.hstack([np.ones((n, int(intercept))), X])
    effective, count, k = weights * precision, weights.sum(), design.shape[1]
    mean = np.asarray(0.0 if prior is None or prior.mean is None else prior.mean, float)
    mean = np.broadcast_to(mean[:, None] if mean.ndim == 1 else mean, (p, m))
    is_slope = np.tile(np.arange(k) >= intercept, m)
    df, scale = 0.0, np.zeros((m, m))
    if getattr(noise, "prior", None) is not None:
        sharing_count = m if noise.kind == "isotropic" else 1
        df = (noise.prior.df + (m if noise.kind == "full" else 1) + 1) / sharing_count
        scale = expand_matrix(noise.prior.scale, m) / sharing_count
    sigma = np.eye(m) if noise.is_fitted else expand_matrix(noise.var, m)
    for _ in range(200 if isinstance(prior, jaxreg.GaussianPrior) else 2):
        inverse = np.linalg.inv(sigma)
        prior_precision = build_prior_precision(prior, inverse, effective.sum(), p)
        information = np.kron(inverse, design.T * effective @ design)
        hessian, target = information.copy(), (design.T * effective @ Y @ inverse).T.ravel()
        hessian[np.ix_(is_slope, is_slope)] += prior_precision
        target[is_slope] += prior_precision @ mean.T.ravel()
        terms = np.linalg.solve(hessian, target).reshape(m, k).T
        residuals, deviations = Y - design @ terms, terms[int(intercept) :] - mean
        scatter = residuals.T * effective @ residuals
        total = scatter + scale
        if isinstance(prior, jaxreg.Ridge):
            ridge = build_prior_precision(prior, np.eye(m), effective.sum(), p)
            total += deviations.T @ (ridge @ deviations.T.ravel()).reshape(m, p).T
        if noise.is_fitted:
            forms = {"diagonal": total * np.eye(m), "isotropic": np.eye(m) * np.trace(total) / m}
            sigma = forms.get(noise.kind, total) / (count + df)

    log_det = np.linalg.slogdet(sigma)[1]
    nll = count * (m * np.log(2 * np.pi) + log_det) - m * np.sum(weights * np.log(precision))
    nll = (nll + np.trace(inverse @ scatter)) / 2
    penalty = deviations.T.ravel() @ prior_precision @ deviations.T.ravel() / 2
    noise_penalty = (df * log_det + np.trace(inverse @ scale)) / 2
    eigenvalues = np.linalg.eigvalsh(prior_precision)
    eigenvalues = eigenvalues[eigenvalues > 1e-11 * eigenvalues.max()]
    volume = np.log(eigenvalues / (2 * np.pi)).sum() - np.linalg.slogdet(hessian / (2 * np.pi))[1]
    covariance = np.linalg.inv(hessian)
    return types.SimpleNamespace(
        terms=terms,
        coef=terms[int(intercept) :],
        intercept=terms[0] * intercept,
        noise_var={"full": sigma, "diagonal": np.diag(sigma), "isotropic": sigma[0, 0]}[noise.kind],
        target_variances=np.diag(sigma),
        log_likelihood=-nll,
        objective=(nll + penalty + noise_penalty) / (count or 1),
        covariance=covariance.reshape(m, k, m, k),
        effective_df=np.trace(covariance @ information) / m,
        log_evidence=volume / 2 - nll - penalty,
    )


def assert_derivative_matches(function, *arguments, rtol=1e-6):
    """Compare the gradient with a central difference, along one direction per leaf.

    A square matrix stays symmetric and of one rank, and a zero stays zero.
    """
    is_list = lambda node: isinstance(node, list)  # noqa: E731
    arguments = jax.tree.map(lambda leaf: np.asarray(leaf, float), arguments, is_leaf=is_list)
    leaves, structure = jax.tree.flatten(arguments)
    evaluate = jax.jit(jax.value_and_grad(lambda leaves: function(*structure.unflatten(leaves))))
    gradients, generator, step = evaluate(leaves)[1], np.random.default_rng(0), 1e-5
    for index, leaf in enumerate(leaves):
        factors = generator.normal(size=leaf.shape)
        if leaf.ndim > 1 and leaf.shape[0] == leaf.shape[1]:
            factors = factors[:1] + factors[:1].swapaxes(0, 1)
        direction = leaf * factors
        after, before = (
            evaluate([*leaves[:index], leaf + t * direction, *leaves[index + 1 :]])[0]
            for t in (step, -step)
        )
        actual, expected = np.sum(gradients[index] * direction), (after - before) / (2 * step)
        assert_allclose(actual, expected, rtol, rtol, err_msg=f"leaf {index}")
